"""Parse a date, a time of day or both, as consoles, logs and `date` print them.

dateutil does the parsing, but it guesses where text is ambiguous, and it reads the sign of `UTC+2` in reverse. So the
zone is removed first, and a result that depends on dateutil's options or defaults is rejected.
"""

import re
from datetime import UTC, date, datetime, timedelta, timezone, tzinfo

lazy from dateutil import parser

# An abbreviation that is in common use for several zones, such as IST, CST or BST, is omitted.
_ZONE_OFFSET_HOURS = {
    **dict.fromkeys(["Z", "UT", "UTC", "GMT", "WET"], 0),
    "WEST": 1,
    "CET": 1,
    "CEST": 2,
    "EET": 2,
    "EEST": 3,
    "HKT": 8,
    "SGT": 8,
    "JST": 9,
    "KST": 9,
    "AEST": 10,
    "AEDT": 11,
    "NZST": 12,
    "NZDT": 13,
    "BRT": -3,
    "EDT": -4,
    "EST": -5,
    "CDT": -5,
    "MDT": -6,
    "MST": -7,
    "PDT": -7,
    "PST": -8,
}
_TIME_AND_ZONE = re.compile(
    r"""(?P<time>(?<![\d+:-])(?:\d\d?(?::\d\d){1,2}|(?<=T)\d{6})(?:[.,]\d+)?(?:\ ?[AP]M\b)? | \b\d\d?\ ?[AP]M\b)
    \ ?\(?
    (?P<name>[A-Z]{1,5}(?![A-Z]))?
    (?:\ ?(?P<sign>[+-])(?P<hours>\d\d?):?(?P<minutes>\d\d)?(?!\d) (?:\ [A-Z]{2,5}$|\ \([A-Z\ ]+\)$)?)?
    \)?""",
    re.VERBOSE | re.ASCII,
)
_COLON_AFTER_DATE = re.compile(r"^(\d{4}[-/]\d\d?[-/]\d\d?|\d\d/[A-Z]{3}/\d{4}):")  # the Java tool, and access logs
_YEAR_BEFORE_OFFSET = re.compile(r" (\d{4}) ([+-]\d{4})$")  # git log
_END_OF_DAY = re.compile(r"(?<=[T ])24:00(?::00(?:\.0+)?)?$")
_YEAR_FIRST = re.compile(r"(\d{4})([-/.])(\d\d?)\2(\d\d?)(?!\d)")
_YEAR_LAST = re.compile(r"(\d\d?)[-/.](\d\d?)[-/.](\d{4}|\d\d?)(?!\d)")
_COMPACT_DATE = re.compile(r"\d{8}(?:T?\d{4}(?:\d\d)?)?(?![\d])")
_MONTH_NAME = re.compile(r"(?<![A-Z])(?:JAN|FEB|MAR|APR|MAY|JUN|JUL|AUG|SEP|OCT|NOV|DEC)")
_RELATIVE_DAY = re.compile(r"\b(TODAY|YESTERDAY)\b")


class AmbiguousTimeError(ValueError):
    """The text has more than one reading."""


def parse_date_time(text: str, now: datetime, default_day: datetime, default_zone: tzinfo = UTC) -> datetime:
    """Return the instant that `text` names, or raise ValueError.

    `now` resolves `today`, `yesterday` and a missing year. A time of day alone is on the date of `default_day`.
    """
    text, zone = _split_zone(_rewrite_known_formats(text), default_zone)
    today = now.astimezone(zone).date()
    if match := _RELATIVE_DAY.search(text):
        day = today if match[1] == "TODAY" else today - timedelta(days=1)
        text = f"{day} {text.replace(match[1], '', 1)}"
    elif _TIME_AND_ZONE.fullmatch(text):
        text = f"{default_day.astimezone(zone).date()} {text}"
    _check_date_order(text)
    if len(_TIME_AND_ZONE.findall(text)) > 1:
        raise ValueError("it has two times of day")
    if _END_OF_DAY.search(text):
        return _parse_naive(_END_OF_DAY.sub("00:00", text), today).replace(tzinfo=zone) + timedelta(days=1)
    return _parse_naive(text, today).replace(tzinfo=zone)


