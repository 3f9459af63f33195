"""The file of --store: JSON from each schema ID to the positions of its records.

Records arrive in the order of their source and the file is ordered by ID, so this is an external merge sort of
compressed fragments of the file.
"""

import heapq
import json
import os
from collections.abc import Iterable, Iterator, Set
from itertools import groupby
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinesis_vcr.analysis.schemas.header_groups import HeaderGroups
from kinesis_vcr.analysis.spill import FileRange, SpillFile
from kinesis_vcr.model.batch import Batch, get_string_buffers
from kinesis_vcr.payloads.schema_headers import parse_schema_header
from kinesis_vcr.runtime.errors import VcrError

_CODEC = pa.Codec("zstd", 1)
_RUN_BYTES = 8 * 1024 * 1024  # sorted in memory at a time
_BLOCK_BYTES = 64 * 1024  # of each run, held in memory during the merge
_FRAGMENT_OVERHEAD_BYTES = 300


class Fragment(NamedTuple):
    """Consecutive positions of one ID: JSON values, each preceded by a comma."""

    id: str
    partition: int | None  # set if the file separates Kafka's partitions
    text_size: int
    compressed_text: bytes

    @property
    def memory_bytes(self) -> int:
        return len(self.compressed_text) + _FRAGMENT_OVERHEAD_BYTES


def encode_kinesis_positions(batch: Batch, groups: HeaderGroups) -> Iterator[Fragment]:
    """A record of a legacy chunk has no sequence number, so its position is the chunk's key and a line number."""
    rows = batch.rows
    if batch.shard_id:
        prefix = f',{{"shard_id":{json.dumps(batch.shard_id)},"sequence_number":"'
        sub_sequence_numbers = rows["sub_sequence_number"].cast(pa.string())
        parts = [prefix, rows["sequence_number"], '","sub_sequence_number":', sub_sequence_numbers, "}"]
    else:
        line_numbers = pa.chunked_array([np.arange(len(rows)) + batch.first_line]).cast(pa.string())
        parts = [f',{{"chunk":{json.dumps(batch.object_key)},"line":', line_numbers, "}"]
    return _encode_fragments(groups, parts, None)


def encode_kafka_positions(rows: pa.Table, *, by_partition: bool) -> Iterator[Fragment]:
    for partition in pc.unique(rows["partition"]).to_pylist() if by_partition else [None]:
        selected = rows if partition is None else rows.filter(pc.equal(rows["partition"], partition))
        yield from _encode_fragments(HeaderGroups(selected), [",", selected["offset"].cast(pa.string())], partition)


def _encode_fragments(groups: HeaderGroups, parts: list[object], partition: int | None) -> Iterator[Fragment]:
    """Yield a fragment per ID. The text of a row's position is the concatenation of the strings and columns `parts`."""
    # Several groups can have one ID, such as Glue's compressed and uncompressed records.
    row_indexes_by_id: dict[str, list[np.ndarray]] = {}
    for group, header in groups:
        row_indexes_by_id.setdefault(parse_schema_header(header).id, []).append(groups.get_row_indexes(group))
    texts = pc.binary_join_element_wise(*parts, "").combine_chunks()
    for schema_id, row_indexes in row_indexes_by_id.items():
        offsets, characters = get_string_buffers(texts.take(np.sort(np.concatenate(row_indexes), kind="stable")))
        size = int(offsets[-1])
        yield Fragment(schema_id, partition, size, _CODEC.compress(characters[:size], asbytes=True))


class PositionExport:
    def __init__(self) -> None:
        self._spill_file = SpillFile()
        self._runs: list[list[FileRange]] = []  # the blocks of each sorted run
        self._pending: list[Fragment] = []
        self._pending_bytes = 0

    def add_fragments(self, fragments: Iterable[Fragment]) -> None:
        for fragment in fragments:
            self._pending.append(fragment)
            self._pending_bytes += fragment.memory_bytes
            if self._pending_bytes >= _RUN_BYTES:
                self._spill_run()

    def write_json(self, path: Path, excluded_headers: Set[bytes] = frozenset()) -> None:
        """Write the file. The sort is stable, so the positions of an ID keep the order in which they were added."""
        excluded_ids = {parse_schema_header(header).id for header in excluded_headers}
        runs = [*map(self._read_run, self._runs), sorted(self._pending, key=_get_sort_key)]
        fragments = (fragment for fragment in heapq.merge(*runs, key=_get_sort_key) if fragment.id not in excluded_ids)
        try:
            # The default path is in /tmp, so a new file is readable only by its owner.
            with open(path, "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as file:
                _write_object(file, fragments, "id")
                file.write(b"\n")
        except OSError as error:
            raise VcrError(f"Cannot write {path}: {error.strerror}.") from error

    def _spill_run(self) -> None:
        blocks: list[list[Fragment]] = []
        block_bytes = _BLOCK_BYTES
        for fragment in sorted(self._pending, key=_get_sort_key):
            if block_bytes >= _BLOCK_BYTES:
                blocks.append([])
                block_bytes = 0
            blocks[-1].append(fragment)
            block_bytes += fragment.memory_bytes
        tables = (pa.table(list(zip(*block, strict=True)), names=Fragment._fields) for block in blocks)
        self._runs.append(list(map(self._spill_file.write_table, tables)))
        self._pending, self._pending_bytes = [], 0

    def _read_run(self, blocks: list[FileRange]) -> Iterator[Fragment]:
        for block in blocks:
            yield from map(Fragment, *self._spill_file.read_table(block).to_pydict().values(), strict=True)


def _get_sort_key(fragment: Fragment) -> tuple[int, str, int]:
    return len(fragment.id), fragment.id, fragment.partition or 0  # numbers in numeric order, then UUIDs


def _write_object(file: BinaryIO, fragments: Iterable[Fragment], key_field: str) -> None:
    """Write an object keyed by the fragments' `key_field`. Under an ID, fragments with a partition form an object."""

    def get_key(fragment: Fragment) -> tuple[object, bool]:
        return getattr(fragment, key_field), key_field == "id" and fragment.partition is not None

    file.write(b"{")
    for index, ((key, is_nested), members) in enumerate(groupby(fragments, get_key)):
        file.write(f'{"," if index else ""}"{key}":'.encode())
        if is_nested:
            _write_object(file, members, "partition")
        else:
            _write_array(file, members)
    file.write(b"}")


def _write_array(file: BinaryIO, fragments: Iterable[Fragment]) -> None:
    file.write(b"[")
    for index, fragment in enumerate(fragments):
        text = _CODEC.decompress(fragment.compressed_text, fragment.text_size)
        file.write(text if index else text[1:])
    file.write(b"]")
