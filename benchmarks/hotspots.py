"""Time `kinesis-vcr hotspots` as a whole command.

python -m benchmarks.hotspots [speed] [memory] [shapes] [tiny] [s3] [live]
"""

import multiprocessing
import sys
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.harness import CACHE_DIRECTORY, build_once, measure, print_heading, print_row, select_benchmarks
from kinesis_vcr.kinesis.hashing import compute_hash_prefixes
from kinesis_vcr.payloads.rows import build_rows
from tests.support.archives import T0, ArchiveBuilder
from tests.support.fake_aws import FakeAws

CACHE = CACHE_DIRECTORY / "hotspots"
WINDOW = ["2026-03-01", "2026-03-09", "--source-stream", "orders", "--json"]

# The least that an answer takes: totals by second and by key. No overlaps, gaps, hot seconds, advice or report.
PLAIN_TOTALS = """
import sys, duckdb
rows = f"read_parquet('{sys.argv[1]}/orders/index/*/*/*.parquet')"
for group in ("epoch_ms(arrival_time) // 1000", "partition_key"):
    totals = f"select shard, {group}, count(*) records, sum(payload_size) from {rows} group by all"
    duckdb.sql(f"{totals} order by records desc limit 100").fetchall()
"""


class Shape(NamedTuple):
    shards: int
    records: int
    keys: int
    per_second: int = 500  # in each shard; 900 is hot
    per_chunk: int = 60_000


def _write_shard(directory, shape, number, keys):
    shard = ArchiveBuilder(directory).open_shard(number, of=shape.shards)
    count = shape.records // shape.shards
    # Every key is used, and in no order that would flatter a cache.
    picks = np.random.default_rng(number).permutation(count) % len(keys)
    for start in range(0, count, shape.per_chunk):
        indexes = np.arange(start, min(start + shape.per_chunk, count))
        sequences = pc.binary_join_element_wise(f"49{number:042}", pa.array(10**11 + indexes).cast(pa.string()), "")
        arrivals = pa.array(T0 + indexes * 1000 // shape.per_second, pa.timestamp("ms", tz="UTC"))
        subs, data = pa.array(np.zeros(len(indexes), np.int32)), pa.repeat("eHl6", len(indexes))
        shard.write_rows(build_rows(sequences, subs, keys.take(picks[indexes]), arrivals, data))


def build(shape):
    return build_once(CACHE / "-".join(map(str, shape)), partial(_write, shape))


def _write(shape, directory):
    """Through the real writer, with each key on the shard that it hashes to. Payloads are never read, so are tiny."""
    numbers = pa.array(10**9 + np.arange(shape.keys)).cast(pa.string())
    keys = pc.binary_join_element_wise("customer-", numbers, "")
    shard_indexes = (compute_hash_prefixes(keys) >> np.uint64(32)) * np.uint64(shape.shards) >> np.uint64(32)
    shard_keys = (keys.filter(shard_indexes == number) for number in range(shape.shards))
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        list(pool.map(partial(_write_shard, directory, shape), range(shape.shards), shard_keys))


def analyze(shape, *flags):
    run = measure(["kinesis-vcr", "hotspots", *WINDOW, "--archive", build(shape), *flags])
    assert sum(shard["records"] for shard in run.json()["shards"]) == shape.records
    return run


def _print_costs(run, **memory_bar):
    print_row("  CPU seconds", run.cpu_seconds)
    print_row("  peak memory, MB", run.peak_megabytes, **memory_bar)


def measure_speed():
    shape = Shape(10, 36_000_000, 1_000_000, per_second=1000)
    for title, each in {
        "Ten shards at half the limit": shape._replace(per_second=500),
        "Ten full shards": shape,
    }.items():
        print_heading(f"{title}, 36M records, 1M keys")
        analyze(each)  # brings the indexes into the page cache, where DuckDB finds them too
        run = analyze(each, "--out", CACHE / "report.html")
        plain = measure([sys.executable, "-c", PLAIN_TOTALS, build(each)])
        print_row("records per second", each.records / run.wall_seconds, at_least=5_000_000)
        print_row("seconds, to DuckDB's bare totals", run.wall_seconds, baseline=plain.wall_seconds)
        _print_costs(run)
    print_row("seconds for this hour", run.wall_seconds, at_most=10)
    for flags in (["--workers", "1"], ["--cms"], ["--what-if", "16,32"]):
        run = analyze(shape, *flags)
        print_row(f"seconds with {' '.join(flags)}", run.wall_seconds)
        _print_costs(run)


def measure_memory():
    print_heading("100M records, 20M keys, four full shards")
    run = analyze(Shape(4, 100_000_000, 20_000_000, per_second=1000))
    print_row("seconds", run.wall_seconds)
    _print_costs(run, at_most=1000)


def measure_shapes():
    print_heading("Other shapes: seconds")
    for name, shape in {
        "1 shard, 1,000 records": Shape(1, 1000, 100),
        "1 shard, 10M records, one key": Shape(1, 10_000_000, 1),
        "1 shard, 10M records, all distinct": Shape(1, 10_000_000, 10_000_000),
        "1 shard, 10M records in 2 chunks": Shape(1, 10_000_000, 100_000, per_chunk=5_000_000),
        "10 shards, 5M records, 1M keys, 100 chunks": Shape(10, 5_000_000, 1_000_000, per_chunk=50_000),
        "1,000 shards, 5M records, all hot": Shape(1000, 5_000_000, 1_000_000, per_second=1000),
    }.items():
        run = analyze(shape)
        print_row(name, run.wall_seconds)
        _print_costs(run)


def measure_tiny():
    print_heading("50,000 chunks of 10 records")
    run = analyze(Shape(50, 500_000, 10_000, per_second=1, per_chunk=10))
    print_row("seconds", run.wall_seconds)
    _print_costs(run)


def measure_s3():
    print_heading("S3 with 20 ms latency, 4,000 index files")
    for shards in (10, 1000):
        shape = Shape(shards, 4_000_000, 100_000, per_second=20, per_chunk=1000)
        with FakeAws(buckets={"archive": build(shape)}, s3_latency=0.02) as aws:
            run = measure(
                ["kinesis-vcr", "hotspots", *WINDOW, "--bucket", "archive"], env=aws.build_child_environment()
            )
        assert sum(shard["records"] for shard in run.json()["shards"]) == shape.records
        print_row(f"index files per second, {shards:,} shards", 4000 / run.wall_seconds, at_least=300)
        _print_costs(run)


def measure_live():
    shards, per_shard, size = 32, 60_000, 1000
    print_heading(f"--live --fan-out, {shards} shards of 1 KB records")
    with FakeAws() as aws:
        aws.create_stream("orders", shards)
        aws.load_synthetic_records("orders", per_shard, size=size)
        command = ["kinesis-vcr", "hotspots", "1h", "--source-stream", "orders", "--json", "--live", "--fan-out"]
        run = measure(command, env=aws.build_child_environment())
    assert sum(shard["records"] for shard in run.json()["shards"]) == shards * per_shard
    rate = per_shard * size / 2**20 / run.wall_seconds
    print_row("MiB/s per shard, start-up included, to the limit", rate, baseline=2, at_least=0.9)
    _print_costs(run)


if __name__ == "__main__":
    for part in select_benchmarks(
        measure_speed, measure_memory, measure_shapes, measure_tiny, measure_s3, measure_live
    ):
        part()
