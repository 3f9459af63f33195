"""What indexes and segments share as Parquet files: the footer's key, decoding, and the error for damage."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq

from kinesis_vcr.archive.format.shard_metadata import Versioned, decode_document

FOOTER_KEY = b"kinesis_vcr"


class DamagedObjectError(Exception):
    """The object `key` fails a checksum, cannot be parsed, or contradicts its name."""

    def __init__(self, key: str, detail: str) -> None:
        super().__init__(key, detail)
        self.key, self.detail = key, detail

    def __str__(self) -> str:
        return self.detail


@contextmanager
def translate_parse_errors(key: str, subject: str) -> Iterator[None]:
    """Raise a parser's errors as DamagedObjectError. `subject` names the kind of object, as in "an index"."""
    try:
        yield
    except (pa.ArrowException, OSError, msgspec.DecodeError, UnicodeError) as error:
        # Arrow quotes the damaged bytes, which may be control characters.
        reason = ascii(str(error).strip())[1:-1]
        raise DamagedObjectError(key, f"{subject} cannot be read: {reason}") from error


def decode_footer[Footer: Versioned](footer_type: type[Footer], key: str, metadata: pq.FileMetaData) -> Footer:
    return decode_document(footer_type, key, (metadata.metadata or {}).get(FOOTER_KEY, b"{}"))


def open_parquet_file(
    source: object, dictionary_columns: Sequence[str], metadata: pq.FileMetaData | None = None
) -> pq.ParquetFile:
    """Open `source` with page checksums verified. `dictionary_columns` are read as dictionary arrays."""
    return pq.ParquetFile(
        source, metadata=metadata, page_checksum_verification=True, read_dictionary=dictionary_columns, pre_buffer=False
    )
