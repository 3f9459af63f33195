"""Findings: the time ranges and objects that keep a result from being complete."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import StrEnum

from kinesis_vcr.model.timestamps import format_time
from kinesis_vcr.runtime.errors import VcrError

_MAX_NAMED_OBJECTS = 3


class FindingKind(StrEnum):
    GAP = "gap"  # Records inside the recording are missing.
    EXPIRED = "expired"  # The oldest records are missing, which a lifecycle rule explains.
    DAMAGE = "damage"  # An object is missing or corrupt.
    UNDECODABLE = "undecodable"  # A payload that a filter or query must search cannot be decoded.
    NOTE = "note"  # No record is affected.
    PENDING = "pending"  # A running recorder has not archived the range yet.
    STALLED = "stalled"  # The range is not archived, and the recorder is dead or lagging.
    UNRECORDED = "unrecorded"  # The range precedes the recording or follows a clean stop.
    UNPROVED = "unproved"  # No record is known to be missing, but the metadata for a proof has expired.


@dataclass(frozen=True)
class Finding:
    """`since` and `until` are inclusive arrival times in epoch milliseconds; None is unbounded."""

    kind: FindingKind
    shard_id: str | None
    since: int | None
    until: int | None
    detail: str
    objects: tuple[str, ...] = ()

    def __str__(self) -> str:
        text = str(self.kind)
        if self.shard_id:
            text += f" in {self.shard_id}"
        if self.since:
            text += f" from {format_time(self.since)}"
        if self.until:
            text += f" to {format_time(self.until)}"
        text += f": {self.detail}"
        if self.objects:
            omitted_count = len(self.objects) - _MAX_NAMED_OBJECTS
            suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
            text += f" ({', '.join(self.objects[:_MAX_NAMED_OBJECTS])}{suffix})"
        return text

    def to_json(self) -> dict[str, object]:
        return {
            "kind": self.kind.value,
            "shard_id": self.shard_id,
            "since": format_time(self.since) if self.since else None,
            "until": format_time(self.until) if self.until else None,
            "detail": self.detail,
            "objects": list(self.objects),
        }


DamageHandler = Callable[[Finding], None]


def sort_findings(findings: Iterable[Finding]) -> tuple[Finding, ...]:
    return tuple(sorted(findings, key=lambda finding: (finding.shard_id or "", finding.since or 0, finding.objects)))


class DamageError(VcrError):
    """Records of the window are missing or corrupt. No corrupt record was yielded."""

    def __init__(self, finding: Finding) -> None:
        super().__init__(finding)
        self.finding = finding

    def __str__(self) -> str:
        return f"The archive is incomplete: {self.finding}."


def raise_damage(finding: Finding) -> None:
    raise DamageError(finding)
