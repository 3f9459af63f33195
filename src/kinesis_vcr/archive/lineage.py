"""How the recorded shards succeed each other over the hash key space. No I/O."""

from bisect import bisect_left
from collections.abc import Mapping
from dataclasses import dataclass

from kinesis_vcr.archive.format.shard_metadata import ShardMetadata, ShardStart
from kinesis_vcr.kinesis.shards import HASH_SPACE
from kinesis_vcr.model.shard_graph import ShardGraph

_FULL_HASH_RANGE = (0, HASH_SPACE - 1)


@dataclass(frozen=True)
class HashTiling:
    """The result of laying the shards' hash ranges over each other in order of creation."""

    starts: dict[str, ShardStart]  # Of the shards whose hash range is known.
    # For each of those, the shards that last owned a part of its range. None stands for a part without an owner.
    predecessor_ids: dict[str, set[str | None]]
    unowned_ranges: list[tuple[int, int]]  # The hash ranges that no shard in `starts` has ever owned.
    unknown_range_ids: list[str]  # The shards whose hash range is unknown.
    final_ids: list[str]  # The shards that no recorded shard succeeds. They bound how far the archive is complete.


def tile_hash_space(shards: Mapping[str, ShardMetadata]) -> HashTiling:
    starts = {
        shard_id: metadata.start
        for shard_id, metadata in sorted(shards.items())
        if metadata.start and not _is_placeholder(shard_id, metadata.start, shards)
    }
    # owner_ids[i] owns the hash keys from bounds[i] up to bounds[i + 1].
    bounds = [0, HASH_SPACE]
    owner_ids: list[str | None] = [None]

    def split_at(hash_key: int) -> int:
        index = bisect_left(bounds, hash_key)
        if bounds[index] != hash_key:
            bounds.insert(index, hash_key)
            owner_ids.insert(index, owner_ids[index - 1])
        return index

    predecessor_ids = {}
    for shard_id, start in starts.items():  # Kinesis assigns IDs in order of creation.
        first_key, last_key = (min(hash_key, HASH_SPACE - 1) for hash_key in start.hash_range)
        low, high = split_at(first_key), split_at(last_key + 1)
        predecessor_ids[shard_id] = set(owner_ids[low:high])
        owner_ids[low:high] = [shard_id]
        del bounds[low + 1 : high]

    unknown_range_ids = sorted(shards.keys() - starts.keys())
    parent_ids = {parent_id for start in starts.values() for parent_id in start.parents}
    final_ids = {owner_id for owner_id in owner_ids if owner_id} | (set(unknown_range_ids) - parent_ids)
    # An ended shard may have handed its range to any later shard, if the range of either is unknown.
    newest_id, newest_unknown_range_id = max(shards, default=""), max(unknown_range_ids, default="")
    return HashTiling(
        starts=starts,
        predecessor_ids=predecessor_ids,
        unowned_ranges=[(bounds[i], bounds[i + 1] - 1) for i, owner_id in enumerate(owner_ids) if owner_id is None],
        unknown_range_ids=unknown_range_ids,
        final_ids=[
            shard_id
            for shard_id in sorted(final_ids)
            if not (shards[shard_id].end and shard_id < (newest_unknown_range_id if shard_id in starts else newest_id))
        ],
    )


def build_shard_graph(shards: Mapping[str, ShardMetadata], tiling: HashTiling) -> ShardGraph:
    """Return the read order. It holds across shards that were never recorded, or whose start.json has expired."""
    parent_ids: dict[str, set[str]] = {}
    for shard_id in shards:
        if start := tiling.starts.get(shard_id):
            candidate_ids = {*start.parents, *filter(None, tiling.predecessor_ids[shard_id])}
        else:
            candidate_ids = {other_id for other_id, other in shards.items() if other.end}
        parent_ids[shard_id] = {candidate_id for candidate_id in candidate_ids if candidate_id < shard_id}
    return ShardGraph(parent_ids)


def _is_placeholder(shard_id: str, start: ShardStart, shards: Mapping[str, ShardMetadata]) -> bool:
    """Release 2.0.0 stored the full hash range and no parents for a shard that ListShards did not return."""
    if start.hash_range != _FULL_HASH_RANGE or start.parents or start.starting_sequence_number != "0":
        return False
    return any(
        other_id < shard_id or (other_id != shard_id and other.start and not other.start.parents)
        for other_id, other in shards.items()
    )
