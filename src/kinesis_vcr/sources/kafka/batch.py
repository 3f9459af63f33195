"""Convert Kafka messages to Arrow columns.

Each column is extracted by one `map` over a list of messages, so that no Python code runs per message unless some
message has Kafka headers.
"""

import struct
from dataclasses import dataclass
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
lazy from confluent_kafka import Message

from kinesis_vcr.model.window import ALL_TIME
from kinesis_vcr.payloads.schema_headers import (
    MAX_HEADER_BYTES,
    ZERO_ID_HEADER,
    find_headers_at,
    find_payload_headers,
    get_schema_header,
)

# `struct` packs the start of a value as a Pascal string of fixed size: a length byte, then the truncated value.
_HEAD_BYTES = 1 + MAX_HEADER_BYTES
_HEAD_FORMAT = f"{_HEAD_BYTES}p"
_APICURIO_ID_BYTES = 8


class _HeaderNames(NamedTuple):
    """The names of the Kafka headers that identify the schema of either the value or the key."""

    confluent_id: str
    global_id: str
    content_id: str
    other_references: frozenset[str]  # these identify it without an ID

    @classmethod
    def from_field(cls, field: str) -> _HeaderNames:
        prefix = f"apicurio.{field}."
        references = frozenset(prefix + name for name in ["globalId", "contentId", "contentHash", "artifactId"])
        return cls(f"__{field}_schema_id", prefix + "globalId", prefix + "contentId", references)


_VALUE_HEADER_NAMES, _KEY_HEADER_NAMES = _HeaderNames.from_field("value"), _HeaderNames.from_field("key")
_SCHEMA_HEADER_NAMES = {
    name for names in (_VALUE_HEADER_NAMES, _KEY_HEADER_NAMES) for name in (names.confluent_id, *names.other_references)
}


@dataclass(frozen=True)
class MessageBatch:
    """`rows` has schema_header, key_schema_header, arrival_time, partition_key, and optionally partition and offset."""

    rows: pa.Table
    declared_headers: frozenset[bytes]  # the schema headers that came from Kafka headers, so are certainly IDs
    unidentified_count: int  # values and keys whose Kafka headers refer to a schema, but not by ID


class MessageBatchBuilder:
    """Copies the fields of each list of messages, so that the list is freed while it is still in the CPU cache."""

    def __init__(self, *, with_offsets: bool) -> None:
        self._with_offsets = with_offsets
        self._value_heads = bytearray()
        self._keys: list[bytes | None] = []
        self._times_ms: list[np.ndarray] = []
        self._partitions: list[np.ndarray] = []
        self._offsets: list[np.ndarray] = []
        # By row index: the schema header from a message's Kafka headers, or None if they refer to a schema without ID.
        self._declared_value_headers: dict[int, bytes | None] = {}
        self._declared_key_headers: dict[int, bytes | None] = {}

    def __len__(self) -> int:
        return len(self._keys)

    def add_messages(self, messages: list[Message]) -> None:
        count, values = len(messages), list(map(Message.value, messages))
        if any(map(Message.headers, messages)):
            self._add_kafka_headers(messages)
        try:
            self._value_heads += struct.pack(_HEAD_FORMAT * count, *values)
        except struct.error:  # some value is None
            self._value_heads += struct.pack(_HEAD_FORMAT * count, *[value or b"" for value in values])
        self._keys += map(Message.key, messages)
        self._times_ms.append(np.fromiter(map(itemgetter(1), map(Message.timestamp, messages)), np.int64, count))
        if self._with_offsets:
            self._partitions.append(np.fromiter(map(Message.partition, messages), np.int32, count))
            self._offsets.append(np.fromiter(map(Message.offset, messages), np.int64, count))

    def build_batch(self) -> MessageBatch:
        heads = np.frombuffer(self._value_heads, np.uint8)
        starts = np.arange(1, len(heads), _HEAD_BYTES, dtype=np.int32)
        value_headers = find_headers_at(heads, starts, heads[::_HEAD_BYTES])
        keys = pa.array(self._keys, pa.binary())
        key_headers = find_payload_headers(keys)
        if key_headers.null_count < len(keys):
            # A small integer from Kafka's LongSerializer starts like ID 0, which no registry assigns.
            key_headers = pc.if_else(pc.equal(key_headers, ZERO_ID_HEADER), None, key_headers)
        times_ms = np.concatenate(self._times_ms)
        is_undated = (times_ms < ALL_TIME.start_ms) | (times_ms >= ALL_TIME.end_ms)  # a producer can set any timestamp
        columns = {
            "schema_header": _replace_headers(value_headers, self._declared_value_headers),
            "key_schema_header": _replace_headers(key_headers, self._declared_key_headers),
            "arrival_time": pa.array(times_ms, pa.timestamp("ms", "UTC"), mask=is_undated),
            "partition_key": keys,
        }
        if self._with_offsets:
            columns |= {"partition": np.concatenate(self._partitions), "offset": np.concatenate(self._offsets)}
        declared = [*self._declared_value_headers.values(), *self._declared_key_headers.values()]
        return MessageBatch(pa.table(columns), frozenset(filter(None, declared)), declared.count(None))

    def _add_kafka_headers(self, messages: list[Message]) -> None:
        """As in the deserializers, the last header of a name applies, and none applies to a null value or key."""
        for row_index, message in enumerate(messages, start=len(self)):
            kafka_headers: dict[str, Any] = dict(message.headers() or ())
            if _SCHEMA_HEADER_NAMES.isdisjoint(kafka_headers):
                continue
            for content, names, declared_headers in (
                (message.value(), _VALUE_HEADER_NAMES, self._declared_value_headers),
                (message.key(), _KEY_HEADER_NAMES, self._declared_key_headers),
            ):
                if content is not None:
                    header = _parse_kafka_headers(kafka_headers, names)
                    if header or not names.other_references.isdisjoint(kafka_headers):
                        declared_headers[row_index] = header


def _parse_kafka_headers(kafka_headers: dict[str, Any], names: _HeaderNames) -> bytes | None:
    """Return the schema header that is equivalent to the ID in `kafka_headers`, or None if they have no valid ID."""
    if header := get_schema_header(kafka_headers.get(names.confluent_id) or b""):
        return header
    if len(global_id := kafka_headers.get(names.global_id) or b"") == _APICURIO_ID_BYTES:
        return b"\0" + global_id
    content_id = kafka_headers.get(names.content_id) or b""
    if len(content_id) == _APICURIO_ID_BYTES and content_id.startswith(bytes(4)):
        return b"\0" + content_id[4:]  # Apicurio's 4-byte prefix and its Confluent API use the content ID too
    return None


def _replace_headers(headers: pa.Array, replacements: dict[int, bytes | None]) -> pa.Array:
    """Where a Kafka header identifies the schema, the payload has no prefix, and its first bytes are data."""
    if not replacements:
        return headers
    is_replaced = np.zeros(len(headers), np.bool_)
    is_replaced[list(replacements)] = True
    return pc.replace_with_mask(headers, is_replaced, pa.array(replacements.values(), pa.binary()))
