"""The counters of one shard's recorder, and the part of the health check that both engines share."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

STALL_SECONDS = 30  # without a batch, in addition to the engine's polling interval


@dataclass
class ShardMetrics:
    """Written by the shard's recorder, and read by /metrics and /healthz."""

    last_batch_seconds: float = field(default_factory=time.monotonic)  # when it last finished a batch, even empty
    millis_behind_latest: int | None = None
    archived_through_ms: int | None = None
    buffered_bytes: int = 0
    record_count: int = 0
    payload_bytes: int = 0
    chunk_count: int = 0
    store_failure_count: int = 0
    checkpoint_failure_count: int = 0
    is_storing: bool = False  # whether it is blocked in a call to the archive


def describe_stalls(last_batch_seconds: Mapping[str, float], now_seconds: float, timeout_seconds: float) -> list[str]:
    """Return one health problem for each shard ID whose last batch is more than `timeout_seconds` old."""
    return [
        f"{shard_id} has made no progress for {now_seconds - batch_seconds:.0f} s"
        for shard_id, batch_seconds in sorted(last_batch_seconds.items())
        if now_seconds - batch_seconds > timeout_seconds
    ]
