"""Other tests and the benchmarks trust the fake AWS's limits and faults, so they are checked here."""

import time

import pytest
from botocore.exceptions import ClientError, ConnectionClosedError

from kinesis_vcr.emulator.kinesis import read_clock_ms
from kinesis_vcr.emulator.streams import MIB
from kinesis_vcr.model.timestamps import DAY_MS
from tests.support.commands import wait_until
from tests.support.fake_aws import DROP_REPLY, DROP_REQUEST

SHARD_0, SHARD_1 = "shardId-000000000000", "shardId-000000000001"


@pytest.fixture
def kinesis(fake_aws):
    fake_aws.create_stream("s")
    return fake_aws.create_client("kinesis")


def put(kinesis, count, size=1, stream="s"):
    entries = [{"PartitionKey": f"{number:04d}", "Data": bytes(size)} for number in range(count)]
    return kinesis.put_records(StreamName=stream, Records=entries)


def get_iterator(kinesis, stream="s", shard=SHARD_0, **position):
    position = position or {"ShardIteratorType": "TRIM_HORIZON"}
    return kinesis.get_shard_iterator(StreamName=stream, ShardId=shard, **position)["ShardIterator"]


@pytest.mark.parametrize(("count", "size", "per_second"), [(500, 1, 1000), (100, 2**14 - 4, 64)])
def test_a_shard_takes_one_seconds_worth_and_then_its_rate(fake_aws, kinesis, count, size, per_second):
    began, replies = time.monotonic(), []
    wait_until(lambda: replies.append(put(kinesis, count, size)) or replies[-1]["FailedRecordCount"], interval=0)
    counters = fake_aws.get_counters()

    assert per_second <= counters.accepted <= per_second * (1 + time.monotonic() - began)
    assert counters.throttled == replies[-1]["FailedRecordCount"]
    assert counters.accepted + counters.throttled == count * len(replies)
    seconds = counters.shards["s"][SHARD_0].per_second.values()
    assert sum(volume for _, volume in seconds) == counters.accepted * (size + 4)


def test_a_large_record_is_admitted_with_a_negative_balance(fake_aws, kinesis):
    fake_aws.create_stream("large", max_record_kib=10240)
    entries = [{"PartitionKey": "a", "Data": bytes(size)} for size in (3 * MIB, 1)]

    first, second = kinesis.put_records(StreamName="large", Records=entries)["Records"]

    assert "SequenceNumber" in first
    assert second["ErrorCode"] == "ProvisionedThroughputExceededException"


def test_without_limits_or_storage_records_are_only_counted(fake_aws, kinesis):
    fake_aws.configure(limits=False, store=False)

    assert put(kinesis, 500, 10_000)["FailedRecordCount"] == 0
    assert fake_aws.get_counters(reset=True).accepted == 500
    assert (fake_aws.list_stored_records("s"), fake_aws.get_counters().accepted) == ([], 0)


def test_shuffled_and_failed_entries_are_answered_by_position(fake_aws, kinesis):
    fake_aws.configure(shuffle=True, entry_failure_rate=0.2, seed=7)

    results = put(kinesis, 200)["Records"]

    stored = fake_aws.list_stored_records("s")
    answered = {f"{index:04d}": result["SequenceNumber"] for index, result in enumerate(results) if "ShardId" in result}
    assert {record.key: record.sequence_number for record in stored} == answered
    assert [record.key for record in stored] != list(answered)
    assert 20 < fake_aws.get_counters().failed_entries == 200 - len(stored) < 60


def test_scripted_faults_come_in_order(fake_aws, kinesis):
    fake_aws.fail_next("PutRecords", "AccessDeniedException", after=1)
    fake_aws.fail_next("PutRecords", DROP_REQUEST)
    fake_aws.fail_next("PutRecords", DROP_REPLY)

    put(kinesis, 1)
    with pytest.raises(ClientError, match="AccessDeniedException"):
        put(kinesis, 10)
    for count in (20, 100):
        with pytest.raises(ConnectionClosedError):
            put(kinesis, count)
    put(kinesis, 2)

    assert len(fake_aws.list_stored_records("s")) == 103


def test_a_reshard_waits_for_its_count_of_records(fake_aws, kinesis):
    fake_aws.reshard("s", 2, after_records=60)

    shards = [{result["ShardId"] for result in put(kinesis, 50)["Records"]} for _ in range(3)]

    assert shards == [{SHARD_0}, {SHARD_0}, {SHARD_1, "shardId-000000000002"}]


