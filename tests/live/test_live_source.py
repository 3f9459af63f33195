"""`LiveSource` and the shard reader against the fake Kinesis."""

import time
from dataclasses import replace
from itertools import islice
from threading import Event

import pytest

from kinesis_vcr.kinesis import kpl, service_clock
from kinesis_vcr.model.batch import get_payloads
from kinesis_vcr.model.findings import DamageError
from kinesis_vcr.model.position import Position
from kinesis_vcr.model.timestamps import DAY_MS, get_now_ms
from kinesis_vcr.model.window import Window
from kinesis_vcr.runtime.aws import Aws
from kinesis_vcr.runtime.errors import UsageError, VcrError
from kinesis_vcr.sources.live_source import ReadMethod, open_live_source
from tests.support.archives import make_shard_id
from tests.support.docs import extract_code_blocks
from tests.support.fake_aws import DROP_REPLY, DROP_REQUEST

HOUR_MS = 3_600_000
both_methods = pytest.mark.parametrize("method", [ReadMethod.POLL, ReadMethod.FAN_OUT])


def iter_rows(source, **options):
    for batch in source.read_batches(**options):
        for row, payload in zip(batch.rows.to_pylist(), get_payloads(batch.rows).to_pylist(), strict=True):
            yield row | {"shard_id": batch.shard_id, "data": payload}


def read_rows(window, method=ReadMethod.POLL, stream="orders", **options):
    progress = []
    with open_live_source(Aws(), stream, window, method=method, **options) as source:
        rows = list(iter_rows(replace(source, on_progress=progress.append)))
    assert sum(progress) == source.shard_seconds
    return rows


def list_payloads(rows):
    return [row["data"] for row in rows]


def make_recent_window(duration_ms=HOUR_MS):
    return Window(get_now_ms() - duration_ms, get_now_ms() + 1)


def create_numbered_stream(fake_aws, record_count, shard_count=1):
    arn = fake_aws.create_stream("orders", shard_count)
    start_ms = get_now_ms() - 600_000
    fake_aws.load_records("orders", [(f"key-{n}", b"%d" % n, start_ms + n) for n in range(record_count)])
    return arn, [b"%d" % n for n in range(record_count)]


def put_step(kinesis, step):
    entries = [{"PartitionKey": f"key-{n}", "Data": b"%d" % step} for n in range(20)]
    assert not kinesis.put_records(StreamName="orders", Records=entries)["FailedRecordCount"]


def group_payloads_by_key(rows):
    payloads = {}
    for row in rows:
        payloads.setdefault(row["partition_key"], []).append(row["data"])
    return payloads


def list_consumers(fake_aws, arn):
    return fake_aws.create_client("kinesis").list_stream_consumers(StreamARN=arn)["Consumers"]


@both_methods
def test_the_window_is_exact_where_arrival_times_decrease(fake_aws, method):
    fake_aws.create_stream("orders")
    fake_aws.configure(records_per_page=2)
    start_ms = get_now_ms() - 600_000
    offsets = [-1, 0, -5, 999, 1000, 1500, 998, 90_000, 90_001, 90_002, 90_003, 90_004, 90_005]
    fake_aws.load_records("orders", [("key", b"%d" % offset, start_ms + offset) for offset in offsets])

    assert list_payloads(read_rows(Window(start_ms, start_ms + 1000), method)) == [b"0", b"999", b"998"]


def test_aggregates_are_unpacked_and_malformed_ones_stay_whole(fake_aws):
    arn = fake_aws.create_stream("orders")
    aggregate = kpl.pack_aggregate([kpl.UserRecord("kéy", b"one"), kpl.UserRecord("other", b"")])
    malformed = [
        aggregate[:-1],
        kpl.frame_message(b"\x0a\x01a\x1a\x06\x08\x07\x1a\x02hi"),  # key index 7
        kpl.frame_message(b"\x0a\x01a\x12\x09undefined\x1a\x08\x08\x00\x10\x00\x1a\x02hi"),
        kpl.frame_message(b"\x0a\x01a"),  # no user records
    ]
    fake_aws.load_records("orders", [("outer", data, get_now_ms() - 9000) for data in [aggregate, *malformed]])

    rows = read_rows(make_recent_window(), stream=arn)

    assert [(row["partition_key"], row["sub_sequence_number"], row["data"]) for row in rows] == [
        ("kéy", 0, b"one"),
        ("other", 1, b""),
        *[("outer", 0, data) for data in malformed],
    ]


