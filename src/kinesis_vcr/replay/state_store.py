"""Load, lock and save a replay state, in a local file or in S3. Each save replaces it atomically."""

import fcntl
import os
import posixpath
import socket
import threading
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import cast, override

import msgspec
from msgspec.structs import replace

from kinesis_vcr.replay.state import STATE_VERSION, ReplayState, StateLease
from kinesis_vcr.runtime.aws import Aws
from kinesis_vcr.runtime.errors import UsageError, VcrError
from kinesis_vcr.runtime.retry import call_with_retry
from kinesis_vcr.storage.store import ObjectMissingError, Store, open_store
lazy from kinesis_vcr.storage.s3 import S3Store

_LEASE_RENEWAL_SECONDS = 2.0
_LEASE_TIMEOUT_SECONDS = 10.0
_WRITE_TIMEOUT_SECONDS = 15.0


class StateLockError(VcrError):
    """Another run uses the state."""


def open_state_store(location: str, aws: Aws) -> StateStore:
    """Return the store for `location`, a path or s3://bucket/key."""
    path = os.path.expanduser(location.strip())  # noqa: PTH111  # Unlike pathlib, these calls never raise.
    if os.path.islink(path):  # noqa: PTH114
        path = os.path.realpath(path)
    directory, name = posixpath.split(path)
    if not name or directory.lower() == "s3:" or os.path.exists(path) != os.path.isfile(path):  # noqa: PTH110, PTH113
        raise UsageError(f"--state {location!r} does not name a file: expected a path or s3://bucket/key.")
    store_class = _S3StateStore if path.lower().startswith("s3://") else StateStore
    return store_class(open_store(directory or ".", aws), name)


