"""Run the KCL MultiLangDaemon as a child process that cannot outlive this one."""

import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from zipfile import is_zipfile

import amazon_kclpy
import javaproperties

from kinesis_vcr.record.kcl import relay
from kinesis_vcr.record.kcl.properties import PROPERTIES_DIRECTORY
from kinesis_vcr.record.kcl.settings import build_proxy_environment, is_aws_endpoint
from kinesis_vcr.runtime.errors import VcrError
from kinesis_vcr.runtime.logs import get_logger

JAR_DIRECTORY = Path(amazon_kclpy.__file__).parent / "jars"
CLASS_PATH = f"{PROPERTIES_DIRECTORY / 'recorder-daemon.jar'}:{JAR_DIRECTORY}/*"
MAIN_CLASS = "software.amazon.kinesis.multilang.config.RecorderDaemon"
SHARD_SOCKET_NAME = "shards.sock"
CREDENTIALS_SOCKET_NAME = "credentials.sock"

# A shard that is catching up holds up to 18 MiB of prefetched records, and several copies of one 10 MiB batch.
_BASE_HEAP_MB = 640
_HEAP_MB_PER_SHARD = 64
_MIN_JAVA_VERSION = 25
_JAVA_ADVICE = f"Install it with `sudo apt-get install openjdk-{_MIN_JAVA_VERSION}-jre-headless`, or set JAVA_HOME."

# A subshell blocks on a pipe that closes however this process ends. It then deletes the working directory ($0) and
# kills the JVM's process group.
_WATCHDOG_SCRIPT = """
exec 3<&0 </dev/null
(trap '' HUP INT TERM; read -r _ <&3; rm -rf "$0"; kill -s KILL 0) >/dev/null 2>&1 &
exec "$@" 3<&-
"""

_LOG_LINE = re.compile(r"(TRACE|DEBUG|INFO|WARN|ERROR)\t(\S*)\t(.*)")
_LOG_LEVELS = {"TRACE": "debug", "DEBUG": "debug", "INFO": "info", "WARN": "warning", "ERROR": "error"}


def find_java() -> str:
    """Return the path of the `java` command. Raise VcrError if it is missing or too old, or if a KCL jar is damaged."""
    java_home = os.environ.get("JAVA_HOME")
    java = (shutil.which("java", path=Path(java_home, "bin")) if java_home else None) or shutil.which("java")
    requirement = f"Recording needs Java {_MIN_JAVA_VERSION} or later"
    if not java:
        raise VcrError(f"{requirement}, and none was found. {_JAVA_ADVICE} --engine direct needs no Java.")
    # Java 8 has no --version, and macOS has a `java` stub that only reports that Java is missing.
    output = subprocess.run([java, "--version"], capture_output=True, check=False).stdout
    version = re.search(rb"^\w+ (\d+)", output, re.MULTILINE)
    if not version or int(version[1]) < _MIN_JAVA_VERSION:
        raise VcrError(f"{requirement}, and {java} is older or does not run. {_JAVA_ADVICE}")
    check_jars(JAR_DIRECTORY)
    return str(Path(java).absolute())


def check_jars(directory: Path) -> None:
    """Raise VcrError unless `directory` has the daemon's jars. kclpy does not verify them when it downloads them."""
    advice = "Download them again with `pip install --force-reinstall --no-cache-dir --no-deps amazon-kclpy==3.1.3`."
    if not any(directory.glob("amazon-kinesis-client-multilang-*.jar")):
        raise VcrError(f"The KCL daemon's jars are missing from {directory}. {advice}")
    if damaged_names := sorted(path.name for path in directory.glob("*.jar") if not is_zipfile(path)):
        raise VcrError(f"These jars in {directory} are empty or truncated: {', '.join(damaged_names)}. {advice}")


