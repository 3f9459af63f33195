"""`kinesis-vcr processor` under a scripted daemon."""

import signal
from datetime import date, timedelta

import pytest

from kinesis_vcr.archive.archive import Archive
from kinesis_vcr.kinesis.kpl import UserRecord, pack_aggregate
from kinesis_vcr.model.position import Position
from kinesis_vcr.model.timestamps import get_midnight_ms, get_now_ms, to_date, to_datetime
from kinesis_vcr.record.kcl.messages import UNPARSED_AGGREGATE
from tests.support.archives import make_shard_id
from tests.support.commands import run, wait_until
from tests.support.daemon import read_archived_records
from tests.support.scripted_daemon import NoStatusError, ScriptedDaemon, encode_message, make_checkpoint, make_record

SHARD = make_shard_id(0)
END_OF_SHARD = (None, None)


class ProcessorEnvironment:
    """A stream, and an archive directory that the fake AWS also serves as a bucket."""

    def __init__(self, fake_aws, directory):
        fake_aws.configure(buckets={"archive": directory})
        fake_aws.create_stream("orders", retention_hours=72, age_hours=48)
        self.aws, self.directory, self.archive = fake_aws, directory, Archive(str(directory), "orders")
        self.flags = ["--source-stream", "orders", "--archive", str(directory)]

    def start_daemon(self, *flags, **options):
        return ScriptedDaemon("--source-stream", "orders", "--bucket", "archive", *flags, **options)

    def read_payloads(self):
        return [payload for _, _, payload in read_archived_records("orders", self.directory)]

    def read_chunks(self):
        return [path.read_bytes() for path in sorted(self.directory.glob("orders/2*/*"))]

    def read_metadata(self):
        return self.archive.read_shard_metadata()[SHARD]


@pytest.fixture
def environment(fake_aws, tmp_path):
    return ProcessorEnvironment(fake_aws, tmp_path)


def test_chunks_are_cut_per_kinesis_record_and_stored_before_the_checkpoint(environment):
    """Rules 2 and 3."""
    aggregate = [make_record(2, part, sub=sub) for sub, part in enumerate([b"bb", b"ccc", b"d"])]
    stored_at_checkpoint = []
    with environment.start_daemon("--buffer-size", 4) as daemon:
        daemon.on_checkpoint = lambda _: stored_at_checkpoint.append(len(environment.read_payloads()))
        daemon.initialize()

        assert daemon.send_records([make_record(1, b"a"), *aggregate, make_record(3, b"e")]) == [make_checkpoint(2, 2)]
        assert daemon.send_records([make_record(4, b"")]) == []
        assert daemon.send_records([make_record(5, b"fff"), make_record(6, b"gggg"), make_record(7, b"h")]) == [
            make_checkpoint(6)
        ]
        assert daemon.send("shutdownRequested") == [make_checkpoint(7)]
        assert daemon.send("leaseLost") == []
        assert daemon.close().returncode == 0

    assert environment.read_chunks() == [b"YQ==\nYmI=\nY2Nj\nZA==\n", b"ZQ==\n\nZmZm\n", b"Z2dnZw==\n", b"aA==\n"]
    assert stored_at_checkpoint == [4, 8, 9]
    assert environment.read_metadata().watermark.position == Position(*make_checkpoint(7))


def test_parquet_format_writes_segments_and_continues_a_chain_of_chunks(environment):
    after = ("TRIM_HORIZON", 0)
    for number, archive_format in enumerate(["base64", "parquet", "base64"], start=1):
        with environment.start_daemon(env={"VCR_FORMAT": archive_format}) as daemon:
            daemon.initialize(after)
            daemon.send_records([make_record(number, b"%d" % number)])
            (after,) = daemon.send("shutdownRequested")

    assert environment.read_chunks() == [b"MQ==\n", b"Mw==\n"]
    assert environment.read_payloads() == [b"1", b"2", b"3"]
    run("kinesis-vcr", "verify", "--read-data", *environment.flags)


def test_unparsed_aggregate_resumes_inside_and_is_unpacked_one_level(environment):
    nested = pack_aggregate([UserRecord("inner", b"x")])
    aggregate = pack_aggregate([UserRecord("a", b"before"), UserRecord("b", b"after"), UserRecord("c", nested)])
    with environment.start_daemon() as daemon:
        daemon.initialize(after=make_checkpoint(1, 0))
        daemon.send_records([make_record(1, aggregate, sub=UNPARSED_AGGREGATE)])

        assert daemon.send("shutdownRequested") == [make_checkpoint(1, 2)]
    assert read_archived_records("orders", environment.directory) == [(SHARD, "b", b"after"), (SHARD, "c", nested)]


