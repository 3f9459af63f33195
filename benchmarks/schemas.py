"""Measure schema statistics: `python -m benchmarks.schemas [archive] [shapes] [kafka]`. Kafka needs Java and Maven."""

import base64
import sys
from functools import partial
from pathlib import Path
from random import Random
from tempfile import TemporaryDirectory
from typing import NamedTuple
from uuid import uuid4

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.harness import CACHE_DIRECTORY, build_once, measure, print_heading, print_row, select_benchmarks
from kinesis_vcr.payloads.rows import build_rows
from tests.support.archives import T0, ArchiveBuilder
from tests.support.fake_aws import FakeAws
from tests.support.kafka import PARTITION_COUNT, ApacheBroker, KafkaMessage
from tests.support.schema_payloads import frame_glue, frame_number

ARCHIVES_DIRECTORY = CACHE_DIRECTORY / "schemas"
FRAMED_PAYLOADS = (
    [frame_number(1)] * 60 + [frame_number(3)] * 25 + [frame_glue()] * 10 + [b'{"a":1}'] * 4 + [frame_number(2)]
)
MESSAGE_COUNT = 10_000_000
POLLED_MESSAGE_COUNT = 1_000_000

POLL_LOOP = """
import collections, sys, confluent_kafka
address, topic, count = sys.argv[1:]
settings = {"bootstrap.servers": address, "group.id": "plain", "auto.offset.reset": "earliest"}
consumer = confluent_kafka.Consumer(settings)
consumer.subscribe([topic])
id_counts, remaining_count = collections.Counter(), int(count)
while remaining_count:
    if message := consumer.poll(1):
        id_counts[message.value()[1:5]] += 1
        remaining_count -= 1
consumer.close()
"""

# The library's limit for one process: it consumes with the command's properties, and discards the messages.
CONSUME_LOOP = """
import sys, confluent_kafka
from kinesis_vcr.sources.kafka.settings import KafkaSettings
address, topic, count = sys.argv[1:]
properties = KafkaSettings(bootstrap=address).build_properties() | {"enable.partition.eof": False}
consumer = confluent_kafka.Consumer(properties)
partitions = consumer.list_topics(topic).topics[topic].partitions
consumer.assign([confluent_kafka.TopicPartition(topic, partition, 0) for partition in partitions])
remaining_count = int(count)
while remaining_count:
    remaining_count -= len(consumer.consume(min(remaining_count, 500), 1))
consumer.close()
"""


class Shape(NamedTuple):
    shard_count: int
    chunks_per_shard: int
    records_per_chunk: int
    is_unframed: bool = False

    @property
    def record_count(self):
        return self.shard_count * self.chunks_per_shard * self.records_per_chunk


def write_archive(shape, directory):
    """Write one hour of records. Within a chunk, each record has its own key of 32 hexadecimal digits."""
    rng, size, builder = np.random.default_rng(0), shape.records_per_chunk, ArchiveBuilder(directory)
    payloads = [b"\0" + Random(seed).randbytes(8) for seed in range(100_000)] if shape.is_unframed else FRAMED_PAYLOADS
    keys = pa.array([rng.bytes(16).hex() for _ in range(size)])
    data = pa.array(map(base64.b64encode, payloads), pa.string())
    interval_ms = 3_600_000 / (shape.chunks_per_shard * size)
    for shard_index in range(shape.shard_count):
        shard = builder.open_shard(shard_index, of=shape.shard_count)
        for chunk_index in range(shape.chunks_per_shard):
            indexes = np.arange(chunk_index * size, (chunk_index + 1) * size)
            digits = pa.array(10**18 + indexes * 10**10 + rng.integers(10**10, size=size)).cast(pa.string())
            sequences = pc.binary_join_element_wise(f"49{shard_index:09}", digits, "0" * 26, "")
            times_ms = T0 + (indexes * interval_ms).astype(np.int64)
            chunk_data = data.take(rng.integers(len(data), size=size))
            shard.write_rows(build_rows(sequences, np.zeros(size, np.int32), keys, times_ms, chunk_data))


def build_archive(shape):
    return build_once(ARCHIVES_DIRECTORY / "-".join(map(str, shape)), partial(write_archive, shape))


def run_schemas(location, expected_count, *flags, window=("2026-03-01",), env=None):
    source_flags = ["--archive", location, "--source-stream", "orders"]
    measurement = measure(["kinesis-vcr", "schemas", *window, "--json", *source_flags, *flags], env=env)
    assert measurement.json()["total"] == expected_count
    return measurement


def print_memory_growth(title, large, small):
    print_row(f"{title}, against a tenth", large.peak_megabytes, baseline=small.peak_megabytes, at_most=1.25)


