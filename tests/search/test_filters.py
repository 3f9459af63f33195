"""The filters other than --where, their combination, and the order and limits of output."""

import json
import pickle
import random
import re

import pytest

from kinesis_vcr.archive.archive import Archive
from kinesis_vcr.kinesis.stream_identifier import StreamIdentifier
from kinesis_vcr.model.position import Position
from kinesis_vcr.model.timestamps import format_time, get_now_ms
from kinesis_vcr.model.window import ALL_TIME
from kinesis_vcr.runtime.aws import Aws
from kinesis_vcr.runtime.errors import UsageError, VcrError
from kinesis_vcr.sources.filtered import open_filtered_stream, select_archive_source
from kinesis_vcr.sources.filters import RecordFilter
from kinesis_vcr.sources.lambda_failure import parse_lambda_failure
from kinesis_vcr.storage.filesystem import FilesystemStore
from tests.search.sources import build_archive, format_output, list_payloads, parse_lines, select_source
from tests.support.archives import (
    JAVA_ARCHIVE,
    T0,
    ArchiveBuilder,
    list_chunk_files,
    make_sequence_number,
    make_shard_id,
)
from tests.support.schema_payloads import GLUE_ID, frame_glue, frame_number


@pytest.fixture
def numbered_archive(tmp_path):
    """Two shards of 5 chunks, a minute apart. Record n of shard s, counted from 1, has the payload `s-n`."""
    builder = ArchiveBuilder(tmp_path)
    for number in range(2):
        shard = builder.open_shard(number, of=2)
        for first in range(1, 51, 10):
            shard.write([("key", b"%d-%d" % (number, n), T0 + n * 6000) for n in range(first, first + 10)])
    return builder


def build_failure_document(first, last, stream="orders"):
    batch_info = {
        "shardId": make_shard_id(1),
        "startSequenceNumber": make_sequence_number(1, first),
        "endSequenceNumber": make_sequence_number(1, last),
        "approximateArrivalOfFirstRecord": format_time(T0 + first * 6000),
        "approximateArrivalOfLastRecord": format_time(T0 + last * 6000),
        "batchSize": last - first + 1,
        "streamArn": f"arn:aws:kinesis:us-east-1:123456789012:stream/{stream}",
    }
    return json.dumps({"requestContext": {"condition": "RetryAttemptsExhausted"}, "KinesisBatchInfo": batch_info})


@pytest.mark.parametrize(
    ("pattern", "payload"),
    [
        ("José", json.dumps({"name": "José"})),
        ('"name": "José 😀"', json.dumps({"name": "José 😀"})),
        ("^error: timeout$", "first line\nerror: timeout\n"),
        ("(?i)JOSÉ", "josé"),
        ("/orders/8841", '{"url":"\\/orders\\/8841"}'),
        ("a<b&c", '{"html":"a\\u003cb\\u0026c"}'),
        ("8841", '{"id":"\\u0038841"}'),
        (r"\btimeout\b", json.dumps({"trace": "line\ntimeout"})),
        (r"C:\\temp", json.dumps({"path": "C:\\temp"})),
        ("8841", b"\xff\xfe8841\x80"),
    ],
)
def test_grep_finds_text_however_it_is_escaped(tmp_path, pattern, payload):
    builder = build_archive(tmp_path, ["other \\x", payload, '{"other":"\\u00e9"}'])

    assert len(list_payloads(select_source(builder, grep=pattern))) == 1


def test_schema_selects_by_header(tmp_path):
    payloads = [frame_number(41), frame_number(42), frame_glue(), frame_glue(compression=5), b"41"]
    source = select_source(build_archive(tmp_path, payloads), schema_ids=[41, GLUE_ID.upper()])

    assert list_payloads(source) == [payloads[0], payloads[2], payloads[3]]


def test_a_sample_has_whole_keys_and_contains_every_smaller_sample(tmp_path):
    builder = ArchiveBuilder(tmp_path)
    shard = builder.open_shard()
    for repeat in range(2):
        shard.write([(f"key-{n}", b"%d" % n, T0 + repeat) for n in range(4000 - 2000 * repeat)])

    small, large = (list(map(int, list_payloads(select_source(builder, sample=share)))) for share in (0.05, 0.5))

    assert 150 < len(set(small)) < 250
    assert all(small.count(n) == (2 if n < 2000 else 1) for n in small)
    assert set(small) < set(large)


