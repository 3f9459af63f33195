"""The types that polling and fan-out share: where a read starts, and the records that Kinesis returns."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

import msgspec
from botocore.exceptions import HTTPClientError

from kinesis_vcr.model.timestamps import to_datetime


@dataclass(frozen=True)
class StartingPosition:
    """Where reading a shard starts. The default is its oldest record."""

    type: Literal["TRIM_HORIZON", "AT_TIMESTAMP", "AT_SEQUENCE_NUMBER", "AFTER_SEQUENCE_NUMBER"] = "TRIM_HORIZON"
    sequence_number: str | None = None
    timestamp_ms: int | None = None

    @classmethod
    def from_timestamp(cls, timestamp_ms: int) -> StartingPosition:
        """Start at the first record that arrived at or after `timestamp_ms`. Kinesis rejects a future time."""
        return cls("AT_TIMESTAMP", timestamp_ms=timestamp_ms)

    @classmethod
    def from_sequence_number(cls, sequence_number: str, *, inclusive: bool) -> StartingPosition:
        return cls("AT_SEQUENCE_NUMBER" if inclusive else "AFTER_SEQUENCE_NUMBER", sequence_number)

    def to_parameters(self, type_key: str, sequence_number_key: str) -> dict[str, object]:
        """Return the request parameters. GetShardIterator and SubscribeToShard name two of them differently."""
        parameters: dict[str, object] = {type_key: self.type}
        if self.sequence_number is not None:
            parameters[sequence_number_key] = self.sequence_number
        if self.timestamp_ms is not None:
            parameters["Timestamp"] = to_datetime(self.timestamp_ms)
        return parameters


class KinesisRecord(msgspec.Struct, rename="pascal", gc=False):
    """A record as Kinesis stores it, which may be a KPL aggregate."""

    sequence_number: str
    approximate_arrival_timestamp: float  # epoch seconds
    data: str  # Base64
    partition_key: str | None = None

    @property
    def arrival_time_ms(self) -> int:
        return round(self.approximate_arrival_timestamp * 1000)


class ResponseBody(msgspec.Struct, rename="pascal"):
    """A GetRecords response or a SubscribeToShard event."""

    records: list[KinesisRecord]
    millis_behind_latest: int | None = None
    next_shard_iterator: str | None = None
    continuation_sequence_number: str | None = None

    @property
    def is_shard_end(self) -> bool:
        return not (self.next_shard_iterator or self.continuation_sequence_number)


_BODY_DECODER = msgspec.json.Decoder(ResponseBody)


def decode_body(body: bytes) -> ResponseBody:
    """Decode `body` with the payloads left in Base64. botocore's parser would be most of the cost of reading."""
    try:
        return _BODY_DECODER.decode(body)
    except msgspec.DecodeError as error:
        raise HTTPClientError(error=f"the response body is not a page of records ({error})") from error


class ReadResponse(NamedTuple):
    body: ResponseBody
    service_time_ms: int  # a lower bound of the time at which Kinesis read the shard
    is_caught_up: bool  # whether the shard had no further record at that time


class ReadCursor(Protocol):
    """A position in one shard. It keeps the position when a call fails, so the call can be retried."""

    next_read_seconds: float  # the earliest time for the next read, on the monotonic clock

    def read_response(self) -> ReadResponse: ...

    def close(self) -> None: ...
