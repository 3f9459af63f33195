"""Read a Kafka topic, and track which part of it was read.

The readers assign the partitions to themselves and never join the group, which only stores offsets. So no rebalance
moves a partition to or from a member of the group, and the broker refuses a commit to a group that has members.

The readers see only committed transactions, so they stop at the first message of an open one. The end of a partition
is its high watermark, which a separate read_uncommitted connection provides.
"""

import math
import time
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from threading import Event

lazy from confluent_kafka import OFFSET_BEGINNING, OFFSET_END, KafkaException, TopicPartition

from kinesis_vcr.model.timestamps import get_now_ms
from kinesis_vcr.model.window import ALL_TIME, Window
from kinesis_vcr.runtime.errors import UsageError, VcrError
from kinesis_vcr.runtime.extras import require_extra
from kinesis_vcr.runtime.logs import get_logger
from kinesis_vcr.runtime.workers import Workers
from kinesis_vcr.sources.kafka.batch import MessageBatch
from kinesis_vcr.sources.kafka.connection import KafkaConnection, open_connection
from kinesis_vcr.sources.kafka.coverage import TopicCoverage
from kinesis_vcr.sources.kafka.partition_reader import (
    BatchRequest,
    BatchResponse,
    ReaderConfig,
    ReaderHandle,
    start_readers,
)
from kinesis_vcr.sources.kafka.settings import KafkaSettings
from kinesis_vcr.sources.source import SourceSize
from kinesis_vcr.sources.tasks import CostModel

_MAX_BATCH_MESSAGES = 32_768
_METADATA_INTERVAL_SECONDS = 5
_TRANSACTION_TIMEOUT_SECONDS = 10  # for an open transaction to finish, once nothing else is left to read
_COST_MODEL = CostModel(seconds_per_record=1e-6)


@dataclass
class _Partition:
    start_offset: int
    end_offset: int  # the high watermark when the topic was opened
    has_expired_messages: bool = False  # deleted messages may have been in the window
    next_offset: int | None = None  # None until a message is consumed
    eof_offset: int | None = None  # where the reader last found nothing more to read

    @property
    def unread_count(self) -> int:
        return max(self.end_offset - max(self.start_offset, self.next_offset or 0, self.eof_offset or 0), 0)

    @property
    def is_blocked(self) -> bool:
        """Whether the reader is waiting at an open transaction before `end_offset`."""
        return self.unread_count > 0 and self.eof_offset is not None and self.eof_offset >= (self.next_offset or 0)


@dataclass
class _Reader:
    handle: ReaderHandle
    partitions: list[int]
    new_start_offsets: dict[int, int]  # of the partitions that it has not been sent yet


@dataclass(frozen=True)
class _ReadOptions:
    window: Window | None
    oldest: bool
    limit: int | None
    stop_at_end: bool


