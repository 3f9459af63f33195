"""The rows of a batch, grouped by schema header."""

from collections.abc import Iterator
from functools import cached_property

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kinesis_vcr.model.batch import get_arrival_times_ms, get_column
from kinesis_vcr.payloads.schema_headers import normalize_header

NO_TIME = -1


class HeaderGroups:
    """Groups are indexed from 0. The last group holds the rows that have no header."""

    def __init__(self, rows: pa.Table, column_name: str = "schema_header") -> None:
        self.rows = rows
        column = get_column(rows, column_name)
        self._headers: list[bytes] = []
        self.group_by_row: NDArray[np.intp] = np.broadcast_to(np.intp(0), len(rows))
        self.sizes = [len(rows)]
        if column.null_count < len(column):
            encoded = column.dictionary_encode()
            self._headers = encoded.dictionary.to_pylist()
            indices = encoded.indices.fill_null(len(self._headers)) if encoded.null_count else encoded.indices
            self.group_by_row = indices.to_numpy().astype(np.intp)
            self.sizes = np.bincount(self.group_by_row, minlength=len(self._headers) + 1).tolist()

    def __iter__(self) -> Iterator[tuple[int, bytes]]:
        """Yield the index and the normalized header of each non-empty group that has a header."""
        for group, header in enumerate(self._headers):
            if self.sizes[group]:
                yield group, normalize_header(header)

    @cached_property
    def times_ms(self) -> NDArray[np.int64]:
        """The arrival time of each row, or NO_TIME."""
        column = self.rows["arrival_time"]
        if not column.null_count:
            return get_arrival_times_ms(self.rows)
        times_ms: NDArray[np.int64] = column.cast(pa.int64()).fill_null(NO_TIME).to_numpy()
        return times_ms

    def compute_time_ranges(self) -> tuple[list[int], list[int]]:
        """Return the earliest and the latest time of each group, or NO_TIME."""
        earliest_ms, latest_ms = np.full((2, len(self.sizes)), NO_TIME, np.int64)
        # As an unsigned integer, NO_TIME is greater than every time.
        np.minimum.at(earliest_ms.view(np.uint64), self.group_by_row, self.times_ms.view(np.uint64))
        np.maximum.at(latest_ms, self.group_by_row, self.times_ms)
        return earliest_ms.tolist(), latest_ms.tolist()

    def get_row_indexes(self, group: int) -> NDArray[np.intp]:
        """Return the indexes of the rows of `group`, in ascending order."""
        row_indexes, group_ends = self._sorted_rows
        return row_indexes[group_ends[group] - self.sizes[group] : group_ends[group]]

    @cached_property
    def _sorted_rows(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        groups = self.group_by_row.astype(np.min_scalar_type(len(self.sizes)))  # NumPy radix-sorts 8 and 16 bits
        return np.argsort(groups, kind="stable"), np.cumsum(self.sizes)
