"""The replay state: what a later run needs in order to send exactly the records that were not sent.

Progress is held by shard and position, never by object, so that compaction can rewrite the archive between runs.
The `name` of a field is its key in the stored JSON. Version 2 only adds keys to version 1.
"""

import msgspec

from kinesis_vcr.model.position import Position
from kinesis_vcr.replay.routing import HashRange, RoutingPolicy

STATE_VERSION = 2


class RecordRange(msgspec.Struct, frozen=True, array_like=True):
    """Consecutive records of a shard. `pending_bitmap` has a set bit for each one that is not acknowledged."""

    first: Position
    last: Position
    record_count: int
    pending_bitmap: bytes


class SkippedRange(msgspec.Struct, frozen=True, array_like=True):
    """Positions at which records were missing or damaged. Every later run reads them again."""

    after: Position | None  # None is the start of the shard.
    last: Position


class ShardProgress(msgspec.Struct, frozen=True):
    """Every record through `position` is done, except for those in the ranges."""

    position: Position
    pending_ranges: tuple[RecordRange, ...] = msgspec.field(default=(), name="stretches")
    skipped_ranges: tuple[SkippedRange, ...] = ()


class PartProgress(msgspec.Struct, frozen=True, kw_only=True):
    """The progress of one hash range of the replay, over all runs."""

    shards: dict[str, ShardProgress] = msgspec.field(default={}, name="tracks")
    records: int = 0
    bytes: int = 0
    dropped: int = 0
    throttled: int = 0
    repeated: int = 0
    clock_ms: int | None = msgspec.field(default=None, name="clock")  # The arrival time that --speed has reached.
    finished: bool = False  # It sent every record that the source held at its last pass.


class StateLease(msgspec.Struct, frozen=True):
    """The lock on a state in S3. The holder increments `heartbeat` while it runs."""

    token: str
    holder: str  # The host and process ID, for messages.
    heartbeat: int = 0


class ReplayState(msgspec.Struct, frozen=True, kw_only=True):
    version: int = msgspec.field(default=STATE_VERSION, name="kinesis_vcr_state")
    arguments: dict[str, str]  # Those that must not change between runs.
    window: tuple[int, int]  # In epoch milliseconds, as the first plan resolved it.
    # The count and a digest of the keys of the legacy chunks, whose records are identified by chunk index and line.
    legacy_fingerprint: tuple[int, str] = msgspec.field(name="legacy_chunks")
    routing: RoutingPolicy = msgspec.field(name="placement")
    target_range_starts: tuple[int, ...] = msgspec.field(name="shard_lows")  # The target's shards at the first plan.
    target_created_at_ms: int | None = None
    keys_stay_in_shards: bool  # Affects only how many source shards a part reads; see `partitioning`.
    part_ranges: tuple[HashRange, ...] = msgspec.field(default=(), name="spans")  # Empty until the first run.
    parts: tuple[PartProgress, ...] = ()
    ownership_ranges: dict[str, HashRange] = {}  # By source shard ID; see `partitioning`.
    allowed_gaps: tuple[str, ...] = ()  # The gaps that --allow-gaps passed.
    skipped_damage: tuple[str, ...] = ()  # The damage that --skip-damaged passed.
    is_complete: bool = False  # The whole window was sent, so no later run can find another record.
    lease: StateLease | None = None

    def sum_counter(self, name: str) -> int:
        """Return the total of the `PartProgress` field `name` over all parts."""
        return sum(getattr(part, name) for part in self.parts)

    @property
    def processed_record_count(self) -> int:
        return self.sum_counter("records") + self.sum_counter("dropped")

    @property
    def are_parts_finished(self) -> bool:
        return bool(self.parts) and all(part.finished for part in self.parts)
