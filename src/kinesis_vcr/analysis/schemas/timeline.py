"""The record count of each schema over time, in at most MAX_INTERVALS intervals.

The intervals widen as the time range grows. Each width divides the next, so timelines merge exactly.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping

import numpy as np

from kinesis_vcr.analysis.schemas.header_groups import NO_TIME, HeaderGroups
from kinesis_vcr.model.timestamps import DAY_MS

MAX_INTERVALS = 200
_INTERVAL_WIDTHS_MS = [
    *(seconds * 1000 for seconds in (1, 5, 15)),
    *(minutes * 60_000 for minutes in (1, 5, 15, 60, 180, 360, 720)),
    *(DAY_MS * 2**exponent for exponent in range(19)),
]


class Timeline:
    def __init__(self) -> None:
        self.interval_ms = _INTERVAL_WIDTHS_MS[0]
        self._time_range_ms: tuple[int, ...] = ()  # the earliest and the latest time; empty before the first record
        #: By header, then by interval. The key None has all records with a header, including those past the cap.
        self.counts: defaultdict[bytes | None, Counter[int]] = defaultdict(Counter)

    @property
    def intervals(self) -> range:
        """The intervals from the earliest record to the latest, numbered from the epoch."""
        if not self._time_range_ms:
            return range(0)
        earliest_ms, latest_ms = self._time_range_ms
        return range(earliest_ms // self.interval_ms, latest_ms // self.interval_ms + 1)

    def add_groups(self, groups: HeaderGroups, header_by_group: Mapping[int, bytes]) -> None:
        """Count the dated rows that have a header. Only the groups in `header_by_group` get a series of their own."""
        group_count = len(groups.sizes)
        is_counted = (groups.times_ms != NO_TIME) & (groups.group_by_row < group_count - 1)
        times_ms, group_by_row = groups.times_ms[is_counted], groups.group_by_row[is_counted]
        if not len(times_ms):
            return
        self._extend_range((int(times_ms.min()), int(times_ms.max())))
        cells, counts = np.unique(times_ms // self.interval_ms * group_count + group_by_row, return_counts=True)
        for cell, count in zip(cells.tolist(), counts.tolist(), strict=True):
            interval, group = divmod(cell, group_count)
            self.counts[None][interval] += count
            if group in header_by_group:
                self.counts[header_by_group[group]][interval] += count

    def merge(self, other: Timeline) -> None:
        self._extend_range(other._time_range_ms)
        self._add_counts(other.counts, other.interval_ms)

    def remove_series(self, headers: Iterable[bytes]) -> None:
        for header in headers:
            self.counts.pop(header, None)

    def _extend_range(self, times_ms: tuple[int, ...]) -> None:
        if not times_ms:
            return
        earliest_ms, latest_ms = min(self._time_range_ms + times_ms), max(self._time_range_ms + times_ms)
        self._time_range_ms = earliest_ms, latest_ms
        width_ms = next(ms for ms in _INTERVAL_WIDTHS_MS if latest_ms // ms - earliest_ms // ms < MAX_INTERVALS)
        if width_ms != self.interval_ms:
            previous_counts, previous_width_ms = self.counts, self.interval_ms
            self.counts, self.interval_ms = defaultdict(Counter), width_ms
            self._add_counts(previous_counts, previous_width_ms)

    def _add_counts(self, counts: Mapping[bytes | None, Counter[int]], width_ms: int) -> None:
        for header, count_by_interval in counts.items():
            for interval, count in count_by_interval.items():
                self.counts[header][interval * width_ms // self.interval_ms] += count
