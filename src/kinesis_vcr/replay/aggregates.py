"""Choose which records share a KPL aggregate.

The KCL silently drops an aggregate if one of its records hashes outside the shard that stored it, which a split of
the target can cause. So each target shard is divided into *subranges*. An aggregate holds records of one subrange,
and it and all its records carry that subrange's explicit hash key. A key is always in one subrange and keeps its
order. Even splits fall on subrange boundaries, so keys also stay in the shards that their own hashes select.
"""

from collections.abc import Iterable, Sequence

import numpy as np
from numpy.typing import NDArray

from kinesis_vcr.kinesis.hashing import HashPrefixes
from kinesis_vcr.replay.routing import build_hash_ranges, find_range_indexes

RECORD_OVERHEAD_BYTES = 8  # The approximate protobuf framing of one record in an aggregate.

_SUBRANGES_PER_SHARD = 8
_MAX_AGGREGATE_BYTES = 128 * 1024


class HashGrid:
    """Adjacent hash ranges, each represented by its midpoint."""

    def __init__(self, range_starts: Iterable[int]) -> None:
        ranges = build_hash_ranges(sorted(set(range_starts)))
        self._starts = np.array([start for start, _ in ranges], np.uint64)
        self._midpoints = np.array([(start + end + 1) // 2 for start, end in ranges], np.uint64)

    def round_to_midpoints(self, hash_prefixes: HashPrefixes) -> HashPrefixes:
        return self._midpoints[find_range_indexes(self._starts, hash_prefixes)]


def list_subrange_starts(target_range_starts: Sequence[int]) -> list[int]:
    return [
        start + (end - start + 1) * index // _SUBRANGES_PER_SHARD
        for start, end in build_hash_ranges(target_range_starts)
        for index in range(_SUBRANGES_PER_SHARD)
    ]


def group_rows(
    hash_prefixes: HashPrefixes, sizes: NDArray[np.int64], time_slots: NDArray[np.int64]
) -> list[NDArray[np.intp]]:
    """Return the row indexes of each aggregate. Its rows are in order, and equal in hash prefix and time slot."""
    order = np.argsort(hash_prefixes, kind="stable")
    packed_sizes = sizes[order] + RECORD_OVERHEAD_BYTES
    # A large record is sent alone, because the framing could take it past the maximum record size.
    is_large = packed_sizes > _MAX_AGGREGATE_BYTES
    is_boundary = is_large[1:] | is_large[:-1]
    for values in (hash_prefixes[order], time_slots[order], packed_sizes.cumsum() // _MAX_AGGREGATE_BYTES):
        is_boundary |= np.diff(values) != 0
    return np.split(order, np.flatnonzero(is_boundary) + 1)
