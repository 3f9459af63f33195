"""The Kinesis API of one region, over streams in memory. It never throttles, and changes take effect at once.

Each action is the method of the same name. All run on one event loop, so each is atomic.
"""

import re
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from kinesis_vcr.emulator import protocol
from kinesis_vcr.emulator.protocol import Entry, Json
from kinesis_vcr.emulator.streams import (
    HASH_SPACE,
    MIB,
    ServiceError,
    Shard,
    Stream,
    compute_record_size,
    make_argument_error,
)

ACCOUNT = "123456789012"  # moto's default account
MAX_CALL_BYTES = 10 * MIB
MAX_PAGE_RECORDS = 10_000
_MAX_SHARDS_PER_PAGE = 1000

Action = Callable[[Any, Json], Json]
_ACTIONS: dict[str, str] = {}


def register_action(method: Action) -> Action:
    """Serve `method` under its API name, such as ListShards for `list_shards`."""
    _ACTIONS[method.__name__.title().replace("_", "")] = method.__name__
    return method


def read_clock_ms() -> int:
    return time.time_ns() // 1_000_000


class Page(NamedTuple):
    reply: Json
    next_offset: int | None  # None once a closed shard is exhausted


class KinesisService:
    iterator_lifetime_seconds = 300.0
    # As in Kinesis, a long period without records takes many empty pages to cross. One page covers this much.
    empty_page_span_ms = 2 * 3_600_000

    def __init__(self, region: str) -> None:
        self.region = region
        self.streams: dict[str, Stream] = {}

    def call(self, name: str, request: Json) -> Json:
        if name not in _ACTIONS:
            raise ServiceError("UnknownOperationException", f"The local Kinesis does not implement {name}.")
        reply: Json = getattr(self, _ACTIONS[name])(request)
        return reply

    def format_arn(self, name: str) -> str:
        return f"arn:aws:kinesis:{self.region}:{ACCOUNT}:stream/{name}"

    def get_stream(self, name: str) -> Stream:
        if name not in self.streams:
            raise ServiceError("ResourceNotFoundException", f"Stream {name} under account {ACCOUNT} not found.")
        stream = self.streams[name]
        stream.expire(read_clock_ms())
        return stream

    def resolve_stream(self, request: Json) -> Stream:
        arn = request.get("StreamARN")
        if not arn and not request.get("StreamName"):
            raise make_argument_error("StreamName or StreamARN is required.")
        stream = self.get_stream(arn.rpartition("/")[2] if arn else request["StreamName"])
        if arn and arn != stream.arn:
            raise ServiceError("ResourceNotFoundException", f"Stream {arn} not found.")
        return stream

    @register_action
    def create_stream(self, request: Json) -> Json:
        name = request["StreamName"]
        if not re.fullmatch(r"[a-zA-Z0-9_.-]{1,128}", name):
            raise ServiceError("ValidationException", "StreamName must match [a-zA-Z0-9_.-]{1,128}.")
        if name in self.streams:
            raise ServiceError("ResourceInUseException", f"Stream {name} under account {ACCOUNT} already exists.")
        stream = self.streams[name] = Stream(self.format_arn(name), request.get("ShardCount", 4), read_clock_ms())
        stream.mode = request.get("StreamModeDetails", {}).get("StreamMode", stream.mode)
        stream.distribution = request.get("RecordDistributionStrategy", stream.distribution)
        stream.max_record_bytes = request.get("MaxRecordSizeInKiB", 1024) * 1024
        return {}

    @register_action
    def delete_stream(self, request: Json) -> Json:
        del self.streams[self.resolve_stream(request).name]
        return {}

    @register_action
    def list_streams(self, request: Json) -> Json:
        return {"StreamNames": sorted(self.streams), "HasMoreStreams": False}

    @register_action
    def describe_stream(self, request: Json) -> Json:
        stream = self.resolve_stream(request)
        shards = [protocol.describe_shard(shard) for shard in stream.shards.values()]
        return {"StreamDescription": {**protocol.describe_stream(stream), "Shards": shards, "HasMoreShards": False}}

    @register_action
    def describe_stream_summary(self, request: Json) -> Json:
        stream = self.resolve_stream(request)
        summary = protocol.describe_stream(stream)
        summary["OpenShardCount"] = len(stream.open_shards)
        summary["MaxRecordSizeInKiB"] = stream.max_record_bytes // 1024
        if stream.mode == "ON_DEMAND":
            summary["RecordDistributionStrategy"] = stream.distribution
        return {"StreamDescriptionSummary": summary}

    @register_action
    def increase_stream_retention_period(self, request: Json) -> Json:
        """Accept any period, unlike Kinesis, so that a test can expire records at once with 0 hours."""
        stream = self.resolve_stream(request)
        stream.retention_hours = request["RetentionPeriodHours"]
        stream.expire(read_clock_ms())
        return {}

    @register_action
    def decrease_stream_retention_period(self, request: Json) -> Json:
        return self.increase_stream_retention_period(request)

    @register_action
    def update_max_record_size(self, request: Json) -> Json:
        self.resolve_stream(request).max_record_bytes = request["MaxRecordSizeInKiB"] * 1024
        return {}

    @register_action
    def split_shard(self, request: Json) -> Json:
        stream = self.resolve_stream(request)
        stream.split(stream.get_shard(request["ShardToSplit"]), int(request["NewStartingHashKey"]), read_clock_ms())
        return {}

    @register_action
    def merge_shards(self, request: Json) -> Json:
        stream = self.resolve_stream(request)
        stream.merge(
            stream.get_shard(request["ShardToMerge"]),
            stream.get_shard(request["AdjacentShardToMerge"]),
            read_clock_ms(),
        )
        return {}

    @register_action
    def update_shard_count(self, request: Json) -> Json:
        stream = self.resolve_stream(request)
        current, target = len(stream.open_shards), request["TargetShardCount"]
        if not current / 2 <= target <= current * 2:
            raise make_argument_error(f"UpdateShardCount can at most halve or double the {current} open shards.")
        stream.scale(target, read_clock_ms())
        return {"StreamName": stream.name, "CurrentShardCount": current, "TargetShardCount": target}

    @register_action
    def list_shards(self, request: Json) -> Json:
        max_results = request.get("MaxResults", _MAX_SHARDS_PER_PAGE)
        if "NextToken" in request:
            if extra := sorted(request.keys() - {"NextToken", "MaxResults"}):
                raise make_argument_error(f"NextToken and {extra[0]} cannot be provided together.")
            request = protocol.decode_token(request["NextToken"])
        stream = self.resolve_stream(request)
        page_size = min(max_results, self.get_shards_per_page(stream))
        after = request.get("ExclusiveStartShardId", "")
        shards = [shard for shard in _filter_shards(stream, request.get("ShardFilter", {})) if shard.id > after]
        reply: Json = {"Shards": [protocol.describe_shard(shard) for shard in shards[:page_size]]}
        if len(shards) > page_size:
            reply["NextToken"] = protocol.encode_token({**request, "ExclusiveStartShardId": shards[page_size - 1].id})
        return reply

    @register_action
    def put_record(self, request: Json) -> Json:
        (result,) = self.put_records(request)["Records"]
        if "ErrorCode" in result:
            raise ServiceError(result["ErrorCode"], result["ErrorMessage"])
        return dict(result)

    @register_action
    def put_records(self, request: Json) -> Json:
        stream, entries = self.resolve_stream(request), request["Records"]
        sizes = [compute_record_size(entry.partition_key, entry.data) for entry in entries]
        _check_entries(stream, entries, sizes)
        results = self.store(stream, entries, sizes)
        return {"FailedRecordCount": sum("ErrorCode" in result for result in results), "Records": results}

    def store(self, stream: Stream, entries: list[Entry], sizes: list[int]) -> list[Json]:
        now = read_clock_ms()
        results = []
        for entry in entries:
            shard = stream.route_record(entry.partition_key, entry.explicit_hash_key)
            results.append({"ShardId": shard.id, "SequenceNumber": shard.append(entry.partition_key, entry.data, now)})
        return results

    @register_action
    def get_shard_iterator(self, request: Json) -> Json:
        stream = self.resolve_stream(request)
        shard = stream.get_shard(request["ShardId"])
        iterator_type, seconds = request["ShardIteratorType"], request.get("Timestamp")
        offset = find_starting_offset(shard, iterator_type, request.get("StartingSequenceNumber"), seconds)
        scanned_ms = max(stream.trim_horizon_ms, shard.opened_at_ms, round((seconds or 0) * 1000))
        if iterator_type == "LATEST":
            scanned_ms = read_clock_ms()
        elif iterator_type == "AT_SEQUENCE_NUMBER":
            scanned_ms = shard.get_max_arrival_ms(offset) or scanned_ms
        return {"ShardIterator": _encode_iterator(stream, shard, offset, scanned_ms)}

    @register_action
    def get_records(self, request: Json) -> Json:
        iterator = protocol.decode_token(request["ShardIterator"])
        if read_clock_ms() - iterator["Issued"] > self.iterator_lifetime_seconds * 1000:
            raise ServiceError("ExpiredIteratorException", "Iterator expired.")
        stream = self.resolve_stream(iterator)
        if stream.created_at_ms != iterator["Created"]:
            raise ServiceError("ResourceNotFoundException", f"Stream {stream.name} has been deleted.")
        limit = request.get("Limit", MAX_PAGE_RECORDS)
        if not 1 <= limit <= MAX_PAGE_RECORDS:
            raise make_argument_error(f"Limit must be from 1 to {MAX_PAGE_RECORDS}.")
        shard = stream.get_shard(iterator["ShardId"])
        offset, now_ms = max(iterator["Offset"], shard.trimmed_count), read_clock_ms()
        scanned_ms = max(iterator["Scanned"], shard.get_max_arrival_ms(offset - 1) or 0) + self.empty_page_span_ms
        if scanned_ms < min(shard.get_max_arrival_ms(offset) or shard.closed_at_ms or now_ms, now_ms):
            self.poll(stream, shard, offset, 0)
            next_iterator = _encode_iterator(stream, shard, offset, scanned_ms)
            return {"Records": [], "MillisBehindLatest": now_ms - scanned_ms, "NextShardIterator": next_iterator}
        reply, next_offset = self.poll(stream, shard, offset, limit)
        if next_offset is None:
            return {**reply, "NextShardIterator": None}
        scanned_ms = now_ms - reply["MillisBehindLatest"]
        return {**reply, "NextShardIterator": _encode_iterator(stream, shard, next_offset, scanned_ms)}

    def get_shards_per_page(self, stream: Stream) -> int:
        return _MAX_SHARDS_PER_PAGE

    def poll(self, stream: Stream, shard: Shard, offset: int, limit: int) -> Page:
        return read_page(shard, offset, limit, MAX_CALL_BYTES)


