"""Large archives to replay, which are written quickly and cached for the next run."""

import base64
import os
from dataclasses import astuple, dataclass
from itertools import count
from random import Random

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.harness import CACHE_DIRECTORY, build_once
from kinesis_vcr.kinesis.shards import HASH_SPACE
from kinesis_vcr.payloads.rows import build_rows
from tests.support.archives import T0, ArchiveBuilder, hash_partition_key

ARCHIVE_DIRECTORY = CACHE_DIRECTORY / "replay"
DURATION_MS = 1_000_000  # The records arrive evenly over this long, from T0.


@dataclass(frozen=True)
class Workload:
    shard_count: int
    records_per_shard: int
    payload_bytes: int
    keys_per_shard: int = 1000  # As many as the records makes every key distinct.
    chunks_per_shard: int = 1
    has_consecutive_keys: bool = False  # Each key's records follow each other, instead of being shuffled.

    @property
    def record_count(self):
        return self.shard_count * self.records_per_shard

    def build_archive(self):
        """Return the directory of the archive."""
        directory = ARCHIVE_DIRECTORY / "-".join(map(str, astuple(self)))
        return build_once(directory, lambda path: _write_archive(ArchiveBuilder(path), self))


def _write_archive(builder, workload):
    _deduplicate_chunks(builder.archive.store)
    random, shard_size = np.random.default_rng(0), workload.records_per_shard
    chunk_size = shard_size // workload.chunks_per_shard
    payloads = [base64.b64encode(Random(seed).randbytes(workload.payload_bytes)) for seed in range(min(chunk_size, 16))]
    data = pa.array(payloads).take(np.arange(chunk_size) % len(payloads)).cast(pa.string())
    for number, keys in enumerate(_generate_keys(workload.shard_count, min(workload.keys_per_shard, shard_size))):
        shard = builder.open_shard(number, of=workload.shard_count)
        for indexes in np.arange(chunk_size * workload.chunks_per_shard).reshape(workload.chunks_per_shard, -1):
            digits = [pa.array(10**15 + n).cast(pa.string()) for n in (indexes, random.integers(0, 10**15, chunk_size))]
            sequence_numbers = pc.binary_join_element_wise(f"49{number + 1:010}", *digits, "0" * 12, "")
            key_indexes = random.integers(0, len(keys), chunk_size)
            if workload.has_consecutive_keys or len(keys) == shard_size:
                key_indexes = indexes * len(keys) // shard_size
            arrival_times_ms = T0 + indexes * DURATION_MS // shard_size
            sub_sequence_numbers = np.zeros(chunk_size, np.int32)
            shard.write_rows(
                build_rows(sequence_numbers, sub_sequence_numbers, keys.take(key_indexes), arrival_times_ms, data)
            )


def _generate_keys(shard_count, keys_per_shard):
    keys, missing_count = [[] for _ in range(shard_count)], shard_count * keys_per_shard
    for key in map("key-{}".format, count()):
        shard_keys = keys[hash_partition_key(key) * shard_count // HASH_SPACE]
        if len(shard_keys) < keys_per_shard:
            shard_keys.append(key)
            missing_count -= 1
        if not missing_count:
            break
    return [pa.array(shard_keys) for shard_keys in keys]


def _deduplicate_chunks(store):
    """Make every chunk a hard link to the first. They hold the same payloads, so this saves the disk space."""
    create, chunk_paths = store.create, []

    def create_or_link(key, content):
        directory_name, _, name = key.partition("/")[2].partition("/")
        if not (directory_name[:1].isdigit() and name[:1].isdigit()):
            return create(key, content)
        if chunk_paths:
            os.link(chunk_paths[0], store.get_url(key))
        else:
            create(key, content)
        chunk_paths.append(store.get_url(key))
        return True

    store.create = create_or_link
