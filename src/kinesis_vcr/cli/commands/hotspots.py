"""`kinesis-vcr hotspots`."""

import re
from pathlib import Path

import click

from kinesis_vcr.cli import options
from kinesis_vcr.cli.entry_point import EXIT_PROBLEM_FOUND
from kinesis_vcr.cli.live_options import EXIT_PARTIAL_RESULT, live_options, open_stream_with_progress
from kinesis_vcr.cli.render.output import log_window
from kinesis_vcr.runtime.errors import UsageError
lazy from kinesis_vcr.analysis.hotspots.analyze import HotspotOptions, find_hotspots
lazy from kinesis_vcr.analysis.hotspots.result import HotspotReport
lazy from kinesis_vcr.analysis.report import check_writable
lazy from kinesis_vcr.archive.selection import Selection, select
lazy from kinesis_vcr.cli.render.hotspots import emit_report
lazy from kinesis_vcr.model.window import parse_window
lazy from kinesis_vcr.runtime.allocator import configure_reader_allocator
lazy from kinesis_vcr.runtime.logs import get_logger, show_progress
lazy from kinesis_vcr.runtime.workers import Workers
lazy from kinesis_vcr.sources.live_source import ReadMethod

MAX_KEY_COUNT = 10_000
_DEFAULT_TOP = 10
_MAX_SHARD_COUNT = 100_000
_MAX_SIMULATIONS = 32


def _parse_shard_counts(text: str | None) -> tuple[int, ...]:
    if text is None:
        return ()
    words = re.findall(r"[^,\s]+", text)
    is_valid = all(re.fullmatch("[0-9]{1,6}", word) and 1 <= int(word) <= _MAX_SHARD_COUNT for word in words)
    if not is_valid or not 1 <= len(words) <= _MAX_SIMULATIONS:
        raise UsageError(
            f"Invalid --what-if {text[:80]!r}: expected up to {_MAX_SIMULATIONS} shard counts from 1 to "
            f"{_MAX_SHARD_COUNT}, such as 8,16."
        )
    return tuple(dict.fromkeys(map(int, words)))


@click.command(epilog=options.WINDOW_HELP)
@options.add_window_arguments
@click.option(
    "--top",
    type=click.IntRange(0),
    metavar="N",
    help=f"Show the N hottest shards; 0 for all.  [default: {_DEFAULT_TOP}, or all with --json]",
)
@click.option(
    "--limit", type=click.IntRange(0, MAX_KEY_COUNT), default=10, show_default=True, metavar="N", help="Keys per shard."
)
@options.shard_ids_option
@click.option(
    "--what-if",
    metavar="COUNTS",
    callback=lambda _context, _option, text: _parse_shard_counts(text),
    help="Predict the peak at these shard counts, such as 8,16.",
)
@click.option("--cms", is_flag=True, help="Estimate key counts in fixed memory, and state the error.")
@click.option("--out", type=click.Path(path_type=Path), metavar="FILE", help="Also write an HTML report.")
@options.json_option
@click.option("--fail-if-hot", is_flag=True, help="Exit 3 when a shard is hot, or part of the window is missing.")
@live_options
@options.worker_options
@options.source_options
@options.add_log_options
def hotspots(
    start: str,
    end: str | None,
    top: int | None,
    limit: int,
    shard_ids: tuple[str, ...],
    what_if: tuple[int, ...],
    cms: bool,
    out: Path | None,
    as_json: bool,
    fail_if_hot: bool,
    live: ReadMethod | None,
    workers: Workers,
    source: options.SourceOptions,
) -> int:
    """Find hot shards and hot keys, and say what to do about them.

    A shard is hot when some second reaches 90% of a write limit: 1,000 records or 1 MiB. It reads the archive's
    indexes, or with --live the stream itself, and changes nothing. When a shard or an index cannot be read, it
    reports on the rest and exits 1.

    \b
    Examples:
      kinesis-vcr hotspots 2h --source-stream orders --bucket my-archive --out report.html
      kinesis-vcr hotspots 2014-05-01T12:00 2014-05-01T13:00 --what-if 8,16
      kinesis-vcr hotspots 10m --live --source-stream orders
    """
    configure_reader_allocator()
    window = parse_window(start, end)
    html_path = out.expanduser() if out else None
    if html_path:
        check_writable(html_path)
    if top is None:
        top = 0 if as_json else _DEFAULT_TOP
    hotspot_options = HotspotOptions(top=top, limit=limit, cms=cms, what_if=what_if)
    if live:
        with open_stream_with_progress(source.aws, source.stream, window, live, shard_ids) as live_source:
            report = find_hotspots(live_source, hotspot_options)
    else:
        log_window(window)
        report = _analyze_selection(
            select(source.open_archive(), window, shard_ids=shard_ids), hotspot_options, workers
        )
    emit_report(report, as_json=as_json, html_path=html_path)
    if fail_if_hot and (failures := report.list_gate_failures()):
        for failure in failures:
            get_logger().error(failure)
        return EXIT_PROBLEM_FOUND
    return EXIT_PARTIAL_RESULT if report.coverage.failures else 0


def _analyze_selection(selection: Selection, hotspot_options: HotspotOptions, workers: Workers) -> HotspotReport:
    if not selection.chunk_count:
        get_logger().info(f"the window has no records. {selection.archive.describe_extent()}")
    with show_progress("analyzing", selection.listed_record_count) as on_progress:
        return find_hotspots(selection, hotspot_options, workers=workers, on_progress=on_progress)
