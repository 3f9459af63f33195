"""What is particular to S3: retries, redirects, conditional writes, encryption and Requester Pays."""

from email.utils import formatdate

import pytest

from kinesis_vcr.model.timestamps import get_now_ms
from kinesis_vcr.runtime.aws import Aws
from kinesis_vcr.runtime.errors import UsageError
from kinesis_vcr.storage.store import StoreError, open_store
from tests.support.archives import T0, ArchiveBuilder
from tests.support.commands import run
from tests.support.fake_aws import DROP_REPLY, DROP_REQUEST
from tests.support.http_server import serve_http
from tests.support.proxy import Proxy, Reply, drop_connection, make_error_reply


@pytest.fixture
def store(fake_aws, tmp_path):
    fake_aws.configure(buckets={"archive": tmp_path})
    (tmp_path / "a").mkdir()
    (tmp_path / "a/1").write_bytes(b"content")
    return open_store("s3://archive", Aws())


@pytest.mark.parametrize("failure", ["InternalError", "SlowDown", DROP_REQUEST])
def test_reads_and_listings_are_retried(fake_aws, store, failure):
    for action in ("GetObject", "ListObjectsV2"):
        fake_aws.fail_next(action, failure, times=2)

    assert store.read("a/1") == b"content"
    assert [stored.key for stored in store.list_objects("a/")] == ["a/1"]


def test_a_denied_request_is_not_retried(fake_aws, store):
    fake_aws.fail_next("GetObject", "AccessDenied", times=5)

    with pytest.raises(StoreError, match=r"Cannot read s3://archive/a/1: .*AccessDenied"):
        store.read("a/1")
    assert fake_aws.get_counters().errors == {"AccessDenied": 1}


@pytest.mark.parametrize("bad_reply", [drop_connection(), Reply(408, [], b""), Reply(502, [], b"<html>Bad Gateway")])
def test_a_truncated_body_or_a_proxy_error_page_is_retried(fake_aws, store, bad_reply):
    bad_replies = [bad_reply]

    async def handle_call(call, forward):
        return bad_replies.pop() if bad_replies else await forward()

    with Proxy(fake_aws.endpoint, handle_call) as proxy:
        assert open_store("s3://archive", Aws(endpoint_url=proxy.endpoint)).read("a/1") == b"content"


def test_listings_follow_short_pages(fake_aws, store):
    keys = [f"b/{number}/é +%41?#" for number in range(5)]
    for key in keys:
        store.create(key, b"")
    fake_aws.configure(keys_per_page=2)

    assert [stored.key for stored in store.list_objects("b/")] == keys
    assert [stored.key for stored in store.list_objects("b/", "1", "4")] == keys[1:4]
    assert store.list_prefixes("b/") == ["0", "1", "2", "3", "4"]
    assert store.read(keys[0]) == b""


@pytest.mark.parametrize(("status", "code"), [(301, "PermanentRedirect"), (400, "AuthorizationHeaderMalformed")])
def test_a_bucket_in_another_region_is_found_once(fake_aws, store, status, code):
    misdirected_calls = []

    async def handle_call(call, forward):
        if "/eu-west-1/s3/" in call.headers["authorization"]:
            return await forward()
        misdirected_calls.append(call)
        body = f"<Error><Code>{code}</Code><Region>eu-west-1</Region></Error>".encode()
        return Reply(status, [("x-amz-bucket-region", "eu-west-1")], body)

    with Proxy(fake_aws.endpoint, handle_call) as proxy:
        store = open_store("s3://archive", Aws(endpoint_url=proxy.endpoint))
        assert store.read("a/1") == b"content"
        assert store.create("a/2", b"more")
        assert len(store.list_objects("a/")) == 2

    assert len(misdirected_calls) == 2


def test_replace_if_match_admits_one_writer(fake_aws, store):
    etag = store.replace_if_match("lock", b"first", None)

    assert store.read_with_etag("lock") == (b"first", etag)
    assert store.replace_if_match("lock", b"rival", None) is None
    fake_aws.fail_next("PutObject", DROP_REPLY)
    assert store.replace_if_match("lock", b"second", etag) == store.read_with_etag("lock")[1]
    assert store.replace_if_match("lock", b"stale", etag) is None
    assert store.replace_if_match("deleted", b"stale", etag) is None
    assert store.read("lock") == b"second"


def test_the_time_is_that_of_the_server():
    server_time_ms = get_now_ms() - 3_600_000
    with serve_http(lambda _request: (200, {"Date": formatdate(server_time_ms / 1000, usegmt=True)}, b"")) as endpoint:
        store = open_store("s3://archive", Aws(endpoint_url=endpoint))
        store.read("a")

    assert store.get_time_ms() == pytest.approx(server_time_ms, abs=60_000)


def test_a_directory_bucket_is_refused_by_name():
    with pytest.raises(UsageError, match="directory bucket"):
        open_store("s3://archive--use1-az4--x-s3", Aws())


@pytest.mark.parametrize(
    ("settings", "algorithm", "key_id"),
    [({"sse": "AES256"}, "AES256", None), ({"sse_kms_key_id": "alias/archive"}, "aws:kms", "alias/archive")],
)
def test_a_bucket_that_requires_an_encryption_header(fake_aws, store, settings, algorithm, key_id):
    async def handle_call(call, forward):
        names = "x-amz-server-side-encryption", "x-amz-server-side-encryption-aws-kms-key-id"
        # S3 also rejects these headers on a read.
        expected = [algorithm, key_id] if call.method == "PUT" else [None, None]
        is_allowed = [call.headers.get(name) for name in names] == expected
        return await forward() if is_allowed else make_error_reply(call, 403, "AccessDenied")

    with Proxy(fake_aws.endpoint, handle_call) as proxy:
        with pytest.raises(StoreError, match="pass --sse"):
            open_store("s3://archive", Aws(endpoint_url=proxy.endpoint)).create("b", b"content")
        store = open_store("s3://archive", Aws(endpoint_url=proxy.endpoint, **settings))
        store.create("b", b"content")
        assert store.read("b") == b"content"


def test_a_requester_pays_bucket(fake_aws, store, tmp_path):
    ArchiveBuilder(tmp_path).open_shard().write([("key", b"data", T0)])

    async def handle_call(call, forward):
        is_paid = call.headers.get("x-amz-request-payer") == "requester"
        return await forward() if is_paid else make_error_reply(call, 403, "AccessDenied")

    with Proxy(fake_aws.endpoint, handle_call) as proxy:
        command = ["kinesis-vcr", "cat", "2026-03-01", "--source-stream", "orders", "--bucket", "archive"]
        command += ["--endpoint-url", proxy.endpoint]
        assert "pass --request-payer" in run(*command, status=1).stderr
        assert len(run(*command, "--request-payer").json_lines()) == 1
        store = open_store("s3://archive", Aws(endpoint_url=proxy.endpoint, request_payer="requester"))
        store.replace("b", b"content")
        assert store.get_object_info("b").size == 7
        store.delete_objects(["b"])
        assert store.list_keys_with_old_versions("") == set()
