"""Choose which source shard to read next, within a fixed memory budget.

Each active shard has an equal quota of the budget, so a shard whose records leave slowly delays no other. A child is
read only after its parents; from then on the send queue keeps each key in order.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kinesis_vcr.model.shard_graph import ShardGraph
from kinesis_vcr.replay.shard_cursor import estimate_queue_bytes

MAX_OPEN_SHARDS = 128  # Each open shard holds one block of payloads and part of an index.

_MIB = 1024 * 1024
_TOTAL_QUOTA_BYTES = 40 * _MIB
_MAX_QUEUED_BYTES = 112 * _MIB
_MIN_RANGE_BYTES = 5 * _MIB // 4  # Slightly over a block of the archive. Smaller ranges cost more CPU per record.
_MAX_RANGE_BYTES = 4 * _MIB
_MAX_AGGREGATED_RANGE_BYTES = 16 * _MIB  # A larger range gives fuller aggregates.


@dataclass(frozen=True)
class ReadBudget:
    """How much one worker reads ahead. Sizes are in bytes of `estimate_queue_bytes`."""

    memory_fraction: float = 1  # Of one host's budget, which its workers share.
    aggregates: bool = False
    follows_clock: bool = False

    @property
    def max_queued_bytes(self) -> int:
        return int(_MAX_QUEUED_BYTES * self.memory_fraction)

    def get_open_shard_limit(self, shard_count: int) -> int:
        # With --speed, the next record that is due can be in any shard.
        return max(
            shard_count if self.follows_clock else min(shard_count, int(MAX_OPEN_SHARDS * self.memory_fraction)), 1
        )

    def get_quota_bytes(self, active_shard_count: int) -> int:
        """Return the queued size up to which a shard is read again."""
        return int(_TOTAL_QUOTA_BYTES * self.memory_fraction) // self.get_open_shard_limit(active_shard_count)

    def get_range_bytes(self, active_shard_count: int) -> int:
        quota_bytes = self.get_quota_bytes(active_shard_count)
        max_range_bytes = _MAX_AGGREGATED_RANGE_BYTES if self.aggregates else _MAX_RANGE_BYTES
        range_bytes = min(max(quota_bytes, _MIN_RANGE_BYTES), max_range_bytes)
        if self.follows_clock:  # Records that are not due must leave room for those of other shards that are.
            return min(range_bytes, self.max_queued_bytes // max(active_shard_count, 1) - quota_bytes)
        return range_bytes


class ReadScheduler:
    """Cursors are identified by their index in `cursor_ids`, which are the shard IDs of `graph`."""

    def __init__(self, cursor_ids: Sequence[str], graph: ShardGraph, budget: ReadBudget, max_reads: int) -> None:
        self._cursor_ids, self._budget, self._max_reads = cursor_ids, budget, max_reads
        self._cursor_indexes = {cursor_id: index for index, cursor_id in enumerate(cursor_ids)}
        self._sorter = graph.create_sorter()
        self._is_active = np.zeros(len(cursor_ids), np.bool_)
        self._is_open = np.zeros(len(cursor_ids), np.bool_)
        self.is_reading = np.zeros(len(cursor_ids), np.bool_)
        self._queued_bytes = np.zeros(len(cursor_ids))
        self._read_through_ms = np.zeros(len(cursor_ids), np.int64)
        self._has_changed = True
        self._activate_ready_cursors()

    @property
    def has_ended(self) -> bool:
        return not self._is_active.any()

    def start_reads(self) -> list[tuple[int, int]]:
        """Return the cursor index and the maximum size of each read to start now. Each ends with `finish_read`."""
        if not self._has_changed:
            return []
        self._has_changed = False
        budget, active_count = self._budget, int(self._is_active.sum())
        range_bytes = budget.get_range_bytes(active_count)
        free_range_count = int(budget.max_queued_bytes - self._queued_bytes.sum()) // range_bytes
        read_count = min(self._max_reads, free_range_count) - int(self.is_reading.sum())
        if read_count <= 0:
            return []
        is_below_quota = self._queued_bytes <= budget.get_quota_bytes(active_count)
        candidates = np.flatnonzero(self._is_active & ~self.is_reading & is_below_quota)
        candidates = candidates[np.argsort(self._read_through_ms[candidates], kind="stable")]
        is_open = self._is_open[candidates]
        can_open = (~is_open).cumsum() <= budget.get_open_shard_limit(len(self._cursor_ids)) - self._is_open.sum()
        chosen = candidates[is_open | can_open][:read_count]
        self.is_reading[chosen] = self._is_open[chosen] = True
        return [(cursor_index, range_bytes) for cursor_index in chosen.tolist()]

    def finish_read(self, cursor_index: int, *, is_open: bool, has_ended: bool) -> None:
        self.is_reading[cursor_index], self._is_open[cursor_index] = False, is_open and not has_ended
        self._has_changed = True
        if has_ended:
            self._is_active[cursor_index] = False
            self._sorter.done(self._cursor_ids[cursor_index])
            self._activate_ready_cursors()

    def reserve_memory(self, cursor_index: int, sizes: NDArray[np.int64], arrival_times_ms: NDArray[np.int64]) -> None:
        """Count entries of these `sizes` against the quota of their cursor."""
        self._queued_bytes[cursor_index] += estimate_queue_bytes(sizes).sum()
        self._read_through_ms[cursor_index] = arrival_times_ms.max(initial=self._read_through_ms[cursor_index])

    def release_memory(self, cursor_indexes: NDArray[np.int32], sizes: NDArray[np.int64]) -> None:
        self._queued_bytes -= np.bincount(cursor_indexes, estimate_queue_bytes(sizes), len(self._queued_bytes))
        self._has_changed = True

    def _activate_ready_cursors(self) -> None:
        for cursor_id in self._sorter.get_ready():
            self._is_active[self._cursor_indexes[cursor_id]] = True
