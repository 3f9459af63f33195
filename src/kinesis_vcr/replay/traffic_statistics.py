"""Count a source's records by partition key and hash prefix. An archive is counted from its indexes."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kinesis_vcr.kinesis.hashing import HashPrefixes
from kinesis_vcr.kinesis.put_records import find_invalid_keys
from kinesis_vcr.model.batch import Batch, get_arrival_times_ms
from kinesis_vcr.model.findings import Finding
from kinesis_vcr.replay.read_scheduler import ReadBudget
from kinesis_vcr.replay.routing import FULL_HASH_RANGE, get_hash_range, hash_partition_keys
from kinesis_vcr.replay.shard_cursor import estimate_queue_bytes
from kinesis_vcr.sources.source import RecordSource

Counts = NDArray[np.float64]

STATISTICS_COLUMNS = ["partition_key", "arrival_time", "payload_size"]

_MAX_HASHED_KEYS = 400_000
_MAX_BUFFERED_ROWS = 250_000
_ROWS_PER_AGGREGATED_RANGE = 2000  # About this many records share the key tables of their aggregates.
_MIN_BURST_RECORDS = 8
_MAX_BURST_KEYS = 64
_MAX_EXPLICIT_KEYS = 1000
_MIN_FREQUENT_KEY_FRACTION = 0.01  # Of an average shard's records. A rarer key spreads well enough by its own hash.
_MIN_EXPLICIT_FRACTION = 0.1  # Of a key's records. With fewer outside its shard, the key was routed by its hash.


@dataclass(frozen=True)
class KeyStatistics:
    """One element per key and per group of consecutive batches of a shard.

    If there are many keys, only some of the rare ones are listed, and their totals are scaled to include the others.
    """

    keys: pa.Array
    hash_prefixes: HashPrefixes
    shard_starts: HashPrefixes  # The hash range of the source shard.
    shard_ends: HashPrefixes
    record_counts: Counts
    payload_bytes: Counts
    key_bytes: Counts
    aggregated_key_bytes: Counts
    own_record_counts: Counts  # Not scaled to include unlisted keys.

    @property
    def is_outside_shard(self) -> NDArray[np.bool_]:
        """Which keys hash outside their source shard, the only trace that an explicit hash key leaves."""
        return (self.hash_prefixes < self.shard_starts) | (self.hash_prefixes > self.shard_ends)


@dataclass
class ShardLoad:
    """A source shard's totals, and a simulation of its frequent keys within the read-ahead, in round trips."""

    hash_range: tuple[int, int]
    record_count: float = 0
    payload_bytes: float = 0
    round_trip_count: float = 0  # Until its last record is acknowledged, with each key in order.
    _elapsed: float = 0
    _finish_times: dict[str, float] = field(default_factory=dict)  # By key.
    _bursts: list[tuple[float, float]] = field(default_factory=list)  # A heap of (finish time, queued bytes).
    _queued_bytes: float = 0

    def add_range(self, bursts: Iterable[tuple[str, float, float]], quota_bytes: float) -> None:
        """Queue a (key, record count, queued bytes) for each frequent key of a range, once the quota has room."""
        while self._bursts and self._queued_bytes > quota_bytes:
            finish_time, size = heapq.heappop(self._bursts)
            self._elapsed, self._queued_bytes = max(self._elapsed, finish_time), self._queued_bytes - size
        self._finish_times = {key: finish for key, finish in self._finish_times.items() if finish > self._elapsed}
        for key, record_count, size in bursts:
            finish_time = self._finish_times[key] = self._finish_times.get(key, self._elapsed) + record_count
            heapq.heappush(self._bursts, (finish_time, size))
            self._queued_bytes += size
            self.round_trip_count = max(self.round_trip_count, finish_time)


@dataclass(frozen=True)
class TrafficStatistics:
    record_count: int
    payload_bytes: int
    keys: KeyStatistics
    shard_loads: tuple[ShardLoad, ...]
    keyless_record_count: float
    keyless_payload_bytes: float
    arrival_range_ms: tuple[int, int] | None  # The first and the last.
    max_payload_bytes: int  # Of the records that were read.
    has_invalid_key: bool
    is_sampled: bool = False
    damage: tuple[Finding, ...] = ()


