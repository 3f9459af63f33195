"""A worker: an event loop that moves entries from the source, through the send queue, to Kinesis.

Only the loop's thread uses the send queue, the rate limiter and the tracker. Reads and requests run on other threads,
and their results return to the loop as events.
"""

import math
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from kinesis_vcr.kinesis.put_records import PutRecordsClient, PutResult
from kinesis_vcr.kinesis.shards import Shard, list_shards
from kinesis_vcr.kinesis.target_stream import Target
from kinesis_vcr.model.findings import DamageError
from kinesis_vcr.replay.ack_tracker import AckTracker
from kinesis_vcr.replay.coordination import (
    HEARTBEAT_SECONDS,
    CoordinationStore,
    WorkerChannel,
    WorkerStatus,
    read_worker_status,
)
from kinesis_vcr.replay.entries import EntryEncoder
from kinesis_vcr.replay.options import ReplayOptions
from kinesis_vcr.replay.range_reader import RangeReader, ReadResult
from kinesis_vcr.replay.rate_limiter import ShardRateLimiter
from kinesis_vcr.replay.read_scheduler import ReadBudget
from kinesis_vcr.replay.replay_source import ReplaySource
from kinesis_vcr.replay.routing import get_hash_range
from kinesis_vcr.replay.send_queue import Request, SendQueue, Slots
from kinesis_vcr.replay.state import PartProgress, ReplayState
from kinesis_vcr.replay.target_health import TargetHealth
from kinesis_vcr.runtime.errors import VcrError

_MAX_CONCURRENT_REQUESTS = 32
_MAX_PENDING_RANGES = 4096  # Each is written in every save of the state.
_STATUS_INTERVAL_SECONDS = 0.4
_MIN_DISPATCH_INTERVAL_SECONDS = 0.005
_RESPONSE_WAIT_SECONDS = 0.025  # A dispatch waits this long for the previous one's responses, which fills its requests.
_MAX_READY_SECONDS = 3
_MIN_LISTING_INTERVAL_SECONDS = 1


@dataclass(frozen=True)
class WorkerTask:
    worker_index: int
    worker_count: int
    part_indexes: tuple[int, ...]  # Consecutive.
    source: ReplaySource
    state: ReplayState
    options: ReplayOptions
    target: Target
    target_shards: tuple[Shard, ...]
    max_record_bytes: int
    read_budget: ReadBudget
    dispatch_interval_seconds: float  # While the rate limits hold entries back.
    store: CoordinationStore

    @property
    def max_concurrent_requests(self) -> int:
        """Halved for a worker that shares its host's memory, since each request holds a copy of its payloads."""
        return _MAX_CONCURRENT_REQUESTS if self.read_budget.memory_fraction == 1 else _MAX_CONCURRENT_REQUESTS // 2


def run_worker(task: WorkerTask) -> WorkerStatus:
    # Dask runs the task again if its worker dies. It then continues from its last status.
    status = read_worker_status(task.store, task.worker_index)
    parts = status.parts if status else {index: task.state.parts[index] for index in task.part_indexes}
    with WorkerChannel(task.store, task.worker_index) as channel:
        worker = _Worker(task, parts, channel, PutRecordsClient.connect(task.target, task.max_concurrent_requests))
        try:
            worker.run()
        finally:
            channel.status = status = worker.build_status()
    return status


