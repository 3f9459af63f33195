"""`play --json`, and state files that release 2.0.0 wrote. See fixtures/state-1/README.md."""

import base64
import json

import pytest

from tests.golden.comparison import (
    ARCHIVE,
    ARCHIVE_FLAGS,
    FIRST_MINUTE,
    FIXTURES,
    assert_golden,
    load_first_minute_records,
)
from tests.support.commands import run

STATE_DIRECTORY = FIXTURES / "state-1"


def read_stream_records(kinesis, stream):
    """Return (partition key, Base64 payload) for each record of a stream that holds under 10,000 a shard."""
    records = []
    for shard in kinesis.list_shards(StreamName=stream)["Shards"]:
        iterator = kinesis.get_shard_iterator(
            StreamName=stream, ShardId=shard["ShardId"], ShardIteratorType="TRIM_HORIZON"
        )
        records += kinesis.get_records(ShardIterator=iterator["ShardIterator"])["Records"]
    return [(record["PartitionKey"], base64.b64encode(record["Data"]).decode()) for record in records]


def sort_by_key(records):
    """The sort is stable, so it preserves the order of each key's records."""
    return sorted(records, key=lambda record: record[0])


def list_archived_records():
    return [(line["partition_key"], line["data"]) for line in load_first_minute_records()]


def run_play(stream, state_path):
    flags = ["--target-stream", stream, "--state", state_path, "--json"]
    return run("kinesis-vcr", "play", *FIRST_MINUTE, *ARCHIVE_FLAGS, *flags).json()


def copy_state(name, kinesis, stream, directory):
    state = json.loads((STATE_DIRECTORY / f"{name}.json").read_text())
    summary = kinesis.describe_stream_summary(StreamName=stream)["StreamDescriptionSummary"]
    state["arguments"] |= {"the archive": str(ARCHIVE / "orders"), "the target stream": summary["StreamARN"]}
    state_path = directory / "state.json"
    state_path.write_text(json.dumps(state))
    return state_path


def test_play_document(aws, make_stream, tmp_path):
    stream = make_stream(shards=2)

    assert_golden("play", run_play(stream, tmp_path / "state.json"))

    assert sort_by_key(read_stream_records(aws.create_client("kinesis"), stream)) == sort_by_key(
        list_archived_records()
    )


@pytest.mark.parametrize("name", ["interrupted", "two-parts"])
def test_resuming_sends_exactly_the_remaining_records(name, aws, make_stream, tmp_path):
    kinesis, stream = aws.create_client("kinesis"), make_stream(shards=2)
    sent_payloads = set((STATE_DIRECTORY / f"{name}.sent.txt").read_text().split())
    remaining = [(key, data) for key, data in list_archived_records() if data not in sent_payloads]

    outcome = run_play(stream, copy_state(name, kinesis, stream, tmp_path))

    assert sort_by_key(read_stream_records(kinesis, stream)) == sort_by_key(remaining)
    assert (outcome["records_before"], outcome["records"]) == (len(sent_payloads), len(remaining))


def test_resuming_a_finished_replay_sends_nothing(aws, make_stream, tmp_path):
    kinesis, stream = aws.create_client("kinesis"), make_stream(shards=2)

    outcome = run_play(stream, copy_state("finished", kinesis, stream, tmp_path))

    assert read_stream_records(kinesis, stream) == []
    assert (outcome["records_before"], outcome["records"]) == (200, 0)
