from itertools import product

import pytest
from botocore.exceptions import ClientError

KEYS = ["a-b", "a.b/c", "a/1", "a/10", "a/9", "a/b/c", "a/b/d e+é", "a/date=1/x", "a0", "b/z"]


@pytest.fixture
def s3(fake_aws, tmp_path):
    fake_aws.configure(buckets={"bucket": tmp_path})
    return fake_aws.create_client("s3")


def test_listings_agree_with_the_sorted_keys(fake_aws, s3, tmp_path):
    (tmp_path / "a/empty").mkdir(parents=True)
    for key in KEYS:
        s3.put_object(Bucket="bucket", Key=key, Body=b"")
    fake_aws.configure(keys_per_page=2)

    for prefix, after, delimiter in product(["", "a", "a/", "a/b", "a/1", "c/"], ["", "a/1", "a/b/c", "a0"], ["", "/"]):
        paginator = s3.get_paginator("list_objects_v2")
        listed = []
        for page in paginator.paginate(Bucket="bucket", Prefix=prefix, StartAfter=after, Delimiter=delimiter):
            entries = page.get("Contents", []) + page.get("CommonPrefixes", [])
            listed += sorted(entry.get("Key") or entry["Prefix"] for entry in entries)
        expected = {key for key in KEYS if key.startswith(prefix) and key > after}
        if delimiter:
            expected = {prefix + "".join(key.removeprefix(prefix).partition("/")[:2]) for key in expected}
        assert listed == sorted(expected), (prefix, after, delimiter)


def test_a_conditional_write_creates_once_and_ranges_are_read(s3, tmp_path):
    s3.put_object(Bucket="bucket", Key="a/b", Body=b"0123456789", IfNoneMatch="*")
    with pytest.raises(ClientError, match="PreconditionFailed"):
        s3.put_object(Bucket="bucket", Key="a/b", Body=b"other", IfNoneMatch="*")

    assert (tmp_path / "a/b").read_bytes() == b"0123456789"
    responses = [s3.get_object(Bucket="bucket", Key="a/b", Range=f"bytes={span}") for span in ["2-4", "8-99", "-3"]]
    assert [response["Body"].read() for response in responses] == [b"234", b"89", b"789"]
    assert s3.head_object(Bucket="bucket", Key="a/b")["ContentLength"] == 10


def test_a_discarded_body_keeps_its_size(fake_aws, s3, tmp_path):
    fake_aws.configure(discard_bodies_over=3)

    s3.put_object(Bucket="bucket", Key="small", Body=b"abc")
    s3.put_object(Bucket="bucket", Key="large", Body=b"abcd")

    assert [(tmp_path / name).read_bytes() for name in ("small", "large")] == [b"abc", bytes(4)]
    assert fake_aws.get_counters().s3_bytes_written == 7


def test_a_cold_object_is_listed_but_unreadable_until_restored(fake_aws, s3):
    s3.put_object(Bucket="bucket", Key="old/chunk", Body=b"x")
    fake_aws.configure(storage_classes={"old/": "GLACIER"})

    assert s3.list_objects_v2(Bucket="bucket")["Contents"][0]["StorageClass"] == "GLACIER"
    with pytest.raises(ClientError, match="InvalidObjectState"):
        s3.get_object(Bucket="bucket", Key="old/chunk")

    fake_aws.configure(restored=["old/"])
    (listed,) = s3.list_objects_v2(Bucket="bucket", OptionalObjectAttributes=["RestoreStatus"])["Contents"]
    assert listed["RestoreStatus"]["IsRestoreInProgress"] is False
    assert s3.get_object(Bucket="bucket", Key="old/chunk")["Body"].read() == b"x"
