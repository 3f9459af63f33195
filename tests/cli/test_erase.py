"""`erase` as a user runs it, and each reason for which it cannot finish."""

import os
import pty
import shutil
import subprocess

import boto3
import pytest

from kinesis_vcr.archive.archive import Archive
from kinesis_vcr.archive.compaction import compact
from kinesis_vcr.model.timestamps import get_now_ms
from kinesis_vcr.model.window import Window
from kinesis_vcr.search.erase import erase
from kinesis_vcr.sources.filters import RecordFilter
from kinesis_vcr.storage.store import StoreError
from tests.archive.simulation import list_stored_values
from tests.support.archives import (
    JAVA_ARCHIVE,
    T0,
    ArchiveBuilder,
    get_payloads,
    list_chunk_files,
    list_index_files,
    make_sequence_number,
)
from tests.support.commands import find_executable, run

ANN, BOB = b'{"name": "ann"}', b'{"name": "bob"}'


def write_customers(location):
    builder = ArchiveBuilder(location)
    shard = builder.open_shard()
    shard.write([("ann", ANN, T0), ("bob", BOB, T0 + 1)])
    shard.write([("bob", BOB, T0 + 2)])
    shard.write([("ann", ANN, T0 + 3)])
    return builder


@pytest.fixture
def builder(tmp_path):
    return write_customers(tmp_path)


def read_files(directory):
    return {str(path.relative_to(directory)): path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def list_obstacles(result):
    return [(obstacle.kind, len(obstacle.objects)) for obstacle in result.obstacles]


def test_erase_removes_the_records_from_every_object_and_leaves_no_gap(builder, tmp_path):
    result = run("kinesis-vcr", "erase", "--key", "ann", "--yes", "--json", *builder.flags).json()

    assert result == {
        "ok": True,
        "dry_run": False,
        "records": 2,
        "segments_written": 2,
        "objects_deleted": 4,
        "obstacles": [],
    }
    files = read_files(tmp_path)
    assert list_stored_values(files) == {"bob", BOB}
    assert not any(b"ann" in content for key, content in files.items() if "/erasures/" in key)
    report = run("kinesis-vcr", "verify", "--read-data", "--json", *builder.flags).json()
    assert (report["records"], report["findings"]) == (2, [])


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["2026-03-01", "--yes"], 2, "No filter was given"),
        (["--key", "ann"], 2, "Pass --yes"),
        (["--where", "payload.name = 'ann'", "--dry-run"], 0, "Would erase 2 records."),
        (["--where", "payload.name = 42", "--yes"], 0, "but has type string in 4 records"),
    ],
)
def test_erase_changes_nothing_without_a_filter_a_match_and_consent(builder, tmp_path, arguments, status, message):
    files = read_files(tmp_path)

    result = run("kinesis-vcr", "erase", *arguments, *builder.flags, status=status)

    assert message in result.stdout + result.stderr
    assert read_files(tmp_path) == files


@pytest.mark.parametrize(("answer", "status", "payloads"), [(b"\n", 1, [ANN, BOB, BOB, ANN]), (b"y\n", 0, [BOB, BOB])])
def test_erase_asks_on_a_terminal(builder, answer, status, payloads):
    controller, terminal = pty.openpty()
    os.write(controller, answer)

    command = [find_executable("kinesis-vcr"), "erase", "--key", "ann", *builder.flags]
    result = subprocess.run(command, stdin=terminal, capture_output=True, text=True, check=False)
    os.close(controller)
    os.close(terminal)

    assert result.returncode == status
    assert "Erase 2 records from" in result.stderr
    assert get_payloads(builder.read()) == payloads


@pytest.mark.parametrize("is_compacted", [False, True])
@pytest.mark.parametrize(
    ("record_filter", "window", "payloads"),
    [
        (RecordFilter(grep="ann"), None, [BOB, BOB]),
        (RecordFilter(keys="ann"), Window(T0 + 1, T0 + 9), [ANN, BOB, BOB]),
        (
            RecordFilter(from_sequence=make_sequence_number(0, 2), to_sequence=make_sequence_number(0, 3)),
            None,
            [ANN] * 2,
        ),
        (RecordFilter(shard_ids="0"), None, []),
        (RecordFilter(keys="nobody"), None, [ANN, BOB, BOB, ANN]),
    ],
)
def test_erase_removes_what_the_filter_and_the_window_select(builder, is_compacted, record_filter, window, payloads):
    if is_compacted:
        compact(builder.archive)

    result = erase(builder.archive, record_filter, window)

    assert (result.records, result.obstacles) == (4 - len(payloads), ())
    assert get_payloads(builder.read()) == payloads


def test_legacy_chunks_are_reported_unless_their_payloads_rule_them_out(tmp_path):
    shutil.copytree(JAVA_ARCHIVE, tmp_path, dirs_exist_ok=True)
    archive, files = Archive(str(tmp_path), "src"), read_files(tmp_path)

    result = run("kinesis-vcr", "erase", "--key", "a", "-y", "--archive", tmp_path, "--source-stream", "src", status=3)

    assert "Legacy chunks" in result.stderr
    assert list_obstacles(erase(archive, RecordFilter(where="payload_size > 0"))) == [("legacy", 6)]
    assert list_obstacles(erase(archive, RecordFilter(where="partition_key = 'a'"))) == [("legacy", 6)]
    assert list_obstacles(erase(archive, RecordFilter(where="payload_size < 0"))) == []
    # Some of these payloads have a schema header, and no registry is given.
    assert list_obstacles(erase(archive, RecordFilter(grep="no payload has this"))) == [("undecodable", 0)]
    assert read_files(tmp_path) == files


