"""Print a `HotspotReport`, for `hotspots` and `khs`."""

import shutil
import sys
import textwrap
from pathlib import Path

import click

from kinesis_vcr.analysis.hotspots.classification import ShardReport, Verdict
from kinesis_vcr.analysis.hotspots.html_report import render_html_report
from kinesis_vcr.analysis.hotspots.limits import format_percent
from kinesis_vcr.analysis.hotspots.result import HotspotReport
from kinesis_vcr.analysis.report import write_page
from kinesis_vcr.cli.render.output import escape_control_characters, print_json, print_table
from kinesis_vcr.runtime.formatting import format_bytes

_MAX_KEY_WIDTH = 40
_MAX_LINE_WIDTH = 120


def emit_report(report: HotspotReport, *, as_json: bool, html_path: Path | None) -> None:
    # A live stream is slow to read again, so a failure of either output must not lose the other.
    try:
        if html_path:
            write_page(html_path, render_html_report(report))
    finally:
        if as_json:
            print_json(report.to_json())
        else:
            _print_report(report)
    if html_path:
        click.echo(escape_control_characters(f"The report is in {html_path}"), err=as_json)


def _print_report(report: HotspotReport) -> None:
    click.echo(f"{report.coverage.stream}, {report.coverage.window}\n")
    if report.shards:
        _print_shards(report)
    if report.simulated_streams:
        _print_simulation(report)
    click.secho(report.summary, bold=True, fg="red" if report.hot_shards else None)
    for shard in report.shown_shards:
        if shard.verdict is not Verdict.OK:
            _print_recommendation(report, shard)
    click.echo()
    for caveat in report.coverage.list_caveats():
        click.secho(_wrap_text(caveat), fg="yellow")
    for note in report.list_notes():
        click.echo(_wrap_text(note))


def _print_shards(report: HotspotReport) -> None:
    numeric_headings = ["Peak records/s", "Peak bytes/s", "Hot seconds", "Records", "Bytes"]
    rows = [_format_shard_row(shard) for shard in report.shown_shards]
    print_table(["Shard", "Verdict", *numeric_headings, "Top key"], rows, right=numeric_headings)
    if omitted_count := len(report.shards) - len(rows):
        click.echo(f"... and {omitted_count:,} more. --top 0 shows all.")
    click.echo()
    if not report.hot_shards:
        click.echo(f"Top keys of {report.shards[0].shard_id}")
        _print_keys(report.shards[0])
        click.echo()


def _format_shard_row(shard: ShardReport) -> list[str]:
    load, top_keys = shard.load, shard.dominant_keys or shard.top_keys.by_load
    return [
        shard.shard_id,
        shard.verdict,
        f"{load.peak.records:,} {format_percent(load.peak.record_utilization):>4}",
        f"{format_bytes(load.peak.bytes)} {format_percent(load.peak.byte_utilization):>4}",
        f"{load.hot_second_count:,}",
        f"{load.record_count:,}",
        format_bytes(load.byte_count),
        _truncate_key(top_keys[0].key) if top_keys else "",
    ]


def _print_simulation(report: HotspotReport) -> None:
    headings = ["What if: shards", "Peak use", "Peak records/s", "Peak bytes/s", "Hot shards", "Hot seconds"]
    rows = [
        [
            f"{stream.shard_count:,}",
            format_percent(stream.peak.utilization),
            f"{stream.peak.records:,}",
            format_bytes(stream.peak.bytes),
            f"{stream.hot_shard_count:,}",
            f"{stream.hot_second_count:,}",
        ]
        for stream in report.simulated_streams
    ]
    print_table(headings, rows, right=headings)
    click.echo()


def _print_recommendation(report: HotspotReport, shard: ShardReport) -> None:
    recommendation = report.get_recommendation(shard)
    click.secho(f"\n{escape_control_characters(shard.shard_id)}: {shard.verdict}", bold=True)
    for sentence in (recommendation.when, recommendation.cause, recommendation.fix):
        click.echo(_wrap_text(sentence, "  "))
    if recommendation.split_command:
        click.echo(f"    {escape_control_characters(recommendation.split_command)}")
    if recommendation.prediction:
        click.echo(_wrap_text(recommendation.prediction, "  "))
    click.echo(_wrap_text(recommendation.on_demand, "  "))
    if shard.top_keys.by_load and shard.info.routes_by_partition_key:
        click.echo()
        _print_keys(shard)


def _print_keys(shard: ShardReport) -> None:
    """Print the top keys of `shard`, counted within its hot seconds if it has any."""
    top_keys = shard.top_keys
    if shard.load.hot_second_count:
        scope, by_records, by_bytes = " in hot seconds", top_keys.hot_by_records, top_keys.hot_by_bytes
    else:
        scope, by_records, by_bytes = "", top_keys.by_records, top_keys.by_bytes
    rows = [
        [
            f"  {_truncate_key(left.key)}",
            f"{left.records:,}",
            f"  {_truncate_key(right.key)}",
            format_bytes(right.bytes),
        ]
        for left, right in zip(by_records, by_bytes, strict=True)
    ]
    headings = [f"  Keys by records{scope}", "Records", f"  Keys by bytes{scope}", "Bytes"]
    print_table(headings, rows, right=["Records", "Bytes"])


def _truncate_key(key: str) -> str:
    half_width = _MAX_KEY_WIDTH // 2
    return key if len(key) <= _MAX_KEY_WIDTH else f"{key[: half_width - 1]}…{key[-half_width:]}"


def _wrap_text(text: str, indent: str = "") -> str:
    """Wrap `text` on a terminal only. Elsewhere a sentence stays on one line, so that grep finds it."""
    text = escape_control_characters(text)
    if not sys.stdout.isatty():
        return indent + text
    width = min(shutil.get_terminal_size().columns, _MAX_LINE_WIDTH)
    return textwrap.fill(
        text, width, initial_indent=indent, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
