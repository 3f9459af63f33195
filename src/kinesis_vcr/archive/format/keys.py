"""Object keys, and the descriptors that are parsed from a key without reading its object."""

import hashlib
import re
from dataclasses import dataclass
from datetime import date
from functools import cache

from kinesis_vcr.model.position import Position
from kinesis_vcr.model.timestamps import DAY_MS, get_midnight_ms, to_date
from kinesis_vcr.runtime.errors import UsageError, VcrError

FORMAT_VERSION = 1  # of chunks, indexes and shard metadata
MAX_FORMAT_VERSION = 2  # of segments and erasure records
#: The entry of shards/ that holds the format marker. It is not a shard.
FORMAT_MARKER_DIRECTORY = f"format-{MAX_FORMAT_VERSION}"

# A name whose arrival times are further apart than this starts with "w", so that it sorts after all other names.
_MAX_NARROW_SPAN_MS = 300_000
_BASE36_DIGITS = "0123456789abcdefghijklmnopqrstuvwxyz"
_DATE_PREFIX = re.compile(r"(?:date=)?([0-9]{4}-[0-9]{2}-[0-9]{2})")
_CHUNK_KEY = re.compile(r"[^/]+/[0-9]{4}-[0-9]{2}-[0-9]{2}/([0-9]+)-([0-9]+)")
_NAME_VERSION = re.compile(r"/v([0-9]+)-[^/]*\.parquet$")
_INDEX_KEY = re.compile(
    r"[^/]+/index/date=(?P<date>[0-9-]{10})/shard=(?P<shard>[^/]+)/"
    r"v1-w?(?P<min_arrival>[0-9]{8})-(?P<max_arrival>[0-9]{8})-(?P<written>[0-9]{8})-"
    r"(?P<first>[0-9a-z]+)-(?P<last>[0-9a-z]+)-(?P<last_sub>[0-9]+)-(?P<origin>[ca])(?P<predecessor>[0-9a-f]{12})-"
    r"(?P<records>[0-9]+)-(?P<size>[0-9]+)\.parquet"
)
_SEGMENT_KEY = re.compile(
    r"[^/]+/segments/date=(?P<date>[0-9-]{10})/shard=(?P<shard>[^/]+)/"
    r"v2-w?(?P<min_arrival>[0-9]{8})-(?P<max_arrival>[0-9]{8})-"
    r"(?P<first>[0-9a-z]+)-(?P<span>[0-9a-z]+)-(?P<last_sub>[0-9]+)-(?P<origin>[ca])(?P<predecessor>[0-9a-f]{12})-"
    r"(?P<records>[0-9]+)-(?P<size>[0-9]+)-(?P<payload_bytes>[0-9]+)-(?P<tail_size>[0-9]+)-(?P<tail_crc32>[0-9a-f]{8})"
    r"\.parquet"
)
_ERASURE_KEY = re.compile(
    r"[^/]+/erasures/date=(?P<date>[0-9-]{10})/shard=(?P<shard>[^/]+)/"
    r"v2-(?P<erased_at>[0-9]+)-(?P<first>[0-9a-z]+)-(?P<span>[0-9a-z]+)-(?P<records>[0-9]+)-(?P<crc32>[0-9a-f]{8})"
    r"\.parquet"
)


class NewerFormatError(VcrError):
    """An object has a format version above MAX_FORMAT_VERSION."""


def check_version(version: int, key: str) -> None:
    if version > MAX_FORMAT_VERSION:
        raise NewerFormatError(
            f"{key} is in archive format version {version}, and this release reads up to version "
            f"{MAX_FORMAT_VERSION}. Upgrade kinesis-vcr."
        )


