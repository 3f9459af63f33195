"""The real daemon after long outages, with a wrong host clock, and when it skips a batch or cannot make progress."""

import re
import signal

import pytest

from kinesis_vcr.archive.archive import Archive
from kinesis_vcr.model.timestamps import get_now_ms
from tests.support.archives import make_shard_id
from tests.support.backdated_aws import BackdatedAws
from tests.support.commands import run
from tests.support.daemon import read_archived_records, start_recorder
from tests.support.proxy import Proxy, make_error_reply
from tests.support.stream_producer import StreamProducer, sort_by_key

HOUR_MS = 3_600_000
STREAM = "orders"


def create_producer(aws):
    aws.create_client("kinesis").create_stream(StreamName=STREAM, ShardCount=1)
    return StreamProducer(aws, STREAM)


def split_shard(producer):
    producer.kinesis.split_shard(
        StreamName=producer.stream, ShardToSplit=make_shard_id(0), NewStartingHashKey=str(2**127)
    )


def record_until_now(aws, stream, archive, *flags):
    """Return the log entries of the run."""
    with start_recorder(stream, archive, "--until", "now", *flags, env=aws.environment) as recorder:
        assert recorder.wait().returncode == 0
        return recorder.list_events()


def delete_lease_table(producer):
    producer.lease_table.dynamodb.delete_table(TableName=producer.lease_table.name)


def assert_gap_is_reported(archive):
    result = run("kinesis-vcr", "verify", "--json", "--source-stream", STREAM, "--archive", archive, status=3)
    assert result.json()["gaps"]


@pytest.mark.parametrize("is_table_deleted", [False, pytest.param(True, marks=pytest.mark.long)])
def test_children_of_an_expired_parent_start_at_once_after_a_gap(tmp_path, is_table_deleted):
    with BackdatedAws(lag_ms=64 * HOUR_MS) as aws:
        producer = create_producer(aws)
        producer.put_records(10)
        record_until_now(aws, STREAM, tmp_path)
        producer.put_records(10)
        split_shard(producer)
        producer.put_records(10)
        del producer.sent[10:]  # they expire unread
        aws.reset_clock()
        producer.put_records(10)
        if is_table_deleted:
            delete_lease_table(producer)

        record_until_now(aws, STREAM, tmp_path)

    assert sort_by_key(read_archived_records(STREAM, tmp_path)) == sort_by_key(producer.sent)
    assert_gap_is_reported(tmp_path)


@pytest.mark.long
def test_child_that_waited_for_a_lease_past_retention_has_a_gap(tmp_path):
    with BackdatedAws(lag_ms=64 * HOUR_MS) as aws:
        producer = create_producer(aws)
        producer.put_records(10)
        split_shard(producer)
        producer.put_records(20)
        with start_recorder(STREAM, tmp_path, properties={"maxLeasesForWorker": 1}, env=aws.environment) as recorder:
            recorder.wait_until_recording(shards=2)
            assert recorder.stop().returncode == 0
        aws.reset_clock()

        record_until_now(aws, STREAM, tmp_path)

    assert len(read_archived_records(STREAM, tmp_path)) < len(producer.sent)
    assert_gap_is_reported(tmp_path)


@pytest.mark.long
def test_new_lease_table_resumes_from_the_archive_and_times_follow_the_service_clock(tmp_path):
    lag_ms = 240_000
    with BackdatedAws(lag_ms) as aws:
        producer = create_producer(aws)
        producer.put_records(10)
        split_shard(producer)
        producer.put_records(10)
        record_until_now(aws, STREAM, tmp_path)
        delete_lease_table(producer)
        producer.put_records(10)

        events = record_until_now(aws, STREAM, tmp_path, "-v")

    assert sort_by_key(read_archived_records(STREAM, tmp_path)) == sort_by_key(producer.sent)
    assert sum(event["records"] for event in events if event["event"] == "stored a chunk") == 10
    metadata = Archive(str(tmp_path), STREAM).read_shard_metadata().values()
    assert max(shard.latest_watermark.timestamp_ms for shard in metadata) <= get_now_ms() - lag_ms


