"""Replays of a filtered archive, of a compacted one, and of a live stream."""

import json

import pytest

from kinesis_vcr import api
from kinesis_vcr.model.timestamps import get_now_ms
from kinesis_vcr.sources.filters import RecordFilter
from tests.replay.support import (
    build_archive,
    build_command,
    group_by_key,
    list_received,
    plan_day,
    play_day,
    play_until_denied,
)
from tests.support.archives import T0, make_sequence_number
from tests.support.commands import run

EVENTS = [(f"key-{n % 7}", json.dumps({"id": n, "type": "ab"[n % 2]}).encode(), T0 + n) for n in range(400)]


@pytest.fixture(autouse=True)
def _target(fake_aws, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fake_aws.create_stream("target", 2)


def test_estimate_counts_and_play_sends_what_cat_shows(fake_aws, tmp_path):
    builder = build_archive(tmp_path / "bucket", EVENTS, shards=3, per_chunk=50)
    builder.flags[1] = "s3://archive"
    fake_aws.configure(buckets={"archive": tmp_path / "bucket"})
    filters = ["--where", "payload.type = 'a' and payload.id >= 100", "--grep", "0,"]

    estimate = run(*build_command(builder, *filters, "--json", verb="estimate")).json()
    run(*build_command(builder, *filters, "--workers", 2))

    assert estimate["records"] == 30
    assert group_by_key(list_received(fake_aws)) == group_by_key(EVENTS[100::10])


def test_a_state_holds_its_filter(fake_aws, tmp_path):
    builder, record_filter = build_archive(tmp_path / "archive", EVENTS, per_chunk=50), RecordFilter(grep='"a"')
    play_until_denied(fake_aws, builder, "state", 5, filter=record_filter)

    for other_filter in (None, RecordFilter(grep='"b"'), RecordFilter(grep='"a"', sample=0.5)):
        with pytest.raises(api.UsageError, match="other arguments"):
            plan_day(builder, state="state", filter=other_filter)
    play_day(builder, "state", filter=record_filter)

    assert group_by_key(list_received(fake_aws)) == group_by_key(EVENTS[::2])


def test_a_sequence_range_needs_no_window(fake_aws, tmp_path):
    archive = build_archive(tmp_path / "archive", EVENTS, per_chunk=50).archive
    record_filter = RecordFilter(from_sequence=make_sequence_number(0, 41), to_sequence=make_sequence_number(0, 120))
    arguments = {"target": "target", "options": api.ReplayOptions(filter=record_filter), "state": "state"}
    fake_aws.fail_next("PutRecords", "AccessDeniedException", after=3)
    with pytest.raises(api.ReplayStoppedError):
        api.replay(api.plan_replay(archive, **arguments))

    api.replay(api.plan_replay(archive, **arguments))

    assert group_by_key(list_received(fake_aws)) == group_by_key(EVENTS[40:120])


def test_a_payload_that_a_filter_cannot_decode_is_refused_or_listed(fake_aws, tmp_path):
    builder = build_archive(tmp_path / "archive", [*EVENTS[:10], ("key", b"\x1f\x8b\x08 truncated gzip", T0 + 10)])
    record_filter = RecordFilter(grep='"a"')
    with pytest.raises(api.VcrError, match="--skip-damaged"):
        play_day(builder, filter=record_filter)
    assert not list_received(fake_aws)

    outcome = play_day(builder, filter=record_filter, skip_damaged=True)

    assert (outcome.records, len(outcome.skipped)) == (5, 1)


def fill_source_stream(fake_aws, records):
    """Put `records` in the last minute of a stream that is resharded half way through them."""
    start_ms = get_now_ms() - 50_000
    fake_aws.create_stream("orders", 2, age_hours=0.1)
    half = len(records) // 2
    fake_aws.load_records(
        "orders", [(key, payload, start_ms + time_ms - T0) for key, payload, time_ms in records[:half]]
    )
    fake_aws.reshard("orders", 3)
    fake_aws.load_records("orders", [(key, payload, get_now_ms()) for key, payload, _ in records[half:]])


def test_a_live_stream_is_replayed_in_order_with_a_filter_and_a_state(fake_aws):
    fill_source_stream(fake_aws, EVENTS)
    fake_aws.configure(shuffle=True, entry_failure_rate=0.05, records_per_page=60)
    arguments = "1m", "--live", "--source-stream", "orders", "--target-stream", "target", "--grep", '"a"', "--json"
    assert run("kinesis-vcr", "estimate", *arguments).json()["records"] == 200
    fake_aws.fail_next("PutRecords", "AccessDeniedException", after=4)
    run("kinesis-vcr", "play", *arguments, "--state", "state", status=1)

    outcome = run("kinesis-vcr", "play", *arguments, "--state", "state", "--fan-out").json()

    assert (outcome["source"], outcome["records"] + outcome["records_before"]) == ("live", 200)
    assert group_by_key(list_received(fake_aws)) == group_by_key(EVENTS[::2])


def test_a_live_replay_into_its_source_follows_the_clock_and_ends(fake_aws):
    fake_aws.create_stream("orders", age_hours=0.1)
    fake_aws.load_records("orders", [("a", b"first", get_now_ms() - 20_000), ("b", b"second", get_now_ms() - 10_000)])

    with api.plan_live_replay("orders", "1m", target="orders", options=api.ReplayOptions(speed=10)) as plan:
        assert plan.writes_to_source
        api.replay(plan)

    first, second = fake_aws.list_stored_records("orders")
    assert (first.data, second.data) == (b"first", b"second")
    assert second.arrival - first.arrival > 500


def test_a_live_window_past_retention_is_a_gap(fake_aws):
    fake_aws.create_stream("orders")
    with api.plan_live_replay("orders", "30h", target="target") as plan, pytest.raises(api.VcrError, match="retention"):
        api.replay(plan)


def test_a_live_shard_that_cannot_be_read_stops_the_replay(fake_aws):
    fake_aws.create_stream("orders", age_hours=0.1)
    fake_aws.configure(denied=["GetRecords"])
    with (
        api.plan_live_replay("orders", "1m", target="target") as plan,
        pytest.raises(api.ReplayStoppedError, match="could not be read"),
    ):
        api.replay(plan)