class Topic:
    """A topic from `open_topic`, which can be read once."""

    def __init__(
        self,
        name: str,
        connection: KafkaConnection,
        options: _ReadOptions,
        partitions: dict[int, _Partition],
        *,
        is_resumed: bool,
    ) -> None:
        self.name = name
        self.stop = Event()  # setting it ends reading after the batches in progress
        self._connection, self._options, self._partitions = connection, options, partitions
        self._is_resumed = is_resumed
        self._opened_at_ms = get_now_ms()
        self._remaining_count = options.limit or math.inf
        self._blocked_deadline = math.inf
        self._error_message: str | None = None
        self._is_read = False

    @property
    def expected_message_count(self) -> int | None:
        """An upper bound on the number of messages that are left to read, if there is one."""
        limit = self._options.limit
        return min(self._count_unread(), limit or self._count_unread()) if self._options.stop_at_end else limit

    @property
    def coverage(self) -> TopicCoverage:
        partitions, window = self._partitions.items(), self._options.window
        return TopicCoverage(
            topic=self.name,
            group=self._connection.settings.group,
            window=window,
            opened_at_ms=self._opened_at_ms,
            is_resumed=self._is_resumed,
            starts_at_newest=not self._options.oldest,
            unread_count=self._count_unread(),
            blocked_partitions=tuple(index for index, partition in partitions if partition.is_blocked),
            expired_partitions=tuple(index for index, partition in partitions if partition.has_expired_messages),
            error_message=self._error_message,
        )

    def map_batches[Result](
        self, function: Callable[[MessageBatch], Result], workers: Workers, *, with_offsets: bool = False
    ) -> Iterator[Result]:
        """Yield `function(batch)` for each batch, with each partition in order. A failure is reported in `coverage`."""
        if self._is_read:
            raise UsageError(f"The topic {self.name} was already read. Call open_topic again.")
        if workers.scheduler:
            raise UsageError("A Kafka topic is read by local processes. Omit the scheduler.")
        self._is_read = True
        options = self._options
        offset_reset = "earliest" if options.oldest else "latest"
        config = ReaderConfig(
            self._connection.settings, self.name, offset_reset, options.window, with_offsets, function
        )
        assignments = self._assign_partitions(workers)
        with start_readers(config, len(assignments)) as handles:
            readers = [
                _Reader(handle, indexes, {index: self._partitions[index].start_offset for index in indexes})
                for handle, indexes in zip(handles, assignments, strict=True)
            ]
            for response in self._run_readers(readers):
                if response.message_count:
                    yield response.result
                self._apply_response(response)

    def commit_offsets(self) -> None:
        """Commit the offsets of exactly the messages that were read. Nothing is committed for a window."""
        if self._error_message:
            raise VcrError(f"{self._error_message}\nThe result is partial, and no offset was committed.")
        offsets = [
            TopicPartition(self.name, index, partition.next_offset)
            for index, partition in self._partitions.items()
            if partition.next_offset is not None
        ]
        if offsets and not self._options.window:
            self._connection.call_broker(
                "The result is valid, but its offsets could not be committed",
                lambda _timeout: _to_offsets(self._connection.consumer.commit(offsets=offsets, asynchronous=False)),
            )

    def _count_unread(self) -> int:
        return sum(partition.unread_count for partition in self._partitions.values())

    def _assign_partitions(self, workers: Workers) -> list[list[int]]:
        """Return the partitions of each reader, balanced by their unread messages."""
        unread_counts = {index: partition.unread_count for index, partition in self._partitions.items()}
        message_count = int(min(self._count_unread(), self._remaining_count))
        reader_count = _COST_MODEL.choose_workers(SourceSize(message_count), workers).count or 1
        useful_count = sum(map(bool, unread_counts.values())) if self._options.stop_at_end else len(unread_counts)
        assignments: list[list[int]] = [[] for _ in range(max(min(reader_count, useful_count), 1))]
        loads = [(0, 0)] * len(assignments)  # unread messages, then partitions
        for index in sorted(unread_counts, key=lambda index: -unread_counts[index]):
            reader_index = loads.index(min(loads))
            assignments[reader_index].append(index)
            loads[reader_index] = loads[reader_index][0] + unread_counts[index], len(assignments[reader_index])
        return assignments

    def _run_readers(self, readers: list[_Reader]) -> Iterator[BatchResponse]:
        """Keep one request in flight per reader. Each request reserves part of the limit, so the limit is exact."""
        idle_readers = deque(readers)
        in_flight: dict[Future[BatchResponse], tuple[_Reader, int]] = {}
        metadata_deadline = time.monotonic() + _METADATA_INTERVAL_SECONDS
        while True:
            while idle_readers and self._remaining_count and not self._should_stop():
                reader = idle_readers.popleft()
                if not self._options.stop_at_end or any(self._partitions[i].unread_count for i in reader.partitions):
                    reserved_count = int(min(self._remaining_count, _MAX_BATCH_MESSAGES))
                    future = reader.handle.submit(BatchRequest(reserved_count, reader.new_start_offsets))
                    in_flight[future] = reader, reserved_count
                    self._remaining_count -= reserved_count
                    reader.new_start_offsets = {}
            if not in_flight:
                return
            if time.monotonic() >= metadata_deadline and not self._should_stop():
                self._refresh_metadata(readers[0])
                metadata_deadline = time.monotonic() + _METADATA_INTERVAL_SECONDS
            for future in wait(in_flight, return_when=FIRST_COMPLETED).done:
                (reader, reserved_count), response = in_flight.pop(future), future.result()
                self._remaining_count += reserved_count - response.message_count
                idle_readers.append(reader)
                yield response

    def _should_stop(self) -> bool:
        return bool(self._error_message) or self.stop.is_set() or time.monotonic() >= self._blocked_deadline

    def _apply_response(self, response: BatchResponse) -> None:
        had_unread_messages = self._count_unread() > 0
        for index, offset in response.next_offsets.items():
            self._partitions[index].next_offset = offset
        for index, offset in response.eof_offsets.items():
            self._partitions[index].eof_offset = offset
        self._error_message = self._error_message or response.error_message
        unfinished = [partition for partition in self._partitions.values() if partition.unread_count]
        if not self._options.stop_at_end:
            if had_unread_messages and not unfinished:
                get_logger().info("reached the topic's end, and waiting for more")
        elif all(partition.is_blocked for partition in unfinished):
            self._blocked_deadline = min(self._blocked_deadline, time.monotonic() + _TRANSACTION_TIMEOUT_SECONDS)
        else:
            self._blocked_deadline = math.inf

    def _refresh_metadata(self, reader: _Reader) -> None:
        """Assign new partitions to `reader`, and detect a lost broker, for which a consumer would wait forever."""
        try:
            end_offsets = _fetch_end_offsets(self._connection, self.name, self.stop)
        except VcrError as error:
            self._error_message = str(error)
            return
        for index in end_offsets.keys() - self._partitions.keys():
            self._partitions[index] = _Partition(start_offset=0, end_offset=0)
            reader.partitions.append(index)
            reader.new_start_offsets[index] = OFFSET_BEGINNING


