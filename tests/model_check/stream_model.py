"""A Kinesis stream in memory, with a simulated clock. It knows every record that was ever put."""

import base64
from dataclasses import dataclass, field, replace

from kinesis_vcr.kinesis.read_responses import KinesisRecord
from kinesis_vcr.kinesis.shards import HASH_SPACE, Shard, StreamSummary, make_even_shards
from kinesis_vcr.kinesis.stream_identifier import StreamIdentifier
from kinesis_vcr.model.timestamps import DAY_MS
from kinesis_vcr.record.retention import OldestRecord
from kinesis_vcr.record.source_stream import ShardExpiredError, SourceStream
from tests.support.archives import T0, hash_partition_key, make_sequence_number, make_shard_id

RETENTION_MS = DAY_MS
KEYS = [f"key-{number}" for number in range(12)]


@dataclass(frozen=True)
class ModelRecord:
    shard_id: str
    sequence: int
    key: str
    payload: bytes  # Unique: its index among all records.
    arrival_ms: int

    def to_kinesis_record(self):
        data = base64.b64encode(self.payload).decode()
        return KinesisRecord(str(self.sequence), self.arrival_ms / 1000, data, self.key)


@dataclass
class ModelShard:
    description: Shard
    closed_at_ms: int | None = None
    records: list[ModelRecord] = field(default_factory=list)


class StreamModel:
    def __init__(self, shard_count):
        self.now_ms = self.created_at_ms = T0
        self.shards = {}
        self.records = []
        for shard in make_even_shards(shard_count):
            self._add_shard(shard.hash_start, shard.hash_end)

    def get_now_ms(self):
        return self.now_ms

    def list_open_shards(self):
        shards = [shard.description for shard in self.shards.values() if shard.closed_at_ms is None]
        return sorted(shards, key=lambda shard: shard.hash_start)

    def list_unexpired_shards(self):
        return {
            shard_id: replace(shard.description, is_open=shard.closed_at_ms is None)
            for shard_id, shard in self.shards.items()
            if shard.closed_at_ms is None or shard.closed_at_ms >= self.now_ms - RETENTION_MS
        }

    def put_record(self, key):
        self.now_ms += 1
        hash_key = hash_partition_key(key)
        [shard] = [shard for shard in self.list_open_shards() if shard.hash_start <= hash_key <= shard.hash_end]
        records = self.shards[shard.id].records
        sequence = int(make_sequence_number(int(shard.id[-12:]), len(records) + 1))
        records.append(ModelRecord(shard.id, sequence, key, b"%d" % len(self.records), self.now_ms))
        self.records.append(records[-1])
        self.now_ms += 1

    def read_records(self, shard_id, after_sequence):
        """Like Kinesis, skip the expired records without an error."""
        records = self.shards[shard_id].records
        horizon_ms = self.now_ms - RETENTION_MS
        return [record for record in records if record.sequence > after_sequence and record.arrival_ms >= horizon_ms]

    def reshard(self, random):
        shards = self.list_open_shards()
        index = random.randrange(len(shards))
        if index and random.random() < 0.5:
            parents = shards[index - 1 : index + 1]
            hash_ranges = [(parents[0].hash_start, parents[1].hash_end)]
        else:
            parents = [shards[index]]
            middle = (parents[0].hash_start + parents[0].hash_end) // 2
            hash_ranges = [(parents[0].hash_start, middle), (middle + 1, parents[0].hash_end)]
        for parent in parents:
            self.shards[parent.id].closed_at_ms = self.now_ms
        for hash_start, hash_end in hash_ranges:
            self._add_shard(hash_start, hash_end, tuple(parent.id for parent in parents))

    def _add_shard(self, hash_start, hash_end, parent_ids=()):
        assert hash_start <= hash_end < HASH_SPACE
        number = len(self.shards)
        shard = Shard(make_shard_id(number), hash_start, hash_end, parent_ids, make_sequence_number(number, 0))
        self.shards[shard.id] = ModelShard(shard)


class ModelSource(SourceStream):
    """The recorder's view of a `StreamModel`: only the calls to Kinesis are replaced."""

    def __init__(self, model):
        self.clock = self._model = model
        self.identifier = StreamIdentifier("orders")
        self.summary = StreamSummary(
            arn="arn:aws:kinesis:us-east-1:123456789012:stream/orders",
            status="ACTIVE",
            created_at_ms=model.created_at_ms,
            retention_ms=RETENTION_MS,
            max_record_bytes=2**20,
            open_shard_count=1,
            on_demand=False,
            routes_by_partition_key=True,
            described_at_ms=model.now_ms,
        )

    @property
    def shards(self):
        return self._model.list_unexpired_shards()

    def refresh(self):
        """`shards` is always current."""

    def refresh_if_stale(self, max_age_seconds=0):
        """`shards` is always current."""

    def find_oldest_record(self, shard_id):
        records = self._model.read_records(shard_id, 0)
        return OldestRecord(records[0].sequence, records[0].arrival_ms) if records else None

    def _wait_for_shard(self, shard_id):
        raise ShardExpiredError(shard_id)
