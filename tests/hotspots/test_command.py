"""`kinesis-vcr hotspots` on archives, as a user runs it."""

import base64
import os
import shlex
from random import Random

import pytest

from kinesis_vcr.model.timestamps import get_now_ms
from tests.hotspots.model import (
    DAY,
    assert_matches,
    find_keys_on_shard,
    find_peaks,
    find_shard_index,
    make_background_traffic,
    make_second,
    record_stream,
    run_hotspots,
    sort_by_arrival,
)
from tests.support.archives import T0, ArchiveBuilder, make_shard_id
from tests.support.cluster import Cluster
from tests.support.commands import run

HOT_KEY = find_keys_on_shard(2, 4, 1, "tenant")[0]
CLUSTERED_KEYS = find_keys_on_shard(4, 32, 95)  # all in shard 0's upper half, so a split in the middle is no use
RECORDS = sort_by_arrival(
    [
        *make_background_traffic(120, 40),
        *make_second([HOT_KEY] * 1100, 30),
        *make_second(CLUSTERED_KEYS * 10, 70),
        *make_second(CLUSTERED_KEYS * 10, 71),
    ]
)


@pytest.fixture(scope="module")
def hot_archive(tmp_path_factory):
    return record_stream(tmp_path_factory.mktemp("archive"), RECORDS, shards=4)


@pytest.fixture(scope="module")
def found(hot_archive):
    return run_hotspots(hot_archive, "--json", "--what-if", "8, 13,64").json()


def test_every_figure_is_exact_and_the_hottest_shard_is_first(found):
    assert_matches(found, RECORDS, shards=4)
    assert [shard["verdict"] for shard in found["shards"]] == ["hot-key", "hot-shard", "ok", "ok"]
    assert found["shards"][1]["hot_periods"] == [{"start": "2026-03-01T12:01:10Z", "end": "2026-03-01T12:01:12Z"}]


def test_a_hot_key_is_named_and_gets_no_split(found):
    shard = found["shards"][0]

    assert [each["key"] for each in shard["dominant_keys"]] == [HOT_KEY] == [shard["keys"][0]["key"]]
    assert (shard["advice"]["split"], shard["advice"]["on_demand_helps"]) == (None, False)


def test_the_split_command_works_and_its_prediction_comes_true(found, fake_aws):
    split = found["shards"][1]["advice"]["split"]
    words = shlex.split(split["command"])
    given = dict(zip(words[3::2], words[4::2], strict=True))
    fake_aws.create_stream("orders", 4)
    fake_aws.create_client("kinesis").split_shard(
        StreamName=given["--stream-name"],
        ShardToSplit=given["--shard-to-split"],
        NewStartingHashKey=given["--new-starting-hash-key"],
    )
    shift = (get_now_ms() - 600_000 - T0) // 1000 * 1000
    fake_aws.load_records("orders", [(key, data, arrival + shift) for key, data, arrival in RECORDS])

    after = run("kinesis-vcr", "hotspots", "1h", "--source-stream", "orders", "--live", "--json").json()

    assert words[:3] == ["aws", "kinesis", "split-shard"]
    children = {shard["shard_id"]: shard for shard in after["shards"]}
    for side, child in (("lower", 4), ("upper", 5)):
        assert split[side].items() <= children[make_shard_id(child)].items()
        assert split[side]["peak_use"] < 0.5


def test_what_if_equals_hashing_the_same_traffic_again(found):
    assert [each["shards"] for each in found["what_if"]] == [8, 13, 64]
    for each in found["what_if"]:
        count = each["shards"]
        by_shard = [
            find_peaks([record for record in RECORDS if find_shard_index(record[0], count) == n]) for n in range(count)
        ]
        assert each["peak_records_per_second"] == max(records for records, _ in by_shard)
        assert each["peak_bytes_per_second"] == max(size for _, size in by_shard)
        assert each["hot_shards"] == sum(records >= 900 for records, _ in by_shard)


def test_the_terminal_says_which_shard_seconds_and_key_and_what_to_do(hot_archive):
    output = run_hotspots(hot_archive, "--fail-if-hot", status=3).stdout

    for part in ("2 of 4 shards are hot", f"{make_shard_id(2)}: hot-key", "12:00:30Z for 1 s", HOT_KEY, "split-shard"):
        assert part in output
    assert "Throttled writes never reached the stream" in output
    assert "complete through 2026-03-01T12:01:59" in output


def test_filters_narrow_the_report(hot_archive):
    calm = run_hotspots(hot_archive, "--json", "--shard-ids", "1,3", "--top", 1, "--limit", 2).json()

    assert (calm["verdict"], calm["shard_count"], len(calm["shards"])) == ("ok", 2, 1)
    assert len(calm["shards"][0]["keys"]) == 2


