"""List what a window needs: its own objects, and each shard's nearest descriptors on either side of it.

The order is metadata, chunks, markers, indexes, segments. That is the reverse of the recorder's write order, so the
index of every listed chunk is listed too, and no watermark is ahead of the listed chunks.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from datetime import date

from kinesis_vcr.archive.archive import Archive
from kinesis_vcr.archive.chain import ChainBreak, find_chain_breaks, get_archived_through_ms
from kinesis_vcr.archive.format.erasure_record import list_erasures
from kinesis_vcr.archive.format.keys import (
    ChunkDescriptor,
    ErasureDescriptor,
    get_index_name_ranges,
    get_segment_name_ranges,
    parse_chunk_key,
    parse_dates,
)
from kinesis_vcr.archive.format.shard_metadata import ShardMetadata
from kinesis_vcr.archive.lineage import tile_hash_space
from kinesis_vcr.model.timestamps import DAY_MS, get_midnight_ms, to_date
from kinesis_vcr.model.window import Window
from kinesis_vcr.storage.store import StoredObject

_MAX_SHORT_WINDOW_MS = 12 * 3_600_000
_MARGIN_MS = 600_000  # Contains a shard's neighbouring chunks, and a running recorder's latest watermark.

#: An arrival date, and one shard or all.
_Partition = tuple[date, str | None]


@dataclass
class ArchiveListing:
    archive: Archive
    window: Window
    shards: dict[str, ShardMetadata]
    chunk_dates: list[date]
    index_dates: list[date] = field(default_factory=list)
    segment_dates: list[date] = field(default_factory=list)
    #: The chunks of the window's dates, by key. Empty if none can be a legacy chunk or have lost its index.
    chunks: dict[str, StoredObject] = field(default_factory=dict)
    #: The keys of those chunks that have a marker.
    marked_keys: set[str] = field(default_factory=set)
    #: The indexes and segments, by shard ID.
    descriptors: defaultdict[str, dict[ChunkDescriptor, StoredObject]] = field(
        default_factory=lambda: defaultdict(dict)
    )
    erasures: list[ErasureDescriptor] = field(default_factory=list)
    #: The current time by the store's clock, and no earlier than any time in the metadata.
    observed_at_ms: int = 0

    @property
    def first_date(self) -> date:
        return to_date(self.window.start_ms)

    @property
    def last_date(self) -> date:
        return to_date(self.window.end_ms - 1)

    @property
    def arrival_dates(self) -> list[date]:
        return sorted({*self.index_dates, *self.segment_dates})

    def filter_window_dates(self, dates: Iterable[date]) -> list[date]:
        first_date, last_date = self.first_date, self.last_date
        return [day for day in dates if first_date <= day <= last_date]

    def find_chain_breaks(self, shard_id: str) -> list[ChainBreak]:
        return find_chain_breaks(self.shards[shard_id], self.descriptors[shard_id])

    def list_chunks(self, dates: Iterable[date]) -> dict[str, StoredObject]:
        """Return the objects that were written on `dates`, by key."""
        return self._list_objects(map(self.archive.layout.get_chunk_prefix, dates))

    def list_marked_keys(self, dates: Iterable[date]) -> set[str]:
        """Return the keys of the chunks that were written on `dates` and have a marker."""
        markers = self._list_objects(map(self.archive.layout.get_marker_prefix, dates))
        return {key.replace("/late/", "/", 1) for key in markers}

    def find_chunks(self, descriptors: Iterable[ChunkDescriptor]) -> dict[ChunkDescriptor, StoredObject]:
        """Return the object with the payloads of each of the `descriptors`, if it exists."""
        found = {}
        unlisted: defaultdict[tuple[date, str], dict[ChunkDescriptor, str]] = defaultdict(dict)
        for descriptor in descriptors:
            if descriptor.is_segment:
                found[descriptor] = self.descriptors[descriptor.shard_id][descriptor]
            elif (key := self.archive.layout.get_chunk_key(descriptor)) in self.chunks:
                found[descriptor] = self.chunks[key]
            else:
                unlisted[descriptor.written_date, descriptor.shard_id][descriptor] = key
        key_sets = (set(keys.values()) for keys in unlisted.values())
        listings = self.archive.map_concurrently(self.archive.store.find_objects, key_sets)
        for keys, listed in zip(unlisted.values(), listings, strict=True):
            objects = {stored.key: stored for stored in listed}
            found |= {descriptor: objects[key] for descriptor, key in keys.items() if key in objects}
        return found

    def find_unindexed_keys(self) -> set[str]:
        """Return the keys in `chunks` that no listed descriptor names."""
        if not self.chunks:
            return set()
        get_chunk_key = self.archive.layout.get_chunk_key
        return self.chunks.keys() - {get_chunk_key(item) for shard in self.descriptors.values() for item in shard}

    def has_legacy_chunks(self, start_ms: int, end_ms: int) -> bool:
        """Return whether a chunk without an index or a marker was written on a date from `start_ms` to `end_ms`."""
        for day in self.chunk_dates:
            if to_date(start_ms) <= day <= to_date(end_ms):
                keys = self.list_chunks([day]).keys() - self.list_marked_keys([day])
                keys -= set(map(self.archive.layout.get_chunk_key, self.archive.list_indexes(day)))
                if any(map(parse_chunk_key, keys)):
                    return True
        return False

    def may_have_expired(self, last_arrival_ms: int, written_at_ms: int = 0) -> bool:
        """Return whether a lifecycle rule explains the loss of records that arrived by `last_arrival_ms`.

        They were written no earlier than `written_at_ms`. A rule expires the oldest objects first, after a day or more.
        """
        written_at_ms = max(written_at_ms, last_arrival_ms)
        return (
            written_at_ms <= self.observed_at_ms - DAY_MS
            and all(day >= to_date(written_at_ms) for day in self.chunk_dates[:1])
            and all(day >= to_date(last_arrival_ms) for day in self.segment_dates[:1])
        )

    def _list_objects(self, prefixes: Iterable[str]) -> dict[str, StoredObject]:
        listings = self.archive.map_concurrently(self.archive.store.list_objects, prefixes)
        return {stored.key: stored for listed in listings for stored in listed}


def list_window(archive: Archive, window: Window) -> ArchiveListing:
    """List the objects that reading `window` and proving its coverage need."""
    shards = archive.read_shard_metadata()
    prefix_names = archive.store.list_prefixes(archive.layout.root)
    listing = ArchiveListing(archive, window, shards, parse_dates(prefix_names))
    watermarks = [metadata.latest_watermark for metadata in shards.values() if metadata.latest_watermark]
    listing.observed_at_ms = max([archive.store.get_time_ms(), *(watermark.timestamp_ms for watermark in watermarks)])
    if not _try_list_near_window(listing):
        _list_whole_dates(listing)
    if listing.segment_dates or "erasures" in prefix_names:
        listing.erasures = list_erasures(archive.store, archive.layout, listing.first_date, listing.last_date)
    return listing


def _try_list_near_window(listing: ArchiveListing) -> bool:
    """List only the names near a short window. Return whether that rules out legacy and unindexed chunks.

    A date has thousands of objects for each shard.
    """
    window, tiling = listing.window, tile_hash_space(listing.shards)
    if (
        not listing.shards
        or window.end_ms - window.start_ms > _MAX_SHORT_WINDOW_MS
        or (tiling.unowned_ranges and not tiling.unknown_range_ids)
        or any(shard.taken_over_at_ms >= get_midnight_ms(listing.first_date) for shard in listing.shards.values())
    ):
        return False
    _list_arrival_dates(listing)
    dates = listing.filter_window_dates(listing.arrival_dates)
    shard_ids = listing.archive.map_concurrently(lambda day: _list_shard_ids(listing, day), dates)
    partitions = [(day, shard_id) for day, ids in zip(dates, shard_ids, strict=True) for shard_id in ids]
    near = Window(window.start_ms - _MARGIN_MS, window.end_ms + _MARGIN_MS)
    _add_descriptors(listing, partitions, near)

    def needs_whole_date(shard_id: str) -> bool:
        # If an index that reaches beyond the margin has no chunk, the chunks that replace it may not be listed yet.
        return _needs_later_listing(listing, shard_id) or any(
            window.overlaps(item.min_arrival_ms, item.max_arrival_ms)
            and not (item.is_segment or near.contains(item.min_arrival_ms, item.max_arrival_ms))
            for item in listing.descriptors[shard_id]
        )

    _add_descriptors(listing, [(day, shard_id) for day, shard_id in partitions if needs_whole_date(shard_id)])
    _add_neighbours(listing)
    return (
        any(day <= listing.first_date for day in listing.arrival_dates[:1])
        and not any(_has_break_in_window(listing, shard_id) for shard_id in listing.shards)
        and all(_get_through_ms(listing, shard_id) >= window.end_ms - _MARGIN_MS for shard_id in tiling.final_ids)
    )


def _list_whole_dates(listing: ArchiveListing) -> None:
    dates = listing.filter_window_dates(listing.chunk_dates)
    listing.chunks = listing.list_chunks(dates)
    listing.marked_keys = listing.list_marked_keys(dates)
    _list_arrival_dates(listing)
    _add_descriptors(listing, [(day, None) for day in listing.filter_window_dates(listing.arrival_dates)])
    _add_neighbours(listing)
    # Compaction deletes a chunk before its marker and index. One that it deleted meanwhile is no legacy chunk.
    if (unindexed_keys := listing.find_unindexed_keys()) and listing.archive.list_segment_dates():
        for key in unindexed_keys - listing.list_chunks(dates).keys():
            del listing.chunks[key]


def _list_arrival_dates(listing: ArchiveListing) -> None:
    listing.index_dates = listing.archive.list_index_dates()
    listing.segment_dates = listing.archive.list_segment_dates()


def _list_shard_ids(listing: ArchiveListing, day: date) -> set[str]:
    """Return the shards that have indexes or segments with the arrival date `day`."""
    archive = listing.archive
    names = []
    if day in listing.index_dates:
        names += archive.store.list_prefixes(archive.layout.get_index_prefix(day))
    if day in listing.segment_dates:
        names += archive.store.list_prefixes(archive.layout.get_segment_prefix(day))
    return {name.removeprefix("shard=") for name in names}


def _add_descriptors(listing: ArchiveListing, partitions: Sequence[_Partition], near: Window | None = None) -> None:
    """List the indexes and then the segments of `partitions`: all, or those that can overlap `near`."""
    archive = listing.archive
    for dates, list_descriptors, get_name_ranges in (
        (set(listing.index_dates), archive.list_indexes, get_index_name_ranges),
        (set(listing.segment_dates), archive.list_segments, get_segment_name_ranges),
    ):
        requests = [
            (list_descriptors, day, shard_id, names)
            for day, shard_id in partitions
            if day in dates
            for names in (get_name_ranges(day, near.start_ms, near.end_ms) if near else [("", None)])
        ]
        for listed in archive.map_concurrently(lambda request: request[0](*request[1:]), requests):
            for descriptor, stored in listed.items():
                listing.descriptors[descriptor.shard_id][descriptor] = stored
    for shard_id in listing.descriptors.keys() - listing.shards.keys():
        listing.shards[shard_id] = ShardMetadata(shard_id)


def _add_neighbours(listing: ArchiveListing) -> None:
    """List the nearest later and earlier dates of the shards whose chains do not span the window yet."""
    dates, first_date, last_date = listing.arrival_dates, listing.first_date, listing.last_date
    later_dates = [day for day in dates if day > last_date]
    earlier_dates = [day for day in reversed(dates) if day < first_date]
    if later_dates:
        if later_dates == dates:  # The shards' metadata may have expired along with the window's chunks.
            _add_descriptors(listing, [(later_dates[0], None)])
        _add_nearest_date(listing, later_dates, {id_ for id_ in listing.shards if _needs_later_listing(listing, id_)})
    if earlier_dates:
        if not listing.shards:  # The metadata is missing, so the window's chunks need not be legacy chunks.
            _add_descriptors(listing, [(earlier_dates[0], None)])
        _add_nearest_date(listing, earlier_dates, {id_ for id_ in listing.shards if _has_break_in_window(listing, id_)})


def _add_nearest_date(listing: ArchiveListing, dates: list[date], shard_ids: set[str]) -> None:
    """List, for each of `shard_ids`, the first of `dates` on which it has descriptors."""
    partitions: list[_Partition] = []
    batch_size = 1  # It is nearly always the first date, so the batch grows only if it is not.
    while shard_ids and dates:
        batch, dates = dates[:batch_size], dates[batch_size:]
        listings = listing.archive.map_concurrently(lambda day: _list_shard_ids(listing, day), batch)
        for day, present_ids in zip(batch, listings, strict=True):
            partitions += [(day, shard_id) for shard_id in shard_ids & present_ids]
            shard_ids -= present_ids
        batch_size *= 4
    _add_descriptors(listing, partitions)


def _needs_later_listing(listing: ArchiveListing, shard_id: str) -> bool:
    if shard_id not in listing.shards:
        return True
    ends_in_window = not listing.shards[shard_id].end and _get_through_ms(listing, shard_id) < listing.window.end_ms
    return ends_in_window or _has_break_in_window(listing, shard_id)


def _has_break_in_window(listing: ArchiveListing, shard_id: str) -> bool:
    return any(listing.window.overlaps(item.start_ms, item.end_ms) for item in listing.find_chain_breaks(shard_id))


def _get_through_ms(listing: ArchiveListing, shard_id: str) -> int:
    return get_archived_through_ms(listing.shards[shard_id], listing.descriptors[shard_id]) or 0
