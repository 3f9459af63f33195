"""Run one rewrite: read its links, write their segment, read that back, compare it with each link, and delete them.

The process may be killed between any two store operations. A later plan then finds the remaining links superseded.
"""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import pyarrow as pa
import pyarrow.compute as pc
from xxhash import xxh3_128

from kinesis_vcr.archive.archive import Archive
from kinesis_vcr.archive.format.erasure_record import list_erasures
from kinesis_vcr.archive.format.index import open_index
from kinesis_vcr.archive.format.keys import ChunkDescriptor, SegmentDescriptor
from kinesis_vcr.archive.format.parquet import DamagedObjectError
from kinesis_vcr.archive.format.positions import count_rows_through, slice_positions
from kinesis_vcr.archive.format.row_query import RowQuery
from kinesis_vcr.archive.format.segment import (
    COMPACTION_LEVEL,
    EncodedSegment,
    SegmentBuilder,
    open_segment,
    to_segment_rows,
    write_format_marker,
)
from kinesis_vcr.archive.partitions import StoredLink
from kinesis_vcr.archive.reader import LinkRange, LinkReader, make_link_finding, needs_restore
from kinesis_vcr.archive.rewrite_plan import Rewrite
from kinesis_vcr.model.batch import (
    INDEX_SCHEMA,
    RECORD_SCHEMA,
    get_column,
    get_position,
    get_string_buffers,
)
from kinesis_vcr.model.findings import Finding, FindingKind
from kinesis_vcr.model.position import Position
from kinesis_vcr.storage.store import ColdStorageError, ObjectMissingError, Store, StoreError

COLD_STORAGE_DETAIL = "an object is in cold storage"

# Reading the schema headers of an index can require its chunk.
_ORPHAN_COLUMNS = tuple(name for name in INDEX_SCHEMA.names if name != "schema_header")
_READ_BACK_BYTES = 16 * 1024 * 1024


@dataclass
class RewriteResult:
    """If `exclusions` is not empty or `is_outdated` is set, nothing was deleted and the partition needs a new plan."""

    exclusions: dict[ChunkDescriptor, Finding] = field(default_factory=dict)  # the links to leave alone, and why
    is_outdated: bool = False  # another process changed the partition
    segment: SegmentDescriptor | None = None  # the one that was written

    def exclude_link(
        self, link: ChunkDescriptor, detail: str, key: str, kind: FindingKind = FindingKind.DAMAGE
    ) -> None:
        self.exclusions.setdefault(link, make_link_finding(link, detail, key, kind))


class _RecordDigest:
    """A hash of a sequence of records that does not depend on how they are divided into tables."""

    def __init__(self, link: StoredLink) -> None:
        self._columns = _ORPHAN_COLUMNS if link.chunk is None else RECORD_SCHEMA.names
        self._hashes = [(xxh3_128(), xxh3_128()) for _ in self._columns]

    def add_rows(self, rows: pa.Table) -> None:
        if not len(rows):
            return
        for name, (values_hash, lengths_hash) in zip(self._columns, self._hashes, strict=True):
            column = get_column(rows, name)
            if pa.types.is_primitive(column.type):
                values_hash.update(column.to_numpy().tobytes())
                continue
            offsets, content = get_string_buffers(column)
            values_hash.update(content[offsets[0] : offsets[-1]].data)
            lengths = pc.binary_length(column)
            lengths_hash.update((lengths.fill_null(-1) if lengths.null_count else lengths).to_numpy().data)

    def get_value(self) -> bytes:
        return b"".join(column_hash.digest() for pair in self._hashes for column_hash in pair)


def run_rewrite(archive: Archive, rewrite: Rewrite) -> RewriteResult:
    """Run `rewrite`. It is safe to run it twice, or concurrently with any other."""
    result = RewriteResult()
    try:
        _exclude_unrestored_links(archive, rewrite, result)
        if not result.exclusions:
            _replace_links(archive, rewrite, result)
    except ObjectMissingError:
        result.is_outdated = True
    return result


def _exclude_unrestored_links(archive: Archive, rewrite: Rewrite, result: RewriteResult) -> None:
    candidates = [
        (link.descriptor, stored)
        for link in rewrite.links
        for stored in {link.index, link.chunk}
        if stored and stored.may_need_restore
    ]
    restore_flags = archive.map_concurrently(lambda candidate: needs_restore(archive.store, candidate[1]), candidates)
    for (descriptor, stored), is_unrestored in zip(candidates, restore_flags, strict=True):
        if is_unrestored:
            result.exclude_link(descriptor, COLD_STORAGE_DETAIL, stored.key, FindingKind.NOTE)


