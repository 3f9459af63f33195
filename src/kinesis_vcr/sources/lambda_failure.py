"""The document that Lambda sends to an on-failure destination when it discards a batch of Kinesis records."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime
from typing import Any

import msgspec

from kinesis_vcr.model.position import SequenceNumber
from kinesis_vcr.model.timestamps import to_ms
from kinesis_vcr.model.window import Window
from kinesis_vcr.runtime.errors import UsageError

_BATCH_INFO_KEY = "KinesisBatchInfo"
# Arrival times are not monotonic within a shard, so a record of the batch can be outside those of its first and last.
_ARRIVAL_MARGIN_MS = 3_600_000


@dataclass(frozen=True)
class LambdaFailure:
    stream_arn: str
    shard_id: str
    first_sequence_number: str
    last_sequence_number: str
    search_window: Window  # holds every record of the batch


class _BatchInfo(msgspec.Struct, frozen=True, rename="camel"):
    stream_arn: str
    shard_id: str
    start_sequence_number: SequenceNumber
    end_sequence_number: SequenceNumber
    approximate_arrival_of_first_record: datetime
    approximate_arrival_of_last_record: datetime


def parse_lambda_failure(content: bytes | str, name: str = "The on-failure document") -> LambdaFailure:
    """Parse the document itself, or an SQS or SNS message that holds it. `name` is for error messages."""
    try:
        infos = {msgspec.convert(info, _BatchInfo) for info in _find_batch_infos(json.loads(content))}
    except msgspec.ValidationError as error:
        raise UsageError(f"{name} has an invalid {_BATCH_INFO_KEY}: {error}.") from None
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{name} is not a JSON document: {error}.") from None
    if len(infos) != 1:
        raise UsageError(f"{name} describes {len(infos)} batches. It must have exactly one {_BATCH_INFO_KEY}.")
    info = infos.pop()
    arrivals = info.approximate_arrival_of_first_record, info.approximate_arrival_of_last_record
    arrivals_ms = [to_ms(arrival.replace(tzinfo=arrival.tzinfo or UTC)) for arrival in arrivals]
    window = Window(max(min(arrivals_ms) - _ARRIVAL_MARGIN_MS, 0), max(arrivals_ms) + _ARRIVAL_MARGIN_MS)
    return LambdaFailure(info.stream_arn, info.shard_id, info.start_sequence_number, info.end_sequence_number, window)


def _find_batch_infos(value: Any) -> Iterator[Any]:
    """Yield each KinesisBatchInfo in `value`, also from JSON inside strings, as in the `Body` of an SQS message."""
    if isinstance(value, str) and _BATCH_INFO_KEY in value:
        with suppress(ValueError):
            yield from _find_batch_infos(json.loads(value))
    elif isinstance(value, dict) and _BATCH_INFO_KEY in value:
        yield value[_BATCH_INFO_KEY]
    elif isinstance(value, dict | list):
        for child in value.values() if isinstance(value, dict) else value:
            yield from _find_batch_infos(child)
