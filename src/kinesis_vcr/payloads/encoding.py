"""Turn the `payload` and `encoding` of a line of `cat --decode` back into a record's data."""

import re

import msgspec

from kinesis_vcr.payloads.compression import PayloadError, compress
from kinesis_vcr.payloads.decoding import GLUE_ZLIB_PREFIX
from kinesis_vcr.payloads.schema_codecs import JSON_SCHEMA_FORMAT, SchemaCodecs
from kinesis_vcr.payloads.schema_headers import parse_schema_header, parse_schema_id
from kinesis_vcr.runtime.errors import UsageError

NEWLINE_LAYER = "newline"  # a line feed follows the JSON value
JSON_STRING_LAYER = "json-string"  # a string is JSON with its quotes, and not plain text

_ENCODING = re.compile(
    r"(?P<compression>(?:(?:gzip|zstd)\+)*)"
    r"(?:(?P<header_format>confluent|apicurio|glue):(?P<schema_id>[\w-]+)\+(?P<zlib>zlib\+)?(?P<format>[\w:.-]+)\+)?"
    rf"(?P<newline>{NEWLINE_LAYER}\+)?(?P<json_string>{JSON_STRING_LAYER}\+)?"
)


def encode_payload(value: bytes, encoding: str | None, codecs: SchemaCodecs) -> bytes:
    """Return the JSON `value`, without optional whitespace, in the layers of `encoding`. Raise PayloadError."""
    layers = _ENCODING.fullmatch(f"{encoding}+" if encoding else "")
    if layers is None:
        raise PayloadError(f"the encoding {encoding!r} is unknown")
    if value.startswith(b'"') and not layers["json_string"] and not layers["format"]:
        content = msgspec.json.decode(value, type=str).encode()
    else:
        content = msgspec.json.format(value, indent=-1)
    if layers["newline"]:
        content += b"\n"
    if layers["format"]:
        header = _build_header(layers["header_format"], layers["schema_id"])
        if layers["format"] != JSON_SCHEMA_FORMAT:
            content = codecs.get_codec(header).from_json(content, layers["format"])
        if layers["zlib"]:
            header, content = GLUE_ZLIB_PREFIX + header[len(GLUE_ZLIB_PREFIX) :], compress(content, "zlib")
        content = header + content
    for codec in reversed(layers["compression"].split("+")[:-1]):
        content = compress(content, codec)
    return content


def _build_header(header_format: str, schema_id: str) -> bytes:
    try:
        return next(
            header for header in parse_schema_id(schema_id) if parse_schema_header(header).format == header_format
        )
    except UsageError, StopIteration:
        raise PayloadError(f"{header_format}:{schema_id} in the encoding is not a schema ID") from None