def test_records_delivered_again_are_stored_once(environment):
    with environment.start_daemon() as daemon:
        daemon.initialize()
        for numbers in ([1, 2], [1, 2], [2, 3]):
            daemon.send_records(make_record(number, b"%d" % number) for number in numbers)

        assert daemon.send("shutdownRequested") == [make_checkpoint(3)]
    assert environment.read_chunks() == [b"MQ==\nMg==\nMw==\n"]


def test_the_buffer_time_runs_out_even_while_the_daemon_is_silent(environment):
    with environment.start_daemon(env={"VCR_BUFFER_TIME_MILLIS": "300"}) as daemon:
        daemon.initialize()
        daemon.send_records([make_record(1, b"alone")])

        assert wait_until(environment.read_payloads) == [b"alone"]
        daemon.send_records([], behind=None)
        daemon.send_records([])

        assert daemon.checkpoints == [make_checkpoint(1)]


def test_keyless_records_and_times_that_decrease_across_midnight(environment):
    """Rule 3 of docs/format.md: a chunk holds one arrival date."""
    midnight = get_midnight_ms(to_date(get_now_ms()))
    arrivals = [midnight - 2, midnight + 1, midnight - 1, midnight, midnight + 5]
    keys = [None, "kéy-日", None, 'a "b"\n\\', "😀"]
    with environment.start_daemon(env={"LC_ALL": "C", "TZ": "Asia/Tokyo"}) as daemon:
        daemon.initialize()
        daemon.send_records(make_record(n + 1, b"%d" % n, key=keys[n], arrival=arrivals[n]) for n in range(5))
        daemon.send("shutdownRequested")

    assert read_archived_records("orders", environment.directory) == [(SHARD, keys[n], b"%d" % n) for n in range(5)]
    today = to_date(midnight)
    by_day = [
        sorted(chunk.record_count for chunk in environment.archive.list_indexes(day))
        for day in (today - timedelta(1), today)
    ]
    assert by_day == [[1, 1], [1, 2]]
    assert len(run("kinesis-vcr", "cat", date.isoformat(today), *environment.flags).json_lines()) == 3


@pytest.mark.parametrize("records", [0, 1])
def test_a_shards_end_is_stored_before_its_checkpoint(environment, records):
    """Rule 2 of docs/format.md. The checkpoint has no position, or the daemon would not end the lease."""
    ends = []
    with environment.start_daemon() as daemon:
        daemon.on_checkpoint = lambda _: ends.append(environment.read_metadata().end)
        daemon.initialize()
        daemon.send_records([make_record(1, b"last")] * records)

        assert daemon.send("shardEnded") == [END_OF_SHARD]
        assert daemon.close().returncode == 0

    assert [end.position for end in ends] == [Position(*make_checkpoint(1)) if records else None]
    assert environment.read_chunks() == [b"bGFzdA==\n"] * records


def test_a_deleted_stream_is_not_taken_for_a_shards_end(environment):
    with environment.start_daemon() as daemon:
        daemon.initialize()
        daemon.send_records([make_record(1, b"saved")])
        environment.aws.create_client("kinesis").delete_stream(StreamName="orders")

        with pytest.raises(NoStatusError):
            daemon.send("shardEnded")
        assert "does not exist" in daemon.close().stderr

    assert (daemon.checkpoints, environment.read_metadata().end, environment.read_payloads()) == ([], None, [b"saved"])


def test_a_lost_lease_drops_the_buffer_and_signals_are_left_to_the_daemon(environment):
    with environment.start_daemon() as daemon:
        daemon.initialize()
        daemon.send_records([make_record(1, b"the next owner's")])
        daemon.child.send_signal(signal.SIGINT)
        daemon.child.send_signal(signal.SIGTERM)
        daemon.send("leaseLost")

        assert daemon.close().returncode == 0
    assert (daemon.checkpoints, environment.read_chunks()) == ([], [])


def test_checkpoints_are_retried_until_the_lease_is_gone(environment):
    with environment.start_daemon("--buffer-size", 1) as daemon:
        daemon.initialize()
        daemon.checkpoint_errors = ["ThrottlingException", "KinesisClientLibDependencyException", "RuntimeException"]
        assert daemon.send_records([make_record(1, b"a")]) == [make_checkpoint(1)] * 4

        daemon.checkpoint_errors = ["ShutdownException"]
        assert daemon.send_records([make_record(2, b"b")]) == [make_checkpoint(2)]
        assert daemon.send_records([make_record(3, b"not ours")]) == []
        assert daemon.send("shutdownRequested") == []
        daemon.send("leaseLost")

        assert daemon.close().returncode == 0
    assert environment.read_payloads() == [b"a", b"b"]


