"""The invariants of docs/format.md for chunks, in a directory and on S3."""

import base64
import json
import random
import shutil

import pyarrow.parquet as pq
import pytest

from kinesis_vcr.archive.format.keys import NewerFormatError
from kinesis_vcr.archive.identity_checks import check_stream, contains_any_checkpoint
from kinesis_vcr.archive.selection import select
from kinesis_vcr.archive.writer import ConflictError
from kinesis_vcr.model.findings import DamageError, FindingKind
from kinesis_vcr.model.position import Position
from kinesis_vcr.model.timestamps import DAY_MS
from kinesis_vcr.model.window import ALL_TIME, Window
from kinesis_vcr.runtime.errors import VcrError
from kinesis_vcr.storage.store import StoreError
from tests.support.archives import (
    T0,
    get_payloads,
    list_chunk_files,
    list_index_files,
    make_sequence_number,
    make_shard_id,
)

MIDNIGHT_MS = T0 + DAY_MS // 2
HALF = 2**127


def write_chunks(shard, times):
    """A chunk of one record per time. Each payload is the record's number."""
    return [shard.write([("key", b"%d" % (shard.count + 1), time)]) for time in times]


def list_gaps(builder, window=ALL_TIME):
    return [(gap.kind, gap.since, gap.until) for gap in select(builder.archive, window).gaps]


def test_a_chunk_is_what_the_java_tool_writes(builder):
    builder.open_shard().write([("a", b"hi", T0), (None, b"", T0), ("é", b"\xff\xfe\x00", T0 + 1)])

    [chunk] = list_chunk_files(builder.directory)
    assert (
        chunk.relative_to(builder.directory).as_posix()
        == f"2026-03-01/{make_sequence_number(0, 1)}-{make_sequence_number(0, 3)}"
    )
    assert chunk.read_bytes() == b"aGk=\n\n//4A\n"
    [index] = list_index_files(builder.directory)
    rows = pq.ParquetFile(index).read()
    assert rows["partition_key"].to_pylist() == ["a", None, "é"]
    assert rows["payload_size"].to_pylist() == [2, 0, 3]


def test_names_hold_sequence_numbers_of_maximum_length(builder):
    shard = builder.open_shard()
    rows = shard.build_rows([("a", b"x", T0)] * 2)
    shard.write_rows(rows.set_column(0, "sequence_number", [["8" * 127, "9" * 127]]))

    assert get_payloads(builder.read()) == [b"x", b"x"]
    assert len(list_index_files(builder.directory)[0].name) <= 255


def test_storing_the_same_records_again_is_success(builder):
    for _ in range(2):
        builder.open_shard().write([("a", b"one", T0), ("a", b"two", T0)])

    assert get_payloads(builder.read()) == [b"one", b"two"]


def test_an_index_with_other_bytes_but_the_same_records_is_success(builder):
    builder.open_shard().write([("a", b"one", T0)])
    [index] = list_index_files(builder.directory)
    original = pq.ParquetFile(index)
    with pq.ParquetWriter(index.with_suffix(".new"), original.schema_arrow, compression="gzip") as rewritten:
        rewritten.write_table(original.read())
        rewritten.add_key_value_metadata(original.metadata.metadata)
    index.with_suffix(".new").replace(index)

    builder.open_shard().write([("a", b"one", T0)])

    assert get_payloads(builder.read()) == [b"one"]


@pytest.mark.parametrize("other", [("a", b"two", T0), ("b", b"one", T0), ("a", b"longer", T0)])
def test_other_records_under_the_same_name_stop_the_writer(builder, other):
    builder.open_shard().write([("a", b"one", T0)])

    with pytest.raises(ConflictError, match="Nothing was overwritten"):
        builder.open_shard().write([other])
    assert list_chunk_files(builder.directory)[0].read_bytes() == b"b25l\n"


@pytest.mark.parametrize("writes_before_crash", range(3))
def test_a_crash_between_writes_leaves_no_legacy_chunk_and_no_gap(builder, monkeypatch, writes_before_crash):
    """The index, the marker, then the chunk."""
    shard = builder.open_shard()
    checkpoint = shard.write([("a", b"1", MIDNIGHT_MS - 9)])
    builder.now = MIDNIGHT_MS + 5
    shard.writer.write_watermark(MIDNIGHT_MS - 9)
    create, written = builder.archive.store.create, []

    def create_until_crash(key, content):
        if len(written) == writes_before_crash:
            raise StoreError("crash")
        written.append(key.split("/")[1])
        return create(key, content)

    with monkeypatch.context() as patch:
        patch.setattr(builder.archive.store, "create", create_until_crash)
        with pytest.raises(StoreError):
            shard.write([("a", b"2", MIDNIGHT_MS - 2)])

    assert written == ["index", "late"][:writes_before_crash]
    assert (get_payloads(builder.read()), list_gaps(builder)) == ([b"1"], [])
    builder.open_shard(checkpoint=checkpoint, count=1).write(
        [("a", b"2", MIDNIGHT_MS - 2), ("a", b"3", MIDNIGHT_MS - 1)]
    )
    assert get_payloads(builder.read()) == [b"1", b"2", b"3"]
    assert select(builder.archive, ALL_TIME).findings == ()


