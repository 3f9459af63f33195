"""The recorded stream: its identity, shards, retention period and clock."""

import threading
import time
from itertools import islice
from typing import Any

from kinesis_vcr.archive.format.shard_metadata import ShardStart
from kinesis_vcr.kinesis.read_responses import StartingPosition
from kinesis_vcr.kinesis.service_clock import get_service_time_ms
from kinesis_vcr.kinesis.shard_reader import ShardPage, ShardReader, ShardReadError, create_read_client
from kinesis_vcr.kinesis.shards import Shard, StreamSummary, describe_stream, list_shards
from kinesis_vcr.kinesis.stream_identifier import StreamIdentifier
from kinesis_vcr.record.retention import OldestRecord
from kinesis_vcr.runtime.aws import Aws, get_error_code
from kinesis_vcr.runtime.errors import VcrError

_MAX_OLDEST_RECORD_PAGES = 25
# The oldest records expire while a recorder starts, so a new recording does not claim this much after the horizon.
_STARTUP_MARGIN_MS = 300_000
_LISTING_TIMEOUT_SECONDS = 120
_LISTING_INTERVAL_SECONDS = 1
_READ_TIMEOUT_SECONDS = 10
_CLOCK_SYNC_INTERVAL_SECONDS = 3600  # a monotonic clock drifts by up to 0.2 s in this time


class ShardExpiredError(VcrError):
    """The shard was closed longer ago than the retention period, and Kinesis no longer describes it."""


class ServiceClock:
    """The time according to Kinesis, in epoch milliseconds. Arrival times must not be compared to the host's clock."""

    def __init__(self) -> None:
        self._offset_ms = 0

    def synchronize(self, parsed: dict[str, Any], **_: Any) -> None:
        """Set the clock from the boto3 response `parsed`. This is a handler of botocore's after-call event."""
        self._offset_ms = get_service_time_ms(parsed) - time.monotonic_ns() // 1_000_000

    def get_now_ms(self) -> int:
        return time.monotonic_ns() // 1_000_000 + self._offset_ms


def open_source_stream(aws: Aws, stream: StreamIdentifier, session: Any = None) -> SourceStream:
    """Describe `stream` and list its shards. `session` is a boto3 session to share with other clients."""
    session = session or aws.create_session()
    kinesis, clock = aws.create_client("kinesis", session=session), ServiceClock()
    kinesis.meta.events.register("after-call.kinesis.DescribeStreamSummary", clock.synchronize)
    reader = ShardReader(create_read_client(aws, session), stream, retry_timeout_seconds=_READ_TIMEOUT_SECONDS)
    return SourceStream(kinesis, reader, clock, describe_stream(kinesis, stream), list_shards(kinesis, stream))


def open_own_stream(aws: Aws, stream: StreamIdentifier, session: Any = None) -> SourceStream:
    """Open `stream` by name in the caller's account, as the daemon does. Raise VcrError for the ARN of another."""
    advice = (
        "The KCL daemon reads only streams of the account whose credentials it has. "
        f"Use a profile or role of account {stream.account}."
    )
    try:
        source = open_source_stream(aws, StreamIdentifier(stream.name), session)
    except VcrError as error:
        if stream.arn and get_error_code(error.__cause__) == "ResourceNotFoundException":
            raise VcrError(
                f"The stream {stream} does not exist, or is in another account than these credentials. {advice}"
            ) from error
        raise
    if stream.arn and stream.arn != source.summary.arn:
        raise VcrError(f"{stream} is in another account: here that name means {source.summary.arn}. {advice}")
    return source


