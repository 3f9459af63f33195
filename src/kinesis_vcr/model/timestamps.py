"""Instants as Kinesis reports them: whole milliseconds since the epoch, in UTC."""

import time
from datetime import UTC, date, datetime, timedelta

DAY_MS = 86_400_000
EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_MILLISECOND = timedelta(milliseconds=1)


def get_now_ms() -> int:
    return time.time_ns() // 1_000_000


def to_ms(moment: datetime) -> int:
    """Return `moment` in milliseconds, rounded up so that `arrival_ms >= to_ms(moment)` compares exactly."""
    return -((EPOCH - moment) // _MILLISECOND)


def to_datetime(timestamp_ms: int) -> datetime:
    return EPOCH + timestamp_ms * _MILLISECOND


def to_date(timestamp_ms: int) -> date:
    return to_datetime(timestamp_ms).date()


def get_midnight_ms(day: date) -> int:
    """Return the first instant of `day` in UTC."""
    return (day - EPOCH.date()).days * DAY_MS


def format_time(timestamp_ms: int) -> str:
    """Return `timestamp_ms` in RFC 3339, with milliseconds only if they are not zero."""
    text = to_datetime(timestamp_ms).isoformat(timespec="milliseconds" if timestamp_ms % 1000 else "seconds")
    return text.replace("+00:00", "Z")
