"""Compute the exact peak load on both sides of every possible split of a shard, in one pass.

In every second, the load below a hash key grows with that hash key. So the peak load below it is an ascending step
function of the hash key, and the function of two periods is the maximum of their two. The peak load above a hash key
is the same function of the inverted hash key.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kinesis_vcr.analysis.hotspots.blocks import KeyRanking, KeySecondTotals
from kinesis_vcr.analysis.hotspots.grouping import Ints
from kinesis_vcr.analysis.hotspots.limits import Throughput
from kinesis_vcr.kinesis.hashing import HashPrefixes


class Split(NamedTuple):
    hash_key: int  # the first hash key of the upper child
    lower_peak: Throughput
    upper_peak: Throughput

    @property
    def higher_peak(self) -> Throughput:
        return max(self.lower_peak, self.upper_peak, key=lambda peak: peak.utilization)


class _StepFunction(NamedTuple):
    hash_prefixes: HashPrefixes  # ascending
    loads: Ints  # the value from each of them on

    @classmethod
    def from_running_maximum(cls, hash_prefixes: HashPrefixes, loads: Ints) -> _StepFunction:
        maxima = np.maximum.accumulate(loads)
        is_step = np.diff(maxima, prepend=0) > 0
        return cls(hash_prefixes[is_step], maxima[is_step])

    def merge(self, other: _StepFunction) -> _StepFunction:
        hash_prefixes, loads = np.append(self.hash_prefixes, other.hash_prefixes), np.append(self.loads, other.loads)
        order = np.lexsort((-loads, hash_prefixes))
        return _StepFunction.from_running_maximum(hash_prefixes[order], loads[order])

    def evaluate_below(self, hash_prefixes: HashPrefixes) -> Ints:
        return np.insert(self.loads, 0, 0)[np.searchsorted(self.hash_prefixes, hash_prefixes)]


@dataclass(frozen=True)
class SplitProfile:
    """Each side has a function for the record limit and one for the byte limit."""

    lower: tuple[_StepFunction, ...]
    upper: tuple[_StepFunction, ...]  # of inverted hash prefixes

    def merge(self, other: SplitProfile | None) -> SplitProfile:
        if other is None:
            return self
        return SplitProfile(
            tuple(map(_StepFunction.merge, self.lower, other.lower, strict=True)),
            tuple(map(_StepFunction.merge, self.upper, other.upper, strict=True)),
        )

    def evaluate_split(self, hash_prefix: int) -> Split:
        lower, upper = self._compute_peaks(np.array([hash_prefix], np.uint64))[:, :, 0]
        return Split(hash_prefix << 64, Throughput.from_loads(*lower), Throughput.from_loads(*upper))

    def find_best_split(self, first_prefix: int, last_prefix: int) -> Split:
        """Return the split in (`first_prefix`, `last_prefix`] that minimizes the higher of the two peaks."""
        bounds = np.array([first_prefix, last_prefix], np.uint64)
        steps = [function.hash_prefixes for function in self.lower]
        steps += [~function.hash_prefixes for function in self.upper]
        edges = np.unique(np.concatenate([*steps, bounds]).clip(*bounds))
        # The peaks are constant between two edges, and the midpoint leaves the widest margin for unseen keys.
        candidates = edges[1:] - np.diff(edges) // np.uint64(2)
        peaks = self._compute_peaks(candidates).max(axis=1)
        return self.evaluate_split(int(candidates[np.lexsort((peaks.min(axis=0), peaks.max(axis=0)))[0]]))

    def _compute_peaks(self, hash_prefixes: HashPrefixes) -> Ints:
        """Return peak loads indexed by side, limit and split. A key at the split belongs to the upper side."""
        inverted = ~(hash_prefixes - np.uint64(1))
        lower = [function.evaluate_below(hash_prefixes) for function in self.lower]
        upper = [function.evaluate_below(inverted) for function in self.upper]
        return np.array([lower, upper])


class SplitProfileBuilder:
    """Builds the `SplitProfile` of one block."""

    def __init__(self, ranking: KeyRanking) -> None:
        self._hash_prefixes = ranking.hash_prefixes
        # By limit and key rank: the highest load in any second of the keys up to that rank, and from that rank on.
        # Fortran order puts the four values of a key in one cache line.
        self._prefix_peaks, self._suffix_peaks = np.zeros((2, 2, len(ranking.ranks)), np.int64, order="F")

    def add_totals(self, totals: KeySecondTotals) -> None:
        for limit, loads in enumerate((totals.record_loads, totals.byte_loads)):
            inclusive_sums = np.cumsum(loads)
            exclusive_sums = inclusive_sums - loads
            second_bounds = np.append(exclusive_sums[totals.second_starts], inclusive_sums[-1])
            prefix_loads = inclusive_sums - totals.expand_seconds(second_bounds[:-1])
            suffix_loads = totals.expand_seconds(second_bounds[1:]) - exclusive_sums
            np.maximum.at(self._prefix_peaks[limit], totals.ranks, prefix_loads)
            np.maximum.at(self._suffix_peaks[limit], totals.ranks, suffix_loads)

    def build_profile(self) -> SplitProfile:
        inverted = ~self._hash_prefixes[::-1]
        return SplitProfile(
            tuple(_StepFunction.from_running_maximum(self._hash_prefixes, loads) for loads in self._prefix_peaks),
            tuple(_StepFunction.from_running_maximum(inverted, loads[::-1]) for loads in self._suffix_peaks),
        )
