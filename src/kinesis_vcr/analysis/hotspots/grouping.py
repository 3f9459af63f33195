"""Group and sum in NumPy. All values are integers, so a sum does not depend on how the work was split."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kinesis_vcr.kinesis.hashing import compute_fast_hashes

Ints = NDArray[np.int64]
Mask = NDArray[np.bool_]

_MAX_KEYS_IN_CPU_CACHE = 30_000
_SAMPLE_SIZE = 2048


def sum_by_group(group_indexes: Ints, values: Ints, group_count: int) -> Ints:
    totals = np.zeros(group_count, np.int64)
    np.add.at(totals, group_indexes, values)
    return totals


def find_run_starts(values: Ints) -> Ints:
    """Return the index of the first element of each run of equal `values`."""
    is_start = np.ones(len(values), np.bool_)
    np.not_equal(values[1:], values[:-1], out=is_start[1:])
    return np.flatnonzero(is_start)


def get_run_lengths(run_starts: Ints, element_count: int) -> Ints:
    lengths: Ints = np.append(run_starts[1:], element_count) - run_starts
    return lengths


def sum_runs(values: Ints, run_starts: Ints) -> Ints:
    """Sum each run of `values`. This is faster than `np.add.reduceat` when most runs have one element."""
    prefix_sums = np.zeros(len(values) + 1, np.int64)
    np.cumsum(values, out=prefix_sums[1:])
    sums: Ints = np.diff(prefix_sums[np.append(run_starts, len(values))])
    return sums


def sort_with_indexes(values: Ints) -> tuple[Ints, Ints]:
    """Return the sorted `values` and their original indexes. The low bits of each value must have room for an index.

    Sorting with the index packed into the value is several times faster than `np.argsort`.
    """
    index_bits = len(values).bit_length()
    packed = values << index_bits
    packed |= np.arange(len(values))
    packed.sort()
    indexes = packed & ((1 << index_bits) - 1)
    packed >>= index_bits
    return packed, indexes


def encode_keys(keys: pa.Array) -> tuple[pa.Array, Ints]:
    """Return the distinct `keys`, and each element's index among them."""
    if len(keys) < _MAX_KEYS_IN_CPU_CACHE or len(keys[-_SAMPLE_SIZE:].unique()) < 0.9 * _SAMPLE_SIZE:
        return _encode_with_hash_table(keys)
    # A hash table of this many keys misses the CPU cache on every row. Sorting their hashes does not.
    spare_bits = np.uint64(len(keys).bit_length() + 1)
    hashes, order = sort_with_indexes((compute_fast_hashes(keys) >> spare_bits).view(np.int64))
    run_starts = find_run_starts(hashes)
    first_rows = order[run_starts]
    is_first = np.zeros(len(keys), np.bool_)
    is_first[first_rows] = True
    distinct_keys = keys.filter(is_first)
    key_indexes = np.empty(len(keys), np.int64)
    key_indexes[is_first] = np.arange(len(first_rows))
    key_indexes[order] = np.repeat(key_indexes[first_rows], get_run_lengths(run_starts, len(keys)))

    repeated_rows = np.flatnonzero(~is_first)
    is_collision = pc.not_equal(distinct_keys.take(key_indexes[repeated_rows]), keys.filter(~is_first))
    colliding_rows = repeated_rows[is_collision.to_numpy(zero_copy_only=False)]
    if not len(colliding_rows):
        return distinct_keys, key_indexes
    colliding_keys, colliding_indexes = _encode_with_hash_table(keys.take(colliding_rows))
    key_indexes[colliding_rows] = colliding_indexes + len(distinct_keys)
    return pa.concat_arrays([distinct_keys, colliding_keys]), key_indexes


def _encode_with_hash_table(keys: pa.Array) -> tuple[pa.Array, Ints]:
    encoded = keys.dictionary_encode()
    return encoded.dictionary, encoded.indices.to_numpy().astype(np.int64)
