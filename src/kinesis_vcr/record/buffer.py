"""Split one shard's records into chunks. This module does no I/O.

A chunk holds consecutive records of one arrival date, is never empty, and never splits a KPL aggregate.

Converting records to Arrow has a high fixed cost per call. Records therefore stay unconverted until there are many of
them, or until they could fill the current chunk.
"""

import threading
from bisect import bisect_left
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
import pyarrow as pa

from kinesis_vcr.archive.format.chunk import GROUP_ROWS
from kinesis_vcr.archive.format.positions import count_rows_through
from kinesis_vcr.archive.writer import LINK_BUILDERS, LinkBuilder
from kinesis_vcr.model.batch import get_arrival_times_ms
from kinesis_vcr.model.position import Position
from kinesis_vcr.model.timestamps import DAY_MS

_MAX_UNCONVERTED_BYTES = 4_000_000
_UNCONVERTED_RECORD_OVERHEAD_BYTES = 200
# A conversion briefly holds three copies of the payloads, and gains nothing from a second thread.
_CONVERSION_LOCK = threading.Lock()


class InputRecord(Protocol):
    """A record as an engine reads it."""

    @property
    def sequence_number(self) -> str: ...

    @property
    def arrival_time_ms(self) -> int: ...


@dataclass(frozen=True)
class BufferLimits:
    """A chunk is closed when its payloads reach `payload_bytes`, or `seconds` after its first record was added."""

    payload_bytes: int
    seconds: float
    archive_format: str = "base64"  # a key of LINK_BUILDERS


@dataclass
class PendingChunk:
    """A chunk or a segment that is not stored yet."""

    first_arrival_ms: int
    builder: LinkBuilder
    payload_bytes: int = 0
    memory_bytes: int = 0


class ChunkBuffer[Record: InputRecord]:
    """Holds, from oldest to newest: `closed_chunks`, one open chunk, and unconverted records.

    `convert` returns the RECORD_SCHEMA rows of a list of records. User records up to and including the position
    `after` are dropped, and so are records that were added before. Deadlines are `time.monotonic()` values.
    """

    def __init__(
        self, limits: BufferLimits, convert: Callable[[list[Record]], pa.Table], after: Position | None = None
    ) -> None:
        self.closed_chunks: deque[PendingChunk] = deque()
        self.flush_deadline: float | None = None  # when the open chunk and the unconverted records must be closed
        self._limits = limits
        self._convert = convert
        self._after = after
        self._next_sequence = after.sequence if after else 0  # the lowest sequence number that is not a duplicate
        self._open_chunk: PendingChunk | None = None
        self._unconverted: list[Record] = []
        self._unconverted_bytes = 0
        self._unconverted_deadline: float | None = None

    @property
    def first_arrival_ms(self) -> int | None:
        """The arrival time of the first record that is not in a closed chunk."""
        if self._open_chunk:
            return self._open_chunk.first_arrival_ms
        return self._unconverted[0].arrival_time_ms if self._unconverted else None

    @property
    def memory_bytes(self) -> int:
        chunk_bytes = sum(chunk.memory_bytes for chunk in (*self.closed_chunks, self._open_chunk) if chunk)
        return chunk_bytes + self._unconverted_bytes + len(self._unconverted) * _UNCONVERTED_RECORD_OVERHEAD_BYTES

    def add_records(self, records: list[Record], size_bytes: int, now_seconds: float) -> None:
        """Move `records` into the buffer, leaving the list empty. `size_bytes` is at least their payloads' size."""
        del records[: bisect_left(records, self._next_sequence, key=lambda record: int(record.sequence_number))]
        if not records:
            return
        self._next_sequence = int(records[-1].sequence_number) + 1
        if not self._unconverted:
            self._unconverted_deadline = now_seconds + self._limits.seconds
        if self.flush_deadline is None:
            self.flush_deadline = self._unconverted_deadline
        includes_checkpoint = self._after and int(records[0].sequence_number) == self._after.sequence
        self._unconverted += records
        self._unconverted_bytes += size_bytes
        records.clear()
        conversion_bytes = min(self._get_free_bytes(), _MAX_UNCONVERTED_BYTES)
        if includes_checkpoint or self._unconverted_bytes >= conversion_bytes or len(self._unconverted) >= GROUP_ROWS:
            self._convert_records()

    def close_chunks(self) -> None:
        """Move every buffered record to `closed_chunks`."""
        self._convert_records()
        self._close_open_chunk()

    def _get_free_bytes(self) -> int:
        return self._limits.payload_bytes - (self._open_chunk.payload_bytes if self._open_chunk else 0)

    def _close_open_chunk(self) -> None:
        if self._open_chunk:
            self.closed_chunks.append(self._open_chunk)
        self._open_chunk = self.flush_deadline = None

    def _convert_records(self) -> None:
        if not self._unconverted:
            return
        with _CONVERSION_LOCK:
            rows = self._convert(self._unconverted)
            self._unconverted, self._unconverted_bytes = [], 0
            first_new_row = 0
            if self._after:
                # A checkpoint can be inside an aggregate, so this is decided after de-aggregation.
                first_new_row = count_rows_through(rows, self._after)
                self._after = None
            self._append_rows(rows.slice(first_new_row))
        if self._open_chunk is None:
            self.flush_deadline = None

    def _append_rows(self, rows: pa.Table) -> None:
        arrival_times_ms = get_arrival_times_ms(rows)
        days = arrival_times_ms // DAY_MS
        day_boundaries = np.append(np.flatnonzero(days[1:] != days[:-1]) + 1, len(rows))
        record_boundaries = np.append(np.flatnonzero(rows["sub_sequence_number"].to_numpy() == 0), len(rows))
        byte_offsets = np.append(0, np.cumsum(rows["payload_size"].to_numpy(), dtype=np.int64))
        start = 0
        while start < len(rows):
            if self._open_chunk and self._open_chunk.first_arrival_ms // DAY_MS != days[start]:
                self._close_open_chunk()
            if self._open_chunk is None:
                builder = LINK_BUILDERS[self._limits.archive_format]()
                self._open_chunk = PendingChunk(int(arrival_times_ms[start]), builder)
                self.flush_deadline = self._unconverted_deadline
            size_stop = min(int(byte_offsets.searchsorted(byte_offsets[start] + self._get_free_bytes())), len(rows))
            record_stop = record_boundaries[record_boundaries.searchsorted(size_stop)]
            stop = int(min(record_stop, day_boundaries[day_boundaries.searchsorted(start + 1)]))
            chunk_rows = rows.slice(start, stop - start)
            self._open_chunk.builder.append(chunk_rows)
            self._open_chunk.payload_bytes += int(byte_offsets[stop] - byte_offsets[start])
            self._open_chunk.memory_bytes += chunk_rows.nbytes
            if self._get_free_bytes() <= 0:
                self._close_open_chunk()
            start = stop
