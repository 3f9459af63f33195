"""Run the independent tasks of a job in this process, on local worker processes, or on a Dask cluster."""

import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any
lazy import multiprocessing
lazy from concurrent.futures import BrokenExecutor, Executor, ProcessPoolExecutor
lazy from multiprocessing.connection import Connection
lazy from multiprocessing.synchronize import Lock

lazy from botocore import exceptions
lazy from distributed import Client, KilledWorker

from kinesis_vcr.runtime import credentials
from kinesis_vcr.runtime.allocator import configure_reader_allocator
from kinesis_vcr.runtime.aws import format_aws_error, is_retryable_error
from kinesis_vcr.runtime.errors import VcrError
from kinesis_vcr.runtime.extras import require_extra
from kinesis_vcr.runtime.prefetch import map_with_prefetch

_MAX_PENDING_TASKS = 128  # tasks whose results are held while an earlier one runs
_MAX_DEFAULT_WORKERS = 8  # each process holds its own libraries and read-ahead buffers
_MIN_SECONDS_PER_WORKER = 2  # a process takes about a second to start
_SCHEDULER_TIMEOUT_SECONDS = 10
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)  # the parent handles these for all its workers


@dataclass(frozen=True)
class Workers:
    """`count` local processes (None: chosen by the size of the job), or the workers of the Dask `scheduler`."""

    count: int | None = None
    scheduler: str | None = None

    def choose_task_count(self, estimated_cpu_seconds: float) -> int:
        """Return how many tasks of a job that costs `estimated_cpu_seconds` should run at once."""
        if self.count:
            return self.count
        if self.scheduler:
            with self._connect_to_scheduler() as client:
                return max(sum(client.nthreads().values()), 1)
        useful_count = int(estimated_cpu_seconds / _MIN_SECONDS_PER_WORKER)
        return max(min(useful_count, os.process_cpu_count() or 1, _MAX_DEFAULT_WORKERS), 1)

    def map[Task, Result](self, function: Callable[[Task], Result], tasks: Sequence[Task]) -> Iterator[Result]:
        """Yield `function(task)` for each of `tasks`, in order. A task whose Dask worker dies runs again."""
        if not self.scheduler and (len(tasks) <= 1 or self.count == 1):
            yield from map(function, tasks)
            return
        with self.open_executor(len(tasks)) as executor:
            depth = 2 * (self.count or min(len(tasks), _MAX_PENDING_TASKS))
            yield from map_with_prefetch(lambda task: executor.submit(function, task).result(), tasks, depth)

    @contextmanager
    def open_executor(self, task_count: int) -> Iterator[Executor]:
        """Yield an executor for `task_count` tasks. Tasks that still run when the block ends are abandoned."""
        if self.scheduler:
            with self._connect_to_scheduler() as client:
                yield client.get_executor(pure=False)
            return
        context = multiprocessing.get_context("spawn")  # Arrow has threads, which a fork would lose
        liveness_reader, liveness_writer = context.Pipe(duplex=False)
        server_pipe, client_pipe = context.Pipe()
        threading.Thread(target=_serve_credentials, args=[server_pipe], name="credentials", daemon=True).start()
        process_count = min(task_count, self.count or task_count)
        worker_arguments = liveness_reader, client_pipe, context.Lock()
        with (
            client_pipe,
            ProcessPoolExecutor(process_count, context, _initialize_worker, worker_arguments) as pool,
            liveness_writer,
        ):
            try:
                _start_workers(pool, process_count)
                yield pool
            except BrokenExecutor as error:
                raise VcrError("A worker process died, perhaps for lack of memory. Try fewer --workers.") from error

    @contextmanager
    def _connect_to_scheduler(self) -> Iterator[Any]:
        require_extra("cluster", "--scheduler needs Dask")
        try:
            client: Any = Client(self.scheduler, timeout=_SCHEDULER_TIMEOUT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
        except (OSError, ValueError) as error:
            raise VcrError(f"Cannot reach a Dask scheduler at {self.scheduler!r}: {error}.") from error
        with client:
            try:
                yield client
            except KilledWorker as error:
                raise VcrError("One task killed several Dask workers in turn. See their logs.") from error


def _start_workers(pool: Executor, process_count: int) -> None:
    """Start the processes of `pool` with the stop signals blocked, since they ignore them only after their imports."""
    previous_mask = signal.pthread_sigmask(signal.SIG_BLOCK, _STOP_SIGNALS)
    try:
        for _ in range(process_count):
            pool.submit(os.getpid)  # The pool starts a process for each task that finds none idle.
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, previous_mask)


def _serve_credentials(pipe: Connection) -> None:
    """Respond to each identity that a worker sends with its frozen credentials or an error, until `pipe` closes."""
    get_session = cache(credentials.create_session)
    with pipe, suppress(EOFError, OSError):
        while True:
            identity = pipe.recv()
            try:
                response = credentials.get_frozen_credentials(get_session(identity))
            except Exception as error:  # noqa: BLE001 (the worker raises it)
                # Not every exception can be pickled, so only its message and its classification are sent.
                response = VcrError(f"Cannot get AWS credentials: {format_aws_error(error)}")
                if is_retryable_error(error):
                    response = exceptions.HTTPClientError(error=str(error))
            pipe.send(response)


def _initialize_worker(liveness_reader: Connection, credentials_pipe: Connection, credentials_lock: Lock) -> None:
    """Leave signals and credentials to the parent, and exit when it closes `liveness_reader`'s pipe or dies."""

    def exit_with_parent() -> None:
        liveness_reader.poll(None)
        os._exit(0)

    def request_credentials(identity: credentials.Identity) -> Any:
        with credentials_lock:
            credentials_pipe.send(identity)
            response = credentials_pipe.recv()
        if isinstance(response, Exception):
            raise response
        return response

    configure_reader_allocator()
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _STOP_SIGNALS)
    credentials.use_parent_credentials(request_credentials)
    threading.Thread(target=exit_with_parent, daemon=True).start()
