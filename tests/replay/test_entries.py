"""The serialization of PutRecords entries, and the classification of responses."""

import json

import pytest

from kinesis_vcr.replay import read_scheduler
from kinesis_vcr.replay.coordinator import replay
from tests.replay.support import build_archive, generate_records, group_by_key, list_received, plan_day, play_day
from tests.support.archives import T0, ArchiveBuilder
from tests.support.proxy import Proxy, Reply


def test_an_entry_may_have_no_key_and_no_payload(fake_aws, tmp_path):
    fake_aws.create_stream("target", auto=True)
    builder = ArchiveBuilder(tmp_path)
    builder.open_shard(places_by_key=False).write([(None, b"", T0)] * 3)

    play_day(builder)

    assert list_received(fake_aws) == [(None, b"")] * 3


@pytest.mark.parametrize("aggregate", [False, True])
def test_ranges_that_are_cut_or_wholly_dropped_keep_escaped_keys_with_their_payloads(
    fake_aws, tmp_path, monkeypatch, aggregate
):
    monkeypatch.setattr(read_scheduler, "_MAX_RANGE_BYTES", 2000)
    monkeypatch.setattr(read_scheduler, "_MAX_AGGREGATED_RANGE_BYTES", 2000)
    fake_aws.create_stream("target", 2)
    keys = ['say "hi"', "back\\slash", "日本", "plain", "line\nfeed"]
    records = [(keys[number // 9 % 5], b"%d" % number, T0 + number) for number in range(90)]
    builder = ArchiveBuilder(tmp_path)
    builder.open_shard().write(records)

    play_day(
        builder, aggregate=aggregate, transform=lambda record: None if 20 <= int(record.data) < 50 else record.data
    )

    assert group_by_key(list_received(fake_aws)) == group_by_key(records[:20] + records[50:])


def mark_first_entry_failed(response):
    response["Records"][0] = {"ShardId": "", "SequenceNumber": "", "ErrorCode": "InternalFailure"}
    response["FailedRecordCount"] = 1


def mark_first_entry_failed_with_a_shard(response):
    response["Records"][0]["ErrorCode"] = "ProvisionedThroughputExceededException"
    del response["FailedRecordCount"]


@pytest.mark.parametrize(
    "edit_response",
    [
        mark_first_entry_failed,
        mark_first_entry_failed_with_a_shard,
        lambda response: response.update(FailedRecordCount=1),
        lambda response: response["Records"].pop(),
    ],
)
def test_an_entry_counts_as_sent_only_if_the_whole_response_agrees(fake_aws, tmp_path, monkeypatch, edit_response):
    response = {"FailedRecordCount": 0, "Records": [{"ShardId": "shardId-000000000000", "SequenceNumber": "1"}]}
    edit_response(response)

    assert play_after_responses(fake_aws, tmp_path, monkeypatch, [(200, json.dumps(response))]) == 1


def test_transient_errors_are_retried_whatever_their_body(fake_aws, tmp_path, monkeypatch):
    responses = [(400, '{"__type": "ThrottlingException", "message": null}'), (408, ""), (502, "<html>"), (200, "[]")]
    assert play_after_responses(fake_aws, tmp_path, monkeypatch, responses) == 1


def test_transient_s3_errors_are_retried(fake_aws, tmp_path):
    build_archive(tmp_path, generate_records(10, 10))
    fake_aws.configure(buckets={"archive": tmp_path})
    fake_aws.create_stream("target")
    plan = plan_day(ArchiveBuilder("s3://archive"), state="s3://archive/state.json")
    for action in ("GetObject", "PutObject"):
        fake_aws.fail_next(action, "InternalError", times=2, after=1)

    assert replay(plan).records == 10


def play_after_responses(fake_aws, tmp_path, monkeypatch, responses):
    """Replay one record, answering the first requests with (status, body). Return how many the target stored."""
    fake_aws.create_stream("target")

    async def intercept(call, forward):
        if call.target != "PutRecords" or not responses:
            return await forward()
        status, body = responses.pop(0)
        return Reply(status, [("content-length", str(len(body)))], body.encode())

    with Proxy(fake_aws.endpoint, intercept) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint)
        play_day(build_archive(tmp_path, generate_records(1, 1)))
    assert not responses
    return len(list_received(fake_aws))
