import base64

import pytest

from kinesis_vcr.kinesis.shards import HASH_SPACE
from kinesis_vcr.replay import read_scheduler, sampling, traffic_statistics
from kinesis_vcr.replay.plan import estimate_replay, plan_replay
from tests.replay.support import (
    DAY,
    build_archive,
    build_command,
    generate_records,
    plan_day,
    play_day,
)
from tests.support.archives import T0, ArchiveBuilder, hash_partition_key
from tests.support.commands import run

MIB = 2**20


def generate_distinct_records(count, size=12):
    return [(f"{n:08}", b"x" * size, T0 + n) for n in range(count)]


def test_it_tells_what_play_then_sends_and_writes_nothing(fake_aws, tmp_path):
    builder = build_archive(tmp_path, generate_records(900, 200), shards=2, per_chunk=300)
    fake_aws.create_stream("target", 3)

    estimate = run(*build_command(builder, "--json", verb="estimate")).json()
    text = run(*build_command(builder, verb="estimate")).stdout

    assert "PutRecords" not in fake_aws.get_counters().calls
    sent = play_day(builder)
    busiest = max(shard.accepted for shard in fake_aws.get_counters().shards["target"].values())
    assert (estimate["records"], estimate["bytes"], estimate["shards"], estimate["chunks"]) == (
        sent.records,
        sent.bytes,
        3,
        4,
    )
    assert estimate["limits"]["records"] == pytest.approx(busiest / 990)
    assert all(fact in text for fact in ("4 files", "900 records", "10.5 KiB", "3 shards", "Limited by"))


def test_target_shards_needs_no_stream(tmp_path):
    builder = build_archive(tmp_path, generate_distinct_records(4000))
    estimate = run("kinesis-vcr", "estimate", DAY, *builder.flags, "--target-shards", 2, "--json").json()
    assert (estimate["shards"], estimate["limited_by"]) == (2, "records")
    assert estimate["seconds"] == pytest.approx(2, rel=0.06)


