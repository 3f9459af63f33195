"""Indexes: a Parquet file with one row for each line of a chunk, and a footer that locates and checks the lines."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import accumulate

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from zlib_ng.zlib_ng import crc32

from kinesis_vcr.archive.format.chunk import GROUP_ROWS, Block, compute_line_offsets, split_lines
from kinesis_vcr.archive.format.keys import ChunkDescriptor, KeyLayout, SegmentDescriptor
from kinesis_vcr.archive.format.parquet import (
    FOOTER_KEY,
    DamagedObjectError,
    decode_footer,
    open_parquet_file,
    translate_parse_errors,
)
from kinesis_vcr.archive.format.positions import POSITION_COLUMNS
from kinesis_vcr.archive.format.row_query import BlockRead, RowMask, RowQuery
from kinesis_vcr.archive.format.segment import SegmentFile, open_segment
from kinesis_vcr.archive.format.shard_metadata import Versioned
from kinesis_vcr.model.batch import INDEX_SCHEMA, get_payloads, get_position
from kinesis_vcr.model.position import Position
from kinesis_vcr.payloads.schema_headers import ZERO_ID_HEADER, find_payload_headers
from kinesis_vcr.storage.range_file import RangeFile
from kinesis_vcr.storage.store import Store, StoredObject

SCAN_BUFFER_BYTES = 4 * 1024 * 1024
_ROW_GROUPS_PER_SCAN = 16

_RowFunction = Callable[[pa.Table, RowMask | None], pa.Table]


class IndexFooter(Versioned, frozen=True, kw_only=True):
    chunk_key: str
    chunk_size: int
    after: Position | None
    # The latest arrival time up to `after`, if the recorder knew it.
    after_arrival_ms: int | None = msgspec.field(name="after_arrival")
    blocks: list[Block]


def encode_index(rows: pa.Table, footer: IndexFooter) -> bytes:
    sink = pa.BufferOutputStream()
    with pq.ParquetWriter(
        sink,
        INDEX_SCHEMA,
        compression="zstd",
        use_dictionary=["partition_key", "schema_header", "sub_sequence_number"],
        write_statistics=["arrival_time"],
        write_page_checksum=True,
        store_schema=False,
    ) as writer:
        writer.write_table(rows, row_group_size=GROUP_ROWS)
        writer.add_key_value_metadata({FOOTER_KEY: msgspec.json.encode(footer)})
    content: bytes = sink.getvalue().to_pybytes()
    return content


@dataclass(frozen=True)
class IndexFile:
    """An open index, and through it its chunk. Its methods must be called by one thread at a time."""

    _store: Store
    _key: str
    _chunk_key: str
    _file: pq.ParquetFile
    _is_buffered: bool  # whether all of its bytes are in memory
    footer: IndexFooter
    record_count: int
    row_group_count: int
    applied_erasures: Sequence[str] = ()  # a chunk is never rewritten, so it holds every erased record

    @property
    def after_arrival_ms(self) -> int | None:
        return self.footer.after_arrival_ms

    def contains_sequence(self, sequence: int) -> bool:
        sequence_numbers = self.read_row_groups(range(self.row_group_count), ["sequence_number"]).column(0)
        return bool(pc.index(sequence_numbers, str(sequence)).as_py() >= 0)

    def read_row_groups(self, row_groups: range, columns: Sequence[str] = INDEX_SCHEMA.names) -> pa.Table:
        with translate_parse_errors(self._key, "an index"):
            rows = self._file.read_row_groups(row_groups, columns, use_threads=False)
        # Parquet has checksums for its pages but none for its footer, so check the shape of the result.
        expected_count = min(row_groups.stop * GROUP_ROWS, self.record_count) - row_groups.start * GROUP_ROWS
        if len(rows) != expected_count or rows.column_names != list(columns):
            raise DamagedObjectError(self._key, "an index cannot be read: its rows do not match its footer")
        return rows

    def plan_reads(self, query: RowQuery) -> Iterator[BlockRead]:
        """Read the index, and yield the reads that produce the result of `query`."""
        step = 1 if query.reads_payloads else _ROW_GROUPS_PER_SCAN
        for first in range(0, self.row_group_count, step):
            row_groups = range(first, min(first + step, self.row_group_count))
            rows = self.read_row_groups(row_groups, query.get_index_columns())
            if _has_truncated_headers(rows):
                rows = self.read_row_groups(row_groups)
                mask = replace(query, row_filter=None).compute_mask(rows)
                yield from self._plan_block_reads(rows, first, mask, partial(_query_with_full_headers, query))
            elif query.reads_payloads:
                yield from self._plan_block_reads(rows, first, query.compute_mask(rows), query.project_rows)
            else:
                last_position = None
                if not self._is_buffered:
                    last_position = get_position(self.read_row_groups(row_groups[-1:], POSITION_COLUMNS), -1)
                yield BlockRead([query.project_rows(rows, query.compute_mask(rows))].copy, last_position)

    def _plan_block_reads(
        self, rows: pa.Table, first_row_group: int, mask: RowMask | None, finish_rows: _RowFunction
    ) -> Iterator[BlockRead]:
        """Yield a read for each block of `rows` in which `mask` selects a row."""
        first_row, starts = first_row_group * GROUP_ROWS, self._block_start_rows
        for index in range(bisect_left(starts, first_row), bisect_left(starts, first_row + len(rows))):
            block, start = self.footer.blocks[index], starts[index] - first_row
            block_mask = None if mask is None else mask[start : start + block.line_count]
            if block_mask is None or block_mask.any():
                block_rows = rows.slice(start, block.line_count)
                read_rows = partial(self._read_block, index, block_rows, block_mask, finish_rows)
                yield BlockRead(read_rows, get_position(block_rows, -1))

    @cached_property
    def _block_start_rows(self) -> list[int]:
        return [0, *accumulate(block.line_count for block in self.footer.blocks)]

    def _read_block(
        self, index: int, rows: pa.Table, mask: RowMask | None, finish_rows: _RowFunction
    ) -> list[pa.Table]:
        """Fetch block `index`, and add its lines to its index rows `rows` as the column `data`."""
        block = self.footer.blocks[index]
        content = self._store.read(self._chunk_key, block.offset, block.offset + block.size)
        line_offsets = compute_line_offsets(rows)
        if crc32(content) != block.crc32 or line_offsets[-1] != len(content):
            start, end = self._block_start_rows[index : index + 2]
            raise DamagedObjectError(self._chunk_key, f"line {start + 1} to line {end} fail their checksum")
        return [finish_rows(rows.append_column("data", split_lines(content, line_offsets).view(pa.string())), mask)]


def _has_truncated_headers(rows: pa.Table) -> bool:
    """Release 2.0.0 stored only the first 5 bytes of Apicurio's 9-byte schema header, which are all zero."""
    column_index = rows.schema.get_field_index("schema_header")
    for headers in rows.column(column_index).chunks if column_index >= 0 else ():
        # Searching the bytes first is far cheaper than a compute function, and nearly always finds nothing.
        content = getattr(headers, "dictionary", headers).buffers()[2]
        if content and ZERO_ID_HEADER in content.to_pybytes() and ZERO_ID_HEADER in headers.unique().to_pylist():
            return True
    return False


