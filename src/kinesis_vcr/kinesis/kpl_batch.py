"""Unpack many KPL aggregates at once with NumPy. For small records it costs a quarter of `kpl.unpack_aggregate`.

It accepts only the layout that producers write: no unknown fields, and a user record's fields in order. The caller
passes anything else to `kpl.unpack_aggregate`, which decides what is malformed.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kinesis_vcr.kinesis import kpl

type _Integers = NDArray[np.int64]

_MAX_VARINT_BYTES = 4  # enough for a record of 10 MiB


class UnpackedAggregates(NamedTuple):
    counts: _Integers  # the number of user records in each aggregate
    keys: pa.Array
    payloads: pa.Array  # binary


class _UnusualLayoutError(Exception):
    pass


def unpack_aggregates(aggregates: Sequence[bytes]) -> UnpackedAggregates | None:
    """Return the user records of all `aggregates`, or None unless each is well-formed and has the usual layout."""
    try:
        return _unpack_aggregates(aggregates)
    except _UnusualLayoutError, IndexError, ValueError:  # a key that is not UTF-8 raises ValueError
        return None


def _unpack_aggregates(aggregates: Sequence[bytes]) -> UnpackedAggregates:
    messages = [kpl.extract_message(aggregate) or b"" for aggregate in aggregates]
    content = np.frombuffer(b"".join([*messages, bytes(_MAX_VARINT_BYTES)]), np.uint8)
    offset_lists = [_list_field_offsets(message) for message in messages]
    owners = np.repeat(np.arange(len(messages)), [len(offsets) for offsets in offset_lists])
    message_starts = np.cumsum([0, *map(len, messages)])
    field_starts = np.concatenate(offset_lists) + message_starts[owners]
    lengths, starts = _read_varints(content, field_starts + 1)
    ends, tags = starts + lengths, content[field_starts]
    is_key, is_hash_key, is_record = (tags == tag for tag in (kpl.KEY_TAG, kpl.HASH_KEY_TAG, kpl.RECORD_TAG))
    _require((is_key | is_hash_key | is_record).all())

    record_owners, record_ends = owners[is_record], ends[is_record]
    key_indexes, offsets = _read_fields(content, starts[is_record], kpl.KEY_INDEX_TAG)
    has_hash_index = content[offsets] == kpl.HASH_KEY_INDEX_TAG
    hash_indexes, offsets[has_hash_index] = _read_fields(content, offsets[has_hash_index], kpl.HASH_KEY_INDEX_TAG)
    payload_sizes, payload_starts = _read_fields(content, offsets, kpl.DATA_TAG)
    counts, key_counts, hash_key_counts = (
        np.bincount(owners[mask], minlength=len(messages)) for mask in (is_record, is_key, is_hash_key)
    )
    _require(counts.all() and (payload_starts + payload_sizes == record_ends).all())
    _require((key_indexes < key_counts[record_owners]).all())
    _require((hash_indexes < hash_key_counts[record_owners[has_hash_index]]).all())
    hash_keys = _slice_content(content, starts[is_hash_key], ends[is_hash_key])
    _require(pc.all(pc.match_substring_regex(hash_keys, r"\A[0-9]{1,39}\z"), min_count=0).as_py())

    key_table = _slice_content(content, starts[is_key], ends[is_key]).cast(pa.string())
    keys = key_table.take((np.cumsum(key_counts) - key_counts)[record_owners] + key_indexes)
    return UnpackedAggregates(counts, keys, _slice_content(content, payload_starts, record_ends))


def _list_field_offsets(message: bytes) -> _Integers:
    """Return the offset of each field of `message`, assuming that all are length-delimited with one-byte tags."""
    offsets = []
    offset, end = 0, len(message)
    while offset < end:
        offsets.append(offset)
        length = message[offset + 1]
        if length < 0x80:
            offset += 2 + length
        else:
            length, offset = kpl.read_varint(message, offset + 1)
            offset += length
    _require(offset == end)
    return np.array(offsets, np.int64)


def _read_fields(content: NDArray[np.uint8], offsets: _Integers, tag: int) -> tuple[_Integers, _Integers]:
    """Return the varint after the `tag` at each of `offsets`, and the offset that follows it."""
    _require((content[offsets] == tag).all())
    return _read_varints(content, offsets + 1)


def _read_varints(content: NDArray[np.uint8], offsets: _Integers) -> tuple[_Integers, _Integers]:
    values, is_unfinished = np.zeros(len(offsets), np.int64), np.ones(len(offsets), np.bool_)
    for index in range(_MAX_VARINT_BYTES):
        next_bytes = np.where(is_unfinished, content[offsets], 0).astype(np.int64)
        values |= (next_bytes & 0x7F) << 7 * index
        offsets = offsets + is_unfinished
        is_unfinished = next_bytes >= 0x80
        if not is_unfinished.any():
            return values, offsets
    raise _UnusualLayoutError


def _slice_content(content: NDArray[np.uint8], starts: _Integers, ends: _Integers) -> pa.Array:
    """Return the ranges, which are in ascending order, as a binary array."""
    # These are the even elements of an array that also has the bytes between them.
    bounds = np.append(np.column_stack([starts, ends]), len(content)).astype(np.int32)
    elements = pa.Array.from_buffers(pa.binary(), len(bounds) - 1, [None, pa.py_buffer(bounds), pa.py_buffer(content)])
    return elements.take(np.arange(0, len(elements), 2))


def _require(condition: bool | np.bool_) -> None:
    if not condition:
        raise _UnusualLayoutError
