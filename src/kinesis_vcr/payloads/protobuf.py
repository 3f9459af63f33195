"""Convert between Protobuf messages and JSON, with the schema compiled by protoc.

The JSON differs from Protobuf's canonical mapping wherever that would make a filter miss a record: fields keep their
names from the schema, 64-bit integers are numbers, and fields without presence appear with their default value.
"""

import base64
import re
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import cache
from importlib.resources import files
from io import BytesIO
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import msgspec
import numpy as np
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory
from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import DecodeError, EncodeError
from google.type import money_pb2
from grpc_tools import protoc

from kinesis_vcr.payloads.compression import PayloadError
from kinesis_vcr.payloads.registries import SchemaDefinition

_FORMAT_PREFIX = "protobuf:"
_ROOT_FILE_NAME = "kinesis-vcr-root.proto"
_BASE64 = re.compile(r"[A-Za-z0-9+/]+=*")
# Confluent's serializers import these without registering them as references.
_CONFLUENT_FILES = {
    "confluent/meta.proto": """syntax = "proto3"; package confluent; import "google/protobuf/descriptor.proto";
        message Meta { string doc = 1; map<string, string> params = 2; repeated string tags = 3; }
        extend google.protobuf.FileOptions { Meta file_meta = 1088; }
        extend google.protobuf.MessageOptions { Meta message_meta = 1088; }
        extend google.protobuf.FieldOptions { Meta field_meta = 1088; }
        extend google.protobuf.EnumOptions { Meta enum_meta = 1088; }
        extend google.protobuf.EnumValueOptions { Meta enum_value_meta = 1088; }""",
    "confluent/type/decimal.proto": """syntax = "proto3"; package confluent.type;
        message Decimal { bytes value = 1; uint32 precision = 2; int32 scale = 3; }""",
}
_CANONICAL_JSON_FILES = {f"google/protobuf/{name}.proto" for name in ("timestamp", "duration", "struct", "field_mask")}

type _Converter = Callable[[Any], Any]


