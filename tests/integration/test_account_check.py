"""The tests in tests/aws, run with a profile whose endpoint is the local AWS."""

import subprocess
from pathlib import Path

import pytest

from tests.support.commands import run, start

ROOT = Path(__file__).parents[2]
PYTEST_ARGUMENTS = ["-q", "-s", "-m", "aws", "tests/aws"]
REGION = "eu-west-1"


@pytest.fixture(autouse=True)
def _profiles(local_aws, tmp_path, monkeypatch):
    """The environment keeps its own credentials, region and unreachable endpoint, all of which must be ignored."""
    location = f"region = {REGION}\nendpoint_url = {local_aws.endpoint}\n"
    credentials = "aws_access_key_id = local\naws_secret_access_key = local\n"
    config = tmp_path / "config"
    config.write_text(f"[profile emulator]\n{location}{credentials}[profile no-credentials]\n{location}")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(config))
    monkeypatch.delenv("MAKEFLAGS", raising=False)


def list_test_resources(local_aws):
    names = [
        *local_aws.create_client("kinesis", REGION).list_streams()["StreamNames"],
        *local_aws.create_client("dynamodb", REGION).list_tables()["TableNames"],
        *(bucket["Name"] for bucket in local_aws.create_client("s3", REGION).list_buckets()["Buckets"]),
    ]
    return [name for name in names if name.startswith("kinesis-vcr-test-")]


def run_make(*arguments):
    return subprocess.run(["make", "test-aws", *arguments], cwd=ROOT, capture_output=True, text=True, check=False)


def test_target_passes_and_deletes_its_resources(local_aws):
    result = run_make("PROFILE=emulator")

    assert result.returncode == 0, result.stdout + result.stderr
    assert "1 passed" in result.stdout
    assert list_test_resources(local_aws) == []


def test_target_ignores_a_profile_from_the_environment(monkeypatch):
    monkeypatch.setenv("PROFILE", "emulator")
    monkeypatch.setenv("AWS_PROFILE", "emulator")

    result = run_make()

    assert result.returncode != 0
    assert "make test-aws PROFILE=name" in result.stderr


def test_profile_without_credentials_does_not_use_the_environment():
    result = run("pytest", *PYTEST_ARGUMENTS, "--aws-profile=no-credentials", cwd=ROOT, status=1)

    assert "Cannot use the profile 'no-credentials': Unable to locate credentials" in result.stdout


def test_resources_are_deleted_after_a_failure(local_aws):
    invalid_jvm_option = {"_JAVA_OPTIONS": "-XX:+NoSuchOption"}

    result = run("pytest", *PYTEST_ARGUMENTS, "--aws-profile=emulator", cwd=ROOT, env=invalid_jvm_option, status=1)

    assert "the recorder exited with status 1" in result.stdout
    assert list_test_resources(local_aws) == []


def test_resources_are_deleted_after_sigterm(local_aws):
    with start("pytest", *PYTEST_ARGUMENTS, "--aws-profile=emulator", cwd=ROOT) as test_run:
        test_run.wait_for(lambda: len(list_test_resources(local_aws)) == 6)  # 2 streams, 3 tables and a bucket
        assert test_run.stop().returncode == pytest.ExitCode.INTERRUPTED

    assert list_test_resources(local_aws) == []
