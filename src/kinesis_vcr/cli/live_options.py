"""The options `--live` and `--fan-out`, and opening the stream for a command that has them."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import replace

import click

from kinesis_vcr.cli import options
from kinesis_vcr.cli.render.output import log_window
from kinesis_vcr.cli.signals import exit_on_signals
from kinesis_vcr.kinesis.stream_identifier import StreamIdentifier
from kinesis_vcr.model.window import Window
from kinesis_vcr.runtime.aws import Aws
from kinesis_vcr.runtime.errors import UsageError
lazy from kinesis_vcr.runtime.logs import show_progress
lazy from kinesis_vcr.sources.live_source import LiveSource, ReadMethod, open_live_source

EXIT_PARTIAL_RESULT = 1  # the exit status of an analysis when a shard or an index could not be read


def _parse_read_method(live: bool, fan_out: bool) -> ReadMethod | None:
    parameters = click.get_current_context().params
    if not (live or parameters.get("follow")):
        if fan_out:
            raise UsageError("--fan-out applies only when reading the stream itself. Pass --live with it.")
        return None
    if parameters.get("scheduler"):
        raise UsageError("--scheduler splits an archive, and --live reads from this machine. Give only one of them.")
    return ReadMethod.FAN_OUT if fan_out else ReadMethod.POLL


live_options = options.group_options(
    "live",
    _parse_read_method,
    click.option("--live", is_flag=True, help="Read the stream itself, at half of each shard's read limit."),
    click.option("--fan-out", is_flag=True, help="With --live: read at full speed, as a temporary fan-out consumer."),
)


@contextmanager
def open_stream_with_progress(
    aws: Aws, stream: StreamIdentifier, window: Window, method: ReadMethod, shard_ids: Collection[str] = ()
) -> Iterator[LiveSource]:
    """Yield a source that shows its progress. A signal unwinds the block, which deregisters a fan-out consumer."""
    with exit_on_signals(), open_live_source(aws, stream, window, shard_ids=shard_ids, method=method) as source:
        log_window(window)
        with show_progress(f"reading {stream.name}", source.shard_seconds, "shard-seconds") as advance:
            yield replace(source, on_progress=advance)
