"""How far the archive holds a shard: the point from which a recorder resumes."""

from datetime import date

from kinesis_vcr.archive.archive import Archive
from kinesis_vcr.archive.format.keys import ChunkDescriptor
from kinesis_vcr.archive.format.shard_metadata import ShardMetadata, ShardWatermark
from kinesis_vcr.model.position import Position

# Arrival times can decrease within a shard, so its newest chunk may be on either of its last two dates.
_NEWEST_DATE_COUNT = 2


def find_resume_position(archive: Archive, shard_id: str) -> Position | None:
    """Return the position of the last record of `shard_id` that was stored, or None if there is none."""
    metadata = archive.read_shard_metadata(shard_id).get(shard_id, ShardMetadata(shard_id))
    watermark = find_archived_watermark(archive, metadata, list_newest_chunks(archive, shard_id))
    return watermark.position if watermark else None


def list_newest_chunks(archive: Archive, shard_id: str) -> list[ChunkDescriptor]:
    """Return the descriptors on the last two arrival dates on which `shard_id` has any."""
    descriptors: list[ChunkDescriptor] = []
    date_count = 0
    index_dates, segment_dates = set(archive.list_index_dates()), set(archive.list_segment_dates())

    def list_descriptors(day: date) -> list[ChunkDescriptor]:
        indexes = archive.list_indexes(day, shard_id) if day in index_dates else {}
        # Compaction may replace the indexes at any time, so segments are listed even on a date that had none.
        return [*indexes, *archive.list_segments(day, shard_id)] if segment_dates else [*indexes]

    for listed in archive.map_concurrently(list_descriptors, sorted(index_dates | segment_dates, reverse=True)):
        descriptors += listed
        date_count += bool(listed)
        if date_count == _NEWEST_DATE_COUNT:
            break
    return descriptors


def find_archived_watermark(
    archive: Archive, metadata: ShardMetadata, descriptors: list[ChunkDescriptor]
) -> ShardWatermark | None:
    """Return the furthest point that the shard's watermark or a stored chunk among `descriptors` proves."""
    watermark = metadata.latest_watermark
    if watermark is None and metadata.start and metadata.start.after is None and metadata.began_at_ms is not None:
        watermark = ShardWatermark(timestamp_ms=metadata.began_at_ms, position=None)
    for descriptor in sorted(descriptors, key=lambda descriptor: descriptor.last_position, reverse=True):
        if watermark and watermark.position and descriptor.last_position <= watermark.position:
            break
        # An index is written before its chunk, so a crash can leave an index alone.
        if archive.store.get_object_info(archive.layout.get_chunk_key(descriptor)):
            last_arrival_ms = max(descriptor.max_arrival_ms, (watermark and watermark.last_arrival_ms) or 0)
            return ShardWatermark(
                timestamp_ms=max(last_arrival_ms, watermark.timestamp_ms if watermark else 0),
                position=descriptor.last_position,
                last_arrival_ms=last_arrival_ms,
            )
    return watermark


def find_own_watermark(
    metadata: ShardMetadata, descriptors: list[ChunkDescriptor], checkpoint: Position | None
) -> ShardWatermark | None:
    """Return the shard's state at `checkpoint`, or None if this archive's recorders never stored that position."""
    if metadata.watermark and metadata.watermark.position == checkpoint:
        return metadata.watermark
    if checkpoint is None:
        return None
    for descriptor in sorted(descriptors, key=lambda descriptor: descriptor.last_position):
        # Compaction removes chunk boundaries, so a checkpoint can be inside a descriptor's range.
        if descriptor.first_sequence <= checkpoint.sequence and checkpoint <= descriptor.last_position:
            is_last = checkpoint == descriptor.last_position
            if (
                descriptor.follows_foreign_checkpoint
                and checkpoint.sequence == descriptor.first_sequence
                and not is_last
            ):
                continue  # The Java tool checkpoints an aggregate's first part, and this chunk holds the others.
            arrival_ms = descriptor.max_arrival_ms if is_last else descriptor.min_arrival_ms
            return ShardWatermark(timestamp_ms=arrival_ms, position=checkpoint, last_arrival_ms=arrival_ms)
    return None
