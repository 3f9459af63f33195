"""Spill Arrow tables to a temporary file, so that memory does not grow with the input."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import IO, NamedTuple

import pyarrow as pa

from kinesis_vcr.runtime.errors import VcrError

_WRITE_OPTIONS = pa.ipc.IpcWriteOptions(compression="lz4", use_threads=False)
_READ_OPTIONS = pa.ipc.IpcReadOptions(use_threads=False)


def serialize_table(table: pa.Table) -> bytes:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema, options=_WRITE_OPTIONS) as writer:
        writer.write_table(table)
    content: bytes = sink.getvalue().to_pybytes()
    return content


def deserialize_table(content: bytes) -> pa.Table:
    return pa.ipc.open_stream(content, options=_READ_OPTIONS).read_all()


class FileRange(NamedTuple):
    offset: int
    size: int


class SpillFile:
    """Tables in an unnamed file in TMPDIR, which the kernel removes however the process ends."""

    @cached_property
    def _file(self) -> IO[bytes]:
        return tempfile.TemporaryFile()

    def write_table(self, table: pa.Table) -> FileRange:
        with _translate_os_errors():
            file_range = FileRange(self._file.tell(), self._file.write(serialize_table(table)))
            self._file.flush()
        return file_range

    def read_table(self, file_range: FileRange) -> pa.Table:
        return deserialize_table(os.pread(self._file.fileno(), file_range.size, file_range.offset))

    def close(self) -> None:
        with _translate_os_errors():
            self._file.close()


@contextmanager
def _translate_os_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise VcrError(
            f"Cannot write a temporary file: {error.strerror}. Set TMPDIR to a directory with free space."
        ) from error
