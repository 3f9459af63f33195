"""Erasure records: the positions of erased records, which readers remove from every chunk and segment."""

from collections.abc import Iterable
from dataclasses import dataclass
from datetime import date, timedelta

import pyarrow as pa
import pyarrow.parquet as pq
from zlib_ng.zlib_ng import crc32

from kinesis_vcr.archive.format.keys import ErasureDescriptor, KeyLayout, parse_erasure_key
from kinesis_vcr.archive.format.parquet import DamagedObjectError
from kinesis_vcr.archive.format.positions import merge_positions
from kinesis_vcr.model.batch import get_position
from kinesis_vcr.storage.store import Store


@dataclass(frozen=True)
class EncodedErasure:
    """An erasure record that is not stored yet."""

    shard_id: str
    arrival_date: date
    sequences: tuple[int, int]  # the first and the last
    record_count: int
    content: bytes

    def get_key(self, layout: KeyLayout, erased_at_ms: int) -> str:
        return layout.get_erasure_key(
            self.shard_id, self.arrival_date, erased_at_ms, self.sequences, self.record_count, crc32(self.content)
        )


def encode_erasure(shard_id: str, arrival_date: date, positions: pa.Table) -> EncodedErasure:
    """Encode `positions`, a non-empty result of `merge_positions`."""
    sink = pa.BufferOutputStream()
    pq.write_table(positions, sink, compression="zstd", use_dictionary=False, store_schema=False)
    sequences = get_position(positions, 0).sequence, get_position(positions, -1).sequence
    return EncodedErasure(shard_id, arrival_date, sequences, len(positions), sink.getvalue().to_pybytes())


def list_erasures(store: Store, layout: KeyLayout, first_day: date, last_day: date) -> list[ErasureDescriptor]:
    """List the erasure records of the records that arrived from `first_day` through `last_day`."""
    end = f"date={last_day + timedelta(days=1)}" if last_day < date.max else None
    # SeaweedFS skips the whole directory that a lower bound names, so the bound lacks the last digit of the date.
    listed = store.list_objects(layout.get_erasure_prefix(), f"date={first_day}"[:-1], end)
    erasures = (parse_erasure_key(stored.key) for stored in sorted(listed))
    return [erasure for erasure in erasures if erasure and erasure.arrival_date >= first_day]


def read_erased_positions(store: Store, erasures: Iterable[ErasureDescriptor]) -> pa.Table:
    """Return the positions that `erasures` name, in sequence order."""
    tables = []
    for erasure in erasures:
        content = store.read(erasure.key)
        if crc32(content) != erasure.crc32:
            raise DamagedObjectError(erasure.key, "an erasure record fails its checksum")
        tables.append(pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False))
    return merge_positions(tables)