def read_page(shard: Shard, offset: int, max_records: int, max_bytes: int) -> Page:
    # As in Kinesis, an expired position advances to the trim horizon with no error.
    offset = max(offset, shard.trimmed_count)
    records = shard.read(offset, max_records, max_bytes)
    reply: Json = {
        "Records": [
            protocol.ReadRecord(shard.format_sequence_number(index), record.arrival_ms / 1000, record.data, record.key)
            for index, record in enumerate(records, offset)
        ],
        "MillisBehindLatest": 0,
    }
    offset += len(records)
    if offset < shard.end_offset:
        reached = records[-1] if records else shard.records[offset - shard.trimmed_count]
        reply["MillisBehindLatest"] = max(1, read_clock_ms() - reached.arrival_ms)
    elif shard.closed_at_ms is not None:
        return Page({**reply, "ChildShards": [protocol.describe_child(child) for child in shard.children]}, None)
    return Page(reply, offset)


def find_starting_offset(shard: Shard, kind: str, sequence_number: str | None, seconds: float | None) -> int:
    if kind == "TRIM_HORIZON":
        return shard.trimmed_count
    if kind == "LATEST":
        return shard.end_offset
    if kind == "AT_TIMESTAMP" and seconds is not None:
        return shard.find_timestamp_offset(round(seconds * 1000))
    if kind in ("AT_SEQUENCE_NUMBER", "AFTER_SEQUENCE_NUMBER") and sequence_number is not None:
        return shard.find_sequence_offset(sequence_number, after=kind == "AFTER_SEQUENCE_NUMBER")
    raise make_argument_error(f"The starting position {kind} is unknown or lacks its value.")


