"""Behaviour that every command shares: arguments, logging options and output failures."""

import json
import subprocess

import pytest

from kinesis_vcr.model.timestamps import get_now_ms
from tests.support.archives import ArchiveBuilder
from tests.support.commands import find_executable, run, start


@pytest.fixture(scope="module")
def archive_flags(tmp_path_factory):
    arrival_ms = get_now_ms() - 3_600_000
    builder = ArchiveBuilder(tmp_path_factory.mktemp("archive"), began_at=arrival_ms - 7_200_000)
    builder.open_shard().write([("-2h", b"first", arrival_ms), ("other", b"second", arrival_ms)])
    return builder.flags


def test_a_negative_age_is_a_time_but_an_option_value_is_unchanged(archive_flags):
    result = run("kinesis-vcr", "cat", "-2h", "-30m", "--key", "-2h", "--allow-gaps", *archive_flags)

    assert [record["partition_key"] for record in result.json_lines()] == ["-2h"]


def test_quiet_logs_no_information(archive_flags):
    def list_levels(*flags):
        result = run("kinesis-vcr", "cat", "7d", "--allow-gaps", *flags, *archive_flags)
        return {json.loads(line)["level"] for line in result.stderr.splitlines()}

    assert list_levels() - list_levels("--quiet") == {"info"}


def test_an_argument_that_is_not_utf8_is_a_usage_error(archive_flags):
    result = run("kinesis-vcr", "cat", "2h", "--key", "caf\udce9", *archive_flags, status=2)

    assert result.stderr == "Error: The argument b'caf\\xe9' is not valid UTF-8.\n"


@pytest.mark.parametrize("arguments", [["cat", "2h"], ["verify", "2h", "--json"], ["hotspots", "2h"]])
def test_a_full_disk_is_one_error_message(archive_flags, arguments):
    with open("/dev/full", "wb") as stdout:  # noqa: PTH123
        command = [find_executable("kinesis-vcr"), *arguments, *archive_flags]
        result = subprocess.run(command, stdout=stdout, stderr=subprocess.PIPE, text=True, check=False)

    assert result.returncode == 1
    assert result.stderr.splitlines()[-1] == "Error: Cannot write the output: No space left on device."
    assert "Traceback" not in result.stderr


def test_ctrl_c_ends_retries_during_an_outage(fake_aws, archive_flags):
    fake_aws.configure(buckets={"archive": archive_flags[1]})
    fake_aws.fail_next("GetObject", "InternalError", times=10_000)

    with start("kinesis-vcr", "cat", "2h", "--source-stream", "orders", "--bucket", "archive") as command:
        command.wait_for(lambda: fake_aws.get_counters().errors)
        assert command.press_ctrl_c(timeout=20).returncode == 130  # the retries would last 30 s
