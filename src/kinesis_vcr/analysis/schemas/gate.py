"""--fail-if-seen: whether each header that was seen is a watched schema, another schema, or unknown. No I/O.

One schema can have several IDs: a number and a GUID in Confluent's registry, a content ID (which is its number) and a
global ID in Apicurio. Two IDs denote different schemas only if they differ and are of the same kind, so IDs of
different kinds are compared through the numbers that the registry gives for them.
"""

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass

from kinesis_vcr.payloads.registries import SchemaVersion
from kinesis_vcr.payloads.schema_headers import HeaderKind, parse_schema_id

_NUMERIC_KINDS = {HeaderKind.NUMBER, HeaderKind.GLOBAL_ID}


@dataclass(frozen=True)
class WatchedSchema:
    text: str  # as given: an ID, or several IDs of one schema joined by "="
    headers: frozenset[bytes]

    def select_headers(self, kind: HeaderKind) -> list[bytes]:
        return sorted(header for header in self.headers if len(header) == kind)


def parse_watched_schemas(values: Iterable[str]) -> list[WatchedSchema]:
    """Parse values of --fail-if-seen, each a comma-separated list."""
    schemas = []
    for value in values:
        for text in value.split(","):
            headers = frozenset(header for id_text in text.split("=") for header in parse_schema_id(id_text))
            schemas.append(WatchedSchema(text.strip(), headers))
    return schemas


def list_lookup_headers(watched: WatchedSchema, seen_kinds: Set[int]) -> list[bytes]:
    """Return the headers of `watched` that must be looked up to compare it with headers of `seen_kinds`."""
    headers = []
    if not _NUMERIC_KINDS.isdisjoint(seen_kinds) and not watched.select_headers(HeaderKind.NUMBER):
        headers += watched.select_headers(HeaderKind.GUID) + watched.select_headers(HeaderKind.GLUE)
    if _NUMERIC_KINDS.issubset(seen_kinds):
        headers += watched.select_headers(HeaderKind.GLOBAL_ID)
    return headers


@dataclass(frozen=True)
class SchemaMatcher:
    """Compares headers with one watched schema."""

    watched: WatchedSchema
    seen_kinds: Set[int]
    versions: Mapping[bytes, list[SchemaVersion]]  # the registries' responses, by header
    unframed_headers: Set[bytes]

    @property
    def comparable_kinds(self) -> set[int]:
        """The kinds of header that can be compared with the watched schema without looking them up."""
        kinds = {len(header) for header in self.watched.headers} | {HeaderKind.GLUE}
        # Where records have both numeric kinds, a single number does not say which of the two IDs it is.
        if _NUMERIC_KINDS.issubset(self.seen_kinds) and len(self.watched.select_headers(HeaderKind.NUMBER)) == 1:
            kinds.remove(HeaderKind.GLOBAL_ID)
        return kinds

    def is_match(self, header: bytes) -> bool:
        return not self._add_numbers([header]).isdisjoint(self._add_numbers(self.watched.headers))

    def is_other_schema(self, header: bytes) -> bool:
        """Return whether `header`, which is not a match, is known to denote something else."""
        if len(header) in self.comparable_kinds:
            return True
        if any(self.versions.get(own) for own in self.watched.select_headers(HeaderKind.GLUE)):
            return True  # the watched schema is in Glue, and the header is not
        own_guids = self.watched.select_headers(HeaderKind.GUID)
        if len(header) == HeaderKind.NUMBER and any(self.versions.get(own) for own in own_guids):
            return True  # the registry gave the watched schema's numbers
        if header not in self.versions:
            return False
        if not self.versions[header]:
            return header in self.unframed_headers  # otherwise the ID may be from another registry, or deleted
        # The registry has this ID, so its responses for the watched schema's IDs are conclusive.
        needed_headers = list_lookup_headers(self.watched, self.seen_kinds)
        return all(own in self.versions for own in needed_headers if len(own) != HeaderKind.GLUE)

    def _add_numbers(self, headers: Iterable[bytes]) -> set[bytes]:
        """Return `headers` and the NUMBER headers that the registry gave as their equivalents."""
        equivalents = set(headers)
        for header in headers:
            numbers = [version.numeric_id for version in self.versions.get(header, ())]
            equivalents.update(b"\0" + number.to_bytes(4) for number in numbers if number and 0 < number < 2**32)
        return equivalents
