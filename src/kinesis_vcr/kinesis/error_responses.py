"""Parse the error response of a Kinesis request that was sent without botocore's client."""

from contextlib import suppress

import msgspec
from botocore.exceptions import ClientError

_MAX_MESSAGE_CHARACTERS = 400


class _ErrorBody(msgspec.Struct):
    code: str | None = msgspec.field(default=None, name="__type")
    message: str | None = None
    capitalized_message: str | None = msgspec.field(default=None, name="Message")


def parse_error_response(operation_name: str, http_status: int, content: bytes) -> Exception:
    """Return the ClientError that botocore's client would raise for this response."""
    body = _ErrorBody()
    with suppress(msgspec.DecodeError, UnicodeError):  # the body may be a proxy's error page
        body = msgspec.json.decode(content, type=_ErrorBody)
    code = (body.code or "").rpartition("#")[2] or str(http_status)
    message = (body.message or body.capitalized_message or "")[:_MAX_MESSAGE_CHARACTERS]
    response = {"Error": {"Code": code, "Message": message}, "ResponseMetadata": {"HTTPStatusCode": http_status}}
    error: Exception = ClientError(response, operation_name)
    return error
