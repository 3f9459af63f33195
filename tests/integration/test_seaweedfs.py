"""An archive on an S3 implementation that uses TLS and checks signatures."""

from tests.aws.streams import create_stream, generate_records, put_records
from tests.integration.harness.round_trip import assert_round_trip, record_stream
from tests.support.commands import run


def test_round_trip_under_a_prefix_that_needs_url_encoding(seaweedfs_bucket):
    stream, records = create_stream(shard_count=2), generate_records(100)
    archive = f"s3://{seaweedfs_bucket}/équipe a+b=c"
    put_records(stream, records)

    record_stream(stream, archive, len(records))

    assert_round_trip(stream, archive, records)


def test_wrong_secret_key_is_reported(seaweedfs_bucket):
    source = ["--source-stream", "orders", "--bucket", seaweedfs_bucket]

    result = run("kinesis-vcr", "verify", *source, env={"AWS_SECRET_ACCESS_KEY": "wrong"}, status=1)

    assert "signature" in result.stderr.lower()


def test_untrusted_certificate_is_reported(seaweedfs_bucket):
    source = ["--source-stream", "orders", "--bucket", seaweedfs_bucket]

    result = run("kinesis-vcr", "verify", *source, env={"AWS_CA_BUNDLE": None}, status=1)

    assert "certificate" in result.stderr.lower()
