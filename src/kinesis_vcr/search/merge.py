"""Merge the shards of a source by arrival time.

Arrival times can go backwards within a shard. Each shard keeps its sequence order, and a child follows its parents, so
a record is sorted by the latest arrival time of its shard so far.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kinesis_vcr.model.batch import get_arrival_times_ms
from kinesis_vcr.model.shard_graph import ShardGraph
from kinesis_vcr.sources.source import SourceShard


@dataclass
class _ShardBuffer:
    tables: Iterator[pa.Table]
    rows: pa.Table
    sort_times_ms: NDArray[np.int64]  # of `rows`, ascending

    def take_through(self, time_ms: int) -> tuple[pa.Table, NDArray[np.int64]]:
        """Remove and return the rows whose sort time is at most `time_ms`, and those times."""
        count = int(np.searchsorted(self.sort_times_ms, time_ms, side="right"))
        taken = self.rows[:count], self.sort_times_ms[:count]
        self.rows, self.sort_times_ms = self.rows[count:], self.sort_times_ms[count:]
        return taken


def merge_by_arrival(
    shards: Sequence[SourceShard], read_shard: Callable[[str], Iterator[pa.Table]]
) -> Iterator[pa.Table]:
    """Yield the rows of `read_shard(shard_id)` for all `shards`. It holds one table for each open shard."""
    sorter = ShardGraph({shard.shard_id: shard.parent_shard_ids for shard in shards}).create_sorter()
    buffers: dict[str, _ShardBuffer] = {}
    merged_through_ms = 0

    def fill_buffer(shard_id: str, tables: Iterator[pa.Table]) -> None:
        rows = next(tables, None)
        if rows is None:
            buffers.pop(shard_id, None)
            sorter.done(shard_id)
        else:
            sort_times_ms = np.maximum.accumulate(np.maximum(get_arrival_times_ms(rows), merged_through_ms))
            buffers[shard_id] = _ShardBuffer(tables, rows, sort_times_ms)

    while sorter.is_active():
        while ready_ids := sorter.get_ready():
            for shard_id in sorted(ready_ids):
                fill_buffer(shard_id, read_shard(shard_id))
        if not buffers:
            continue
        # No shard can still have a row before the earliest end of a buffer.
        merged_through_ms = min(int(buffer.sort_times_ms[-1]) for buffer in buffers.values())
        tables, times_ms = zip(*(buffer.take_through(merged_through_ms) for buffer in buffers.values()), strict=True)
        yield pa.concat_tables(filter(len, tables)).take(np.argsort(np.concatenate(times_ms), kind="stable"))
        for shard_id, buffer in list(buffers.items()):
            if not len(buffer.rows):
                fill_buffer(shard_id, buffer.tables)
