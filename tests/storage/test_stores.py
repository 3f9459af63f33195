"""The `Store` contract, against a directory and against moto's S3."""

import fcntl
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from hashlib import sha256
from random import Random

import pytest

from kinesis_vcr.runtime.aws import Aws
from kinesis_vcr.runtime.errors import UsageError
from kinesis_vcr.storage.buffer_list import BufferList
from kinesis_vcr.storage.store import ObjectMissingError, StoreError, open_store
from tests.support.archives import T0, ArchiveBuilder, get_payloads
from tests.support.fake_aws import DROP_REPLY, DROP_REQUEST


@pytest.fixture(params=["directory", "s3"])
def store(request, tmp_path):
    if request.param == "directory":
        return open_store(str(tmp_path / "not yet created"), Aws())
    return open_store(f"s3://{request.getfixturevalue('make_bucket')()}/a prefix/é/", Aws())


def test_create_never_overwrites(store):
    assert store.create("a/b", b"first")
    assert not store.create("a/b", b"second")

    assert store.read("a/b") == b"first"


def test_exactly_one_concurrent_create_succeeds(tmp_path):
    store = open_store(str(tmp_path), Aws())
    with ThreadPoolExecutor(8) as threads:
        created = list(threads.map(lambda n: store.create("a/b", b"%d" % n * 10_000), range(8)))

    assert created.count(True) == 1
    assert store.read("a/b") == b"%d" % created.index(True) * 10_000
    assert [path.name for path in tmp_path.iterdir()] == ["a"]


def test_a_large_buffer_list_is_stored_intact(store):
    content, buffer, step = Random(1).randbytes(40_000_003), BufferList(), 3_000_001
    for start in range(0, len(content), step):
        buffer.append(memoryview(content)[start : start + step])

    assert store.create("a/b", buffer)
    assert sha256(store.read("a/b")).digest() == sha256(content).digest()


def test_replace_overwrites(store):
    store.replace("a/b", b"first")
    store.replace("a/b", b"second")

    assert store.read("a/b") == b"second"


def test_ranges_stop_at_the_end(store):
    store.create("a", b"0123456789")
    store.create("empty", b"")

    assert [store.read("a", *span) for span in [(2, 5), (0, 1), (8, 99), (10, 20)]] == [b"234", b"0", b"89", b""]
    assert store.read("empty") == store.read("empty", 0, 1) == b""


def test_listings_exclude_a_longer_prefix(store):
    for key in ["orders/x/1", "orders/x/y/2 & <3>", "orders/z/é+", "orders-v2/x/4"]:
        store.create(key, key.encode())

    assert sorted((found.key, found.size) for found in store.list_objects("orders/")) == [
        ("orders/x/1", 10),
        ("orders/x/y/2 & <3>", 18),
        ("orders/z/é+", 12),
    ]
    assert store.list_prefixes("orders/") == ["x", "z"]
    assert store.list_objects("other/") == store.list_prefixes("other/") == []


def test_a_missing_object_has_its_own_error(store):
    assert store.get_object_info("nothing") is None
    with pytest.raises(ObjectMissingError):
        store.read("nothing")


def test_a_missing_bucket_is_named(aws):
    with pytest.raises(StoreError, match="The bucket no-such-bucket does not exist"):
        open_store("s3://no-such-bucket", Aws()).list_objects("orders/")


@pytest.mark.parametrize(
    "location",
    [
        "gs://bucket",
        "https://example.com/x",
        "s3://",
        "s3://a b",
        " ",
        "s3:/bucket",
        "s3:bucket",
        "S3//bucket",
        "s3a://bucket",
        "arn:aws:s3:::bucket",
    ],
)
def test_unsupported_locations_are_refused(location):
    with pytest.raises(UsageError):
        open_store(location, Aws())


@pytest.mark.parametrize("failure", ["InternalError", "SlowDown", DROP_REQUEST, DROP_REPLY])
def test_a_retried_upload_is_intact(fake_aws, tmp_path, failure):
    fake_aws.configure(buckets={"archive": tmp_path})
    recording, records = ArchiveBuilder("s3://archive"), [("a", bytes([n]) * 100_000, T0) for n in range(9)]
    shard = recording.open_shard()
    fake_aws.fail_next("PutObject", failure, times=2, after=1)
    rows = shard.build_rows(records)

    with suppress(StoreError):
        shard.write_rows(rows)
    recording.open_shard().write_rows(rows)

    assert get_payloads(recording.read()) == [payload for _, payload, _ in records]


def test_delete_removes_only_the_given_keys(store):
    for key in ["a/1", "a/2 & <é>", "b/1", "c/1"]:
        store.create(key, b"content")

    store.delete_objects(["a/2 & <é>", "b/1", "missing/1"])
    store.delete_objects([])

    assert sorted(stored.key for stored in store.list_objects("")) == ["a/1", "c/1"]
    assert store.list_prefixes("") == ["a", "c"]
    assert store.list_keys_with_old_versions("") == set()


def test_delete_sends_at_most_1000_keys_per_request(fake_aws, tmp_path):
    fake_aws.configure(buckets={"archive": tmp_path})
    keys = [str(number) for number in range(1001)]
    for key in keys:
        (tmp_path / key).touch()

    open_store("s3://archive", Aws()).delete_objects(keys)

    assert list(tmp_path.iterdir()) == []
    assert fake_aws.get_counters().calls["DeleteObjects"] == 2


def test_a_versioned_bucket_reports_old_versions_and_locks(aws):
    s3 = aws.create_client("s3")
    s3.create_bucket(Bucket="locked-bucket", ObjectLockEnabledForBucket=True)
    store = open_store("s3://locked-bucket/root", Aws())
    for key in ["a/deleted", "a/held", "a/replaced", "a/unchanged"]:
        store.create(key, b"first")
    store.delete_objects(["a/deleted"])
    store.replace("a/replaced", b"second")
    s3.put_object_legal_hold(Bucket="locked-bucket", Key="root/a/held", LegalHold={"Status": "ON"})

    assert store.list_keys_with_old_versions("a/") == {"a/deleted", "a/replaced"}
    assert store.get_object_info("a/held").is_locked
    assert not store.get_object_info("a/unchanged").is_locked


def test_the_next_writer_deletes_temporary_files_of_killed_writers_only(tmp_path):
    stale, in_use, unrelated = tmp_path / f".~{'a' * 32}", tmp_path / f".~{'b' * 32}", tmp_path / ".~lock.notes.odt#"
    for path in (stale, in_use, unrelated):
        path.write_bytes(b"partial")

    with in_use.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        open_store(str(tmp_path), Aws()).replace("state", b"content")

    assert set(tmp_path.iterdir()) == {in_use, unrelated, tmp_path / "state"}


def test_an_empty_range_is_empty(store):
    store.create("a", b"0123456789")

    assert store.read("a", 0, 0) == store.read("a", 4, 4) == b""


def test_keys_with_reserved_characters_round_trip(store):
    keys = ["a/date=2026-03-01/x", "a/1+1 &=é~", "a/shard=b/y"]
    for key in keys:
        store.create(key, key.encode())

    assert {stored.key: store.read(stored.key).decode() for stored in store.list_objects("a/")} == {k: k for k in keys}
