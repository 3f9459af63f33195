"""`kinesis-vcr verify`."""

import click

from kinesis_vcr.cli import options
from kinesis_vcr.cli.entry_point import EXIT_PROBLEM_FOUND
from kinesis_vcr.cli.render.output import escape_control_characters, print_json
from kinesis_vcr.cli.signals import exit_on_signals
from kinesis_vcr.model.timestamps import format_time
from kinesis_vcr.runtime.errors import UsageError
from kinesis_vcr.runtime.formatting import format_count
lazy from kinesis_vcr.analysis.stream_comparison import verify_against_stream
lazy from kinesis_vcr.analysis.verification import Verification
lazy from kinesis_vcr.analysis.verification import verify as verify_selection
lazy from kinesis_vcr.archive.selection import Selection, select
lazy from kinesis_vcr.cli.render.stream_comparison import print_comparison, serialize_comparison
lazy from kinesis_vcr.model.window import ALL_TIME, parse_window
lazy from kinesis_vcr.runtime.logs import show_progress
lazy from kinesis_vcr.runtime.workers import Workers
lazy from kinesis_vcr.sources.live_source import ReadMethod


@click.command(epilog=options.WINDOW_HELP)
@click.argument("start", required=False)
@click.argument("end", required=False)
@click.option("--read-data", is_flag=True, help="Also read every chunk and check its bytes.")
@click.option(
    "--against-stream", is_flag=True, help="Also read the stream, and list the records that the archive lacks."
)
@click.option("--fan-out", is_flag=True, help="With --against-stream: read as a temporary fan-out consumer.")
@options.shard_ids_option
@options.json_option
@options.worker_options
@options.source_options
@options.add_log_options
def verify(
    start: str | None,
    end: str | None,
    read_data: bool,
    against_stream: bool,
    fan_out: bool,
    shard_ids: tuple[str, ...],
    as_json: bool,
    workers: Workers,
    source: options.SourceOptions,
) -> int:
    """Prove that the archive is complete, or list every gap and damaged object.

    Without START it checks the whole archive, and accepts that the oldest objects have expired. Exits 3 if records
    are missing, an object is damaged, or the recorder is dead or lagging.

    \b
    Examples:
      kinesis-vcr verify --source-stream orders --bucket my-archive
      kinesis-vcr verify 24h --read-data --json
      kinesis-vcr verify 1h --against-stream
    """
    if fan_out and not against_stream:
        raise UsageError("--fan-out applies only when reading the stream itself. Pass --against-stream with it.")
    window = ALL_TIME if start is None else parse_window(start, end)
    archive = source.open_archive()
    selection = select(archive, window, shard_ids=shard_ids)
    with show_progress("verifying", selection.chunk_count, "chunks") as advance:
        result = verify_selection(selection, read_data=read_data, workers=workers, on_progress=advance)
    comparison = None
    if against_stream:
        with exit_on_signals(), show_progress("comparing with the stream", None) as advance:
            comparison = verify_against_stream(
                selection,
                stream=str(source.stream),
                aws=source.aws,
                shard_ids=shard_ids,
                read_data=read_data,
                method=ReadMethod.FAN_OUT if fan_out else ReadMethod.POLL,
                on_progress=advance,
            )
        result = result.with_problems(comparison.problems)
    if as_json:
        document = _build_document(selection, result) | ({} if start else {"window": None})
        print_json(document | ({"against_stream": serialize_comparison(comparison)} if comparison else {}))
    else:
        if comparison:
            print_comparison(comparison)
        for finding in (*result.findings, *selection.coverage.pending, *selection.coverage.unrecorded):
            click.echo(escape_control_characters(str(finding)))
        click.echo(_format_summary(selection, result, read_data=read_data, has_window=start is not None))
    return EXIT_PROBLEM_FOUND if result.problems else 0


def _build_document(selection: Selection, result: Verification) -> dict[str, object]:
    return selection.coverage.to_json() | {
        "ok": not result.problems,
        "chunks": result.chunks,
        "legacy_chunks": len(selection.legacy_chunks),
        "records": result.records,
        "findings": [finding.to_json() for finding in result.findings],
    }


def _format_summary(selection: Selection, result: Verification, *, read_data: bool, has_window: bool) -> str:
    lines = [f"Window: {selection.window}"] if has_window else []
    checked = "indexes and data" if read_data else "chains and indexes; --read-data checks the data too"
    lines.append(
        f"Checked {format_count(result.chunks, 'chunk')} with {format_count(result.records, 'record')} ({checked})."
    )
    if not result.chunks:
        lines.append(escape_control_characters(selection.archive.describe_extent()))
    if selection.legacy_chunks:
        lines.append(
            f"Legacy chunks: {len(selection.legacy_chunks):,}. They form no chain, so a missing one cannot be detected"
            + ("." if read_data else ", and their records are not counted.")
        )
    if selection.shards or not selection.legacy_chunks:
        through = selection.complete_through
        lines.append(f"Recorded through {format_time(through)}." if through else "Some shards are not recorded.")
    lines.append(
        f"Found {format_count(len(result.problems), 'problem')}." if result.problems else "No gaps and no damage."
    )
    return "\n".join(lines)
