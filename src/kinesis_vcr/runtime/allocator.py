"""Allocator settings for a process with many threads and a steady flow of large buffers."""

import ctypes
import os
import platform

_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_ARENA_MAX = -1, -3, -8


def configure_shared_heap() -> None:
    """Make every thread and Arrow share one heap that keeps freed memory. Call it before Arrow is imported.

    Separate heaps would each keep their own peak, and the page faults of fresh memory for each batch would cost more
    than processing the batch.
    """
    os.environ["ARROW_DEFAULT_MEMORY_POOL"] = "system"
    if _GLIBC:
        _GLIBC.mallopt(_M_ARENA_MAX, 1)
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 32 * 2**20)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 256 * 2**20)


def configure_reader_allocator() -> None:
    """Like `configure_shared_heap`, but Arrow gets jemalloc: a reader's varied buffers would fragment the heap."""
    configure_shared_heap()
    if _GLIBC and platform.machine() == "x86_64":  # the pyarrow wheels that are known to include jemalloc
        os.environ["ARROW_DEFAULT_MEMORY_POOL"] = "jemalloc"


def trim_heap() -> None:
    """Return the heap's free pages to the operating system."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)
