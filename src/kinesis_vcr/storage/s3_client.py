"""Requests to one S3 bucket, with retries.

GetObject and ListObjectsV2 are nearly all of a reader's requests, so they are sent directly and parsed here. Every
other operation goes through the botocore client.
"""

import threading
import time
from collections.abc import Callable, Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import quote, urlencode
from xml.etree import ElementTree

from botocore.exceptions import ClientError, HTTPClientError

from kinesis_vcr.model.timestamps import get_now_ms, to_ms
from kinesis_vcr.runtime.aws import Aws
from kinesis_vcr.runtime.direct_requests import DirectRequester, RequestTemplate, Response
from kinesis_vcr.runtime.retry import call_with_retry
from kinesis_vcr.storage.buffer_list import BufferList
from kinesis_vcr.storage.range_file import RangeFile

_MAX_CONNECTIONS = 64
_MIN_ATTEMPTS = 4
_RETRY_TIMEOUT_SECONDS = 30
_PLACEHOLDER_KEY = "key"
# How S3 responds to a request that was sent to, or signed for, another region than the bucket's.
_WRONG_REGION_STATUSES = {301, 302, 307, 400}


class _Connection(NamedTuple):
    client: Any
    requester: DirectRequester
    template: RequestTemplate  # of GetObject, with a URL that ends in the slash before the key


