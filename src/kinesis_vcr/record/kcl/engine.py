"""`record --engine kcl`: check the settings, join the lease table, run the daemon, and stop with everything stored."""

import queue
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from threading import Event
from typing import Any

from kinesis_vcr.model.timestamps import format_time
from kinesis_vcr.record.kcl import lease_bootstrap, settings
from kinesis_vcr.record.kcl.credentials import serve_credentials
from kinesis_vcr.record.kcl.daemon import (
    CREDENTIALS_SOCKET_NAME,
    SHARD_SOCKET_NAME,
    DaemonProcess,
    find_java,
    start_daemon,
)
from kinesis_vcr.record.kcl.lease_monitor import LeaseMonitor
from kinesis_vcr.record.kcl.lease_table import LeaseTable
from kinesis_vcr.record.kcl.protocol import DaemonDisconnectedError
from kinesis_vcr.record.kcl.relay_server import ProcessorPool, accept_relays, start_thread
from kinesis_vcr.record.kcl.supervisor import Supervisor
from kinesis_vcr.record.kcl.worker_id import reserve_worker_id
from kinesis_vcr.record.metrics_server import start_metrics_server
from kinesis_vcr.record.options import RecorderOptions, open_recorder_context
from kinesis_vcr.record.shard_metrics import STALL_SECONDS
from kinesis_vcr.record.source_stream import open_own_stream
from kinesis_vcr.runtime.errors import VcrError
from kinesis_vcr.runtime.formatting import format_count
from kinesis_vcr.runtime.logs import get_logger
from kinesis_vcr.runtime.process_limits import raise_open_file_limit
from kinesis_vcr.runtime.retry import call_with_retry

_STOP_POLL_SECONDS = 0.05
_UNTIL_POLL_SECONDS = 0.5
_UNTIL_ARCHIVE_POLL_SECONDS = 2
_RESUME_ADVICE = "Nothing is lost: a restart resumes from the last checkpoints."


class _DaemonExitedError(Exception):
    """The daemon's process has ended."""


def prepare_kcl_engine(options: RecorderOptions, resources: ExitStack) -> KclEngine:
    """Make every check, and only then create the lease table. The process may be killed at any point in this call."""
    java = find_java()
    session = options.aws.create_session()
    context = open_recorder_context(options, open_own_stream(options.aws, options.stream, session))
    requested_start_ms = options.get_start_ms(context.source.clock.get_now_ms())
    ca_certificates = settings.read_ca_certificates(session)
    dynamodb = options.aws.create_client("dynamodb", session=session, read_timeout=10)
    table = LeaseTable(dynamodb, options.application_name)
    leases = table.read_leases()
    lease_bootstrap.check_leases(context.archive, table.name, leases or {})

    properties = settings.build_daemon_properties(options, session, context.source.kinesis, dynamodb)
    if "workerId" not in properties:
        properties["workerId"] = reserve_worker_id(table.name, resources)
    monitor = LeaseMonitor(
        properties["workerId"],
        failover_seconds=int(properties["failoverTimeMillis"]) / 1000,
        stall_seconds=STALL_SECONDS + int(properties["idleTimeBetweenReadsInMillis"]) / 1000,
        max_lease_count=int(properties.get("maxLeasesForWorker", sys.maxsize)),
    )
    supervisor = Supervisor(context, table, monitor, ProcessorPool(context))
    if options.metrics_address:
        start_metrics_server(
            options.metrics_address, supervisor.processors.get_shard_metrics, supervisor.list_health_problems
        )

    log = get_logger()
    log.info(
        "starting",
        stream=context.source.summary.arn,
        archive=str(context.archive),
        lease_table=table.name,
        worker_id=monitor.worker_id,
    )
    if leases is None or lease_bootstrap.is_table_unused(leases):
        checkpoints = lease_bootstrap.choose_initial_checkpoints(context, requested_start_ms)
        if leases is None:
            log.info("waiting for DynamoDB to create the lease table")
            is_protected = properties.get("leaseTableDeletionProtectionEnabled", "").lower() == "true"
            table.create_table(deletion_protection=is_protected)
        for shard, checkpoint in checkpoints.items():
            table.add_lease(shard, checkpoint)
        leases = table.read_leases() or {}
    elif options.is_start_given:
        log.warning("--from has no effect: the lease table says where each shard resumes")
    if (start_ms := lease_bootstrap.read_start_ms(context, leases)) is not None:
        settings.set_start_time(properties, start_ms)
    return KclEngine(supervisor, java, properties, session, ca_certificates, options.verbose)


