"""The shapes of Kinesis requests and replies. Times on the wire are epoch seconds."""

import struct
from base64 import b64decode, b64encode
from typing import Annotated, Any
from zlib import crc32

import msgspec

from kinesis_vcr.emulator.streams import ServiceError, Shard, Stream, make_argument_error

Json = dict[str, Any]
JSON_TYPE = "application/x-amz-json-1.1"
EVENT_STREAM_TYPE = "application/vnd.amazon.eventstream"


class Entry(msgspec.Struct, rename="pascal", gc=False):
    data: bytes
    partition_key: Annotated[str, msgspec.Meta(min_length=1, max_length=256)] | None = None
    explicit_hash_key: Annotated[str, msgspec.Meta(pattern=r"^(0|[1-9][0-9]{0,38})$")] | None = None


class ReadRecord(msgspec.Struct, rename="pascal", omit_defaults=True, gc=False):
    sequence_number: str
    approximate_arrival_timestamp: float
    data: bytes
    partition_key: str | None = None


class _PutRecordsRequest(msgspec.Struct):
    Records: Annotated[list[Entry], msgspec.Meta(min_length=1, max_length=500)]
    StreamName: str | None = None
    StreamARN: str | None = None


class _Request(Json):
    def __missing__(self, name: str) -> Any:
        raise ServiceError("ValidationException", f"{name} is required.")


def parse_request(action: str, body: bytes) -> Json:
    """Decode a request. Either kind of put gets its entries, checked, under `Records`."""
    try:
        if action == "PutRecords":
            return msgspec.structs.asdict(msgspec.json.decode(body, type=_PutRecordsRequest))
        request = _Request(msgspec.json.decode(body, type=Json))
        if action == "PutRecord":
            request["Records"] = [msgspec.convert(request, Entry)]
    except msgspec.ValidationError as error:
        raise ServiceError("ValidationException", str(error)) from None
    except msgspec.DecodeError:
        raise ServiceError("SerializationException", "The body is not JSON; turn CBOR off.") from None
    return request


def encode_token(content: Json) -> str:
    """Pack a shard iterator or a paging token."""
    return b64encode(msgspec.json.encode(content)).decode()


def decode_token(token: str) -> Json:
    try:
        return _Request(msgspec.json.decode(b64decode(token), type=Json))
    except ValueError, msgspec.DecodeError:
        raise make_argument_error("The iterator or token is not valid.") from None


def encode_error_response(error: ServiceError) -> tuple[int, bytes]:
    status = {"InternalFailureException": 500, "ServiceUnavailable": 503}.get(error.code, 400)
    return status, msgspec.json.encode({"__type": error.code, "message": str(error)})


def encode_event_message(event_type: str, payload: Json) -> bytes:
    """Frame one message of an AWS event stream."""
    fields = {b":message-type": "event", b":event-type": event_type, b":content-type": JSON_TYPE}
    string_type = 7
    headers = b"".join(
        bytes([len(name)]) + name + struct.pack(">BH", string_type, len(value)) + value.encode()
        for name, value in fields.items()
    )
    body = msgspec.json.encode(payload)
    prelude = struct.pack(">II", 16 + len(headers) + len(body), len(headers))
    message = prelude + struct.pack(">I", crc32(prelude)) + headers + body
    return message + struct.pack(">I", crc32(message))


def describe_stream(stream: Stream) -> Json:
    return {
        "StreamName": stream.name,
        "StreamARN": stream.arn,
        "StreamStatus": "ACTIVE",
        "StreamModeDetails": {"StreamMode": stream.mode},
        "StreamCreationTimestamp": stream.created_at_ms / 1000,
        "RetentionPeriodHours": stream.retention_hours,
        "EnhancedMonitoring": [{"ShardLevelMetrics": []}],
        "EncryptionType": "NONE",
    }


def describe_shard(shard: Shard) -> Json:
    sequence_range = {"StartingSequenceNumber": str(shard.first_sequence)}
    if shard.closed_at_ms is not None:
        sequence_range["EndingSequenceNumber"] = shard.format_sequence_number(shard.end_offset)
    parents = dict(zip(("ParentShardId", "AdjacentParentShardId"), shard.parents, strict=False))
    return {
        "ShardId": shard.id,
        "HashKeyRange": _describe_hash_range(shard),
        "SequenceNumberRange": sequence_range,
        **parents,
    }


def describe_child(shard: Shard) -> Json:
    return {"ShardId": shard.id, "HashKeyRange": _describe_hash_range(shard), "ParentShards": shard.parents}


def _describe_hash_range(shard: Shard) -> Json:
    return {"StartingHashKey": str(shard.starting_hash_key), "EndingHashKey": str(shard.ending_hash_key)}
