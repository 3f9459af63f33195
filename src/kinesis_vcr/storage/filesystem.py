"""An object store in a local directory.

A write goes to a temporary file in the root, which is then linked or renamed to its key. The writer holds an `flock`
on that file, so a temporary file without a lock belongs to a process that was killed, and is deleted.
"""

import fcntl
import os
import re
import sys
import time
import uuid
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from kinesis_vcr.model.timestamps import get_now_ms
from kinesis_vcr.storage.buffer_list import BufferList
from kinesis_vcr.storage.store import ObjectMissingError, StoredObject, StoreError

_TEMPORARY_NAME = re.compile(r"\.~[0-9a-f]{32}")  # no stream name contains '~'
_LOCK_GRACE_SECONDS = 60  # a writer locks its temporary file just after creating it
_MAX_CACHED_BYTES = 16 * 2**20


class FilesystemStore:
    """Implements `Store`."""

    prefetch_depth = 0

    def __init__(self, root: str) -> None:
        self._root = Path(root).expanduser().absolute()
        self._has_deleted_stale_files = False

    def get_url(self, key: str = "") -> str:
        return str(self._root / key)

    def get_time_ms(self) -> int:
        return get_now_ms()

    def list_objects(self, prefix: str, after: str = "", before: str | None = None) -> list[StoredObject]:
        objects = []
        with self._translate_errors("list", prefix):
            for key, entry in self._walk_files(prefix):
                name = key.removeprefix(prefix)
                if after < name and (not before or name < before):
                    with suppress(FileNotFoundError):  # deleted since the directory was read
                        objects.append(_build_stored_object(key, entry.stat()))
        return objects

    def find_objects(self, keys: Collection[str]) -> list[StoredObject]:
        return [stored for key in keys if (stored := self.get_object_info(key))]

    def list_prefixes(self, prefix: str) -> list[str]:
        with self._translate_errors("list", prefix):
            names = [entry.name for entry in self._scan_directory(prefix) if entry.is_dir()]
            # As in S3, a prefix exists only while it holds an object.
            return sorted(name for name in names if next(self._walk_files(f"{prefix}{name}/"), None))

    def list_keys_with_old_versions(self, prefix: str) -> set[str]:
        return set()

    def get_object_info(self, key: str) -> StoredObject | None:
        try:
            with self._translate_errors("read", key):
                return _build_stored_object(key, (self._root / key).stat())
        except ObjectMissingError:
            return None

    def read(self, key: str, start: int = 0, end: int | None = None) -> bytes:
        with self._translate_errors("read", key), open(f"{self._root}/{key}", "rb") as file:  # noqa: PTH123 (hot path)
            file.seek(start)
            return file.read(-1 if end is None else end - start)

    def create(self, key: str, content: bytes | BufferList) -> bool:
        return self._write(key, content, _link_unless_present)

    def replace(self, key: str, content: bytes) -> None:
        self._write(key, content, os.replace)

    def delete_objects(self, keys: Collection[str]) -> None:
        for key in keys:
            with self._translate_errors("delete", key):
                (self._root / key).unlink(missing_ok=True)
        # Empty directories stay: removing one would race with a writer, and listings skip them.
        for prefix in {key.rpartition("/")[0] for key in keys}:
            with self._translate_errors("delete from", prefix), suppress(FileNotFoundError):
                _sync_directory(self._root / prefix)
        self._delete_stale_files()  # one may hold a copy of what was deleted

    def _write[Result](self, key: str, content: bytes | BufferList, publish: Callable[[Path, Path], Result]) -> Result:
        path = self._root / key
        temporary_path = self._root / f".~{uuid.uuid4().hex}"
        if not self._has_deleted_stale_files:
            self._delete_stale_files()
        with self._translate_errors("write", key):
            _create_directory(path.parent)
            try:
                with temporary_path.open("xb") as file:
                    with suppress(OSError):  # some network filesystems have no locks
                        fcntl.flock(file, fcntl.LOCK_EX)
                    _write_durably(file, content if isinstance(content, BufferList) else [content])
                    result = publish(temporary_path, path)
            finally:
                temporary_path.unlink(missing_ok=True)
            _sync_directory(path.parent)
            return result

    def _delete_stale_files(self) -> None:
        """Delete the temporary files of killed writers. A file that is locked or inaccessible stays."""
        self._has_deleted_stale_files = True
        for path in self._root.glob(".~*"):
            if _TEMPORARY_NAME.fullmatch(path.name):
                with suppress(OSError), path.open("r+b") as file:
                    status = path.stat()
                    if status.st_size or time.time() - status.st_mtime > _LOCK_GRACE_SECONDS:
                        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                        path.unlink()

    def _scan_directory(self, prefix: str) -> Iterator[os.DirEntry[str]]:
        with suppress(FileNotFoundError), os.scandir(self._root / prefix) as entries:
            yield from entries

    def _walk_files(self, prefix: str) -> Iterator[tuple[str, os.DirEntry[str]]]:
        for entry in self._scan_directory(prefix):
            if entry.is_dir():
                yield from self._walk_files(f"{prefix}{entry.name}/")
            else:
                yield prefix + entry.name, entry

    @contextmanager
    def _translate_errors(self, action: str, key: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            is_missing = action == "read" and isinstance(error, FileNotFoundError)
            error_class = ObjectMissingError if is_missing else StoreError
            raise error_class(f"Cannot {action} {self.get_url(key)}: {error.strerror}.") from error


def _build_stored_object(key: str, status: os.stat_result) -> StoredObject:
    return StoredObject(key, status.st_size, status.st_mtime_ns // 1_000_000)


def _write_durably(file: BinaryIO, buffers: Iterable[bytes | memoryview]) -> None:
    """Write and sync `buffers`, releasing the file's page cache every `_MAX_CACHED_BYTES` so that it is reused.

    On a virtual machine, faulting in new pages for a large file can cost four times the CPU of the write itself.
    """
    cached_bytes = 0
    for buffer in buffers:
        cached_bytes += file.write(buffer)
        if cached_bytes >= _MAX_CACHED_BYTES and sys.platform == "linux":
            os.fdatasync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            cached_bytes = 0
    file.flush()
    os.fsync(file.fileno())


def _link_unless_present(source: Path, destination: Path) -> bool:
    try:
        os.link(source, destination)
    except FileExistsError:
        return False
    return True


def _create_directory(path: Path) -> None:
    """Create `path` and its missing parents durably."""
    if not path.is_dir():
        _create_directory(path.parent)
        path.mkdir(exist_ok=True)
        _sync_directory(path.parent)


def _sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
