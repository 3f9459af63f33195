"""The analysis in this process, with its sizes shrunk so that small traffic takes the paths of large traffic."""

from random import Random

import numpy as np
import pyarrow as pa
import pytest

from kinesis_vcr.analysis.hotspots import blocks, grouping, key_counters, reshard_simulation, shard_traffic, tasks
from kinesis_vcr.analysis.hotspots.analyze import HotspotOptions, find_hotspots
from kinesis_vcr.archive.format import index
from kinesis_vcr.archive.selection import select
from kinesis_vcr.model.window import ALL_TIME, Window
from kinesis_vcr.runtime.workers import Workers
from tests.hotspots.model import (
    assert_matches,
    compute_utilization,
    find_keys_on_shard,
    find_peaks,
    find_top_keys,
    make_background_traffic,
    make_second,
    record_stream,
    sort_by_arrival,
)
from tests.support.archives import T0, ArchiveBuilder, hash_partition_key

MANY_KEYS = [f"key-{n}" for n in range(1000)]


class InProcessWorkers(Workers):
    """Splits the work as for that many processes, without the cost of starting them."""

    def map(self, call, parts):
        return map(call, parts)


def analyze(recording, window=ALL_TIME, workers=1, **options):
    return find_hotspots(
        select(recording.archive, window), HotspotOptions(**options), workers=InProcessWorkers(workers)
    ).to_json()


def analyze_single_shard(tmp_path, records, **options):
    (shard,) = analyze(record_stream(tmp_path, records, per_chunk=10_000, **options))["shards"]
    return shard


def reduce_size_limits(monkeypatch):
    monkeypatch.setattr(blocks, "BLOCK_BYTES", 30_000)
    monkeypatch.setattr(key_counters, "MAX_BUFFERED_BYTES", 20_000)
    monkeypatch.setattr(key_counters, "_BUCKET_COUNT", 4)
    monkeypatch.setattr(reshard_simulation, "MAX_SHARD_SECONDS_PER_SLICE", 30)
    monkeypatch.setattr(tasks, "_MAX_RECORDS_PER_SLICE", 2000)


def make_random_traffic(seed):
    """Bursts by records and by bytes over a quiet background, with arrival times that step back by seconds."""
    random = Random(seed)
    records = make_background_traffic(12, 150, keys=random.choice([3, 50, 5000]), seed=seed)
    for second in random.sample(range(12), 4):
        pool = random.sample(MANY_KEYS, random.choice([1, 4, 300]))
        count, size = random.choice([(2000, 10), (1000, 10), (120, 17_000)])
        records += make_second(random.choices(pool, k=count), second, size)
    return sorted(records, key=lambda record: record[2] + random.randrange(2500))


@pytest.mark.parametrize("seed", range(8))
def test_results_are_exact_however_the_work_is_split(tmp_path, monkeypatch, seed):
    records, shards = make_random_traffic(seed), seed % 2 + 1
    recording = record_stream(tmp_path, records, shards)
    window = Window(T0 + 300, T0 + 11_500)
    whole = analyze(recording, window, what_if=[3, 4])
    reduce_size_limits(monkeypatch)

    assert_matches(whole, [record for record in records if window.overlaps(record[2], record[2])], shards)
    for workers in (1, 5):
        assert analyze(recording, window, workers, what_if=[3, 4]) == whole


def test_a_large_chunk_is_not_buffered_whole(tmp_path, monkeypatch):
    records = sort_by_arrival(make_background_traffic(60, 500))
    records.append(("late", b"", T0 + 40_500))
    recording = record_stream(tmp_path, records, per_chunk=len(records))
    reduce_size_limits(monkeypatch)
    monkeypatch.setattr(shard_traffic, "LARGE_CHUNK_RECORD_COUNT", 1000)
    monkeypatch.setattr(index, "_ROW_GROUPS_PER_SCAN", 1)

    arrivals = shard_traffic.ArchivedTraffic(select(recording.archive, ALL_TIME)).read_rows()
    sizes = [block.record_count for _, shard_blocks in blocks.iter_blocks_by_shard(arrivals) for block in shard_blocks]

    assert max(sizes) < len(records) / 2
    assert_matches(analyze(recording), records, shards=1)