@pytest.mark.parametrize(
    ("records", "options", "limit", "seconds", "advice"),
    [
        (generate_distinct_records(2000), {}, "records", 2, ["--aggregate", "more shards"]),
        (
            generate_distinct_records(2000),
            {"capacity": 0.25},
            "records",
            8,
            ["--aggregate", "--capacity", "more shards"],
        ),
        (generate_distinct_records(100, MIB // 50), {}, "bytes", 2, ["more shards"]),
        (generate_distinct_records(2000, 500), {"aggregate": True}, "bytes", 1, ["more shards"]),
        (generate_records(2000, 1), {}, "key", 42, ["--aggregate", "--order eventual", "--order none"]),
        (generate_records(2000, 1), {"ordered": False}, "records", 2, ["--aggregate"]),
        (generate_records(101, 100, interval_ms=1000), {"speed": 10}, "speed", 10, ["no --speed"]),
    ],
)
def test_it_names_the_limit_and_the_options_that_help(tmp_path, records, options, limit, seconds, advice):
    estimate = plan_day(build_archive(tmp_path, records), target=1, **options).estimate
    assert estimate.limited_by == limit
    assert estimate.seconds == pytest.approx(seconds, rel=0.03)
    assert len(estimate.advice) == len(advice)
    assert all(word in sentence for word, sentence in zip(advice, estimate.advice, strict=True))


def test_the_busiest_shard_counts_and_not_the_average(tmp_path):
    records = [
        record for record in generate_distinct_records(4000) if hash_partition_key(record[0]) >= HASH_SPACE // 4 * 3
    ]
    estimate = plan_day(build_archive(tmp_path, records), target=4).estimate
    assert estimate.busiest_shard == "shardId-000000000003"
    assert estimate.seconds == pytest.approx(len(records) / 990)


def test_a_long_window_is_sampled_and_says_so(tmp_path, monkeypatch):
    builder = build_archive(
        tmp_path, generate_records(12_000, [*["busy"] * 300, *map(str, range(2700))]), 2, per_chunk=200
    )
    window = "2026-03-01T12:00:01.5", "2026-03-01T12:00:11"
    exact = plan_replay(builder.archive, *window, target=4).estimate
    monkeypatch.setattr(sampling, "_MAX_COUNTED_CHUNKS", 16)
    monkeypatch.setattr(traffic_statistics, "_MAX_HASHED_KEYS", 1000)

    sampled = plan_replay(builder.archive, *window, target=4).estimate

    assert (exact.sampled, exact.records, sampled.sampled, sampled.busiest_key) == (False, 9500, True, "busy")
    assert (sampled.records, sampled.bytes) == pytest.approx((exact.records, exact.bytes), rel=0.02)
    assert sampled.limits == pytest.approx(exact.limits, rel=0.15)


def test_a_filtered_window_is_never_sampled(tmp_path, monkeypatch):
    builder = build_archive(tmp_path, [("rare", b"", T0), *generate_records(100, 5)], per_chunk=10)
    monkeypatch.setattr(sampling, "_MAX_COUNTED_CHUNKS", 2)
    assert plan_day(builder, target=1, keys=["rare"]).estimate.records == 1


def test_legacy_chunks_count_payload_bytes_and_are_sampled_too(tmp_path, monkeypatch):
    directory = tmp_path / "orders" / DAY
    directory.mkdir(parents=True)
    for number in range(1, 4):
        (directory / f"{number}00-{number}99").write_bytes((base64.b64encode(b"x" * 3000) + b"\n") * 100)
    monkeypatch.setattr(sampling, "_MAX_COUNTED_LEGACY_BYTES", 3 * 8 * 4001 + 30)

    planned = plan_day(ArchiveBuilder(tmp_path), target=2)

    assert (planned.estimate.records, planned.estimate.sampled) == (300, True)
    assert planned.estimate.bytes == pytest.approx(900_000, rel=0.001)
    assert planned.estimate.seconds == pytest.approx(300 * 3032 / 2 / MIB / 0.99, rel=0.001)
    assert not planned.statistics.damage


def select_and_double_every_fourth(record):
    return record.data * 2 if int(record.partition_key) % 4 == 0 else None


@pytest.mark.parametrize("max_records", [2000, 500], ids=["whole", "sampled"])
def test_it_applies_the_transform(tmp_path, monkeypatch, max_records):
    monkeypatch.setattr(sampling, "_MAX_TRANSFORMED_RECORDS", max_records)
    builder = build_archive(tmp_path, generate_distinct_records(2000), per_chunk=20)

    estimate = estimate_replay(plan_day(builder, target=1, transform=select_and_double_every_fourth))

    assert (estimate.records, estimate.bytes, estimate.sampled) == (500, 500 * 24, max_records < 2000)
    assert estimate.seconds == pytest.approx(500 / 990)


@pytest.mark.parametrize(("quota_bytes", "round_trip_count"), [(40 * MIB, 1000), (20_000, 2800)])
def test_keys_that_are_busy_in_turn_add_up_beyond_the_read_ahead(tmp_path, monkeypatch, quota_bytes, round_trip_count):
    monkeypatch.setattr(read_scheduler, "_TOTAL_QUOTA_BYTES", quota_bytes)
    monkeypatch.setattr(read_scheduler, "_MAX_RANGE_BYTES", 10_000)
    records = [(f"key-{n // 1000}", b"x" * 12, T0 + n) for n in range(3000)]

    estimate = plan_day(build_archive(tmp_path, records), target=4).estimate

    assert (estimate.limited_by, estimate.busiest_key_records) == ("key", 1000)
    assert estimate.seconds == pytest.approx(round_trip_count * 0.021, rel=0.05)
    with_slow_shards = plan_day(build_archive(tmp_path / "slow", records), target=64, ordered=False, capacity=0.1)
    assert with_slow_shards.estimate.seconds == pytest.approx(round_trip_count / 99, rel=0.05)