@dataclass(frozen=True, slots=True)
class ChunkDescriptor:
    """One link of a shard's chain, as the name of its index describes it."""

    shard_id: str
    first_sequence: int
    last_position: Position
    predecessor_hash: str  # `hash_position` of the position after which it starts
    follows_foreign_checkpoint: bool  # another recorder, such as the Java tool, checkpointed that position
    min_arrival_ms: int
    max_arrival_ms: int
    written_date: date
    record_count: int
    chunk_size: int  # bytes

    @property
    def is_segment(self) -> bool:
        return isinstance(self, SegmentDescriptor)

    @property
    def arrival_date(self) -> date:
        return to_date(self.min_arrival_ms)

    @property
    def is_late(self) -> bool:
        return self.written_date != self.arrival_date

    @property
    def has_known_predecessor(self) -> bool:
        """False if it names its own first record, as a recorder does that cannot tell what precedes that record."""
        return self.follows_foreign_checkpoint or self.predecessor_hash != hash_sequence_number(self.first_sequence)

    @property
    def payload_bytes(self) -> int:
        """The total size of the payloads. For a chunk it counts Base64 padding, so up to 2 bytes a record too many."""
        return (self.chunk_size - self.record_count) // 4 * 3

    @property
    def sort_key(self) -> tuple[int, ...]:
        """The chain order. Of links that start at one sequence number, the one that readers use sorts first."""
        last = self.last_position
        if isinstance(self, SegmentDescriptor):
            # Of two segments with one range, the one with fewer records was written by an erasure.
            rank = (0, self.record_count, -self.has_known_predecessor, self.chunk_size, self.tail_crc32)
        else:
            rank = (1, -self.record_count, 0, self.written_date.toordinal(), self.chunk_size)
        return self.first_sequence, -last.sequence, -last.sub_sequence_number, *rank


@dataclass(frozen=True, slots=True)
class SegmentDescriptor(ChunkDescriptor):
    """A segment, as its name describes it. `chunk_size` is its size, and `written_date` its arrival date."""

    exact_payload_bytes: int
    tail_size: int  # bytes from the first Bloom filter to the end of the file
    tail_crc32: int

    @property
    def payload_bytes(self) -> int:
        return self.exact_payload_bytes

    def supersedes(self, other: ChunkDescriptor) -> bool:
        """Return whether this segment makes `other` redundant. No two segments supersede each other."""
        if self.shard_id != other.shard_id or self.last_position < other.last_position:
            return False
        # The name of `other` may be the only evidence of what precedes it, or of a takeover.
        if self.first_sequence == other.first_sequence and other.has_known_predecessor:
            keeps_origin = (self.predecessor_hash, self.follows_foreign_checkpoint) == (
                other.predecessor_hash,
                other.follows_foreign_checkpoint,
            )
        else:
            keeps_origin = not other.follows_foreign_checkpoint
        return keeps_origin and self.sort_key < other.sort_key


@dataclass(frozen=True, slots=True)
class ErasureDescriptor:
    """An erasure record, as its name describes it."""

    key: str
    shard_id: str
    arrival_date: date  # of the erased records
    erased_at_ms: int
    first_sequence: int
    last_sequence: int
    record_count: int
    crc32: int  # of the whole object

    @property
    def name(self) -> str:
        return self.key.rpartition("/")[2]

    def overlaps(self, link: ChunkDescriptor) -> bool:
        """Return whether `link` may hold one of the erased positions."""
        return (
            self.shard_id == link.shard_id
            and self.first_sequence <= link.last_position.sequence
            and link.first_sequence <= self.last_sequence
        )


def describe_segment_range(link: ChunkDescriptor) -> SegmentDescriptor:
    """Return a descriptor with the range of `link`. Its record count of -1 makes it supersede any equal range."""
    return SegmentDescriptor(
        shard_id=link.shard_id,
        first_sequence=link.first_sequence,
        last_position=link.last_position,
        predecessor_hash=link.predecessor_hash,
        follows_foreign_checkpoint=link.follows_foreign_checkpoint,
        min_arrival_ms=link.min_arrival_ms,
        max_arrival_ms=link.max_arrival_ms,
        written_date=link.arrival_date,
        record_count=-1,
        chunk_size=0,
        exact_payload_bytes=0,
        tail_size=0,
        tail_crc32=0,
    )


def hash_sequence_number(sequence: int | None) -> str:
    """Return 12 hex digits that stand for `sequence` in a name, which has no room for a third sequence number."""
    return hashlib.sha256(b"" if sequence is None else b"%d" % sequence).hexdigest()[:12]


def hash_position(position: Position | None) -> str:
    return hash_sequence_number(position.sequence if position else None)


