"""Record one shard: batches go in, and a durable position comes out. Both engines drive this class."""

import threading
import time
from collections.abc import Callable

import pyarrow as pa

from kinesis_vcr.model.position import Position
from kinesis_vcr.record.buffer import ChunkBuffer, InputRecord
from kinesis_vcr.record.retrying_writer import RecorderContext, RetryingWriter
from kinesis_vcr.record.shard_metrics import ShardMetrics

_WATERMARK_INTERVAL_SECONDS = 110  # with the longest polling interval, at most 2 minutes
_RETENTION_CHECK_INTERVAL_SECONDS = 30
_MAX_UNCHECKED_STEP_MS = 10_000  # longer than the interval between two reads of an idle shard


class ShardRecorder[Record: InputRecord]:
    """Call `open`, then `add_batch` for every batch, empty ones too, then `stop`, `end_shard` or `discard_buffer`.

    `convert` returns the RECORD_SCHEMA rows of a list of records, as `deaggregate_records` does. Any method can block
    while the archive is unavailable. After `open`, any thread can call them.
    """

    def __init__(self, context: RecorderContext, shard_id: str, convert: Callable[[list[Record]], pa.Table]) -> None:
        self.shard_id = shard_id
        self.metrics = ShardMetrics()
        self.has_reached_until = False  # whether the watermark has passed `context.until_ms`
        self._context = context
        self._convert = convert
        self._writer = RetryingWriter(context, shard_id, self.metrics)
        self._buffer = ChunkBuffer(context.limits, convert)
        self._lock = threading.Lock()
        self._read_through_ms = 0
        self._has_been_idle = False
        self._watermark_deadline = time.monotonic() + _WATERMARK_INTERVAL_SECONDS
        self._retention_check_deadline = 0.0

    @property
    def durable_position(self) -> Position | None:
        """The last user record stored, which is the furthest position that may be checkpointed."""
        return self._writer.position

    def open(self, checkpoint: Position | None, start_ms: int | None = None) -> None:
        """Resume after `checkpoint`. Without one, the engine reads from `start_ms`, or from the oldest record.

        Records up to `checkpoint` may be added again, and are dropped. Raises ShardExpiredError for a shard that
        neither Kinesis nor the archive describes.
        """
        self._writer.open(checkpoint, start_ms)
        self._buffer = ChunkBuffer(self._context.limits, self._convert, after=checkpoint)
        self._read_through_ms = self._writer.complete_through_ms or 0
        self._retention_check_deadline = time.monotonic() + _RETENTION_CHECK_INTERVAL_SECONDS

    def add_batch(
        self, records: list[Record], *, size_bytes: int, read_through_ms: int, millis_behind_latest: int | None
    ) -> None:
        """Buffer `records`, leaving the list empty, and store what is due.

        `size_bytes` is at least the size of their payloads. No later batch may have a record that arrived before
        `read_through_ms`, which is on the service's clock, or 0 if unknown.
        """
        with self._lock:
            self._check_retention()
            self._buffer.add_records(records, size_bytes, time.monotonic())
            self._advance_read_through(read_through_ms, is_at_tip=millis_behind_latest == 0)
            self.metrics.millis_behind_latest = millis_behind_latest
            until_ms = self._context.until_ms
            if until_ms is not None and self._read_through_ms >= until_ms and not self.has_reached_until:
                self._store_all()
                self._write_watermark()
                self.has_reached_until = True
            if self.get_seconds_until_flush() == 0:
                self._buffer.close_chunks()
            self._store_closed_chunks()
            self._write_watermark_if_due(is_at_tip=millis_behind_latest == 0)
        self.metrics.last_batch_seconds = time.monotonic()

    def reserve_memory(self, size_bytes: int) -> None:
        """Count a batch of `size_bytes` against the memory budget before `add_batch` receives it."""
        self._context.budget.set_usage(self, self.metrics.buffered_bytes + size_bytes)

    def get_seconds_until_flush(self) -> float | None:
        """Return when the buffer time runs out, or None with an empty buffer. At 0, call `flush` or `add_batch`."""
        deadline = self._buffer.flush_deadline
        return None if deadline is None else max(deadline - time.monotonic(), 0)

    def flush(self) -> None:
        """Store every buffered record."""
        with self._lock:
            self._store_all()

    def stop(self, *, is_final: bool = True) -> None:
        """Store every buffered record and a watermark. `is_final` tells readers that no recorder takes over."""
        with self._lock:
            self._store_all()
            self._writer.write_watermark(self._read_through_ms, is_final=is_final)

    def end_shard(self) -> None:
        """Store every buffered record and the shard's end document."""
        with self._lock:
            self._store_all()
            self._writer.write_end()

    def discard_buffer(self) -> None:
        """Drop the buffered records, which the shard's next owner reads again. Add no batch afterwards."""
        with self._lock:
            self._buffer = ChunkBuffer(self._context.limits, self._convert)
            self._report_memory()

    def _advance_read_through(self, read_through_ms: int, *, is_at_tip: bool) -> None:
        """A closed shard is at its tip before it ends too, but the records since it closed are in its children."""
        if is_at_tip:
            is_long_step = read_through_ms - self._read_through_ms > _MAX_UNCHECKED_STEP_MS
            if not self._writer.is_shard_open(refresh=is_long_step):
                return
        self._read_through_ms = max(self._read_through_ms, read_through_ms)

    def _store_all(self) -> None:
        self._buffer.close_chunks()
        self._store_closed_chunks()

    def _store_closed_chunks(self) -> None:
        self._report_memory()
        while self._buffer.closed_chunks:
            self._writer.store_chunk(self._buffer.closed_chunks[0])
            self._buffer.closed_chunks.popleft()
            self._report_memory()

    def _report_memory(self) -> None:
        self.metrics.buffered_bytes = self._buffer.memory_bytes
        self._context.budget.set_usage(self, self.metrics.buffered_bytes)

    def _write_watermark_if_due(self, *, is_at_tip: bool) -> None:
        """Write a watermark periodically, and one when the shard is first found idle."""
        is_idle = is_at_tip and self._buffer.first_arrival_ms is None
        is_first_idle = is_idle and not self._has_been_idle
        if is_first_idle and self._read_through_ms > (self._writer.complete_through_ms or 0):
            self._has_been_idle = True
            self._write_watermark()
        elif time.monotonic() >= self._watermark_deadline:
            self._write_watermark()

    def _write_watermark(self) -> None:
        through_ms = self._read_through_ms
        if (first_buffered_ms := self._buffer.first_arrival_ms) is not None:
            through_ms = min(through_ms, first_buffered_ms - 1)
        self._writer.write_watermark(through_ms)
        self._watermark_deadline = time.monotonic() + _WATERMARK_INTERVAL_SECONDS

    def _check_retention(self) -> None:
        """Note a gap when a blocked or slow recorder falls behind the retention period while it runs."""
        is_behind = 0 < self._read_through_ms < self._context.source.get_horizon_ms()
        if is_behind and time.monotonic() >= self._retention_check_deadline:
            self._store_all()
            self._write_watermark()
            self._writer.check_retention()
            self._retention_check_deadline = time.monotonic() + _RETENTION_CHECK_INTERVAL_SECONDS