def start_daemon(
    java: str,
    properties: Mapping[str, str],
    directory: Path,
    *,
    shard_count: int,
    ca_certificates: bytes | None,
    verbose: bool,
) -> DaemonProcess:
    """Start the daemon, with a heap for `shard_count` shards, in the private `directory` that has the two sockets."""
    # The daemon splits a command on spaces, which Python's path may have. A relay must survive a stop signal.
    relay_command = shlex.join([sys.executable, "-I", "-S", relay.__file__])
    (directory / "relay").write_bytes(os.fsencode(f"trap '' HUP INT TERM\nexec {relay_command} \"$1\"\n"))
    (directory / "aws-config").write_text(f"[default]\ncredential_process = /bin/sh relay {CREDENTIALS_SOCKET_NAME}\n")
    relay_properties = {
        "executableName": f"/bin/sh relay {SHARD_SOCKET_NAME}",
        "AwsCredentialsProvider": "ProfileCredentialsProvider",
    }
    (directory / "daemon.properties").write_text(javaproperties.dumps({**properties, **relay_properties}))
    jvm_options = [
        f"@{PROPERTIES_DIRECTORY / 'jvm.options'}",
        f"-Xmx{_BASE_HEAP_MB + _HEAP_MB_PER_SHARD * shard_count}m",
        f"-Dlogback.configurationFile={PROPERTIES_DIRECTORY / 'logback.xml'}",
    ]
    if not is_aws_endpoint(properties["kinesisEndpoint"]):
        jvm_options.append("-Daws.cborEnabled=false")  # few emulators support CBOR
    if verbose:
        jvm_options.append("-Dvcr.log.level=INFO")
    if ca_certificates:
        (directory / "ca-bundle.pem").write_bytes(ca_certificates)
        jvm_options.append("-Dvcr.caBundle=ca-bundle.pem")
    java_command = [java, *jvm_options, "-cp", CLASS_PATH, MAIN_CLASS, "daemon.properties"]
    process = subprocess.Popen(
        ["/bin/sh", "-c", _WATCHDOG_SCRIPT, directory, *java_command],
        cwd=directory,
        env=_build_environment() | build_proxy_environment(properties),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        start_new_session=True,  # Ctrl-C must reach only this process, which stops the daemon in order
    )
    return DaemonProcess(process)


class DaemonProcess:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self.is_ready = False
        self._process = process
        self._last_error_message: str | None = None

    def forward_log(self, *, verbose: bool) -> None:
        """Copy the daemon's output to the log until the daemon exits."""
        assert self._process.stdout
        for line in self._process.stdout:
            level, logger_name, message = parse_log_line(line.decode(errors="replace"))
            self.is_ready |= message.startswith("Initialization complete")
            if message and (verbose or level != "info"):
                getattr(get_logger(), level)(message, daemon=logger_name)
                if level in {"warning", "error"}:
                    self._last_error_message = message

    def describe_last_error(self) -> str:
        if self._last_error_message is None:
            return "It logged no error."
        return f"Its last error: {self._last_error_message[:1000].rstrip('.')}."

    def wait(self, timeout_seconds: float | None = None) -> int | None:
        """Return the exit status, or None if the daemon still runs after `timeout_seconds`."""
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(timeout_seconds)
        return None

    def terminate(self) -> None:
        self._process.terminate()

    def kill(self) -> None:
        """Kill the daemon and its relays. The watchdog has kept the process group's ID from being reused."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()


def parse_log_line(line: str) -> tuple[str, str, str]:
    """Return the level, the logger name and the message. A line in another format is a warning of the JVM itself."""
    if match := _LOG_LINE.match(line):
        return _LOG_LEVELS[match[1]], match[2], match[3].strip()
    is_noise = line.startswith(("Picked up ", "NOTE: Picked up ", "\tat ", "\t... "))
    return "debug" if is_noise else "warning", "JVM", line.partition('{"action"')[0].strip()


def _build_environment() -> dict[str, str]:
    """Return this process's environment without AWS and proxy settings, which boto3 has resolved for the daemon."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith("AWS_") and not name.upper().endswith("_PROXY")
    }
    return inherited | {
        "AWS_CONFIG_FILE": "aws-config",
        "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
        "AWS_EC2_METADATA_DISABLED": "true",
        "LC_ALL": "C.UTF-8",  # otherwise the JVM cannot open a path with non-ASCII characters
        "MALLOC_ARENA_MAX": "2",
    }
