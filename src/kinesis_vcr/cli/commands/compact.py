"""`kinesis-vcr compact`."""

from datetime import timedelta

import click

from kinesis_vcr.cli import options
from kinesis_vcr.cli.entry_point import EXIT_PROBLEM_FOUND
from kinesis_vcr.cli.render.output import escape_control_characters, log_window, print_json
from kinesis_vcr.cli.signals import exit_on_signals
from kinesis_vcr.runtime.formatting import format_bytes, format_count
lazy from kinesis_vcr.archive.compaction import Compaction, StorageSize
lazy from kinesis_vcr.archive.compaction import compact as compact_archive
lazy from kinesis_vcr.model.window import ALL_TIME, parse_duration, parse_window
lazy from kinesis_vcr.runtime.logs import show_progress
lazy from kinesis_vcr.runtime.workers import Workers


@click.command(epilog=options.WINDOW_HELP)
@options.use_reader_allocator
@click.argument("start", required=False)
@click.argument("end", required=False)
@click.option(
    "--min-age", default="1h", show_default=True, metavar="DURATION", help="Leave records that arrived more recently."
)
@click.option("--keep-chunks", is_flag=True, help="Write the segments, and keep the chunks for the Java tool.")
@click.option("--dry-run", is_flag=True, help="Report what would be rewritten, and change nothing.")
@options.json_option
@options.worker_options
@options.source_options
@options.add_log_options
def compact(
    start: str | None,
    end: str | None,
    min_age: str,
    keep_chunks: bool,
    dry_run: bool,
    as_json: bool,
    workers: Workers,
    source: options.SourceOptions,
) -> int:
    """Rewrite chunks and small segments as large, compressed segments.

    Without START it takes the whole archive. It can run beside recorders, readers and itself, and can be killed at any
    time. Afterwards release 2.0.0 refuses the archive, and the Java tool sees only the chunks that are left. Exits 3
    if it left damaged objects alone.

    \b
    Examples:
      kinesis-vcr compact --source-stream orders --bucket my-archive
      kinesis-vcr compact 7d --min-age 24h --dry-run
    """
    window = ALL_TIME if start is None else parse_window(start, end)
    if start is not None:
        log_window(window)
    age = timedelta(milliseconds=0 if min_age.strip() == "0" else parse_duration(min_age))
    with exit_on_signals():
        result = compact_archive(
            source.open_archive(),
            window,
            min_age=age,
            keep_chunks=keep_chunks,
            dry_run=dry_run,
            workers=workers,
            track_progress=show_progress,
        )
    if as_json:
        print_json(_to_json(result, dry_run))
    else:
        for finding in result.findings:
            click.echo(escape_control_characters(f"Not compacted: {finding}"))
        click.echo(_format_summary(result))
    return EXIT_PROBLEM_FOUND if result.problems else 0


def _to_json(result: Compaction, dry_run: bool) -> dict[str, object]:
    return {
        "ok": not result.problems,
        "dry_run": dry_run,
        "objects_before": result.before.objects,
        "bytes_before": result.before.bytes,
        "objects_after": result.after.objects if result.after else None,
        "bytes_after": result.after.bytes if result.after else None,
        "segments_written": result.segments_written,
        "objects_deleted": result.objects_deleted,
        "findings": [finding.to_json() for finding in result.findings],
    }


def _format_summary(result: Compaction) -> str:
    written, deleted = format_count(result.segments_written, "segment"), format_count(result.objects_deleted, "object")
    before = f"Before: {_format_size(result.before)}"
    if not result.before.objects:
        return "Nothing to compact: the window has no chunk or segment older than --min-age. Legacy chunks stay."
    if result.after is None:
        return f"{before}\nWould write {written} and delete {deleted}."
    return f"{before}\nAfter:  {_format_size(result.after)}\nWrote {written} and deleted {deleted}."


def _format_size(size: StorageSize) -> str:
    return f"{format_bytes(size.bytes)} in {format_count(size.objects, 'object')}"
