"""`Selection`: the chunks that a reader needs for a window, their order, and the window's coverage."""

import heapq
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass, replace
from datetime import datetime

from kinesis_vcr.archive.archive import Archive
from kinesis_vcr.archive.chain import sort_chunks
from kinesis_vcr.archive.coverage_proof import prove_coverage
from kinesis_vcr.archive.format.keys import ChunkDescriptor, ErasureDescriptor, hash_sequence_number
from kinesis_vcr.archive.format.legacy_chunk import LegacyChunk, deduplicate_legacy_chunks
from kinesis_vcr.archive.format.shard_metadata import ShardMetadata, ShardStart
from kinesis_vcr.archive.gap_analysis import GapAnalysis, analyze_gaps
from kinesis_vcr.archive.lineage import HashTiling, build_shard_graph, tile_hash_space
from kinesis_vcr.archive.listing import ArchiveListing, list_window
from kinesis_vcr.model.coverage import Coverage
from kinesis_vcr.model.findings import Finding, FindingKind
from kinesis_vcr.model.position import Position
from kinesis_vcr.model.shard_graph import ShardGraph, normalize_shard_id
from kinesis_vcr.model.window import Window, parse_window
from kinesis_vcr.runtime.errors import UsageError
from kinesis_vcr.storage.store import StoredObject

_MAX_LISTINGS = 8
_MAX_NAMED_SHARDS = 10
# The cost of opening an object, in records, and the assumed size of a line in a legacy chunk.
_OBJECT_COST = 5000
_LEGACY_LINE_BYTES = 100


@dataclass(frozen=True, slots=True)
class IndexedChunk:
    """A chunk with its index, or a segment, which is both."""

    descriptor: ChunkDescriptor
    index: StoredObject
    chunk: StoredObject
    skip_through: Position | None = None  # An earlier chunk holds the records up to this position.
    erasures: tuple[ErasureDescriptor, ...] = ()  # Those that may name some of its records.


ChunkRef = IndexedChunk | LegacyChunk


@dataclass(frozen=True)
class ShardChunks:
    """One shard's chunks, in order."""

    shard_id: str
    parent_shard_ids: tuple[str, ...]  # The nearest ancestors that have chunks. They must be read first.
    start: ShardStart | None  # None if it has expired.
    has_ended: bool
    chunks: tuple[IndexedChunk, ...]

    def replace_chunks(self, chunks: Iterable[IndexedChunk]) -> ShardChunks:
        return replace(self, chunks=tuple(chunks))

    def skip_through(self, position: Position) -> ShardChunks:
        """Return the shard without the records up to and including `position`."""
        chunks = [chunk for chunk in self.chunks if chunk.descriptor.last_position > position]
        if chunks:
            chunks[0] = replace(chunks[0], skip_through=max(position, chunks[0].skip_through or position))
        return self.replace_chunks(chunks)


