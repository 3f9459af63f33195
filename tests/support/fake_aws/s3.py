"""S3 over directories, path style. Files that are put there directly are objects too.

with FakeAws(buckets={"archive": directory}, s3_latency=0.02, storage_classes={"orders/2026-": "GLACIER"}) as aws:
    run("kinesis-vcr", "cat", "2h", "--archive", "s3://archive", env=aws.environment)
    aws.get_counters().calls["GetObject"]
"""

import os
import re
import time
from bisect import bisect_left
from email.utils import formatdate
from functools import lru_cache
from itertools import islice
from pathlib import Path
from stat import S_ISREG
from urllib.parse import parse_qsl, quote, unquote
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from kinesis_vcr.emulator.streams import ServiceError

_STATUS = {
    "AccessDenied": 403,
    "InvalidObjectState": 403,
    "NoSuchBucket": 404,
    "NoSuchKey": 404,
    "ConditionalRequestConflict": 409,
    "PreconditionFailed": 412,
    "InvalidRange": 416,
    "InternalError": 500,
    "NotImplemented": 501,
    "SlowDown": 503,
}
# By method and by what the request is about.
_ACTIONS = {
    ("GET", "bucket"): "ListObjectsV2",
    ("HEAD", "bucket"): "HeadBucket",
    ("POST", "bucket"): "DeleteObjects",
    ("GET", "versions"): "ListObjectVersions",
    ("GET", "object"): "GetObject",
    ("HEAD", "object"): "HeadObject",
    ("PUT", "object"): "PutObject",
    ("DELETE", "object"): "DeleteObject",
}
_UNREADABLE = {"GLACIER", "DEEP_ARCHIVE", "INTELLIGENT_TIERING"}
_AFTER_ALL = "\U0010ffff"


class S3Request:
    def __init__(self, method, target, headers, body):
        path, _, query = target.partition("?")
        self.bucket, _, self.key = unquote(path[1:]).partition("/")
        self.query = dict(parse_qsl(query, keep_blank_values=True))
        self.headers, self.body = headers, body
        subject = "object" if self.key else "bucket"
        if "versions" in self.query:
            subject = "versions"
        self.action = _ACTIONS.get((method, subject), "Unknown")


def make_error_response(error):
    condition = {"Condition": "If-None-Match"} if error.code == "PreconditionFailed" else {}
    return (
        _STATUS.get(error.code, 400),
        {},
        _format_element("Error", Code=error.code, Message=error, **condition).encode(),
    )


