"""Compaction: rewrite chunks and small segments as large segments, and finish any erasure that was interrupted."""

from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from datetime import date, timedelta
from functools import cache, partial
from itertools import count

import pyarrow as pa

from kinesis_vcr.archive.archive import Archive
from kinesis_vcr.archive.format.erasure_record import read_erased_positions
from kinesis_vcr.archive.format.index import open_index
from kinesis_vcr.archive.format.keys import ChunkDescriptor, KeyLayout
from kinesis_vcr.archive.format.parquet import DamagedObjectError
from kinesis_vcr.archive.format.positions import POSITION_COLUMNS, match_positions, slice_positions
from kinesis_vcr.archive.format.row_query import RowQuery
from kinesis_vcr.archive.metadata_writer import write_snapshots
from kinesis_vcr.archive.partitions import Partition, StoredLink, list_arrival_dates, list_partitions
from kinesis_vcr.archive.reader import make_link_finding
from kinesis_vcr.archive.rewrite import run_rewrite
from kinesis_vcr.archive.rewrite_plan import Rewrite, RewritePolicy, plan_rewrites
from kinesis_vcr.model.findings import Finding, FindingKind, sort_findings
from kinesis_vcr.model.timestamps import get_now_ms
from kinesis_vcr.model.window import ALL_TIME, Window
from kinesis_vcr.runtime.workers import Workers
from kinesis_vcr.storage.store import ColdStorageError, ObjectMissingError

#: Takes a label and a total record count. Its context yields a function to call with each completed count.
ProgressFactory = Callable[[str, int], AbstractContextManager[Callable[[int], None]]]

DEFAULT_MIN_AGE = timedelta(hours=1)

# A pass is repeated for the dates that it changed, or on which it met damage or another process.
_MAX_PASSES = 10
# Approximate rates of one core, which decide only how many processes to start.
_PAYLOAD_BYTES_PER_SECOND = 30e6
_LINKS_PER_SECOND = 400


def ignore_progress(_label: str, _total: int) -> AbstractContextManager[Callable[[int], None]]:
    return nullcontext(lambda _amount: None)


@dataclass(frozen=True)
class StorageSize:
    objects: int
    bytes: int


@dataclass(frozen=True)
class Compaction:
    """`before` and `after` measure the chunks, indexes, markers and segments that were old enough to compact."""

    before: StorageSize
    after: StorageSize | None  # None in a dry run
    segments_written: int  # in a dry run, how many would be
    objects_deleted: int  # likewise
    findings: tuple[Finding, ...]  # the objects that were left alone, and why

    @property
    def problems(self) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.findings if finding.kind != FindingKind.NOTE)


def compact(
    archive: Archive,
    window: Window = ALL_TIME,
    *,
    min_age: timedelta = DEFAULT_MIN_AGE,
    keep_chunks: bool = False,
    dry_run: bool = False,
    workers: Workers | None = None,
    track_progress: ProgressFactory = ignore_progress,
) -> Compaction:
    """Compact the links that overlap `window` and whose records all arrived at least `min_age` ago."""
    cutoff_ms = get_now_ms() - min_age // timedelta(milliseconds=1)

    def is_due(link: ChunkDescriptor) -> bool:
        return link.max_arrival_ms <= cutoff_ms and window.overlaps(link.min_arrival_ms, link.max_arrival_ms)

    def get_due_objects(partitions: Iterable[Partition]) -> dict[str, int]:
        links = (link for partition in partitions for link in partition.links if is_due(link.descriptor))
        return _get_object_sizes(archive.layout, links)

    partitions = list_partitions(archive, list_arrival_dates(archive, window))
    before = get_due_objects(partitions)
    rewriter = Rewriter(archive, RewritePolicy(is_due, keep_chunks), workers or Workers(1), track_progress)
    if dry_run:
        rewrites = rewriter.plan_pass(partitions)
        deletions = _get_object_sizes(archive.layout, (link for rewrite in rewrites for link in rewrite.deletions))
        segment_count = sum(bool(rewrite.inputs) for rewrite in rewrites)
        return Compaction(_sum_sizes(before), None, segment_count, len(deletions), rewriter.get_findings())
    after = get_due_objects(rewriter.run_passes(partitions))
    return Compaction(
        _sum_sizes(before),
        _sum_sizes(after),
        len(rewriter.written_segments),
        len(before.keys() - after.keys()),
        rewriter.get_findings(),
    )


