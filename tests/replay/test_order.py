"""Every record arrives once, under its key and in its key's order, whatever the target does."""

from collections import Counter

import pytest
from msgspec.structs import replace

from kinesis_vcr.kinesis.kpl import unpack_aggregate
from kinesis_vcr.kinesis.shards import HASH_SPACE, list_shards
from kinesis_vcr.kinesis.stream_identifier import StreamIdentifier
from kinesis_vcr.model.position import Position
from kinesis_vcr.replay import sampling
from kinesis_vcr.replay.coordinator import replay
from kinesis_vcr.replay.partitioning import assign_ownership_ranges, create_parts
from kinesis_vcr.replay.routing import FULL_HASH_RANGE
from kinesis_vcr.runtime.errors import UsageError
from kinesis_vcr.runtime.workers import Workers
from kinesis_vcr.sources.source import SourceShard
from tests.replay.support import (
    build_archive,
    build_command,
    generate_records,
    group_by_key,
    list_received,
    plan_day,
    play_day,
    remove_repeats,
)
from tests.support.archives import T0, ArchiveBuilder, hash_partition_key, make_sequence_number
from tests.support.commands import run
from tests.support.fake_aws import DROP_REPLY

FAULTS = {"entry_failure_rate": 0.05, "call_failure_rate": 0.03, "drop_rate": 0.01, "shuffle": True, "jitter": 0.005}


@pytest.mark.parametrize("flags", [[], ["--aggregate"], ["--workers", 2]], ids=["plain", "aggregate", "workers"])
def test_failing_entries_shuffled_calls_and_a_reshard_lose_and_reorder_nothing(fake_aws, tmp_path, flags):
    records = generate_records(6000, 150)
    builder = build_archive(tmp_path, records, shards=3, per_chunk=400)
    fake_aws.configure(**FAULTS)
    fake_aws.create_stream("target", 4)
    fake_aws.reshard("target", 7, after_records=10)

    sent = run(*build_command(builder, "--json", *flags)).json()

    assert group_by_key(list_received(fake_aws)) == group_by_key(records)
    assert (sent["records"], sent["bytes"]) == (6000, 6000 * 12)


def test_any_key_and_payload_survives(fake_aws, tmp_path):
    keys = ['quo"te', "back\\slash", "line\nfeed\0", "kéy-日-🎉", " ", "k" * 256, "plain"]
    payloads = [b"", bytes(range(256)), b"\n", b"a", b"ab"]
    records = [(key, payload, T0) for key in keys for payload in payloads] + [("k", b"\xff" * (2**20 - 1), T0)]
    builder = build_archive(tmp_path, records)
    for aggregate in (False, True):
        fake_aws.create_stream("target")
        play_day(builder, aggregate=aggregate)
        assert group_by_key(list_received(fake_aws)) == group_by_key(records)


@pytest.mark.parametrize("workers", [1, 2])
def test_order_holds_across_the_source_s_overlaps_split_and_merge(fake_aws, tmp_path, workers):
    records = generate_records(1200, 12)
    builder, half = ArchiveBuilder(tmp_path), HASH_SPACE // 2
    parent = builder.open_shard(0)
    parent.write(records[:300])
    after_a_crash = builder.open_shard(0, checkpoint=Position(make_sequence_number(0, 200)), count=200)
    after_a_crash.write(records[200:400])
    after_a_crash.writer.write_end()
    for number, (low, high) in enumerate([(0, half - 1), (half, HASH_SPACE - 1)], 1):
        child = builder.open_shard(number, hash_range=(low, high), parents=[0])
        child.write([record for record in records[400:800] if low <= hash_partition_key(record[0]) <= high])
        child.writer.write_end()
    builder.open_shard(3, hash_range=(0, HASH_SPACE - 1), parents=[1, 2]).write(records[800:])
    fake_aws.configure(shuffle=True, entry_failure_rate=0.05)
    fake_aws.create_stream("target", 3)

    play_day(builder, workers=Workers(workers))

    assert group_by_key(list_received(fake_aws)) == group_by_key(records)


