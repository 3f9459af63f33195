"""Moving from the Java tool: its own lease table (KCL 1.6.1) and chunks, taken over by the real daemon."""

import base64
import json
from itertools import groupby
from pathlib import Path

from kinesis_vcr.kinesis import kpl
from kinesis_vcr.kinesis.shards import HASH_SPACE
from kinesis_vcr.model.timestamps import get_now_ms, to_date
from kinesis_vcr.record.kcl.lease_table import get_default_table_name
from tests.deploy.iam import AuditProxy, find_denied_permissions, list_grants, read_policy
from tests.support.archives import make_shard_id
from tests.support.commands import run
from tests.support.daemon import start_recorder

FIXTURE = Path(__file__).parents[1] / "fixtures/java-archive"
HASH_KEYS = [0, HASH_SPACE // 2, 0, HASH_SPACE // 4]  # a hash key of each shard: the first was split into the last two


class JavaRecording:
    """The fixture, written to a local stream. Only its sequence numbers change, to those that this stream assigns."""

    def __init__(self, aws, stream, bucket):
        self.stream, self.bucket, self.table = stream, bucket, get_default_table_name(stream)
        self.kinesis, self.s3, self.dynamodb = (aws.create_client(name) for name in ("kinesis", "s3", "dynamodb"))
        self.payloads, self._new_sequence_numbers = [], {}
        # The first 22 digits of a sequence number identify the fixture's shard.
        by_shard = groupby(sorted(FIXTURE.glob("src/*/*")), key=lambda chunk: chunk.name[:22])
        for shard, (_, chunks) in enumerate(by_shard):
            if shard == 2:
                self.kinesis.split_shard(
                    StreamName=stream, ShardToSplit=make_shard_id(0), NewStartingHashKey=str(HASH_KEYS[3])
                )
            for chunk in chunks:
                self._copy_chunk(shard, chunk)
        self._copy_table()

    def put_record(self, shard, data):
        routing = {"PartitionKey": "k", "ExplicitHashKey": str(HASH_KEYS[shard])}
        return self.kinesis.put_record(StreamName=self.stream, Data=data, **routing)["SequenceNumber"]

    def scan_leases(self):
        return self.dynamodb.scan(TableName=self.table)["Items"]

    def _copy_chunk(self, shard, chunk):
        payloads = [base64.b64decode(line) for line in chunk.read_bytes().splitlines()]
        self.payloads += payloads
        # A chunk ends in an aggregate, of which the Java tool checkpoints only the first part.
        packed = [kpl.pack_aggregate_with_hash_key(HASH_KEYS[shard], ["k"] * 2, payloads[-2:])] if payloads[2:] else []
        records = [*payloads[: -2 if packed else None], *packed] or [b"overwritten"] * 14
        numbers = [self.put_record(shard, record) for record in records]
        self._new_sequence_numbers[chunk.name.partition("-")[2]] = numbers[-1]
        key = f"{self.stream}/{to_date(get_now_ms())}/{numbers[0]}-{numbers[-1]}"
        self.s3.put_object(Bucket=self.bucket, Key=key, Body=chunk.read_bytes())

    def _copy_table(self):
        table = json.loads((FIXTURE / "leases.json").read_text())
        items, capacity = table.pop("Items"), {"ReadCapacityUnits": 10, "WriteCapacityUnits": 10}
        self.dynamodb.create_table(TableName=self.table, ProvisionedThroughput=capacity, **table)
        for item in items:
            checkpoint = (self._new_sequence_numbers | {"SHARD_END": "SHARD_END"})[item["checkpoint"]["S"]]
            self.dynamodb.put_item(TableName=self.table, Item=item | {"checkpoint": {"S": checkpoint}})


def test_recording_resumes_at_the_java_tools_checkpoints_and_keeps_the_table_compatible(aws, make_stream, make_bucket):
    java = JavaRecording(aws, make_stream(shards=2), make_bucket())
    flags, columns = ["--source-stream", java.stream, "--bucket", java.bucket], set(java.scan_leases()[0])
    statuses_before = run("kinesis-vcr", "status", *flags, "--wait", "0", "--json").json()["shards"]
    new_payloads = {shard: b"new in %d" % shard for shard in (1, 2, 3)}
    last_sequence_numbers = {
        make_shard_id(shard): java.put_record(shard, payload) for shard, payload in new_payloads.items()
    }

    def read_checkpoints():
        return {row["leaseKey"]["S"]: row["checkpoint"]["S"] for row in java.scan_leases()}

    with (
        AuditProxy(aws.endpoint) as audit,
        start_recorder(java.stream, f"s3://{java.bucket}", env=audit.environment) as recorder,
    ):
        recorder.wait_for(lambda: last_sequence_numbers.items() <= read_checkpoints().items())
        assert recorder.stop().returncode == 0

    assert [shard["state"] for shard in statuses_before] == ["ended", "dead", "dead", "dead"]
    printed = run("kinesis-vcr", "cat", "2d", *flags, "--allow-gaps").json_lines()
    assert sorted(base64.b64decode(line["data"]) for line in printed) == sorted(
        [*java.payloads, *new_payloads.values()]
    )
    # The one gap is the chunk that the Java tool emptied. The takeover leaves none.
    (gap,) = run("kinesis-vcr", "verify", "--read-data", "--json", *flags, status=3).json()["gaps"]
    assert (
        java.s3.head_object(Bucket=java.bucket, Key=gap["objects"][0].split(f"{java.bucket}/")[-1])["ContentLength"]
        == 0
    )

    # KCL 1.x treats every row as a lease, and accepts one without an owner.
    assert read_checkpoints().keys() <= {make_shard_id(number) for number in range(4)}
    assert all(columns - {"leaseOwner"} <= row.keys() for row in java.scan_leases())

    grants = list_grants(
        read_policy("record", STREAM=java.stream, BUCKET=java.bucket, PREFIX="", LEASE_TABLE=java.table)
    )
    assert find_denied_permissions(audit.required_permissions, grants) == set()
    assert "dynamodb:UpdateTable" in dict(audit.required_permissions)
