"""An independent Kinesis implementation, with its own sequence numbers, splits and merges."""

from tests.aws.streams import create_client, create_stream, generate_records, put_records, wait_until_active
from tests.integration.harness.producers import aggregate_records
from tests.integration.harness.round_trip import assert_round_trip, record_stream
from tests.support.commands import run


def test_round_trip_across_a_split_and_a_merge(kinesis_mock, tmp_path):
    kinesis, stream, records = create_client("kinesis"), create_stream(), generate_records(90)
    put_records(stream, records[:30])
    kinesis.split_shard(StreamName=stream, ShardToSplit="shardId-000000000000", NewStartingHashKey=str(2**127))
    wait_until_active(stream)
    put_records(stream, records[30:60])
    kinesis.merge_shards(
        StreamName=stream, ShardToMerge="shardId-000000000001", AdjacentShardToMerge="shardId-000000000002"
    )
    wait_until_active(stream)
    put_records(stream, records[60:])

    record_stream(stream, tmp_path, len(records))

    assert_round_trip(stream, tmp_path, records)


def test_round_trip_of_aws_kinesis_agg_aggregates(kinesis_mock, tmp_path):
    stream, records = create_stream(), generate_records(100)
    put_records(stream, [aggregate_records(records[:60]), records[60], aggregate_records(records[61:])])

    record_stream(stream, tmp_path, len(records))

    assert_round_trip(stream, tmp_path, records)


def test_live_read_counts_user_records(kinesis_mock):
    stream, records = create_stream(), generate_records(30)
    put_records(stream, [aggregate_records(records[:25]), *records[25:]])

    result = run("kinesis-vcr", "schemas", "1h", "--live", "--source-stream", stream, "--json")

    assert result.json()["total"] == 30