def test_a_lost_reply_repeats_records_and_keeps_their_order(fake_aws, tmp_path):
    records = generate_records(200, 10)
    fake_aws.create_stream("target")
    fake_aws.fail_next("PutRecords", DROP_REPLY, after=3)

    assert play_day(build_archive(tmp_path, records)).records == 200

    assert len(list_received(fake_aws)) > 200
    assert group_by_key(remove_repeats(list_received(fake_aws))) == group_by_key(records)


def test_more_source_shards_than_are_read_at_once(fake_aws, tmp_path):
    records = generate_records(2000, 700)
    fake_aws.create_stream("target", 8)
    play_day(build_archive(tmp_path, records, shards=140, per_chunk=10))
    assert group_by_key(list_received(fake_aws)) == group_by_key(records)


def test_without_order_one_key_fills_whole_calls(fake_aws, tmp_path):
    records = generate_records(600, 1)
    fake_aws.create_stream("target")
    run(*build_command(build_archive(tmp_path, records), "--order", "none"))
    assert sorted(list_received(fake_aws)) == sorted(record[:2] for record in records)
    assert fake_aws.get_counters().calls["PutRecords"] < 20


def test_random_keys_spread_one_key_over_every_shard(fake_aws, tmp_path):
    records = generate_records(600, 1)
    fake_aws.create_stream("target", 4)
    play_day(build_archive(tmp_path, records), random_keys=True, workers=Workers(2))
    stored = fake_aws.list_stored_records("target")
    assert sorted(record.data for record in stored) == sorted(record[1] for record in records)
    assert len({record.key for record in stored}) == 600
    assert min(Counter(record.shard_id for record in stored).values()) > 100


def test_one_key_that_was_scattered_by_explicit_hash_keys_spreads_again(fake_aws, tmp_path):
    builder = ArchiveBuilder(tmp_path)
    for number in range(4):
        builder.open_shard(number, of=4).write(generate_records(300, ["a"], first=number * 300))
    fake_aws.create_stream("target", 8)

    assert plan_day(builder).estimate.limited_by == "records"
    play_day(builder)

    stored = fake_aws.list_stored_records("target")
    assert len({record.data for record in stored}) == len(stored) == 1200
    assert {record.key for record in stored} == {"a"}
    assert sorted(Counter(record.shard_id for record in stored).values())[-8] > 100
    assert fake_aws.get_counters().calls["PutRecords"] < 30


