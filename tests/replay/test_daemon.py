from tests.replay.support import (
    build_archive,
    build_command,
    generate_records,
    group_by_key,
)
from tests.support.commands import start
from tests.support.daemon import read_archived_records, start_recorder


def test_the_real_daemon_reads_every_aggregated_record_in_order_across_a_split(aws, make_stream, tmp_path):
    records = generate_records(6000, 40, size=500)
    builder, target, copy = build_archive(tmp_path / "source", records), make_stream(), tmp_path / "copy"
    kinesis, shard = aws.create_client("kinesis"), {"StreamName": target, "ShardId": "shardId-000000000000"}
    iterator = kinesis.get_shard_iterator(**shard, ShardIteratorType="TRIM_HORIZON")["ShardIterator"]

    with start_recorder(target, copy) as recorder:
        with start(*build_command(builder, "--aggregate", "--capacity", "50%", "--target-stream", target)) as process:
            process.wait_for(lambda: kinesis.get_records(ShardIterator=iterator, Limit=1)["Records"])
            # Not at a half: aggregates then hold keys that hash to both sides.
            kinesis.split_shard(StreamName=target, ShardToSplit=shard["ShardId"], NewStartingHashKey=str(2**128 // 3))
            assert process.wait().returncode == 0
        recorder.wait_for(lambda: len(read_archived_records(target, copy)) >= len(records))
        recorder.stop()

    read_back = read_archived_records(target, copy)
    assert len({shard_id for shard_id, _, _ in read_back}) == 3
    assert group_by_key(record[1:] for record in read_back) == group_by_key(records)
