"""The recorder with `--engine direct`.

python -m benchmarks.record_direct [steady] [shapes] [idle] [backlog] [until] [follow]

steady    16 shards at the write limit with 1 KB records: CPU per GB and memory. The baseline is the daemon as kclpy
          starts it, with a stock processor
shapes    the same shards with 100 B records, 50 KB records, and KPL aggregates
idle      CPU and memory with 500 shards and no traffic
backlog   speed, CPU and memory while 16 shards catch up, and memory while S3 is down
until     the time that `--until now` takes on a small stream
follow    the time from PutRecord to the output of `cat --follow`, which uses the same reader

Kinesis and S3 are local, without TLS.
"""

import time

from benchmarks.harness import measure, print_heading, print_row, select_benchmarks
from benchmarks.record import (
    BACKLOG_STREAM,
    FULL_STREAM,
    IDLE_STREAM,
    MEASURED_SECONDS,
    SHARD_COUNT,
    compute_cpu_per_gb,
    measure_stock_daemon,
    measure_usage,
    start_testbed,
    wait_until_recording,
)
from tests.support.commands import start, wait_until
from tests.support.fake_aws import FakeAws

FLAGS = "--engine", "direct"
WARM_UP_SECONDS = 20  # until the buffers have filled the memory budget
MAX_MEGABYTES = 600
IDLE_SHARD_COUNT = 500
SHAPES = {
    "100 B records, 1,000/s": "100-1000-0",
    "50 KB records": "50000-20-0",
    "aggregates of 1 KB user records": "50000-20-0-1000",
    "aggregates of 100 B user records": "42000-20-0-100",
}


def measure_recorder(stream, seconds, shard_count=SHARD_COUNT):
    with start_testbed(stream, shard_count) as testbed, testbed.start_recorder(*FLAGS) as recorder:
        wait_until_recording(recorder, shard_count)
        time.sleep(WARM_UP_SECONDS)
        return measure_usage(testbed, recorder.process.pid, seconds)


def print_usage(usage, seconds, baseline=None):
    print_row("MB read per second", usage.gigabytes_read * 1000 / seconds)
    print_row("CPU seconds per GB", compute_cpu_per_gb(usage), baseline=baseline, at_most=baseline and 0.22)
    print_row("cores", usage.python_cpu_seconds / seconds)
    print_row("peak memory, MB", usage.megabytes, at_most=MAX_MEGABYTES)


def measure_steady():
    baseline = measure_stock_daemon()
    usage = measure_recorder(FULL_STREAM, MEASURED_SECONDS)
    print_heading("Direct engine, at the write limit")
    print_usage(usage, MEASURED_SECONDS, baseline)


def measure_shapes():
    for name, stream in SHAPES.items():
        usage = measure_recorder(stream, 20)
        print_heading(f"Direct engine, {name}")
        print_usage(usage, 20)


def measure_idle():
    usage = measure_recorder(IDLE_STREAM, 40, IDLE_SHARD_COUNT)
    print_heading(f"Direct engine, {IDLE_SHARD_COUNT} idle shards")
    print_row("cores", usage.python_cpu_seconds / 40)
    print_row("peak memory, MB", usage.megabytes, at_most=MAX_MEGABYTES)


def measure_backlog():
    with start_testbed(BACKLOG_STREAM) as testbed, testbed.start_recorder(*FLAGS) as recorder:
        wait_until_recording(recorder)
        time.sleep(WARM_UP_SECONDS / 2)
        print_heading("Direct engine, catching up")
        print_usage(measure_usage(testbed, recorder.process.pid, 30), 30)
        testbed.s3.fail_next("PutObject", "SlowDown", times=10**6)
        usage = measure_usage(testbed, recorder.process.pid, 20)
        print_row("peak memory while S3 is down, MB", usage.megabytes, at_most=MAX_MEGABYTES)
        assert recorder.process.poll() is None


def measure_until():
    print_heading("Direct engine, --until now: 4 shards with an hour at 1 record/s")
    with start_testbed("1000-1-3600", 4) as testbed:
        command = ["kinesis-vcr", "record", *FLAGS, "--source-stream", testbed.stream, "--until", "now"]
        for name in "first run, seconds", "next run, seconds":
            result = measure([*command, "--archive", testbed.directory / "backup"], env=testbed.environment)
            print_row(name, result.wall_seconds, at_most=10)


def measure_follow():
    with FakeAws() as aws:
        aws.create_stream("orders", 2)
        aws.reshard("orders", 4)
        kinesis, delays_seconds = aws.create_client("kinesis"), []
        with start("kinesis-vcr", "cat", "--follow", "--source-stream", "orders", env=aws.environment) as command:
            wait_until(lambda: aws.get_counters().calls.get("GetShardIterator", 0) >= 6)
            for index in range(12):
                time.sleep(0.37 * (index % 5))  # varies the phase within the polling interval
                started = time.monotonic()
                kinesis.put_record(StreamName="orders", PartitionKey=f"key-{index}", Data=b"record")
                command.wait_for(lambda index=index: command.stdout.count("\n") > index, timeout=20)
                delays_seconds.append(time.monotonic() - started)
    print_heading("cat --follow")
    print_row("longest delay of 12 records, seconds", max(delays_seconds), at_most=2)


if __name__ == "__main__":
    for part in select_benchmarks(
        measure_steady, measure_shapes, measure_idle, measure_backlog, measure_until, measure_follow
    ):
        part()
