"""The inputs of `put` as a `RecordSource`.

All inputs are parsed into a temporary Arrow file first. So an invalid record is found before any is sent, even in a
pipe, and a replay can read the records again. They form one shard, whose sequence numbers count the records from 1.
"""

import hashlib
import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import msgspec
import pyarrow as pa

from kinesis_vcr.model.batch import INDEX_SCHEMA, Batch
from kinesis_vcr.model.coverage import Coverage
from kinesis_vcr.model.findings import DamageHandler, raise_damage
from kinesis_vcr.model.position import Position
from kinesis_vcr.model.window import ALL_TIME, Window
from kinesis_vcr.payloads.compression import PayloadError
from kinesis_vcr.payloads.decoding import remove_layers
from kinesis_vcr.payloads.registries import Registries
from kinesis_vcr.payloads.schema_codecs import SchemaCodecs, get_schema_codecs
from kinesis_vcr.payloads.schema_headers import find_payload_headers
from kinesis_vcr.runtime.aws import Aws
from kinesis_vcr.runtime.errors import UsageError, VcrError
from kinesis_vcr.sources.input_files import InputError, read_inputs
from kinesis_vcr.sources.input_formats import FORMATS, LineError, ParsedRecord, parse_records
from kinesis_vcr.sources.source import SourceShard, SourceSize

SHARD_ID = "input"

_SCHEMA = INDEX_SCHEMA.append(pa.field("data", pa.binary()))
_BATCH_BYTES = 1024 * 1024
_BATCH_ROWS = 8192
_MAX_KEY_CHARACTERS = 256
_KEY_FIELD_PREFIX = re.compile(r"(?:payload\.|\$\.|\.)?")


class RecordLocation(NamedTuple):
    size_bytes: int  # of the data and the partition key
    description: str  # the file and line


@dataclass(frozen=True)
class FileSource:
    path: Path  # of the Arrow file
    batch_ends: tuple[int, ...]  # the sequence number of the last record of each batch
    stored_bytes: int
    digest: str  # of the keys and payloads, in order
    largest_record: RecordLocation | None
    has_arrival_times: bool  # whether every record came with one
    skipped_count: int = 0  # the number of records before the first that is read

    @property
    def window(self) -> Window:
        return ALL_TIME

    @property
    def shards(self) -> list[SourceShard]:
        return [SourceShard(SHARD_ID, (), None)]

    @property
    def size(self) -> SourceSize:
        return SourceSize(self.batch_ends[-1] if self.batch_ends else 0, self.stored_bytes, len(self.batch_ends))

    @property
    def coverage(self) -> Coverage:
        return Coverage(SHARD_ID, False, self.window, self.window.end_ms)

    def read_batches(
        self, columns: Sequence[str] | None = None, *, on_damage: DamageHandler = raise_damage
    ) -> Iterator[Batch]:
        with pa.OSFile(str(self.path)) as file:
            reader = pa.ipc.open_file(file)
            for index in range(bisect_right(self.batch_ends, self.skipped_count), len(self.batch_ends)):
                rows = pa.Table.from_batches([reader.get_batch(index)])
                unread_count = min(self.batch_ends[index] - self.skipped_count, len(rows))
                yield Batch(SHARD_ID, rows[-unread_count:])

    def select_shard(self, shard_id: str, after: Position | None = None) -> FileSource:
        if after is None:
            return self
        # A negative sub-sequence number is the position just before the record with that sequence number.
        skipped_count = after.sequence - 1 if after.sub_sequence_number < 0 else after.sequence
        return replace(self, skipped_count=max(self.skipped_count, skipped_count))

    def split(self, count: int) -> list[FileSource]:
        return [self]


@contextmanager
def open_files(
    locations: str | Path | Sequence[str | Path],
    *,
    input_format: str = "records",
    key_field: str | None = None,
    registries: Registries | None = None,
    aws: Aws | None = None,
) -> Iterator[FileSource]:
    """Yield the records of `locations`: paths, S3 URLs, or "-" for stdin. Raise InputError for an invalid one.

    `key_field` is the dotted path of the payload field that becomes each record's partition key.
    """
    if input_format not in FORMATS:
        raise UsageError(f"Unknown format {input_format!r}: expected one of {', '.join(FORMATS)}.")
    codecs = get_schema_codecs(registries or Registries())
    names = [str(location) for location in ([locations] if isinstance(locations, str | Path) else locations)]
    records = _read_records(names, input_format, key_field, codecs, aws or Aws())
    with TemporaryDirectory(prefix="kinesis-vcr-put-") as directory:
        try:
            source = _write_records(Path(directory, "records.arrow"), records)
        except OSError as error:
            raise VcrError(
                f"Cannot write to {directory}: {error}. Set TMPDIR to a directory with more space."
            ) from error
        yield source


