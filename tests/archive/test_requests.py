"""How many requests a reader makes of S3, where each costs a round trip."""

from random import Random

from kinesis_vcr.archive.format.chunk import GROUP_ROWS
from tests.support.archives import T0, ArchiveBuilder
from tests.support.commands import run
from tests.support.fake_aws import FakeAws


def test_a_large_index_is_not_fetched_a_row_group_at_a_time(tmp_path):
    groups, random = 16, Random(0)
    keys = [random.randbytes(24).hex() for _ in range(groups * GROUP_ROWS)]
    ArchiveBuilder(tmp_path).open_shard().write([(key, b"x", T0) for key in keys])

    with FakeAws(buckets={"archive": tmp_path}) as aws:
        flags = ["--source-stream", "orders", "--bucket", "archive"]
        printed = run("kinesis-vcr", "cat", "2026-03-01", *flags, env=aws.environment).stdout
        requests = aws.get_counters().calls["GetObject"]

    assert len(printed.splitlines()) == len(keys)
    assert requests <= groups + 8  # a block for each group, and a few for the index and the shard's metadata