@dataclass
class Rewriter:
    """Plans and runs rewrites until the partitions need no more."""

    archive: Archive
    policy: RewritePolicy
    workers: Workers
    track_progress: ProgressFactory
    shard_ids: Collection[str] = ()
    exclusions: dict[ChunkDescriptor, Finding] = field(default_factory=dict)
    written_segments: set[ChunkDescriptor] = field(default_factory=set)
    # By shard and date, as of the last plan.
    _erased_links: dict[tuple[str, date], set[ChunkDescriptor]] = field(default_factory=dict)

    def get_links_with_erased_records(self) -> list[ChunkDescriptor]:
        return [link for links in self._erased_links.values() for link in links]

    def get_findings(self) -> tuple[Finding, ...]:
        return sort_findings(set(self.exclusions.values()))

    def run_passes(self, partitions: list[Partition]) -> list[Partition]:
        """Rewrite `partitions`, and return them as they were listed afterwards."""
        finished: list[Partition] = []
        first_day: date | None = None
        for pass_index in count():
            rewrites = self.plan_pass(partitions)
            if not rewrites or pass_index == _MAX_PASSES:
                break
            days = {rewrite.target.arrival_date for rewrite in rewrites}
            if first_day is None:
                first_day = min(days)
                write_snapshots(self.archive, first_day)
            self._run_rewrites(rewrites)
            finished += [partition for partition in partitions if partition.day not in days]
            partitions = list_partitions(self.archive, days, self.shard_ids)
        if first_day and self.written_segments:
            write_snapshots(self.archive, first_day)  # again, so that they expire no earlier than the last segment
        return finished + partitions

    def plan_pass(self, partitions: list[Partition]) -> list[Rewrite]:
        shards = self.archive.read_shard_metadata()
        erased = self.archive.map_concurrently(partial(_find_links_with_erased_records, self.archive), partitions)
        rewrites = []
        for partition, with_erased_records in zip(partitions, erased, strict=True):
            self._erased_links[partition.shard_id, partition.day] = with_erased_records
            excluded = {link.descriptor for link in partition.links if link.descriptor in self.exclusions}
            for link in partition.links:
                if link.chunk and not link.has_expected_size:
                    excluded.add(link.descriptor)
                    if self.policy.is_due(link.descriptor) or link.descriptor in with_erased_records:
                        detail = f"an object has {link.chunk.size} bytes instead of {link.descriptor.chunk_size}"
                        self.exclusions[link.descriptor] = make_link_finding(link.descriptor, detail, link.chunk.key)
            metadata = shards.get(partition.shard_id)
            rewrites += plan_rewrites(
                partition,
                self.policy,
                with_erased_records=with_erased_records,
                excluded=excluded,
                gap_positions={gap.after for gap in metadata.retention_gaps} if metadata else (),
            )
        return rewrites

    def _run_rewrites(self, rewrites: list[Rewrite]) -> None:
        links = [link.descriptor for rewrite in rewrites for link in rewrite.links]
        payload_bytes = sum(link.payload_bytes for link in links)
        cpu_seconds = len(links) / _LINKS_PER_SECOND + payload_bytes / _PAYLOAD_BYTES_PER_SECOND
        workers = replace(self.workers, count=self.workers.choose_task_count(cpu_seconds))
        results = workers.map(partial(run_rewrite, self.archive), rewrites)
        with self.track_progress("rewriting", sum(link.record_count for link in links)) as advance:
            for rewrite, result in zip(rewrites, results, strict=True):
                self.exclusions |= result.exclusions
                if result.segment:
                    self.written_segments.add(result.segment)
                    self.exclusions.pop(result.segment, None)  # a damaged copy of it was overwritten
                advance(sum(link.descriptor.record_count for link in rewrite.links))


def _find_links_with_erased_records(archive: Archive, partition: Partition) -> set[ChunkDescriptor]:
    """Return the links of `partition` that still hold an erased record, or that cannot be read to find out."""
    store, read_positions = archive.store, cache(partial(read_erased_positions, archive.store))

    def holds_erased_record(link: StoredLink) -> bool:
        descriptor = link.descriptor
        if not (erasures := partition.get_erasures(descriptor)):
            return False
        if not descriptor.is_segment:
            return _is_any_in_range(read_positions(erasures), descriptor)
        segment = open_index(store, descriptor, link.index)
        if not (erasures := tuple(erasure for erasure in erasures if erasure.name not in segment.applied_erasures)):
            return False
        positions = read_positions(erasures)
        if not _is_any_in_range(positions, descriptor):
            return False
        reads = segment.plan_reads(RowQuery(tuple(POSITION_COLUMNS)))
        return any(match_positions(rows, positions).any() for read in reads for rows in read.read_rows())

    found = set()
    for link in partition.links if partition.erasures else ():
        try:
            if holds_erased_record(link):
                found.add(link.descriptor)
        except DamagedObjectError, ColdStorageError, ObjectMissingError:
            found.add(link.descriptor)  # its rewrite reports the cause
    return found


def _is_any_in_range(positions: pa.Table, link: ChunkDescriptor) -> bool:
    return len(slice_positions(positions, link.first_sequence, link.last_position)) > 0


def _get_object_sizes(layout: KeyLayout, links: Iterable[StoredLink]) -> dict[str, int]:
    return {key: size for link in links for key, size in link.get_object_sizes(layout).items()}


def _sum_sizes(sizes: dict[str, int]) -> StorageSize:
    return StorageSize(len(sizes), sum(sizes.values()))
