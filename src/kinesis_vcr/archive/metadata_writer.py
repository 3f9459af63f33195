"""Write the manifest and one shard's metadata documents. Every call can be repeated after a StoreError."""

from collections.abc import Callable
from datetime import date

from msgspec.structs import replace

from kinesis_vcr.archive.archive import Archive
from kinesis_vcr.archive.format import shard_metadata as names
from kinesis_vcr.archive.format.shard_metadata import (
    Manifest,
    RetentionGap,
    ShardMetadata,
    ShardSnapshot,
    ShardStart,
    ShardWatermark,
    encode_document,
)
from kinesis_vcr.model.timestamps import get_midnight_ms, to_date

# A closed shard reports its end within this time after its last page of records.
_MAX_END_DELAY_MS = 60_000


class MetadataWriter:
    """The documents of one shard. `buffer_time_ms` is None if no periodic watermarks will follow."""

    def __init__(
        self,
        archive: Archive,
        metadata: ShardMetadata,
        start: ShardStart,
        clock: Callable[[], int],
        buffer_time_ms: int | None,
    ) -> None:
        self._archive = archive
        self._shard_id = metadata.shard_id
        self._start = start
        self._clock = clock
        self._buffer_time_ms = buffer_time_ms
        self._has_ended = metadata.end is not None
        self._gaps = list(metadata.retention_gaps)
        self._start_written_date: date | None = None
        self._open_until_ms = metadata.open_until_ms
        self._last_watermark_ms = self._last_watermark_written_at_ms = 0

    def refresh_start(self) -> None:
        """Create start.json and the manifest once a day, since a lifecycle rule expires them while a shard is open."""
        today = to_date(self._clock())
        if self._start_written_date == today or self._has_ended:
            return
        store, layout = self._archive.store, self._archive.layout
        store.create(self._get_key(names.START), encode_document(self._start))
        manifest = Manifest(stream_arn=self._start.stream_arn, stream_created_at_ms=self._start.stream_created_at_ms)
        store.create(layout.root + names.MANIFEST, encode_document(manifest))
        self._start_written_date = today

    def write_child_markers(self) -> None:
        """Name this shard under each recorded parent, so that the loss of all of its objects is detectable."""
        for parent_id in self._start.recorded_parents:
            key = self._archive.layout.get_metadata_prefix(parent_id) + names.CHILD_MARKER_PREFIX + self._shard_id
            self._archive.store.create(key, b"")

    def write_watermark(self, watermark: ShardWatermark, *, is_final: bool) -> None:
        if self._has_ended:
            return
        self._archive.store.replace(self._get_key(names.WATERMARK), self._encode(watermark, is_final=is_final))
        self._advance_open_until()
        self._last_watermark_ms, self._last_watermark_written_at_ms = watermark.timestamp_ms, self._clock()
        self.refresh_start()

    def write_takeover(self, watermark: ShardWatermark) -> None:
        key = self._get_key(f"{names.TAKEOVER_PREFIX}{to_date(self._clock())}.json")
        self._archive.store.create(key, encode_document(replace(watermark, timestamp_ms=self._clock())))

    def write_retention_gap(self, gap: RetentionGap) -> None:
        if self._has_ended or gap in self._gaps:
            return
        name = names.GAP_PREFIX + (gap.after.sequence_number if gap.after else "0")
        if any(known.after == gap.after for known in self._gaps):  # An idle shard can have several at one position.
            name += f"-{gap.end_ms}"
        self._archive.store.create(self._get_key(f"{name}.json"), encode_document(gap))
        self._gaps.append(gap)

    def write_end(self, watermark: ShardWatermark) -> bool:
        """Write end.json. Return False if one exists that ends before the position of `watermark`."""
        self._advance_open_until()
        end = replace(watermark, timestamp_ms=self._clock(), open_until_ms=self._open_until_ms)
        if not self._archive.store.create(self._get_key(names.END), self._encode(end, is_final=False)):
            stored = self._archive.read_shard_metadata(self._shard_id)[self._shard_id].end
            if stored is None or (end.position and (stored.position is None or stored.position < end.position)):
                return False
        self._has_ended = True
        return True

    def _advance_open_until(self) -> None:
        # A watermark can pass the time at which its shard closed, but then the shard's end follows at once.
        if self._clock() - self._last_watermark_written_at_ms >= _MAX_END_DELAY_MS:
            self._open_until_ms = max(self._open_until_ms, self._last_watermark_ms)

    def _encode(self, watermark: ShardWatermark, *, is_final: bool) -> bytes:
        return encode_document(
            replace(
                watermark,
                is_running=self._buffer_time_ms is not None and not is_final,
                buffer_time_ms=self._buffer_time_ms or 0,
                start=self._start,
                gaps=tuple(self._gaps),
            )
        )

    def _get_key(self, name: str) -> str:
        return self._archive.layout.get_metadata_prefix(self._shard_id) + name


def write_snapshots(archive: Archive, first_day: date) -> None:
    """Copy the metadata of the shards that were open on or after `first_day`.

    Compaction calls this after it wrote segments for that date. Otherwise a lifecycle rule would expire a closed
    shard's metadata before its segments.
    """

    def write_snapshot(metadata: ShardMetadata) -> None:
        if metadata.end and metadata.end.timestamp_ms < get_midnight_ms(first_day):
            return
        gaps = tuple(metadata.retention_gaps)
        watermark, end = (document and replace(document, gaps=gaps) for document in (metadata.watermark, metadata.end))
        snapshot = ShardSnapshot(start=metadata.start, watermark=watermark, end=end)
        key = archive.layout.get_metadata_prefix(metadata.shard_id) + names.SNAPSHOT
        archive.store.replace(key, encode_document(snapshot))

    list(archive.map_concurrently(write_snapshot, archive.read_shard_metadata().values()))
