"""`ShardRecorder` and the KCL's processor around it, in process, with control over time and over ListShards."""

import base64
import time
from dataclasses import replace

import pytest

from kinesis_vcr.archive.archive import Archive
from kinesis_vcr.kinesis.read_responses import KinesisRecord
from kinesis_vcr.kinesis.stream_identifier import StreamIdentifier
from kinesis_vcr.model.timestamps import DAY_MS, get_now_ms
from kinesis_vcr.record import source_stream
from kinesis_vcr.record.buffer import BufferLimits
from kinesis_vcr.record.kcl.messages import Initialize, ProcessRecords, ShardEnded
from kinesis_vcr.record.kcl.processor import ShardProcessor
from kinesis_vcr.record.retrying_writer import RecorderContext
from kinesis_vcr.record.shard_recorder import ShardRecorder
from kinesis_vcr.runtime.aws import Aws
from kinesis_vcr.sources.deaggregation import deaggregate_records
from tests.support.archives import make_sequence_number, make_shard_id
from tests.support.backdated_aws import BackdatedAws

SHARD = make_shard_id(0)


class RecordingCheckpointer:
    def __init__(self):
        self.checkpoints = []

    def checkpoint(self, *position):
        self.checkpoints.append(position)


def open_context(aws, directory):
    source = source_stream.open_source_stream(aws, StreamIdentifier("orders"))
    return RecorderContext(source, Archive(str(directory), "orders"), BufferLimits(10**6, 3600))


@pytest.fixture
def context(fake_aws, tmp_path):
    fake_aws.create_stream("orders", age_hours=48)
    return open_context(Aws(), tmp_path)


@pytest.fixture
def advance_time(monkeypatch):
    """A function that moves the monotonic clock forward by a number of seconds."""
    offset_seconds, read_seconds, read_ns = 0, time.monotonic, time.monotonic_ns
    monkeypatch.setattr(time, "monotonic", lambda: read_seconds() + offset_seconds)
    monkeypatch.setattr(time, "monotonic_ns", lambda: read_ns() + offset_seconds * 10**9)

    def add_seconds(seconds):
        nonlocal offset_seconds
        offset_seconds += seconds

    return add_seconds


def read_metadata(context, shard_id=SHARD):
    return context.archive.read_shard_metadata()[shard_id]


def open_recorder(context, shard_id=SHARD):
    recorder = ShardRecorder(context, shard_id, deaggregate_records)
    recorder.open(None)
    return recorder


def add_record(recorder, number, arrival_ms):
    record = KinesisRecord(make_sequence_number(0, number), arrival_ms / 1000, base64.b64encode(b"x").decode(), "key")
    recorder.add_batch([record], size_bytes=4, read_through_ms=arrival_ms, millis_behind_latest=0)


