"""Write one shard's chunks or segments, and its progress.

The write order is index, marker, chunk, and only watermarks are overwritten. A call that raises StoreError can be
repeated, and when `store` returns, the caller may checkpoint `position`.
"""

from collections.abc import Callable
from contextlib import suppress
from datetime import date

import pyarrow as pa
from msgspec.structs import replace

from kinesis_vcr.archive.archive import Archive
from kinesis_vcr.archive.format.chunk import ChunkBuilder
from kinesis_vcr.archive.format.index import IndexFooter, encode_index, open_index_file
from kinesis_vcr.archive.format.keys import ChunkDescriptor, hash_position
from kinesis_vcr.archive.format.parquet import DamagedObjectError
from kinesis_vcr.archive.format.segment import EncodedSegment, SegmentBuilder, write_format_marker
from kinesis_vcr.archive.format.shard_metadata import END, RetentionGap, ShardMetadata, ShardStart, ShardWatermark
from kinesis_vcr.archive.identity_checks import check_stream
from kinesis_vcr.archive.metadata_writer import MetadataWriter
from kinesis_vcr.archive.resume import find_archived_watermark, find_own_watermark, list_newest_chunks
from kinesis_vcr.model.batch import INDEX_SCHEMA
from kinesis_vcr.model.position import Position
from kinesis_vcr.model.timestamps import get_now_ms, to_date
from kinesis_vcr.runtime.errors import VcrError
from kinesis_vcr.storage.buffer_list import BufferList
from kinesis_vcr.storage.store import ObjectMissingError, StoredObject

LinkBuilder = ChunkBuilder | SegmentBuilder
#: The builder for each value of `record --format`.
LINK_BUILDERS: dict[str, Callable[[], LinkBuilder]] = {"base64": ChunkBuilder, "parquet": SegmentBuilder}

_CREATE_ATTEMPTS = 3
_COMPARISON_BYTES = 8 * 1024 * 1024
# Schema headers follow from the payloads, and depend on which registries a release knows.
_COMPARED_COLUMNS = [name for name in INDEX_SCHEMA.names if name != "schema_header"]


class ConflictError(VcrError):
    """A key that the writer needs already holds other records. A retry cannot succeed."""