def _encode_iterator(stream: Stream, shard: Shard, offset: int, scanned_ms: int) -> str:
    """Encode an iterator at `offset`, which has passed the arrival times before `scanned_ms`."""
    position = {"StreamName": stream.name, "Created": stream.created_at_ms, "ShardId": shard.id, "Offset": offset}
    return protocol.encode_token({**position, "Scanned": scanned_ms, "Issued": read_clock_ms()})


def _filter_shards(stream: Stream, shard_filter: Json) -> list[Shard]:
    kind = shard_filter.get("Type", "FROM_TRIM_HORIZON")
    if kind == "AFTER_SHARD_ID":
        return [shard for shard in stream.shards.values() if shard.id > shard_filter["ShardId"]]
    if kind == "AT_LATEST":
        return [shard for shard in stream.shards.values() if shard.closed_at_ms is None]
    if kind.endswith("_TIMESTAMP") and "Timestamp" not in shard_filter:
        raise make_argument_error(f"The filter {kind} needs a Timestamp.")
    time_ms = max(stream.trim_horizon_ms, round(shard_filter.get("Timestamp", 0) * 1000))
    shards = [shard for shard in stream.shards.values() if shard.closed_at_ms is None or shard.closed_at_ms >= time_ms]
    return shards if kind.startswith("FROM_") else [shard for shard in shards if shard.opened_at_ms <= time_ms]


def _check_entries(stream: Stream, entries: list[Entry], sizes: list[int]) -> None:
    if max(sizes) > stream.max_record_bytes:
        raise ServiceError("ValidationException", f"A record exceeds the limit of {stream.max_record_bytes} bytes.")
    if sum(sizes) > MAX_CALL_BYTES:
        raise make_argument_error(f"The records exceed the limit of {MAX_CALL_BYTES} bytes for one call.")
    if stream.distribution != "AUTO" and any(entry.partition_key is None for entry in entries):
        raise make_argument_error("PartitionKey is required unless the stream's distribution strategy is AUTO.")
    if any(int(entry.explicit_hash_key) >= HASH_SPACE for entry in entries if entry.explicit_hash_key):
        raise make_argument_error("ExplicitHashKey must be below 2^128.")
