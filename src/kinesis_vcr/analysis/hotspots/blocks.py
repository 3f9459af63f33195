"""Group one shard's records into blocks that hold each of their seconds completely.

Whether a second is hot depends on all its records, and arrival times can decrease within a shard. So the rows of a
second stay buffered until the watermark has passed its end.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby, pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinesis_vcr.analysis.hotspots.grouping import (
    Ints,
    encode_keys,
    find_run_starts,
    get_run_lengths,
    sort_with_indexes,
    sum_runs,
)
from kinesis_vcr.analysis.hotspots.limits import LOAD_PER_BYTE, LOAD_PER_RECORD
from kinesis_vcr.kinesis.hashing import HashPrefixes, compute_hash_prefixes
from kinesis_vcr.model.batch import get_arrival_times_ms

COLUMNS = ["sub_sequence_number", "partition_key", "arrival_time", "payload_size"]
NULL_KEY = ""  # replaces the key of a record that has none
BLOCK_BYTES = 20 * 2**20

_MAX_TABLES_PER_BLOCK = 2000  # each has a few kilobytes of overhead that its buffer size omits
_ROWS_PER_SLICE = 16_384  # a few arrays of this length fit the CPU cache


class WatermarkedRows(NamedTuple):
    shard_id: str
    rows: pa.Table  # COLUMNS
    watermark_ms: int  # neither these rows nor the shard's later rows arrived before this time


@dataclass(frozen=True)
class WholeSecondBlock:
    """The user records of some whole seconds, sorted by second."""

    seconds: Ints  # distinct epoch seconds
    second_starts: Ints  # the index of each second's first record
    keys: pa.Array  # distinct
    key_indexes: Ints  # per record, into `keys`
    sizes: Ints  # per record: the bytes of its payload and key
    record_loads: Ints  # per record: the user records of an aggregate share one LOAD_PER_RECORD

    @classmethod
    def from_rows(cls, rows: pa.Table) -> WholeSecondBlock:
        row_keys = rows["partition_key"].fill_null(NULL_KEY).combine_chunks()
        keys, key_indexes = encode_keys(row_keys)
        sizes = np.add(rows["payload_size"].to_numpy(), pc.binary_length(row_keys).to_numpy(), dtype=np.int64)
        loads = _compute_record_loads(rows["sub_sequence_number"].to_numpy())
        seconds = get_arrival_times_ms(rows) // 1000
        if (seconds[1:] < seconds[:-1]).any():
            order = np.argsort(seconds, kind="stable")
            seconds, key_indexes, sizes, loads = seconds[order], key_indexes[order], sizes[order], loads[order]
        second_starts = find_run_starts(seconds)
        return cls(seconds[second_starts], second_starts, keys, key_indexes, sizes, loads)

    @property
    def record_count(self) -> int:
        return len(self.key_indexes)


def _compute_record_loads(sub_sequence_numbers: Ints) -> Ints:
    row_count = len(sub_sequence_numbers)
    if not sub_sequence_numbers.any():
        return np.broadcast_to(np.int64(LOAD_PER_RECORD), row_count)
    aggregate_starts = find_run_starts(sub_sequence_numbers - np.arange(row_count))
    lengths = get_run_lengths(aggregate_starts, row_count)
    loads = np.repeat(LOAD_PER_RECORD // lengths, lengths)
    loads[aggregate_starts] += LOAD_PER_RECORD % lengths
    return loads


def iter_blocks_by_shard(tables: Iterable[WatermarkedRows]) -> Iterator[tuple[str, Iterator[WholeSecondBlock]]]:
    for shard_id, shard_tables in groupby(tables, lambda table: table.shard_id):
        yield shard_id, _iter_blocks(shard_tables)


def _iter_blocks(tables: Iterable[WatermarkedRows]) -> Iterator[WholeSecondBlock]:
    buffered: list[pa.Table] = []
    added_bytes = last_cutoff_ms = 0
    for _, rows, watermark_ms in tables:
        cutoff_ms = watermark_ms // 1000 * 1000
        if added_bytes >= BLOCK_BYTES and cutoff_ms > last_cutoff_ms:
            last_cutoff_ms, added_bytes = cutoff_ms, 0
            if complete_rows := _pop_rows_before(cutoff_ms, buffered):
                yield WholeSecondBlock.from_rows(complete_rows)
            del complete_rows
        buffered.append(rows)
        added_bytes += max(rows.get_total_buffer_size(), BLOCK_BYTES // _MAX_TABLES_PER_BLOCK)
    yield WholeSecondBlock.from_rows(pa.concat_tables(buffered))


def _pop_rows_before(cutoff_ms: int, buffered: list[pa.Table]) -> pa.Table:
    """Remove the rows that arrived before `cutoff_ms` from `buffered`, and return them."""
    removed, remaining = [], []
    for rows in buffered:
        is_earlier = get_arrival_times_ms(rows) < cutoff_ms
        if is_earlier.all():
            removed.append(rows)
        else:
            removed.append(rows.filter(is_earlier))
            remaining.append(rows.filter(~is_earlier))
    buffered[:] = remaining
    return pa.concat_tables(removed)


class KeyRanking(NamedTuple):
    """A block's keys, sorted by hash key."""

    hash_prefixes: HashPrefixes  # ascending
    ranks: Ints  # for each of the block's keys, its index in `hash_prefixes`
    null_key_rank: int | None

    @classmethod
    def from_keys(cls, keys: pa.Array) -> KeyRanking:
        hash_prefixes = compute_hash_prefixes(keys)
        order = np.argsort(hash_prefixes)
        ranks = np.empty_like(order)
        ranks[order] = np.arange(len(ranks))
        null_key_index = pc.index(keys, NULL_KEY).as_py()
        return cls(hash_prefixes[order], ranks, None if null_key_index < 0 else int(ranks[null_key_index]))


@dataclass(frozen=True)
class KeySecondTotals:
    """One element for each key in each second, sorted by second and then by the key's rank."""

    second_starts: Ints  # the index of each second's first element
    ranks: Ints
    user_record_counts: Ints
    record_loads: Ints
    byte_loads: Ints

    def expand_seconds(self, values: np.ndarray) -> np.ndarray:
        """Turn one value per second into one value per element."""
        return np.repeat(values, get_run_lengths(self.second_starts, len(self.ranks)))


def iter_key_second_totals(block: WholeSecondBlock, ranking: KeyRanking) -> Iterator[KeySecondTotals]:
    """Yield the totals of `block` a few seconds at a time, so that the arrays stay in the CPU cache."""
    rank_bits = len(ranking.ranks).bit_length()
    row_bounds = np.append(block.second_starts, block.record_count)
    slice_starts = find_run_starts(block.second_starts // _ROWS_PER_SLICE).tolist()
    for first, stop in pairwise([*slice_starts, len(block.seconds)]):
        rows = slice(row_bounds[first], row_bounds[stop])
        second_indexes = np.repeat(np.arange(stop - first), np.diff(row_bounds[first : stop + 1]))
        groups, order = sort_with_indexes(second_indexes << rank_bits | ranking.ranks[block.key_indexes[rows]])
        group_starts = find_run_starts(groups)
        yield KeySecondTotals(
            second_starts=np.searchsorted(group_starts, block.second_starts[first:stop] - rows.start),
            ranks=groups[group_starts] & ((1 << rank_bits) - 1),
            user_record_counts=get_run_lengths(group_starts, len(order)),
            record_loads=sum_runs(block.record_loads[rows][order], group_starts),
            byte_loads=sum_runs(block.sizes[rows][order], group_starts) * LOAD_PER_BYTE,
        )
