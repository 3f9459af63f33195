"""What an archive holds, from listings and shard metadata: its streams, and each date's size and coverage."""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import date, timedelta
from itertools import chain
from os import PathLike, fspath

from kinesis_vcr.archive.archive import Archive, EmptyArchiveError, is_stream_prefix
from kinesis_vcr.archive.format.keys import KeyLayout, parse_dates
from kinesis_vcr.archive.partitions import StoredLink
from kinesis_vcr.archive.selection import Selection, select
from kinesis_vcr.model.findings import Finding, FindingKind
from kinesis_vcr.model.timestamps import DAY_MS, get_midnight_ms, to_date
from kinesis_vcr.model.window import ALL_TIME, Window
from kinesis_vcr.runtime.aws import Aws
from kinesis_vcr.runtime.prefetch import map_with_prefetch
from kinesis_vcr.storage.store import open_store

# The number of dates in one selection doubles while it has fewer chunks than this. That bounds memory use.
_MAX_CHUNKS_PER_SELECTION = 20_000
_MAX_DATES_PER_SELECTION = 32
_MAX_NAMED_PREFIXES = 10
# A date's coverage is the first of these kinds that one of its findings has.
_KINDS_BY_SEVERITY = (
    FindingKind.GAP,
    FindingKind.DAMAGE,
    FindingKind.STALLED,
    FindingKind.EXPIRED,
    FindingKind.UNPROVED,
    FindingKind.UNRECORDED,
    FindingKind.PENDING,
)


@dataclass(frozen=True)
class StreamInventory:
    stream: str
    first_date: date | None  # None if the stream has metadata but no records.
    last_date: date | None
    date_count: int  # The dates that have chunks or segments.


@dataclass
class DateInventory:
    """One arrival date. A legacy chunk counts under the date on which it was written."""

    date: date
    record_count: int = 0
    is_count_exact: bool = True  # False if chunks overlap or have pending erasures, or there are legacy chunks.
    payload_bytes: int = 0
    stored_bytes: int = 0
    object_count: int = 0
    legacy_chunk_count: int = 0
    findings: list[Finding] = field(default_factory=list)

    @property
    def coverage(self) -> str:
        """The most severe kind among `findings`; otherwise "legacy" or "complete"."""
        kinds = {finding.kind for finding in self.findings}
        if self.legacy_chunk_count and kinds <= {FindingKind.UNRECORDED, FindingKind.UNPROVED}:
            return "legacy"
        return next((kind.value for kind in _KINDS_BY_SEVERITY if kind in kinds), "complete")


def list_streams(location: str | PathLike[str], aws: Aws | None = None) -> list[StreamInventory]:
    """Return the streams that are archived directly under `location`, sorted by name."""
    store = open_store(fspath(location), aws or Aws())

    def describe_stream(name: str) -> StreamInventory | None:
        layout = KeyLayout(name)
        child_names = store.list_prefixes(layout.root)
        if not is_stream_prefix(child_names):
            return None
        dates = {*parse_dates(child_names), *parse_dates(store.list_prefixes(layout.get_segment_prefix()))}
        return StreamInventory(name, min(dates, default=None), max(dates, default=None), len(dates))

    names = store.list_prefixes("")
    url = store.get_url().rstrip("/")
    if is_stream_prefix(names) and not ("shards" in names and describe_stream("shards")):
        raise EmptyArchiveError(f"{url} is the prefix of one stream. Pass --archive {url.rpartition('/')[0]}.")
    if streams := [stream for stream in map_with_prefetch(describe_stream, names, store.prefetch_depth) if stream]:
        return streams
    if names:
        prefixes = ", ".join(map(repr, names[:_MAX_NAMED_PREFIXES]))
        raise EmptyArchiveError(f"{url} holds no archived stream. Try one of its prefixes: {prefixes}.")
    raise EmptyArchiveError(f"{url} is empty or does not exist. Check --archive.")


def list_dates(archive: Archive, window: Window = ALL_TIME) -> Iterator[DateInventory]:
    """Yield every whole date that overlaps `window`, from the archive's first date to its last, empty ones too."""
    shards = archive.read_shard_metadata()
    dates = [*archive.list_chunk_dates(), *archive.list_index_dates(), *archive.list_segment_dates()]
    dates += [to_date(shard.open_until_ms) for shard in shards.values() if shard.open_until_ms and not shard.end]
    if not dates:
        raise archive.build_empty_error()
    day = max(min(dates), to_date(window.start_ms))
    last_day = min(max(dates), to_date(window.end_ms - 1))
    date_count = 1
    while day <= last_day:
        date_count = min(date_count, (last_day - day).days + 1)
        start_ms = get_midnight_ms(day)
        selection = select(archive, Window(start_ms, start_ms + date_count * DAY_MS))
        inventories = [DateInventory(day + timedelta(offset)) for offset in range(date_count)]
        _add_selection({inventory.date: inventory for inventory in inventories}, selection)
        yield from inventories
        day += timedelta(date_count)
        is_small = selection.chunk_count < _MAX_CHUNKS_PER_SELECTION
        date_count = min(date_count * 2, _MAX_DATES_PER_SELECTION) if is_small else max(date_count // 2, 1)


def _add_selection(inventories: dict[date, DateInventory], selection: Selection) -> None:
    chunks = [chunk for shard in selection.shards for chunk in shard.chunks]
    for chunk in chunks:
        inventory = inventories[chunk.descriptor.arrival_date]
        inventory.record_count += chunk.descriptor.record_count
        inventory.payload_bytes += chunk.descriptor.payload_bytes
        if chunk.skip_through or (chunk.erasures and not chunk.descriptor.is_segment):
            inventory.is_count_exact = False
    sizes_by_date: defaultdict[date, dict[str, int]] = defaultdict(dict)
    for chunk in chain(chunks, selection.superseded_chunks):
        link = StoredLink(chunk.descriptor, chunk.index, chunk.chunk)
        sizes_by_date[chunk.descriptor.arrival_date] |= link.get_object_sizes(selection.archive.layout)
    for legacy_chunk in selection.legacy_chunks:
        inventory = inventories[legacy_chunk.day]
        inventory.legacy_chunk_count += 1
        inventory.payload_bytes += legacy_chunk.chunk.size // 4 * 3
        inventory.is_count_exact = False
        sizes_by_date[legacy_chunk.day][legacy_chunk.chunk.key] = legacy_chunk.chunk.size
    findings = [item for item in (*selection.findings, *selection.coverage.unarchived) if item.kind != FindingKind.NOTE]
    for day, inventory in inventories.items():
        inventory.stored_bytes = sum(sizes_by_date[day].values())
        inventory.object_count = len(sizes_by_date[day])
        midnight_ms = get_midnight_ms(day)
        date_window = Window(midnight_ms, midnight_ms + DAY_MS)
        inventory.findings = [finding for finding in findings if date_window.overlaps(finding.since, finding.until)]
        if selection.coverage.stream_created_at_ms is None and not (inventory.object_count or inventory.findings):
            detail = "the date has no chunk, and legacy chunks form no chain that would show a missing one"
            inventory.findings.append(Finding(FindingKind.UNPROVED, None, midnight_ms, date_window.end_ms - 1, detail))
