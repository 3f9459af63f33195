"""Options that several commands share. Each group passes the command one parsed value. Slow imports are lazy."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import click

from kinesis_vcr.kinesis.stream_identifier import StreamIdentifier
from kinesis_vcr.model.shard_graph import normalize_shard_id
from kinesis_vcr.runtime.aws import SSE_ALGORITHMS, Aws
from kinesis_vcr.runtime.errors import UsageError
lazy from kinesis_vcr.archive.archive import Archive, open_archive
lazy from kinesis_vcr.runtime.allocator import configure_reader_allocator
lazy from kinesis_vcr.runtime.logs import configure_logs
lazy from kinesis_vcr.runtime.workers import Workers
lazy from kinesis_vcr.sources.filters import RecordFilter

Command = Callable[..., Any]
Decorator = Callable[[Command], Command]


@dataclass(frozen=True)
class _OptionGroup:
    name: str
    build: Callable[..., object]
    options: tuple[Decorator, ...]

    def __call__(self, command: Command) -> Command:
        value_names = [name for option in self.options for name in _list_value_names(option)]

        @functools.wraps(command)
        def call_with_group(**values: Any) -> Any:
            group_values = {name: values.pop(name) for name in value_names}
            return command(**values, **{self.name: self.build(**group_values)})

        decorated: Command = call_with_group
        for option in reversed(self.options):
            decorated = option(decorated)
        return decorated


def group_options(name: str, build: Callable[..., object], *options: Decorator) -> Decorator:
    """Return a decorator that adds `options` to a command, and passes it `name=build(**their values)`.

    Each of `options` is a click decorator or another group.
    """
    return _OptionGroup(name, build, options)


def _list_value_names(option: Decorator) -> list[str]:
    """Return the names of the keyword arguments that `option` passes to the function that it decorates."""
    if isinstance(option, _OptionGroup):
        return [option.name]
    probe_command = click.command("probe")(option(lambda: None))
    return [parameter.name for parameter in probe_command.params if parameter.name and parameter.expose_value]


def add_log_options(command: Command) -> Command:
    """Add --verbose and --quiet to `command`, and configure logging before it runs."""

    @click.option("-v", "--verbose", is_flag=True, help="Log debug messages too.")
    @click.option("-q", "--quiet", is_flag=True, help="Log only warnings and errors, and show no progress.")
    @functools.wraps(command)
    def call_with_logging(verbose: bool, quiet: bool, **values: Any) -> Any:
        if verbose and quiet:
            raise UsageError("--verbose and --quiet contradict each other. Give only one of them.")
        configure_logs(verbose=verbose, quiet=quiet)
        return command(**values)

    return call_with_logging


def use_reader_allocator(command: Command) -> Command:
    """Choose Arrow's allocator before `command` and its option groups run, since they import Arrow."""

    @functools.wraps(command)
    def call_with_allocator(**values: Any) -> Any:
        configure_reader_allocator()
        return command(**values)

    return call_with_allocator


@dataclass(frozen=True)
class SourceOptions:
    """The source stream and its archive, as given. A missing one is an error only when a command uses it."""

    stream_text: str | None
    location_text: str | None
    given_aws: Aws

    @property
    def stream(self) -> StreamIdentifier:
        if not self.stream_text:
            raise UsageError("No source stream was given. Pass --source-stream, or set VCR_SOURCE_STREAM_NAME.")
        return StreamIdentifier.parse(self.stream_text)

    @property
    def aws(self) -> Aws:
        """The AWS settings, with the region of the source stream if its ARN names one."""
        return self.stream.apply_region(self.given_aws)

    @property
    def location(self) -> str:
        if not self.location_text:
            raise UsageError("No archive was given. Pass --archive or --bucket, or set VCR_ARCHIVE or VCR_BUCKET_NAME.")
        return self.location_text

    def with_default_stream(self, record_filter: RecordFilter) -> SourceOptions:
        """Return these options with the stream of --lambda-failure, unless a source stream was given."""
        if record_filter.lambda_failure and not self.stream_text:
            return replace(self, stream_text=record_filter.lambda_failure.stream_arn)
        return self

    def open_archive(self) -> Archive:
        stream, location = self.stream, self.location  # a usage error is raised before the slow import
        return open_archive(location, str(stream), self.given_aws)


