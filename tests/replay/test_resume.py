"""A replay that is stopped, killed or refused continues where it was."""

import json
import os
import signal
from threading import Event

import pytest

from kinesis_vcr.model.timestamps import get_now_ms
from kinesis_vcr.replay import state_store
from kinesis_vcr.replay.coordinator import ReplayStoppedError, replay
from kinesis_vcr.replay.plan import plan_replay
from kinesis_vcr.runtime.errors import UsageError, VcrError
from kinesis_vcr.runtime.workers import Workers
from tests.replay.support import (
    build_archive,
    build_command,
    generate_records,
    group_by_key,
    list_received,
    parse_resume_command,
    plan_day,
    play_day,
    remove_repeats,
)
from tests.support.archives import ArchiveBuilder
from tests.support.cluster import Cluster
from tests.support.commands import run, start, wait_until


def has_accepted(fake_aws, count):
    return lambda: fake_aws.get_counters().accepted >= count


@pytest.mark.parametrize(
    ("number", "flags"), [(signal.SIGINT, []), (signal.SIGTERM, []), (signal.SIGINT, ["--workers", "2"])]
)
def test_a_signal_repeats_nothing_even_with_no_state_given(fake_aws, tmp_path, number, flags):
    records = generate_records(5000, [*["busy"] * 10, *map(str, range(500))])
    builder = build_archive(tmp_path / "archive", records, shards=3, per_chunk=700)
    fake_aws.configure(latency=0.01, shuffle=True, entry_failure_rate=0.05)
    fake_aws.create_stream("target", 2)

    with start(*build_command(builder, *flags), cwd=tmp_path) as process:
        process.wait_for(has_accepted(fake_aws, 600))
        stopped = process.press_ctrl_c() if number == signal.SIGINT else process.stop(number)

    sent = len(list_received(fake_aws))
    assert stopped.returncode == 128 + number
    assert sent < 5000
    assert f"Sent so far: {sent:,} records" in stopped.stderr
    rest = run(*parse_resume_command(stopped), "--json").json()
    assert (rest["records_before"], rest["records"]) == (sent, 5000 - sent)
    assert group_by_key(list_received(fake_aws)) == group_by_key(records)


def test_a_kill_loses_nothing_and_repeats_little_with_the_state_in_s3(fake_aws, tmp_path, monkeypatch):
    monkeypatch.setattr(state_store, "_LEASE_TIMEOUT_SECONDS", 0.1)
    records = generate_records(5000, 400)
    (tmp_path / "bucket").mkdir()
    fake_aws.configure(buckets={"archive": tmp_path / "bucket"}, shuffle=True)
    builder = build_archive(tmp_path / "bucket", records, shards=2)
    builder.flags[1] = "s3://archive"
    fake_aws.create_stream("target")
    arguments = build_command(builder, "--state", "s3://archive/replays/one.json")

    with start(*arguments) as process:
        process.wait_for(has_accepted(fake_aws, 3500))
        process.kill()
    play_day(ArchiveBuilder("s3://archive"), "s3://archive/replays/one.json")

    assert group_by_key(remove_repeats(list_received(fake_aws))) == group_by_key(records)
    assert len(list_received(fake_aws)) <= 5000 + 2000


@pytest.mark.parametrize("options", [{}, {"aggregate": True}, {"keys": ["key-1", "key-2"]}], ids=str)
def test_many_stops_add_up_to_one_replay(fake_aws, tmp_path, options):
    records = generate_records(1500, 20, size=1500)
    builder, state = build_archive(tmp_path / "archive", records, shards=2, per_chunk=100), str(tmp_path / "state")
    fake_aws.configure(shuffle=True, entry_failure_rate=0.2, limits=False)
    fake_aws.create_stream("target", 2)

    for _ in range(3):
        fake_aws.fail_next("PutRecords", "AccessDeniedException", after=2)
        with pytest.raises(ReplayStoppedError, match="AccessDenied"):
            play_day(builder, state, **options)
    play_day(builder, state, **options)

    expected_keys = options.get("keys")
    assert group_by_key(list_received(fake_aws)) == group_by_key(
        r for r in records if not expected_keys or r[0] in expected_keys
    )


def test_progress_is_by_position_so_other_chunks_may_hold_the_records(fake_aws, tmp_path):
    records, state = generate_records(900, 30), str(tmp_path / "state")
    builder = build_archive(tmp_path / "archive", records, per_chunk=250)
    fake_aws.create_stream("target")
    fake_aws.fail_next("PutRecords", "KMSDisabledException", after=12)
    with pytest.raises(ReplayStoppedError):
        play_day(builder, state)
    (tmp_path / "archive").rename(tmp_path / "old")

    play_day(build_archive(tmp_path / "archive", records, per_chunk=70), state)

    assert group_by_key(list_received(fake_aws)) == group_by_key(records)


