"""The HTML page of --chart: a pie of the shares, and each schema's share over time."""

from collections import Counter

from kinesis_vcr.analysis.report import render_page
from kinesis_vcr.analysis.schemas.result import SchemaReport
from kinesis_vcr.analysis.schemas.timeline import Timeline
from kinesis_vcr.model.coverage import Coverage
from kinesis_vcr.model.timestamps import DAY_MS
from kinesis_vcr.runtime.formatting import format_count

_COLOUR_COUNT = 10  # in chart.css; further schemas are drawn as one series
_MAX_ROW_COUNT = 200


def render_chart(report: SchemaReport, timeline: Timeline) -> str:
    table, coverage = report.values, report.coverage

    def list_counts(count_by_interval: Counter[int]) -> list[int]:
        return [count_by_interval[interval] for interval in timeline.intervals]

    framed_counts = timeline.counts[None]
    if table.unframed_count:
        framed_counts = Counter()
        for schema in table.schemas:
            framed_counts.update(timeline.counts[schema.header])
    data = {
        "startMs": timeline.intervals.start * timeline.interval_ms,
        "intervalMs": timeline.interval_ms,
        "colourCount": _COLOUR_COUNT,
        "all": {"records": table.framed_count, "counts": list_counts(framed_counts)},
        "schemas": [
            {"id": schema.id, "records": schema.record_count, "counts": list_counts(timeline.counts[schema.header])}
            for schema in table.schemas[:_MAX_ROW_COUNT]
        ],
    }
    if isinstance(coverage, Coverage):
        source, subtitle = coverage.stream, str(coverage.window)
    elif coverage.window:
        bounds = coverage.format_bounds()
        source, subtitle = coverage.topic, f"Kafka topic, {bounds['start'] or 'start'} to {bounds['end'] or 'end'}"
    else:
        source, subtitle = coverage.topic, f"Kafka topic, group {coverage.group}"
    return render_page(
        "kinesis_vcr.analysis.schemas",
        "chart.html",
        data=data,
        caveats=report.caveats,
        table=table,
        key_table=report.keys,
        max_row_count=_MAX_ROW_COUNT,
        source=source,
        subtitle=subtitle,
        interval=_format_interval(timeline.interval_ms),
    )


def _format_interval(interval_ms: int) -> str:
    units = (DAY_MS, "day"), (3_600_000, "hour"), (60_000, "minute"), (1000, "second")
    return next(format_count(interval_ms // unit_ms, name) for unit_ms, name in units if interval_ms % unit_ms == 0)
