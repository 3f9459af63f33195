"""Decoding and encoding of payloads from third-party serializers."""

import gzip
import json
import zlib
from compression import zstd
from datetime import UTC, date, datetime
from decimal import Decimal
from io import BytesIO
from uuid import UUID, uuid4

import fastavro
import pytest
from confluent_kafka.schema_registry import SchemaRegistryClient
from confluent_kafka.schema_registry.avro import AvroSerializer
from confluent_kafka.schema_registry.protobuf import ProtobufSerializer
from confluent_kafka.serialization import MessageField, SerializationContext
from google.protobuf import descriptor_pb2, descriptor_pool, json_format, message_factory
from grpc_tools import protoc

from kinesis_vcr.model.findings import DamageError
from kinesis_vcr.payloads import compression
from kinesis_vcr.payloads.registries import Registries, RegistryError
from kinesis_vcr.runtime.aws import Aws
from kinesis_vcr.search.printing import PrintOptions, format_records
from kinesis_vcr.search.scan import Scan
from kinesis_vcr.sources.files import open_files
from kinesis_vcr.sources.input_files import InputError
from tests.search.sources import build_archive, format_output, list_payloads, parse_lines, select_source
from tests.support.schema_payloads import frame_glue, frame_number

ADDRESS_SCHEMA = {"type": "record", "name": "shop.Address", "fields": [{"name": "city", "type": "string"}]}
AVRO_FIELDS = {
    "id": "long",
    "total": {"type": "bytes", "logicalType": "decimal", "precision": 30, "scale": 2},
    "weight": "float",
    "note": ["null", "string"],
    "placed": {"type": "long", "logicalType": "timestamp-millis"},
    "due": ["null", {"type": "int", "logicalType": "date"}],
    "token": {"type": "string", "logicalType": "uuid"},
    "signature": "bytes",
    "state": {"type": "enum", "name": "State", "symbols": ["NEW", "CHARGED"]},
    "addresses": {"type": "array", "items": ADDRESS_SCHEMA},
    "billing": ["null", "shop.Address"],
    "counts": {"type": "map", "values": "double"},
}
AVRO_SCHEMA = {"type": "record", "name": "Order", "fields": [{"name": n, "type": t} for n, t in AVRO_FIELDS.items()]}
AVRO_ORDER = {
    "id": 2**53 + 1,
    "total": Decimal("12345678901234567890.10"),
    "weight": 19.99,
    "note": "José",
    "placed": datetime(2026, 3, 1, 12, 0, 0, 123000, UTC),
    "due": date(2026, 3, 9),
    "token": UUID(int=7),
    "signature": b"\xff\0",
    "state": "CHARGED",
    "addresses": [{"city": "Oslo"}],
    "billing": {"city": "Bergen"},
    "counts": {"a": 0.5},
}
AVRO_AS_JSON = AVRO_ORDER | {
    "weight": Decimal("19.99"),
    "placed": "2026-03-01T12:00:00.123000Z",
    "due": "2026-03-09",
    "token": str(UUID(int=7)),
    "signature": "/wA=",
}

COMMON_PROTO = 'syntax = "proto3"; package shop; message Address { string city = 1; }'
ORDER_PROTO = """syntax = "proto3"; package shop;
import "shop/common.proto"; import "google/protobuf/timestamp.proto"; import "google/protobuf/wrappers.proto";
message Unused {}
message Events {
  message Order {
    enum State { NEW = 0; CHARGED = 1; }
    int64 order_id = 1; int32 retry_count = 2; float weight = 3; State state = 4; repeated Address addresses = 5;
    map<int32, string> notes = 6; optional string coupon = 7; bytes signature = 8;
    google.protobuf.Timestamp placed = 9; google.protobuf.Int64Value total = 10;
  }
}"""
PROTOBUF_AS_JSON = {
    "order_id": 2**53 + 1,
    "retry_count": 0,
    "weight": Decimal("19.99"),
    "state": "CHARGED",
    "addresses": [{"city": "Oslo"}],
    "notes": {"3": "José"},
    "signature": "/wA=",
    "placed": "2026-03-01T12:00:00.123Z",
    "total": 5,
}


def serialize(serializer, value):
    return serializer(value, SerializationContext(f"orders-{uuid4().hex}", MessageField.VALUE))


def create_client(registry):
    return SchemaRegistryClient({"url": registry.url})


def encode_avro(schema, datum):
    stream = BytesIO()
    fastavro.schemaless_writer(stream, schema, datum)
    return stream.getvalue()


@pytest.fixture(scope="module")
def protobuf_order(tmp_path_factory):
    directory = tmp_path_factory.mktemp("proto")
    (directory / "shop").mkdir()
    (directory / "shop/common.proto").write_text(COMMON_PROTO)
    (directory / "order.proto").write_text(ORDER_PROTO)
    includes = [f"-I{directory}", f"-I{protoc._get_resource_file_name('grpc_tools', '_proto')}"]
    assert protoc.main(["protoc", *includes, "--include_imports", f"-o{directory}/set", "order.proto"]) == 0
    pool = descriptor_pool.DescriptorPool()
    for file in descriptor_pb2.FileDescriptorSet.FromString((directory / "set").read_bytes()).file:
        pool.Add(file)
    order_class = message_factory.GetMessageClass(pool.FindMessageTypeByName("shop.Events.Order"))
    document = json.dumps(PROTOBUF_AS_JSON, default=float).replace("/wA=", "_wA=")
    return json_format.Parse(document, order_class())


