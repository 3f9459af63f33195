"""Predict how long a replay takes, which limit determines that, and which options would shorten it."""

import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from kinesis_vcr.kinesis.hashing import HashPrefixes, truncate_hash_key
from kinesis_vcr.kinesis.shards import SHARD_BYTES_PER_SECOND, SHARD_RECORDS_PER_SECOND, Shard, make_even_shards
from kinesis_vcr.replay.aggregates import RECORD_OVERHEAD_BYTES
from kinesis_vcr.replay.options import ReplayOptions
from kinesis_vcr.replay.rate_limiter import RATE_LIMIT_FRACTION
from kinesis_vcr.replay.read_scheduler import MAX_OPEN_SHARDS, ReadBudget
from kinesis_vcr.replay.routing import (
    FULL_HASH_RANGE,
    GENERATED_KEY_BYTES,
    HashRange,
    RoutingPolicy,
    compute_overlaps,
    find_key_indexes,
    find_range_indexes,
)
from kinesis_vcr.replay.shard_cursor import estimate_queue_bytes
from kinesis_vcr.replay.traffic_statistics import Counts, TrafficStatistics
from kinesis_vcr.runtime.formatting import format_seconds
from kinesis_vcr.runtime.workers import Workers
from kinesis_vcr.sources.source import SourceSize
from kinesis_vcr.sources.tasks import CostModel

Limit = Literal["records", "bytes", "key", "speed", "read_ahead", "cpu"]

_TURNAROUND_SECONDS = 0.001  # From a response to the next request.
_MAX_ADVISED_TIME_FRACTION = 0.8
_MAX_WORKER_UTILIZATION = 0.6  # Of one core. A busier worker falls behind the rate limits.
# Measured with `python -m benchmarks.replay cpu`.
_COST_MODEL = CostModel(seconds_per_record=4e-6, seconds_per_stored_byte=3e-9)


@dataclass(frozen=True)
class Estimate:
    chunks: int
    records: int
    bytes: int  # Of payloads.
    shards: int
    seconds: float
    limited_by: Limit
    limits: dict[Limit, float]  # The seconds that the replay would take under each limit alone.
    busiest_shard: str
    busiest_key: str | None
    busiest_key_records: int
    cpu_seconds: float
    workers: int
    sampled: bool
    advice: tuple[str, ...] = ()


