"""Kinesis, DynamoDB and S3 behind a private CA, and behind an HTTP proxy."""

import socket
import ssl
from urllib.parse import urlsplit

import pytest
from botocore.exceptions import ProxyConnectionError

from tests.aws.streams import create_client, create_stream, generate_records, put_records
from tests.integration.harness.round_trip import assert_round_trip, record_stream
from tests.support.commands import run


def test_tls_endpoint_negotiates_http2(tls_aws, certificates):
    context = ssl.create_default_context(cafile=certificates.ca)
    context.set_alpn_protocols(["h2", "http/1.1"])

    with context.wrap_socket(socket.socket(), server_hostname="127.0.0.1") as connection:
        connection.connect(("127.0.0.1", urlsplit(tls_aws).port))
        assert connection.selected_alpn_protocol() == "h2"


def test_upload_over_tls_keeps_its_body(tls_aws, make_bucket):
    """Over TLS, boto3 sends the body with chunked encoding and a trailing checksum."""
    s3, bucket, body = create_client("s3"), make_bucket(), bytes(range(256)) * 10_000

    s3.put_object(Bucket=bucket, Key="object", Body=body)

    assert s3.get_object(Bucket=bucket, Key="object")["Body"].read() == body


def test_proxied_endpoint_refuses_direct_connections(proxied_aws):
    with pytest.raises(ConnectionRefusedError):
        socket.create_connection(("127.0.0.1", urlsplit(proxied_aws.endpoint_url).port), timeout=10)


def test_proxy_checks_credentials(proxied_aws, monkeypatch):
    proxied_aws.required_credentials = "alice:secret"
    monkeypatch.setenv("AWS_MAX_ATTEMPTS", "1")
    with pytest.raises(ProxyConnectionError):
        create_client("dynamodb").list_tables()

    monkeypatch.setenv("HTTPS_PROXY", proxied_aws.url.replace("://", "://alice:secret@"))
    assert "TableNames" in create_client("dynamodb").list_tables()


def test_live_read_through_a_proxy(proxied_aws):
    stream = create_stream(shard_count=2)
    put_records(stream, generate_records(20))

    result = run("kinesis-vcr", "schemas", "1h", "--live", "--source-stream", stream, "--json")

    assert result.json()["total"] == 20


def test_fan_out_round_trip_with_aws_ca_bundle(tls_aws, make_bucket):
    stream, archive, records = create_stream(shard_count=2), f"s3://{make_bucket()}", generate_records(50)
    put_records(stream, records)

    record_stream(stream, archive, len(records), "--retrieval", "fanout")

    assert_round_trip(stream, archive, records)


def test_round_trip_with_https_proxy_alone(proxied_aws, make_bucket, monkeypatch):
    proxied_aws.required_credentials = "alice:secret"
    monkeypatch.setenv("HTTPS_PROXY", proxied_aws.url.replace("://", "://alice:secret@"))
    stream, archive, records = create_stream(shard_count=2), f"s3://{make_bucket()}", generate_records(50)
    put_records(stream, records)

    record_stream(stream, archive, len(records))

    assert_round_trip(stream, archive, records)
    assert set(proxied_aws.requested_targets) == {urlsplit(proxied_aws.endpoint_url).netloc}