class S3Client:
    """Raises botocore's exceptions. It connects at the first request, and is thread-safe."""

    def __init__(self, bucket: str, aws: Aws) -> None:
        self._aws = aws
        self._bucket_parameters = {"Bucket": bucket}
        if aws.request_payer:
            self._bucket_parameters["RequestPayer"] = aws.request_payer
        self._lock = threading.Lock()
        self._connection: _Connection | None = None
        self._has_checked_region = False
        self._has_response = False
        self._latest_date: tuple[str, float] | None = None  # a response's Date header, and the monotonic time then

    def get_time_ms(self) -> int:
        """Return the time on S3's clock, up to a second early. Before any response, return the host's time."""
        if self._latest_date is None:
            return get_now_ms()
        date_header, received_seconds = self._latest_date
        return to_ms(parsedate_to_datetime(date_header)) + int((time.monotonic() - received_seconds) * 1000)

    def call(self, method_name: str, **parameters: Any) -> Any:
        """Return the result of the botocore client's method `method_name` for this bucket."""

        def call_client() -> Any:
            response = getattr(self._connect().client, method_name)(**self._bucket_parameters, **parameters)
            self._record_response(response["ResponseMetadata"]["HTTPHeaders"])
            return response

        return self._call_with_retry(call_client)

    def put_object(self, key: str, content: bytes | BufferList, **conditions: str) -> str:
        """Write `content` in one request if `conditions` (IfMatch or IfNoneMatch) hold, and return its ETag."""
        parameters = {**self._bucket_parameters, "Key": key, **conditions}
        if self._aws.sse or self._aws.sse_kms_key_id:
            parameters["ServerSideEncryption"] = self._aws.sse or "aws:kms"
        if self._aws.sse_kms_key_id:
            parameters["SSEKMSKeyId"] = self._aws.sse_kms_key_id

        def upload_content() -> str:
            body = RangeFile(content.read, len(content)) if isinstance(content, BufferList) else content
            return str(self._connect().client.put_object(Body=body, **parameters).get("ETag", ""))

        # A recorder reports a failed write and retries it itself, so the failure must reach it soon.
        return call_with_retry(upload_content, timeout_seconds=0, min_attempts=_MIN_ATTEMPTS + 1)

    def get_object(self, key: str, byte_range: str | None = None) -> tuple[bytes, str]:
        """Return the content of `key`, or of its HTTP `byte_range`, and its ETag."""
        headers = {"Range": byte_range} if byte_range else {}
        response = self._call_with_retry(lambda: self._send_get("GetObject", key, "", headers))
        return response.content, response.headers.get("ETag", "")

    def list_objects(self, parameters: Mapping[str, str | int]) -> ElementTree.Element:
        """Return one ListObjectsV2 page for these query `parameters`. Its keys are URL-encoded if it says so."""
        query = urlencode({"list-type": 2, "encoding-type": "url", **parameters}, quote_via=quote)

        def fetch_page() -> ElementTree.Element:
            content = self._send_get("ListObjectsV2", str(parameters["prefix"]), query, {}).content
            with suppress(ElementTree.ParseError):
                page = ElementTree.fromstring(content)
                if page.tag.endswith("ListBucketResult"):
                    return page
            raise HTTPClientError(error="the response to ListObjectsV2 is not an S3 listing")

        return self._call_with_retry(fetch_page)

    def _call_with_retry[Result](self, call: Callable[[], Result]) -> Result:
        # An endpoint that has never responded is more likely misconfigured than unavailable.
        timeout_seconds = _RETRY_TIMEOUT_SECONDS if self._has_response else 0
        return call_with_retry(call, timeout_seconds=timeout_seconds, min_attempts=_MIN_ATTEMPTS)

    def _send_get(self, operation_name: str, key: str, query: str, headers: Mapping[str, str]) -> Response:
        """Send one GET request: for the object `key`, or with a `query` for the bucket, whose prefix `key` then is."""
        connection = self._connect()
        url = connection.template.url + (f"?{query}" if query else quote(key, safe="/~"))
        response = connection.requester.send("GET", connection.template._replace(url=url), headers=headers)
        self._record_response(response.headers)
        if response.status_code < HTTPStatus.MULTIPLE_CHOICES:
            return response
        if response.status_code in _WRONG_REGION_STATUSES and self._find_bucket_region(key) != connection:
            return self._send_get(operation_name, key, query, headers)
        raise _parse_error(response, operation_name)

    def _record_response(self, headers: Mapping[str, str]) -> None:
        self._has_response = True
        if date_header := headers.get("date"):
            self._latest_date = date_header, time.monotonic()

    def _connect(self) -> _Connection:
        with self._lock:
            if self._connection is None:
                session = self._aws.create_session()
                client = self._aws.create_client(
                    "s3",
                    session=session,
                    retries={"mode": "standard", "total_max_attempts": 1},
                    max_pool_connections=_MAX_CONNECTIONS,
                )
                requester = DirectRequester(session, client)
                self._connection = _Connection(client, requester, self._resolve_template(requester))
            return self._connection

    def _find_bucket_region(self, key: str) -> _Connection:
        """Let the client follow S3's redirect, which it remembers, and return the connection to the bucket's region."""
        connection = self._connect()
        with self._lock:
            if not self._has_checked_region:
                with suppress(ClientError):
                    connection.client.list_objects_v2(**self._bucket_parameters, Prefix=key, MaxKeys=1)
                self._connection = connection._replace(template=self._resolve_template(connection.requester))
                self._has_checked_region = self._connection != connection
        return self._connect()

    def _resolve_template(self, requester: DirectRequester) -> RequestTemplate:
        template = requester.resolve_template("GetObject", **self._bucket_parameters, Key=_PLACEHOLDER_KEY)
        # botocore asks for a checksum that only its own response parser would verify.
        headers = {name: value for name, value in template.headers.items() if name != "x-amz-checksum-mode"}
        return template._replace(url=template.url.removesuffix(_PLACEHOLDER_KEY), headers=headers)


def _parse_error(response: Response, operation_name: str) -> Exception:
    error = {"Code": str(response.status_code), "Message": f"HTTP status {response.status_code}"}
    with suppress(ElementTree.ParseError):  # a proxy's error page
        document = ElementTree.fromstring(response.content)
        error = {name: document.findtext(f"{{*}}{name}") or default for name, default in error.items()}
    client_error: Exception = ClientError(
        {"Error": error, "ResponseMetadata": {"HTTPStatusCode": response.status_code}}, operation_name
    )
    return client_error
