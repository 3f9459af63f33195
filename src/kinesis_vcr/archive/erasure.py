"""Erasure: record the positions of the matching records, then rewrite every object that holds one of them.

The erasure record comes first. From then on readers skip those positions, and any compaction finishes the rewriting.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import partial
from itertools import groupby
from typing import Protocol, Self

import pyarrow as pa

from kinesis_vcr.archive.archive import Archive
from kinesis_vcr.archive.chain import find_covered_ranges
from kinesis_vcr.archive.compaction import ProgressFactory, Rewriter, ignore_progress
from kinesis_vcr.archive.format.erasure_record import EncodedErasure, encode_erasure
from kinesis_vcr.archive.format.keys import ChunkDescriptor, parse_index_key, parse_segment_key
from kinesis_vcr.archive.format.legacy_chunk import LegacyChunk
from kinesis_vcr.archive.format.positions import POSITION_COLUMNS, merge_positions
from kinesis_vcr.archive.format.row_query import RowMask, RowQuery
from kinesis_vcr.archive.format.segment import write_format_marker
from kinesis_vcr.archive.partitions import Partition, list_arrival_dates, list_partitions
from kinesis_vcr.archive.reader import LinkRange, LinkReader, needs_restore, read_link_ranges
from kinesis_vcr.archive.rewrite import COLD_STORAGE_DETAIL
from kinesis_vcr.archive.rewrite_plan import RewritePolicy
from kinesis_vcr.archive.selection import select
from kinesis_vcr.model.batch import RECORD_SCHEMA, Batch
from kinesis_vcr.model.findings import DamageHandler, Finding, FindingKind
from kinesis_vcr.model.position import Position
from kinesis_vcr.model.timestamps import DAY_MS, format_time, get_midnight_ms, get_now_ms, to_date
from kinesis_vcr.model.window import ALL_TIME, Window
from kinesis_vcr.runtime.workers import Workers
from kinesis_vcr.storage.store import StoredObject, StoreError

# Approximate rates of one core, which decide only how many processes to start.
_LINKS_PER_SECOND = 1000
_PAYLOAD_BYTES_PER_SECOND = 200e6


class ObstacleKind(StrEnum):
    LEGACY = "legacy"
    COLD = "cold"
    LOCKED = "locked"
    OLD_VERSIONS = "old_versions"
    NOT_ARCHIVED = "not_archived"
    DAMAGED = "damaged"
    UNDECODABLE = "undecodable"
    CONTENDED = "contended"


@dataclass(frozen=True, order=True)
class Obstacle:
    """A reason why matching records may remain. `detail` ends with what the user can do."""

    kind: ObstacleKind
    detail: str
    objects: tuple[str, ...] = ()


class Matcher(Protocol):
    """Evaluates a filter, and collects what may explain a surprising result. It must be picklable."""

    def match(self, batch: Batch, on_undecodable: DamageHandler) -> RowMask: ...

    def merge(self, other: Self) -> None: ...

    def list_warnings(self) -> list[str]: ...


@dataclass(frozen=True)
class ErasureCriteria:
    """Which records to erase. It must be picklable."""

    create_matcher: Callable[[], Matcher]
    columns: frozenset[str]  # those that a matcher reads
    shard_ids: tuple[str, ...] = ()  # if given, no other shard has a match
    keys: tuple[str, ...] = ()  # likewise
    applies_to_legacy_chunks: bool = False  # whether a payload alone can show that a record does not match


@dataclass(frozen=True)
class ErasurePlan:
    archive: Archive
    window: Window
    shard_ids: tuple[str, ...]
    erasures: tuple[EncodedErasure, ...]
    obstacles: tuple[Obstacle, ...]  # those that are known before any change
    warnings: tuple[str, ...]

    @property
    def records(self) -> int:
        return sum(erasure.record_count for erasure in self.erasures)


@dataclass(frozen=True)
class Erasure:
    """The job is finished only if there are no `obstacles`."""

    records: int  # that this run erased
    segments_written: int
    objects_deleted: int
    obstacles: tuple[Obstacle, ...]
    warnings: tuple[str, ...]  # about the filter, such as a field that has another type than it expects


def plan_erasure(
    archive: Archive,
    window: Window,
    criteria: ErasureCriteria,
    workers: Workers,
    track_progress: ProgressFactory = ignore_progress,
) -> ErasurePlan:
    """Find the matching records of `window` in every object, overlapping ones included. Nothing is written."""
    # This is listed first, so that the partitions include everything that its coverage calls archived. It takes whole
    # dates, because a short window is not searched for chunks without an index.
    end_ms = get_midnight_ms(to_date(window.end_ms - 1)) + DAY_MS
    whole_dates = window if window == ALL_TIME else Window(get_midnight_ms(to_date(window.start_ms)), end_ms)
    selection = select(archive, whole_dates)
    partitions = list_partitions(archive, list_arrival_dates(archive, window), criteria.shard_ids)
    findings = [
        finding
        for finding in (*selection.findings, *selection.coverage.unarchived)
        if window.overlaps(finding.since, finding.until)
        and (not criteria.shard_ids or finding.shard_id in (None, *criteria.shard_ids))
    ]
    unindexed = [chunk for chunk in selection.legacy_chunks if window.overlaps(*chunk.written_range_ms)]
    unindexed += _find_chunks_without_index(archive, findings, partitions)
    matcher = criteria.create_matcher()
    legacy_matcher = matcher if criteria.applies_to_legacy_chunks else None
    obstacles = [*_find_unarchived_ranges(findings), *_check_unindexed_chunks(archive, unindexed, legacy_matcher)]
    links = [link.descriptor for partition in partitions for link in partition.links]
    cpu_seconds = len(links) / _LINKS_PER_SECOND
    if "data" in criteria.columns:
        cpu_seconds += sum(link.payload_bytes for link in links) / _PAYLOAD_BYTES_PER_SECOND
    workers = replace(workers, count=workers.choose_task_count(cpu_seconds))
    results = workers.map(partial(_search_partition, archive, window, criteria), partitions)
    erasures = []
    with track_progress("searching", sum(link.record_count for link in links)) as advance:
        for partition, (erasure, partition_obstacles, partition_matcher) in zip(partitions, results, strict=True):
            if erasure:
                erasures.append(erasure)
            obstacles += partition_obstacles
            matcher.merge(partition_matcher)
            advance(sum(link.descriptor.record_count for link in partition.links))
    warnings = tuple(matcher.list_warnings())
    return ErasurePlan(archive, window, criteria.shard_ids, tuple(erasures), _merge_obstacles(obstacles), warnings)


def apply_erasure(
    plan: ErasurePlan, *, workers: Workers | None = None, track_progress: ProgressFactory = ignore_progress
) -> Erasure:
    """Erase the records of `plan`, and those of any earlier erasure in its window that was interrupted."""
    archive, store, layout = plan.archive, plan.archive.store, plan.archive.layout
    if plan.erasures:
        write_format_marker(store, layout)
    erased_at_ms = get_now_ms()
    contents = {erasure.get_key(layout, erased_at_ms): erasure.content for erasure in plan.erasures}
    list(archive.map_concurrently(lambda key: store.create(key, contents[key]), contents))

    # A concurrent compaction either sees those erasure records, or has written its segment before this listing.
    partitions = list_partitions(archive, list_arrival_dates(archive, plan.window), plan.shard_ids)
    if unlisted_keys := contents.keys() - {erasure.key for partition in partitions for erasure in partition.erasures}:
        raise StoreError(
            f"{store.get_url(min(unlisted_keys))} was written, but a listing does not show it, so its records were "
            "not erased. The store must list new objects at once, as S3 does. Run again."
        )
    policy = RewritePolicy(is_due=lambda _link: False)
    rewriter = Rewriter(archive, policy, workers or Workers(1), track_progress, plan.shard_ids)
    rewriter.plan_pass(partitions)
    obstacles = [*plan.obstacles, *_find_locked_objects(archive, rewriter.get_links_with_erased_records())]
    keys_before = _get_object_keys(archive, partitions)
    partitions = rewriter.run_passes(partitions)
    obstacles += (_explain_remaining_link(rewriter, link) for link in rewriter.get_links_with_erased_records())
    obstacles += _find_old_versions(plan, partitions)
    deleted_count = len(keys_before - _get_object_keys(archive, partitions))
    return Erasure(
        plan.records, len(rewriter.written_segments), deleted_count, _merge_obstacles(obstacles), plan.warnings
    )


def _search_partition(
    archive: Archive, window: Window, criteria: ErasureCriteria, partition: Partition
) -> tuple[EncodedErasure | None, list[Obstacle], Matcher]:
    matcher = criteria.create_matcher()
    needs_payloads = "data" in criteria.columns
    covered_ranges = _find_covered_ranges(partition)
    ranges: list[LinkRange | LegacyChunk] = []
    obstacles = []
    for link in partition.links:
        descriptor = link.descriptor
        needed = {link.index, link.chunk} if needs_payloads else {link.index}
        if not window.overlaps(descriptor.min_arrival_ms, descriptor.max_arrival_ms):
            continue
        if link.chunk is None and _is_covered(descriptor, covered_ranges):
            continue  # the links that cover this orphan index have the same positions
        if link.chunk is None and needs_payloads:
            obstacles.append(_describe_orphan(link.index.key))
        elif cold_keys := _find_cold_keys(archive, filter(None, needed)):
            obstacles.append(_describe_cold_objects(cold_keys))
        else:
            ranges.append(LinkRange(descriptor, link.index, partition.get_erasures(descriptor)))

    def add_obstacle(finding: Finding) -> None:
        obstacles.append(_describe_finding(finding))

    columns = tuple(name for name in RECORD_SCHEMA.names if name in {*criteria.columns, *POSITION_COLUMNS})
    keys = pa.array(criteria.keys, pa.string()) if criteria.keys else None
    reader = LinkReader(archive, RowQuery(columns, window=window, keys=keys))
    matches = [
        batch.rows.select(POSITION_COLUMNS).filter(mask)
        for batch in read_link_ranges(archive, reader, ranges, add_obstacle)
        if (mask := matcher.match(batch, add_obstacle)).any()
    ]
    erasure = encode_erasure(partition.shard_id, partition.day, merge_positions(matches)) if matches else None
    return erasure, list(_merge_obstacles(obstacles)), matcher


def _find_unarchived_ranges(findings: list[Finding]) -> Iterator[Obstacle]:
    kinds = {FindingKind.PENDING, FindingKind.STALLED}
    start_times_ms = [finding.since or 0 for finding in findings if finding.kind in kinds]
    if start_times_ms:
        yield Obstacle(
            ObstacleKind.NOT_ARCHIVED,
            f"Records that arrived since {format_time(min(start_times_ms))} are still buffered or not recorded yet. "
            "Run again when they are archived, with the present time as END.",
        )


def _find_chunks_without_index(
    archive: Archive, findings: list[Finding], partitions: list[Partition]
) -> list[LegacyChunk]:
    """Return the existing chunks that `findings` name and that no index in `partitions` describes."""
    keys = {key for finding in findings for key in finding.objects} - _get_object_keys(archive, partitions)
    found = archive.map_concurrently(archive.store.get_object_info, keys)
    return [chunk for stored in found if stored and (chunk := LegacyChunk.parse(stored))]


def _check_unindexed_chunks(
    archive: Archive, unindexed: list[LegacyChunk], matcher: Matcher | None
) -> Iterator[Obstacle]:
    """Report the chunks in which `matcher` finds a record, or without one all. They have no positions to erase."""
    obstacles: list[Obstacle] = []
    chunks = {chunk.chunk.key: chunk for chunk in unindexed if chunk.chunk.size}
    cold_keys = _find_cold_keys(archive, (chunk.chunk for chunk in chunks.values())) if matcher else []
    matching_keys = set(chunks)
    if matcher:

        def add_obstacle(finding: Finding) -> None:
            obstacles.append(_describe_finding(finding))

        readable: list[LinkRange | LegacyChunk] = [chunk for key, chunk in chunks.items() if key not in cold_keys]
        batches = read_link_ranges(archive, LinkReader(archive, RowQuery()), readable, add_obstacle)
        matching_keys = {batch.object_key for batch in batches if matcher.match(batch, add_obstacle).any()}
        if cold_keys:
            obstacles.append(_describe_cold_objects(cold_keys))
    if matching_keys:
        description = "hold matching records" if matcher else "have no keys or positions to match"
        detail = f"Legacy chunks, or chunks that lost their index, {description} and are never rewritten. Delete them."
        yield Obstacle(ObstacleKind.LEGACY, detail, tuple(matching_keys))
    yield from obstacles


def _find_locked_objects(archive: Archive, links: Iterable[ChunkDescriptor]) -> Iterator[Obstacle]:
    keys = {key for link in links for key in (archive.layout.get_index_key(link), archive.layout.get_chunk_key(link))}
    for stored in archive.map_concurrently(archive.store.get_object_info, keys):
        if stored and stored.is_locked:
            detail = "S3 Object Lock protects objects that hold erased records. Delete their versions when it ends."
            yield Obstacle(ObstacleKind.LOCKED, detail, (stored.key,))


def _explain_remaining_link(rewriter: Rewriter, link: ChunkDescriptor) -> Obstacle:
    layout, store = rewriter.archive.layout, rewriter.archive.store
    if exclusion := rewriter.exclusions.get(link):
        return _describe_finding(exclusion)
    if not link.is_segment and not store.get_object_info(layout.get_chunk_key(link)):
        return _describe_orphan(layout.get_index_key(link))
    detail = "Objects still hold erased records, because another process kept rewriting them. Run again."
    return Obstacle(ObstacleKind.CONTENDED, detail, (layout.get_chunk_key(link),))


def _find_old_versions(plan: ErasurePlan, partitions: list[Partition]) -> Iterator[Obstacle]:
    """Report the old versions that overlap an erasure, or that were not searched as no current link covers them."""
    layout = plan.archive.layout
    old_keys = plan.archive.store.list_keys_with_old_versions(layout.root)
    if not old_keys:
        return
    erasures = {(partition.shard_id, partition.day): partition.erasures for partition in partitions}
    covered_ranges = {(partition.shard_id, partition.day): _find_covered_ranges(partition) for partition in partitions}
    indexed_keys, reported_keys = set(), set()
    for key in old_keys:
        if not (link := parse_index_key(key) or parse_segment_key(key)):
            continue
        link_keys = {key, layout.get_chunk_key(link)} & old_keys
        indexed_keys |= link_keys
        partition_key = link.shard_id, link.arrival_date
        is_in_scope = plan.window.overlaps(link.min_arrival_ms, link.max_arrival_ms) and (
            not plan.shard_ids or link.shard_id in plan.shard_ids
        )
        was_searched = _is_covered(link, covered_ranges.get(partition_key, []))
        is_erased = any(erasure.overlaps(link) for erasure in erasures.get(partition_key, ()))
        if is_in_scope and (not was_searched or is_erased):
            reported_keys |= link_keys
    for key in old_keys - indexed_keys:
        chunk = LegacyChunk.parse(StoredObject(key, 0, 0))
        if chunk and plan.window.overlaps(*chunk.written_range_ms):
            reported_keys.add(key)
    if reported_keys:
        detail = "The bucket is versioned, and old versions may hold the records. Delete those versions, and run again."
        yield Obstacle(ObstacleKind.OLD_VERSIONS, detail, tuple(reported_keys))


def _find_cold_keys(archive: Archive, objects: Iterable[StoredObject]) -> list[str]:
    return [stored.key for stored in objects if stored.may_need_restore and needs_restore(archive.store, stored)]


def _find_covered_ranges(partition: Partition) -> list[tuple[int, Position]]:
    return find_covered_ranges(link.descriptor for link in partition.links if link.has_expected_size)


def _is_covered(link: ChunkDescriptor, covered_ranges: list[tuple[int, Position]]) -> bool:
    return any(first <= link.first_sequence and link.last_position <= last for first, last in covered_ranges)


def _get_object_keys(archive: Archive, partitions: list[Partition]) -> set[str]:
    return {
        key for partition in partitions for link in partition.links for key in link.get_object_sizes(archive.layout)
    }


def _describe_finding(finding: Finding) -> Obstacle:
    if finding.detail == COLD_STORAGE_DETAIL:
        return _describe_cold_objects(finding.objects)
    if finding.kind == FindingKind.UNDECODABLE:
        detail = "Some payloads cannot be decoded, so they were searched as bytes. `cat` with this filter names them."
        return Obstacle(ObstacleKind.UNDECODABLE, detail)
    detail = f"A damaged object may hold the records: {finding.detail}. Restore or delete it, and run again."
    return Obstacle(ObstacleKind.DAMAGED, detail, finding.objects)


def _describe_cold_objects(keys: Iterable[str]) -> Obstacle:
    return Obstacle(ObstacleKind.COLD, "Objects are in cold storage. Restore them, and run again.", tuple(keys))


def _describe_orphan(key: str) -> Obstacle:
    detail = (
        "An index whose chunk is missing may hold the records' keys. If the recorder is about to write that chunk, "
        "run again later; otherwise delete the index."
    )
    return Obstacle(ObstacleKind.DAMAGED, detail, (key,))


def _merge_obstacles(obstacles: Iterable[Obstacle]) -> tuple[Obstacle, ...]:
    """Return one obstacle for each kind and detail, with the objects of all."""
    return tuple(
        Obstacle(kind, detail, tuple(sorted({key for obstacle in group for key in obstacle.objects})))
        for (kind, detail), group in groupby(sorted(obstacles), key=lambda obstacle: (obstacle.kind, obstacle.detail))
    )
