"""The --json documents and the lines of `cat`. test_replay_state.py has `play`, and test_recorder.py has `status`."""

import json
import re
import shutil
from http.server import BaseHTTPRequestHandler, HTTPServer
from threading import Thread

import pytest
from confluent_kafka import Producer

from tests.golden.comparison import (
    ARCHIVE,
    ARCHIVE_FLAGS,
    FIRST_MINUTE,
    FIXTURES,
    FULL_WINDOW,
    assert_golden,
    assert_subset,
    load_first_minute_records,
)
from tests.support.commands import run

FORMAT_1_FLAGS = ["--archive", FIXTURES / "format-1", "--source-stream", "orders"]


class RegistryHandler(BaseHTTPRequestHandler):
    """Answers Confluent's GET /schemas/ids/ID/versions with the same version for each ID."""

    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        self.wfile.write(b'[{"subject": "payments-value", "version": 3}]')


@pytest.fixture
def registry_url():
    with HTTPServer(("127.0.0.1", 0), RegistryHandler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(
    ("command", "flags"),
    [
        ("estimate", ["--target-shards", "2"]),
        ("verify", ["--read-data"]),
        ("schemas", ["--fail-if-seen", "7=00000000-0000-4000-8000-000000000007"]),  # its number and its GUID
    ],
)
def test_json_document(command, flags):
    assert_golden(command, run("kinesis-vcr", command, *FULL_WINDOW, *ARCHIVE_FLAGS, *flags, "--json").json())


def test_hotspots_document_and_report_data(tmp_path):
    report_path = tmp_path / "report.html"
    flags = ["--what-if", "4,8", "--limit", "2", "--out", report_path, "--json"]

    assert_golden("hotspots", run("kinesis-vcr", "hotspots", *FULL_WINDOW, *ARCHIVE_FLAGS, *flags).json())

    report_data = re.search(r'<script id="data"[^>]*>(.*?)</script>', report_path.read_text(), re.DOTALL)[1]
    assert_golden("hotspots-report", json.loads(report_data))


def test_hotspots_legacy_totals_and_sketch_error():
    flags = ["--archive", FIXTURES / "java-archive", "--source-stream", "src", "--cms"]
    document = run("kinesis-vcr", "hotspots", "2027-01-04", "2027-01-04T23:59", *flags, "--json").json()
    assert_golden("hotspots-legacy", {key: document[key] for key in ("legacy", "key_error")})


def test_verify_finding_for_a_missing_chunk(tmp_path):
    archive = shutil.copytree(ARCHIVE, tmp_path / "archive")
    min(archive.glob("orders/2026-03-01/*")).unlink()
    flags = ["--archive", archive, "--source-stream", "orders"]
    assert_golden("verify-missing-chunk", run("kinesis-vcr", "verify", *FULL_WINDOW, *flags, "--json", status=3).json())


def test_cat_lines():
    lines = run("kinesis-vcr", "cat", *FIRST_MINUTE, *ARCHIVE_FLAGS).json_lines()
    assert_subset(load_first_minute_records(), lines)


def test_format_1_archive_is_read_completely():
    lines = run("kinesis-vcr", "cat", "2026-03-01", "2026-03-04", "--allow-gaps", *FORMAT_1_FLAGS).json_lines()
    report = run("kinesis-vcr", "verify", "--read-data", "--json", *FORMAT_1_FLAGS, status=3).json()

    assert_subset([json.loads(line) for line in (FIXTURES / "format-1/records.jsonl").read_text().splitlines()], lines)
    assert_golden("verify-format-1", report)


def test_schema_registry_statistics_document(registry_url, tmp_path):
    producer = Producer({"test.mock.num.brokers": 1, "log_level": 3})  # librdkafka's broker, on loopback
    (broker,) = producer.list_topics("payments", timeout=30).brokers.values()
    for index, value in enumerate([b"\0\0\0\0\1a", b"\0\0\0\0\x29b", b"\0\0\0\0\1c", b"no header"]):
        producer.produce("payments", value, f"key-{index}", partition=0, timestamp=1_772_366_400_000 + index)
    assert producer.flush(60) == 0
    offsets_path = tmp_path / "offsets.json"
    flags = ["--bootstrap", f"{broker.host}:{broker.port}", "--topic", "payments", "--store", "--path", offsets_path]
    flags += ["--registry", registry_url, "--stop-at-end", "--fail-if-seen", "7", "--json"]

    result = run("schema-registry-statistics", *flags)

    assert_golden("schema-registry-statistics", result.json())
    assert json.loads(offsets_path.read_text()) == {"1": [0, 2], "41": [1]}
