"""`hotspots --live` and `khs` against the stand-in."""

import signal
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from kinesis_vcr.model.timestamps import format_time, get_now_ms
from tests.hotspots.model import assert_matches, make_background_traffic, make_second, sort_by_arrival
from tests.support.archives import make_shard_id
from tests.support.commands import run, start

LIVE = ["kinesis-vcr", "hotspots", "1h", "--source-stream", "orders", "--live"]


def list_consumers(fake_aws, arn):
    return fake_aws.create_client("kinesis").list_stream_consumers(StreamARN=arn)["Consumers"]


def test_a_live_reading_gives_exact_figures(fake_aws):
    began = get_now_ms() // 1000 * 1000 - 600_000
    records = sort_by_arrival(
        [*make_background_traffic(20, 50, start=began), *make_second(["tenant"] * 950, 7, start=began)]
    )
    arn = fake_aws.create_stream("orders", 3)
    fake_aws.load_records("orders", records)

    result = run(*LIVE, "--fan-out", "--json", "--fail-if-hot", "--what-if", 3, status=3).json()

    assert_matches(result, records, shards=3)
    assert (result["verdict"], result["partial"]) == ("hot-key", False)
    assert result["what_if"][0]["peak_use"] == result["shards"][0]["peak_use"]
    assert list_consumers(fake_aws, arn) == []


def test_a_failed_shard_marks_the_report_partial_and_fails(fake_aws, tmp_path):
    fake_aws.create_stream("orders", 2)
    fake_aws.load_synthetic_records("orders", 10)
    fake_aws.configure(failing_shards={make_shard_id(1): "KMSAccessDeniedException"})

    output = run(*LIVE, "--out", tmp_path / "report.html", status=1).stdout

    for report in (output, (tmp_path / "report.html").read_text()):
        assert f"Partial result: gap in {make_shard_id(1)}" in report
        assert make_shard_id(0) in report


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_removes_the_consumer(fake_aws, number):
    arn = fake_aws.create_stream("orders")
    fake_aws.load_synthetic_records("orders", 1_000_000)

    with start(*LIVE, "--fan-out") as command:
        command.wait_for(lambda: fake_aws.get_counters().total("records_read"))
        assert len(list_consumers(fake_aws, arn)) == 1
        assert command.stop(number).returncode == 128 + number

    assert list_consumers(fake_aws, arn) == []


def test_khs_takes_local_times_and_falls_back_to_fan_out(fake_aws, tmp_path):
    minute = get_now_ms() // 60_000 * 60_000 - 600_000
    arn = fake_aws.create_stream("orders", 2)
    fake_aws.load_records(
        "orders", [(key, b"x", minute + at) for key, at in [("early", -1), ("in", 0), ("late", 120_000)]]
    )
    fake_aws.configure(denied=["GetRecords", "GetShardIterator"])
    first, last = (datetime.fromtimestamp(minute / 1000 + s, ZoneInfo("Asia/Kolkata")) for s in (0, 120))
    flags = ["-stream=orders", f"-from={first:%Y-%m-%d %H:%M}", "-to", f"{last:%Y-%m-%d %H:%M:%S}", "-cms=false"]

    output = run("khs", *flags, env={"TZ": "Asia/Kolkata"}, cwd=tmp_path).stdout

    assert f"{format_time(minute)} to {format_time(minute + 120_000)}" in output
    assert '"names":["in"]' in (tmp_path / "out.html").read_text()
    assert "early" not in output
    assert "late" not in output
    assert list_consumers(fake_aws, arn) == []


def test_khs_polls_the_last_five_minutes_by_default(fake_aws, tmp_path):
    fake_aws.create_stream("orders", 2)
    fake_aws.load_records(
        "orders", [("older", b"x", get_now_ms() - 301_000), ("newer", b"x", get_now_ms() - 1000)], make_shard_id(1)
    )

    output = run("khs", "--stream", "orders", "-cms", "-max-workers", 1, "-top=0", cwd=tmp_path).stdout

    assert ("newer" in output, "older" in output) == (True, False)
    assert "RegisterStreamConsumer" not in fake_aws.get_counters().calls
