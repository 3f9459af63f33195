"""A shard's chain: each chunk or segment names the position that it follows. Links may overlap. No I/O."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import attrgetter

from kinesis_vcr.archive.format.keys import ChunkDescriptor, hash_position
from kinesis_vcr.archive.format.shard_metadata import ShardMetadata
from kinesis_vcr.model.position import Position


@dataclass(frozen=True)
class ChainBreak:
    """A range of a shard that no listed descriptor covers."""

    after: Position | None  # None at the head of the chain.
    before_sequence: int  # A sequence number that follows the range.
    end_sequence_hash: str  # The hash of the last sequence number in the range.
    is_foreign: bool  # Another recorder checkpointed the range.
    start_ms: int | None
    end_ms: int


def sort_chunks(descriptors: Iterable[ChunkDescriptor]) -> list[tuple[ChunkDescriptor, Position | None]]:
    """Return the descriptors that add records, in order, each with the last position of those before it."""
    return [(descriptor, reached) for descriptor, reached, _ in _walk_chain(descriptors)]


def is_continuation(descriptor: ChunkDescriptor, reached: Position | None) -> bool:
    """Return whether no record lies between the position `reached` and the first record of `descriptor`."""
    return descriptor.predecessor_hash == hash_position(reached) or (
        reached is not None and descriptor.first_sequence <= reached.sequence
    )


def find_chain_breaks(metadata: ShardMetadata, descriptors: Iterable[ChunkDescriptor]) -> list[ChainBreak]:
    """Return the ranges from the shard's start to its watermark that `descriptors` do not cover."""
    origin = metadata.start.after if metadata.start else None
    breaks = []
    reached, reached_ms = None, metadata.began_at_ms
    for descriptor, _, is_continuous in _walk_chain(descriptors, origin):
        if not is_continuous:
            breaks.append(
                ChainBreak(
                    reached,
                    descriptor.first_sequence,
                    descriptor.predecessor_hash,
                    descriptor.follows_foreign_checkpoint,
                    *_get_time_range(reached, reached_ms, descriptor.min_arrival_ms),
                )
            )
        reached, reached_ms = descriptor.last_position, descriptor.max_arrival_ms
    watermark, last_position = metadata.latest_watermark, reached or origin
    if watermark and watermark.position and (not last_position or watermark.position.sequence > last_position.sequence):
        end_ms = watermark.last_arrival_ms or watermark.timestamp_ms or metadata.taken_over_at_ms
        breaks.append(
            ChainBreak(
                reached,
                watermark.position.sequence + 1,
                hash_position(watermark.position),
                watermark.follows_foreign_checkpoint,
                *_get_time_range(reached, reached_ms, end_ms),
            )
        )
    return breaks


def find_covered_ranges(descriptors: Iterable[ChunkDescriptor]) -> list[tuple[int, Position]]:
    """Return the first sequence number and the last position of each unbroken run of `descriptors`."""
    ranges: list[tuple[int, Position]] = []
    for descriptor, _, is_continuous in _walk_chain(descriptors):
        first_sequence = ranges.pop()[0] if ranges and is_continuous else descriptor.first_sequence
        ranges.append((first_sequence, descriptor.last_position))
    return ranges


def classify_orphan_indexes(
    metadata: ShardMetadata, stored: Collection[ChunkDescriptor], orphans: Collection[ChunkDescriptor]
) -> tuple[list[ChunkDescriptor], list[ChunkDescriptor]]:
    """Partition the `orphans`, indexes without a chunk, into the lost and the unfinished.

    An orphan whose range the `stored` descriptors cover is in neither list. A chunk was finished, and so is lost, if
    the watermark or another descriptor follows it.
    """
    if not orphans:
        return [], []
    ranges = find_covered_ranges(stored)
    end_positions = [last for _, last in ranges]
    if metadata.latest_watermark and metadata.latest_watermark.position:
        end_positions.append(metadata.latest_watermark.position)
    furthest = max(end_positions, default=None)
    predecessor_hashes = {orphan.predecessor_hash for orphan in orphans}
    lost, unfinished = [], []
    for orphan in sorted(orphans, key=attrgetter("first_sequence")):
        if any(first <= orphan.first_sequence and orphan.last_position <= last for first, last in ranges):
            continue
        is_start_covered = any(first <= orphan.first_sequence <= last.sequence for first, last in ranges)
        is_passed = furthest is not None and (
            orphan.last_position <= furthest or (not is_start_covered and orphan.first_sequence <= furthest.sequence)
        )
        if is_passed or hash_position(orphan.last_position) in predecessor_hashes:
            lost.append(orphan)
        else:
            unfinished.append(orphan)
    return lost, unfinished


def get_archived_through_ms(metadata: ShardMetadata, descriptors: Iterable[ChunkDescriptor]) -> int | None:
    """Return the time before which every arrival of the shard was stored or noted as lost; None if unknown."""
    last_arrival_ms = max((descriptor.max_arrival_ms for descriptor in descriptors), default=0)
    return max(last_arrival_ms, metadata.open_until_ms) or None


def _walk_chain(
    descriptors: Iterable[ChunkDescriptor], origin: Position | None = None
) -> Iterator[tuple[ChunkDescriptor, Position | None, bool]]:
    """Yield each descriptor that adds records, the position before it, and whether it continues from there."""
    reached = None
    for _, group in groupby(sorted(descriptors, key=attrgetter("sort_key")), key=attrgetter("first_sequence")):
        widest, *others = group
        if reached is None or widest.last_position > reached:
            # A range that was read twice may name its predecessor only in its first copy.
            yield widest, reached, any(is_continuation(copy, reached or origin) for copy in (widest, *others))
            reached = widest.last_position


def _get_time_range(after: Position | None, start_ms: int | None, end_ms: int) -> tuple[int | None, int]:
    """Return the time range of a break. Arrival times can decrease, so `start_ms` may exceed `end_ms`."""
    if start_ms is None or start_ms <= end_ms:
        return start_ms, end_ms
    return (end_ms, start_ms) if after else (None, end_ms)
