"""A replay reads segments, and continues after its chunks were compacted or erased while it was paused."""

import pytest

from kinesis_vcr import api
from tests.replay.support import (
    build_archive,
    generate_records,
    group_by_key,
    list_received,
    play_day,
    play_until_denied,
    remove_repeats,
)


@pytest.mark.parametrize("erased_key", [None, "key-3"])
def test_a_paused_replay_continues_on_segments(fake_aws, tmp_path, erased_key):
    records, state = generate_records(1500, 100), str(tmp_path / "state.json")
    builder = build_archive(tmp_path / "archive", records, shards=2, per_chunk=200)
    fake_aws.configure(limits=False)
    fake_aws.create_stream("target", 2)
    assert 0 < play_until_denied(fake_aws, builder, state, 6).records < len(records)
    sent_before = list_received(fake_aws)

    api.compact(builder.archive)
    if erased_key:
        api.erase(builder.archive, api.RecordFilter(keys=erased_key))
    play_day(builder, state)

    expected = [record for record in records if record[0] != erased_key or record[:2] in sent_before]
    received = list_received(fake_aws)
    assert group_by_key(remove_repeats(received) if erased_key else received) == group_by_key(expected)
