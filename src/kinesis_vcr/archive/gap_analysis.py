"""Check each shard's chain in a listing: which chunks are readable, and which records are missing."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from operator import attrgetter

from kinesis_vcr.archive.chain import ChainBreak, classify_orphan_indexes, find_covered_ranges, get_archived_through_ms
from kinesis_vcr.archive.format.index import open_index
from kinesis_vcr.archive.format.keys import ChunkDescriptor, hash_sequence_number
from kinesis_vcr.archive.format.legacy_chunk import LegacyChunk
from kinesis_vcr.archive.format.parquet import DamagedObjectError
from kinesis_vcr.archive.format.shard_metadata import START, TAKEOVER_PREFIX, WATERMARK, ShardMetadata
from kinesis_vcr.archive.listing import ArchiveListing
from kinesis_vcr.model.findings import Finding, FindingKind
from kinesis_vcr.model.timestamps import DAY_MS, get_midnight_ms, to_date
from kinesis_vcr.model.window import ALL_TIME
from kinesis_vcr.storage.store import ColdStorageError, ObjectMissingError, StoredObject

_MAX_UPLOAD_MS = 600_000
_EXPIRED_DETAIL = "the oldest chunks are gone"
_UNINDEXED_DETAIL = "the index is missing, so only payloads are left"

_get_last_sequence = attrgetter("last_sequence")


@dataclass(frozen=True)
class ShardGapAnalysis:
    chunks: dict[ChunkDescriptor, StoredObject]  # The readable chunks and segments that overlap the window.
    archived_through_ms: int | None


@dataclass(frozen=True)
class GapAnalysis:
    shards: dict[str, ShardGapAnalysis]
    legacy_chunks: list[LegacyChunk]  # Those of the window's dates, including the empty ones.
    findings: list[Finding]


def analyze_gaps(listing: ArchiveListing) -> GapAnalysis:
    """Analyze `listing`. This opens an index only to explain an anomaly."""
    window = listing.window
    chunks = listing.find_chunks(
        descriptor
        for descriptors in listing.descriptors.values()
        for descriptor in descriptors
        if window.overlaps(descriptor.min_arrival_ms, descriptor.max_arrival_ms)
    )
    unindexed = {key: LegacyChunk.parse(listing.chunks[key]) for key in listing.find_unindexed_keys()}
    analyzer = _GapAnalyzer(listing, chunks, sorted(filter(None, unindexed.values()), key=_get_last_sequence))
    shards = {shard_id: analyzer.analyze_shard(metadata) for shard_id, metadata in sorted(listing.shards.items())}
    legacy_chunks = analyzer.analyze_unindexed_chunks()
    findings = [finding for finding in analyzer.findings if window.overlaps(finding.since, finding.until)]
    if other_keys := sorted(key for key, chunk in unindexed.items() if not chunk and not key.endswith("/null-null")):
        findings.append(Finding(FindingKind.NOTE, None, None, None, "objects that are not chunks", tuple(other_keys)))
    return GapAnalysis(shards, legacy_chunks, findings)


class _GapAnalyzer:
    def __init__(
        self, listing: ArchiveListing, chunks: dict[ChunkDescriptor, StoredObject], unindexed: list[LegacyChunk]
    ) -> None:
        self.findings: list[Finding] = []
        self._listing = listing
        self._window = listing.window
        self._layout = listing.archive.layout
        self._chunks = chunks
        self._unindexed = unindexed  # Sorted by last sequence number.
        self._chained: set[LegacyChunk] = set()  # The unindexed chunks that lie within a chain, so are not legacy.

    def analyze_shard(self, metadata: ShardMetadata) -> ShardGapAnalysis:
        readable, stored, orphans = {}, [], []
        for descriptor in self._listing.descriptors[metadata.shard_id]:
            chunk = self._chunks.get(descriptor)
            if chunk and chunk.size == descriptor.chunk_size:
                readable[descriptor] = chunk
                stored.append(descriptor)
            elif self._window.overlaps(descriptor.min_arrival_ms, descriptor.max_arrival_ms):
                orphans.append(descriptor)
            else:
                stored.append(descriptor)
        lost, unfinished = classify_orphan_indexes(metadata, stored, orphans)
        for descriptor in unfinished:
            if descriptor in self._chunks:  # Writes are atomic, so a chunk of the wrong size is damaged.
                lost.append(descriptor)
            else:
                self._report(descriptor, FindingKind.NOTE, "a chunk is being written, or its recorder died first")
        for chain_break in self._listing.find_chain_breaks(metadata.shard_id):
            self.findings += self._classify_break(metadata, chain_break)
        self._report_lost_chunks(lost)
        self._report_unindexed_copies(stored)
        self._report_missing_markers(readable)
        self.findings += self._check_metadata(metadata)
        return ShardGapAnalysis(readable, get_archived_through_ms(metadata, [*stored, *lost]))

    def analyze_unindexed_chunks(self) -> list[LegacyChunk]:
        """Return the legacy chunks. Call this after `analyze_shard` was called for every shard."""
        listing, legacy_chunks = self._listing, []
        for chunk in self._unindexed:
            if chunk in self._chained:
                continue
            if chunk.chunk.key not in listing.marked_keys:
                legacy_chunks.append(chunk)
            elif self._window == ALL_TIME and not listing.segment_dates:  # Otherwise the index may be unlisted.
                self.findings.append(chunk.make_finding(FindingKind.GAP, _UNINDEXED_DETAIL))
        # The chunks are sorted, so this holds the furthest end of the non-empty chunks with each start.
        last_sequences = {chunk.first_sequence: chunk.last_sequence for chunk in legacy_chunks if chunk.chunk.size}
        for chunk in legacy_chunks:
            if not chunk.chunk.size and last_sequences.get(chunk.first_sequence, -1) < chunk.last_sequence:
                detail = "a chunk has zero bytes: the Java tool overwrote it at its shard's end"
                self.findings.append(chunk.make_finding(FindingKind.GAP, detail))
        if not listing.shards and listing.archive.has_manifest():
            detail = "the archive has a manifest but no index and no shard metadata, as an interrupted copy leaves it"
            self.findings.append(Finding(FindingKind.GAP, None, None, None, detail))
        return legacy_chunks

    def _report(self, descriptor: ChunkDescriptor, kind: FindingKind, detail: str, key: str | None = None) -> None:
        keys = (key or self._layout.get_chunk_key(descriptor),)
        self.findings.append(
            Finding(kind, descriptor.shard_id, descriptor.min_arrival_ms, descriptor.max_arrival_ms, detail, keys)
        )

    def _classify_break(self, metadata: ShardMetadata, chain_break: ChainBreak) -> Iterator[Finding]:
        unindexed = [] if chain_break.is_foreign else self._find_chunks_in_break(metadata, chain_break)
        self._chained.update(unindexed)
        kind, end_ms = FindingKind.GAP, chain_break.end_ms
        if not self._window.overlaps(chain_break.start_ms, end_ms):
            return
        if chain_break.is_foreign:
            if self._is_covered_by_legacy_chunk(chain_break):
                return
            detail = "the checkpoint advanced, but no chunk in this archive holds those records"
        else:
            detail = _UNINDEXED_DETAIL if unindexed else "chunks are missing"
        if chain_break.after is None:
            # The shard may have been idle for long between its last lost record and its first remaining one.
            end_ms = self._read_last_arrival_ms(metadata, chain_break)
            written_at_ms = metadata.start.written_at_ms if metadata.start and metadata.began_at_ms is not None else 0
            if all(map(_may_outlive_index, unindexed)) and self._listing.may_have_expired(end_ms, written_at_ms):
                kind, detail = FindingKind.EXPIRED, _EXPIRED_DETAIL
        keys = tuple(chunk.chunk.key for chunk in unindexed)
        yield Finding(kind, metadata.shard_id, chain_break.start_ms, end_ms, detail, keys)

    def _read_last_arrival_ms(self, metadata: ShardMetadata, chain_break: ChainBreak) -> int:
        """Return the latest arrival in `chain_break`, from the index that follows it, or else its end."""
        for descriptor, stored in self._listing.descriptors[metadata.shard_id].items():
            if descriptor.first_sequence == chain_break.before_sequence:
                try:
                    index = open_index(self._listing.archive.store, descriptor, stored)
                except DamagedObjectError, ColdStorageError, ObjectMissingError:
                    break
                return index.after_arrival_ms or chain_break.end_ms
        return chain_break.end_ms

    def _find_unindexed_between(self, after_sequence: int, before_sequence: int) -> list[LegacyChunk]:
        """Select by last sequence number, because a chunk that overlaps its predecessor starts earlier."""
        start = bisect_right(self._unindexed, after_sequence, key=_get_last_sequence)
        return self._unindexed[start : bisect_left(self._unindexed, before_sequence, key=_get_last_sequence)]

    def _find_chunks_in_break(self, metadata: ShardMetadata, chain_break: ChainBreak) -> list[LegacyChunk]:
        start = metadata.start
        if after := chain_break.after or (start.after if start else None):
            return self._find_unindexed_between(after.sequence, chain_break.before_sequence)
        starting_sequence = int(start.starting_sequence_number) if start else 0
        chunks = self._find_unindexed_between(starting_sequence - 1, chain_break.before_sequence)
        if starting_sequence:
            return chunks
        return [chunk for chunk in chunks if _is_last_in_break(chunk, chain_break)]

    def _is_covered_by_legacy_chunk(self, chain_break: ChainBreak) -> bool:
        if any(_is_last_in_break(chunk, chain_break) for chunk in self._unindexed):
            return True
        listing = self._listing
        listed_dates = listing.filter_window_dates(listing.chunk_dates)
        for day in listing.chunk_dates:
            if day >= to_date(chain_break.start_ms or 0) and day not in listed_dates:
                chunks = map(LegacyChunk.parse, listing.list_chunks([day]).values())
                if any(chunk and _is_last_in_break(chunk, chain_break) for chunk in chunks):
                    return True
        return False

    def _report_lost_chunks(self, lost: list[ChunkDescriptor]) -> None:
        chunk_dates, expired = self._listing.chunk_dates, []
        for descriptor in lost:
            subject = f"a {'segment' if descriptor.is_segment else 'chunk'} of {descriptor.record_count} records"
            if chunk := self._chunks.get(descriptor):
                detail = f"{subject} has {chunk.size} bytes instead of {descriptor.chunk_size}"
                self._report(descriptor, FindingKind.GAP, detail)
            elif (
                chunk_dates
                and descriptor.written_date < chunk_dates[0]
                and self._listing.may_have_expired(descriptor.max_arrival_ms)
            ):
                expired.append(descriptor)
            else:
                self._report(descriptor, FindingKind.GAP, f"{subject} is missing")
        if expired:
            start_ms = min(descriptor.min_arrival_ms for descriptor in expired)
            end_ms = max(descriptor.max_arrival_ms for descriptor in expired)
            self.findings.append(Finding(FindingKind.EXPIRED, expired[0].shard_id, start_ms, end_ms, _EXPIRED_DETAIL))

    def _report_unindexed_copies(self, stored: list[ChunkDescriptor]) -> None:
        """Find unindexed chunks whose records are in `stored`. Read as legacy chunks, they would be duplicates."""
        if not self._unindexed:
            return
        for first_sequence, last_position in find_covered_ranges(stored):
            for chunk in self._find_unindexed_between(first_sequence - 1, last_position.sequence + 1):
                # A marked chunk is never read as a legacy chunk, and its index may be under an unlisted date.
                if chunk.chunk.key in self._listing.marked_keys and self._window != ALL_TIME:
                    continue
                if descriptor := self._find_descriptor(stored, chunk.last_sequence):
                    self._chained.add(chunk)
                    # The Java tool leaves such a chunk if it stops between an upload and the checkpoint.
                    is_expected = descriptor.is_segment or any(
                        other.follows_foreign_checkpoint and other.first_sequence >= chunk.first_sequence
                        for other in stored
                    )
                    kind = FindingKind.NOTE if is_expected else FindingKind.DAMAGE
                    detail = "a chunk has no index; other chunks hold its records"
                    self._report(descriptor, kind, detail, chunk.chunk.key)

    def _find_descriptor(self, descriptors: list[ChunkDescriptor], sequence: int) -> ChunkDescriptor | None:
        """Return the descriptor whose index has `sequence`. Ranges do not tell, since shards' numbers interleave."""
        for descriptor in descriptors:
            if descriptor.follows_foreign_checkpoint and descriptor.first_sequence == sequence:
                continue
            if descriptor.first_sequence <= sequence <= descriptor.last_position.sequence:
                stored = self._listing.descriptors[descriptor.shard_id][descriptor]
                try:
                    if open_index(self._listing.archive.store, descriptor, stored).contains_sequence(sequence):
                        return descriptor
                except DamagedObjectError, ObjectMissingError:
                    continue
        return None

    def _report_missing_markers(self, readable: dict[ChunkDescriptor, StoredObject]) -> None:
        listing = self._listing
        for descriptor, chunk in readable.items():
            if chunk.key in listing.chunks and chunk.key not in listing.marked_keys and descriptor.is_late:
                key = self._layout.get_marker_key(descriptor)
                self._report(descriptor, FindingKind.DAMAGE, "a marker is missing", key)

    def _check_metadata(self, metadata: ShardMetadata) -> Iterator[Finding]:
        shard_id, listing = metadata.shard_id, self._listing
        prefix = self._layout.get_metadata_prefix(shard_id)
        for gap, key in metadata.retention_gaps.items():
            has_expired = key is None and listing.may_have_expired(gap.end_ms)
            kind = FindingKind.EXPIRED if has_expired else FindingKind.GAP
            detail = "records passed the stream's retention before they were recorded"
            yield Finding(kind, shard_id, gap.start_ms, gap.end_ms, detail, (key,) if key else ())
        for key, error in metadata.parse_errors.items():
            is_redundant = key.startswith(prefix + TAKEOVER_PREFIX) or (key == prefix + START and metadata.start)
            kind = FindingKind.DAMAGE if is_redundant else FindingKind.GAP
            yield Finding(kind, shard_id, None, None, f"a metadata object cannot be parsed: {error}", (key,))
        if metadata.is_watermark_missing:
            detail = "watermark.json is missing, so the shard's newest chunks may be too"
            yield Finding(FindingKind.GAP, shard_id, None, None, detail, (prefix + WATERMARK,))
        if metadata.start is None and not metadata.parse_errors:
            # start.json is older than the shard's first chunk, so a lifecycle rule rarely expires it alone.
            head_hash = hash_sequence_number(None)
            has_head = any(descriptor.predecessor_hash == head_hash for descriptor in listing.descriptors[shard_id])
            if not metadata.latest_watermark and (has_head or listing.archive.has_manifest()):
                detail = "the shard's metadata is missing, so its hash range, parents and end are unknown"
                yield Finding(FindingKind.GAP, shard_id, None, None, detail, (prefix + START,))
            else:
                kind = FindingKind.DAMAGE if has_head else FindingKind.NOTE
                yield Finding(kind, shard_id, None, None, "start.json is missing", (prefix + START,))


def _is_last_in_break(chunk: LegacyChunk, chain_break: ChainBreak) -> bool:
    return hash_sequence_number(chunk.last_sequence) == chain_break.end_sequence_hash


def _may_outlive_index(chunk: LegacyChunk) -> bool:
    """A lifecycle rule expires whole dates, so it separates a chunk from its index only across midnight."""
    return 0 <= chunk.chunk.modified_ms - (get_midnight_ms(chunk.day) + DAY_MS) < _MAX_UPLOAD_MS
