"""The output of `verify --against-stream`."""

import json
from collections.abc import Iterator

import click

from kinesis_vcr.analysis.stream_comparison import StreamComparison
from kinesis_vcr.model.batch import get_arrival_times_ms
from kinesis_vcr.model.timestamps import format_time
from kinesis_vcr.runtime.formatting import format_count


def serialize_comparison(comparison: StreamComparison) -> dict[str, object]:
    return {
        "window": {"start": format_time(comparison.window.start_ms), "end": format_time(comparison.window.end_ms)},
        "records": comparison.record_count,
        "missing_records": comparison.missing_count,
        "missing": list(_iter_missing_records(comparison)),
    }


def print_comparison(comparison: StreamComparison) -> None:
    for record in _iter_missing_records(comparison):
        click.echo(f"missing record: {json.dumps(record)}")
    click.echo(
        f"Compared {format_count(comparison.record_count, 'record')} of the stream, from {comparison.window}: "
        f"the archive lacks {comparison.missing_count:,}."
    )


def _iter_missing_records(comparison: StreamComparison) -> Iterator[dict[str, object]]:
    for batch in comparison.missing:
        for offset in range(0, len(batch.rows), 10_000):
            rows = batch.rows.slice(offset, 10_000)
            columns = rows.select(["sequence_number", "sub_sequence_number", "partition_key"])
            for row, time_ms in zip(columns.to_pylist(), get_arrival_times_ms(rows).tolist(), strict=True):
                yield {"shard_id": batch.shard_id, **row, "arrival_time": format_time(time_ms)}
