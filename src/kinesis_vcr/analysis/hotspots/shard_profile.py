"""Accumulate one shard's load block by block: per second, and per key within the hot seconds."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from kinesis_vcr.analysis.hotspots.blocks import (
    KeyRanking,
    KeySecondTotals,
    WholeSecondBlock,
    iter_blocks_by_shard,
    iter_key_second_totals,
)
from kinesis_vcr.analysis.hotspots.grouping import Ints, Mask, sum_by_group
from kinesis_vcr.analysis.hotspots.limits import HOT_LOAD, LOAD_PER_BYTE
from kinesis_vcr.analysis.hotspots.shard_traffic import ShardInfo, Traffic
from kinesis_vcr.analysis.hotspots.split_optimizer import SplitProfile, SplitProfileBuilder
from kinesis_vcr.model.window import Window


class LoadSeries(NamedTuple):
    """The epoch seconds that had records, ascending, and the load on each limit in them."""

    seconds: Ints
    record_loads: Ints
    byte_loads: Ints

    @classmethod
    def from_block(cls, block: WholeSecondBlock) -> LoadSeries:
        record_loads = np.add.reduceat(block.record_loads, block.second_starts)
        return cls(block.seconds, record_loads, np.add.reduceat(block.sizes, block.second_starts) * LOAD_PER_BYTE)

    @classmethod
    def concat(cls, series: Sequence[LoadSeries]) -> LoadSeries:
        return cls(*map(np.concatenate, zip(*series, strict=True)))

    @property
    def is_hot(self) -> Mask:
        return (self.record_loads >= HOT_LOAD) | (self.byte_loads >= HOT_LOAD)


class HotSecondTotals(NamedTuple):
    """Sums over a shard's hot seconds. Each second counts its load on a limit on which it is hot."""

    load: int = 0
    top_key_load: int = 0  # of the largest key of each second
    dominated_second_count: int = 0  # seconds in which that key had over half of the load
    out_of_range_load: int = 0  # of keys that hash outside the shard's range

    def merge(self, other: HotSecondTotals) -> HotSecondTotals:
        return HotSecondTotals(*map(sum, zip(self, other, strict=True)))


class _HotKeyAccumulator:
    """Sums the hot seconds of one block by key."""

    def __init__(self, ranking: KeyRanking) -> None:
        self._ranking, self._totals = ranking, HotSecondTotals()
        self._record_counts, self._byte_loads, self._loads = np.zeros((3, len(ranking.ranks)), np.int64, order="F")

    def add_totals(self, totals: KeySecondTotals) -> None:
        record_loads = np.add.reduceat(totals.record_loads, totals.second_starts)
        byte_loads = np.add.reduceat(totals.byte_loads, totals.second_starts)
        is_hot = (record_loads >= HOT_LOAD) | (byte_loads >= HOT_LOAD)
        if not is_hot.any():
            return
        top_record_loads = self._find_top_key_loads(totals, totals.record_loads)
        top_byte_loads = self._find_top_key_loads(totals, totals.byte_loads)
        # If a second is hot on both limits, use the one on which a single key is larger: a split relieves it least.
        uses_bytes = (byte_loads >= HOT_LOAD) & ((record_loads < HOT_LOAD) | (top_byte_loads > top_record_loads))
        loads = np.where(uses_bytes, byte_loads, record_loads)[is_hot]
        top_loads = np.where(uses_bytes, top_byte_loads, top_record_loads)[is_hot]
        added = HotSecondTotals(int(loads.sum()), int(top_loads.sum()), int((2 * top_loads > loads).sum()))
        self._totals = self._totals.merge(added)

        selected = slice(None) if is_hot.all() else np.flatnonzero(totals.expand_seconds(is_hot))
        ranks = totals.ranks[selected]
        key_loads = np.where(totals.expand_seconds(uses_bytes), totals.byte_loads, totals.record_loads)
        np.add.at(self._record_counts, ranks, totals.user_record_counts[selected])
        np.add.at(self._byte_loads, ranks, totals.byte_loads[selected])
        np.add.at(self._loads, ranks, key_loads[selected])

    def _find_top_key_loads(self, totals: KeySecondTotals, loads: Ints) -> Ints:
        if self._ranking.null_key_rank is not None:
            loads = np.where(totals.ranks == self._ranking.null_key_rank, 0, loads)
        return np.maximum.reduceat(loads, totals.second_starts)

    def get_totals(self, shard: ShardInfo) -> HotSecondTotals:
        is_out_of_range = shard.is_out_of_range(self._ranking.hash_prefixes)
        if self._ranking.null_key_rank is not None:
            is_out_of_range[self._ranking.null_key_rank] = True
        return self._totals._replace(out_of_range_load=int(self._loads[is_out_of_range].sum()))

    def get_key_columns(self) -> dict[str, Ints]:
        """Return the `hot_` columns of `KeyTotals`, in the order of the block's keys."""
        ranks = self._ranking.ranks
        return {
            "hot_records": self._record_counts[ranks],
            "hot_bytes": self._byte_loads[ranks] // LOAD_PER_BYTE,
            "hot_load": self._loads[ranks],
        }


