"""Open the inputs of `put`: files, directories, S3 objects and prefixes, and stdin, each decompressed."""

import codecs
import gzip
import sys
import zipfile
import zlib
from collections.abc import Iterator
from compression import zstd
from contextlib import contextmanager
from io import BufferedReader, BytesIO, TextIOWrapper
from pathlib import Path
from typing import Any, BinaryIO

from kinesis_vcr.payloads.compression import detect_codec
from kinesis_vcr.runtime.aws import Aws
from kinesis_vcr.runtime.errors import UsageError
from kinesis_vcr.runtime.prefetch import map_with_prefetch
from kinesis_vcr.sources.snappy import FRAMING_MAGIC, SNAPPY_JAVA_MAGIC, decompress_snappy
from kinesis_vcr.storage.store import open_store

STDIN_LOCATION = "-"

_READ_BYTES = 4 * 1024 * 1024
_MAGIC_BYTES = 10
_MAX_LAYERS = 3  # Firehose compresses CloudWatch Logs records, which are gzip already
_ZIP_MAGIC = b"PK\x03\x04"
_PARQUET_MAGIC = b"PAR1\x15"
_PREFETCHED_OBJECT_COUNT = 2  # a Firehose object has up to 128 MiB


class InputError(UsageError):
    """An input cannot be read, or a record in it is invalid."""


def read_inputs(location: str, aws: Aws) -> Iterator[tuple[str, Iterator[bytes]]]:
    """Yield the name and the content, in blocks, of each file at `location`, in the order of their names."""
    if location == STDIN_LOCATION:
        yield "stdin", _read_content("stdin", sys.stdin.buffer)
    elif location.lower().startswith("s3://"):
        yield from _read_objects(location, aws)
    else:
        for path in _list_files(Path(location)):
            with _translate_read_errors(str(path)):
                file = path.open("rb")
            with file:
                yield str(path), _read_content(str(path), file)


def _list_files(path: Path) -> list[Path]:
    """Return `path` itself, or the files below a directory other than hidden ones."""
    if not path.is_dir():
        return [path]

    def raise_error(error: OSError) -> None:
        raise error

    files = []
    with _translate_read_errors(str(path)):
        for directory, directory_names, file_names in path.walk(on_error=raise_error):
            directory_names[:] = [name for name in directory_names if not name.startswith(".")]
            files += [directory / name for name in file_names if not name.startswith(".")]
    if not files:
        raise InputError(f"The directory {path} has no files.")
    return sorted(files)


def _read_objects(url: str, aws: Aws) -> Iterator[tuple[str, Iterator[bytes]]]:
    bucket, _, key = url[len("s3://") :].partition("/")
    store = open_store(f"s3://{bucket}", aws)
    if key and not key.endswith("/") and store.get_object_info(key):
        keys = [key]
    else:
        prefix = f"{key.rstrip('/')}/" if key else ""
        keys = sorted(stored.key for stored in store.list_objects(prefix) if not stored.key.endswith("/"))
    if not keys:
        raise InputError(f"{url} is neither an object nor a prefix that has objects.")
    for key, content in zip(keys, map_with_prefetch(store.read, keys, _PREFETCHED_OBJECT_COUNT), strict=True):
        yield store.get_url(key), _read_content(store.get_url(key), BytesIO(content))


def _read_content(name: str, file: BinaryIO) -> Iterator[bytes]:
    """Yield the content of `file` in blocks: decompressed, in UTF-8, and without a byte order mark."""
    with _translate_read_errors(name):
        for stream in _open_decompressed(name, BufferedReader(file), _MAX_LAYERS):
            if stream.peek(_MAGIC_BYTES).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
                text = TextIOWrapper(stream, "utf-16", newline="")
                while block := text.read(_READ_BYTES).encode():
                    yield block
            else:
                yield stream.read(_READ_BYTES).removeprefix(codecs.BOM_UTF8)
                while block := stream.read(_READ_BYTES):
                    yield block


def _open_decompressed(name: str, stream: Any, remaining_layers: int) -> Iterator[Any]:
    """Yield `stream` without its layers of compression. A zip archive gives its one member."""
    magic = stream.peek(_MAGIC_BYTES)
    codec = detect_codec(magic)
    # Hadoop's Snappy has no magic number. It starts with a size below 16 MiB, and no text starts with a zero byte.
    is_snappy = magic.startswith((FRAMING_MAGIC, SNAPPY_JAVA_MAGIC, b"\0"))
    if magic.startswith(_PARQUET_MAGIC):
        raise InputError(f"{name} is a Parquet file. Convert it to JSON lines first, for example with DuckDB.")
    if codec and remaining_layers:
        with gzip.GzipFile(fileobj=stream) if codec == "gzip" else zstd.ZstdFile(stream) as inner:
            yield from _open_decompressed(name, BufferedReader(inner), remaining_layers - 1)
    elif is_snappy and remaining_layers:
        content = BytesIO(decompress_snappy(stream.read()))
        yield from _open_decompressed(name, BufferedReader(content), remaining_layers - 1)
    elif magic.startswith(_ZIP_MAGIC) and remaining_layers:
        with zipfile.ZipFile(BytesIO(stream.read())) as archive:
            members = [member for member in archive.infolist() if not member.is_dir()]
            if len(members) != 1:
                raise InputError(f"{name} is a zip archive of {len(members)} files. Unpack it first.")
            with archive.open(members[0]) as member:
                yield from _open_decompressed(name, BufferedReader(member), remaining_layers - 1)
    else:
        yield stream


@contextmanager
def _translate_read_errors(name: str) -> Iterator[None]:
    try:
        yield
    except (OSError, EOFError, UnicodeError, zlib.error, zstd.ZstdError, zipfile.BadZipFile, RuntimeError) as error:
        raise InputError(f"Cannot read {name}: {getattr(error, 'strerror', None) or error}.") from error
