"""Give the daemon the AWS credentials of this process.

The Java SDK lacks some of boto3's credential sources, SSO among them, and could resolve the others differently. Its
only source is therefore a `credential_process` that asks this process. No secret is written to a file or to the
daemon's environment.
"""

import os
from contextlib import suppress
from typing import Any

import msgspec

from kinesis_vcr.model.timestamps import format_time, get_now_ms
from kinesis_vcr.runtime.aws import translate_aws_errors
from kinesis_vcr.runtime.credentials import get_frozen_credentials
from kinesis_vcr.runtime.errors import VcrError
from kinesis_vcr.runtime.logs import get_logger

# boto3 refreshes credentials at least ten minutes before they expire, so its current ones last this long.
_CREDENTIAL_LIFETIME_MS = 60_000


def serve_credentials(session: Any, _input_fd: int, output_fd: int) -> int:
    """Write the credentials of the botocore `session` to `output_fd`, and return the relay's exit status."""
    try:
        with translate_aws_errors("Cannot refresh the AWS credentials"):
            credentials = get_frozen_credentials(session)
    except VcrError as error:
        get_logger().error(str(error))
        return 1
    document = {
        "Version": 1,
        "AccessKeyId": credentials.access_key,
        "SecretAccessKey": credentials.secret_key,
        "Expiration": format_time(get_now_ms() + _CREDENTIAL_LIFETIME_MS),
    }
    if credentials.token:
        document["SessionToken"] = credentials.token
    with suppress(BrokenPipeError):
        os.write(output_fd, msgspec.json.encode(document))
    return 0
