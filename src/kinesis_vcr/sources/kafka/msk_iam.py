"""IAM authentication with Amazon MSK: the OAUTHBEARER token is a request that is signed with the AWS identity."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from aws_msk_iam_sasl_signer import MSKAuthTokenProvider  # type: ignore[import-untyped]
from botocore.credentials import CredentialProvider

from kinesis_vcr.runtime.aws import Aws, translate_aws_errors
from kinesis_vcr.runtime.errors import VcrError


class _SessionCredentialProvider(CredentialProvider):  # type: ignore[misc]
    def __init__(self, session: Any) -> None:
        self._aws_session = session

    def load(self) -> Any:
        credentials = self._aws_session.get_credentials()
        if credentials is None:
            raise VcrError("MSK IAM authentication found no AWS credentials. Log in, or pass --profile.")
        return credentials.get_frozen_credentials()


def create_token_callback(aws: Aws, region: str | None) -> Callable[[str], tuple[str, float]]:
    """Return librdkafka's `oauth_cb`, which returns a new token and its expiry in epoch seconds."""
    session = replace(aws, region=region).create_session()
    region = session.get_config_variable("region")
    if not region:
        raise VcrError("MSK IAM authentication needs the cluster's region. Pass --region.")

    def generate_token(_oauth_config: str) -> tuple[str, float]:
        with translate_aws_errors("Cannot sign the MSK IAM token"):
            provider = _SessionCredentialProvider(session)
            token, expires_at_ms = MSKAuthTokenProvider.generate_auth_token_from_credentials_provider(region, provider)
        return token, expires_at_ms / 1000

    generate_token("")  # librdkafka would report a failure of the first call only as a timeout
    return generate_token
