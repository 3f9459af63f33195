"""`status` against lease tables and archives that the tests write. tests/chaos runs it against real recorders."""

import base64
import json
import shutil
import threading
from pathlib import Path

import pytest

from kinesis_vcr.archive.archive import Archive
from kinesis_vcr.archive.format.chunk import ChunkBuilder
from kinesis_vcr.archive.format.shard_metadata import ShardMetadata, ShardStart, ShardWatermark
from kinesis_vcr.archive.writer import ShardWriter
from kinesis_vcr.kinesis.shards import Shard, describe_stream, list_shards
from kinesis_vcr.kinesis.stream_identifier import StreamIdentifier
from kinesis_vcr.model.position import Position
from kinesis_vcr.model.timestamps import get_now_ms, to_ms
from kinesis_vcr.payloads.rows import build_rows
from kinesis_vcr.record.kcl.lease_table import Lease, LeaseTable, SentinelCheckpoint, get_default_table_name
from kinesis_vcr.record.status import ShardState, compute_lag_ms, find_unfinished_shard_ids, read_status
from kinesis_vcr.runtime.errors import VcrError
from tests.support.archives import make_shard_id
from tests.support.commands import run

JAVA_TABLE = json.loads((Path(__file__).parents[1] / "fixtures/java-archive/leases.json").read_text())


class StatusEnvironment:
    """A stream, an archive and a lease table, which the test writes in place of a recorder."""

    def __init__(self, aws, stream, directory):
        self.kinesis, self.dynamodb = aws.create_client("kinesis"), aws.create_client("dynamodb")
        self.stream, self.table, self.directory = StreamIdentifier(stream), get_default_table_name(stream), directory
        self.archive = Archive(str(directory), stream)
        self.flags = ["--source-stream", stream, "--archive", directory]
        self.stopped = threading.Event()

    def create_table(self, items=()):
        key_definitions = {name: JAVA_TABLE[name] for name in ("KeySchema", "AttributeDefinitions")}
        self.dynamodb.create_table(TableName=self.table, BillingMode="PAY_PER_REQUEST", **key_definitions)
        for item in items:
            self.dynamodb.put_item(TableName=self.table, Item=item)

    def get_shard(self, number):
        return list_shards(self.kinesis, self.stream)[number]

    def put_record(self, number):
        """Return the record as a reader gets it."""
        shard, name = self.get_shard(number), {"StreamName": self.stream.name}
        put = self.kinesis.put_record(**name, PartitionKey="k", ExplicitHashKey=str(shard.hash_start), Data=b"x")
        at = {"ShardIteratorType": "AT_SEQUENCE_NUMBER", "StartingSequenceNumber": put["SequenceNumber"]}
        iterator = self.kinesis.get_shard_iterator(**name, ShardId=shard.id, **at)["ShardIterator"]
        return self.kinesis.get_records(ShardIterator=iterator)["Records"][0]

    def open_writer(self, number):
        shard, summary = self.get_shard(number), describe_stream(self.kinesis, self.stream)
        start = ShardStart(
            stream_arn=summary.arn,
            stream_created_at_ms=summary.created_at_ms,
            starting_hash_key=str(shard.hash_start),
            ending_hash_key=str(shard.hash_end),
            parents=shard.parents,
            began_at_ms=summary.created_at_ms,
        )
        return ShardWriter.open(self.archive, shard.id, start, None)

    def store_record(self, writer, record):
        chunk = ChunkBuilder()
        chunk.append(
            build_rows([record["SequenceNumber"]], [0], ["k"], [get_arrival_ms(record)], [base64.b64encode(b"x")])
        )
        writer.store(chunk)

    def put_lease(self, number, checkpoint="TRIM_HORIZON", *, owner="worker", alive=False):
        def write_lease(counter):
            item = {"leaseKey": {"S": make_shard_id(number)}, "checkpoint": {"S": checkpoint}}
            item |= {"leaseCounter": {"N": str(counter)}} | ({"leaseOwner": {"S": owner}} if owner else {})
            self.dynamodb.put_item(TableName=self.table, Item=item)

        def renew_lease():
            while not self.stopped.wait(0.1):
                write_lease(get_now_ms())

        write_lease(0)
        if alive:
            threading.Thread(target=renew_lease, daemon=True).start()

    def read_status(self, lease_timeout_ms=30_000):
        return read_status(self.directory, self.stream.name, lease_timeout_ms=lease_timeout_ms)


