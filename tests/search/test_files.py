"""The inputs of `put`, as services write them and as people save them."""

import base64
import gzip
import json
import random
import zipfile
from compression import zstd
from io import BytesIO

import pytest

from kinesis_vcr.kinesis import kpl
from kinesis_vcr.model.position import Position
from kinesis_vcr.sources import files, input_files
from kinesis_vcr.sources.files import open_files
from kinesis_vcr.sources.input_files import InputError

LINES = [
    {"partition_key": "José", "payload": {"id": 8841, "note": "é ] , {"}},
    {"partition_key": None, "arrival_time": "2026-03-01T12:00:00.005Z", "data": "/wA="},
    {"partition_key": 42, "payload": "text"},
]
RECORDS = [("José", '{"id":8841,"note":"é ] , {"}'.encode()), (None, b"\xff\0"), ("42", b"text")]


def format_lines(**options):
    return "".join(json.dumps(line, ensure_ascii=False, **options) + "\n" for line in LINES)


def compress_zip(content):
    buffer = BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("member", content)
    return buffer.getvalue()


def list_records(source):
    return [(row["partition_key"], row["data"]) for batch in source.read_batches() for row in batch.rows.to_pylist()]


@pytest.fixture
def read_file(tmp_path):
    def read_records(content, **options):
        path = tmp_path / "input"
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        with open_files([str(path)], **options) as source:
            return list_records(source)

    return read_records


