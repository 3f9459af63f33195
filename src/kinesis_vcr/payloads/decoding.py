"""Decode payloads for filters and output: remove compression, and convert schema-encoded data to JSON.

An *encoding* names the layers that were removed, outermost first, such as "gzip+confluent:41+avro". `payloads.encoding`
applies them again. Payloads that have no layer are passed through as a column; only the others are visited one by one.
"""

import json
from codecs import BOM_UTF8
from collections.abc import Iterator
from dataclasses import dataclass, field
from decimal import Decimal
from functools import lru_cache
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa

from kinesis_vcr.model.batch import get_string_buffers
from kinesis_vcr.payloads.compression import MAGIC_BY_CODEC, PayloadError, decompress, detect_codec
from kinesis_vcr.payloads.registries import Registries
from kinesis_vcr.payloads.schema_codecs import JSON_SCHEMA_FORMAT, SchemaCodecs, get_schema_codecs
from kinesis_vcr.payloads.schema_headers import get_schema_header, parse_schema_header
from kinesis_vcr.runtime.errors import VcrError

BINARY_REASON = "the data is neither JSON nor text"
GLUE_ZLIB_PREFIX = b"\3\5"

_MAX_LAYERS = 4  # of compression or schema framing around one payload
_MAX_SLICE_BYTES = 32 * 1024 * 1024

_SCHEMA_HEADER_MAGIC = 0, 1, 3
_MAY_BE_ENCODED = np.zeros(256, np.bool_)  # by the first byte of a payload
_MAY_BE_ENCODED[[*_SCHEMA_HEADER_MAGIC, BOM_UTF8[0], *(magic[0] for magic in MAGIC_BY_CODEC.values())]] = True

_JSON_VALIDATOR = msgspec.json.Decoder(msgspec.Raw)


@dataclass(frozen=True)
class DecodedPayloads:
    """The decoded form of consecutive payloads."""

    offset: int  # the index of the first payload in the array that was decoded
    content: pa.Array  # binary; a payload in `errors` is unchanged
    encodings: pa.Array | None = None  # strings, null for a payload without layers; None if no payload has any
    errors: dict[int, str] = field(default_factory=dict)  # reasons, by index into `content`


def decode_payloads(payloads: pa.Array, registries: Registries) -> Iterator[DecodedPayloads]:
    """Decode the binary array `payloads`, in slices of bounded size. Raise RegistryError if a registry fails."""
    offsets, characters = get_string_buffers(payloads)
    if not len(characters) or not _MAY_BE_ENCODED[characters.take(offsets[:-1], mode="clip")].any():
        yield DecodedPayloads(0, payloads)
        return
    codecs = get_schema_codecs(registries)
    offset = slice_bytes = 0
    contents: list[bytes] = []
    encodings: list[str | None] = []
    errors: dict[int, str] = {}
    for payload_count, payload in enumerate(payloads.to_pylist(), 1):
        try:
            content, encoding = remove_layers(payload, codecs)
        except PayloadError as error:
            content, encoding = payload, None
            errors[len(contents)] = str(error)
        contents.append(content)
        encodings.append(encoding)
        slice_bytes += len(content)
        if slice_bytes >= _MAX_SLICE_BYTES or payload_count == len(offsets) - 1:
            yield DecodedPayloads(offset, pa.array(contents, pa.binary()), pa.array(encodings, pa.string()), errors)
            contents, encodings, errors, slice_bytes, offset = [], [], {}, 0, payload_count


def remove_layers(content: bytes, codecs: SchemaCodecs) -> tuple[bytes, str | None]:
    """Return the decoded `content` and its encoding. Raise PayloadError if a layer cannot be removed."""
    layers: list[str] = []
    while len(layers) <= _MAX_LAYERS:
        if codec := detect_codec(content):
            content = decompress(content, codec)
            layers.append(codec)
        elif header := get_schema_header(content):
            content, layer = _decode_framed(header, content[len(header) :], codecs)
            return content, "+".join([*layers, layer])
        else:
            return content.removeprefix(BOM_UTF8), "+".join(layers) or None
    raise PayloadError(f"the data has more than {_MAX_LAYERS} layers of compression")


def _decode_framed(header: bytes, body: bytes, codecs: SchemaCodecs) -> tuple[bytes, str]:
    if header.startswith(GLUE_ZLIB_PREFIX):
        body = decompress(body, "zlib")
    try:
        codec = codecs.get_codec(header)
    except PayloadError:
        # A JSON Schema payload is readable without its schema.
        if not body.lstrip().startswith((b"{", b"[")) or not is_json(body):
            raise
        document, format_name = body, JSON_SCHEMA_FORMAT
    else:
        document, format_name = codec.to_json(body)
    return document, _format_schema_layers(header, format_name)


@lru_cache(maxsize=1024)
def _format_schema_layers(header: bytes, format_name: str) -> str:
    schema_id = parse_schema_header(header)
    compression = "+zlib" if header.startswith(GLUE_ZLIB_PREFIX) else ""
    return f"{schema_id.format}:{schema_id.id}{compression}+{format_name}"


def decode_payload(data: bytes, registries: Registries | None = None) -> Any:
    """Return `data` as a JSON value, with fractions as `Decimal`, or else as text. Raise VcrError if it is neither."""
    try:
        content = remove_layers(data, get_schema_codecs(registries or Registries()))[0]
        return json.loads(content.decode(), parse_float=Decimal) if is_json(content) else content.decode()
    except PayloadError as error:
        raise VcrError(f"The payload cannot be decoded: {error}.") from None
    except UnicodeError:
        raise VcrError(f"The payload cannot be decoded: {BINARY_REASON}.") from None


def is_json(content: bytes) -> bool:
    """Return whether `content` is exactly one JSON value."""
    try:
        _JSON_VALIDATOR.decode(content)
    except msgspec.DecodeError, RecursionError:
        return False
    return True


def decode_utf8(content: pa.Array) -> tuple[pa.Array, list[int]]:
    """Return the binary array `content` as strings, with U+FFFD for invalid bytes, and the indexes that had any."""
    try:
        return content.cast(pa.string()), []
    except pa.ArrowInvalid:
        values = content.to_pylist()
        texts = [value.decode(errors="replace") for value in values]
        invalid_indexes = [index for index, text in enumerate(texts) if text.encode() != values[index]]
        return pa.array(texts, pa.string()), invalid_indexes
