"""Search tables by position. Every table here has POSITION_COLUMNS, and is in sequence order unless stated."""

from bisect import bisect_right
from functools import partial

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kinesis_vcr.model.batch import INDEX_SCHEMA, get_arrival_times_ms, get_position
from kinesis_vcr.model.position import Position

POSITION_COLUMNS = ["sequence_number", "sub_sequence_number"]
_POSITION_SCHEMA = pa.schema([INDEX_SCHEMA.field(name) for name in POSITION_COLUMNS])


class RecordBounds(msgspec.Struct, frozen=True):
    """The last position and the range of arrival times of consecutive records."""

    last_position: Position = msgspec.field(name="last")
    min_arrival_ms: int = msgspec.field(name="min_arrival")
    max_arrival_ms: int = msgspec.field(name="max_arrival")


def compute_bounds(rows: pa.Table) -> RecordBounds:
    times_ms = get_arrival_times_ms(rows)
    return RecordBounds(get_position(rows, -1), int(times_ms.min()), int(times_ms.max()))


def count_rows_through(rows: pa.Table, position: Position) -> int:
    """Return the number of rows at or before `position`."""
    return bisect_right(range(len(rows)), position, key=partial(get_position, rows))


def slice_positions(rows: pa.Table, first_sequence: int, last_position: Position) -> pa.Table:
    """Return the rows from the sequence number `first_sequence` through `last_position`."""
    start = count_rows_through(rows, Position.from_sequence_end(first_sequence - 1)) if first_sequence else 0
    return rows.slice(start, max(count_rows_through(rows, last_position) - start, 0))


def match_positions(rows: pa.Table, positions: pa.Table) -> NDArray[np.bool_]:
    """Return, for each row of `rows`, whether its position is in `positions`."""
    nearby = slice_positions(positions, get_position(rows, 0).sequence, get_position(rows, -1))
    matches: NDArray[np.bool_] = pc.is_in(_join_position(rows), _join_position(nearby).combine_chunks()).to_numpy()
    return matches


def merge_positions(tables: list[pa.Table]) -> pa.Table:
    """Return the distinct positions of `tables`, which may be in any order, in sequence order."""
    rows = pa.concat_tables([_POSITION_SCHEMA.empty_table(), *(table.select(POSITION_COLUMNS) for table in tables)])
    rows = rows.group_by(POSITION_COLUMNS, use_threads=False).aggregate([])
    rows = rows.append_column("digit_count", pc.binary_length(rows["sequence_number"]))
    order = [(name, "ascending") for name in ("digit_count", *POSITION_COLUMNS)]
    return rows.sort_by(order).select(POSITION_COLUMNS)


def _join_position(rows: pa.Table) -> pa.ChunkedArray:
    return pc.binary_join_element_wise(rows["sequence_number"], rows["sub_sequence_number"].cast(pa.string()), ".")
