"""Read a shard with GetRecords. All polling consumers of a shard share a limit of 5 calls and 2 MiB per second."""

import threading
import time
from dataclasses import dataclass
from http import HTTPStatus
from typing import Any

import msgspec
from botocore.exceptions import ClientError

from kinesis_vcr.kinesis.error_responses import parse_error_response
from kinesis_vcr.kinesis.read_responses import ReadResponse, ResponseBody, StartingPosition, decode_body
from kinesis_vcr.kinesis.service_clock import estimate_service_time_ms
from kinesis_vcr.kinesis.stream_identifier import StreamIdentifier
from kinesis_vcr.runtime.aws import get_error_code
from kinesis_vcr.runtime.direct_requests import DirectRequester, RequestTemplate

_MIB = 1024 * 1024
# A throttled cursor yields to the other consumers, but stays above the write limit so that it does not fall behind.
_CONTENDED_BYTES_PER_SECOND = _MIB * 5 // 4
_CONTENTION_SECONDS = 30
_MIN_CALL_INTERVAL_SECONDS = 0.4  # half of the limit
_INITIAL_RECORD_LIMIT = 4  # the record size is unknown before the first response
_MAX_RECORD_LIMIT = 10_000
_NEAR_TIP_MS = 1000


@dataclass(frozen=True)
class PollingRate:
    """How fast a cursor polls. The default uses at most half of the shard's limit."""

    bytes_per_second: int = _MIB
    response_bytes: int = _MIB // 2  # a large response throttles other consumers until the limit has refilled
    tip_interval_seconds: float = _MIN_CALL_INTERVAL_SECONDS  # between calls, once caught up
    idle_interval_seconds: float = _MIN_CALL_INTERVAL_SECONDS  # empty responses double the interval up to this


SHARED_RATE = PollingRate()
# An open-ended reader must exceed the write limit of 1 MiB/s, or it could never catch up on a full shard.
FOLLOW_RATE = PollingRate(_MIB * 19 // 10, _MIB, 0.5, 1)
RECORDER_RATE = PollingRate(_MIB * 19 // 10, _MIB * 3 // 2, 1, 8)


class PollingClient:
    """Sends GetRecords without botocore's client, which would cost more CPU than decoding a full response."""

    def __init__(self, session: Any, kinesis: Any) -> None:
        self.kinesis = kinesis
        self._requester = DirectRequester(session, kinesis)
        self._templates: dict[str | None, RequestTemplate] = {}  # by stream ARN, which can change the host name
        self._template_lock = threading.Lock()

    def get_records(self, iterator: str, limit: int, stream_arn: str | None) -> tuple[ResponseBody, int]:
        """Make one attempt. Return the response's body, and the service's time in epoch milliseconds."""
        parameters = {"ShardIterator": iterator, "Limit": limit} | ({"StreamARN": stream_arn} if stream_arn else {})
        with self._template_lock:
            if stream_arn not in self._templates:
                self._templates[stream_arn] = self._requester.resolve_template("GetRecords", **parameters)
        response = self._requester.send("POST", self._templates[stream_arn], msgspec.json.encode(parameters))
        if response.status_code != HTTPStatus.OK:
            raise parse_error_response("GetRecords", response.status_code, response.content)
        service_time_ms = estimate_service_time_ms(response.headers.get("date"))
        return decode_body(response.content), service_time_ms


class PollingCursor:
    def __init__(
        self, client: PollingClient, stream: StreamIdentifier, shard_id: str, start: StartingPosition, rate: PollingRate
    ) -> None:
        self._client = client
        self._stream = stream
        self._shard_id = shard_id
        self._position = start
        self._rate = rate
        self._iterator: str | None = None
        self._record_limit = _INITIAL_RECORD_LIMIT
        self._contended_until = 0.0
        self._interval_seconds = 0.0
        self.next_read_seconds = 0.0

    def read_response(self) -> ReadResponse:
        # A failed call keeps the iterator, which alone holds the progress through empty responses.
        try:
            return self._get_records()
        except ClientError as error:
            if get_error_code(error) == "ExpiredIteratorException":
                self._iterator = None
            elif get_error_code(error) == "ProvisionedThroughputExceededException":
                self._contended_until = time.monotonic() + _CONTENTION_SECONDS
            raise

    def close(self) -> None:
        self._iterator = None

    def _get_records(self) -> ReadResponse:
        if self._iterator is None:
            position = self._position.to_parameters("ShardIteratorType", "StartingSequenceNumber")
            self._iterator = self._client.kinesis.get_shard_iterator(
                ShardId=self._shard_id, **position, **self._stream.request_parameters
            )["ShardIterator"]
        started = time.monotonic()
        body, service_time_ms = self._client.get_records(self._iterator, self._record_limit, self._stream.arn)
        latency_ms = round((time.monotonic() - started) * 1000)
        # MillisBehindLatest is coarse, so more records may follow a full response even when it is 0.
        is_caught_up = body.millis_behind_latest == 0 and len(body.records) < self._record_limit
        self._iterator = body.next_shard_iterator
        if body.records:
            self._position = StartingPosition.from_sequence_number(body.records[-1].sequence_number, inclusive=False)
        self._update_rate(body, is_caught_up)
        self.next_read_seconds = started + self._interval_seconds
        return ReadResponse(body, service_time_ms - latency_ms, is_caught_up)

    def _update_rate(self, body: ResponseBody, is_caught_up: bool) -> None:
        rate = self._rate
        byte_count = sum([len(record.data) for record in body.records]) * 3 // 4
        # On a busy shard, records arrive during the call. They are no reason to poll faster.
        is_near_tip = 0 < len(body.records) < self._record_limit and (body.millis_behind_latest or 0) <= _NEAR_TIP_MS
        if body.records:
            record_limit = rate.response_bytes * len(body.records) // (byte_count + 1)
            self._record_limit = min(max(record_limit, 1), _MAX_RECORD_LIMIT)
        if is_near_tip:
            interval = rate.tip_interval_seconds
        elif is_caught_up:
            interval = min(max(2 * self._interval_seconds, rate.tip_interval_seconds), rate.idle_interval_seconds)
        else:
            interval = _MIN_CALL_INTERVAL_SECONDS
        bytes_per_second = rate.bytes_per_second
        if time.monotonic() < self._contended_until:
            bytes_per_second = min(bytes_per_second, _CONTENDED_BYTES_PER_SECOND)
        self._interval_seconds = max(interval, byte_count / bytes_per_second)
