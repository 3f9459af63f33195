"""Legacy chunks, which the Java tool wrote. They have no index, so only their names and their syntax are known."""

from collections.abc import Iterator
from dataclasses import dataclass
from datetime import date
from itertools import groupby

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinesis_vcr.archive.format.chunk import split_lines
from kinesis_vcr.archive.format.keys import parse_chunk_key
from kinesis_vcr.model.batch import INDEX_SCHEMA, Batch
from kinesis_vcr.model.findings import Finding, FindingKind
from kinesis_vcr.model.timestamps import DAY_MS, get_midnight_ms, to_date
from kinesis_vcr.payloads.rows import build_rows
from kinesis_vcr.storage.store import Store, StoredObject

_BASE64_PATTERN = r"\A(?:[A-Za-z0-9+/]{4})*(?:[A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?\z"
_MAX_LINE_BYTES = 14 * 1024 * 1024  # the largest Kinesis record, 10 MiB, in Base64
_COMPARED_PREFIX_BYTES = 1024 * 1024


@dataclass(frozen=True, slots=True)
class LegacyChunk:
    chunk: StoredObject
    first_sequence: int
    last_sequence: int
    day: date  # the date in its key

    @classmethod
    def parse(cls, stored: StoredObject) -> LegacyChunk | None:
        sequences = parse_chunk_key(stored.key)
        return cls(stored, *sequences, date.fromisoformat(stored.key.split("/")[1])) if sequences else None

    @property
    def written_range_ms(self) -> tuple[int, int]:
        """Its modification time, or the whole of `day` if a copy has reset the modification time."""
        if to_date(self.chunk.modified_ms) == self.day:
            return self.chunk.modified_ms, self.chunk.modified_ms
        return get_midnight_ms(self.day), get_midnight_ms(self.day) + DAY_MS - 1

    def make_finding(self, kind: FindingKind, detail: str) -> Finding:
        return Finding(kind, None, *self.written_range_ms, detail, (self.chunk.key,))


def deduplicate_legacy_chunks(store: Store, chunks: list[LegacyChunk]) -> list[LegacyChunk]:
    """Return `chunks` in read order, without each one that is a prefix of a chunk written again after a crash."""
    distinct: list[LegacyChunk] = []
    ordered = sorted(chunks, key=lambda legacy: (legacy.first_sequence, -legacy.chunk.size))
    for _, same_first_sequence in groupby(ordered, key=lambda legacy: legacy.first_sequence):
        largest, *others = same_first_sequence
        # Equal first sequence numbers are not enough, because one chunk may start inside an aggregate.
        different = [other for other in others if not _starts_with(store, largest.chunk, other.chunk)]
        distinct += sorted([largest, *different], key=lambda legacy: legacy.last_sequence)
    return sorted(distinct, key=lambda legacy: legacy.day)


def _starts_with(store: Store, longer: StoredObject, shorter: StoredObject) -> bool:
    end = min(shorter.size, _COMPARED_PREFIX_BYTES)
    return store.read(longer.key, 0, end) == store.read(shorter.key, 0, end)


class LegacyChunkParser:
    """Parses the bytes of one legacy chunk, fed in order, into batches and findings of damage."""

    def __init__(self, legacy: LegacyChunk) -> None:
        self._legacy = legacy
        self._line_number = 1
        self._partial_line = b""

    def feed(self, content: bytes, *, final: bool) -> Iterator[Batch | Finding]:
        content = self._partial_line + content
        line_offsets = np.concatenate(([0], np.flatnonzero(np.frombuffer(content, np.uint8) == ord("\n")) + 1))
        self._partial_line = content[line_offsets[-1] :]
        if len(line_offsets) > 1:
            yield from self._parse_lines(split_lines(content, line_offsets))
        if final and self._partial_line:
            yield self._make_damage(f"line {self._line_number} is truncated")
        elif len(self._partial_line) > _MAX_LINE_BYTES:
            self._partial_line = b"!"  # still invalid Base64, but bounded in size

    def _parse_lines(self, lines: pa.Array) -> Iterator[Batch | Finding]:
        is_valid = pc.match_substring_regex(lines, _BASE64_PATTERN).to_numpy(zero_copy_only=False)
        run_ends = [*(np.flatnonzero(is_valid[1:] != is_valid[:-1]) + 1).tolist(), len(lines)]
        start = 0
        for end in run_ends:
            line_number = self._line_number + start
            if is_valid[start]:
                yield self._make_batch(lines[start:end], line_number)
            elif end - start == 1:
                yield self._make_damage(f"line {line_number} is not Base64")
            else:
                yield self._make_damage(f"line {line_number} is not Base64, nor are the next {end - start - 1}")
            start = end
        self._line_number += len(lines)

    def _make_batch(self, lines: pa.Array, first_line: int) -> Batch:
        null_columns = [pa.nulls(len(lines), column_type) for column_type in INDEX_SCHEMA.types[:4]]
        # Copy, so that the batch's buffer holds no bytes of the invalid lines beside it.
        data = pa.concat_arrays([lines]).view(pa.string())
        sequence_numbers, sub_sequence_numbers, keys, arrival_times = null_columns
        rows = build_rows(sequence_numbers, sub_sequence_numbers, keys, arrival_times, data)
        return Batch(None, rows, self._legacy.chunk.key, first_line)

    def _make_damage(self, detail: str) -> Finding:
        return self._legacy.make_finding(FindingKind.DAMAGE, detail)
