"""Consume some partitions of a topic one batch at a time, in a thread or in a worker process."""

import time
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

lazy from confluent_kafka import Message, TopicPartition

from kinesis_vcr.model.window import Window
from kinesis_vcr.runtime.workers import Workers
from kinesis_vcr.sources.kafka.batch import MessageBatch, MessageBatchBuilder
from kinesis_vcr.sources.kafka.connection import KafkaConnection, open_connection
from kinesis_vcr.sources.kafka.settings import KafkaSettings

_MESSAGES_PER_CALL = 500  # few enough to stay in the CPU cache until they are freed
_CALL_TIMEOUT_SECONDS = 0.02
_MAX_BATCH_SECONDS = 0.25


@dataclass(frozen=True)
class ReaderConfig:
    settings: KafkaSettings
    topic: str
    offset_reset: str  # librdkafka's auto.offset.reset
    window: Window | None  # of message timestamps
    with_offsets: bool
    function: Callable[[MessageBatch], Any]  # applied to each batch by the reader, so it must be picklable


@dataclass(frozen=True)
class BatchRequest:
    max_message_count: int
    new_start_offsets: dict[int, int]  # by partition, to add to the reader's assignment


@dataclass
class BatchResponse:
    message_count: int = 0
    result: Any = None  # of ReaderConfig.function, if there were messages
    next_offsets: dict[int, int] = field(default_factory=dict)  # by partition: every earlier message was consumed
    eof_offsets: dict[int, int] = field(default_factory=dict)  # by partition, where nothing more was readable
    error_message: str | None = None


@dataclass(frozen=True)
class ReaderHandle:
    executor: Executor
    read_batch: Callable[[BatchRequest], BatchResponse]

    def submit(self, request: BatchRequest) -> Future[BatchResponse]:
        return self.executor.submit(self.read_batch, request)


class PartitionReader:
    def __init__(self, config: ReaderConfig, connection: KafkaConnection) -> None:
        self._config, self._connection, self._consumer = config, connection, connection.consumer

    def read_batch(self, request: BatchRequest) -> BatchResponse:
        """Consume until the batch is full, _MAX_BATCH_SECONDS have passed, a partition ends or an error occurs."""
        config, response = self._config, BatchResponse()
        if request.new_start_offsets:
            self._consumer.incremental_assign(
                [TopicPartition(config.topic, *start) for start in request.new_start_offsets.items()]
            )
        builder = MessageBatchBuilder(with_offsets=config.with_offsets)
        deadline = time.monotonic() + _MAX_BATCH_SECONDS
        while len(builder) < request.max_message_count and time.monotonic() < deadline:
            count = min(request.max_message_count - len(builder), _MESSAGES_PER_CALL)
            builder.add_messages(self._consume_messages(count, response))
            if response.eof_offsets or response.error_message:
                break
        positions = self._consumer.position(self._consumer.assignment())
        response.next_offsets = {entry.partition: entry.offset for entry in positions if entry.offset >= 0}
        if len(builder):
            response.message_count, response.result = len(builder), config.function(builder.build_batch())
        return response

    def _consume_messages(self, count: int, response: BatchResponse) -> list[Message]:
        """Return at most `count` messages of the window. Record ends of partitions and errors in `response`."""
        messages = self._consumer.consume(count, _CALL_TIMEOUT_SECONDS)
        broker_errors = self._connection.broker_errors
        error = broker_errors.cause if broker_errors.is_fatal else None
        if any(map(Message.error, messages)):
            for message in messages:
                if (event := message.error()) and event.name() == "_PARTITION_EOF":
                    response.eof_offsets[message.partition() or 0] = message.offset() or 0
                elif event:
                    error = event
            messages = [message for message in messages if not message.error()]
        if error:
            action = f"Cannot read the topic {self._config.topic}"
            response.error_message = self._connection.describe_error(action, error)
        if window := self._config.window:
            # A message without a timestamp (-1) may belong to the window.
            messages = [
                message
                for message in messages
                if (time_ms := message.timestamp()[1]) < 0 or window.start_ms <= time_ms < window.end_ms
            ]
        return messages


@contextmanager
def start_readers(config: ReaderConfig, count: int) -> Iterator[list[ReaderHandle]]:
    """Start `count` readers: in a thread if there is one, or else each in its own process."""
    if count == 1:
        with _open_reader(config) as reader, ThreadPoolExecutor(1, "kafka") as thread:
            yield [ReaderHandle(thread, reader.read_batch)]
        return
    with ExitStack() as stack:
        # One executor per reader, so that each request reaches the process that has the reader's consumer.
        executors = [stack.enter_context(Workers(1).open_executor(1)) for _ in range(count)]
        yield [ReaderHandle(executor, partial(_read_batch_in_worker, config)) for executor in executors]


@contextmanager
def _open_reader(config: ReaderConfig) -> Iterator[PartitionReader]:
    with open_connection(config.settings, {"auto.offset.reset": config.offset_reset}) as connection:
        yield PartitionReader(config, connection)


# In a worker process: its reader, which stays open and prefetches between requests until the process exits.
_worker_reader: PartitionReader | None = None
_worker_resources = ExitStack()


def _read_batch_in_worker(config: ReaderConfig, request: BatchRequest) -> BatchResponse:
    global _worker_reader
    if _worker_reader is None:
        _worker_reader = _worker_resources.enter_context(_open_reader(config))
    return _worker_reader.read_batch(request)
