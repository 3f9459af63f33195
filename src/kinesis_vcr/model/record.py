"""Single records, for transforms and the Python API. The commands process whole batches."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from datetime import datetime

import pyarrow as pa

from kinesis_vcr.model.batch import Batch, get_payloads
from kinesis_vcr.model.timestamps import to_datetime


@dataclass(frozen=True, slots=True)
class Record:
    """A user record. A record from a legacy chunk has only `data`."""

    data: bytes = field(repr=False)
    partition_key: str | None = None
    shard_id: str | None = None
    sequence_number: str | None = None
    sub_sequence_number: int | None = None
    arrival_time: datetime | None = None


def iter_records(batch: Batch) -> Iterator[Record]:
    """Yield each row of `batch` as a `Record`."""
    rows = batch.rows
    columns = [
        get_payloads(rows),
        rows["partition_key"],
        rows["sequence_number"],
        rows["sub_sequence_number"],
        rows["arrival_time"].cast(pa.int64()),
    ]
    for data, key, sequence_number, sub_sequence_number, arrival_ms in zip(
        *(column.to_pylist() for column in columns), strict=True
    ):
        arrival_time = None if arrival_ms is None else to_datetime(arrival_ms)
        yield Record(data, key, batch.shard_id, sequence_number, sub_sequence_number, arrival_time)