def test_a_late_chunk_is_chosen_by_arrival_and_is_not_legacy(builder):
    shard = builder.open_shard()
    builder.now = T0 + 3 * DAY_MS
    write_chunks(shard, [T0])

    assert get_payloads(builder.read(Window(T0, T0 + 1))) == [b"1"]
    assert builder.read(Window(T0 + 2 * DAY_MS, T0 + 5 * DAY_MS)) == []


def test_a_chunk_of_two_dates_is_refused(builder):
    with pytest.raises(ValueError, match="one arrival date"):
        builder.open_shard().write([("a", b"", MIDNIGHT_MS - 1), ("a", b"", MIDNIGHT_MS)])
    assert list_chunk_files(builder.directory) == []


@pytest.mark.parametrize("lost", ["chunk", "index", "both"])
@pytest.mark.parametrize("number", range(3))
def test_any_lost_chunk_or_index_is_a_gap(builder, lost, number):
    """The first and the last too."""
    shard, times = builder.open_shard(), [T0, T0 + 10_000, T0 + 20_000]
    write_chunks(shard, times)
    shard.writer.write_watermark(T0 + 30_000)
    chunk, index = list_chunk_files(builder.directory)[number], list_index_files(builder.directory)[number]
    for path in {"chunk": [chunk], "index": [index], "both": [chunk, index]}[lost]:
        path.unlink()

    for window in [ALL_TIME, Window(times[number], times[number] + 1)]:
        [(kind, since, until)] = list_gaps(builder, window)
        assert since <= times[number] <= until
        assert kind == FindingKind.GAP or number == 0
    assert get_payloads(builder.read()) == [b"%d" % (n + 1) for n in range(3) if n != number]


def test_a_lost_date_is_a_gap_in_a_window_within_it(builder):
    """The nearest link on each side is checked, across dates."""
    write_chunks(builder.open_shard(), [T0, T0 + 5 * DAY_MS, T0 + 9 * DAY_MS])
    shutil.rmtree(builder.directory / "2026-03-06")
    shutil.rmtree(builder.directory / "index/date=2026-03-06")

    assert list_gaps(builder, Window(T0 + 5 * DAY_MS, T0 + 5 * DAY_MS + 1)) == [(FindingKind.GAP, T0, T0 + 9 * DAY_MS)]
    assert list_gaps(builder, Window(T0 + 9 * DAY_MS + 1, T0 + 10 * DAY_MS)) == []


def test_idle_dates_and_time_before_recording_are_no_gap(builder):
    write_chunks(builder.open_shard(), [T0, T0 + 9 * DAY_MS])

    assert list_gaps(builder, Window(T0 + 4 * DAY_MS, T0 + 5 * DAY_MS)) == []
    assert list_gaps(builder, Window(T0 - 9 * DAY_MS, T0 + 1)) == []


def test_expired_records_are_a_gap_only_in_their_own_time(builder):
    write_chunks(builder.open_shard(), [T0, T0 + DAY_MS, T0 + 2 * DAY_MS])
    for directory in ["2026-03-01", "index/date=2026-03-01", "shards"]:
        shutil.rmtree(builder.directory / directory)
    (builder.directory / "0-manifest.json").unlink()

    assert [kind for kind, *_ in list_gaps(builder, Window(T0, T0 + 1))] == [FindingKind.EXPIRED]
    assert list_gaps(builder, Window(T0 + DAY_MS + 1, T0 + 3 * DAY_MS)) == []


def test_records_that_passed_retention_are_a_gap(builder):
    shard = builder.open_shard()
    write_chunks(shard, [T0])
    shard.writer.write_retention_gap(T0 + DAY_MS)
    write_chunks(shard, [T0 + DAY_MS + 5])

    assert list_gaps(builder) == [(FindingKind.GAP, T0, T0 + DAY_MS)]


def test_overlapping_chunks_yield_each_record_once(builder):
    records = [("a", b"1", T0), ("a", [b"2.0", b"2.1"], T0), ("a", b"3", T0), ("a", b"4", T0)]
    checkpoint = builder.open_shard().write(records[:1])
    builder.open_shard().write(records[:2])
    builder.open_shard(checkpoint=checkpoint, count=1).write(records[1:])
    builder.open_shard(checkpoint=checkpoint, count=1).write(records[1:3])

    assert get_payloads(builder.read()) == [b"1", b"2.0", b"2.1", b"3", b"4"]
    assert list_gaps(builder) == []


