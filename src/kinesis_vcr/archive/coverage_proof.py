"""Prove that the recorded shards tile the hash key space over a window.

Gap analysis proves each shard's chain from its start to its watermark. The window is complete if, for every hash key:

1. Its first shard was recorded from the start of the recording.
2. Each of its shards was recorded to its end, and the next one from that time on.
3. Its last shard is recorded through the end of the window.

The times in the proof come from Kinesis. The current time decides only whether an unarchived range is pending or
stalled, and whether a loss is old enough to be an expiry. Each of those is reported.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from functools import cached_property

from kinesis_vcr.archive.format.shard_metadata import END, ShardMetadata, ShardStart
from kinesis_vcr.archive.gap_analysis import GapAnalysis
from kinesis_vcr.archive.lineage import HashTiling
from kinesis_vcr.archive.listing import ArchiveListing
from kinesis_vcr.model.coverage import MAX_RECORDER_LAG_MS, Coverage
from kinesis_vcr.model.findings import Finding, FindingKind, sort_findings
from kinesis_vcr.model.timestamps import get_midnight_ms
from kinesis_vcr.model.window import ALL_TIME

# A shard that is read from its oldest record has a `began_at` this long after the retention horizon.
_HORIZON_MARGIN_MS = 300_000
# Retention is at least 24 hours, so a `began_at` this long before `written_at` is derived from the horizon.
_MIN_HORIZON_AGE_MS = 23 * 3_600_000
# The first shards of a recording are opened within this time of each other.
_MAX_START_SPREAD_MS = 600_000

_TAIL_DETAILS = {
    FindingKind.PENDING: "the recorder is running and has not archived this range yet",
    FindingKind.STALLED: "the recorder is dead or lagging, and has not archived this range",
    FindingKind.UNRECORDED: "recording had stopped",
}


def prove_coverage(
    listing: ArchiveListing, analysis: GapAnalysis, tiling: HashTiling, shard_ids: Collection[str] = ()
) -> tuple[Coverage, tuple[Finding, ...]]:
    """Return the coverage of the listing's window by `shard_ids`, or by all shards, and every finding in it."""
    window = listing.window
    findings = [item for item in analysis.findings if not shard_ids or item.shard_id in {None, *shard_ids}]
    proof = _Proof(listing, analysis, tiling, frozenset(shard_ids))
    unarchived: list[Finding] = []
    recording_start_ms = None
    if listing.shards:
        recording_start_ms = proof.get_recording_start_ms()
        complete_through_ms = proof.get_complete_through_ms()
        for finding in proof.iter_findings():
            if window.overlaps(finding.since, finding.until):
                is_missing = finding.kind in {FindingKind.GAP, FindingKind.EXPIRED}
                (findings if is_missing else unarchived).append(finding)
    else:  # Legacy chunks form no chain, so their times are all that is known.
        times_ms = [chunk.written_range_ms[0] for chunk in analysis.legacy_chunks]
        complete_through_ms = max([*times_ms, *map(get_midnight_ms, listing.chunk_dates[-1:])], default=None)
    sorted_findings = sort_findings(findings)
    coverage = Coverage(
        stream=listing.archive.layout.stream,
        live=False,
        window=window,
        complete_through_ms=complete_through_ms and min(complete_through_ms, window.end_ms),
        gaps=tuple(item for item in sorted_findings if item.kind in {FindingKind.GAP, FindingKind.EXPIRED}),
        unarchived=tuple(unarchived),
        recording_start_ms=None if analysis.legacy_chunks else recording_start_ms,
        stream_created_at_ms=next((start.stream_created_at_ms for start in tiling.starts.values()), None),
        observed_at_ms=listing.observed_at_ms,
    )
    return coverage, sorted_findings


