"""Deciding whether records expired unread."""

import pytest

from kinesis_vcr.model.position import Position
from kinesis_vcr.model.timestamps import DAY_MS
from kinesis_vcr.record.retention import ArchivedState, OldestRecord, find_retention_gap_end_ms


def days_to_ms(days):
    return days and round(days * DAY_MS)


@pytest.mark.parametrize(
    ("last_arrival_day", "complete_through_day", "oldest", "retention_days", "expected_end_day"),
    [
        pytest.param(9, 9, (50, 8), 1, None, id="the checkpointed record is retained"),
        pytest.param(5, 5, (50, 5), 1, None, id="it is retained past the horizon"),
        pytest.param(5, 9.5, (200, 9.9), 1, None, id="an idle shard with a recent watermark"),
        pytest.param(5, 6, (200, 9.5), 1, 9, id="an outage longer than retention"),
        pytest.param(5, 6, None, 1, 9, id="an outage with no later record"),
        pytest.param(5, 6, (200, 8.9), 1, 8.9, id="trimming is late"),
        pytest.param(5, 6, (200, 9), 7, 9, id="retention raised too late"),
        pytest.param(5, 9.5, (200, 9.9), 7, None, id="retention raised on an idle shard"),
        pytest.param(None, None, (200, 9.001), 1, 9.001, id="another recorder's checkpoint was trimmed"),
        pytest.param(None, None, (200, 9.9), 1, None, id="another recorder's shard was idle"),
    ],
)
def test_gap_on_day_10(last_arrival_day, complete_through_day, oldest, retention_days, expected_end_day):
    archived = ArchivedState(Position("100"), days_to_ms(last_arrival_day), days_to_ms(complete_through_day))
    oldest_record = oldest and OldestRecord(oldest[0], days_to_ms(oldest[1]))

    end_ms = find_retention_gap_end_ms(archived, oldest_record, days_to_ms(10 - retention_days), days_to_ms(10))

    assert end_ms == days_to_ms(expected_end_day)
