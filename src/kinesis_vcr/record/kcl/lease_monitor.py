"""Decide from the lease table which leases this worker takes, and whether it is healthy. This module does no I/O."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field

from kinesis_vcr.record.kcl.lease_table import Lease
from kinesis_vcr.record.shard_metrics import ShardMetrics, describe_stalls
from kinesis_vcr.runtime.formatting import format_count


@dataclass
class LeaseMonitor:
    """Times are seconds on this host's monotonic clock, so no other host's clock matters."""

    worker_id: str
    failover_seconds: float
    stall_seconds: float
    max_lease_count: int
    is_daemon_ready: bool = False  # and so renews the leases that have `worker_id`
    is_index_building: bool = False
    leases: Mapping[str, Lease] = field(default_factory=dict)
    _read_seconds: float = -math.inf
    _renewal_seconds: dict[tuple[str, int], float] = field(default_factory=dict)  # by shard ID and lease counter
    _ready_since_seconds: dict[str, float] = field(default_factory=dict)  # of own leases with no unfinished parent

    def update_leases(self, leases: Mapping[str, Lease], now_seconds: float) -> None:
        # After a period without a read, such as a DynamoDB outage, every owner gets the full time to renew again.
        known = self._renewal_seconds if now_seconds - self._read_seconds < self.failover_seconds else {}
        versions = [(lease.shard_id, lease.counter) for lease in leases.values()]
        self._renewal_seconds = {version: known.get(version, now_seconds) for version in versions}
        unfinished_ids = {lease.shard_id for lease in leases.values() if not lease.has_ended}
        self._ready_since_seconds = {
            shard_id: self._ready_since_seconds.get(shard_id, now_seconds)
            for shard_id in unfinished_ids
            if leases[shard_id].owner == self.worker_id and unfinished_ids.isdisjoint(leases[shard_id].parents)
        }
        self.leases, self._read_seconds = leases, now_seconds

    def list_claimable_leases(self, *, is_starting: bool = False) -> list[Lease]:
        """Return leases that nobody renews. Except at the start, the leader gets time to assign an unowned lease."""
        if not (is_starting or self.is_daemon_ready):
            return []
        unfinished = [lease for lease in self.leases.values() if not lease.has_ended]
        free = [lease for lease in unfinished if (is_starting and not lease.owner) or self._has_expired(lease)]
        held_count = sum(lease.owner == self.worker_id and not self._has_expired(lease) for lease in unfinished)
        return free[: max(self.max_lease_count - held_count, 0)]

    def describe_wait(self) -> str:
        """Return why this worker records no shard, given that it does not."""
        if self.is_index_building:
            return "waiting for DynamoDB to build the lease table's index"
        if not self.is_daemon_ready:
            return "waiting for the daemon to start, and to create any table or index that it lacks"
        if self._ready_since_seconds:
            return f"waiting for the daemon to start on {format_count(len(self._ready_since_seconds), 'lease')}"
        owners = sorted({lease.owner for lease in self.leases.values() if lease.owner and not lease.has_ended})
        if not owners:
            return "waiting for the daemon to assign leases"
        return (
            f"waiting for leases, which are held by {', '.join(owners[:5])}. This worker takes them "
            f"if they are not renewed for {self.failover_seconds:g} s, or to balance the load"
        )

    def get_last_progress_seconds(self, shards: Mapping[str, ShardMetrics]) -> dict[str, float]:
        """Return the time of the last batch, or else of the assignment, for each shard that this worker should read."""
        return self._ready_since_seconds | {shard_id: shard.last_batch_seconds for shard_id, shard in shards.items()}

    def list_problems(self, shards: Mapping[str, ShardMetrics], now_seconds: float) -> list[str]:
        """Return nothing while all of this worker's `shards` advance. A standby worker without leases is healthy."""
        if now_seconds - self._read_seconds > self.stall_seconds:
            return ["the lease table cannot be read"]
        if self.is_index_building:
            return []  # it can take longer than a supervisor waits, and a restart would not shorten it
        if not shards and (self._ready_since_seconds or not self.is_daemon_ready):
            return ["no shard has started yet"]
        return describe_stalls(self.get_last_progress_seconds(shards), now_seconds, self.stall_seconds)

    def _has_expired(self, lease: Lease) -> bool:
        return self._read_seconds - self._renewal_seconds[lease.shard_id, lease.counter] >= self.failover_seconds