VARIANTS = {
    "clean": format_lines(),
    "byte order mark": format_lines().encode("utf-8-sig"),
    "UTF-16": format_lines().encode("utf-16"),
    "CRLF and blank lines": "\r\n" + format_lines().replace("\n", "\r\n \r\n"),
    "no final line feed": format_lines().rstrip(),
    "pretty-printed": format_lines(indent=2),
    "array": json.dumps(LINES, ensure_ascii=False, indent=2),
    "gzip twice": gzip.compress(gzip.compress(format_lines().encode())),
    "zstd": zstd.compress(format_lines().encode()),
    "zip": compress_zip(format_lines()),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_file_as_people_save_it_gives_the_same_records(read_file, variant):
    assert read_file(VARIANTS[variant]) == RECORDS


def test_lambda_events_and_get_records_output_are_deaggregated(read_file):
    aggregate = kpl.pack_aggregate([kpl.UserRecord("inner-1", b"one"), kpl.UserRecord("inner-2", b"two")])
    pairs = [("plain", base64.b64encode(b"zero").decode()), ("a", base64.b64encode(aggregate).decode())]
    event_records = [{"partitionKey": key, "data": data, "approximateArrivalTimestamp": 1.7e9} for key, data in pairs]
    event = json.dumps({"Records": [{"kinesis": record, "eventID": "shardId-0:1"} for record in event_records]})
    failure = json.dumps({"KinesisBatchInfo": {"batchSize": 2}, "payload": event})
    time = "2026-03-01T13:00:00.005000+01:00"
    records = [{"PartitionKey": key, "Data": data, "ApproximateArrivalTimestamp": time} for key, data in pairs]

    for document in (event, failure, json.dumps({"Records": records, "MillisBehindLatest": 0}, indent=4)):
        assert read_file(document) == [("plain", b"zero"), ("inner-1", b"one"), ("inner-2", b"two")]


def test_json_values_are_split_byte_for_byte_at_any_block_size(read_file, monkeypatch):
    generator = random.Random(15)
    samples = [b'{"a": "}{\\"", "n": 1.10}', b"[1,\n 2]", '"é😀"'.encode(), b'{"long":"%s"}' % (b"x" * 300)]
    for block_bytes in (7, 64, 101, 4096):
        monkeypatch.setattr(input_files, "_READ_BYTES", block_bytes)
        values = generator.choices([*samples, b"-123456.789e10"], k=200)
        delimiters = [b"\n" if value[-1:].isdigit() else generator.choice([b"", b"\r\n"]) for value in values]
        content = b"".join(map(bytes.__add__, values, delimiters, strict=True))

        assert read_file(content, input_format="json") == [(None, value) for value in values]
        with pytest.raises(InputError, match=f"line {content.count(b'\n') + 1}: invalid JSON"):
            read_file(content + b' {"a": nope}' + content, input_format="json")


def test_each_line_is_a_record(read_file):
    content = b"\xef\xbb\xbffirst\r\n\r\n  second \xff\n \nlast"

    assert read_file(content, input_format="lines") == [(None, b"first"), (None, b"  second \xff"), (None, b"last")]


@pytest.mark.parametrize("key_field", ["order.id", "payload.order.id", ".order.id", "$.order.id"])
def test_the_key_can_come_from_the_payload(read_file, key_field):
    content = '{"order": {"id": 12345678901234567890}}\n{"order": {"id": "Jos\\u00e9"}}'

    assert [key for key, _ in read_file(content, input_format="json", key_field=key_field)] == [
        "12345678901234567890",
        "José",
    ]


@pytest.mark.parametrize(
    ("line", "options", "message"),
    [
        ('{"partition_key": "a", "data": "aGk="', {}, "invalid JSON"),
        ('{"partition_key": "a", "data": "not Base64"}', {}, "the data is not Base64"),
        ('{"partition_key": "a", "data": "aGk=", "payload": 1}', {}, "a record needs either"),
        ('{"type": "charged"}', {}, "a record needs either.*--format json"),
        ('{"type": "charged", "payload": {}}', {}, ".*unknown field 'type'"),
        ('{"partitionKey": "a", "payload": {}}', {}, ".*unknown field 'partitionKey'"),
        ('{"partition_key": "", "payload": {}}', {}, "the partition key has 0 characters"),
        ('{"payload": {}, "encoding": "brotli"}', {}, "the encoding 'brotli' is unknown"),
        ('{"payload": {}, "encoding": "confluent:1+avro"}', {}, ".*pass --registry"),
        ('{"KinesisBatchInfo": {}}', {}, ".*play --lambda-failure"),
        ('{"Records": [{"s3": {}}]}', {}, ".*neither"),
        (b'{"payload": "Jos\xe9"}', {}, "the text is not UTF-8"),
        ('{"payload": {"id": null}}', {"key_field": "id"}, "the payload has no JSON string or number"),
    ],
)
def test_an_invalid_record_is_named_by_file_and_line(read_file, line, options, message):
    valid_line = b'{"payload": {"id": 1}}\n'
    content = valid_line + b"\n" + (line.encode() if isinstance(line, str) else line) + b"\n" + valid_line

    with pytest.raises(InputError, match=f"input, line 3: {message}.*Nothing was sent"):
        read_file(content, **options)


@pytest.mark.parametrize("compress", [gzip.compress, zstd.compress, compress_zip])
def test_a_truncated_compressed_file_is_refused(read_file, compress):
    with pytest.raises(InputError, match=r"Cannot read .*input"):
        read_file(compress(format_lines().encode())[:-4])


@pytest.mark.parametrize(
    "encoded",
    [
        "/wYAAHNOYVBwWQAeAADSkU4B3AEoeyJpZCI6ODg0MX3+CwD+CwD+CwBCCwA=",
        "glNOQVBQWQAAAAABAAAAAQAAABSAASh7ImlkIjo4ODQxff4LANILAAAAABNcKDg0MX17ImlkIjo4/gsAQgsA",
        "AAAAgAAAABSAASh7ImlkIjo4ODQxff4LANILAAAAAFwAAAATXCg4NDF9eyJpZCI6OP4LAEILAA==",
    ],
    ids=["framing format by python-snappy", "snappy-java format by kafka-python", "Hadoop format by python-snappy"],
)
def test_each_snappy_format_is_read_and_refused_when_truncated(read_file, encoded):
    content = base64.b64decode(encoded)

    assert read_file(content, input_format="json") == [(None, b'{"id":8841}')] * 20
    with pytest.raises(InputError, match="the Snappy data is truncated"):
        read_file(content[:-1], input_format="json")
    if b"sNaPpY" in content:  # the other formats have no checksum
        with pytest.raises(InputError, match="fails its checksum"):
            read_file(content.replace(b"8841", b"8842"), input_format="json")


def test_an_s3_prefix_is_read_in_key_order(aws, make_bucket):
    bucket, s3 = make_bucket(), aws.create_client("s3")
    objects = {
        "backup/2026/03/01/13/b": b"[3]",
        "backup/2026/03/01/12/a": gzip.compress(b"[1][2]"),
        "backup-2/c": b"[4]",
    }
    for key, content in objects.items():
        s3.put_object(Bucket=bucket, Key=key, Body=content)

    with open_files([f"s3://{bucket}/backup", f"s3://{bucket}/backup-2/c"], input_format="json") as source:
        assert [data for _, data in list_records(source)] == [b"[1]", b"[2]", b"[3]", b"[4]"]
    with pytest.raises(InputError, match="neither an object nor a prefix"), open_files([f"s3://{bucket}/back"]):
        pass


def test_a_source_continues_after_any_position(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_BATCH_ROWS", 3)
    (tmp_path / "b").write_text("5\n6\n7\n")
    (tmp_path / "a").write_text("1\n2\n3\n4\n")
    (tmp_path / ".hidden").write_text("0\n")

    with open_files([str(tmp_path)], input_format="lines") as source:
        for count in range(8):
            for after in (Position(str(count)), Position(str(count + 1), -1)):
                rest = source.select_shard(files.SHARD_ID, after)
                assert [int(data) for _, data in list_records(rest)] == list(range(count + 1, 8))
