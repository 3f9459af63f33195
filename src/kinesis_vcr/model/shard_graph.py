"""Shard lineage as a directed acyclic graph. A key's records are in order only if parents are read first."""

import heapq
from collections.abc import Collection, Iterable, Mapping, Set
from graphlib import TopologicalSorter


class ShardGraph:
    """Parent links between shards. A parent that is not a key of `parent_ids` has expired and is ignored."""

    def __init__(self, parent_ids: Mapping[str, Iterable[str]]) -> None:
        self._parent_ids = {
            shard_id: tuple(sorted({parent_id for parent_id in parent_ids[shard_id] if parent_id in parent_ids}))
            for shard_id in sorted(parent_ids)
        }

    def get_parent_ids(self, shard_id: str) -> tuple[str, ...]:
        return self._parent_ids[shard_id]

    def is_ready(self, shard_id: str, finished_ids: Set[str]) -> bool:
        """Return whether every parent of `shard_id` is in `finished_ids`."""
        return all(parent_id in finished_ids for parent_id in self._parent_ids[shard_id])

    def list_ready_ids(self, finished_ids: Set[str]) -> list[str]:
        """Return the unfinished shards whose parents are all in `finished_ids`, sorted by ID."""
        return [
            shard_id
            for shard_id in self._parent_ids
            if shard_id not in finished_ids and self.is_ready(shard_id, finished_ids)
        ]

    def create_sorter(self) -> TopologicalSorter[str]:
        """Return a prepared sorter for a scheduler: `get_ready()` returns each shard once its parents are `done()`."""
        sorter = TopologicalSorter(self._parent_ids)
        sorter.prepare()
        return sorter

    def sort_topologically(self) -> list[str]:
        """Return all shard IDs, parents before children and otherwise by ID."""
        sorter = self.create_sorter()
        ready_ids: list[str] = []
        sorted_ids = []
        while sorter.is_active():
            for shard_id in sorter.get_ready():
                heapq.heappush(ready_ids, shard_id)
            sorted_ids.append(heapq.heappop(ready_ids))
            sorter.done(sorted_ids[-1])
        return sorted_ids

    def select_shards(self, shard_ids: Collection[str]) -> ShardGraph:
        """Return the subgraph of `shard_ids`, in which a shard's parents are its nearest selected ancestors."""
        selected_ids = set(shard_ids)
        ancestor_ids: dict[str, set[str]] = {}
        for shard_id in self.sort_topologically():
            ancestor_ids[shard_id] = set()
            for parent_id in self._parent_ids[shard_id]:
                ancestor_ids[shard_id] |= {parent_id} if parent_id in selected_ids else ancestor_ids[parent_id]
        return ShardGraph({shard_id: ancestor_ids[shard_id] for shard_id in selected_ids})


def normalize_shard_id(name: str | int) -> str:
    """Return the full ID for `name`, where `3` is short for `shardId-000000000003`."""
    text = str(name).strip()
    return f"shardId-{text:0>12}" if text.isdecimal() else text
