"""The archive's JSON documents: the manifest, and each shard's start, watermark, end, gaps and takeovers."""

from dataclasses import dataclass, field
from typing import Annotated

import msgspec

from kinesis_vcr.archive.format.keys import FORMAT_VERSION, check_version
from kinesis_vcr.model.position import Position, SequenceNumber

#: Under the stream's prefix. It sorts before every date, so a copy that was interrupted still has it.
MANIFEST = "0-manifest.json"

# Under a shard's metadata prefix.
START = "start.json"
END = "end.json"
WATERMARK = "watermark.json"
SNAPSHOT = "snapshot.json"
CHILD_MARKER_PREFIX = "child-"
GAP_PREFIX = "gap-"
TAKEOVER_PREFIX = "takeover-"

HashKey = Annotated[str, msgspec.Meta(pattern=r"\A[0-9]{1,39}\Z")]


class Versioned(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION


class Manifest(Versioned, frozen=True, kw_only=True):
    """Its presence means that every shard with chunks also has metadata."""

    stream_arn: str
    stream_created_at_ms: int = msgspec.field(name="stream_created_at")


class ShardStart(Versioned, frozen=True, kw_only=True):
    """A shard's hash range and parents, and where its recording began."""

    stream_arn: str
    stream_created_at_ms: int = msgspec.field(name="stream_created_at")
    starting_hash_key: HashKey
    ending_hash_key: HashKey
    parents: tuple[str, ...] = ()
    starting_sequence_number: SequenceNumber = "0"
    routes_by_partition_key: bool = msgspec.field(default=True, name="places_by_key")
    # The earliest arrival that could be recorded. None if the original document expired and this one replaces it.
    began_at_ms: int | None = msgspec.field(name="began_at")
    written_at_ms: int = msgspec.field(default=0, name="written_at")
    after: Position | None = None  # The checkpoint that was taken over from another recorder.
    recorded_parents: tuple[str, ...] = ()  # The parents that had an end.json when this was written.
    has_watermark: bool = False  # A watermark.json was written before this document.

    @property
    def hash_range(self) -> tuple[int, int]:
        return int(self.starting_hash_key), int(self.ending_hash_key)


class RetentionGap(Versioned, frozen=True, kw_only=True):
    """The records that arrived from `start_ms` to `end_ms` passed the stream's retention before they were read."""

    after: Position | None
    start_ms: int | None = msgspec.field(name="since")
    end_ms: int = msgspec.field(name="until")


class ShardWatermark(Versioned, frozen=True, kw_only=True):
    """Every record that arrived before `timestamp_ms` is stored, and the last stored record is at `position`."""

    timestamp_ms: int = msgspec.field(name="at")
    position: Position | None
    last_arrival_ms: int | None = msgspec.field(default=None, name="last_arrival")
    follows_foreign_checkpoint: bool = msgspec.field(default=False, name="adopted")
    is_running: bool = msgspec.field(default=False, name="running")  # False after a clean stop.
    buffer_time_ms: int = msgspec.field(default=0, name="buffer_time")
    # In an end.json: the latest time at which the shard is known to have been open.
    open_until_ms: int | None = msgspec.field(default=None, name="open_until")
    # Copies of the shard's older documents, which a lifecycle rule expires first.
    start: ShardStart | None = None
    gaps: tuple[RetentionGap, ...] = ()


class ShardSnapshot(Versioned, frozen=True, kw_only=True):
    """A copy of a shard's metadata that expires no earlier than the segments that compaction wrote."""

    start: ShardStart | None
    watermark: ShardWatermark | None
    end: ShardWatermark | None


@dataclass
class ShardMetadata:
    """The parsed documents of one shard."""

    shard_id: str
    start: ShardStart | None = None
    end: ShardWatermark | None = None
    watermark: ShardWatermark | None = None
    retention_gaps: dict[RetentionGap, str | None] = field(default_factory=dict)  # The key of each, if it exists.
    takeovers: list[ShardWatermark] = field(default_factory=list)  # Those after the one in `start`.
    recorded_child_ids: set[str] = field(default_factory=set)
    is_watermark_missing: bool = False
    parse_errors: dict[str, str] = field(default_factory=dict)  # By key.

    @classmethod
    def parse(cls, shard_id: str, contents: dict[str, bytes]) -> ShardMetadata:
        """Parse the objects of a shard's metadata prefix, given by key. A copy stands in for an absent document."""
        metadata = cls(shard_id)
        snapshot = None
        for key, content in contents.items():
            try:
                if key.endswith(f"/{SNAPSHOT}"):
                    snapshot = decode_document(ShardSnapshot, key, content)
                else:
                    metadata._parse_document(key, content)
            except (msgspec.DecodeError, UnicodeError) as error:
                metadata.parse_errors[key] = str(error)
        if metadata.start and metadata.start.has_watermark and not metadata.latest_watermark:
            metadata.is_watermark_missing = True
        if snapshot:
            metadata.start = metadata.start or snapshot.start
            metadata.watermark = metadata.watermark or snapshot.watermark
            metadata.end = metadata.end or snapshot.end
        if watermark := metadata.latest_watermark:
            metadata.start = metadata.start or watermark.start
            for gap in watermark.gaps:
                metadata.retention_gaps.setdefault(gap, None)
        return metadata

    @property
    def latest_watermark(self) -> ShardWatermark | None:
        return self.end or self.watermark

    @property
    def began_at_ms(self) -> int | None:
        return self.start.began_at_ms if self.start else None

    @property
    def open_until_ms(self) -> int:
        """The latest time at which the shard is known to have been open, or 0. Its children have no earlier record."""
        times_ms = [self.began_at_ms]
        if self.end:
            times_ms += [self.end.last_arrival_ms, self.end.open_until_ms]
        if self.watermark and not (self.end and self.end.open_until_ms is not None):
            times_ms.append(self.watermark.timestamp_ms)
        return max(time_ms or 0 for time_ms in times_ms)

    @property
    def taken_over_at_ms(self) -> int:
        """The latest time at which another recorder may have been writing this shard or its parents, or 0."""
        times_ms = [takeover.timestamp_ms for takeover in self.takeovers]
        if self.start and self.began_at_ms is not None:
            follows_recorded_parents = self.start.parents and self.start.parents == self.start.recorded_parents
            if self.start.after or not follows_recorded_parents:
                times_ms.append(self.start.written_at_ms)
        return max(times_ms, default=0)

    def _parse_document(self, key: str, content: bytes) -> None:
        name = key.rpartition("/")[2]
        if name == START:
            self.start = decode_document(ShardStart, key, content)
        elif name == END:
            self.end = decode_document(ShardWatermark, key, content)
        elif name == WATERMARK:
            self.watermark = decode_document(ShardWatermark, key, content)
        elif name.startswith(GAP_PREFIX):
            self.retention_gaps[decode_document(RetentionGap, key, content)] = key
        elif name.startswith(TAKEOVER_PREFIX):
            self.takeovers.append(decode_document(ShardWatermark, key, content))
        elif name.startswith(CHILD_MARKER_PREFIX):
            self.recorded_child_ids.add(name.removeprefix(CHILD_MARKER_PREFIX))


def decode_document[Document: Versioned](document_type: type[Document], key: str, content: bytes) -> Document:
    # The version is checked first, because a newer document need not have this version's fields.
    check_version(msgspec.json.decode(content, type=Versioned).format_version, key)
    return msgspec.json.decode(content, type=document_type)


def encode_document(document: Versioned) -> bytes:
    return msgspec.json.format(msgspec.json.encode(document)) + b"\n"
