"""Derive each shard's progress by position, although entries are acknowledged in any order."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from kinesis_vcr.replay.send_queue import Slots
from kinesis_vcr.replay.state import RecordRange, ShardProgress


@dataclass
class _QueuedRange:
    """The record at `row_indexes[n]` is unacknowledged while `slots[n]` has this `generation`."""

    cursor_index: int
    record_range: RecordRange
    row_indexes: NDArray[np.intp]
    slots: Slots
    generation: int


class AckTracker:
    def __init__(self, cursor_progress: list[ShardProgress | None], generations: NDArray[np.int64]) -> None:
        """`cursor_progress` has the initial progress of each cursor. `generations` is the send queue's live array."""
        self._cursor_progress, self._generations = cursor_progress, generations
        self._ranges: list[_QueuedRange] = []

    @property
    def range_count(self) -> int:
        return len(self._ranges)

    def set_cursor_progress(self, cursor_index: int, progress: ShardProgress | None) -> None:
        self._cursor_progress[cursor_index] = progress

    def register_range(
        self, cursor_index: int, record_range: RecordRange, row_indexes: NDArray[np.intp], slots: Slots
    ) -> None:
        """Note that the records at `row_indexes` of `record_range` were queued in `slots`. The others are done."""
        if len(slots):
            generation = int(self._generations[slots[0]])
            self._ranges.append(
                _QueuedRange(cursor_index, _mark_pending(record_range, row_indexes), row_indexes, slots, generation)
            )

    def compute_progress(self) -> list[ShardProgress | None]:
        """Return the progress of each cursor, and discard the ranges that are wholly acknowledged."""
        pending_ranges = defaultdict(list)
        for queued in self._ranges:
            is_pending = self._generations[queued.slots] == queued.generation
            if not is_pending.all():
                queued.row_indexes, queued.slots = queued.row_indexes[is_pending], queued.slots[is_pending]
                queued.record_range = _mark_pending(queued.record_range, queued.row_indexes)
            if len(queued.slots):
                pending_ranges[queued.cursor_index].append(queued.record_range)
        self._ranges = [queued for queued in self._ranges if len(queued.slots)]
        return [
            progress and replace(progress, pending_ranges=(*pending_ranges[index], *progress.pending_ranges))
            for index, progress in enumerate(self._cursor_progress)
        ]


def _mark_pending(record_range: RecordRange, row_indexes: NDArray[np.intp]) -> RecordRange:
    bits = np.zeros(record_range.record_count, np.bool_)
    bits[row_indexes] = True
    return replace(record_range, pending_bitmap=np.packbits(bits).tobytes())
