"""Look up schema headers in the registries. A registry that fails leaves headers unresolved, and raises nothing."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, field

from kinesis_vcr.payloads.registries import Registries, SchemaVersion
from kinesis_vcr.payloads.schema_headers import HeaderKind, parse_schema_header
from kinesis_vcr.runtime.errors import VcrError
from kinesis_vcr.runtime.prefetch import map_with_prefetch

_TIMEOUT_SECONDS = 20  # for the headers of one kind
_CONCURRENT_CALL_COUNT = 4


@dataclass
class RegistryLookup:
    #: By header. Empty if the registry does not have the ID, and absent if no registry answered.
    versions: dict[bytes, list[SchemaVersion]] = field(default_factory=dict)
    error_messages: list[str] = field(default_factory=list)


def resolve_headers(registries: Registries, headers: Sequence[bytes]) -> RegistryLookup:
    """Look up `headers` in order. Each kind fails separately, since a registry may lack the route for one of them."""
    lookup = RegistryLookup()
    for kind in HeaderKind:
        headers_of_kind = [header for header in headers if len(header) == kind]
        schema_ids = list(map(parse_schema_header, headers_of_kind))
        client = registries.create_client(schema_ids[0].format) if schema_ids else None
        if client is None:
            continue
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        responses = map_with_prefetch(client.list_versions, schema_ids, _CONCURRENT_CALL_COUNT)
        try:
            for header, versions in zip(headers_of_kind, responses, strict=True):
                lookup.versions[header] = sorted(versions, key=lambda entry: (entry.subject, f"{entry.version:>20}"))
                if time.monotonic() > deadline and header != headers_of_kind[-1]:
                    raise VcrError(f"The registry did not name all {len(schema_ids):,} IDs in {_TIMEOUT_SECONDS} s.")
        except VcrError as error:
            if str(error) not in lookup.error_messages:
                lookup.error_messages.append(str(error))
    return lookup
