"""With --order eventual, the last copy of each record is in its key's order."""

import pytest

from kinesis_vcr.runtime.workers import Workers
from tests.replay.support import (
    build_archive,
    build_command,
    generate_records,
    group_by_key,
    list_received,
    play_day,
    play_until_denied,
    remove_repeats,
)
from tests.support.commands import run
from tests.support.fake_aws import DROP_REPLY


def select_last_copies(records):
    return remove_repeats(records[::-1])[::-1]


@pytest.mark.parametrize("key_count", [1, 3])
def test_without_failures_the_order_is_exact_and_requests_are_full(fake_aws, tmp_path, key_count):
    records = generate_records(1000, key_count)
    fake_aws.configure(latency=0.02)
    fake_aws.create_stream("target")

    outcome = run(*build_command(build_archive(tmp_path, records), "--order", "eventual", "--json")).json()

    assert (outcome["records"], outcome["repeated"]) == (1000, 0)
    assert group_by_key(list_received(fake_aws)) == group_by_key(records)
    assert fake_aws.get_counters().calls["PutRecords"] < 100


@pytest.mark.parametrize(
    ("key_count", "faults", "options"),
    [
        (1, {"shuffle": True, "entry_failure_rate": 0.02}, {}),
        (3, {"shuffle": True, "entry_failure_rate": 0.02}, {"workers": Workers(2)}),
        (2, {"entry_failure_rate": 0.02, "call_failure_rate": 0.05}, {}),
        (40, {"shuffle": True, "competing_share": 0.7}, {}),
        (2, {"shuffle": True}, {"speed": 1}),
    ],
    ids=str,
)
def test_after_failures_the_last_copies_are_in_order(fake_aws, tmp_path, key_count, faults, options):
    records = generate_records(400, key_count)
    fake_aws.configure(**faults)
    fake_aws.create_stream("target", 2)
    fake_aws.reshard("target", 3, after_records=100)

    outcome = play_day(build_archive(tmp_path, records, shards=2, per_chunk=70), ordered="eventual", **options)

    received = list_received(fake_aws)
    assert group_by_key(select_last_copies(received)) == group_by_key(records)
    assert (outcome.records, outcome.repeated) == (400, len(received) - 400)
    assert len(received) <= 2 * 400


def test_it_continues_from_a_state_and_counts_the_repeats_of_all_runs(fake_aws, tmp_path):
    records, state = generate_records(300, 3), str(tmp_path / "state")
    builder = build_archive(tmp_path / "archive", records)
    fake_aws.configure(shuffle=True, entry_failure_rate=0.05)
    fake_aws.create_stream("target")
    for _ in range(3):
        play_until_denied(fake_aws, builder, state, 7, ordered="eventual")

    outcome = play_day(builder, state, ordered="eventual")

    assert group_by_key(select_last_copies(list_received(fake_aws))) == group_by_key(records)
    assert outcome.repeated == len(list_received(fake_aws)) - 300


def test_a_lost_response_counts_as_repeats(fake_aws, tmp_path):
    records = generate_records(100, 1)
    fake_aws.create_stream("target")
    fake_aws.fail_next("PutRecords", DROP_REPLY, after=3)

    outcome = play_day(build_archive(tmp_path, records), ordered="eventual")

    assert outcome.repeated == len(list_received(fake_aws)) - 100 > 0
    assert group_by_key(select_last_copies(list_received(fake_aws))) == group_by_key(records)