def compute_traffic_statistics(
    source: RecordSource, batches: Iterable[Batch], weights: Mapping[str | None, float] | None = None
) -> TrafficStatistics:
    """Count `batches` of `source`. In a sample, `weights` has the number of records that each of a shard stands for."""
    counter, weights = _TrafficCounter(source), weights or {}
    for shard_id, rows in _concat_by_shard(batches):
        counter.add_rows(shard_id, rows, weights.get(shard_id, 1))
    return counter.build_statistics()


def classify_explicit_hash_keys(statistics: TrafficStatistics) -> tuple[dict[str, int], tuple[str, ...]]:
    """Return the `single_shard_keys` and the `multi_shard_keys` of a `RoutingPolicy`."""
    keys = statistics.keys
    if not keys.is_outside_shard.any():
        return {}, ()
    _, key_indexes = np.unique(keys.hash_prefixes, return_inverse=True)
    record_counts = np.bincount(key_indexes, keys.own_record_counts)
    outside_counts = np.bincount(key_indexes, keys.own_record_counts * keys.is_outside_shard)
    min_count = max(statistics.record_count / len(statistics.shard_loads) * _MIN_FREQUENT_KEY_FRACTION, 2)
    explicit = np.flatnonzero((record_counts >= min_count) & (outside_counts >= record_counts * _MIN_EXPLICIT_FRACTION))
    single_shard_keys, multi_shard_keys = {}, []
    for key_index in explicit[np.argsort(-record_counts[explicit], kind="stable")][:_MAX_EXPLICIT_KEYS]:
        rows = np.flatnonzero(key_indexes == key_index)
        key = keys.keys[rows[0]].as_py()
        start, end = int(keys.shard_starts[rows].max()), int(keys.shard_ends[rows].min())
        if start <= end:
            single_shard_keys[key] = start + int(keys.hash_prefixes[rows[0]]) % (end - start + 1)
        else:
            multi_shard_keys.append(key)
    return single_shard_keys, tuple(multi_shard_keys)


def _concat_by_shard(batches: Iterable[Batch]) -> Iterator[tuple[str | None, pa.Table]]:
    """Join consecutive batches of each shard, so that small batches cost no more per record than large ones."""
    tables: defaultdict[str | None, list[pa.Table]] = defaultdict(list)
    row_count = 0
    for batch in batches:
        if len(batch.rows):
            tables[batch.shard_id].append(batch.rows.select(STATISTICS_COLUMNS))
            row_count += len(batch.rows)
        if row_count >= _MAX_BUFFERED_ROWS:
            yield from ((shard_id, pa.concat_tables(shard_tables)) for shard_id, shard_tables in tables.items())
            tables.clear()
            row_count = 0
    yield from ((shard_id, pa.concat_tables(shard_tables)) for shard_id, shard_tables in tables.items())


