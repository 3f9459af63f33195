"""Chunks: one Base64 line for each record, checksummed in blocks of whole lines."""

from collections.abc import Iterator
from itertools import pairwise

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from zlib_ng.zlib_ng import crc32

from kinesis_vcr.archive.format.positions import RecordBounds, compute_bounds
from kinesis_vcr.model.batch import INDEX_SCHEMA, get_base64_payloads, get_position, get_string_buffers
from kinesis_vcr.model.position import Position
from kinesis_vcr.storage.buffer_list import BufferList

# A reader holds one index row group and one block for each shard, so both are small. No block spans two row groups.
BLOCK_BYTES = 1024 * 1024
GROUP_ROWS = 8192


class Block(msgspec.Struct, frozen=True):
    offset: int  # bytes from the start of the chunk
    size: int
    line_count: int = msgspec.field(name="lines")
    crc32: int


class ChunkBuilder:
    """Accumulates one shard's consecutive records of one arrival date. The caller must not split an aggregate."""

    def __init__(self) -> None:
        self.content = BufferList()
        self.record_count = 0
        self._index_tables: list[pa.Table] = []

    def append(self, rows: pa.Table) -> None:
        """Append `rows`, which have every column of RECORD_SCHEMA. No reference to their payloads is kept."""
        offsets, characters = get_string_buffers(pc.binary_join_element_wise(get_base64_payloads(rows), "", "\n"))
        self.content.append(characters[offsets[0] : offsets[-1]].data)
        self._index_tables.append(rows.select(INDEX_SCHEMA.names))
        self.record_count += len(rows)

    def get_index_rows(self) -> pa.Table:
        return pa.concat_tables(self._index_tables)

    def get_first_position(self) -> Position:
        return get_position(self.get_index_rows(), 0)

    def get_bounds(self) -> RecordBounds:
        return compute_bounds(self.get_index_rows())

    def iter_blocks(self) -> Iterator[Block]:
        """Divide the lines of each index row group into equal blocks of about BLOCK_BYTES."""
        line_offsets = compute_line_offsets(self.get_index_rows())
        for first_row in range(0, self.record_count, GROUP_ROWS):
            offsets = line_offsets[first_row : first_row + GROUP_ROWS + 1]
            block_count = max(round(int(offsets[-1] - offsets[0]) / BLOCK_BYTES), 1)
            boundaries = np.searchsorted(offsets, np.linspace(offsets[0], offsets[-1], block_count + 1))
            for first_line, end_line in pairwise(sorted(set(boundaries.tolist()))):
                start, end = int(offsets[first_line]), int(offsets[end_line])
                checksum = 0
                for view in self.content.iter_range(start, end):
                    checksum = crc32(view, checksum)
                yield Block(start, end - start, end_line - first_line, checksum)


def compute_line_offsets(rows: pa.Table) -> NDArray[np.int64]:
    """Return the byte offset of each row's line, followed by the end offset of the last line."""
    offsets = np.zeros(len(rows) + 1, np.int64)
    np.cumsum((rows["payload_size"].to_numpy() + 2) // 3 * 4 + 1, out=offsets[1:])
    return offsets


def split_lines(content: bytes, line_offsets: NDArray[np.integer]) -> pa.Array:
    """Return the lines of `content` as a binary array, without their line feeds."""
    buffers = [None, pa.py_buffer(line_offsets.astype(np.int32)), pa.py_buffer(content)]
    return pc.binary_slice(pa.Array.from_buffers(pa.binary(), len(line_offsets) - 1, buffers), 0, -1)
