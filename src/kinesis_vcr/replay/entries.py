"""Turn a range of records into PutRecords entries: select this part's, transform, route, aggregate and serialize."""

from binascii import b2a_base64
from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kinesis_vcr.kinesis import kpl
from kinesis_vcr.kinesis.hashing import HashPrefixes
from kinesis_vcr.kinesis.put_records import (
    Fragments,
    find_invalid_keys,
    serialize_entry_prefix,
    serialize_entry_prefixes,
    to_bytes_objects,
)
from kinesis_vcr.model.batch import get_arrival_times_ms, get_base64_payloads, get_payloads
from kinesis_vcr.replay.aggregates import HashGrid, group_rows, list_subrange_starts
from kinesis_vcr.replay.options import ReplayOptions
from kinesis_vcr.replay.routing import FULL_HASH_RANGE, HashRange, Routes, expand_hash_prefix
from kinesis_vcr.replay.shard_cursor import RangeBatch
from kinesis_vcr.replay.state import ReplayState
from kinesis_vcr.replay.transform import apply_transform, load_transform
from kinesis_vcr.replay.validation import RecordValidator

_AGGREGATE_KEY = "a"  # The KPL uses the same key.
_MAX_AGGREGATION_DELAY_MS = 100  # With --speed, how long a record may wait for others to share its aggregate.


@dataclass(frozen=True)
class Entries:
    """Each array has one element per entry."""

    fragments: Fragments
    hash_prefixes: HashPrefixes
    sizes: NDArray[np.int64]  # Payload and partition key, which is what the shard limits count.
    arrival_times_ms: NDArray[np.int64]
    record_counts: NDArray[np.integer]
    payload_sizes: NDArray[np.integer]


@dataclass(frozen=True)
class EncodedRange:
    """The record at `row_indexes[n]` of the range is in the entry `entry_indexes[n]`."""

    entries: Entries
    row_indexes: NDArray[np.intp]
    entry_indexes: NDArray[np.intp]
    dropped_count: int = 0
    has_changed_keys: bool = False


@dataclass(frozen=True)
class CursorRanges:
    """The hash ranges that determine which records of a source shard a part sends; see `partitioning`."""

    shard: HashRange
    ownership: HashRange
    part: HashRange


