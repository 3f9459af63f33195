"""`verify --against-stream`, on archives that a faulty recorder could have written."""

import json
from random import Random

import numpy as np
import pyarrow as pa
import pytest

from kinesis_vcr.analysis.stream_comparison import verify_against_stream
from kinesis_vcr.archive.format.erasure_record import encode_erasure
from kinesis_vcr.archive.selection import select
from kinesis_vcr.kinesis import kpl
from kinesis_vcr.model.batch import get_position
from kinesis_vcr.model.timestamps import get_now_ms
from kinesis_vcr.model.window import ALL_TIME, Window
from kinesis_vcr.runtime.aws import Aws
from kinesis_vcr.runtime.errors import VcrError
from kinesis_vcr.sources.live_source import open_live_source
from tests.support.archives import ArchiveBuilder, make_shard_id
from tests.support.commands import run


@pytest.fixture
def stream_rows(fake_aws):
    """The 150 user records of a one-shard stream. Every fourth Kinesis record is an aggregate of three."""
    fake_aws.create_stream("orders", age_hours=0.5)
    start_ms = get_now_ms() - 600_000
    aggregate = kpl.pack_aggregate([kpl.UserRecord(f"inner-{n}", b"part") for n in range(3)])
    fake_aws.load_records("orders", [("key", b"data" if n % 4 else aggregate, start_ms + n) for n in range(100)])
    fake_aws.configure(records_per_page=40)
    with open_live_source(Aws(), "orders", Window(start_ms, start_ms + 1000)) as source:
        return pa.concat_tables(batch.rows for batch in source.read_batches())


def write_archive(directory, rows, *, through_ms, chunk_rows=7):
    with open_live_source(Aws(), "orders", ALL_TIME) as source:
        builder = ArchiveBuilder(directory, began_at=source.summary.created_at_ms)
    shard = builder.open_shard()
    for offset in range(0, len(rows), chunk_rows):
        shard.write_rows(rows.slice(offset, chunk_rows))
    if through_ms:
        shard.writer.write_watermark(through_ms)
    return builder


def list_positions(rows):
    return [get_position(rows, index) for index in range(len(rows))]


@pytest.mark.parametrize("loss_rate", [0, 0.3, 1])
def test_exactly_the_dropped_records_are_listed(stream_rows, tmp_path, loss_rate):
    random = Random(1)
    is_dropped = np.array([random.random() < loss_rate for _ in range(len(stream_rows))])
    builder = write_archive(tmp_path, stream_rows.filter(~is_dropped), through_ms=get_now_ms() - 5000)

    comparison = verify_against_stream(select(builder.archive, ALL_TIME))

    missing = [position for batch in comparison.missing for position in list_positions(batch.rows)]
    assert missing == list_positions(stream_rows.filter(is_dropped))
    assert (comparison.record_count, bool(comparison.problems)) == (150, loss_rate > 0)


def test_records_that_are_not_archived_yet_are_not_missing(stream_rows, tmp_path):
    builder = write_archive(tmp_path, stream_rows[:60], through_ms=stream_rows["arrival_time"][60].value)

    comparison = verify_against_stream(select(builder.archive, ALL_TIME))

    assert (comparison.record_count, comparison.problems) == (60, ())


def test_erased_records_are_not_missing(stream_rows, tmp_path):
    builder = write_archive(tmp_path, stream_rows, through_ms=get_now_ms() - 5000)
    archive, erased_rows = builder.archive, stream_rows[10:20]
    day = erased_rows["arrival_time"][0].as_py().date()
    erasure = encode_erasure(make_shard_id(0), day, erased_rows.select(["sequence_number", "sub_sequence_number"]))
    archive.store.create(erasure.get_key(archive.layout, get_now_ms()), erasure.content)

    assert verify_against_stream(select(archive, ALL_TIME)).problems == ()


def test_the_command_exits_3_for_a_changed_payload_that_verify_alone_accepts(stream_rows, tmp_path):
    payloads = stream_rows["data"].to_pylist()
    payloads[4] = "ZGF0ZQ=="
    rows = stream_rows.set_column(stream_rows.num_columns - 1, "data", pa.array(payloads))
    builder = write_archive(tmp_path, rows, through_ms=get_now_ms() - 5000)

    run("kinesis-vcr", "verify", "--read-data", *builder.flags)
    result = run("kinesis-vcr", "verify", "--against-stream", "--read-data", "--json", *builder.flags, status=3)

    document = json.loads(result.stdout)
    assert not document["ok"]
    assert [(record["shard_id"], record["sequence_number"]) for record in document["against_stream"]["missing"]] == [
        (make_shard_id(0), rows["sequence_number"][4].as_py())
    ]


def test_an_archive_of_an_earlier_stream_is_refused(fake_aws, tmp_path):
    fake_aws.create_stream("orders")
    builder = ArchiveBuilder(tmp_path)
    builder.open_shard()

    with pytest.raises(VcrError, match="earlier stream"):
        verify_against_stream(select(builder.archive, ALL_TIME))
