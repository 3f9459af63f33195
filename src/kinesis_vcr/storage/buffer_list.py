"""An object's content as a list of buffers that are never joined.

A chunk can be most of a recorder's memory. One growing buffer would be copied as it grew, and again to be sent.
"""

from bisect import bisect_right
from collections.abc import Iterator


class BufferList:
    """A sequence of bytes to which buffers are appended by reference. Iteration yields those buffers."""

    def __init__(self) -> None:
        self._buffers: list[memoryview] = []
        self._offsets = [0]  # where each buffer starts, followed by the total length

    def append(self, buffer: memoryview) -> None:
        self._buffers.append(buffer)
        self._offsets.append(len(self) + len(buffer))

    def __len__(self) -> int:
        return self._offsets[-1]

    def __iter__(self) -> Iterator[memoryview]:
        return iter(self._buffers)

    def iter_range(self, start: int, end: int) -> Iterator[memoryview]:
        """Yield views of the bytes from offset `start` up to `end`."""
        for index in range(bisect_right(self._offsets, start) - 1, len(self._buffers)):
            offset = self._offsets[index]
            if offset >= end:
                return
            yield self._buffers[index][max(start - offset, 0) : end - offset]

    def read(self, start: int, end: int) -> bytes:
        """Return a copy of the bytes from offset `start` up to `end`."""
        return b"".join(self.iter_range(start, end))
