"""Track the target's failures and throttling: when to back off, warn and give up. Times are monotonic seconds."""

from collections.abc import Iterable

from kinesis_vcr.kinesis.put_records import PutResult
from kinesis_vcr.runtime.retry import compute_backoff_seconds

_FAILURE_TIMEOUT_SECONDS = 120  # With no entry stored. Throttling has no timeout.
_WARNING_SECONDS = 10  # A problem is reported once it has lasted this long, and is over after this long without it.
_IMMEDIATE_RETRY_COUNT = 3


class TargetHealth:
    def __init__(self, stream_name: str) -> None:
        self._stream_name = stream_name
        self.retry_at = 0.0  # No request is sent before this time.
        self._failure_count = 0
        self._failure: tuple[float, str] | None = None  # The start and the first cause of the current outage.
        self._throttled_periods: dict[str, tuple[float, float]] = {}  # By shard ID.

    def record_result(self, result: PutResult, now: float) -> str | None:
        """Return an error message if the replay must stop."""
        if result.is_fatal:
            return result.error_message
        if not result.error_message or result.is_stored.any():
            self._failure, self._failure_count, self.retry_at = None, 0, 0
            return None
        self._failure = self._failure or (now, result.error_message)
        if now >= self.retry_at:  # The other requests of the same dispatch do not lengthen the delay.
            self._failure_count += 1
            if self._failure_count > _IMMEDIATE_RETRY_COUNT:
                self.retry_at = now + compute_backoff_seconds(self._failure_count - _IMMEDIATE_RETRY_COUNT)
        if now - self._failure[0] > _FAILURE_TIMEOUT_SECONDS:
            return (
                f"Nothing could be written to {self._stream_name} for {_FAILURE_TIMEOUT_SECONDS} s: "
                f"{result.error_message}"
            )
        return None

    def record_throttling(self, shard_ids: Iterable[str], now: float) -> None:
        for shard_id in shard_ids:
            start, end = self._throttled_periods.get(shard_id, (now, now))
            self._throttled_periods[shard_id] = (start if now - end < _WARNING_SECONDS else now), now

    def list_warnings(self, now: float) -> tuple[str, ...]:
        """Return the current problems. The text of each stays the same while it lasts."""
        warnings = [
            f"{shard_id} of {self._stream_name} has been throttling for {_WARNING_SECONDS} s, so it is sent less"
            for shard_id, (start, end) in self._throttled_periods.items()
            if end - start >= _WARNING_SECONDS > now - end
        ]
        if self._failure and now - self._failure[0] >= _WARNING_SECONDS:
            warnings.append(f"writes to {self._stream_name} are failing and are being retried: {self._failure[1]}")
        return tuple(warnings)
