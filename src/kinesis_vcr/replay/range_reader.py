"""The input side of a worker: its cursors, their schedule and their threads."""

from collections.abc import Callable
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from typing import Any, override

from kinesis_vcr.model.findings import DamageError, Finding, FindingKind
from kinesis_vcr.model.shard_graph import ShardGraph
from kinesis_vcr.replay.entries import CursorRanges, EncodedRange, EntryEncoder
from kinesis_vcr.replay.options import ReplayOptions
from kinesis_vcr.replay.read_scheduler import MAX_OPEN_SHARDS, ReadBudget, ReadScheduler
from kinesis_vcr.replay.replay_source import ReplaySource
from kinesis_vcr.replay.routing import get_hash_range
from kinesis_vcr.replay.shard_cursor import BatchReader, ShardCursor
from kinesis_vcr.replay.state import PartProgress, RecordRange, ReplayState, ShardProgress
from kinesis_vcr.runtime.errors import VcrError

_REMOTE_THREAD_COUNT = 16
_QUEUED_READ_COUNT = 3  # Beyond the thread count, so that no thread waits for the worker's loop.
_MANY_SHARDS_PAUSE_BYTES = 1024 * 1024
_FILTERED_PAUSE_BYTES = 64 * 1024 * 1024  # Bounds a read that finds no match, and so the time to stop.


@dataclass(frozen=True)
class ReadResult:
    cursor_index: int
    progress: ShardProgress | None  # See `ShardCursor.get_progress`.
    content: tuple[RecordRange, EncodedRange] | None


@dataclass(frozen=True)
class CursorSpec:
    part_index: int
    shard_id: str
    parent_shard_ids: tuple[str, ...]
    ranges: CursorRanges


class _InlineExecutor(Executor):
    """For reads that never wait. A second busy thread would contend for the GIL at every array operation."""

    @override
    def submit(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            future.set_result(function(*args, **kwargs))
        except VcrError as error:
            future.set_exception(error)
        return future


class RangeReader:
    """Has one cursor for each source shard of each of `parts`."""

    def __init__(
        self,
        source: ReplaySource,
        state: ReplayState,
        parts: dict[int, PartProgress],
        options: ReplayOptions,
        encoder: EntryEncoder,
        budget: ReadBudget,
    ) -> None:
        self._options, self._encoder = options, encoder
        self.skipped_damage: dict[str, None] = {}
        self.specs = [spec for part_index in parts for spec in _list_cursor_specs(source, state, part_index)]
        pause_bytes = _FILTERED_PAUSE_BYTES if source.is_filtered else None
        if len(self.specs) > budget.get_open_shard_limit(len(self.specs)) or len(self.specs) > MAX_OPEN_SHARDS:
            pause_bytes = _MANY_SHARDS_PAUSE_BYTES
        coverage = source.unfiltered.coverage
        self._cursors = []
        for spec in self.specs:
            gaps = [gap for gap in coverage.missing if gap.shard_id in {None, spec.shard_id}]
            reader = BatchReader(partial(source.read_shard, spec.shard_id, pause_bytes), gaps, self._handle_damage)
            self._cursors.append(ShardCursor(reader, parts[spec.part_index].shards.get(spec.shard_id)))
        thread_count = 0
        if coverage.live:
            thread_count = budget.get_open_shard_limit(len(self.specs))
        elif source.unfiltered.size.is_remote:
            thread_count = _REMOTE_THREAD_COUNT
        elif options.transform or source.is_filtered:
            thread_count = 1
        self._executor = ThreadPoolExecutor(thread_count, "read") if thread_count else _InlineExecutor()
        parent_ids = {
            f"{spec.part_index}/{spec.shard_id}": [f"{spec.part_index}/{parent}" for parent in spec.parent_shard_ids]
            for spec in self.specs
        }
        max_reads = thread_count + _QUEUED_READ_COUNT if thread_count else 1
        self.scheduler = ReadScheduler(list(parent_ids), ShardGraph(parent_ids), budget, max_reads)

    def list_progress(self) -> list[ShardProgress | None]:
        return [cursor.get_progress() for cursor in self._cursors]

    def start_reads(self) -> list[Future[ReadResult]]:
        """Start the reads that the memory budget allows. Pass each result to `finish_read`."""
        return [self._executor.submit(self._read_range, *arguments) for arguments in self.scheduler.start_reads()]

    def finish_read(self, result: ReadResult) -> None:
        cursor = self._cursors[result.cursor_index]
        if result.content:
            entries = result.content[1].entries
            self.scheduler.reserve_memory(result.cursor_index, entries.sizes, entries.arrival_times_ms)
        self.scheduler.finish_read(result.cursor_index, is_open=cursor.reader.holds_buffers, has_ended=cursor.has_ended)

    def close(self) -> None:
        """Abandon the reads in progress: a transform may never return."""
        self._executor.shutdown(wait=False, cancel_futures=True)
        for cursor, is_reading in zip(self._cursors, self.scheduler.is_reading, strict=True):
            if not is_reading:
                cursor.reader.close()

    def _read_range(self, cursor_index: int, max_queue_bytes: int) -> ReadResult:
        cursor, content = self._cursors[cursor_index], None
        if range_batch := cursor.read_range(max_queue_bytes):
            content = range_batch.record_range, self._encoder.encode(range_batch, self.specs[cursor_index].ranges)
        return ReadResult(cursor_index, cursor.get_progress(), content)

    def _handle_damage(self, finding: Finding) -> None:
        is_allowed_gap = self._options.allow_gaps and finding.kind is FindingKind.GAP
        if not (self._options.skip_damaged or is_allowed_gap):
            raise DamageError(finding)
        self.skipped_damage[str(finding)] = None


def _list_cursor_specs(source: ReplaySource, state: ReplayState, part_index: int) -> list[CursorSpec]:
    part_start, part_end = part_range = state.part_ranges[part_index]
    specs = []
    for shard in source.shards:
        ownership_range = state.ownership_ranges.get(shard.shard_id)
        if ownership_range and ownership_range[0] <= part_end and part_start <= ownership_range[1]:
            ranges = CursorRanges(get_hash_range(shard), ownership_range, part_range)
            specs.append(CursorSpec(part_index, shard.shard_id, shard.parent_shard_ids, ranges))
    return specs
