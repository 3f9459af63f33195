"""`kinesis-vcr erase`."""

import sys

import click

from kinesis_vcr.cli import options
from kinesis_vcr.cli.entry_point import EXIT_PROBLEM_FOUND
from kinesis_vcr.cli.render.output import escape_control_characters, log_warning, log_window, print_json
from kinesis_vcr.cli.selection_options import filter_options
from kinesis_vcr.cli.signals import exit_on_signals
from kinesis_vcr.runtime.errors import UsageError, VcrError
from kinesis_vcr.runtime.formatting import format_count
lazy from kinesis_vcr.archive.erasure import Erasure, ErasurePlan
lazy from kinesis_vcr.model.window import parse_window
lazy from kinesis_vcr.runtime.logs import show_progress
lazy from kinesis_vcr.runtime.workers import Workers
lazy from kinesis_vcr.search.erase import erase as erase_records
lazy from kinesis_vcr.sources.filters import RecordFilter

_MAX_LISTED_OBJECTS = 10


@click.command(epilog=options.WINDOW_HELP)
@options.use_reader_allocator
@click.argument("start", required=False)
@click.argument("end", required=False)
@filter_options
@click.option("--dry-run", is_flag=True, help="Count the matching records, and change nothing.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask. Required when stdin is not a terminal.")
@options.json_option
@options.worker_options
@options.source_options
@options.add_log_options
def erase(
    start: str | None,
    end: str | None,
    record_filter: RecordFilter,
    dry_run: bool,
    yes: bool,
    as_json: bool,
    workers: Workers,
    source: options.SourceOptions,
) -> int:
    """Permanently remove the records that match the filters from the archive.

    Without START it searches the whole archive. `cat` with the same filters shows what it would erase. Exits 3, and
    says why, if some object may still hold a matching record. After an interruption, run it again.

    \b
    Examples:
      kinesis-vcr erase --key customer-42 --source-stream orders --bucket my-archive
      kinesis-vcr erase 30d --where "payload.email = 'ann@example.com'" --dry-run
    """
    if record_filter and not (yes or dry_run or sys.stdin.isatty()):
        raise UsageError("Erasing cannot be undone, and stdin is not a terminal. Pass --yes, or --dry-run.")
    window = None if start is None else parse_window(start, end)
    if window:
        log_window(window)
    source = source.with_default_stream(record_filter)

    def confirm_plan(plan: ErasurePlan) -> None:
        _log_warnings(plan.warnings)
        prompt = f"Erase {format_count(plan.records, 'record')} from {plan.archive}? This cannot be undone."
        if plan.records and not yes and not click.confirm(escape_control_characters(prompt), err=True):
            raise VcrError("Nothing was erased.")

    with exit_on_signals():
        result = erase_records(
            source.open_archive(),
            record_filter,
            window,
            dry_run=dry_run,
            confirm=confirm_plan,
            workers=workers,
            track_progress=show_progress,
        )
    if dry_run:
        _log_warnings(result.warnings)
    if as_json:
        print_json(_to_json(result, dry_run))
    else:
        _print_result(result, dry_run)
    return EXIT_PROBLEM_FOUND if result.obstacles else 0


def _log_warnings(warnings: tuple[str, ...]) -> None:
    for warning in warnings:
        log_warning(warning)


def _to_json(result: Erasure, dry_run: bool) -> dict[str, object]:
    return {
        "ok": not result.obstacles,
        "dry_run": dry_run,
        "records": result.records,
        "segments_written": result.segments_written,
        "objects_deleted": result.objects_deleted,
        "obstacles": [
            {"kind": obstacle.kind.value, "detail": obstacle.detail, "objects": list(obstacle.objects)}
            for obstacle in result.obstacles
        ],
    }


def _print_result(result: Erasure, dry_run: bool) -> None:
    records = format_count(result.records, "record")
    if dry_run:
        click.echo(f"Would erase {records}.")
    else:
        written = format_count(result.segments_written, "segment")
        click.echo(f"Erased {records}: wrote {written} and deleted {format_count(result.objects_deleted, 'object')}.")
    for obstacle in result.obstacles:
        lines = [f"Incomplete: {obstacle.detail}", *(f"  {key}" for key in obstacle.objects[:_MAX_LISTED_OBJECTS])]
        if len(obstacle.objects) > _MAX_LISTED_OBJECTS:
            lines.append(f"  and {len(obstacle.objects) - _MAX_LISTED_OBJECTS:,} more, which --json lists")
        click.echo("\n".join(map(escape_control_characters, lines)), err=True)
