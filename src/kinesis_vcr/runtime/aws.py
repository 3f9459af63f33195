"""AWS settings and clients, and the classification of failed requests."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import Enum, auto
from pathlib import Path
from typing import Any

lazy from botocore import exceptions
lazy from botocore.config import Config

from kinesis_vcr.runtime import aws_advice
from kinesis_vcr.runtime.credentials import Identity, create_session
from kinesis_vcr.runtime.errors import UsageError, VcrError

SSE_ALGORITHMS = "AES256", "aws:kms", "aws:kms:dsse"

_THROTTLING_CODES = {
    "429",
    "KMSThrottlingException",
    "LimitExceededException",
    "ProvisionedThroughputExceededException",
    "RequestLimitExceeded",
    "SlowDown",
    "Throttling",
    "ThrottlingException",
    "TooManyRequestsException",
}
_TRANSIENT_CODES = {
    "408",
    "ConditionalRequestConflict",
    "IncompleteBody",
    "InternalError",
    "InternalFailure",
    "InternalFailureException",
    "OperationAborted",
    "RequestTimeout",
    "RequestTimeoutException",
    "ServiceUnavailable",
    "ServiceUnavailableException",
}


class ErrorKind(Enum):
    """How the caller of a failed AWS request should react."""

    THROTTLING = auto()  # reduce the request rate and retry
    TRANSIENT = auto()  # a network or server failure: retry
    FATAL = auto()  # needs a change of configuration, permissions or credentials


@dataclass(frozen=True)
class Aws:
    """Overrides of the standard AWS settings. It holds no secret, and can be sent to a worker.

    `sse`, `sse_kms_key_id` and `request_payer` apply to S3, with the values of the AWS CLI's options of those names.
    """

    profile: str | None = None
    region: str | None = None
    endpoint_url: str | None = None
    sse: str | None = None
    sse_kms_key_id: str | None = None
    request_payer: str | None = None

    def __post_init__(self) -> None:
        if self.sse and self.sse not in SSE_ALGORITHMS:
            raise UsageError(f"Unsupported --sse {self.sse!r}: expected one of {', '.join(SSE_ALGORITHMS)}.")
        if self.sse_kms_key_id and self.sse == "AES256":
            raise UsageError("--sse-kms-key-id needs --sse aws:kms or aws:kms:dsse: AES256 uses no KMS key.")

    @property
    def region_override(self) -> str | None:
        # botocore reads only AWS_DEFAULT_REGION; the AWS CLI, every other SDK and ECS use AWS_REGION.
        return self.region or os.environ.get("AWS_REGION") or None

    def create_session(self, role_arn: str | None = None) -> Any:
        """Return a botocore session for the profile, or for `role_arn` as assumed by the profile."""
        identity = Identity(self.profile, self.region_override, role_arn, self.endpoint_url if role_arn else None)
        with translate_aws_errors(f"Cannot assume the role {role_arn}" if role_arn else "Cannot set up AWS access"):
            return create_session(identity)

    def create_client(self, service: str, *, session: Any = None, **config: Any) -> Any:
        """Return a botocore client for `service`. `config` holds options of botocore's Config."""
        # botocore's default retry mode differs between releases.
        options = {"retries": {"mode": "standard", "total_max_attempts": 5}, "connect_timeout": 10} | config
        session = session or self.create_session()
        with translate_aws_errors(f"Cannot reach {service}"):
            ca_bundle = session.get_config_variable("ca_bundle")
            if ca_bundle and not Path(ca_bundle).exists():
                raise VcrError(f"The CA bundle {ca_bundle} does not exist. Check AWS_CA_BUNDLE and ca_bundle.")
            try:
                return session.create_client(service, endpoint_url=self.endpoint_url, config=Config(**options))
            except exceptions.InvalidRegionError:
                raise
            except ValueError as error:
                raise VcrError(f"{error}. Give the endpoint as a URL, such as https://host:port.") from error


def get_error_code(error: BaseException | None) -> str:
    """Return the service's code for `error`, or '' if no service responded."""
    return str((getattr(error, "response", None) or {}).get("Error", {}).get("Code", ""))


def classify_error_code(code: str, http_status: int | None = None) -> ErrorKind:
    """Classify a service's error `code`, such as the ErrorCode of one PutRecords entry."""
    if code in _THROTTLING_CODES or http_status == 429:
        return ErrorKind.THROTTLING
    # 501 is Not Implemented, which an S3-compatible store returns for a header that it does not support.
    if code in _TRANSIENT_CODES or http_status == 408 or ((http_status or 0) >= 500 and http_status != 501):
        return ErrorKind.TRANSIENT
    return ErrorKind.FATAL


def classify_error(error: BaseException) -> ErrorKind:
    """Classify `error` by the first AWS or network exception in its `__cause__` chain. Without one it is fatal."""
    if isinstance(error, exceptions.ClientError):
        http_status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode")
        return classify_error_code(get_error_code(error), http_status)
    if aws_advice.is_certificate_error(error):
        return ErrorKind.FATAL
    if _is_network_error(error):
        return ErrorKind.TRANSIENT
    if isinstance(error, exceptions.CredentialRetrievalError):
        # The container's credential endpoint can be unavailable. A credential_process that fails needs the user.
        return ErrorKind.TRANSIENT if error.kwargs.get("provider") == "container-role" else ErrorKind.FATAL
    return classify_error(error.__cause__) if error.__cause__ else ErrorKind.FATAL


def is_retryable_error(error: BaseException) -> bool:
    """Return whether the request that raised `error` can succeed if it is repeated unchanged."""
    return classify_error(error) is not ErrorKind.FATAL


def _is_network_error(error: BaseException) -> bool:
    botocore_errors = exceptions.ConnectionError, exceptions.HTTPClientError, exceptions.IncompleteReadError
    return isinstance(error, (*botocore_errors, ConnectionError, TimeoutError))


def format_aws_error(error: BaseException) -> str:
    """Return the cause of a botocore `error`, followed by what the user should do about it."""
    if isinstance(error, exceptions.NoCredentialsError):
        return (
            "no AWS credentials were found. Pass --profile, run `aws login`, or set AWS_ACCESS_KEY_ID and "
            "AWS_SECRET_ACCESS_KEY."
        )
    if isinstance(error, exceptions.NoRegionError):
        return "no AWS region is set. Pass --region, or set AWS_REGION."
    if isinstance(error, exceptions.ClientError):
        advice = aws_advice.get_service_advice(error, get_error_code(error))
    else:
        advice = aws_advice.get_connection_advice(error) or aws_advice.get_profile_advice(error)
    return f"{str(error).rstrip('. \n')}. {advice}".rstrip()


@contextmanager
def translate_aws_errors(message_prefix: str) -> Iterator[None]:
    """Raise botocore's exceptions as a VcrError whose message starts with `message_prefix`."""
    try:
        yield
    except (exceptions.BotoCoreError, exceptions.ClientError) as error:
        raise VcrError(f"{message_prefix}: {format_aws_error(error)}") from error
