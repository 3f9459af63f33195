"""Parse the content of a file into records, in the formats of `put`."""

import binascii
import json
import re
from collections.abc import Iterable, Iterator
from datetime import UTC, datetime
from itertools import chain
from typing import NamedTuple

import msgspec

from kinesis_vcr.kinesis import kpl
from kinesis_vcr.model.timestamps import to_ms
from kinesis_vcr.payloads.compression import PayloadError
from kinesis_vcr.payloads.encoding import encode_payload
from kinesis_vcr.payloads.schema_codecs import SchemaCodecs

FORMATS = "records", "json", "lines"

_MAX_VALUE_BYTES = 256 * 1024 * 1024  # of one line or JSON value
_LOOKAHEAD_CHARACTERS = 64  # a number or literal this close to the end of a block may continue in the next
_CAT_FIELD_NAMES = {"shard_id", "sequence_number", "sub_sequence_number", "arrival_time", "data", "payload", "encoding"}
_NOT_WHITESPACE = re.compile(r"[^ \t\r\n]")
# Only the end of each value is needed, so numbers are not converted.
_JSON_SCANNER = json.JSONDecoder(parse_int=len, parse_float=len)


class ParsedRecord(NamedTuple):
    line_number: int
    data: bytes
    partition_key: str | None = None
    arrival_ms: int | None = None


class LineError(Exception):
    def __init__(self, line_number: int, reason: str) -> None:
        super().__init__(reason)
        self.line_number = line_number


class _LambdaRecord(msgspec.Struct, rename="camel"):
    data: str
    partition_key: str | None = None
    approximate_arrival_timestamp: float | datetime | None = None


class _EventRecord(msgspec.Struct, rename="pascal"):
    """An element of `Records`: in a Lambda event it has `kinesis`, and in the output of get-records the other keys."""

    kinesis: _LambdaRecord | None = msgspec.field(default=None, name="kinesis")
    data: str | None = None
    partition_key: str | None = None
    approximate_arrival_timestamp: float | datetime | None = None


class _Document(msgspec.Struct):
    """A line of `cat`, or a document that has `Records`, or a Lambda on-failure document."""

    data: str | None = None
    payload: msgspec.Raw = msgspec.Raw()
    encoding: str | None = None
    partition_key: str | int | msgspec.UnsetType | None = msgspec.UNSET
    arrival_time: datetime | None = None
    records: list[_EventRecord] | None = msgspec.field(default=None, name="Records")
    batch_info: msgspec.Raw = msgspec.field(default=msgspec.Raw(), name="KinesisBatchInfo")


_DOCUMENT_DECODER = msgspec.json.Decoder(_Document)


def parse_records(blocks: Iterable[bytes], input_format: str, codecs: SchemaCodecs) -> Iterator[ParsedRecord]:
    """Yield the records of a file whose content is `blocks`. Raise LineError for the first that is invalid."""
    if input_format == "lines":
        yield from _split_lines(blocks)
        return
    for line_number, value in _split_json_values(blocks, unwrap_arrays=input_format == "records"):
        if input_format == "json":
            yield ParsedRecord(line_number, value)
            continue
        try:
            yield from _parse_document(line_number, value, codecs)
        except UnicodeError:
            raise LineError(line_number, "the text is not UTF-8. Save the file with that encoding") from None
        except (msgspec.DecodeError, PayloadError) as error:
            raise LineError(line_number, str(error)) from None


def _split_lines(blocks: Iterable[bytes]) -> Iterator[ParsedRecord]:
    line_number, partial_line = 0, b""
    for block in chain(blocks, [b"\n"]):
        *lines, partial_line = (partial_line + block).split(b"\n")
        for line in lines:
            line_number += 1
            if line.strip():
                yield ParsedRecord(line_number, line.removesuffix(b"\r"))
        if len(partial_line) > _MAX_VALUE_BYTES:
            raise LineError(line_number + 1, f"the line exceeds {_MAX_VALUE_BYTES >> 20} MiB")


