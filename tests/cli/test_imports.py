"""What a command loads, and when. Anything that evaluates an annotation can trigger a lazy import."""

import platform

import pytest

from tests.support.archives import T0, ArchiveBuilder
from tests.support.commands import run

EXTRAS = ["confluent_kafka", "distributed", "moto", "hypercorn"]
SLOW_MODULES = ["pyarrow", "numpy", "duckdb", "botocore", "structlog", "rich", "jinja2"]
WINDOW = ["2026-03-01", "--source-stream", "orders"]


@pytest.fixture
def build_environment(tmp_path):
    """A function that returns the environment of a command which has an archive, and which runs `code` at start-up."""
    ArchiveBuilder(tmp_path / "archive").open_shard().write([("key", b"data", T0)])

    def build_variables(code):
        (tmp_path / "sitecustomize.py").write_text(code)
        return {"PYTHONPATH": tmp_path, "VCR_ARCHIVE": tmp_path / "archive"}

    return build_variables


def format_hiding_code(modules):
    """Return code that makes importing any of `modules` fail."""
    return f"import sys; sys.modules.update(dict.fromkeys({modules}))"


@pytest.mark.parametrize("command", ["kinesis-vcr", "khs", "schema-registry-statistics"])
def test_help_needs_no_slow_library(build_environment, command):
    assert (
        "Examples:" in run(command, "--help", env=build_environment(format_hiding_code(EXTRAS + SLOW_MODULES))).stdout
    )


@pytest.mark.parametrize(
    ("arguments", "extra"),
    [
        (["schema-registry-statistics", "--topic", "orders", "--bootstrap", "127.0.0.1:1"], "kafka"),
        (["kinesis-vcr", "verify", *WINDOW, "--scheduler", "tcp://127.0.0.1:1"], "cluster"),
        (["kinesis-vcr", "demo"], "local"),
    ],
)
def test_a_missing_extra_is_named(build_environment, arguments, extra):
    stderr = run(*arguments, status=1, env=build_environment(format_hiding_code(EXTRAS))).stderr

    assert f"`{extra}` extra" in stderr.splitlines()[-1]
    assert "Traceback" not in stderr


@pytest.mark.skipif(platform.machine() != "x86_64" or platform.libc_ver()[0] != "glibc", reason="no jemalloc")
@pytest.mark.parametrize("arguments", [["hotspots"], ["play", "--target-stream", "target"]])
def test_arrow_is_loaded_after_its_allocator_is_chosen(build_environment, fake_aws, arguments):
    fake_aws.create_stream("target", shards=1)
    report = "import atexit, sys; atexit.register(lambda: print(sys.modules['pyarrow'].default_memory_pool()))"

    printed = run(
        "kinesis-vcr", *arguments, *WINDOW, env=build_environment(f"{format_hiding_code(EXTRAS)}\n{report}")
    ).stdout

    assert "backend_name=jemalloc" in printed
