"""Record, verify and replay in an AWS account: `make test-aws PROFILE=name`."""

import pytest

from tests.aws.streams import generate_records, group_by_key, put_records, read_stream, wait_until_archived
from tests.support.commands import run, start

pytestmark = [pytest.mark.aws, pytest.mark.timeout(1200, func_only=True)]


def test_record_verify_and_replay(resources, tmp_path):
    stream, archive, records = resources.source_stream, f"s3://{resources.bucket}", generate_records(200)
    source = ["--source-stream", stream, "--archive", archive]
    properties = tmp_path / "recorder.properties"
    properties.write_text("metricsLevel = NONE\n")  # CloudWatch metrics cannot be deleted
    options = ["--application-name", resources.application_name, "--buffer-time", 2000, "--properties", properties]
    put_records(stream, records)

    with start("kinesis-vcr", "record", *source, *options) as recorder:
        # A first start creates three DynamoDB tables and a secondary index, which can take minutes.
        wait_until_archived(recorder, stream, archive, len(records), timeout=900)
        assert recorder.stop().returncode == 0
    run("kinesis-vcr", "verify", "--read-data", *source)
    run("kinesis-vcr", "play", "1h", *source, "--target-stream", resources.target_stream)

    assert group_by_key(read_stream(resources.target_stream, len(records))) == group_by_key(records)
