"""Bad input gets one clear message, and nothing that cannot be trusted is sent."""

import os
import re
import shutil
import signal
from base64 import b64decode, b64encode
from pathlib import Path

import pytest

from kinesis_vcr.replay import sampling, target_health
from kinesis_vcr.replay.coordinator import ReplayStoppedError
from kinesis_vcr.runtime.errors import VcrError
from tests.replay.support import (
    DAY,
    build_archive,
    build_command,
    generate_records,
    list_received,
    plan_day,
    play_day,
)
from tests.support.archives import T0, ArchiveBuilder, make_sequence_number
from tests.support.commands import run, start, wait_until
from tests.support.fake_aws import DROP_REQUEST

JAVA_ARCHIVE = Path(__file__).parents[1] / "fixtures" / "java-archive"
NO_REGION = {"AWS_REGION": None, "AWS_DEFAULT_REGION": None}


@pytest.fixture
def builder(fake_aws, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    fake_aws.create_stream("target", 2)
    return build_archive(tmp_path / "archive", generate_records(300, 100), per_chunk=100)


def list_chunks(tmp_path):
    return sorted((tmp_path / "archive" / "orders" / DAY).iterdir())


@pytest.mark.parametrize(
    ("flags", "env", "status", "message"),
    [
        (["--target-stream", "nope"], {}, 1, "The stream nope does not exist"),
        (["--target-stream", "a b"], {}, 2, "is not a stream name"),
        (["--target-stream", ""], {}, 2, "No target stream"),
        (["--archive", "s3://nope"], {}, 1, "The bucket nope does not exist"),
        ([], {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}, 1, "no AWS credentials"),
        ([], NO_REGION, 1, "no AWS region"),
        (["--target-profile", "nope"], {}, 1, "could not be found"),
        (["2026-02-01"], {}, 2, "reversed"),
        (["2026-03-01T01:00"], {}, 1, "has no records. .* covers 2026-03-01T12:00:00Z through"),
        (["--capacity", "0.25"], {}, 2, "could be 0.25% or 25%"),
        (["--capacity", "120%"], {}, 2, "up to 100%"),
        (["--speed", "nanx"], {}, 2, "Invalid --speed"),
        (["--speed", "1e-320x"], {}, 2, "Invalid --speed"),
        (["--wait", "soon"], {}, 2, "not a duration"),
        (["--transform", "nope:mask"], {}, 2, "Cannot load the transform"),
    ],
)
def test_bad_input(fake_aws, builder, tmp_path, flags, env, status, message):
    result = run(*build_command(builder, *flags), env=env, status=status)
    assert re.match(f"Error: .*{message}", result.stderr.splitlines()[-1])
    assert (result.stdout, list_received(fake_aws), [*tmp_path.glob("*.json")]) == ("", [], [])


def test_a_gap_is_refused_before_anything_is_sent(fake_aws, builder, tmp_path):
    list_chunks(tmp_path)[1].unlink()
    with pytest.raises(VcrError, match=r"(?s)a chunk of 100 records is missing.*--allow-gaps"):
        play_day(builder)
    assert not list_received(fake_aws)
    assert play_day(builder, allow_gaps=True).records == 200


def test_a_damaged_block_is_never_sent(fake_aws, builder, tmp_path):
    chunk = list_chunks(tmp_path)[1]
    chunk.write_bytes(b"AAAA" + chunk.read_bytes()[4:])

    with pytest.raises(ReplayStoppedError, match=f"line 1 to line 100 .*{chunk.name}") as stopped:
        play_day(builder, "state.json", allow_gaps=True)

    assert f"Sent so far: {len(list_received(fake_aws))} records" in str(stopped.value)
    assert len(play_day(builder, "state.json", skip_damaged=True).skipped) == 1
    assert sorted(list_received(fake_aws)) == sorted(
        r[:2] for n, r in enumerate(generate_records(300, 100)) if not 100 <= n < 200
    )


def test_cold_objects_are_named_before_the_first_write(fake_aws, builder, tmp_path):
    cold = f"orders/{DAY}/{list_chunks(tmp_path)[2].name}"
    fake_aws.configure(buckets={"archive": tmp_path / "archive"}, storage_classes={cold: "GLACIER"})
    with pytest.raises(VcrError, match=f"(?s)1 object in cold storage.*{cold}"):
        play_day(ArchiveBuilder("s3://archive"))
    assert not list_received(fake_aws)


@pytest.mark.parametrize("chunks_read", [1000, 1], ids=["counted", "sampled"])
def test_a_record_too_large_with_its_key_is_found_before_the_first_write(fake_aws, tmp_path, monkeypatch, chunks_read):
    monkeypatch.setattr(sampling, "_MAX_COUNTED_CHUNKS", chunks_read)
    builder = build_archive(tmp_path, [*generate_records(50, 50), ("é", b"x" * (2**20 - 1), T0 + 99)], per_chunk=10)
    fake_aws.create_stream("target")
    with pytest.raises(VcrError, match="1,048,577 bytes"):
        play_day(builder)
    assert not list_received(fake_aws)
    fake_aws.create_stream("target", max_record_kib=2048)
    assert play_day(builder).records == 51


def test_a_target_that_only_fails_is_given_up_on(fake_aws, builder, monkeypatch):
    monkeypatch.setattr(target_health, "_FAILURE_TIMEOUT_SECONDS", 0.3)
    fake_aws.fail_next("PutRecords", DROP_REQUEST, times=10_000, after=1)
    with pytest.raises(ReplayStoppedError, match="Nothing could be written") as stopped:
        play_day(builder)
    assert stopped.value.outcome.records == len(list_received(fake_aws))
    assert Path(stopped.value.outcome.state).exists()


def test_the_java_tool_s_command_lines_play_its_archive(fake_aws, tmp_path):
    shutil.copytree(JAVA_ARCHIVE / "src", tmp_path / "src")
    chunks = list(tmp_path.glob("src/*/*"))
    for chunk in chunks:
        os.utime(chunk, (0, 0))
    fake_aws.configure(buckets={"vcr-bucket": tmp_path})
    fake_aws.create_stream("target", 2)
    env = {"VCR_BUCKET_NAME": "vcr-bucket", "VCR_SOURCE_STREAM_NAME": "src", "VCR_TARGET_STREAM_NAME": "target"}
    env |= {"AWS_SECRET_ACCESS_KEY": None, "AWS_SECRET_KEY": "local"}

    estimated = run("kinesis-vcr", "estimate", "2027-01-03", "2027-01-05", env=env).stdout
    refused = run("kinesis-vcr", "play", "2027-01-04", env=env, status=1).stderr
    assert not list_received(fake_aws)
    run("kinesis-vcr", "play", "2027-01-03:13:45:00", "2027-01-05T00:00:00", "--allow-gaps", env=env)

    assert all(fact in estimated for fact in ("6 files", "57 records", "2 shards", "--allow-gaps"))
    assert "zero bytes" in refused
    lines = [line for chunk in chunks for line in chunk.read_bytes().split(b"\n")[:-1]]
    assert sorted(payload for _, payload in list_received(fake_aws)) == sorted(map(b64decode, lines))


def test_a_legacy_line_that_is_not_base64_stops_it_and_is_sent_once_after_a_repair(fake_aws, tmp_path):
    directory, state = tmp_path / "orders" / DAY, str(tmp_path / "state")
    directory.mkdir(parents=True)
    payloads = [b"%d" % number for number in range(700)]
    for number in range(70):
        lines = payloads[number * 10 : number * 10 + 10]
        (directory / f"{100 + number}0-{100 + number}9").write_bytes(b"".join(b64encode(x) + b"\n" for x in lines))
    intact = (directory / "1690-1699").read_bytes()
    (directory / "1690-1699").write_bytes(intact.replace(b64encode(b"692"), b"n*t!"))
    fake_aws.create_stream("target")

    with pytest.raises(VcrError, match=r"line 3 is not Base64 \(orders/2026-03-01/1690-1699\)"):
        play_day(ArchiveBuilder(tmp_path), state)
    assert not list_received(fake_aws)
    assert len(play_day(ArchiveBuilder(tmp_path), state, skip_damaged=True).skipped) == 1
    (directory / "1690-1699").write_bytes(intact)
    assert play_day(ArchiveBuilder(tmp_path), state, skip_damaged=True).skipped == ()

    assert sorted(payload for _, payload in list_received(fake_aws)) == sorted(payloads)


@pytest.mark.parametrize("key", ["", "k" * 300], ids=["empty", "long"])
@pytest.mark.parametrize("max_chunks", [1000, 1], ids=["counted", "sampled"])
def test_an_invalid_key_from_an_aggregate_is_named_before_the_first_write(
    fake_aws, tmp_path, monkeypatch, key, max_chunks
):
    monkeypatch.setattr(sampling, "_MAX_COUNTED_CHUNKS", max_chunks)
    records = [*generate_records(50, 50), ("outer", [("valid", b"first"), (key, b"second")], T0 + 99)]
    builder = build_archive(tmp_path, records, per_chunk=10)
    fake_aws.create_stream("target")

    with pytest.raises(VcrError, match=rf"{make_sequence_number(0, 51)} \(sub-sequence number 1\).*--aggregate"):
        play_day(builder)
    assert not list_received(fake_aws)
    assert bool(plan_day(builder).list_obstacles()) == (max_chunks > 1)

    play_day(builder, aggregate=True)
    assert (key, b"second") in list_received(fake_aws)
    assert play_day(builder, random_keys=True).records == 52


def test_a_transform_module_that_exits_on_import_is_a_usage_error(fake_aws, builder, tmp_path):
    (tmp_path / "exiting.py").write_text("import sys; sys.exit(0)")
    assert "SystemExit" in run(*build_command(builder, "--transform", "exiting:mask"), status=2).stderr


def test_a_blocked_transform_does_not_keep_the_command_from_stopping(fake_aws, builder, tmp_path):
    (tmp_path / "blocking.py").write_text("import time\ndef mask(record): open('called', 'w').close(); time.sleep(600)")
    with start(*build_command(builder, "--transform", "blocking:mask")) as process:
        process.wait_for((tmp_path / "called").exists)
        process.process.send_signal(signal.SIGTERM)
        process.wait_for(lambda: "To continue" in process.stderr)

        def has_exited_after_another_signal():
            process.process.send_signal(signal.SIGTERM)
            return process.process.poll() is not None

        wait_until(has_exited_after_another_signal)
        assert process.wait().returncode in {-signal.SIGTERM, 128 + signal.SIGTERM}