@dataclass
class ShardProfile:
    shard: ShardInfo
    user_record_count: int = 0
    hot_totals: HotSecondTotals = field(default_factory=HotSecondTotals)
    block_series: list[LoadSeries] = field(default_factory=list)
    hot_split_profile: SplitProfile | None = None  # of the blocks that have a hot second

    def add_block(self, block: WholeSecondBlock) -> pa.Table:
        """Add `block` to the profile, and return its totals by key for a key counter."""
        series = LoadSeries.from_block(block)
        self.block_series.append(series)
        self.user_record_count += block.record_count
        columns = {
            "key": block.keys,
            "records": np.bincount(block.key_indexes, minlength=len(block.keys)),
            "bytes": sum_by_group(block.key_indexes, block.sizes, len(block.keys)),
        }
        # Computing the MD5 of the keys is the most expensive step, and only a hot block needs it.
        if series.is_hot.any():
            ranking = KeyRanking.from_keys(block.keys)
            accumulator, builder = _HotKeyAccumulator(ranking), SplitProfileBuilder(ranking)
            for totals in iter_key_second_totals(block, ranking):
                accumulator.add_totals(totals)
                builder.add_totals(totals)
            self.hot_totals = self.hot_totals.merge(accumulator.get_totals(self.shard))
            self.hot_split_profile = builder.build_profile().merge(self.hot_split_profile)
            columns |= accumulator.get_key_columns()
        return pa.table(columns)

    def extend(self, later: ShardProfile) -> None:
        """Add the profile of the seconds that follow this profile's."""
        self.user_record_count += later.user_record_count
        self.hot_totals = self.hot_totals.merge(later.hot_totals)
        self.block_series += later.block_series
        if later.hot_split_profile:
            self.hot_split_profile = later.hot_split_profile.merge(self.hot_split_profile)

    def read_split_profile(self, traffic: Traffic) -> SplitProfile:
        """Complete `hot_split_profile` by reading the other blocks again: they can hold the peak of one child."""
        assert self.hot_split_profile, "only a hot shard is split"
        profile = self.hot_split_profile
        for is_hot, group in groupby(self.block_series, lambda series: bool(series.is_hot.any())):
            if is_hot:
                continue
            series = list(group)
            window = Window(int(series[0].seconds[0]) * 1000, int(series[-1].seconds[-1] + 1) * 1000)
            for _, blocks in iter_blocks_by_shard(traffic.select(window, self.shard.shard_id).read_rows()):
                for block in blocks:
                    profile = profile.merge(_build_split_profile(block))
        return profile


def _build_split_profile(block: WholeSecondBlock) -> SplitProfile:
    ranking = KeyRanking.from_keys(block.keys)
    builder = SplitProfileBuilder(ranking)
    for totals in iter_key_second_totals(block, ranking):
        builder.add_totals(totals)
    return builder.build_profile()