@dataclass(frozen=True)
class ReplayModel:
    statistics: TrafficStatistics
    source_size: SourceSize
    routing: RoutingPolicy
    options: ReplayOptions
    shards: Sequence[Shard]  # The open target shards, by hash key.
    round_trip_seconds: float
    workers: Workers
    unsent_fraction: float = 1
    record_factor: float = 1  # The effect of a transform that `statistics` do not include.
    byte_factor: float = 1

    def estimate_with_advice(self) -> Estimate:
        estimate, model = self.estimate_replay(), self
        if self.workers.scheduler:  # Fixing the count saves a connection to the scheduler for each alternative.
            model = replace(self, workers=replace(self.workers, count=estimate.workers))
        return replace(estimate, advice=tuple(model._list_advice(estimate)))

    def estimate_replay(self) -> Estimate:
        statistics, record_fraction = self.statistics, self.unsent_fraction * self.record_factor
        record_seconds, byte_seconds = self._convert_to_seconds(self._compute_shard_loads())
        busiest_key, busiest_key_records = self._find_busiest_key()
        first_ms, last_ms = statistics.arrival_range_ms or (0, 0)
        limits: dict[Limit, float] = {
            "records": float(record_seconds.max()),
            "bytes": float(byte_seconds.max()),
            "key": max([busiest_key_records, *self._list_round_trip_counts()]) * self._key_seconds_per_record,
            "speed": (last_ms - first_ms) / 1000 / (self.options.speed or math.inf) * self.unsent_fraction,
            "read_ahead": max(self._estimate_read_ahead_seconds(), self._estimate_burst_seconds(busiest_key_records)),
        }
        work = replace(self.source_size, record_count=statistics.record_count, stored_bytes=statistics.payload_bytes)
        cpu_seconds = _COST_MODEL.estimate_cpu_seconds(work) * self.unsent_fraction
        worker_count = self._choose_worker_count(cpu_seconds, max(limits.values()))
        core_count = worker_count if self.workers.scheduler else min(worker_count, os.process_cpu_count() or 1)
        limits["cpu"] = cpu_seconds / core_count
        return Estimate(
            chunks=self.source_size.object_count,
            records=round(statistics.record_count * record_fraction),
            bytes=round(statistics.payload_bytes * self.unsent_fraction * self.byte_factor),
            shards=len(self.shards),
            seconds=max(limits.values()),
            limited_by=max(limits, key=limits.__getitem__),
            limits=limits,
            busiest_shard=self.shards[int(np.maximum(record_seconds, byte_seconds).argmax())].id,
            busiest_key=busiest_key,
            busiest_key_records=busiest_key_records,
            cpu_seconds=cpu_seconds,
            workers=worker_count,
            sampled=statistics.is_sampled,
        )

    @property
    def _range_starts(self) -> HashPrefixes:
        return np.array([truncate_hash_key(shard.hash_start) for shard in self.shards], np.uint64)

    @property
    def _key_seconds_per_record(self) -> float:
        if self.options.order != "key" or self.options.aggregate or not self.routing.uses_source_keys:
            return 0
        return self.round_trip_seconds + _TURNAROUND_SECONDS

    def _choose_worker_count(self, cpu_seconds: float, paced_seconds: float) -> int:
        count = self.workers.choose_task_count(cpu_seconds)
        if not self.workers.count and not self.workers.scheduler:
            needed_count = math.ceil(cpu_seconds / max(paced_seconds * _MAX_WORKER_UTILIZATION, 1))
            # One core is left for the kernel's network stack and for other processes.
            count = min(count, needed_count, (os.process_cpu_count() or 1) - 1)
        return max(min(count, len(self.shards)), 1)

    def _convert_to_seconds(self, loads: Counts) -> Counts:
        """Return the seconds that one shard needs for each of the record counts and byte counts in `loads`."""
        records_per_second = math.inf if self.options.aggregate else SHARD_RECORDS_PER_SECOND
        rates = np.array([[records_per_second], [SHARD_BYTES_PER_SECOND]]) * self.options.capacity * RATE_LIMIT_FRACTION
        seconds: Counts = loads * self.unsent_fraction * np.array([[self.record_factor], [self.byte_factor]]) / rates
        return seconds

    def _compute_shard_loads(self) -> Counts:
        """Return two rows: each target shard's record count, and its byte count."""
        statistics, keys, routing, starts = self.statistics, self.statistics.keys, self.routing, self._range_starts
        framing_bytes = RECORD_OVERHEAD_BYTES if self.options.aggregate else 0
        key_bytes = keys.aggregated_key_bytes if self.options.aggregate else keys.key_bytes
        if routing.random_keys:
            key_bytes = keys.record_counts * GENERATED_KEY_BYTES
        loads = np.array([keys.record_counts, keys.payload_bytes + key_bytes + keys.record_counts * framing_bytes])
        keyless_count = statistics.keyless_record_count
        keyless_overhead_bytes = framing_bytes + (0 if routing.target_ignores_keys else GENERATED_KEY_BYTES)
        uniform_load = np.array(
            [keyless_count, statistics.keyless_payload_bytes + keyless_count * keyless_overhead_bytes]
        )
        if not routing.uses_source_keys:
            return np.outer(uniform_load + loads.sum(axis=1), _compute_fractions(starts, FULL_HASH_RANGE))
        hash_prefixes = keys.hash_prefixes.copy()
        fixed_indexes = find_key_indexes(keys.keys, list(routing.single_shard_keys))
        fixed_prefixes = np.array(list(routing.single_shard_keys.values()), np.uint64)
        hash_prefixes[fixed_indexes >= 0] = fixed_prefixes[fixed_indexes[fixed_indexes >= 0]]
        is_spread = find_key_indexes(keys.keys, routing.multi_shard_keys) >= 0
        shard_indexes = find_range_indexes(starts, hash_prefixes)
        totals = np.array([np.bincount(shard_indexes, load * ~is_spread, len(starts)) for load in loads], float)
        spread_ranges = zip(keys.shard_starts[is_spread].tolist(), keys.shard_ends[is_spread].tolist(), strict=True)
        for start, end in set(spread_ranges):
            in_range = is_spread & (keys.shard_starts == start) & (keys.shard_ends == end)
            totals += np.outer(loads[:, in_range].sum(axis=1), _compute_fractions(starts, (start, end)))
        totals += np.outer(uniform_load, _compute_fractions(starts, FULL_HASH_RANGE))
        return totals

    def _find_busiest_key(self) -> tuple[str | None, int]:
        keys = self.statistics.keys
        is_ordered = find_key_indexes(keys.keys, self.routing.multi_shard_keys) < 0
        if not self.routing.uses_source_keys or not is_ordered.any():
            return None, 0
        _, first_rows, key_indexes = np.unique(keys.hash_prefixes, return_index=True, return_inverse=True)
        record_counts = np.bincount(key_indexes, keys.own_record_counts * is_ordered)
        busiest_key = keys.keys[first_rows[record_counts.argmax()]].as_py()
        return busiest_key, round(record_counts.max() * self.unsent_fraction * self.record_factor)

    def _list_round_trip_counts(self) -> list[float]:
        """Return for each source shard the round trips that its frequent keys need within the read-ahead."""
        fraction = 0 if self.routing.multi_shard_keys else self.unsent_fraction * self.record_factor
        return [load.round_trip_count * fraction for load in self.statistics.shard_loads]

    def _estimate_burst_seconds(self, busiest_key_records: int) -> float:
        """Return the time for keys that are frequent one after another, each at the limits of its target shard."""
        seconds = 0.0
        for load, count in zip(self.statistics.shard_loads, self._list_round_trip_counts(), strict=True):
            if self.routing.uses_source_keys and count > busiest_key_records + 1:
                burst_load = np.array([[load.record_count], [load.payload_bytes]]) / load.record_count
                seconds = max(seconds, float(self._convert_to_seconds(burst_load * load.round_trip_count).max()))
        return seconds

    def _estimate_read_ahead_seconds(self) -> float:
        """Return the time for all source shards, given that the memory budget admits only some of them at once."""
        loads, budget = self.statistics.shard_loads, ReadBudget()
        if len(loads) <= budget.max_queued_bytes // budget.get_range_bytes(len(loads)) or self.options.speed:
            return 0
        totals = np.array([[load.record_count for load in loads], [load.payload_bytes for load in loads]])
        # A source shard alone can use the limits of all the target shards that its keys reach.
        hash_ranges = [load.hash_range if self.routing.uses_source_keys else FULL_HASH_RANGE for load in loads]
        starts = self._range_starts
        busiest_fractions = np.array([_compute_fractions(starts, hash_range).max() for hash_range in hash_ranges])
        seconds = self._convert_to_seconds(totals * busiest_fractions).max(axis=0)
        seconds = np.maximum(seconds, np.array(self._list_round_trip_counts()) * self._key_seconds_per_record)
        shard_bytes = totals[0] * estimate_queue_bytes((totals[1] / totals[0]).astype(np.int64))
        range_bytes = budget.get_range_bytes(len(loads))
        # A range drains steadily, so on average half of it is queued, above the quota if the shard has more ranges.
        queued_bytes = np.minimum(shard_bytes, range_bytes + 2 * budget.get_quota_bytes(len(loads))) / 2
        memory_seconds = (seconds * queued_bytes).sum() / budget.max_queued_bytes
        return float(max(memory_seconds, seconds[shard_bytes > range_bytes].sum() / MAX_OPEN_SHARDS))

    def _list_advice(self, estimate: Estimate) -> list[str]:
        options, alternatives = self.options, {}
        if not self.routing.target_ignores_keys:
            alternatives["--aggregate"] = replace(self, options=replace(options, aggregate=True))
        alternatives |= {
            "--order eventual": replace(self, options=replace(options, ordered="eventual")),
            "--order none": replace(self, options=replace(options, ordered=False)),
            "--capacity 100%": replace(self, options=replace(options, capacity=1)),
            "no --speed": replace(self, options=replace(options, speed=None)),
        }
        alternatives = {name: model for name, model in alternatives.items() if model.options != options}
        shard_count = 2 * len(self.shards)
        alternatives[f"more shards ({shard_count:,})"] = replace(self, shards=make_even_shards(shard_count))
        advice = []
        for name, model in alternatives.items():
            if (seconds := model.estimate_replay().seconds) < estimate.seconds * _MAX_ADVISED_TIME_FRACTION:
                advice.append(f"With {name} it would take {format_seconds(seconds)}.")
        paced_seconds = max(seconds for limit, seconds in estimate.limits.items() if limit != "cpu")
        if estimate.limited_by == "cpu" and estimate.seconds > 1:
            core_count = math.ceil(estimate.cpu_seconds / max(paced_seconds, 1))
            advice.append(f"The target's full rate needs about {core_count} cores: see --workers and --scheduler.")
        return advice


def _compute_fractions(range_starts: HashPrefixes, hash_range: HashRange) -> Counts:
    """Return the fraction of `hash_range` that lies in each of the ranges that begin at `range_starts`."""
    overlaps = compute_overlaps(range_starts, hash_range)
    fractions: Counts = overlaps / max(overlaps.sum(), 1)
    return fractions