@dataclass(frozen=True)
class KeyLayout:
    """The keys and key prefixes of one stream's objects."""

    stream: str

    def __post_init__(self) -> None:
        if self.stream in {".", ".."}:
            raise UsageError(f"A stream named {self.stream!r} cannot be archived: that is not a valid directory name.")

    @property
    def root(self) -> str:
        return f"{self.stream}/"

    def get_chunk_prefix(self, day: date) -> str:
        return f"{self.stream}/{day}/"

    def get_marker_prefix(self, day: date) -> str:
        return f"{self.stream}/late/{day}/"

    def get_index_prefix(self, day: date | None = None, shard_id: str | None = None) -> str:
        return self._get_partition_prefix("index", day, shard_id)

    def get_segment_prefix(self, day: date | None = None, shard_id: str | None = None) -> str:
        return self._get_partition_prefix("segments", day, shard_id)

    def get_erasure_prefix(self, day: date | None = None, shard_id: str | None = None) -> str:
        return self._get_partition_prefix("erasures", day, shard_id)

    def get_metadata_prefix(self, shard_id: str | None = None) -> str:
        return f"{self.stream}/shards/{shard_id}/" if shard_id else f"{self.stream}/shards/"

    def get_format_marker_key(self) -> str:
        """Return a key that release 2.0.0 takes for shard metadata, and so checks the version of in every command."""
        return self.get_metadata_prefix(FORMAT_MARKER_DIRECTORY) + "start.json"

    def get_chunk_key(self, link: ChunkDescriptor) -> str:
        """Return the key of the object that holds the payloads of `link`: a chunk, or the segment itself."""
        if isinstance(link, SegmentDescriptor):
            return self.get_index_key(link)
        return self.get_chunk_prefix(link.written_date) + _format_chunk_name(link)

    def get_marker_key(self, link: ChunkDescriptor) -> str:
        return self.get_marker_prefix(link.written_date) + _format_chunk_name(link)

    def get_index_key(self, link: ChunkDescriptor) -> str:
        """Return the key of the Parquet file that describes the records of `link`: an index, or the segment itself."""
        if isinstance(link, SegmentDescriptor):
            return self.get_segment_prefix(link.arrival_date, link.shard_id) + _format_segment_name(link)
        return self.get_index_prefix(link.arrival_date, link.shard_id) + _format_index_name(link)

    def get_erasure_key(
        self, shard_id: str, day: date, erased_at_ms: int, sequences: tuple[int, int], record_count: int, crc32: int
    ) -> str:
        first, last = sequences
        name = f"v2-{erased_at_ms}-{_to_base36(first)}-{_to_base36(last - first)}-{record_count}-{crc32:08x}.parquet"
        return self.get_erasure_prefix(day, shard_id) + name

    def _get_partition_prefix(self, table: str, day: date | None, shard_id: str | None) -> str:
        prefix = f"{self.stream}/{table}/"
        if day:
            prefix += f"date={day}/"
        if shard_id:
            prefix += f"shard={shard_id}/"
        return prefix


def _format_chunk_name(link: ChunkDescriptor) -> str:
    return f"{link.first_sequence}-{link.last_position.sequence_number}"


def _format_index_name(link: ChunkDescriptor) -> str:
    return (
        f"v1-{_format_arrival_fields(link)}-{link.written_date:%Y%m%d}-{_to_base36(link.first_sequence)}-"
        f"{_to_base36(link.last_position.sequence)}-{_format_chain_fields(link)}.parquet"
    )


def _format_segment_name(link: SegmentDescriptor) -> str:
    span = link.last_position.sequence - link.first_sequence
    return (
        f"v2-{_format_arrival_fields(link)}-{_to_base36(link.first_sequence)}-{_to_base36(span)}-"
        f"{_format_chain_fields(link)}-{link.payload_bytes}-{link.tail_size}-{link.tail_crc32:08x}.parquet"
    )


def _format_arrival_fields(link: ChunkDescriptor) -> str:
    wide_flag = "w" if link.max_arrival_ms - link.min_arrival_ms > _MAX_NARROW_SPAN_MS else ""
    return f"{wide_flag}{link.min_arrival_ms % DAY_MS:08}-{link.max_arrival_ms % DAY_MS:08}"


def _format_chain_fields(link: ChunkDescriptor) -> str:
    origin = "a" if link.follows_foreign_checkpoint else "c"
    sub_sequence_number = link.last_position.sub_sequence_number
    return f"{sub_sequence_number}-{origin}{link.predecessor_hash}-{link.record_count}-{link.chunk_size}"


def get_index_name_ranges(day: date, start_ms: int, end_ms: int) -> list[tuple[str, str | None]]:
    """Return listing bounds that include every index of one shard and `day` with arrivals from start to end."""
    return _get_name_ranges("v1", day, start_ms, end_ms)


def get_segment_name_ranges(day: date, start_ms: int, end_ms: int) -> list[tuple[str, str | None]]:
    """Return listing bounds that include every segment of one shard and `day` with arrivals from start to end."""
    return _get_name_ranges("v2", day, start_ms, end_ms)