def get_arrival_ms(record):
    return to_ms(record["ApproximateArrivalTimestamp"])


@pytest.fixture
def environment(aws, make_stream, tmp_path):
    environment = StatusEnvironment(aws, make_stream(shards=4), tmp_path)
    yield environment
    environment.stopped.set()


def test_an_idle_shard_looks_different_from_a_dead_recorder(environment):
    environment.create_table()
    records = [environment.put_record(number) for number in range(3)]
    for number, record in enumerate(records):
        environment.store_record(environment.open_writer(number), record)
    environment.put_record(1)
    environment.put_lease(0, records[0]["SequenceNumber"], alive=True)
    environment.put_lease(1, records[1]["SequenceNumber"], alive=True)
    environment.put_lease(2, records[2]["SequenceNumber"], owner="gone")
    environment.put_lease(3, owner=None)

    report = run(
        "kinesis-vcr", "status", *environment.flags, "--json", "--wait", "2", "--max-lag", "1s", status=3
    ).json()

    idle, busy, dead, _ = shards = report["shards"]
    assert [shard["state"] for shard in shards] == ["idle", "recording", "dead", "unowned"]
    assert [shard["owner"] for shard in shards] == ["worker", "worker", "gone", None]
    assert [shard["checkpoint"] for shard in shards] == [*(r["SequenceNumber"] for r in records), "TRIM_HORIZON"]
    assert idle["lag_seconds"] == 0
    assert min(busy["lag_seconds"], dead["lag_seconds"]) > 2
    assert report["over_max_lag"] == [make_shard_id(1), make_shard_id(2), make_shard_id(3)]


def test_the_table_shows_an_owner_as_text_and_a_lag_within_the_limit_exits_0(environment):
    environment.create_table()
    environment.put_lease(0, owner="evil\x1b[2J")

    output = run("kinesis-vcr", "status", *environment.flags, "--wait", "0", "--max-lag", " 1H ").stdout

    assert "evil\\x1b[2J" in output
    assert "4 shards: 3 unowned, 1 dead." in output


def test_lag_counts_from_the_oldest_waiting_record_and_not_from_the_idle_period_before_it(environment):
    environment.create_table()
    writer = environment.open_writer(0)
    environment.store_record(writer, environment.put_record(0))
    writer.write_watermark(get_now_ms() + 1)
    environment.put_lease(0, alive=True)
    assert environment.read_status().shards[0].state == ShardState.IDLE

    waiting = environment.put_record(0)
    shard = environment.read_status().shards[0]

    assert shard.state == ShardState.RECORDING
    assert 0 < shard.lag_ms <= get_now_ms() - get_arrival_ms(waiting)


def test_an_index_whose_chunk_was_not_stored_is_no_progress(environment):
    environment.create_table()
    writer, stored, unstored = environment.open_writer(0), environment.put_record(0), environment.put_record(0)
    environment.store_record(writer, stored)
    environment.store_record(writer, unstored)
    next(environment.directory.rglob(f"{unstored['SequenceNumber']}-*")).unlink()
    environment.put_lease(0, alive=True)

    shard = environment.read_status().shards[0]

    assert (shard.state, shard.archived_through_ms) == (ShardState.RECORDING, get_arrival_ms(stored))


def test_children_wait_until_their_parent_has_ended(environment):
    environment.create_table()
    writer = environment.open_writer(0)
    environment.kinesis.split_shard(
        StreamName=environment.stream.name, ShardToSplit=make_shard_id(0), NewStartingHashKey="100"
    )
    environment.put_record(4)
    before = environment.read_status().shards
    writer.write_end()
    after = environment.read_status().shards

    assert [before[n].state for n in (0, 4, 5)] == [ShardState.UNOWNED, ShardState.WAITING, ShardState.WAITING]
    assert (before[4].lag_ms > 0, before[5].lag_ms) == (True, 0)
    assert [after[n].state for n in (0, 4, 5)] == [ShardState.ENDED, ShardState.UNOWNED, ShardState.UNOWNED]


