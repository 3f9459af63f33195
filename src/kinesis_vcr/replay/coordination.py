"""Messages between the coordinator and its workers, through a key-value store that all of them can reach.

The coordinator increments `heartbeat` every 100 ms, each time after it has saved the state if that was due. A worker
pauses after 10 missed heartbeats and stops after 300, so it never runs far ahead of the saved state.
"""

import fcntl
import os
import shutil
import tempfile
import threading
import uuid
from collections.abc import Iterator
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Protocol, Self

import msgspec
lazy from distributed import Client, get_client

from kinesis_vcr.replay.state import PartProgress
from kinesis_vcr.runtime.workers import Workers

HEARTBEAT_SECONDS = 0.1

_CONTROL_KEY = "control"
_DIRECTORY_PREFIX = "kinesis-vcr-replay-"
_MISSED_HEARTBEATS_TO_PAUSE = 10
_MISSED_HEARTBEATS_TO_STOP = 300


class ReplayClock(msgspec.Struct, frozen=True):
    """With --speed, the records that arrived at `origin_ms` are due at the epoch time `started_at_seconds`."""

    origin_ms: int
    started_at_seconds: float


class ControlMessage(msgspec.Struct, frozen=True):
    heartbeat: int = 0
    stop: bool = False
    clock: ReplayClock | None = None


class WorkerStatus(msgspec.Struct, frozen=True):
    parts: dict[int, PartProgress]  # By index in the state.
    is_ready: bool = False  # It has read enough for the clock of --speed to start.
    first_arrival_ms: int | None = None  # Of the records that wait for that clock.
    skipped_damage: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()  # Those of the last few seconds.
    error_message: str | None = None


class CoordinationStore(Protocol):
    def get(self, key: str, /) -> bytes | None: ...

    def __setitem__(self, key: str, content: bytes, /) -> None: ...


def publish_control_message(store: CoordinationStore, message: ControlMessage) -> None:
    store[_CONTROL_KEY] = msgspec.msgpack.encode(message)


def read_worker_status(store: CoordinationStore, worker_index: int) -> WorkerStatus | None:
    content = store.get(str(worker_index))
    return msgspec.msgpack.decode(content, type=WorkerStatus) if content else None


class WorkerChannel:
    """A worker's connection. A thread publishes `status` and updates `control`, so the worker never waits for I/O."""

    def __init__(self, store: CoordinationStore, worker_index: int) -> None:
        self._store, self._key = store, str(worker_index)
        self.control = ControlMessage(heartbeat=-1)
        self.status: WorkerStatus | None = None
        self._published_status: WorkerStatus | None = None
        self._missed_heartbeat_count = 0
        self._is_closed = threading.Event()
        self._thread = threading.Thread(target=self._poll_coordinator, daemon=True)

    def __enter__(self) -> Self:
        self._sync_messages()
        self._thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._is_closed.set()
        self._thread.join()
        self._sync_messages()

    @property
    def must_pause(self) -> bool:
        return self._missed_heartbeat_count >= _MISSED_HEARTBEATS_TO_PAUSE

    @property
    def must_stop(self) -> bool:
        return self.control.stop or self._missed_heartbeat_count >= _MISSED_HEARTBEATS_TO_STOP

    def _poll_coordinator(self) -> None:
        while not self._is_closed.wait(HEARTBEAT_SECONDS):
            self._sync_messages()

    def _sync_messages(self) -> None:
        self._missed_heartbeat_count += 1
        with suppress(OSError):  # An unreachable store counts as a missed heartbeat.
            if (status := self.status) is not self._published_status:
                self._store[self._key] = msgspec.msgpack.encode(status)
                self._published_status = status
            content = self._store.get(_CONTROL_KEY)
            if content and (control := msgspec.msgpack.decode(content, type=ControlMessage)) != self.control:
                self.control, self._missed_heartbeat_count = control, 0


@contextmanager
def start_workers(workers: Workers, worker_count: int) -> Iterator[tuple[list[Executor], CoordinationStore]]:
    """Yield an executor for each worker, and a store that they share. The first local worker is a thread."""
    _delete_abandoned_directories()
    with ExitStack() as stack:
        if workers.scheduler:
            executors = [stack.enter_context(workers.open_executor(worker_count))] * worker_count
            yield executors, stack.enter_context(_DaskStore(workers.scheduler))
            return
        store: CoordinationStore = dict[str, bytes]()
        executors = []
        if process_count := worker_count - 1:
            store = _DirectoryStore(stack.enter_context(_create_locked_directory()))
            executors = [stack.enter_context(Workers(process_count).open_executor(process_count))] * process_count
        yield [stack.enter_context(ThreadPoolExecutor(1, "replay")), *executors], store


@contextmanager
def _lock_directory(directory: Path) -> Iterator[None]:
    descriptor = os.open(directory, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)


@contextmanager
def _create_locked_directory() -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=_DIRECTORY_PREFIX) as name, _lock_directory(Path(name)):
        yield Path(name)


def _delete_abandoned_directories() -> None:
    """Delete the directories of killed runs. A running one is locked before its control message is written."""
    with suppress(OSError):
        for control_path in list(Path(tempfile.gettempdir()).glob(f"{_DIRECTORY_PREFIX}*/{_CONTROL_KEY}")):
            with suppress(OSError), _lock_directory(control_path.parent):
                shutil.rmtree(control_path.parent)


@dataclass(frozen=True)
class _DirectoryStore:
    directory: Path

    def get(self, key: str) -> bytes | None:
        with suppress(FileNotFoundError):
            return (self.directory / key).read_bytes()
        return None

    def __setitem__(self, key: str, content: bytes) -> None:
        temporary_path = self.directory / f"{key}.tmp"
        temporary_path.write_bytes(content)
        temporary_path.replace(self.directory / key)


class _DaskStore:
    """Uses the Dask scheduler's metadata, which outlives any worker. Each process has its own client."""

    def __init__(self, address: str, namespace: str | None = None) -> None:
        self._address, self._namespace = address, namespace or f"kinesis-vcr-{uuid.uuid4().hex}"
        self._client: Any = None

    def __reduce__(self) -> tuple[Any, ...]:
        return _DaskStore, (self._address, self._namespace)

    def __enter__(self) -> Self:
        self._client = Client(self._address, set_as_default=False)  # type: ignore[no-untyped-call]
        return self

    def __exit__(self, *exception: object) -> None:
        stop_message = msgspec.msgpack.encode(ControlMessage(stop=True))
        with self._client, suppress(OSError):
            self._client.set_metadata([self._namespace], {_CONTROL_KEY: stop_message})

    def get(self, key: str) -> bytes | None:
        content: bytes | None = self._get_client().get_metadata([self._namespace, key], None)
        return content

    def __setitem__(self, key: str, content: bytes) -> None:
        self._get_client().set_metadata([self._namespace, key], content)

    def _get_client(self) -> Any:
        self._client = self._client or get_client()
        return self._client
