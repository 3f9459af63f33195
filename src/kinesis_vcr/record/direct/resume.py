"""Decide from a shard's metadata where to resume reading the shard. This module does no I/O."""

from kinesis_vcr.archive.format.shard_metadata import ShardMetadata
from kinesis_vcr.kinesis.read_responses import StartingPosition
from kinesis_vcr.model.position import Position

# Covers decreasing arrival times, and a watermark from a host with a fast clock, which release 2.0.0 could write.
_WATERMARK_MARGIN_MS = 15 * 60_000


def choose_starting_position(
    metadata: ShardMetadata | None, checkpoint: Position | None, earliest_start_ms: int
) -> StartingPosition:
    """Return a position from which a read includes every record after `checkpoint`, the last one archived.

    A watermark's time is preferred to an older sequence number, because Kinesis crosses a period without records
    slowly. A time up to `earliest_start_ms` stands for the oldest record.
    """
    watermark = metadata.watermark if metadata else None
    start_ms = 0
    if watermark and watermark.position == checkpoint:
        start_ms = watermark.timestamp_ms - _WATERMARK_MARGIN_MS
    if checkpoint:
        if not watermark or watermark.last_arrival_ms is None or start_ms <= watermark.last_arrival_ms:
            # Inclusive, because another recorder's checkpoint can be inside an aggregate.
            return StartingPosition.from_sequence_number(checkpoint.sequence_number, inclusive=True)
    elif metadata and metadata.start and not metadata.start.recorded_parents:
        start_ms = max(start_ms, metadata.began_at_ms or 0)
    return StartingPosition.from_timestamp(start_ms) if start_ms > earliest_start_ms else StartingPosition()
