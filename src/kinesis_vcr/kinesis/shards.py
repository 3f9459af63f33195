"""Describe a stream and list its shards."""

from dataclasses import dataclass
from typing import Any

from kinesis_vcr.kinesis.service_clock import get_service_time_ms
from kinesis_vcr.kinesis.stream_identifier import StreamIdentifier
from kinesis_vcr.model.timestamps import to_datetime, to_ms
from kinesis_vcr.runtime.aws import get_error_code, translate_aws_errors
from kinesis_vcr.runtime.errors import VcrError

SHARD_RECORDS_PER_SECOND = 1000
SHARD_BYTES_PER_SECOND = 1024 * 1024  # payloads and keys
HASH_SPACE = 2**128


@dataclass(frozen=True)
class StreamSummary:
    arn: str
    status: str
    created_at_ms: int
    retention_ms: int
    max_record_bytes: int
    open_shard_count: int
    on_demand: bool
    routes_by_partition_key: bool  # False for the AUTO strategy, which ignores keys
    described_at_ms: int  # on the service's clock


@dataclass(frozen=True)
class Shard:
    id: str
    hash_start: int
    hash_end: int  # inclusive
    parents: tuple[str, ...] = ()
    starting_sequence_number: str = "0"
    is_open: bool = True


def make_even_shards(count: int) -> list[Shard]:
    """Return the shards of a new stream with `count` shards."""
    return [Shard(f"shardId-{n:012}", HASH_SPACE * n // count, HASH_SPACE * (n + 1) // count - 1) for n in range(count)]


def describe_stream(kinesis: Any, stream: StreamIdentifier) -> StreamSummary:
    response = _call_operation(kinesis, "describe_stream_summary", stream, stream.request_parameters)
    summary = response["StreamDescriptionSummary"]
    return StreamSummary(
        arn=summary["StreamARN"],
        status=summary["StreamStatus"],
        created_at_ms=to_ms(summary["StreamCreationTimestamp"]),
        retention_ms=summary["RetentionPeriodHours"] * 3_600_000,
        max_record_bytes=summary.get("MaxRecordSizeInKiB", 1024) * 1024,
        open_shard_count=summary["OpenShardCount"],
        on_demand=summary.get("StreamModeDetails", {}).get("StreamMode") == "ON_DEMAND",
        routes_by_partition_key=summary.get("RecordDistributionStrategy") != "AUTO",
        described_at_ms=get_service_time_ms(response),
    )


def list_shards(kinesis: Any, stream: StreamIdentifier, *, open_at_ms: int | None = None) -> list[Shard]:
    """Return every shard within retention, closed ones included, or those open at `open_at_ms`."""
    parameters: dict[str, object] = {**stream.request_parameters}
    if open_at_ms is not None:
        parameters["ShardFilter"] = {"Type": "AT_TIMESTAMP", "Timestamp": to_datetime(open_at_ms)}
    # Paged by hand: botocore's paginator sends the stream's name with the token, which Kinesis rejects.
    pages = [_call_operation(kinesis, "list_shards", stream, parameters)]
    while token := pages[-1].get("NextToken"):
        pages.append(_call_operation(kinesis, "list_shards", stream, {"NextToken": token}))
    return [
        Shard(
            id=shard["ShardId"],
            hash_start=int(shard["HashKeyRange"]["StartingHashKey"]),
            hash_end=int(shard["HashKeyRange"]["EndingHashKey"]),
            parents=tuple(shard[role] for role in ("ParentShardId", "AdjacentParentShardId") if shard.get(role)),
            starting_sequence_number=shard["SequenceNumberRange"]["StartingSequenceNumber"],
            is_open=not shard["SequenceNumberRange"].get("EndingSequenceNumber"),
        )
        for page in pages
        for shard in page["Shards"]
    ]


def _call_operation(kinesis: Any, operation: str, stream: StreamIdentifier, parameters: dict[str, Any]) -> Any:
    with translate_aws_errors(f"Cannot describe the stream {stream}"):
        try:
            return getattr(kinesis, operation)(**parameters)
        except kinesis.exceptions.ClientError as error:
            if get_error_code(error) != "ResourceNotFoundException":
                raise
            raise VcrError(
                f"The stream {stream} does not exist in {kinesis.meta.region_name}. "
                "Check its name, the region and the account."
            ) from error
