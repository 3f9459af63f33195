"""`S3Store` against SeaweedFS, which checks signatures and serves TLS from a private CA."""

import pytest

from kinesis_vcr.runtime.aws import Aws, is_retryable_error
from kinesis_vcr.storage.buffer_list import BufferList
from kinesis_vcr.storage.store import ObjectMissingError, StoreError, open_store
from tests.aws.streams import create_client


@pytest.fixture
def store(seaweedfs_bucket):
    return open_store(f"s3://{seaweedfs_bucket}/a prefix/é", Aws())


def test_keys_with_reserved_characters_are_signed_listed_and_deleted(store):
    keys = ["a/1+1 %41?#&=é~", "a/date=2026-03-01/x", "a/shard=b/y"]
    for key in keys:
        assert store.create(key, key.encode())

    assert sorted(stored.key for stored in store.list_objects("a/")) == keys
    assert [stored.key for stored in store.list_objects("a/", "d", "s")] == keys[1:2]
    assert store.list_prefixes("a/") == ["date=2026-03-01", "shard=b"]
    assert [store.read(key).decode() for key in keys] == keys
    store.delete_objects([*keys[:2], "a/missing"])
    assert [stored.key for stored in store.list_objects("a/")] == keys[2:]
    with pytest.raises(ObjectMissingError):
        store.read(keys[0])


def test_a_buffer_list_upload_is_read_back_by_range(store):
    content, buffer = bytes(range(256)) * 20_000, BufferList()
    buffer.append(memoryview(content)[:1_000_001])
    buffer.append(memoryview(content)[1_000_001:])

    assert store.create("a/b", buffer)
    assert not store.create("a/b", b"other")
    assert store.read("a/b") == content
    assert store.read("a/b", 999_999, 10**9) == content[999_999:]
    assert store.read("a/b", len(content), 10**9) == b""


def test_replace_if_match(store):
    etag = store.replace_if_match("lock", b"first", None)

    assert store.read_with_etag("lock") == (b"first", etag)
    assert store.replace_if_match("lock", b"second", etag)
    assert store.replace_if_match("lock", b"stale", etag) is None


def test_old_versions_are_reported(store, seaweedfs_bucket):
    create_client("s3").put_bucket_versioning(Bucket=seaweedfs_bucket, VersioningConfiguration={"Status": "Enabled"})
    for key in ("a/deleted", "a/kept"):
        store.create(key, b"content")
    store.delete_objects(["a/deleted"])

    assert store.list_keys_with_old_versions("a/") == {"a/deleted"}


@pytest.mark.parametrize(
    ("variable", "value", "advice"),
    [
        ("AWS_CA_BUNDLE", None, "set AWS_CA_BUNDLE"),
        ("AWS_CA_BUNDLE", __file__, "set AWS_CA_BUNDLE"),
        ("AWS_SECRET_ACCESS_KEY", "wrong", "Check the AWS credentials"),
    ],
)
def test_a_wrong_setting_is_fatal_and_named(store, monkeypatch, variable, value, advice):
    monkeypatch.delenv(variable)
    if value:
        monkeypatch.setenv(variable, value)

    with pytest.raises(StoreError, match=advice) as failure:
        store.list_objects("a/")

    assert not is_retryable_error(failure.value)