@pytest.mark.parametrize("seed", range(4))
def test_no_hash_key_divides_the_traffic_better(tmp_path, monkeypatch, seed):
    """The calm seconds count too: one of them is the busiest of a side."""
    random = Random(seed)
    pool = random.sample(MANY_KEYS, 12)
    records = [*make_second(pool[:1] * 700, 0), *make_background_traffic(5, 20, keys=5, start=T0 + 1000)]
    records += [*make_second(random.choices(pool, k=950), 7), *make_second(random.choices(pool, k=100), 9, size=9900)]
    reduce_size_limits(monkeypatch)

    (shard,) = analyze(record_stream(tmp_path, sort_by_arrival(records), per_chunk=300))["shards"]

    def split_records(at):
        return [[record for record in records if (hashes[record[0]] < at) == below] for below in (True, False)]

    hashes = {record[0]: hash_partition_key(record[0]) for record in records}
    split = shard["advice"]["split"]
    chosen = split_records(int(split["new_starting_hash_key"]))
    assert max(map(compute_utilization, chosen)) == min(
        max(map(compute_utilization, split_records(at))) for at in hashes.values()
    )
    assert [tuple(split[side].values())[:2] for side in ("lower", "upper")] == list(map(find_peaks, chosen))


@pytest.mark.parametrize(
    ("records", "verdict", "dominant"),
    [
        (make_second(MANY_KEYS[:899], 0), "ok", []),
        (make_second(MANY_KEYS[:900], 0), "hot-shard", []),
        (make_second(["k"], 0, size=943_717), "ok", []),
        (make_second(["k"], 0, size=943_718), "hot-key", ["k"]),
        (make_second(["k"] * 450 + MANY_KEYS[:450], 0), "hot-shard", []),
        (make_second(["k"] * 451 + MANY_KEYS[:449], 0), "hot-key", ["k"]),
        (make_second(["a", "b", "c"] * 300 + MANY_KEYS[:50], 0), "hot-shard", ["a", "b", "c"]),
        ([r for at, key in enumerate("abc") for r in make_second([key] * 950, at)], "hot-key", ["a", "b", "c"]),
        (
            [*make_second(["calm"] * 800, 0), *make_second(["calm"] * 800, 1), *make_second(MANY_KEYS, 2)],
            "hot-shard",
            [],
        ),
        ([*make_second(["chatty"] * 500, 0), *make_second(["heavy"] * 10, 0, size=99_000)], "hot-key", ["heavy"]),
        ([*make_second(MANY_KEYS, 0), *make_second(["heavy"] * 10, 0, size=95_000)], "hot-key", ["heavy"]),
        (make_second([None] * 950, 0), "hot-shard", []),
    ],
)
def test_verdicts(tmp_path, records, verdict, dominant):
    shard = analyze_single_shard(tmp_path, records)

    assert (shard["verdict"], [each["key"] for each in shard["dominant_keys"]]) == (verdict, dominant)


def test_an_aggregate_counts_once_and_its_keys_come_from_inside(tmp_path):
    inside = [("rare", b"1"), ("busy", b"22"), ("busy", b"22")]

    calm = analyze_single_shard(tmp_path / "calm", [("a", inside, T0 + n) for n in range(400)])
    hot = analyze_single_shard(tmp_path / "hot", [("a", inside, T0 + n) for n in range(900)])

    assert (calm["verdict"], calm["records"], calm["user_records"], calm["bytes"]) == ("ok", 400, 1200, 6800)
    assert calm["keys"] == [
        {"key": "busy", "records": 800, "bytes": 4800},
        {"key": "rare", "records": 400, "bytes": 2000},
    ]
    assert (hot["peak_records_per_second"], hot["dominant_keys"][0]) == (900, {"key": "busy", "share": 0.6667})


