"""Decide whether records expired before they were read, which Kinesis does not report. This module does no I/O."""

from typing import NamedTuple

from kinesis_vcr.model.position import Position
from kinesis_vcr.model.timestamps import DAY_MS

MIN_RETENTION_MS = DAY_MS
_NEAR_HORIZON_MS = 600_000


class OldestRecord(NamedTuple):
    """The first record that a shard still holds."""

    sequence: int
    arrival_ms: int


class ArchivedState(NamedTuple):
    """How much of a shard is archived. The times are None at a checkpoint of another recorder."""

    position: Position | None
    last_arrival_ms: int | None
    complete_through_ms: int | None


def find_retention_gap_end_ms(
    archived: ArchivedState, oldest: OldestRecord | None, horizon_ms: int, now_ms: int
) -> int | None:
    """Return the end of the time range after `archived` that can no longer be read, or None if there is none.

    `horizon_ms` is `now_ms` less the stream's current retention period.
    """
    position, last_arrival_ms, complete_through_ms = archived
    if position and oldest and oldest.sequence <= position.sequence:
        return None
    if complete_through_ms is None:
        # The last record of an idle shard expires too. Only a shard that is being trimmed right now proves a loss.
        if position and oldest and oldest.arrival_ms < horizon_ms + _NEAR_HORIZON_MS:
            return oldest.arrival_ms
        return None
    if complete_through_ms < horizon_ms:
        # Kinesis trims late, so a record from before the horizon may still be readable.
        end_ms = min(horizon_ms, oldest.arrival_ms) if oldest else horizon_ms
        return end_ms if end_ms > complete_through_ms else None
    if oldest and last_arrival_ms is not None and last_arrival_ms >= horizon_ms:
        # The last archived record is gone although it is within retention, so retention was raised after it expired.
        was_idle = last_arrival_ms < now_ms - MIN_RETENTION_MS <= complete_through_ms
        return None if was_idle or oldest.arrival_ms <= complete_through_ms else oldest.arrival_ms
    return None
