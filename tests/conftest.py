"""Fixtures for every test. None can reach a real AWS account.

def test_something(aws, make_stream, make_bucket):
    stream, bucket = make_stream(shards=2), make_bucket()
    aws.create_client("kinesis").put_record(StreamName=stream, PartitionKey="a", Data=b"hi")
    run("kinesis-vcr", "status", "--source-stream", stream, "--bucket", bucket)
"""

import os
from uuid import uuid4

import pytest
from hypothesis import HealthCheck, settings

from kinesis_vcr.emulator.aws import LocalAws
from kinesis_vcr.emulator.process import build_environment
from tests.support.fake_aws import FakeAws

DEAD_ENDPOINT = "http://127.0.0.1:1"
# A short run spends most of its CPU on compiling code that it will never need.
_CHEAP_JVM = {"JAVA_TOOL_OPTIONS": "-XX:TieredStopAtLevel=1"}

settings.register_profile(
    "repeatable",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=[HealthCheck.too_slow, HealthCheck.function_scoped_fixture],
)
settings.load_profile("repeatable")


def _set_environment(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


def _reset_environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith(("AWS_", "VCR_"))]:
        monkeypatch.delenv(name)
    no_files = dict.fromkeys(["AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE", "BOTO_CONFIG"], os.devnull)
    _set_environment(monkeypatch, no_files | _CHEAP_JVM | build_environment(DEAD_ENDPOINT))


@pytest.fixture(autouse=True, scope="session")
def _isolated_session():
    """Cover the fixtures that are set up before any one test's."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        _reset_environment(monkeypatch)
        yield


@pytest.fixture(autouse=True)
def _isolated_test(monkeypatch):
    _reset_environment(monkeypatch)


@pytest.fixture(scope="session")
def local_aws():
    """One local AWS for the whole run, so names in it must be unique."""
    with LocalAws() as running:
        yield running


@pytest.fixture
def aws(local_aws, monkeypatch):
    """The local AWS, with the environment pointing at it."""
    _set_environment(monkeypatch, local_aws.environment)
    return local_aws


@pytest.fixture
def fake_aws(monkeypatch):
    """A stand-in of the test's own, with the environment pointing at it."""
    with FakeAws() as running:
        _set_environment(monkeypatch, running.environment)
        yield running


@pytest.fixture
def make_stream(aws):
    """Create a stream and return its name. Keywords go to CreateStream."""
    kinesis = aws.create_client("kinesis")

    def make(shards=1, **options):
        name = f"stream-{uuid4().hex[:12]}"
        kinesis.create_stream(StreamName=name, ShardCount=shards, **options)
        return name

    return make


@pytest.fixture
def make_bucket(aws):
    """Create a bucket and return its name."""
    s3 = aws.create_client("s3")

    def make():
        name = f"bucket-{uuid4().hex[:12]}"
        s3.create_bucket(Bucket=name)
        return name

    return make
