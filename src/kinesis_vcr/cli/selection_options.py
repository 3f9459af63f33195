"""The options that select records, and opening the source that they describe."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from threading import Event
from typing import IO

import click

from kinesis_vcr.cli import options
from kinesis_vcr.cli.entry_point import EXIT_PROBLEM_FOUND
from kinesis_vcr.cli.live_options import live_options
from kinesis_vcr.cli.render.output import escape_control_characters, log_warning, log_window
from kinesis_vcr.cli.signals import exit_on_signals
from kinesis_vcr.kinesis.stream_identifier import StreamIdentifier
from kinesis_vcr.model.timestamps import format_time
from kinesis_vcr.runtime.aws import Aws
from kinesis_vcr.runtime.errors import UsageError
lazy from kinesis_vcr.model.findings import Finding
lazy from kinesis_vcr.model.window import ALL_TIME, Window, parse_window
lazy from kinesis_vcr.payloads.registries import Registries
lazy from kinesis_vcr.runtime.logs import get_logger
lazy from kinesis_vcr.runtime.workers import Workers
lazy from kinesis_vcr.search.scan import Scan
lazy from kinesis_vcr.sources.filtered import FilteredSource, open_filtered_stream, select_archive_source
lazy from kinesis_vcr.sources.filters import RecordFilter
lazy from kinesis_vcr.sources.lambda_failure import parse_lambda_failure
lazy from kinesis_vcr.sources.live_source import ReadMethod

# A dataclass evaluates its annotations but not an alias in them. Evaluating this one would import Arrow.
type OptionalReadMethod = ReadMethod | None


def _build_registries(registry: str | None, glue: bool) -> Registries:
    aws = None
    if glue:
        parameters = click.get_current_context().params
        aws = Aws(parameters.get("profile"), parameters.get("region"), parameters.get("endpoint_url"))
        if stream := parameters.get("source_stream"):
            aws = StreamIdentifier.parse(stream).apply_region(aws)
    return Registries(registry, os.environ.get("VCR_REGISTRY_AUTH"), aws)


registry_options = options.group_options(
    "registries",
    _build_registries,
    click.option(
        "--registry",
        metavar="URL",
        help="Get schemas from this Confluent-compatible registry. VCR_REGISTRY_AUTH holds USER:PASSWORD.",
    ),
    click.option("--glue", is_flag=True, help="Get schemas from the AWS Glue Schema Registry."),
)


def _parse_sample(text: str) -> float:
    number = text.strip().removesuffix("%")
    try:
        percent = float(number)
    except ValueError:
        raise UsageError(f"--sample {text!r} is not a percentage. Give one such as 5%.") from None
    if "%" not in text and 0 < percent <= 1:
        raise UsageError(f"--sample {number} could be {percent:g}% or {percent * 100:g}%. Write it with the % sign.")
    return percent / 100


def _build_filter(
    shard_ids: tuple[str, ...],
    keys: tuple[str, ...],
    from_sequence: str | None,
    to_sequence: str | None,
    lambda_failure: IO[bytes] | None,
    grep: tuple[str, ...],
    where: tuple[str, ...],
    schema_ids: tuple[str, ...],
    sample: str | None,
    registries: Registries,
) -> RecordFilter:
    return RecordFilter(
        shard_ids=shard_ids,
        keys=keys,
        from_sequence=from_sequence,
        to_sequence=to_sequence,
        lambda_failure=parse_lambda_failure(lambda_failure.read(), lambda_failure.name) if lambda_failure else None,
        grep=grep,
        where=where,
        schema_ids=[schema_id for text in schema_ids for schema_id in text.split(",")],
        sample=None if sample is None else _parse_sample(sample),
        registries=registries,
    )


filter_options = options.group_options(
    "record_filter",
    _build_filter,
    options.shard_ids_option,
    options.key_option,
    click.option("--from-sequence", metavar="NUMBER", help="Only one shard's records from this sequence number on."),
    click.option("--to-sequence", metavar="NUMBER", help="Only one shard's records through this sequence number."),
    click.option(
        "--lambda-failure",
        type=click.File("rb"),
        metavar="FILE",
        help="Only the batch that this Lambda on-failure document describes.",
    ),
    click.option("--grep", multiple=True, metavar="REGEX", help="Only records whose decoded payload matches."),
    click.option(
        "--where",
        multiple=True,
        metavar="SQL",
        help="Only records for which this is true, such as \"payload.type = 'charged'\".",
    ),
    click.option("--schema", "schema_ids", multiple=True, metavar="ID", help="Only records with this schema header."),
    click.option("--sample", metavar="PERCENT", help="Only this share of the partition keys, the same on every run."),
    registry_options,
)


@dataclass(frozen=True)
class SelectionOptions:
    """A window, filters, and the archive or stream to apply them to."""

    start: str | None
    end: str | None
    record_filter: RecordFilter
    allow_gaps: bool
    live: OptionalReadMethod
    workers: Workers
    source: options.SourceOptions

    @contextmanager
    def open_scan(self, *, follow: bool = False, stop: Event | None = None) -> Iterator[Scan]:
        """Yield a scan that logs what it cannot read. With `follow`, it waits for records until `stop` is set."""
        with exit_on_signals(), self._open_source(follow, stop) as source:
            if not follow:
                log_window(source.window)
                for caveat in (*source.coverage.missing, *source.coverage.list_boundary_caveats()):
                    log_warning(caveat)
            else:
                get_logger().info("following", start=format_time(source.window.start_ms))
                for gap in source.coverage.missing:
                    log_warning(gap)
            scan = Scan(source, self.workers, _log_failure)
            try:
                yield scan
            finally:  # also after Ctrl-C, which is how --follow ends
                for warning in scan.list_warnings():
                    log_warning(warning)

    def get_exit_status(self, scan: Scan) -> int:
        return EXIT_PROBLEM_FOUND if scan.coverage.partial and not self.allow_gaps else 0

    @contextmanager
    def _open_source(self, follow: bool, stop: Event | None) -> Iterator[FilteredSource]:
        window = None if self.start is None else parse_window(self.start, self.end)
        source = self.source.with_default_stream(self.record_filter)
        if self.live:
            if follow and window and self.end is None:
                window = Window(window.start_ms, ALL_TIME.end_ms)
            with open_filtered_stream(
                source.aws, source.stream, window, self.record_filter, method=self.live, follow=follow, stop=stop
            ) as stream_source:
                yield stream_source
            return
        archive = source.open_archive()
        archive_source = select_archive_source(archive, window, self.record_filter)
        if not archive_source.size.object_count:
            get_logger().info(f"the window has no records. {archive.describe_extent()}")
        yield archive_source


def _log_failure(failure: Finding) -> None:
    get_logger().error(escape_control_characters(str(failure)))


selection_options = options.group_options(
    "selection",
    SelectionOptions,
    click.argument("start", required=False),
    click.argument("end", required=False),
    filter_options,
    click.option("--allow-gaps", is_flag=True, help="Exit 0 even when records are missing or cannot be searched."),
    live_options,
    options.worker_options,
    options.source_options,
)
