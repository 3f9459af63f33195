"""One run of the real daemon: its metrics, the objects that it writes, and `status` beside it."""

import json
import socket
from pathlib import Path
from urllib.request import urlopen

import pyarrow.parquet as pq
from prometheus_client.parser import text_string_to_metric_families

from tests.golden.comparison import assert_golden
from tests.support.commands import run, start

QUICK_PROPERTIES = Path(__file__).parents[2] / "properties/quick.properties"
PARENT_SHARD, CHILD_SHARDS = "shardId-000000000000", ["shardId-000000000001", "shardId-000000000002"]


def get_free_address():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return f"127.0.0.1:{server.getsockname()[1]}"


def fetch_metrics(address):
    """Return the type and the label names of each sample name."""
    with urlopen(f"http://{address}/metrics", timeout=30) as response:
        families = text_string_to_metric_families(response.read().decode())
    return {
        sample.name: {"type": family.type, "labels": sorted(sample.labels)}
        for family in families
        for sample in family.samples
    }


def read_stored_documents(stream_directory):
    index = pq.ParquetFile(min(stream_directory.glob(f"index/*/shard={PARENT_SHARD}/*.parquet")))
    shards = stream_directory / "shards"
    return {
        "start.json": json.loads((shards / CHILD_SHARDS[0] / "start.json").read_text()),
        "end.json": json.loads((shards / PARENT_SHARD / "end.json").read_text()),
        "watermark.json": json.loads((shards / CHILD_SHARDS[0] / "watermark.json").read_text()),
        "index_footer": json.loads(index.metadata.metadata[b"kinesis_vcr"]),
        "index_columns": {field.name: str(field.type) for field in index.schema_arrow},
    }


def test_metrics_status_and_stored_objects(aws, make_stream, tmp_path):
    kinesis, stream, address = aws.create_client("kinesis"), make_stream(), get_free_address()
    kinesis.put_record(StreamName=stream, PartitionKey="key", Data=b"parent")
    kinesis.split_shard(StreamName=stream, ShardToSplit=PARENT_SHARD, NewStartingHashKey=str(2**127))
    for hash_key in (0, 2**127):
        kinesis.put_record(StreamName=stream, PartitionKey="key", ExplicitHashKey=str(hash_key), Data=b"child")
    environment = {"VCR_SOURCE_STREAM_NAME": stream, "VCR_ARCHIVE": tmp_path}
    recorder_environment = environment | {
        "VCR_BUFFER_TIME_MILLIS": 500,
        "VCR_METRICS_LISTEN": address,
        "VCR_PROPERTIES": QUICK_PROPERTIES,
    }

    with start("kinesis-vcr", "record", env=recorder_environment) as recorder:
        recorder.wait_for(lambda: len(list(tmp_path.glob(f"{stream}/????-??-??/[0-9]*"))) == 3)
        status = run("kinesis-vcr", "status", "--json", "--verbose", env=environment)
        metrics = fetch_metrics(address)
        with urlopen(f"http://{address}/healthz", timeout=30) as response:
            assert response.status == 200
        assert recorder.stop().returncode == 0

    assert_golden("metrics", metrics)
    assert_golden("stored-objects", read_stored_documents(tmp_path / stream))
    # The parent's lease is deleted at some time after its children start, so only the children are compared.
    document = status.json()
    document["shards"] = [shard for shard in document["shards"] if shard["shard_id"] in CHILD_SHARDS]
    assert_golden("status", document)
    # The metric filter in deploy/ecs.yaml matches this event.
    log_entries = [json.loads(line) for line in status.stderr.splitlines()]
    (event,) = [entry for entry in log_entries if entry["event"] == "status"]
    assert event["lag_seconds"] == document["lag_seconds"]
