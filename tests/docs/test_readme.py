"""A new user's first minutes: the demo, then the README's commands on the local AWS that it leaves up."""

import json
import re
import shlex
from collections import defaultdict

import pytest

from kinesis_vcr.cli.main import kinesis_vcr
from tests.support.commands import run, start
from tests.support.docs import ROOT, extract_code_blocks

COMMANDS = kinesis_vcr.list_commands(None)


@pytest.mark.timeout(480)
def test_the_demo_and_then_the_readmes_commands(tmp_path):
    *_, recording, reading = extract_code_blocks("README.md", "sh")
    settings, record = (shlex.split(line, comments=True) for line in recording.splitlines())

    with start("kinesis-vcr", "demo", "--keep", cwd=tmp_path) as demo:
        demo.wait_for(lambda: "export VCR_BUCKET_NAME" in demo.stdout, timeout=300)
        assert "all 1,899 records are there" in demo.stdout
        assert "Read orders-repair back: all 2 records" in demo.stdout
        assert "One key makes up most of the load in those seconds: 'tenant-acme'" in demo.stdout
        assert "tenant-acme" in (tmp_path / "demo-report.html").read_text()

        exported = dict(re.findall(r"^export (\w+)=(.*)", demo.stdout, re.MULTILINE))
        assert all(setting in [f"{name}={value}" for name, value in exported.items()] for setting in settings[1:])
        with start(*record, env=exported) as recorder:
            # `play` would wait minutes for a running recorder's next watermark.
            recorder.wait_for(lambda: "shardId-000000000004" in recorder.stderr)
            assert recorder.stop().returncode == 0
        outputs = defaultdict(list)
        for line in reading.splitlines():
            if command := shlex.split(line, comments=True):
                outputs[command[1]].append(run(*command, env=exported, cwd=tmp_path).stdout)
        assert demo.stop().returncode == 0

    incident_lines, live_lines = (output.splitlines() for output in outputs["cat"])
    assert [json.loads(line)["payload"]["order"]["id"] for line in incident_lines] == [8841, 8841]
    assert {json.loads(line)["partition_key"] for line in live_lines} == {"customer-42"}
    assert outputs["play"][0].startswith("Sent 2 records")
    assert "charged" in outputs["query"][0]
    assert "shardId-000000000004" in outputs["status"][0]
    assert "hot-key" in outputs["hotspots"][0]
    assert all(re.search("1,?899", outputs[name][-1]) for name in ["verify", "estimate", "play", "schemas", "ls"])


@pytest.mark.long
def test_without_java_the_demo_records_with_the_direct_engine(tmp_path):
    output = run("kinesis-vcr", "demo", env={"PATH": tmp_path, "JAVA_HOME": None}, cwd=tmp_path).stdout

    assert "records with `--engine direct` instead" in output
    assert "all 1,899 records are there" in output


@pytest.mark.parametrize(
    "command", [*(["kinesis-vcr", name] for name in COMMANDS), ["khs"], ["schema-registry-statistics"]], ids=" ".join
)
def test_help_has_examples_and_loads_no_heavy_library(command):
    result = run(*command, "--help", env={"PYTHONPROFILEIMPORTTIME": "1"})

    assert "Example" in result.stdout
    assert not re.findall(r"\| +(numpy|pyarrow|botocore|structlog|duckdb|rich)$", result.stderr, re.MULTILINE)


def test_the_version_is_the_changelogs_newest():
    newest = re.search(r"^## (\S+)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1]

    assert run("kinesis-vcr", "--version").stdout == f"kinesis-vcr {newest}\n"


def test_the_shell_completes_commands():
    typed = {"_KINESIS_VCR_COMPLETE": "bash_complete", "COMP_WORDS": "kinesis-vcr hot", "COMP_CWORD": "1"}

    assert run("kinesis-vcr", env=typed).stdout.split() == ["plain,hotspots"]


def test_links_between_pages_lead_somewhere():
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name} links to {path}"
            if anchor:
                headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
                anchors = [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
                assert anchor in anchors, f"{page.name} links to {path}#{anchor}"
