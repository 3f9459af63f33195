"""Segments: one Parquet file with the columns of an index and the payloads.

Parquet has checksums for pages only. The rest of the file is its tail: the Bloom filters and the footer. A reader
decides from the tail which row groups to skip, so the name of a segment has the tail's size and checksum.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from zlib_ng.zlib_ng import crc32

from kinesis_vcr.archive.format.chunk import BLOCK_BYTES, GROUP_ROWS
from kinesis_vcr.archive.format.keys import (
    MAX_FORMAT_VERSION,
    ChunkDescriptor,
    KeyLayout,
    SegmentDescriptor,
    describe_segment_range,
)
from kinesis_vcr.archive.format.parquet import (
    FOOTER_KEY,
    DamagedObjectError,
    decode_footer,
    open_parquet_file,
    translate_parse_errors,
)
from kinesis_vcr.archive.format.positions import RecordBounds, compute_bounds
from kinesis_vcr.archive.format.row_query import BlockRead, RowQuery
from kinesis_vcr.archive.format.shard_metadata import Versioned, encode_document
from kinesis_vcr.model.batch import INDEX_SCHEMA, get_payloads, get_position
from kinesis_vcr.model.position import Position
from kinesis_vcr.model.timestamps import get_now_ms, to_date
from kinesis_vcr.storage.buffer_list import BufferList
from kinesis_vcr.storage.range_file import RangeFile
from kinesis_vcr.storage.store import Store
lazy from kinesis_vcr.archive.format.bloom_filter import hash_keys, may_contain_any

SEGMENT_SCHEMA = INDEX_SCHEMA.append(pa.field("data", pa.binary()))
# zstd levels for payloads. The other columns are smaller at level 1 than at any higher level.
RECORDING_LEVEL, COMPACTION_LEVEL = 1, 8

# A replay holds one decoded row group for each shard. Four times the payload bytes would save only 3% of the size.
_ROW_GROUP_PAYLOAD_BYTES = 4 * 1024 * 1024
_MAX_ROW_GROUP_ROWS = 32_768
_MAX_PENDING_TABLES = 256  # a table of a few rows takes kilobytes
_BLOOM_FALSE_POSITIVE_RATE = 0.01
_PARQUET_TRAILER_BYTES = 8  # the footer's length, and the magic number
_KEY_COLUMN = SEGMENT_SCHEMA.get_field_index("partition_key")


class SegmentFooter(Versioned, frozen=True, kw_only=True):
    after_arrival_ms: int | None = msgspec.field(name="after_arrival")
    row_groups: list[RecordBounds]
    erasures: list[str]  # the names of erasure records whose positions are absent from this segment


@dataclass(frozen=True)
class EncodedSegment:
    descriptor: SegmentDescriptor
    content: BufferList


class SegmentBuilder:
    """Compresses one shard's consecutive records of one arrival date, a row group at a time."""

    def __init__(self, compression_level: int = RECORDING_LEVEL) -> None:
        self.record_count = 0
        self._first_position: Position | None = None
        self._payload_bytes = 0
        self._pending: list[pa.Table] = []
        self._pending_bytes = self._pending_row_count = 0
        self._row_groups: list[RecordBounds] = []
        self._compression_level = compression_level
        self._sink = pa.BufferOutputStream()
        self._writer: pq.ParquetWriter | None = None
        self._encoded: EncodedSegment | None = None

    def append(self, rows: pa.Table) -> None:
        """Append `rows`, which have every column of RECORD_SCHEMA and payloads in either encoding."""
        if not len(rows):
            return
        self._first_position = self._first_position or get_position(rows, 0)
        payload_bytes = pc.sum(rows["payload_size"]).as_py()
        self.record_count += len(rows)
        self._payload_bytes += payload_bytes
        self._pending.append(to_segment_rows(rows))
        self._pending_bytes += payload_bytes
        self._pending_row_count += len(rows)
        while self._pending_bytes >= _ROW_GROUP_PAYLOAD_BYTES or self._pending_row_count >= _MAX_ROW_GROUP_ROWS:
            self._write_row_group()
        if len(self._pending) > _MAX_PENDING_TABLES:
            self._pending = [pa.concat_tables(self._pending).combine_chunks()]

    def get_first_position(self) -> Position:
        if self._first_position is None:
            raise ValueError("The segment has no records.")
        return self._first_position

    def get_bounds(self) -> RecordBounds:
        """Return the last position and the arrival times of all records. Nothing may be appended afterwards."""
        self._flush_rows()
        return RecordBounds(
            self._row_groups[-1].last_position,
            min(bounds.min_arrival_ms for bounds in self._row_groups),
            max(bounds.max_arrival_ms for bounds in self._row_groups),
        )

    def finish(
        self, link: ChunkDescriptor, after_arrival_ms: int | None, erasures: Sequence[str] = ()
    ) -> EncodedSegment:
        """Close the file. `link` gives the segment's range and arrival times. A later call returns the same result."""
        if self._encoded:
            return self._encoded
        self._flush_rows()
        footer = SegmentFooter(
            format_version=MAX_FORMAT_VERSION,
            after_arrival_ms=after_arrival_ms,
            row_groups=self._row_groups,
            erasures=list(erasures),
        )
        with self._get_writer() as writer:
            writer.add_key_value_metadata({FOOTER_KEY: msgspec.json.encode(footer)})
        buffer = self._sink.getvalue()
        tail = buffer[_find_tail_offset(pq.read_metadata(pa.BufferReader(buffer)), len(buffer)) :]
        descriptor = replace(
            describe_segment_range(link),
            record_count=self.record_count,
            chunk_size=len(buffer),
            exact_payload_bytes=self._payload_bytes,
            tail_size=len(tail),
            tail_crc32=crc32(tail),
        )
        content = BufferList()
        content.append(memoryview(buffer).cast("B"))
        self._encoded = EncodedSegment(descriptor, content)
        return self._encoded

    def _flush_rows(self) -> None:
        while self._pending_row_count:
            self._write_row_group()

    def _write_row_group(self) -> None:
        pending = pa.concat_tables(self._pending)
        payload_ends = np.cumsum(pending["payload_size"].to_numpy(), dtype=np.int64)
        row_count = min(int(payload_ends.searchsorted(_ROW_GROUP_PAYLOAD_BYTES)) + 1, _MAX_ROW_GROUP_ROWS, len(pending))
        # One array for each column, so that the bytes do not depend on how the rows were batched.
        rows = pending.slice(0, row_count).combine_chunks()
        self._get_writer().write_table(rows, row_group_size=row_count)
        self._row_groups.append(compute_bounds(rows))
        self._pending = [pending.slice(row_count)] if row_count < len(pending) else []
        self._pending_bytes -= int(payload_ends[row_count - 1])
        self._pending_row_count -= row_count

    def _get_writer(self) -> pq.ParquetWriter:
        if self._writer is None:
            self._writer = pq.ParquetWriter(
                self._sink,
                SEGMENT_SCHEMA,
                compression="zstd",
                compression_level=dict.fromkeys(INDEX_SCHEMA.names, 1) | {"data": self._compression_level},
                use_dictionary=["sub_sequence_number", "partition_key", "payload_size", "schema_header"],
                column_encoding={
                    "sequence_number": "DELTA_BYTE_ARRAY",
                    "arrival_time": "DELTA_BINARY_PACKED",
                    "data": "DELTA_LENGTH_BYTE_ARRAY",
                },
                # One page for each column chunk, because zstd finds no repetition across pages.
                data_page_size=2 * _ROW_GROUP_PAYLOAD_BYTES,
                max_rows_per_page=_MAX_ROW_GROUP_ROWS,
                bloom_filter_options={"partition_key": {"ndv": _MAX_ROW_GROUP_ROWS, "fpp": _BLOOM_FALSE_POSITIVE_RATE}},
                write_statistics=["arrival_time"],
                write_page_checksum=True,
                store_schema=False,
            )
        return self._writer


