"""The CPU cost of S3 requests through `S3Store`, against botocore's own client.

python -m benchmarks.storage
"""

import os
import random
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.harness import ROUND_COUNT, print_heading, print_row
from kinesis_vcr.runtime.allocator import configure_shared_heap
from kinesis_vcr.runtime.aws import Aws
from kinesis_vcr.storage.store import open_store
from tests.support.fake_aws import FakeAws

SMALL_KEYS = [f"small/{number}" for number in range(2000)]
LARGE_KEYS = ["large"] * 64
THREAD_COUNT = 16


def measure_cpu_ms(function, arguments):
    """Return the CPU milliseconds of one call, while `THREAD_COUNT` threads call `function` with `arguments`."""
    with ThreadPoolExecutor(THREAD_COUNT) as executor:
        start_seconds = time.process_time()
        assert all(executor.map(lambda argument: len(function(argument)), arguments))
        return (time.process_time() - start_seconds) * 1000 / len(arguments)


def compare_cpu(name, function, baseline_function, arguments):
    rounds = [[measure_cpu_ms(each, arguments) for each in (function, baseline_function)] for _ in range(ROUND_COUNT)]
    cpu_ms, baseline_cpu_ms = map(min, zip(*rounds, strict=True))
    print_row(name, cpu_ms, baseline=baseline_cpu_ms, at_most=1)


def main():
    configure_shared_heap()
    with TemporaryDirectory() as directory, FakeAws(buckets={"archive": directory}) as aws:
        Path(directory, "small").mkdir()
        for key in SMALL_KEYS:
            Path(directory, key).write_bytes(bytes(2000))
        Path(directory, "large").write_bytes(random.Random(0).randbytes(8 * 2**20))
        environment = aws.build_child_environment()
        os.environ.clear()
        os.environ.update(environment)
        store = open_store("s3://archive", Aws())
        client = Aws().create_client("s3", max_pool_connections=THREAD_COUNT)

        def read_with_client(key):
            return client.get_object(Bucket="archive", Key=key)["Body"].read()

        def list_with_client(prefix):
            pages = client.get_paginator("list_objects_v2").paginate(Bucket="archive", Prefix=prefix)
            return [entry for page in pages for entry in page["Contents"]]

        print_heading("S3, CPU milliseconds, against botocore's client")
        compare_cpu("read 2 KB", store.read, read_with_client, SMALL_KEYS)
        compare_cpu("read 8 MiB", store.read, read_with_client, LARGE_KEYS)
        compare_cpu("list 2,000 keys", store.list_objects, list_with_client, ["small/"] * 4)


if __name__ == "__main__":
    main()
