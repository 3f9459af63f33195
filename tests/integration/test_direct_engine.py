"""The direct engine and the live commands against third-party servers."""

from tests.aws.streams import create_client, create_stream, generate_records, put_records, wait_until_active
from tests.integration.harness.producers import aggregate_records
from tests.integration.harness.round_trip import assert_round_trip
from tests.support.commands import run, start


def record_until_now(stream, archive):
    run(
        "kinesis-vcr", "record", "--engine", "direct", "--until", "now", "--source-stream", stream, "--archive", archive
    )


def split_shard(stream):
    create_client("kinesis").split_shard(
        StreamName=stream, ShardToSplit="shardId-000000000000", NewStartingHashKey=str(2**127)
    )
    wait_until_active(stream)


def test_kinesis_mock_is_recorded_to_seaweedfs_across_runs_and_a_split(kinesis_mock, seaweedfs_bucket):
    stream, archive, records = create_stream(), f"s3://{seaweedfs_bucket}", generate_records(90)
    put_records(stream, [aggregate_records(records[:30])])
    record_until_now(stream, archive)
    put_records(stream, records[30:60])
    split_shard(stream)
    put_records(stream, records[60:])

    record_until_now(stream, archive)

    assert_round_trip(stream, archive, records)
    flags = ["--source-stream", stream, "--archive", archive, "--against-stream", "--read-data", "--json"]
    assert run("kinesis-vcr", "verify", *flags).json()["against_stream"]["records"] == 90


def test_follow_continues_through_a_split_of_kinesis_mock(kinesis_mock):
    stream, records = create_stream(), generate_records(20)
    put_records(stream, records[:10])
    with start("kinesis-vcr", "cat", "1m", "--follow", "--source-stream", stream) as command:
        command.wait_for(lambda: command.stdout.count("\n") == 10)
        split_shard(stream)
        put_records(stream, records[10:])
        command.wait_for(lambda: command.stdout.count("\n") == 20)


def test_the_direct_engine_records_through_a_proxy_with_a_private_ca(proxied_aws, tmp_path):
    stream, records = create_stream(shard_count=2), generate_records(20)
    put_records(stream, records)

    record_until_now(stream, tmp_path)

    assert_round_trip(stream, tmp_path, records)
