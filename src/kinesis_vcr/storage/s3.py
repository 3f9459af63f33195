"""An object store in an S3 bucket."""

import re
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from datetime import datetime
from itertools import batched
from urllib.parse import unquote_plus

from botocore.exceptions import BotoCoreError, ClientError

from kinesis_vcr.model.timestamps import to_ms
from kinesis_vcr.runtime.aws import Aws, format_aws_error, get_error_code
from kinesis_vcr.runtime.errors import UsageError
from kinesis_vcr.storage.buffer_list import BufferList
from kinesis_vcr.storage.s3_client import S3Client
from kinesis_vcr.storage.store import ColdStorageError, ObjectMissingError, StoredObject, StoreError

_COLD_STORAGE_CLASSES = {"GLACIER", "DEEP_ARCHIVE", "INTELLIGENT_TIERING"}
_MAX_KEYS_PER_REQUEST = 1000
_FIRST_BOUNDED_PAGE_KEYS = 32  # a listing with an upper bound usually ends within a few keys


class S3Store:
    """Implements `Store` at `path`, which is `bucket` or `bucket/prefix`."""

    prefetch_depth = 16

    def __init__(self, path: str, aws: Aws) -> None:
        self._bucket, _, root = path.partition("/")
        if not re.fullmatch(r"[A-Za-z0-9._-]{3,255}", self._bucket):
            raise UsageError(f"{self._bucket!r} is not a bucket name. Give s3://bucket or s3://bucket/prefix.")
        if self._bucket.endswith(("--x-s3", "--xa-s3")):
            raise UsageError(
                f"{self._bucket} is a directory bucket (S3 Express One Zone), whose listings are unordered. "
                "Use a general purpose bucket."
            )
        self._root = f"{root.strip('/')}/".lstrip("/")
        self._client = S3Client(self._bucket, aws)

    def get_url(self, key: str = "") -> str:
        return f"s3://{self._bucket}/{self._root}{key}"

    def get_time_ms(self) -> int:
        return self._client.get_time_ms()

    def list_objects(self, prefix: str, after: str = "", before: str | None = None) -> list[StoredObject]:
        parameters = {"start-after": self._root + prefix + after} if after else {}
        page_size = _FIRST_BOUNDED_PAGE_KEYS if before else _MAX_KEYS_PER_REQUEST
        objects = []
        for key, fields in self._iter_listing(prefix, "Contents", "Key", page_size, parameters):
            if before and key >= prefix + before:
                break
            if not key.endswith("/"):  # the S3 console's marker of an empty prefix
                modified_ms = to_ms(datetime.fromisoformat(fields["LastModified"]))
                is_cold = fields.get("StorageClass") in _COLD_STORAGE_CLASSES
                objects.append(StoredObject(key, int(fields["Size"]), modified_ms, is_cold))
        return objects

    def find_objects(self, keys: Collection[str]) -> list[StoredObject]:
        prefix, _, first_name = min(keys).rpartition("/")
        last_name = max(keys).rpartition("/")[2]
        listed = self.list_objects(f"{prefix}/", first_name[:-1], last_name + "\0")
        return [stored for stored in listed if stored.key in keys]

    def list_prefixes(self, prefix: str) -> list[str]:
        entries = self._iter_listing(prefix, "CommonPrefixes", "Prefix", _MAX_KEYS_PER_REQUEST, {"delimiter": "/"})
        return sorted(child_prefix.split("/")[-2] for child_prefix, _ in entries)

    def list_keys_with_old_versions(self, prefix: str) -> set[str]:
        keys: set[str] = set()
        markers: dict[str, str] = {}
        with self._translate_errors("list the versions of", prefix):
            while True:
                page = self._client.call("list_object_versions", Prefix=self._root + prefix, **markers)
                versions = page.get("Versions", ())
                keys.update(entry["Key"].removeprefix(self._root) for entry in versions if not entry["IsLatest"])
                if not page.get("IsTruncated"):
                    return keys
                markers = {"KeyMarker": page["NextKeyMarker"]}
                if page.get("NextVersionIdMarker"):
                    markers["VersionIdMarker"] = page["NextVersionIdMarker"]

    def get_object_info(self, key: str) -> StoredObject | None:
        try:
            with self._translate_errors("read", key):
                head = self._client.call("head_object", Key=self._root + key)
        except ObjectMissingError:
            return None
        retain_until = head.get("ObjectLockRetainUntilDate")
        is_retained = retain_until is not None and to_ms(retain_until) > self.get_time_ms()
        return StoredObject(
            key,
            head["ContentLength"],
            to_ms(head["LastModified"]),
            may_need_restore=head.get("StorageClass") in _COLD_STORAGE_CLASSES,
            is_locked=is_retained or head.get("ObjectLockLegalHoldStatus") == "ON",
        )

    def read(self, key: str, start: int = 0, end: int | None = None) -> bytes:
        if end is not None and end <= start:
            return b""  # HTTP has no empty range, and S3 would return the whole object
        last_byte = "" if end is None else end - 1
        byte_range = f"bytes={start}-{last_byte}" if start or end else None
        with self._translate_errors("read", key):
            try:
                return self._client.get_object(self._root + key, byte_range)[0]
            except ClientError as error:
                if get_error_code(error) != "InvalidRange":
                    raise
                return b""

    def read_with_etag(self, key: str) -> tuple[bytes, str]:
        """Return the content of `key` and its ETag, for `replace_if_match`."""
        with self._translate_errors("read", key):
            return self._client.get_object(self._root + key)

    def create(self, key: str, content: bytes | BufferList) -> bool:
        return self._write_conditionally(key, content, IfNoneMatch="*") is not None

    def replace(self, key: str, content: bytes) -> None:
        with self._translate_errors("write", key):
            self._client.put_object(self._root + key, content)

    def replace_if_match(self, key: str, content: bytes, etag: str | None) -> str | None:
        """Write `content` if `key` still has `etag`, or with None if it does not exist. Return the new ETag, or None.

        A key that already holds `content` counts as written, so `content` must identify its writer.
        """
        condition = {"IfNoneMatch": "*"} if etag is None else {"IfMatch": etag}
        try:
            if (new_etag := self._write_conditionally(key, content, **condition)) is not None:
                return new_etag
            # The retry of a write whose response was lost fails its own precondition.
            current_content, current_etag = self.read_with_etag(key)
        except ObjectMissingError:
            return None
        return current_etag if current_content == content else None

    def delete_objects(self, keys: Collection[str]) -> None:
        for batch in batched(keys, _MAX_KEYS_PER_REQUEST, strict=False):
            request = {"Objects": [{"Key": self._root + key} for key in batch], "Quiet": True}
            with self._translate_errors("delete", batch[0]):
                failures = self._client.call("delete_objects", Delete=request).get("Errors", ())
            for failure in failures:  # repeated singly, so that a transient failure is retried and any other is raised
                with self._translate_errors("delete", failure["Key"].removeprefix(self._root)):
                    self._client.call("delete_object", Key=failure["Key"])

    def _write_conditionally(self, key: str, content: bytes | BufferList, **condition: str) -> str | None:
        """Return the new ETag, or None if `condition` does not hold."""
        with self._translate_errors("write", key):
            try:
                return self._client.put_object(self._root + key, content, **condition)
            except ClientError as error:
                if get_error_code(error) != "PreconditionFailed":
                    raise
                return None

    def _iter_listing(
        self, prefix: str, entry_tag: str, key_tag: str, page_size: int, parameters: dict[str, str]
    ) -> Iterator[tuple[str, dict[str, str]]]:
        """Yield the relative key and the fields of each `entry_tag` element, starting with pages of `page_size`."""
        parameters = {"prefix": self._root + prefix, **parameters}
        while True:
            with self._translate_errors("list", prefix):
                page = self._client.list_objects({**parameters, "max-keys": page_size})
            namespace = page.tag.removesuffix("ListBucketResult")
            is_url_encoded = page.findtext(f"{namespace}EncodingType") == "url"
            for entry in page.iterfind(namespace + entry_tag):
                fields = {field.tag.removeprefix(namespace): field.text or "" for field in entry}
                key = unquote_plus(fields[key_tag]) if is_url_encoded else fields[key_tag]
                yield key.removeprefix(self._root), fields
            if page.findtext(f"{namespace}IsTruncated") != "true":
                return
            parameters["continuation-token"] = page.findtext(f"{namespace}NextContinuationToken") or ""
            if not parameters["continuation-token"]:
                raise StoreError(f"Cannot list {self.get_url(prefix)}: a truncated page has no continuation token.")
            page_size = min(page_size * 4, _MAX_KEYS_PER_REQUEST)

    @contextmanager
    def _translate_errors(self, action: str, key: str) -> Iterator[None]:
        try:
            yield
        except (BotoCoreError, ClientError) as error:
            code, url = get_error_code(error), self.get_url(key)
            if code == "NoSuchBucket":
                raise StoreError(f"The bucket {self._bucket} does not exist. Check its name, or create it.") from error
            if code in {"NoSuchKey", "404"}:
                raise ObjectMissingError(f"{url} does not exist.") from error
            if code == "InvalidObjectState":
                raise ColdStorageError(
                    f"{url} is in cold storage. Restore it first, with `aws s3api restore-object`."
                ) from error
            raise StoreError(f"Cannot {action} {url}: {format_aws_error(error)}") from error
