"""KPL aggregates, which pack many user records into one Kinesis record.

An aggregate is the bytes F3 89 9A C2, a protobuf message, and the MD5 of that message. The field numbers are:

    aggregate     1: partition key table   2: explicit hash key table   3: user records
    user record   1: partition key index   2: explicit hash key index   3: data

The codec is written out here because a protobuf runtime would be a large dependency for two message types.
"""

import hashlib
from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import NamedTuple

MAGIC = b"\xf3\x89\x9a\xc2"
_DIGEST_BYTES = 16

_VARINT, _FIXED_64, _LENGTH_DELIMITED, _FIXED_32 = 0, 1, 2, 5  # wire types
KEY_TAG, HASH_KEY_TAG, RECORD_TAG = 0x0A, 0x12, 0x1A
KEY_INDEX_TAG, HASH_KEY_INDEX_TAG, DATA_TAG = 0x08, 0x10, 0x1A


class UserRecord(NamedTuple):
    key: str
    data: bytes
    explicit_hash_key: int | None = None


def pack_aggregate(user_records: Iterable[UserRecord]) -> bytes:
    key_indexes: dict[str, int] = {}
    hash_indexes: dict[int, int] = {}
    record_fields = []
    for key, data, explicit_hash_key in user_records:
        header = b"\x08" + _encode_varint(key_indexes.setdefault(key, len(key_indexes)))
        if explicit_hash_key is not None:
            header += b"\x10" + _encode_varint(hash_indexes.setdefault(explicit_hash_key, len(hash_indexes)))
        record_fields.append(_encode_field(RECORD_TAG, header + _encode_field(DATA_TAG, data)))
    key_fields = [_encode_field(KEY_TAG, key.encode()) for key in key_indexes]
    hash_fields = [_encode_field(HASH_KEY_TAG, b"%d" % value) for value in hash_indexes]
    return frame_message(b"".join(key_fields + hash_fields + record_fields))


def pack_aggregate_with_hash_key(explicit_hash_key: int, keys: Sequence[str], payloads: Iterable[bytes]) -> bytes:
    """Pack user records that share `explicit_hash_key`, at a third of the cost of `pack_aggregate`."""
    key_indexes = {key: index for index, key in enumerate(dict.fromkeys(keys))}
    fragments = [_encode_field(KEY_TAG, key.encode()) for key in key_indexes]
    fragments.append(_encode_field(HASH_KEY_TAG, b"%d" % explicit_hash_key))
    for key, data in zip(keys, payloads, strict=True):
        fragments += _encode_record_header(key_indexes[key], len(data)), data
    return frame_message(b"".join(fragments))


def frame_message(message: bytes) -> bytes:
    """Add the magic number and the MD5 to the protobuf `message`."""
    return MAGIC + message + _compute_digest(message)


def extract_message(data: bytes) -> bytes | None:
    """Return the protobuf message in `data`, or None if the magic number or the MD5 is wrong."""
    message = data[len(MAGIC) : -_DIGEST_BYTES]
    return message if data.startswith(MAGIC) and data[-_DIGEST_BYTES:] == _compute_digest(message) else None


def unpack_aggregate(data: bytes) -> list[UserRecord] | None:
    """Return the user records in `data`, or None unless it is a well-formed aggregate of at least one."""
    try:
        return _decode_aggregate(extract_message(data) or b"") or None
    except IndexError, ValueError:
        return None


def _decode_aggregate(message: bytes) -> list[UserRecord]:
    """Raise IndexError or ValueError if `message` is malformed."""
    keys, hash_keys, records = [], [], []
    offset, end = 0, len(message)
    while offset < end:
        tag, start, offset = _read_field(message, offset)
        if tag == RECORD_TAG:
            records.append(_decode_user_record(message, start, offset))
        elif tag == KEY_TAG:
            keys.append(message[start:offset].decode(errors="replace"))
        elif tag == HASH_KEY_TAG:
            hash_keys.append(message[start:offset])
    if offset > end:
        raise ValueError("a field extends past the end of the aggregate")
    return [
        UserRecord(keys[key_index], payload, None if hash_index is None else int(hash_keys[hash_index]))
        for key_index, hash_index, payload in records
    ]


def _decode_user_record(message: bytes, offset: int, end: int) -> tuple[int, int | None, bytes]:
    """Return the key index, hash key index and data of the user record in `message[offset:end]`."""
    key_index = hash_index = payload = None
    while offset < end:
        tag, value, offset = _read_field(message, offset)
        if tag == DATA_TAG:
            payload = message[value:offset]
        elif tag == KEY_INDEX_TAG:
            key_index = value
        elif tag == HASH_KEY_INDEX_TAG:
            hash_index = value
    if offset > end or key_index is None or payload is None:
        raise ValueError("a user record is truncated, or lacks its key index or data")
    return key_index, hash_index, payload


def _read_field(message: bytes, offset: int) -> tuple[int, int, int]:
    """Return the tag of the field at `offset`, its value (a varint) or start offset (other types), and its end."""
    tag, offset = read_varint(message, offset)
    wire_type = tag & 7
    if wire_type in {_FIXED_32, _FIXED_64}:
        return tag, offset, offset + (4 if wire_type == _FIXED_32 else 8)
    if wire_type not in {_VARINT, _LENGTH_DELIMITED}:
        raise ValueError(f"unknown wire type {wire_type}")
    number, offset = read_varint(message, offset)
    return (tag, number, offset) if wire_type == _VARINT else (tag, offset, offset + number)


def read_varint(message: bytes, offset: int) -> tuple[int, int]:
    """Return the value of the varint at `offset`, and the offset that follows it."""
    if message[offset] < 0x80:
        return message[offset], offset + 1
    if message[offset + 1] < 0x80:
        return message[offset] + (message[offset + 1] - 1) * 0x80, offset + 2
    number = 0
    for index, byte in enumerate(message[offset : offset + 10]):
        number |= (byte & 0x7F) << 7 * index
        if byte < 0x80:
            return number, offset + index + 1
    raise ValueError("a varint is truncated or longer than 10 bytes")


@lru_cache(2**16)
def _encode_record_header(key_index: int, data_size: int) -> bytes:
    """Return the bytes that precede the data of a user record whose explicit hash key index is 0."""
    fields = b"\x08" + _encode_varint(key_index) + b"\x10\x00\x1a" + _encode_varint(data_size)
    return b"\x1a" + _encode_varint(len(fields) + data_size) + fields


@lru_cache(2**10)
def _encode_varint(number: int) -> bytes:
    encoded = bytearray()
    while number >= 0x80:
        encoded.append(number & 0x7F | 0x80)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


def _encode_field(tag: int, value: bytes) -> bytes:
    return _encode_varint(tag) + _encode_varint(len(value)) + value


def _compute_digest(message: bytes) -> bytes:
    return hashlib.md5(message, usedforsecurity=False).digest()
