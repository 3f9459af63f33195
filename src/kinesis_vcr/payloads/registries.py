"""Clients of schema registries: those with Confluent's REST API (Apicurio and Karapace too), and AWS Glue.

An ID that the registry does not have gives an empty result. Every other failure, a wrong URL included, raises
`RegistryError`, so that a caller never mistakes an outage for an unknown schema.
"""

import base64
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any, NamedTuple
lazy from http import HTTPStatus
lazy from http.client import HTTPException
lazy from urllib.error import HTTPError
lazy from urllib.parse import quote, unquote, urlencode, urlsplit
lazy from urllib.request import Request, urlopen

import msgspec

from kinesis_vcr.runtime.aws import Aws, get_error_code, translate_aws_errors
from kinesis_vcr.runtime.errors import UsageError, VcrError
lazy from kinesis_vcr.payloads.schema_headers import SchemaId

_TIMEOUT_SECONDS = 5
_APICURIO_PAGE_SIZE = 500
_MAX_RESPONSE_BYTES = 16 * 1024 * 1024
# The `error_code` of a 404 for an unknown subject, version or schema. A 404 for an unknown path has none of these.
_NOT_FOUND_ERROR_CODES = {40401, 40402, 40403}


class RegistryError(VcrError):
    """A registry is unreachable, denies the request, or does not respond as a registry."""


class SchemaVersion(NamedTuple):
    subject: str  # in Glue, registry/schema
    version: int | str  # Apicurio allows any text
    numeric_id: int | None = None  # set when the version was found by its GUID or its Apicurio global ID

    def __str__(self) -> str:
        return f"{self.subject} v{self.version}"


@dataclass(frozen=True)
class SchemaDefinition:
    schema_type: str  # AVRO, PROTOBUF or JSON
    text: str
    # The text of each schema that this one imports, directly or not, by import name. Dependencies precede their users.
    references: dict[str, str] = field(default_factory=dict)


class _SubjectVersion(msgspec.Struct):
    subject: str
    version: int


class _Reference(_SubjectVersion):
    name: str


class _ContextId(msgspec.Struct):
    id: int
    context: str = "."


class _SchemaResponse(msgspec.Struct, rename="camel"):
    schema: str
    schema_type: str | None = None  # absent for Avro
    references: list[_Reference] | None = None


class _ErrorResponse(msgspec.Struct):
    error_code: int


class _ApicurioArtifact(msgspec.Struct, rename="camel"):
    id: str
    type: str
    group_id: str | None = None


class _ApicurioArtifacts(msgspec.Struct):
    artifacts: list[_ApicurioArtifact]


class _ApicurioVersion(msgspec.Struct, rename="camel"):
    version: str
    global_id: int
    content_id: int


class _ApicurioVersions(msgspec.Struct):
    versions: list[_ApicurioVersion]


class _ApicurioReference(msgspec.Struct, rename="camel"):
    name: str
    artifact_id: str
    version: str
    group_id: str | None = None


class _RegistryClient:
    """Sends GET requests to a registry's REST API."""

    def __init__(self, url: str, credentials: str | None = None) -> None:
        """`credentials` is USER:PASSWORD for basic authentication. Credentials in `url` take precedence."""
        try:
            parts = urlsplit(url.strip())
            if parts.scheme not in {"http", "https"} or not parts.hostname or parts.port == 0:
                raise ValueError(url)
        except ValueError:
            # The URL is not echoed, since it may hold a password.
            raise UsageError("--registry takes a URL, such as https://registry.example.com:8081.") from None
        user_info, _, host = parts.netloc.rpartition("@")
        self._url = f"{parts.scheme}://{host}{parts.path.rstrip('/')}"
        self._credentials = unquote(user_info) or credentials

    @property
    def _api_url(self) -> str:
        return self._url

    def _get[Body](self, path: str, query: dict[str, str], body_type: type[Body]) -> Body | None:
        """Return the response to a GET of `path`, or None if the registry does not have that schema or subject."""
        request = Request(self._api_url + path + (f"?{urlencode(query)}" if query else ""))
        request.add_header("Accept", "application/vnd.schemaregistry.v1+json, application/json, */*;q=0.1")
        if self._credentials:
            token = base64.b64encode(self._credentials.encode(errors="surrogateescape")).decode()
            request.add_unredirected_header("Authorization", f"Basic {token}")
        try:
            with urlopen(request, timeout=_TIMEOUT_SECONDS) as response:
                content = response.read(_MAX_RESPONSE_BYTES)
            return content if body_type is bytes else msgspec.json.decode(content, type=body_type)
        except HTTPError as error:
            if _is_unknown_schema(error):
                return None
            raise RegistryError(self._describe_http_error(error, path)) from error
        except msgspec.DecodeError as error:
            raise RegistryError(f"{self._url} does not respond as a schema registry. Check --registry.") from error
        except (OSError, HTTPException, ValueError) as error:
            reason = getattr(error, "reason", error)
            raise RegistryError(f"Cannot reach the registry at {self._url}: {reason}.") from error

    def _describe_http_error(self, error: HTTPError, path: str) -> str:
        message = f"The registry at {self._url} answered {error.code} {error.reason}"
        if error.code in {HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN}:
            return f"{message}. Set VCR_REGISTRY_AUTH to USER:PASSWORD."
        if error.code != HTTPStatus.NOT_FOUND:
            return f"{message}."
        if path.startswith("/schemas/guids/"):
            return f"{message} for {path}. Either the path in --registry is wrong, or the registry has no GUIDs."
        return f"{message} for {path}. Check the path in --registry; Apicurio's ends in /apis/ccompat/v7 or /v6."


