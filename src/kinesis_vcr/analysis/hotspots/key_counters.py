"""Sum one shard's records by key: exactly, with a spill file, or approximately in fixed memory.

The input is tables whose columns are the fields of `KeyTotals`, in order. The `hot_` columns are optional.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import closing
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinesis_vcr.analysis.hotspots.blocks import NULL_KEY
from kinesis_vcr.analysis.hotspots.grouping import Ints, encode_keys, sum_by_group
from kinesis_vcr.analysis.hotspots.limits import LOAD_PER_BYTE, LOAD_PER_RECORD
from kinesis_vcr.analysis.spill import FileRange, SpillFile
from kinesis_vcr.kinesis.hashing import compute_fast_hashes

MAX_BUFFERED_BYTES = 24 * 2**20
_BUCKET_COUNT = 256
_MIN_TABLES_TO_COMBINE = 4

_SKETCH_WIDTH_BITS = 16
_SKETCH_MULTIPLIERS = np.array(
    [0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB, 0xD6E8FEB86659FD93, 0xC2B2AE3D27D4EB4F], np.uint64
)
# With probability SKETCH_CONFIDENCE, an estimate exceeds the true count by at most SKETCH_ERROR of the shard's total.
SKETCH_ERROR = math.e / 2**_SKETCH_WIDTH_BITS
SKETCH_CONFIDENCE = 1 - math.exp(-len(_SKETCH_MULTIPLIERS))


class KeyTotals(NamedTuple):
    """A key's user records, and the bytes of their payloads and keys. The `hot_` fields count hot seconds only."""

    key: str
    records: int
    bytes: int
    hot_records: int = 0
    hot_bytes: int = 0
    hot_load: int = 0


class ExactKeyCounter:
    """Spills past MAX_BUFFERED_BYTES into buckets by key hash, and sums a few buckets at a time at the end."""

    def __init__(self, top_count: int) -> None:
        self._top_count = top_count + 1  # one may be NULL_KEY
        self._buffered: list[pa.Table] = []
        self._spill_file = SpillFile()
        self._buckets: defaultdict[int, list[FileRange]] = defaultdict(list)

    def add_totals(self, totals: pa.Table) -> None:
        self._buffered.append(totals)
        if _sum_buffer_sizes(self._buffered) < MAX_BUFFERED_BYTES:
            return
        # After the first spill, a few large tables are known to share too few keys for combining them to help.
        if not self._buckets or len(self._buffered) >= _MIN_TABLES_TO_COMBINE:
            self._buffered = [_combine_totals(self._buffered)]
        if _sum_buffer_sizes(self._buffered) >= MAX_BUFFERED_BYTES / 2:
            self._spill_buffered_totals()

    def find_top_keys(self) -> list[KeyTotals]:
        candidates = [_select_top_rows(totals, self._top_count) for totals in self._iter_disjoint_totals()]
        return _to_key_totals(_select_top_rows(_concat_totals(candidates), self._top_count))

    def _iter_disjoint_totals(self) -> Iterator[pa.Table]:
        """Yield all totals, in tables that share no key."""
        if not self._buckets:
            yield _combine_totals(self._buffered)
            return
        with closing(self._spill_file):
            self._spill_buffered_totals()
            tables: list[pa.Table] = []
            for file_ranges in self._buckets.values():
                if _sum_buffer_sizes(tables) >= MAX_BUFFERED_BYTES / 4:
                    yield _combine_totals(tables)
                    tables = []
                tables += map(self._spill_file.read_table, file_ranges)
            yield _combine_totals(tables)

    def _spill_buffered_totals(self) -> None:
        while self._buffered:
            totals = self._buffered.pop()
            buckets = (compute_fast_hashes(totals["key"]) % np.uint64(_BUCKET_COUNT)).astype(np.uint8)
            totals = totals.take(np.argsort(buckets, kind="stable"))
            bounds = [0, *np.cumsum(np.bincount(buckets)).tolist()]
            for bucket, (start, end) in enumerate(pairwise(bounds)):
                if end > start:
                    self._buckets[bucket].append(self._spill_file.write_table(totals[start:end]))


