"""Run a plan: start the workers, keep the state saved, wait for pending records, and report the outcome.

A *pass* sends everything that one listing of the source holds and the state does not mark as done. A run makes
another pass whenever the listing may have grown.
"""

import math
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from threading import Event

from msgspec.structs import replace

from kinesis_vcr.model.coverage import Coverage
from kinesis_vcr.model.findings import FindingKind
from kinesis_vcr.replay import validation
from kinesis_vcr.replay.coordination import (
    HEARTBEAT_SECONDS,
    ControlMessage,
    CoordinationStore,
    ReplayClock,
    WorkerStatus,
    publish_control_message,
    read_worker_status,
    start_workers,
)
from kinesis_vcr.replay.partitioning import assign_ownership_ranges, create_parts, split_evenly
from kinesis_vcr.replay.plan import Plan
from kinesis_vcr.replay.rate_limiter import MAX_DISPATCH_INTERVAL_SECONDS
from kinesis_vcr.replay.read_scheduler import ReadBudget
from kinesis_vcr.replay.state_store import StateLockError, open_state_store
from kinesis_vcr.replay.worker import WorkerTask, run_worker
from kinesis_vcr.runtime.aws import Aws
from kinesis_vcr.runtime.errors import UsageError, VcrError
from kinesis_vcr.runtime.formatting import format_count, format_seconds
from kinesis_vcr.runtime.logs import get_logger
from kinesis_vcr.runtime.workers import Workers

_SAVE_INTERVAL_SECONDS = 0.5
_PENDING_POLL_SECONDS = 3.0
_MAX_CLOCK_DELAY_SECONDS = 10  # How long the clock of --speed waits for the other workers once one is ready.
_CLOCK_NOTICE_SECONDS = 2 * HEARTBEAT_SECONDS  # The time for every worker to learn when that clock starts.
_TIMED_DISPATCH_INTERVAL_SECONDS = 0.02
_MIN_MEMORY_FRACTION = 0.25  # Of the read-ahead of one host, for each of its workers.


@dataclass(frozen=True)
class Outcome:
    """The counts are for this run alone, unless a comment says otherwise."""

    records: int  # Acknowledged.
    bytes: int  # Of their payloads.
    seconds: float
    throttled: int  # Entries, counted each time that one was throttled.
    dropped: int  # By the transform.
    repeated: int  # Over all runs: extra copies that the target holds, or may hold because a response was lost.
    records_before: int  # Acknowledged in earlier runs with the same state.
    skipped: tuple[str, ...]  # Over all runs: damage that was passed over and not sent since.
    finished: bool
    state: str | None  # Where the progress is saved.
    coverage: Coverage  # Of the last listing of the source.


class ReplayStoppedError(VcrError):
    """The replay started and did not finish. Planning again with `outcome.state` continues it."""

    def __init__(self, reason: str | None, outcome: Outcome) -> None:
        earlier = f" ({outcome.records_before:,} more in earlier runs)" if outcome.records_before else ""
        super().__init__(
            f"{reason or 'Interrupted.'}\nSent so far: {format_count(outcome.records, 'record')}{earlier}."
        )
        self.outcome = outcome
        self.interrupted = reason is None


class ReplayIncompleteError(ReplayStoppedError):
    """Every archived record was sent, but the end of the window is not archived."""

    exit_status = 3


def replay(
    plan: Plan,
    *,
    workers: Workers | None = None,
    stop: Event | None = None,
    on_progress: Callable[[int], None] = lambda _: None,
) -> Outcome:
    """Send the records of `plan`. Return once all are acknowledged, or raise ReplayStoppedError.

    Setting `stop` ends the replay gracefully, as Ctrl-C does. `on_progress` receives each increase in the count of
    finished records.
    """
    if not plan.target.target:
        raise UsageError("This plan is for a number of shards. To replay, plan with a stream as the target.")
    plan.check()
    return _Coordinator(plan, workers or Workers(1), stop or Event(), on_progress).run()