def test_a_second_filled_by_one_record_is_attributed_to_its_size(tmp_path):
    records = [record for second in range(3) for record in make_second([MANY_KEYS[second]], second, size=2**20)]

    assert "compress them" in analyze_single_shard(tmp_path, records)["advice"]["fix"]


@pytest.mark.parametrize("first_second", [0, 49, 57])
def test_the_busiest_minute_is_averaged_over_60_seconds(tmp_path, first_second):
    records = [record for second in range(3) for record in make_second(MANY_KEYS, first_second + second)]

    shard = analyze_single_shard(tmp_path, records)

    assert shard["busiest_minute_use"] == 0.05
    assert "averaged only 5%" in shard["advice"]["when"]


def test_an_auto_stream_gets_no_key_advice(tmp_path):
    result = analyze(record_stream(tmp_path, make_second(["same"] * 950, 0), places_by_key=False), what_if=[8])

    (shard,) = result["shards"]
    assert (shard["verdict"], shard["dominant_keys"], shard["advice"]["split"]) == ("hot-shard", [], None)
    assert result["what_if"] == []


def test_records_routed_by_explicit_hash_keys_get_no_prediction(tmp_path):
    recording = ArchiveBuilder(tmp_path)
    recording.open_shard(0, of=2).write(make_second(find_keys_on_shard(1, 2, 950), 0))

    result = analyze(recording, what_if=[4])

    split = result["shards"][0]["advice"]["split"]
    assert (split["new_starting_hash_key"], split["lower"]) == (str(2**126), None)
    assert any("explicit hash key, routed 950 records" in note for note in result["notes"])


def test_a_closed_shard_is_not_offered_a_split(tmp_path):
    recording = ArchiveBuilder(tmp_path)
    shard = recording.open_shard()
    shard.write(make_second(MANY_KEYS, 0))
    shard.writer.write_end()

    assert analyze(recording)["shards"][0]["advice"]["split"] is None


@pytest.mark.parametrize(
    ("pool", "quiet_second_count", "helps"),
    [(MANY_KEYS, 0, True), (MANY_KEYS, 100, False), (find_keys_on_shard(0, 2, 1000), 0, False)],
)
def test_on_demand_helps_only_lasting_load_that_an_even_split_divides(tmp_path, pool, quiet_second_count, helps):
    records = [
        *make_second(pool, 0),
        *make_second(pool, 1),
        *make_background_traffic(quiet_second_count, 2, start=T0 + 2000),
    ]

    assert analyze_single_shard(tmp_path, sort_by_arrival(records))["advice"]["on_demand_helps"] is helps


def test_the_sketch_finds_the_large_keys_within_its_stated_error(tmp_path, monkeypatch):
    records = make_background_traffic(100, 600, keys=10**9)
    records = sort_by_arrival(records + [(f"large-{n % 3}", b"x" * (n % 3), T0 + n * 100) for n in range(1000)])
    recording = record_stream(tmp_path, records, per_chunk=5000)
    reduce_size_limits(monkeypatch)

    result = analyze(recording, limit=3, cms=True)

    bound = result["key_error"]["share_of_shard"] * len(records)
    estimates = {each["key"]: each["records"] for each in result["shards"][0]["keys"]}
    for exact in find_top_keys(records, "records", 3):
        assert 0 <= estimates[exact["key"]] - exact["records"] <= bound
    assert analyze(recording, workers=3, limit=3, cms=True) == result


def test_keys_with_colliding_hashes_stay_distinct(monkeypatch):
    keys = pa.array([f"kéy-{n % 20_000}" for n in range(50_000)])
    compute_hashes = grouping.compute_fast_hashes
    monkeypatch.setattr(grouping, "compute_fast_hashes", lambda keys: compute_hashes(keys) << np.uint64(52))

    distinct_keys, key_indexes = grouping.encode_keys(keys)

    assert len(distinct_keys) == 20_000
    assert distinct_keys.take(key_indexes) == keys
