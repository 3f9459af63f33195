"""`Coverage`: which parts of a window a source holds. Every command derives its exit status from it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from kinesis_vcr.model.findings import Finding, FindingKind
from kinesis_vcr.model.timestamps import format_time, get_now_ms
from kinesis_vcr.model.window import Window
from kinesis_vcr.runtime.formatting import format_count

#: The most that a healthy recorder lags behind the stream, in addition to its buffer time.
MAX_RECORDER_LAG_MS = 5 * 60_000

_MAX_LISTED_GAPS = 10


@dataclass(frozen=True)
class Coverage:
    stream: str
    live: bool
    window: Window
    complete_through_ms: int | None  # At most the window's end; None when unknown.
    gaps: tuple[Finding, ...] = ()  # Records that the source should hold and does not.
    failures: tuple[Finding, ...] = ()  # Records that could not be read, e.g. a corrupt index or a failed shard.
    excluded_legacy_chunk_count: int = 0  # Legacy chunks that a shard or key filter excludes.
    unarchived: tuple[Finding, ...] = ()  # The pending, stalled, unrecorded and unproved ranges.
    recording_start_ms: int | None = None  # From this time on, every hash key was recorded.
    stream_created_at_ms: int | None = None
    observed_at_ms: int | None = None  # The current time at the listing, by the store's clock.

    def with_failures(self, failures: Iterable[Finding]) -> Coverage:
        """Return this coverage with the `failures` that reading the records found."""
        return replace(self, failures=(*self.failures, *failures))

    @property
    def missing(self) -> tuple[Finding, ...]:
        """The ranges inside the recording that are missing or damaged."""
        return (*self.failures, *self.gaps)

    @property
    def pending(self) -> tuple[Finding, ...]:
        """The ranges that a running recorder has not archived yet."""
        return self._filter_unarchived(FindingKind.PENDING)

    @property
    def stalled(self) -> tuple[Finding, ...]:
        """The ranges that are not archived because the recorder is dead or lagging."""
        return self._filter_unarchived(FindingKind.STALLED)

    @property
    def unrecorded(self) -> tuple[Finding, ...]:
        """The ranges before the recording, after a clean stop, or without the metadata for a proof."""
        return self._filter_unarchived(FindingKind.UNRECORDED, FindingKind.UNPROVED)

    @property
    def problems(self) -> tuple[Finding, ...]:
        """The findings for which a command exits 3, unless it was given --allow-gaps."""
        return (*self.missing, *self.stalled)

    @property
    def partial(self) -> bool:
        """Whether there are `problems`."""
        return bool(self.problems)

    def list_caveats(self) -> list[str]:
        """Return a sentence for each reason why the result may not cover the whole window."""
        caveats = [f"Partial result: {finding}." for finding in self.missing[:_MAX_LISTED_GAPS]]
        if len(self.missing) > _MAX_LISTED_GAPS:
            caveats.append(f"Partial result: {len(self.missing) - _MAX_LISTED_GAPS:,} more, which --json lists.")
        return caveats + self.list_boundary_caveats()

    def list_boundary_caveats(self) -> list[str]:
        """Return the caveats other than `missing`: excluded legacy chunks, and where the source starts and ends."""
        caveats = []
        if self.excluded_legacy_chunk_count:
            excluded = format_count(self.excluded_legacy_chunk_count, "legacy chunk")
            caveats.append(f"The filter excludes {excluded}: legacy chunks have no shard IDs or partition keys.")
        if self.complete_through_ms is None:
            caveats.append("The archive does not show that every shard was being recorded in this window.")
        elif self.complete_through_ms < self.window.end_ms:
            source = "The stream was read" if self.live else "The archive is complete"
            caveats.append(f"{source} through {format_time(self.complete_through_ms)}, before the window's end.")
        return caveats + [f"Not covered: {finding}." for finding in self.unarchived]

    def list_gate_failures(self) -> list[str]:
        """Return why finding nothing in the window proves nothing. A --fail-if-* gate passes only if this is empty.

        Each end of the window may be uncovered for a tenth of its length, up to MAX_RECORDER_LAG_MS.
        """
        now_ms = self.observed_at_ms or get_now_ms()
        start_ms, end_ms = self.window.start_ms, min(self.window.end_ms, now_ms)
        if start_ms >= end_ms:
            return ["the window is in the future"]
        reasons = [finding.detail for finding in self._filter_unarchived(FindingKind.STALLED, FindingKind.UNPROVED)]
        if self.missing:
            reasons.append(f"the window has {format_count(len(self.missing), 'gap')}")
        if self.excluded_legacy_chunk_count:
            reasons.append("the filter excludes legacy chunks")
        tolerance_ms = min(MAX_RECORDER_LAG_MS, (end_ms - start_ms) // 10)
        if self.recording_start_ms is not None:
            unrecorded_ms = self.recording_start_ms - max(start_ms, self.stream_created_at_ms or 0)
            if self.recording_start_ms >= end_ms or unrecorded_ms > tolerance_ms:
                began_at = format_time(self.recording_start_ms)
                reasons.append(f"recording began only at {began_at}, so start the window there")
        through_ms = self.complete_through_ms
        if through_ms is None:
            reasons.append("the archive does not show that every shard was being recorded")
        elif not self.live and end_ms - through_ms > tolerance_ms:
            is_recent = now_ms - through_ms <= MAX_RECORDER_LAG_MS
            covers_half = through_ms - start_ms >= end_ms - through_ms
            if not (is_recent and covers_half):
                reasons.append(f"the archive is complete only through {format_time(through_ms)}")
        return reasons

    def to_json(self) -> dict[str, object]:
        return {
            "stream": self.stream,
            "source": "live" if self.live else "archive",
            "window": {"start": format_time(self.window.start_ms), "end": format_time(self.window.end_ms)},
            "complete_through": format_time(self.complete_through_ms) if self.complete_through_ms else None,
            "partial": self.partial,
            "gaps": [finding.to_json() for finding in self.missing],
            "unarchived": [finding.to_json() for finding in self.unarchived],
        }

    def _filter_unarchived(self, *kinds: FindingKind) -> tuple[Finding, ...]:
        return tuple(finding for finding in self.unarchived if finding.kind in kinds)
