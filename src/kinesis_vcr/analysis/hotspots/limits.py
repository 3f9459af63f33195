"""A shard's two write limits on one integer scale, *load*, on which either limit is LIMIT_LOAD per second."""

from typing import NamedTuple, SupportsInt

from kinesis_vcr.kinesis.shards import SHARD_BYTES_PER_SECOND, SHARD_RECORDS_PER_SECOND
from kinesis_vcr.runtime.formatting import format_bytes

LOAD_PER_RECORD = SHARD_BYTES_PER_SECOND
LOAD_PER_BYTE = SHARD_RECORDS_PER_SECOND
LIMIT_LOAD = SHARD_RECORDS_PER_SECOND * SHARD_BYTES_PER_SECOND
HOT_LOAD = LIMIT_LOAD * 9 // 10


def format_percent(fraction: float) -> str:
    """Format `fraction` rounded down, so that only a hot second shows as 90%."""
    return "<1%" if 0 < fraction < 0.01 else f"{int(fraction * 100 + 1e-9):,}%"


class Throughput(NamedTuple):
    """Records and bytes per second. The two values of a peak can come from different seconds."""

    records: int
    bytes: int

    @classmethod
    def from_loads(cls, record_load: SupportsInt, byte_load: SupportsInt) -> Throughput:
        return cls((int(record_load) + LOAD_PER_RECORD // 2) // LOAD_PER_RECORD, int(byte_load) // LOAD_PER_BYTE)

    @property
    def record_utilization(self) -> float:
        return self.records / SHARD_RECORDS_PER_SECOND

    @property
    def byte_utilization(self) -> float:
        return self.bytes / SHARD_BYTES_PER_SECOND

    @property
    def utilization(self) -> float:
        return max(self.record_utilization, self.byte_utilization)

    @property
    def is_hot(self) -> bool:
        return max(self.records * LOAD_PER_RECORD, self.bytes * LOAD_PER_BYTE) >= HOT_LOAD

    def __str__(self) -> str:
        return f"{format_percent(self.utilization)} ({self.records:,} records/s, {format_bytes(self.bytes)}/s)"
