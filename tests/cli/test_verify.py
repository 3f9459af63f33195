import shutil

import pytest

from kinesis_vcr.model.timestamps import DAY_MS
from tests.support.archives import JAVA_ARCHIVE, T0, ArchiveBuilder, list_chunk_files, list_index_files, make_shard_id
from tests.support.cluster import Cluster
from tests.support.commands import run


@pytest.fixture
def builder(tmp_path):
    """Two shards with a chunk of two records on each of three dates."""
    builder = ArchiveBuilder(tmp_path)
    shards = [builder.open_shard(number, of=2) for number in range(2)]
    for day in range(3):
        for shard in shards:
            shard.write([("a", b"payload", T0 + day * DAY_MS)] * 2)
    builder.directory = tmp_path / "orders"
    return builder


def run_verify(*arguments, **options):
    return run("kinesis-vcr", "verify", *arguments, **options)


def corrupt_byte(path, offset):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


def test_a_complete_archive_passes(builder):
    result = run_verify(*builder.flags, "--read-data")

    assert "6 chunks with 12 records" in result.stdout
    assert "No gaps and no damage" in result.stdout


def test_every_finding_is_listed_with_its_shard_and_time(builder):
    chunks = list_chunk_files(builder.directory)
    chunks[2].unlink()
    corrupt_byte(list_index_files(builder.directory)[5], 40)
    corrupt_byte(chunks[0], 0)

    def list_findings(*flags):
        report = run_verify(*builder.flags, "--json", *flags, status=3).json()
        assert not report["ok"]
        return sorted((item["kind"], item["shard_id"], item["since"]) for item in report["findings"])

    seen_in_indexes = [
        ("damage", make_shard_id(1), "2026-03-03T12:00:00Z"),
        ("gap", make_shard_id(0), "2026-03-02T12:00:00Z"),
    ]
    assert list_findings() == seen_in_indexes
    assert list_findings("--read-data") == [("damage", make_shard_id(0), "2026-03-01T12:00:00Z"), *seen_in_indexes]


def test_a_chunk_that_readers_skip_is_checked_too(tmp_path):
    builder = ArchiveBuilder(tmp_path)
    for count in (1, 2):
        builder.open_shard().write([("a", b"payload", T0)] * count)
    corrupt_byte(list_chunk_files(tmp_path / "orders")[0], 0)

    report = run_verify(*builder.flags, "--read-data", "--json", status=3).json()

    assert (report["chunks"], report["records"], len(report["findings"])) == (2, 2, 1)


def test_expiry_is_a_problem_only_in_a_named_window(builder):
    for expired in ["2026-03-01", "index/date=2026-03-01", "shards"]:
        shutil.rmtree(builder.directory / expired)
    (builder.directory / "0-manifest.json").unlink()

    assert "expired in shardId-000000000001" in run_verify(*builder.flags).stdout
    run_verify("2026-03-01", *builder.flags, status=3)
    run_verify("2026-03-02", *builder.flags)


def test_the_java_tools_emptied_chunk_is_a_gap_and_null_null_is_not(tmp_path):
    shutil.copytree(JAVA_ARCHIVE / "src", tmp_path / "src")
    (tmp_path / "src/2027-01-04/null-null").touch()

    report = run_verify("--archive", tmp_path, "--source-stream", "src", "--read-data", "--json", status=3).json()

    [gap] = report["findings"]
    assert "zero bytes" in gap["detail"]
    assert report["records"] == 57


def test_a_wrong_stream_name_does_not_pass(builder, tmp_path):
    result = run_verify("--archive", tmp_path, "--source-stream", "order", status=1)

    assert "It holds: 'orders'" in result.stderr


def test_cold_objects_are_named(builder, fake_aws, tmp_path):
    cold = dict.fromkeys(["orders/2026-03-01", "orders/index/date=2026-03-01"], "GLACIER")
    fake_aws.configure(buckets={"archive": tmp_path}, storage_classes=cold)
    flags = ["--bucket", "archive", "--source-stream", "orders"]

    assert "indexes in cold storage were not read" in run_verify(*flags).stdout
    assert "restore them first" in run_verify(*flags, "--read-data", status=3).stdout


def test_processes_and_a_dask_cluster_find_the_same(builder):
    corrupt_byte(list_chunk_files(builder.directory)[1], 0)
    corrupt_byte(list_chunk_files(builder.directory)[4], 0)

    def run_with_json(*flags):
        return run_verify(*builder.flags, "--read-data", "--json", *flags, status=3).json()

    in_process = run_with_json("--workers", 1)
    with Cluster() as cluster:
        assert run_with_json("--scheduler", cluster.address) == in_process
    assert run_with_json("--workers", 2) == in_process
    assert len(in_process["findings"]) == 2