def test_overlapping_chunks_count_once(tmp_path):
    records = make_second([f"key-{n}" for n in range(600)], 0)
    recording = ArchiveBuilder(tmp_path)
    reached = recording.open_shard().write(records[:100])
    recording.open_shard(checkpoint=reached, count=100).write(records[100:500])
    recording.open_shard(checkpoint=reached, count=100).write(records[100:])

    assert_matches(run_hotspots(recording, "--json").json(), records, shards=1)


def test_a_gap_is_in_the_result_and_a_damaged_index_fails_it(tmp_path):
    recording = record_stream(tmp_path, sort_by_arrival(make_background_traffic(40, 10)), per_chunk=100)
    sorted(tmp_path.glob(f"orders/{DAY}/*"))[1].unlink()
    max(tmp_path.rglob("*.parquet")).write_bytes(b"damaged")

    result = run_hotspots(recording, "--json", status=1).json()

    assert (result["partial"], result["shards"][0]["records"]) == (True, 200)
    assert sorted(gap["kind"] for gap in result["gaps"]) == ["damage", "gap"]
    assert "in what could be read" in result["summary"]


def test_fail_if_hot_passes_only_a_complete_window_without_hot_seconds(tmp_path):
    recording = record_stream(tmp_path, sort_by_arrival(make_background_traffic(40, 10)), per_chunk=100)
    check = ["kinesis-vcr", "hotspots", f"{DAY}T12:00:00", f"{DAY}T12:00:30", *recording.flags, "--fail-if-hot"]

    assert "may have been" not in run(*check).stderr
    assert "complete only through" in run_hotspots(recording, "--fail-if-hot", status=3).stderr

    sorted(tmp_path.glob(f"orders/{DAY}/*"))[1].unlink()
    assert "the window has 1 gap" in run(*check, status=3).stderr

    min(tmp_path.rglob("*.parquet")).write_bytes(b"damaged")
    assert "may have been" in run(*check, status=3).stderr


def test_only_indexes_are_read_from_s3(hot_archive, found, fake_aws):
    fake_aws.configure(buckets={"archive": hot_archive.flags[1]}, storage_classes={f"orders/{DAY}": "GLACIER"})

    from_s3 = run("kinesis-vcr", "hotspots", DAY, "--source-stream", "orders", "--bucket", "archive", "--json")

    assert from_s3.json()["shards"] == found["shards"]


def test_legacy_chunks_give_their_totals_and_no_verdict(tmp_path):
    chunk = tmp_path / "orders" / DAY / "1-3"
    chunk.parent.mkdir(parents=True)
    chunk.write_bytes(b"".join(base64.b64encode(b"x" * size) + b"\n" for size in (5, 0, 700)))
    os.utime(chunk, (T0 / 1000, T0 / 1000))

    result = run_hotspots(ArchiveBuilder(tmp_path), "--json", "--what-if", 4).json()

    assert "has legacy chunks" in run_hotspots(ArchiveBuilder(tmp_path), "--fail-if-hot", status=3).stderr
    assert result["legacy"] == {"chunks": 1, "records": 3, "bytes": 705, "largest_record": 700}
    assert (result["verdict"], result["shards"]) == (None, [])
    assert any("no keys, shards or arrival times" in note for note in result["notes"])


@pytest.mark.parametrize(
    ("flags", "status", "message"),
    [
        (["--what-if", "0"], 2, "such as 8,16"),
        (["--fan-out"], 2, "Pass --live"),
        (["--live", "--scheduler", "tcp://127.0.0.1:1"], 2, "only one of them"),
        (["--out", "no/such/report.html"], 2, "does not exist"),
        ([], 1, "holds no records"),
    ],
)
def test_bad_input_gets_one_message(tmp_path, flags, status, message):
    assert message in run_hotspots(ArchiveBuilder(tmp_path), *flags, status=status, cwd=tmp_path).stderr


@pytest.mark.long
def test_workers_and_a_cluster_give_what_one_process_gives(tmp_path, fake_aws):
    """One shard is large enough to be cut by time. The workers reach the archive through S3 alone."""
    random = Random(1)
    crowd = find_keys_on_shard(0, 3, 3000)
    busy = [record for at in range(40) for record in make_second(random.choices(crowd, k=950 if at > 30 else 700), at)]
    records = sort_by_arrival([*busy, *make_background_traffic(40, 30)])
    record_stream(tmp_path, records, shards=3, per_chunk=3333)
    fake_aws.configure(buckets={"archive": tmp_path})
    command = ["kinesis-vcr", "hotspots", DAY, "--source-stream", "orders", "--bucket", "archive", "--what-if", 5]

    alone = run(*command, "--json", "--workers", 1).json()

    assert_matches(alone, records, shards=3)
    assert run(*command, "--json", "--workers", 2).json() == alone
    with Cluster() as cluster:
        assert run(*command, "--json", "--scheduler", cluster.address).json() == alone
