"""Serve each of the daemon's relays on a thread, so that all shards share one Python process."""

import os
import socket
import threading
from collections.abc import Callable
from contextlib import chdir, suppress
from functools import partial
from pathlib import Path

from kinesis_vcr.record.kcl.processor import ShardProcessor
from kinesis_vcr.record.kcl.protocol import DaemonConnection, DaemonDisconnectedError, serve_processor
from kinesis_vcr.record.retrying_writer import RecorderContext
from kinesis_vcr.record.shard_metrics import ShardMetrics
from kinesis_vcr.runtime.errors import VcrError

type ErrorCallback = Callable[[BaseException], None]
# Takes a relay's stdin and stdout descriptors, and returns the relay's exit status.
type RelayHandler = Callable[[int, int], int]


def start_thread(target: Callable[[], None], on_error: ErrorCallback) -> None:
    """Run `target` on a daemon thread, and pass any exception to `on_error`."""

    def run_target() -> None:
        try:
            target()
        except BaseException as error:  # noqa: BLE001 (the main thread raises it)
            on_error(error)

    threading.Thread(target=run_target, daemon=True).start()


def accept_relays(socket_path: Path, handler: RelayHandler, on_error: ErrorCallback) -> None:
    """Listen on `socket_path`, and call `handler` on a new thread for each relay that connects."""
    listener = socket.socket(socket.AF_UNIX)
    with chdir(socket_path.parent):  # a socket's path is limited to about 100 bytes
        listener.bind(socket_path.name)
    listener.listen(socket.SOMAXCONN)

    def accept_connections() -> None:
        while True:
            relay, _ = listener.accept()
            start_thread(partial(_serve_relay, relay, handler, on_error), on_error)

    start_thread(accept_connections, on_error)


def _serve_relay(relay: socket.socket, handler: RelayHandler, on_error: ErrorCallback) -> None:
    _, descriptors, _, _ = socket.recv_fds(relay, 1, 2)
    if len(descriptors) != 2:
        raise VcrError("A relay did not pass its pipes. If it was not killed, raise the limit on open files.")
    handler_returned = threading.Event()

    def run_handler() -> None:
        # After an exception the pipes stay open: the daemon is about to be killed, and would only log more errors.
        exit_status = handler(*descriptors)
        for descriptor in descriptors:
            os.close(descriptor)
        handler_returned.set()
        with suppress(OSError):
            relay.sendall(b"%d\n" % exit_status)

    start_thread(run_handler, on_error)
    with relay, suppress(ConnectionError):
        relay.recv(1)  # returns when the relay has exited
    if not handler_returned.is_set():
        raise DaemonDisconnectedError


class ProcessorPool:
    """The record processors of one worker."""

    def __init__(self, context: RecorderContext) -> None:
        self._context = context
        self._processors: set[ShardProcessor] = set()
        self._accepting = threading.Event()
        self._accepting.set()

    def list_active_processors(self) -> list[ShardProcessor]:
        return [processor for processor in self._processors.copy() if processor.holds_lease and processor.shard_id]

    def get_shard_metrics(self) -> dict[str, ShardMetrics]:
        return {processor.recorder.shard_id: processor.recorder.metrics for processor in self.list_active_processors()}

    def stop_accepting(self) -> list[ShardProcessor]:
        """Leave new relays waiting, and return the processors that have yet to shut down.

        A daemon that is shutting down rediscovers the leases that it has just dropped, and starts relays for them.
        """
        self._accepting.clear()
        return [processor for processor in self._processors.copy() if processor.holds_lease]

    def serve_shard(self, input_fd: int, output_fd: int) -> int:
        self._accepting.wait()
        processor = ShardProcessor(self._context, is_worker_stopping=lambda: not self._accepting.is_set())
        self._processors.add(processor)
        serve_processor(processor, DaemonConnection(input_fd, output_fd), self._context.budget)
        if processor.holds_lease:
            raise DaemonDisconnectedError
        self._processors.remove(processor)
        return 0
