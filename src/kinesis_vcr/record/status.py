"""Report how far the recording of each shard has come, without contacting a recorder.

The lease table shows whether a recorder is alive, the archive shows what is stored, and Kinesis shows what is waiting.
The direct engine has no lease table, so its periodic watermarks show that it is alive.
"""

import time
from collections.abc import Mapping
from dataclasses import dataclass
from enum import StrEnum
from itertools import islice
from os import PathLike
from typing import Literal

from kinesis_vcr.archive.archive import Archive, open_archive
from kinesis_vcr.archive.format.shard_metadata import WATERMARK, ShardMetadata, ShardWatermark
from kinesis_vcr.archive.identity_checks import check_stream, contains_any_checkpoint
from kinesis_vcr.archive.resume import find_archived_watermark, list_newest_chunks
from kinesis_vcr.kinesis.read_responses import StartingPosition
from kinesis_vcr.kinesis.shard_reader import ShardReadError
from kinesis_vcr.kinesis.shards import Shard
from kinesis_vcr.kinesis.stream_identifier import StreamIdentifier
from kinesis_vcr.record.kcl.lease_table import Lease, LeaseTable, format_checkpoint, get_default_table_name
from kinesis_vcr.record.source_stream import SourceStream, open_source_stream
from kinesis_vcr.runtime.aws import Aws, ErrorKind, classify_error
from kinesis_vcr.runtime.errors import VcrError
from kinesis_vcr.runtime.prefetch import map_with_prefetch

_MAX_CONCURRENT_SHARDS = 16
_RESCAN_INTERVAL_SECONDS = 1.0
_MAX_PAGES_PER_SHARD = 25
_WATERMARK_TIMEOUT_MS = 180_000  # a running recorder writes one every 2 minutes


class ShardState(StrEnum):
    RECORDING = "recording"  # its recorder is alive, and records are not archived yet
    IDLE = "idle"  # its recorder is alive, and the archive has every record
    WAITING = "waiting"  # a parent must be finished first
    DEAD = "dead"  # its recorder has stopped renewing the lease, or writing watermarks
    UNOWNED = "unowned"
    ENDED = "ended"


@dataclass(frozen=True)
class ShardStatus:
    shard_id: str
    state: ShardState
    owner: str | None  # the worker ID in the shard's lease
    checkpoint: str | None  # a sequence number, or a word such as TRIM_HORIZON
    archived_through_ms: int | None  # every record that arrived before this time is stored
    lag_ms: int


@dataclass(frozen=True)
class RecorderStatus:
    checked_at_ms: int
    lease_table_name: str | None  # None for the direct engine
    has_lease_table: bool
    shards: list[ShardStatus]

    @property
    def lag_ms(self) -> int:
        return max((shard.lag_ms for shard in self.shards), default=0)

    def list_lagging_shard_ids(self, max_lag_ms: int) -> list[str]:
        return [shard.shard_id for shard in self.shards if shard.lag_ms > max_lag_ms]


def read_status(
    location: str | PathLike[str],
    stream: str,
    aws: Aws | None = None,
    *,
    engine: Literal["kcl", "direct"] = "kcl",
    application_name: str | None = None,
    lease_timeout_ms: int = 10_000,
) -> RecorderStatus:
    """Compare `stream`, a name or an ARN, with its archive at `location` and with the lease table `application_name`.

    An owner that does not renew a lease within `lease_timeout_ms` counts as dead, so the call can take that long.
    """
    identifier = StreamIdentifier.parse(stream)
    archive = open_archive(location, stream, aws)
    aws = identifier.apply_region(aws or Aws())
    session = aws.create_session()
    source = open_source_stream(aws, identifier, session)
    check_stream(archive, source.summary.arn, source.summary.created_at_ms)
    table_name, table_leases, live_shard_ids = None, None, set[str]()
    if engine == "kcl":
        table_name = application_name or get_default_table_name(identifier.name)
        table = LeaseTable(aws.create_client("dynamodb", session=session), table_name)
        table_leases, live_shard_ids = _observe_renewals(table, lease_timeout_ms)
    leases, metadata = table_leases or {}, archive.read_shard_metadata()
    if table_name and not metadata:
        _check_table_matches_archive(archive, table_name, leases)
    source.refresh_if_stale(_RESCAN_INTERVAL_SECONDS)
    shards = list(source.shards.values())
    unfinished_ids = find_unfinished_shard_ids(shards, leases, metadata)
    oldest_ms = max(source.summary.created_at_ms, source.get_horizon_ms())

    def read_shard_status(shard: Shard) -> ShardStatus:
        shard_metadata, lease = metadata.get(shard.id, ShardMetadata(shard.id)), leases.get(shard.id)
        owner, checkpoint = (lease.owner, format_checkpoint(lease.checkpoint)) if lease else (None, None)
        if shard.id not in unfinished_ids:
            end_ms = shard_metadata.end.timestamp_ms if shard_metadata.end else None
            return ShardStatus(shard.id, ShardState.ENDED, owner, checkpoint, end_ms, 0)
        archived = _read_archived_watermark(archive, shard_metadata, lease)
        through_ms = archived.timestamp_ms or None
        waiting_ms = _find_oldest_waiting_ms(source, shard.id, archived, oldest_ms)
        is_owned, is_alive = owner is not None, shard.id in live_shard_ids
        if engine == "direct":
            is_owned = shard_metadata.watermark is not None and shard_metadata.watermark.is_running
            is_alive = is_owned and _has_recent_watermark(archive, shard.id)
            checkpoint = archived.position.sequence_number if archived.position else None
        if not unfinished_ids.isdisjoint(shard.parents):
            state = ShardState.WAITING
        elif not is_owned:
            state = ShardState.UNOWNED
        elif not is_alive:
            state = ShardState.DEAD
        else:
            state = ShardState.IDLE if waiting_ms is None else ShardState.RECORDING
        lag_ms = compute_lag_ms(state, through_ms, waiting_ms, oldest_ms=oldest_ms, now_ms=source.clock.get_now_ms())
        return ShardStatus(shard.id, state, owner, checkpoint, through_ms, lag_ms)

    statuses = list(map_with_prefetch(read_shard_status, shards, _MAX_CONCURRENT_SHARDS))
    return RecorderStatus(source.clock.get_now_ms(), table_name, table_leases is not None, statuses)