def _replace_links(archive: Archive, rewrite: Rewrite, result: RewriteResult) -> None:
    store, layout = archive.store, archive.layout
    builder = SegmentBuilder(COMPACTION_LEVEL)
    digests = _read_links(archive, rewrite, builder, result)
    if result.exclusions:
        return
    if not rewrite.inputs:
        segment, key = rewrite.target, layout.get_index_key(rewrite.target)
        try:
            _compare_links(partial(store.read, key), segment, key, digests, result)
        except DamagedObjectError as error:
            result.exclude_link(segment, error.detail, key)
        except ColdStorageError:
            result.exclude_link(segment, COLD_STORAGE_DETAIL, key, FindingKind.NOTE)
    else:
        first = rewrite.inputs[0]
        after_arrival_ms = open_index(store, first.descriptor, first.index).after_arrival_ms
        encoded = builder.finish(rewrite.target, after_arrival_ms, [erasure.name for erasure in rewrite.erasures])
        segment, key = encoded.descriptor, layout.get_index_key(encoded.descriptor)
        # Compare before the upload, because readers prefer a segment to its inputs from the moment that it exists.
        _compare_links(encoded.content.read, segment, key, digests, result)
        if result.exclusions:
            return
        if _has_new_erasures(archive, rewrite):
            result.is_outdated = True
            return
        write_format_marker(store, layout)
        _upload_segment(store, key, encoded)
        result.segment = segment
    if not result.exclusions:
        _delete_links(archive, [link.descriptor for link in rewrite.deletions if segment.supersedes(link.descriptor)])


def _read_links(
    archive: Archive, rewrite: Rewrite, builder: SegmentBuilder, result: RewriteResult
) -> dict[StoredLink, _RecordDigest]:
    """Append each position of the inputs to `builder` once, and return a digest of each link's unerased records."""
    digests = {link: _RecordDigest(link) for link in rewrite.links}
    whole_links = [link for link in digests if link.chunk]  # the inputs are first
    orphans = [link for link in digests if not link.chunk]
    reached: Position | None = None
    for links, query in ((whole_links, RowQuery()), (orphans, RowQuery(_ORPHAN_COLUMNS))):
        ranges = [LinkRange(link.descriptor, link.index, rewrite.erasures) for link in links]
        for item in LinkReader(archive, query).read_links(ranges):
            link, content = links[item.index], item.content
            if isinstance(content, ObjectMissingError):
                raise content
            if isinstance(content, Finding):
                result.exclusions.setdefault(link.descriptor, content)
            elif len(content.rows) and not result.exclusions:
                rows = to_segment_rows(content.rows) if link.chunk else content.rows
                digests[link].add_rows(rows)
                if link.chunk and item.index < len(rewrite.inputs):
                    if reached and get_position(rows, 0) <= reached:
                        rows = rows.slice(count_rows_through(rows, reached))
                    if len(rows):
                        builder.append(rows)
                        reached = get_position(rows, -1)
    return digests


def _compare_links(
    read_range: Callable[[int, int], bytes],
    segment: SegmentDescriptor,
    key: str,
    expected_digests: dict[StoredLink, _RecordDigest],
    result: RewriteResult,
) -> None:
    """Decode `segment`, and exclude each link whose records differ from the segment's records in its range."""
    actual_digests = {link: _RecordDigest(link) for link in expected_digests}
    upcoming = deque(sorted(actual_digests, key=lambda link: link.descriptor.first_sequence))
    active: list[StoredLink] = []
    for read in open_segment(read_range, segment, key).plan_reads(RowQuery()):
        for rows in read.read_rows():
            last_position = get_position(rows, -1)
            while upcoming and upcoming[0].descriptor.first_sequence <= last_position.sequence:
                active.append(upcoming.popleft())
            for link in active:
                descriptor = link.descriptor
                actual_digests[link].add_rows(
                    slice_positions(rows, descriptor.first_sequence, descriptor.last_position)
                )
            active = [link for link in active if link.descriptor.last_position > last_position]
    for link, expected in expected_digests.items():
        if actual_digests[link].get_value() != expected.get_value():
            detail = "its records differ from those that an overlapping object has in the same range"
            result.exclude_link(link.descriptor, detail, (link.chunk or link.index).key)


def _has_new_erasures(archive: Archive, rewrite: Rewrite) -> bool:
    day = rewrite.target.arrival_date
    erasures = list_erasures(archive.store, archive.layout, day, day)
    return any(erasure.overlaps(rewrite.target) and erasure not in rewrite.erasures for erasure in erasures)


def _upload_segment(store: Store, key: str, segment: EncodedSegment) -> None:
    """Create the segment, and return once the store has given back the same bytes."""
    content = segment.content

    def is_intact() -> bool:
        # The last range asks for one byte more than the segment has.
        ranges = [(start, start + _READ_BACK_BYTES) for start in range(0, len(content) + 1, _READ_BACK_BYTES)]
        return all(store.read(key, start, end) == content.read(start, end) for start, end in ranges)

    store.create(key, content)
    if is_intact():
        return
    # The name has a checksum of the content, so an object that differs is a damaged copy of this segment.
    store.replace(key, content.read(0, len(content)))
    if not is_intact():
        raise StoreError(
            f"{store.get_url(key)} does not read back as it was written. The objects that it replaces were not "
            "deleted. Delete it, and check the store."
        )


def _delete_links(archive: Archive, links: list[ChunkDescriptor]) -> None:
    """Delete in the reverse of the write order, so that no chunk is left without its marker or its index."""
    layout = archive.layout
    chunk_keys = {layout.get_chunk_key(link) for link in links if not link.is_segment}
    marker_keys = {layout.get_marker_key(link) for link in links if link.is_late}
    # A recorder that repeats a range can create one of these chunks again until its index is gone.
    for keys in (chunk_keys, marker_keys, set(map(layout.get_index_key, links)), chunk_keys):
        if keys:
            archive.store.delete_objects(keys)
