"""Chunk boundaries, duplicate removal and the memory budget."""

import base64
import threading

from hypothesis import given
from hypothesis import strategies as st

from kinesis_vcr.kinesis.kpl import UserRecord, pack_aggregate
from kinesis_vcr.kinesis.read_responses import KinesisRecord
from kinesis_vcr.model.position import Position
from kinesis_vcr.model.timestamps import DAY_MS
from kinesis_vcr.record.buffer import BufferLimits, ChunkBuffer
from kinesis_vcr.record.memory_budget import MemoryBudget
from kinesis_vcr.sources.deaggregation import deaggregate_records
from tests.support.commands import wait_until

# The payloads of one Kinesis record's user records, and its arrival time.
RECORDS = st.tuples(st.lists(st.binary(max_size=6), min_size=1, max_size=3), st.integers(DAY_MS - 2, DAY_MS + 9))


def make_record(number, payloads, arrival_ms=5):
    data = payloads[0] if len(payloads) == 1 else pack_aggregate(UserRecord("key", payload) for payload in payloads)
    return KinesisRecord(str(number), arrival_ms / 1000, base64.b64encode(data).decode())


def add_records(buffer, records, now_seconds=0):
    buffer.add_records(records, sum(len(record.data) for record in records), now_seconds)


def list_chunk_payloads(buffer):
    buffer.close_chunks()
    return [
        [base64.b64decode(line) for line in b"".join(chunk.builder.content).split(b"\n")[:-1]]
        for chunk in buffer.closed_chunks
    ]


@given(st.lists(st.lists(RECORDS, min_size=1, max_size=8), max_size=4), st.integers(1, 30))
def test_chunks_equal_those_of_adding_one_kinesis_record_at_a_time(batches, limit_bytes):
    """Rule 3 of docs/format.md."""
    buffer = ChunkBuffer(BufferLimits(limit_bytes, 60), deaggregate_records)
    expected, chunk_bytes, day, number = [], limit_bytes, None, 0
    for batch in batches:
        records = []
        for payloads, arrival_ms in batch:
            number += 1
            records.append(make_record(number, payloads, arrival_ms))
            if chunk_bytes >= limit_bytes or day != arrival_ms // DAY_MS:
                expected.append([])
                chunk_bytes, day = 0, arrival_ms // DAY_MS
            expected[-1] += payloads
            chunk_bytes += sum(map(len, payloads))
        add_records(buffer, records)

        assert chunk_bytes < limit_bytes or len(buffer.closed_chunks) == len(expected)

    assert list_chunk_payloads(buffer) == expected


@given(st.integers(1, 12), st.integers(0, 2), st.lists(st.tuples(st.integers(0, 9), st.integers(1, 4)), max_size=6))
def test_each_user_record_after_the_checkpoint_is_kept_once(checkpoint_number, checkpoint_index, reads):
    """Each read starts a number of records before the end of the previous ones, as after a rewind."""
    checkpoint = Position(str(checkpoint_number), checkpoint_index)
    buffer = ChunkBuffer(BufferLimits(10**6, 60), deaggregate_records, after=checkpoint)
    stop = checkpoint_number
    for rewind, count in reads:
        numbers = range(max(stop - rewind, 1), max(stop - rewind, 1) + count)
        add_records(buffer, [make_record(n, [bytes([n, index]) for index in range(3)]) for n in numbers])
        stop = max(stop, numbers.stop)

    positions = [(number, index) for number in range(stop) for index in range(3)]
    expected = [bytes(position) for position in positions if position > (checkpoint_number, checkpoint_index)]
    assert (buffer.flush_deadline is not None) == bool(expected)
    assert list_chunk_payloads(buffer) == ([expected] if expected else [])


def test_buffer_time_counts_from_the_first_record_of_a_chunk():
    buffer = ChunkBuffer(BufferLimits(100, seconds=60), deaggregate_records)
    assert buffer.flush_deadline is None

    for now_seconds in (1000, 1059):
        add_records(buffer, [make_record(now_seconds, [b"a"])], now_seconds)

    assert buffer.flush_deadline == 1060


class BlockingBuffer:
    def __init__(self, budget, size_bytes, archive_available):
        self.budget, self.archive_available, self.is_flush_requested = budget, archive_available, False
        budget.set_usage(self, size_bytes)

    def flush(self):
        self.is_flush_requested = True
        self.archive_available.wait()
        self.budget.set_usage(self, 0)


def test_memory_pressure_flushes_the_largest_buffer_and_blocks_reads_until_then():
    budget, archive_available = MemoryBudget(soft_limit_bytes=100, hard_limit_bytes=120), threading.Event()
    buffers = [BlockingBuffer(budget, size_bytes, archive_available) for size_bytes in (30, 60, 40)]
    availability_at_reads = []

    def read_batch():
        budget.wait_for_capacity()
        availability_at_reads.append(archive_available.is_set())

    for _ in range(5):
        threading.Thread(target=read_batch, daemon=True).start()
    wait_until(lambda: buffers[1].is_flush_requested)
    archive_available.set()
    wait_until(lambda: len(availability_at_reads) == 5)

    assert all(availability_at_reads)
    assert [buffer.is_flush_requested for buffer in buffers] == [False, True, False]