def to_segment_rows(rows: pa.Table) -> pa.Table:
    """Return `rows` with binary payloads, in SEGMENT_SCHEMA."""
    if rows.schema.field("data").type == pa.binary():
        return rows
    return rows.set_column(len(INDEX_SCHEMA), "data", get_payloads(rows))


def _find_tail_offset(metadata: pq.FileMetaData, file_size: int) -> int:
    offsets = [
        metadata.row_group(index).column(_KEY_COLUMN).bloom_filter_offset for index in range(metadata.num_row_groups)
    ]
    footer_offset: int = file_size - metadata.serialized_size - _PARQUET_TRAILER_BYTES
    return min(filter(None, offsets), default=footer_offset)


def write_format_marker(store: Store, layout: KeyLayout) -> None:
    """Write the object that makes release 2.0.0 refuse the archive. Call this before creating a version 2 object.

    It is rewritten once a day, so that a lifecycle rule does not expire it before the newest segment.
    """
    key = layout.get_format_marker_key()
    stored = store.get_object_info(key)
    if stored is None or to_date(stored.modified_ms) < to_date(get_now_ms()):
        store.replace(key, encode_document(Versioned(format_version=MAX_FORMAT_VERSION)))


@dataclass
class SegmentFile:
    """An open segment. Its reads are independent of each other, and may run concurrently."""

    _read_range: Callable[[int, int], bytes]
    _key: str
    _descriptor: SegmentDescriptor
    _metadata: pq.FileMetaData
    _footer: SegmentFooter
    _tail: bytes

    @property
    def after_arrival_ms(self) -> int | None:
        return self._footer.after_arrival_ms

    @property
    def applied_erasures(self) -> Sequence[str]:
        return self._footer.erasures

    def contains_sequence(self, sequence: int) -> bool:
        query = RowQuery(
            ("sequence_number",),
            after=Position.from_sequence_end(sequence - 1),
            through=Position.from_sequence_end(sequence),
        )
        return any(len(rows) for read in self.plan_reads(query) for rows in read.read_rows())

    def plan_reads(self, query: RowQuery) -> Iterator[BlockRead]:
        """Yield a read for each row group that may hold a result of `query`. This releases the Bloom filters."""
        indexes = self._select_row_groups(query)
        self._tail = b""
        for index in indexes:
            bounds = self._footer.row_groups[index]
            yield BlockRead(partial(self._read_row_group, index, query), bounds.last_position)

    def _select_row_groups(self, query: RowQuery) -> list[int]:
        key_hashes = None if query.keys is None else hash_keys(query.keys.to_pylist())
        tail_offset = self._descriptor.chunk_size - self._descriptor.tail_size
        indexes = []
        for index, bounds in enumerate(self._footer.row_groups):
            if query.through and index and self._footer.row_groups[index - 1].last_position >= query.through:
                break
            if query.after and bounds.last_position <= query.after:
                continue
            if query.window and not query.window.overlaps(bounds.min_arrival_ms, bounds.max_arrival_ms):
                continue
            if key_hashes is not None and self._tail:
                column = self._metadata.row_group(index).column(_KEY_COLUMN)
                if column.bloom_filter_offset:
                    start = column.bloom_filter_offset - tail_offset
                    if not may_contain_any(self._tail[start : start + column.bloom_filter_length], key_hashes):
                        continue
            indexes.append(index)
        return indexes

    def _read_row_group(self, index: int, query: RowQuery) -> list[pa.Table]:
        columns = query.get_index_columns()
        # A row filter may match nothing in this row group, and then the payloads are not fetched.
        defers_payloads = query.row_filter is not None
        if query.reads_payloads and not defers_payloads:
            columns.append("data")
        rows = self._read_columns(index, columns, query.dictionary_columns)
        mask = query.compute_mask(rows)
        if mask is not None and not mask.any():
            return []
        if not query.reads_payloads:
            return [query.project_rows(rows, mask)]
        if defers_payloads:
            rows = rows.append_column("data", self._read_columns(index, ["data"], ())["data"])
        if not pc.binary_length(rows["data"]).equals(rows["payload_size"]):
            raise DamagedObjectError(self._key, f"the payloads in row group {index} of a segment have the wrong sizes")
        if mask is not None:
            rows = rows.filter(mask)
        return [query.project_rows(block, None) for block in _split_into_blocks(rows)]

    def _read_columns(self, index: int, columns: list[str], dictionary_columns: Sequence[str]) -> pa.Table:
        """Fetch `columns` of row group `index` in one request, and decode them."""
        row_group = self._metadata.row_group(index)
        first, last = (row_group.column(SEGMENT_SCHEMA.get_field_index(name)) for name in (columns[0], columns[-1]))
        size = _get_column_offset(last) + last.total_compressed_size - _get_column_offset(first)
        source = RangeFile(self._read_range, self._descriptor.chunk_size, size)
        source.seek(_get_column_offset(first))
        source.read(1)  # fills the file's buffer with all of `size`
        subject = f"row group {index} of a segment"
        with translate_parse_errors(self._key, subject):
            file = open_parquet_file(source, dictionary_columns, self._metadata)
            rows = file.read_row_group(index, columns, use_threads=False)
            rows.validate()
        if len(rows) != row_group.num_rows:
            raise DamagedObjectError(self._key, f"{subject} has {len(rows)} rows instead of {row_group.num_rows}")
        return rows


