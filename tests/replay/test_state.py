"""A state remembers what was not sent, belongs to one target, and has one user at a time."""

import json
import os
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from random import Random
from threading import Event

import pytest

from kinesis_vcr.model.timestamps import get_now_ms
from kinesis_vcr.replay import coordinator, read_scheduler, state_store
from kinesis_vcr.replay.coordinator import ReplayIncompleteError, ReplayStoppedError, replay
from kinesis_vcr.replay.options import ReplayOptions
from kinesis_vcr.replay.partitioning import create_parts
from kinesis_vcr.replay.plan import plan_replay
from kinesis_vcr.runtime.errors import UsageError, VcrError
from kinesis_vcr.runtime.workers import Workers
from tests.replay.support import (
    build_archive,
    build_command,
    generate_records,
    group_by_key,
    list_received,
    plan_day,
    play_day,
    play_until_denied,
)
from tests.support.archives import T0, ArchiveBuilder, list_chunk_files, list_index_files
from tests.support.commands import find_executable, run, start, wait_until


@pytest.fixture
def state(fake_aws, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fake_aws.configure(limits=False)
    fake_aws.create_stream("target", 2)
    return str(tmp_path / "state.json")


def list_sorted(records):
    return sorted(record[:2] for record in records)


def open_running_shards(tmp_path, lag_ms):
    """Return an archive whose recorder has stored 40 records of two shards, and those shards."""
    arrival_ms = get_now_ms() - lag_ms
    builder = ArchiveBuilder(tmp_path / "archive", began_at=arrival_ms - 60_000)
    shards = [builder.open_shard(number, of=2, buffer_time_ms=0) for number in range(2)]
    for shard in shards:
        shard.write([(f"key-{n}", b"early %d %d" % (shard.number, n), arrival_ms) for n in range(20)])
        shard.writer.write_watermark(arrival_ms)
    return builder, shards


def write_remaining_records(shards, lag_ms):
    for shard in shards:
        shard.write([("late", b"late %d" % shard.number, get_now_ms() - lag_ms)])
        shard.writer.write_watermark(get_now_ms() + 10_000)


def plan_last_hour(builder, state, **options):
    return plan_replay(builder.archive, "1h", target="target", state=state, options=ReplayOptions(**options))


def test_it_waits_for_a_running_recorder_and_sends_what_appears(fake_aws, tmp_path, state, monkeypatch):
    monkeypatch.setattr(coordinator, "_PENDING_POLL_SECONDS", 0.05)
    builder, shards = open_running_shards(tmp_path, 60_000)

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(replay, plan_last_hour(builder, state))
        wait_until(lambda: len(list_received(fake_aws)) == 40)
        assert not future.done()
        write_remaining_records(shards, 50_000)

    assert (future.result().records, future.result().finished, len(list_received(fake_aws))) == (42, True, 42)


@pytest.mark.parametrize(("lag_ms", "worker_count"), [(60_000, 1), (30 * 60_000, 2)], ids=["running", "stalled"])
def test_a_later_run_sends_what_was_not_archived_yet(fake_aws, tmp_path, state, lag_ms, worker_count):
    builder, shards = open_running_shards(tmp_path, lag_ms)
    with pytest.raises(ReplayIncompleteError, match="not archived") as stopped:
        replay(plan_last_hour(builder, state, wait_seconds=0), workers=Workers(worker_count))
    assert (stopped.value.exit_status, stopped.value.outcome.records, stopped.value.outcome.finished) == (3, 40, False)
    assert replay(plan_last_hour(builder, state, wait_seconds=0, allow_gaps=True)).records == 0
    write_remaining_records(shards, lag_ms - 1000)

    assert replay(plan_last_hour(builder, state)).records == 2
    assert len(set(list_received(fake_aws))) == len(list_received(fake_aws)) == 42


def test_play_exits_3_when_the_recorder_is_dead(fake_aws, tmp_path, state):
    builder, _ = open_running_shards(tmp_path, 30 * 60_000)
    result = run("kinesis-vcr", "play", "1h", *builder.flags, "--target-stream", "target", "--json", status=3)
    assert (result.json()["records"], result.json()["finished"], result.json()["partial"]) == (40, False, True)
    assert "To continue" in result.stderr


def test_the_window_ends_at_the_first_plan_so_a_replay_never_reads_its_own_output(fake_aws, tmp_path):
    fake_aws.create_stream("orders")
    started_ms, state = get_now_ms(), str(tmp_path / "state")
    builder = ArchiveBuilder(tmp_path / "archive", began_at=started_ms - 60_000)
    shard = builder.open_shard()
    shard.write([("a", b"original", started_ms - 1000)])

    def plan_open_window():
        return plan_replay(builder.archive, str(started_ms - 30_000), target="orders", state=state)

    stop = Event()
    stop.set()
    with pytest.raises(ReplayStoppedError):
        replay(plan_open_window(), stop=stop)
    shard.write([("a", b"replayed", get_now_ms() + 1)])

    assert "the target is the source stream" in plan_open_window().warnings[0]
    replay(plan_open_window())
    assert list_received(fake_aws, "orders") == [("a", b"original")]


@pytest.mark.parametrize(("answer", "flags", "record_count"), [(b"n\n", [], 0), (b"y\n", [], 5), (b"", ["--yes"], 5)])
def test_a_terminal_is_asked_before_a_replay_into_the_source(fake_aws, tmp_path, answer, flags, record_count):
    fake_aws.create_stream("orders")
    _, *arguments = build_command(build_archive(tmp_path, generate_records(5, 5)), "--target-stream", "orders", *flags)
    controller, terminal = os.openpty()
    os.write(controller, answer)

    result = subprocess.run(
        [find_executable("kinesis-vcr"), *arguments], stdin=terminal, stderr=terminal, check=False, timeout=120
    )

    os.close(controller)
    os.close(terminal)
    assert (result.returncode, len(list_received(fake_aws, "orders"))) == (0 if record_count else 1, record_count)


def test_skipped_damage_stays_listed_until_it_is_repaired_and_sent(fake_aws, tmp_path, state):
    records = generate_records(400, 10)
    builder = build_archive(tmp_path / "archive", records, per_chunk=100)
    chunk = list_chunk_files(tmp_path / "archive/orders")[1]
    content = chunk.read_bytes()
    chunk.write_bytes(b"AAAA" + content[4:])

    assert len(play_until_denied(fake_aws, builder, state, 20, skip_damaged=True).skipped) == 1
    assert len(play_day(builder, state, skip_damaged=True).skipped) == 1
    assert list_sorted(list_received(fake_aws)) == list_sorted(records[:100] + records[200:])
    chunk.write_bytes(content)
    with pytest.raises(VcrError, match=r"(?s)An earlier run with --skip-damaged.*after later records"):
        play_day(builder, state)

    assert play_day(builder, state, skip_damaged=True).skipped == ()
    assert list_sorted(list_received(fake_aws)) == list_sorted(records)
    assert play_day(builder, state).records == 0


@pytest.mark.parametrize("seed", range(6))
def test_records_that_are_restored_between_runs_are_sent_exactly_once(fake_aws, tmp_path, state, monkeypatch, seed):
    """Hide or corrupt random chunks, and restore them one at a time between interrupted runs."""
    monkeypatch.setattr(read_scheduler, "_MAX_RANGE_BYTES", 15_000)
    if seed % 3 == 2:  # Fewer open shards than there are shards makes the readers pause between chunks.
        monkeypatch.setattr(read_scheduler, "MAX_OPEN_SHARDS", 1)
    random, records = Random(seed), generate_records(480, 60, seed=seed, interval_ms=2000)
    builder = build_archive(tmp_path / "archive", records, shards=2, per_chunk=30)
    chunks, indexes = list_chunk_files(tmp_path / "archive/orders"), list_index_files(tmp_path / "archive/orders")
    hidden = []
    for index in random.sample(range(len(chunks)), 4):
        paths = [chunks[index], indexes[index]][: random.randint(1, 2)]
        hidden.append({path: path.read_bytes() for path in paths})
        for path in paths:
            path.unlink()
        if len(paths) == 1 and random.random() < 0.5:
            paths[0].write_bytes(b"AAAA" + hidden[-1][paths[0]][4:])
    options = {"allow_gaps": True, "skip_damaged": True}

    for contents in hidden:
        fake_aws.configure(entry_failure_rate=0.3)
        fake_aws.fail_next("PutRecords", "AccessDeniedException", after=random.randint(0, 4))
        with suppress(ReplayStoppedError):
            play_day(builder, state, **options)
        for path, content in contents.items():
            path.write_bytes(content)
    for _ in hidden:  # A run that finished early has left its injected failure unused.
        with suppress(ReplayStoppedError):
            play_day(builder, state, **options)

    assert play_day(builder, state, **options).skipped == ()
    assert list_sorted(list_received(fake_aws)) == list_sorted(records)


def test_a_gap_that_was_passed_and_then_restored_needs_the_flag_again(fake_aws, tmp_path, state):
    records = generate_records(400, 10)
    builder = build_archive(tmp_path / "archive", records, per_chunk=100)
    chunk = list_chunk_files(tmp_path / "archive/orders")[1]
    chunk.rename(tmp_path / "hidden")
    play_until_denied(fake_aws, builder, state, 20, allow_gaps=True)
    (tmp_path / "hidden").rename(chunk)

    with pytest.raises(VcrError, match="An earlier run with --allow-gaps"):
        play_day(builder, state)
    play_day(builder, state, allow_gaps=True)

    assert list_sorted(list_received(fake_aws)) == list_sorted(records)


@pytest.mark.parametrize("in_s3", [False, True], ids=["file", "s3"])
def test_a_second_run_on_one_state_is_refused(fake_aws, tmp_path, state, monkeypatch, in_s3):
    monkeypatch.setattr(state_store, "_LEASE_RENEWAL_SECONDS", 0.1)
    fake_aws.configure(buckets={"states": tmp_path}, latency=0.01)
    state = "s3://states/state.json" if in_s3 else state
    records = generate_records(20, 2)
    builder = build_archive(tmp_path / "archive", records)
    first_plan, second_plan = plan_day(builder, state=state), plan_day(builder, state=state)
    fake_aws.configure(failing_shards={f"shardId-{n:012}": "ProvisionedThroughputExceededException" for n in range(2)})

    with ThreadPoolExecutor(1) as executor:
        future = executor.submit(replay, first_plan)
        try:
            wait_until(lambda: fake_aws.get_counters().calls.get("PutRecords"))
            with pytest.raises(VcrError, match="is in use by"):
                play_day(builder, state)
        finally:
            fake_aws.configure(failing_shards={})
        assert future.result().records == 20
    with pytest.raises(VcrError, match="Another run changed"):
        replay(second_plan)

    assert group_by_key(list_received(fake_aws)) == group_by_key(records)
    assert json.loads((tmp_path / "state.json").read_text())["lease"] is None
    assert not list(tmp_path.glob(".*"))


def test_a_target_that_was_created_again_is_refused(fake_aws, tmp_path, state):
    builder = build_archive(tmp_path / "archive", generate_records(50, 5))
    play_until_denied(fake_aws, builder, state, 2)
    fake_aws.create_stream("target", 2, age_hours=0)

    with pytest.raises(UsageError, match="created again"):
        play_day(builder, state)


def test_a_state_of_many_parts_continues_on_the_given_workers(fake_aws, tmp_path, state, monkeypatch):
    records = generate_records(3000, 600)
    builder = build_archive(tmp_path / "archive", records, shards=4)
    fake_aws.create_stream("target", 1025)
    with monkeypatch.context() as patch:
        patch.setattr(coordinator, "create_parts", lambda initial, _: create_parts(initial, 1025))
        play_until_denied(fake_aws, builder, state, 3)

    assert len(plan_day(builder, state=state).state.parts) == 1025
    play_day(builder, state, Workers(1))

    assert group_by_key(list_received(fake_aws)) == group_by_key(records)


def test_the_next_run_deletes_what_a_killed_one_left(fake_aws, tmp_path, state, monkeypatch):
    (tmp_path / "tmp").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "tmp"))
    builder = build_archive(tmp_path / "archive", generate_records(40, 20))
    fake_aws.configure(failing_shards={"shardId-000000000000": "ProvisionedThroughputExceededException"})
    with start(*build_command(builder, "--workers", 2, "--state", state), env={"TMPDIR": tmp_path / "tmp"}) as process:
        process.wait_for(lambda: fake_aws.get_counters().calls.get("PutRecords"))
        process.kill()
    assert list(tmp_path.glob("tmp/kinesis-vcr-*"))
    fake_aws.configure(failing_shards={})

    play_day(builder, state)

    assert (list(tmp_path.glob("tmp/kinesis-vcr-*")), list(tmp_path.glob(".*"))) == ([], [])


@pytest.mark.parametrize("key", ["no\u00a0break", "it's\ta\x1b[2Jb"])
def test_the_printed_command_works_in_a_shell_for_any_key(fake_aws, tmp_path, state, key):
    builder = build_archive(
        tmp_path / "archive", [(key, b"%d" % n, T0 + n) for n in range(3)] + [("other", b"", T0 + 9)]
    )
    fake_aws.fail_next("PutRecords", "AccessDeniedException", after=1)
    failed = run(*build_command(builder, "--key", key), status=1)

    command = failed.stderr.rstrip("\n").rpartition("\n")[2].replace("kinesis-vcr", find_executable("kinesis-vcr"), 1)
    subprocess.run(["/bin/bash", "-c", command], check=True, timeout=120)

    assert "\x1b" not in failed.stderr
    assert list_received(fake_aws) == [(key, b"0"), (key, b"1"), (key, b"2")]
