"""What a plan knows about its target stream."""

import time
from dataclasses import dataclass

from kinesis_vcr.kinesis.shards import Shard, describe_stream, list_shards, make_even_shards
from kinesis_vcr.kinesis.target_stream import Target
from kinesis_vcr.runtime.errors import UsageError, VcrError

_ROUND_TRIP_SAMPLE_COUNT = 3


@dataclass(frozen=True)
class TargetDescription:
    """Without a `target`, this describes a hypothetical stream for `estimate --target-shards`."""

    shards: tuple[Shard, ...]  # The open ones, by hash key.
    target: Target | None = None
    arn: str = ""
    created_at_ms: int | None = None
    max_record_bytes: int = 1024 * 1024
    routes_by_partition_key: bool = True
    round_trip_seconds: float = 0.02


def describe_target(target: Target | int) -> TargetDescription:
    """Describe a stream, or a hypothetical one with `target` equal shards."""
    if isinstance(target, int):
        if target < 1:
            raise UsageError(f"Invalid target={target}: a stream has at least one shard.")
        return TargetDescription(tuple(make_even_shards(target)))
    kinesis, stream = target.connect(), target.stream
    summary = describe_stream(kinesis, stream)
    if summary.status not in {"ACTIVE", "UPDATING"}:
        raise VcrError(f"The stream {stream} is {summary.status}, and accepts no records. Retry when it is ACTIVE.")
    open_shards = [shard for shard in list_shards(kinesis, stream) if shard.is_open]
    durations_seconds = []
    for _ in range(_ROUND_TRIP_SAMPLE_COUNT):
        started_at = time.monotonic()
        describe_stream(kinesis, stream)
        durations_seconds.append(time.monotonic() - started_at)
    return TargetDescription(
        shards=tuple(sorted(open_shards, key=lambda shard: shard.hash_start)),
        target=target,
        arn=summary.arn,
        created_at_ms=summary.created_at_ms,
        max_record_bytes=summary.max_record_bytes,
        routes_by_partition_key=summary.routes_by_partition_key,
        round_trip_seconds=min(durations_seconds),
    )