@pytest.mark.parametrize(
    ("action", "error", "expected_message"),
    [
        ("shutdownRequested", "InvalidStateException", "InvalidStateException"),
        ("shutdownRequested", "IllegalArgumentException", "IllegalArgumentException"),
        ("shardEnded", "ShutdownException", "lost at the shard's end"),
    ],
)
def test_a_checkpoint_that_cannot_be_made_ends_the_process(environment, action, error, expected_message):
    with environment.start_daemon() as daemon:
        daemon.initialize()
        daemon.send_records([make_record(1, b"a")])
        daemon.checkpoint_errors = [error]

        with pytest.raises(NoStatusError):
            daemon.send(action)
        result = daemon.close()

    assert result.returncode == 1
    assert expected_message in result.stderr


def test_outage_is_retried_and_a_denial_ends_the_process(environment):
    """kclpy's own loop would report success for the failed batch."""
    with environment.start_daemon("--buffer-size", 1) as daemon:
        daemon.initialize()
        environment.aws.fail_next("PutObject", "SlowDown", times=10)
        environment.aws.fail_next("PutObject", "drop-reply", times=2, after=1)
        assert daemon.send_records([make_record(1, b"late")]) == [make_checkpoint(1)]

        environment.aws.configure(denied=["PutObject"])
        with pytest.raises(NoStatusError):
            daemon.send_records([make_record(2, b"secret payload")])
        result = daemon.close()

    assert (result.returncode, daemon.checkpoints, environment.read_payloads()) == (1, [make_checkpoint(1)], [b"late"])
    assert "AccessDenied" in result.stderr
    assert make_record(2, b"secret payload")["data"] not in result.stderr


def test_other_records_under_a_chunks_name_stop_the_processor(environment):
    """Rule 1 of docs/format.md."""
    for payload in (b"one", b"two"):
        with environment.start_daemon("--buffer-size", 1) as daemon:
            daemon.initialize()
            daemon.write(encode_message("processRecords", records=[make_record(1, payload)], millisBehindLatest=0))
            result = daemon.close()

    assert result.returncode == 1
    assert "holds other records" in result.stderr
    assert environment.read_chunks() == [b"b25l\n"]


@pytest.mark.parametrize(
    ("line", "expected_message"),
    [
        (b'{"action":"processRecords","records":[{"data":"c2VjcmV0', "closed the connection"),
        (b'{"action":"rewind"}\n', "not a message of the KCL daemon"),
        (b'{"action":"initialize","shardId":"again"}\n', "out of order"),
    ],
)
def test_truncated_or_invalid_input_is_a_failure(environment, line, expected_message):
    with environment.start_daemon() as daemon:
        daemon.initialize()
        daemon.send_records([make_record(1, b"buffered")])
        daemon.write(line)
        result = daemon.close()

    assert (result.returncode, result.stdout, daemon.checkpoints) == (1, "", [])
    assert expected_message in result.stderr


@pytest.mark.parametrize("retention_hours", [24, 72])
def test_records_that_expired_before_a_restart_are_a_gap(environment, retention_hours):
    """Also when the retention was raised afterwards, which does not restore records."""
    kinesis, hour_ms = environment.aws.create_client("kinesis"), 3_600_000
    environment.aws.load_records("orders", [("key", b"%d" % age, get_now_ms() - age * hour_ms) for age in (40, 30, 1)])
    iterator = kinesis.get_shard_iterator(
        StreamName="orders",
        ShardId=SHARD,
        ShardIteratorType="AT_TIMESTAMP",
        Timestamp=to_datetime(get_now_ms() - 40 * hour_ms - 60_000),
    )
    number = kinesis.get_records(ShardIterator=iterator["ShardIterator"])["Records"][0]["SequenceNumber"]
    with environment.start_daemon() as daemon:
        daemon.initialize()
        daemon.send_records(
            [make_record(1, b"40", arrival=get_now_ms() - 40 * hour_ms) | {"sequenceNumber": number}], behind=hour_ms
        )
        daemon.send("shutdownRequested")
    kinesis.decrease_stream_retention_period(StreamName="orders", RetentionPeriodHours=24)
    kinesis.increase_stream_retention_period(StreamName="orders", RetentionPeriodHours=retention_hours)

    for _restart in range(2):
        with environment.start_daemon() as daemon:
            daemon.initialize(after=(number, 0))

    (gap,) = environment.read_metadata().retention_gaps
    assert gap.start_ms < get_now_ms() - 30 * hour_ms < gap.end_ms
    assert SHARD in run("kinesis-vcr", "verify", *environment.flags, status=3).stdout
