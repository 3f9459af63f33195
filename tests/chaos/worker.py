"""A recorder under a supervisor that restarts it as systemd would, and checks how each run ends."""

import json
import os
import signal
import subprocess
import threading
import time
from contextlib import suppress

import psutil

from tests.support.commands import find_executable

_CLEANUP_TIMEOUT_SECONDS = 60
_STOP_TIMEOUT_SECONDS = 180


def _is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


class RecorderRun:
    """One run of `record`: the Python process and, with the KCL engine, its JVM and the JVM's relays."""

    def __init__(self, arguments, environment, log_path):
        self.log_path = log_path
        with log_path.open("wb") as log:
            command = [find_executable("kinesis-vcr"), "record", *map(str, arguments)]
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment, start_new_session=True
            )
        self.python = psutil.Process(self.process.pid)
        self.active_fault = None
        self.is_stop_requested = self.has_ended = False
        self._known_processes = {self.python}

    @property
    def is_intact(self):
        return self.active_fault is None and self.process.returncode is None

    def read_log(self):
        return self.log_path.read_text(errors="replace")

    def read_worker_id(self):
        line = next(line for line in self.read_log().splitlines() if '"worker_id"' in line)
        return json.loads(line)["worker_id"]

    def measure_resident_bytes(self):
        with suppress(psutil.NoSuchProcess):
            return self.python.memory_info().rss
        return 0

    def list_processes(self):
        """Return the run's live processes, including orphans that an earlier call saw."""
        with suppress(psutil.NoSuchProcess):
            self._known_processes = self._known_processes | {*self.python.children(recursive=True)}
        return [process for process in self._known_processes if _is_alive(process)]

    def find_processes(self, role):
        if role == "python":
            return [self.python]
        jvms = [child for child in self.python.children() if "-cp" in child.cmdline() and child.name() == "java"]
        if role == "jvm":
            return jvms
        return [child for jvm in jvms for child in jvm.children() if child.cmdline()[-1:] == ["kinesis-vcr-relay"]]

    def signal_all(self, signal_number):
        for process in self.list_processes():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal_number)

    def request_stop(self):
        self.is_stop_requested = True
        self.process.send_signal(signal.SIGTERM)

    def wait(self):
        """Wait for the run to end, and return a message for each way in which its end was wrong."""
        while self.process.poll() is None:
            self.list_processes()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(2)
        deadline = time.monotonic() + _CLEANUP_TIMEOUT_SECONDS
        while (orphans := [*filter(_is_alive, self._known_processes)]) and time.monotonic() < deadline:
            time.sleep(0.05)
        violations = [f"left {process} running" for process in orphans]
        self.signal_all(signal.SIGKILL)
        if self.process.returncode == 0 and not self.is_stop_requested:
            violations.append("exited 0 without a stop request")
        if "Traceback (most recent call last)" in self.read_log():
            violations.append("printed a traceback")
        self.has_ended = True
        return [f"{self.log_path} {violation}" for violation in violations]


class Worker:
    def __init__(self, name, log_directory, engine):
        self.runs, self.violations = [], []
        self._name, self._log_directory, self._engine = name, log_directory, engine
        self._should_restart, self._lock = True, threading.Lock()

    @property
    def current_run(self):
        return self.runs[-1]

    def is_running(self):
        """Return whether its engine has started, and no fault or stop request is ending it."""
        run = self.current_run
        if not run.is_intact or run.is_stop_requested:
            return False
        with suppress(psutil.NoSuchProcess):
            return bool(run.find_processes("jvm")) if self._engine == "kcl" else '"recording"' in run.read_log()
        return False

    def start(self, arguments, variables):
        def start_run():
            log_path = self._log_directory / f"{self._name}-{len(self.runs):03}.log"
            self.runs.append(RecorderRun(arguments, os.environ | variables, log_path))

        def supervise_runs():
            while True:
                self.violations += self.current_run.wait()
                with self._lock:
                    if not self._should_restart:
                        return
                    start_run()

        start_run()
        self._supervisor = threading.Thread(target=supervise_runs, daemon=True)
        self._supervisor.start()

    def stop(self):
        """Request a clean stop with no restart."""
        with self._lock:
            self._should_restart = False
        self.current_run.request_stop()

    def join(self):
        self._supervisor.join(_STOP_TIMEOUT_SECONDS)
        assert not self._supervisor.is_alive(), f"{self.current_run.log_path} did not stop"
        # Only the last stop must exit 0: during faults a stop may fail to checkpoint, and must then exit 1.
        if exit_status := self.current_run.process.returncode:
            self.violations.append(f"{self.current_run.log_path} exited {exit_status} after a stop request")

    def kill(self):
        with self._lock:
            self._should_restart = False
        self.current_run.signal_all(signal.SIGKILL)
