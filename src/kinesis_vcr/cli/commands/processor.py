"""`kinesis-vcr processor`."""

import sys

import click

from kinesis_vcr.cli import options
from kinesis_vcr.cli.commands.record import buffer_options
from kinesis_vcr.cli.signals import ignore_stop_signals
from kinesis_vcr.runtime.errors import UsageError
lazy from kinesis_vcr.record.buffer import BufferLimits
lazy from kinesis_vcr.record.kcl.processor import ShardProcessor
lazy from kinesis_vcr.record.kcl.protocol import DaemonConnection, serve_processor
lazy from kinesis_vcr.record.retrying_writer import RecorderContext
lazy from kinesis_vcr.record.source_stream import open_own_stream
lazy from kinesis_vcr.runtime.allocator import configure_shared_heap

# A processor has no health check and keeps its lease while it retries, so it eventually exits for its supervisor.
_OUTAGE_TIMEOUT_SECONDS = 90


@click.command()
@options.source_options
@buffer_options
@options.add_log_options
def processor(source: options.SourceOptions, buffer: tuple[int, float, str]) -> int:
    """Record one shard for a KCL daemon that you run yourself.

    The daemon starts it, and communicates with it on stdin and stdout. Most users need `kinesis-vcr record`, which
    runs the daemon too, in far less memory.

    \b
    Examples, as lines of the daemon's properties:
      executableName = kinesis-vcr processor
      executableName = kinesis-vcr processor --source-stream orders --bucket my-archive
    """
    if sys.stdin.isatty():
        raise UsageError("`processor` is for the KCL daemon to run. To record a stream, run `kinesis-vcr record`.")
    # Stop signals reach the daemon too, which then requests a last checkpoint.
    with ignore_stop_signals():
        configure_shared_heap()
        archive = source.open_archive()
        stream = open_own_stream(source.aws, source.stream)
        context = RecorderContext(stream, archive, BufferLimits(*buffer), _OUTAGE_TIMEOUT_SECONDS)
        connection = DaemonConnection(sys.stdin.fileno(), sys.stdout.fileno())
        serve_processor(ShardProcessor(context), connection, context.budget)
    return 0