def _build_source_options(
    source_stream: str | None, archive: str | None, bucket: str | None, aws: Aws
) -> SourceOptions:
    if _is_on_command_line("archive") and _is_on_command_line("bucket"):
        raise UsageError("--bucket is short for --archive s3://BUCKET. Give only one of them.")
    if bucket and (_is_on_command_line("bucket") or not archive):
        archive = "s3://" + bucket.strip().removeprefix("s3://")
    return SourceOptions(source_stream, archive, aws)


def _is_on_command_line(parameter_name: str) -> bool:
    return click.get_current_context().get_parameter_source(parameter_name) == click.core.ParameterSource.COMMANDLINE


aws_options = [
    click.option("--profile", metavar="NAME", help="AWS profile."),
    click.option("--region", metavar="NAME", help="AWS region. A stream's ARN overrides it."),
    click.option("--endpoint-url", metavar="URL", help="Send AWS requests to this endpoint."),
]

s3_options = [
    click.option(
        "--sse",
        type=click.Choice(SSE_ALGORITHMS),
        is_flag=False,
        flag_value="AES256",
        envvar="VCR_SSE",
        show_envvar=True,
        help="Request this server-side encryption for each S3 write. Without a value, AES256.",
    ),
    click.option(
        "--sse-kms-key-id",
        envvar="VCR_SSE_KMS_KEY_ID",
        show_envvar=True,
        metavar="ID|ARN",
        help="Encrypt each S3 write with this KMS key. Implies --sse aws:kms.",
    ),
    click.option(
        "--request-payer",
        type=click.Choice(["requester"], case_sensitive=False),
        is_flag=False,
        flag_value="requester",
        envvar="VCR_REQUEST_PAYER",
        show_envvar=True,
        help="Accept the charges of a Requester Pays bucket.",
    ),
]

source_options = group_options(
    "source",
    _build_source_options,
    click.option(
        "--source-stream",
        envvar="VCR_SOURCE_STREAM_NAME",
        show_envvar=True,
        metavar="NAME|ARN",
        help="The recorded stream.",
    ),
    click.option(
        "--archive", envvar="VCR_ARCHIVE", show_envvar=True, metavar="URL", help="s3://bucket/prefix, or a directory."
    ),
    click.option(
        "--bucket", envvar="VCR_BUCKET_NAME", show_envvar=True, metavar="NAME", help="Short for --archive s3://NAME."
    ),
    group_options("aws", Aws, *aws_options, *s3_options),
)


def add_window_arguments(command: Command) -> Command:
    """Add START and END to `command`, as text for `parse_window`."""
    return click.argument("start")(click.argument("end", required=False)(command))


WINDOW_HELP = """START and END are arrival times, START included and END not: 2014-05-01, 2014-05-01T12:00:00 (UTC
unless it has a zone), 12:00 (today), yesterday, epoch seconds or milliseconds, an age such as 90m, 2h or 7d, or now.
END can also be +5m, or a time on START's date. Without END the window lasts 24 hours, or until now if START is an
age."""


def parse_shard_ids(text: str | None) -> tuple[str, ...]:
    """Return the shard IDs in the comma-separated `text`, in which `3` is short for `shardId-000000000003`."""
    names = re.findall(r"[^,\s]+", text or "")
    if text is not None and not names:
        raise UsageError("--shard-ids names no shard. Omit it to select all shards.")
    return tuple(map(normalize_shard_id, names))


shard_ids_option = click.option(
    "--shard-ids",
    metavar="IDS",
    callback=lambda _context, _option, text: parse_shard_ids(text),
    help="Only these source shards, comma-separated: shardId-000000000003, or just 3.",
)
key_option = click.option(
    "--key", "keys", multiple=True, metavar="KEY", help="Only records with this partition key. May be repeated."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON document.")

worker_options = group_options(
    "workers",
    lambda worker_count, scheduler: Workers(worker_count, scheduler),
    click.option(
        "--workers",
        "worker_count",
        type=click.IntRange(1, 1024),
        metavar="N",
        help="Split the work over N processes.  [default: by the size of the job]",
    ),
    click.option("--scheduler", metavar="ADDRESS", help="Run the work on this Dask cluster."),
)
