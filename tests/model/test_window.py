from contextlib import suppress
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st

from kinesis_vcr.model.timestamps import DAY_MS, format_time
from kinesis_vcr.model.window import Window, parse_instant, parse_window
from kinesis_vcr.runtime.errors import UsageError


def to_utc_ms(*fields):
    return (datetime(*fields, tzinfo=UTC) - datetime(1970, 1, 1, tzinfo=UTC)) // timedelta(milliseconds=1)


NOW = to_utc_ms(2026, 12, 14, 10)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2014-05-01", to_utc_ms(2014, 5, 1)),
        ("2014-05-01T12:00:00", to_utc_ms(2014, 5, 1, 12)),
        ("2014-05-01 12:00", to_utc_ms(2014, 5, 1, 12)),
        ("2014-05-03:13:45:00", to_utc_ms(2014, 5, 3, 13, 45)),
        ("2014-05-01T12:00:00.25+02:00", to_utc_ms(2014, 5, 1, 10, 0, 0, 250_000)),
        ("2014-05-01T12:00:00.0001Z", to_utc_ms(2014, 5, 1, 12, 0, 0, 1000)),
        (" 2014-5-1\u00a0 9:05 utc\r\n", to_utc_ms(2014, 5, 1, 9, 5)),
        ("90m", to_utc_ms(2026, 12, 14, 8, 30)),
        ("1H30M", to_utc_ms(2026, 12, 14, 8, 30)),
        ("7d", to_utc_ms(2026, 12, 7, 10)),
        ("Now", NOW),
        ("now-2h", NOW - 7_200_000),
        ("now - 2h", NOW - 7_200_000),
        ("-2h", NOW - 7_200_000),
        ("2 hours ago", NOW - 7_200_000),
        ("an hour ago", NOW - 3_600_000),
        ("1 hour 30 minutes ago", to_utc_ms(2026, 12, 14, 8, 30)),
        ("10min", NOW - 600_000),
        ("+5m", NOW + 300_000),
        ("today", to_utc_ms(2026, 12, 14)),
        ("Yesterday", to_utc_ms(2026, 12, 13)),
        ("yesterday 17:14", to_utc_ms(2026, 12, 13, 17, 14)),
        ("yesterday at 5pm", to_utc_ms(2026, 12, 13, 17)),
        ("17:14 yesterday", to_utc_ms(2026, 12, 13, 17, 14)),
        ("9:14", to_utc_ms(2026, 12, 14, 9, 14)),
        ("9:14:20.5 PM", to_utc_ms(2026, 12, 14, 21, 14, 20, 500_000)),
        ("23:00 -11:00", to_utc_ms(2026, 12, 14, 10)),
        ("2014-05-01T24:00", to_utc_ms(2014, 5, 2)),
        ("2014/05/01", to_utc_ms(2014, 5, 1)),
        ("20140501", to_utc_ms(2014, 5, 1)),
        ("25/12/2014", to_utc_ms(2014, 12, 25)),
        ("12/25/2014 09:00", to_utc_ms(2014, 12, 25, 9)),
        ("Dec 1 08:00:00", to_utc_ms(2026, 12, 1, 8)),
        ("Dec 31 08:00:00", to_utc_ms(2025, 12, 31, 8)),
        ("17:14 Jan 7 2027", to_utc_ms(2027, 1, 7, 17, 14)),
    ],
)
def test_an_instant_is_parsed(text, expected):
    assert parse_instant(text, now_ms=NOW) == expected


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("01/05/2014", "ambiguous"),
        ("2014-02-30", "not a time"),
        ("2014-05-01T25:00", "not a time"),
        ("03/04/26", "ambiguous"),
        ("07-Jan-27", "ambiguous"),
        ("Thu Jan  7 17:14:20 IST 2027", "ambiguous"),
        ("2027-01-07 17:14 CST", "ambiguous"),
        ("2014-13-01", "not a time"),
        ("20141301", "not a time"),
        ("2014-05", "not a time"),
        ("2014", "not a time"),
        ("May 2014", "not a time"),
        ("monday", "not a time"),
        ("1 month ago", "not a time"),
        ("2014-05-01 +02:00", "not a time"),
        ("2014-05-01 12:00 +99:00", "not a time"),
        ("2014-05-01 12:00 13:00", "not a time"),
        ("17993420601", "not a time"),
        ("1h" * 10_000 + "x", "not a time"),
        ("90", "not a time"),
        ("", "not a time"),
        ("99999999w", "outside the years"),
    ],
)
def test_an_error_gives_the_reason(text, reason):
    with pytest.raises(UsageError, match=reason):
        parse_instant(text, now_ms=NOW)


