"""Each released format version has a fixture, written once by that release and never again."""

from pathlib import Path

import pytest

from kinesis_vcr.archive.format.keys import FORMAT_VERSION
from tests.support.commands import run


@pytest.mark.parametrize("version", range(1, FORMAT_VERSION + 1))
def test_an_archive_of_each_version_opens_whole(version):
    """It holds an overlap, an aggregate, a late chunk, a split, an idle shard and a retention gap."""
    directory = Path(__file__).parents[1] / f"fixtures/format-{version}"
    flags = ["--archive", directory, "--source-stream", "orders"]

    printed = run("kinesis-vcr", "cat", "2026-03-01", "2026-03-04", "--allow-gaps", *flags).stdout
    report = run("kinesis-vcr", "verify", "--read-data", "--json", *flags, status=3).json()

    assert printed == (directory / "records.jsonl").read_text()
    assert [(finding["kind"], finding["since"], finding["until"]) for finding in report["findings"]] == [
        ("gap", "2026-03-02T00:00:00.010Z", "2026-03-03T00:00:00Z")
    ]
    assert (report["records"], report["complete_through"]) == (8, "2026-03-03T00:00:00.009Z")
