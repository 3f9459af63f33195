"""Predict the load of the same traffic on other numbers of equal shards, for `--what-if`.

A simulated shard takes records from several real shards, so this work is split by time and not by shard.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from math import ceil
from typing import NamedTuple

import numpy as np

from kinesis_vcr.analysis.hotspots.blocks import iter_blocks_by_shard
from kinesis_vcr.analysis.hotspots.grouping import Ints, get_run_lengths
from kinesis_vcr.analysis.hotspots.limits import HOT_LOAD, LOAD_PER_BYTE, Throughput
from kinesis_vcr.analysis.hotspots.shard_traffic import Traffic
from kinesis_vcr.kinesis.hashing import HashPrefixes, compute_hash_prefixes, truncate_hash_key
from kinesis_vcr.kinesis.shards import make_even_shards
from kinesis_vcr.model.window import Window

MAX_SHARD_SECONDS_PER_SLICE = 4_000_000


@dataclass(frozen=True)
class SimulatedStream:
    shard_count: int
    peak_record_loads: Ints  # per shard
    peak_byte_loads: Ints
    hot_second_count: int  # seconds in which some shard is hot

    @property
    def peak(self) -> Throughput:
        return Throughput.from_loads(self.peak_record_loads.max(), self.peak_byte_loads.max())

    @property
    def hot_shard_count(self) -> int:
        return int((np.maximum(self.peak_record_loads, self.peak_byte_loads) >= HOT_LOAD).sum())

    def merge(self, other: SimulatedStream) -> SimulatedStream:
        return SimulatedStream(
            self.shard_count,
            np.maximum(self.peak_record_loads, other.peak_record_loads),
            np.maximum(self.peak_byte_loads, other.peak_byte_loads),
            self.hot_second_count + other.hot_second_count,
        )


class Simulation(NamedTuple):
    streams: list[SimulatedStream]
    out_of_range_record_count: int  # user records that were not routed by their keys

    def merge(self, other: Simulation) -> Simulation:
        streams = list(map(SimulatedStream.merge, self.streams, other.streams, strict=True))
        return Simulation(streams, self.out_of_range_record_count + other.out_of_range_record_count)


def split_by_time(traffic: Traffic, shard_counts: Sequence[int], min_slice_count: int) -> Iterator[Traffic]:
    """Yield non-empty slices of whole seconds, each short enough for `simulate_reshard`."""
    extent = traffic.extent
    if extent is None:
        return
    even_share_seconds = ceil((extent.end_ms - extent.start_ms) / 1000 / min_slice_count)
    slice_ms = max(min(MAX_SHARD_SECONDS_PER_SLICE // sum(shard_counts), even_share_seconds), 1) * 1000
    while extent:
        start_ms = extent.start_ms // 1000 * 1000
        end_ms = start_ms + slice_ms
        yield traffic.select(Window(start_ms, end_ms))
        extent = traffic.select(Window(end_ms, extent.end_ms)).extent if end_ms < extent.end_ms else None


def simulate_reshard(shard_counts: Sequence[int], traffic: Traffic) -> Simulation:
    """Simulate each of `shard_counts` on one slice from `split_by_time`."""
    extent, shards, out_of_range_count = traffic.extent, traffic.shards, 0
    assert extent, "a slice has records"
    first_second = extent.start_ms // 1000
    second_count = (extent.end_ms - 1) // 1000 - first_second + 1
    # Loads by limit, second and simulated shard.
    grids = [np.zeros((2, second_count, shard_count), np.int64) for shard_count in shard_counts]
    for shard_id, blocks in iter_blocks_by_shard(traffic.read_rows()):
        for block in blocks:
            hash_prefixes = compute_hash_prefixes(block.keys)
            seconds = np.repeat(block.seconds - first_second, get_run_lengths(block.second_starts, block.record_count))
            out_of_range_count += int(shards[shard_id].is_out_of_range(hash_prefixes)[block.key_indexes].sum())
            for shard_count, (record_loads, byte_loads) in zip(shard_counts, grids, strict=True):
                shard_indexes = np.searchsorted(_get_last_prefixes(shard_count), hash_prefixes)[block.key_indexes]
                flat_indexes = seconds * shard_count + shard_indexes
                np.add.at(record_loads.reshape(-1), flat_indexes, block.record_loads)
                np.add.at(byte_loads.reshape(-1), flat_indexes, block.sizes * LOAD_PER_BYTE)
    streams = []
    for shard_count, grid in zip(shard_counts, grids, strict=True):
        hot_second_count = int((grid.max(axis=(0, 2)) >= HOT_LOAD).sum())
        streams.append(SimulatedStream(shard_count, grid[0].max(axis=0), grid[1].max(axis=0), hot_second_count))
    return Simulation(streams, out_of_range_count)


@cache
def _get_last_prefixes(shard_count: int) -> HashPrefixes:
    return np.array([truncate_hash_key(shard.hash_end) for shard in make_even_shards(shard_count)], np.uint64)
