"""The messages that the daemon sends to a record processor, one JSON object per line.

They replace kclpy's message classes, which build several Python objects for every record.
"""

from typing import Any

import msgspec
import pyarrow as pa

from kinesis_vcr.kinesis.read_responses import KinesisRecord
from kinesis_vcr.payloads.rows import build_rows
from kinesis_vcr.runtime.errors import VcrError
from kinesis_vcr.sources.deaggregation import deaggregate_records

# The sub-sequence number with which daemon/RecorderDaemon.java marks an aggregate that it has not parsed.
UNPARSED_AGGREGATE = 2**31 - 1


class DaemonRecord(msgspec.Struct, rename="camel", gc=False):
    data: str  # Base64
    sequence_number: str
    arrival_time_ms: int = msgspec.field(name="approximateArrivalTimestamp")
    sub_sequence_number: int = 0
    partition_key: str | None = None


class _Message(msgspec.Struct, rename="camel", tag_field="action", kw_only=True):
    checkpointer: Any = None  # kclpy's Checkpointer, which is valid during the callback

    @property
    def action(self) -> str:
        return str(self.__struct_config__.tag)


class Initialize(_Message, tag="initialize"):
    shard_id: str
    sequence_number: str | None = None
    sub_sequence_number: int | None = None


class ProcessRecords(_Message, tag="processRecords"):
    records: list[DaemonRecord]
    millis_behind_latest: int | None = None
    line_bytes: int = 0


class ShutdownRequested(_Message, tag="shutdownRequested"):
    pass


class ShardEnded(_Message, tag="shardEnded"):
    pass


class LeaseLost(_Message, tag="leaseLost"):
    pass


class CheckpointReply(_Message, tag="checkpoint"):
    error: str | None = None


Message = Initialize | ProcessRecords | ShutdownRequested | ShardEnded | LeaseLost | CheckpointReply
_DECODER = msgspec.json.Decoder(Message)


def decode_message(line: memoryview) -> Message:
    try:
        message: Message = _DECODER.decode(line)
    except (msgspec.DecodeError, UnicodeError) as error:
        raise VcrError(
            f"The input is not a message of the KCL daemon ({type(error).__name__}: {str(error)[:200]}). "
            "The daemon runs `kinesis-vcr processor`; to record a stream, run `kinesis-vcr record`."
        ) from error
    if isinstance(message, ProcessRecords):
        message.line_bytes = len(line)
    return message


def convert_records(records: list[DaemonRecord]) -> pa.Table:
    """Return one row per user record. The stock daemon has de-aggregated `records` already; ours has not."""
    sub_sequence_numbers = [record.sub_sequence_number for record in records]
    if UNPARSED_AGGREGATE in sub_sequence_numbers:
        return deaggregate_records(
            [
                KinesisRecord(record.sequence_number, record.arrival_time_ms / 1000, record.data, record.partition_key)
                for record in records
            ]
        )
    return build_rows(
        [record.sequence_number for record in records],
        sub_sequence_numbers,
        [record.partition_key for record in records],
        [record.arrival_time_ms for record in records],
        [record.data for record in records],
    )