def find_unfinished_shard_ids(
    shards: list[Shard], leases: Mapping[str, Lease], metadata: Mapping[str, ShardMetadata]
) -> set[str]:
    """Return the shards that a recorder has yet to read to their end."""
    unfinished_ids: set[str] = set()
    superseded_ids: set[str] = set()
    for shard in sorted(shards, key=lambda shard: shard.id, reverse=True):  # children first
        lease, shard_metadata = leases.get(shard.id), metadata.get(shard.id)
        # The daemon deletes a finished lease, and makes none for a shard that closed before its starting point.
        is_finished = lease.has_ended if lease else shard.id in superseded_ids
        if not is_finished and not (shard_metadata and shard_metadata.end):
            unfinished_ids.add(shard.id)
        if lease or shard_metadata or shard.id in superseded_ids:
            superseded_ids.update(shard.parents)
    return unfinished_ids


def compute_lag_ms(
    state: ShardState, archived_through_ms: int | None, oldest_waiting_ms: int | None, *, oldest_ms: int, now_ms: int
) -> int:
    """Return the age of the oldest waiting record. `oldest_ms` is the earliest arrival that the stream can hold."""
    if state in {ShardState.DEAD, ShardState.UNOWNED}:
        # Without a recorder the archive falls behind even on an idle shard.
        return max(now_ms - (archived_through_ms or oldest_waiting_ms or oldest_ms), 0)
    return max(now_ms - (oldest_waiting_ms or now_ms), 0)


def _has_recent_watermark(archive: Archive, shard_id: str) -> bool:
    stored = archive.store.get_object_info(archive.layout.get_metadata_prefix(shard_id) + WATERMARK)
    return stored is not None and archive.store.get_time_ms() - stored.modified_ms < _WATERMARK_TIMEOUT_MS


def _observe_renewals(table: LeaseTable, timeout_ms: int) -> tuple[dict[str, Lease] | None, set[str]]:
    """Return the leases, and the shards whose owner renewed within `timeout_ms`. A lease has a counter but no time."""
    deadline = time.monotonic() + timeout_ms / 1000
    first_counters: dict[str, int] = {}
    while True:
        leases = table.read_leases()
        owned = [lease for lease in (leases or {}).values() if lease.owner and not lease.has_ended]
        renewed = [
            lease for lease in owned if first_counters.setdefault(lease.shard_id, lease.counter) != lease.counter
        ]
        remaining_seconds = deadline - time.monotonic()
        if len(renewed) == len(owned) or remaining_seconds <= 0:
            # A lease that was just created has had no time to be renewed, but its owner may have renewed others.
            live_owners = {lease.owner for lease in renewed}
            return leases, {lease.shard_id for lease in owned if lease.owner in live_owners}
        time.sleep(min(remaining_seconds, _RESCAN_INTERVAL_SECONDS))


def _check_table_matches_archive(archive: Archive, table_name: str, leases: Mapping[str, Lease]) -> None:
    """Raise VcrError for a mistyped archive, which would otherwise look as current as the real one."""
    checkpoints = {lease.shard_id: lease.position for lease in leases.values() if lease.position}
    if checkpoints and not contains_any_checkpoint(archive, checkpoints, set()):
        raise VcrError(
            f"The lease table {table_name} has checkpoints, but their records are not in {archive}. "
            "Check --archive or --bucket, and --application-name."
        )


def _read_archived_watermark(archive: Archive, metadata: ShardMetadata, lease: Lease | None) -> ShardWatermark:
    """Return the furthest archived point of a shard. At another recorder's checkpoint its time is 0."""
    if watermark := find_archived_watermark(archive, metadata, list_newest_chunks(archive, metadata.shard_id)):
        return watermark
    if metadata.start:
        return ShardWatermark(timestamp_ms=0, position=metadata.start.after)
    return ShardWatermark(timestamp_ms=0, position=lease.position if lease else None)


def _find_oldest_waiting_ms(
    source: SourceStream, shard_id: str, archived: ShardWatermark, oldest_ms: int
) -> int | None:
    """Return the arrival time of the first record after `archived`, or None if there is none.

    If Kinesis throttles the reads or returns too many empty pages, return the earliest time that it could be.
    """
    position, earliest_ms = archived.position, archived.timestamp_ms or oldest_ms
    # Kinesis needs many empty pages to cross an idle period, so start at the watermark's time if it is later.
    if position and archived.timestamp_ms <= (archived.last_arrival_ms or 0):
        start = StartingPosition.from_sequence_number(position.sequence_number, inclusive=False)
    else:
        start = StartingPosition.from_timestamp(earliest_ms)
    try:
        for page in islice(source.reader.read_pages(shard_id, start), _MAX_PAGES_PER_SHARD):
            for record in page.records:
                if position is None or int(record.sequence_number) > position.sequence:
                    return record.arrival_time_ms
            if page.is_caught_up or page.is_shard_end:
                return None
            earliest_ms = max(earliest_ms, page.read_through_ms)
    except ShardReadError as error:
        if classify_error(error) is not ErrorKind.THROTTLING:
            raise
    return earliest_ms