def test_a_mistyped_archive_is_refused(environment):
    environment.create_table()
    record = environment.put_record(0)
    environment.store_record(environment.open_writer(0), record)
    environment.put_lease(0, record["SequenceNumber"])
    shutil.rmtree(environment.directory / environment.stream.name)

    with pytest.raises(VcrError, match="their records are not in"):
        environment.read_status(lease_timeout_ms=0)


def test_a_missing_lease_table_is_named(environment):
    result = run("kinesis-vcr", "status", *environment.flags, "--application-name", "other", "--max-lag", "0", status=3)

    assert "there is no lease table other" in result.stderr
    assert "4 unowned" in result.stdout


def test_a_bad_duration_is_a_usage_error():
    assert "'soon' is not a duration" in run("kinesis-vcr", "status", "--max-lag", "soon", status=2).stderr


def test_the_java_tools_table_is_read_and_rows_that_are_not_leases_are_skipped(environment):
    leader = {"leaseKey": {"S": "Leader"}, "entityType": {"S": "LEADER_LOCK"}}
    newest = {**JAVA_TABLE["Items"][1], "entityType": {"S": "LEASE"}, "checkpointSubSequenceNumber": {"N": "7"}}
    environment.create_table([*JAVA_TABLE["Items"], leader, newest])

    leases = LeaseTable(environment.dynamodb, environment.table).read_leases()

    assert list(leases) == [make_shard_id(number) for number in range(4)]
    assert leases[make_shard_id(0)] == Lease(make_shard_id(0), "old-worker", SentinelCheckpoint.SHARD_END, 63)
    assert leases[make_shard_id(1)].position == Position(newest["checkpoint"]["S"], 7)
    assert leases[make_shard_id(2)].parents == (make_shard_id(0),)


def test_a_table_of_something_else_is_refused(environment):
    environment.create_table([{"leaseKey": {"S": "customer-1"}}])

    with pytest.raises(VcrError, match="not a KCL lease"):
        LeaseTable(environment.dynamodb, environment.table).read_leases()


@pytest.mark.parametrize(
    ("leases", "ended", "unfinished"),
    [
        ({}, "", "abc"),
        ({"a": SentinelCheckpoint.TRIM_HORIZON}, "", "abc"),
        ({"a": SentinelCheckpoint.SHARD_END}, "", "bc"),
        ({"a": SentinelCheckpoint.TRIM_HORIZON}, "a", "bc"),
        ({"c": SentinelCheckpoint.LATEST}, "", "c"),
        ({"b": SentinelCheckpoint.TRIM_HORIZON, "c": SentinelCheckpoint.TRIM_HORIZON}, "", "bc"),
    ],
)
def test_a_parent_is_finished_when_it_ended_or_recording_began_below_it(leases, ended, unfinished):
    shards = [Shard("a", 0, 9), Shard("b", 0, 9, ("a",)), Shard("c", 0, 9, ("b",))]
    rows = {name: Lease(name, None, checkpoint, 0) for name, checkpoint in leases.items()}
    metadata = {name: ShardMetadata(name, end=ShardWatermark(timestamp_ms=1, position=None)) for name in ended}

    assert find_unfinished_shard_ids(shards, rows, metadata) == set(unfinished)


@pytest.mark.parametrize(
    ("state", "archived_through_ms", "oldest_waiting_ms", "expected_lag_ms"),
    [
        (ShardState.IDLE, 200, None, 0),
        (ShardState.RECORDING, 200, 900, 100),
        (ShardState.RECORDING, 200, 1005, 0),
        (ShardState.DEAD, 200, None, 800),
        (ShardState.DEAD, None, 900, 100),
        (ShardState.UNOWNED, None, None, 950),
    ],
)
def test_lag(state, archived_through_ms, oldest_waiting_ms, expected_lag_ms):
    assert compute_lag_ms(state, archived_through_ms, oldest_waiting_ms, oldest_ms=50, now_ms=1000) == expected_lag_ms


def test_log_event_of_the_ecs_alarm(environment):
    log = run("kinesis-vcr", "status", *environment.flags, "--verbose").stderr

    (line,) = [entry for entry in map(json.loads, log.splitlines()) if entry["event"] == "status"]
    assert line["lag_seconds"] > 0
