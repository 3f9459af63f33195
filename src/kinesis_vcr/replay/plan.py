"""Decide what a replay would send, and where. Planning writes nothing: `estimate` prints a plan and `play` runs it."""

import hashlib
import uuid
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import cast

import msgspec

from kinesis_vcr.archive.archive import Archive
from kinesis_vcr.archive.format.legacy_chunk import LegacyChunk
from kinesis_vcr.kinesis.hashing import truncate_hash_key
from kinesis_vcr.kinesis.stream_identifier import StreamIdentifier
from kinesis_vcr.kinesis.target_stream import Target
from kinesis_vcr.model.coverage import Coverage
from kinesis_vcr.model.findings import DamageError
from kinesis_vcr.model.timestamps import format_time, get_now_ms
from kinesis_vcr.model.window import Window, parse_window
from kinesis_vcr.replay import validation
from kinesis_vcr.replay.estimate import Estimate, ReplayModel
from kinesis_vcr.replay.options import ReplayOptions
from kinesis_vcr.replay.replay_source import ReplaySource
from kinesis_vcr.replay.routing import FULL_HASH_RANGE, RoutingPolicy, get_hash_range
from kinesis_vcr.replay.sampling import measure_traffic, measure_transformed_traffic
from kinesis_vcr.replay.state import STATE_VERSION, ReplayState
from kinesis_vcr.replay.state_store import StateStore, open_state_store
from kinesis_vcr.replay.target import TargetDescription, describe_target
from kinesis_vcr.replay.traffic_statistics import TrafficStatistics, classify_explicit_hash_keys
from kinesis_vcr.replay.transform import get_transform_name, load_transform
from kinesis_vcr.runtime.aws import Aws
from kinesis_vcr.runtime.errors import UsageError, VcrError
from kinesis_vcr.runtime.workers import Workers
from kinesis_vcr.sources.filtered import FilteredSource, open_filtered_stream, select_archive_source
from kinesis_vcr.sources.source import RecordSource
from kinesis_vcr.storage.store import ColdStorageError
lazy from kinesis_vcr.sources.live_source import LiveSource, ReadMethod

_WINDOW_ARGUMENT = "the window"
_MAX_CLOCK_DIFFERENCE_MS = 5000  # Within this of a service's clock, the host's clock is the more precise one.


@dataclass(frozen=True)
class ReplayInput:
    """Where the records come from."""

    arguments: dict[str, str]  # They identify the records in a state, e.g. {"the files": "..."}.
    window: Window | None  # None lets the source choose, as it can for a sequence range.
    open_source: Callable[[Window | None], RecordSource]  # Returns the current records; a replay may call it again.
    is_stream: bool = False  # A stream or an archive grows, so its window must end at the present.


