"""The settings of `record`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass

from kinesis_vcr.archive.archive import Archive
from kinesis_vcr.archive.identity_checks import check_stream
from kinesis_vcr.kinesis.stream_identifier import StreamIdentifier
from kinesis_vcr.record.buffer import BufferLimits
from kinesis_vcr.record.retrying_writer import RecorderContext
from kinesis_vcr.record.source_stream import SourceStream
from kinesis_vcr.runtime.aws import Aws


@dataclass(frozen=True, kw_only=True)
class RecorderOptions:
    stream: StreamIdentifier
    archive_location: str
    aws: Aws
    limits: BufferLimits
    retrieval: str  # "polling" or "fanout"
    application_name: str  # names the lease table and the fan-out consumer
    # Each returns epoch milliseconds, given the current time of Kinesis, which the host's clock may differ from.
    get_start_ms: Callable[[int], int | None]  # None is the oldest record
    get_until_ms: Callable[[int], int | None]  # None is until stopped
    is_start_given: bool
    metrics_address: tuple[str, int] | None
    daemon_overrides: Mapping[str, str]
    verbose: bool


def open_recorder_context(options: RecorderOptions, source: SourceStream) -> RecorderContext:
    """Check that the archive belongs to `source`, and resolve `--until`. An outage is then retried indefinitely."""
    until_ms = options.get_until_ms(source.clock.get_now_ms())
    archive = Archive(options.archive_location, options.stream.name, options.aws)
    check_stream(archive, source.summary.arn, source.summary.created_at_ms)
    return RecorderContext(source, archive, options.limits, until_ms=until_ms)