def open_segment(read_range: Callable[[int, int], bytes], descriptor: SegmentDescriptor, key: str) -> SegmentFile:
    """Fetch and check the tail of the segment `key`. `read_range` returns its bytes from a start to an end offset."""
    tail = read_range(descriptor.chunk_size - descriptor.tail_size, descriptor.chunk_size)
    if crc32(tail) != descriptor.tail_crc32:
        raise DamagedObjectError(key, "the footer or a Bloom filter of a segment fails its checksum")
    with translate_parse_errors(key, "a segment"):
        metadata = pq.read_metadata(pa.BufferReader(tail))
        footer = decode_footer(SegmentFooter, key, metadata)
    if metadata.num_rows != descriptor.record_count:
        raise DamagedObjectError(key, f"a segment has {metadata.num_rows} records, and its name says otherwise")
    return SegmentFile(read_range, key, descriptor, metadata, footer, tail)


def _get_column_offset(column: pq.ColumnChunkMetaData) -> int:
    offset: int = column.dictionary_page_offset or column.data_page_offset
    return offset


def _split_into_blocks(rows: pa.Table) -> list[pa.Table]:
    """Slice `rows` into tables of the size that a chunk's blocks have."""
    payload_ends = np.cumsum(rows["payload_size"].to_numpy(), dtype=np.int64)
    by_size = payload_ends.searchsorted(np.arange(BLOCK_BYTES, payload_ends[-1] - BLOCK_BYTES // 2, BLOCK_BYTES)) + 1
    boundaries = sorted({0, *by_size.tolist(), len(rows)})
    return [
        rows.slice(start, min(GROUP_ROWS, end - start))
        for first, end in pairwise(boundaries)
        for start in range(first, end, GROUP_ROWS)
    ]
