"""Every kind of AWS CLI profile works, against loopback mocks of STS, SSO and AWS Sign-In."""

import hashlib
import json
import sys

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import ec

from kinesis_vcr.runtime.aws import Aws
from kinesis_vcr.runtime.errors import VcrError
from kinesis_vcr.storage.store import open_store
from tests.support.archives import T0, ArchiveBuilder
from tests.support.commands import run
from tests.support.http_server import serve_http
from tests.support.identity_service import MFA_CODE, MFA_PROFILES, MFA_PROMPT, IdentityService, format_expiry
from tests.support.terminal import run_on_terminal

SSO_PROFILE = """
[profile work]
sso_session = company
sso_account_id = 123456789012
sso_role_name = OnCall
[sso-session company]
sso_start_url = https://sso.invalid/start
sso_region = us-east-1
"""
LOGIN_SESSION = "arn:aws:iam::123456789012:user/user"
RECORD_COUNT = 40
SOURCE = ["2026-03-01", "--source-stream", "orders", "--bucket", "archive", "--profile", "work"]
PLAY = ["kinesis-vcr", "play", *SOURCE, "--target-stream", "target", "--workers", "2"]


@pytest.fixture
def aws_directory(tmp_path, monkeypatch):
    """The ~/.aws of an empty home directory."""
    directory = tmp_path / "home/.aws"
    directory.mkdir(parents=True)
    monkeypatch.setenv("HOME", str(directory.parent))
    monkeypatch.setenv("AWS_CONFIG_FILE", str(directory / "config"))
    return directory