@pytest.mark.parametrize("record_filter", [RecordFilter(keys="ann"), RecordFilter(grep="ann")])
@pytest.mark.parametrize(
    ("damage", "kind"),
    [
        (lambda chunk, _index: chunk.write_bytes(chunk.read_bytes().swapcase()), "damaged"),
        (lambda chunk, _index: chunk.write_bytes(chunk.read_bytes()[:-1]), "damaged"),
        (lambda _chunk, index: index.write_bytes(b"PAR1"), "damaged"),
        (lambda chunk, _index: chunk.unlink(), "damaged"),
        (lambda _chunk, index: index.unlink(), "legacy"),
    ],
)
def test_a_damaged_object_is_reported_and_the_other_objects_are_rewritten(
    builder, tmp_path, record_filter, damage, kind
):
    stream_directory = tmp_path / "orders"
    last_chunk = list_chunk_files(stream_directory)[-1]
    damage(list_chunk_files(stream_directory)[0], list_index_files(stream_directory)[0])

    for _ in range(2):
        assert list_obstacles(erase(builder.archive, record_filter)) == [(kind, 1)]
    assert not last_chunk.exists()


def test_records_that_a_running_recorder_has_not_stored_are_reported(tmp_path):
    now_ms = get_now_ms()
    builder = ArchiveBuilder(tmp_path, began_at=now_ms - 60_000)
    shard = builder.open_shard(buffer_time_ms=60_000)
    shard.write([("ann", ANN, now_ms - 30_000)])
    shard.writer.write_watermark(now_ms - 20_000)

    assert list_obstacles(erase(builder.archive, RecordFilter(keys="ann"))) == [("not_archived", 0)]
    assert builder.read() == []
    assert erase(builder.archive, RecordFilter(keys="ann"), Window(0, now_ms - 20_000)).obstacles == ()


def test_erase_fails_if_the_store_does_not_list_its_erasure_record(builder, monkeypatch):
    monkeypatch.setattr("kinesis_vcr.archive.partitions.list_erasures", lambda *_: [])

    with pytest.raises(StoreError, match="a listing does not show it"):
        erase(builder.archive, RecordFilter(keys="ann"))


def test_cold_objects_are_reported_by_erase_and_skipped_by_compact(fake_aws, tmp_path):
    fake_aws.configure(buckets={"archive": tmp_path})
    builder = write_customers("s3://archive")
    cold_chunk = list_chunk_files(tmp_path / "orders")[0]
    cold_key = str(cold_chunk.relative_to(tmp_path))
    fake_aws.configure(storage_classes={cold_key: "GLACIER"})

    for record_filter in (RecordFilter(grep="ann"), RecordFilter(keys="ann")):
        assert list_obstacles(erase(builder.archive, record_filter)) == [("cold", 1)]
    compaction = compact(builder.archive)
    assert ([finding.objects for finding in compaction.findings], compaction.problems) == ([(cold_key,)], ())
    assert list_chunk_files(tmp_path / "orders") == [cold_chunk]

    fake_aws.configure(restored=[cold_key])
    assert erase(builder.archive, RecordFilter(keys="ann")).obstacles == ()
    assert list_stored_values(read_files(tmp_path)) == {"bob", BOB}


def test_old_versions_are_reported_until_they_are_deleted(aws, make_bucket):
    bucket, s3 = make_bucket(), boto3.client("s3")
    s3.put_bucket_versioning(Bucket=bucket, VersioningConfiguration={"Status": "Enabled"})
    archive = write_customers(f"s3://{bucket}").archive
    compact(archive)
    assert erase(archive, RecordFilter(keys="nobody")).obstacles == ()

    erase(archive, RecordFilter(keys="ann"))
    (obstacle,) = erase(archive, RecordFilter(keys="ann")).obstacles

    assert obstacle.kind == "old_versions"
    remaining = {}
    for version in s3.list_object_versions(Bucket=bucket)["Versions"]:
        location = {"Bucket": bucket, "Key": version["Key"], "VersionId": version["VersionId"]}
        if version["Key"] in obstacle.objects:
            s3.delete_object(**location)
        else:
            remaining[version["Key"]] = s3.get_object(**location)["Body"].read()
    assert list_stored_values(remaining) == {"bob", BOB}
    assert erase(archive, RecordFilter(keys="ann")).obstacles == ()


def test_a_locked_object_is_reported(aws):
    bucket, s3 = "locked-archive", boto3.client("s3")
    s3.create_bucket(Bucket=bucket, ObjectLockEnabledForBucket=True)
    archive = write_customers(f"s3://{bucket}").archive
    key = min(stored.key for stored in archive.store.list_objects("orders/2026-03-01/"))
    s3.put_object_legal_hold(Bucket=bucket, Key=key, LegalHold={"Status": "ON"})

    locked, old_versions = erase(archive, RecordFilter(keys="ann")).obstacles

    assert (locked.kind, locked.objects, old_versions.kind) == ("locked", (key,), "old_versions")
