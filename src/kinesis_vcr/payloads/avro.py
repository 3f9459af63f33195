"""Convert between Avro data and JSON, on fastavro.

In the JSON, a union is its value, a decimal is an exact number, a time is ISO 8601 text, and bytes are Base64.
"""

import json
from contextlib import suppress
from datetime import date, datetime, time
from decimal import Decimal
from io import BytesIO
from typing import Any

import fastavro
import msgspec
import numpy as np

from kinesis_vcr.payloads.compression import PayloadError
from kinesis_vcr.payloads.registries import SchemaDefinition

_FORMAT_NAME = "avro"
_JSON_ENCODER = msgspec.json.Encoder(decimal_format="number")
_JSON_DECODER = msgspec.json.Decoder(float_hook=Decimal)
_PYTHON_TYPES: dict[str, type] = {  # by logical type, or else by type
    "decimal": Decimal,
    "date": date,
    "time-millis": time,
    "time-micros": time,
    **{f"{zone}timestamp-{unit}": datetime for zone in ("", "local-") for unit in ("millis", "micros")},
    "bytes": bytes,
    "fixed": bytes,
}

# A 32-bit 19.99 widens to 19.989999771118164, which a filter for 19.99 would miss. This logical type reads a float as
# the shortest decimal number that identifies it.
_SHORTEST_FLOAT = {"type": "float", "logicalType": "kinesis-vcr-shortest"}
fastavro.read.LOGICAL_READERS["float-kinesis-vcr-shortest"] = lambda value, *_schemas: float(str(np.float32(value)))


class AvroCodec:
    def __init__(self, definition: SchemaDefinition) -> None:
        self._named_schemas: dict[str, Any] = {}
        try:
            for text in (*definition.references.values(), definition.text):
                schema = _mark_floats(json.loads(text))
                self._schema = fastavro.parse_schema(schema, self._named_schemas, _ignore_default_error=True)
        except (fastavro.schema.SchemaParseException, ValueError, KeyError, TypeError) as error:
            raise PayloadError(f"its Avro schema is invalid: {error}") from error

    def to_json(self, body: bytes) -> tuple[bytes, str]:
        stream = BytesIO(body)
        try:
            document = _JSON_ENCODER.encode(fastavro.schemaless_reader(stream, self._schema, None))
        except Exception:  # noqa: BLE001 (fastavro lets any built-in exception escape, some with payload bytes)
            raise PayloadError("the data does not match its Avro schema") from None
        if stream.tell() != len(body):
            raise PayloadError("the data does not match its Avro schema")
        return document, _FORMAT_NAME

    def from_json(self, document: bytes, format_name: str) -> bytes:
        if format_name != _FORMAT_NAME:
            raise PayloadError(f"the schema is Avro, and not {format_name}")
        stream = BytesIO()
        datum = self._convert_value(_JSON_DECODER.decode(document), self._schema, "payload")
        try:
            fastavro.schemaless_writer(stream, self._schema, datum)
        except (ValueError, TypeError, OverflowError) as error:
            raise PayloadError(f"payload does not match its Avro schema: {error}") from None
        return stream.getvalue()

    def _convert_value(self, value: Any, schema: Any, path: str) -> Any:
        """Return the JSON `value` as fastavro's Python type for `schema`. `path` names the value in an error."""
        if isinstance(schema, list):
            return self._convert_union(value, schema, path)
        if isinstance(schema, str):
            schema = self._named_schemas.get(schema, {"type": schema})
        match schema["type"], value:
            case "record", dict():
                return self._convert_record(value, schema, path)
            case "array", list():
                return [self._convert_value(element, schema["items"], f"{path}[]") for element in value]
            case "map", dict():
                return {key: self._convert_value(value[key], schema["values"], f"{path}.{key}") for key in value}
            case "float" | "double", Decimal():
                return float(value)
        python_type = _PYTHON_TYPES.get(schema.get("logicalType")) or _PYTHON_TYPES.get(schema["type"])
        with suppress(ValueError):  # which msgspec's errors derive from
            datum = msgspec.convert(value, python_type) if python_type else value
            if schema["type"] not in {"record", "array", "map"} and fastavro.validate(
                datum, schema, raise_errors=False
            ):
                return datum
        raise PayloadError(f"{path} is not of the Avro type {schema.get('logicalType') or schema['type']}")

    def _convert_record(self, value: dict[str, Any], schema: dict[str, Any], path: str) -> dict[str, Any]:
        types = {field["name"]: field["type"] for field in schema["fields"]}
        if unknown_names := value.keys() - types.keys():
            raise PayloadError(f"{path}.{min(unknown_names)} is not in the Avro schema")
        if missing_names := {field["name"] for field in schema["fields"] if "default" not in field} - value.keys():
            raise PayloadError(f"{path}.{min(missing_names)} is missing, and has no default in the Avro schema")
        return {name: self._convert_value(value[name], types[name], f"{path}.{name}") for name in value}

    def _convert_union(self, value: Any, branches: list[Any], path: str) -> Any:
        errors = []
        for branch in branches:
            try:
                return self._convert_value(value, branch, path)
            except PayloadError as error:
                errors.append(str(error))
        raise PayloadError(", and ".join(errors) or f"{path} has an empty union as its Avro type")


def _mark_floats(schema: Any) -> Any:
    """Return `schema` with every `float` replaced by `_SHORTEST_FLOAT`."""
    if schema in ("float", {"type": "float"}):
        return _SHORTEST_FLOAT
    if isinstance(schema, list):
        return [_mark_floats(element) for element in schema]
    if not isinstance(schema, dict):
        return schema
    nested_keys = ["fields", "items", "values"]
    if "name" in schema:  # in a field, `type` is a schema; elsewhere it is a keyword
        nested_keys.append("type")
    return schema | {key: _mark_floats(schema[key]) for key in nested_keys if key in schema}
