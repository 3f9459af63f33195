"""One shard's writes to the archive, each retried while AWS is unavailable, and the notes of its retention gaps."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field

from kinesis_vcr.archive.archive import Archive
from kinesis_vcr.archive.writer import ShardWriter
from kinesis_vcr.model.position import Position
from kinesis_vcr.model.timestamps import format_time
from kinesis_vcr.record.buffer import BufferLimits, PendingChunk
from kinesis_vcr.record.memory_budget import MemoryBudget
from kinesis_vcr.record.retention import MIN_RETENTION_MS, ArchivedState, find_retention_gap_end_ms
from kinesis_vcr.record.shard_metrics import ShardMetrics
from kinesis_vcr.record.source_stream import ShardExpiredError, SourceStream
from kinesis_vcr.runtime.logs import get_logger
from kinesis_vcr.runtime.retry import call_with_retry

_WARNING_INTERVAL_SECONDS = 30
_MAX_SUMMARY_AGE_SECONDS = 2


@dataclass(frozen=True)
class RecorderContext:
    """What the shards of one process share."""

    source: SourceStream
    archive: Archive
    limits: BufferLimits
    outage_timeout_seconds: float = math.inf  # how long one failing AWS call is retried
    until_ms: int | None = None  # a shard is flushed as soon as it has been read through this time
    budget: MemoryBudget = field(default_factory=MemoryBudget)

    @property
    def buffer_time_ms(self) -> int:
        return round(self.limits.seconds * 1000)


class RetryingWriter:
    """Call `open` first. It is not thread-safe."""

    _writer: ShardWriter

    def __init__(self, context: RecorderContext, shard_id: str, metrics: ShardMetrics) -> None:
        self._context = context
        self._shard_id = shard_id
        self._metrics = metrics
        self._log = get_logger().bind(shard=shard_id)
        self._next_warning_seconds = 0.0

    @property
    def position(self) -> Position | None:
        return self._writer.position

    @property
    def complete_through_ms(self) -> int | None:
        return self._writer.complete_through_ms

    def open(self, checkpoint: Position | None, start_ms: int | None) -> None:
        """Resume after `checkpoint`, or else at `start_ms` or the oldest record, and note any gap before that."""
        self._call_with_retry(lambda: self._open_writer(checkpoint, start_ms))

    def store_chunk(self, chunk: PendingChunk) -> None:
        def upload_chunk() -> None:
            with self._context.budget.upload_slots:
                self._writer.store(chunk.builder)

        self._call_with_retry(upload_chunk)
        self._metrics.chunk_count += 1
        self._metrics.record_count += chunk.builder.record_count
        self._metrics.payload_bytes += chunk.payload_bytes
        self._log.debug("stored a chunk", records=chunk.builder.record_count, bytes=chunk.payload_bytes)

    def write_watermark(self, through_ms: int, *, is_final: bool = False) -> None:
        if not is_final:
            self._call_with_retry(self._context.source.refresh_if_stale)
        self._call_with_retry(lambda: self._writer.write_watermark(through_ms, is_final=is_final))

    def write_end(self) -> None:
        # To the KCL, a deleted stream looks like the end of every shard. The refresh raises in that case.
        self._call_with_retry(self._context.source.refresh)
        self._call_with_retry(self._writer.write_end)

    def is_shard_open(self, *, refresh: bool) -> bool:
        """Return whether the last listing, or with `refresh` a current one, has the shard open."""
        source = self._context.source
        if refresh:
            self._call_with_retry(lambda: source.refresh_if_stale(_MAX_SUMMARY_AGE_SECONDS))
        shard = source.shards.get(self._shard_id)
        return shard is not None and shard.is_open

    def check_retention(self) -> None:
        """Write a gap if records after the archived position have expired."""
        self._call_with_retry(self._check_retention)

    def _open_writer(self, checkpoint: Position | None, start_ms: int | None) -> None:
        source, archive = self._context.source, self._context.archive
        try:
            start = source.build_shard_start(self._shard_id, start_ms)
        except ShardExpiredError:
            # A lease can outlive its shard. Then only the archive can still know the shard's hash range.
            metadata = archive.read_shard_metadata(self._shard_id).get(self._shard_id)
            if not metadata or not metadata.start:
                raise
            start = metadata.start
        buffer_time_ms = self._context.buffer_time_ms
        self._writer = ShardWriter.open(
            archive, self._shard_id, start, checkpoint, clock=source.clock.get_now_ms, buffer_time_ms=buffer_time_ms
        )
        complete_through_ms = self._writer.complete_through_ms
        if start_ms and complete_through_ms and complete_through_ms < start_ms:
            self._write_gap(start_ms, "reading starts after them")
        elif checkpoint or not self._writer.is_new:
            self._check_retention()

    def _check_retention(self) -> None:
        source, writer = self._context.source, self._writer
        if writer.complete_through_ms is not None:
            if writer.complete_through_ms >= source.clock.get_now_ms() - MIN_RETENTION_MS:
                return
            source.refresh_if_stale(_MAX_SUMMARY_AGE_SECONDS)  # retention may have changed
        archived = ArchivedState(writer.archived_position, writer.last_arrival_ms, writer.complete_through_ms)
        oldest = source.find_oldest_record(self._shard_id)
        if end_ms := find_retention_gap_end_ms(archived, oldest, source.get_horizon_ms(), source.clock.get_now_ms()):
            self._write_gap(end_ms, "they passed the stream's retention period")
            # Without this watermark the next restart would report a second gap.
            writer.write_watermark(max(end_ms, oldest.arrival_ms - 1) if oldest else end_ms)

    def _write_gap(self, end_ms: int, reason: str) -> None:
        start_ms = self._writer.complete_through_ms
        self._writer.write_retention_gap(end_ms)
        self._log.error(
            f"any records of this time range are lost, because {reason}. The archive notes the gap",
            since=None if start_ms is None else format_time(start_ms),
            until=format_time(end_ms),
        )

    def _call_with_retry(self, call: Callable[[], None]) -> None:
        self._metrics.is_storing = True
        call_with_retry(call, timeout_seconds=self._context.outage_timeout_seconds, on_retry=self._report_retry)
        self._metrics.is_storing = False
        self._metrics.archived_through_ms = self._writer.complete_through_ms

    def _report_retry(self, error: BaseException) -> None:
        self._metrics.store_failure_count += 1
        if time.monotonic() >= self._next_warning_seconds:
            self._next_warning_seconds = time.monotonic() + _WARNING_INTERVAL_SECONDS
            self._log.warning("retrying a failed AWS call", cause=str(error))