@both_methods
def test_parents_are_read_before_children(fake_aws, method):
    fake_aws.create_stream("orders", 2)
    for step, shard_count in enumerate([4, 2, 1]):
        put_step(fake_aws.create_client("kinesis"), step)
        fake_aws.reshard("orders", shard_count)

    rows = read_rows(make_recent_window(), method)

    assert group_payloads_by_key(rows) == {f"key-{n}": [b"0", b"1", b"2"] for n in range(20)}


@both_methods
def test_follow_starts_now_and_continues_through_reshards(fake_aws, method):
    fake_aws.create_stream("orders", 2)
    kinesis, stop = fake_aws.create_client("kinesis"), Event()
    fake_aws.load_records("orders", [("key-0", b"old", get_now_ms() - 1000)])

    with open_live_source(Aws(), "orders", method=method, follow=True, stop=stop) as source:
        row_iterator = iter_rows(source)
        put_step(kinesis, 0)
        rows = list(islice(row_iterator, 20))
        for step, shard_count in [(1, 4), (2, 2), (3, 1)]:
            fake_aws.reshard("orders", shard_count)
            put_step(kinesis, step)
        rows += islice(row_iterator, 60)
        stop.set()
        rows += row_iterator

    assert group_payloads_by_key(rows) == {f"key-{n}": [b"0", b"1", b"2", b"3"] for n in range(20)}


@both_methods
def test_a_shard_resumes_inside_an_aggregate(fake_aws, method):
    fake_aws.create_stream("orders")
    aggregate = kpl.pack_aggregate([kpl.UserRecord("key", b"%d" % n) for n in (1, 2, 3)])
    fake_aws.load_records("orders", [("key", data, get_now_ms() - 9000) for data in (b"0", aggregate, b"4")])
    window = Window(get_now_ms() - HOUR_MS, get_now_ms() - 5000)
    row = read_rows(window)[2]

    with open_live_source(Aws(), "orders", window, method=method) as source:
        shard = source.select_shard(row["shard_id"], Position(row["sequence_number"], row["sub_sequence_number"]))
        assert list_payloads(iter_rows(shard)) == [b"3", b"4"]


def test_expired_iterators_and_faults_lose_and_repeat_nothing(fake_aws):
    _, expected = create_numbered_stream(fake_aws, 30)
    fake_aws.configure(empty_pages=1, records_per_page=15)
    for after, fault in enumerate(["ExpiredIteratorException", DROP_REPLY, "ProvisionedThroughputExceededException"]):
        fake_aws.fail_next("GetRecords", fault, after=after + 1)

    assert list_payloads(read_rows(make_recent_window())) == expected
    assert len(fake_aws.get_counters().errors) == 3


def test_throttling_does_not_restart_the_crossing_of_a_silence(fake_aws):
    _, expected = create_numbered_stream(fake_aws, 3)
    fake_aws.configure(empty_page_span_ms=2 * HOUR_MS, read_throttle_interval=3)

    assert list_payloads(read_rows(make_recent_window(10 * HOUR_MS))) == expected
    assert fake_aws.get_counters().calls["GetShardIterator"] == 1
    assert fake_aws.get_counters().errors["ProvisionedThroughputExceededException"] > 0


def test_a_subscription_that_ends_is_resumed(fake_aws):
    fake_aws.create_stream("orders")
    fake_aws.configure(subscription_seconds=0.1, takeover_seconds=0.5)
    fake_aws.load_synthetic_records("orders", 1200)
    fake_aws.fail_next("SubscribeToShard", DROP_REQUEST, after=1)

    rows = read_rows(make_recent_window(), ReadMethod.FAN_OUT)

    assert len(rows) == len({row["sequence_number"] for row in rows}) == 1200
    assert fake_aws.get_counters().calls["SubscribeToShard"] > 3