def test_preloaded_records_come_after_empty_pages(fake_aws, kinesis):
    fake_aws.configure(empty_pages=2, limits=False, empty_page_span_ms=DAY_MS)
    arrival = read_clock_ms() - 60_000
    fake_aws.load_records("s", [("a", b"1", arrival), ("b", b"2", arrival - 5)])

    pages = [{"NextShardIterator": get_iterator(kinesis)}]
    for _ in range(3):
        pages.append(kinesis.get_records(ShardIterator=pages[-1]["NextShardIterator"]))

    assert [(len(page["Records"]), page["MillisBehindLatest"] // 60_000) for page in pages[1:]] == [
        (0, 1),
        (0, 1),
        (2, 0),
    ]
    times = [round(record["ApproximateArrivalTimestamp"].timestamp() * 1000) for record in pages[-1]["Records"]]
    assert times == [arrival, arrival - 5]


def test_a_long_period_without_records_takes_many_empty_pages(fake_aws, kinesis):
    fake_aws.configure(limits=False)
    fake_aws.load_records("s", [("key", b"data", read_clock_ms() - 3_600_000)])
    pages = [kinesis.get_records(ShardIterator=get_iterator(kinesis))]

    while not pages[-1]["Records"]:
        pages.append(kinesis.get_records(ShardIterator=pages[-1]["NextShardIterator"]))

    assert [round(page["MillisBehindLatest"] / 3_600_000) for page in pages] == list(range(22, -1, -2))


def test_a_shard_listing_is_paged(fake_aws, kinesis):
    fake_aws.create_stream("wide", shards=3)

    first_page = kinesis.list_shards(StreamName="wide")
    last_page = kinesis.list_shards(NextToken=first_page["NextToken"])

    assert (len(first_page["Shards"]), len(last_page["Shards"]), "NextToken" in last_page) == (2, 1, False)


def test_a_full_reply_blocks_reads(fake_aws, kinesis):
    fake_aws.configure(empty_page_span_ms=DAY_MS)
    fake_aws.load_synthetic_records("s", 100, size=MIB)
    page = kinesis.get_records(ShardIterator=get_iterator(kinesis))

    assert len(page["Records"]) == 10
    with pytest.raises(ClientError, match="ProvisionedThroughputExceededException"):
        kinesis.get_records(ShardIterator=page["NextShardIterator"])


def test_polls_beyond_five_a_second_are_throttled(fake_aws, kinesis):
    position = get_iterator(kinesis)

    with pytest.raises(ClientError, match="ProvisionedThroughputExceededException"):
        wait_until(lambda: kinesis.get_records(ShardIterator=position)["Records"], interval=0)

    assert fake_aws.get_counters().calls["GetRecords"] > 5


@pytest.mark.parametrize(
    ("settings", "code"),
    [
        ({"iterator_lifetime": -1}, "ExpiredIteratorException"),
        ({"denied": ["GetRecords"]}, "AccessDeniedException"),
        ({"failing_shards": {SHARD_0: "KMSDisabledException"}}, "KMSDisabledException"),
    ],
)
def test_reads_fail_as_set(fake_aws, kinesis, settings, code):
    position = get_iterator(kinesis)
    fake_aws.configure(**settings)

    with pytest.raises(ClientError, match=code):
        kinesis.get_records(ShardIterator=position)


def test_a_subscription_pushes_synthetic_records_from_a_time(fake_aws, kinesis):
    arn = fake_aws.create_stream("two", shards=2)
    start, end = fake_aws.load_synthetic_records("two", 2000, size=500, keys=3, headers=[b"\x00", b"\x03"])
    fake_aws.reshard("two", 1)
    consumer = kinesis.register_stream_consumer(StreamARN=arn, ConsumerName="c")["Consumer"]["ConsumerARN"]

    position = {"Type": "AT_TIMESTAMP", "Timestamp": (start + 500) / 1000}
    events = kinesis.subscribe_to_shard(ConsumerARN=consumer, ShardId=SHARD_1, StartingPosition=position)["EventStream"]

    records = [record for event in events for record in event["SubscribeToShardEvent"]["Records"]]
    assert (end - start, len(records)) == (2000, 1500)
    assert len({record["PartitionKey"] for record in records}) == 3
    assert {record["Data"][0] for record in records} == {0, 3}


def test_a_misspelt_setting_is_refused(fake_aws):
    with pytest.raises(ValueError, match="latncy"):
        fake_aws.configure(latncy=1)
