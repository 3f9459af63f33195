"""Decides which shards of a stream can be read now: each one once, and only after its parents."""

import time
from collections.abc import Collection, Iterable
from typing import Any

from kinesis_vcr.kinesis.shards import Shard, list_shards
from kinesis_vcr.kinesis.stream_identifier import StreamIdentifier
from kinesis_vcr.model.shard_graph import ShardGraph
from kinesis_vcr.runtime.errors import VcrError

_CHILD_LISTING_TIMEOUT_SECONDS = 300


class ShardScheduler:
    """Schedules the shards named by `shard_ids`, or all shards if that is empty. Not thread-safe."""

    def __init__(self, shards: Iterable[Shard], shard_ids: Collection[str] = ()) -> None:
        self._selected_ids = shard_ids
        self._parent_ids: dict[str, tuple[str, ...]] = {}
        self._finished_ids: set[str] = set()
        self.running_ids: set[str] = set()
        self.add_shards(shards)

    def add_shards(self, shards: Iterable[Shard]) -> None:
        """Add the new shards of a complete listing. A parent that no listing had counts as expired."""
        self._parent_ids |= {shard.id: shard.parents for shard in shards}
        self._graph = ShardGraph(self._parent_ids).select_shards(self._selected_ids or self._parent_ids)

    def start_ready_shards(self, max_running_count: int | None = None) -> list[str]:
        """Return the shards that can start, and mark them as running."""
        ready_ids = self._graph.list_ready_ids(self._finished_ids)
        started_ids = [shard_id for shard_id in ready_ids if shard_id not in self.running_ids]
        if max_running_count is not None:
            del started_ids[max_running_count - len(self.running_ids) :]
        self.running_ids.update(started_ids)
        return started_ids

    def finish_shard(self, shard_id: str) -> None:
        self.running_ids.discard(shard_id)
        self._finished_ids.add(shard_id)


def wait_for_children(kinesis: Any, stream: StreamIdentifier, parent_id: str, known: list[Shard]) -> list[Shard]:
    """Return a listing that has the children of the closed shard `parent_id`: `known`, or else a new one.

    ListShards can lag behind GetRecords. The ChildShards of GetRecords are no substitute, because the other parent
    of a merged shard may descend from a shard that is still being read.
    """
    deadline = time.monotonic() + _CHILD_LISTING_TIMEOUT_SECONDS
    shards = known if _has_children(known, parent_id) else list_shards(kinesis, stream)
    while not _has_children(shards, parent_id):
        if time.monotonic() > deadline:
            raise VcrError(f"{parent_id} of {stream} has ended, but ListShards does not return its child shards.")
        time.sleep(1)
        shards = list_shards(kinesis, stream)
    return shards


def _has_children(shards: list[Shard], parent_id: str) -> bool:
    """Return whether `shards` has both children of a split of `parent_id`, or the child of a merge."""
    children = [shard for shard in shards if parent_id in shard.parents]
    parent = next((shard for shard in shards if shard.id == parent_id), None)
    if parent is None or not children:
        return bool(children)
    return sum(child.hash_end - child.hash_start + 1 for child in children) > parent.hash_end - parent.hash_start