def test_hundreds_of_empty_pages_from_the_trim_horizon_are_no_gap(context, advance_time):
    processor = ShardProcessor(context)
    processor.initialize(Initialize(shard_id=SHARD))

    for remaining_count in reversed(range(300)):
        advance_time(2)
        processor.process_records(ProcessRecords(records=[], millis_behind_latest=DAY_MS * remaining_count // 300))

    assert read_metadata(context).retention_gaps == {}
    assert read_metadata(context).watermark.timestamp_ms > context.source.clock.get_now_ms() - 20_000


def test_idle_watermark_is_no_later_than_the_batches_were_fetched(context, advance_time):
    """The daemon prefetches, so an empty batch proves nothing about the time at which it is delivered."""
    processor = ShardProcessor(context)
    processor.initialize(Initialize(shard_id=SHARD))
    first_receipt_ms = context.source.clock.get_now_ms()
    for _ in range(5):
        processor.process_records(ProcessRecords(records=[], millis_behind_latest=0))
        assert read_metadata(context).watermark.timestamp_ms < first_receipt_ms - 3_600_000
        advance_time(1)

    processor.process_records(ProcessRecords(records=[], millis_behind_latest=0))

    assert read_metadata(context).watermark.timestamp_ms == pytest.approx(first_receipt_ms, abs=900)


def test_batches_queued_during_a_stall_do_not_advance_the_watermark(context, advance_time, monkeypatch):
    monkeypatch.setattr(context.source, "refresh", lambda: None)  # it would set the clock back to the service's
    processor = ShardProcessor(context)
    processor.initialize(Initialize(shard_id=SHARD))
    for _ in range(6):
        advance_time(1)
        processor.process_records(ProcessRecords(records=[], millis_behind_latest=0))
    stall_start_ms = context.source.clock.get_now_ms()

    advance_time(600)
    for _ in range(100):
        processor.process_records(ProcessRecords(records=[], millis_behind_latest=0))
    processor.recorder.stop()

    assert read_metadata(context).watermark.timestamp_ms <= stall_start_ms


def test_periodic_watermark_stays_before_a_buffered_record(context, advance_time):
    recorder, arrival_ms = open_recorder(context), get_now_ms() - 60_000
    add_record(recorder, 1, arrival_ms)
    advance_time(120)
    add_record(recorder, 2, arrival_ms + 50_000)

    watermark = read_metadata(context).watermark
    assert (watermark.timestamp_ms, watermark.position, watermark.is_running) == (arrival_ms - 1, None, True)

    recorder.stop()
    watermark = read_metadata(context).watermark
    assert (watermark.timestamp_ms, watermark.is_running) == (arrival_ms + 50_000, False)
    assert watermark.position == recorder.durable_position


def test_tip_of_a_closed_shard_does_not_advance_the_watermark(context, advance_time):
    recorder, arrival_ms = open_recorder(context), get_now_ms() - 3_600_000
    add_record(recorder, 1, arrival_ms)
    context.source.kinesis.split_shard(StreamName="orders", ShardToSplit=SHARD, NewStartingHashKey="100")
    advance_time(5)

    recorder.add_batch([], size_bytes=0, read_through_ms=get_now_ms(), millis_behind_latest=0)
    recorder.stop()

    assert read_metadata(context).watermark.timestamp_ms == arrival_ms


def test_until_flushes_under_steady_traffic(context):
    until_ms = get_now_ms() - 10_000
    recorder = open_recorder(replace(context, until_ms=until_ms))
    add_record(recorder, 1, until_ms - 1)
    assert (recorder.has_reached_until, recorder.metrics.record_count) == (False, 0)

    add_record(recorder, 2, until_ms + 1)

    assert (recorder.has_reached_until, recorder.metrics.record_count) == (True, 2)
    assert read_metadata(context).watermark.timestamp_ms >= until_ms


def test_recorder_that_falls_behind_retention_while_running_notes_a_gap(context, advance_time, monkeypatch):
    recorder, arrival_ms = open_recorder(context), get_now_ms() - 2 * 3_600_000
    add_record(recorder, 1, arrival_ms)
    monkeypatch.setattr(context.source, "refresh", lambda: None)  # it would set the clock back to the service's
    advance_time(23 * 3600)

    recorder.add_batch([], size_bytes=0, read_through_ms=0, millis_behind_latest=DAY_MS)

    (gap,) = read_metadata(context).retention_gaps
    assert gap.start_ms == arrival_ms
    assert gap.end_ms - gap.start_ms == pytest.approx(3_600_000, abs=60_000)


def test_child_that_list_shards_does_not_have_yet_is_waited_for(context, monkeypatch):
    context.source.kinesis.split_shard(StreamName="orders", ShardToSplit=SHARD, NewStartingHashKey="100")
    stale_listings, list_shards = [list(context.source.shards.values())], source_stream.list_shards
    monkeypatch.setattr(
        source_stream, "list_shards", lambda *stream: stale_listings.pop() if stale_listings else list_shards(*stream)
    )

    open_recorder(context, make_shard_id(1))

    start = read_metadata(context, make_shard_id(1)).start
    assert (start.hash_range, start.parents) == ((0, 99), (SHARD,))


def test_lease_of_an_expired_shard_that_was_never_recorded_ends_without_metadata(tmp_path):
    with BackdatedAws(lag_ms=2 * DAY_MS) as aws:
        kinesis = aws.create_client("kinesis")
        kinesis.create_stream(StreamName="orders", ShardCount=1)
        kinesis.split_shard(StreamName="orders", ShardToSplit=SHARD, NewStartingHashKey="100")
        aws.reset_clock()
        processor, checkpointer = (
            ShardProcessor(open_context(Aws(endpoint_url=aws.endpoint), tmp_path)),
            RecordingCheckpointer(),
        )

        processor.initialize(Initialize(shard_id=SHARD))
        processor.shard_ended(ShardEnded(checkpointer=checkpointer))

    assert checkpointer.checkpoints == [()]
    assert list(tmp_path.iterdir()) == []