class ShardWriter:
    """Create one with `ShardWriter.open`."""

    _metadata_writer: MetadataWriter

    def __init__(self, archive: Archive, shard_id: str, checkpoint: Position | None, clock: Callable[[], int]) -> None:
        self._archive = archive
        self._shard_id = shard_id
        self._clock = clock
        #: The checkpoint at `open`, and then the last record that this writer stored.
        self.position = checkpoint
        #: Whether the archive had no trace of the shard at `open`.
        self.is_new = True
        # The furthest point in the archive. It is ahead of `position` after a crash or the loss of the lease table.
        self._archived = ShardWatermark(timestamp_ms=0, position=None)
        self._follows_foreign_checkpoint = False
        # Whether archived records after `position` may have passed the stream's retention, so that a read skips them.
        self._may_skip_records = False
        self._format_marker_date: date | None = None

    @classmethod
    def open(
        cls,
        archive: Archive,
        shard_id: str,
        start: ShardStart,
        checkpoint: Position | None,
        clock: Callable[[], int] = get_now_ms,
        *,
        buffer_time_ms: int | None = None,
    ) -> ShardWriter:
        """Resume `shard_id` after `checkpoint`. `start` describes the shard now, and is stored if the shard is new.

        A caller that passes `buffer_time_ms` must write periodic watermarks, and a final one when it stops. Readers
        report the shard as stalled if they cease.
        """
        writer = cls(archive, shard_id, checkpoint, clock)
        writer._resume(start, buffer_time_ms)
        return writer

    @property
    def archived_position(self) -> Position | None:
        """The last record of the shard that the archive holds."""
        return self._archived.position

    @property
    def last_arrival_ms(self) -> int | None:
        """The latest arrival time up to `archived_position`; None if unknown."""
        return self._archived.last_arrival_ms

    @property
    def complete_through_ms(self) -> int | None:
        """Every record that arrived before this time is archived. None at another recorder's checkpoint."""
        return self._archived.timestamp_ms or None

    def store(self, builder: LinkBuilder) -> None:
        """Store the records of `builder` as a chunk with its index, or as a segment."""
        first_position, bounds = builder.get_first_position(), builder.get_bounds()
        predecessor = self._get_predecessor(first_position)
        descriptor = ChunkDescriptor(
            shard_id=self._shard_id,
            first_sequence=first_position.sequence,
            last_position=bounds.last_position,
            predecessor_hash=hash_position(predecessor),
            follows_foreign_checkpoint=self._follows_foreign_checkpoint and predecessor == self.position,
            min_arrival_ms=bounds.min_arrival_ms,
            max_arrival_ms=bounds.max_arrival_ms,
            written_date=to_date(self._clock()),
            record_count=builder.record_count,
            chunk_size=len(builder.content) if isinstance(builder, ChunkBuilder) else 0,
        )
        if descriptor.arrival_date != to_date(descriptor.max_arrival_ms):
            raise ValueError("A chunk or segment must hold one arrival date.")
        after_arrival_ms = self.last_arrival_ms if predecessor == self.archived_position else None
        self._metadata_writer.refresh_start()
        if isinstance(builder, SegmentBuilder):
            self._store_segment(builder.finish(descriptor, after_arrival_ms))
            self._follows_foreign_checkpoint = False
        elif not self._is_legacy_chunk_suffix(descriptor, builder):
            self._store_chunk(descriptor, builder, predecessor, after_arrival_ms)
            self._follows_foreign_checkpoint = False
        self._advance(descriptor)

    def write_watermark(self, through_ms: int, *, is_final: bool = False) -> None:
        """Record that every arrival before `through_ms` is stored. `is_final` marks a clean stop."""
        watermark = replace(self._archived, timestamp_ms=max(through_ms, self._archived.timestamp_ms))
        self._metadata_writer.write_watermark(watermark, is_final=is_final)
        self._archived = watermark

    def write_end(self) -> None:
        """Record that the shard is closed and that all of its records are stored."""
        if not self._metadata_writer.write_end(self._archived):
            raise self._build_conflict_error(self._archive.layout.get_metadata_prefix(self._shard_id) + END)

    def write_retention_gap(self, end_ms: int) -> None:
        """Record that the arrivals from `complete_through_ms` to `end_ms` passed the stream's retention unread."""
        gap = RetentionGap(after=self.archived_position, start_ms=self.complete_through_ms, end_ms=end_ms)
        self._metadata_writer.write_retention_gap(gap)

    def _resume(self, start: ShardStart, buffer_time_ms: int | None) -> None:
        archive, shard_id, checkpoint, clock = self._archive, self._shard_id, self.position, self._clock
        check_stream(archive, start.stream_arn, start.stream_created_at_ms)
        metadata = archive.read_shard_metadata(shard_id).get(shard_id, ShardMetadata(shard_id))
        descriptors = list_newest_chunks(archive, shard_id)
        self.is_new = not (metadata.start or metadata.latest_watermark or descriptors)
        stored_start = metadata.start or replace(
            _complete_start(archive, start, checkpoint) if self.is_new else replace(start, began_at_ms=None),
            written_at_ms=clock(),
            has_watermark=buffer_time_ms is not None,
        )
        self._metadata_writer = MetadataWriter(archive, metadata, stored_start, clock, buffer_time_ms)

        archived = find_archived_watermark(archive, metadata, descriptors)
        at_checkpoint = find_own_watermark(metadata, descriptors, checkpoint)
        is_ahead = checkpoint is not None and not (archived and archived.position and checkpoint <= archived.position)
        if at_checkpoint:
            self._follows_foreign_checkpoint = at_checkpoint.follows_foreign_checkpoint
        elif checkpoint:
            self._follows_foreign_checkpoint = is_ahead or any(
                descriptor.follows_foreign_checkpoint and descriptor.predecessor_hash == hash_position(checkpoint)
                for descriptor in descriptors
            )
        if is_ahead:
            self._archived = at_checkpoint or ShardWatermark(
                timestamp_ms=0, position=checkpoint, follows_foreign_checkpoint=True
            )
            if not at_checkpoint and not self.is_new:
                self._metadata_writer.write_takeover(self._archived)
        else:
            self._archived = archived or ShardWatermark(timestamp_ms=stored_start.began_at_ms or 0, position=None)
            checkpoint_time_ms = at_checkpoint.timestamp_ms if at_checkpoint else stored_start.began_at_ms
            self._may_skip_records = (start.began_at_ms or 0) > (checkpoint_time_ms or 0)

        if buffer_time_ms is not None:
            self.write_watermark(0)
        self._metadata_writer.refresh_start()
        if not self.archived_position:
            self._metadata_writer.write_child_markers()

    def _get_predecessor(self, first_position: Position) -> Position | None:
        """Return the position that a chunk which starts at `first_position` is known to follow."""
        if self.archived_position is None or self.position == self.archived_position:
            return self.position
        if first_position > self.archived_position:
            return self.archived_position
        # A chunk that names its own first record continues a chain only where it overlaps another chunk.
        return first_position if self._may_skip_records else self.position

    def _advance(self, descriptor: ChunkDescriptor) -> None:
        self.position = descriptor.last_position
        self._may_skip_records = False
        if self.archived_position is None or self.position >= self.archived_position:
            self._archived = ShardWatermark(
                timestamp_ms=max(self._archived.timestamp_ms, descriptor.max_arrival_ms),
                position=self.position,
                last_arrival_ms=max(self.last_arrival_ms or 0, descriptor.max_arrival_ms),
                follows_foreign_checkpoint=self._follows_foreign_checkpoint,
            )

    def _store_segment(self, segment: EncodedSegment) -> None:
        store, layout, today = self._archive.store, self._archive.layout, to_date(self._clock())
        if self._format_marker_date != today:
            write_format_marker(store, layout)
            self._format_marker_date = today
        self._create_object(layout.get_index_key(segment.descriptor), segment.content)

    def _store_chunk(
        self,
        descriptor: ChunkDescriptor,
        chunk: ChunkBuilder,
        predecessor: Position | None,
        after_arrival_ms: int | None,
    ) -> None:
        store, layout = self._archive.store, self._archive.layout
        footer = IndexFooter(
            chunk_key=layout.get_chunk_key(descriptor),
            chunk_size=descriptor.chunk_size,
            after=predecessor,
            after_arrival_ms=after_arrival_ms,
            blocks=[*chunk.iter_blocks()],
        )
        self._create_index(descriptor, chunk.get_index_rows(), footer)
        self._create_object(footer.chunk_key, chunk.content)
        # If a segment already holds these records, compaction may have deleted the index before the chunk existed.
        if not store.get_object_info(layout.get_index_key(descriptor)):
            self._create_index(descriptor, chunk.get_index_rows(), footer)

    def _create_index(self, descriptor: ChunkDescriptor, rows: pa.Table, footer: IndexFooter) -> None:
        """Create the index of a chunk, and its marker if it needs one."""
        store, layout = self._archive.store, self._archive.layout
        key = layout.get_index_key(descriptor)

        def is_equivalent(stored: StoredObject) -> bool:
            # Another version of pyarrow encodes the same rows in other bytes.
            try:
                index = open_index_file(store, descriptor, stored)
                stored_rows = index.read_row_groups(range(index.row_group_count), _COMPARED_COLUMNS)
            except DamagedObjectError:
                return False
            return index.footer.blocks == footer.blocks and stored_rows.equals(rows.select(_COMPARED_COLUMNS))

        self._create_or_compare(key, encode_index(rows, footer), is_equivalent)
        if descriptor.is_late:
            store.create(layout.get_marker_key(descriptor), b"")

    def _create_object(self, key: str, content: BufferList) -> None:
        self._create_or_compare(
            key, content, lambda stored: stored.size == len(content) and self._ends_with(stored, content)
        )

    def _create_or_compare(
        self, key: str, content: bytes | BufferList, is_equivalent: Callable[[StoredObject], bool]
    ) -> None:
        """Create `key`. If it exists and is not equivalent to `content`, raise ConflictError."""
        store = self._archive.store
        for _ in range(_CREATE_ATTEMPTS):
            if store.create(key, content):
                return
            with suppress(ObjectMissingError):  # compaction deleted it in the meantime
                if stored := store.get_object_info(key):
                    if is_equivalent(stored):
                        return
                    break
        raise self._build_conflict_error(key)

    def _is_legacy_chunk_suffix(self, descriptor: ChunkDescriptor, chunk: ChunkBuilder) -> bool:
        """The Java tool checkpoints an aggregate's first part, so the other parts are delivered again."""
        if not descriptor.follows_foreign_checkpoint or descriptor.predecessor_hash != hash_position(
            descriptor.last_position
        ):
            return False
        stored = self._archive.store.get_object_info(self._archive.layout.get_chunk_key(descriptor))
        return stored is not None and self._ends_with(stored, chunk.content)

    def _ends_with(self, stored: StoredObject, content: BufferList) -> bool:
        prefix_size = stored.size - len(content)
        return prefix_size >= 0 and all(
            self._archive.store.read(stored.key, prefix_size + offset, prefix_size + offset + _COMPARISON_BYTES)
            == content.read(offset, offset + _COMPARISON_BYTES)
            for offset in range(0, len(content), _COMPARISON_BYTES)
        )

    def _build_conflict_error(self, key: str) -> ConflictError:
        return ConflictError(
            f"{self._archive.store.get_url(key)} exists and holds other records than those read from {self._shard_id}. "
            "Nothing was overwritten. Run `kinesis-vcr verify --read-data`, or record to a new prefix."
        )


def _complete_start(archive: Archive, start: ShardStart, checkpoint: Position | None) -> ShardStart:
    """Return `start` with the checkpoint that is taken over, and with what the archive knows of the parents."""
    began_at_ms = start.began_at_ms or 0
    recorded_parent_ids = []
    for parent_id in start.parents:
        parent = archive.read_shard_metadata(parent_id).get(parent_id)
        if parent and parent.end:
            recorded_parent_ids.append(parent_id)
            began_at_ms = max(began_at_ms, parent.open_until_ms)
    return replace(start, began_at_ms=began_at_ms, after=checkpoint, recorded_parents=tuple(recorded_parent_ids))