@dataclass(frozen=True)
class _Proof:
    listing: ArchiveListing
    analysis: GapAnalysis
    tiling: HashTiling
    selected_ids: frozenset[str]  # Empty for all shards.

    def iter_findings(self) -> Iterator[Finding]:
        yield from self._check_head()
        handover_findings: dict[object, Finding] = {}
        for shard_id, start in self.tiling.starts.items():
            for finding in self._check_handover(shard_id, start):
                if self._is_selected(finding.shard_id):
                    # Each child of a split reports the loss of their parent, up to its own start.
                    key = finding.kind, finding.shard_id, finding.since, finding.detail
                    if key not in handover_findings or (finding.until or 0) > (handover_findings[key].until or 0):
                        handover_findings[key] = finding
        yield from handover_findings.values()
        if not self.selected_ids:
            yield from self._check_absent_shards()
        yield from self._check_tail()

    def get_recording_start_ms(self) -> int | None:
        """Return the time from which every selected hash key was recorded; None if that has expired."""
        times_ms = [
            start.began_at_ms
            for shard_id, start in self.tiling.starts.items()
            if start.began_at_ms is not None and self._is_selected(shard_id) and self._is_first_recorded(shard_id)
        ]
        return max(times_ms, default=None)

    def get_complete_through_ms(self) -> int | None:
        if not self.selected_ids and self._has_unowned_range():
            return None
        return min(map(self._get_through_ms, self._list_tail_ids()), default=self.listing.window.end_ms) or None

    # Condition 1: the start of the recording.

    def _check_head(self) -> Iterator[Finding]:
        start_ms = self.get_recording_start_ms()
        if start_ms is not None:
            detail = "recording had not begun"
            if self.analysis.legacy_chunks:
                detail += ", and legacy chunks form no chain that would show a missing one"
            if start_ms > self.listing.window.start_ms:
                yield Finding(FindingKind.UNRECORDED, None, None, start_ms, detail)
        if any(metadata.began_at_ms is None for metadata in self.listing.shards.values()):
            oldest_dates = self.listing.chunk_dates[:1] + self.listing.arrival_dates[:1]
            oldest_ms = get_midnight_ms(min(oldest_dates)) if oldest_dates else self.listing.observed_at_ms
            if oldest_ms > self.listing.window.start_ms:
                yield Finding(FindingKind.UNRECORDED, None, None, oldest_ms, "the archive has no older object")

    def _is_first_recorded(self, shard_id: str) -> bool:
        """Return whether nothing in the shard's hash range was recorded, or should have been, before it."""
        start = self.tiling.starts[shard_id]
        if (start.began_at_ms or 0) > self._first_run_ms + _MAX_START_SPREAD_MS:
            return False
        if not start.recorded_parents:
            return None in self.tiling.predecessor_ids[shard_id] and not self._list_parents(start)
        # A parent that was already closed, and whose records had all expired, adds nothing to a new recording.
        return all(
            (parent := self.listing.shards.get(parent_id))
            and parent.end
            and parent.end.position is None
            and parent.open_until_ms == parent.began_at_ms
            and parent_id in self.tiling.starts
            and self._is_first_recorded(parent_id)
            for parent_id in start.recorded_parents
        )

    @cached_property
    def _first_run_ms(self) -> int:
        """When the recorder first ran, or the later time that it was told to start from."""
        return min(max(start.written_at_ms, start.began_at_ms or 0) for start in self.tiling.starts.values())

    # Condition 2: each reshard.

    @cached_property
    def _created_after_ms(self) -> dict[str, int]:
        """By shard ID, the latest time at which one of its ancestors is known to have been open."""
        times_ms: dict[str, int] = {}
        for shard_id, start in self.tiling.starts.items():
            parents = self._list_parents(start)
            times_ms[shard_id] = max(
                (max(parent.open_until_ms, times_ms.get(parent.shard_id, 0)) for parent in parents), default=0
            )
        return times_ms

    def _check_handover(self, shard_id: str, start: ShardStart) -> Iterator[Finding]:
        if start.began_at_ms is None or self._is_first_recorded(shard_id):
            return
        began_at_ms, parents = start.began_at_ms, self._list_parents(start)
        for parent in parents:
            if not parent.end:
                yield self._report_unfinished_parent(parent, shard_id, start)
        closed_after_ms = self._created_after_ms[shard_id]
        is_horizon = start.written_at_ms - began_at_ms >= _MIN_HORIZON_AGE_MS
        first_readable_ms = began_at_ms - _HORIZON_MARGIN_MS if is_horizon else began_at_ms
        absent_ids = [parent_id for parent_id in start.parents if parent_id not in self.listing.shards]
        if absent_ids or not parents:
            yield from self._report_absent_ancestors(shard_id, start, absent_ids)
        elif all(parent.end for parent in parents) and first_readable_ms > closed_after_ms and not start.after:
            detail = "the shard was first read after its oldest records may have passed the stream's retention"
            yield self._build_lineage_finding(shard_id, closed_after_ms, began_at_ms, detail, start)

    def _report_unfinished_parent(self, parent: ShardMetadata, child_id: str, start: ShardStart) -> Finding:
        through_ms = self._get_through_ms(parent.shard_id)
        if parent.shard_id in start.recorded_parents:
            key = self.listing.archive.layout.get_metadata_prefix(parent.shard_id) + END
            detail = "end.json is missing, so the shard's last chunks may be too"
            end_ms = max(through_ms, start.began_at_ms or 0)
            return Finding(FindingKind.GAP, parent.shard_id, through_ms or None, end_ms, detail, (key,))
        end_ms = self._get_created_by_ms(child_id, start, through_ms)
        detail = "the shard was not recorded to its end, and its children were"
        return self._build_lineage_finding(parent.shard_id, through_ms, end_ms, detail, start)

    def _report_absent_ancestors(self, shard_id: str, start: ShardStart, absent_ids: list[str]) -> Iterator[Finding]:
        predecessor_ids = self.tiling.predecessor_ids[shard_id]
        ancestor_ids = [other_id for other_id in predecessor_ids if other_id and other_id not in start.parents]
        start_ms = min(map(self._get_through_ms, ancestor_ids), default=0)
        lost_ids = [parent_id for parent_id in absent_ids if parent_id in start.recorded_parents]
        if lost_ids:
            owner_id, detail = lost_ids[0], "no object of this parent shard is left"
            end_ms = self._get_created_by_ms(shard_id, start, max(start_ms, start.began_at_ms or 0))
        else:
            owner_id, detail = shard_id, "no shard was recorded for its hash range before it"
            end_ms = self._get_created_by_ms(shard_id, start, start_ms) if absent_ids else start.began_at_ms or 0
        if None in predecessor_ids and self.listing.may_have_expired(start.began_at_ms or 0, start.written_at_ms):
            yield Finding(FindingKind.EXPIRED, owner_id, None, end_ms, detail)
        elif lost_ids:
            yield Finding(FindingKind.GAP, owner_id, None if None in predecessor_ids else start_ms, end_ms, detail)
        elif None in predecessor_ids:
            yield self._build_lineage_finding(owner_id, self._get_first_began_ms(), end_ms, detail, start)
        elif absent_ids or end_ms > start_ms:
            yield self._build_lineage_finding(owner_id, start_ms, end_ms, detail, start)

    def _build_lineage_finding(
        self, shard_id: str, start_ms: int, end_ms: int, detail: str, child: ShardStart
    ) -> Finding:
        """Return a gap, unless another recorder may have covered the range before `child` was recorded."""
        if self.listing.has_legacy_chunks(start_ms, child.written_at_ms):
            detail = "only legacy chunks cover this range, and they form no chain"
            return Finding(FindingKind.UNPROVED, shard_id, start_ms or None, end_ms, detail)
        return Finding(FindingKind.GAP, shard_id, start_ms or None, end_ms, detail)

    def _get_created_by_ms(self, shard_id: str, start: ShardStart, open_ancestor_ms: int) -> int:
        """Return a time that follows every record of the shard's ancestors, one of which was open at the time given."""
        began_at_ms = start.began_at_ms or 0
        if began_at_ms > open_ancestor_ms:
            return began_at_ms
        arrivals_ms = [descriptor.min_arrival_ms for descriptor in self.listing.descriptors[shard_id]]
        return max(open_ancestor_ms, min([start.written_at_ms, *arrivals_ms]))

    # Condition 3: the end of the recording.

    def _check_absent_shards(self) -> Iterator[Finding]:
        shards, tiling = self.listing.shards, self.tiling
        if self._has_unowned_range():
            # The recorder opens its first shards as it acquires their leases.
            last_opened_ms = max((start.written_at_ms for start in tiling.starts.values()), default=0)
            is_starting = self._is_running() and self.listing.observed_at_ms - last_opened_ms <= MAX_RECORDER_LAG_MS
            kind = FindingKind.PENDING if is_starting else FindingKind.GAP
            for first_key, last_key in tiling.unowned_ranges:
                detail = f"no shard is recorded for the hash keys {first_key} to {last_key}"
                yield Finding(kind, None, self._get_first_began_ms(), None, detail)
        for shard_id in tiling.final_ids:
            for child_id in sorted(shards[shard_id].recorded_child_ids - shards.keys()):
                detail = f"no object of this child of {shard_id} is left"
                yield Finding(FindingKind.GAP, child_id, self._get_through_ms(shard_id), None, detail)
        if tiling.unknown_range_ids:
            ends = [shards[shard_id].end for shard_id in tiling.unknown_range_ids]
            end_ms = max(end.timestamp_ms for end in ends if end) if all(ends) else None
            detail = f"the hash range of {tiling.unknown_range_ids[0]} is unknown, so a missing shard would not show"
            yield Finding(FindingKind.UNPROVED, None, None, end_ms, detail)

    def _check_tail(self) -> Iterator[Finding]:
        window, now_ms = self.listing.window, self.listing.observed_at_ms
        is_running = self._is_running()
        newest_ms = max(map(self._get_through_ms, self.listing.shards))
        shard_ids_by_kind: dict[FindingKind, list[str]] = {}
        for shard_id in self._list_tail_ids():
            if self._get_through_ms(shard_id) < window.end_ms:
                kind = self._classify_tail(self.listing.shards[shard_id], is_running, newest_ms)
                shard_ids_by_kind.setdefault(kind, []).append(shard_id)
        for kind, shard_ids in shard_ids_by_kind.items():
            slowest_id = min(shard_ids, key=self._get_through_ms)
            start_ms, end_ms = self._get_through_ms(slowest_id), min(window.end_ms, now_ms)
            detail = _TAIL_DETAILS[kind]
            if self.listing.shards[slowest_id].end:
                detail += ": the shard has ended, and not all of its children are recorded"
            is_bounded = window != ALL_TIME and end_ms > max(start_ms, window.start_ms)
            owner_id = None if len(shard_ids) > 1 and kind != FindingKind.STALLED else slowest_id
            yield Finding(kind, owner_id, start_ms or None, end_ms if is_bounded else None, detail)

    def _classify_tail(self, metadata: ShardMetadata, is_running: bool, newest_ms: int) -> FindingKind:
        """Classify the time after a final shard's watermark. `newest_ms` is the furthest that any shard is recorded."""
        now_ms, watermark = self.listing.observed_at_ms, metadata.latest_watermark
        if self.listing.window.start_ms > now_ms:
            return FindingKind.PENDING if is_running else FindingKind.UNRECORDED
        if not is_running:
            # The recording continued after this shard's end, without its children.
            is_abandoned = metadata.end and (metadata.end.is_running or newest_ms > metadata.end.timestamp_ms)
            return FindingKind.STALLED if is_abandoned else FindingKind.UNRECORDED
        progress_ms = metadata.end.timestamp_ms if metadata.end else self._get_through_ms(metadata.shard_id)
        max_lag_ms = MAX_RECORDER_LAG_MS + (watermark.buffer_time_ms if watermark else 0)
        return FindingKind.PENDING if now_ms - progress_ms <= max_lag_ms else FindingKind.STALLED

    def _is_running(self) -> bool:
        """Return whether a recorder has not stopped cleanly. It may be dead."""
        shards = [self.listing.shards[shard_id] for shard_id in self.tiling.final_ids]
        open_shards = [metadata for metadata in shards if not metadata.end]
        return any(item.latest_watermark and item.latest_watermark.is_running for item in open_shards or shards)

    def _has_unowned_range(self) -> bool:
        may_be_owned = any(shard_id not in self.tiling.starts for shard_id in self.tiling.final_ids)
        return bool(self.tiling.unowned_ranges) and not may_be_owned

    def _list_tail_ids(self) -> list[str]:
        if self.selected_ids:
            return [shard_id for shard_id in sorted(self.selected_ids) if not self.listing.shards[shard_id].end]
        return self.tiling.final_ids

    def _list_parents(self, start: ShardStart) -> list[ShardMetadata]:
        return [self.listing.shards[parent_id] for parent_id in start.parents if parent_id in self.listing.shards]

    def _get_first_began_ms(self) -> int:
        return min((start.began_at_ms or 0 for start in self.tiling.starts.values()), default=0)

    def _get_through_ms(self, shard_id: str) -> int:
        return self.analysis.shards[shard_id].archived_through_ms or 0

    def _is_selected(self, shard_id: str | None) -> bool:
        return not self.selected_ids or shard_id in self.selected_ids
