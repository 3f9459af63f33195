"""Tell schema IDs from the first bytes of unframed binary data. No I/O.

A header is identified by one magic byte, so bare Avro, Protobuf or encrypted data can look like one. Such data yields
many IDs that a registry would not assign, or that hardly repeat.
"""

from collections.abc import Mapping
from typing import NamedTuple
from uuid import UUID

from kinesis_vcr.payloads.schema_headers import HeaderKind

_MAX_PLAUSIBLE_NUMBER = 999_999  # registries count up from 1, or from 100,001 in Confluent Cloud
_MAX_RARE_RECORD_COUNT = 2
_MIN_UNFRAMED_ID_COUNT = 20


class Classification(NamedTuple):
    unframed: frozenset[bytes]  # counted as having no schema
    ambiguous: frozenset[bytes]  # listed as schemas, with a caveat


def is_implausible_id(header: bytes) -> bool:
    """Return whether `header` has a very large number, or a Glue UUID that is not a random (version 4) one."""
    if len(header) == HeaderKind.GLUE:
        return UUID(bytes=header[2:]).version != 4
    return len(header) != HeaderKind.GUID and int.from_bytes(header) > _MAX_PLAUSIBLE_NUMBER


def is_suspect(header: bytes, record_count: int) -> bool:
    """Return whether `header` is evidence of unframed data. Any 16 bytes can be a UUID, so one must also be rare."""
    is_rare = record_count <= _MAX_RARE_RECORD_COUNT
    if len(header) == HeaderKind.GUID:
        return is_rare
    return is_implausible_id(header) and (is_rare or len(header) != HeaderKind.GLUE)


def classify_headers(record_counts: Mapping[bytes, int]) -> Classification:
    """Classify the headers that no registry confirms, given the number of records of each."""
    suspects = {header for header, count in record_counts.items() if is_suspect(header, count)}
    rare = {header for header, count in record_counts.items() if count <= _MAX_RARE_RECORD_COUNT}
    if len(suspects) >= _MIN_UNFRAMED_ID_COUNT:
        return Classification(frozenset(suspects), frozenset(rare - suspects))
    ambiguous = {header for header in suspects if len(header) < HeaderKind.GUID}
    if len(rare) >= _MIN_UNFRAMED_ID_COUNT:
        ambiguous |= rare
    return Classification(frozenset(), frozenset(ambiguous))
