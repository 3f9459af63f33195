"""Record a stream, and check the archive through the commands."""

from tests.aws.streams import create_stream, group_by_key, read_archive, read_stream, wait_until_archived
from tests.support.commands import run
from tests.support.daemon import start_recorder


def record_stream(stream, archive, expected_count, *flags, env=None):
    """Run `record` with `flags` until `expected_count` user records are archived, then stop it."""
    with start_recorder(stream, archive, *flags, env=env) as recorder:
        wait_until_archived(recorder, stream, archive, expected_count)
        assert recorder.stop().returncode == 0


def assert_round_trip(stream, archive, expected_records):
    """`verify` passes, and both `cat` and `play` deliver exactly `expected_records`, in order for each key."""
    source = ["--source-stream", stream, "--archive", archive]
    run("kinesis-vcr", "verify", "--read-data", *source)
    assert group_by_key(read_archive(stream, archive)) == group_by_key(expected_records)

    target = create_stream(shard_count=3)
    run("kinesis-vcr", "play", "1h", *source, "--target-stream", target)
    assert group_by_key(read_stream(target, len(expected_records))) == group_by_key(expected_records)