@dataclass(frozen=True)
class Selection:
    """It can be pickled. The methods that narrow it return a selection for reading only, without coverage."""

    archive: Archive
    window: Window
    keys: frozenset[str] = frozenset()  # The partition keys to read; empty for all.
    shards: tuple[ShardChunks, ...] = ()  # Sorted by ID, so parents are first.
    legacy_chunks: tuple[LegacyChunk, ...] = ()
    findings: tuple[Finding, ...] = ()  # What the listing shows: gaps, damage and notes.
    superseded_chunks: tuple[IndexedChunk, ...] = ()  # Those whose records are all in `shards` too.
    proved_coverage: Coverage | None = None

    @property
    def coverage(self) -> Coverage:
        return self.proved_coverage or Coverage(self.archive.layout.stream, False, self.window, None)

    @property
    def gaps(self) -> list[Finding]:
        return list(self.coverage.gaps)

    @property
    def complete_through(self) -> int | None:
        """Epoch milliseconds, at most the window's end; None if unknown."""
        return self.coverage.complete_through_ms

    @property
    def chunk_count(self) -> int:
        return len(self.legacy_chunks) + sum(len(shard.chunks) for shard in self.shards)

    @property
    def listed_record_count(self) -> int:
        """The records in the indexed chunks, before the window, overlaps, erasures and `keys` exclude any."""
        return sum(chunk.descriptor.record_count for shard in self.shards for chunk in shard.chunks)

    def replace_shards(self, shards: Iterable[ShardChunks]) -> Selection:
        """Return a selection of `shards` alone, without legacy chunks."""
        return Selection(self.archive, self.window, self.keys, shards=tuple(shards))

    def replace_legacy_chunks(self, chunks: Iterable[LegacyChunk]) -> Selection:
        """Return a selection of the legacy `chunks` alone."""
        return Selection(self.archive, self.window, self.keys, legacy_chunks=tuple(chunks))

    def select_shards(self, shard_ids: Collection[str]) -> Selection:
        """Return a selection of `shard_ids` alone, without legacy chunks."""
        graph = self.build_graph().select_shards([item.shard_id for item in self.shards if item.shard_id in shard_ids])
        return self.replace_shards(
            replace(shard, parent_shard_ids=graph.get_parent_ids(shard.shard_id))
            for shard in self.shards
            if shard.shard_id in shard_ids
        )

    def select_window(self, window: Window) -> Selection:
        """Return a selection of the indexed records in `window`, which must lie within this one's."""
        narrowed = self.filter_chunks(
            lambda chunk: window.overlaps(chunk.descriptor.min_arrival_ms, chunk.descriptor.max_arrival_ms)
        )
        return Selection(self.archive, window, self.keys, narrowed.shards)

    def filter_chunks(self, predicate: Callable[[IndexedChunk], bool]) -> Selection:
        """Return this selection with only the indexed chunks that satisfy `predicate`. The coverage is kept."""
        return replace(self, shards=tuple(item.replace_chunks(filter(predicate, item.chunks)) for item in self.shards))

    def sequence_shards(self) -> Selection:
        """Return a selection of the indexed chunks that is read one whole shard after another."""
        shards: list[ShardChunks] = []
        for shard in self.shards:
            shards.append(replace(shard, parent_shard_ids=(shards[-1].shard_id,) if shards else ()))
        return self.replace_shards(shards)

    def build_graph(self) -> ShardGraph:
        return ShardGraph({shard.shard_id: shard.parent_shard_ids for shard in self.shards})

    def iter_chunks(self) -> Iterator[ChunkRef]:
        """Yield the legacy chunks, then the others roughly by arrival time: each shard in order, parents first."""
        yield from self.legacy_chunks
        chunks_by_shard = {shard.shard_id: shard.chunks for shard in self.shards}
        sorter = self.build_graph().create_sorter()
        heap: list[tuple[int, str, int]] = []  # The arrival time, shard ID and index of each ready shard's next chunk.

        def schedule_chunk(shard_id: str, index: int) -> None:
            chunks = chunks_by_shard[shard_id]
            if index < len(chunks):
                heapq.heappush(heap, (chunks[index].descriptor.min_arrival_ms, shard_id, index))
            else:
                sorter.done(shard_id)

        while sorter.is_active():
            if ready_ids := sorter.get_ready():
                for shard_id in ready_ids:
                    schedule_chunk(shard_id, 0)
            else:
                _, shard_id, index = heapq.heappop(heap)
                yield chunks_by_shard[shard_id][index]
                schedule_chunk(shard_id, index + 1)

    def split(self, count: int) -> list[Selection]:
        """Return at most `count` disjoint selections of similar cost, split by shard and then by time."""
        chunks: list[ChunkRef] = [*self.legacy_chunks, *(chunk for shard in self.shards for chunk in shard.chunks)]
        total_cost, cumulative_cost = sum(map(_estimate_cost, chunks)), 0
        parts: dict[int, tuple[list[LegacyChunk], dict[str, list[IndexedChunk]]]] = {}
        for chunk in chunks:
            legacy_chunks, chunks_by_shard = parts.setdefault(cumulative_cost * count // total_cost, ([], {}))
            if isinstance(chunk, LegacyChunk):
                legacy_chunks.append(chunk)
            else:
                chunks_by_shard.setdefault(chunk.descriptor.shard_id, []).append(chunk)
            cumulative_cost += _estimate_cost(chunk)
        shards = {shard.shard_id: shard for shard in self.shards}
        return [
            Selection(
                self.archive,
                self.window,
                self.keys,
                tuple(shards[shard_id].replace_chunks(part) for shard_id, part in chunks_by_shard.items()),
                tuple(legacy_chunks),
            )
            for legacy_chunks, chunks_by_shard in parts.values()
        ]


def select(
    archive: Archive,
    window: Window | str | datetime,
    *,
    shard_ids: Iterable[str | int] | int = (),
    keys: Iterable[str] = (),
) -> Selection:
    """Select the records of `window`, optionally only those of `shard_ids` or of the partition `keys`.

    The arguments take the command line's forms too: a START for `window`, one key, and short shard IDs such as "0,2".

    A listing is not atomic, so a recorder that opens a shard or a compaction can make it show a false problem. It is
    repeated until it shows none that the previous one did not.
    """
    window = window if isinstance(window, Window) else parse_window(window)
    keys = frozenset([keys] if isinstance(keys, str) else keys)
    if isinstance(shard_ids, str | int):
        shard_ids = str(shard_ids).split(",")
    selected_ids = frozenset(map(normalize_shard_id, shard_ids))
    previous_problems: set[tuple[object, ...]] = set()
    for _ in range(_MAX_LISTINGS):
        listing = list_window(archive, window)
        selection = _build_selection(listing, selected_ids, keys)
        problems: set[tuple[object, ...]] = {
            (finding.kind, finding.shard_id, finding.since, finding.objects)
            for finding in (*selection.findings, *selection.coverage.stalled)
            if finding.kind != FindingKind.NOTE
        }
        if problems <= previous_problems or not _may_be_inconsistent(listing):
            break
        previous_problems = problems
    return selection


def _may_be_inconsistent(listing: ArchiveListing) -> bool:
    """Return whether compaction may have run, or a shard was opened or ended, since `listing` began."""

    def list_states(shards: dict[str, ShardMetadata]) -> set[tuple[str, bool, bool]]:
        return {(key, item.is_watermark_missing, bool(item.end)) for key, item in shards.items() if item.start}

    archive = listing.archive
    return bool(archive.list_segment_dates()) or list_states(archive.read_shard_metadata()) != list_states(
        listing.shards
    )


def _build_selection(listing: ArchiveListing, shard_ids: Collection[str], keys: Collection[str]) -> Selection:
    archive, window = listing.archive, listing.window
    if not (listing.shards or listing.chunk_dates or archive.has_manifest()):
        raise archive.build_empty_error()
    _check_shard_ids(listing, shard_ids)
    analysis, tiling = analyze_gaps(listing), tile_hash_space(listing.shards)
    coverage, findings = prove_coverage(listing, analysis, tiling, shard_ids)
    shards, superseded_chunks = _build_shard_chunks(listing, analysis, tiling, shard_ids)
    legacy_chunks = [
        chunk for chunk in analysis.legacy_chunks if chunk.chunk.size and window.overlaps(*chunk.written_range_ms)
    ]
    if shard_ids or keys:
        coverage = replace(coverage, excluded_legacy_chunk_count=len(legacy_chunks))
        legacy_chunks = []
    return Selection(
        archive=archive,
        window=window,
        keys=frozenset(keys),
        shards=shards,
        legacy_chunks=tuple(deduplicate_legacy_chunks(archive.store, legacy_chunks)),
        findings=findings,
        superseded_chunks=superseded_chunks,
        proved_coverage=coverage,
    )


def _check_shard_ids(listing: ArchiveListing, shard_ids: Collection[str]) -> None:
    if unknown_ids := sorted(set(shard_ids) - listing.shards.keys()):
        known = ", ".join(sorted(listing.shards)[:_MAX_NAMED_SHARDS]) or "none, as legacy chunks have no shard IDs"
        if len(listing.shards) > _MAX_NAMED_SHARDS:
            known += ", ..."
        raise UsageError(f"{listing.archive} has no shard {unknown_ids[0]!r}. Its shards: {known}.")


def _build_shard_chunks(
    listing: ArchiveListing, analysis: GapAnalysis, tiling: HashTiling, shard_ids: Collection[str]
) -> tuple[tuple[ShardChunks, ...], tuple[IndexedChunk, ...]]:
    """Return the shards that have chunks to read, and the superseded chunks."""
    selected_ids = [
        key for key, shard in analysis.shards.items() if shard.chunks and (not shard_ids or key in shard_ids)
    ]
    graph = build_shard_graph(listing.shards, tiling).select_shards(selected_ids)
    legacy_last_sequences = {chunk.last_sequence for chunk in analysis.legacy_chunks if chunk.chunk.size}
    shards, superseded_chunks = [], []
    for shard_id in selected_ids:
        readable, indexes = analysis.shards[shard_id].chunks, listing.descriptors[shard_id]
        erasures = [erasure for erasure in listing.erasures if erasure.shard_id == shard_id]
        skip_positions = {
            descriptor: _get_skip_position(descriptor, reached, legacy_last_sequences)
            for descriptor, reached in sort_chunks(readable)
        }
        chunks = [
            IndexedChunk(
                descriptor,
                indexes[descriptor],
                readable[descriptor],
                skip_positions.get(descriptor),
                tuple(erasure for erasure in erasures if erasure.overlaps(descriptor)) if erasures else (),
            )
            for descriptor in skip_positions | readable  # The keys of `skip_positions` are first, in their order.
        ]
        superseded_chunks += chunks[len(skip_positions) :]
        metadata = listing.shards[shard_id]
        parent_ids, ordered = graph.get_parent_ids(shard_id), tuple(chunks[: len(skip_positions)])
        shards.append(ShardChunks(shard_id, parent_ids, metadata.start, bool(metadata.end), ordered))
    return tuple(shards), tuple(superseded_chunks)


def _get_skip_position(
    descriptor: ChunkDescriptor, reached: Position | None, legacy_last_sequences: set[int]
) -> Position | None:
    """Return the last position of `descriptor` that an earlier chunk, which ends at `reached`, also holds."""
    first_sequence = descriptor.first_sequence
    if (
        descriptor.follows_foreign_checkpoint
        and first_sequence in legacy_last_sequences
        and descriptor.predecessor_hash == hash_sequence_number(first_sequence)
    ):
        # The Java tool stored this whole aggregate, but checkpointed only its first part.
        return Position.from_sequence_end(first_sequence)
    return reached if reached and first_sequence <= reached.sequence else None


def _estimate_cost(chunk: ChunkRef) -> int:
    if isinstance(chunk, LegacyChunk):
        return _OBJECT_COST + chunk.chunk.size // _LEGACY_LINE_BYTES
    return _OBJECT_COST + chunk.descriptor.record_count