def _read_records(
    locations: Sequence[str], input_format: str, key_field: str | None, codecs: SchemaCodecs, aws: Aws
) -> Iterator[tuple[str, ParsedRecord]]:
    """Yield each valid record with the name of its file."""
    for location in locations:
        for name, blocks in read_inputs(location, aws):
            try:
                for record in parse_records(blocks, input_format, codecs):
                    if key_field is not None:
                        record = record._replace(partition_key=_extract_key(record, key_field, codecs))
                    _check_key(record)
                    yield name, record
            except LineError as error:
                raise InputError(f"{name}, line {error.line_number}: {error}. Nothing was sent.") from None


def _extract_key(record: ParsedRecord, key_field: str, codecs: SchemaCodecs) -> str:
    """Return the string or number at `key_field` in the decoded payload of `record`."""
    try:
        value = remove_layers(record.data, codecs)[0]
        for name in _KEY_FIELD_PREFIX.sub("", key_field, count=1).split("."):
            value = bytes(msgspec.json.decode(value, type=dict[str, msgspec.Raw])[name])
        if value.startswith(b'"'):
            return msgspec.json.decode(value, type=str)
        if value.lstrip(b"-")[:1].isdigit():
            return value.decode()
    except PayloadError as error:
        raise LineError(record.line_number, f"--key-field needs the decoded payload, but {error}") from None
    except KeyError, UnicodeError, msgspec.DecodeError:
        pass
    raise LineError(record.line_number, f"the payload has no JSON string or number at --key-field {key_field!r}")


def _check_key(record: ParsedRecord) -> None:
    key = record.partition_key
    if key is not None and not 1 <= len(key) <= _MAX_KEY_CHARACTERS:
        reason = f"the partition key has {len(key)} characters, and Kinesis requires 1 to {_MAX_KEY_CHARACTERS}"
        raise LineError(record.line_number, reason)


def _write_records(path: Path, named_records: Iterable[tuple[str, ParsedRecord]]) -> FileSource:
    digest = hashlib.sha256()
    batch_ends: list[int] = []
    pending: list[ParsedRecord] = []
    largest: RecordLocation | None = None
    stored_bytes = pending_bytes = arrival_ms = 0
    has_arrival_times = True
    with pa.ipc.new_file(str(path), _SCHEMA, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:

        def write_pending() -> None:
            written_count = batch_ends[-1] if batch_ends else 0
            writer.write_table(_build_rows(pending, written_count))
            batch_ends.append(written_count + len(pending))
            pending.clear()

        for name, record in named_records:
            key = (record.partition_key or "").encode()
            digest.update(b"%d %d %s%s" % (len(key), len(record.data), key, record.data))
            size_bytes = len(key) + len(record.data)
            if largest is None or size_bytes > largest.size_bytes:
                largest = RecordLocation(size_bytes, f"{name}, line {record.line_number}")
            has_arrival_times &= record.arrival_ms is not None
            arrival_ms = min(max(record.arrival_ms or arrival_ms, 0), ALL_TIME.end_ms - 1)
            pending.append(record._replace(arrival_ms=arrival_ms))
            stored_bytes += size_bytes
            pending_bytes += size_bytes
            if pending_bytes >= _BATCH_BYTES or len(pending) == _BATCH_ROWS:
                write_pending()
                pending_bytes = 0
        if pending:
            write_pending()
    return FileSource(path, tuple(batch_ends), stored_bytes, digest.hexdigest(), largest, has_arrival_times)


def _build_rows(records: list[ParsedRecord], previous_count: int) -> pa.Table:
    _, payloads, keys, arrivals_ms = zip(*records, strict=True)
    data = pa.array(payloads, pa.binary())
    columns = {
        "sequence_number": pa.array(range(previous_count + 1, previous_count + len(records) + 1)).cast(pa.string()),
        "sub_sequence_number": [0] * len(records),
        "partition_key": keys,
        "arrival_time": arrivals_ms,
        "payload_size": list(map(len, payloads)),
        "schema_header": find_payload_headers(data),
        "data": data,
    }
    return pa.Table.from_pydict(columns, _SCHEMA)
