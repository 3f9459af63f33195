"""The message loop between the daemon and one shard's processor.

kclpy's own loop prints a callback's exception and then reports success, after which a checkpoint passes records that
were never stored. This loop propagates the exception and sends no status.
"""

import os
import select

import msgspec
from amazon_kclpy.kcl import Checkpointer
from amazon_kclpy.messages import CheckpointInput

from kinesis_vcr.record.kcl import messages
from kinesis_vcr.record.kcl.processor import ShardProcessor
from kinesis_vcr.record.memory_budget import MemoryBudget
from kinesis_vcr.runtime.errors import VcrError

_INITIAL_BUFFER_BYTES = 4096
_BUFFER_GROWTH_BYTES = 1024 * 1024
_MAX_POLL_SECONDS = 3600


class DaemonDisconnectedError(VcrError):
    """The daemon closed a processor's pipes while the processor held its lease."""

    def __init__(self) -> None:
        super().__init__("The KCL daemon or its relay closed the connection. A restart resumes from the checkpoint.")


class DaemonConnection:
    """A processor's stdin and stdout. kclpy's Checkpointer calls `read_line`, `load_action` and `write_action`."""

    def __init__(self, input_fd: int, output_fd: int) -> None:
        self._input_fd = input_fd
        self._output_fd = output_fd
        self._unread = bytearray()
        self._poll = select.poll()
        self._poll.register(input_fd, select.POLLIN)

    def wait_for_input(self, timeout_seconds: float | None) -> bool:
        """Return whether input became readable within `timeout_seconds`."""
        timeout_ms = None if timeout_seconds is None else min(timeout_seconds, _MAX_POLL_SECONDS) * 1000
        return bool(self._unread or self._poll.poll(timeout_ms))

    def read_line(self, buffer: bytearray | None = None) -> memoryview:
        """Read a line into `buffer`, which grows to fit. At end of file the result is empty, even within a line."""
        buffer = bytearray(_INITIAL_BUFFER_BYTES) if buffer is None else buffer
        searched_bytes, filled_bytes = 0, len(self._unread)
        buffer[:filled_bytes] = self._unread
        while (newline_index := buffer.find(b"\n", searched_bytes, filled_bytes)) < 0:
            if filled_bytes == len(buffer):
                buffer += bytes(_BUFFER_GROWTH_BYTES)
            searched_bytes = filled_bytes
            filled_bytes += os.readv(self._input_fd, [memoryview(buffer)[filled_bytes:]])
            if filled_bytes == searched_bytes:
                return memoryview(b"")
        self._unread = buffer[newline_index + 1 : filled_bytes].lstrip()
        return memoryview(buffer)[: newline_index + 1]

    def load_action(self, line: memoryview) -> object:
        if not line:
            raise DaemonDisconnectedError
        reply = messages.decode_message(line)
        if not isinstance(reply, messages.CheckpointReply):
            return reply
        return CheckpointInput({"sequenceNumber": None, "subSequenceNumber": None, "error": reply.error})

    def write_action(self, action: dict[str, object]) -> None:
        try:
            os.write(self._output_fd, msgspec.json.encode(action) + b"\n")
        except BrokenPipeError as error:
            raise DaemonDisconnectedError from error


def serve_processor(processor: ShardProcessor, connection: DaemonConnection, budget: MemoryBudget) -> None:
    """Dispatch the daemon's messages to `processor` until the daemon closes the input."""
    checkpointer = Checkpointer(connection)
    while message := _read_message(processor, connection, budget):
        message.checkpointer = checkpointer
        _dispatch_message(message, processor)
        connection.write_action({"action": "status", "responseFor": message.action})
    if processor.shard_id and processor.holds_lease and not processor.is_finished:
        raise DaemonDisconnectedError


def _read_message(
    processor: ShardProcessor, connection: DaemonConnection, budget: MemoryBudget
) -> messages.Message | None:
    recorder = processor.recorder if processor.shard_id else None
    # The daemon sends nothing while Kinesis throttles it, and the buffer time can run out meanwhile.
    while not connection.wait_for_input(recorder.get_seconds_until_flush() if recorder else None):
        if recorder and recorder.get_seconds_until_flush() == 0:
            recorder.flush()
    with budget.acquire_read_buffer() as buffer, connection.read_line(buffer) as line:
        message = messages.decode_message(line) if line else None
        if recorder and processor.holds_lease and isinstance(message, messages.ProcessRecords) and message.records:
            recorder.reserve_memory(message.line_bytes)
        return message


def _dispatch_message(message: messages.Message, processor: ShardProcessor) -> None:
    match message, processor.shard_id:
        case messages.Initialize(), None:
            processor.initialize(message)
        case messages.ProcessRecords(), str():
            processor.process_records(message)
        case messages.ShutdownRequested(), str():
            processor.shutdown_requested(message)
        case messages.ShardEnded(), str():
            processor.shard_ended(message)
        case messages.LeaseLost(), str():
            processor.lease_lost(message)
        case _:
            raise VcrError(f"The daemon sent {message.action} out of order. Check that it is the daemon of KCL 3.")
