"""Supervise a running daemon: repair the lease table, and fail when only a restart or the user can restore progress."""

import time
from dataclasses import dataclass, field
from threading import Event

from kinesis_vcr.record.kcl.daemon import DaemonProcess
from kinesis_vcr.record.kcl.lease_bootstrap import list_shards_without_lease
from kinesis_vcr.record.kcl.lease_monitor import LeaseMonitor
from kinesis_vcr.record.kcl.lease_table import LeaseTable, SentinelCheckpoint
from kinesis_vcr.record.kcl.relay_server import ProcessorPool
from kinesis_vcr.record.retrying_writer import RecorderContext
from kinesis_vcr.runtime.allocator import trim_heap
from kinesis_vcr.runtime.aws import is_retryable_error
from kinesis_vcr.runtime.errors import VcrError
from kinesis_vcr.runtime.formatting import format_count
from kinesis_vcr.runtime.logs import get_logger

_POLLS_PER_FAILOVER = 5
_IDLE_BUFFER_BYTES = 1_000_000
_WAIT_LOG_INTERVAL_SECONDS = 30
_SHARD_REFRESH_INTERVAL_SECONDS = 60
_PROBE_INTERVAL_SECONDS = 15
MAX_UNHEALTHY_SECONDS = 180  # in addition to the failover time


@dataclass
class Supervisor:
    context: RecorderContext
    table: LeaseTable
    monitor: LeaseMonitor
    processors: ProcessorPool
    stopping: Event = field(default_factory=Event)
    _unhealthy_since_seconds: float = field(default_factory=time.monotonic)
    _probe_seconds: float = 0
    _logged_wait: tuple[str, float] = ("", 0)  # the message and its time

    def list_health_problems(self) -> list[str]:
        if self.stopping.is_set():
            return []
        return self.monitor.list_problems(self.processors.get_shard_metrics(), time.monotonic())

    def update_leases(self, *, is_starting: bool = False) -> None:
        """Read the lease table, add the leases that it lacks, and claim those that nobody renews."""
        source, log = self.context.source, get_logger()
        source.refresh_if_stale(_SHARD_REFRESH_INTERVAL_SECONDS)
        shards = source.shards
        leases = self.table.read_leases()
        if leases is None:
            raise VcrError(f"The lease table {self.table.name} was deleted. A restart resumes from the archive.")
        if unleased_shards := list_shards_without_lease(shards, leases):
            for shard in unleased_shards:
                self.table.add_lease(shard, SentinelCheckpoint.TRIM_HORIZON)
            log.info(f"added {format_count(len(unleased_shards), 'missing lease')}")
            leases = self.table.read_leases() or {}
        self.monitor.update_leases(leases, time.monotonic())
        claimed_count = 0
        for lease in self.monitor.list_claimable_leases(is_starting=is_starting):
            if not self.stopping.is_set() and self.table.claim_lease(lease, self.monitor.worker_id):
                claimed_count += 1
        if claimed_count and not is_starting:
            log.info(f"took over {format_count(claimed_count, 'lease')} that nobody renewed")

    def run(self, daemon: DaemonProcess) -> None:
        """Supervise until `stopping` is set. Raise VcrError when the recorder must exit."""
        self._unhealthy_since_seconds = time.monotonic()
        while not self.stopping.is_set():
            self.monitor.is_daemon_ready = daemon.is_ready
            try:
                self.update_leases()
                self.monitor.is_index_building = not daemon.is_ready and self.table.is_building_index()
                self._probe_stalled_shard()
            except VcrError as error:
                if is_retryable_error(error):
                    self._unhealthy_since_seconds = time.monotonic()  # an outage is waited out
                elif self.list_health_problems():
                    raise
                get_logger().warning(str(error))
            self._check_progress(daemon)
            self._log_wait()
            if self.context.budget.used_bytes < _IDLE_BUFFER_BYTES:
                trim_heap()
            self.stopping.wait(self.monitor.failover_seconds / _POLLS_PER_FAILOVER)

    def _probe_stalled_shard(self) -> None:
        """Read the most stalled shard directly. The daemon retries every error, so only this shows the error's kind."""
        if time.monotonic() - max(self._unhealthy_since_seconds, self._probe_seconds) < _PROBE_INTERVAL_SECONDS:
            return
        self._probe_seconds = time.monotonic()
        if progress_seconds := self.monitor.get_last_progress_seconds(self.processors.get_shard_metrics()):
            self.context.source.read_first_pages(min(progress_seconds, key=progress_seconds.__getitem__), 1)

    def _check_progress(self, daemon: DaemonProcess) -> None:
        problems = self.list_health_problems()
        if not problems or any(shard.is_storing for shard in self.processors.get_shard_metrics().values()):
            self._unhealthy_since_seconds = time.monotonic()
        elif time.monotonic() - self._unhealthy_since_seconds > MAX_UNHEALTHY_SECONDS + self.monitor.failover_seconds:
            raise VcrError(
                f"The KCL daemon is stuck although AWS responds: {problems[0]}. {daemon.describe_last_error()} "
                "A restart resumes from the last checkpoints."
            )

    def _log_wait(self) -> None:
        if self.processors.get_shard_metrics() or self.stopping.is_set():
            return
        message, (logged_message, logged_seconds) = self.monitor.describe_wait(), self._logged_wait
        if message != logged_message or time.monotonic() - logged_seconds >= _WAIT_LOG_INTERVAL_SECONDS:
            get_logger().info(message)
            self._logged_wait = message, time.monotonic()
