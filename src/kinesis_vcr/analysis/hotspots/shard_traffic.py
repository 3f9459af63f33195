"""Records without payloads that can be read shard by shard, repeatedly: from an archive, or from a spill file."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, groupby
from typing import NamedTuple, Protocol

from kinesis_vcr.analysis.hotspots.blocks import COLUMNS, WatermarkedRows
from kinesis_vcr.analysis.hotspots.grouping import Mask
from kinesis_vcr.analysis.spill import FileRange, SpillFile
from kinesis_vcr.archive.selection import IndexedChunk, Selection, ShardChunks
from kinesis_vcr.kinesis.hashing import MAX_HASH_PREFIX, HashPrefixes, truncate_hash_key
from kinesis_vcr.model.batch import Batch, get_arrival_times_ms
from kinesis_vcr.model.findings import Finding
from kinesis_vcr.model.window import Window
from kinesis_vcr.sources.archive import ArchiveSource

LARGE_CHUNK_RECORD_COUNT = 500_000


@dataclass(frozen=True)
class ShardInfo:
    shard_id: str
    hash_range: tuple[int, int] | None  # None when the shard's start.json has expired
    is_open: bool
    routes_by_partition_key: bool
    stream_arn: str | None

    @property
    def hash_prefix_range(self) -> tuple[int, int]:
        if self.hash_range is None:
            return 0, MAX_HASH_PREFIX
        return truncate_hash_key(self.hash_range[0]), truncate_hash_key(self.hash_range[1])

    def is_out_of_range(self, hash_prefixes: HashPrefixes) -> Mask:
        first_prefix, last_prefix = self.hash_prefix_range
        return (hash_prefixes < first_prefix) | (hash_prefixes > last_prefix)


class Traffic(Protocol):
    @property
    def shards(self) -> dict[str, ShardInfo]: ...

    @property
    def extent(self) -> Window | None:
        """A window that contains all the records, or None when there are none."""

    def select(self, window: Window, shard_id: str | None = None) -> Traffic:
        """Return the records in `window`, of the shard `shard_id` or of all shards."""

    def read_rows(self) -> Iterator[WatermarkedRows]:
        """Yield the rows of one shard after another."""


@dataclass(frozen=True)
class ArchivedTraffic:
    selection: Selection
    damage: set[Finding] = field(default_factory=set)  # found so far; shared with the results of `select`

    @property
    def shards(self) -> dict[str, ShardInfo]:
        return {shard.shard_id: _describe_shard(shard) for shard in self.selection.shards}

    @property
    def extent(self) -> Window | None:
        descriptors = (chunk.descriptor for shard in self.selection.shards for chunk in shard.chunks)
        time_ranges = ((descriptor.min_arrival_ms, descriptor.max_arrival_ms) for descriptor in descriptors)
        return _compute_extent(time_ranges, self.selection.window)

    def select(self, window: Window, shard_id: str | None = None) -> ArchivedTraffic:
        selection = self.selection.select_shards([shard_id]) if shard_id else self.selection
        return replace(self, selection=selection.select_window(_intersect_windows(window, selection.window)))

    def read_rows(self) -> Iterator[WatermarkedRows]:
        shards = {shard.shard_id: shard for shard in self.selection.shards}
        source = ArchiveSource(self.selection.replace_shards(self.selection.shards).sequence_shards())
        batches = source.read_batches(COLUMNS, on_damage=self.damage.add)
        for shard_id, shard_batches in groupby(batches, lambda batch: str(batch.shard_id)):
            yield from self._add_watermarks(shards[shard_id], shard_batches)

    def _add_watermarks(self, shard: ShardChunks, batches: Iterable[Batch]) -> Iterator[WatermarkedRows]:
        min_arrivals_ms = [chunk.descriptor.min_arrival_ms for chunk in shard.chunks]
        watermarks_ms = _compute_suffix_minima([*min_arrivals_ms, self.selection.window.end_ms])
        chunk_indexes = {chunk.chunk.key: index for index, chunk in reversed(list(enumerate(shard.chunks)))}
        for object_key, chunk_batches in groupby(batches, lambda batch: batch.object_key):
            if (index := chunk_indexes.get(object_key)) is None:
                # A segment that replaced listed chunks during the read. It has no watermark, so its rows stay buffered.
                yield from (WatermarkedRows(shard.shard_id, batch.rows, 0) for batch in chunk_batches)
                continue
            batch_watermarks_ms = iter(
                self._read_batch_watermarks(shard, shard.chunks[index], watermarks_ms[index + 1])
            )
            for batch in chunk_batches:
                yield WatermarkedRows(shard.shard_id, batch.rows, next(batch_watermarks_ms, watermarks_ms[index]))

    def _read_batch_watermarks(self, shard: ShardChunks, chunk: IndexedChunk, next_watermark_ms: int) -> list[int]:
        """Return a watermark for each batch of `chunk` if it is large, so that it need not be buffered whole."""
        if chunk.descriptor.record_count < LARGE_CHUNK_RECORD_COUNT:
            return []
        source = ArchiveSource(self.selection.replace_shards([replace(shard, chunks=(chunk,))]))
        batches = source.read_batches(["arrival_time"], on_damage=self.damage.add)
        min_arrivals_ms = [int(get_arrival_times_ms(batch.rows).min()) for batch in batches]
        return _compute_suffix_minima([*min_arrivals_ms, next_watermark_ms])


def _describe_shard(shard: ShardChunks) -> ShardInfo:
    if not (start := shard.start):
        return ShardInfo(shard.shard_id, None, not shard.has_ended, routes_by_partition_key=True, stream_arn=None)
    return ShardInfo(
        shard.shard_id, start.hash_range, not shard.has_ended, start.routes_by_partition_key, start.stream_arn
    )


class _SpilledBatch(NamedTuple):
    min_arrival_ms: int
    max_arrival_ms: int
    file_range: FileRange


@dataclass(frozen=True)
class SpilledTraffic:
    """The records of a source that can be read only once, such as a live stream."""

    shards: dict[str, ShardInfo]
    window: Window
    spill_file: SpillFile
    batches_by_shard: dict[str, list[_SpilledBatch]] = field(default_factory=dict)

    def add_batch(self, batch: Batch) -> None:
        times_ms = get_arrival_times_ms(batch.rows)
        file_range = self.spill_file.write_table(batch.rows.select(COLUMNS))
        spilled = _SpilledBatch(int(times_ms.min()), int(times_ms.max()), file_range)
        self.batches_by_shard.setdefault(str(batch.shard_id), []).append(spilled)

    @property
    def extent(self) -> Window | None:
        batches = (batch for batches in self.batches_by_shard.values() for batch in batches)
        return _compute_extent(((batch.min_arrival_ms, batch.max_arrival_ms) for batch in batches), self.window)

    def select(self, window: Window, shard_id: str | None = None) -> SpilledTraffic:
        batches_by_shard = {shard_id: self.batches_by_shard[shard_id]} if shard_id else self.batches_by_shard
        return replace(self, window=_intersect_windows(window, self.window), batches_by_shard=batches_by_shard)

    def read_rows(self) -> Iterator[WatermarkedRows]:
        window = self.window
        for shard_id, shard_batches in self.batches_by_shard.items():
            batches = [batch for batch in shard_batches if window.overlaps(batch.min_arrival_ms, batch.max_arrival_ms)]
            watermarks_ms = _compute_suffix_minima([batch.min_arrival_ms for batch in batches])
            for batch, watermark_ms in zip(batches, watermarks_ms, strict=True):
                rows = self.spill_file.read_table(batch.file_range)
                if not window.contains(batch.min_arrival_ms, batch.max_arrival_ms):
                    times_ms = get_arrival_times_ms(rows)
                    rows = rows.filter((times_ms >= window.start_ms) & (times_ms < window.end_ms))
                if len(rows):
                    yield WatermarkedRows(shard_id, rows, watermark_ms)


def _compute_suffix_minima(values: Sequence[int]) -> list[int]:
    return list(accumulate(reversed(values), min))[::-1]


def _compute_extent(time_ranges: Iterable[tuple[int, int]], window: Window) -> Window | None:
    """Return the smallest part of `window` that contains its overlap with each of the inclusive `time_ranges`."""
    overlapping = [time_range for time_range in time_ranges if window.overlaps(*time_range)]
    if not overlapping:
        return None
    starts_ms, ends_ms = zip(*overlapping, strict=True)
    return _intersect_windows(Window(min(starts_ms), max(ends_ms) + 1), window)


def _intersect_windows(first: Window, second: Window) -> Window:
    return Window(max(first.start_ms, second.start_ms), min(first.end_ms, second.end_ms))