@pytest.mark.long
def test_nothing_passes_a_batch_that_the_daemon_fails_to_deliver(aws, make_stream, tmp_path):
    """The stock daemon logs the exception that an invalid sequence number causes, and goes on with the next batch."""
    producer = StreamProducer(aws, make_stream())
    sequence_numbers = [producer.put_record("key", b"%d" % number) for number in range(6)]

    async def corrupt_second_batch(call, forward):
        reply = await forward()
        if call.target == "GetRecords":
            reply.body = reply.body.replace(sequence_numbers[2].encode(), b"x" * len(sequence_numbers[2]))
        return reply

    with Proxy(aws.endpoint, corrupt_second_batch) as proxy:
        settings = {"properties": {"maxRecords": 2}, "env": {"AWS_ENDPOINT_URL": proxy.endpoint}}
        with start_recorder(producer.stream, tmp_path, "--buffer-size", 1, **settings) as recorder:
            result = recorder.wait()
    assert result.returncode == 1
    assert "was not delivered" in result.stderr
    assert read_archived_records(producer.stream, tmp_path) == producer.sent[:2]

    record_until_now(aws, producer.stream, tmp_path)
    assert read_archived_records(producer.stream, tmp_path) == producer.sent


@pytest.mark.long
@pytest.mark.parametrize("fault", ["daemon exits", "grace period ends"])
def test_stop_without_a_last_checkpoint_exits_1(aws, make_stream, tmp_path, fault):
    producer = StreamProducer(aws, make_stream())
    sequence_number = producer.put_record("key", b"stored, but never checkpointed")
    settings = {"properties": {"shutdownGraceMillis": 5000}, "buffer_time": HOUR_MS}

    async def fail_checkpoints(call, forward):
        if call.target != "UpdateItem" or sequence_number not in call.body.decode():
            return await forward()
        if fault == "daemon exits":
            recorder.get_jvm().send_signal(signal.SIGKILL)
        return make_error_reply(call, 400, "ProvisionedThroughputExceededException")

    with Proxy(aws.endpoint, fail_checkpoints) as proxy:
        settings["env"] = {"AWS_ENDPOINT_URL": aws.endpoint, "AWS_ENDPOINT_URL_DYNAMODB": proxy.endpoint}
        with start_recorder(producer.stream, tmp_path, "--metrics-listen", 0, **settings) as recorder:
            recorder.wait_for(lambda: recorder.sum_metric("buffered_bytes"))
            result = recorder.stop()

    assert result.returncode == 1
    assert "could store and checkpoint" in result.stderr
    assert read_archived_records(producer.stream, tmp_path) == producer.sent


@pytest.mark.long
@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    ("error_code", "target_pattern", "user_agent_pattern", "expected_message"),
    [
        pytest.param("ExpiredTokenException", ".*", "", "ExpiredToken", id="expired keys"),
        pytest.param("AccessDeniedException", "GetRecords", "", "AccessDenied", id="denied reads"),
        pytest.param("AccessDeniedException", "GetRecords", "java", "daemon is stuck", id="only the daemon denied"),
    ],
)
def test_recorder_that_needs_the_user_exits_1(
    aws, make_stream, tmp_path, error_code, target_pattern, user_agent_pattern, expected_message
):
    is_failing = False

    async def fail_calls(call, forward):
        matches = re.fullmatch(target_pattern, call.target) and user_agent_pattern in call.headers["user-agent"]
        return make_error_reply(call, 400, error_code) if is_failing and matches else await forward()

    with (
        Proxy(aws.endpoint, fail_calls) as proxy,
        start_recorder(make_stream(), tmp_path, env={"AWS_ENDPOINT_URL": proxy.endpoint}) as recorder,
    ):
        recorder.wait_until_recording()
        is_failing = True
        result = recorder.wait(timeout=300)

    assert result.returncode == 1
    assert expected_message in result.stderr.splitlines()[-1]


@pytest.mark.long
def test_deleted_lease_table_exits_1(aws, make_stream, tmp_path):
    producer = StreamProducer(aws, make_stream())
    with start_recorder(producer.stream, tmp_path) as recorder:
        recorder.wait_until_recording()
        delete_lease_table(producer)
        result = recorder.wait()

    assert result.returncode == 1
    assert "was deleted" in result.stderr.splitlines()[-1]
