import gzip
import json
import shutil
import subprocess

import pytest

from kinesis_vcr.model.position import Position
from kinesis_vcr.model.timestamps import DAY_MS, get_now_ms
from tests.support.archives import (
    JAVA_ARCHIVE,
    T0,
    ArchiveBuilder,
    list_chunk_files,
    make_sequence_number,
    make_shard_id,
)
from tests.support.commands import find_executable, run, start, wait_until
from tests.support.schema_payloads import frame_number


@pytest.fixture
def builder(tmp_path):
    builder = ArchiveBuilder(tmp_path)
    builder.open_shard(0, of=2).write([("a", b"hi", T0 + 5), (None, [b"", b"\xff"], T0 + 1000)])
    builder.open_shard(1, of=2).write([('é"\\\x1b[2J\n\u2028', b"odd", T0 + 7)])
    return builder


def run_cat(*arguments, **options):
    return run("kinesis-vcr", "cat", *arguments, **options)


def test_each_record_is_a_line_of_ascii_json(builder):
    result = run_cat("2026-03-01", *builder.flags, env={"LC_ALL": "C", "TZ": "Asia/Tokyo"})

    assert [tuple(line.values()) for line in result.json_lines()] == [
        (make_shard_id(0), make_sequence_number(0, 1), 0, "a", "2026-03-01T12:00:00.005Z", "aGk="),
        (make_shard_id(0), make_sequence_number(0, 2), 0, None, "2026-03-01T12:00:01.000Z", ""),
        (make_shard_id(0), make_sequence_number(0, 2), 1, None, "2026-03-01T12:00:01.000Z", "/w=="),
        (make_shard_id(1), make_sequence_number(1, 1), 0, 'é"\\\x1b[2J\n\u2028', "2026-03-01T12:00:00.007Z", "b2Rk"),
    ]
    assert result.stdout.replace("\n", "").isprintable()
    assert result.stdout.isascii()
    assert "complete through 2026-03-01T12:00:00.007Z" in result.stderr


@pytest.mark.parametrize(("flags", "data"), [(["--shard-ids", "1"], ["b2Rk"]), (["--key", "a"], ["aGk="])])
def test_filters(builder, flags, data):
    assert [line["data"] for line in run_cat("2026-03-01", *builder.flags, *flags).json_lines()] == data


def test_a_flag_overrides_its_variable(builder):
    variables = {"VCR_BUCKET_NAME": "elsewhere", "VCR_SOURCE_STREAM_NAME": "other"}

    assert len(run_cat("2026-03-01", *builder.flags, env=variables).json_lines()) == 4


def test_an_empty_window_prints_nothing_and_says_what_is_covered(builder):
    result = run_cat("2020-01-01", *builder.flags)

    assert result.stdout == ""
    assert "covers 2026-03-01T12:00:00.005Z through 2026-03-01T12:00:01Z" in result.stderr


def test_damage_is_named_and_the_rest_printed(builder, tmp_path):
    damaged = list_chunk_files(tmp_path / "orders")[0]
    damaged.write_bytes(damaged.read_bytes().replace(b"aGk=", b"aGE="))

    result = run_cat("2026-03-01", *builder.flags, status=3)

    assert [line["data"] for line in result.json_lines()] == ["b2Rk"]
    assert damaged.name in result.stderr


def test_the_java_tools_archive_has_its_57_records_and_its_gap():
    flags = ["--archive", JAVA_ARCHIVE, "--source-stream", "src"]
    lines = [line for path in list_chunk_files(JAVA_ARCHIVE / "src") for line in path.read_text().splitlines()]

    result = run_cat("2027-01-04", *flags, "--allow-gaps")

    assert [line["data"] for line in result.json_lines()] == lines
    assert len(lines) == 57
    assert "zero bytes" in result.stderr


def test_legacy_chunks_beside_our_own_are_read_in_a_short_window(tmp_path):
    builder = ArchiveBuilder(tmp_path, "src", began_at=T0)
    builder.open_shard().write([("a", b"ours", T0)])
    shutil.copytree(JAVA_ARCHIVE / "src/2027-01-04", tmp_path / "src/2026-03-03")
    builder.now = T0 + 2 * DAY_MS
    shard = builder.open_shard(checkpoint=Position(make_sequence_number(0, 5)), count=5)
    for minutes in (0, 90, 120):
        shard.write([("a", b"ours", builder.began_at + 2 * DAY_MS + minutes * 60_000)])

    result = run_cat("2026-03-03T13:00", "2026-03-03T13:45", *builder.flags, "--allow-gaps")

    assert len(result.json_lines()) == 57 + 1


