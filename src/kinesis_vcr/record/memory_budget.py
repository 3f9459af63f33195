"""One memory budget for all shards of a process.

Above the soft limit, the largest buffers are flushed early while reading continues. Above the hard limit, which is
reached when the archive is slow or unavailable, reading blocks and the backlog stays in Kinesis.
"""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Protocol

_SOFT_LIMIT_BYTES = 205_000_000
_HARD_LIMIT_BYTES = 250_000_000
_MAX_CONCURRENT_READS = 2
_MAX_CONCURRENT_UPLOADS = 8


class Flushable(Protocol):
    def flush(self) -> None:
        """Store every buffered record. The budget calls this on the thread of any shard."""


class MemoryBudget:
    def __init__(self, soft_limit_bytes: int = _SOFT_LIMIT_BYTES, hard_limit_bytes: int = _HARD_LIMIT_BYTES) -> None:
        self.used_bytes = 0
        self.upload_slots = threading.Semaphore(_MAX_CONCURRENT_UPLOADS)
        self._soft_limit_bytes = soft_limit_bytes
        self._hard_limit_bytes = hard_limit_bytes
        self._usage_bytes: dict[Flushable, int] = {}
        self._flushing: set[Flushable] = set()
        self._read_buffers = [bytearray() for _ in range(_MAX_CONCURRENT_READS)]
        self._changed = threading.Condition(threading.Lock())

    def set_usage(self, owner: Flushable, size_bytes: int) -> None:
        """Record that `owner` now holds `size_bytes` of memory."""
        with self._changed:
            change_bytes = size_bytes - self._usage_bytes.pop(owner, 0)
            self.used_bytes += change_bytes
            if size_bytes:
                self._usage_bytes[owner] = size_bytes
            if change_bytes < 0:
                self._changed.notify()

    def wait_for_capacity(self) -> None:
        """Flush buffers while above the soft limit, and block while above the hard limit. Call it before a read."""
        with self.acquire_read_buffer():
            pass

    @contextmanager
    def acquire_read_buffer(self) -> Iterator[bytearray]:
        """Wait for capacity, then yield one of a few reusable buffers, which limits the number of concurrent reads."""
        while not isinstance(acquired := self._acquire_flush_or_buffer(), bytearray):
            try:
                acquired.flush()
            finally:
                with self._changed:
                    self._flushing.remove(acquired)
                    self._changed.notify()
        try:
            yield acquired
        finally:
            with self._changed:
                self._read_buffers.append(acquired)
                self._changed.notify()

    def _acquire_flush_or_buffer(self) -> Flushable | bytearray:
        """Block until the caller can flush an owner or take a read buffer, and return that one."""
        with self._changed:
            while True:
                owner = self._find_owner_to_flush()
                if owner or (self._read_buffers and self.used_bytes <= self._hard_limit_bytes):
                    break
                self._changed.wait()
            self._changed.notify()  # the same change may unblock the next waiter too
            if owner:
                self._flushing.add(owner)
                return owner
            return self._read_buffers.pop()

    def _find_owner_to_flush(self) -> Flushable | None:
        """Return the largest owner, or None if the flushes in progress will bring usage under the soft limit."""
        flushing_bytes = sum(self._usage_bytes.get(owner, 0) for owner in self._flushing)
        if self.used_bytes - flushing_bytes <= self._soft_limit_bytes:
            return None
        return max(self._usage_bytes.keys() - self._flushing, key=self._usage_bytes.__getitem__)
