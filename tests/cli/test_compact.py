"""`compact` as a user runs it, and the commands that read its segments."""

import json
import shutil
from datetime import timedelta
from pathlib import Path

import pytest

from kinesis_vcr.archive.compaction import compact
from kinesis_vcr.model.timestamps import get_now_ms
from tests.support.archives import T0, ArchiveBuilder, list_chunk_files
from tests.support.cluster import Cluster
from tests.support.commands import run


@pytest.fixture
def builder(tmp_path):
    builder = ArchiveBuilder(tmp_path)
    for number in range(2):
        shard = builder.open_shard(number, of=2)
        for chunk in range(3):
            shard.write([(f"key-{n}", b'{"n": %d}' % n, T0 + chunk * 1000 + n) for n in range(200)])
    return builder


def list_files(directory):
    return {path: path.stat().st_size for path in directory.rglob("*") if path.is_file()}


def test_compact_reports_the_objects_and_bytes_before_and_after(builder, tmp_path):
    expected_records, files = sorted(builder.read()), list_files(tmp_path)
    data_bytes = sum(size for path, size in files.items() if path.suffix != ".json")

    planned = run("kinesis-vcr", "compact", "--dry-run", *builder.flags).stdout
    assert planned.endswith("in 12 objects\nWould write 2 segments and delete 12 objects.\n")
    assert list_files(tmp_path) == files

    assert run("kinesis-vcr", "compact", "--json", "--workers", 2, *builder.flags).json() == {
        "ok": True,
        "dry_run": False,
        "objects_before": 12,
        "bytes_before": data_bytes,
        "objects_after": 2,
        "bytes_after": sum(list_files(tmp_path / "orders/segments").values()),
        "segments_written": 2,
        "objects_deleted": 12,
        "findings": [],
    }
    assert sorted(builder.read()) == expected_records


def test_compact_leaves_a_damaged_chunk_and_exits_3(builder, tmp_path):
    damaged = list_chunk_files(tmp_path / "orders")[1]
    damaged.write_bytes(damaged.read_bytes().replace(b"e", b"f", 1))

    result = run("kinesis-vcr", "compact", *builder.flags, status=3)

    assert f"fail their checksum (orders/2026-03-01/{damaged.name})" in result.stdout
    assert list_chunk_files(tmp_path / "orders") == [damaged]


def test_compact_refuses_a_misspelt_stream(builder, tmp_path):
    result = run("kinesis-vcr", "compact", "--archive", tmp_path, "--source-stream", "order", status=1)

    assert "'orders'" in result.stderr


def test_records_younger_than_the_minimum_age_are_left(tmp_path):
    now_ms = get_now_ms()
    builder = ArchiveBuilder(tmp_path, began_at=now_ms - 7_200_001)
    shard = builder.open_shard()
    shard.write([("key", b"old", now_ms - 7_200_000)])
    shard.write([("key", b"new", now_ms - 60_000)])

    compact(builder.archive)
    assert [path.read_bytes() for path in list_chunk_files(tmp_path / "orders")] == [b"bmV3\n"]

    compact(builder.archive, min_age=timedelta(0))
    assert list_chunk_files(tmp_path / "orders") == []


@pytest.mark.parametrize("command", ["hotspots", "schemas"])
def test_an_analysis_has_the_same_result_on_segments(tmp_path, command):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/golden-archive", tmp_path, dirs_exist_ok=True)
    arguments = [command, "2026-03-01", "--json", "--archive", tmp_path, "--source-stream", "orders"]
    expected = json.loads(run("kinesis-vcr", *arguments).stdout)

    assert compact(ArchiveBuilder(tmp_path).archive).segments_written == 4

    assert json.loads(run("kinesis-vcr", *arguments).stdout) == expected


@pytest.mark.long
def test_compact_erase_and_verify_run_on_a_dask_cluster(builder):
    expected_records = sorted(record for record in builder.read() if record[1] != "key-1")

    with Cluster() as cluster:
        flags = [*builder.flags, "--json", "--scheduler", cluster.address]
        assert run("kinesis-vcr", "compact", *flags).json()["segments_written"] == 2
        assert run("kinesis-vcr", "erase", "--where", "payload.n = 1", "--yes", *flags).json()["records"] == 6
        assert run("kinesis-vcr", "verify", "--read-data", *flags).json()["records"] == len(expected_records)

    assert sorted(builder.read()) == expected_records