@contextmanager
def open_topic(
    settings: KafkaSettings,
    name: str,
    *,
    window: Window | None = None,
    oldest: bool = True,
    limit: int | None = None,
    stop_at_end: bool = True,
) -> Iterator[Topic]:
    """Connect to the topic `name`, and find where each partition starts and ends.

    Reading starts at the group's offsets, or else at the oldest message (the newest, if `oldest` is false). With
    `window` it ignores the group, and selects messages by timestamp. It ends after `limit` messages, at the current
    end of the topic if `stop_at_end` is true or `window` has an end, or when the topic's `stop` event is set.
    """
    require_extra("kafka", "Reading Kafka needs confluent-kafka")
    settings.validate()
    if not name:
        raise UsageError("--topic cannot be empty.")
    if limit is not None and limit < 0:
        raise UsageError(f"limit is {limit}, and cannot be negative.")
    if window and not oldest:
        raise UsageError("--oldest=false starts at the newest message, so it cannot be combined with --from or --to.")
    with open_connection(settings, {"isolation.level": "read_uncommitted"}) as connection:
        end_offsets = _fetch_end_offsets(connection, name)
        fetch_offsets = partial(_fetch_offsets, connection, name, end_offsets)
        oldest_offsets = fetch_offsets(connection.consumer.offsets_for_times, OFFSET_BEGINNING)
        has_start_time = window is not None and window.start_ms > ALL_TIME.start_ms
        committed_offsets = {} if window else fetch_offsets(connection.consumer.committed)
        if window and has_start_time:
            start_offsets = end_offsets | fetch_offsets(connection.consumer.offsets_for_times, window.start_ms)
        else:
            start_offsets = (oldest_offsets if oldest else end_offsets) | committed_offsets
        partitions = {}
        for index, end_offset in end_offsets.items():
            # Only a retained message from before the window shows that the deleted ones preceded it too.
            has_expired_messages = has_start_time and 0 < start_offsets[index] <= oldest_offsets[index]
            partitions[index] = _Partition(start_offsets[index], end_offset, has_expired_messages)
        has_end_time = window is not None and window.end_ms < ALL_TIME.end_ms
        options = _ReadOptions(window, oldest, limit, stop_at_end or has_end_time)
        yield Topic(name, connection, options, partitions, is_resumed=bool(committed_offsets))


def _fetch_end_offsets(connection: KafkaConnection, topic: str, stop: Event | None = None) -> dict[int, int]:
    def fetch_once(timeout_seconds: float) -> dict[int, int]:
        metadata = connection.consumer.list_topics(topic, timeout_seconds).topics[topic]
        if metadata.error:
            raise KafkaException(metadata.error)
        query = [TopicPartition(topic, index, OFFSET_END) for index in sorted(metadata.partitions)]
        return _to_offsets(connection.consumer.offsets_for_times(query, timeout_seconds))

    return connection.call_broker(f"Cannot read the topic {topic}", fetch_once, stop)


def _fetch_offsets(
    connection: KafkaConnection,
    topic: str,
    partitions: Mapping[int, object],
    method: Callable[[list[TopicPartition], float], list[TopicPartition]],
    query_value: int = 0,
) -> dict[int, int]:
    """Return the offsets that the consumer's `method` finds for `query_value`, in the partitions that have one."""
    query = [TopicPartition(topic, index, query_value) for index in partitions]
    offsets = connection.call_broker(
        f"Cannot read the offsets of the topic {topic}", lambda timeout: _to_offsets(method(query, timeout))
    )
    return {index: offset for index, offset in offsets.items() if offset >= 0}


def _to_offsets(results: list[TopicPartition]) -> dict[int, int]:
    for result in results:
        if result.error:
            raise KafkaException(result.error)
    return {result.partition: result.offset for result in results}