def _is_unknown_schema(error: HTTPError) -> bool:
    with error, suppress(msgspec.DecodeError, OSError, HTTPException):
        response = msgspec.json.decode(error.read(_MAX_RESPONSE_BYTES), type=_ErrorResponse)
        return error.code == HTTPStatus.NOT_FOUND and response.error_code in _NOT_FOUND_ERROR_CODES
    return False


class ConfluentRegistry(_RegistryClient):
    def list_versions(self, schema_id: SchemaId) -> list[SchemaVersion]:
        """Return the subjects and versions under which `schema_id` is registered."""
        if schema_id.id.isdecimal():
            return [SchemaVersion(entry.subject, entry.version) for entry in self._list_versions(schema_id.id, {})]
        versions = []
        for equivalent in self._get(f"/schemas/guids/{schema_id.id}/ids", {}, list[_ContextId]) or []:
            query = {} if equivalent.context == "." else {"subject": f":{equivalent.context}:"}
            entries = self._list_versions(str(equivalent.id), query)
            versions += [SchemaVersion(entry.subject, entry.version, equivalent.id) for entry in entries]
        return versions

    def fetch_definition(self, schema_id: SchemaId) -> SchemaDefinition | None:
        """Return the schema `schema_id` with the schemas that it imports, or None if the registry does not have it."""
        collection = "ids" if schema_id.id.isdecimal() else "guids"
        response = self._get(f"/schemas/{collection}/{schema_id.id}", {}, _SchemaResponse)
        if response is None:
            return None
        references: dict[str, str] = {}
        self._fetch_references(response, references, set())
        return SchemaDefinition(response.schema_type or "AVRO", response.schema, references)

    def _fetch_references(self, schema: _SchemaResponse, texts: dict[str, str], visited_names: set[str]) -> None:
        """Add to `texts` the schemas that `schema` imports, depth first."""
        for reference in schema.references or []:
            if reference.name in visited_names:
                continue
            visited_names.add(reference.name)
            path = f"/subjects/{quote(reference.subject, safe='')}/versions/{reference.version}"
            if response := self._get(path, {"deleted": "true"}, _SchemaResponse):
                self._fetch_references(response, texts, visited_names)
                texts[reference.name] = response.schema

    def _list_versions(self, numeric_id: str, query: dict[str, str]) -> list[_SubjectVersion]:
        path = f"/schemas/ids/{numeric_id}/versions"
        versions = self._get(path, query, list[_SubjectVersion])
        # A version that is being retired may be soft-deleted already.
        return versions or self._get(path, query | {"deleted": "true"}, list[_SubjectVersion]) or []


