"""An archive belongs to one stream and one lease table."""

from collections.abc import Mapping

import msgspec

from kinesis_vcr.archive.archive import Archive
from kinesis_vcr.archive.format.keys import parse_chunk_key
from kinesis_vcr.archive.format.shard_metadata import MANIFEST, Manifest, ShardStart, decode_document
from kinesis_vcr.archive.resume import find_own_watermark, list_newest_chunks
from kinesis_vcr.model.position import Position
from kinesis_vcr.model.timestamps import format_time
from kinesis_vcr.runtime.errors import VcrError


def check_stream(archive: Archive, stream_arn: str, stream_created_at_ms: int) -> None:
    """Raise VcrError if `archive` holds the records of a stream with another ARN or creation time."""
    identity = _read_stream_identity(archive)
    if identity and (identity.stream_arn, identity.stream_created_at_ms) != (stream_arn, stream_created_at_ms):
        raise VcrError(
            f"{archive} belongs to another stream: {identity.stream_arn}, created "
            f"{format_time(identity.stream_created_at_ms)}. This one is {stream_arn}, created "
            f"{format_time(stream_created_at_ms)}. Record it to a new prefix (--archive), with a lease table of its "
            "own (--application-name)."
        )


def contains_any_checkpoint(archive: Archive, checkpoints: Mapping[str, Position], ended_ids: set[str]) -> bool:
    """Return whether this recorder or the Java tool stored any of a lease table's progress in `archive`."""
    shards = archive.read_shard_metadata()
    if any(shards[shard_id].end for shard_id in ended_ids & shards.keys()):
        return True
    for shard_id in checkpoints.keys() & shards.keys():
        if find_own_watermark(shards[shard_id], list_newest_chunks(archive, shard_id), checkpoints[shard_id]):
            return True
    sequences = {position.sequence for position in checkpoints.values()}
    for day in reversed(archive.list_chunk_dates()):
        for stored in archive.store.list_objects(archive.layout.get_chunk_prefix(day)):
            sequence_range = parse_chunk_key(stored.key)
            # The Java tool does not record a shard's end, so if every lease has ended, any of its chunks counts.
            if sequence_range and (sequence_range[1] in sequences or not (sequences or shards)):
                return True
    return False


def _read_stream_identity(archive: Archive) -> Manifest | ShardStart | None:
    key = archive.layout.root + MANIFEST
    try:
        return decode_document(Manifest, key, archive.read_if_present(key) or b"")
    except msgspec.DecodeError, UnicodeError:
        pass  # Release 2.0.0 wrote no manifest.
    for shard_id in archive.store.list_prefixes(archive.layout.get_metadata_prefix()):
        for metadata in archive.read_shard_metadata(shard_id).values():
            if metadata.start:
                return metadata.start
    return None
