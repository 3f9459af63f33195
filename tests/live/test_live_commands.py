"""The commands that read the stream itself, as a user runs them."""

import subprocess

from kinesis_vcr.model.timestamps import get_now_ms
from tests.support.commands import find_executable, run, start, wait_until

FLAGS = "--source-stream", "orders"


def put_payload(fake_aws, payload):
    fake_aws.create_client("kinesis").put_record(StreamName="orders", PartitionKey="key", Data=payload)


def wait_until_polling(fake_aws):
    wait_until(lambda: fake_aws.get_counters().calls.get("GetRecords"))


def test_cat_reports_a_window_past_retention_as_a_gap(fake_aws):
    fake_aws.create_stream("orders")
    fake_aws.configure(empty_page_span_ms=10**10)
    fake_aws.load_records("orders", [("key", b"kept", get_now_ms() - 5000)])

    result = run("kinesis-vcr", "cat", "30h", "--live", "--raw", *FLAGS, status=3)

    assert result.stdout == "kept\n"
    assert "retention" in result.stderr


def test_follow_prints_new_records_and_ends_quietly_on_ctrl_c(fake_aws):
    arn = fake_aws.create_stream("orders")
    with start("kinesis-vcr", "cat", "--follow", "--raw", "--source-stream", arn) as command:
        wait_until_polling(fake_aws)
        put_payload(fake_aws, b"first")
        command.wait_for(lambda: command.stdout == "first\n")
        fake_aws.reshard("orders", 2)
        put_payload(fake_aws, b"second")
        command.wait_for(lambda: command.stdout == "first\nsecond\n")

        result = command.press_ctrl_c()

    assert result.returncode in {0, 130}
    assert "error" not in result.stderr.lower()


def test_follow_ends_on_a_closed_pipe_and_deregisters_its_consumer(fake_aws):
    arn = fake_aws.create_stream("orders")
    command = [find_executable("kinesis-vcr"), "cat", "--follow", "--fan-out", "--raw", "--quiet", *FLAGS]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        try:
            wait_until(lambda: fake_aws.get_counters().calls.get("SubscribeToShard"))
            put_payload(fake_aws, b"first")
            assert process.stdout.readline() == b"first\n"
            process.stdout.close()
            assert process.wait(60) in {0, 141}
            assert process.stderr.read() == b""
        finally:
            process.kill()

    assert fake_aws.create_client("kinesis").list_stream_consumers(StreamARN=arn)["Consumers"] == []
