"""Find the hot shards and keys of a window, in an archive or in a live stream."""

from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial, reduce

from kinesis_vcr.analysis.hotspots import tasks
from kinesis_vcr.analysis.hotspots.classification import ChartAxis, ShardReport
from kinesis_vcr.analysis.hotspots.reshard_simulation import Simulation, simulate_reshard, split_by_time
from kinesis_vcr.analysis.hotspots.result import HotspotReport, LegacyTotals
from kinesis_vcr.analysis.hotspots.shard_traffic import ArchivedTraffic, ShardInfo, SpilledTraffic, Traffic
from kinesis_vcr.analysis.spill import SpillFile
from kinesis_vcr.archive.selection import Selection
from kinesis_vcr.model.coverage import Coverage
from kinesis_vcr.model.findings import Finding
from kinesis_vcr.runtime.workers import Workers
from kinesis_vcr.sources.archive import ArchiveSource
from kinesis_vcr.sources.source import RecordSource
from kinesis_vcr.sources.tasks import CostModel, run_tasks
lazy from kinesis_vcr.sources.live_source import LiveSource

_MAX_POINTS_PER_CHART = 3600
_MAX_POINTS_PER_REPORT = 144_000  # keeps the HTML report under 3 MB
_LEGACY_COST_MODEL = CostModel(seconds_per_record=0, seconds_per_stored_byte=1e-8)


@dataclass(frozen=True, kw_only=True)
class HotspotOptions:
    top: int = 10  # the number of shards to show; 0 for all
    limit: int = 10  # the number of keys in each list
    cms: bool = False  # count keys with a count-min sketch
    what_if: Sequence[int] = ()  # shard counts to simulate


def find_hotspots(
    source: Selection | LiveSource,
    options: HotspotOptions | None = None,
    *,
    workers: Workers | None = None,
    on_progress: tasks.ProgressCallback = lambda _: None,
) -> HotspotReport:
    """Analyze `source`. For an archive, `on_progress` receives the number of records counted since its last call."""
    options = options or HotspotOptions()
    if isinstance(source, Selection):
        return _analyze_archive(source, options, workers or Workers(1), on_progress)
    return _analyze_stream(source, options)


def _analyze_archive(
    selection: Selection, options: HotspotOptions, workers: Workers, on_progress: tasks.ProgressCallback
) -> HotspotReport:
    traffic = ArchivedTraffic(selection)
    legacy_totals = LegacyTotals()
    legacy_source = ArchiveSource(selection.replace_legacy_chunks(selection.legacy_chunks))
    for _, (totals, damage) in run_tasks(_sum_legacy_chunks, legacy_source, workers, _LEGACY_COST_MODEL):
        legacy_totals = legacy_totals.merge(totals)
        traffic.damage.update(damage)

    settings = _choose_settings(options, traffic)
    workers = tasks.COST_MODEL.choose_workers(ArchiveSource(selection).size, workers)
    # The top keys of a sketch depend on the order of its input, so its shards are not sliced.
    task_list = tasks.plan_tasks(selection, workers.count or 1, may_slice=not options.cms)
    results = _run_tasks(settings, task_list, workers, on_progress)
    shards = list(tasks.merge_results(settings, traffic, zip(task_list, results, strict=True)))
    coverage = selection.coverage.with_failures(sorted(traffic.damage, key=str))
    return replace(_build_report(coverage, options, settings, shards, traffic, workers), legacy_totals=legacy_totals)


def _analyze_stream(source: LiveSource, options: HotspotOptions) -> HotspotReport:
    summary = source.summary
    shard_infos = {
        shard.id: ShardInfo(
            shard.id, (shard.hash_start, shard.hash_end), shard.is_open, summary.routes_by_partition_key, summary.arn
        )
        for shard in source.lineage
        if not source.shard_ids or shard.id in source.shard_ids
    }
    failures: list[Finding] = []
    with closing(SpillFile()) as spill_file:
        traffic = SpilledTraffic(shard_infos, source.window, spill_file)
        for batch in source.read_batches(on_damage=failures.append):
            traffic.add_batch(batch)
        settings = _choose_settings(options, traffic)
        shards = list(tasks.analyze_shards(settings, traffic, lambda _: None))
        coverage = source.coverage.with_failures(sorted(failures, key=str))
        report = _build_report(coverage, options, settings, shards, traffic, Workers(1))
    return replace(report, is_on_demand=summary.on_demand)


def _run_tasks(
    settings: tasks.ReportSettings, task_list: list[tasks.Task], workers: Workers, on_progress: tasks.ProgressCallback
) -> Iterator[tasks.TaskResult]:
    if workers.count == 1 and not workers.scheduler:
        yield from (tasks.run_task(settings, task, on_progress) for task in task_list)
        return
    for result in workers.map(partial(tasks.run_task, settings), task_list):
        on_progress(result.user_record_count)
        yield result


def _sum_legacy_chunks(source: RecordSource) -> tuple[LegacyTotals, list[Finding]]:
    totals = LegacyTotals(chunk_count=source.size.object_count)
    damage: list[Finding] = []
    for batch in source.read_batches(["payload_size"], on_damage=damage.append):
        sizes = batch.rows["payload_size"].to_numpy()
        totals = totals.merge(LegacyTotals(0, len(sizes), int(sizes.sum()), int(sizes.max())))
    return totals, damage


def _choose_settings(options: HotspotOptions, traffic: Traffic) -> tasks.ReportSettings:
    shard_count = max(len(traffic.shards), 1)
    chart_count = min(options.top or shard_count, shard_count)
    point_count = max(min(_MAX_POINTS_PER_REPORT // chart_count, _MAX_POINTS_PER_CHART), 1)
    extent = traffic.extent
    axis = ChartAxis.from_window(extent, point_count) if extent else ChartAxis(0, 1, 0)
    return tasks.ReportSettings(axis, options.limit, options.cms)


def _build_report(
    coverage: Coverage,
    options: HotspotOptions,
    settings: tasks.ReportSettings,
    shards: list[ShardReport],
    traffic: Traffic,
    workers: Workers,
) -> HotspotReport:
    simulation = None
    if options.what_if and shards and all(shard.info.routes_by_partition_key for shard in shards):
        slices = list(split_by_time(traffic, options.what_if, workers.count or 1))
        simulation = reduce(Simulation.merge, workers.map(partial(simulate_reshard, options.what_if), slices))
    shards.sort(key=lambda shard: (-shard.load.peak.utilization, -shard.load.hot_second_count, shard.shard_id))
    return HotspotReport(
        coverage=coverage,
        shards=shards,
        shown_shard_count=options.top,
        axis=settings.axis,
        has_estimated_key_counts=options.cms,
        was_simulation_requested=bool(options.what_if),
        simulation=simulation,
    )
