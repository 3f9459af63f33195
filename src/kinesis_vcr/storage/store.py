"""The interface of an object store, which S3 and a local directory both implement."""

import re
from collections.abc import Collection
from typing import NamedTuple, Protocol

from kinesis_vcr.runtime.aws import Aws
from kinesis_vcr.runtime.errors import UsageError, VcrError
from kinesis_vcr.storage.buffer_list import BufferList
lazy from kinesis_vcr.storage.filesystem import FilesystemStore
lazy from kinesis_vcr.storage.s3 import S3Store

# A mistyped S3 URL or a bucket's ARN, which would otherwise name a relative directory.
_MALFORMED_S3_LOCATION = re.compile(r"s3[an]?(:|//)|arn:[\w-]+:s3", re.IGNORECASE)


class StoredObject(NamedTuple):
    """An object's key, size in bytes and modification time."""

    key: str
    size: int
    modified_ms: int
    may_need_restore: bool = False  # its S3 storage class can require a restore before a read
    is_locked: bool = False  # S3 Object Lock protects it; only `get_object_info` reports this


class StoreError(VcrError):
    """A store request failed. Every request is idempotent, so the caller may repeat it."""


class ObjectMissingError(StoreError):
    """The key does not exist."""


class ColdStorageError(StoreError):
    """The object is in a cold storage class, and must be restored before it can be read."""


class Store(Protocol):
    """Keys are relative to the store's root. A prefix is empty or ends with a slash. Instances are thread-safe."""

    prefetch_depth: int  # the number of concurrent requests that hides the store's latency

    def get_url(self, key: str = "") -> str:
        """Return the S3 URL or the absolute path of `key`."""

    def get_time_ms(self) -> int:
        """Return the current time on the clock that sets `modified_ms`. S3's is known from its latest response."""

    def list_objects(self, prefix: str, after: str = "", before: str | None = None) -> list[StoredObject]:
        """List the objects under `prefix`, in any order, whose remaining key sorts between `after` and `before`."""

    def find_objects(self, keys: Collection[str]) -> list[StoredObject]:
        """Return those of `keys` that exist. The keys must share a prefix and be close in sort order."""

    def list_prefixes(self, prefix: str) -> list[str]:
        """Return the sorted names, without slashes, of the non-empty prefixes directly under `prefix`."""

    def list_keys_with_old_versions(self, prefix: str) -> set[str]:
        """Return the keys under `prefix` whose deleted or overwritten content a versioned bucket still holds."""

    def get_object_info(self, key: str) -> StoredObject | None:
        """Return the metadata of `key`, or None if it does not exist."""

    def read(self, key: str, start: int = 0, end: int | None = None) -> bytes:
        """Return the bytes from offset `start` up to `end`, or up to the end of the object if that comes first."""

    def create(self, key: str, content: bytes | BufferList) -> bool:
        """Write `content` atomically and durably unless `key` exists. Return whether it was written."""

    def replace(self, key: str, content: bytes) -> None:
        """Write `content` atomically and durably, whether or not `key` exists."""

    def delete_objects(self, keys: Collection[str]) -> None:
        """Delete `keys` durably, in any order. A missing key is no error. After a failure some may remain."""


def open_store(location: str, aws: Aws) -> Store:
    """Return the store at `location`, which is `s3://bucket/prefix` or a directory path. No request is made."""
    scheme, separator, path = location.strip().partition("://")
    if separator and scheme.lower() == "s3":
        return S3Store(path, aws)
    if not scheme or (separator and scheme != "file") or _MALFORMED_S3_LOCATION.match(scheme):
        raise UsageError(f"Unsupported location {location!r}: expected s3://bucket/prefix or a directory path.")
    return FilesystemStore(path or scheme)