@dataclass(frozen=True)
class Plan:
    input: ReplayInput
    source: ReplaySource
    target: TargetDescription
    options: ReplayOptions
    statistics: TrafficStatistics | None  # None for a live stream, which a replay reads only once.
    state: ReplayState
    loaded_state: ReplayState | None  # Exactly as it was stored.
    state_store: StateStore | None

    @property
    def coverage(self) -> Coverage:
        return self.source.unfiltered.coverage

    @cached_property
    def estimate(self) -> Estimate:
        """For the records that are left to send, before any transform. This reads the window of a live stream."""
        return self.build_model(self.statistics or measure_traffic(self.source), Workers()).estimate_with_advice()

    @property
    def writes_to_source(self) -> bool:
        """Whether the target is the stream that the records came from."""
        if not self.input.is_stream or not self.target.target:
            return False
        if not (selection := self.source.selection):
            return isinstance(source := self.source.unfiltered, LiveSource) and source.summary.arn == self.target.arn
        if arns := {shard.start.stream_arn for shard in selection.shards if shard.start}:
            return self.target.arn in arns
        return self.coverage.stream == self.target.target.stream.name

    @property
    def warnings(self) -> tuple[str, ...]:
        warnings = []
        if self.writes_to_source:
            warnings.append("the target is the source stream, so its consumers get these records a second time")
        if self.state.routing.target_ignores_keys:
            warnings.append("the target ignores partition keys (AUTO strategy), so the order cannot be kept")
        if self.source.legacy_chunks:
            warnings.append("legacy chunks have no keys, so their records get random ones and keep no order")
            if self.options.speed:
                warnings.append("legacy chunks have no arrival times, so each is due at the time it was written")
        if self.state.routing.multi_shard_keys:
            warnings.append("keys that explicit hash keys spread over several shards are spread again, in no order")
        if self.state.allowed_gaps or self.state.skipped_damage:
            warnings.append("an earlier run passed over missing records; any that were restored are sent out of order")
        warnings += self.source.records.statistics.list_warnings()
        return (*warnings, *map(str, self.statistics.damage if self.statistics else ()))

    def build_model(self, statistics: TrafficStatistics, workers: Workers) -> ReplayModel:
        sent_fraction = self.state.processed_record_count / max(statistics.record_count, 1)
        return ReplayModel(
            statistics=statistics,
            source_size=self.source.unfiltered.size,
            routing=self.state.routing,
            options=self.options,
            shards=self.target.shards,
            round_trip_seconds=self.target.round_trip_seconds,
            workers=workers,
            unsent_fraction=0 if self.state.is_complete else max(1 - sent_fraction, 0),
        )

    def check(self) -> None:
        """Raise if the replay must not start: for a gap, a cold object, or a record that the target would reject."""
        if self._validation_error:
            raise self._validation_error

    def list_obstacles(self) -> list[str]:
        """Return the reasons for which `check` would raise that are known without reading the whole window again."""
        obstacles = []
        if self.coverage.missing and not self.options.allow_gaps and not self.state.is_complete:
            obstacles.append("Records are missing from this window, so `play` needs --allow-gaps.")
        try:
            self._check_records(exhaustive=False)
        except VcrError as error:
            obstacles.append(f"`play` would refuse this window. {error}")
        return obstacles

    def _check_records(self, *, exhaustive: bool) -> None:
        """Raise for a record that the target would reject. Unless `exhaustive`, one outside a sample is missed."""
        statistics, max_record_bytes = self.statistics, self.target.max_record_bytes
        # Every record is also checked as it is sent, which covers a live stream and the output of a transform.
        if not statistics or self.options.transform or self.state.parts:
            return
        is_suspect = statistics.max_payload_bytes + validation.MAX_KEY_BYTES > max_record_bytes
        if is_suspect or statistics.has_invalid_key or (exhaustive and statistics.is_sampled):
            validation.RecordValidator(self.state.routing, self.options, max_record_bytes).check_source(
                self.source.records
            )

    def reload_source(self, state: ReplayState) -> tuple[ReplaySource, ReplayState]:
        """Return the source as it is now, and `state` with the legacy chunks that have appeared."""
        source = _open_source(self.input, Window(*state.window), self.options)
        return source, _update_legacy_fingerprint(state, source.legacy_chunks)

    @cached_property
    def _validation_error(self) -> VcrError | None:
        if self.state.is_complete:
            return None
        try:
            if not self.options.allow_gaps:
                validation.check_no_gaps(self.coverage)
            validation.check_earlier_omissions(self.state, self.options)
            if self.statistics and not self.options.skip_damaged and not self.state.parts:
                validation.check_no_damage(self.statistics.damage)
            if self.source.selection:
                validation.check_objects_restored(self.source.selection)
            self._check_records(exhaustive=True)
        except VcrError as error:
            return VcrError(f"Nothing was sent. {error}")
        return None


def estimate_replay(plan: Plan, *, workers: Workers | None = None) -> Estimate:
    """Return the estimate for `workers`. Unlike `plan.estimate`, this calls the transform, on a sample if need be."""
    workers = workers or Workers()
    if not plan.options.transform:
        return plan.build_model(plan.statistics or measure_traffic(plan.source), workers).estimate_with_advice()
    transform = load_transform(plan.options.transform)
    statistics, record_factor, byte_factor = measure_transformed_traffic(plan.source, plan.statistics, transform)
    model = plan.build_model(plan.statistics or statistics, workers)
    model = replace(model, statistics=statistics, record_factor=record_factor, byte_factor=byte_factor)
    return model.estimate_with_advice()


def plan_replay(
    archive: Archive,
    start: str | datetime | None = None,
    end: str | datetime | None = None,
    *,
    target: Target | str | int,
    options: ReplayOptions | None = None,
    state: str | None = None,
    aws: Aws | None = None,
) -> Plan:
    """Plan to replay the window from `start` to `end`, which are as on the command line.

    `target` is a stream, or a number of shards to estimate for. `state` is a path or s3://bucket/key that holds the
    progress; if it exists, the plan continues from it. `aws` applies to `state`, and to a target given by name.
    """
    options = options or ReplayOptions()

    def open_source(window: Window | None) -> RecordSource:
        return select_archive_source(archive, window, options.record_filter)

    arguments = {_WINDOW_ARGUMENT: _format_window(start, end), "the archive": str(archive)}
    replay_input = ReplayInput(
        arguments, None if start is None else parse_window(start, end), open_source, is_stream=True
    )
    return plan_source_replay(replay_input, target=target, options=options, state=state, aws=aws)