def read_file_payloads(path, content, registries=None):
    path.write_bytes(content)
    with open_files([str(path)], registries=registries) as source:
        return list_payloads(source)


def assert_round_trip(directory, payload, registries, expected, condition):
    """Check that `payload` prints as `expected`, matches `condition`, and is encoded again to the same bytes."""
    builder = build_archive(directory / "archive", [payload, "{}"])

    output = format_output(select_source(builder, where=condition, registries=registries), decode=True)

    assert [line["payload"] for line in parse_lines(output)] == [expected]
    assert read_file_payloads(directory / "lines.jsonl", output, registries) == [payload]


def test_avro_from_the_confluent_serializer(tmp_path, registry):
    payload = serialize(AvroSerializer(create_client(registry), json.dumps(AVRO_SCHEMA)), AVRO_ORDER)
    condition = f"payload.id = {2**53 + 1} and payload.weight = 19.99 and payload.billing.city = 'Bergen'"

    assert_round_trip(tmp_path, payload, Registries(registry.url), AVRO_AS_JSON, condition)


def test_avro_with_a_schema_reference(tmp_path, registry):
    registry.register("address", {"schema": json.dumps(ADDRESS_SCHEMA)})
    schema = {"type": "record", "name": "Parcel", "fields": [{"name": "to", "type": "shop.Address"}]}
    references = [{"name": "shop.Address", "subject": "address", "version": 1}]
    schema_id = registry.register("parcel", {"schema": json.dumps(schema), "references": references})
    payload = frame_number(schema_id, encode_avro(ADDRESS_SCHEMA, {"city": "Oslo"}))

    assert_round_trip(tmp_path, payload, Registries(registry.url), {"to": {"city": "Oslo"}}, "payload.to.city = 'Oslo'")


def test_protobuf_from_the_confluent_serializer(tmp_path, registry, protobuf_order):
    payload = serialize(ProtobufSerializer(type(protobuf_order), create_client(registry)), protobuf_order)
    condition = f"payload.order_id = {2**53 + 1} and payload.retry_count = 0 and payload.weight = 19.99"

    assert_round_trip(tmp_path, payload, Registries(registry.url), PROTOBUF_AS_JSON, condition)


def test_protobuf_whose_schema_is_source_text(tmp_path, registry, protobuf_order):
    registry.register("shop/common.proto", {"schemaType": "PROTOBUF", "schema": COMMON_PROTO})
    references = [{"name": "shop/common.proto", "subject": "shop/common.proto", "version": 1}]
    text = ORDER_PROTO + 'import "confluent/type/decimal.proto"; import "confluent/meta.proto";'
    text += 'import "google/type/date.proto";'
    schema_id = registry.register("order", {"schemaType": "PROTOBUF", "schema": text, "references": references})
    payload = frame_number(schema_id, b"\4\2\0" + protobuf_order.SerializeToString())

    assert_round_trip(tmp_path, payload, Registries(registry.url), PROTOBUF_AS_JSON, "payload.total = 5")


@pytest.mark.parametrize("data_format", ["AVRO", "PROTOBUF", "JSON"])
def test_glue_formats(tmp_path, registry, data_format):
    schema, body = {
        "AVRO": (json.dumps(ADDRESS_SCHEMA), b"\x08Oslo"),
        # Sorted by name, Address is the second of the three types.
        "PROTOBUF": (f"{COMMON_PROTO} message Zone {{}} message Account {{}}", b"\1\x0a\4Oslo"),
        "JSON": ("{}", b'{"city":"Oslo"}'),
    }[data_format]
    version_id = registry.register_in_glue(data_format, schema)
    registries = Registries(glue=Aws(endpoint_url=registry.url))

    assert_round_trip(tmp_path, frame_glue(version_id, body), registries, {"city": "Oslo"}, "payload.city = 'Oslo'")

    builder = build_archive(tmp_path / "zlib", [frame_glue(version_id, zlib.compress(body), compression=5)])
    output = format_output(select_source(builder, grep="Oslo", registries=registries), decode=True)
    (encoded,) = read_file_payloads(tmp_path / "lines.jsonl", output, registries)
    assert (encoded[:18], zlib.decompress(encoded[18:])) == (frame_glue(version_id, b"", compression=5), body)


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (('"state"', '"stat"'), "payload.stat is not in the Avro schema"),
        (('"CHARGED"', '"PAID"'), "payload.state is not of the Avro type enum"),
        (('"Bergen"', "5"), "payload.billing.city is not of the Avro type string"),
        (('"weight":19.99,', ""), "payload.weight is missing"),
        (("7890.10", "7890.105"), "payload.total is not of the Avro type decimal"),
    ],
)
def test_an_edit_that_violates_the_schema_is_refused(tmp_path, registry, edit, message):
    registries = Registries(registry.url)
    payload = serialize(AvroSerializer(create_client(registry), json.dumps(AVRO_SCHEMA)), AVRO_ORDER)
    output = format_output(select_source(build_archive(tmp_path, [payload]), registries=registries), decode=True)

    with pytest.raises(InputError, match=f"line 1: .*{message}"):
        read_file_payloads(tmp_path / "lines.jsonl", output.decode().replace(*edit).encode(), registries)


