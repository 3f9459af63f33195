"""Bad input to `record`: one message, and nothing written."""

import socket

import pytest

from kinesis_vcr.record.kcl.lease_table import get_default_table_name
from tests.support.archives import ArchiveBuilder
from tests.support.commands import run

NO_CREDENTIALS = dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"])
NO_REGION = dict.fromkeys(["AWS_REGION", "AWS_DEFAULT_REGION"])


@pytest.fixture
def stream(make_stream):
    return make_stream()


@pytest.fixture
def run_failing_record(aws, stream, tmp_path):
    """A function that runs `record`, checks that it wrote nothing, and returns its one line of error."""

    def run_record(*flags, status=1, env=None):
        before = sorted(tmp_path.rglob("*"))
        settings = {"VCR_SOURCE_STREAM_NAME": stream, "VCR_ARCHIVE": tmp_path / "archive"}
        result = run("kinesis-vcr", "record", *flags, status=status, env=settings | (env or {}))
        assert sorted(tmp_path.rglob("*")) == before
        assert get_default_table_name(stream) not in aws.create_client("dynamodb").list_tables()["TableNames"]
        (line,) = result.stderr.splitlines()
        return line

    return run_record


@pytest.mark.parametrize(
    ("flags", "env", "status", "expected_message"),
    [
        ([], {"VCR_SOURCE_STREAM_NAME": None}, 2, "--source-stream"),
        ([], {"VCR_ARCHIVE": None}, 2, "--bucket"),
        (["--source-stream", "not a name"], {}, 2, "is not a stream name"),
        (["--source-stream", "nope"], {}, 1, "The stream nope does not exist"),
        (["--bucket", "nope"], {}, 1, "The bucket nope does not exist"),
        (["--archive", "/dev/null/archive"], {}, 1, "/dev/null/archive"),
        ([], NO_CREDENTIALS, 1, "no AWS credentials"),
        ([], NO_REGION, 1, "no AWS region"),
        ([], {"PATH": "/nowhere", "JAVA_HOME": None}, 1, "needs Java"),
        (["--from", "soon"], {}, 2, "--from takes trim-horizon, latest or a time"),
        (["--from", "2999-01-01"], {}, 2, "in the future"),
        (["--until", "soon"], {}, 2, "--until takes a time"),
        (["--application-name", "a b"], {}, 2, "cannot name a lease table"),
        (["--metrics-listen", "localhost"], {}, 2, "not an address"),
        (["--properties", "absent.properties"], {}, 2, "Cannot read absent.properties"),
    ],
)
def test_bad_settings(run_failing_record, flags, env, status, expected_message):
    assert expected_message in run_failing_record(*flags, status=status, env=env)


@pytest.mark.parametrize("script", ["echo 'openjdk 21.0.4 2024-07-16'", "echo 'Unrecognized option' >&2; exit 1"])
def test_older_java(run_failing_record, tmp_path, script):
    java = tmp_path / "jdk/bin/java"
    java.parent.mkdir(parents=True)
    java.write_text(f"#!/bin/sh\n{script}\n")
    java.chmod(0o755)

    assert f"needs Java 25 or later, and {java} is older" in run_failing_record(env={"JAVA_HOME": tmp_path / "jdk"})


def test_arn_of_another_account_is_not_resolved_by_name(run_failing_record, stream):
    assert "another account" in run_failing_record(
        "--source-stream", f"arn:aws:kinesis:us-east-1:999999999999:stream/{stream}"
    )


def test_archive_of_an_earlier_stream_of_that_name(run_failing_record, stream, tmp_path):
    """Rule 8 of docs/format.md."""
    ArchiveBuilder(tmp_path / "archive", stream).open_shard()

    assert "belongs to another stream" in run_failing_record()


def test_archive_in_a_newer_format(run_failing_record, stream, tmp_path):
    """Rule 9 of docs/format.md."""
    start = tmp_path / "archive" / stream / "shards" / "shardId-000000000000" / "start.json"
    start.parent.mkdir(parents=True)
    start.write_text('{"format_version": 99}')

    assert "format version 99" in run_failing_record()


def test_metrics_port_in_use(run_failing_record):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        assert "Cannot listen" in run_failing_record("--metrics-listen", listener.getsockname()[1])
