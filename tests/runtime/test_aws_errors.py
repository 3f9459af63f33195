"""The classification of AWS errors, the advice for each cause, and retries."""

import errno
import math
import threading

import pytest
from botocore import exceptions

from kinesis_vcr.runtime.aws import Aws, ErrorKind, classify_error, format_aws_error, translate_aws_errors
from kinesis_vcr.runtime.errors import VcrError
from kinesis_vcr.runtime.retry import call_with_retry, compute_backoff_seconds

DENIED = "User: arn:aws:sts::123456789012:assumed-role/a/b is not authorized to perform:"


def make_client_error(code, status=400, message="", operation="PutRecords"):
    response = {"Error": {"Code": code, "Message": message}, "ResponseMetadata": {"HTTPStatusCode": status}}
    return exceptions.ClientError(response, operation)


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (make_client_error("ProvisionedThroughputExceededException"), ErrorKind.THROTTLING),
        (make_client_error("SlowDown", 503), ErrorKind.THROTTLING),
        (make_client_error("", 429), ErrorKind.THROTTLING),
        (make_client_error("", 408), ErrorKind.TRANSIENT),
        (make_client_error("Unknown", 502), ErrorKind.TRANSIENT),
        (make_client_error("RequestTimeout"), ErrorKind.TRANSIENT),
        (exceptions.EndpointConnectionError(endpoint_url="url"), ErrorKind.TRANSIENT),
        (exceptions.SSLError(endpoint_url="url", error="[SSL: UNEXPECTED_EOF_WHILE_READING]"), ErrorKind.TRANSIENT),
        (exceptions.CredentialRetrievalError(provider="container-role", error_msg="timeout"), ErrorKind.TRANSIENT),
        (exceptions.SSLError(endpoint_url="url", error="[SSL: CERTIFICATE_VERIFY_FAILED]"), ErrorKind.FATAL),
        (make_client_error("ExpiredToken"), ErrorKind.FATAL),
        (make_client_error("AccessDenied", 403), ErrorKind.FATAL),
        (make_client_error("NotImplemented", 501), ErrorKind.FATAL),
        (exceptions.NoCredentialsError(), ErrorKind.FATAL),
    ],
)
def test_an_error_is_classified_with_and_without_its_wrapper(error, expected):
    with pytest.raises(VcrError) as wrapper, translate_aws_errors("Cannot write"):
        raise error

    assert classify_error(error) == classify_error(wrapper.value) == expected


def test_a_local_failure_is_fatal():
    assert classify_error(OSError(errno.ENOSPC, "No space left on device")) == ErrorKind.FATAL


@pytest.mark.parametrize(
    ("message", "operation", "expected"),
    [
        ("s3:PutObject because no identity-based policy allows the s3:PutObject action", "PutObject", "IAM policy"),
        ("s3:PutObject with an explicit deny in a resource-based policy", "PutObject", "pass --sse"),
        ("s3:GetObject with an explicit deny in a resource-based policy", "GetObject", "Change the policy"),
        ("kinesis:ListShards with an explicit deny in a service control policy", "ListShards", "service control"),
        ("s3:GetObject because no VPC endpoint policy allows the s3:GetObject action", "GetObject", "VPC endpoint"),
        ("kinesis:PutRecords because no resource-based policy allows it", "PutRecords", "another account"),
        ("kms:Decrypt on resource: arn:aws:kms:us-east-1:123456789012:key/1", "GetObject", "KMS key"),
        ("sts:AssumeRole on resource: arn:aws:iam::123456789012:role/x", "AssumeRole", "trust policy"),
    ],
)
def test_the_advice_for_a_denial_fits_its_cause(message, operation, expected):
    error = make_client_error("AccessDenied", 403, f"{DENIED} {message}", operation)

    advice = format_aws_error(error).removeprefix(str(error))

    assert expected in advice
    assert ("Grant" in advice) == (expected == "IAM policy")


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (make_client_error("InvalidSignatureException", message="Signature expired: 20270107T000000Z"), "clock"),
        (make_client_error("ExpiredTokenException"), "Renew"),
        (make_client_error("KMSDisabledException"), "is enabled"),
        (exceptions.SSLError(endpoint_url="url", error="[SSL: CERTIFICATE_VERIFY_FAILED]"), "AWS_CA_BUNDLE"),
    ],
)
def test_the_advice_for_other_failures(error, expected):
    assert expected in format_aws_error(error)


def test_an_unreachable_proxy_is_named_without_its_password(monkeypatch):
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("http_proxy", "http://user:hunter2@127.0.0.1:1")
    kinesis = Aws().create_client("kinesis", retries={"total_max_attempts": 1})

    with pytest.raises(VcrError, match="Check HTTPS_PROXY") as failure, translate_aws_errors("Cannot list"):
        kinesis.list_streams()

    assert "hunter2" not in str(failure.value)


def make_failing_call(*errors):
    """Return a function that raises each of `errors` in turn and then returns, and the list of those still to come."""
    remaining_errors = list(errors)

    def call():
        if remaining_errors:
            raise remaining_errors.pop(0)
        return "result"

    return call, remaining_errors


def test_retryable_errors_are_retried_and_reported():
    errors, reported = [make_client_error("SlowDown"), ConnectionResetError()], []

    assert call_with_retry(make_failing_call(*errors)[0], timeout_seconds=60, on_retry=reported.append) == "result"
    assert reported == errors


@pytest.mark.parametrize(
    ("error", "options", "expected_attempts"),
    [
        (make_client_error("AccessDenied"), {"timeout_seconds": 60}, 1),
        (make_client_error("SlowDown"), {"timeout_seconds": 0}, 1),
        (make_client_error("SlowDown"), {"timeout_seconds": 0, "min_attempts": 3}, 3),
        (KeyboardInterrupt(), {"timeout_seconds": 60, "is_retryable": lambda _: True}, 1),
    ],
)
def test_retrying_ends_with_the_last_error(error, options, expected_attempts):
    call, remaining_errors = make_failing_call(*[error] * 10)

    with pytest.raises(type(error)):
        call_with_retry(call, **options)

    assert 10 - len(remaining_errors) == expected_attempts


def test_a_stop_event_ends_retrying():
    stop, (call, remaining_errors) = threading.Event(), make_failing_call(*[TimeoutError()] * 10)

    with pytest.raises(TimeoutError):
        call_with_retry(call, timeout_seconds=math.inf, stop=stop, on_retry=lambda _: stop.set())

    assert len(remaining_errors) == 8


def test_backoff_grows_up_to_a_limit():
    assert compute_backoff_seconds(1) <= 0.1 < compute_backoff_seconds(3)
    assert 2 <= compute_backoff_seconds(10**6) <= 4