def test_combined_filters_agree_with_a_model_in_every_way_of_reading(tmp_path):
    generator = random.Random(15)
    builder, records = ArchiveBuilder(tmp_path), []
    for number in range(3):
        shard = builder.open_shard(number, of=3)
        for chunk_index in range(4):
            rows = [(f"key-{generator.randrange(6)}", len(records) + n, generator.randrange(10)) for n in range(40)]
            shard.write([(key, b'{"id":%d,"total":%d}' % (n, total), T0 + chunk_index) for key, n, total in rows])
            records += [(number, *row) for row in rows]

    for _ in range(12):
        keys = generator.sample([f"key-{n}" for n in range(6)], generator.choice([0, 3]))
        shard_numbers = generator.sample(range(3), generator.choice([0, 2]))
        digit, minimum = str(generator.randrange(10)), generator.randrange(8)
        conditions = {"keys": keys, "shard_ids": shard_numbers, "grep": f'"id":\\d*{digit}'}
        where = [f"payload.total >= {minimum}", "partition_key != 'key-0'"]
        source = select_source(builder, where=where, **conditions)
        expected = [
            n
            for number, key, n, total in records
            if (not keys or key in keys) and (not shard_numbers or number in shard_numbers)
            if digit in str(n) and total >= minimum and key != "key-0"
        ]

        parts = [pickle.loads(pickle.dumps(part)) for part in source.split(5)]
        for sources in ([source], parts, [source.select_shard(shard.shard_id) for shard in source.shards]):
            assert sorted(json.loads(payload)["id"] for s in sources for payload in list_payloads(s)) == expected


def test_a_condition_on_the_index_fetches_no_other_chunk(numbered_archive, monkeypatch):
    read, read_keys = FilesystemStore.read, []
    monkeypatch.setattr(FilesystemStore, "read", lambda *arguments: read_keys.append(arguments[1]) or read(*arguments))
    source = select_source(numbered_archive, where=f"sequence_number = {make_sequence_number(1, 25)}")

    assert list_payloads(source) == [b"1-25"]
    assert len([key for key in read_keys if re.match(r"orders/\d{4}-", key)]) == 1


def test_a_filtered_legacy_batch_keeps_its_line_numbers():
    archive = Archive(str(JAVA_ARCHIVE), "src")

    def read_lines(record_filter):
        return {
            (batch.object_key, batch.first_line + index): data
            for batch in select_archive_source(archive, ALL_TIME, record_filter).read_batches()
            for index, data in enumerate(batch.rows["data"].to_pylist())
        }

    all_lines, sampled_lines = read_lines(RecordFilter()), read_lines(RecordFilter(sample=0.5))

    assert 10 < len(sampled_lines) < 47
    assert sampled_lines.items() < all_lines.items()


@pytest.mark.parametrize(("first", "last"), [(9, 22), (11, 11), (None, 3), (48, None)])
def test_a_sequence_range_needs_no_window_and_no_shard(numbered_archive, first, last):
    bounds = {"from_sequence": first, "to_sequence": last}
    source = select_source(
        numbered_archive, None, **{name: n and make_sequence_number(1, n) for name, n in bounds.items()}
    )

    assert list_payloads(source) == [b"1-%d" % n for n in range(first or 1, (last or 50) + 1)]
    assert not source.coverage.missing


@pytest.mark.parametrize(("first", "last", "has_gap"), [(1, 8, False), (41, 45, False), (15, 35, True), (25, 35, True)])
def test_only_a_gap_inside_a_sequence_range_counts(numbered_archive, tmp_path, first, last, has_gap):
    next(path for path in list_chunk_files(tmp_path / "orders") if make_sequence_number(1, 21) in path.name).unlink()
    failure = parse_lambda_failure(build_failure_document(first, last))

    assert select_source(numbered_archive, None, lambda_failure=failure).coverage.partial == has_gap


@pytest.mark.parametrize(
    "wrap",
    [
        lambda text: text,
        lambda text: json.dumps({"Messages": [{"Body": text}]}, indent=2),
        lambda text: json.dumps({"Records": [{"body": json.dumps({"Type": "Notification", "Message": text})}]}),
        lambda text: text.encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
    ],
    ids=["document", "SQS", "SNS through SQS", "byte order mark", "UTF-16"],
)
def test_a_lambda_failure_selects_its_batch(numbered_archive, wrap):
    failure = parse_lambda_failure(wrap(build_failure_document(9, 11)))

    assert list_payloads(select_source(numbered_archive, None, lambda_failure=failure)) == [b"1-9", b"1-10", b"1-11"]


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (build_failure_document(1, 2, "refunds"), "stream/refunds, and not from orders"),
        (build_failure_document(49, 52), "does not hold the whole batch"),
        (f"[{build_failure_document(1, 2)}, {build_failure_document(3, 4)}]", "describes 2 batches"),
        ("{}", "describes 0 batches"),
        ('{"KinesisBatchInfo": {}}', "invalid KinesisBatchInfo"),
    ],
    ids=["other stream", "not archived", "two batches", "no batch", "no fields"],
)
def test_a_lambda_failure_that_cannot_be_selected_is_an_error(numbered_archive, document, message):
    with pytest.raises(VcrError, match=message):
        select_source(numbered_archive, None, lambda_failure=parse_lambda_failure(document))