class DirectoryS3:
    def __init__(self, state):
        self.state = state

    def call(self, request):
        """Return the status, headers and body of the reply."""
        if request.action == "Unknown":
            raise ServiceError("NotImplemented", "The fake AWS does not offer this request.")
        if request.bucket not in self.state.settings.buckets:
            raise ServiceError("NoSuchBucket", "The specified bucket does not exist")
        if {"", ".", ".."} & set(request.key.split("/")) and request.key:
            raise ServiceError("NoSuchKey", "A directory cannot hold this key.")
        path = Path(self.state.settings.buckets[request.bucket], request.key)
        return getattr(self, re.sub(r"[A-Z]", lambda capital: "_" + capital[0].lower(), request.action))(request, path)

    def _head_bucket(self, request, path):
        return 200, {}, b""

    def _head_object(self, request, path):
        status = _read_status(path)
        headers = {"Content-Length": status.st_size, "ETag": _format_etag(status)}
        headers["Last-Modified"] = formatdate(status.st_mtime, usegmt=True)
        storage_class, restored = self._get_storage_class(request.key)
        if storage_class != "STANDARD":
            headers["x-amz-storage-class"] = storage_class
        if restored:
            headers["x-amz-restore"] = 'ongoing-request="false", expiry-date="Fri, 01 Jan 2100 00:00:00 GMT"'
        elif storage_class == "INTELLIGENT_TIERING":
            headers["x-amz-archive-status"] = "ARCHIVE_ACCESS"
        return 200, headers, b""

    def _get_object(self, request, path):
        status, headers, _ = self._head_object(request, path)
        if headers.get("x-amz-storage-class") in _UNREADABLE and "x-amz-restore" not in headers:
            raise ServiceError("InvalidObjectState", "The operation is not valid for the object's storage class")
        size = headers.pop("Content-Length")
        start, end = 0, size
        if "range" in request.headers:
            first, last = request.headers["range"].removeprefix("bytes=").split("-")
            start = int(first) if first else max(0, size - int(last))
            end = min(size, int(last) + 1) if first and last else size
            if start >= size:
                raise ServiceError("InvalidRange", "The requested range is not satisfiable")
            status, headers["Content-Range"] = 206, f"bytes {start}-{end - 1}/{size}"
        self.state.counters.s3_bytes_read += end - start
        with path.open("rb", buffering=0) as file:
            return status, headers, os.pread(file.fileno(), end - start, start)

    def _put_object(self, request, path):
        self.state.counters.s3_bytes_written += len(request.body)
        return 200, {"ETag": self._write(request, path, [request.body])}, b""

    def _delete_object(self, request, path):
        path.unlink(missing_ok=True)
        return 204, {}, b""

    def _delete_objects(self, request, directory):
        for key in ElementTree.fromstring(request.body).iterfind(".//{*}Key"):
            (directory / key.text).unlink(missing_ok=True)
        return 200, {}, _format_element("DeleteResult").encode()

    def _list_object_versions(self, request, directory):
        """A directory has no old versions. Unlike S3, this omits the current ones too."""
        return 200, {}, _format_element("ListVersionsResult", IsTruncated="false").encode()

    def _write(self, request, path, parts):
        if request.headers.get("if-none-match") == "*" and path.exists():
            raise ServiceError("PreconditionFailed", "At least one of the pre-conditions you specified did not hold")
        if "if-match" in request.headers and request.headers["if-match"] != _format_etag(_read_status(path)):
            raise ServiceError("PreconditionFailed", "At least one of the pre-conditions you specified did not hold")
        size, limit = sum(map(len, parts)), self.state.settings.discard_bodies_over
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            if limit is None or size <= limit:
                file.writelines(parts)
            file.truncate(size)
        return _format_etag(path.stat())

    def _list_objects_v2(self, request, directory):
        query = request.query
        prefix, delimiter = query.get("prefix", ""), query.get("delimiter", "")
        if delimiter not in ("", "/"):
            raise ServiceError("NotImplemented", "The fake AWS knows no delimiter but the slash.")
        limit = min(int(query.get("max-keys", 1000)), self.state.settings.keys_per_page)
        after = bytes.fromhex(query.get("continuation-token", "")).decode() or query.get("start-after", "")
        found = list(islice(_walk(str(directory), "", prefix, after, bool(delimiter)), limit + 1))
        page = found[:limit]
        fields = {"Name": request.bucket, "Prefix": quote(prefix), "EncodingType": "url", "KeyCount": len(page)}
        fields["IsTruncated"] = "true" if page and len(found) > limit else "false"
        if fields["IsTruncated"] == "true":
            fields["NextContinuationToken"] = (page[-1] + _AFTER_ALL * page[-1].endswith("/")).encode().hex()
        with_restores = "RestoreStatus" in request.headers.get("x-amz-optional-object-attributes", "")
        entries = "".join(self._format_listing_entry(directory, key, with_restores) for key in page)
        return 200, {}, _format_element("ListBucketResult", entries, **fields).encode()

    def _format_listing_entry(self, directory, key, with_restores):
        if key.endswith("/"):
            return _format_element("CommonPrefixes", Prefix=quote(key))
        status = os.stat(f"{directory}/{key}")  # noqa: PTH116 (building a Path would cost more than the call)
        storage_class, restored = self._get_storage_class(key)
        modified = time.strftime("%Y-%m-%dT%H:%M:%S.000Z", time.gmtime(status.st_mtime))
        restore = ""
        if restored and with_restores:
            restore = _format_element(
                "RestoreStatus", IsRestoreInProgress="false", RestoreExpiryDate="2100-01-01T00:00:00Z"
            )
        return (
            f"<Contents><Key>{quote(key)}</Key><LastModified>{modified}</LastModified><ETag>{_format_etag(status)}</ETag>"
            f"<Size>{status.st_size}</Size><StorageClass>{storage_class}</StorageClass>{restore}</Contents>"
        )

    def _get_storage_class(self, key):
        """Return an object's storage class, and whether it has been restored."""
        for prefix, storage_class in self.state.settings.storage_classes.items():
            if key.startswith(prefix):
                return storage_class, key.startswith(tuple(self.state.settings.restored))
        return "STANDARD", False


def _format_element(name, children="", /, **fields):
    return (
        f"<{name}>{''.join(f'<{tag}>{escape(str(text))}</{tag}>' for tag, text in fields.items())}{children}</{name}>"
    )


def _format_etag(status):
    return f'"{status.st_mtime_ns:016x}{status.st_size:016x}"'


def _read_status(path):
    try:
        status = path.stat()
    except FileNotFoundError, NotADirectoryError:
        status = None
    if status is None or not S_ISREG(status.st_mode):
        raise ServiceError("NoSuchKey", "The specified key does not exist.")
    return status


def _walk(root, under, prefix, after, delimited):
    """Yield, in order, the keys and common prefixes below `under` that have `prefix` and come after `after`."""
    names = _list_names(f"{root}/{under}")
    # Begin at the entry that holds, or follows, the first requested key.
    lower_bound = max(prefix, after)
    first_name = lower_bound.removeprefix(under).partition("/")[0] if lower_bound.startswith(under) else ""
    for index in range(bisect_left(names, first_name), len(names)):
        key = under + names[index]
        matches = key.startswith(prefix)
        if not matches and key > prefix:
            return
        if not key.endswith("/"):
            if matches and key > after:
                yield key
        elif (matches or prefix.startswith(key)) and key + _AFTER_ALL > after:
            if not (delimited and matches and key != prefix):
                yield from _walk(root, key, prefix, after, delimited)
            elif any(_walk(root, key, prefix, after, False)):
                yield key


def _list_names(directory):
    """Return a directory's entries in S3's order, those of directories ending in a slash."""
    changed = Path(directory).stat().st_mtime
    # A directory's time is coarse, so it vouches for the content only once it lies well in the past.
    return _scan(directory, changed) if time.time() - changed > 0.1 else _scan.__wrapped__(directory, changed)


@lru_cache(maxsize=4096)
def _scan(directory, changed):
    with os.scandir(directory) as entries:
        return sorted(entry.name + ("/" if entry.is_dir() else "") for entry in entries)
