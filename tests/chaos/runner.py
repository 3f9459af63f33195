"""Execute a plan of faults against two recorders of a stream with traffic."""

import math
import signal
import subprocess
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from functools import partial
from random import Random

import psutil

from kinesis_vcr.model.timestamps import DAY_MS
from kinesis_vcr.record.kcl.lease_table import LeaseTable, get_default_table_name
from kinesis_vcr.record.kcl.properties import QUICK_PROPERTIES_PATH
from tests.chaos.fault_injection import Breakpoint, FaultInjector, FaultPeriod
from tests.chaos.plan import RESHARD_WRITES, Freeze, Kill, Outage, Reshard, ServiceFault
from tests.chaos.traffic import TrafficGenerator
from tests.chaos.worker import Worker
from tests.support import commands
from tests.support.backdated_aws import BackdatedAws
from tests.support.proxy import Proxy

STREAM, BUCKET = "orders", "archive"
SOURCE_FLAGS = ["--source-stream", STREAM, "--bucket", BUCKET]

_TIMEOUT_SECONDS = 300
_TRIGGER_INTERVAL_SECONDS = 30
_COMPACTION_INTERVAL_SECONDS = 20
_CHUNK_BYTES = 256_000
_MEMORY_NOISE_BYTES = 64_000_000  # a process that has just trimmed its heap, or taken leases, grows by up to this


