"""Replay features that depend on a server's own behavior: conditional writes, and sequence numbers."""

import pytest

from kinesis_vcr import api
from tests.aws.streams import create_stream
from tests.replay.support import build_archive, generate_records, plan_day


def test_a_state_in_s3_is_locked_and_saved_with_conditional_writes(seaweedfs_bucket, tmp_path):
    builder, stream = build_archive(tmp_path, generate_records(50, 5)), create_stream()
    state = f"s3://{seaweedfs_bucket}/state.json"
    first_plan, second_plan = plan_day(builder, stream, state), plan_day(builder, stream, state)

    assert api.replay(first_plan).records == 50

    with pytest.raises(api.VcrError, match="Another run changed"):
        api.replay(second_plan)
    assert api.replay(plan_day(builder, stream, state)).records_before == 50


def test_eventual_order_accepts_independent_sequence_numbers(kinesis_mock, tmp_path):
    records, stream = generate_records(300, 1), create_stream()

    outcome = api.replay(plan_day(build_archive(tmp_path, records), stream, ordered="eventual"))

    assert (outcome.records, outcome.repeated) == (300, 0)
    with api.open_live_source(api.Aws(), stream, api.Window(0, 2**45)) as source:
        assert [record.data for record in api.records(source, allow_gaps=True)] == [record[1] for record in records]
