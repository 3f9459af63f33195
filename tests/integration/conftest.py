"""Fixtures that run third-party servers on loopback. Every test in this directory is marked `integration`.

    make test-integration
    .venv/bin/pytest -m integration tests/integration/test_seaweedfs.py

A server is installed on first use and started once per run, so names in it must be unique. The AWS fixtures set
environment variables, which the commands and `create_client` read. A service that no fixture replaces is the local AWS.

| Fixture | Value | Effect |
|---|---|---|
| `seaweedfs_bucket` | A new bucket's name | S3 is SeaweedFS, with TLS and signature checks. Sets AWS_CA_BUNDLE |
| `kinesis_mock` | Its URL | Kinesis is kinesis-mock |
| `tls_aws` | The HTTPS URL | The local AWS is behind Traefik, with HTTP/2. Sets AWS_CA_BUNDLE |
| `proxied_aws` | A `ConnectProxy` | As `tls_aws`, but reachable only through HTTPS_PROXY, which it sets |
| `registry_url` | The URL for `--registry` | Apicurio's Confluent-compatible API |
| `kafka_broker` | A `SecureBroker` | `addresses` has PLAINTEXT, SSL, SASL_PLAINTEXT, SASL_SSL, MTLS and IAM |
| `certificates` | A `Certificates` | The private CA's files. Its client certificate is valid for MTLS |

Kafka's own certificate is `kafka_broker.certificate`; its `user` and `password` work with PLAIN and both SCRAM
mechanisms. `harness.producers` builds KPL aggregates and Avro, JSON Schema and Protobuf payloads.

    def test_something(kinesis_mock, seaweedfs_bucket):
        stream, archive, records = create_stream(shard_count=2), f"s3://{seaweedfs_bucket}", generate_records(50)
        put_records(stream, records)  # these three are in tests.aws.streams
        record_stream(stream, archive, len(records))  # these two are in harness.round_trip
        assert_round_trip(stream, archive, records)
"""

import os
from pathlib import Path
from uuid import uuid4

import pytest

from tests.aws.streams import create_client
from tests.integration.harness import servers
from tests.integration.harness.certificates import write_certificates
from tests.integration.harness.connect_proxy import run_connect_proxy
from tests.integration.harness.secure_broker import SecureBroker


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.integration)
            # The first test that needs a server also downloads it.
            item.add_marker(pytest.mark.timeout(600))


@pytest.fixture(autouse=True, scope="session")
def _loopback_proxy_exemption():
    """A developer's proxy is needed for downloads, but must not receive the loopback traffic."""
    with pytest.MonkeyPatch.context() as monkeypatch:
        for name in ["no_proxy", "NO_PROXY"]:
            monkeypatch.setenv(name, ",".join(filter(None, [os.environ.get(name), "127.0.0.1"])))
        yield


@pytest.fixture(scope="session")
def certificates(tmp_path_factory):
    return write_certificates(tmp_path_factory.mktemp("certificates"))


@pytest.fixture(scope="session")
def seaweedfs_url(tmp_path_factory, certificates, local_aws):
    """It accepts the local AWS's access key, so one identity works for every service."""
    credentials = [local_aws.environment[name] for name in ["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"]]
    with servers.run_seaweedfs(tmp_path_factory.mktemp("seaweedfs"), certificates, *credentials) as url:
        yield url


@pytest.fixture
def seaweedfs_bucket(aws, seaweedfs_url, certificates, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_S3", seaweedfs_url)
    monkeypatch.setenv("AWS_CA_BUNDLE", str(certificates.ca))
    bucket = f"bucket-{uuid4().hex[:12]}"
    create_client("s3").create_bucket(Bucket=bucket)
    return bucket


@pytest.fixture(scope="session")
def kinesis_mock_url(tmp_path_factory):
    with servers.run_kinesis_mock(tmp_path_factory.mktemp("kinesis-mock")) as url:
        yield url


@pytest.fixture
def kinesis_mock(aws, kinesis_mock_url, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_KINESIS", kinesis_mock_url)
    return kinesis_mock_url


@pytest.fixture(scope="session")
def tls_aws_url(tmp_path_factory, certificates, local_aws):
    with servers.run_tls_terminator(tmp_path_factory.mktemp("traefik"), certificates, local_aws.endpoint) as url:
        yield url


@pytest.fixture
def tls_aws(aws, tls_aws_url, certificates, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL", tls_aws_url)
    monkeypatch.setenv("AWS_CA_BUNDLE", str(certificates.ca))
    return tls_aws_url


@pytest.fixture
def proxied_aws(tls_aws, monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    with run_connect_proxy(tls_aws) as proxy:
        monkeypatch.setenv("AWS_ENDPOINT_URL", proxy.endpoint_url)
        monkeypatch.setenv("HTTPS_PROXY", proxy.url)
        yield proxy


@pytest.fixture(scope="session")
def registry_url(tmp_path_factory):
    with servers.run_apicurio(tmp_path_factory.mktemp("apicurio")) as url:
        yield url


@pytest.fixture(scope="session")
def kafka_broker(certificates):
    with SecureBroker(certificates) as broker:
        broker.create_scram_user()
        yield broker
