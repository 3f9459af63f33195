"""Read a shard with SubscribeToShard, as an enhanced fan-out consumer with a limit of its own."""

import time
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from typing import Any
from uuid import uuid4

import msgspec
from botocore.eventstream import EventStreamBuffer, ParserError
from botocore.exceptions import BotoCoreError, ClientError, HTTPClientError
from urllib3.exceptions import HTTPError

from kinesis_vcr.kinesis.read_responses import ReadResponse, ResponseBody, StartingPosition, decode_body
from kinesis_vcr.kinesis.service_clock import get_service_time_ms
from kinesis_vcr.runtime.aws import format_aws_error, get_error_code, translate_aws_errors
from kinesis_vcr.runtime.errors import VcrError
from kinesis_vcr.runtime.logs import get_logger

_ACTIVATION_TIMEOUT_SECONDS = 180
# An event that took this long to arrive was not waiting in a socket buffer, so it describes the present.
_FRESH_EVENT_WAIT_SECONDS = 0.5


def register_consumer(kinesis: Any, stream_arn: str, consumer_name: str) -> str:
    """Register the consumer `consumer_name` unless it exists, wait until it is active, and return its ARN."""
    consumer = {"StreamARN": stream_arn, "ConsumerName": consumer_name}
    with translate_aws_errors(f"Cannot register the fan-out consumer {consumer_name}"):
        with suppress(kinesis.exceptions.ResourceInUseException):
            kinesis.register_stream_consumer(**consumer)
            get_logger().info("registered a fan-out consumer", name=consumer_name)
        deadline = time.monotonic() + _ACTIVATION_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            description = kinesis.describe_stream_consumer(**consumer)["ConsumerDescription"]
            if description["ConsumerStatus"] == "ACTIVE":
                return str(description["ConsumerARN"])
            time.sleep(1)
    raise VcrError(f"The fan-out consumer {consumer_name} was not active after {_ACTIVATION_TIMEOUT_SECONDS} s.")


@contextmanager
def register_temporary_consumer(kinesis: Any, stream_arn: str) -> Iterator[str]:
    """Yield the ARN of a new consumer, and deregister it on any exit, because it is billed by the hour."""
    # Deregistering by name also removes a consumer whose registration response was lost.
    consumer_name = f"kinesis-vcr-{uuid4().hex[:16]}"
    may_exist = True
    try:
        try:
            consumer_arn = register_consumer(kinesis, stream_arn, consumer_name)
        except VcrError as error:
            cause = error.__cause__
            if isinstance(cause, ClientError) and cause.operation_name == "RegisterStreamConsumer":
                may_exist = get_error_code(cause) not in {"AccessDeniedException", "LimitExceededException"}
            raise
        yield consumer_arn
    finally:
        if may_exist:
            _deregister_consumer(kinesis, stream_arn, consumer_name)


def _deregister_consumer(kinesis: Any, stream_arn: str, consumer_name: str) -> None:
    try:
        with suppress(kinesis.exceptions.ResourceNotFoundException):
            kinesis.deregister_stream_consumer(StreamARN=stream_arn, ConsumerName=consumer_name)
    except KeyboardInterrupt, SystemExit:
        _deregister_consumer(kinesis, stream_arn, consumer_name)
        raise
    except (BotoCoreError, ClientError) as error:
        raise VcrError(
            f"Cannot deregister this run's fan-out consumer: {format_aws_error(error)} It is billed until you run: "
            f"aws kinesis deregister-stream-consumer --stream-arn {stream_arn} --consumer-name {consumer_name}"
        ) from error


class _FrameReader:
    """Reads an event stream one whole message at a time, so that botocore consumes only the initial response."""

    def __init__(self, body: Any) -> None:
        self._body = body
        self.close = body.close

    def stream(self) -> Iterator[bytes]:
        while length := self._body.read(4):
            yield length + self._body.read(int.from_bytes(length) - len(length))


def install_frame_reader(kinesis: Any) -> None:
    """Make the client `kinesis` return the undecoded events of SubscribeToShard under the key "Frames"."""

    def wrap_body(response_dict: dict[str, Any], customized_response_dict: dict[str, Any], **_: Any) -> None:
        if response_dict["status_code"] == 200:
            customized_response_dict["Frames"] = response_dict["body"] = _FrameReader(response_dict["body"])

    kinesis.meta.events.register("before-parse.kinesis.SubscribeToShard", wrap_body)


class FanOutCursor:
    def __init__(self, kinesis: Any, consumer_arn: str, shard_id: str, start: StartingPosition) -> None:
        self._kinesis = kinesis
        self._consumer_arn = consumer_arn
        self._shard_id = shard_id
        self._position = start
        self._subscription: Generator[ReadResponse] | None = None
        self.next_read_seconds = 0.0

    def read_response(self) -> ReadResponse:
        # Kinesis ends a subscription after 5 minutes. One that has raised an error is exhausted too.
        response = next(self._subscription, None) if self._subscription else None
        if response is None:
            self._subscription = self._subscribe()
            response = next(self._subscription, None)
        if response is None:
            raise HTTPClientError(error="the subscription ended before its first event")
        if sequence_number := response.body.continuation_sequence_number:
            self._position = StartingPosition.from_sequence_number(sequence_number, inclusive=False)
        return response

    def close(self) -> None:
        if self._subscription:
            self._subscription.close()

    def _subscribe(self) -> Generator[ReadResponse]:
        position = self._position.to_parameters("Type", "SequenceNumber")
        try:
            started = time.monotonic()
            response = self._kinesis.subscribe_to_shard(
                ConsumerARN=self._consumer_arn, ShardId=self._shard_id, StartingPosition=position
            )
            clock_offset_ms = get_service_time_ms(response) - time.monotonic() * 1000
            read_at = started
            messages = EventStreamBuffer()
            with closing(response["EventStream"]):
                waiting_since = time.monotonic()
                for frame in response["Frames"].stream():
                    if time.monotonic() - waiting_since >= _FRESH_EVENT_WAIT_SECONDS:
                        read_at = time.monotonic()
                    messages.add_data(frame)
                    for body in map(_decode_event, messages):
                        yield ReadResponse(body, int(read_at * 1000 + clock_offset_ms), body.millis_behind_latest == 0)
                    waiting_since = time.monotonic()
        except (HTTPError, ParserError) as error:
            raise HTTPClientError(error=error) from error


def _decode_event(message: Any) -> ResponseBody:
    if message.headers.get(":message-type") == "event":
        return decode_body(message.payload)
    code = message.headers.get(":exception-type") or message.headers.get(":error-code")
    error_message = msgspec.json.decode(message.payload or b"{}").get("message") or ""
    raise ClientError({"Error": {"Code": code, "Message": error_message}}, "SubscribeToShard")
