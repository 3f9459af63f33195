"""`khs`: the Kinesis Hot Shard Advisor's command line, in front of `kinesis-vcr hotspots --live`."""

import re
from dataclasses import replace
from datetime import datetime
from pathlib import Path

import click
lazy from dateutil.tz import tzlocal

from kinesis_vcr.cli import options
from kinesis_vcr.cli.commands.hotspots import MAX_KEY_COUNT
from kinesis_vcr.cli.entry_point import run_command
from kinesis_vcr.cli.go_flags import GoCommand, create_go_boolean_option
from kinesis_vcr.cli.live_options import EXIT_PARTIAL_RESULT, open_stream_with_progress
from kinesis_vcr.kinesis.stream_identifier import StreamIdentifier
from kinesis_vcr.model.timestamps import get_now_ms
from kinesis_vcr.runtime.aws import Aws
lazy from kinesis_vcr.analysis.hotspots.analyze import HotspotOptions, find_hotspots
lazy from kinesis_vcr.analysis.report import check_writable
lazy from kinesis_vcr.cli.render.hotspots import emit_report
lazy from kinesis_vcr.model.window import Window, parse_instant
lazy from kinesis_vcr.sources.live_source import MAX_CONCURRENT_SHARDS, ReadMethod

_DEFAULT_WINDOW_MS = 5 * 60_000


@click.command(cls=GoCommand, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.option("--stream", required=True, metavar="NAME|ARN", help="The stream to read.")
@click.option(
    "--from",
    "start",
    metavar="TIME",
    help="'yyyy-mm-dd hh:mm' in local time, or an age such as 10m.  [default: 5 minutes before -to]",
)
@click.option("--to", "end", metavar="TIME", help="Likewise.  [default: now]")
@click.option(
    "--out", type=click.Path(path_type=Path), default="out.html", show_default=True, metavar="FILE", help="The report."
)
@click.option(
    "--limit", type=click.IntRange(0, MAX_KEY_COUNT), default=10, show_default=True, metavar="N", help="Keys per shard."
)
@click.option(
    "--top", type=click.IntRange(0), default=10, show_default=True, metavar="N", help="Shards to show; 0 for all."
)
@click.option("--shard-ids", default="", metavar="IDS", help="Only these shards, comma-separated.")
@create_go_boolean_option("--cms", default=False, help="Estimate key counts in fixed memory.")
@create_go_boolean_option("--aggregate-keys", default=True, help="List each shard's top keys.")
@click.option("--max-workers", type=click.IntRange(0), metavar="N", help="Shards to read at once.  [default: 128]")
@create_go_boolean_option("--fan-out", default=False, help="Use enhanced fan-out even where GetRecords is allowed.")
@options.group_options("aws", Aws, *options.aws_options)
@click.version_option(package_name="kinesis-vcr", message="%(package)s %(version)s")
@options.add_log_options
def khs(
    stream: str,
    start: str | None,
    end: str | None,
    out: Path,
    limit: int,
    top: int,
    shard_ids: str,
    cms: bool,
    aggregate_keys: bool,
    max_workers: int | None,
    fan_out: bool,
    aws: Aws,
) -> int:
    """Find the hot shards and keys of a live Kinesis stream, and write an HTML report.

    Flags take one dash or two. It polls at half of each shard's read limit, or uses a temporary fan-out consumer
    where GetRecords is denied.

    \b
    Examples:
      khs -stream=orders -from="2022-02-24 10:07" -to="2022-02-24 10:09"
      khs -stream orders -from 10m -cms -out report.html
    """
    name, window = StreamIdentifier.parse(stream), _parse_local_window(start, end)
    check_writable(out := out.expanduser())
    method = ReadMethod.FAN_OUT if fan_out else ReadMethod.POLL_UNLESS_DENIED
    hotspot_options = HotspotOptions(top=top, limit=limit if aggregate_keys else 0, cms=cms)
    selected_ids = options.parse_shard_ids(shard_ids or None)
    with open_stream_with_progress(name.apply_region(aws), name, window, method, selected_ids) as source:
        report = find_hotspots(
            replace(source, max_concurrent_shards=max_workers or MAX_CONCURRENT_SHARDS), hotspot_options
        )
    emit_report(report, as_json=False, html_path=out)
    return EXIT_PARTIAL_RESULT if report.coverage.failures else 0


def _parse_local_window(start: str | None, end: str | None) -> Window:
    now_ms, zone = get_now_ms(), tzlocal()

    def parse_local_instant(text: str) -> int:
        today = f"{datetime.now(zone).date()} " if re.match(r"\s*\d\d?:\d\d", text) else ""
        return parse_instant(today + text, now_ms=now_ms, zone=zone)

    end_ms = parse_local_instant(end) if end else now_ms
    return Window(parse_local_instant(start) if start else end_ms - _DEFAULT_WINDOW_MS, end_ms)


def main() -> None:
    run_command(khs, "khs")