class SketchKeyCounter:
    """Keeps a count-min sketch for each column, and the keys with the highest estimates."""

    def __init__(self, top_count: int) -> None:
        self._top_count = top_count + 1  # one may be NULL_KEY
        self._sketches: dict[str, Ints] = {}
        self._top_estimates = pa.table({"key": pa.array([], pa.string())})

    def add_totals(self, totals: pa.Table) -> None:
        top_keys = self._top_estimates["key"].combine_chunks()
        repeated_keys = totals["key"].filter(pc.is_in(totals["key"], top_keys)).combine_chunks()
        keys = pa.concat_arrays([*totals["key"].chunks, top_keys.filter(pc.invert(pc.is_in(top_keys, repeated_keys)))])
        products = _SKETCH_MULTIPLIERS[:, None] * compute_fast_hashes(keys)
        slots = (products >> np.uint64(64 - _SKETCH_WIDTH_BITS)).view(np.int64)
        for name, values in _get_count_columns(totals).items():
            sketch = self._sketches.setdefault(name, np.zeros((len(slots), 2**_SKETCH_WIDTH_BITS), np.int64))
            for row, row_slots in zip(sketch, slots, strict=True):
                np.add.at(row, row_slots[: len(totals)], values)
        estimates = {name: _estimate_counts(sketch, slots) for name, sketch in self._sketches.items()}
        self._top_estimates = _select_top_rows(pa.table({"key": keys} | estimates), self._top_count)

    def find_top_keys(self) -> list[KeyTotals]:
        return _to_key_totals(self._top_estimates)


def _estimate_counts(sketch: Ints, slots: Ints) -> Ints:
    minima: Ints = sketch[0][slots[0]]
    for row, row_slots in zip(sketch[1:], slots[1:], strict=True):
        np.minimum(minima, row[row_slots], out=minima)
    return minima


def _get_count_columns(totals: pa.Table) -> dict[str, Ints]:
    return {name: totals[name].fill_null(0).to_numpy() for name in totals.column_names[1:]}


def _sum_buffer_sizes(tables: list[pa.Table]) -> int:
    return sum(table.get_total_buffer_size() for table in tables)


def _concat_totals(tables: Iterable[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables, promote_options="default")


def _combine_totals(tables: list[pa.Table]) -> pa.Table:
    """Sum `tables` into one row per key."""
    if len(tables) == 1:
        return tables[0]
    totals = _concat_totals(tables)
    keys, key_indexes = encode_keys(totals["key"].combine_chunks())
    sums = {name: sum_by_group(key_indexes, values, len(keys)) for name, values in _get_count_columns(totals).items()}
    return pa.table({"key": keys} | sums)


def _select_top_rows(totals: pa.Table, count: int) -> pa.Table:
    """Return the rows that are among the `count` largest by any column, or by load."""
    if len(totals) <= count:
        return totals
    columns = _get_count_columns(totals)
    loads = np.maximum(columns["records"] * LOAD_PER_RECORD, columns["bytes"] * LOAD_PER_BYTE)
    indexes = [_find_largest(totals["key"], values, count) for values in [*columns.values(), loads]]
    return totals.take(np.unique(np.concatenate(indexes)))


def _find_largest(keys: pa.ChunkedArray, values: Ints, count: int) -> Ints:
    """Return the indexes of the `count` largest non-zero `values`. The lower key wins a tie."""
    threshold = np.partition(values, -count)[-count]
    above = np.flatnonzero(values > threshold)
    if not threshold:
        return above
    tied = np.flatnonzero(values == threshold)
    lowest = pc.bottom_k_unstable(keys if len(tied) == len(keys) else keys.take(tied), count - len(above))
    return np.concatenate([above, tied[lowest.to_numpy()]])


def _to_key_totals(table: pa.Table) -> list[KeyTotals]:
    columns = [values.tolist() for values in _get_count_columns(table).values()]
    return [KeyTotals(*row) for row in zip(table["key"].to_pylist(), *columns, strict=True) if row[0] != NULL_KEY]