def test_filters_apply_to_the_stream_itself(fake_aws):
    fake_aws.create_stream("orders")
    fake_aws.load_records("orders", [("key", b'{"n":%d}' % n, get_now_ms() - 60_000 + n) for n in range(9)])

    def read_rows(window, **conditions):
        with open_filtered_stream(
            Aws(), StreamIdentifier.parse("orders"), window, RecordFilter(**conditions)
        ) as source:
            assert window or not source.coverage.partial
            return parse_lines(format_output(source, decode=True, sort_by_time=True))

    first, last = (line["sequence_number"] for line in read_rows(ALL_TIME, where="payload.n in (3, 6)"))
    lines = read_rows(None, from_sequence=first, to_sequence=last, grep="[^4]}")

    assert [line["payload"]["n"] for line in lines] == [3, 5, 6]


@pytest.mark.parametrize(
    ("conditions", "message"),
    [
        ({"grep": "("}, "not an RE2 regular expression"),
        ({"keys": [""]}, "--key is empty"),
        ({"schema_ids": "v1"}, "not a schema ID"),
        ({"sample": 1.5}, "out of range"),
        ({"from_sequence": "4.9e55"}, "not a sequence number"),
        ({"from_sequence": "10", "to_sequence": "9"}, "greater than"),
        ({"from_sequence": "1", "shard_ids": [0, 1]}, "Give one shard"),
        ({"from_sequence": "1"}, "Name the shard"),
    ],
)
def test_an_invalid_filter_is_refused(numbered_archive, conditions, message):
    with pytest.raises(UsageError, match=message):
        select_source(numbered_archive, **conditions)


def test_the_stored_form_of_a_filter_is_stable():
    record_filter = RecordFilter(shard_ids=["3"], keys=["b", "a"], from_sequence="07", grep="x", sample=0.07)

    assert record_filter.to_arguments() == {
        "--shard-ids": "shardId-000000000003",
        "--key": "['a', 'b']",
        "--grep": "['x']",
        "--from-sequence": "7",
        "--sample": "7%",
    }
    assert not RecordFilter()


def test_sorting_by_time_keeps_shard_order_and_lineage(tmp_path):
    generator = random.Random(15)
    builder, half = ArchiveBuilder(tmp_path), 2**127
    shards = [builder.open_shard(0, of=2), builder.open_shard(1, of=2)]
    shards.append(builder.open_shard(2, hash_range=(0, half - 1), parents=[0]))
    for shard, start_ms in zip(shards, (0, 500, 990), strict=True):
        for chunk_ms in range(start_ms, start_ms + 1000, 200):
            times_ms = [T0 + 20 + chunk_ms + 4 * n - generator.randrange(20) for n in range(50)]
            shard.write([("key", b"data", time_ms) for time_ms in times_ms])
    source = select_source(builder)

    lines = parse_lines(format_output(source, sort_by_time=True))

    shard_ids = [line["shard_id"] for line in lines]
    assert len(lines) == 750
    assert make_shard_id(0) not in shard_ids[shard_ids.index(make_shard_id(2)) :]
    latest_times, sort_times, positions = {}, [], {}
    for line in lines:
        lineage = line["shard_id"] == make_shard_id(1)
        latest_times[lineage] = max(latest_times.get(lineage, ""), line["arrival_time"])
        sort_times.append(latest_times[lineage])
        positions.setdefault(line["shard_id"], []).append(Position(line["sequence_number"]))
    assert sort_times == sorted(sort_times)
    assert all(shard_positions == sorted(shard_positions) for shard_positions in positions.values())
    assert parse_lines(format_output(source, sort_by_time=True, limit=7)) == lines[:7]


def test_a_limit_reads_no_further_chunk(numbered_archive, tmp_path):
    damaged = list_chunk_files(tmp_path / "orders")[1]
    damaged.write_bytes(damaged.read_bytes().swapcase())

    assert format_output(select_source(numbered_archive, shard_ids="0"), raw=True, limit=10).count(b"\n") == 10