class _Worker:
    def __init__(
        self, task: WorkerTask, parts: dict[int, PartProgress], channel: WorkerChannel, client: PutRecordsClient
    ) -> None:
        options, state = task.options, task.state
        self._task, self._initial_parts, self._channel, self._client = task, parts, channel, client
        encoder = EntryEncoder(state, options, task.max_record_bytes, map(get_hash_range, task.source.shards))
        self._reader = RangeReader(task.source, state, parts, options, encoder, task.read_budget)
        self._rate_limiter = ShardRateLimiter(
            task.target_shards,
            options.capacity,
            allows_bursts=bool(options.speed),
            owned_range=(state.part_ranges[min(parts)][0], state.part_ranges[max(parts)][1]),
            worker_count=task.worker_count,
        )
        self._queue = SendQueue(self._rate_limiter, options.order if state.routing.uses_source_keys else "none")
        self._tracker = AckTracker(self._reader.list_progress(), self._queue.generations)
        self._health = TargetHealth(str(task.target.stream))
        self._senders = ThreadPoolExecutor(task.max_concurrent_requests, "put")
        self._events: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self._request_count = 0  # In flight.
        self._acknowledged_slots: list[Slots] = []
        self._counters = Counter[str]()  # By field of `PartProgress`.
        self._error_message: str | None = None
        self._has_unblocked_entries = self._is_ready = False
        # Readings of `time.monotonic()`.
        self._started_at = self._dispatched_at = self._reported_at = time.monotonic()
        self._listed_at = -math.inf

    def run(self) -> None:
        try:
            while not (self._error_message or self._channel.must_stop or self._is_finished):
                self._run_iteration()
        finally:
            self._reader.close()
            # Wait for the requests in flight, so that a later run does not send their entries again.
            self._senders.shutdown(cancel_futures=True)
            while self._request_count:
                self._events.get()()

    def build_status(self) -> WorkerStatus:
        self._apply_acknowledgements()
        shards = {index: dict(part.shards) for index, part in self._initial_parts.items()}
        for spec, progress in zip(self._reader.specs, self._tracker.compute_progress(), strict=True):
            if progress:
                shards[spec.part_index][spec.shard_id] = progress
        clock_ms, parts = self._read_clock_ms(), {}
        for index, part in self._initial_parts.items():
            part_clock_ms = int(clock_ms) if math.isfinite(clock_ms) else part.clock_ms
            parts[index] = replace(part, shards=shards[index], clock_ms=part_clock_ms, finished=self._is_finished)
        # Only the totals of the counters are used, so the first part takes those of the whole worker.
        first = parts[min(parts)]
        parts[min(parts)] = replace(first, **{name: getattr(first, name) + n for name, n in self._counters.items()})
        return WorkerStatus(
            parts,
            self._is_ready,
            self._queue.next_arrival_ms,
            tuple(self._reader.skipped_damage.copy()),
            self._health.list_warnings(time.monotonic()),
            self._error_message,
        )

    @property
    def _is_finished(self) -> bool:
        return self._reader.scheduler.has_ended and not len(self._queue)

    def _run_iteration(self) -> None:
        if time.monotonic() >= self._get_next_dispatch_time():
            self._dispatch_requests()
        if self._tracker.range_count < _MAX_PENDING_RANGES:
            for read in self._reader.start_reads():
                self._add_callback(read, self._handle_read)
        self._publish_status_if_due()
        timeout_seconds = min(max(self._get_next_dispatch_time() - time.monotonic(), 0), HEARTBEAT_SECONDS)
        with suppress(Empty):
            self._events.get(timeout=timeout_seconds)()
        while not self._events.empty():
            self._events.get()()
        if not self._request_count:
            self._apply_acknowledgements()

    def _publish_status_if_due(self) -> None:
        now = time.monotonic()
        is_ready = self._is_ready or now - self._started_at > _MAX_READY_SECONDS
        is_ready = is_ready or not (self._reader.scheduler.is_reading.any() or self._has_unblocked_entries)
        if is_ready != self._is_ready or now - self._reported_at >= _STATUS_INTERVAL_SECONDS:
            self._is_ready, self._reported_at = is_ready, now
            self._channel.status = self.build_status()

    def _read_clock_ms(self) -> float:
        """Return the arrival time through which records are due."""
        speed, clock = self._task.options.speed, self._channel.control.clock
        if not speed:
            return math.inf
        if not clock:
            return -math.inf
        return clock.origin_ms + (time.time() - clock.started_at_seconds) * 1000 * speed

    def _get_next_dispatch_time(self) -> float:
        if self._request_count >= self._task.max_concurrent_requests or self._channel.must_pause:
            return math.inf
        if self._queue.is_rate_limited:
            interval_seconds = max(self._task.dispatch_interval_seconds, _MIN_DISPATCH_INTERVAL_SECONDS)
        elif self._has_unblocked_entries:
            interval_seconds = 0
        elif (arrival_ms := self._queue.next_arrival_ms) is not None:
            due_seconds = (arrival_ms - self._read_clock_ms()) / 1000 / (self._task.options.speed or 1)
            interval_seconds = _MIN_DISPATCH_INTERVAL_SECONDS
            if due_seconds > 0:
                interval_seconds = max(time.monotonic() + due_seconds - self._dispatched_at, interval_seconds)
        else:
            return math.inf
        if self._request_count:
            interval_seconds = max(interval_seconds, _RESPONSE_WAIT_SECONDS)
        return max(self._dispatched_at + interval_seconds, self._health.retry_at)

    def _dispatch_requests(self) -> None:
        self._apply_acknowledgements()
        self._dispatched_at, self._has_unblocked_entries = time.monotonic(), False
        for request in self._queue.take_requests(self._dispatched_at, self._read_clock_ms()):
            response = self._senders.submit(self._client.put_entries, self._queue.fragments[request.slots])
            self._request_count += 1
            self._add_callback(response, partial(self._handle_response, request))

    def _add_callback(self, future: Future[Any], handle: Callable[[Any], None]) -> None:
        # Referring to `future` here would make a cycle, which keeps its payloads until the next garbage collection.
        future.add_done_callback(lambda done: self._events.put(partial(handle, done)))

    def _handle_read(self, read: Future[ReadResult]) -> None:
        if read.cancelled():
            return
        try:
            result = read.result()
        except DamageError as error:
            advice = "Run this again once it can be read, or add --skip-damaged to continue without it."
            self._error_message = self._error_message or f"{error} {advice}"
            return
        except VcrError as error:
            self._error_message = self._error_message or str(error)
            return
        self._reader.finish_read(result)
        if result.content:
            record_range, encoded = result.content
            slots = self._queue.add(encoded.entries, result.cursor_index)[encoded.entry_indexes]
            self._tracker.register_range(result.cursor_index, record_range, encoded.row_indexes, slots)
            self._counters["dropped"] += encoded.dropped_count
            self._has_unblocked_entries = True
            if encoded.has_changed_keys:
                self._rate_limiter.share_all_shards()
        self._tracker.set_cursor_progress(result.cursor_index, result.progress)

    def _handle_response(self, request: Request, response: Future[PutResult]) -> None:
        self._request_count -= 1
        if response.cancelled():
            return
        result, now = response.result(), time.monotonic()
        is_done = self._queue.apply_result(request, result)
        self._acknowledged_slots.append(request.slots[is_done])
        self._has_unblocked_entries = True
        if not is_done.all():
            self._count_failures(request, result, is_done, now)
        self._error_message = self._error_message or self._health.record_result(result, now)
        has_unknown_shard = not result.shard_ids <= self._rate_limiter.shard_ids
        if has_unknown_shard and now - self._listed_at > _MIN_LISTING_INTERVAL_SECONDS:
            self._listed_at = now
            with suppress(RuntimeError):  # The executor is shut down if the worker is stopping.
                listing = self._senders.submit(list_shards, self._client.kinesis, self._task.target.stream)
                self._add_callback(listing, self._handle_listing)

    def _count_failures(self, request: Request, result: PutResult, is_done: NDArray[np.bool_], now: float) -> None:
        repeated_slots = request.slots[~is_done & (result.is_stored | result.is_ambiguous)]
        self._counters["repeated"] += int(self._queue.record_counts[repeated_slots].sum())
        throttled_slots = request.slots[result.is_throttled]
        self._counters["throttled"] += len(throttled_slots)
        shard_indexes = np.unique(self._rate_limiter.find_shard_indexes(self._queue.hash_prefixes[throttled_slots]))
        self._health.record_throttling([self._rate_limiter.shards[index].id for index in shard_indexes], now)

    def _handle_listing(self, listing: Future[list[Shard]]) -> None:
        # After a failure, the next response from an unknown shard starts another listing.
        if not listing.cancelled() and not listing.exception():
            self._rate_limiter.set_shards(listing.result())
            self._queue.rebuild_priorities()
            self._has_unblocked_entries = True

    def _apply_acknowledgements(self) -> None:
        """Process the accumulated acknowledgements together, which costs less than one response at a time."""
        if not self._acknowledged_slots:
            return
        slots, queue, self._acknowledged_slots = np.concatenate(self._acknowledged_slots), self._queue, []
        self._counters["records"] += int(queue.record_counts[slots].sum())
        self._counters["bytes"] += int(queue.payload_sizes[slots].sum())
        self._reader.scheduler.release_memory(queue.cursor_indexes[slots], queue.sizes[slots])
        queue.acknowledge(slots)
