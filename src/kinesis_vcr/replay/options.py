"""The options of a replay."""

from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Literal

from kinesis_vcr.runtime.errors import UsageError
lazy from kinesis_vcr.model.record import Record
lazy from kinesis_vcr.sources.filters import RecordFilter

type Transform = Callable[[Record], Record | bytes | None]
type Order = Literal["key", "eventual", "none"]

_MIN_SPEED = 0.000_001
_MAX_SPEED = 1_000_000_000
_MIN_CAPACITY = 0.000_001


@dataclass(frozen=True, kw_only=True)
class ReplayOptions:
    shard_ids: Collection[str] = ()  # Empty selects every source shard.
    keys: Collection[str] = ()  # Empty selects every partition key.
    filter: RecordFilter | None = None
    ordered: bool | Literal["eventual"] = True  # True is --order key, and False is --order none.
    random_keys: bool = False
    aggregate: bool = False
    capacity: float = 1.0  # The fraction of each target shard's limits to use.
    speed: float | None = None  # Follow the arrival times, multiplied by this factor.
    transform: Transform | str | None = None  # A function, or "module:function".
    allow_gaps: bool = False
    skip_damaged: bool = False
    wait_seconds: float = 300  # How long to wait for a running recorder to archive the end of the window.

    def __post_init__(self) -> None:
        if self.ordered not in {True, False, "eventual"}:
            raise UsageError(f"Invalid ordered={self.ordered!r}: expected True, False or 'eventual'.")
        if not _MIN_CAPACITY <= self.capacity <= 1:
            raise UsageError(f"Invalid --capacity {self.capacity * 100:g}%: expected {_MIN_CAPACITY:.4%} up to 100%.")
        if self.speed is not None and not _MIN_SPEED <= self.speed <= _MAX_SPEED:
            raise UsageError(
                f"Invalid --speed {self.speed:g}x: expected {_MIN_SPEED:f}x to {_MAX_SPEED}x, such as 1x or 10x."
            )
        if not self.wait_seconds >= 0:
            raise UsageError(f"Invalid wait_seconds={self.wait_seconds!r}: expected 0 or more.")

    @property
    def record_filter(self) -> RecordFilter:
        """`filter`, combined with `shard_ids` and `keys`."""
        record_filter = self.filter or RecordFilter()
        if (self.shard_ids and record_filter.shard_ids) or (self.keys and record_filter.keys):
            raise UsageError("Give shard_ids and keys either in ReplayOptions or in its filter, not in both.")
        return replace(
            record_filter, shard_ids=self.shard_ids or record_filter.shard_ids, keys=self.keys or record_filter.keys
        )

    @property
    def order(self) -> Order:
        if self.ordered == "eventual":
            return "eventual"
        return "key" if self.ordered else "none"
