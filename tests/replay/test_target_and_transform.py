"""Other accounts and regions, filters and transforms."""

import sys
from asyncio import CancelledError
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
from botocore.credentials import RefreshableCredentials

from kinesis_vcr.kinesis.put_records import PutRecordsClient, serialize_entry_prefix
from kinesis_vcr.kinesis.shards import HASH_SPACE
from kinesis_vcr.kinesis.target_stream import Target
from kinesis_vcr.replay.coordinator import ReplayStoppedError, replay
from kinesis_vcr.replay.plan import plan_replay
from kinesis_vcr.runtime.workers import Workers
from tests.replay.support import (
    build_archive,
    build_command,
    generate_records,
    group_by_key,
    list_received,
    play_day,
)
from tests.support.archives import T0, hash_partition_key
from tests.support.commands import run
from tests.support.docs import extract_code_blocks

ROLE = "arn:aws:iam::210987654321:role/replayer"


def test_the_window_is_exact_to_the_record(fake_aws, tmp_path):
    records = generate_records(300, 100)
    fake_aws.create_stream("target")
    archive = build_archive(tmp_path, records, shards=2, per_chunk=40).archive
    start = datetime(2026, 3, 1, 12, tzinfo=UTC) + timedelta(milliseconds=17)
    replay(plan_replay(archive, start, "2026-03-01T12:00:00.222", target="target"))
    assert group_by_key(list_received(fake_aws)) == group_by_key(records[17:222])


def test_filters_by_shard_and_key(fake_aws, tmp_path):
    records = generate_records(200, 10)
    in_second = sorted({key for key, *_ in records if hash_partition_key(key) >= HASH_SPACE // 2})
    in_first = next(key for key, *_ in records if key not in in_second)
    arn = fake_aws.create_stream("target")
    flags = ["--shard-ids", "1", "--key", in_second[0], "--key", in_first, "--target-stream", arn]
    run(*build_command(build_archive(tmp_path, records, shards=2), *flags))
    assert group_by_key(list_received(fake_aws)) == {in_second[0]: group_by_key(records)[in_second[0]]}


@pytest.mark.parametrize(("flags", "region"), [([], "eu-west-1"), (["--target-region", "ap-south-1"], "ap-south-1")])
def test_the_target_has_its_own_profile_and_region(fake_aws, tmp_path, flags, region):
    builder = build_archive(tmp_path / "bucket", generate_records(10, 10))
    builder.flags[1] = "s3://archive"
    (tmp_path / "config").write_text(
        "[profile other]\nregion=eu-west-1\naws_access_key_id=OTHER\naws_secret_access_key=x"
    )
    fake_aws.configure(buckets={"archive": tmp_path / "bucket"})
    fake_aws.create_stream("target")

    run(*build_command(builder, "--target-profile", "other", *flags), env={"AWS_CONFIG_FILE": tmp_path / "config"})

    assert fake_aws.get_counters().callers == {"local/us-east-1/s3", f"OTHER/{region}/kinesis"}
    assert len(list_received(fake_aws)) == 10


def test_a_role_is_assumed_and_renewed(local_aws, fake_aws, tmp_path, monkeypatch):
    monkeypatch.setenv("AWS_ENDPOINT_URL_STS", local_aws.endpoint)
    fake_aws.create_stream("target")
    run(*build_command(build_archive(tmp_path, generate_records(10, 10)), "--target-role-arn", ROLE))
    assert all(caller.startswith("ASIA") for caller in fake_aws.get_counters(reset=True).callers)

    client = PutRecordsClient.connect(Target("target", role_arn=ROLE), 1)
    entry = np.array([(serialize_entry_prefix("a"), b"")], object)
    client.put_entries(entry)
    monkeypatch.setattr(RefreshableCredentials, "_advisory_refresh_timeout", 7200)  # as if an hour had passed
    client.put_entries(entry)

    assert len(fake_aws.get_counters().callers) == 2
    assert len(list_received(fake_aws)) == 12


def test_the_manual_s_transform_masks_and_drops_on_worker_processes(fake_aws, tmp_path):
    (tmp_path / "privacy.py").write_text(extract_code_blocks("docs/replay.md", "python")[0])
    events = [b'{"type": "order", "email": "a@example.com"}', b'{"type": "login", "email": "b@example.com"}']
    builder = build_archive(tmp_path / "archive", [(f"key-{n}", events[n % 2], T0) for n in range(40)])
    fake_aws.create_stream("target", 2)

    sent = run(*build_command(builder, "--transform", "privacy:mask", "--workers", 2, "--json"), cwd=tmp_path).json()

    assert (sent["records"], sent["dropped"]) == (20, 20)
    assert set(list_received(fake_aws)) == {(f"key-{n}", b'{"type": "order", "email": "***"}') for n in range(0, 40, 2)}


def reverse_key(record):
    return replace(record, partition_key=record.partition_key[::-1], data=record.data.upper())


@pytest.mark.parametrize("aggregate", [False, True])
def test_a_transform_may_change_keys_and_order_holds(fake_aws, tmp_path, aggregate):
    records = generate_records(400, 20)
    fake_aws.configure(shuffle=True, entry_failure_rate=0.1)
    fake_aws.create_stream("target", 2)
    play_day(build_archive(tmp_path, records), transform=reverse_key, aggregate=aggregate, workers=Workers(1))
    assert group_by_key(list_received(fake_aws)) == group_by_key(
        (key[::-1], payload.upper()) for key, payload, _ in records
    )


def test_a_transform_may_drop_everything(fake_aws, tmp_path):
    fake_aws.create_stream("target")
    outcome = play_day(build_archive(tmp_path, generate_records(30, 5)), transform=lambda record: None, aggregate=True)
    assert (outcome.records, outcome.dropped, list_received(fake_aws)) == (0, 30, [])


def raise_cancelled_error(record):
    raise CancelledError(record.data)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (lambda record: int(record.data), "raised ValueError"),
        (lambda record: sys.exit(0), "raised SystemExit"),
        (raise_cancelled_error, "raised CancelledError"),
        (lambda record: replace(record, partition_key="\ud800"), "partition key"),
        (lambda record: record.data.decode(), "returned str"),
        (lambda record: replace(record, partition_key=""), "partition key"),
        (lambda record: record.data * 2**18, "over the target's limit"),
    ],
)
def test_a_failing_transform_stops_the_run_and_lets_nothing_raw_through(fake_aws, tmp_path, fault, message):
    builder = build_archive(tmp_path / "archive", [*generate_records(20, 20), ("a", b"secret", T0 + 50)])
    state = str(tmp_path / "state")
    fake_aws.create_stream("target")

    with pytest.raises(ReplayStoppedError, match=message) as stopped:
        play_day(builder, state, transform=lambda record: fault(record) if record.data == b"secret" else b"masked")

    assert "secret" not in str(stopped.value)
    play_day(builder, state, transform=lambda record: b"masked")
    assert [payload for _, payload in list_received(fake_aws)] == [b"masked"] * 21
