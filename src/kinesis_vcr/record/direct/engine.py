"""`record --engine direct`: a thread per shard, and no coordination with other recorders.

The archive is the only state. Two recorders at once write overlapping chunks, which readers merge.
"""

import math
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from queue import Empty, SimpleQueue

from kinesis_vcr.kinesis.fan_out import register_consumer
from kinesis_vcr.kinesis.polling import RECORDER_RATE
from kinesis_vcr.kinesis.shard_reader import ShardReader
from kinesis_vcr.kinesis.shard_scheduler import ShardScheduler, wait_for_children
from kinesis_vcr.kinesis.shards import Shard
from kinesis_vcr.model.timestamps import format_time, to_date
from kinesis_vcr.record.direct.shard_worker import ShardWorker, WorkerContext
from kinesis_vcr.record.metrics_server import start_metrics_server
from kinesis_vcr.record.options import RecorderOptions, open_recorder_context
from kinesis_vcr.record.retrying_writer import RecorderContext
from kinesis_vcr.record.shard_metrics import STALL_SECONDS, ShardMetrics, describe_stalls
from kinesis_vcr.record.source_stream import open_source_stream
from kinesis_vcr.record.start import resolve_start_ms, write_start_documents
from kinesis_vcr.record.status import find_unfinished_shard_ids
from kinesis_vcr.runtime.allocator import trim_heap
from kinesis_vcr.runtime.errors import VcrError
from kinesis_vcr.runtime.formatting import format_count
from kinesis_vcr.runtime.logs import get_logger
from kinesis_vcr.runtime.retry import call_with_retry

_MAX_CONCURRENT_READS = 32  # bounds the memory of the responses that the budget does not count yet
_TICK_SECONDS = 0.1
_MAINTENANCE_INTERVAL_SECONDS = 30
_SHUTDOWN_GRACE_SECONDS = 90
_IDLE_BYTES = 1_000_000


def prepare_direct_engine(options: RecorderOptions) -> DirectEngine:
    """Make every check, and store where a new recording starts. The process may be killed at any point in this call."""
    context = open_recorder_context(options, open_source_stream(options.aws, options.stream))
    source, log = context.source, get_logger()
    requested_start_ms = options.get_start_ms(source.clock.get_now_ms())
    metadata = context.archive.read_shard_metadata()
    if not metadata and not options.is_start_given:
        _check_no_legacy_recording(context)
    engine = DirectEngine(WorkerContext(context, _create_reader(options, context)))
    if options.metrics_address:
        start_metrics_server(options.metrics_address, engine.get_shard_metrics, engine.list_health_problems)
    log.info("starting", stream=source.summary.arn, archive=str(context.archive), engine="direct")
    if any(shard.end or (shard.watermark and shard.watermark.position) for shard in metadata.values()):
        if options.is_start_given:
            log.warning("--from has no effect: the archive says where each shard resumes")
    elif requested_start_ms is not None:
        # Workers take their start from these documents, so a restart or a second recorder uses the same time.
        write_start_documents(context, resolve_start_ms(context, requested_start_ms))
    return engine


def _check_no_legacy_recording(context: RecorderContext) -> None:
    horizon_date = to_date(context.source.get_horizon_ms())
    if not context.archive.list_index_dates() and any(
        day >= horizon_date for day in context.archive.list_chunk_dates()
    ):
        raise VcrError(
            f"{context.archive} has recent chunks of the Java recorder, whose checkpoints are in DynamoDB, so "
            "--engine direct would record those records again. Run --engine kcl once to take the checkpoints over, "
            "or choose the start with --from."
        )


def _create_reader(options: RecorderOptions, context: RecorderContext) -> ShardReader:
    source, read_slots = context.source, threading.Semaphore(_MAX_CONCURRENT_READS)

    @contextmanager
    def acquire_polling_slot() -> Iterator[None]:
        with read_slots:
            context.budget.wait_for_capacity()
            yield

    @contextmanager
    def acquire_fan_out_slot() -> Iterator[None]:
        # No semaphore, because a subscription blocks until its next event.
        context.budget.wait_for_capacity()
        yield

    reader = replace(source.reader, retry_timeout_seconds=math.inf)
    if options.retrieval == "fanout":
        consumer_arn = register_consumer(source.kinesis, source.summary.arn, options.application_name)
        return replace(reader, consumer_arn=consumer_arn, acquire_read_slot=acquire_fan_out_slot)
    # Polling an idle shard less often than a short --buffer-time would defeat that setting.
    idle_interval_seconds = min(max(context.limits.seconds / 2, 1), RECORDER_RATE.idle_interval_seconds)
    rate = replace(RECORDER_RATE, idle_interval_seconds=idle_interval_seconds)
    return replace(reader, rate=rate, acquire_read_slot=acquire_polling_slot)


