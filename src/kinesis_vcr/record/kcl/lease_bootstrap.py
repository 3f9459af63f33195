"""Join a lease table: refuse one that belongs to another archive, and decide which leases to add and where they start.

A lease holds no start time, and the daemon's LATEST moves forward at every restart. `--from latest` therefore becomes
a time, which is stored in the archive before any lease exists, and every start reads it from there.
"""

from collections.abc import Mapping

from kinesis_vcr.archive.archive import Archive
from kinesis_vcr.archive.identity_checks import contains_any_checkpoint
from kinesis_vcr.archive.resume import find_resume_position
from kinesis_vcr.kinesis.shards import Shard
from kinesis_vcr.model.position import Position
from kinesis_vcr.record.kcl.lease_table import Lease, SentinelCheckpoint
from kinesis_vcr.record.retrying_writer import RecorderContext
from kinesis_vcr.record.start import resolve_start_ms, write_start_documents
from kinesis_vcr.runtime.errors import VcrError


def check_leases(archive: Archive, table_name: str, leases: Mapping[str, Lease]) -> None:
    """Raise VcrError if `leases` have checkpoints and none of them is in `archive`."""
    checkpoints = {lease.shard_id: lease.position for lease in leases.values() if lease.position}
    ended_ids = {lease.shard_id for lease in leases.values() if lease.has_ended}
    if (checkpoints or ended_ids) and not contains_any_checkpoint(archive, checkpoints, ended_ids):
        raise VcrError(
            f"The lease table {table_name} belongs to another archive: none of its checkpoints is in {archive}, and "
            "recording here would take records away from that one. Give this archive a lease table of its own "
            "with --application-name, or correct --archive."
        )


def is_table_unused(leases: Mapping[str, Lease]) -> bool:
    """Return whether no lease was ever taken, as after a recorder died while it added the first leases."""
    return all(lease.counter == 0 and not lease.position and not lease.has_ended for lease in leases.values())


def list_shards_without_lease(shards: Mapping[str, Shard], leases: Mapping[str, Lease]) -> list[Shard]:
    """Return the listed `shards` that need a lease which the daemon will not create.

    The daemon creates a lease when it reads the end of a parent. It cannot do that for a parent that has expired, and
    its audit takes five minutes to find the hole.
    """
    # The daemon deletes a finished lease, and none is made for a shard that closed before the start of the recording.
    # `shards` can be older than `leases`, and so lack a child that already has a lease.
    superseded_ids = {parent_id for lease in leases.values() for parent_id in lease.parents}
    for shard_id in sorted(shards, reverse=True):  # children first
        if shard_id in leases or shard_id in superseded_ids:
            superseded_ids.update(shards[shard_id].parents)

    def is_finished(shard_id: str) -> bool:
        return leases[shard_id].has_ended if shard_id in leases else shard_id in superseded_ids

    return [
        shard
        for shard in shards.values()
        if shard.id not in leases
        and shard.id not in superseded_ids
        and all(is_finished(parent_id) for parent_id in shard.parents if parent_id in shards)
    ]


def choose_initial_checkpoints(
    context: RecorderContext, requested_start_ms: int | None
) -> dict[Shard, Position | SentinelCheckpoint]:
    """Return the leases of a new table. It continues an archive that has records, which either engine wrote."""
    source, archive = context.source, context.archive
    start_ms = resolve_start_ms(context, requested_start_ms)
    metadata = archive.read_shard_metadata()
    recorded_shards = [shard for shard in source.shards.values() if shard.id in metadata]
    superseded_ids = {parent_id for shard in recorded_shards for parent_id in shard.parents}

    def find_checkpoint(shard: Shard) -> Position | SentinelCheckpoint:
        if metadata[shard.id].end:
            return SentinelCheckpoint.SHARD_END
        if position := find_resume_position(archive, shard.id):
            return position
        start = metadata[shard.id].start
        if start and not start.recorded_parents and (start.began_at_ms or 0) > source.get_earliest_start_ms():
            return SentinelCheckpoint.AT_TIMESTAMP
        return SentinelCheckpoint.TRIM_HORIZON

    checkpoints = dict(zip(recorded_shards, archive.map_concurrently(find_checkpoint, recorded_shards), strict=True))
    unread = {SentinelCheckpoint.TRIM_HORIZON, SentinelCheckpoint.AT_TIMESTAMP}
    if unread.issuperset(checkpoints.values()):
        checkpoint = SentinelCheckpoint.TRIM_HORIZON if start_ms is None else SentinelCheckpoint.AT_TIMESTAMP
        return dict.fromkeys(write_start_documents(context, start_ms), checkpoint)
    # As the daemon does, keep an ended shard's lease only until a child has started.
    return {
        shard: checkpoint
        for shard, checkpoint in checkpoints.items()
        if checkpoint is not SentinelCheckpoint.SHARD_END or shard.id not in superseded_ids
    }


def read_start_ms(context: RecorderContext, leases: Mapping[str, Lease]) -> int | None:
    """Return the time for the leases that are still at AT_TIMESTAMP, or None if there are none."""
    shard_ids = [lease.shard_id for lease in leases.values() if lease.checkpoint is SentinelCheckpoint.AT_TIMESTAMP]
    if not shard_ids:
        return None
    metadata = context.archive.read_shard_metadata()
    began_times_ms = [metadata[shard_id].began_at_ms if shard_id in metadata else None for shard_id in shard_ids]
    return min(began_ms or context.source.summary.created_at_ms for began_ms in began_times_ms)