@dataclass
class KclEngine:
    supervisor: Supervisor
    java: str
    properties: dict[str, str]
    session: Any
    ca_certificates: bytes | None
    verbose: bool
    # The main thread waits on this queue for a thread's error, or for None, which requests a clean stop.
    _events: queue.SimpleQueue[BaseException | None] = field(default_factory=queue.SimpleQueue)
    _is_until_reached: bool = False

    def run(self, stop: Event) -> bool:
        """Record until `stop` is set or `--until` is reached, and return whether it was. Any unclean end raises."""
        # A starting daemon begins at once on the leases that already have its worker ID.
        self.supervisor.update_leases(is_starting=True)
        with ExitStack() as resources:
            daemon = self._start_daemon(resources)
            start_thread(partial(self.supervisor.run, daemon), self._events.put)
            start_thread(partial(self._wait_for_stop, stop), self._events.put)
            if error := self._events.get():
                raise _translate_error(error, daemon)
            self._stop_daemon(daemon)
        self._release_leases()
        get_logger().info("stopped with everything stored")
        return self._is_until_reached

    def _start_daemon(self, resources: ExitStack) -> DaemonProcess:
        supervisor, on_error = self.supervisor, self._events.put
        raise_open_file_limit()  # each shard needs three file descriptors
        directory = Path(resources.enter_context(tempfile.TemporaryDirectory(prefix="kinesis-vcr-")))
        accept_relays(directory / SHARD_SOCKET_NAME, supervisor.processors.serve_shard, on_error)
        accept_relays(directory / CREDENTIALS_SOCKET_NAME, partial(serve_credentials, self.session), on_error)
        daemon = start_daemon(
            self.java,
            self.properties,
            directory,
            shard_count=min(supervisor.context.source.summary.open_shard_count, supervisor.monitor.max_lease_count),
            ca_certificates=self.ca_certificates,
            verbose=self.verbose,
        )
        resources.callback(daemon.kill)
        resources.callback(supervisor.stopping.set)

        def wait_for_exit() -> None:
            daemon.wait()
            raise _DaemonExitedError

        start_thread(partial(daemon.forward_log, verbose=self.verbose), on_error)
        start_thread(wait_for_exit, on_error)
        return daemon

    def _wait_for_stop(self, stop: Event) -> None:
        context = self.supervisor.context
        if context.until_ms is None:
            stop.wait()
        else:
            self._is_until_reached = self._wait_until_archived(context.until_ms, stop)
        self._events.put(None)

    def _wait_until_archived(self, until_ms: int, stop: Event) -> bool:
        """Wait until every open shard's watermark has passed `until_ms`. Return False if `stop` is set first."""
        context, archived_ids = self.supervisor.context, set[str]()

        def is_archived() -> bool:
            # A shard starts only after its parents have ended, so checking the open shards covers their ancestors.
            context.source.refresh()
            for shard in context.source.shards.values():
                if shard.is_open and shard.id not in archived_ids:
                    metadata = context.archive.read_shard_metadata(shard.id).get(shard.id)
                    if not (metadata and metadata.watermark and metadata.watermark.timestamp_ms >= until_ms):
                        return False
                    archived_ids.add(shard.id)
            return True

        while not stop.wait(_UNTIL_POLL_SECONDS):
            processors = self.supervisor.processors.list_active_processors()
            if context.source.clock.get_now_ms() < until_ms:
                continue
            if all(processor.recorder.has_reached_until for processor in processors):
                if call_with_retry(is_archived, timeout_seconds=context.outage_timeout_seconds):
                    get_logger().info("every shard is archived through --until", until=format_time(until_ms))
                    return True
                stop.wait(_UNTIL_ARCHIVE_POLL_SECONDS)  # another worker has a shard, or one has not started yet
        return False

    def _stop_daemon(self, daemon: DaemonProcess) -> None:
        """Wait for the processors, not for the daemon, which can spend another minute on leases that it rediscovers."""
        get_logger().info("stopping: storing what is buffered")
        self.supervisor.stopping.set()
        processors = self.supervisor.processors.stop_accepting()
        daemon.terminate()
        deadline = time.monotonic() + int(self.properties["shutdownGraceMillis"]) / 1000
        while time.monotonic() < deadline:
            if all(processor.is_finished or not processor.holds_lease for processor in processors):
                break
            with suppress(queue.Empty):
                error = self._events.get(timeout=_STOP_POLL_SECONDS)
                if isinstance(error, _DaemonExitedError | DaemonDisconnectedError):
                    break
                if error:
                    raise error
        daemon.kill()
        if unfinished_count := sum(bool(processor.shard_id) and not processor.is_finished for processor in processors):
            raise VcrError(
                f"Stopped before {format_count(unfinished_count, 'shard')} could store and checkpoint the last "
                f"records. {_RESUME_ADVICE}"
            )

    def _release_leases(self) -> None:
        table, worker_id = self.supervisor.table, self.supervisor.monitor.worker_id
        try:
            table.release_leadership(worker_id, self.properties.get("coordinatorStateTableName"))
            for lease in (table.read_leases() or {}).values():
                if lease.owner == worker_id and not lease.has_ended:
                    table.release_lease(lease)
        except VcrError as error:
            get_logger().warning("the leases are left to expire", cause=str(error))


def _translate_error(error: BaseException, daemon: DaemonProcess) -> BaseException:
    """Return the error to report for `error`, which may be only a symptom of the daemon's exit."""
    if not isinstance(error, _DaemonExitedError | DaemonDisconnectedError):
        return error
    exit_status = daemon.wait(timeout_seconds=1)  # its pipes close just before it exits
    if exit_status is None:
        return DaemonDisconnectedError()
    outcome = f"was killed by signal {-exit_status}" if exit_status < 0 else f"exited with status {exit_status}"
    return VcrError(f"The KCL daemon {outcome} unexpectedly. {daemon.describe_last_error()} {_RESUME_ADVICE}")