def test_polling_takes_at_most_half_of_the_read_limit(fake_aws):
    fake_aws.create_stream("orders")
    fake_aws.load_synthetic_records("orders", 300, size=10_000, per_second=100)

    started = time.monotonic()
    rows = read_rows(make_recent_window())
    elapsed_seconds, counters = time.monotonic() - started, fake_aws.get_counters()

    assert len(rows) == 300
    assert counters.total("reads_throttled") == 0
    assert counters.total("bytes_read") <= 2**20 * (elapsed_seconds + 0.5)
    assert counters.calls["GetRecords"] <= 2.5 * elapsed_seconds + 1


@both_methods
def test_a_failed_shard_is_reported_and_the_others_are_read(fake_aws, method):
    arn, _ = create_numbered_stream(fake_aws, 40, shard_count=2)
    fake_aws.configure(failing_shards={make_shard_id(1): "KMSAccessDeniedException"})
    failures = []

    with open_live_source(Aws(), "orders", make_recent_window(), method=method) as source:
        rows = list(iter_rows(source, on_damage=failures.append))
        with pytest.raises(DamageError, match="KMSAccessDeniedException"):
            list(source.select_shard(make_shard_id(1)).read_batches())

    assert {row["shard_id"] for row in rows} == {make_shard_id(0)}
    assert [failure.shard_id for failure in failures] == [make_shard_id(1)]
    assert list_consumers(fake_aws, arn) == []


def test_a_consumer_whose_registration_response_was_lost_is_used_and_deregistered(fake_aws):
    arn, expected = create_numbered_stream(fake_aws, 5)
    fake_aws.fail_next("RegisterStreamConsumer", DROP_REPLY)

    assert list_payloads(read_rows(make_recent_window(), ReadMethod.FAN_OUT)) == expected
    assert list_consumers(fake_aws, arn) == []


def test_a_consumer_that_cannot_be_deregistered_is_named_with_the_command_to_run(fake_aws):
    arn, _ = create_numbered_stream(fake_aws, 5)
    fake_aws.configure(denied=["DeregisterStreamConsumer"])

    with pytest.raises(VcrError, match="deregister-stream-consumer") as raised:
        read_rows(make_recent_window(), ReadMethod.FAN_OUT)

    assert list_consumers(fake_aws, arn)[0]["ConsumerName"] in str(raised.value)


def test_a_window_older_than_retention_has_a_gap(fake_aws):
    create_numbered_stream(fake_aws, 1)

    with open_live_source(Aws(), "orders", make_recent_window(30 * HOUR_MS)) as source:
        assert source.coverage.partial
        assert "retention" in source.coverage.list_caveats()[0]


def test_records_that_expire_before_they_are_read_are_a_gap(fake_aws):
    fake_aws.create_stream("orders")
    start_ms = get_now_ms() - DAY_MS - 60_000

    with open_live_source(Aws(), "orders", Window(start_ms, start_ms + 120_000)) as source:
        opened_earlier = replace(source.summary, described_at_ms=start_ms + DAY_MS - 1)
        delayed_source = replace(source, summary=opened_earlier)
        assert not delayed_source.coverage.partial
        with pytest.raises(DamageError, match="retention"):
            list(delayed_source.read_batches())


def test_the_present_is_the_time_of_the_service_not_of_the_host(fake_aws, monkeypatch):
    _, expected = create_numbered_stream(fake_aws, 3)
    monkeypatch.setattr(service_clock, "get_now_ms", lambda: get_now_ms() + 240_000)

    with open_live_source(Aws(), "orders", Window(get_now_ms() - HOUR_MS, get_now_ms() + 240_000)) as source:
        assert source.coverage.complete_through_ms <= get_now_ms()
        assert list_payloads(iter_rows(source)) == expected


def test_an_unknown_shard_and_a_future_window_are_refused(fake_aws):
    create_numbered_stream(fake_aws, 1)

    with pytest.raises(UsageError, match="no shard 'shardId-000000000007'"):
        read_rows(make_recent_window(), shard_ids=[make_shard_id(7)])
    with pytest.raises(UsageError, match="future"):
        read_rows(Window(get_now_ms() + 60_000, get_now_ms() + 120_000))


def test_the_documented_example_runs(fake_aws, capsys):
    fake_aws.create_stream("orders")
    fake_aws.load_records("orders", [("customer-42", b"first", get_now_ms() - 5000)])

    (example,) = extract_code_blocks("docs/live.md", "python")
    exec(example, {})

    assert capsys.readouterr().out == "customer-42 b'first'\n"