def is_time_of_day(text: str) -> bool:
    """Return whether `text` has a time of day and no date."""
    return bool(_TIME_AND_ZONE.fullmatch(text.upper()))


def is_date(text: str) -> bool:
    """Return whether `text` has a date and no time of day."""
    text = _rewrite_known_formats(text)
    has_date = any(pattern.search(text) for pattern in (_YEAR_FIRST, _YEAR_LAST, _MONTH_NAME, _RELATIVE_DAY))
    return has_date and not _TIME_AND_ZONE.search(text)


def find_zone(text: str, default_zone: tzinfo) -> tzinfo:
    """Return the zone in which `parse_date_time` reads `text`."""
    return _split_zone(_rewrite_known_formats(text), default_zone)[1]


def _rewrite_known_formats(text: str) -> str:
    text = _COLON_AFTER_DATE.sub(r"\1 ", text.upper().replace(" @ ", " "))
    return _YEAR_BEFORE_OFFSET.sub(r" \2 \1", text)


def _split_zone(text: str, default_zone: tzinfo) -> tuple[str, tzinfo]:
    """Return `text` without the zone that follows its time of day, and that zone."""
    match = _TIME_AND_ZONE.search(text)
    if not match or _MONTH_NAME.match(match["name"] or ""):
        return text, default_zone
    name, sign = match["name"], match["sign"]
    if name and (name not in _ZONE_OFFSET_HOURS or (sign and _ZONE_OFFSET_HOURS[name])):
        raise AmbiguousTimeError(f"the zone {name} is unknown or has several meanings. Give an offset such as +05:30")
    zone = default_zone
    if sign:
        offset = timedelta(hours=int(match["hours"]), minutes=int(match["minutes"] or 0))
        zone = timezone(offset if sign == "+" else -offset)
    elif name:
        zone = timezone(timedelta(hours=_ZONE_OFFSET_HOURS[name]))
    return f"{text[: match.end('time')]} {text[match.end() :]}".strip(), zone


def _check_date_order(text: str) -> None:
    """Raise ValueError unless `text` shows which of its numbers are the year, the month and the day."""
    if match := _YEAR_FIRST.search(text):
        date(int(match[1]), int(match[3]), int(match[4]))  # dateutil would swap an invalid month with the day
    elif _MONTH_NAME.search(text):
        return
    elif match := _YEAR_LAST.search(text):
        first, second = int(match[1]), int(match[2])
        if len(match[3]) < 4 or (first != second and max(first, second) <= 12):
            raise AmbiguousTimeError("day and month can be read either way. Write it as yyyy-mm-dd")
    elif _COMPACT_DATE.match(text):
        date.fromisoformat(text[:8])
    else:
        raise ValueError("it has no complete date")


def _parse_naive(text: str, today: date) -> datetime:
    def reject_zone(name: str | None, offset_seconds: int | None) -> None:
        if name not in {None, "UTC"} or offset_seconds is not None:
            raise ValueError("a zone must directly follow the time of day")

    def parse_with_default(year: int, day: int, *, is_year_first: bool = False) -> datetime:
        default = datetime(year, 1, day)  # noqa: DTZ001 (the caller adds the zone)
        return parser.parse(text, default=default, tzinfos=reject_zone, yearfirst=is_year_first)

    moment = parse_with_default(today.year, 1)
    if moment != parse_with_default(today.year, 2):
        raise ValueError("it has no day of the month")
    if moment != parse_with_default(today.year, 1, is_year_first=True):
        raise AmbiguousTimeError("day and year can be read either way. Write the year with four digits")
    if moment.date() > today + timedelta(days=1):  # without a year, the latest such date is meant
        return parse_with_default(today.year - 1, 1)
    return moment
