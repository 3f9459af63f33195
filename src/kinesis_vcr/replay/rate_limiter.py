"""Token buckets that limit what each target shard is sent. The caller supplies the time.

Each shard has one bucket of records and one of bytes. A record that is larger than the bucket is admitted when the
bucket is nearly full, and leaves a negative balance. Throttling lowers a shard's rate in proportion and the rate then
recovers gradually, so beside other producers about one entry in twenty is throttled.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from kinesis_vcr.kinesis.hashing import HashPrefixes, truncate_hash_key
from kinesis_vcr.kinesis.shards import SHARD_BYTES_PER_SECOND, SHARD_RECORDS_PER_SECOND, Shard
from kinesis_vcr.replay.routing import FULL_HASH_RANGE, HashRange, compute_overlaps, find_range_indexes

RATE_LIMIT_FRACTION = 0.99  # Allows for drift between this host's clock and the service's.
MAX_DISPATCH_INTERVAL_SECONDS = 0.1  # Tokens accumulate this long between dispatches, which fills the requests.

_SHARD_RATES = np.array([[SHARD_RECORDS_PER_SECOND], [SHARD_BYTES_PER_SECOND]]) * RATE_LIMIT_FRACTION
_BUCKET_SECONDS = 0.3
_BURST_BUCKET_SECONDS = 0.9
_RECOVERY_PER_SECOND = 0.2
_REDUCTION_PER_THROTTLED_SECOND = 4
_MAX_REDUCTION = 0.5
_MIN_RATE_FACTOR = 0.02
_MIN_OWNED_FRACTION = 1e-6  # Less than this is a rounding error at a boundary.


class ShardRateLimiter:
    def __init__(
        self,
        shards: Iterable[Shard],
        capacity: float,
        *,
        allows_bursts: bool = False,
        owned_range: HashRange = FULL_HASH_RANGE,
        worker_count: int = 1,
    ) -> None:
        """Limit one of `worker_count` workers, which is the only one that writes to `owned_range`."""
        self._capacity, self._owned_range, self._worker_count = capacity, owned_range, worker_count
        self._bucket_seconds = _BURST_BUCKET_SECONDS if allows_bursts else _BUCKET_SECONDS
        self._refilled_at: float | None = None
        self.shards: list[Shard] = []
        self._rate_factors = np.ones(0)
        self.set_shards(shards)
        self._tokens = self._rates * (_BURST_BUCKET_SECONDS if allows_bursts else MAX_DISPATCH_INTERVAL_SECONDS)

    def set_shards(self, shards: Iterable[Shard]) -> None:
        rate_factors = dict(zip(self.shards, self._rate_factors, strict=True))
        self.shards = sorted((shard for shard in shards if shard.is_open), key=lambda shard: shard.hash_start)
        self.shard_ids = frozenset(shard.id for shard in self.shards)
        self._range_starts = np.array([truncate_hash_key(shard.hash_start) for shard in self.shards], np.uint64)
        self._rate_factors = np.array([rate_factors.get(shard, 1.0) for shard in self.shards])
        self._rates = self._compute_rates()
        self._tokens = np.zeros_like(self._rates)

    def share_all_shards(self) -> None:
        """Divide every shard's rate among the workers, because they all write to every hash range."""
        self._owned_range = (0, 0)
        self._rates = self._compute_rates()

    def find_shard_indexes(self, hash_prefixes: HashPrefixes) -> NDArray[np.intp]:
        return find_range_indexes(self._range_starts, hash_prefixes)

    def refill(self, now_seconds: float) -> NDArray[np.int64]:
        """Add the tokens that have accrued, and return how many records each shard may be sent."""
        elapsed_seconds = 0 if self._refilled_at is None else now_seconds - self._refilled_at
        self._refilled_at = now_seconds
        rates = self._rates * self._rate_factors
        self._tokens = np.minimum(self._tokens + rates * elapsed_seconds, rates * self._bucket_seconds)
        self._rate_factors = np.minimum(self._rate_factors * (1 + _RECOVERY_PER_SECOND * min(elapsed_seconds, 1)), 1)
        record_tokens, byte_tokens = self._tokens
        allowances: NDArray[np.int64] = np.where(byte_tokens > 0, np.ceil(record_tokens.clip(0)), 0).astype(np.int64)
        return allowances

    def admit(self, shard_indexes: NDArray[np.intp], sizes: NDArray[np.int64]) -> NDArray[np.bool_]:
        """Consume tokens for the first entries of each shard, and return which fit. `shard_indexes` is sorted."""
        record_tokens, byte_tokens = self._tokens[:, shard_indexes]
        first_indexes = np.searchsorted(shard_indexes, shard_indexes)
        ranks = np.arange(len(sizes)) - first_indexes
        cumulative_sizes = sizes.cumsum()
        cumulative_sizes -= (cumulative_sizes - sizes)[first_indexes]
        is_nearly_full = self._tokens[1] >= self._rates[1] * self._rate_factors * MAX_DISPATCH_INTERVAL_SECONDS
        fits: NDArray[np.bool_] = (cumulative_sizes <= byte_tokens) | ((ranks == 0) & is_nearly_full[shard_indexes])
        fits &= ranks < record_tokens
        self._tokens -= self._sum_costs(shard_indexes[fits], sizes[fits])
        return fits

    def reduce_rates(self, shard_indexes: NDArray[np.intp], sizes: NDArray[np.int64]) -> None:
        """Slow the shards that throttled entries of these `sizes`."""
        throttled_seconds = (self._sum_costs(shard_indexes, sizes) / (self._rates * self._rate_factors)).max(axis=0)
        reductions = np.minimum(_REDUCTION_PER_THROTTLED_SECOND * throttled_seconds, _MAX_REDUCTION)
        self._rate_factors = np.maximum(self._rate_factors * (1 - reductions), _MIN_RATE_FACTOR)

    def _compute_rates(self) -> NDArray[np.float64]:
        shard_widths = np.maximum(compute_overlaps(self._range_starts, FULL_HASH_RANGE), 1)
        owned_fractions = compute_overlaps(self._range_starts, self._owned_range) / shard_widths
        fractions = np.where(owned_fractions > _MIN_OWNED_FRACTION, owned_fractions, 1 / self._worker_count)
        rates: NDArray[np.float64] = _SHARD_RATES * self._capacity * fractions
        return rates

    def _sum_costs(self, shard_indexes: NDArray[np.intp], sizes: NDArray[np.int64]) -> NDArray[np.float64]:
        """Return two rows: each shard's record count, and its byte count."""
        return np.array([np.bincount(shard_indexes, weights, len(self.shards)) for weights in (None, sizes)], float)