class ChaosRunner:
    def __init__(self, scenario, seed, log_directory):
        self.workers = [Worker(name, log_directory, scenario.engine) for name in ("a", "b")]
        self.fault_counts = Counter()
        self.compaction_count = 0
        self._scenario, self._seed, self._random = scenario, seed, Random(seed)
        progress_write = "checkpoint" if scenario.engine == "kcl" else scenario.record_writes[0]
        self._injector = FaultInjector(seed, progress_write, is_holding_markers=bool(scenario.backlog_writes))
        self._start_seconds = time.monotonic()
        self._has_exited = False
        self._compaction_stopped = threading.Event()

    def __enter__(self):
        scenario = self._scenario
        flags = [*SOURCE_FLAGS, "--engine", scenario.engine, "--format", scenario.archive_format]
        flags += ["--buffer-time", 700, "--buffer-size", _CHUNK_BYTES]
        if scenario.engine == "kcl":
            flags += ["--properties", QUICK_PROPERTIES_PATH]
        proxied_services = ["S3", "DYNAMODB" if scenario.engine == "kcl" else "KINESIS"]
        with ExitStack() as resources:
            self._aws = resources.enter_context(BackdatedAws(lag_ms=DAY_MS))
            self._lease_table = LeaseTable(self._aws.create_client("dynamodb"), get_default_table_name(STREAM))
            self._executor = resources.enter_context(ThreadPoolExecutor(16))
            self._create_stream_with_backlog()
            self._background_tasks = [self._executor.submit(self.traffic.run)]
            resources.callback(self.traffic.stop)
            for worker in self.workers:
                proxy = resources.enter_context(Proxy(self._aws.endpoint, partial(self._injector.intercept, worker)))
                endpoints = {f"AWS_ENDPOINT_URL_{service}": proxy.endpoint for service in proxied_services}
                worker.start(flags, self._aws.environment | endpoints)
                resources.callback(worker.kill)
            if scenario.with_compaction:
                self._background_tasks.append(self._executor.submit(self._compact_repeatedly))
                resources.callback(self._compaction_stopped.set)
            self._resources = resources.pop_all()
        return self

    def __exit__(self, *exception):
        self._has_exited = True
        self._resources.close()

    def run_command(self, *arguments):
        return commands.run("kinesis-vcr", *arguments, *SOURCE_FLAGS, env=self._aws.environment, timeout=600)

    def execute_plan(self, plan):
        concurrent_tasks = []
        for step in plan:
            self._injector.is_holding_markers = getattr(step.fault, "write", None) == "marker"
            concurrent_tasks.append(self._executor.submit(self._inject_faults, step.concurrent_faults))
            self._inject_faults([step.fault])
            # While markers are held, a concurrent fault may be waiting for a call that cannot come.
            while concurrent_tasks and not self._injector.is_holding_markers:
                concurrent_tasks.pop().result()

    def drain_and_stop(self):
        """Stop the traffic, wait until the recorders have caught up, and stop them. Return the last `status`."""
        self.traffic.stop()
        self._compaction_stopped.set()
        for task in self._background_tasks:
            task.result()
        self._wait_for_both_workers()

        def read_status_if_idle():
            status = self.run_command("status", "--engine", self._scenario.engine, "--json").json()
            return status if {shard["state"] for shard in status["shards"]} <= {"idle", "ended"} else None

        status = self._wait_until(read_status_if_idle)
        for worker in self.workers:
            worker.stop()
        for worker in self.workers:
            worker.join()
        return status

    def log(self, message):
        print(f"{time.monotonic() - self._start_seconds:6.0f} s  {message}", flush=True)

    def _create_stream_with_backlog(self):
        """Yesterday's records are stored under today's date, and only such chunks need a marker."""
        kinesis = self._aws.create_client("kinesis")
        self._aws.create_client("s3").create_bucket(Bucket=BUCKET)
        kinesis.create_stream(StreamName=STREAM, ShardCount=4)
        kinesis.increase_stream_retention_period(StreamName=STREAM, RetentionPeriodHours=72)
        self.traffic = TrafficGenerator(kinesis, STREAM, self._seed)
        for _ in range(20):
            self.traffic.put_records(20, large_count=10)
        self._aws.reset_clock()

    def _compact_repeatedly(self):
        """Compact beside the recorders. Every second run is killed at a random time if it lasts that long."""
        random = Random(self._seed)
        while not self._compaction_stopped.wait(_COMPACTION_INTERVAL_SECONDS):
            if not self._injector.progress:
                continue
            timeout_seconds = random.uniform(1, 8) if self.compaction_count % 2 else _TIMEOUT_SECONDS
            arguments = ["compact", "--min-age", "5s", *SOURCE_FLAGS]
            with commands.start("kinesis-vcr", *arguments, env=self._aws.environment) as compaction:
                try:
                    result = compaction.wait(timeout_seconds)
                except subprocess.TimeoutExpired:
                    self.log(f"killed compact after {timeout_seconds:.1f} s")
                else:
                    assert result.returncode == 0, result.stdout + result.stderr
            self.compaction_count += 1

    def _inject_faults(self, faults):
        injectors = {
            Kill: self._kill_process,
            Freeze: self._freeze_worker,
            Outage: self._inject_outage,
            Reshard: self._reshard_stream,
            ServiceFault: self._inject_service_fault,
        }
        for fault in faults:
            injectors[type(fault)](fault)

    def _count_fault(self, kind, detail):
        self.fault_counts[kind] += 1
        self.log(f"{self.fault_counts.total():3}  {kind}: {detail}")

    def _kill_process(self, fault):
        killed_runs = []

        def kill_target(worker):
            run = worker.current_run
            with suppress(psutil.NoSuchProcess, IndexError):  # the run was ending anyway, so the breakpoint is reset
                target = self._random.choice(run.find_processes(fault.role))
                run.active_fault = fault
                run.list_processes()  # remembers the descendants before they become orphans
                target.kill()
                killed_runs.append(run)

        trigger = None
        if fault.write in RESHARD_WRITES:
            trigger = partial(self._reshard_stream, Reshard(None))
        elif fault.write == "watermark":
            trigger = self._stop_one_worker
        while not killed_runs:
            self._wait_for_breakpoint(Breakpoint(fault.write, fault.moment, kill_target), trigger)
        (run,) = killed_runs
        self._count_fault(f"kill {fault.role}", f"{fault.moment} {fault.write}, {run.log_path.name}")
        if fault.write == "marker" and fault.role == "relay":
            run.active_fault = None  # the daemon notices a dead relay at its next batch, which held markers delay
            return
        # The relay of a shard that has just ended is not needed, so the run may continue.
        deadline = time.monotonic() + (30 if fault.role == "relay" else math.inf)
        self._wait_until(lambda: run.has_ended or time.monotonic() > deadline)
        if not run.has_ended:
            run.active_fault = None
            self.log(f"{run.log_path.name} continued")
        if fault.write != "marker":
            self._wait_for_progress()

    def _freeze_worker(self, fault):
        descriptions = []

        def freeze_until_takeover(worker):
            run, start_seconds = worker.current_run, time.monotonic()
            run.active_fault = fault
            run.signal_all(signal.SIGSTOP)
            try:
                shard_ids = self._list_unfinished_shard_ids(run)

                def is_taken_over():
                    advanced_ids = {
                        write.shard_id
                        for write in self._injector.progress
                        if write.time_seconds > start_seconds and write.worker is not worker
                    }
                    return shard_ids & advanced_ids or shard_ids.isdisjoint(self._list_unfinished_shard_ids())

                self._wait_until(is_taken_over, interval_seconds=0.5)
                if shard_ids:
                    descriptions.append(f"{run.log_path.name} for {time.monotonic() - start_seconds:.0f} s")
            finally:
                run.signal_all(signal.SIGCONT)
                run.active_fault = None
            return True

        while not descriptions:
            self._wait_for_breakpoint(Breakpoint(fault.write, "before", freeze_until_takeover))
        self._count_fault("freeze", f"before {fault.write}, {descriptions[0]}")

    def _inject_outage(self, fault):
        self._wait_for_both_workers()
        self._wait_for_progress()
        initial_bytes = {worker.current_run: worker.current_run.measure_resident_bytes() for worker in self.workers}
        period = self._start_fault_period(FaultPeriod("s3-outage", fault.seconds))
        initial_sent_bytes = self.traffic.sent_bytes
        self.traffic.is_heavy = True
        self._wait_until(lambda: period.has_ended)
        self.traffic.is_heavy = False
        # A worker that was frozen may only now find that it lost a lease at a shard's end, and must exit for that.
        runs = [run for run in initial_bytes if "was lost at the shard's end" not in run.read_log()]
        for run in runs:
            assert run.python.is_running(), f"{run.log_path} exited during the outage: {run.read_log()[-2000:]}"
        growth_bytes = sum(run.measure_resident_bytes() - initial_bytes[run] for run in runs)
        sent_bytes = self.traffic.sent_bytes - initial_sent_bytes
        detail = f"{fault.seconds} s; {sent_bytes / 1e6:.0f} MB arrived, memory grew by {growth_bytes / 1e6:.0f} MB"
        self._count_fault(period.kind, detail)
        if sent_bytes > _MEMORY_NOISE_BYTES:
            assert growth_bytes < _MEMORY_NOISE_BYTES, detail
        self._wait_for_progress()

    def _inject_service_fault(self, fault):
        period = self._start_fault_period(FaultPeriod(fault.kind, fault.seconds))
        self._count_fault(fault.kind, f"{fault.seconds:.1f} s")
        self._wait_until(lambda: period.has_ended)

    def _reshard_stream(self, fault):
        kind = self.traffic.reshard(fault.kind)
        self._count_fault(kind, f"{sum(shard.is_open for shard in self.traffic.list_shards())} open shards")

    def _stop_one_worker(self):
        """A clean stop writes watermarks."""
        worker = self._wait_for_progress()
        if worker.is_running():
            worker.current_run.request_stop()

    def _start_fault_period(self, period):
        active_periods = [other for other in self._injector.fault_periods if not other.has_ended]
        self._injector.fault_periods = [*active_periods, period]
        self._wait_until(lambda: period.start_seconds)
        return period

    def _wait_for_breakpoint(self, write_breakpoint, trigger=None):
        """Set `write_breakpoint`, and call `trigger` periodically to cause its write."""
        self._injector.breakpoint = write_breakpoint
        next_trigger_seconds = 0

        def is_done():
            nonlocal next_trigger_seconds
            if trigger and self._injector.breakpoint and time.monotonic() > next_trigger_seconds:
                trigger()
                next_trigger_seconds = time.monotonic() + _TRIGGER_INTERVAL_SECONDS
            return write_breakpoint.done.is_set()

        self._wait_until(is_done)

    def _wait_for_both_workers(self):
        self._wait_until(lambda: all(worker.is_running() for worker in self.workers), interval_seconds=0.5)

    def _wait_for_progress(self):
        """Wait until a worker stores more records, and return that worker."""
        known_count = len(self._injector.progress)
        return self._wait_until(lambda: self._injector.progress[known_count:])[-1].worker

    def _wait_until(self, condition, interval_seconds=0.05):
        def check_condition():
            assert not self._has_exited, "the runner has exited"
            return condition()

        return commands.wait_until(check_condition, _TIMEOUT_SECONDS, interval_seconds)

    def _list_unfinished_shard_ids(self, run=None):
        """Return the unfinished shards that `run` reads, or all of them."""
        if self._scenario.engine == "direct":
            return {shard.id for shard in self.traffic.list_shards()}
        leases = [lease for lease in self._lease_table.read_leases().values() if not lease.has_ended]
        return {lease.shard_id for lease in leases if run is None or lease.owner == run.read_worker_id()}
