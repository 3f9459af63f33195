"""`record --engine direct` against the fake Kinesis, with no Java on the PATH and no DynamoDB."""

import json
import signal
import threading
import urllib.request
from contextlib import contextmanager
from itertools import count

import pytest

from kinesis_vcr import api
from kinesis_vcr.archive.format.shard_metadata import ShardMetadata, ShardWatermark
from kinesis_vcr.kinesis import kpl
from kinesis_vcr.kinesis.read_responses import StartingPosition
from kinesis_vcr.kinesis.stream_identifier import StreamIdentifier
from kinesis_vcr.model.position import Position
from kinesis_vcr.model.timestamps import DAY_MS, get_now_ms
from kinesis_vcr.model.window import ALL_TIME
from kinesis_vcr.record.buffer import BufferLimits
from kinesis_vcr.record.direct.engine import prepare_direct_engine
from kinesis_vcr.record.direct.resume import choose_starting_position
from kinesis_vcr.record.options import RecorderOptions
from tests.support.archives import make_shard_id
from tests.support.commands import run, start, wait_until

HOUR_MS = 3_600_000
KEYS = [f"key-{n}" for n in range(12)]


def record_until_now(directory, *, start_ms=None, retrieval="polling"):
    options = RecorderOptions(
        stream=StreamIdentifier.parse("orders"),
        archive_location=str(directory),
        aws=api.Aws(),
        limits=BufferLimits(10**8, 60),
        retrieval=retrieval,
        application_name="kinesis-recorder-orders",
        get_start_ms=lambda _now_ms: start_ms,
        get_until_ms=lambda now_ms: now_ms,
        is_start_given=start_ms is not None,
        metrics_address=None,
        daemon_overrides={},
        verbose=False,
    )
    assert prepare_direct_engine(options).run(threading.Event())


def get_flags(directory):
    return ["--engine", "direct", "--source-stream", "orders", "--archive", directory]


def start_recorder(directory, *flags, buffer_time_ms=200):
    return start(
        "kinesis-vcr", "record", *get_flags(directory), "--buffer-time", buffer_time_ms, *flags, env={"PATH": ""}
    )


def put_step(fake_aws, step):
    entries = [{"PartitionKey": key, "Data": b"%d" % step} for key in KEYS]
    assert not fake_aws.create_client("kinesis").put_records(StreamName="orders", Records=entries)["FailedRecordCount"]


def select_all(directory):
    return api.select(api.open_archive(directory, "orders"), ALL_TIME)


def read_steps(directory):
    """Return each key's archived payloads as numbers, after checking that the archive has no gap and no damage."""
    selection = select_all(directory)
    assert api.verify(selection, read_data=True).problems == ()
    steps = {}
    for record in api.records(selection):
        steps.setdefault(record.partition_key, []).append(int(record.data))
    return steps


def has_records(directory, record_count):
    return (
        any(directory.glob("orders/index/*"))
        and sum(1 for _ in api.records(select_all(directory), allow_gaps=True)) >= record_count
    )


@contextmanager
def produce_steadily(fake_aws):
    stop = threading.Event()

    def put_steps():
        for step in count():
            put_step(fake_aws, step)
            if stop.wait(0.1):
                return

    thread = threading.Thread(target=put_steps)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()


@pytest.mark.parametrize("retrieval", ["polling", "fanout"])
def test_each_run_resumes_from_the_archive_through_reshards(fake_aws, tmp_path, retrieval):
    fake_aws.create_stream("orders", 2, age_hours=0)
    fake_aws.configure(takeover_seconds=0)
    put_step(fake_aws, 0)
    record_until_now(tmp_path, retrieval=retrieval)
    for step, shard_count in [(1, 4), (2, 2), (3, 1)]:
        put_step(fake_aws, step)
        fake_aws.reshard("orders", shard_count)
    put_step(fake_aws, 4)
    until_ms = get_now_ms()

    record_until_now(tmp_path, retrieval=retrieval)

    assert read_steps(tmp_path) == {key: [0, 1, 2, 3, 4] for key in KEYS}
    assert select_all(tmp_path).coverage.complete_through_ms >= until_ms


def test_the_start_time_of_the_first_run_holds_for_later_ones(fake_aws, tmp_path):
    fake_aws.create_stream("orders", 1, age_hours=1)
    fake_aws.load_records("orders", [(key, b"0", get_now_ms() - 60_000) for key in KEYS])
    fake_aws.reshard("orders", 2)
    record_until_now(tmp_path, start_ms=get_now_ms() + 1)
    put_step(fake_aws, 1)

    record_until_now(tmp_path, start_ms=get_now_ms())

    assert read_steps(tmp_path) == {key: [1] for key in KEYS}


def test_every_user_record_is_archived_whatever_its_aggregate(fake_aws, tmp_path):
    fake_aws.create_stream("orders", 4, age_hours=0)
    mixed_keys = kpl.pack_aggregate([kpl.UserRecord(key, b"inner") for key in KEYS])
    malformed = kpl.frame_message(b"\x0a\x01a\x1a\x06\x08\x07\x1a\x02hi")
    for data in (mixed_keys, malformed):
        fake_aws.create_client("kinesis").put_record(StreamName="orders", PartitionKey="a", Data=data)

    record_until_now(tmp_path)

    assert [record.data for record in api.records(select_all(tmp_path))] == [b"inner"] * len(KEYS) + [malformed]


def test_until_ends_under_steady_traffic(fake_aws, tmp_path):
    fake_aws.create_stream("orders", 2, age_hours=0)
    with produce_steadily(fake_aws):
        wait_until(lambda: fake_aws.list_stored_records("orders"))
        expected = {record.sequence_number for record in fake_aws.list_stored_records("orders")}
        run("kinesis-vcr", "record", *get_flags(tmp_path), "--until", "now", env={"PATH": ""})

    assert expected <= {record.sequence_number for record in api.records(select_all(tmp_path))}
    assert expected


