"""Which rows and columns to read from one chunk or segment, and the unit in which they are read."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kinesis_vcr.archive.format.positions import POSITION_COLUMNS, count_rows_through, match_positions
from kinesis_vcr.model.batch import INDEX_SCHEMA, RECORD_SCHEMA, get_arrival_times_ms
from kinesis_vcr.model.position import Position
from kinesis_vcr.model.window import Window

RowMask = NDArray[np.bool_]


@dataclass(frozen=True)
class BlockRead:
    """A part of a chunk or segment. `read_rows` may do I/O, and may run on any thread."""

    read_rows: Callable[[], list[pa.Table]]
    last_position: Position | None = None  # where to continue if the object is deleted after this part was read


@dataclass(frozen=True)
class RowQuery:
    """The conditions combine with AND, and each is skipped when it is None."""

    columns: tuple[str, ...] = tuple(RECORD_SCHEMA.names)
    dictionary_columns: tuple[str, ...] = ()  # returned as dictionary arrays
    window: Window | None = None
    after: Position | None = None  # exclusive
    through: Position | None = None  # inclusive
    keys: pa.Array | None = None
    erased_positions: pa.Table | None = None
    row_filter: Callable[[pa.Table], RowMask] | None = None  # is given every column of INDEX_SCHEMA

    @property
    def reads_payloads(self) -> bool:
        return "data" in self.columns

    def get_index_columns(self) -> list[str]:
        """Return the columns of INDEX_SCHEMA that the result or a condition needs."""
        needed = set(self.columns)
        if self.window:
            needed.add("arrival_time")
        if self.after or self.through or self.erased_positions is not None:
            needed.update(POSITION_COLUMNS)
        if self.keys is not None:
            needed.add("partition_key")
        return [name for name in INDEX_SCHEMA.names if name in needed or self.row_filter or self.reads_payloads]

    def compute_mask(self, rows: pa.Table) -> RowMask | None:
        """Return which of `rows` meet the conditions, or None if all do."""
        mask = np.ones(len(rows), np.bool_)
        if self.window:
            times_ms = get_arrival_times_ms(rows)
            mask &= (times_ms >= self.window.start_ms) & (times_ms < self.window.end_ms)
        if self.after:
            mask[: count_rows_through(rows, self.after)] = False
        if self.through:
            mask[count_rows_through(rows, self.through) :] = False
        if self.keys is not None:
            mask &= pc.is_in(rows["partition_key"], self.keys).to_numpy()
        if self.erased_positions is not None:
            mask &= ~match_positions(rows, self.erased_positions)
        if self.row_filter and mask.any():
            mask &= self.row_filter(rows)
        return None if mask.all() else mask

    def project_rows(self, rows: pa.Table, mask: RowMask | None) -> pa.Table:
        """Return the result columns of the rows that `mask` selects."""
        if tuple(rows.column_names) != self.columns:
            rows = rows.select(self.columns)
        return rows if mask is None else rows.filter(mask)
