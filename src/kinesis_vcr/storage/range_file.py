"""A read-only file over any source that can be read by byte range."""

import io
from collections.abc import Buffer, Callable


class RangeFile(io.RawIOBase):
    """Calls `fetch_range(start, end)` for at least `min_fetch_bytes` at a time, so small reads share a request."""

    def __init__(self, fetch_range: Callable[[int, int], bytes], size: int, min_fetch_bytes: int = 0) -> None:
        self._fetch_range = fetch_range
        self._size = size
        self._min_fetch_bytes = min_fetch_bytes
        self._offset = 0
        self._cache = b""
        self._cache_offset = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        origins = {io.SEEK_SET: 0, io.SEEK_CUR: self._offset, io.SEEK_END: self._size}
        self._offset = origins[whence] + offset
        return self._offset

    def read(self, size: int = -1) -> bytes:
        end = self._size if size < 0 else min(self._offset + size, self._size)
        if self._offset < self._cache_offset or end > self._cache_offset + len(self._cache):
            self._cache = self._fetch_range(self._offset, max(end, self._offset + self._min_fetch_bytes))
            self._cache_offset = self._offset
        content = self._cache[self._offset - self._cache_offset : end - self._cache_offset]
        self._offset += len(content)
        return content

    def readinto(self, buffer: Buffer) -> int:
        view = memoryview(buffer).cast("B")
        content = self.read(len(view))
        view[: len(content)] = content
        return len(content)
