"""Steady traffic to a stream, with a fingerprint of every user record that the stream accepted."""

import threading
from collections import defaultdict
from hashlib import md5
from itertools import pairwise
from random import Random

from kinesis_vcr.kinesis.shards import list_shards
from kinesis_vcr.kinesis.stream_identifier import StreamIdentifier

_KEYS = [f"kéy-{number}" for number in range(200)]
_PUT_INTERVAL_SECONDS = 0.2
_LARGE_RECORD_BYTES = 40_000
_MIN_SHARD_COUNT, _MAX_SHARD_COUNT = 3, 6


def compute_fingerprint(sequence_number, sub_sequence_number, key, payload):
    return sequence_number, sub_sequence_number, key, md5(payload).hexdigest()


class TrafficGenerator:
    def __init__(self, kinesis, stream, seed):
        self.accepted = defaultdict(list)  # fingerprints by shard ID, in order
        self.sent_bytes = 0
        self.is_heavy = False
        self._kinesis, self._stream = kinesis, stream
        self._random, self._reshard_random = Random(seed), Random(seed)
        self._reshard_lock, self._stopped = threading.Lock(), threading.Event()

    def run(self):
        """Put records until `stop` is called."""
        while not self._stopped.wait(_PUT_INTERVAL_SECONDS):
            self.put_records(20, large_count=8 if self.is_heavy else 0)

    def stop(self):
        self._stopped.set()

    def put_records(self, small_count, *, large_count=0):
        records = [self._generate_record() for _ in range(small_count)]
        for key in self._random.choices(_KEYS, k=large_count):
            payload = self._random.randbytes(_LARGE_RECORD_BYTES)
            records.append((key, payload, [(key, payload)]))
        entries = [{"PartitionKey": key, "Data": data} for key, data, _ in records]
        results = self._kinesis.put_records(StreamName=self._stream, Records=entries)["Records"]
        for (_, data, user_records), result in zip(records, results, strict=True):
            self.accepted[result["ShardId"]] += [
                compute_fingerprint(result["SequenceNumber"], index, key, payload)
                for index, (key, payload) in enumerate(user_records)
            ]
            self.sent_bytes += len(data)

    def list_shards(self):
        return list_shards(self._kinesis, StreamIdentifier(self._stream))

    def reshard(self, kind=None):
        """Split or merge, and return which. Without `kind`, keep the shard count near 4."""
        with self._reshard_lock:
            shards = sorted(
                (shard for shard in self.list_shards() if shard.is_open), key=lambda shard: shard.hash_start
            )
            if kind is None or not _MIN_SHARD_COUNT <= len(shards) <= _MAX_SHARD_COUNT:
                kind = "merge" if len(shards) > 4 else "split"
            # The widest is split and the narrowest are merged, so that every shard keeps getting records.
            if kind == "split":
                shard = max(shards, key=lambda shard: shard.hash_end - shard.hash_start)
                offset = (shard.hash_end - shard.hash_start) * self._reshard_random.randint(4, 6) // 10
                self._kinesis.split_shard(
                    StreamName=self._stream, ShardToSplit=shard.id, NewStartingHashKey=str(shard.hash_start + offset)
                )
            else:
                low, high = min(pairwise(shards), key=lambda pair: pair[1].hash_end - pair[0].hash_start)
                self._kinesis.merge_shards(StreamName=self._stream, ShardToMerge=low.id, AdjacentShardToMerge=high.id)
            return kind

    def _generate_record(self):
        """Return a Kinesis record's key and data, and the (key, payload) of each user record that it must yield."""
        random = self._random
        keys = random.choices(_KEYS, k=3)
        payloads = [random.randbytes(random.choice([0, 1, 50, 100])) for _ in keys]
        (kind,) = random.choices(["plain", "one key", "mixed keys", "malformed"], weights=[75, 10, 10, 5])
        if kind == "plain":
            return keys[0], payloads[0], [(keys[0], payloads[0])]
        if kind == "one key":
            keys = [keys[0]] * 3
        key_table = b"".join(_encode_field(1, key.encode()) for key in keys)
        parts = [bytes([0x08, index]) + _encode_field(3, payload) for index, payload in enumerate(payloads)]
        if kind != "malformed":
            return keys[0], _wrap_aggregate(key_table, parts), list(zip(keys, payloads, strict=True))
        data = random.choice(
            [
                _wrap_aggregate(key_table, [*parts, b"\x08\x09\x1a\x00"]),  # a key index out of range
                _wrap_aggregate(key_table, [*parts, b"\x08\x00\x10\x00\x1a\x00"]),  # a hash key index out of range
                _wrap_aggregate(key_table + _encode_field(2, b"undefined"), [*parts, b"\x08\x00\x10\x00\x1a\x00"]),
                _wrap_aggregate(key_table, []),
                _wrap_aggregate(key_table, parts)[:-1],  # truncated
            ]
        )
        return keys[0], data, [(keys[0], data)]


def _encode_field(number, content):
    """Encode a Protobuf field of under 128 bytes. The product's own KPL codec is deliberately not used."""
    return bytes([number << 3 | 2, len(content)]) + content


def _wrap_aggregate(tables, parts):
    message = tables + b"".join(_encode_field(3, part) for part in parts)
    return b"\xf3\x89\x9a\xc2" + message + md5(message).digest()
