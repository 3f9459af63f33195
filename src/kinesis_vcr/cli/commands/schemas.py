"""`kinesis-vcr schemas`."""

from typing import Any

import click

from kinesis_vcr.cli import live_options, options, schema_options
from kinesis_vcr.cli.entry_point import EXIT_PROBLEM_FOUND
from kinesis_vcr.cli.render.output import log_window
lazy from kinesis_vcr.analysis.schemas.count import count_schemas
lazy from kinesis_vcr.archive.selection import select
lazy from kinesis_vcr.cli.render.schemas import emit_report
lazy from kinesis_vcr.model.window import parse_window
lazy from kinesis_vcr.runtime.logs import show_progress
lazy from kinesis_vcr.runtime.workers import Workers
lazy from kinesis_vcr.sources.live_source import ReadMethod


@click.command(epilog=options.WINDOW_HELP)
@options.add_window_arguments
@click.option("--store", is_flag=True, help="Write JSON from each ID to its records' positions.")
@schema_options.path_option
@click.option("--chart", is_flag=True, help="Write an HTML page with the pie and the shares over time.")
@schema_options.out_option
@schema_options.registry_option
@click.option("--glue", is_flag=True, help="Name the schemas from the AWS Glue Schema Registry.")
@schema_options.fail_if_seen_option
@options.shard_ids_option
@options.json_option
@live_options.live_options
@options.worker_options
@options.source_options
@options.add_log_options
def schemas(
    start: str,
    end: str | None,
    shard_ids: tuple[str, ...],
    live: ReadMethod | None,
    workers: Workers,
    source: options.SourceOptions,
    **report_options: Any,
) -> int:
    """Show which schemas a window's records were written with.

    It recognizes the headers of Confluent, Apicurio and AWS Glue. Shares are of the records that have a schema.

    \b
    Examples:
      kinesis-vcr schemas 7d --source-stream orders --bucket my-archive
      kinesis-vcr schemas 15m --live --source-stream orders --glue --chart
      kinesis-vcr schemas 30d --registry https://registry.example.com --fail-if-seen 41
    """
    window = parse_window(start, end)
    count_options, outputs = schema_options.parse_schema_options(source.aws, **report_options)
    if live:
        with live_options.open_stream_with_progress(source.aws, source.stream, window, live, shard_ids) as stream:
            report = count_schemas(stream, count_options)
    else:
        log_window(window)
        selection = select(source.open_archive(), window, shard_ids=shard_ids)
        with show_progress("counting schemas", selection.listed_record_count) as advance:
            report = count_schemas(selection, count_options, workers=workers, on_progress=advance)
    emit_report(report, outputs, "Total records")
    if report.gate_failures:
        return EXIT_PROBLEM_FOUND
    return live_options.EXIT_PARTIAL_RESULT if report.has_read_failure else 0