class StateStore:
    """A state in a local file. Its lock is an `flock` on a second file, which ends with the process."""

    def __init__(self, store: Store, key: str) -> None:
        self._store, self._key = store, key

    def __str__(self) -> str:
        return self._store.get_url(self._key)

    def load(self) -> ReplayState | None:
        """Return the saved state, or None if the file is absent or empty, as `mktemp` leaves it."""
        try:
            return self._decode(self._store.read(self._key))
        except ObjectMissingError:
            return None

    def save(self, state: ReplayState) -> None:
        self._store.replace(self._key, _encode(state))

    @contextmanager
    def lock(self, loaded_state: ReplayState | None, initial_state: ReplayState) -> Iterator[None]:
        """Save `initial_state` and exclude other runs. Raise if the stored state is no longer `loaded_state`."""
        path = Path(str(self))
        lock_path = path.with_name(f".{path.name}.lock")
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            lock_file = lock_path.open("ab")
        except OSError as error:
            raise VcrError(f"Cannot create the lock file {lock_path}: {error.strerror}.") from error
        with lock_file:
            try:
                fcntl.flock(lock_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
                # The previous holder deletes the file, and may have done so since it was opened here.
                is_locked = os.path.samestat(os.fstat(lock_file.fileno()), lock_path.stat())
            except BlockingIOError, FileNotFoundError:
                is_locked = False
            except OSError as error:
                raise VcrError(f"Cannot lock {lock_path}: {error.strerror}. Give --state another location.") from error
            if not is_locked:
                raise self._build_lock_error("another process")
            try:
                self._check_unchanged(self.load(), loaded_state)
                self.save(initial_state)
                yield
            finally:
                with suppress(OSError):
                    lock_path.unlink()

    def _decode(self, content: bytes) -> ReplayState | None:
        try:
            text = content.decode("utf-8-sig")
            if not text.strip():
                return None
            version = msgspec.json.decode(text, type=dict[str, object]).get("kinesis_vcr_state")
            if isinstance(version, int) and version > STATE_VERSION:
                raise UsageError(f"{self} was saved by a newer release. Upgrade kinesis-vcr.")
            return msgspec.json.decode(text, type=ReplayState)
        except (msgspec.DecodeError, UnicodeError) as error:
            raise UsageError(f"{self} is not a replay state ({error}). Give --state another file.") from error

    def _check_unchanged(self, stored_state: ReplayState | None, loaded_state: ReplayState | None) -> None:
        if (stored_state and replace(stored_state, lease=None)) != (loaded_state and replace(loaded_state, lease=None)):
            raise StateLockError(
                f"Another run changed {self} after this replay was planned, so nothing was sent. Run this again."
            )

    def _build_lock_error(self, holder: str) -> StateLockError:
        return StateLockError(f"The state {self} is in use by {holder}. Wait for that run to end, or stop it.")


class _S3StateStore(StateStore):
    """A state in S3. Its lock is a lease in the state itself, and every write is conditional on the previous one."""

    def __init__(self, store: Store, key: str) -> None:
        super().__init__(store, key)
        self._s3 = cast("S3Store", store)
        self._mutex = threading.RLock()
        self._etag: str | None = None
        self._lease: StateLease | None = None
        self._state: ReplayState | None = None

    @override
    def save(self, state: ReplayState) -> None:
        with self._mutex:
            self._lease = self._lease and replace(self._lease, heartbeat=self._lease.heartbeat + 1)
            content = _encode(replace(state, lease=self._lease))
            while not (etag := self._write_if_unchanged(content)):
                # A write whose reply was lost has changed the ETag, and has kept this run's token.
                stored_state, stored_etag = self._load_with_etag()
                stored_lease = stored_state.lease if stored_state else None
                if not (stored_lease and self._lease and stored_lease.token == self._lease.token):
                    raise self._build_lock_error(stored_lease.holder if stored_lease else "another process")
                self._etag = stored_etag
            self._etag, self._state = etag, state

    @override
    @contextmanager
    def lock(self, loaded_state: ReplayState | None, initial_state: ReplayState) -> Iterator[None]:
        self._check_unchanged(self._wait_for_lease_expiry(), loaded_state)
        self._lease = StateLease(uuid.uuid4().hex, f"process {os.getpid()} on {socket.gethostname()}")
        self.save(initial_state)
        is_released = threading.Event()
        renewal_thread = threading.Thread(target=self._renew_lease, args=(is_released,), daemon=True)
        renewal_thread.start()
        try:
            yield
        finally:
            is_released.set()
            renewal_thread.join()
            self._lease = None
            self._rewrite_state()

    def _write_if_unchanged(self, content: bytes) -> str | None:
        """Return the new ETag, or None if the stored state no longer has the ETag of the last read or write."""
        write = partial(self._s3.replace_if_match, self._key, content, self._etag)
        return call_with_retry(write, timeout_seconds=_WRITE_TIMEOUT_SECONDS)

    def _wait_for_lease_expiry(self) -> ReplayState | None:
        """Return the stored state once it has no lease, or a lease that its holder has stopped renewing."""
        deadline = time.monotonic() + _LEASE_TIMEOUT_SECONDS
        state, self._etag = self._load_with_etag()
        while state and state.lease and time.monotonic() < deadline:
            time.sleep(_LEASE_RENEWAL_SECONDS / 4)
            if self._load_with_etag()[1] != self._etag:
                raise self._build_lock_error(state.lease.holder)
        return state

    def _renew_lease(self, is_released: threading.Event) -> None:
        while not is_released.wait(_LEASE_RENEWAL_SECONDS):
            self._rewrite_state()

    def _rewrite_state(self) -> None:
        # If this fails, the lease expires. The next `save` reports whether another run has taken it.
        with self._mutex, suppress(VcrError):
            if self._state:
                self.save(self._state)

    def _load_with_etag(self) -> tuple[ReplayState | None, str | None]:
        try:
            content, etag = self._s3.read_with_etag(self._key)
        except ObjectMissingError:
            return None, None
        return self._decode(content), etag


def _encode(state: ReplayState) -> bytes:
    return msgspec.json.encode(state) + b"\n"
