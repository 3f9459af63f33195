"""`FilteredSource`: the records of a source that match a filter. Every command that takes filters reads through it."""

import os
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import batched
from threading import Event

import numpy as np

from kinesis_vcr.archive.archive import Archive
from kinesis_vcr.archive.reader import read_indexes, read_records
from kinesis_vcr.archive.selection import IndexedChunk, Selection, select
from kinesis_vcr.kinesis.stream_identifier import StreamIdentifier
from kinesis_vcr.model.batch import Batch
from kinesis_vcr.model.coverage import Coverage
from kinesis_vcr.model.findings import DamageHandler, Finding, raise_damage
from kinesis_vcr.model.position import Position
from kinesis_vcr.model.timestamps import get_now_ms
from kinesis_vcr.model.window import ALL_TIME, Window
from kinesis_vcr.runtime.aws import Aws
from kinesis_vcr.runtime.errors import UsageError, VcrError
from kinesis_vcr.runtime.prefetch import map_with_prefetch
from kinesis_vcr.sources.archive import ArchiveSource
from kinesis_vcr.sources.filters import RecordFilter
from kinesis_vcr.sources.matching import (
    Mask,
    RecordMatcher,
    get_matcher,
    group_batches,
    report_first_only,
    report_undecodable,
)
from kinesis_vcr.sources.search_statistics import SearchStatistics
from kinesis_vcr.sources.source import RecordSource, SourceShard, SourceSize
lazy from kinesis_vcr.sources.live_source import ReadMethod, open_live_source

_MAX_THREAD_COUNT = 4  # with more, the GIL is the limit


@dataclass(frozen=True)
class FilteredSource:
    """`size` is that of the unfiltered source. Reading adds to `statistics`; each part of a `split` has its own."""

    source: RecordSource
    record_filter: RecordFilter
    statistics: SearchStatistics = field(default_factory=SearchStatistics)

    @property
    def window(self) -> Window:
        return self.source.window

    @property
    def shards(self) -> Sequence[SourceShard]:
        return self.source.shards

    @property
    def size(self) -> SourceSize:
        return self.source.size

    @property
    def coverage(self) -> Coverage:
        return self.source.coverage

    def select_shard(self, shard_id: str, after: Position | None = None) -> FilteredSource:
        return replace(self, source=self.source.select_shard(shard_id, after))

    def split(self, count: int) -> list[FilteredSource]:
        return [FilteredSource(part, self.record_filter) for part in self.source.split(count)]

    def read_batches(
        self, columns: Sequence[str] | None = None, *, on_damage: DamageHandler = raise_damage
    ) -> Generator[Batch]:
        """Yield the matching records. A payload that must be searched and cannot be decoded goes to `on_damage`."""
        if not self.record_filter:
            yield from self.source.read_batches(columns, on_damage=on_damage)
            return
        matcher = get_matcher(self.record_filter)
        on_damage = report_first_only(on_damage)
        needed_columns = None if columns is None else sorted({*columns, *matcher.columns})
        with ExitStack() as stack:
            needs_data = needed_columns is None or "data" in needed_columns
            if isinstance(self.source, ArchiveSource) and needs_data and matcher.has_index_conditions:
                # The reader then fetches only the blocks that hold a candidate.
                batches = read_records(
                    self.source.selection,
                    on_damage=on_damage,
                    read_ahead=self.source.read_ahead,
                    row_filter=matcher.match_index,
                )
            else:
                batches = self.source.read_batches(needed_columns, on_damage=on_damage)
            if isinstance(batches, Generator):
                stack.enter_context(closing(batches))
            match_group = partial(_match_group, matcher)
            if matcher.needs_payloads:
                results = map_groups(match_group, batches, self.source)
            else:
                results = (match_group([batch]) for batch in batches)
            for group, masks, statistics, findings in results:
                self.statistics.merge(statistics)
                for finding in findings:
                    report_undecodable(finding, on_damage)
                for batch, mask in zip(group, masks, strict=True):
                    yield from _select_rows(batch, mask)
                if self._is_past_sequence_range(group[-1]):
                    return

    def _is_past_sequence_range(self, batch: Batch) -> bool:
        last = self.record_filter.to_sequence
        if not last or batch.shard_id not in self.record_filter.shard_ids:
            return False
        return int(batch.rows["sequence_number"][-1].as_py()) > int(last)