class DirectEngine:
    """Only the thread that calls `run` changes its state. Other threads pass their results through `_events`."""

    def __init__(self, context: WorkerContext) -> None:
        self._context = context
        self._scheduler = ShardScheduler([])
        self._workers: dict[str, ShardWorker] = {}  # replaced, never changed, because the metrics server reads it
        self._flushing_ids: set[str] = set()
        self._events: SimpleQueue[Callable[[], None] | BaseException] = SimpleQueue()

    def get_shard_metrics(self) -> dict[str, ShardMetrics]:
        return {shard_id: worker.recorder.metrics for shard_id, worker in self._workers.items() if worker.recorder}

    def list_health_problems(self) -> list[str]:
        if self._context.stopping.is_set():
            return []
        batch_seconds = {shard_id: shard.last_batch_seconds for shard_id, shard in self.get_shard_metrics().items()}
        return describe_stalls(batch_seconds, time.monotonic(), STALL_SECONDS + RECORDER_RATE.idle_interval_seconds)

    def run(self, stop: threading.Event) -> bool:
        """Record until `stop` is set or `--until` is reached, and return whether it was. Any unclean end raises."""
        log = get_logger()
        try:
            self._schedule_unfinished_shards()
            self._supervise_workers(stop)
        except VcrError:
            # Without a final watermark, readers report the archive as stalled until a recorder returns.
            self._stop_workers(is_final=False)
            raise
        finally:
            self._context.stopping.set()
        is_until_reached = not self._workers
        if is_until_reached:
            log.info(
                "every shard is archived through --until", until=format_time(self._context.recording.until_ms or 0)
            )
        else:
            log.info("stopping: storing what is buffered")
        if errors := self._stop_workers(is_final=True):
            raise VcrError(
                f"Stopped before {format_count(len(errors), 'shard')} could store the last records: {errors[0]} "
                "Nothing is lost: a restart resumes from the archive."
            )
        log.info("stopped with everything stored")
        return is_until_reached

    def _schedule_unfinished_shards(self) -> None:
        recording = self._context.recording
        metadata = recording.archive.read_shard_metadata()
        shards = list(recording.source.shards.values())
        for shard_id in sorted(metadata.keys() & recording.source.shards.keys()):
            if metadata[shard_id].end:  # another recorder may have ended it since the listing
                shards = wait_for_children(recording.source.kinesis, recording.source.identifier, shard_id, shards)
        self._scheduler.add_shards(shards)
        for shard_id in {shard.id for shard in shards} - find_unfinished_shard_ids(shards, {}, metadata):
            self._scheduler.finish_shard(shard_id)
        self._start_ready_workers()

    def _supervise_workers(self, stop: threading.Event) -> None:
        maintenance_deadline = time.monotonic() + _MAINTENANCE_INTERVAL_SECONDS
        while self._workers and not stop.is_set():
            try:
                event = self._events.get(timeout=_TICK_SECONDS)
            except Empty:
                self._flush_overdue_buffers()
            else:
                if isinstance(event, BaseException):
                    raise event
                event()
            if time.monotonic() >= maintenance_deadline:
                maintenance_deadline = time.monotonic() + _MAINTENANCE_INTERVAL_SECONDS
                if problems := self.list_health_problems():
                    get_logger().warning(problems[0], stalled_shards=len(problems))
                if self._context.recording.budget.used_bytes < _IDLE_BYTES:
                    trim_heap()

    def _start_ready_workers(self) -> None:
        started = [ShardWorker(self._context, shard_id) for shard_id in self._scheduler.start_ready_shards()]
        self._workers = self._workers | {worker.shard_id: worker for worker in started}
        for worker in started:
            self._start_thread(partial(self._run_worker, worker), partial(self._finish_worker, worker.shard_id))

    def _run_worker(self, worker: ShardWorker) -> list[Shard]:
        """Return a listing with the children of the worker's shard if it ended, or else an empty list."""
        if not worker.run():
            return []
        recording = self._context.recording
        source = recording.source
        get_logger().info("recorded a shard to its end", shard=worker.shard_id)
        return call_with_retry(
            lambda: wait_for_children(source.kinesis, source.identifier, worker.shard_id, list(source.shards.values())),
            timeout_seconds=recording.outage_timeout_seconds,
        )

    def _finish_worker(self, shard_id: str, listing: list[Shard]) -> None:
        self._workers = {other_id: worker for other_id, worker in self._workers.items() if other_id != shard_id}
        if listing:
            self._scheduler.add_shards(listing)
            self._scheduler.finish_shard(shard_id)
            self._start_ready_workers()

    def _flush_overdue_buffers(self) -> None:
        """Enforce --buffer-time on the shards whose own thread is waiting for its next page."""
        for shard_id, worker in self._workers.items():
            recorder = worker.recorder
            if recorder and recorder.get_seconds_until_flush() == 0 and shard_id not in self._flushing_ids:
                self._flushing_ids.add(shard_id)
                self._start_thread(recorder.flush, partial(self._finish_flush, shard_id))

    def _finish_flush(self, shard_id: str, _result: None) -> None:
        self._flushing_ids.remove(shard_id)

    def _start_thread[Result](self, target: Callable[[], Result], on_result: Callable[[Result], None]) -> None:
        """Call `target` on a daemon thread, and then `on_result` on the thread of `run`."""

        def run_target() -> None:
            try:
                self._events.put(partial(on_result, target()))
            except BaseException as error:  # noqa: BLE001 (`run` raises it)
                self._events.put(error)

        threading.Thread(target=run_target, daemon=True).start()

    def _stop_workers(self, *, is_final: bool) -> list[str]:
        """Stop every worker, and return an error message for each one that could not store its buffer in time."""
        self._context.stopping.set()
        errors = dict.fromkeys(self._workers, f"the archive was unavailable for {_SHUTDOWN_GRACE_SECONDS} s.")

        def stop_worker(worker: ShardWorker) -> None:
            try:
                worker.stop(is_final=is_final)
                del errors[worker.shard_id]
            except VcrError as error:
                errors[worker.shard_id] = str(error)

        threads = [
            threading.Thread(target=stop_worker, args=[worker], daemon=True) for worker in self._workers.values()
        ]
        deadline = time.monotonic() + _SHUTDOWN_GRACE_SECONDS
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join(max(deadline - time.monotonic(), 0))
        return list(errors.values())