class EntryEncoder:
    def __init__(
        self, state: ReplayState, options: ReplayOptions, max_record_bytes: int, source_ranges: Iterable[HashRange]
    ) -> None:
        self._routing, self._options = state.routing, options
        self._validator = RecordValidator(state.routing, options, max_record_bytes)
        subrange_starts = list_subrange_starts(state.target_range_starts)
        self._subranges = HashGrid(subrange_starts)
        # Aggregates also end at source shard boundaries, so that no source shard queues behind another.
        self._queue_ranges = HashGrid([*subrange_starts, *(start for start, _ in source_ranges)])

    def encode(self, range_batch: RangeBatch, ranges: CursorRanges) -> EncodedRange:
        batch, row_indexes = range_batch.batch, range_batch.row_indexes
        routes = self._routing.route_records(batch.rows, ranges.shard)
        if ranges.part != FULL_HASH_RANGE:
            hash_prefixes = routes.hash_prefixes.clip(np.uint64(ranges.ownership[0]), np.uint64(ranges.ownership[1]))
            is_owned = (hash_prefixes >= ranges.part[0]) & (hash_prefixes <= ranges.part[1])
            if not is_owned.all():
                batch = replace(batch, rows=batch.rows.filter(is_owned))
                row_indexes, routes = row_indexes[is_owned], routes.filter_rows(is_owned)
        owned_count, has_changed_keys = len(row_indexes), False
        if self._options.transform:
            kept_indexes, rows = apply_transform(load_transform(self._options.transform), batch)
            has_changed_keys = not rows["partition_key"].equals(batch.rows["partition_key"].take(kept_indexes))
            batch, row_indexes = replace(batch, rows=rows), row_indexes[kept_indexes]
            routes = self._routing.route_records(rows, ranges.shard)
        self._validator.check_batch(batch)
        if self._options.aggregate and len(row_indexes):
            encoded = self._encode_aggregates(batch.rows, routes, row_indexes)
        else:
            encoded = _encode_records(batch.rows, routes, row_indexes)
        return replace(encoded, dropped_count=owned_count - len(row_indexes), has_changed_keys=has_changed_keys)

    def _encode_aggregates(self, rows: pa.Table, routes: Routes, row_indexes: NDArray[np.intp]) -> EncodedRange:
        sizes, arrival_times_ms = _compute_sizes(rows, routes), get_arrival_times_ms(rows)
        time_slot_ms = (self._options.speed or np.inf) * _MAX_AGGREGATION_DELAY_MS
        queue_prefixes = self._queue_ranges.round_to_midpoints(routes.hash_prefixes)
        groups = group_rows(queue_prefixes, sizes, (arrival_times_ms // time_slot_ms).astype(np.int64))
        first_rows = [group[0] for group in groups]
        subrange_prefixes = self._subranges.round_to_midpoints(queue_prefixes[first_rows]).tolist()
        keys = routes.distinct_keys.to_numpy(zero_copy_only=False)[routes.key_indexes]
        has_invalid_key = find_invalid_keys(routes.distinct_keys)[routes.key_indexes]
        payloads = to_bytes_objects(get_payloads(rows))
        fragments, entry_sizes = [], []
        for group, hash_key in zip(groups, map(expand_hash_prefix, subrange_prefixes), strict=True):
            key, data = keys[group[0]], payloads[group[0]]
            if len(group) > 1 or has_invalid_key[group[0]]:
                key, data = (
                    _AGGREGATE_KEY,
                    kpl.pack_aggregate_with_hash_key(hash_key, keys[group].tolist(), payloads[group].tolist()),
                )
            fragments.append((serialize_entry_prefix(key, hash_key), b2a_base64(data, newline=False)))
            entry_sizes.append(len(key.encode()) + len(data))
        order, record_counts = np.concatenate(groups), np.array([len(group) for group in groups])
        group_starts = record_counts.cumsum() - record_counts
        entries = Entries(
            fragments=np.array(fragments, object),
            hash_prefixes=queue_prefixes[first_rows],
            sizes=np.array(entry_sizes, np.int64),
            arrival_times_ms=np.maximum.reduceat(arrival_times_ms[order], group_starts),
            record_counts=record_counts,
            payload_sizes=np.add.reduceat(rows["payload_size"].to_numpy()[order], group_starts),
        )
        return EncodedRange(entries, row_indexes[order], np.repeat(np.arange(len(groups)), record_counts))


def _encode_records(rows: pa.Table, routes: Routes, row_indexes: NDArray[np.intp]) -> EncodedRange:
    fragments = np.empty((len(rows), 2), object)
    fragments[:, 0] = serialize_entry_prefixes(routes.distinct_keys)[routes.key_indexes]
    row_offset = 0
    for record_batch in rows.select(["data", "payload_size"]).to_batches():  # Combining them would copy each payload.
        payloads = to_bytes_objects(get_base64_payloads(pa.table(record_batch)))
        fragments[row_offset : row_offset + len(payloads), 1] = payloads
        row_offset += len(payloads)
    if len(explicit_rows := np.flatnonzero(routes.needs_explicit_hash_key)):
        keys = routes.distinct_keys.take(routes.key_indexes[explicit_rows]).to_pylist()
        hash_keys = map(expand_hash_prefix, routes.hash_prefixes[explicit_rows].tolist())
        fragments[explicit_rows, 0] = np.array(list(map(serialize_entry_prefix, keys, hash_keys, strict=True)), object)
    entries = Entries(
        fragments=fragments,
        hash_prefixes=routes.hash_prefixes,
        sizes=_compute_sizes(rows, routes),
        arrival_times_ms=get_arrival_times_ms(rows),
        record_counts=np.ones(len(rows), np.int32),
        payload_sizes=rows["payload_size"].to_numpy(),
    )
    return EncodedRange(entries, row_indexes, np.arange(len(rows)))


def _compute_sizes(rows: pa.Table, routes: Routes) -> NDArray[np.int64]:
    key_sizes = pc.binary_length(routes.distinct_keys).fill_null(0).to_numpy().astype(np.int64)
    sizes: NDArray[np.int64] = key_sizes[routes.key_indexes] + rows["payload_size"].to_numpy()
    return sizes
