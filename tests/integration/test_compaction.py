"""`compact` and `erase` on an S3 implementation that checks signatures and keeps versions."""

from tests.aws.streams import create_client
from tests.support.archives import T0, ArchiveBuilder, get_payloads
from tests.support.commands import run


def write_archive(bucket):
    builder = ArchiveBuilder(f"s3://{bucket}/a b+c")
    shard = builder.open_shard()
    for number in range(3):
        shard.write([("ann", b"erased", T0 + number), ("bob", b"%d" % number, T0 + number)])
    return builder


def test_compact_and_erase_leave_one_segment_with_the_other_records(seaweedfs_bucket):
    builder = write_archive(seaweedfs_bucket)

    assert run("kinesis-vcr", "compact", "--json", *builder.flags).json()["objects_after"] == 1
    assert run("kinesis-vcr", "erase", "--key", "ann", "--yes", "--json", *builder.flags).json()["objects_deleted"] == 1

    run("kinesis-vcr", "verify", "--read-data", *builder.flags)
    assert get_payloads(builder.read()) == [b"0", b"1", b"2"]


def test_erase_reports_the_old_versions_in_a_versioned_bucket(seaweedfs_bucket):
    create_client("s3").put_bucket_versioning(Bucket=seaweedfs_bucket, VersioningConfiguration={"Status": "Enabled"})
    builder = write_archive(seaweedfs_bucket)

    result = run("kinesis-vcr", "erase", "--key", "ann", "--yes", "--json", *builder.flags, status=3).json()

    assert [(obstacle["kind"], len(obstacle["objects"])) for obstacle in result["obstacles"]] == [("old_versions", 6)]
