"""Each policy in deploy/iam allows every call that its command makes, and no action that the command never uses."""

import shlex
import socket
import uuid

import pytest

from kinesis_vcr.emulator.kinesis import ACCOUNT
from kinesis_vcr.record.kcl.lease_table import get_default_table_name
from tests.deploy.iam import POLICY_DIRECTORY, AuditProxy, find_denied_permissions, list_grants, read_policy
from tests.support.archives import ArchiveBuilder, make_shard_id
from tests.support.commands import run, start
from tests.support.daemon import start_recorder

ROLE_ARN = f"arn:aws:iam::{ACCOUNT}:role/replayer"
GLUE_RECORD = b"\x03\x00" + uuid.UUID(int=7).bytes
# S3 reports an object's lock in the response to HeadObject only to a caller that has these.
LOCK_ACTIONS = {"s3:GetObjectRetention", "s3:GetObjectLegalHold"}

# The policies that each command line takes.
COMMANDS = [
    ("cat", "kinesis-vcr cat 2026-03-01"),
    ("cat", "kinesis-vcr query 'select count(*) from records' 2026-03-01"),
    ("cat", "kinesis-vcr ls"),
    ("verify", "kinesis-vcr verify --read-data"),
    ("estimate", "kinesis-vcr estimate 2026-03-01"),
    ("play", "kinesis-vcr play 2026-03-01"),
    ("play play-state play-role", "kinesis-vcr play 2026-03-01 --state s3://{bucket}/state --target-role-arn {role}"),
    ("put put-s3", "kinesis-vcr put s3://{bucket}/input/ --format lines"),
    ("compact", "kinesis-vcr compact --min-age 0s"),
    ("erase", "kinesis-vcr erase --key erased --yes"),
    ("hotspots", "kinesis-vcr hotspots 2026-03-01"),
    ("schemas", "kinesis-vcr schemas 2026-03-01"),
    ("schemas schemas-glue", "kinesis-vcr schemas 2026-03-01 --glue"),
    ("live", "kinesis-vcr cat 1h --live"),
    ("live put", "kinesis-vcr play 1h --live"),
    ("live-fan-out", "kinesis-vcr hotspots 1h --live --fan-out"),
    ("khs", "khs -stream {stream}"),
]
RECORDER_POLICIES = {"record", "record-direct", "record-fanout", "status"}


class Account:
    """One stream's resources, and an audit of the calls that are made to them."""

    def __init__(self, audit, kinesis, stream, target, bucket):
        self.audit, self.kinesis, self.stream, self.bucket = audit, kinesis, stream, bucket
        self.archive = f"s3://{bucket}/some/prefix"
        self.policy_variables = {
            "STREAM": stream,
            "TARGET_STREAM": target,
            "TARGET_ROLE_ARN": ROLE_ARN,
            "LEASE_TABLE": get_default_table_name(stream),
            "PREFIX": "some/prefix/",
            "STATE_KEY": "state",
            "INPUT_PREFIX": "input/",
            **dict.fromkeys(["BUCKET", "STATE_BUCKET", "INPUT_BUCKET"], bucket),
        }
        settings = {"VCR_SOURCE_STREAM_NAME": stream, "VCR_TARGET_STREAM_NAME": target, "VCR_ARCHIVE": self.archive}
        self.environment = audit.environment | settings
        kinesis.put_record(StreamName=stream, PartitionKey="k", Data=GLUE_RECORD)

    def list_grants(self, policies):
        return {grant for name in policies.split() for grant in list_grants(read_policy(name, **self.policy_variables))}

    def find_unused_actions(self, policies):
        """Assert that `policies` allow every audited call, and return their actions that no call used."""
        grants, permissions = self.list_grants(policies), self.audit.required_permissions
        assert find_denied_permissions(permissions, grants) == set()
        return {action for action, _ in grants} - {action for action, _ in permissions}