def test_a_closed_pipe_ends_the_command_without_an_error(tmp_path):
    builder = ArchiveBuilder(tmp_path)
    builder.open_shard().write([("a", b"x" * 1000, T0)] * 5000)
    command = [find_executable("kinesis-vcr"), "cat", "2026-03-01T12:00", "2026-03-01T12:00:00.001", *builder.flags]

    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.readline()
        process.stdout.close()
        logged = [json.loads(line) for line in process.stderr]

    assert {entry["level"] for entry in logged} <= {"info", "warning"}
    assert process.returncode == 0


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        (["2h", "--archive", "."], 2, "No source stream"),
        (["2h", "--source-stream", "a"], 2, "No archive"),
        (["2h", "--source-stream", "a/../b", "--archive", "."], 2, "not a stream name"),
        (["01/05/2014"], 2, "ambiguous"),
        (["1h", "2h"], 2, "reversed"),
        (["--source-stream", "a", "--archive", "."], 2, "START is missing"),
        (["2h", "--sample", "0.5"], 2, "could be 0.5% or 50%"),
        (["--follow", "--count"], 2, "--follow has no end"),
    ],
)
def test_bad_input_gets_one_message(arguments, status, message):
    result = run_cat(*arguments, status=status)

    assert message in result.stderr
    assert result.stderr.count("\n") == 1


def test_missing_credentials_are_named(aws):
    unset = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}

    assert "no AWS credentials" in run_cat("2h", "--source-stream", "a", "--bucket", "abc", env=unset, status=1).stderr


def test_the_java_tools_name_for_the_secret_key_counts(make_bucket):
    renamed = {"AWS_SECRET_ACCESS_KEY": None, "AWS_SECRET_KEY": "local"}

    result = run_cat("2h", "--source-stream", "a", "--bucket", make_bucket(), env=renamed, status=1)

    assert "holds no records of the stream" in result.stderr


def test_a_search_on_workers_prints_its_matches_and_exits_3_for_a_payload_that_it_cannot_decode(tmp_path):
    builder = ArchiveBuilder(tmp_path)
    shard = builder.open_shard()
    for payload in (b'{"id": 8841}', frame_number(7), b'{"id": "8841"}', gzip.compress(b'{"id": 8841, "n": 2}')):
        shard.write([("key", payload, T0)])
    arguments = ["2026-03-01", *builder.flags, "--where", "payload.id = 8841"]

    result = run_cat(*arguments, "--decode", "--workers", 2, status=3)

    assert [line["payload"] for line in result.json_lines()] == [{"id": 8841}, {"id": 8841, "n": 2}]
    assert "1 record could not be decoded: the data has a schema header; pass --registry" in result.stderr
    assert "has type string in 1 record" in result.stderr
    assert run_cat(*arguments, "--count", "--allow-gaps").stdout == "2\n"


def test_follow_prints_each_new_match_at_once(aws, make_stream):
    stream, kinesis = make_stream(shards=2), aws.create_client("kinesis")
    kinesis.put_record(StreamName=stream, PartitionKey="a", Data=b"error: earlier")

    with start("kinesis-vcr", "cat", "-f", "--source-stream", stream, "--grep", "^error", "--raw") as follower:
        follower.wait_for(lambda: "following" in follower.stderr)
        started_ms = get_now_ms()
        wait_until(lambda: get_now_ms() > started_ms)
        for data in (b"fine", b"error: new"):
            kinesis.put_record(StreamName=stream, PartitionKey="a", Data=data)
        follower.wait_for(lambda: "new" in follower.stdout)
        result = follower.press_ctrl_c()

    assert (result.stdout, result.returncode) == ("error: new\n", 130)


def test_follow_ends_on_an_idle_stream_when_its_pipe_closes(aws, make_stream):
    stream = make_stream()
    aws.create_client("kinesis").put_record(StreamName=stream, PartitionKey="a", Data=b"only")
    command = [find_executable("kinesis-vcr"), "cat", "1h", "-f", "--raw", "--source-stream", stream]

    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL) as process:
        assert process.stdout.readline() == b"only\n"
        process.stdout.close()
        assert process.wait(60) == 0