def test_parents_come_first_regardless_of_arrival_times(builder):
    """Also across a shard that had no records."""
    parent = builder.open_shard(0)
    write_chunks(parent, [T0 + 900, T0 + 100])
    parent.writer.write_end()
    left = builder.open_shard(1, hash_range=(0, HALF - 1), parents=[0])
    builder.open_shard(2, hash_range=(HALF, 2 * HALF - 1), parents=[0]).writer.write_end()
    write_chunks(left, [T0 + 50])
    left.writer.write_end()
    write_chunks(builder.open_shard(3, hash_range=(0, 2 * HALF - 1), parents=[1, 2]), [T0])

    assert [(shard, data) for shard, _, data in builder.read()] == [
        (make_shard_id(number), data) for number, data in [(0, b"1"), (0, b"2"), (1, b"1"), (3, b"1")]
    ]
    assert list_gaps(builder) == []


def test_a_parent_without_its_end_is_a_gap(builder):
    parent = builder.open_shard(0)
    write_chunks(parent, [T0])
    parent.writer.write_end()
    write_chunks(builder.open_shard(1, hash_range=(0, 2 * HALF - 1), parents=[0]), [T0 + 5])
    (builder.directory / "shards" / make_shard_id(0) / "end.json").unlink()

    assert [kind for kind, *_ in list_gaps(builder)] == [FindingKind.GAP]


def test_the_archive_is_complete_through_its_slowest_shard(builder):
    window = Window(T0, T0 + 60_000)
    write_chunks(builder.open_shard(0, of=2), [T0 + 40_000])
    assert select(builder.archive, window).complete_through is None

    idle = builder.open_shard(1, of=2)
    idle.writer.write_watermark(T0 + 10_000)
    assert select(builder.archive, window).complete_through == T0 + 10_000

    idle.writer.write_watermark(T0 + 90_000)
    assert select(builder.archive, window).complete_through == T0 + 40_000


def test_another_stream_is_refused(builder):
    write_chunks(builder.open_shard(), [T0])
    arn = "arn:aws:kinesis:us-east-1:123456789012:stream/orders"

    check_stream(builder.archive, arn, builder.began_at)
    for other in [(arn, builder.began_at + 1), (arn.replace("east", "west"), builder.began_at)]:
        with pytest.raises(VcrError, match=r"belongs to another stream.*new prefix"):
            check_stream(builder.archive, *other)


def test_only_checkpoints_that_were_stored_here_are_recognized(builder):
    [position] = write_chunks(builder.open_shard(), [T0])

    assert contains_any_checkpoint(builder.archive, {make_shard_id(0): position}, set())
    assert not contains_any_checkpoint(builder.archive, {make_shard_id(0): Position(make_sequence_number(0, 7))}, set())


@pytest.mark.parametrize("where", ["index name", "start.json"])
def test_a_newer_version_is_refused_by_name(builder, where):
    write_chunks(builder.open_shard(), [T0])
    if where == "index name":
        [index] = list_index_files(builder.directory)
        index.rename(index.with_name("v3-anything.parquet"))
    else:
        (builder.directory / "shards" / make_shard_id(0) / where).write_text(json.dumps({"format_version": 3}))

    with pytest.raises(NewerFormatError, match="format version 3"):
        builder.read()


def test_a_window_is_exact_to_the_record_when_arrival_times_decrease(builder):
    times = [T0 + offset for offset in (5, 1, 9, 2, 8, 3)]
    builder.open_shard().write([("a", b"%d" % (time - T0), time) for time in times])

    assert get_payloads(builder.read(Window(T0 + 2, T0 + 8))) == [b"5", b"2", b"3"]


def test_a_changed_byte_is_never_yielded(builder):
    builder.open_shard().write([("a", bytes([n]) * 400_000, T0) for n in range(6)])
    [chunk] = list_chunk_files(builder.directory)
    chunk.write_bytes(chunk.read_bytes().replace(base64.b64encode(b"\5" * 3), b"AAAA", 1))

    with pytest.raises(DamageError, match=rf"line 6 fail their checksum.*{chunk.name}"):
        builder.read()


def test_a_loss_is_not_expiry_while_older_chunks_are_left(builder):
    write_chunks(builder.open_shard(0, of=2), [T0 + DAY_MS])
    write_chunks(builder.open_shard(1, of=2), [T0 + 3 * DAY_MS, T0 + 5 * DAY_MS])
    for directory in ["2026-03-04", "index/date=2026-03-04", "shards"]:
        shutil.rmtree(builder.directory / directory)
    (builder.directory / "0-manifest.json").unlink()

    assert (FindingKind.GAP, None, T0 + 3 * DAY_MS) in list_gaps(builder)


def test_an_index_larger_than_one_read_is_read_in_ranges(builder):
    generator = random.Random(0)
    records = [(generator.randbytes(100).hex(), b"%d" % number, T0) for number in range(20_000)]
    builder.open_shard().write(records)

    assert list_index_files(builder.directory)[0].stat().st_size > 2 * 10**6
    assert [(key, data) for _, key, data in builder.read()] == [(key, data) for key, data, _ in records]