def map_groups[Result](
    function: Callable[[list[Batch]], Result], batches: Iterable[Batch], source: RecordSource
) -> Iterator[Result]:
    """Yield `function(group)` for consecutive groups of the `batches` of `source`.

    An archive is processed in large groups on several threads, since Arrow and DuckDB release the GIL. The batches of
    a live stream must not wait for later ones, and a reader with a limit on its read-ahead must not hold many.
    """
    if isinstance(source, ArchiveSource) and source.read_ahead is None:
        return map_with_prefetch(function, group_batches(batches), min(os.process_cpu_count() or 1, _MAX_THREAD_COUNT))
    return (function([batch]) for batch in batches)


def _match_group(
    matcher: RecordMatcher, group: list[Batch]
) -> tuple[list[Batch], list[Mask], SearchStatistics, list[Finding]]:
    statistics = SearchStatistics()
    findings: list[Finding] = []
    return group, matcher.match_batches(group, statistics, findings.append), statistics, findings


def _select_rows(batch: Batch, mask: Mask) -> Iterator[Batch]:
    if mask.all():
        yield batch
    elif batch.shard_id is None:
        # A line number is the only position that a legacy record has, so each batch must be consecutive lines.
        run_bounds = np.flatnonzero(np.diff(mask, prepend=False, append=False)).tolist()
        for start, stop in batched(run_bounds, 2, strict=True):
            yield replace(batch, rows=batch.rows[start:stop], first_line=batch.first_line + start)
    elif mask.any():
        yield replace(batch, rows=batch.rows.filter(mask))


def select_archive_source(archive: Archive, window: Window | None, record_filter: RecordFilter) -> FilteredSource:
    """Return the records of `archive` in `window` that match. With a sequence range, `window` may be None."""
    _check_filter(record_filter, window, archive.layout.stream)
    if record_filter.has_sequence_range:
        return _select_sequence_range(archive, window, record_filter)
    selection = select(archive, window or ALL_TIME, shard_ids=record_filter.shard_ids, keys=record_filter.keys)
    return FilteredSource(ArchiveSource(selection), record_filter)


@contextmanager
def open_filtered_stream(
    aws: Aws,
    stream: StreamIdentifier | str,
    window: Window | None,
    record_filter: RecordFilter,
    *,
    method: ReadMethod | None = None,
    follow: bool = False,
    stop: Event | None = None,
) -> Iterator[FilteredSource]:
    """Yield the matching records of the stream itself. With `follow` or a sequence range, `window` may be None."""
    stream = StreamIdentifier.parse(str(stream))
    _check_filter(record_filter, window or (ALL_TIME if follow else None), stream.name)
    is_whole_retention = window is None and record_filter.has_sequence_range
    with open_live_source(
        aws,
        stream,
        ALL_TIME if is_whole_retention else window,
        shard_ids=record_filter.shard_ids,
        method=method or ReadMethod.POLL,
        follow=follow,
        stop=stop,
    ) as source:
        if not record_filter.has_sequence_range:
            yield FilteredSource(source, record_filter)
            return
        if len(source.shards) != 1:
            raise UsageError("Sequence numbers are ordered only within a shard. Give that shard in --shard-ids.")
        shard_id = source.shards[0].shard_id
        if is_whole_retention:
            start_ms = max(source.summary.described_at_ms - source.summary.retention_ms, source.summary.created_at_ms)
            source = replace(source, window=Window(start_ms, source.end_ms))
            if record_filter.from_sequence:
                source = source.select_shard(shard_id, after=Position(record_filter.from_sequence, -1))
        yield FilteredSource(source, replace(record_filter, shard_ids=[shard_id]))


