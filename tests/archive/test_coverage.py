"""The coverage proof: shards must tile the hash key space over the whole window."""

import json
import shutil
from pathlib import Path

import pytest

from kinesis_vcr import api
from kinesis_vcr.archive.selection import select
from kinesis_vcr.kinesis.shards import HASH_SPACE
from kinesis_vcr.model.timestamps import DAY_MS, get_midnight_ms, get_now_ms, to_date
from kinesis_vcr.model.window import ALL_TIME, Window
from tests.support.archives import T0, ArchiveBuilder, get_payloads, make_shard_id

MINUTE_MS, HOUR_MS = 60_000, 3_600_000
LOWER_HALF, UPPER_HALF = (0, HASH_SPACE // 2 - 1), (HASH_SPACE // 2, HASH_SPACE - 1)
RELEASE_2_ARCHIVE = Path(__file__).parents[1] / "fixtures/golden-archive"


@pytest.fixture
def builder(tmp_path):
    builder = ArchiveBuilder(tmp_path)
    builder.directory = tmp_path / "orders"
    return builder


def get_coverage(builder, window=ALL_TIME):
    return select(builder.archive, window).coverage


def summarize(findings):
    return [(finding.kind, finding.shard_id, finding.since, finding.until) for finding in findings]


def write_split(builder):
    """Record shard 0 and its children 1 and 2, with one record each, and stop cleanly."""
    parent = builder.open_shard(0, buffer_time_ms=0)
    parent.write([("a", b"parent", T0)])
    parent.writer.write_end()
    for number, hash_range in [(1, LOWER_HALF), (2, UPPER_HALF)]:
        child = builder.open_shard(number, hash_range=hash_range, parents=[0], buffer_time_ms=0)
        child.write([("a", b"child", T0 + number)])
        child.writer.write_watermark(T0 + MINUTE_MS, is_final=True)


def delete_shard(directory, number):
    for path in [*directory.glob(f"*/49{number:010}*"), *directory.glob(f"index/*/*{make_shard_id(number)}/*")]:
        path.unlink()
    shutil.rmtree(directory / "shards" / make_shard_id(number))


def start_at_horizon(builder, now_ms):
    """Let the next new shards begin as they do on a stream with 24 hours of retention."""
    builder.now, builder.began_at = now_ms, now_ms - DAY_MS + 5 * MINUTE_MS


def test_a_copy_that_stops_after_any_object_is_never_complete(builder, tmp_path):
    write_split(builder)
    paths = sorted((path for path in builder.directory.rglob("*") if path.is_file()), key=str)
    window = Window(T0, T0 + MINUTE_MS)
    assert not get_coverage(builder, window).partial

    for path in reversed(paths[1:]):
        path.unlink()
        assert get_coverage(builder, window).gaps, path


@pytest.mark.parametrize("number", range(3))
def test_the_loss_of_every_object_of_a_shard_is_a_gap(builder, number):
    write_split(builder)
    delete_shard(builder.directory, number)

    assert [gap.shard_id for gap in get_coverage(builder, Window(T0, T0 + MINUTE_MS)).gaps] == [make_shard_id(number)]


@pytest.mark.parametrize("deleted", ["shards", 1, 2])
def test_a_release_2_archive_without_metadata_or_a_shard_is_partial(tmp_path, deleted):
    directory = shutil.copytree(RELEASE_2_ARCHIVE / "orders", tmp_path / "orders")
    if deleted == "shards":
        shutil.rmtree(directory / "shards")
    else:
        delete_shard(directory, deleted)
    selection = api.select(api.open_archive(tmp_path, "orders"), "2026-03-01")

    with pytest.raises(api.DamageError):
        api.records(selection)


def test_a_child_that_is_first_read_after_the_retention_period_has_a_gap(builder):
    parent = builder.open_shard(0)
    parent.write([("a", b"1", T0)])
    parent.writer.write_end()
    builder.open_shard(1, hash_range=LOWER_HALF, parents=[0]).writer.write_watermark(T0 + 64 * HOUR_MS)
    start_at_horizon(builder, T0 + 64 * HOUR_MS)
    builder.open_shard(2, hash_range=UPPER_HALF, parents=[0])

    assert summarize(get_coverage(builder).gaps) == [("gap", make_shard_id(2), T0, builder.began_at)]


def test_a_parent_that_expired_before_its_end_was_read_has_a_gap(builder):
    builder.open_shard(0).write([("a", b"1", T0)])
    start_at_horizon(builder, T0 + 64 * HOUR_MS)
    for number, hash_range in [(1, LOWER_HALF), (2, UPPER_HALF)]:
        builder.open_shard(number, hash_range=hash_range, parents=[0])

    assert summarize(get_coverage(builder).gaps) == [("gap", make_shard_id(0), T0, builder.began_at)]


def test_a_shard_that_was_idle_for_days_before_its_split_has_no_gap(builder):
    parent = builder.open_shard(0)
    parent.write([("a", b"1", T0)])
    builder.now = T0 + 3 * DAY_MS
    parent.writer.write_watermark(builder.now)
    start_at_horizon(builder, builder.now + 2 * MINUTE_MS)
    parent.writer.write_end()
    children = [builder.open_shard(n, hash_range=half, parents=[0]) for n, half in [(1, LOWER_HALF), (2, UPPER_HALF)]]

    assert get_coverage(builder).gaps == ()
    assert children[0].writer.complete_through_ms == T0 + 3 * DAY_MS


def test_a_retention_gap_survives_the_loss_of_its_document(builder):
    shard = builder.open_shard(buffer_time_ms=0)
    shard.write([("a", b"1", T0)])
    shard.writer.write_retention_gap(T0 + DAY_MS)
    shard.writer.write_watermark(T0 + DAY_MS, is_final=True)
    next(builder.directory.glob("shards/*/gap-*")).unlink()

    assert summarize(get_coverage(builder).gaps) == [("gap", make_shard_id(0), T0, T0 + DAY_MS)]


def test_a_new_lease_table_chains_onto_the_archive(builder):
    """The archived record has left the stream, so reading from the oldest record starts after it."""
    builder.open_shard().write([("a", b"1", T0)])
    builder.open_shard(count=1).write([("a", b"2", T0 + 2 * DAY_MS)])

    assert (get_payloads(builder.read()), get_coverage(builder).gaps) == ([b"1", b"2"], ())


def test_chunks_that_outlive_their_indexes_have_not_expired(builder):
    shard = builder.open_shard()
    for day in range(2):
        shard.write([("a", b"1", T0 + day * DAY_MS)])
    shutil.rmtree(builder.directory / "index/date=2026-03-01")

    assert [problem.kind for problem in api.verify(select(builder.archive, ALL_TIME)).problems] == ["gap"]


def test_todays_first_chunk_cannot_have_expired(tmp_path):
    midnight_ms = get_midnight_ms(to_date(get_now_ms()))
    builder = ArchiveBuilder(tmp_path, began_at=midnight_ms)
    shard = builder.open_shard()
    for offset_ms in (1, 2):
        shard.write([("a", b"1", midnight_ms + offset_ms)])
    for pattern in ("orders/2*/*", "orders/index/*/*/*"):
        min(tmp_path.glob(pattern)).unlink()

    assert [gap.kind for gap in get_coverage(builder).gaps] == ["gap"]


def test_the_time_before_the_recording_is_stated(builder):
    builder.open_shard().write([("a", b"1", T0)])

    coverage = get_coverage(builder, Window(T0 - 6 * DAY_MS, T0))

    assert (summarize(coverage.unrecorded), coverage.partial) == ([("unrecorded", None, None, builder.began_at)], False)
    assert "recording had not begun" in coverage.list_caveats()[0]


@pytest.mark.parametrize(
    ("lag_minutes", "buffer_minutes", "is_final", "expected"),
    [(4, 0, False, "pending"), (7, 1, False, "stalled"), (17, 15, False, "pending"), (60, 1, True, "unrecorded")],
)
def test_the_time_after_the_watermark(tmp_path, lag_minutes, buffer_minutes, is_final, expected):
    through_ms = get_now_ms() - lag_minutes * MINUTE_MS
    builder = ArchiveBuilder(tmp_path, began_at=through_ms - HOUR_MS)
    shard = builder.open_shard(buffer_time_ms=buffer_minutes * MINUTE_MS)
    shard.writer.write_watermark(through_ms, is_final=is_final)

    coverage = get_coverage(builder, Window(builder.began_at, through_ms + DAY_MS))

    assert [(finding.kind, finding.since) for finding in coverage.unarchived] == [(expected, through_ms)]
    assert coverage.partial == (expected == "stalled")
    assert get_coverage(builder, Window(builder.began_at, through_ms)).unarchived == ()


def test_a_shard_that_stopped_while_others_run_is_stalled(tmp_path):
    now_ms = get_now_ms()
    builder = ArchiveBuilder(tmp_path, began_at=now_ms - 2 * HOUR_MS)
    builder.open_shard(0, of=2, buffer_time_ms=0).writer.write_watermark(now_ms - HOUR_MS, is_final=True)
    builder.open_shard(1, of=2, buffer_time_ms=0).writer.write_watermark(now_ms)

    assert [finding.shard_id for finding in get_coverage(builder).stalled] == [make_shard_id(0)]


@pytest.mark.parametrize("clock_error_ms", [-400 * DAY_MS, 0, 400 * DAY_MS])
def test_the_proved_time_does_not_depend_on_the_clock(builder, monkeypatch, clock_error_ms):
    write_split(builder)
    monkeypatch.setattr(builder.archive.store, "get_time_ms", lambda: T0 + clock_error_ms)

    coverage = get_coverage(builder, Window(T0, T0 + HOUR_MS))

    assert coverage.complete_through_ms == T0 + MINUTE_MS
    assert [finding.since for finding in coverage.unarchived] == [T0 + MINUTE_MS]


def test_the_proof_survives_the_expiry_of_start_documents(builder):
    write_split(builder)
    for path in builder.directory.glob("shards/*/start.json"):
        path.unlink()

    selection = select(builder.archive, Window(T0, T0 + MINUTE_MS))

    assert (selection.findings, selection.coverage.list_gate_failures()) == ((), [])


def test_a_release_2_shard_with_an_unknown_hash_range_fails_gates_but_is_no_gap(tmp_path):
    directory = shutil.copytree(RELEASE_2_ARCHIVE / "orders", tmp_path / "orders")
    path = directory / "shards" / make_shard_id(3) / "start.json"
    placeholder = {"starting_hash_key": "0", "ending_hash_key": str(HASH_SPACE - 1), "starting_sequence_number": "0"}
    path.write_text(json.dumps(json.loads(path.read_text()) | placeholder | {"parents": [], "recorded_parents": []}))

    coverage = select(api.open_archive(tmp_path, "orders"), Window(T0, T0 + MINUTE_MS)).coverage

    assert not coverage.partial
    assert "hash range" in coverage.list_gate_failures()[0]


def test_select_accepts_the_command_lines_forms(builder):
    shards = [builder.open_shard(number, of=3) for number in range(3)]
    for shard in shards:
        shard.write([("customer-42", b"%d" % shard.number, T0), ("c", b"other", T0)])

    def read_payloads(**filters):
        return [record.data for record in api.records(api.select(builder.archive, "2026-03-01", **filters))]

    assert read_payloads(keys="customer-42") == [b"0", b"1", b"2"]
    for shard_ids in ["0, 2", ["0", "2"], [0, make_shard_id(2)]]:
        assert read_payloads(keys=["customer-42"], shard_ids=shard_ids) == [b"0", b"2"]
    assert read_payloads(shard_ids=0) == [b"0", b"other"]


@pytest.mark.parametrize(
    ("path", "stream", "expected"),
    [
        (".", "order", "It holds: 'orders'"),
        ("typo", "orders", "empty or does not exist"),
        ("orders", "orders", "prefix of one stream: pass --archive .* --source-stream orders"),
    ],
)
def test_a_misspelt_stream_or_location_is_an_error(builder, tmp_path, path, stream, expected):
    builder.open_shard().write([("a", b"1", T0)])

    with pytest.raises(api.VcrError, match=expected):
        api.select(api.open_archive(tmp_path / path, stream), "2h")
