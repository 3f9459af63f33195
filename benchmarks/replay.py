"""`play` and `estimate` against the fake AWS, at 20 ms per request.

python -m benchmarks.replay [rate] [cpu] [workers] [eventual] [aggregate] [memory] [faults] [estimates] [tiny_chunks]
"""

import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import ROUND_COUNT, measure, print_heading, print_row, select_benchmarks
from benchmarks.replay_archives import ARCHIVE_DIRECTORY, DURATION_MS, Workload
from kinesis_vcr.kinesis.shards import SHARD_BYTES_PER_SECOND, SHARD_RECORDS_PER_SECOND
from kinesis_vcr.model.timestamps import format_time
from tests.replay.support import build_archive, generate_records, group_by_key, list_received, remove_repeats
from tests.support.archives import T0
from tests.support.fake_aws import FakeAws

PAYLOAD_SIZES = {"100 B": 100, "1 KB": 1000, "50 KB": 50_000}
RATE_LIMITED_SECONDS = 30
LATENCY_SECONDS = 0.02

# Each workload with its number of target shards, and any flags.
ESTIMATED_WORKLOADS = {
    "one key": (Workload(1, 500, 100, keys_per_shard=1), 1),
    "3 keys busy in turn, 50 KB": (Workload(1, 1500, 50_000, keys_per_shard=3, has_consecutive_keys=True), 64),
    "2M of 20 B, 1,000 keys a shard": (Workload(4, 500_000, 20), 1000),
    "2M of 20 B, all keys distinct": (Workload(4, 500_000, 20, keys_per_shard=500_000), 1000),
    "400k of 1 KB, 4 chunks": (Workload(2, 200_000, 1000, chunks_per_shard=2), 1000),
    "80 of 5 MiB": (Workload(2, 40, 5 * 2**20, chunks_per_shard=2), 1000),
    "1M of 100 B, 1,000 source shards": (Workload(1000, 1000, 100), 1000),
    "300 source shards at a tenth of the limit": (Workload(300, 1000, 1000), 300, "--capacity", "10%"),
}


def run_command(aws, verb, archive, *flags, window=("2026-03-01",)):
    arguments = ["--archive", archive, "--source-stream", "orders", "--target-stream", "target", "--json", *flags]
    return measure(["kinesis-vcr", verb, *window, *arguments], env=aws.build_child_environment())


def reset_target(aws, shard_count, *, limits=True, **options):
    aws.configure(limits=limits)
    aws.create_stream("target", shard_count, **options)
    aws.get_counters(reset=True)


def compute_minimum_seconds(counters):
    """Return how long the busiest shard's records take at exactly its limits."""
    return max(
        max(shard.accepted / SHARD_RECORDS_PER_SECOND, shard.accepted_bytes / SHARD_BYTES_PER_SECOND)
        for shard in counters.shards["target"].values()
    )


