"""PutRecords with a low CPU cost per record.

botocore resolves the endpoint, signs and sends. Its serializer and parser are bypassed, because they would cost more
than the rest of a replay: the body is joined from serialized fragments, and msgspec decodes the response.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from http import HTTPStatus
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from botocore.exceptions import BotoCoreError, ClientError, HTTPClientError
from numpy.typing import NDArray

from kinesis_vcr.kinesis.error_responses import parse_error_response
from kinesis_vcr.kinesis.target_stream import Target
from kinesis_vcr.model.batch import get_string_buffers
from kinesis_vcr.runtime.aws import ErrorKind, classify_error, classify_error_code, format_aws_error
from kinesis_vcr.runtime.direct_requests import DirectRequester

#: One row per entry, of two `bytes` objects: the result of `serialize_entry_prefix`, and the payload in Base64.
Fragments = NDArray[np.object_]

MAX_ENTRIES_PER_REQUEST = 500
MAX_KEY_CHARACTERS = 256

_ENTRY_SEPARATOR = b'"},'  # Closes the previous entry.
_READ_TIMEOUT_SECONDS = 30


def to_bytes_objects(values: pa.Array) -> NDArray[np.object_]:
    """Return a `bytes` object for each element of a string or binary array."""
    objects: NDArray[np.object_] = values.view(pa.binary()).to_numpy(zero_copy_only=False)
    return objects


def find_invalid_keys(keys: pa.Array | pa.ChunkedArray) -> NDArray[np.bool_]:
    """Return which partition keys PutRecords would reject. A null is not invalid."""
    lengths = pc.utf8_length(keys).fill_null(1).to_numpy()
    is_invalid: NDArray[np.bool_] = (lengths < 1) | (lengths > MAX_KEY_CHARACTERS)
    return is_invalid


def serialize_entry_prefix(key: str | None, explicit_hash_key: int | None = None) -> bytes:
    """Return the bytes of a request between the previous entry's payload and this entry's."""
    key_field = b"" if key is None else b'"PartitionKey":%b,' % msgspec.json.encode(key)
    hash_key_field = b"" if explicit_hash_key is None else b'"ExplicitHashKey":"%d",' % explicit_hash_key
    return b'%b{%b%b"Data":"' % (_ENTRY_SEPARATOR, key_field, hash_key_field)


def serialize_entry_prefixes(keys: pa.Array) -> NDArray[np.object_]:
    """Return `serialize_entry_prefix(key)` for each of `keys`."""
    _, characters = get_string_buffers(keys)
    if keys.null_count or ((characters < ord(" ")) | (characters == ord('"')) | (characters == ord("\\"))).any():
        return np.array([serialize_entry_prefix(key) for key in keys.to_pylist()], object)
    opening = _ENTRY_SEPARATOR + b'{"PartitionKey":"'
    return to_bytes_objects(pc.binary_join_element_wise(opening, keys.view(pa.binary()), b'","Data":"', b""))


class _EntryResult(msgspec.Struct, rename="pascal", gc=False):
    shard_id: str | None = None
    sequence_number: str | None = None
    error_code: str | None = None


class _Response(msgspec.Struct, rename="pascal"):
    records: list[_EntryResult]
    failed_record_count: int | None = None


@dataclass(frozen=True)
class PutResult:
    """The outcome of one request. Each array has one element per entry."""

    is_stored: NDArray[np.bool_]
    is_throttled: NDArray[np.bool_]
    shard_ids: frozenset[str | None] = frozenset()  # The shards that stored entries.
    entry_results: Sequence[_EntryResult] = ()
    error_message: str | None = None  # The cause of failures other than throttling.
    is_fatal: bool = False
    is_ambiguous: bool = False  # No valid response arrived, so Kinesis may have stored any of the entries.

    def compare_sequence_numbers(self) -> NDArray[np.bool_]:
        """Return which entries were stored in the same shard as the previous entry, and after it."""
        is_later = np.zeros(len(self.is_stored), np.bool_)
        positions = [(result.shard_id, result.sequence_number or "") for result in self.entry_results]
        is_later[1 : len(positions)] = [
            previous_shard_id == shard_id and (len(previous), previous) < (len(number), number)
            for (previous_shard_id, previous), (shard_id, number) in pairwise(positions)
        ]
        return is_later


class PutRecordsClient:
    """Makes one attempt per request. Thread-safe; create it with `connect`."""

    def __init__(self, target: Target, session: Any, kinesis: Any) -> None:
        self.kinesis, self._stream = kinesis, target.stream
        self._requester = DirectRequester(session, kinesis)
        self._template = self._requester.resolve_template(
            "PutRecords", Records=[{"Data": b"", "PartitionKey": "-"}], **self._stream.request_parameters
        )
        self._body_start = msgspec.json.encode(self._stream.request_parameters)[:-1] + b',"Records":['
        self._decode = msgspec.json.Decoder(_Response).decode

    @classmethod
    def connect(cls, target: Target, max_connections: int) -> PutRecordsClient:
        session = target.create_session()
        kinesis = target.connect(session, max_pool_connections=max_connections, read_timeout=_READ_TIMEOUT_SECONDS)
        return cls(target, session, kinesis)

    def put_entries(self, fragments: Fragments) -> PutResult:
        pieces = fragments.ravel().tolist()
        pieces[0] = self._body_start + pieces[0].removeprefix(_ENTRY_SEPARATOR)
        pieces.append(b'"}]}')
        try:
            response = self._decode(self._send(b"".join(pieces)))
        except (BotoCoreError, ClientError) as error:
            return self._classify_request_error(error, len(fragments))
        except msgspec.DecodeError:
            response = _Response([])
        return self._classify_entries(response, len(fragments))

    def _send(self, body: bytes) -> bytes:
        response = self._requester.send("POST", self._template, body)
        if response.status_code == HTTPStatus.OK:
            return response.content
        raise parse_error_response("PutRecords", response.status_code, response.content)

    def _classify_request_error(self, error: Exception, entry_count: int) -> PutResult:
        kind, no_entries = classify_error(error), np.zeros(entry_count, np.bool_)
        if kind is ErrorKind.THROTTLING:
            return PutResult(no_entries, ~no_entries)
        if kind is ErrorKind.TRANSIENT:
            is_ambiguous = isinstance(error, HTTPClientError)
            return PutResult(no_entries, no_entries, error_message=format_aws_error(error), is_ambiguous=is_ambiguous)
        message = f"Cannot write to the stream {self._stream}: {format_aws_error(error)}"
        return PutResult(no_entries, no_entries, error_message=message, is_fatal=True)

    def _classify_entries(self, response: _Response, entry_count: int) -> PutResult:
        results = response.records
        error_codes = {
            index: result.error_code or "InternalFailure"
            for index, result in enumerate(results)
            if result.error_code or not result.shard_id
        }
        is_stored, is_throttled = np.ones(entry_count, np.bool_), np.zeros(entry_count, np.bool_)
        if len(results) != entry_count or response.failed_record_count not in {None, len(error_codes)}:
            mismatch = "the response does not account for the entries that were sent."
            return PutResult(~is_stored, is_throttled, error_message=mismatch, is_ambiguous=True)
        kinds = {code: classify_error_code(code) for code in set(error_codes.values())}
        for index, code in error_codes.items():
            is_stored[index], is_throttled[index] = False, kinds[code] is ErrorKind.THROTTLING
        codes_by_kind = {kind: code for code, kind in kinds.items()}
        message = None
        if code := codes_by_kind.get(ErrorKind.FATAL, ""):
            cause = format_aws_error(
                ClientError({"Error": {"Code": code, "Message": "an entry was rejected"}}, "PutRecords")
            )
            message = f"Cannot write to the stream {self._stream}: {cause}"
        elif code := codes_by_kind.get(ErrorKind.TRANSIENT, ""):
            message = f"entries fail with {code}."
        shard_ids = frozenset([result.shard_id for result in results]) - {None, ""}
        return PutResult(is_stored, is_throttled, shard_ids, results, message, ErrorKind.FATAL in codes_by_kind)