@contextmanager
def plan_live_replay(
    stream: str,
    start: str | datetime | None = None,
    end: str | datetime | None = None,
    *,
    target: Target | str | int,
    options: ReplayOptions | None = None,
    state: str | None = None,
    aws: Aws | None = None,
    fan_out: bool = False,
) -> Iterator[Plan]:
    """Yield a plan that reads `stream` itself, and is valid inside the block. See `plan_replay` for the arguments."""
    options, aws = options or ReplayOptions(), aws or Aws()
    method = ReadMethod.FAN_OUT if fan_out else ReadMethod.POLL
    window = None if start is None else parse_window(start, end)
    with open_filtered_stream(
        aws, StreamIdentifier.parse(stream), window, options.record_filter, method=method
    ) as records:
        source = cast("LiveSource", records.source)

        def open_source(window: Window | None) -> RecordSource:
            return replace(records, source=replace(source, window=window or source.window))

        source_identity = f"{source.summary.arn}, created at {format_time(source.summary.created_at_ms)}"
        arguments = {_WINDOW_ARGUMENT: _format_window(start, end), "the source stream": source_identity}
        replay_input = ReplayInput(arguments, window, open_source, is_stream=True)
        yield plan_source_replay(replay_input, target=target, options=options, state=state, aws=aws)


def plan_source_replay(
    replay_input: ReplayInput,
    *,
    target: Target | str | int,
    options: ReplayOptions | None = None,
    state: str | None = None,
    aws: Aws | None = None,
) -> Plan:
    """Plan to replay any source. See `plan_replay` for the arguments."""
    options, aws = options or ReplayOptions(), aws or Aws()
    if options.transform:
        load_transform(options.transform)
    state_store = None if state is None else open_state_store(state, aws)
    loaded_state = state_store.load() if state_store else None
    description = describe_target(Target(target, aws) if isinstance(target, str) else target)
    if options.aggregate and not description.routes_by_partition_key:
        raise UsageError("The target has the AUTO strategy, under which the KCL discards aggregates. Omit --aggregate.")
    arguments = replay_input.arguments | _format_arguments(description, options)
    if loaded_state:
        _check_same_replay(loaded_state, arguments, replay_input.window, description, str(state_store))
    source = _open_clamped_source(replay_input, loaded_state, options)
    statistics = None if source.unfiltered.coverage.live else _measure_traffic(source, is_new=not loaded_state)
    if loaded_state:
        current_state = _upgrade_state(loaded_state, source, description)
    else:
        current_state = _create_state(source, statistics, description, options, arguments)
    return Plan(replay_input, source, description, options, statistics, current_state, loaded_state, state_store)


def _open_source(replay_input: ReplayInput, window: Window | None, options: ReplayOptions) -> ReplaySource:
    source = replay_input.open_source(window)
    return ReplaySource(source if isinstance(source, FilteredSource) else FilteredSource(source, options.record_filter))


def _open_clamped_source(
    replay_input: ReplayInput, loaded_state: ReplayState | None, options: ReplayOptions
) -> ReplaySource:
    """Open the source with its window ending by the time of the first plan, which precedes the replay's output."""
    source = _open_source(replay_input, Window(*loaded_state.window) if loaded_state else replay_input.window, options)
    if not replay_input.is_stream or (loaded_state and loaded_state.version > 1):
        return source
    window, coverage, now_ms = source.records.window, source.records.coverage, get_now_ms()
    if coverage.observed_at_ms and (coverage.live or abs(coverage.observed_at_ms - now_ms) > _MAX_CLOCK_DIFFERENCE_MS):
        now_ms = coverage.observed_at_ms
    if window.start_ms >= now_ms:
        raise UsageError(f"The window {window} is in the future: it is now {format_time(now_ms)}. Check its time zone.")
    return source if window.end_ms <= now_ms else _open_source(replay_input, Window(window.start_ms, now_ms), options)


def _measure_traffic(source: ReplaySource, *, is_new: bool) -> TrafficStatistics:
    """Return the statistics. Raise if a new replay has no records and none can appear."""
    selection, coverage = source.selection, source.unfiltered.coverage
    try:
        statistics = measure_traffic(source)
    except ColdStorageError:
        if selection:
            validation.check_objects_restored(selection)
        raise
    if statistics.record_count or not is_new or coverage.pending or coverage.stalled:
        return statistics
    if statistics.damage:
        raise DamageError(statistics.damage[0])
    message = f"The window {coverage.window} has no records" if selection else "The input has no records"
    message += " that match the filters." if source.is_filtered or coverage.excluded_legacy_chunk_count else "."
    details = source.records.statistics.list_warnings()
    if coverage.missing:
        details.append(f"It has a {coverage.missing[0]}.")
    if selection:
        details.append(selection.archive.describe_extent())
    raise VcrError(" ".join([message, *details]))


