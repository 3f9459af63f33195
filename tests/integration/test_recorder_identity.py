"""A recorder, its JVM included, runs as an MFA profile's role after one prompt."""

import pytest

from kinesis_vcr.record.kcl.properties import QUICK_PROPERTIES_PATH
from tests.aws.streams import create_stream, generate_records, put_records
from tests.deploy.iam import AuditProxy
from tests.support.commands import run
from tests.support.http_server import serve_http
from tests.support.identity_service import MFA_CODE, MFA_PROFILES, MFA_PROMPT, IdentityService
from tests.support.terminal import run_on_terminal


@pytest.mark.parametrize("engine_flags", [["--properties", QUICK_PROPERTIES_PATH], ["--engine", "direct"]])
def test_record_prompts_once(aws, make_bucket, tmp_path, monkeypatch, engine_flags):
    stream = create_stream(shard_count=2)
    put_records(stream, generate_records(20))
    source_flags = ["--source-stream", stream, "--bucket", make_bucket()]
    (tmp_path / "config").write_text(MFA_PROFILES)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "config"))

    with serve_http(IdentityService().handle_request) as sts_endpoint, AuditProxy(aws.endpoint) as audit:
        monkeypatch.setenv("AWS_ENDPOINT_URL_STS", sts_endpoint)
        flags = [*source_flags, *engine_flags, "--profile", "work", "--endpoint-url", audit.endpoint]
        exit_status, output = run_on_terminal(
            "kinesis-vcr", "record", "--until", "now", *flags, answers={MFA_PROMPT: f"{MFA_CODE}\n"}
        )

    assert (exit_status, output.count(MFA_PROMPT)) == (0, 1), output
    assert all("Credential=ASIAONCALL/" in call.headers["authorization"] for call in audit.calls)
    assert len(run("kinesis-vcr", "cat", "1h", *source_flags).json_lines()) == 20