class _JsonSplitter:
    """Finds the consecutive JSON values in a stream of blocks. The text is Latin-1, so each character is one byte."""

    def __init__(self, blocks: Iterable[bytes]) -> None:
        self.line_number = 1
        self._blocks = iter(blocks)
        self._text = ""
        self._offset = 0

    def peek_character(self) -> str:
        """Skip whitespace, and return the next character, or "" at the end of the input."""
        while not (match := _NOT_WHITESPACE.search(self._text, self._offset)):
            self._advance(len(self._text))
            if not self._read_more():
                return ""
        self._advance(match.start())
        return match[0]

    def skip_character(self) -> None:
        self._offset += 1

    def read_value(self) -> bytes:
        while True:
            try:
                end = _JSON_SCANNER.raw_decode(self._text, self._offset)[1]
            except json.JSONDecodeError as error:
                may_continue = error.msg.startswith("Unterminated string") or self._is_near_end(error.pos)
                if may_continue and self._read_more():
                    continue
                reason = error.msg.removesuffix(" at").removesuffix(" starting")
                raise LineError(self._locate_error(error.pos), f"invalid JSON: {reason}") from None
            except RecursionError:
                raise LineError(self.line_number, "the JSON is nested too deeply") from None
            if not (self._is_near_end(end) and self._read_more()):
                value = self._text[self._offset : end].encode("latin-1")
                self._advance(end)
                return value

    def _locate_error(self, offset: int) -> int:
        """Return the line of the last character before the error at `offset`, where a bracket or comma is missing."""
        return self.line_number + self._text[self._offset : offset].rstrip().count("\n")

    def _is_near_end(self, offset: int) -> bool:
        return offset >= len(self._text) - _LOOKAHEAD_CHARACTERS

    def _advance(self, offset: int) -> None:
        self.line_number += self._text.count("\n", self._offset, offset)
        self._offset = offset

    def _read_more(self) -> bool:
        """At least double the unread text, so that a long value is scanned only a few times."""
        unread_count = len(self._text) - self._offset
        if unread_count > _MAX_VALUE_BYTES:
            raise LineError(self.line_number, f"the JSON value exceeds {_MAX_VALUE_BYTES >> 20} MiB")
        added = b""
        while len(added) <= unread_count and (block := next(self._blocks, None)) is not None:
            added += block
        if added:
            self._text, self._offset = self._text[self._offset :] + added.decode("latin-1"), 0
        return bool(added)


def _split_json_values(blocks: Iterable[bytes], *, unwrap_arrays: bool) -> Iterator[tuple[int, bytes]]:
    """Yield each JSON value with the number of its first line. With `unwrap_arrays`, an array gives its elements."""
    splitter = _JsonSplitter(blocks)
    is_in_array = False
    while character := splitter.peek_character():
        if unwrap_arrays and character in (",]" if is_in_array else "["):
            is_in_array = character != "]"
            splitter.skip_character()
        else:
            yield splitter.line_number, splitter.read_value()
    if is_in_array:
        raise LineError(splitter.line_number, "invalid JSON: the file ends inside an array")


def _parse_document(line_number: int, value: bytes, codecs: SchemaCodecs) -> Iterator[ParsedRecord]:
    if not value.startswith(b"{"):
        raise PayloadError("a record must be a JSON object. To send the values themselves, pass --format json")
    document = _DOCUMENT_DECODER.decode(value.decode())
    if document.batch_info:
        if not document.payload:
            raise PayloadError("this on-failure document has no records. Pass it to play --lambda-failure")
        event = bytes(document.payload)
        event = msgspec.json.decode(event, type=str).encode() if event.startswith(b'"') else event
        yield from _parse_document(line_number, event.strip(), codecs)
    elif document.records is not None:
        for event_record in document.records:
            yield from _parse_event_record(line_number, event_record)
    else:
        yield _parse_cat_line(line_number, document, value, codecs)


def _parse_cat_line(line_number: int, document: _Document, value: bytes, codecs: SchemaCodecs) -> ParsedRecord:
    if (document.data is None) == (not document.payload):
        raise PayloadError(
            'a record needs either "data" (Base64) or "payload". To send the JSON values themselves, pass --format json'
        )
    key = document.partition_key
    if key is msgspec.UNSET:
        # Otherwise a misspelled key would be ignored, and an event with a "payload" field would lose its others.
        names = msgspec.json.decode(value, type=dict[str, msgspec.Raw]).keys()
        if unknown_names := names - _CAT_FIELD_NAMES:
            raise PayloadError(
                f'a record has no "partition_key", and has the unknown field {min(unknown_names)!r}. '
                "To send the JSON values themselves, pass --format json"
            )
    if document.data is not None:
        data = _decode_base64(document.data)
    else:
        data = encode_payload(bytes(document.payload), document.encoding, codecs)
    partition_key = None if key is None or key is msgspec.UNSET else str(key)
    return ParsedRecord(line_number, data, partition_key, _to_arrival_ms(document.arrival_time))


def _parse_event_record(line_number: int, event_record: _EventRecord) -> Iterator[ParsedRecord]:
    record = event_record.kinesis or event_record
    if record.data is None:
        raise PayloadError('an element of "Records" has neither "kinesis" nor "Data"')
    data, arrival_ms = _decode_base64(record.data), _to_arrival_ms(record.approximate_arrival_timestamp)
    # The outer key of an aggregate is a placeholder, which would route it to a shard where consumers discard it.
    if user_records := kpl.unpack_aggregate(data):
        yield from (ParsedRecord(line_number, inner.data, inner.key, arrival_ms) for inner in user_records)
    else:
        yield ParsedRecord(line_number, data, record.partition_key, arrival_ms)


def _decode_base64(text: str) -> bytes:
    try:
        return binascii.a2b_base64(text, strict_mode=True)
    except ValueError as error:
        raise PayloadError(f'the data is not Base64 ({error}). For text or JSON, use "payload"') from None


def _to_arrival_ms(arrival: float | datetime | None) -> int | None:
    """`arrival` is a time, in UTC unless it has a zone, or epoch seconds."""
    if isinstance(arrival, datetime):
        return to_ms(arrival.replace(tzinfo=arrival.tzinfo or UTC))
    return None if arrival is None else round(arrival * 1000)