def test_two_recorders_at_once_and_a_kill_lose_and_repeat_nothing(fake_aws, tmp_path):
    fake_aws.create_stream("orders", 2, age_hours=0)
    with start_recorder(tmp_path) as first, start_recorder(tmp_path, buffer_time_ms=1500) as second:
        with produce_steadily(fake_aws):
            for recorder in (first, second):
                recorder.wait_for(lambda recorder=recorder: '"recording"' in recorder.stderr)
            first.wait_for(lambda: has_records(tmp_path, 200))
            fake_aws.reshard("orders", 4)
            first.wait_for(lambda: make_shard_id(5) in first.stderr)
            first.kill()
        stored_count = len(fake_aws.list_stored_records("orders"))
        second.wait_for(lambda: has_records(tmp_path, stored_count))
        assert second.stop().returncode == 0

    assert read_steps(tmp_path) == {key: list(range(stored_count // len(KEYS))) for key in KEYS}


def test_metrics_health_and_status_and_a_stop_that_stores_the_buffer(fake_aws, tmp_path):
    fake_aws.create_stream("orders", age_hours=0)
    put_step(fake_aws, 0)

    def read_status():
        (shard,) = run("kinesis-vcr", "status", *get_flags(tmp_path), "--json").json()["shards"]
        return shard["state"]

    with start_recorder(tmp_path, "--metrics-listen", "0", buffer_time_ms=3_600_000) as recorder:
        recorder.wait_for(lambda: '"recording"' in recorder.stderr)
        url = f"http://127.0.0.1:{json.loads(recorder.stderr.splitlines()[0])['port']}"
        recorder.wait_for(lambda: fake_aws.get_counters().calls.get("GetRecords", 0) >= 3)
        with urllib.request.urlopen(f"{url}/metrics") as response:
            metrics = response.read().decode()
        assert "kinesis_vcr_healthy 1.0" in metrics
        assert f'kinesis_vcr_records_total{{shard="{make_shard_id(0)}"}} 0.0' in metrics
        assert read_status() == "recording"
        assert recorder.stop().returncode == 0

    assert read_steps(tmp_path) == {key: [0] for key in KEYS}
    assert read_status() == "unowned"


def test_a_signal_before_until_is_not_success(fake_aws, tmp_path):
    fake_aws.create_stream("orders", age_hours=0)
    with start_recorder(tmp_path, "--until", "2999-01-01") as recorder:
        recorder.wait_for(lambda: '"recording"' in recorder.stderr)
        assert recorder.stop().returncode == 128 + signal.SIGTERM


def test_a_shard_that_cannot_be_read_ends_the_run(fake_aws, tmp_path):
    fake_aws.create_stream("orders", 2, age_hours=0)
    fake_aws.configure(failing_shards={make_shard_id(1): "KMSAccessDeniedException"})

    with pytest.raises(api.VcrError, match=f"Cannot read {make_shard_id(1)}.*KMSAccessDenied"):
        record_until_now(tmp_path)


def test_records_that_expired_between_two_runs_are_a_gap(fake_aws, tmp_path):
    fake_aws.create_stream("orders", age_hours=0)
    kinesis = fake_aws.create_client("kinesis")
    put_step(fake_aws, 0)
    record_until_now(tmp_path)
    put_step(fake_aws, 1)
    watermark_path = tmp_path / "orders/shards" / make_shard_id(0) / "watermark.json"
    watermark = json.loads(watermark_path.read_text())
    for name in ("at", "last_arrival"):  # the first run was two days ago
        watermark[name] -= 2 * DAY_MS
    watermark_path.write_text(json.dumps(watermark))
    kinesis.decrease_stream_retention_period(StreamName="orders", RetentionPeriodHours=0)
    kinesis.increase_stream_retention_period(StreamName="orders", RetentionPeriodHours=24)
    put_step(fake_aws, 2)

    record_until_now(tmp_path)

    (shard,) = api.open_archive(tmp_path, "orders").read_shard_metadata().values()
    assert len(shard.retention_gaps) == 1


def test_a_recent_recording_of_the_java_tool_is_not_repeated(fake_aws, tmp_path):
    fake_aws.create_stream("orders", age_hours=0)
    chunk_path = tmp_path / "orders" / str(api.parse_window("now", "2999-01-01"))[:10] / "1-2"
    chunk_path.parent.mkdir(parents=True)
    chunk_path.write_text("aGk=\n")

    with pytest.raises(api.VcrError, match="--engine kcl once"):
        record_until_now(tmp_path)


@pytest.mark.parametrize(
    ("watermark_sequence", "last_arrival_ms", "expected"),
    [
        ("7", 10 * HOUR_MS, StartingPosition.from_timestamp(20 * HOUR_MS - 900_000)),
        ("7", 20 * HOUR_MS - 1, StartingPosition.from_sequence_number("7", inclusive=True)),
        ("7", None, StartingPosition.from_sequence_number("7", inclusive=True)),
        ("5", 10 * HOUR_MS, StartingPosition.from_sequence_number("7", inclusive=True)),
    ],
    ids=["idle shard", "busy shard", "foreign checkpoint", "chunks after the watermark"],
)
def test_only_an_idle_shard_resumes_by_time(watermark_sequence, last_arrival_ms, expected):
    watermark = ShardWatermark(
        timestamp_ms=20 * HOUR_MS, position=Position(watermark_sequence), last_arrival_ms=last_arrival_ms
    )

    assert choose_starting_position(ShardMetadata("shard", watermark=watermark), Position("7"), 0) == expected