def _check_filter(record_filter: RecordFilter, window: Window | None, stream_name: str) -> None:
    """Raise UsageError for an invalid filter before any record is read."""
    get_matcher(record_filter)
    if window is None and not record_filter.has_sequence_range:
        raise UsageError("START is missing. Give a window, such as 2h, or a sequence range or --lambda-failure.")
    failure = record_filter.lambda_failure
    if failure and StreamIdentifier.parse(failure.stream_arn).name != stream_name:
        raise UsageError(f"The batch in --lambda-failure is from {failure.stream_arn}, and not from {stream_name}.")


def _select_sequence_range(archive: Archive, window: Window | None, record_filter: RecordFilter) -> FilteredSource:
    """Select the chunks of a sequence range, and narrow the window to them so that gaps elsewhere do not count."""
    failure = record_filter.lambda_failure
    search_window = window or (failure.search_window if failure else ALL_TIME)
    selection = select(archive, search_window, shard_ids=record_filter.shard_ids)
    bounds = [int(text) if text else None for text in (record_filter.from_sequence, record_filter.to_sequence)]
    first, last = bounds
    if not record_filter.shard_ids:
        shard_id = _find_shard(selection, [bound for bound in bounds if bound is not None])
        record_filter = replace(record_filter, shard_ids=[shard_id])
    chunks = [
        chunk for shard in selection.shards if shard.shard_id in record_filter.shard_ids for chunk in shard.chunks
    ]

    def is_in_range(chunk: IndexedChunk) -> bool:
        starts_too_late = last is not None and chunk.descriptor.first_sequence > last
        ends_too_early = first is not None and chunk.descriptor.last_position.sequence < first
        return not (starts_too_late or ends_too_early)

    # An end of the range that is not inside a chunk extends to the neighboring chunk, over any gap before it.
    previous = [chunk for chunk in chunks if first is not None and chunk.descriptor.first_sequence <= first][-1:]
    following = [chunk for chunk in chunks if last is not None and chunk.descriptor.last_position.sequence >= last][:1]
    spanned = [chunk.descriptor for chunk in (*previous, *filter(is_in_range, chunks), *following)]
    start_ms, end_ms = search_window.start_ms, search_window.end_ms
    if previous:
        start_ms = max(start_ms, min(descriptor.min_arrival_ms for descriptor in spanned))
    if following:
        end_ms = min(end_ms, max(descriptor.max_arrival_ms for descriptor in spanned) + 1)
    elif search_window == ALL_TIME:
        end_ms = max([get_now_ms(), *(descriptor.max_arrival_ms + 1 for descriptor in spanned)])
    selection = select(archive, Window(start_ms, end_ms), shard_ids=record_filter.shard_ids, keys=record_filter.keys)
    coverage = selection.coverage
    if failure and not (previous and following) and not (coverage.problems or coverage.pending):
        raise VcrError(
            f"The archive does not hold the whole batch of --lambda-failure in {search_window}. "
            f"{archive.describe_extent()} --live reads the stream itself."
        )
    return FilteredSource(ArchiveSource(selection.filter_chunks(is_in_range)), record_filter)


def _find_shard(selection: Selection, sequence_numbers: list[int]) -> str:
    """Return the only shard of `selection`, or the only one that has a record with one of `sequence_numbers`."""
    if len(selection.shards) == 1:
        return selection.shards[0].shard_id

    def spans_a_number(chunk: IndexedChunk) -> bool:
        descriptor = chunk.descriptor
        return any(descriptor.first_sequence <= n <= descriptor.last_position.sequence for n in sequence_numbers)

    texts = set(map(str, sequence_numbers))
    shard_ids = {
        batch.shard_id
        for batch in read_indexes(selection.filter_chunks(spans_a_number), ["sequence_number"])
        if batch.shard_id and not texts.isdisjoint(batch.rows["sequence_number"].to_pylist())
    }
    if len(shard_ids) != 1:
        raise UsageError(
            f"{len(shard_ids)} shards have a record with the given sequence number. Name the shard in --shard-ids."
        )
    return shard_ids.pop()
