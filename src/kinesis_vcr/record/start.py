"""Decide where a new recording starts, and store that in the archive before anything is read."""

from kinesis_vcr.archive.writer import ShardWriter
from kinesis_vcr.kinesis.shards import Shard, list_shards
from kinesis_vcr.model.timestamps import format_time
from kinesis_vcr.record.retrying_writer import RecorderContext
from kinesis_vcr.runtime.logs import get_logger


def resolve_start_ms(context: RecorderContext, requested_ms: int | None) -> int | None:
    """Return the time at which a new recording starts, or None for the oldest record."""
    source, log = context.source, get_logger()
    if requested_ms is None:
        return None
    if began_times_ms := [shard.began_at_ms or 0 for shard in context.archive.read_shard_metadata().values()]:
        log.warning("--from has no effect: this archive already has a recording, which keeps its own start")
        requested_ms = min(began_times_ms)
    elif max(requested_ms, source.summary.created_at_ms) < source.get_horizon_ms():
        log.warning("--from is past the stream's retention", oldest_kept=format_time(source.get_horizon_ms()))
    return requested_ms if requested_ms > source.get_earliest_start_ms() else None


def write_start_documents(context: RecorderContext, start_ms: int | None) -> list[Shard]:
    """Store where a new recording starts, and return the shards that it starts with."""
    source = context.source
    if start_ms is None:
        shards = [shard for shard in source.shards.values() if source.shards.keys().isdisjoint(shard.parents)]
    else:
        shards = list_shards(source.kinesis, source.identifier, open_at_ms=start_ms)

    def open_writer(shard: Shard) -> ShardWriter:
        start = source.build_shard_start(shard.id, start_ms)
        return ShardWriter.open(
            context.archive, shard.id, start, None, clock=source.clock.get_now_ms, buffer_time_ms=context.buffer_time_ms
        )

    list(context.archive.map_concurrently(open_writer, shards))
    return shards
