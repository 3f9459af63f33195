"""Convert the records that Kinesis returns to rows of user records."""

from binascii import a2b_base64, b2a_base64
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from kinesis_vcr.kinesis import kpl
from kinesis_vcr.kinesis.kpl_batch import UnpackedAggregates, unpack_aggregates
from kinesis_vcr.kinesis.read_responses import KinesisRecord
from kinesis_vcr.model.batch import get_base64_payloads
from kinesis_vcr.payloads.rows import build_rows

_AGGREGATE_PREFIX = b2a_base64(kpl.MAGIC).decode()[:5]  # later characters depend on the bytes after the magic number


def deaggregate_records(records: Sequence[KinesisRecord]) -> pa.Table:
    """Return a RECORD_SCHEMA table with one row per user record. A malformed aggregate is one row, kept whole."""
    sequence_numbers = pa.array([record.sequence_number for record in records], pa.string())
    arrival_seconds = np.array([record.approximate_arrival_timestamp for record in records])
    arrival_times = pa.array(np.rint(arrival_seconds * 1000).astype(np.int64)).cast(pa.timestamp("ms", tz="UTC"))
    keys = pa.array([record.partition_key for record in records], pa.string())
    texts = [record.data for record in records]
    aggregate_indexes = [index for index, text in enumerate(texts) if text.startswith(_AGGREGATE_PREFIX)]
    if not aggregate_indexes:
        sub_sequence_numbers = pa.array(np.zeros(len(records), np.int32))
        return build_rows(sequence_numbers, sub_sequence_numbers, keys, arrival_times, _build_ascii_array(texts))

    aggregates = [a2b_base64(texts[index]) for index in aggregate_indexes]
    unpacked = unpack_aggregates(aggregates) or _unpack_singly(aggregates)
    counts = np.zeros(len(records), np.int64)
    counts[aggregate_indexes] = unpacked.counts
    whole_indexes = np.flatnonzero(counts == 0)
    row_counts = np.maximum(counts, 1)
    record_indexes = np.repeat(np.arange(len(records)), row_counts)
    row_keys, payloads = unpacked.keys, get_base64_payloads(pa.table({"data": unpacked.payloads}))
    if len(whole_indexes):
        # Append the records that stay whole, and then move every row to its position.
        order = np.argsort(np.append(record_indexes[counts[record_indexes] > 0], whole_indexes), kind="stable")
        whole_payloads = _build_ascii_array([texts[index] for index in whole_indexes.tolist()])
        row_keys = pa.concat_arrays([row_keys, keys.take(whole_indexes)]).take(order)
        payloads = pa.concat_arrays([payloads, whole_payloads]).take(order)
    first_row_indexes = np.cumsum(row_counts) - row_counts
    sub_sequence_numbers = pa.array(np.arange(len(record_indexes)) - first_row_indexes[record_indexes], pa.int32())
    return build_rows(
        sequence_numbers.take(record_indexes),
        sub_sequence_numbers,
        row_keys,
        arrival_times.take(record_indexes),
        payloads,
    )


def _build_ascii_array(texts: list[str]) -> pa.Array:
    """Return `texts` as a string array. `pa.array` takes three times as long, because it grows its buffer in steps."""
    offsets = np.zeros(len(texts) + 1, np.int32)
    np.cumsum(np.fromiter(map(len, texts), np.int32, len(texts)), out=offsets[1:])
    buffers = [None, pa.py_buffer(offsets), pa.py_buffer("".join(texts).encode("ascii"))]
    return pa.Array.from_buffers(pa.string(), len(texts), buffers)


def _unpack_singly(aggregates: list[bytes]) -> UnpackedAggregates:
    """Unpack aggregates of any layout. A malformed one has a count of 0."""
    unpacked = [kpl.unpack_aggregate(aggregate) or [] for aggregate in aggregates]
    return UnpackedAggregates(
        np.array([len(user_records) for user_records in unpacked], np.int64),
        pa.array([record.key for user_records in unpacked for record in user_records], pa.string()),
        pa.array([record.data for user_records in unpacked for record in user_records], pa.binary()),
    )
