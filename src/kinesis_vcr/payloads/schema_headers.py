"""The headers that schema registries' serializers put before a payload.

00, then a 4-byte ID            Confluent; also Apicurio's content ID
00, then an 8-byte ID           Apicurio's global ID. As in its deserializer, 4 zero bytes select this form
01, then a 16-byte GUID         Confluent
03, 00 or 05, then a UUID       AWS Glue (the second byte is the compression)
"""

from enum import IntEnum
from typing import Literal, NamedTuple
from uuid import UUID

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kinesis_vcr.model.batch import get_string_buffers
from kinesis_vcr.runtime.errors import UsageError


class HeaderKind(IntEnum):
    """The forms of header. Each value is the size of that header in bytes, so `HeaderKind(len(header))` works."""

    NUMBER = 5
    GLOBAL_ID = 9
    GUID = 17
    GLUE = 18


MAX_HEADER_BYTES = int(max(HeaderKind))

#: The header of ID 0. An index written by release 2.0.0 also has it in place of each GLOBAL_ID header.
ZERO_ID_HEADER = bytes(HeaderKind.NUMBER)

_KIND_BY_MAGIC = {0: HeaderKind.NUMBER, 1: HeaderKind.GUID, 3: HeaderKind.GLUE}
_SIZE_BY_MAGIC = np.array([_KIND_BY_MAGIC.get(magic, 0) for magic in range(256)], np.int32)
_GLUE_COMPRESSIONS = 0, 5  # none, zlib


class SchemaId(NamedTuple):
    format: Literal["confluent", "apicurio", "glue"]
    id: str


def get_schema_header(payload: bytes) -> bytes | None:
    """Return the header that `payload` starts with, or None."""
    kind = _KIND_BY_MAGIC.get(payload[0]) if payload else None
    if kind is None or len(payload) < kind:
        return None
    if kind is HeaderKind.GLUE and payload[1] not in _GLUE_COMPRESSIONS:
        return None
    if payload.startswith(ZERO_ID_HEADER) and len(payload) >= HeaderKind.GLOBAL_ID:
        kind = HeaderKind.GLOBAL_ID
    return payload[:kind]


def find_payload_headers(payloads: pa.Array) -> pa.Array:
    """Return the header of each element of the binary array `payloads`, or null where it has none."""
    offsets, content = get_string_buffers(payloads)
    return find_headers_at(content, offsets[:-1], np.diff(offsets))


def find_headers(heads: NDArray[np.uint8], sizes: NDArray[np.integer]) -> pa.Array:
    """Return the header, or null, of each payload. `heads` has a row with the first MAX_HEADER_BYTES bytes of each."""
    return find_headers_at(heads.reshape(-1), np.arange(0, heads.size, MAX_HEADER_BYTES, dtype=np.int32), sizes)


def find_headers_at(content: NDArray[np.uint8], starts: NDArray[np.int32], sizes: NDArray[np.integer]) -> pa.Array:
    """Return the header, or null, of each payload of `sizes` bytes at the ascending offsets `starts` in `content`."""
    if not len(content) or not len(starts):
        return pa.nulls(len(starts), pa.binary())
    magic = content.take(starts, mode="clip")
    header_sizes = _SIZE_BY_MAGIC.take(magic)
    if not header_sizes.any():
        return pa.nulls(len(starts), pa.binary())
    has_zero_id = (magic == 0) & (sizes >= HeaderKind.GLOBAL_ID)
    for index in range(1, HeaderKind.NUMBER):
        has_zero_id &= content.take(starts + index, mode="clip") == 0
    header_sizes[has_zero_id] = HeaderKind.GLOBAL_ID
    has_unknown_compression = (magic == 3) & ~np.isin(content.take(starts + 1, mode="clip"), _GLUE_COMPRESSIONS)
    is_absent = (header_sizes == 0) | (sizes < header_sizes) | has_unknown_compression
    header_sizes[is_absent] = 0
    # These offsets divide `content` into headers (the even elements) and the bytes between them.
    offsets = np.column_stack([starts, starts + header_sizes]).reshape(-1)
    slices = pa.Array.from_buffers(pa.binary(), len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(content)])
    return slices.take(pa.array(np.arange(0, len(offsets), 2), mask=is_absent))


def parse_schema_header(header: bytes) -> SchemaId:
    match HeaderKind(len(header)):
        case HeaderKind.NUMBER:
            return SchemaId("confluent", str(int.from_bytes(header)))
        case HeaderKind.GLOBAL_ID:
            return SchemaId("apicurio", str(int.from_bytes(header)))
        case HeaderKind.GUID:
            return SchemaId("confluent", str(UUID(bytes=header[1:])))
        case HeaderKind.GLUE:
            return SchemaId("glue", str(UUID(bytes=header[2:])))


def normalize_header(header: bytes) -> bytes:
    """Return `header` with Glue's compression byte cleared, so that a schema version has one header."""
    return b"\3\0" + header[2:] if len(header) == HeaderKind.GLUE else header


def parse_schema_id(text: str) -> list[bytes]:
    """Return the normalized headers that the ID `text` can denote: two for a number, and two for a UUID."""
    stripped = text.strip()
    try:
        # A UUID without hyphens has 32 characters, which can all be digits.
        if stripped.isascii() and stripped.isdecimal() and len(stripped) < 32:
            id_bytes = int(stripped).to_bytes(4)
            return [b"\0" + id_bytes, ZERO_ID_HEADER + id_bytes]
        return [magic + UUID(stripped).bytes for magic in (b"\1", b"\3\0")]
    except OverflowError, ValueError:
        raise UsageError(f"{text[:80]!r} is not a schema ID. Give a number up to 4294967295, or a UUID.") from None
