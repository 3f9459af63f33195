"""Decide which links of a partition become one segment, and which links that segment makes redundant. No I/O.

A segment covers the whole range of each of its inputs. So every deletion rests on one segment that supersedes the
deleted link, and since `supersedes` is a strict order, concurrent runs cannot delete each other's replacements.
"""

from bisect import bisect_left, bisect_right
from collections.abc import Callable, Collection, Iterable
from dataclasses import dataclass, field, replace
from itertools import accumulate

from kinesis_vcr.archive.format.keys import (
    ChunkDescriptor,
    ErasureDescriptor,
    SegmentDescriptor,
    describe_segment_range,
    hash_position,
)
from kinesis_vcr.archive.partitions import Partition, StoredLink
from kinesis_vcr.model.position import Position

TARGET_PAYLOAD_BYTES = 128 * 1024 * 1024
TARGET_RECORD_COUNT = 1_000_000

# Sizes as fractions of the target.
_FULL_SEGMENT_SIZE = 0.5  # a segment this large is not rewritten only to make it larger
_MAX_OVERLAPPING_SIZE = 2  # a segment grows up to this size in order not to end inside an overlap


@dataclass(frozen=True)
class Rewrite:
    """Merge `inputs` into the segment `target`, then delete `deletions`.

    Without `inputs`, `target` already exists. Otherwise only its range and its arrival times are known yet.
    """

    target: SegmentDescriptor
    inputs: tuple[StoredLink, ...]
    deletions: tuple[StoredLink, ...]
    erasures: tuple[ErasureDescriptor, ...]

    @property
    def links(self) -> list[StoredLink]:
        """The links to read: `inputs`, then the other `deletions`."""
        return list(dict.fromkeys((*self.inputs, *self.deletions)))


@dataclass(frozen=True)
class RewritePolicy:
    is_due: Callable[[ChunkDescriptor], bool]  # whether to rewrite a link that holds no erased record
    keeps_chunks: bool = False


@dataclass
class _Group:
    """Consecutive links, and a descriptor of their combined range that outranks every segment with that range."""

    target: SegmentDescriptor
    links: list[StoredLink] = field(default_factory=list)
    size: float = 0

    def extend_target(self, link: ChunkDescriptor) -> SegmentDescriptor:
        return replace(
            self.target,
            last_position=max(self.target.last_position, link.last_position),
            min_arrival_ms=min(self.target.min_arrival_ms, link.min_arrival_ms),
            max_arrival_ms=max(self.target.max_arrival_ms, link.max_arrival_ms),
        )

    def add_link(self, link: StoredLink) -> None:
        self.target = self.extend_target(link.descriptor)
        self.links.append(link)
        self.size += _get_relative_size(link.descriptor)


def plan_rewrites(
    partition: Partition,
    policy: RewritePolicy,
    *,
    with_erased_records: Collection[ChunkDescriptor] = (),
    excluded: Collection[ChunkDescriptor] = (),
    gap_positions: Collection[Position | None] = (),
) -> list[Rewrite]:
    """Plan the rewrites of `partition`. `excluded` links are left alone, and no segment spans a retention gap."""
    links = [link for link in partition.links if link.descriptor not in excluded]
    erased_orphans = [
        link.descriptor for link in links if link.chunk is None and link.descriptor in with_erased_records
    ]

    def is_due(link: ChunkDescriptor) -> bool:
        # An orphan index can be deleted only when one segment covers it, so the links that overlap it are merged.
        return (
            link in with_erased_records
            or policy.is_due(link)
            or any(_overlaps(link, orphan) for orphan in erased_orphans)
        )

    def is_deletable(link: ChunkDescriptor) -> bool:
        return link.is_segment or not policy.keeps_chunks or link in with_erased_records

    current, redundant = _split_redundant_links(links)
    due_redundant = [link for link in redundant if is_due(link.descriptor) and is_deletable(link.descriptor)]
    inputs = [link for link in current if is_due(link.descriptor)]
    groups = _Grouping(partition, gap_positions).group_links(inputs)
    # A segment that is not due itself can still make a due link redundant.
    other_segments = [link for link in current if link.descriptor.is_segment and not is_due(link.descriptor)]
    groups += [_Group(describe_segment_range(link.descriptor), [link]) for link in other_segments]

    rewrites = []
    unassigned = _LinkPool(due_redundant)
    for group in groups:
        target, group_inputs = group.target, tuple(group.links)
        first = group_inputs[0].descriptor
        if len(group_inputs) == 1 and isinstance(first, SegmentDescriptor) and first not in with_erased_records:
            target, group_inputs = first, ()
        deletions = [link for link in group_inputs if is_deletable(link.descriptor)]
        deletions += unassigned.take_superseded(target)
        if group_inputs or deletions:
            rewrites.append(Rewrite(target, group_inputs, tuple(deletions), partition.get_erasures(target)))
    return rewrites


