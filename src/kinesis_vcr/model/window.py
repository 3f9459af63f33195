"""Windows of arrival time, and the parsing of their bounds. docs/archive.md lists the accepted forms."""

import re
from dataclasses import dataclass
from datetime import UTC, datetime, tzinfo
from decimal import Decimal
from math import ceil

from kinesis_vcr.model.date_parser import AmbiguousTimeError, find_zone, is_date, is_time_of_day, parse_date_time
from kinesis_vcr.model.timestamps import DAY_MS, format_time, get_now_ms, to_datetime, to_ms
from kinesis_vcr.runtime.errors import UsageError

_UNIT_MS = {
    **dict.fromkeys(["ms", "millisecond", "milliseconds"], 1),
    **dict.fromkeys(["s", "sec", "secs", "second", "seconds"], 1000),
    **dict.fromkeys(["m", "min", "mins", "minute", "minutes"], 60_000),
    **dict.fromkeys(["h", "hr", "hrs", "hour", "hours"], 3_600_000),
    **dict.fromkeys(["d", "day", "days"], DAY_MS),
    **dict.fromkeys(["w", "week", "weeks"], 7 * DAY_MS),
}
_DURATION_PART = re.compile(rf"([0-9]{{1,12}}(?:\.[0-9]+)?) ?({'|'.join(_UNIT_MS)})(?![a-z]) ?")
_DURATION = re.compile(f"(?:{_DURATION_PART.pattern})+")
_AGE = re.compile(f"(?:(?:now ?)?- ?)?(?P<duration>{_DURATION.pattern})(?:ago)?")
_FUTURE_OFFSET = re.compile(rf"(?P<now>now ?)?\+ ?(?P<duration>{_DURATION.pattern})")
# Seconds, milliseconds, microseconds or nanoseconds since the epoch. Kinesis's JSON has seconds as 1.799342060123E9.
_EPOCH_TIME = re.compile(r"@?((?:[0-9]{10}(?:[0-9]{3}){0,3})(?:\.[0-9]+)?|[0-9]\.[0-9]+e\+?0?9)")
_MAX_TIME_MS = 250_000_000_000_000  # leaves room below the year 9999 for adding days
_MAX_TEXT_LENGTH = 200
_EXAMPLES = (
    "2014-05-01, 2014-05-01T12:00:00 (UTC unless it has a zone), 12:00, epoch seconds, an age such as 90m, or now"
)


@dataclass(frozen=True)
class Window:
    """The arrival times from `start_ms` up to but not including `end_ms`, in epoch milliseconds."""

    start_ms: int
    end_ms: int

    def __post_init__(self) -> None:
        if self.end_ms <= self.start_ms:
            raise UsageError(f"The window {self} is empty or reversed: END must be later than START.")

    def __str__(self) -> str:
        return f"{format_time(self.start_ms)} to {format_time(self.end_ms)}"

    def overlaps(self, first_ms: int | None, last_ms: int | None) -> bool:
        """Return whether any instant from `first_ms` through `last_ms` is in the window. None is unbounded."""
        return (first_ms is None or first_ms < self.end_ms) and (last_ms is None or last_ms >= self.start_ms)

    def contains(self, first_ms: int, last_ms: int) -> bool:
        """Return whether every instant from `first_ms` through `last_ms` is in the window."""
        return self.start_ms <= first_ms and last_ms < self.end_ms


ALL_TIME = Window(0, _MAX_TIME_MS)


def parse_window(
    start: str | datetime, end: str | datetime | None = None, *, now_ms: int | None = None, zone: tzinfo = UTC
) -> Window:
    """Return the window from `start` to `end`. Without `end` it lasts 24 hours, or until now if `start` is an age."""
    if now_ms is None:
        now_ms = get_now_ms()
    start_text = _normalize_text(str(start))
    if start_text.startswith("+"):
        raise UsageError(f"{start!r} is an offset from START, so it is valid only as END. An age has no sign: 2h.")
    start_ms = parse_instant(str(start), now_ms=now_ms, zone=zone)
    if end is None:
        return Window(start_ms, now_ms if _AGE.fullmatch(start_text) else start_ms + DAY_MS)
    if is_time_of_day(_normalize_text(str(end))):
        if is_date(start_text):  # a shell splits an unquoted date and time into these two arguments
            raise UsageError(
                f"{start} {end} is ambiguous: it can be one time, or a window that ends at {end}. "
                f'For the time, quote it: "{start} {end}". For the window, write "{start} 00:00" {end}.'
            )
        zone = find_zone(start_text, zone)
    return Window(start_ms, parse_instant(str(end), now_ms=now_ms, zone=zone, start_ms=start_ms))


def parse_duration(text: str) -> int:
    """Return the milliseconds in a duration such as `45s`, `10 minutes`, `1h30m` or `7d`."""
    normalized = _normalize_text(text)
    if not _DURATION.fullmatch(normalized):
        raise UsageError(f"{text!r} is not a duration. Give a number and a unit, such as 45s, 90m, 2h or 7d.")
    return round(sum(float(count) * _UNIT_MS[unit] for count, unit in _DURATION_PART.findall(normalized)))


def parse_instant(text: str, *, now_ms: int, zone: tzinfo = UTC, start_ms: int | None = None) -> int:
    """Return the epoch milliseconds that `text` names, in `zone` unless it has its own.

    An offset such as `+5m`, or a time of day without a date, is relative to `start_ms` if given, and else to now.
    """
    if len(text) > _MAX_TEXT_LENGTH:
        raise UsageError(f"A text of {len(text):,} characters is not a time. Use {_EXAMPLES}.")
    try:
        instant_ms = _resolve_instant(_normalize_text(text), now_ms, now_ms if start_ms is None else start_ms, zone)
    except AmbiguousTimeError as error:
        raise UsageError(f"{text!r} is ambiguous: {error}.") from None
    except (ValueError, ArithmeticError) as error:
        reason = str(error).partition(":")[0]  # dateutil appends the text
        raise UsageError(f"{text!r} is not a time: {reason[:1].lower()}{reason[1:]}. Use {_EXAMPLES}.") from None
    if not 0 <= instant_ms < _MAX_TIME_MS:
        raise UsageError(f"{text!r} is outside the years 1970 to 9890.")
    return instant_ms


def _resolve_instant(text: str, now_ms: int, reference_ms: int, zone: tzinfo) -> int:
    if text == "now":
        return now_ms
    if match := _AGE.fullmatch(text):
        return now_ms - parse_duration(match["duration"])
    if match := _FUTURE_OFFSET.fullmatch(text):
        return (now_ms if match["now"] else reference_ms) + parse_duration(match["duration"])
    if match := _EPOCH_TIME.fullmatch(text):
        value = Decimal(match[1])
        return ceil(value.scaleb(12 - value.adjusted())) if value >= 10**10 else ceil(value * 1000)
    return to_ms(parse_date_time(text, to_datetime(now_ms), to_datetime(reference_ms), zone))


def _normalize_text(text: str) -> str:
    """Return `text` in lower case, with single spaces, and without surrounding quotes, brackets or commas."""
    text = " ".join(text.replace("\N{MINUS SIGN}", "-").split()).lower().strip("\"'[], \ufeff")
    return re.sub(r"^an? ", "1 ", text)
