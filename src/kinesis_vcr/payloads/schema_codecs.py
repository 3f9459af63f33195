"""The codec for each schema header, built from the schema in a registry."""

from functools import cache
from threading import Lock
from typing import Protocol

from kinesis_vcr.payloads.compression import PayloadError
from kinesis_vcr.payloads.registries import Registries
from kinesis_vcr.payloads.schema_headers import SchemaId, parse_schema_header
from kinesis_vcr.runtime.extras import require_extra
lazy from kinesis_vcr.payloads.avro import AvroCodec
lazy from kinesis_vcr.payloads.protobuf import ProtobufCodec

JSON_SCHEMA_FORMAT = "json-schema"

_MAX_SCHEMA_COUNT = 10_000  # binary data without a header can look like any number of IDs


class SchemaCodec(Protocol):
    """Converts the bytes that follow a schema header. Both methods raise PayloadError."""

    def to_json(self, body: bytes) -> tuple[bytes, str]:
        """Return `body` as JSON, and the name of its format."""

    def from_json(self, document: bytes, format_name: str) -> bytes:
        """Invert `to_json`."""


class JsonSchemaCodec:
    def to_json(self, body: bytes) -> tuple[bytes, str]:
        return body, JSON_SCHEMA_FORMAT

    def from_json(self, document: bytes, format_name: str) -> bytes:
        return document


class SchemaCodecs:
    """Safe to share between threads. It calls the registries once for each header."""

    def __init__(self, registries: Registries) -> None:
        self._get_client = cache(registries.create_client)
        self._codecs: dict[bytes, SchemaCodec | str] = {}  # a string is the reason why the header has no codec
        self._lock = Lock()

    def get_codec(self, header: bytes) -> SchemaCodec:
        """Raise PayloadError if the schema is unknown or unusable, and RegistryError if its registry fails."""
        codec = self._codecs.get(header) or self._load_codec(header)
        if isinstance(codec, str):
            raise PayloadError(codec)
        return codec

    def _load_codec(self, header: bytes) -> SchemaCodec | str:
        with self._lock:
            if header not in self._codecs:
                if len(self._codecs) >= _MAX_SCHEMA_COUNT:
                    return f"the data has more than {_MAX_SCHEMA_COUNT:,} distinct schema IDs"
                try:
                    self._codecs[header] = self._create_codec(parse_schema_header(header))
                except PayloadError as error:
                    self._codecs[header] = str(error)
            return self._codecs[header]

    def _create_codec(self, schema_id: SchemaId) -> SchemaCodec:
        is_glue = schema_id.format == "glue"
        client = self._get_client(schema_id.format)
        if client is None:
            raise PayloadError(f"the data has a schema header; pass {'--glue' if is_glue else '--registry URL'}")
        definition = client.fetch_definition(schema_id)
        if definition is None:
            raise PayloadError(f"the registry has no schema {schema_id.id}")
        if definition.schema_type == "JSON":
            return JsonSchemaCodec()
        require_extra("decode", "Avro and Protobuf payloads need fastavro and protoc")
        if definition.schema_type == "AVRO":
            return AvroCodec(definition)
        if definition.schema_type == "PROTOBUF":
            return ProtobufCodec(definition, is_glue=is_glue)
        raise PayloadError(f"schema {schema_id.id} has the unsupported type {definition.schema_type}")


@cache
def get_schema_codecs(registries: Registries) -> SchemaCodecs:
    """Return this process's codecs for `registries`, so that all readers share the fetched schemas."""
    return SchemaCodecs(registries)