def _create_state(
    source: ReplaySource,
    statistics: TrafficStatistics | None,
    target: TargetDescription,
    options: ReplayOptions,
    arguments: dict[str, str],
) -> ReplayState:
    routing = RoutingPolicy(
        seed=uuid.uuid4().hex[:8],
        random_keys=options.random_keys,
        target_ignores_keys=not target.routes_by_partition_key,
    )
    keys_stay_in_shards = False
    if statistics and routing.uses_source_keys:
        single_shard_keys, multi_shard_keys = classify_explicit_hash_keys(statistics)
        routing = msgspec.structs.replace(
            routing, single_shard_keys=single_shard_keys, multi_shard_keys=multi_shard_keys
        )
        keys_stay_in_shards = not statistics.keyless_record_count and not statistics.keys.is_outside_shard.any()
    return ReplayState(
        arguments=arguments,
        window=(source.unfiltered.window.start_ms, source.unfiltered.window.end_ms),
        legacy_fingerprint=_compute_fingerprint(source.legacy_chunks),
        routing=routing,
        target_range_starts=tuple(sorted({0, *(truncate_hash_key(shard.hash_start) for shard in target.shards)})),
        target_created_at_ms=target.created_at_ms,
        keys_stay_in_shards=keys_stay_in_shards,
    )


def _upgrade_state(state: ReplayState, source: ReplaySource, target: TargetDescription) -> ReplayState:
    """Return the loaded `state` in the current version, for the current `source`."""
    if state.version == 1:
        # Version 1 clamped a key to the range of its own shard, and its finished replays sent nothing more.
        ownership_ranges = {
            shard.shard_id: get_hash_range(shard) if state.keys_stay_in_shards else FULL_HASH_RANGE
            for shard in source.shards
        }
        state = msgspec.structs.replace(
            state,
            version=STATE_VERSION,
            window=(source.unfiltered.window.start_ms, source.unfiltered.window.end_ms),
            target_created_at_ms=target.created_at_ms,
            ownership_ranges=ownership_ranges,
            is_complete=state.are_parts_finished,
        )
    state = msgspec.structs.replace(state, lease=None)
    return state if state.is_complete else _update_legacy_fingerprint(state, source.legacy_chunks)


def _update_legacy_fingerprint(state: ReplayState, legacy_chunks: Sequence[LegacyChunk]) -> ReplayState:
    if _compute_fingerprint(legacy_chunks[: state.legacy_fingerprint[0]]) != state.legacy_fingerprint:
        raise VcrError("The window's legacy chunks have changed since the replay began. Give --state a new file.")
    return msgspec.structs.replace(state, legacy_fingerprint=_compute_fingerprint(legacy_chunks))


def _compute_fingerprint(legacy_chunks: Sequence[LegacyChunk]) -> tuple[int, str]:
    keys = "\n".join(legacy.chunk.key for legacy in legacy_chunks)
    return len(legacy_chunks), hashlib.sha256(keys.encode()).hexdigest()[:16]


def _format_window(start: str | datetime | None, end: str | datetime | None) -> str:
    return f"{start or ''} {end or ''}".strip()


def _format_arguments(target: TargetDescription, options: ReplayOptions) -> dict[str, str]:
    """Return the arguments that determine what is sent and where, under the names that users know."""
    return {
        "the target stream": target.arn,
        **options.record_filter.to_arguments(),
        "--order": options.order,
        "--random-keys": "on" if options.random_keys else "",
        "--aggregate": "on" if options.aggregate else "",
        "--speed": f"{options.speed:g}x" if options.speed else "",
        "--transform": get_transform_name(options.transform) if options.transform else "",
    }


def _check_same_replay(
    state: ReplayState, arguments: dict[str, str], window: Window | None, target: TargetDescription, location: str
) -> None:
    changes = []
    for name in state.arguments | arguments:
        previous, current = state.arguments.get(name) or "not given", arguments.get(name) or "not given"
        if previous != current and not (name == _WINDOW_ARGUMENT and window == Window(*state.window)):
            changes.append(f"{name} was {previous} and is {current} now")
    if changes:
        raise UsageError(
            f"{location} belongs to a replay with other arguments: {'; '.join(changes)}. "
            "Repeat the first command to continue it, or give --state a new file to start again."
        )
    if state.target_created_at_ms not in {None, target.created_at_ms}:
        raise UsageError(
            f"The target stream was deleted and created again since {location} was saved, so it lacks the records "
            "that earlier runs sent. Give --state a new file to start again."
        )
