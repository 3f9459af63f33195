"""Stream the records of a selection from any mix of legacy chunks, chunks and segments.

Memory is proportional to the read-ahead, not to the window. Damage is reported when the reader reaches it, after
every intact record before it. If compaction or erasure deletes an object, the reader continues from its position in
the segment that supersedes the object.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from itertools import chain
from threading import Lock

import pyarrow as pa

from kinesis_vcr.archive.archive import Archive
from kinesis_vcr.archive.format.chunk import BLOCK_BYTES
from kinesis_vcr.archive.format.erasure_record import list_erasures, read_erased_positions
from kinesis_vcr.archive.format.index import SCAN_BUFFER_BYTES, open_index
from kinesis_vcr.archive.format.keys import ChunkDescriptor, ErasureDescriptor, hash_position, parse_segment_key
from kinesis_vcr.archive.format.legacy_chunk import LegacyChunk, LegacyChunkParser
from kinesis_vcr.archive.format.parquet import DamagedObjectError
from kinesis_vcr.archive.format.row_query import BlockRead, RowMask, RowQuery
from kinesis_vcr.archive.selection import IndexedChunk, Selection
from kinesis_vcr.model.batch import INDEX_SCHEMA, Batch
from kinesis_vcr.model.findings import DamageHandler, Finding, FindingKind, raise_damage
from kinesis_vcr.model.position import Position
from kinesis_vcr.runtime.prefetch import map_with_prefetch
from kinesis_vcr.storage.store import ColdStorageError, ObjectMissingError, Store, StoredObject

RowFilter = Callable[[Batch], RowMask]

_INDEX_ROW_GROUP_BYTES = 256 * 1024  # approximate
_LISTING_ATTEMPTS = 3  # a listing is not atomic, and can miss both a deleted segment and its replacement


@dataclass(frozen=True, slots=True)
class LinkRange:
    """The records of one chunk or segment that follow the position `after`, up to and including `through`."""

    descriptor: ChunkDescriptor
    index: StoredObject
    erasures: tuple[ErasureDescriptor, ...] = ()
    after: Position | None = None
    through: Position | None = None

    @property
    def last_position(self) -> Position:
        return self.through or self.descriptor.last_position


@dataclass(frozen=True)
class LinkBatch:
    """What one read produced from the item `index` of a list of links: rows, or the reason why there are none."""

    index: int
    content: Batch | Finding | ObjectMissingError
    last_position: Position | None = None  # of the read that produced it, if known


def read_records(
    selection: Selection,
    *,
    on_damage: DamageHandler = raise_damage,
    read_ahead: int | None = None,
    row_filter: RowFilter | None = None,
) -> Iterator[Batch]:
    """Yield batches with every column, of about 1 MiB each, in the order of `Selection.iter_chunks`.

    `read_ahead` limits the number of concurrent reads. `row_filter` is given a batch without `data` and returns the
    rows to keep, which saves fetching other payloads. It is not applied to legacy chunks.
    """
    return _read_selection(selection, RowQuery(), on_damage, read_ahead, row_filter)


def read_indexes(
    selection: Selection,
    columns: Sequence[str] = INDEX_SCHEMA.names,
    *,
    dictionaries: Sequence[str] = (),
    on_damage: DamageHandler = raise_damage,
) -> Iterator[Batch]:
    """Yield `columns` of the same records as `read_records`. Payloads are fetched only from legacy chunks.

    The columns in `dictionaries` are dictionary-encoded, which is faster to count.
    """
    query = RowQuery(tuple(columns or ["payload_size"]), tuple(dictionaries))
    return _read_selection(selection, query, on_damage, None, None)


def find_unrestored_objects(selection: Selection, *, indexes_only: bool = False) -> list[str]:
    """Return the keys that must be restored from cold storage before `selection` can be read."""
    needed = [chunk.index for shard in selection.shards for chunk in shard.chunks]
    if not indexes_only:
        needed += [chunk.chunk for chunk in selection.iter_chunks()]
    # A listing gives the storage class, but not whether a restored copy exists.
    candidates = [stored for stored in dict.fromkeys(needed) if stored.may_need_restore]
    results = selection.archive.map_concurrently(partial(needs_restore, selection.archive.store), candidates)
    return [stored.key for stored, is_unrestored in zip(candidates, results, strict=True) if is_unrestored]


def needs_restore(store: Store, stored: StoredObject) -> bool:
    try:
        store.read(stored.key, 0, 1)
    except ColdStorageError:
        return True
    except ObjectMissingError:
        pass  # the reader finds its replacement, or reports it
    return False


def _read_selection(
    selection: Selection,
    query: RowQuery,
    on_damage: DamageHandler,
    read_ahead: int | None,
    row_filter: RowFilter | None,
) -> Iterator[Batch]:
    keys = pa.array(selection.keys, pa.string()) if selection.keys else None
    reader = LinkReader(selection.archive, replace(query, window=selection.window, keys=keys), read_ahead, row_filter)
    links = [_to_link_range(chunk) if isinstance(chunk, IndexedChunk) else chunk for chunk in selection.iter_chunks()]
    yield from read_link_ranges(selection.archive, reader, links, on_damage)


def read_link_ranges(
    archive: Archive, reader: LinkReader, links: list[LinkRange | LegacyChunk], on_damage: DamageHandler
) -> Iterator[Batch]:
    """Yield the non-empty batches of `links`, reading each deleted link from the segment that supersedes it."""
    while links:
        links = yield from _read_until_deletion(archive, reader, links, on_damage)


def _to_link_range(chunk: IndexedChunk) -> LinkRange:
    return LinkRange(chunk.descriptor, chunk.index, chunk.erasures, chunk.skip_through)


def _read_until_deletion(
    archive: Archive, reader: LinkReader, links: list[LinkRange | LegacyChunk], on_damage: DamageHandler
) -> Generator[Batch, None, list[LinkRange | LegacyChunk]]:
    """Yield the batches of `links` until an object is missing. Return the links that remain to be read."""
    reached: tuple[int, Position | None] = (-1, None)
    for result in reader.read_links(links):
        if isinstance(result.content, ObjectMissingError):
            link, remaining = links[result.index], links[result.index + 1 :]
            if isinstance(link, LinkRange):
                if reached[0] == result.index and reached[1]:
                    link = replace(link, after=max(reached[1], link.after or reached[1]))
                if replacement := _find_replacement(archive, link.descriptor):
                    return _substitute_segment(replacement, link, remaining)
            on_damage(_make_deletion_finding(archive, link))
            return remaining
        if result.last_position:
            reached = result.index, result.last_position
        if isinstance(result.content, Finding):
            on_damage(result.content)
        elif len(result.content.rows):
            # A replay keeps a suspended reader for every shard, so no variable may hold the batch during the yield.
            batches = [result.content]
            del result
            yield batches.pop()
    return []


def _find_replacement(archive: Archive, deleted: ChunkDescriptor) -> LinkRange | None:
    """List the segments of the shard and date of `deleted`, and return one that supersedes it."""
    day = deleted.arrival_date
    for _ in range(_LISTING_ATTEMPTS):
        candidates = {
            segment: stored
            for stored in archive.store.list_objects(archive.layout.get_segment_prefix(day, deleted.shard_id))
            if (segment := parse_segment_key(stored.key)) and segment.supersedes(deleted)
        }
        if candidates:
            segment = min(candidates, key=lambda candidate: candidate.sort_key)
            erasures = list_erasures(archive.store, archive.layout, day, day)
            return LinkRange(segment, candidates[segment], tuple(item for item in erasures if item.overlaps(segment)))
    return None


def _substitute_segment(
    segment: LinkRange, deleted: LinkRange, remaining: list[LinkRange | LegacyChunk]
) -> list[LinkRange | LegacyChunk]:
    """Return the links to read, with one range of `segment` for `deleted` and the links that directly follow it."""
    through, others = deleted.last_position, []
    is_contiguous = True
    for link in remaining:
        if is_contiguous and isinstance(link, LinkRange) and link.descriptor.shard_id == segment.descriptor.shard_id:
            follows = (
                link.after == through if link.after else link.descriptor.predecessor_hash == hash_position(through)
            )
            is_contiguous = follows and through < link.last_position <= segment.descriptor.last_position
            if is_contiguous:
                through = link.last_position
                continue
        others.append(link)
    after = deleted.after
    if deleted.descriptor.first_sequence > segment.descriptor.first_sequence:
        before_first = Position.from_sequence_end(deleted.descriptor.first_sequence - 1)
        after = max(after or before_first, before_first)
    return [replace(segment, after=after, through=through), *others]


def _make_deletion_finding(archive: Archive, link: LinkRange | LegacyChunk) -> Finding:
    detail = "an object was deleted while it was being read, and no segment replaces it"
    if isinstance(link, LegacyChunk):
        return link.make_finding(FindingKind.DAMAGE, detail)
    return make_link_finding(link.descriptor, detail, archive.layout.get_chunk_key(link.descriptor))


def make_link_finding(link: ChunkDescriptor, detail: str, key: str, kind: FindingKind = FindingKind.DAMAGE) -> Finding:
    return Finding(kind, link.shard_id, link.min_arrival_ms, link.max_arrival_ms, detail, (key,))


_Task = Callable[[], Iterable[LinkBatch]]


class LinkReader:
    """Runs one query over links, as a pipeline: open each index ahead, fetch its blocks ahead, yield them in order."""

    def __init__(
        self, archive: Archive, query: RowQuery, read_ahead: int | None = None, row_filter: RowFilter | None = None
    ) -> None:
        self._archive, self._store, self._query, self._row_filter = archive, archive.store, query, row_filter
        self._depth = self._store.prefetch_depth if read_ahead is None else min(read_ahead, self._store.prefetch_depth)
        self._row_filter_lock = Lock()
        self._read_erased_positions = lru_cache(maxsize=4)(partial(read_erased_positions, self._store))

    def read_links(self, links: Sequence[LinkRange | LegacyChunk]) -> Iterator[LinkBatch]:
        tasks = chain.from_iterable(map_with_prefetch(self._open_link, enumerate(links), self._depth))
        # The rows of an index are already in memory when its task is made, so prefetching them only takes memory.
        fetches_blocks = self._query.reads_payloads or any(
            isinstance(link, LegacyChunk) or link.descriptor.is_segment for link in links
        )
        for results in map_with_prefetch(lambda task: task(), tasks, self._depth if fetches_blocks else 0):
            yield from results

    def _open_link(self, item: tuple[int, LinkRange | LegacyChunk]) -> Iterable[_Task]:
        index, link = item
        if isinstance(link, LegacyChunk):
            return self._plan_legacy_tasks(index, link)
        # An index is read one range after another, so short ranges would leave the block reads without work.
        buffer_bytes = _INDEX_ROW_GROUP_BYTES * max(self._depth // 2, 1)
        try:
            file = open_index(
                self._store,
                link.descriptor,
                link.index,
                buffer_bytes if self._query.reads_payloads else SCAN_BUFFER_BYTES,
                self._query.dictionary_columns,
            )
            reads = file.plan_reads(self._narrow_query(link, file.applied_erasures))
        except (DamagedObjectError, ObjectMissingError) as error:
            return [_create_error_task(index, link, error)]
        return self._plan_tasks(index, link, reads)

    def _narrow_query(self, link: LinkRange, applied_erasures: Sequence[str]) -> RowQuery:
        descriptor, window = link.descriptor, self._query.window
        if window and window.contains(descriptor.min_arrival_ms, descriptor.max_arrival_ms):
            window = None
        erasures = tuple(erasure for erasure in link.erasures if erasure.name not in applied_erasures)
        return replace(
            self._query,
            window=window,
            after=link.after,
            through=link.through,
            erased_positions=self._read_erased_positions(erasures) if erasures else None,
            row_filter=self._row_filter and partial(self._apply_row_filter, self._row_filter, descriptor.shard_id),
        )

    def _apply_row_filter(self, row_filter: RowFilter, shard_id: str, rows: pa.Table) -> RowMask:
        with self._row_filter_lock:
            return row_filter(Batch(shard_id, rows))

    def _plan_tasks(self, index: int, link: LinkRange, reads: Iterator[BlockRead]) -> Iterator[_Task]:
        key = self._archive.layout.get_chunk_key(link.descriptor)
        try:
            for read in reads:
                yield partial(_run_block_read, index, link, key, read)
        except (DamagedObjectError, ObjectMissingError) as error:
            yield _create_error_task(index, link, error)

    def _plan_legacy_tasks(self, index: int, legacy: LegacyChunk) -> Iterator[_Task]:
        parser = LegacyChunkParser(legacy)

        def fetch_block(start: int, end: int) -> Iterable[LinkBatch]:
            try:
                content = self._store.read(legacy.chunk.key, start, end)
            except ObjectMissingError as error:
                return [LinkBatch(index, error)]
            # A generator, so that the consumer feeds the parser in order, whichever thread fetched each block.
            parsed = parser.feed(content, final=end == legacy.chunk.size)
            return (LinkBatch(index, self._project_legacy_batch(item)) for item in parsed)

        for start in range(0, legacy.chunk.size, BLOCK_BYTES):
            yield partial(fetch_block, start, min(start + BLOCK_BYTES, legacy.chunk.size))

    def _project_legacy_batch(self, item: Batch | Finding) -> Batch | Finding:
        return replace(item, rows=self._query.project_rows(item.rows, None)) if isinstance(item, Batch) else item


def _run_block_read(index: int, link: LinkRange, key: str, read: BlockRead) -> Iterable[LinkBatch]:
    try:
        tables = read.read_rows()
    except DamagedObjectError as error:
        return [replace(_build_error_result(index, link, error), last_position=read.last_position)]
    except ObjectMissingError as error:
        return [LinkBatch(index, error)]
    shard_id = link.descriptor.shard_id
    return _drain(deque(LinkBatch(index, Batch(shard_id, rows, key), read.last_position) for rows in tables))


def _drain(results: deque[LinkBatch]) -> Iterator[LinkBatch]:
    """Yield `results`, and release each as it is yielded."""
    while results:
        yield results.popleft()


def _create_error_task(index: int, link: LinkRange, error: DamagedObjectError | ObjectMissingError) -> _Task:
    return lambda: [_build_error_result(index, link, error)]


def _build_error_result(index: int, link: LinkRange, error: DamagedObjectError | ObjectMissingError) -> LinkBatch:
    if isinstance(error, ObjectMissingError):
        return LinkBatch(index, error)
    return LinkBatch(index, make_link_finding(link.descriptor, error.detail, error.key))