def measure_archive(output_directory):
    print_heading("Archive, 40M records in 20 shards")
    shape = Shape(20, 40, 50_000)
    count, run = shape.record_count, partial(run_schemas, build_archive(shape))
    run(count)  # loads the indexes into the page cache
    print_row("records/s", count / run(count).wall_seconds, at_least=10e6)
    one_process, tenth_flags = run(count, "--workers", 1), ["--shard-ids", "0,1", "--workers", 1]
    print_row("records/s in one process", count / one_process.wall_seconds)
    print_memory_growth("peak MB", one_process, run(count // 10, *tenth_flags))
    print_row("records/s with --chart", count / run(count, "--out", output_directory / "pie.html").wall_seconds)
    # A position takes 140 bytes of disk, so --store is measured on a tenth of the records.
    store_flags = [*tenth_flags, "--path", output_directory / "positions.json"]
    with_store = run(count // 10, *store_flags)
    print_row("records/s with --store, 4M records", count // 10 / with_store.wall_seconds)
    small = run(count // 100, *store_flags, window=["2026-03-01T12:00", "2026-03-01T12:06"])
    print_memory_growth("peak MB with --store", with_store, small)


def measure_shapes(_output_directory):
    print_heading("Archive shapes, seconds")
    wide_shape = Shape(1000, 1, 5000)
    for title, shape in {
        "1 shard, 5 chunks of 1M records": Shape(1, 5, 1_000_000),
        "1M unframed records, 100,000 IDs": Shape(1, 20, 50_000, is_unframed=True),
        "50,000 chunks of 2 records": Shape(10, 5000, 2),
        "1,000 shards, a chunk of 5,000 each": wide_shape,
    }.items():
        print_row(title, run_schemas(build_archive(shape), shape.record_count).wall_seconds)
    with FakeAws(buckets={"archive": build_archive(wide_shape)}, s3_latency=0.02) as aws:
        on_s3 = run_schemas("s3://archive", wide_shape.record_count, env=aws.build_child_environment())
    print_row("the same on S3 with 20 ms latency", on_s3.wall_seconds)


def create_topic(broker, message_count):
    values = [payload.ljust(200, b"x") for payload in FRAMED_PAYLOADS]
    return broker.create_topic(
        KafkaMessage(
            values[index * 37 % len(values)], b"key-%d" % (index % 9973), None, index // 1000 % PARTITION_COUNT
        )
        for index in range(message_count)
    )


def measure_kafka(output_directory):
    print_heading("Apache Kafka, 200 B messages")
    with ApacheBroker() as broker:
        topic = create_topic(broker, MESSAGE_COUNT)

        def run(*flags, limit=MESSAGE_COUNT, address=broker.address):
            topic_flags = ["--bootstrap", address, "--topic", topic, "--group", uuid4().hex, "--limit", limit]
            measurement = measure(["schema-registry-statistics", *topic_flags, "--json", *flags])
            assert measurement.json()["total"] == limit
            return measurement

        small = run(limit=MESSAGE_COUNT // 10)  # also warms up the broker
        polled = measure([sys.executable, "-c", POLL_LOOP, broker.address, topic, POLLED_MESSAGE_COUNT])
        consumed = measure([sys.executable, "-c", CONSUME_LOOP, broker.address, topic, MESSAGE_COUNT])
        default, one_process = run(), run("--workers", 1)
        with_tls = run("--cert", broker.certificate, address=broker.addresses["SSL"])
        with_store = run("--path", output_directory / "offsets.json")
    poll_rate = POLLED_MESSAGE_COUNT / polled.wall_seconds
    print_row(
        "messages/s, against a poll() loop", MESSAGE_COUNT / default.wall_seconds, baseline=poll_rate, at_least=18
    )
    for title, measurement in {
        "with --workers 1": one_process,
        "one consumer, counting nothing": consumed,
        "with TLS": with_tls,
        "with --store": with_store,
    }.items():
        print_row(f"  {title}", MESSAGE_COUNT / measurement.wall_seconds, baseline=poll_rate)
    poll_cpu_rate = POLLED_MESSAGE_COUNT / polled.cpu_seconds
    print_row("messages per CPU second", MESSAGE_COUNT / default.cpu_seconds, baseline=poll_cpu_rate)
    print_memory_growth("peak MB in one process", one_process, small)
    print_row("peak MB with --store", with_store.peak_megabytes)


if __name__ == "__main__":
    for benchmark in select_benchmarks(measure_archive, measure_shapes, measure_kafka):
        with TemporaryDirectory() as directory:
            benchmark(Path(directory))