def test_a_window_without_an_end_lasts_a_day_or_until_now():
    assert parse_window("2014-05-01", None, now_ms=NOW) == Window(to_utc_ms(2014, 5, 1), to_utc_ms(2014, 5, 2))
    assert parse_window("7d", None, now_ms=NOW) == Window(NOW - 7 * DAY_MS, NOW)


@given(st.integers(0, 10**14))
def test_an_echoed_time_is_parsed_back(timestamp_ms):
    assert parse_instant(format_time(timestamp_ms), now_ms=NOW) == timestamp_ms


@pytest.mark.parametrize(
    "text",
    [
        "1799342060",
        "@1799342060",
        "1799342060000",
        "1799342060000000",
        "1799342060000000000",
        "1799342060.000",
        "1.79934206E9",
        "Thu Jan  7 17:14:20 UTC 2027",
        "Thu Jan  7 09:14:20 PST 2027",
        "Thu Jan  7 06:14:20 PM CET 2027",
        "Thu Jan 7 18:14:20 2027 +0100",
        "Thu, 07 Jan 2027 17:14:20 GMT",
        "Thu Jan 07 2027 18:14:20 GMT+0100 (Central European Standard Time)",
        "January 7, 2027, 17:14:20 (UTC)",
        "January 07, 2027, 22:44:20 (UTC+05:30)",
        "January 7, 2027 at 12:14:20 (UTC-5:00)",
        "Jan 7, 2027 @ 17:14:20.000",
        "Jan 7th 2027, 5:14:20\u202fpm",
        "2027-01-07 19:14:20 UTC+2",
        "2027-01-07 12:14:20-05",
        "2027-01-07 18:14:20.000 +0100 CET",
        "2027-01-07 17:14:20,000",
        "[07/Jan/2027:12:14:20 -0500]",
        '"2027-01-07T17:14:20.000000000Z",',
        "20270107T171420Z",
        "20270107171420",
    ],
)
def test_pasted_forms_of_one_instant(text):
    assert parse_instant(text, now_ms=NOW) == to_utc_ms(2027, 1, 7, 17, 14, 20)


@pytest.mark.parametrize("end", ["+6m", "+ 6 minutes", "17:20", "18:20 CET"])
def test_an_end_can_be_relative_to_the_start(end):
    expected = Window(to_utc_ms(2014, 5, 1, 17, 14), to_utc_ms(2014, 5, 1, 17, 20))

    assert parse_window("2014-05-01 17:14", end, now_ms=NOW) == expected


@pytest.mark.parametrize("start", ["2h", "-2h", "now-2h", "2 hours ago"])
def test_every_form_of_an_age_ends_now(start):
    assert parse_window(start, now_ms=NOW) == Window(NOW - 7_200_000, NOW)


def test_an_offset_is_not_a_start():
    with pytest.raises(UsageError, match="only as END"):
        parse_window("+5m")


@given(st.lists(st.sampled_from([*"0129:-+/.,T Z()", "2027", "12", "Jan", "pm", "UTC", "today", "h", "ago", "٣"])))
def test_any_text_is_parsed_or_rejected_with_a_usage_error(tokens):
    with suppress(UsageError):
        assert parse_instant("".join(tokens), now_ms=NOW) >= 0


@pytest.mark.parametrize("start", ["2026-03-01T13:00+01:00", "2026-03-01 13:00 CET", "Sun Mar 1 13:00:00 2026 +0100"])
def test_an_end_without_a_date_has_the_zone_of_the_start(start):
    assert parse_window(start, "13:05") == parse_window("2026-03-01T12:00", "2026-03-01T12:05")
    assert parse_window(start, "13:05 UTC") == parse_window("2026-03-01T12:00", "2026-03-01T13:05")


@pytest.mark.parametrize("start", ["2026-03-01", "yesterday", "March 1, 2026"])
def test_an_unquoted_date_and_time_is_not_read_as_a_window(start):
    with pytest.raises(UsageError, match="quote it"):
        parse_window(start, "12:01")