def test_compressed_payloads_are_searched_and_compressed_again(tmp_path):
    logs = b'{"messageType":"DATA_MESSAGE","logEvents":[{"message":"{\\"order\\":8841}"}]}'
    payloads = [gzip.compress(logs), zstd.compress(logs), gzip.compress(logs[:9]) + gzip.compress(logs[9:])]
    builder = build_archive(tmp_path, [*payloads, gzip.compress(b"other")])

    output = format_output(select_source(builder, grep='"order":8841'), decode=True)

    assert [line["payload"] for line in parse_lines(output)] == [json.loads(logs)] * 3
    first, second, _ = read_file_payloads(tmp_path / "lines.jsonl", output)
    assert gzip.decompress(first) == zstd.decompress(second) == logs


def test_json_and_text_survive_a_round_trip(tmp_path):
    payloads = [b'{"n":0.12345678901234567890123,"m":1.10,"e":1E400}', b'{"a":1}\n', b'"quoted"', b"12", b"null"]
    payloads += [b"", b"text\n", b"{broken", "é\x1b[2J\x9b\u202e".encode(), b"\xff\xfe", b"\x08\x01"]

    output = format_output(select_source(build_archive(tmp_path, payloads)), decode=True)

    assert b'"payload":' + payloads[0] in output
    assert output.decode().replace("\n", "").isprintable()
    assert ["data" in line for line in parse_lines(output)] == [False] * 9 + [True] * 2
    assert read_file_payloads(tmp_path / "lines.jsonl", output) == payloads


def test_raw_output_is_escaped_only_for_a_terminal(tmp_path):
    source = select_source(build_archive(tmp_path, ["é\x1b[2J\r".encode() + b"\x9b", gzip.compress(b"zipped")]))

    assert format_output(source, raw=True, decode=True) == "é\x1b[2J\r".encode() + b"\x9b\nzipped\n"
    assert (
        format_output(source, raw=True, decode=True, for_terminal=True).decode() == "é\\u001b[2J\\u000d\\x9b\nzipped\n"
    )


@pytest.mark.parametrize(
    ("payload", "reason"),
    [
        (gzip.compress(b"8841")[:-3], "the gzip data is truncated"),
        (b"\x28\xb5\x2f\xfd" + b"\xff" * 30, "the zstd data is corrupt"),
        (zstd.compress(bytes(2**20 + 1)), "expands past the limit of 1 MiB"),
        (frame_number(999_999, b"\x92\x8a\1"), "the registry has no schema 999999"),
        (frame_glue(body=b"\x92\x8a\1"), "pass --glue"),
    ],
    ids=["truncated", "corrupt", "too large", "unknown schema", "no registry"],
)
def test_an_undecodable_payload_is_printed_but_fails_a_search(tmp_path, monkeypatch, registry, payload, reason):
    monkeypatch.setattr(compression, "MAX_DECOMPRESSED_BYTES", 2**20)
    builder = build_archive(tmp_path, ["8841", payload, payload])
    registries = Registries(registry.url)
    scan = Scan(select_source(builder, registries=registries))

    lines = parse_lines(b"".join(map(bytes, format_records(scan, PrintOptions(decode=True)))))

    assert ["data" in line for line in lines] == [False, True, True]
    (warning,) = scan.list_warnings()
    assert warning.startswith("2 records could not be decoded")
    with pytest.raises(DamageError, match=f"The search is incomplete.*{reason}"):
        list_payloads(select_source(builder, grep="8841", registries=registries))


def test_data_that_does_not_match_its_schema_fails_a_search(tmp_path, registry):
    schema_id = registry.register("address", {"schema": json.dumps(ADDRESS_SCHEMA)})
    builder = build_archive(tmp_path, [frame_number(schema_id, b"\x08Oslo and more")])

    with pytest.raises(DamageError, match="does not match its Avro schema"):
        list_payloads(select_source(builder, where="payload.city = 'Oslo'", registries=Registries(registry.url)))


@pytest.mark.parametrize(("url", "message"), [("http://127.0.0.1:1", "Cannot reach"), ("{}/wrong", "Check the path")])
def test_a_registry_that_fails_stops_a_search(tmp_path, registry, url, message):
    builder = build_archive(tmp_path, [frame_number(1)])
    source = select_source(builder, where="payload.id = 1", registries=Registries(url.format(registry.url)))

    with pytest.raises(RegistryError, match=message):
        list_payloads(source, on_damage=lambda finding: None)