class ProtobufCodec:
    def __init__(self, definition: SchemaDefinition, *, is_glue: bool) -> None:
        """`is_glue` selects Glue's way to identify the message type at the start of a body, and not Confluent's."""
        self._file = _compile_schema(definition)
        self._is_glue = is_glue
        self._top_level_types = list(self._file.message_types_by_name.values())
        self._sorted_types = sorted(_walk_types(self._top_level_types), key=lambda descriptor: descriptor.full_name)

    def to_json(self, body: bytes) -> tuple[bytes, str]:
        """`body` is the index of a message type and then a message. The format's name includes that type."""
        stream = BytesIO(body)
        try:
            descriptor = self._read_message_type(stream)
            message = message_factory.GetMessageClass(descriptor).FromString(stream.read())
            return msgspec.json.encode(_convert_message(message)), f"{_FORMAT_PREFIX}{descriptor.full_name}"
        except DecodeError, json_format.Error, IndexError, ValueError:
            raise PayloadError("the data does not match its Protobuf schema") from None

    def from_json(self, document: bytes, format_name: str) -> bytes:
        descriptors = [other for other in self._sorted_types if f"{_FORMAT_PREFIX}{other.full_name}" == format_name]
        if not descriptors:
            raise PayloadError(f"the Protobuf schema has no message type for {format_name}")
        message = message_factory.GetMessageClass(descriptors[0])()
        try:
            # json_format reads standard Base64 with Python's URL-safe decoder, which accepts it but warns.
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                json_format.Parse(document, message)
            body: bytes = message.SerializeToString(deterministic=True)
        except (json_format.Error, EncodeError) as error:
            raise PayloadError(f"payload does not match its Protobuf schema: {str(error).splitlines()[0]}") from None
        return self._encode_message_type(descriptors[0]) + body

    def _encode_message_type(self, descriptor: Any) -> bytes:
        if self._is_glue:
            return _encode_varint(self._sorted_types.index(descriptor))
        indexes: list[int] = []
        while descriptor:
            parent = descriptor.containing_type
            indexes.insert(0, list(parent.nested_types if parent else self._top_level_types).index(descriptor))
            descriptor = parent
        numbers = [0] if indexes == [0] else [len(indexes), *indexes]
        return b"".join(_encode_varint(number * 2) for number in numbers)

    def _read_message_type(self, stream: BytesIO) -> Any:
        if self._is_glue:
            return self._sorted_types[_read_varint(stream)]
        # A count and that many indexes, as zigzag varints. A count of 0 stands for the first type.
        indexes = [_read_varint(stream) // 2 for _ in range(_read_varint(stream) // 2)] or [0]
        descriptor = self._top_level_types[indexes[0]]
        for index in indexes[1:]:
            descriptor = descriptor.nested_types[index]
        return descriptor


def _read_varint(stream: BytesIO) -> int:
    value = 0
    for shift in range(0, 35, 7):
        byte = stream.read(1)[0]
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("the varint exceeds 32 bits")


def _encode_varint(value: int) -> bytes:
    return bytes([value]) if value < 0x80 else bytes([value & 0x7F | 0x80]) + _encode_varint(value >> 7)


def _walk_types(descriptors: Any) -> Iterator[Any]:
    for descriptor in descriptors:
        yield descriptor
        yield from _walk_types(descriptor.nested_types)


def _compile_schema(definition: SchemaDefinition) -> Any:
    """Return the file descriptor of `definition`, in a descriptor pool of its own."""
    texts = _CONFLUENT_FILES | definition.references | {_ROOT_FILE_NAME: definition.text}
    with TemporaryDirectory(prefix="kinesis-vcr-") as directory:
        output_path = Path(directory, "output")
        arguments = ["protoc", *_write_inputs(texts, Path(directory)), "--include_imports", f"-o{output_path}"]
        arguments.append(f"-I{files('grpc_tools') / '_proto'}")
        arguments.append(f"-Igoogle/type={Path(money_pb2.__file__).parent}")
        if protoc.main([*arguments, _ROOT_FILE_NAME]):
            raise PayloadError("protoc cannot compile its Protobuf schema")
        compiled = descriptor_pb2.FileDescriptorSet.FromString(output_path.read_bytes())
    pool = descriptor_pool.DescriptorPool()
    for file in compiled.file:
        pool.Add(file)
    return pool.FindFileByName(_ROOT_FILE_NAME)


def _write_inputs(texts: Mapping[str, str], directory: Path) -> list[str]:
    """Write the schema `texts` to `directory`, and return the protoc arguments that make each importable by name."""
    arguments = []
    serialized_files = descriptor_pb2.FileDescriptorSet()
    for index, (name, text) in enumerate(texts.items()):
        # Some clients register a Base64 FileDescriptorProto, and some registries return it unchanged.
        if _BASE64.fullmatch(text):
            try:
                serialized_files.file.add().MergeFromString(base64.b64decode(text))
            except DecodeError, ValueError:
                raise PayloadError("its Protobuf schema is neither source text nor a file descriptor") from None
            serialized_files.file[-1].name = name
        else:
            path = directory / f"{index}.proto"  # `name` comes from the registry, so it is never used as a path
            path.write_text(text)
            arguments.append(f"-I{name}={path}")
    descriptor_set_path = directory / "descriptors"
    descriptor_set_path.write_bytes(serialized_files.SerializeToString())
    return [*arguments, f"--descriptor_set_in={descriptor_set_path}"]


def _convert_message(message: Any) -> Any:
    """Return `message` as values that msgspec encodes as JSON."""
    file_name = message.DESCRIPTOR.file.name
    if file_name in _CANONICAL_JSON_FILES:
        return json_format.MessageToDict(message)
    document = {}
    for name, has_presence, convert in _list_fields(message.DESCRIPTOR):
        if not has_presence or message.HasField(name):
            value = getattr(message, name)
            document[name] = convert(value) if convert else value
    return document["value"] if file_name == "google/protobuf/wrappers.proto" else document


@cache
def _list_fields(descriptor: Any) -> list[tuple[str, bool, _Converter | None]]:
    """Return for each field its name, whether it can be unset, and the converter that its value needs, if any."""
    return [(field.name, field.has_presence, _create_field_converter(field)) for field in descriptor.fields]


def _create_field_converter(field: Any) -> _Converter | None:
    if field.message_type and field.message_type.GetOptions().map_entry:
        convert_value = _create_value_converter(field.message_type.fields_by_name["value"]) or (lambda value: value)
        return lambda entries: {_format_map_key(key): convert_value(entries[key]) for key in sorted(entries)}
    convert = _create_value_converter(field)
    if not field.is_repeated:
        return convert
    return (lambda values: [convert(value) for value in values]) if convert else list


def _create_value_converter(field: Any) -> _Converter | None:
    if field.message_type:
        return _convert_message
    if field.enum_type:
        names = {value.number: value.name for value in reversed(field.enum_type.values)}
        return lambda number: names.get(number, number)
    if field.type == FieldDescriptor.TYPE_FLOAT:
        return lambda value: float(str(np.float32(value)))  # 19.99, not 19.989999771118164
    return None


def _format_map_key(key: str | int | bool) -> str:
    return key if isinstance(key, str) else str(key).lower()
