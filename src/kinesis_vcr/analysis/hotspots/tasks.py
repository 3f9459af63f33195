"""Split the analysis of an archive into independent tasks, and merge their results.

A task is usually some whole shards, whose key totals never leave the worker. A shard that is too large for one worker
is sliced at second boundaries, and each slice returns its profile and its key totals.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import groupby, pairwise
from math import ceil
from typing import NamedTuple

from kinesis_vcr.analysis.hotspots.blocks import iter_blocks_by_shard
from kinesis_vcr.analysis.hotspots.classification import MAX_DOMINANT_KEYS, ChartAxis, ShardReport, build_shard_report
from kinesis_vcr.analysis.hotspots.key_counters import ExactKeyCounter, SketchKeyCounter
from kinesis_vcr.analysis.hotspots.shard_profile import ShardProfile
from kinesis_vcr.analysis.hotspots.shard_traffic import ArchivedTraffic, Traffic
from kinesis_vcr.analysis.spill import deserialize_table, serialize_table
from kinesis_vcr.archive.selection import Selection, ShardChunks
from kinesis_vcr.model.findings import Finding
from kinesis_vcr.model.window import Window
from kinesis_vcr.sources.archive import ArchiveSource
from kinesis_vcr.sources.tasks import CostModel

COST_MODEL = CostModel(seconds_per_record=2e-7)

_MAX_RECORDS_PER_SLICE = 1_000_000  # bounds the key totals that a worker returns
_TASKS_PER_WORKER = 4  # so that no worker idles long at the end
_MAX_IMBALANCE = 1.2  # a shard is sliced when its cost exceeds a worker's share by this factor

ProgressCallback = Callable[[int], None]


@dataclass(frozen=True)
class ReportSettings:
    axis: ChartAxis
    key_count: int
    use_sketch: bool

    def create_key_counter(self) -> ExactKeyCounter | SketchKeyCounter:
        top_count = max(self.key_count, MAX_DOMINANT_KEYS)
        return SketchKeyCounter(top_count) if self.use_sketch else ExactKeyCounter(top_count)


class Task(NamedTuple):
    traffic: ArchivedTraffic
    sliced_shard_id: str | None = None


@dataclass
class TaskResult:
    damage: set[Finding]
    reports: list[ShardReport] = field(default_factory=list)  # of whole shards
    profiles: list[ShardProfile] = field(default_factory=list)  # of a slice
    serialized_key_totals: list[bytes] = field(default_factory=list)  # of a slice

    @property
    def user_record_count(self) -> int:
        in_reports = sum(report.user_record_count for report in self.reports)
        return in_reports + sum(profile.user_record_count for profile in self.profiles)


def plan_tasks(selection: Selection, worker_count: int, *, may_slice: bool) -> list[Task]:
    if worker_count == 1:
        return [Task(ArchivedTraffic(selection))]
    costs = [
        COST_MODEL.estimate_cpu_seconds(ArchiveSource(selection.replace_shards([shard])).size)
        for shard in selection.shards
    ]
    cost_per_worker = sum(costs) / worker_count
    slice_tasks: list[Task] = []
    groups: dict[int, list[ShardChunks]] = {}
    grouped_cost = 0.0
    for shard, cost in zip(selection.shards, costs, strict=True):
        if may_slice and cost > _MAX_IMBALANCE * cost_per_worker:
            slice_tasks += _slice_shard(selection.replace_shards([shard]), ceil(cost / cost_per_worker))
        else:
            groups.setdefault(int(grouped_cost / cost_per_worker * _TASKS_PER_WORKER), []).append(shard)
            grouped_cost += cost
    return slice_tasks + [Task(ArchivedTraffic(selection.replace_shards(shards))) for shards in groups.values()]


def _slice_shard(selection: Selection, min_slice_count: int) -> list[Task]:
    parts = selection.split(max(min_slice_count, selection.listed_record_count // _MAX_RECORDS_PER_SLICE))
    starts_ms = {part.shards[0].chunks[0].descriptor.min_arrival_ms // 1000 * 1000 for part in parts[1:]}
    window = selection.window
    bounds_ms = [window.start_ms, *sorted(t for t in starts_ms if window.start_ms < t < window.end_ms), window.end_ms]
    sliced_shard_id = selection.shards[0].shard_id if len(bounds_ms) > 2 else None
    return [Task(ArchivedTraffic(selection).select(Window(*ends)), sliced_shard_id) for ends in pairwise(bounds_ms)]


def analyze_shards(settings: ReportSettings, traffic: Traffic, on_progress: ProgressCallback) -> Iterator[ShardReport]:
    shards = traffic.shards
    for shard_id, blocks in iter_blocks_by_shard(traffic.read_rows()):
        profile, counter = ShardProfile(shards[shard_id]), settings.create_key_counter()
        for block in blocks:
            on_progress(block.record_count)
            key_totals = profile.add_block(block)
            del block  # free each before the next large allocation
            counter.add_totals(key_totals)
            del key_totals
        yield build_shard_report(profile, counter.find_top_keys(), traffic, settings.axis, settings.key_count)


def run_task(settings: ReportSettings, task: Task, on_progress: ProgressCallback = lambda _: None) -> TaskResult:
    result = TaskResult(task.traffic.damage)
    if not task.sliced_shard_id:
        result.reports += analyze_shards(settings, task.traffic, on_progress)
        return result
    for shard_id, blocks in iter_blocks_by_shard(task.traffic.read_rows()):
        profile = ShardProfile(task.traffic.shards[shard_id])
        result.serialized_key_totals += [serialize_table(profile.add_block(block)) for block in blocks]
        result.profiles.append(profile)
    return result


def merge_results(
    settings: ReportSettings, traffic: ArchivedTraffic, results: Iterable[tuple[Task, TaskResult]]
) -> Iterator[ShardReport]:
    """Merge `results`, which are in the order of `plan_tasks`, and add their damage to `traffic.damage`."""
    for sliced_shard_id, group in groupby(results, lambda pair: pair[0].sliced_shard_id):
        profile = ShardProfile(traffic.shards[sliced_shard_id]) if sliced_shard_id else None
        counter = settings.create_key_counter()
        for _, result in group:
            traffic.damage.update(result.damage)
            yield from result.reports
            while profile and result.profiles:
                profile.extend(result.profiles.pop())
            while result.serialized_key_totals:
                counter.add_totals(deserialize_table(result.serialized_key_totals.pop()))
        if profile and profile.block_series:
            yield build_shard_report(profile, counter.find_top_keys(), traffic, settings.axis, settings.key_count)
