"""Summarize a shard's profile, and decide its verdict."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kinesis_vcr.analysis.hotspots.grouping import Ints, find_run_starts, get_run_lengths
from kinesis_vcr.analysis.hotspots.key_counters import KeyTotals
from kinesis_vcr.analysis.hotspots.limits import LOAD_PER_BYTE, LOAD_PER_RECORD, Throughput
from kinesis_vcr.analysis.hotspots.shard_profile import HotSecondTotals, LoadSeries, ShardProfile
from kinesis_vcr.analysis.hotspots.shard_traffic import ShardInfo, Traffic
from kinesis_vcr.analysis.hotspots.split_optimizer import Split
from kinesis_vcr.model.window import Window

MAX_DOMINANT_KEYS = 5
_MIN_DOMINANT_SHARE = 0.1
_MAX_OUT_OF_RANGE_SHARE = 0.01
_MAX_HOT_PERIODS = 100


class Verdict(StrEnum):
    OK = "ok"
    HOT_SHARD = "hot-shard"
    HOT_KEY = "hot-key"


class ChartAxis(NamedTuple):
    """The time axis of the report's charts."""

    first_second: int
    step_seconds: int
    point_count: int

    @classmethod
    def from_window(cls, window: Window, max_point_count: int) -> ChartAxis:
        first_second, last_second = window.start_ms // 1000, (window.end_ms - 1) // 1000
        step_seconds = (last_second - first_second) // max_point_count + 1
        return cls(first_second, step_seconds, (last_second - first_second) // step_seconds + 1)

    def sample_maxima(self, seconds: Ints, values: Ints) -> NDArray[np.uint32]:
        """Return the maximum of `values` at each point, so that a burst of one second always shows."""
        maxima = np.zeros(self.point_count, np.int64)
        np.maximum.at(maxima, (seconds - self.first_second) // self.step_seconds, values)
        return maxima.astype(np.uint32)


@dataclass(frozen=True)
class LoadSummary:
    """A shard's load in Kinesis records, and in bytes of payloads and keys."""

    record_count: int
    byte_count: int
    peak: Throughput
    peak_at_ms: int  # the second with the highest utilization
    busiest_minute: Throughput  # the one-minute average that CloudWatch shows
    active_second_count: int
    hot_second_count: int
    hot_window: Window | None  # from the first hot second through the last
    hot_periods: list[Window]  # the first _MAX_HOT_PERIODS runs of hot seconds
    hot_period_count: int
    record_curve: NDArray[np.uint32]
    byte_curve: NDArray[np.uint32]

    @classmethod
    def from_series(cls, series: LoadSeries, axis: ChartAxis) -> LoadSummary:
        records, sizes = series.record_loads // LOAD_PER_RECORD, series.byte_loads // LOAD_PER_BYTE
        hot_seconds = series.seconds[series.is_hot]
        period_starts = find_run_starts(hot_seconds - np.arange(len(hot_seconds)))
        period_lengths = get_run_lengths(period_starts, len(hot_seconds))
        periods = zip(hot_seconds[period_starts[:_MAX_HOT_PERIODS]].tolist(), period_lengths.tolist(), strict=False)
        minute_starts = find_run_starts(series.seconds // 60)
        minute_records, minute_bytes = np.add.reduceat(records, minute_starts), np.add.reduceat(sizes, minute_starts)
        hot_window = None
        if len(hot_seconds):
            hot_window = Window(int(hot_seconds[0]) * 1000, int(hot_seconds[-1] + 1) * 1000)
        return cls(
            record_count=int(records.sum()),
            byte_count=int(sizes.sum()),
            peak=Throughput(int(records.max()), int(sizes.max())),
            peak_at_ms=int(series.seconds[np.maximum(series.record_loads, series.byte_loads).argmax()]) * 1000,
            busiest_minute=Throughput(round(minute_records.max() / 60), round(minute_bytes.max() / 60)),
            active_second_count=len(series.seconds),
            hot_second_count=len(hot_seconds),
            hot_window=hot_window,
            hot_periods=[Window(first * 1000, (first + length) * 1000) for first, length in periods],
            hot_period_count=len(period_starts),
            record_curve=axis.sample_maxima(series.seconds, records),
            byte_curve=axis.sample_maxima(series.seconds, sizes),
        )


class KeyCount(NamedTuple):
    key: str
    records: int
    bytes: int


class KeyShare(NamedTuple):
    key: str
    share: float  # of the load in the hot seconds


class TopKeys(NamedTuple):
    by_load: list[KeyCount]  # ranked by the higher of the key's loads on the two limits
    by_records: list[KeyCount]
    by_bytes: list[KeyCount]
    hot_by_records: list[KeyCount]  # counted within the hot seconds
    hot_by_bytes: list[KeyCount]

    @classmethod
    def from_totals(cls, key_totals: list[KeyTotals], key_count: int) -> TopKeys:
        def rank_keys(counts: list[KeyCount], get_weight: Callable[[KeyCount], int]) -> list[KeyCount]:
            return sorted(counts, key=lambda count: (-get_weight(count), count.key))[:key_count]

        overall = [KeyCount(totals.key, totals.records, totals.bytes) for totals in key_totals]
        hot = [
            KeyCount(totals.key, totals.hot_records, totals.hot_bytes) for totals in key_totals if totals.hot_records
        ]
        return cls(
            rank_keys(overall, lambda count: max(count.records * LOAD_PER_RECORD, count.bytes * LOAD_PER_BYTE)),
            rank_keys(overall, lambda count: count.records),
            rank_keys(overall, lambda count: count.bytes),
            rank_keys(hot, lambda count: count.records),
            rank_keys(hot, lambda count: count.bytes),
        )


@dataclass(frozen=True)
class ShardReport:
    info: ShardInfo
    verdict: Verdict
    load: LoadSummary
    user_record_count: int
    hot_totals: HotSecondTotals
    top_keys: TopKeys
    dominant_keys: list[KeyShare]
    has_out_of_range_keys: bool  # in the hot seconds, so something other than the key routed records here
    best_split: Split | None  # for a hot shard whose records were routed by their keys
    even_split: Split | None

    @property
    def shard_id(self) -> str:
        return self.info.shard_id


def build_shard_report(
    profile: ShardProfile, key_totals: list[KeyTotals], traffic: Traffic, axis: ChartAxis, key_count: int
) -> ShardReport:
    """Classify the shard of `profile`. `traffic` is read again only to optimize the split of a hot shard."""
    shard, hot_totals = profile.shard, profile.hot_totals
    verdict = _classify_shard(hot_totals, shard)
    has_out_of_range_keys = hot_totals.out_of_range_load > _MAX_OUT_OF_RANGE_SHARE * hot_totals.load
    first_prefix, last_prefix = shard.hash_prefix_range
    is_predictable = shard.routes_by_partition_key and shard.hash_range and not has_out_of_range_keys
    best_split = even_split = None
    if verdict is Verdict.HOT_SHARD and is_predictable and first_prefix < last_prefix:
        split_profile = profile.read_split_profile(traffic)
        best_split = split_profile.find_best_split(first_prefix, last_prefix)
        even_split = split_profile.evaluate_split((first_prefix + last_prefix + 1) // 2)
    return ShardReport(
        info=shard,
        verdict=verdict,
        load=LoadSummary.from_series(LoadSeries.concat(profile.block_series), axis),
        user_record_count=profile.user_record_count,
        hot_totals=hot_totals,
        top_keys=TopKeys.from_totals(key_totals, key_count),
        dominant_keys=_find_dominant_keys(key_totals, hot_totals, verdict) if shard.routes_by_partition_key else [],
        has_out_of_range_keys=has_out_of_range_keys,
        best_split=best_split,
        even_split=even_split,
    )


def _classify_shard(hot_totals: HotSecondTotals, shard: ShardInfo) -> Verdict:
    """The top key is chosen per second, since a split cannot help either when a different key fills each second."""
    if not hot_totals.load:
        return Verdict.OK
    if shard.routes_by_partition_key and 2 * hot_totals.top_key_load > hot_totals.load:
        return Verdict.HOT_KEY
    return Verdict.HOT_SHARD


def _find_dominant_keys(key_totals: list[KeyTotals], hot_totals: HotSecondTotals, verdict: Verdict) -> list[KeyShare]:
    """Return the few keys that have over half of the hot load together, or that each dominate some hot seconds."""
    ranked = sorted(key_totals, key=lambda totals: (-totals.hot_load, totals.key))[:MAX_DOMINANT_KEYS]
    candidates = [KeyShare(totals.key, totals.hot_load / hot_totals.load) for totals in ranked if totals.hot_load]
    large_keys = [candidate for candidate in candidates if candidate.share >= _MIN_DOMINANT_SHARE]
    if sum(key.share for key in large_keys) > 0.5:
        return large_keys
    if verdict is Verdict.HOT_KEY:
        return [candidate for candidate in candidates if candidate.share >= candidates[0].share / 2]
    return []