def measure_rate(aws):
    for name, size in PAYLOAD_SIZES.items():
        for shard_count in (2, 64):
            records_per_second = min(SHARD_RECORDS_PER_SECOND, SHARD_BYTES_PER_SECOND // size)
            archive = Workload(shard_count, records_per_second * RATE_LIMITED_SECONDS, size).build_archive()
            reset_target(aws, shard_count)
            estimated_seconds = run_command(aws, "estimate", archive).json()["seconds"]
            played, counters = run_command(aws, "play", archive), aws.get_counters()
            percent = 100 * compute_minimum_seconds(counters) / played.json()["seconds"]
            print_heading(f"{name} records, {shard_count} shards")
            print_row("% of the busiest shard's limit, while sending", percent, at_least=95)
            print_row("% of entries throttled", 100 * counters.throttled / counters.accepted, at_most=2)
            print_estimate_row("estimate, s, to the whole process", estimated_seconds, played.wall_seconds)


def measure_cpu(aws):
    """Use enough shards that the run is short, and enough records that start-up is a small part of it."""
    print_heading("Records per CPU second, to plain boto3")
    for name, records_per_shard in {"100 B": 30_000, "1 KB": 15_000, "50 KB": 400}.items():
        workload, cpu_seconds, baseline_seconds = Workload(64, records_per_shard, PAYLOAD_SIZES[name]), 0, 0
        for _ in range(ROUND_COUNT):
            reset_target(aws, 256)
            cpu_seconds += run_command(aws, "play", workload.build_archive(), "--workers", 1).cpu_seconds
            baseline_seconds += run_baseline(aws, workload).cpu_seconds
        record_count = ROUND_COUNT * workload.record_count
        print_row(name, record_count / cpu_seconds, baseline=record_count / baseline_seconds, at_least=3)


def run_baseline(aws, workload):
    reset_target(aws, 256, limits=False)
    aws.configure(latency=0)  # Waiting costs it no CPU.
    command = [sys.executable, "-m", "benchmarks.replay_plain", workload.build_archive()]
    measurement = measure(command, env=aws.build_child_environment())
    aws.configure(latency=LATENCY_SECONDS)
    return measurement


def measure_workers(aws):
    print_heading("600,000 records of 1.3 KB, 200,000 keys, 1,200 shards")
    workload, runs = Workload(8, 75_000, 1300, keys_per_shard=25_000), {}
    for name, flags in {"--workers 1": ["--workers", 1], "default": [], "--workers 2": ["--workers", 2]}.items():
        reset_target(aws, 1200)
        runs[name] = played = run_command(aws, "play", workload.build_archive(), *flags)
        print_row(f"{name}: seconds, to one worker", played.wall_seconds, baseline=runs["--workers 1"].wall_seconds)
        print_row(f"{name}: CPU seconds, to one worker", played.cpu_seconds, baseline=runs["--workers 1"].cpu_seconds)
        print_row(f"{name}: peak MB", played.peak_megabytes, at_most=500)
    baseline_rate = workload.record_count / run_baseline(aws, workload).cpu_seconds
    rate = workload.record_count / runs["default"].cpu_seconds
    print_row("records per CPU second, to plain boto3", rate, baseline=baseline_rate, at_least=3)


def measure_eventual(aws):
    for key_count in (1, 3):
        print_heading(f"--order eventual, one shard, keys: {key_count}")
        aws.configure(store=True)  # Otherwise the responses have no rising sequence numbers.
        reset_target(aws, 1)
        archive = Workload(1, 10_000, 100, keys_per_shard=key_count).build_archive()
        outcome = run_command(aws, "play", archive, "--order", "eventual").json()
        print_row(
            "% of the shard's limit",
            100 * compute_minimum_seconds(aws.get_counters()) / outcome["seconds"],
            at_least=90,
        )
        print_row("repeated records", outcome["repeated"], at_most=0)
        records = generate_records(500 * key_count, key_count)
        received = play_with_faults(aws, records, 1, 0.02, "--order", "eventual")
        last_copies = remove_repeats(received[::-1])[::-1]
        print_row("2% failing, shuffled: keys out of order", count_misordered_keys(records, last_copies), at_most=0)
        print_row("2% failing, shuffled: copies per record", len(received) / len(records), at_most=2)


def measure_aggregate(aws):
    print_heading("--aggregate, 100 B: records/s, to the record limit")
    for name, workload in {
        "2 shards": Workload(2, 50_000, 100),
        "16 shards": Workload(16, 50_000, 100),
        "one key": Workload(1, 50_000, 100, keys_per_shard=1),
    }.items():
        reset_target(aws, workload.shard_count)
        rate = workload.record_count / run_command(aws, "play", workload.build_archive(), "--aggregate").wall_seconds
        print_row(name, rate, baseline=workload.shard_count * SHARD_RECORDS_PER_SECOND, at_least=6)


def measure_memory(aws):
    print_heading("Peak MB, 100 source shards with 100 MiB chunks")
    archive, peaks = Workload(100, 104_857, 1000).build_archive(), []
    for fraction in (0.025, 0.25):
        reset_target(aws, 400)
        window = format_time(T0), format_time(T0 + round(DURATION_MS * fraction))
        peaks.append(run_command(aws, "play", archive, "--workers", 1, window=window).peak_megabytes)
        print_row(f"a window of {fraction * 10:.2f} GB", peaks[-1], at_most=500)
    print_row("ten times the records", peaks[1], baseline=peaks[0], at_most=1.15)
    reset_target(aws, 400)
    played = run_command(aws, "play", archive, "--workers", 2, window=window)
    print_row("the same on two workers, all processes", played.peak_megabytes, at_most=500)


def measure_faults(aws):
    print_heading("5% of entries failing, requests shuffled, 100,000 records")
    records = generate_records(100_000, 5000, size=100)
    received = play_with_faults(aws, records, 32, 0.05)
    print_row("records lost", len({record[:2] for record in records} - set(received)), at_most=0)
    print_row("keys out of order", count_misordered_keys(records, received), at_most=0)


def play_with_faults(aws, records, shard_count, failure_rate, *flags):
    """Return what a target that fails entries and shuffles each request receives."""
    aws.configure(store=True, entry_failure_rate=failure_rate, shuffle=True, jitter=0.01)
    reset_target(aws, shard_count)
    with TemporaryDirectory() as directory:
        build_archive(Path(directory), records, shards=8, per_chunk=5000)
        run_command(aws, "play", directory, *flags)
    aws.configure(store=False, entry_failure_rate=0, shuffle=False, jitter=0)
    return list_received(aws)


def count_misordered_keys(records, received):
    actual = group_by_key(received)
    return sum(actual.get(key) != payloads for key, payloads in group_by_key(records).items())


def measure_estimates(aws):
    for name, arguments in ESTIMATED_WORKLOADS.items():
        compare_estimate(aws, name, *arguments)


def measure_tiny_chunks(aws):
    compare_estimate(aws, "50,000 tiny chunks", Workload(50, 2000, 100, chunks_per_shard=1000), 1000)


def compare_estimate(aws, name, workload, shard_count, *flags):
    directory = workload.build_archive()
    print_heading(name)
    for store, archive in {"directory": directory, "S3": f"s3://archive/{directory.name}"}.items():
        reset_target(aws, shard_count, max_record_kib=10240)
        estimated, played = (run_command(aws, verb, archive, *flags) for verb in ("estimate", "play"))
        label = f"{store}: estimate ({estimated.json()['limited_by']}), s, to sending"
        print_estimate_row(label, estimated.json()["seconds"], played.json()["seconds"])
        print_row(f"{store}: seconds to run estimate", estimated.wall_seconds)
        print_row(f"{store}: CPU seconds of play", played.cpu_seconds)
        print_row(f"{store}: peak MB of play", played.peak_megabytes)


def print_estimate_row(label, estimated_seconds, actual_seconds):
    print_row(label, estimated_seconds, baseline=actual_seconds, at_least=0.85, at_most=1.15)


if __name__ == "__main__":
    ARCHIVE_DIRECTORY.mkdir(parents=True, exist_ok=True)
    settings = {"latency": LATENCY_SECONDS, "s3_latency": LATENCY_SECONDS, "buckets": {"archive": ARCHIVE_DIRECTORY}}
    with FakeAws(store=False, **settings) as aws:
        for benchmark in select_benchmarks(
            measure_rate,
            measure_cpu,
            measure_workers,
            measure_eventual,
            measure_aggregate,
            measure_memory,
            measure_faults,
            measure_estimates,
            measure_tiny_chunks,
        ):
            benchmark(aws)
