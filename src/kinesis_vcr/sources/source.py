"""`RecordSource`: the interface through which every command reads records."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Protocol

from kinesis_vcr.model.batch import Batch
from kinesis_vcr.model.coverage import Coverage
from kinesis_vcr.model.findings import DamageHandler, raise_damage
from kinesis_vcr.model.position import Position
from kinesis_vcr.model.window import Window


@dataclass(frozen=True)
class SourceShard:
    shard_id: str
    parent_shard_ids: tuple[str, ...]  # the shards of the same source that must be read first
    hash_range: tuple[int, int] | None  # both ends included; None when unknown


@dataclass(frozen=True)
class SourceSize:
    """Upper bounds that are known without reading records. They are 0 for a live stream."""

    record_count: int = 0
    stored_bytes: int = 0
    object_count: int = 0
    is_remote: bool = False  # each object costs a network request


class RecordSource(Protocol):
    """The records of a window. Each record is yielded once, each shard in order, and parents before children."""

    @property
    def window(self) -> Window: ...

    @property
    def shards(self) -> Sequence[SourceShard]: ...

    @property
    def size(self) -> SourceSize: ...

    @property
    def coverage(self) -> Coverage:
        """What is known to be missing before any record is read. Reading reports the rest through `on_damage`."""

    def read_batches(
        self, columns: Sequence[str] | None = None, *, on_damage: DamageHandler = raise_damage
    ) -> Iterator[Batch]:
        """Yield non-empty batches with at least `columns`, or with every column. Omitting `data` can save I/O.

        `on_damage` is called after the batches that precede the damage, and before those that follow it.
        """

    def select_shard(self, shard_id: str, after: Position | None = None) -> RecordSource:
        """Return the source of the records of one shard that follow the position `after`."""

    def split(self, count: int) -> Sequence[RecordSource]:
        """Return at most `count` sources that share no record. Read in turn, they keep this source's order.

        If there are several, each can be pickled and read in another process.
        """
