"""The whole recorder, JVM included, on 16 shards.

python -m benchmarks.record [steady] [idle] [backlog] [outage] [takeover] [formats]

steady    at the write limit with 1 KB records: CPU per GB, memory and S3 writes. The baseline is the daemon as kclpy
          starts it, with a stock processor
idle      memory with no traffic
backlog   memory while every shard catches up in 10 MiB batches, with a buffer size of 1 GB
outage    memory while S3 is down, with the same backlog
takeover  seconds from kill -9 until all shards are recorded again, on the same host and on a new one
formats   CPU per GB of --format parquet against base64, with JSON records. It uses the direct engine, where the
          format is the largest share of the cost

Kinesis is local, so the daemon reads JSON without TLS. On AWS it reads CBOR with TLS.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import javaproperties
import psutil

from benchmarks.harness import print_heading, print_row, select_benchmarks
from benchmarks.record_source import SyntheticAws
from kinesis_vcr.emulator.aws import LocalAws
from kinesis_vcr.record.kcl.daemon import JAR_DIRECTORY, find_java
from tests.support.commands import start, wait_until
from tests.support.fake_aws import FakeAws

SHARD_COUNT = 16
FULL_STREAM, BACKLOG_STREAM, IDLE_STREAM = "1000-1000-0", "1000-1000-3600", "1000-0-0"
GB_PER_SECOND = SHARD_COUNT * 1000 * 1000 / 1e9
# The JIT compiler is busy during the warm-up. The measurement covers one whole buffer time.
WARM_UP_SECONDS, MEASURED_SECONDS = 55, 60


class Usage(NamedTuple):
    jvm_cpu_seconds: float
    python_cpu_seconds: float
    jvm_megabytes: float
    python_megabytes: float  # relays included
    megabytes: float
    gigabytes_read: float


class Testbed(NamedTuple):
    stream: str
    aws: SyntheticAws
    s3: FakeAws
    environment: dict
    directory: Path

    def start_recorder(self, *flags):
        arguments = ["--source-stream", self.stream, "--bucket", "archive", *flags]
        return start("kinesis-vcr", "record", *arguments, env=dict.fromkeys(os.environ) | self.environment)


@contextmanager
def start_testbed(stream, shard_count=SHARD_COUNT):
    with ExitStack() as resources:
        directory = Path(resources.enter_context(TemporaryDirectory()))
        aws = resources.enter_context(SyntheticAws())
        s3 = resources.enter_context(FakeAws(buckets={"archive": directory}, discard_bodies_over=100_000))
        dynamodb = resources.enter_context(LocalAws())  # separate, so that Kinesis load cannot delay lease renewals
        endpoints = {"AWS_ENDPOINT_URL_S3": s3.endpoint, "AWS_ENDPOINT_URL_DYNAMODB": dynamodb.endpoint}
        dynamodb.create_client("dynamodb").list_tables()  # its first call is slow
        aws.create_client("kinesis").create_stream(StreamName=stream, ShardCount=shard_count)
        yield Testbed(stream, aws, s3, aws.build_child_environment() | endpoints, directory)


def measure_usage(testbed, pid, seconds):
    """Return the CPU time and the peak resident memory of the process `pid` and its descendants over `seconds`."""
    root = psutil.Process(pid)
    is_jvm = {process: process.name() == "java" for process in [root, *root.children(recursive=True)]}
    first_cpu, last_cpu, samples = {}, {}, []
    read_before, deadline = testbed.aws.count_gigabytes_read(), time.monotonic() + seconds
    while time.monotonic() < deadline:
        resident = {}
        for process in is_jvm:
            with suppress(psutil.NoSuchProcess), process.oneshot():
                last_cpu[process] = sum(process.cpu_times()[:2])
                first_cpu.setdefault(process, last_cpu[process])
                resident[process] = process.memory_info().rss / 1e6
        samples.append(sum_jvm_and_python(resident, is_jvm))
        time.sleep(0.1)
    cpu_seconds = sum_jvm_and_python({process: last_cpu[process] - first_cpu[process] for process in last_cpu}, is_jvm)
    peaks = [*map(max, zip(*samples, strict=True)), max(map(sum, samples))]
    return Usage(*cpu_seconds, *peaks, testbed.aws.count_gigabytes_read() - read_before)


def sum_jvm_and_python(values, is_jvm):
    """Return the sum of `values` for the JVM, and the sum for all other processes."""
    return [sum(value for process, value in values.items() if is_jvm[process] == group) for group in (True, False)]


def wait_until_recording(recorder, shard_count=SHARD_COUNT):
    recorder.wait_for(lambda: recorder.stderr.count('"event": "recording"') >= shard_count, timeout=200)


def measure_stock_daemon():
    with start_testbed(FULL_STREAM) as testbed:
        settings = {
            "executableName": f"{sys.executable} -m benchmarks.record_stock s3://archive",
            "streamName": testbed.stream,
            "applicationName": "stock",
            "AwsCredentialsProvider": "DefaultCredentialsProvider",
            "initialPositionInStream": "LATEST",
            "regionName": testbed.environment["AWS_REGION"],
            "kinesisEndpoint": testbed.aws.endpoint,
            "dynamoDBEndpoint": testbed.environment["AWS_ENDPOINT_URL_DYNAMODB"],
            "retrievalMode": "POLLING",
            "disableWorkerMetrics": "true",
            "metricsLevel": "NONE",
            # These two only shorten its start.
            "shardSyncIntervalMillis": "500",
            "leaseAssignmentIntervalMillis": "5000",
        }
        path = testbed.directory / "stock.properties"
        path.write_text(javaproperties.dumps(settings))
        command = [
            find_java(),
            "-Daws.cborEnabled=false",
            "-cp",
            f"{JAR_DIRECTORY}/*",
            "software.amazon.kinesis.multilang.MultiLangDaemon",
            "-p",
            path,
        ]
        no_output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(command, env=testbed.environment, start_new_session=True, **no_output) as daemon:
            try:
                wait_until(lambda: len(psutil.Process(daemon.pid).children()) >= SHARD_COUNT, timeout=120, interval=0.5)
                time.sleep(WARM_UP_SECONDS)
                usage = measure_usage(testbed, daemon.pid, MEASURED_SECONDS)
            finally:
                os.killpg(daemon.pid, signal.SIGKILL)
    print_heading("Stock daemon and processor, at the write limit")
    print_cpu(usage)
    print_row("peak memory, MB", usage.megabytes)
    return compute_cpu_per_gb(usage)


def measure_steady():
    baseline = measure_stock_daemon()
    with start_testbed(FULL_STREAM) as testbed, testbed.start_recorder() as recorder:
        wait_until_recording(recorder)
        time.sleep(WARM_UP_SECONDS)
        testbed.s3.get_counters(reset=True)
        usage = measure_usage(testbed, recorder.process.pid, MEASURED_SECONDS)
        counters = testbed.s3.get_counters()
    print_heading("Recorder, at the write limit")
    print_cpu(usage, baseline)
    print_row("full shards per core", SHARD_COUNT / GB_PER_SECOND / compute_cpu_per_gb(usage))
    stored = counters.s3_bytes_written * 0.75 / 1e9  # Base64 back to payload
    print_row("S3 writes per GB", counters.calls["PutObject"] / stored, at_most=130)
    print_memory(usage, max_python_megabytes=600, max_total_megabytes=1300)


def measure_idle():
    with start_testbed(IDLE_STREAM) as testbed, testbed.start_recorder() as recorder:
        wait_until_recording(recorder)
        usage = measure_usage(testbed, recorder.process.pid, 10)
    print_heading("Recorder, idle")
    print_memory(usage, max_python_megabytes=200)


def measure_backlog():
    with start_testbed(BACKLOG_STREAM) as testbed, testbed.start_recorder("--buffer-size", 10**9) as recorder:
        wait_until_recording(recorder)
        usage = measure_usage(testbed, recorder.process.pid, 30)
        stored = testbed.s3.get_counters().s3_bytes_written
        assert recorder.stop().returncode == 0
    print_heading("Recorder, catching up")
    print_row("payload stored in 30 s, MB", stored * 0.75 / 1e6)
    print_memory(usage, max_python_megabytes=600)


def measure_outage():
    with start_testbed(BACKLOG_STREAM) as testbed, testbed.start_recorder() as recorder:
        wait_until_recording(recorder)
        testbed.s3.fail_next("PutObject", "SlowDown", times=10**6)
        usage = measure_usage(testbed, recorder.process.pid, 30)
        assert recorder.process.poll() is None
    print_heading("Recorder, catching up while S3 is down")
    print_memory(usage, max_python_megabytes=600)


def measure_takeover():
    print_heading("Seconds from kill -9 to recording again")
    with start_testbed("1000-1-0") as testbed:
        new_host = testbed.directory / "new-host.properties"
        new_host.write_text("workerId = new-host\n")
        for name, flags, max_seconds in [
            ("first start, with no lease table", [], None),
            ("on the same host", [], 15),
            ("on a new host", ["--properties", new_host], None),
        ]:
            start_seconds = time.monotonic()
            with testbed.start_recorder(*flags) as recorder:
                wait_until_recording(recorder)
                print_row(name, time.monotonic() - start_seconds, at_most=max_seconds)


def measure_formats():
    cpu_per_gb = {}
    for archive_format in "base64", "parquet":
        flags = "--engine", "direct", "--format", archive_format
        with start_testbed(f"{FULL_STREAM}-json") as testbed, testbed.start_recorder(*flags) as recorder:
            wait_until_recording(recorder)
            time.sleep(20)  # until the buffers have filled the memory budget
            usage = measure_usage(testbed, recorder.process.pid, 40)
        cpu_per_gb[archive_format] = compute_cpu_per_gb(usage)
    print_heading("Direct engine with --format parquet, at the write limit")
    print_row("CPU seconds per GB", cpu_per_gb["parquet"], baseline=cpu_per_gb["base64"], at_most=1.5)
    print_row("peak memory, MB", usage.megabytes, at_most=600)


def compute_cpu_per_gb(usage):
    return (usage.jvm_cpu_seconds + usage.python_cpu_seconds) / usage.gigabytes_read


def print_cpu(usage, baseline=None):
    # A ratio far from 1 means that the machine was too busy for a steady state.
    print_row(
        "GB read per GB written", usage.gigabytes_read / (GB_PER_SECOND * MEASURED_SECONDS), at_least=0.9, at_most=1.1
    )
    print_row("CPU seconds per GB", compute_cpu_per_gb(usage), baseline=baseline, at_most=baseline and 0.7)
    print_row("  in the JVM", usage.jvm_cpu_seconds / usage.gigabytes_read)
    print_row("  in Python", usage.python_cpu_seconds / usage.gigabytes_read)


def print_memory(usage, max_python_megabytes, max_total_megabytes=None):
    print_row("peak memory, MB", usage.megabytes, at_most=max_total_megabytes)
    print_row("  in the JVM", usage.jvm_megabytes)
    print_row("  in Python and the relays", usage.python_megabytes, at_most=max_python_megabytes + 6 * SHARD_COUNT)


if __name__ == "__main__":
    for part in select_benchmarks(
        measure_steady, measure_idle, measure_backlog, measure_outage, measure_takeover, measure_formats
    ):
        part()
