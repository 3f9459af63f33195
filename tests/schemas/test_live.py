import json

import pytest

from kinesis_vcr.kinesis.kpl import UserRecord, pack_aggregate
from kinesis_vcr.model.timestamps import get_now_ms
from tests.support.commands import run
from tests.support.schema_payloads import GLUE_ID, NO_SCHEMA, frame_glue, frame_number, get_counts


@pytest.fixture
def stream(fake_aws):
    fake_aws.create_stream("orders", shards=2)
    aggregate = pack_aggregate([UserRecord("inner", frame_glue()), UserRecord("inner", frame_glue(compression=5))])
    records = [(f"k{n}", payload) for n, payload in enumerate([frame_number(1)] * 5 + NO_SCHEMA)] + [
        ("inner", aggregate)
    ]
    fake_aws.load_records("orders", [(key, payload, get_now_ms() - 30_000) for key, payload in records])
    return fake_aws


def run_live(start, *arguments, **options):
    return run("kinesis-vcr", "schemas", start, "--live", "--source-stream", "orders", *arguments, **options)


def test_live_reads_the_stream_and_looks_inside_aggregates(stream, tmp_path):
    result = run_live("10m", "--json", "--path", tmp_path / "p.json", "--fail-if-seen", 2).json()

    assert (result["total"], get_counts(result), result["unused"]) == (7 + len(NO_SCHEMA), {"1": 5, GLUE_ID: 2}, True)
    assert result["schemas"][1]["example_keys"] == ["inner"]
    stored = json.loads((tmp_path / "p.json").read_text())
    assert [position["sub_sequence_number"] for position in stored[GLUE_ID]] == [0, 1]


def test_a_window_older_than_the_retention_proves_nothing(stream):
    assert "cannot be called unused" in run_live("40h", "--fail-if-seen", 2, status=3).stderr


def test_a_shard_that_cannot_be_read_is_a_failure(stream):
    stream.fail_next("GetRecords", "AccessDeniedException")

    assert "Partial result" in run_live("10m", status=1).stdout
