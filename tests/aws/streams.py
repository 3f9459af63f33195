"""Write, record and read streams at whichever endpoints the environment names. A record is (partition key, payload)."""

import base64
from collections import defaultdict
from uuid import uuid4

import boto3

from tests.support.commands import run, wait_until


def create_client(service):
    """Use a new session, because boto3's default session caches the environment of an earlier test."""
    return boto3.Session().client(service)


def create_stream(shard_count=1, name=None):
    name = name or f"stream-{uuid4().hex[:12]}"
    create_client("kinesis").create_stream(StreamName=name, ShardCount=shard_count)
    wait_until_active(name)
    return name


def wait_until_active(stream):
    waiter = create_client("kinesis").get_waiter("stream_exists")
    waiter.wait(StreamName=stream, WaiterConfig={"Delay": 1, "MaxAttempts": 180})


def generate_records(count, start=0):
    """Distinct binary payloads under 10 non-ASCII partition keys."""
    return [(f"clé-{index % 10}", b"\xff\x00record %d" % index) for index in range(start, start + count)]


def put_records(stream, records):
    """Send one record per call, because PutRecords does not guarantee order."""
    kinesis = create_client("kinesis")
    for partition_key, payload in records:
        kinesis.put_record(StreamName=stream, PartitionKey=partition_key, Data=payload)


def read_stream(stream, expected_count):
    """Read a stream that was never resharded, until each shard is caught up and `expected_count` records were read."""
    kinesis = create_client("kinesis")
    iterators = [
        kinesis.get_shard_iterator(StreamName=stream, ShardId=shard["ShardId"], ShardIteratorType="TRIM_HORIZON")[
            "ShardIterator"
        ]
        for shard in kinesis.list_shards(StreamName=stream)["Shards"]
    ]
    records = []

    def read_pages():
        pages = [kinesis.get_records(ShardIterator=iterator) for iterator in iterators]
        iterators[:] = [page["NextShardIterator"] for page in pages]
        records.extend((record["PartitionKey"], record["Data"]) for page in pages for record in page["Records"])
        is_caught_up = not any(page["Records"] or page["MillisBehindLatest"] for page in pages)
        return is_caught_up and len(records) >= expected_count

    wait_until(read_pages, 60, 0.25)
    return records


def read_archive(stream, archive):
    """Return what `cat` prints for the last hour, whatever its exit status: a recorder may still be writing."""
    result = run("kinesis-vcr", "cat", "1h", "--source-stream", stream, "--archive", archive, status=None)
    if result.returncode:
        print(result.stderr)
    return [(line["partition_key"], base64.b64decode(line["data"])) for line in result.json_lines()]


def wait_until_archived(recorder, stream, archive, expected_count, timeout=120):
    def is_archived():
        assert recorder.process.poll() is None, f"the recorder exited with status {recorder.process.returncode}"
        return len(read_archive(stream, archive)) >= expected_count

    wait_until(is_archived, timeout, 2)


def group_by_key(records):
    """Map each partition key to its payloads in order. Order across keys is not guaranteed."""
    payloads_by_key = defaultdict(list)
    for partition_key, payload in records:
        payloads_by_key[partition_key].append(payload)
    return dict(payloads_by_key)
