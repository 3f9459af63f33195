"""Kinesis streams in memory: shards, their lineage and their records. Times are epoch milliseconds.

A position in a shard is an offset: how many records the shard took before it. Sequence numbers are computed from
offsets. Like real ones they have 56 digits and are not consecutive; each shard has a range above all earlier shards.
"""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, field
from hashlib import md5
from random import getrandbits

import msgspec

HASH_SPACE = 2**128
MIB = 2**20
_HOUR_MS = 3_600_000
_SEQUENCE_STEP = 2**40


class ServiceError(Exception):
    """An error response, with the `code` that the service uses for it."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


def make_argument_error(message: str) -> ServiceError:
    return ServiceError("InvalidArgumentException", message)


class StoredRecord(msgspec.Struct, gc=False):
    key: str | None
    data: bytes
    arrival_ms: int
    # Arrival times can decrease within a shard. Their running maximum is sorted, so it can be bisected.
    max_arrival_ms: int


def compute_record_size(key: str | None, data: bytes) -> int:
    """Return the bytes that count toward the limits."""
    return len(data) + len(key.encode()) if key else len(data)


@dataclass(eq=False)
class Shard:
    id: str
    starting_hash_key: int
    ending_hash_key: int
    first_sequence: int
    opened_at_ms: int
    parents: tuple[str, ...]
    closed_at_ms: int | None = None
    children: list[Shard] = field(default_factory=list)
    records: list[StoredRecord] = field(default_factory=list)
    trimmed_count: int = 0

    @property
    def end_offset(self) -> int:
        return self.trimmed_count + len(self.records)

    def format_sequence_number(self, offset: int) -> str:
        return str(self.first_sequence + (offset + 1) * _SEQUENCE_STEP)

    def format_continuation_number(self, offset: int) -> str:
        """Return a number that no record has, from which reading continues at `offset`."""
        return str(self.first_sequence + offset * _SEQUENCE_STEP + 1)

    def append(self, key: str | None, data: bytes, arrival_ms: int) -> str:
        """Store a record and return its sequence number."""
        records = self.records
        records.append(
            StoredRecord(key, data, arrival_ms, max(arrival_ms, records[-1].max_arrival_ms) if records else arrival_ms)
        )
        return self.format_sequence_number(self.trimmed_count + len(records) - 1)

    def find_sequence_offset(self, number: str, *, after: bool) -> int:
        distance = int(number) - self.first_sequence if number.isdecimal() else -1
        if not 0 <= distance <= (self.end_offset + 1) * _SEQUENCE_STEP:
            raise make_argument_error(f"StartingSequenceNumber {number} did not come from shard {self.id}.")
        return min(self.end_offset, max(0, distance if after else distance - 1) // _SEQUENCE_STEP)

    def find_timestamp_offset(self, timestamp_ms: int) -> int:
        return self.trimmed_count + bisect_left(self.records, timestamp_ms, key=lambda record: record.max_arrival_ms)

    def get_max_arrival_ms(self, offset: int) -> int | None:
        """Return the latest arrival time up to the record at `offset`, or None if the shard holds no such record."""
        if self.trimmed_count <= offset < self.end_offset:
            return self.records[offset - self.trimmed_count].max_arrival_ms
        return None

    def read(self, offset: int, max_records: int, max_bytes: int) -> list[StoredRecord]:
        """Return records from `offset` on, the first of them whatever its size."""
        start = offset - self.trimmed_count
        page: list[StoredRecord] = []
        for index in range(start, min(start + max_records, len(self.records))):
            record = self.records[index]
            max_bytes -= len(record.data)
            if max_bytes < 0 and page:
                break
            page.append(record)
        return page

    def trim(self, offset: int) -> None:
        """Drop the records before `offset`."""
        if offset > self.trimmed_count:
            del self.records[: offset - self.trimmed_count]
            self.trimmed_count = offset


class Stream:
    def __init__(self, arn: str, shard_count: int, created_at_ms: int) -> None:
        self.arn = arn
        self.name = arn.rpartition("/")[2]
        self.created_at_ms = created_at_ms
        self.trim_horizon_ms = created_at_ms
        self.retention_hours = 24
        self.max_record_bytes = MIB
        self.mode = "PROVISIONED"
        self.distribution = "USER_PARTITION_KEY"
        self.shards: dict[str, Shard] = {}
        self.open_shards: list[Shard] = []
        self._starting_hash_keys: list[int] = []
        self._shard_count = 0
        self._last_reshard_ms = created_at_ms - 1
        self._replace([], _make_even_ranges(shard_count), created_at_ms)

    def get_shard(self, shard_id: str) -> Shard:
        if shard_id not in self.shards:
            raise ServiceError("ResourceNotFoundException", f"Shard {shard_id} in stream {self.name} does not exist.")
        return self.shards[shard_id]

    def route_record(self, key: str | None, explicit_hash_key: str | None) -> Shard:
        """Return the open shard that receives a record with these keys."""
        if self.distribution == "AUTO" or key is None:
            hashed = getrandbits(128)
        elif explicit_hash_key is None:
            hashed = int.from_bytes(md5(key.encode(), usedforsecurity=False).digest())
        else:
            hashed = int(explicit_hash_key)
        return self.open_shards[bisect_right(self._starting_hash_keys, hashed) - 1]

    def split(self, shard: Shard, new_starting_hash_key: int, now_ms: int) -> None:
        if not shard.starting_hash_key < new_starting_hash_key <= shard.ending_hash_key:
            raise make_argument_error(
                f"NewStartingHashKey {new_starting_hash_key} is not inside the range of shard {shard.id}."
            )
        self._replace(
            [shard],
            [(shard.starting_hash_key, new_starting_hash_key - 1), (new_starting_hash_key, shard.ending_hash_key)],
            now_ms,
        )

    def merge(self, shard: Shard, adjacent: Shard, now_ms: int) -> None:
        if (
            shard.ending_hash_key + 1 != adjacent.starting_hash_key
            and adjacent.ending_hash_key + 1 != shard.starting_hash_key
        ):
            raise make_argument_error(f"Shards {shard.id} and {adjacent.id} are not adjacent.")
        self._replace(
            [shard, adjacent],
            [
                (
                    min(shard.starting_hash_key, adjacent.starting_hash_key),
                    max(shard.ending_hash_key, adjacent.ending_hash_key),
                )
            ],
            now_ms,
        )

    def scale(self, count: int, now_ms: int) -> None:
        """Reach `count` equal shards by splits and then merges, which can leave short-lived shards between."""
        lows = [low for low, _ in _make_even_ranges(count)]
        for low in sorted(set(lows) - set(self._starting_hash_keys)):
            self.split(self.open_shards[bisect_right(self._starting_hash_keys, low) - 1], low, now_ms)
        for low in sorted(set(self._starting_hash_keys) - set(lows)):
            index = self._starting_hash_keys.index(low)
            self.merge(self.open_shards[index - 1], self.open_shards[index], now_ms)

    def expire(self, now_ms: int) -> None:
        """Drop the records and closed shards that have outlived the retention period."""
        cutoff = now_ms - self.retention_hours * _HOUR_MS
        if cutoff < self.trim_horizon_ms:
            return
        self.trim_horizon_ms = cutoff
        for shard in list(self.shards.values()):
            if shard.closed_at_ms is not None and shard.closed_at_ms <= cutoff:
                del self.shards[shard.id]
            elif shard.records and shard.records[0].max_arrival_ms <= cutoff:
                shard.trim(shard.find_timestamp_offset(cutoff + 1))

    def _replace(self, parents: list[Shard], ranges: list[tuple[int, int]], now_ms: int) -> None:
        for parent in parents:
            if parent.closed_at_ms is not None:
                raise make_argument_error(f"Shard {parent.id} has already been merged or split.")
        # No two changes share an instant, so the shards that are open at any time cover each hash key once.
        now_ms = self._last_reshard_ms = max(now_ms, self._last_reshard_ms + 1)
        children = [self._create_shard(low, high, now_ms, parents) for low, high in ranges]
        for parent in parents:
            parent.closed_at_ms, parent.children = now_ms, children
        still_open = [shard for shard in self.open_shards if shard.closed_at_ms is None]
        self.open_shards = sorted(still_open + children, key=lambda shard: shard.starting_hash_key)
        self._starting_hash_keys = [shard.starting_hash_key for shard in self.open_shards]

    def _create_shard(self, low: int, high: int, now_ms: int, parents: list[Shard]) -> Shard:
        number = self._shard_count
        self._shard_count += 1
        first_sequence = 49 * 10**54 + self.created_at_ms * 10**40 + number * 10**30
        shard = Shard(
            f"shardId-{number:012d}", low, high, first_sequence, now_ms, tuple(parent.id for parent in parents)
        )
        self.shards[shard.id] = shard
        return shard


def _make_even_ranges(count: int) -> list[tuple[int, int]]:
    return [(HASH_SPACE * index // count, HASH_SPACE * (index + 1) // count - 1) for index in range(count)]