@pytest.fixture
def account(aws, make_stream, make_bucket):
    with AuditProxy(aws.endpoint) as audit:
        yield Account(audit, aws.create_client("kinesis"), make_stream(), make_stream(), make_bucket())


def test_every_policy_is_tested():
    tested_names = {name for policies, _ in COMMANDS for name in policies.split()} | RECORDER_POLICIES

    assert {path.stem for path in POLICY_DIRECTORY.iterdir()} == tested_names


def test_only_compact_and_erase_may_delete_objects():
    assert {path.stem for path in POLICY_DIRECTORY.iterdir() if "s3:Delete" in path.read_text()} == {"compact", "erase"}


@pytest.mark.parametrize(("policies", "command_line"), COMMANDS)
def test_a_command_s_policies(aws, account, policies, command_line, tmp_path):
    builder = ArchiveBuilder(account.archive, account.stream)
    builder.open_shard().write([(key, GLUE_RECORD, builder.began_at + 1) for key in ("kept", "erased")])
    aws.create_client("s3").put_object(Bucket=account.bucket, Key="input/lines", Body=b"payload\n")
    arguments = shlex.split(command_line.format(bucket=account.bucket, stream=account.stream, role=ROLE_ARN))

    run(*arguments, env=account.environment, cwd=tmp_path)

    assert account.find_unused_actions(policies) - LOCK_ACTIONS == set()


def test_record_and_status(account, tmp_path):
    """With the metrics that the daemon sends on AWS, and a split, after which it deletes a lease."""
    # If the daemon ignored its CloudWatch endpoint, it could still resolve no host name but this machine's.
    hosts_file = tmp_path / "hosts"
    hosts_file.write_text(f"127.0.0.1 localhost {socket.gethostname()}\n")
    java_options = f"-XX:TieredStopAtLevel=1 -Djdk.net.hosts.file={hosts_file}"
    environment = account.environment | {"JAVA_TOOL_OPTIONS": java_options}
    properties = {"metricsLevel": "SUMMARY", "metricsBufferTimeMillis": 500}

    with start_recorder(account.stream, account.archive, properties=properties, env=environment) as recorder:
        recorder.wait_until_recording()
        account.kinesis.split_shard(StreamName=account.stream, ShardToSplit=make_shard_id(0), NewStartingHashKey="9")
        recorder.wait_until_recording(shards=3)
        recorder.wait_for(lambda: any(call.service == "monitoring" for call in account.audit.calls))
        assert recorder.stop().returncode == 0

    # UpdateTable adds the index to the Java tool's table (test_takeover.py). DeleteItem follows minutes after a split.
    assert account.find_unused_actions("record") <= {"dynamodb:UpdateTable", "dynamodb:DeleteItem"}

    account.audit.calls.clear()
    run("kinesis-vcr", "status", env=account.environment)
    assert account.find_unused_actions("status") == set()


def test_the_direct_engine_and_its_status(account):
    environment = account.environment | {"VCR_ENGINE": "direct"}

    run("kinesis-vcr", "record", "--until", "now", env=environment)
    run("kinesis-vcr", "status", "--wait", "0", env=environment, status=None)

    assert account.find_unused_actions("record-direct") == set()


@pytest.mark.parametrize(("engine", "policy"), [("kcl", "record"), ("direct", "record-direct")])
def test_record_with_fan_out(account, engine, policy):
    arguments = ["--retrieval", "fanout", "--engine", engine]
    if engine == "kcl":
        recorder = start_recorder(account.stream, account.archive, *arguments, env=account.environment)
    else:
        recorder = start("kinesis-vcr", "record", *arguments, env=account.environment)
    with recorder:
        recorder.wait_for(lambda: any(call.target == "SubscribeToShard" for call in account.audit.calls))
        assert recorder.stop().returncode == 0

    unused_actions = account.find_unused_actions(f"{policy} record-fanout")
    assert unused_actions.isdisjoint(action for action, _ in account.list_grants("record-fanout"))
