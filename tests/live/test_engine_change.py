"""An archive moves between the two engines, with the real daemon, and has no gap."""

import pytest

from kinesis_vcr import api
from kinesis_vcr.kinesis import kpl
from kinesis_vcr.model.window import ALL_TIME
from tests.support.commands import run
from tests.support.daemon import start_recorder

KEYS = [f"key-{n}" for n in range(8)]


@pytest.mark.long
def test_direct_to_kcl_to_direct_to_kcl(aws, make_stream, tmp_path):
    """The first KCL run has no lease table. The second has one that is stale, and leases a shard that has ended."""
    stream, kinesis = make_stream(shards=1), aws.create_client("kinesis")

    def put_step(step):
        for key in KEYS:
            aggregate = kpl.pack_aggregate([kpl.UserRecord(key, b"%d" % (2 * step + part)) for part in range(2)])
            kinesis.put_record(StreamName=stream, PartitionKey=key, Data=aggregate)

    for step, engine in enumerate(["direct", "kcl", "direct", "kcl"]):
        put_step(2 * step)
        if step in {0, 2}:
            kinesis.update_shard_count(StreamName=stream, TargetShardCount=step + 2, ScalingType="UNIFORM_SCALING")
        put_step(2 * step + 1)
        if engine == "direct":
            flags = ["--source-stream", stream, "--archive", tmp_path, "--until", "now"]
            run("kinesis-vcr", "record", "--engine", "direct", *flags)
        else:
            with start_recorder(stream, tmp_path, "--until", "now") as recorder:
                assert recorder.wait().returncode == 0

        selection = api.select(api.open_archive(tmp_path, stream), ALL_TIME)
        assert api.verify(selection, read_data=True).problems == ()
        payloads = {key: [] for key in KEYS}
        for record in api.records(selection):
            payloads[record.partition_key].append(int(record.data))
        assert payloads == {key: list(range(4 * step + 4)) for key in KEYS}