@pytest.fixture
def identity_service(fake_aws, tmp_path, monkeypatch):
    """The mock, in an account with an archive of two shards in S3 and a target stream."""
    builder = ArchiveBuilder(tmp_path / "bucket")
    for number in range(2):
        builder.open_shard(number, of=2).write([(f"{number}-{n}", b"data", T0) for n in range(RECORD_COUNT // 2)])
    fake_aws.configure(buckets={"archive": tmp_path / "bucket"})
    fake_aws.create_stream("target", shards=2)
    service = IdentityService()
    with serve_http(service.handle_request) as endpoint:
        for name in ("STS", "SSO", "SSO_OIDC", "SIGNIN"):
            monkeypatch.setenv(f"AWS_ENDPOINT_URL_{name}", endpoint)
        yield service


def list_access_keys(fake_aws):
    """Return the access key that signed the requests to each service."""
    return sorted((caller.split("/")[-1], caller.split("/")[0]) for caller in fake_aws.get_counters().callers)


def write_json(path, document):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(document))


def write_sso_token(aws_directory, expiry):
    token = {"accessToken": "access-token", "expiresAt": expiry}
    write_json(aws_directory / f"sso/cache/{hashlib.sha1(b'company').hexdigest()}.json", token)


def test_mfa_prompts_once_for_source_target_and_workers(fake_aws, identity_service, aws_directory):
    # Credentials of 15 minutes count as expired in the cache file, so workers can get them only from their parent.
    (aws_directory / "config").write_text(MFA_PROFILES + "duration_seconds = 900")
    target_role = ["--target-role-arn", "arn:aws:iam::210987654321:role/REPLAYER"]

    exit_status, output = run_on_terminal(*PLAY, *target_role, answers={MFA_PROMPT: f"{MFA_CODE}\n"})

    assert (exit_status, output.count(MFA_PROMPT)) == (0, 1), output
    assert len(fake_aws.list_stored_records("target")) == RECORD_COUNT
    assert list_access_keys(fake_aws) == [("kinesis", "ASIAREPLAYER"), ("s3", "ASIAONCALL")]
    assert identity_service.operations == ["AssumeRole", "AssumeRole"]


def test_mfa_needs_a_terminal_until_the_aws_cli_cache_has_credentials(identity_service, aws_directory):
    (aws_directory / "config").write_text(MFA_PROFILES)
    cat = ["kinesis-vcr", "cat", *SOURCE]

    assert "needs an MFA code" in run(*cat, stdin=f"{MFA_CODE}\n", status=1).stderr
    exit_status, output = run_on_terminal(*cat, answers={MFA_PROMPT: "000000\n"})
    assert (exit_status, output.count(MFA_PROMPT)) == (1, 1)
    assert "enter a new code" in output
    assert run_on_terminal(*cat, answers={MFA_PROMPT: f"{MFA_CODE}\n"})[0] == 0

    assert len(run(*cat).json_lines()) == RECORD_COUNT
    [cache_file] = (aws_directory / "cli/cache").iterdir()
    assert cache_file.stat().st_mode & 0o077 == 0


def test_ctrl_c_at_the_mfa_prompt_ends_the_command(identity_service, aws_directory):
    (aws_directory / "config").write_text(MFA_PROFILES)

    exit_status, output = run_on_terminal("kinesis-vcr", "cat", *SOURCE, answers={MFA_PROMPT: "\x03"})

    assert exit_status == 130, output
    assert identity_service.operations == []


def test_an_sso_profile(fake_aws, identity_service, aws_directory):
    (aws_directory / "config").write_text(SSO_PROFILE)
    write_sso_token(aws_directory, format_expiry(hours=-1))
    assert "aws sso login" in run(*PLAY, status=1).stderr

    write_sso_token(aws_directory, format_expiry(hours=8))
    run(*PLAY)

    assert len(fake_aws.list_stored_records("target")) == RECORD_COUNT
    assert list_access_keys(fake_aws) == [("kinesis", "ASIASSO"), ("s3", "ASIASSO")]
    assert identity_service.operations == ["GetRoleCredentials"]


def test_an_aws_login_profile_is_refreshed_once(fake_aws, identity_service, aws_directory):
    (aws_directory / "config").write_text(f"[profile work]\nlogin_session = {LOGIN_SESSION}")
    private_key = ec.generate_private_key(ec.SECP256R1()).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.TraditionalOpenSSL, serialization.NoEncryption()
    )
    keys = {"accessKeyId": "ASIAEXPIRED", "secretAccessKey": "secret", "sessionToken": "token"}
    write_json(
        aws_directory / f"login/cache/{hashlib.sha256(LOGIN_SESSION.encode()).hexdigest()}.json",
        {
            "accessToken": keys | {"accountId": "123456789012", "expiresAt": format_expiry(minutes=-1)},
            "refreshToken": "refresh-token",
            "clientId": "arn:aws:signin:::devtools/same-device",
            "dpopKey": private_key.decode(),
        },
    )

    run(*PLAY)

    assert len(fake_aws.list_stored_records("target")) == RECORD_COUNT
    assert list_access_keys(fake_aws) == [("kinesis", "ASIALOGIN"), ("s3", "ASIALOGIN")]
    assert identity_service.operations == ["CreateOAuth2Token"]


def test_a_credential_process_runs_once_and_again_when_the_profile_changes(aws_directory, tmp_path):
    script, log = tmp_path / "credentials.py", tmp_path / "log"
    script.write_text(
        f"import json, sys; print(file=open({str(log)!r}, 'a'))\n"
        "print(json.dumps({'Version': 1, 'AccessKeyId': sys.argv[1], 'SecretAccessKey': 'secret'}))"
    )

    for access_key in ("AKIAFIRST", "AKIASECOND"):
        (aws_directory / "config").write_text(
            f"[profile work]\ncredential_process = {sys.executable} {script} {access_key}"
        )
        sessions = [Aws("work", region).create_session() for region in ("us-east-1", "eu-west-1")]
        assert [session.get_credentials().access_key for session in sessions] == [access_key, access_key]

    assert log.read_text() == "\n\n"


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("[profile other]", "Check --profile"),
        ("[profile work]\ncredential_process = /missing/program", "/missing/program"),
        ("[profile work]\ncredential_process = echo not-json", "profile work"),
        (
            "[profile work]\nweb_identity_token_file = /missing/token\nrole_arn = arn:aws:iam::1:role/x",
            "/missing/token",
        ),
        (f"[profile work]\nlogin_session = {LOGIN_SESSION}", "aws login"),
        ("[profile work]", "no AWS credentials"),
        ("[profile work]\nca_bundle = /missing/ca.pem", "CA bundle /missing/ca.pem does not exist"),
        ("[profile work", "Unable to parse config file"),
    ],
)
def test_an_unusable_profile_is_explained(aws_directory, config, expected):
    (aws_directory / "config").write_text(config)

    with pytest.raises(VcrError, match=expected):
        open_store("s3://archive", Aws("work")).read("key")
