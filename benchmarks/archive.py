"""`cat`, `verify` and the Python API on archives of several shapes, and how soon commands start.

python -m benchmarks.archive [start] [read]
"""

import random
import subprocess
import sys
import time

from benchmarks.harness import CACHE_DIRECTORY, build_once, measure, print_heading, print_row, select_benchmarks
from kinesis_vcr.model.timestamps import DAY_MS, format_time, get_midnight_ms, to_date
from tests.support.archives import T0, ArchiveBuilder
from tests.support.commands import find_executable
from tests.support.fake_aws import FakeAws

CACHE = CACHE_DIRECTORY / "archive"
YEAR_SHARDS = 16

# Name: shards, chunks per shard, records per chunk, payload bytes.
SHAPES = {
    "10 records": (1, 1, 10, 100),
    "2M of 20 B": (2, 2, 500_000, 20),
    "400k of 1 KB, 4 chunks": (2, 2, 100_000, 1000),
    "80 of 5 MiB": (2, 2, 20, 5 * 2**20),
    "1,000 shards": (1000, 1, 100, 1000),
    "50,000 tiny chunks": (50, 1000, 2, 100),
}

# The baseline, a reader that a user would write: fetch each chunk, decode each line. It has no keys, times or checks.
PLAIN_READER = """
import base64, sys, boto3
from pathlib import Path
location = sys.argv[1]
if location.startswith("s3://"):
    s3, (bucket, prefix) = boto3.client("s3"), location[5:].split("/", 1)
    pages = s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix + "/orders/2")
    chunks = (s3.get_object(Bucket=bucket, Key=o["Key"])["Body"].read() for page in pages for o in page["Contents"])
else:
    chunks = (path.read_bytes() for path in Path(location).glob("orders/2*/*"))
print(sum(len(base64.b64decode(line)) for chunk in chunks for line in chunk.splitlines()))
"""
API_READER = """
import sys
from kinesis_vcr import api
selection = api.select(api.open_archive(sys.argv[1], "orders"), api.parse_window("2026-03-01"))
print(sum(len(record.data) for record in api.records(selection)))
"""


def build_cached(name, build, *arguments):
    directory = CACHE / "".join(filter(str.isalnum, name))
    return build_once(directory, lambda location: build(ArchiveBuilder(location), *arguments)).name


def build_shape(builder, shards, chunks, records, size):
    generator = random.Random(0)
    for number in range(shards):
        shard = builder.open_shard(number, of=shards)
        for chunk in range(chunks):
            times = (T0 + chunk * 30_000 + n * 30_000 // records for n in range(records))
            shard.write(
                [(f"key-{generator.getrandbits(40)}", generator.randbytes(size), arrival_ms) for arrival_ms in times]
            )


def build_year(builder):
    """Write a chunk per shard and minute on the date that is read, and one per shard on each other date."""
    midnight_ms = get_midnight_ms(to_date(T0))
    times = [midnight_ms + day * DAY_MS for day in range(-182, 183) if day] + [
        midnight_ms + n * 60_000 for n in range(1440)
    ]
    builder.began_at = builder.created_at_ms = min(times)
    for number in range(YEAR_SHARDS):
        builder.now = builder.began_at
        shard = builder.open_shard(number, of=YEAR_SHARDS)
        for arrival_ms in sorted(times):
            shard.write([("key", b"x" * 100, arrival_ms + n) for n in range(10)])


def get_locations(name):
    return {"directory": str(CACHE / name), "S3": f"s3://archive/{name}"}


def measure_best_seconds(command, **options):
    return min(measure(command, **options).wall_seconds for _ in range(3))


def measure_first_line_seconds(command, env):
    """Return the time until the command exits after its first line, as with `| head -1`."""
    start_seconds = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, env=env) as process:
        assert process.stdout.readline()
        process.stdout.close()
    return time.perf_counter() - start_seconds


def measure_start(env):
    year, large = (
        build_cached("year", build_year),
        build_cached("400k of 1 KB, 4 chunks", build_shape, *SHAPES["400k of 1 KB, 4 chunks"]),
    )
    print_heading("Seconds to start (best of 3)")
    print_row("kinesis-vcr --help", measure_best_seconds(["kinesis-vcr", "--help"]), at_most=0.2)
    for store, location in get_locations(year).items():
        command = ["kinesis-vcr", "cat", format_time(T0), format_time(T0 + 60_000), "--archive", location]
        print_row(
            f"cat, a minute of a year, {YEAR_SHARDS} shards, {store}", measure_best_seconds(command, env=env), at_most=1
        )
    for store, location in get_locations(large).items():
        command = [find_executable("kinesis-vcr"), "cat", "2026-03-01", "--archive", location]
        print_row(f"cat | head -1, 400 MB, {store}", min(measure_first_line_seconds(command, env) for _ in range(3)))


def measure_read(env):
    for shape, sizes in SHAPES.items():
        for store, location in get_locations(build_cached(shape, build_shape, *sizes)).items():
            print_heading(f"Seconds, {shape}, {store}")
            # One request at a time would take 20 minutes.
            skips_baseline = store == "S3" and sizes[0] * sizes[1] > 1000
            baseline_seconds = (
                None
                if skips_baseline
                else measure([sys.executable, "-c", PLAIN_READER, location], env=env).wall_seconds
            )
            commands = {
                "cat": ["kinesis-vcr", "cat", "2026-03-01", "--archive", location],
                "verify": ["kinesis-vcr", "verify", "--archive", location],
                "verify --read-data": ["kinesis-vcr", "verify", "--read-data", "--archive", location],
                "Python API, record by record": [sys.executable, "-c", API_READER, location],
            }
            for name, command in commands.items():
                measurement = measure(command, env=env, stdout=subprocess.DEVNULL)
                print_row(
                    f"{name} ({measurement.peak_megabytes:.0f} MB)", measurement.wall_seconds, baseline=baseline_seconds
                )


if __name__ == "__main__":
    CACHE.mkdir(parents=True, exist_ok=True)
    with FakeAws(buckets={"archive": CACHE}, s3_latency=0.02) as aws:
        for part in select_benchmarks(measure_start, measure_read):
            part(aws.build_child_environment() | {"VCR_SOURCE_STREAM_NAME": "orders"})
