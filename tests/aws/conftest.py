"""Fixtures that use the AWS account of the profile named by --aws-profile, and no other credentials."""

import os
import signal
from contextlib import ExitStack, suppress
from typing import NamedTuple
from uuid import uuid4

import boto3
import pytest
from botocore.exceptions import BotoCoreError, ClientError

from tests.aws.streams import create_client, create_stream
from tests.support.commands import wait_until

# Read at import, before the fixtures in tests/conftest.py replace the AWS variables. None of them is a credential.
_PRESERVED_VARIABLES = {
    name: os.environ[name]
    for name in ["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "AWS_CA_BUNDLE"]
    if name in os.environ
}
_KCL_TABLE_SUFFIXES = ["", "-WorkerMetricStats", "-CoordinatorState"]


class Resources(NamedTuple):
    source_stream: str
    target_stream: str
    bucket: str
    application_name: str


def pytest_addoption(parser):
    parser.addoption("--aws-profile", help="the AWS profile in whose account tests/aws creates resources")


@pytest.fixture
def account(request, monkeypatch):
    """Make the profile the only source of credentials, region and endpoints, and return the account's ID."""
    profile = request.config.getoption("--aws-profile", None)
    if not profile:
        pytest.fail("No AWS profile was named. Run `make test-aws PROFILE=name`.", pytrace=False)
    for name in [name for name in os.environ if name.startswith("AWS_")]:
        monkeypatch.delenv(name)
    # Otherwise a profile without credentials would fall back to the host's instance role.
    variables = _PRESERVED_VARIABLES | {"AWS_PROFILE": profile, "AWS_EC2_METADATA_DISABLED": "true"}
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    try:
        if not boto3.Session().region_name:
            pytest.fail(f"The profile {profile!r} has no region.", pytrace=False)
        return create_client("sts").get_caller_identity()["Account"]
    except (BotoCoreError, ClientError) as error:
        raise pytest.fail.Exception(f"Cannot use the profile {profile!r}: {error}", pytrace=False) from None


@pytest.fixture
def resources(account):
    """Each deletion is registered before the creation, and runs even if another deletion fails."""
    prefix = f"kinesis-vcr-test-{uuid4().hex[:12]}"
    names = Resources(f"{prefix}-source", f"{prefix}-target", prefix, prefix)
    print(f"\nCreating {prefix}* in account {account}, region {boto3.Session().region_name}")
    with ExitStack() as stack:
        # Raise KeyboardInterrupt on SIGTERM too, so that a cancelled CI job still deletes its resources.
        stack.callback(signal.signal, signal.SIGTERM, signal.signal(signal.SIGTERM, signal.default_int_handler))
        stack.callback(_delete_bucket, names.bucket)
        _create_bucket(names.bucket)
        for stream in [names.source_stream, names.target_stream]:
            stack.callback(_delete_stream, stream)
            create_stream(shard_count=2, name=stream)
        for suffix in _KCL_TABLE_SUFFIXES:
            stack.callback(_delete_table, names.application_name + suffix)
        yield names
    print(f"\nDeleted {prefix}*")


def _create_bucket(bucket):
    s3 = create_client("s3")
    if s3.meta.region_name == "us-east-1":  # S3 refuses this region as a LocationConstraint
        s3.create_bucket(Bucket=bucket)
    else:
        s3.create_bucket(Bucket=bucket, CreateBucketConfiguration={"LocationConstraint": s3.meta.region_name})


def _delete_bucket(bucket):
    s3 = create_client("s3")
    with suppress(s3.exceptions.NoSuchBucket):
        for page in s3.get_paginator("list_objects_v2").paginate(Bucket=bucket):
            for entry in page.get("Contents", []):
                s3.delete_object(Bucket=bucket, Key=entry["Key"])
        s3.delete_bucket(Bucket=bucket)


def _delete_stream(stream):
    kinesis = create_client("kinesis")
    _delete_when_active(kinesis, lambda: kinesis.delete_stream(StreamName=stream))


def _delete_table(table):
    dynamodb = create_client("dynamodb")
    _delete_when_active(dynamodb, lambda: dynamodb.delete_table(TableName=table))


def _delete_when_active(client, delete):
    """Kinesis and DynamoDB refuse to delete a resource that is being created or updated."""

    def try_delete():
        try:
            with suppress(client.exceptions.ResourceNotFoundException):
                delete()
        except client.exceptions.ResourceInUseException:
            return False
        return True

    wait_until(try_delete, 600, 2)
