"""List every chunk, segment and erasure record of some arrival dates, for compaction and erasure."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from datetime import date

from kinesis_vcr.archive.archive import Archive
from kinesis_vcr.archive.format.erasure_record import list_erasures
from kinesis_vcr.archive.format.keys import (
    ChunkDescriptor,
    ErasureDescriptor,
    KeyLayout,
)
from kinesis_vcr.model.timestamps import to_date
from kinesis_vcr.model.window import Window
from kinesis_vcr.storage.store import StoredObject


@dataclass(frozen=True, slots=True)
class StoredLink:
    """An index with its chunk, or a segment, which is both. `chunk` is None for an orphan index."""

    descriptor: ChunkDescriptor
    index: StoredObject
    chunk: StoredObject | None

    @property
    def has_expected_size(self) -> bool:
        return self.chunk is not None and self.chunk.size == self.descriptor.chunk_size

    def get_object_sizes(self, layout: KeyLayout) -> dict[str, int]:
        """Return the size in bytes of each object of this link, by key."""
        sizes = {stored.key: stored.size for stored in (self.index, self.chunk) if stored}
        if self.descriptor.is_late:
            sizes[layout.get_marker_key(self.descriptor)] = 0
        return sizes


@dataclass
class Partition:
    """The objects of one shard and arrival date. `links` are in chain order."""

    shard_id: str
    day: date
    links: list[StoredLink] = field(default_factory=list)
    erasures: list[ErasureDescriptor] = field(default_factory=list)

    def get_erasures(self, descriptor: ChunkDescriptor) -> tuple[ErasureDescriptor, ...]:
        return tuple(erasure for erasure in self.erasures if erasure.overlaps(descriptor))


def list_arrival_dates(archive: Archive, window: Window) -> list[date]:
    """Return the dates in `window` with indexes or segments. Raise EmptyArchiveError for an empty archive."""
    # Compaction moves a date from the indexes to the segments, so this order cannot miss one.
    days = {*archive.list_index_dates(), *archive.list_segment_dates()}
    if not (days or archive.list_chunk_dates() or archive.read_shard_metadata()):
        raise archive.build_empty_error()
    return sorted(day for day in days if to_date(window.start_ms) <= day <= to_date(window.end_ms - 1))


def list_partitions(archive: Archive, days: Collection[date], shard_ids: Collection[str] = ()) -> list[Partition]:
    """Return the partitions of `days`, of the shards in `shard_ids` or of all shards."""
    partitions: dict[tuple[date, str], Partition] = {}
    for links in archive.map_concurrently(lambda day: list(_list_links(archive, day)), sorted(days)):
        for link in sorted(links, key=lambda link: link.descriptor.sort_key):
            day, shard_id = link.descriptor.arrival_date, link.descriptor.shard_id
            if not shard_ids or shard_id in shard_ids:
                partitions.setdefault((day, shard_id), Partition(shard_id, day)).links.append(link)
    # Erasure records come last, so that they include all that any listed segment has applied.
    for erasure in list_erasures(archive.store, archive.layout, min(days), max(days)) if days else []:
        if partition := partitions.get((erasure.arrival_date, erasure.shard_id)):
            partition.erasures.append(erasure)
    return list(partitions.values())


def _list_links(archive: Archive, day: date) -> Iterator[StoredLink]:
    store, layout = archive.store, archive.layout
    indexes = archive.list_indexes(day)
    chunk_keys: defaultdict[tuple[date, str], set[str]] = defaultdict(set)
    for descriptor in indexes:
        chunk_keys[descriptor.written_date, descriptor.shard_id].add(layout.get_chunk_key(descriptor))
    chunks = {
        stored.key: stored
        for found in archive.map_concurrently(store.find_objects, chunk_keys.values())
        for stored in found
    }
    for descriptor, stored in indexes.items():
        yield StoredLink(descriptor, stored, chunks.get(layout.get_chunk_key(descriptor)))
    for segment, stored in archive.list_segments(day).items():
        yield StoredLink(segment, stored, stored)
