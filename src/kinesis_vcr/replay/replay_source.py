"""A `RecordSource` as a replay reads it: shard by shard, with legacy chunks as one more shard."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pyarrow as pa

from kinesis_vcr.archive.format.legacy_chunk import LegacyChunk
from kinesis_vcr.archive.selection import Selection
from kinesis_vcr.model.findings import DamageHandler
from kinesis_vcr.model.position import Position
from kinesis_vcr.replay.shard_cursor import BatchGenerator
from kinesis_vcr.sources.archive import ArchiveSource
from kinesis_vcr.sources.filtered import FilteredSource
from kinesis_vcr.sources.source import RecordSource, SourceShard

LEGACY_SHARD_ID = "legacy"

_MAX_OBJECTS_PER_READER = 64


@dataclass(frozen=True)
class ReplaySource:
    records: FilteredSource  # The records to send.

    @property
    def unfiltered(self) -> RecordSource:
        return self.records.source

    @property
    def is_filtered(self) -> bool:
        """Whether the filter selects among the records of a shard."""
        return bool(self.records.record_filter.to_arguments().keys() - {"--shard-ids"})

    @property
    def selection(self) -> Selection | None:
        return self.unfiltered.selection if isinstance(self.unfiltered, ArchiveSource) else None

    @cached_property
    def legacy_chunks(self) -> list[LegacyChunk]:
        """In the order of writing, so that those written since an earlier run are last."""
        chunks = self.selection.legacy_chunks if self.selection else ()
        return sorted(chunks, key=lambda chunk: chunk.written_range_ms[0])

    @cached_property
    def shards(self) -> list[SourceShard]:
        shards = list(self.unfiltered.shards)
        if self.legacy_chunks:
            shards.append(SourceShard(LEGACY_SHARD_ID, (), None))
        return shards

    def read_shard(
        self, shard_id: str, pause_interval_bytes: int | None, after: Position | None, on_damage: DamageHandler
    ) -> BatchGenerator:
        """Yield the batches of `shard_id` from about `after` on, and None after every `pause_interval_bytes` stored."""
        if shard_id == LEGACY_SHARD_ID:
            yield from self._read_legacy_chunks(after, on_damage)
            return
        shard_source = self.unfiltered.select_shard(shard_id, after)
        size, sources = shard_source.size, [shard_source]
        if pause_interval_bytes:
            count = size.stored_bytes // pause_interval_bytes + size.object_count // _MAX_OBJECTS_PER_READER + 1
            sources = list(shard_source.split(count))
        for source in sources:
            yield from self._apply_filter(source).read_batches(on_damage=on_damage)
            yield None

    def _apply_filter(self, source: RecordSource) -> RecordSource:
        return FilteredSource(source, self.records.record_filter) if self.is_filtered else source

    def _read_legacy_chunks(self, after: Position | None, on_damage: DamageHandler) -> BatchGenerator:
        """Give each record its chunk's index and its line number as a position, and the chunk's time as its arrival."""
        assert self.selection
        chunk_indexes = {legacy.chunk.key: index for index, legacy in enumerate(self.legacy_chunks)}
        selection = self.selection.replace_legacy_chunks(self.legacy_chunks[after.sequence if after else 0 :])
        for batch in self._apply_filter(ArchiveSource(selection)).read_batches(on_damage=on_damage):
            chunk_index, rows = chunk_indexes[batch.object_key], batch.rows
            synthetic_columns = {
                "sequence_number": pa.repeat(str(chunk_index), len(rows)),
                "sub_sequence_number": np.arange(len(rows), dtype=np.int32) + batch.first_line,
                "arrival_time": np.full(len(rows), self.legacy_chunks[chunk_index].written_range_ms[0]),
            }
            columns = {name: rows[name] for name in rows.column_names} | synthetic_columns
            yield replace(batch, rows=pa.table(columns, rows.schema))
