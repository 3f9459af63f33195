"""The rate limiter and the send queue against simulated shards and a simulated clock; then real runs."""

import json
from collections import defaultdict
from random import Random

import numpy as np
import pytest

from kinesis_vcr.kinesis.put_records import PutResult
from kinesis_vcr.kinesis.shards import make_even_shards
from kinesis_vcr.replay import target_health
from kinesis_vcr.replay.coordinator import ReplayStoppedError, replay
from kinesis_vcr.replay.entries import Entries
from kinesis_vcr.replay.rate_limiter import ShardRateLimiter
from kinesis_vcr.replay.send_queue import SendQueue
from kinesis_vcr.runtime.workers import Workers
from tests.replay.support import (
    build_archive,
    build_command,
    generate_records,
    group_by_key,
    list_received,
    plan_day,
    play_day,
)
from tests.support.archives import T0, hash_partition_key, make_shard_id
from tests.support.commands import start

MIB = 2**20


def build_entries(hash_prefixes, size, first=0):
    """Return entries whose fragments are their consecutive numbers."""
    numbers, ones = np.arange(first, first + len(hash_prefixes)), np.ones(len(hash_prefixes), np.int64)
    fragments = np.column_stack([numbers, numbers]).astype(object)
    return Entries(fragments, np.array(hash_prefixes, np.uint64), ones * size, numbers, ones, ones)


def apply_response(queue, request, is_stored, is_throttled):
    queue.acknowledge(request.slots[queue.apply_result(request, PutResult(is_stored, is_throttled))])


def simulate_shard(size, seconds, *, capacity=1.0, get_free_fraction=lambda now: 1):
    """Saturate one shard. Return the fraction of its limit that each second used, and the fraction throttled."""
    queue = SendQueue(ShardRateLimiter(make_even_shards(1), capacity), "none")
    queue.add(build_entries([0] * 1000 * seconds, size), 0)
    cost, tokens, used, throttled_count, sent_count = max(1 / 1000, size / MIB), 1, np.zeros(seconds), 0, 0
    for now in np.arange(0, seconds, 0.1):
        tokens = min(tokens + 0.1 * get_free_fraction(now), get_free_fraction(now))
        for request in queue.take_requests(now, np.inf):
            is_stored = np.arange(len(request.slots)) < max(int(tokens / cost), tokens >= 0.99)
            apply_response(queue, request, is_stored, ~is_stored)
            tokens -= is_stored.sum() * cost
            used[int(now)] += is_stored.sum() * cost
            throttled_count, sent_count = throttled_count + (~is_stored).sum(), sent_count + len(is_stored)
    return used, throttled_count / sent_count


@pytest.mark.parametrize("size", [20, 1000, 50_000, 400_000, MIB])
def test_it_holds_the_limit_without_being_throttled(size):
    used, throttled = simulate_shard(size, 60)
    assert 0.95 < used.mean() <= 1.01
    assert throttled < 0.02


def test_a_record_larger_than_a_second_s_allowance_is_sent():
    assert simulate_shard(5 * MIB, 60)[0].mean() > 0.85


def test_capacity_leaves_room_in_every_second():
    used, _ = simulate_shard(100, 20, capacity=0.25)
    assert 0.24 < used.min() <= used.max() < 0.26


def test_it_backs_off_for_others_and_comes_back_when_they_leave():
    used, throttled = simulate_shard(100, 60, get_free_fraction=lambda now: 0.3 if now < 40 else 1)
    assert used[5:40].mean() > 0.27
    assert throttled < 0.06
    assert used[52:].min() > 0.95


@pytest.mark.parametrize("seed", range(5))
def test_a_key_never_has_two_entries_in_flight_through_retries_and_reshards(seed):
    random, rate_limiter = Random(seed), ShardRateLimiter(make_even_shards(3), 1)
    queue, keys = SendQueue(rate_limiter, "key"), [random.getrandbits(64) for _ in range(40)]
    added_keys, in_flight, numbers_by_key, now = [], [], defaultdict(list), 0
    while len(added_keys) < 2000 or len(queue):
        now += 0.05
        if len(added_keys) < 2000 and random.random() < 0.3:
            new_keys = random.choices(keys, k=random.randrange(100))
            queue.add(build_entries(new_keys, 100, len(added_keys)), 0)
            added_keys += new_keys
        if random.random() < 0.02:
            rate_limiter.set_shards(make_even_shards(random.randint(1, 6)))
            queue.rebuild_priorities()
        in_flight += queue.take_requests(now, np.inf)
        keys_in_flight = [key for request in in_flight for key in queue.hash_prefixes[request.slots].tolist()]
        assert len(set(keys_in_flight)) == len(keys_in_flight)
        if in_flight and random.random() < 0.6:
            request = in_flight.pop(random.randrange(len(in_flight)))
            is_stored = np.array([random.random() < 0.8 for _ in request.slots])
            for number in queue.fragments[request.slots[is_stored], 0]:
                numbers_by_key[added_keys[number]].append(number)
            apply_response(queue, request, is_stored, ~is_stored & (random.random() < 0.1))
    assert numbers_by_key == group_by_key(zip(added_keys, range(len(added_keys)), strict=True))


