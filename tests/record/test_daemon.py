"""The daemon's jars, log and environment."""

import shutil
import subprocess
import sys
from pathlib import Path
from zipfile import ZipFile

import pytest

from kinesis_vcr.record.kcl.daemon import JAR_DIRECTORY, check_jars, parse_log_line
from kinesis_vcr.record.kcl.properties import PROPERTIES_DIRECTORY
from kinesis_vcr.record.kcl.settings import build_proxy_environment, is_aws_endpoint, read_ca_certificates
from kinesis_vcr.runtime.aws import Aws
from kinesis_vcr.runtime.errors import VcrError

ENDPOINTS = {"kinesisEndpoint": "https://kinesis.example", "dynamoDBEndpoint": "https://dynamodb.internal.example"}


def read_jar_entries(path):
    with ZipFile(path) as jar:
        return {name: jar.read(name) for name in jar.namelist()}


@pytest.mark.skipif(not shutil.which("javac"), reason="needs a JDK")
def test_committed_jar_is_built_from_the_source(tmp_path):
    subprocess.run([Path(__file__).parents[2] / "daemon/build", sys.executable, tmp_path / "built.jar"], check=True)

    assert read_jar_entries(tmp_path / "built.jar") == read_jar_entries(PROPERTIES_DIRECTORY / "recorder-daemon.jar")


def test_missing_and_damaged_jars_are_named(tmp_path):
    with pytest.raises(VcrError, match="jars are missing"):
        check_jars(tmp_path)

    (multilang_jar,) = JAR_DIRECTORY.glob("*-multilang-*.jar")
    shutil.copy(multilang_jar, tmp_path)
    (tmp_path / "empty.jar").touch()
    (tmp_path / "partial.jar").write_bytes(multilang_jar.read_bytes()[:5000])
    with pytest.raises(VcrError, match=r"empty or truncated: empty\.jar, partial\.jar\."):
        check_jars(tmp_path)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("WARN\tScheduler\tLease lost \n", ("warning", "Scheduler", "Lease lost")),
        ("ERROR\tShutdownTask\tINFO is not its level\n", ("error", "ShutdownTask", "INFO is not its level")),
        ("Picked up JAVA_TOOL_OPTIONS: -Xss1m\n", ("debug", "JVM", "Picked up JAVA_TOOL_OPTIONS: -Xss1m")),
        ('Cannot write message {"action":"processRecords","records":[]}', ("warning", "JVM", "Cannot write message")),
    ],
)
def test_log_lines_keep_their_level(line, expected):
    assert parse_log_line(line) == expected


@pytest.mark.parametrize(
    ("aws", "expected"),
    [
        (Aws(region="eu-west-1"), True),
        (Aws(region="cn-north-1"), True),
        (Aws(endpoint_url="http://127.0.0.1:1"), False),
        (Aws(endpoint_url="https://localhost:1/.amazonaws.com"), False),
    ],
)
def test_emulator_is_distinguished_from_aws(monkeypatch, aws, expected):
    """The daemon would send an emulator's metrics to the real CloudWatch. Creating a client sends no request."""
    monkeypatch.delenv("AWS_ENDPOINT_URL")

    assert is_aws_endpoint(aws.create_client("kinesis").meta.endpoint_url) == expected


@pytest.mark.parametrize(
    ("variables", "expected_proxy", "expected_direct_hosts"),
    [
        ({"https_proxy": "proxy:3128"}, "http://proxy:3128", ""),
        ({"https_proxy": "http://p:1", "http_proxy": "http://other:2"}, "http://p:1", ""),
        ({"https_proxy": "http://p:1", "no_proxy": "a, .internal.example"}, "http://p:1", "dynamodb.internal.example"),
        ({"https_proxy": "http://p:1", "no_proxy": "*"}, None, None),
        ({"http_proxy": "http://p:1"}, None, None),
    ],
)
def test_daemon_gets_the_proxy_that_boto3_would_use(monkeypatch, variables, expected_proxy, expected_direct_hosts):
    for name in ("http_proxy", "https_proxy", "no_proxy"):
        monkeypatch.setenv(name, variables.get(name, ""))

    environment = build_proxy_environment(ENDPOINTS)

    assert (environment.get("HTTP_PROXY"), environment.get("NO_PROXY")) == (expected_proxy, expected_direct_hosts)


def test_ca_bundle_of_a_profile_is_reduced_to_its_certificates(monkeypatch, tmp_path):
    certificate = b"-----BEGIN CERTIFICATE-----\r\nMIIB\r\n-----END CERTIFICATE-----"
    key = b"-----BEGIN PRIVATE KEY-----\nAA\n-----END PRIVATE KEY-----"
    (tmp_path / "ca.pem").write_bytes(b"\xef\xbb\xbf" + certificate + b"\n# comment\n" + key)
    (tmp_path / "config").write_text(f"[profile ops]\nca_bundle = {tmp_path / 'ca.pem'}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))

    assert read_ca_certificates(Aws(profile="ops").create_session()) == certificate + b"\n"
