"""Run the installed commands as a user would: as processes, in the test's environment.

result = run("kinesis-vcr", "estimate", "2h", "--json", env={"VCR_ARCHIVE": directory})  # must exit 0
result.json()["records"]
assert "No such stream" in run("khs", "-stream", "nope", status=1).stderr

with start("kinesis-vcr", "record") as recorder:  # stopped on the way out, if it still runs
    recorder.wait_for(lambda: "recording" in recorder.stderr)
    assert recorder.stop(signal.SIGTERM).returncode == 0
"""

import json
import os
import signal
import subprocess
import sysconfig
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil


def find_executable(name):
    """Return the path of a command that is installed beside this Python."""
    return str(Path(sysconfig.get_path("scripts"), name))


def wait_until(condition, timeout=60, interval=0.05):
    """Return the first true value of `condition()`."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"still not true after {timeout} s: {condition}"
        time.sleep(interval)
    return value


@dataclass
class CommandResult:
    returncode: int
    stdout: str
    stderr: str

    def json(self):
        return json.loads(self.stdout)

    def json_lines(self):
        return [json.loads(line) for line in self.stdout.split("\n") if line]


class CommandProcess:
    """A command in a process group of its own. `stdout` and `stderr` hold what it has written so far."""

    def __init__(self, command, *arguments, env=None, cwd=None, stdin=""):
        """A variable that `env` sets to None is removed."""
        self._directory = TemporaryDirectory()
        stdin_path, self._stdout, self._stderr = (Path(self._directory.name, name) for name in ("in", "out", "err"))
        stdin_path.write_bytes(stdin.encode() if isinstance(stdin, str) else stdin)
        variables = {name: str(value) for name, value in {**os.environ, **(env or {})}.items() if value is not None}
        with stdin_path.open("rb") as source, self._stdout.open("wb") as out, self._stderr.open("wb") as err:
            self.process = subprocess.Popen(
                [find_executable(command), *map(str, arguments)],
                stdin=source,
                stdout=out,
                stderr=err,
                env=variables,
                cwd=cwd,
                start_new_session=True,
            )

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        if failure:
            print(self.stderr)
        if self.process.poll() is None:
            self.kill()
        self._directory.cleanup()

    @property
    def stdout(self):
        return self._stdout.read_bytes().decode(errors="replace")

    @property
    def stderr(self):
        return self._stderr.read_bytes().decode(errors="replace")

    def wait_for(self, condition, timeout=120):
        """Like `wait_until`, but fail at once if the command ends first."""

        def check_condition():
            ended = self.process.poll() is not None
            value = condition()
            assert value or not ended, f"ended with status {self.process.returncode}"
            return value

        return wait_until(check_condition, timeout)

    def wait(self, timeout=120):
        return CommandResult(self.process.wait(timeout), self.stdout, self.stderr)

    def stop(self, signal_number=signal.SIGTERM, timeout=120):
        """Signal the command alone, and wait for it."""
        self.process.send_signal(signal_number)
        return self.wait(timeout)

    def press_ctrl_c(self, timeout=120):
        """Signal the whole process group, as a terminal does, and wait for the command."""
        os.killpg(self.process.pid, signal.SIGINT)
        return self.wait(timeout)

    def kill(self):
        """Kill the command and all its descendants, as a power cut would."""
        root = psutil.Process(self.process.pid)
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        return self.wait()


start = CommandProcess


def run(command, *arguments, status=0, timeout=120, **options):
    """Run to the end, and check that there is no traceback and that the exit status is `status` (None: any)."""
    with CommandProcess(command, *arguments, **options) as running:
        result = running.wait(timeout)
        assert status in (None, result.returncode), f"exit status {result.returncode}, not {status}:\n{result.stderr}"
        assert "Traceback (most recent call last)" not in result.stderr
    return result