def _get_name_ranges(version: str, day: date, start_ms: int, end_ms: int) -> list[tuple[str, str | None]]:
    midnight_ms = get_midnight_ms(day)
    low, high = (min(max(bound - midnight_ms, 0), DAY_MS) for bound in (start_ms - _MAX_NARROW_SPAN_MS, end_ms + 1))
    return [(f"{version}-{low:08}", f"{version}-{high:08}"), (f"{version}-w", None)]


def parse_index_key(key: str) -> ChunkDescriptor | None:
    if not (fields := _match_key(_INDEX_KEY, key)):
        return None
    try:
        midnight_ms, written_date = get_midnight_ms(_parse_date(fields["date"])), _parse_date(fields["written"])
    except ValueError:
        return None
    return ChunkDescriptor(
        shard_id=fields["shard"],
        first_sequence=int(fields["first"], 36),
        last_position=Position(str(int(fields["last"], 36)), int(fields["last_sub"])),
        predecessor_hash=fields["predecessor"],
        follows_foreign_checkpoint=fields["origin"] == "a",
        min_arrival_ms=midnight_ms + int(fields["min_arrival"]),
        max_arrival_ms=midnight_ms + int(fields["max_arrival"]),
        written_date=written_date,
        record_count=int(fields["records"]),
        chunk_size=int(fields["size"]),
    )


def parse_segment_key(key: str) -> SegmentDescriptor | None:
    if not (fields := _match_key(_SEGMENT_KEY, key)):
        return None
    try:
        arrival_date = _parse_date(fields["date"])
    except ValueError:
        return None
    midnight_ms, first_sequence = get_midnight_ms(arrival_date), int(fields["first"], 36)
    return SegmentDescriptor(
        shard_id=fields["shard"],
        first_sequence=first_sequence,
        last_position=Position(str(first_sequence + int(fields["span"], 36)), int(fields["last_sub"])),
        predecessor_hash=fields["predecessor"],
        follows_foreign_checkpoint=fields["origin"] == "a",
        min_arrival_ms=midnight_ms + int(fields["min_arrival"]),
        max_arrival_ms=midnight_ms + int(fields["max_arrival"]),
        written_date=arrival_date,
        record_count=int(fields["records"]),
        chunk_size=int(fields["size"]),
        exact_payload_bytes=int(fields["payload_bytes"]),
        tail_size=int(fields["tail_size"]),
        tail_crc32=int(fields["tail_crc32"], 16),
    )


def parse_erasure_key(key: str) -> ErasureDescriptor | None:
    if not (fields := _match_key(_ERASURE_KEY, key)):
        return None
    try:
        arrival_date = _parse_date(fields["date"])
    except ValueError:
        return None
    first_sequence = int(fields["first"], 36)
    return ErasureDescriptor(
        key=key,
        shard_id=fields["shard"],
        arrival_date=arrival_date,
        erased_at_ms=int(fields["erased_at"]),
        first_sequence=first_sequence,
        last_sequence=first_sequence + int(fields["span"], 36),
        record_count=int(fields["records"]),
        crc32=int(fields["crc32"], 16),
    )


def parse_chunk_key(key: str) -> tuple[int, int] | None:
    """Return the first and the last sequence number in the key of a chunk."""
    match = _CHUNK_KEY.fullmatch(key)
    return (int(match[1]), int(match[2])) if match else None


def parse_dates(prefixes: list[str]) -> list[date]:
    """Return the dates among `prefixes`, which have the form `2026-03-01` or `date=2026-03-01`."""
    try:
        return [_parse_date(match[1]) for prefix in prefixes if (match := _DATE_PREFIX.fullmatch(prefix))]
    except ValueError as error:
        raise VcrError(f"The archive has a prefix that is named with an invalid date: {error}.") from error


def _match_key(pattern: re.Pattern[str], key: str) -> re.Match[str] | None:
    """Match `key` against `pattern`. Raise NewerFormatError if it is the key of a later format version."""
    match = pattern.fullmatch(key)
    if not match and (versioned := _NAME_VERSION.search(key)):
        check_version(int(versioned[1]), key)
    return match


@cache
def _parse_date(text: str) -> date:
    return date.fromisoformat(text)


def _to_base36(number: int) -> str:
    digits = ""
    while number:
        number, digit = divmod(number, 36)
        digits = _BASE36_DIGITS[digit] + digits
    return digits or "0"
