import shutil

import pytest

from kinesis_vcr import api
from kinesis_vcr.model.timestamps import DAY_MS
from tests.support.archives import JAVA_ARCHIVE, T0, ArchiveBuilder, list_chunk_files, list_index_files
from tests.support.commands import run


@pytest.fixture
def builder(tmp_path):
    """One shard with a chunk of 2 records on March 1, 2, 4 and 5."""
    builder = ArchiveBuilder(tmp_path)
    shard = builder.open_shard()
    for day in (0, 1, 3, 4):
        shard.write([("a", b"123456", T0 + day * DAY_MS)] * 2)
    return builder


def run_ls(*arguments, **options):
    return run("kinesis-vcr", "ls", *arguments, **options)


def test_streams_are_listed_and_other_prefixes_are_not(builder, tmp_path):
    shutil.copytree(JAVA_ARCHIVE / "src", tmp_path / "src")
    (tmp_path / "replays").mkdir()
    (tmp_path / "replays/state.json").touch()

    assert run_ls("--archive", tmp_path, "--json").json()["streams"] == [
        {"stream": "orders", "first_date": "2026-03-01", "last_date": "2026-03-05", "dates": 4},
        {"stream": "src", "first_date": "2027-01-04", "last_date": "2027-01-04", "dates": 1},
    ]


def test_each_date_has_its_size_and_coverage(builder, tmp_path):
    chunks, indexes = list_chunk_files(tmp_path / "orders"), list_index_files(tmp_path / "orders")
    chunks[2].unlink()

    dates = run_ls(*builder.flags, "--json").json()["dates"]

    assert [(row["records"], row["payload_bytes"], row["objects"], row["coverage"]) for row in dates] == [
        (2, 12, 2, "unrecorded"),
        (2, 12, 2, "complete"),
        (0, 0, 0, "complete"),
        (0, 0, 0, "gap"),
        (2, 12, 2, "unrecorded"),
    ]
    assert dates[1]["stored_bytes"] == chunks[1].stat().st_size + indexes[1].stat().st_size


def test_the_table_of_a_window_has_totals(builder):
    lines = run_ls("2026-03-02T15:00", "2026-03-04T01:00", *builder.flags).stdout.splitlines()

    assert [line.split()[:2] for line in lines[1:]] == [
        ["2026-03-02", "2"],
        ["2026-03-03", "0"],
        ["2026-03-04", "2"],
        ["Total", "4"],
    ]


def test_overlaps_and_legacy_chunks_make_a_count_inexact(tmp_path):
    builder = ArchiveBuilder(tmp_path)
    first_shard = builder.open_shard()
    checkpoint = first_shard.write([("a", b"1", T0)])
    first_shard.write([("a", b"2", T0)])
    builder.open_shard().write([("a", b"1", T0), ("a", b"2", T0)])
    builder.open_shard(checkpoint=checkpoint, count=1).write([("a", b"2", T0), ("a", b"3", T0)])

    [overlapping] = api.list_dates(builder.archive)
    [legacy] = api.list_dates(api.open_archive(JAVA_ARCHIVE, "src"))

    assert (overlapping.is_count_exact, overlapping.object_count) == (False, 8)
    assert (legacy.is_count_exact, legacy.legacy_chunk_count, legacy.coverage) == (False, 6, "gap")


@pytest.mark.parametrize(("path", "expected"), [("orders", "prefix of one stream"), ("typo", "does not exist")])
def test_a_location_without_streams_is_an_error(builder, tmp_path, path, expected):
    with pytest.raises(api.VcrError, match=expected):
        api.list_streams(tmp_path / path)
