"""Read the unsent records of one source shard, one range at a time.

A cursor reads the pending and skipped ranges of the saved progress in order, and then all that follows the saved
position. Wherever records may be missing, it ends the current range and adds a `SkippedRange`.
"""

import time
from collections import deque
from collections.abc import Callable, Generator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kinesis_vcr.archive.format.positions import count_rows_through
from kinesis_vcr.model.batch import Batch, get_arrival_times_ms, get_base64_payloads, get_position
from kinesis_vcr.model.findings import DamageHandler, Finding
from kinesis_vcr.model.position import Position
from kinesis_vcr.replay.state import RecordRange, ShardProgress, SkippedRange

#: Yields None wherever it holds no buffers, so that reading can pause there at no cost in memory.
BatchGenerator = Generator[Batch | None]
#: Returns the batches that follow a position, and reports damage between the batches that precede and follow it.
OpenBatches = Callable[[Position | None, DamageHandler], BatchGenerator]

ENTRY_OVERHEAD_BYTES = 250

# These two keep tiny chunks and slow sources from delaying a write.
_MAX_BATCHES_PER_RANGE = 64
_MAX_SECONDS_PER_RANGE = 0.25
_MAX_BATCHES_PER_SEEK = 8  # To skip more batches than this, reopening the shard is cheaper.
_ARRIVAL_TIME_TOLERANCE_MS = 60_000  # Arrival times within a shard are not monotonic.


def estimate_queue_bytes(payload_sizes: NDArray[np.integer]) -> NDArray[np.int64]:
    """Return the memory that each record takes while it is queued, with its payload in Base64."""
    return payload_sizes.astype(np.int64, copy=False) * 4 // 3 + ENTRY_OVERHEAD_BYTES


@dataclass(frozen=True)
class RangeBatch:
    record_range: RecordRange
    batch: Batch  # The unsent records of the range.
    row_indexes: NDArray[np.intp]  # Their indexes in the range.


class BatchReader:
    """A shard's batches with lookahead. `position` is that of the last record that was consumed or skipped."""

    def __init__(self, open_batches: OpenBatches, gaps: Sequence[Finding], on_damage: DamageHandler) -> None:
        self._open_batches, self._gaps, self._on_damage = open_batches, gaps, on_damage
        self._batches: BatchGenerator | None = None
        self.next_batch: Batch | None = None
        self._previous_object: tuple[str, int] | None = None  # The key and last arrival time of the previous batch.
        self.position: Position | None = None
        self.follows_gap = False  # Records may be missing between `position` and the next batch.
        self.holds_buffers = False
        self.is_exhausted = False

    def close(self) -> None:
        if self._batches:
            self._batches.close()
        self._batches = self.next_batch = self._previous_object = None
        self.follows_gap = self.holds_buffers = self.is_exhausted = False

    def seek(self, after: Position | None) -> None:
        """Continue with the first record that follows `after`."""
        if after == self.position:
            return
        if self._batches and after and (not self.position or self.position < after):
            for _ in range(_MAX_BATCHES_PER_SEEK):
                if batch := self.peek():
                    if row_count := count_rows_through(batch.rows, after):
                        self.consume(row_count)
                    if self.next_batch:
                        self.position = after
                        return
        self.close()
        self.position = after

    def peek(self) -> Batch | None:
        """Return the next batch. None means a point to pause at, or the end if `is_exhausted`."""
        if self.next_batch or self.is_exhausted:
            return self.next_batch
        self._batches = self._batches or self._open_batches(self.position, self._report_damage)
        try:
            batch = next(self._batches)
        except StopIteration:
            batch, self.is_exhausted = None, True
        self.holds_buffers = batch is not None
        if batch:
            self.follows_gap |= self._is_after_known_gap(batch)
            self._previous_object = batch.object_key, int(get_arrival_times_ms(batch.rows)[-1])
            if self.position and get_position(batch.rows, 0) <= self.position:
                batch = replace(batch, rows=batch.rows.slice(count_rows_through(batch.rows, self.position)))
            self.next_batch = batch if len(batch.rows) else None
        return self.next_batch

    def consume(self, row_count: int) -> Batch:
        """Remove and return at most `row_count` rows of the batch that `peek` returned."""
        batch = self.next_batch
        assert batch
        self.next_batch, self.follows_gap = None, False
        if row_count < len(batch.rows):
            self.next_batch = replace(batch, rows=batch.rows.slice(row_count))
            batch = replace(batch, rows=batch.rows.slice(0, row_count))
        self.position = get_position(batch.rows, -1)
        return batch

    def _report_damage(self, finding: Finding) -> None:
        self._on_damage(finding)
        self.follows_gap = True

    def _is_after_known_gap(self, batch: Batch) -> bool:
        """Return whether a gap may precede `batch`. A false positive only makes a later run read the range again."""
        previous_key, previous_ms = self._previous_object or (None, 0)
        if not self._gaps or batch.object_key == previous_key:
            return False
        start_ms = previous_ms - _ARRIVAL_TIME_TOLERANCE_MS
        end_ms = int(get_arrival_times_ms(batch.rows)[0]) + _ARRIVAL_TIME_TOLERANCE_MS
        return any((gap.since or 0) <= end_ms and start_ms <= (gap.until or start_ms) for gap in self._gaps)