def _query_with_full_headers(query: RowQuery, rows: pa.Table, _mask: RowMask | None) -> pa.Table:
    headers = find_payload_headers(get_payloads(rows))
    if "schema_header" in query.dictionary_columns:
        headers = headers.dictionary_encode()
    rows = rows.set_column(INDEX_SCHEMA.get_field_index("schema_header"), "schema_header", headers)
    return query.project_rows(rows, query.compute_mask(rows))


def open_index(
    store: Store,
    descriptor: ChunkDescriptor,
    stored: StoredObject,
    buffer_bytes: int = SCAN_BUFFER_BYTES,
    dictionary_columns: Sequence[str] = (),
) -> IndexFile | SegmentFile:
    """Open the index or segment `stored`, and check it against its name. An index is read `buffer_bytes` at a time."""
    if isinstance(descriptor, SegmentDescriptor):
        return open_segment(partial(store.read, stored.key), descriptor, stored.key)
    return open_index_file(store, descriptor, stored, buffer_bytes, dictionary_columns)


def open_index_file(
    store: Store,
    descriptor: ChunkDescriptor,
    stored: StoredObject,
    buffer_bytes: int = SCAN_BUFFER_BYTES,
    dictionary_columns: Sequence[str] = (),
) -> IndexFile:
    read_range, is_buffered = partial(store.read, stored.key), stored.size <= buffer_bytes
    source = pa.BufferReader(read_range()) if is_buffered else RangeFile(read_range, stored.size, buffer_bytes)
    with translate_parse_errors(stored.key, "an index"):
        file = open_parquet_file(source, dictionary_columns)
        metadata = file.metadata
        footer = decode_footer(IndexFooter, stored.key, metadata)
    chunk_key = KeyLayout(stored.key.partition("/")[0]).get_chunk_key(descriptor)
    if (
        footer.chunk_size != descriptor.chunk_size
        or metadata.num_rows != descriptor.record_count
        or sum(block.line_count for block in footer.blocks) != descriptor.record_count
        # A copy of the archive may have another stream name.
        or footer.chunk_key.partition("/")[2] != chunk_key.partition("/")[2]
    ):
        raise DamagedObjectError(stored.key, "an index cannot be read: it describes another chunk than its name does")
    return IndexFile(
        store, stored.key, chunk_key, file, is_buffered, footer, metadata.num_rows, metadata.num_row_groups
    )
