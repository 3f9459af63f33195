"""The one loop that reads a shard, by polling or by enhanced fan-out.

Every record after the starting position is yielded once and in order, whatever fails in between. An empty page is not
the end: Kinesis can return hundreds of them while it crosses a period without records.
"""

import time
from collections.abc import Callable, Generator
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import dataclass
from threading import Event
from typing import Any

from botocore.exceptions import BotoCoreError, ClientError

from kinesis_vcr.kinesis.fan_out import FanOutCursor, install_frame_reader
from kinesis_vcr.kinesis.polling import SHARED_RATE, PollingClient, PollingCursor, PollingRate
from kinesis_vcr.kinesis.read_responses import KinesisRecord, ReadCursor, ReadResponse, StartingPosition
from kinesis_vcr.kinesis.service_clock import MAX_CLOCK_ERROR_MS
from kinesis_vcr.kinesis.stream_identifier import StreamIdentifier
from kinesis_vcr.runtime.aws import Aws, format_aws_error, get_error_code, is_retryable_error
from kinesis_vcr.runtime.errors import VcrError
from kinesis_vcr.runtime.logs import get_logger
from kinesis_vcr.runtime.process_limits import raise_open_file_limit
from kinesis_vcr.runtime.retry import call_with_retry

# A record becomes readable shortly after its arrival time.
_PROPAGATION_DELAY_MS = 1000
# Arrival times can decrease within a shard, so one arrival time proves only that this much earlier has been read.
_MAX_ARRIVAL_REGRESSION_MS = 5000
_READ_TIMEOUT_SECONDS = 30
_MAX_CONNECTIONS = 10_000  # the pool opens only as many as are in use at once
# ResourceInUseException refuses a second subscription within 5 s of the first.
_REOPEN_ERROR_CODES = {"ExpiredIteratorException", "ResourceInUseException"}


@dataclass(frozen=True)
class ShardPage:
    """One response of Kinesis. Its times are in epoch milliseconds on the service's clock."""

    records: list[KinesisRecord]
    millis_behind_latest: int | None
    service_time_ms: int  # a lower bound of the time at which Kinesis read the shard
    read_through_ms: int  # no later page has a record that arrived before this time; 0 while unknown
    is_caught_up: bool  # whether the shard had no further record at `service_time_ms`
    is_shard_end: bool  # whether this is the last page of a closed shard


class ShardReadError(VcrError):
    """Reading failed with an error that is not retryable, or for longer than the timeout. `__cause__` is that error."""


@dataclass(frozen=True)
class ShardReader:
    """Reads the shards of one stream. Threads can share it. With `consumer_arn` it uses fan-out instead of polling."""

    client: PollingClient  # from `create_read_client`
    stream: StreamIdentifier
    rate: PollingRate = SHARED_RATE
    consumer_arn: str | None = None
    retry_timeout_seconds: float = 120  # for one page; `math.inf` waits out any outage
    acquire_read_slot: Callable[[], AbstractContextManager[object]] = nullcontext  # held during each attempt

    def read_pages(self, shard_id: str, start: StartingPosition, stop: Event | None = None) -> Generator[ShardPage]:
        """Yield the pages of `shard_id` from `start`, empty ones included, until the shard ends or `stop` is set."""
        stop = stop or Event()
        read_through_ms = 0
        # The estimate of the service's clock can be fast, and then Kinesis rejects a start time of "now" at first.
        clock_deadline = time.monotonic() + MAX_CLOCK_ERROR_MS / 1000 if start.timestamp_ms else 0

        def is_retryable(error: BaseException) -> bool:
            if get_error_code(error) == "InvalidArgumentException":
                return time.monotonic() < clock_deadline
            return get_error_code(error) in _REOPEN_ERROR_CODES or is_retryable_error(error)

        with closing(self._create_cursor(shard_id, start)) as cursor:
            while not stop.is_set():
                response = self._read_response(cursor, shard_id, is_retryable, stop)
                if response is None:
                    return
                body = response.body
                read_through_ms = max(read_through_ms, _compute_read_through_ms(response))
                yield ShardPage(
                    records=body.records,
                    millis_behind_latest=body.millis_behind_latest,
                    service_time_ms=response.service_time_ms,
                    read_through_ms=read_through_ms,
                    is_caught_up=response.is_caught_up,
                    is_shard_end=body.is_shard_end,
                )
                if body.is_shard_end:
                    return
                del response, body  # frees the records during the wait
                stop.wait(cursor.next_read_seconds - time.monotonic())

    def _create_cursor(self, shard_id: str, start: StartingPosition) -> ReadCursor:
        if self.consumer_arn:
            return FanOutCursor(self.client.kinesis, self.consumer_arn, shard_id, start)
        return PollingCursor(self.client, self.stream, shard_id, start, self.rate)

    def _read_response(
        self, cursor: ReadCursor, shard_id: str, is_retryable: Callable[[BaseException], bool], stop: Event
    ) -> ReadResponse | None:
        """Return the next response of `cursor`, or None if `stop` was set while a call was being retried."""

        def attempt_read() -> ReadResponse:
            with self.acquire_read_slot():
                return cursor.read_response()

        def log_retry(error: BaseException) -> None:
            cause = get_error_code(error) or type(error).__name__
            get_logger().debug("retrying a read", shard=shard_id, cause=cause)

        try:
            return call_with_retry(
                attempt_read,
                timeout_seconds=self.retry_timeout_seconds,
                is_retryable=is_retryable,
                on_retry=log_retry,
                stop=stop,
            )
        except (BotoCoreError, ClientError) as error:
            if stop.is_set() and is_retryable(error):
                return None
            raise ShardReadError(f"Cannot read {shard_id} of {self.stream}: {format_aws_error(error)}") from error


def create_read_client(aws: Aws, session: Any = None) -> PollingClient:
    """Return a client for a `ShardReader`. It makes one attempt per call, because the reader retries."""
    raise_open_file_limit()  # each shard that is being read can hold a connection
    session = session or aws.create_session()
    kinesis = aws.create_client(
        "kinesis",
        session=session,
        max_pool_connections=_MAX_CONNECTIONS,
        read_timeout=_READ_TIMEOUT_SECONDS,
        parameter_validation=False,
        retries={"total_max_attempts": 1},
    )
    install_frame_reader(kinesis)
    return PollingClient(session, kinesis)


def _compute_read_through_ms(response: ReadResponse) -> int:
    body = response.body
    # The minimum is used so that one record with a stray arrival time cannot advance the result.
    arrival_ms = round(min([record.approximate_arrival_timestamp for record in body.records], default=0) * 1000)
    if response.is_caught_up:
        return max(response.service_time_ms, arrival_ms) - _PROPAGATION_DELAY_MS
    if body.records:
        return arrival_ms - _MAX_ARRIVAL_REGRESSION_MS
    if body.millis_behind_latest is None:
        return 0
    return response.service_time_ms - body.millis_behind_latest - _MAX_ARRIVAL_REGRESSION_MS
