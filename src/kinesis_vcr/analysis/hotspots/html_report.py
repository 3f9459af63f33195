"""Render a `HotspotReport` as one HTML page."""

from math import ceil

import numpy as np

from kinesis_vcr.analysis.hotspots.classification import ShardReport
from kinesis_vcr.analysis.hotspots.limits import LIMIT_LOAD, LOAD_PER_BYTE, LOAD_PER_RECORD, format_percent
from kinesis_vcr.analysis.hotspots.result import HotspotReport
from kinesis_vcr.analysis.report import render_page
from kinesis_vcr.kinesis.shards import SHARD_BYTES_PER_SECOND, SHARD_RECORDS_PER_SECOND

_MAX_HEAT_MAP_COLUMNS = 360
_MAX_HEAT_MAP_CELLS = 100_000
_MAX_SHARDS_IN_SUMMARY = 3  # the other hot shards have their recommendations beside their charts


def render_html_report(report: HotspotReport) -> str:
    axis = report.axis
    column_count = max(min(_MAX_HEAT_MAP_CELLS // max(len(report.shards), 1), _MAX_HEAT_MAP_COLUMNS), 1)
    stride = max(ceil(axis.point_count / column_count), 1)
    data = {
        "start": axis.first_second * 1000,
        "step": axis.step_seconds,
        "points": axis.point_count,
        "limits": {"records": SHARD_RECORDS_PER_SECOND, "bytes": SHARD_BYTES_PER_SECOND},
        "heatStride": stride,
        "heat": [
            {"id": shard.shard_id, "use": _compute_heat_map_row(shard, stride)}
            for shard in sorted(report.shards, key=lambda shard: shard.shard_id)
        ],
        "shards": [_serialize_charts(shard) for shard in report.shown_shards],
    }
    summary_shards = report.hot_shards[: min(_MAX_SHARDS_IN_SUMMARY, len(report.shown_shards))]
    return render_page(
        "kinesis_vcr.analysis.hotspots",
        "hotspots.html",
        report=report,
        data=data,
        caveats=report.coverage.list_caveats(),
        summary_shard_ids=[shard.shard_id for shard in summary_shards],
        percent=format_percent,
    )


def _compute_heat_map_row(shard: ShardReport, stride: int) -> list[int]:
    """Return the peak utilization of every `stride` points in percent, rounded down, but at least 1 for any load."""
    record_loads = shard.load.record_curve * np.int64(LOAD_PER_RECORD)
    loads = np.maximum(record_loads, shard.load.byte_curve * np.int64(LOAD_PER_BYTE))
    peaks = np.maximum.reduceat(loads, np.arange(0, len(loads), stride))
    row: list[int] = np.maximum(peaks * 100 // LIMIT_LOAD, peaks > 0).tolist()
    return row


def _serialize_charts(shard: ShardReport) -> dict[str, object]:
    key_lists = {
        "keys_by_records": shard.top_keys.by_records,
        "keys_by_bytes": shard.top_keys.by_bytes,
        "hot_keys_by_records": shard.top_keys.hot_by_records,
        "hot_keys_by_bytes": shard.top_keys.hot_by_bytes,
    }
    # A key can be long and is in several lists, so the lists hold indexes into `names`.
    distinct_keys = dict.fromkeys(count.key for counts in key_lists.values() for count in counts)
    key_indexes = {key: index for index, key in enumerate(distinct_keys)}
    document: dict[str, object] = {
        "records": shard.load.record_curve.tolist(),
        "bytes": shard.load.byte_curve.tolist(),
        "names": list(distinct_keys),
    }
    for name, counts in key_lists.items():
        document[name] = [(key_indexes[count.key], count.records, count.bytes) for count in counts]
    return document