def _split_redundant_links(links: list[StoredLink]) -> tuple[list[StoredLink], list[StoredLink]]:
    """Return the whole links that no segment supersedes, and the superseded links with the orphan indexes."""
    current, redundant = [], []
    open_segments: list[SegmentDescriptor] = []
    for link in links:
        descriptor = link.descriptor
        open_segments = [segment for segment in open_segments if _overlaps(segment, descriptor)]
        if link.chunk is None or any(segment.supersedes(descriptor) for segment in open_segments):
            redundant.append(link)
        else:
            current.append(link)
            if isinstance(descriptor, SegmentDescriptor):
                open_segments.append(descriptor)
    return current, redundant


class _LinkPool:
    """Links in chain order, each of which is handed out at most once."""

    def __init__(self, links: list[StoredLink]) -> None:
        self._links = links

    def take_superseded(self, segment: SegmentDescriptor) -> list[StoredLink]:
        start = bisect_left(self._links, segment.first_sequence, key=_get_first_sequence)
        end = bisect_right(self._links, segment.last_position.sequence, key=_get_first_sequence)
        nearby = self._links[start:end]
        self._links[start:end] = [link for link in nearby if not segment.supersedes(link.descriptor)]
        return [link for link in nearby if segment.supersedes(link.descriptor)]


class _Grouping:
    def __init__(self, partition: Partition, gap_positions: Collection[Position | None]) -> None:
        self._gap_positions = gap_positions
        self._links = partition.links
        self._furthest_sequences = list(
            accumulate((link.descriptor.last_position.sequence for link in self._links), max)
        )
        # Of the links that start at one sequence number, one that names its predecessor.
        self._origins: dict[int, ChunkDescriptor] = {}
        for link in self._links:
            if link.descriptor.has_known_predecessor:
                self._origins.setdefault(link.descriptor.first_sequence, link.descriptor)

    def group_links(self, links: Iterable[StoredLink]) -> list[_Group]:
        groups: list[_Group] = []
        enclosed = []  # within the range of a group whose segment would not supersede them
        for link in links:
            descriptor = link.descriptor
            if groups and self._can_join(groups[-1], descriptor):
                groups[-1].add_link(link)
            elif groups and descriptor.last_position <= groups[-1].target.last_position:
                enclosed.append(link)
            else:
                origin = self._get_origin(descriptor)
                target = replace(
                    describe_segment_range(descriptor),
                    predecessor_hash=origin.predecessor_hash,
                    follows_foreign_checkpoint=origin.follows_foreign_checkpoint,
                )
                groups.append(_Group(target))
                groups[-1].add_link(link)
        return groups + self.group_links(enclosed) if enclosed else groups

    def _get_origin(self, link: ChunkDescriptor) -> ChunkDescriptor:
        return link if link.has_known_predecessor else self._origins.get(link.first_sequence, link)

    def _can_join(self, group: _Group, link: ChunkDescriptor) -> bool:
        reached = group.target.last_position
        if not group.extend_target(link).supersedes(link):
            return False
        if link.last_position <= reached:
            return True
        if link.first_sequence > reached.sequence:
            origin = self._get_origin(link)
            if origin.predecessor_hash != hash_position(reached) or origin.follows_foreign_checkpoint:
                return False
            if reached in self._gap_positions:
                return False
        size = group.size + _get_relative_size(link)
        if link.first_sequence <= reached.sequence or self._is_spanned(link.first_sequence):
            return size <= _MAX_OVERLAPPING_SIZE
        return size <= 1 and not _is_full_segment(link) and not _is_full_segment(group.links[-1].descriptor)

    def _is_spanned(self, sequence: int) -> bool:
        """Return whether a link of the partition starts before `sequence` and includes it."""
        earlier_count = bisect_left(self._links, sequence, key=_get_first_sequence)
        return earlier_count > 0 and self._furthest_sequences[earlier_count - 1] >= sequence


def _get_first_sequence(link: StoredLink) -> int:
    return link.descriptor.first_sequence


def _get_relative_size(link: ChunkDescriptor) -> float:
    return max(link.payload_bytes / TARGET_PAYLOAD_BYTES, link.record_count / TARGET_RECORD_COUNT)


def _is_full_segment(link: ChunkDescriptor) -> bool:
    return link.is_segment and _get_relative_size(link) >= _FULL_SEGMENT_SIZE


def _overlaps(first: ChunkDescriptor, second: ChunkDescriptor) -> bool:
    return (
        first.first_sequence <= second.last_position.sequence and second.first_sequence <= first.last_position.sequence
    )