class SourceStream:
    """Threads can share it. `summary` and `shards` (by ID) are those of the last `refresh`."""

    def __init__(
        self, kinesis: Any, reader: ShardReader, clock: ServiceClock, summary: StreamSummary, shards: list[Shard]
    ) -> None:
        self.kinesis = kinesis
        self.identifier = reader.stream
        self.clock = clock
        self.summary = summary
        self.shards = {shard.id: shard for shard in shards}
        self.reader = reader
        self._refresh_lock = threading.RLock()
        self._refreshed_at_seconds = time.monotonic()

    def get_horizon_ms(self) -> int:
        """Return the time before which records may have expired."""
        return self.clock.get_now_ms() - self.summary.retention_ms

    def get_earliest_start_ms(self) -> int:
        """Return the earliest time from which a recording that starts now is certain to be complete."""
        return max(self.get_horizon_ms() + _STARTUP_MARGIN_MS, self.summary.created_at_ms)

    def refresh(self) -> None:
        """Update the summary, the shards and the clock. Raise VcrError if the stream was deleted."""
        with self._refresh_lock:
            summary = describe_stream(self.kinesis, self.identifier)
            if summary.created_at_ms != self.summary.created_at_ms or summary.status == "DELETING":
                raise VcrError(
                    f"The stream {self.identifier} was deleted while it was being recorded. Record a new stream of "
                    "that name to a new prefix (--archive), with a lease table of its own (--application-name)."
                )
            self.summary = summary
            self.shards = {shard.id: shard for shard in list_shards(self.kinesis, self.identifier)}
            self._refreshed_at_seconds = time.monotonic()

    def refresh_if_stale(self, max_age_seconds: float = _CLOCK_SYNC_INTERVAL_SECONDS) -> None:
        with self._refresh_lock:
            if time.monotonic() - self._refreshed_at_seconds >= max_age_seconds:
                self.refresh()

    def build_shard_start(self, shard_id: str, start_ms: int | None) -> ShardStart:
        """Return the start document of a shard whose recording begins at `start_ms`, or at its oldest record."""
        shard = self.shards.get(shard_id) or self._wait_for_shard(shard_id)
        return ShardStart(
            stream_arn=self.summary.arn,
            stream_created_at_ms=self.summary.created_at_ms,
            starting_hash_key=str(shard.hash_start),
            ending_hash_key=str(shard.hash_end),
            parents=shard.parents,
            starting_sequence_number=shard.starting_sequence_number,
            routes_by_partition_key=self.summary.routes_by_partition_key,
            began_at_ms=max(start_ms or 0, self.get_earliest_start_ms()),
        )

    def find_oldest_record(self, shard_id: str) -> OldestRecord | None:
        """Return the first record that the shard still holds, or None if its first pages have none."""
        for page in self.read_first_pages(shard_id, _MAX_OLDEST_RECORD_PAGES):
            if page.records:
                return OldestRecord(int(page.records[0].sequence_number), page.records[0].arrival_time_ms)
        return None

    def read_first_pages(self, shard_id: str, max_page_count: int) -> list[ShardPage]:
        """Read from the trim horizon to the first record or the tip. The list is empty if the shard does not exist."""
        pages = []
        try:
            for page in islice(self.reader.read_pages(shard_id, StartingPosition()), max_page_count):
                pages.append(page)
                if page.records or page.is_caught_up:
                    break
        except ShardReadError as error:
            if get_error_code(error.__cause__) != "ResourceNotFoundException":
                raise
        return pages

    def _wait_for_shard(self, shard_id: str) -> Shard:
        """Wait until ListShards, which is eventually consistent, has a new shard. Raise for one that has expired."""
        deadline = time.monotonic() + _LISTING_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            self.refresh()
            if shard := self.shards.get(shard_id):
                return shard
            # Shard IDs increase, so a shard with a higher ID than every listed one is new.
            if shard_id < max(self.shards) and not self.read_first_pages(shard_id, 1):
                raise ShardExpiredError(f"{shard_id} of {self.identifier} has expired.")
            time.sleep(_LISTING_INTERVAL_SECONDS)
        raise VcrError(
            f"ListShards did not return {shard_id} of {self.identifier} within {_LISTING_TIMEOUT_SECONDS} s. "
            "Check that the lease table (--application-name) belongs to this stream."
        )
