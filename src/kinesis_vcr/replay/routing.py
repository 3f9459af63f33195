"""Map each record to a hash prefix of the target stream.

The hash prefix determines the record's target shard, the part of the replay that sends it, and the records that it
queues behind. A record has the same hash prefix in every process and in every run with the same state.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kinesis_vcr.kinesis.hashing import (
    HASH_PREFIX_SHIFT,
    MAX_HASH_PREFIX,
    HashPrefixes,
    compute_hash_prefixes,
    compute_md5_digests,
    truncate_hash_key,
)
from kinesis_vcr.model.batch import get_column
from kinesis_vcr.sources.source import SourceShard

HashRange = tuple[int, int]  # The first and the last hash prefix.

FULL_HASH_RANGE: HashRange = (0, MAX_HASH_PREFIX)
GENERATED_KEY_BYTES = 32


def hash_partition_keys(keys: pa.Array) -> HashPrefixes:
    """Return the hash prefixes of `keys`. Hashing is too small a part of a replay to justify loading DuckDB."""
    return compute_hash_prefixes(keys, use_duckdb=False)


def expand_hash_prefix(hash_prefix: int) -> int:
    """Return the middle one of the hash keys with `hash_prefix`, since a shard can start or end among them."""
    return (2 * hash_prefix + 1) << (HASH_PREFIX_SHIFT - 1)


def get_hash_range(shard: SourceShard) -> HashRange:
    if not shard.hash_range:
        return FULL_HASH_RANGE
    return truncate_hash_key(shard.hash_range[0]), truncate_hash_key(shard.hash_range[1])


def find_range_indexes(range_starts: HashPrefixes, hash_prefixes: HashPrefixes) -> NDArray[np.intp]:
    """Return the index of the range that holds each of `hash_prefixes`. `range_starts` is sorted."""
    return np.searchsorted(range_starts[1:], hash_prefixes, "right")


def build_hash_ranges(range_starts: Sequence[int]) -> list[HashRange]:
    """Return the adjacent ranges that begin at the sorted `range_starts`."""
    range_ends = [start - 1 for start in range_starts[1:]] + [MAX_HASH_PREFIX]
    return list(zip(range_starts, range_ends, strict=True))


def compute_overlaps(range_starts: HashPrefixes, hash_range: HashRange) -> NDArray[np.float64]:
    """Return how many prefixes of `hash_range` lie in each of the ranges that begin at `range_starts`."""
    bounds = np.append(range_starts.astype(float), float(MAX_HASH_PREFIX))
    overlaps: NDArray[np.float64] = np.diff(np.clip(bounds, float(hash_range[0]), float(hash_range[1])))
    return overlaps


@dataclass(frozen=True)
class Routes:
    """The partition key of row `n` is `distinct_keys[key_indexes[n]]`."""

    distinct_keys: pa.Array
    key_indexes: NDArray[np.int32]
    hash_prefixes: HashPrefixes
    needs_explicit_hash_key: NDArray[np.bool_]

    def filter_rows(self, mask: NDArray[np.bool_]) -> Routes:
        return Routes(
            self.distinct_keys, self.key_indexes[mask], self.hash_prefixes[mask], self.needs_explicit_hash_key[mask]
        )


class RoutingPolicy(msgspec.Struct, frozen=True, kw_only=True):
    """The exceptions to routing a record by the hash of its partition key. Stored in the replay state."""

    seed: str
    random_keys: bool = False
    target_ignores_keys: bool = False
    # Frequent keys that the source routed by explicit hash key, which Kinesis does not return to readers.
    # One that was always in one shard gets a fixed hash prefix there, and keeps its order.
    single_shard_keys: dict[str, int] = msgspec.field(default={}, name="pinned")
    # One that was in several shards at once had no order, and is spread over the same hash ranges.
    multi_shard_keys: tuple[str, ...] = msgspec.field(default=(), name="scattered")

    @property
    def uses_source_keys(self) -> bool:
        """Whether the source's partition keys determine the target shards. If not, no order can be kept."""
        return not self.random_keys and not self.target_ignores_keys

    def route_records(self, rows: pa.Table, source_range: HashRange) -> Routes:
        """Return the routes of `rows`, which come from a shard with the hash range `source_range`."""
        keys, positions = get_column(rows, "partition_key"), rows.select(["sequence_number", "sub_sequence_number"])
        if self.random_keys:
            keys = self._generate_keys(positions)
        elif keys.null_count and not self.target_ignores_keys:
            keys = pc.coalesce(keys, self._generate_keys(positions))
        encoded = keys.dictionary_encode(null_encoding="encode")
        distinct_keys, key_indexes = encoded.dictionary, encoded.indices.to_numpy()
        is_explicit = np.zeros(len(rows), np.bool_)
        if self.target_ignores_keys:
            return Routes(distinct_keys, key_indexes, hash_partition_keys(self._format_ids(positions)), is_explicit)
        hash_prefixes = hash_partition_keys(distinct_keys)[key_indexes]
        if self.single_shard_keys:
            indexes = find_key_indexes(distinct_keys, list(self.single_shard_keys))[key_indexes]
            is_explicit = indexes >= 0
            fixed_prefixes = np.array(list(self.single_shard_keys.values()), np.uint64)
            hash_prefixes[is_explicit] = fixed_prefixes[indexes[is_explicit]]
        if self.multi_shard_keys:
            is_spread = find_key_indexes(distinct_keys, self.multi_shard_keys)[key_indexes] >= 0
            offsets = hash_partition_keys(self._format_ids(positions.filter(is_spread)))
            start, end = source_range
            hash_prefixes[is_spread] = np.uint64(start) + offsets % np.uint64(max(end - start, 1))
            is_explicit |= is_spread
        return Routes(distinct_keys, key_indexes, hash_prefixes, is_explicit)

    def _format_ids(self, positions: pa.Table) -> pa.Array:
        """Return a text for each record that is unique and is the same in every run with this seed."""
        sub_sequence_numbers = positions["sub_sequence_number"].cast(pa.string())
        ids = pc.binary_join_element_wise(positions["sequence_number"], sub_sequence_numbers, self.seed, "/")
        return ids.combine_chunks()

    def _generate_keys(self, positions: pa.Table) -> pa.Array:
        hex_digits = pa.py_buffer(compute_md5_digests(self._format_ids(positions)).hex().encode())
        keys = pa.Array.from_buffers(pa.binary(GENERATED_KEY_BYTES), len(positions), [None, hex_digits])
        return keys.cast(pa.binary()).view(pa.string())


def find_key_indexes(keys: pa.Array, listed_keys: Sequence[str]) -> NDArray[np.int32]:
    """Return the index in `listed_keys` of each of `keys`, or -1."""
    indexes: NDArray[np.int32] = pc.index_in(keys, pa.array(listed_keys, pa.string())).fill_null(-1).to_numpy()
    return indexes