class _TrafficCounter:
    def __init__(self, source: RecordSource) -> None:
        self._hash_ranges = {shard.shard_id: get_hash_range(shard) for shard in source.shards}
        root_count = sum(not shard.parent_shard_ids for shard in source.shards)
        self._quota_bytes = ReadBudget().get_quota_bytes(root_count)
        self._range_bytes = ReadBudget().get_range_bytes(root_count)
        self._expected_row_count = source.size.record_count
        self._loads: dict[str | None, ShardLoad] = {}
        self._keyless_record_count = self._keyless_payload_bytes = 0.0
        self._row_count = self._max_payload_bytes = 0
        self._has_invalid_key = False
        self._arrival_times_ms: list[int] = []
        self._keys = [pa.array([], pa.string())]
        self._shard_bounds = [np.zeros((2, 0), np.uint64)]
        self._key_totals = [np.zeros((5, 0))]

    def add_rows(self, shard_id: str | None, rows: pa.Table, weight: float) -> None:
        load = self._loads.setdefault(shard_id, ShardLoad(self._hash_ranges.get(shard_id or "", FULL_HASH_RANGE)))
        sizes = rows["payload_size"].to_numpy()
        load.record_count += len(rows) * weight
        load.payload_bytes += int(sizes.sum()) * weight
        self._row_count += len(rows)
        self._max_payload_bytes = max(self._max_payload_bytes, int(sizes.max()))
        if not rows["arrival_time"].null_count:
            times_ms = get_arrival_times_ms(rows)
            self._arrival_times_ms += int(times_ms.min()), int(times_ms.max())
        encoded = rows["partition_key"].combine_chunks().dictionary_encode()
        keys = encoded.dictionary
        self._has_invalid_key |= bool(find_invalid_keys(keys).any())
        key_indexes = encoded.indices.fill_null(len(keys)).to_numpy()  # The last index counts the keyless records.
        counts, payload_totals = (np.bincount(key_indexes, weights, len(keys) + 1) for weights in (None, sizes))
        self._keyless_record_count += counts[-1] * weight
        self._keyless_payload_bytes += payload_totals[-1] * weight
        counts[-1] = 0
        self._simulate_bursts(load, keys, key_indexes, counts, sizes, weight)
        self._add_keys(load, keys, counts[:-1], payload_totals[:-1], weight)

    def build_statistics(self) -> TrafficStatistics:
        keys, times_ms = pa.concat_arrays(self._keys), self._arrival_times_ms
        return TrafficStatistics(
            record_count=round(sum(load.record_count for load in self._loads.values())),
            payload_bytes=round(sum(load.payload_bytes for load in self._loads.values())),
            keys=KeyStatistics(
                keys, hash_partition_keys(keys), *np.hstack(self._shard_bounds), *np.hstack(self._key_totals)
            ),
            shard_loads=tuple(self._loads.values()),
            keyless_record_count=self._keyless_record_count,
            keyless_payload_bytes=self._keyless_payload_bytes,
            arrival_range_ms=(min(times_ms), max(times_ms)) if times_ms else None,
            max_payload_bytes=self._max_payload_bytes,
            has_invalid_key=self._has_invalid_key,
        )

    def _add_keys(
        self, load: ShardLoad, keys: pa.Array, counts: NDArray[Any], payload_totals: NDArray[Any], weight: float
    ) -> None:
        """List every frequent key, and a systematic sample of the others in proportion to their records."""
        row_count = int(counts.sum())
        listed_per_row = _MAX_HASHED_KEYS / max(self._expected_row_count / weight, self._row_count)
        probabilities = np.ones(len(keys))
        if len(keys) > listed_per_row * row_count:
            probabilities = np.minimum(counts * listed_per_row, 1)
            listed = np.flatnonzero(np.diff(np.floor(probabilities.cumsum() + 0.5), prepend=0))
            keys, counts, payload_totals, probabilities = (
                keys.take(listed),
                counts[listed],
                payload_totals[listed],
                probabilities[listed],
            )
        lengths = pc.binary_length(keys).to_numpy()
        table_bytes = np.minimum(counts, row_count // _ROWS_PER_AGGREGATED_RANGE + 1) * (lengths + 2)
        totals = np.array([counts, payload_totals, counts * lengths, table_bytes, counts * probabilities])
        self._keys.append(keys)
        self._shard_bounds.append(np.repeat(np.array(load.hash_range, np.uint64)[:, None], len(keys), axis=1))
        self._key_totals.append(totals * weight / probabilities)

    def _simulate_bursts(
        self,
        load: ShardLoad,
        keys: pa.Array,
        key_indexes: NDArray[np.int32],
        counts: NDArray[Any],
        sizes: NDArray[np.int32],
        weight: float,
    ) -> None:
        """Divide the rows into ranges as a worker reads them, and add the most frequent keys of each to `load`."""
        if counts.max() < _MIN_BURST_RECORDS:
            return
        queue_bytes = estimate_queue_bytes(sizes)
        cuts = np.flatnonzero(np.diff(queue_bytes.cumsum() // self._range_bytes)) + 1
        for range_keys, range_bytes in zip(np.split(key_indexes, cuts), np.split(queue_bytes, cuts), strict=True):
            distinct, range_counts = np.unique(range_keys[counts[range_keys] >= _MIN_BURST_RECORDS], return_counts=True)
            top = np.argsort(-range_counts, kind="stable")[:_MAX_BURST_KEYS]
            top = top[range_counts[top] * 4 >= range_counts.max(initial=0)]
            top_counts = range_counts[top] * weight
            top_bytes = top_counts * range_bytes.mean()
            bursts = zip(keys.take(distinct[top]).to_pylist(), top_counts.tolist(), top_bytes.tolist(), strict=True)
            load.add_range(bursts, self._quota_bytes * weight)
