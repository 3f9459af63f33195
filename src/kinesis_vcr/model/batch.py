"""Records as Arrow tables, with one row per user record.

The `data` column has the encoding in which the records were read: Base64 (type `string`) from Kinesis and from
chunks, or raw bytes (type `binary`) from anywhere else. Converting it costs as much as reading it, so consumers call
`get_payloads` or `get_base64_payloads`, which convert only when the encoding differs.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pybase64
from numpy.typing import NDArray

from kinesis_vcr.model.position import Position

INDEX_SCHEMA = pa.schema(
    {
        "sequence_number": pa.string(),
        "sub_sequence_number": pa.int32(),
        "partition_key": pa.string(),
        "arrival_time": pa.timestamp("ms", tz="UTC"),
        "payload_size": pa.int32(),
        "schema_header": pa.binary(),
    }
)
RECORD_SCHEMA = INDEX_SCHEMA.append(pa.field("data", pa.string()))


@dataclass(frozen=True)
class Batch:
    """Records of one shard in sequence order, with some or all columns of RECORD_SCHEMA.

    Records of a legacy chunk have no `shard_id`, and nulls for their position, partition key and arrival time.
    """

    shard_id: str | None
    rows: pa.Table
    object_key: str = ""  # the archive object or input file that holds the records
    first_line: int = 1  # the line number of the first row in a legacy chunk


def get_position(rows: pa.Table, row_index: int) -> Position:
    return Position(rows["sequence_number"][row_index].as_py(), rows["sub_sequence_number"][row_index].as_py())


def get_arrival_times_ms(rows: pa.Table) -> NDArray[np.int64]:
    times_ms: NDArray[np.int64] = rows["arrival_time"].to_numpy().view(np.int64)
    return times_ms


def get_column(rows: pa.Table, name: str) -> pa.Array:
    """Return the column `name` as one array. Unlike `combine_chunks`, this does not copy a single chunk."""
    column = rows[name]
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def get_string_buffers(strings: pa.Array) -> tuple[NDArray[np.int32], NDArray[np.uint8]]:
    """Return the offsets of a string or binary array and the bytes that they point into, without a copy."""
    _, offsets, content = strings.buffers()
    return (
        np.frombuffer(offsets, np.int32, len(strings) + 1, 4 * strings.offset),
        np.frombuffer(content or b"", np.uint8),
    )


def get_payloads(rows: pa.Table) -> pa.Array:
    """Return the payloads of `rows` as a binary array. Base64 payloads need the `payload_size` column."""
    data = get_column(rows, "data")
    if data.type == pa.binary() or not len(data):
        return data.cast(pa.binary())
    # With the padding replaced by zero bits, the whole column decodes in one call.
    offsets, characters = get_string_buffers(data)
    characters, offsets = characters[offsets[0] : offsets[-1]].copy(), offsets - offsets[0]
    sizes = rows["payload_size"].to_numpy()
    for count in (1, 2):
        characters[offsets[1:][-sizes % 3 >= count] - count] = ord("A")
    padded = pybase64.b64decode(characters.data, validate=True)
    starts = offsets[:-1] // 4 * 3
    bounds = np.column_stack([starts, starts + sizes]).reshape(-1)
    buffers = [None, pa.py_buffer(bounds), pa.py_buffer(padded)]
    payloads_and_padding = pa.Array.from_buffers(pa.binary(), len(bounds) - 1, buffers)
    return payloads_and_padding.take(np.arange(0, len(bounds), 2))


def get_base64_payloads(rows: pa.Table) -> pa.Array:
    """Return the payloads of `rows` as a string array of padded standard Base64."""
    data = get_column(rows, "data")
    if data.type == pa.string() or not len(data):
        return data.cast(pa.string())
    # With each payload padded to a multiple of 3 bytes, the whole column encodes in one call.
    padding_sizes = -pc.binary_length(data).to_numpy() % 3
    padding = pa.array([b"", b"\0", b"\0\0"]).take(padding_sizes)
    offsets, content = get_string_buffers(pc.binary_join_element_wise(data, padding, b""))
    characters = np.frombuffer(bytearray(pybase64.b64encode(content[: offsets[-1]].data)), np.uint8)
    offsets = offsets // 3 * 4
    for count in (1, 2):
        characters[offsets[1:][padding_sizes >= count] - count] = ord("=")
    return pa.Array.from_buffers(pa.string(), len(data), [None, pa.py_buffer(offsets), pa.py_buffer(characters)])