def test_a_fatal_error_reports_the_count_and_how_to_continue(fake_aws, tmp_path):
    records = generate_records(500, 50)
    builder = build_archive(tmp_path / "my archive", records)
    fake_aws.create_stream("target")
    fake_aws.fail_next("PutRecords", "AccessDeniedException", after=3)

    failed = run(*build_command(builder), status=1, cwd=tmp_path)

    assert "AccessDenied" in failed.stderr
    assert f"Sent so far: {len(list_received(fake_aws))} records" in failed.stderr
    run(*parse_resume_command(failed))
    assert "Nothing is left to send" in run(*parse_resume_command(failed)).stdout
    assert group_by_key(list_received(fake_aws)) == group_by_key(records)


def test_an_age_does_not_move(fake_aws, tmp_path):
    now, state = get_now_ms(), str(tmp_path / "state")
    builder = ArchiveBuilder(tmp_path / "archive", began_at=now - 120_000)
    builder.open_shard().write([("a", b"early", now - 1000)])
    fake_aws.create_stream("target")
    stop = Event()
    stop.set()
    first = plan_replay(builder.archive, "1m", target="target", state=state)
    with pytest.raises(ReplayStoppedError) as stopped:
        replay(first, stop=stop)

    again = plan_replay(builder.archive, "1m", target="target", state=state)

    assert stopped.value.interrupted
    assert again.coverage.window == first.coverage.window
    assert replay(again).records == 1


def test_changed_arguments_are_refused(fake_aws, tmp_path):
    builder, state = build_archive(tmp_path / "archive", generate_records(20, 5)), str(tmp_path / "state")
    fake_aws.create_stream("target")
    fake_aws.create_stream("other")
    play_day(builder, state)

    changes = {
        "target": "other",
        "keys": ["key-1"],
        "ordered": False,
        "aggregate": True,
        "random_keys": True,
        "speed": 2,
    }
    for name, value in changes.items():
        with pytest.raises(UsageError, match="other arguments"):
            plan_day(builder, state=state, **{name: value})
    with pytest.raises(UsageError, match="the window was 2026-03-01 and is 2026-03-01T12:00 now"):
        plan_replay(builder.archive, "2026-03-01T12:00", target="target", state=state)
    assert play_day(builder, state, capacity=0.5).records == 0


def test_a_file_that_is_no_state_is_left_alone(fake_aws, tmp_path):
    builder, notes = build_archive(tmp_path / "archive", generate_records(20, 5)), tmp_path / "notes.json"
    notes.write_text('{"mine": 1}')
    fake_aws.create_stream("target")
    with pytest.raises(UsageError, match="not a replay state"):
        play_day(builder, str(notes))
    with pytest.raises(VcrError, match=r"Not a directory|File exists"):
        play_day(builder, str(notes / "state"))
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(UsageError, match="does not name a file"):
        play_day(builder, str(tmp_path / "pipe"))
    assert json.loads(notes.read_text()) == {"mine": 1}
    assert not list_received(fake_aws)


def test_a_state_keeps_its_parts_whatever_the_workers(fake_aws, tmp_path):
    records, state = generate_records(2000, 100), str(tmp_path / "state")
    builder = build_archive(tmp_path / "archive", records, shards=4)
    fake_aws.create_stream("target", 4)
    fake_aws.fail_next("PutRecords", "AccessDeniedException", after=5)
    with pytest.raises(ReplayStoppedError):
        play_day(builder, state, Workers(2))
    fake_aws.reshard("target", 3)

    play_day(builder, state)

    assert group_by_key(list_received(fake_aws)) == group_by_key(records)


def test_a_dask_cluster_sends_the_same_and_a_killed_worker_loses_nothing(fake_aws, tmp_path):
    records = generate_records(7000, 500)
    builder = build_archive(tmp_path, records, shards=4)
    fake_aws.configure(shuffle=True, entry_failure_rate=0.02)
    with Cluster() as cluster:
        fake_aws.create_stream("target", 8)
        run(*build_command(builder, "--scheduler", cluster.address))
        assert group_by_key(list_received(fake_aws)) == group_by_key(records)

        fake_aws.create_stream("target", 2)
        fake_aws.get_counters(reset=True)
        with start(*build_command(builder, "--scheduler", cluster.address, "--json")) as process:
            process.wait_for(lambda: fake_aws.get_counters().shards.get("target"))
            wait_until(
                lambda: (
                    len(shards := fake_aws.get_counters().shards["target"]) == 2
                    and min(s.accepted for s in shards.values()) > 1500
                )
            )
            cluster.workers[0].kill()
            ended = process.wait()

    assert ended.returncode == 0, ended.stderr
    assert ended.json()["records"] == 7000
    assert group_by_key(remove_repeats(list_received(fake_aws))) == group_by_key(records)
    assert len(list_received(fake_aws)) < 7000 + 1500
