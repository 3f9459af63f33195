"""Divide a replay into parts by hash range, so that all records of a key have one sender.

A record belongs to the part whose range holds its hash prefix, after that prefix is clamped to the *ownership range*
of its source shard. A part therefore reads only the shards whose ownership range overlaps its own. Shards that are
related by splits and merges share one ownership range, so a key has the same part in a parent and in its children
even if an explicit hash key put it in a shard that its own hash is not in.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from kinesis_vcr.kinesis.hashing import truncate_hash_key
from kinesis_vcr.kinesis.shards import HASH_SPACE
from kinesis_vcr.model.shard_graph import ShardGraph
from kinesis_vcr.replay.routing import FULL_HASH_RANGE, HashRange, build_hash_ranges
from kinesis_vcr.replay.state import PartProgress, ReplayState
from kinesis_vcr.sources.source import SourceShard


def split_evenly[Item](items: Sequence[Item], count: int) -> list[Sequence[Item]]:
    """Return at most `count` non-empty consecutive slices of `items`."""
    count = min(count, len(items))
    return [items[len(items) * index // count : len(items) * (index + 1) // count] for index in range(count)]


def create_parts(state: ReplayState, part_count: int) -> ReplayState:
    """Return `state` with at most `part_count` parts of whole target shards, so that a shard has one rate limiter."""
    part_ranges = build_hash_ranges([starts[0] for starts in split_evenly(state.target_range_starts, part_count)])
    return replace(state, part_ranges=tuple(part_ranges), parts=(PartProgress(),) * len(part_ranges))


def assign_ownership_ranges(state: ReplayState, shards: Sequence[SourceShard]) -> ReplayState:
    """Return `state` with an ownership range for each new one of `shards` that the next pass can send.

    An assigned range never changes. If a merge joins shards with different ranges, the child's keys may change parts,
    so it gets no range until a pass has finished its parents: call this again with `state.are_parts_finished`.
    """
    graph = ShardGraph({shard.shard_id: shard.parent_shard_ids for shard in shards})
    lineage_ranges = _compute_lineage_ranges(shards)
    ranges = dict(state.ownership_ranges)
    for shard_id in graph.sort_topologically():
        if shard_id in ranges:
            continue
        hash_range = lineage_ranges[shard_id] if state.keys_stay_in_shards else FULL_HASH_RANGE
        if state.are_parts_finished or all(
            ranges.get(parent) == hash_range for parent in graph.get_parent_ids(shard_id)
        ):
            ranges[shard_id] = hash_range
    return replace(state, ownership_ranges=ranges)


def _compute_lineage_ranges(shards: Sequence[SourceShard]) -> dict[str, HashRange]:
    """Return for each shard ID the union of the hash ranges that overlap the shard's, directly or through others."""
    groups: list[list[str]] = []
    bounds: list[tuple[int, int]] = []  # Whole hash keys, because adjacent shards can share a hash prefix.
    for (start, end), shard_id in sorted((shard.hash_range or (0, HASH_SPACE - 1), shard.shard_id) for shard in shards):
        if bounds and start <= bounds[-1][1]:
            bounds[-1] = bounds[-1][0], max(end, bounds[-1][1])
            groups[-1].append(shard_id)
        else:
            bounds.append((start, end))
            groups.append([shard_id])
    return {
        shard_id: (truncate_hash_key(start), truncate_hash_key(end))
        for (start, end), shard_ids in zip(bounds, groups, strict=True)
        for shard_id in shard_ids
    }
