"""The processor against a stock one: records per CPU second, from the daemon's pipe to a synced file.

python -m benchmarks.record_processor [PAYLOAD_BYTES ...]

Start-up is excluded. The stock processor builds no index. The kernel's time is mostly that of the pipe and the
file, which is the same for both.
"""

import sys
from random import Random
from tempfile import TemporaryDirectory
from typing import NamedTuple

import psutil

from benchmarks.harness import ROUND_COUNT, print_heading, print_row
from kinesis_vcr.model.timestamps import get_now_ms
from tests.support.fake_aws import FakeAws
from tests.support.scripted_daemon import ScriptedDaemon, encode_message, make_record

RECORD_COUNT_BY_SIZE = {100: 400_000, 1000: 400_000, 50_000: 10_000}


class CpuSeconds(NamedTuple):
    user: float
    total: float


def generate_batches(size):
    """Yield the messages for a shard with records of `size` bytes at its write limit, read once a second."""
    random, start_ms = Random(size), get_now_ms()
    per_batch = min(1000, 2**20 // size)
    for first in range(0, RECORD_COUNT_BY_SIZE[size], per_batch):
        records = [
            make_record(
                n + 1, random.randbytes(size), key=f"user-{random.randrange(10**5)}", arrival=start_ms + n // 100
            )
            for n in range(first, first + per_batch)
        ]
        yield encode_message("processRecords", records=records, millisBehindLatest=0)


def measure_cpu(daemon, lines):
    with daemon:
        daemon.initialize()
        process = psutil.Process(daemon.child.pid)
        before = process.cpu_times()
        for line in lines:
            daemon.write(line)
            daemon.wait_for_status("processRecords")
        daemon.send("shutdownRequested")
        assert daemon.checkpoints
        after = process.cpu_times()
        return CpuSeconds(after.user - before.user, after.user + after.system - before.user - before.system)


def measure_round(lines, environment):
    with TemporaryDirectory() as directory:
        recorder = measure_cpu(
            ScriptedDaemon("--source-stream", "source", "--archive", directory, env=environment), lines
        )
    with TemporaryDirectory() as directory:
        command = [sys.executable, "-m", "benchmarks.record_stock"]
        return recorder, measure_cpu(ScriptedDaemon(directory, env=environment, command=command), lines)


def main():
    print_heading("Processor, records per CPU second")
    with FakeAws() as aws:
        aws.create_stream("source", age_hours=0)
        environment = aws.build_child_environment()
        for size in map(int, sys.argv[1:] or RECORD_COUNT_BY_SIZE):
            lines, count = list(generate_batches(size)), RECORD_COUNT_BY_SIZE[size] * ROUND_COUNT
            rounds = [measure_round(lines, environment) for _ in range(ROUND_COUNT)]
            recorder, stock = (
                CpuSeconds(*map(sum, zip(*processor_times, strict=True)))
                for processor_times in zip(*rounds, strict=True)
            )
            print_row(f"{size:,} B records", count / recorder.total, baseline=count / stock.total, at_least=3)
            print_row("  without the kernel's time", count / recorder.user, baseline=count / stock.user)


if __name__ == "__main__":
    main()