def test_a_shard_that_keeps_throttling_is_named_in_the_log(fake_aws, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(target_health, "_WARNING_SECONDS", 1)
    fake_aws.configure(failing_shards={make_shard_id(1): "ProvisionedThroughputExceededException"})
    fake_aws.create_stream("target", 2)

    events = []

    def stop_throttling_once_logged(_record_count):
        output = capsys.readouterr()
        assert not output.out
        events.extend(map(json.loads, output.err.splitlines()))
        if events:
            fake_aws.configure(failing_shards={})

    replay(plan_day(build_archive(tmp_path, generate_records(20, 20))), on_progress=stop_throttling_once_logged)
    stop_throttling_once_logged(0)

    assert [event["event"].partition(" has been throttling")[0] for event in events] == [
        f"{make_shard_id(1)} of target"
    ]


def test_a_shard_that_takes_nothing_does_not_stall_the_others(fake_aws, tmp_path):
    records = generate_records(1500, 300)
    fake_aws.configure(failing_shards={make_shard_id(0): "ProvisionedThroughputExceededException"})
    fake_aws.create_stream("target", 3)
    builder = build_archive(tmp_path, records)

    with start(*build_command(builder, "--capacity", "50%")) as process:
        process.wait_for(lambda: fake_aws.get_counters().accepted > 900)
        assert make_shard_id(0) not in {record.shard_id for record in fake_aws.list_stored_records("target")}
        fake_aws.configure(failing_shards={})
        process.wait_for(
            lambda: make_shard_id(0) in {record.shard_id for record in fake_aws.list_stored_records("target")}
        )


def test_a_busy_key_does_not_hold_up_the_others(fake_aws, tmp_path):
    records = generate_records(150, ["busy"]) + generate_records(150, 1000, first=150)
    fake_aws.create_stream("target")
    fake_aws.configure(latency=0.005)
    play_day(build_archive(tmp_path, records))
    assert {key for key, _ in list_received(fake_aws)[-50:]} == {"busy"}


def test_capacity_caps_what_a_shard_is_sent(fake_aws, tmp_path):
    fake_aws.create_stream("target")
    play_day(build_archive(tmp_path, generate_records(500, 500)), capacity=0.25)
    seconds = fake_aws.get_counters().shards["target"][make_shard_id(0)].per_second.values()
    assert max(records for records, _ in seconds) <= 400


def test_a_reshard_is_noticed(fake_aws, tmp_path):
    fake_aws.create_stream("target", 4)
    planned = plan_day(build_archive(tmp_path, generate_records(3000, 3000)))
    fake_aws.reshard("target", 2)
    fake_aws.get_counters(reset=True)
    replay(planned)
    assert fake_aws.get_counters().calls["ListShards"] >= 1
    assert fake_aws.get_counters().throttled < 60


@pytest.mark.parametrize(("workers", "aggregate"), [(1, False), (2, True)])
def test_speed_sends_no_burst_before_its_time_on_one_clock(fake_aws, tmp_path, workers, aggregate):
    keys = sorted(map(str, range(400)), key=hash_partition_key)
    bursts = {0: keys[:50], 10_000: keys[-50:] + keys[50:60], 20_000: keys[:50]}
    records = [(key, b"%d" % at, T0 + at) for at, own in bursts.items() for key in own]
    builder = build_archive(tmp_path, records, shards=40)
    fake_aws.create_stream("target", 2)

    outcome = play_day(builder, speed=10, workers=Workers(workers), aggregate=aggregate)

    assert [int(payload) for _, payload in list_received(fake_aws)] == [0] * 50 + [10_000] * 60 + [20_000] * 50
    assert outcome.seconds >= 2


def test_a_timed_replay_resumes_at_the_time_that_it_had_reached(fake_aws, tmp_path):
    builder = build_archive(tmp_path / "archive", [("a", b"first", T0), ("a", b"second", T0 + 1500)])
    fake_aws.create_stream("target")
    fake_aws.fail_next("PutRecords", "AccessDeniedException", after=1)
    with pytest.raises(ReplayStoppedError):
        play_day(builder, str(tmp_path / "state"), speed=1)

    again = plan_day(builder, state=str(tmp_path / "state"), speed=1)

    assert again.state.parts[0].clock_ms >= T0 + 1500
    assert replay(again).records == 1
