"""What every benchmark shares: measuring a whole command, and printing a figure beside its bar.

with FakeAws(store=False) as aws:
    ours = measure(["kinesis-vcr", "play", "2h", "--json"], env=aws.build_child_environment() | settings)
    plain = measure([sys.executable, "-m", "benchmarks.plain_sender"], env=aws.build_child_environment())
print_heading("Replay, 1 KB records")
print_row("records per CPU second", count / ours.cpu_seconds, baseline=count / plain.cpu_seconds, at_least=3)
print_row("peak memory, MB", ours.peak_megabytes, at_most=500)
"""

import json
import os
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryFile
from threading import Event, Thread

import psutil

from tests.support.commands import find_executable

CACHE_DIRECTORY = Path("build/benchmarks").absolute()
ROUND_COUNT = 2  # of a command and its baseline in turn, since a shared machine's speed drifts

_SAMPLE_SECONDS = 0.05
_SAMPLES_PER_TREE_SCAN = 5
_ROW = "{:<52} {:>12} {:>12} {:>8}  {}"


@dataclass(frozen=True)
class Measurement:
    wall_seconds: float
    cpu_seconds: float
    peak_megabytes: float
    stdout: bytes

    def json(self):
        return json.loads(self.stdout)


def measure(command, *, env=None, stdout=None, status=0):
    """Run a command to its end. A bare name is looked for beside this Python; `stdout` may be a file or DEVNULL."""
    with TemporaryFile() as output, TemporaryFile() as errors:
        began = time.perf_counter()
        process = subprocess.Popen(
            [find_executable(command[0]), *map(str, command[1:])],
            env=env,
            stdin=subprocess.DEVNULL,
            stdout=output if stdout is None else stdout,
            stderr=errors,
        )
        with TreeMonitor(process.pid) as monitor:
            _, wait_status, usage = os.wait4(process.pid, 0)
            wall_seconds = time.perf_counter() - began
        process.returncode = os.waitstatus_to_exitcode(wait_status)
        output.seek(0)
        errors.seek(0)
        if process.returncode != status:
            raise SystemExit(f"{command} ended with status {process.returncode}:\n{errors.read().decode()}")
        # The kernel's total is exact, but leaves out descendants that nobody waited for.
        cpu_seconds = max(usage.ru_utime + usage.ru_stime, monitor.cpu_seconds)
        return Measurement(wall_seconds, cpu_seconds, monitor.peak_megabytes, output.read())


class TreeMonitor:
    """Samples a running process and its descendants, for commands that do not end by themselves.

    Memory is the sum of resident sizes, so pages that processes share count once for each. The kernel's own peak
    (ru_maxrss) is no use here: a child starts with that of the benchmark that forked it.
    """

    def __init__(self, pid):
        self.peak_megabytes = 0.0
        self._root = psutil.Process(pid)
        self._cpu_by_process = {}
        self._done = Event()
        self._thread = Thread(target=self._watch, daemon=True)

    def __enter__(self):
        self._thread.start()
        return self

    def __exit__(self, *exception):
        self._done.set()
        self._thread.join()

    @property
    def cpu_seconds(self):
        """CPU time so far, of processes that have ended too."""
        return sum(self._cpu_by_process.copy().values())

    def _watch(self):
        with suppress(psutil.NoSuchProcess):
            while not self._done.is_set():
                tree = [self._root, *self._root.children(recursive=True)]
                for _ in range(_SAMPLES_PER_TREE_SCAN):
                    self._sample(tree)
                    self._done.wait(_SAMPLE_SECONDS)

    def _sample(self, tree):
        resident = 0
        for process in tree:
            with suppress(psutil.NoSuchProcess):
                times = process.cpu_times()
                self._cpu_by_process[process] = times.user + times.system
                resident += process.memory_info().rss
        self.peak_megabytes = max(self.peak_megabytes, resident / 1e6)


def build_once(directory, write):
    """Call `write(directory)` unless an earlier run completed it, and return `directory`."""
    if not (directory / "done").exists():
        shutil.rmtree(directory, ignore_errors=True)
        write(directory)
        (directory / "done").touch()
    return directory


def select_benchmarks(*parts):
    """Return the functions that the command line names, or all. The function `measure_cpu` has the name `cpu`."""
    by_name = {part.__name__.removeprefix("measure_"): part for part in parts}
    if unknown := set(sys.argv[1:]) - by_name.keys():
        raise SystemExit(f"There is no part {unknown.pop()}. The parts are: {', '.join(by_name)}.")
    return [by_name[name] for name in sys.argv[1:] or by_name]


def print_heading(title):
    print("\n" + _ROW.format(title, "figure", "baseline", "ratio", "bar"), flush=True)


def print_row(name, figure, *, baseline=None, at_least=None, at_most=None):
    """Print a row and return whether it meets its bar, which applies to the ratio if there is a baseline."""
    compared_value, unit = (figure, "") if baseline is None else (figure / baseline, "x")
    met = (at_least is None or compared_value >= at_least) and (at_most is None or compared_value <= at_most)
    limits = {"at least": at_least, "at most": at_most}
    bar = ", ".join(f"{words} {limit:,g}{unit}" for words, limit in limits.items() if limit is not None)
    comparison = ("", "") if baseline is None else (_format_number(baseline), f"{compared_value:.2f}x")
    print(
        _ROW.format(name, _format_number(figure), *comparison, bar and f"{bar}: {'met' if met else 'MISSED'}"),
        flush=True,
    )
    return met


def _format_number(value):
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"