class ShardCursor:
    """Not thread-safe: one thread at a time may call it."""

    def __init__(self, reader: BatchReader, saved: ShardProgress | None) -> None:
        self.reader = reader
        saved_ranges: list[RecordRange | SkippedRange] = [*saved.pending_ranges, *saved.skipped_ranges] if saved else []
        self._unread_ranges = deque(sorted(saved_ranges, key=lambda saved_range: saved_range.last))
        self._skipped_ranges: list[SkippedRange] = []
        self._position = saved.position if saved else None
        self.has_ended = False

    def get_progress(self) -> ShardProgress | None:
        """Return the progress as it will be once every range that `read_range` has returned is acknowledged."""
        if not self._position:
            return None
        pending_ranges = [unread for unread in self._unread_ranges if isinstance(unread, RecordRange)]
        skipped_ranges = [unread for unread in self._unread_ranges if isinstance(unread, SkippedRange)]
        return ShardProgress(self._position, tuple(pending_ranges), (*self._skipped_ranges, *skipped_ranges))

    def read_range(self, max_queue_bytes: int) -> RangeBatch | None:
        """Return the next range, of about `max_queue_bytes` at most. None is the end only if `has_ended`."""
        if not self._unread_ranges:
            batches = self._read_batches(self._position, None, max_queue_bytes)
            self._position, self.has_ended = self.reader.position, self.reader.is_exhausted
            return _build_range(batches)
        unread = self._unread_ranges.popleft()
        if isinstance(unread, RecordRange):
            return self._read_pending_range(unread)
        return self._read_skipped_range(unread, max_queue_bytes)

    def _read_batches(self, after: Position | None, last: Position | None, max_queue_bytes: int) -> list[Batch]:
        """Return consecutive batches that follow `after`, through `last` at most."""
        reader, deadline = self.reader, time.monotonic() + _MAX_SECONDS_PER_RANGE
        reader.seek(after)
        batches: list[Batch] = []
        while batch := reader.peek():
            row_count = count_rows_through(batch.rows, last) if last else len(batch.rows)
            if not row_count or (reader.follows_gap and batches):
                break
            if reader.follows_gap:
                self._skipped_ranges.append(
                    SkippedRange(reader.position, _get_predecessor(get_position(batch.rows, 0)))
                )
            cumulative_bytes = estimate_queue_bytes(batch.rows["payload_size"].to_numpy()).cumsum()
            batches.append(reader.consume(min(row_count, int(cumulative_bytes.searchsorted(max_queue_bytes)) + 1)))
            max_queue_bytes -= int(cumulative_bytes[-1])
            # With less than half a batch of room, the next batch would be read only to be held.
            is_full = max_queue_bytes < cumulative_bytes[-1] // 2 or len(batches) == _MAX_BATCHES_PER_RANGE
            if is_full or time.monotonic() > deadline:
                break
        return batches

    def _read_skipped_range(self, skipped: SkippedRange, max_queue_bytes: int) -> RangeBatch | None:
        reader = self.reader
        batches = self._read_batches(skipped.after, skipped.last, max_queue_bytes)
        remainder = SkippedRange(reader.position, skipped.last)
        if reader.position == skipped.last:
            return _build_range(batches)
        if batches or not (reader.next_batch or reader.is_exhausted):
            self._unread_ranges.appendleft(remainder)
        elif reader.follows_gap or reader.is_exhausted:
            self._skipped_ranges.append(remainder)
        return _build_range(batches)

    def _read_pending_range(self, pending: RecordRange) -> RangeBatch | None:
        reader, after = self.reader, _get_predecessor(pending.first)
        reader.seek(after)
        batches, record_count = [], 0
        while reader.position != pending.last and record_count <= pending.record_count and not reader.is_exhausted:
            if batch := reader.peek():
                if not (row_count := count_rows_through(batch.rows, pending.last)):
                    break
                batches.append(reader.consume(row_count))
                record_count += row_count
        if record_count != pending.record_count or reader.position != pending.last:
            # Records were erased, damaged or restored, so `pending_bitmap` is invalid. Resend the whole range.
            self._unread_ranges.appendleft(SkippedRange(after, pending.last))
            return None
        batch = _concat_batches(batches)
        row_indexes = np.flatnonzero(np.unpackbits(np.frombuffer(pending.pending_bitmap, np.uint8)))
        return RangeBatch(pending, replace(batch, rows=batch.rows.take(row_indexes)), row_indexes)


def _get_predecessor(position: Position) -> Position:
    """Return a bound that precedes `position` and is not less than the position of any earlier record."""
    return Position(position.sequence_number, position.sub_sequence_number - 1)


def _build_range(batches: list[Batch]) -> RangeBatch | None:
    if not batches:
        return None
    batch = _concat_batches(batches)
    rows = batch.rows
    record_range = RecordRange(get_position(rows, 0), get_position(rows, -1), len(rows), b"")
    return RangeBatch(record_range, batch, np.arange(len(rows)))


def _concat_batches(batches: list[Batch]) -> Batch:
    tables = [batch.rows for batch in batches]
    if len({table["data"].type for table in tables}) > 1:  # Chunks and segments differ in their payload encoding.
        tables = [table.drop_columns("data").append_column("data", get_base64_payloads(table)) for table in tables]
    return replace(batches[0], rows=pa.concat_tables(tables))