def test_keys_that_were_pinned_to_shards_keep_their_shards_and_their_order(fake_aws, tmp_path):
    keys = [key for key in map("tenant-{}".format, range(99)) if hash_partition_key(key) < HASH_SPACE // 4][:4]
    builder, records = ArchiveBuilder(tmp_path), []
    for number, key in enumerate(keys):
        records += generate_records(40, [key], first=number * 40)
        builder.open_shard(number, of=4).write(records[-40:])
    fake_aws.configure(shuffle=True)
    fake_aws.create_stream("target", 4)

    play_day(builder)

    assert group_by_key(list_received(fake_aws)) == group_by_key(records)
    assert {(r.key, int(r.shard_id[-1])) for r in fake_aws.list_stored_records("target")} == set(
        zip(keys, range(4), strict=True)
    )


def test_a_few_strays_do_not_cost_a_key_its_order(fake_aws, tmp_path):
    builder, own = ArchiveBuilder(tmp_path), hash_partition_key("a") * 2 // HASH_SPACE
    records = generate_records(100, ["a"])
    builder.open_shard(own, of=2).write(records)
    builder.open_shard(1 - own, of=2).write([("a", b"stray", T0)])
    fake_aws.configure(shuffle=True)
    fake_aws.create_stream("target", 2)

    play_day(builder, workers=Workers(2))

    payloads = group_by_key(list_received(fake_aws))["a"]
    payloads.remove(b"stray")
    assert payloads == group_by_key(records)["a"]


@pytest.mark.parametrize("auto", [False, True])
def test_keyless_records_get_a_key_only_where_one_is_needed(fake_aws, tmp_path, auto):
    builder, records = ArchiveBuilder(tmp_path), generate_records(400, [None, None, "kept"])
    builder.open_shard(0, places_by_key=False).write(records)
    fake_aws.create_stream("target", 2, auto=auto)

    warnings = plan_day(builder).warnings
    play_day(builder)

    keys = {payload: key for key, payload in list_received(fake_aws)}
    assert len(list_received(fake_aws)) == len(keys) == 400
    assert {keys[payload] for key, payload, _ in records if key} == {"kept"}
    invented = [keys[payload] for key, payload, _ in records if not key]
    assert set(invented) == {None} if auto else len(set(invented) - {None}) == len(invented)
    assert any("order cannot be kept" in warning for warning in warnings) == auto


def test_aggregates_are_refused_where_the_kcl_would_discard_them(fake_aws, tmp_path):
    fake_aws.create_stream("target", auto=True)
    with pytest.raises(UsageError, match="AUTO"):
        plan_day(build_archive(tmp_path, generate_records(5, 2)), aggregate=True)


@pytest.mark.parametrize("shards", [4, 3], ids=["even split", "uneven split"])
def test_every_part_of_an_aggregate_lies_in_the_shard_that_it_lands_on(fake_aws, tmp_path, shards):
    records = generate_records(9000, 300, size=200)
    fake_aws.create_stream("target", 2)
    fake_aws.reshard("target", shards, after_records=2)

    play_day(build_archive(tmp_path, records), aggregate=True)

    ranges = {shard.id: shard for shard in list_shards(fake_aws.create_client("kinesis"), StreamIdentifier("target"))}
    stored = fake_aws.list_stored_records("target")
    assert len(stored) < 200
    assert len({record.shard_id for record in stored}) > shards
    for record in stored:
        shard, parts = ranges[record.shard_id], unpack_aggregate(record.data) or []
        hashes = {part.explicit_hash_key for part in parts} | {
            hash_partition_key(part.key) for part in parts if shards == 4
        }
        assert all(shard.hash_start <= value <= shard.hash_end for value in hashes)
    assert group_by_key(list_received(fake_aws)) == group_by_key(records)


def test_a_rare_key_with_an_explicit_hash_key_keeps_its_order_across_a_split_on_two_workers(
    fake_aws, tmp_path, monkeypatch
):
    monkeypatch.setattr(sampling, "_MAX_COUNTED_CHUNKS", 3)
    half, builder = HASH_SPACE // 2, ArchiveBuilder(tmp_path)
    keys = sorted(map("key-{}".format, range(40)), key=hash_partition_key)
    rare_key, low_keys, high_keys = keys[0], keys[1:5], keys[-5:]
    parent_records = generate_records(150, [rare_key])
    child_records = generate_records(3, [rare_key], first=150)
    parent = builder.open_shard(0)
    parent.write(parent_records)
    parent.writer.write_end()
    low_records = generate_records(10, low_keys, first=200)
    builder.open_shard(1, hash_range=(0, half - 1), parents=[0]).write(low_records)
    high_child = builder.open_shard(2, hash_range=(half, HASH_SPACE - 1), parents=[0])
    high_child.write(child_records)
    for first in range(300, 900, 60):
        high_child.write(generate_records(60, high_keys, first=first))
    fake_aws.configure(latency=0.02)
    fake_aws.create_stream("target", 2)
    plan = plan_day(builder)
    assert plan.state.keys_stay_in_shards  # The sample has missed the key in the child.

    replay(plan, workers=Workers(2))

    assert group_by_key(list_received(fake_aws))[rare_key] == [record[1] for record in parent_records + child_records]


def test_a_child_that_merges_two_parts_waits_for_a_pass_that_finishes_its_parents(tmp_path):
    half = HASH_SPACE // 2
    parents = [SourceShard("low", (), (0, half - 1)), SourceShard("high", (), (half, HASH_SPACE - 1))]
    shards = [*parents, SourceShard("merged", ("low", "high"), (0, HASH_SPACE - 1))]
    state = create_parts(plan_day(build_archive(tmp_path, generate_records(9, 9), shards=2), target=2).state, 2)
    assert len(set(assign_ownership_ranges(state, shards).ownership_ranges.values())) == 1

    state = assign_ownership_ranges(assign_ownership_ranges(state, parents), shards)
    assert state.ownership_ranges.keys() == {"low", "high"}
    state = replace(state, parts=tuple(replace(part, finished=True) for part in state.parts))

    assert assign_ownership_ranges(state, shards).ownership_ranges["merged"] == FULL_HASH_RANGE
