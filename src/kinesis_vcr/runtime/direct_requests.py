"""Signed AWS requests that bypass a botocore client's parameter validation, event hooks and response parser.

On a hot path those cost more CPU than the request itself. botocore still chooses the endpoint, signs and sends. This
is the only module that uses its private attributes, which is why pyproject.toml bounds its version.
"""

from collections.abc import Mapping
from hashlib import sha256
from http import HTTPStatus
from typing import Any, NamedTuple

from botocore.auth import S3SigV4Auth, SigV4Auth, _host_from_url
from botocore.awsrequest import AWSRequest, AWSResponse
from botocore.exceptions import HTTPClientError
from urllib3.exceptions import HTTPError

from kinesis_vcr.runtime.credentials import get_frozen_credentials

# One read fills one buffer. botocore's reads of 64 KiB double the CPU cost of a large response.
_READ_BYTES = 64 * 2**20


class RequestTemplate(NamedTuple):
    """The parts of a request that botocore derives from its configuration."""

    url: str
    headers: dict[str, str]
    signing_name: str
    signing_region: str


class Response(NamedTuple):
    """An HTTP response. The keys of `headers` are case-insensitive."""

    status_code: int
    headers: Mapping[str, str]
    content: bytes


class _Signer(SigV4Auth):  # type: ignore[misc]  # botocore has no types
    def payload(self, request: AWSRequest) -> str:
        """Return the body's hash. botocore would prepare the whole request a second time to get the body."""
        return sha256(request.data).hexdigest()


class _S3Signer(S3SigV4Auth):  # type: ignore[misc]
    payload = _Signer.payload


class DirectRequester:
    """Sends through the connection pool, proxies and CA bundle of `client`, as `session`'s identity. Thread-safe."""

    def __init__(self, session: Any, client: Any) -> None:
        self._session = session
        self._client = client
        self._http_session = client._endpoint.http_session
        self._signer_class = _S3Signer if client.meta.service_model.service_name == "s3" else _Signer

    def resolve_template(self, operation_name: str, **parameters: Any) -> RequestTemplate:
        """Return the template of `operation_name`, such as PutRecords, with these `parameters`. Nothing is sent.

        Afterwards the client itself can no longer perform that operation.
        """
        meta = self._client.meta

        def intercept_call(params: dict[str, Any], context: dict[str, Any], **_: object) -> tuple[Any, dict[str, Any]]:
            signing = context.get("signing", {})
            name = signing.get("signing_name", meta.service_model.signing_name)
            # The signer would otherwise derive the Host header from the URL twice for each request.
            headers = {**params["headers"], "Host": _host_from_url(params["url"])}
            template = RequestTemplate(params["url"], headers, name, signing.get("region", meta.region_name))
            return AWSResponse("", HTTPStatus.OK, {}, None), {"template": template}

        event_name = f"before-call.{meta.service_model.service_id.hyphenize()}.{operation_name}"
        meta.events.register_last(event_name, intercept_call, unique_id=event_name)
        template: RequestTemplate = self._client._make_api_call(operation_name, parameters)["template"]
        return template

    def send(
        self, method: str, template: RequestTemplate, body: bytes = b"", headers: Mapping[str, str] | None = None
    ) -> Response:
        """Make one attempt at the request, with `headers` added, and return the response whatever its status."""
        request = AWSRequest(method, template.url, {**template.headers, **(headers or {})}, body, stream_output=True)
        credentials = get_frozen_credentials(self._session)
        self._signer_class(credentials, template.signing_name, template.signing_region).add_auth(request)
        stream = self._http_session.send(request.prepare()).raw
        stream.enforce_content_length = True
        try:
            return Response(stream.status, stream.headers, b"".join(stream.stream(_READ_BYTES)))
        except HTTPError as error:
            raise HTTPClientError(error=error) from error