class ApicurioRegistry(_RegistryClient):
    """Looks up global IDs in Apicurio's own API, since its Confluent-compatible API takes content IDs.

    The URL is that of the Confluent-compatible API. A registry with any other URL has no global IDs.
    """

    @property
    def _api_url(self) -> str:
        return self._url.partition("/apis/ccompat/")[0] + "/apis/registry/v2"

    def list_versions(self, schema_id: SchemaId) -> list[SchemaVersion]:
        """Return the artifact version that has the global ID `schema_id`, with its content ID."""
        artifact = self._find_artifact(schema_id)
        if artifact is None:
            return []
        path = _format_versions_path(artifact.group_id, artifact.id)
        subject = artifact.id if artifact.group_id in {None, "default"} else f"{artifact.group_id}/{artifact.id}"
        for offset in count(0, _APICURIO_PAGE_SIZE):
            page = self._get(path, {"offset": str(offset), "limit": str(_APICURIO_PAGE_SIZE)}, _ApicurioVersions)
            for entry in page.versions if page else []:
                if str(entry.global_id) == schema_id.id:
                    version = int(entry.version) if entry.version.isdecimal() else entry.version
                    return [SchemaVersion(subject, version, entry.content_id)]
            if not page or len(page.versions) < _APICURIO_PAGE_SIZE:
                break
        return []

    def fetch_definition(self, schema_id: SchemaId) -> SchemaDefinition | None:
        """Return the schema with the global ID `schema_id` and the schemas that it imports, or None."""
        artifact = self._find_artifact(schema_id)
        if artifact is None:
            return None
        references: dict[str, str] = {}
        text = self._fetch_with_references(f"/ids/globalIds/{schema_id.id}", references, set())
        return SchemaDefinition(artifact.type, text, references)

    def _find_artifact(self, schema_id: SchemaId) -> _ApicurioArtifact | None:
        # The search ignores a filter for ID 0, and would return every artifact.
        if "/apis/ccompat/" not in self._url or not 0 < int(schema_id.id) < 2**63:
            return None
        response = self._get("/search/artifacts", {"globalId": schema_id.id}, _ApicurioArtifacts)
        return response.artifacts[0] if response and response.artifacts else None

    def _fetch_with_references(self, path: str, texts: dict[str, str], visited_names: set[str]) -> str:
        """Return the schema at `path`, and add to `texts` the schemas that it imports, depth first."""
        for reference in self._get(f"{path}/references", {}, list[_ApicurioReference]) or []:
            if reference.name not in visited_names:
                visited_names.add(reference.name)
                versions_path = _format_versions_path(reference.group_id, reference.artifact_id)
                version_path = f"{versions_path}/{quote(reference.version, safe='')}"
                texts[reference.name] = self._fetch_with_references(version_path, texts, visited_names)
        return (self._get(path, {}, bytes) or b"").decode(errors="replace")


def _format_versions_path(group_id: str | None, artifact_id: str) -> str:
    return f"/groups/{quote(group_id or 'default', safe='')}/artifacts/{quote(artifact_id, safe='')}/versions"


class GlueRegistry:
    def __init__(self, aws: Aws) -> None:
        self._aws = aws

    def list_versions(self, schema_id: SchemaId) -> list[SchemaVersion]:
        """Return the schema version that `schema_id` identifies, if Glue has it."""
        response = self._get_schema_version(schema_id)
        if response is None:
            return []
        return [SchemaVersion(response["SchemaArn"].partition(":schema/")[2], response["VersionNumber"])]

    def fetch_definition(self, schema_id: SchemaId) -> SchemaDefinition | None:
        """Return the schema version `schema_id`, or None if Glue does not have it."""
        response = self._get_schema_version(schema_id)
        return None if response is None else SchemaDefinition(response["DataFormat"], response["SchemaDefinition"])

    def _get_schema_version(self, schema_id: SchemaId) -> dict[str, Any] | None:
        try:
            with translate_aws_errors("Cannot query Glue"):
                response: dict[str, Any] = self._client.get_schema_version(SchemaVersionId=schema_id.id)
        except VcrError as error:
            if get_error_code(error.__cause__) in {"EntityNotFoundException", "InvalidInputException"}:
                return None
            raise RegistryError(str(error)) from error.__cause__
        return response

    @cached_property
    def _client(self) -> Any:
        retries = {"mode": "standard", "total_max_attempts": 2}
        return self._aws.create_client(
            "glue", connect_timeout=_TIMEOUT_SECONDS, read_timeout=_TIMEOUT_SECONDS, retries=retries
        )


@dataclass(frozen=True)
class Registries:
    """The registries that decoding may call. Plain values, so that it can be sent to a worker."""

    url: str | None = field(default=None, repr=False)  # of a registry with Confluent's API; it may hold a password
    credentials: str | None = field(default=None, repr=False)  # USER:PASSWORD
    glue: Aws | None = None  # the account and region of the Glue registry

    def __post_init__(self) -> None:
        self.create_client("confluent")  # validates the URL

    def create_client(self, header_format: str) -> ConfluentRegistry | ApicurioRegistry | GlueRegistry | None:
        """Return a client for the IDs of `header_format` (`SchemaId.format`), or None if no registry is set for it."""
        if header_format == "glue":
            return GlueRegistry(self.glue) if self.glue else None
        client_class = ApicurioRegistry if header_format == "apicurio" else ConfluentRegistry
        return None if self.url is None else client_class(self.url, self.credentials)