class _Coordinator:
    def __init__(self, plan: Plan, workers: Workers, stop: Event, on_progress: Callable[[int], None]) -> None:
        self._plan, self._workers, self._stop, self._on_progress = plan, workers, stop, on_progress
        self._source, self._store = plan.source, plan.state_store
        self._state = self._saved_state = plan.state
        self._error_message: str | None = None
        self._started_at = self._saved_at = time.monotonic()
        self._worker_count, self._dispatch_interval_seconds = 1, _TIMED_DISPATCH_INTERVAL_SECONDS

    def run(self) -> Outcome:
        if self._state.is_complete:
            return self._build_outcome(is_finished=True)
        self._choose_workers()
        if not self._state.parts:
            self._state = create_parts(self._state, self._worker_count)
        with ExitStack() as stack:
            if self._store:
                stack.enter_context(self._store.lock(self._plan.loaded_state, self._state))
            self._started_at = time.monotonic()
            try:
                self._run_passes()
            except VcrError as error:
                self._error_message = self._error_message or str(error)
            except KeyboardInterrupt:
                self._stop.set()
            except BaseException as error:
                self._save_final_state(is_finished=False)
                if self._store:
                    error.add_note(f"The replay's progress is saved in {self._store}.")
                raise
            return self._finish()

    @property
    def _has_sent_listing(self) -> bool:
        """Whether the last pass finished, and included every shard of the source."""
        shard_ids = {shard.shard_id for shard in self._source.shards}
        return self._state.are_parts_finished and shard_ids <= self._state.ownership_ranges.keys()

    def _choose_workers(self) -> None:
        """A live stream keeps one worker, because several would divide the read limit of each shard."""
        plan = self._plan
        if not plan.statistics:
            return
        estimate = plan.build_model(plan.statistics, self._workers).estimate_replay()
        self._worker_count = estimate.workers
        if not plan.options.speed:
            self._dispatch_interval_seconds = MAX_DISPATCH_INTERVAL_SECONDS
        if estimate.limits["key"]:  # A key sends one record per dispatch, so the busiest one needs enough dispatches.
            round_trip_count = estimate.limits["key"] / plan.target.round_trip_seconds
            key_interval_seconds = estimate.seconds / (2 * round_trip_count)
            self._dispatch_interval_seconds = min(self._dispatch_interval_seconds, key_interval_seconds)

    def _run_passes(self) -> None:
        self._send_listing()
        if not (self._has_sent_listing and self._source.unfiltered.coverage.pending):
            return
        wait_seconds = self._plan.options.wait_seconds
        deadline = time.monotonic() + wait_seconds
        if wait_seconds:
            get_logger().info("waiting for the recorder", at_most=format_seconds(wait_seconds))
        while self._has_sent_listing and self._source.unfiltered.coverage.pending and time.monotonic() < deadline:
            if self._stop.wait(min(_PENDING_POLL_SECONDS, deadline - time.monotonic())):
                return
            source, state = self._plan.reload_source(self._state)
            has_grown = source.unfiltered.size != self._source.unfiltered.size
            if not self._plan.options.allow_gaps:
                validation.check_no_gaps(source.unfiltered.coverage)
            self._source, self._state = source, state
            if has_grown or not source.unfiltered.coverage.pending:
                self._send_listing()

    def _send_listing(self) -> None:
        """Make passes until every shard of the current listing is sent, or one of them stops early."""
        gaps = map(str, self._source.unfiltered.coverage.missing)
        self._state = replace(self._state, allowed_gaps=tuple(dict.fromkeys([*self._state.allowed_gaps, *gaps])))
        self._reopen_parts()  # Shards that an earlier pass finished may have grown since.
        while True:
            self._state = assign_ownership_ranges(self._state, self._source.shards)
            self._reopen_parts()
            self._run_pass()
            if self._has_sent_listing or not self._state.are_parts_finished:
                return

    def _reopen_parts(self) -> None:
        self._state = replace(self._state, parts=tuple(replace(part, finished=False) for part in self._state.parts))

    def _run_pass(self) -> None:
        self._save_state()
        part_groups = split_evenly(range(len(self._state.parts)), self._worker_count)
        with start_workers(self._workers, len(part_groups)) as (executors, store):
            publish_control_message(store, ControlMessage(stop=self._stop.is_set()))
            try:
                futures = {
                    index: executor.submit(run_worker, self._build_task(index, part_groups, store))
                    for index, executor in enumerate(executors)
                }
                statuses = self._watch_workers(futures, store)
            finally:
                publish_control_message(store, ControlMessage(stop=True))
        if self._state.are_parts_finished:
            # The pass has read every skipped range again, so what it did not report has been restored and sent.
            # Undecodable records have no such range: they count as not matching the filter, and stay listed.
            damage = [text for text in self._state.skipped_damage if text.startswith(FindingKind.UNDECODABLE)]
            damage += [text for status in statuses for text in status.skipped_damage]
            self._state = replace(
                self._state,
                allowed_gaps=tuple(map(str, self._source.unfiltered.coverage.missing)),
                skipped_damage=tuple(dict.fromkeys(damage)),
            )
        self._save_state()

    def _build_task(self, index: int, part_groups: list[Sequence[int]], store: CoordinationStore) -> WorkerTask:
        plan = self._plan
        assert plan.target.target
        memory_fraction = 1 if self._workers.scheduler else max(1 / len(part_groups), _MIN_MEMORY_FRACTION)
        return WorkerTask(
            worker_index=index,
            worker_count=len(part_groups),
            part_indexes=tuple(part_groups[index]),
            source=self._source,
            state=self._state,
            options=plan.options,
            target=plan.target.target,
            target_shards=plan.target.shards,
            max_record_bytes=plan.target.max_record_bytes,
            read_budget=ReadBudget(memory_fraction, plan.options.aggregate, follows_clock=bool(plan.options.speed)),
            dispatch_interval_seconds=self._dispatch_interval_seconds,
            store=store,
        )

    def _watch_workers(self, running: dict[int, Future[WorkerStatus]], store: CoordinationStore) -> list[WorkerStatus]:
        """Return once every worker has ended, even after a failure: the others' last acknowledgements count."""
        control, failure, first_ready_at = ControlMessage(), None, math.inf
        statuses = dict.fromkeys(running, WorkerStatus({}))
        while running:
            try:
                wait(running.values(), HEARTBEAT_SECONDS)
                for index, future in list(running.items()):
                    has_ended = future.done()
                    error = future.exception() if has_ended else None
                    status = future.result() if has_ended and not error else read_worker_status(store, index)
                    if status:
                        self._apply_status(status, statuses[index])
                        statuses[index] = status
                    failure = failure or error
                    if has_ended:
                        del running[index]
                self._save_state_if_due()
            except KeyboardInterrupt:
                self._stop.set()
            clock, readiness = control.clock, [statuses[index].is_ready for index in running]
            if not clock and any(readiness):
                first_ready_at = min(first_ready_at, time.monotonic())
                if all(readiness) or time.monotonic() - first_ready_at > _MAX_CLOCK_DELAY_SECONDS:
                    clock = self._start_clock(list(statuses.values()))
            must_stop = bool(self._stop.is_set() or self._error_message or failure)
            control = ControlMessage(control.heartbeat + 1, must_stop, clock)
            publish_control_message(store, control)
        if failure:
            raise failure
        return list(statuses.values())

    def _apply_status(self, status: WorkerStatus, previous_status: WorkerStatus) -> None:
        previous_state = self._state
        self._state = replace(
            previous_state,
            parts=tuple(status.parts.get(index, part) for index, part in enumerate(previous_state.parts)),
            skipped_damage=tuple(dict.fromkeys([*previous_state.skipped_damage, *status.skipped_damage])),
        )
        self._error_message = self._error_message or status.error_message
        for warning in sorted(set(status.warnings) - set(previous_status.warnings)):
            get_logger().warning(warning)
        self._on_progress(self._state.processed_record_count - previous_state.processed_record_count)

    def _start_clock(self, statuses: list[WorkerStatus]) -> ReplayClock | None:
        """Start where an earlier pass stopped, or at the first record. Return None until that is known."""
        statistics = self._plan.statistics
        origin_ms = max((part.clock_ms for part in self._state.parts if part.clock_ms is not None), default=None)
        if origin_ms is None and statistics and statistics.arrival_range_ms:
            origin_ms = statistics.arrival_range_ms[0]
        if origin_ms is None:
            arrival_times_ms = [status.first_arrival_ms for status in statuses]
            origin_ms = min((time_ms for time_ms in arrival_times_ms if time_ms is not None), default=None)
        return None if origin_ms is None else ReplayClock(origin_ms, time.time() + _CLOCK_NOTICE_SECONDS)

    def _finish(self) -> Outcome:
        coverage = self._source.unfiltered.coverage
        is_sent = self._has_sent_listing and not self._error_message
        unarchived = (*coverage.pending, *coverage.stalled)
        is_interrupted = self._stop.is_set() and bool(coverage.pending or not is_sent)
        is_finished = is_sent and not is_interrupted and (not unarchived or self._plan.options.allow_gaps)
        if is_finished and not (unarchived or self._state.allowed_gaps or self._state.skipped_damage):
            # After a clean stop, a recorder that is started again archives the rest of the window.
            is_complete = not self._plan.input.is_stream or coverage.complete_through_ms == coverage.window.end_ms
            self._state = replace(self._state, is_complete=is_complete)
        self._save_final_state(is_finished=is_finished)
        outcome = self._build_outcome(is_finished=is_finished)
        if is_finished:
            return outcome
        if self._error_message or is_interrupted:
            raise ReplayStoppedError(self._error_message, outcome)
        if not is_sent:
            raise ReplayStoppedError("A worker received no heartbeat from this process, and stopped.", outcome)
        raise ReplayIncompleteError(
            f"Every archived record was sent, but part of the window is not archived:\n"
            f"{validation.format_lines(unarchived)}\n"
            "Continue once the recorder has archived it, or pass --allow-gaps to accept this.",
            outcome,
        )

    def _build_outcome(self, *, is_finished: bool) -> Outcome:
        state, initial_state = self._state, self._plan.state
        counter_names = "records", "bytes", "throttled", "dropped"
        return Outcome(
            **{name: state.sum_counter(name) - initial_state.sum_counter(name) for name in counter_names},
            seconds=time.monotonic() - self._started_at,
            repeated=state.sum_counter("repeated"),
            records_before=initial_state.sum_counter("records"),
            skipped=state.skipped_damage,
            finished=is_finished,
            state=str(self._store) if self._store else None,
            coverage=self._source.unfiltered.coverage,
        )

    def _save_state_if_due(self) -> None:
        if time.monotonic() - self._saved_at >= _SAVE_INTERVAL_SECONDS and not self._error_message:
            try:
                self._save_state()
            except VcrError as error:
                self._error_message = str(error)

    def _save_state(self) -> None:
        if self._store and self._state != self._saved_state:
            self._store.save(self._state)
            self._saved_state, self._saved_at = self._state, time.monotonic()

    def _save_final_state(self, *, is_finished: bool) -> None:
        """Save to the user's location. If there is none or that fails, save progress that matters to a new file."""
        if self._store:
            try:
                self._save_state()
            except StateLockError:
                pass  # The run that took the lock continues the replay.
            except VcrError as error:
                get_logger().warning(str(error))
                self._save_to_new_file()
        elif not is_finished and (self._state.sum_counter("records") or self._stop.is_set()):
            self._save_to_new_file()

    def _save_to_new_file(self) -> None:
        name = f"kinesis-vcr-play-{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{self._state.routing.seed}.json"
        self._store = None
        for directory in (".", tempfile.gettempdir()):
            with suppress(VcrError):
                store = open_state_store(f"{directory}/{name}", Aws())
                store.save(self._state)
                self._store = store
                return
