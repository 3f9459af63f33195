"""A window of an archive as a `RecordSource`."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from kinesis_vcr.archive.reader import read_indexes, read_records
from kinesis_vcr.archive.selection import Selection
from kinesis_vcr.model.batch import Batch
from kinesis_vcr.model.coverage import Coverage
from kinesis_vcr.model.findings import DamageHandler, raise_damage
from kinesis_vcr.model.position import Position
from kinesis_vcr.model.window import Window
from kinesis_vcr.sources.source import SourceShard, SourceSize


@dataclass(frozen=True)
class ArchiveSource:
    selection: Selection
    read_ahead: int | None = None  # The number of concurrent reads; None is the store's default.

    @property
    def window(self) -> Window:
        return self.selection.window

    @property
    def shards(self) -> list[SourceShard]:
        return [
            SourceShard(shard.shard_id, shard.parent_shard_ids, shard.start.hash_range if shard.start else None)
            for shard in self.selection.shards
        ]

    @property
    def size(self) -> SourceSize:
        stored_bytes = sum(chunk.chunk.size for chunk in self.selection.iter_chunks())
        is_remote = self.selection.archive.store.prefetch_depth > 0
        return SourceSize(self.selection.listed_record_count, stored_bytes, self.selection.chunk_count, is_remote)

    @property
    def coverage(self) -> Coverage:
        return self.selection.coverage

    def read_batches(
        self, columns: Sequence[str] | None = None, *, on_damage: DamageHandler = raise_damage
    ) -> Iterator[Batch]:
        if columns is None or "data" in columns:
            return read_records(self.selection, on_damage=on_damage, read_ahead=self.read_ahead)
        return read_indexes(self.selection, columns, on_damage=on_damage)

    def select_shard(self, shard_id: str, after: Position | None = None) -> ArchiveSource:
        shards = [shard for shard in self.selection.shards if shard.shard_id == shard_id]
        if after:
            shards = [shard.skip_through(after) for shard in shards]
        # A caller reads the shards side by side, so they share the store's concurrent reads.
        root_count = sum(not shard.parent_shard_ids for shard in self.selection.shards)
        read_ahead = self.selection.archive.store.prefetch_depth // max(root_count, 1)
        selection = self.selection.replace_shards(shards)
        return ArchiveSource(selection, read_ahead if read_ahead > 1 else 0)

    def split(self, count: int) -> list[ArchiveSource]:
        return [ArchiveSource(part, self.read_ahead) for part in self.selection.split(count)]
