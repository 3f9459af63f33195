"""Format records as the lines that `cat` prints, a column at a time.

The functions take rows with a `shard_id` column, and return a binary array of lines that end in a line feed.
"""

import json
import re
from collections import Counter
from collections.abc import Iterator

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinesis_vcr.model.batch import get_base64_payloads, get_column, get_payloads, get_string_buffers
from kinesis_vcr.payloads.registries import Registries
lazy from kinesis_vcr.payloads.decoding import BINARY_REASON, DecodedPayloads, decode_payloads, decode_utf8, is_json
lazy from kinesis_vcr.payloads.encoding import JSON_STRING_LAYER, NEWLINE_LAYER

_BINARY_BYTE = r"[\x00-\x08\x0b\x0e-\x1a\x1c-\x1f]"  # the C0 controls other than whitespace and ESC
# DEL, the C1 controls, and the characters that end a line or reorder text. JSON allows them in a string.
_UNSAFE_CHARACTERS = "\x7f-\x9f\u2028-\u202e\u2066-\u2069"
_UNSAFE_IN_JSON = re.compile(f"[{_UNSAFE_CHARACTERS}]")
_UNSAFE_IN_TEXT = re.compile(f"[\0-\x08\x0b-\x1f{_UNSAFE_CHARACTERS}]")


def format_encoded_lines(rows: pa.Table) -> pa.Array:
    """Return a JSON object for each row, with the payload in Base64 as `data`."""
    return _join_columns(*_format_positions(rows), ',"data":"', get_base64_payloads(rows), '"}\n')


def format_decoded_lines(
    rows: pa.Table, registries: Registries, undecodable_counts: Counter[str]
) -> Iterator[pa.Array]:
    """Yield JSON objects with `payload`, or with `data` for the payloads that are added to `undecodable_counts`."""
    for decoded in decode_payloads(get_payloads(rows), registries):
        part = rows.slice(decoded.offset, len(decoded.content))
        texts, errors = _get_texts(decoded)
        undecodable_counts.update(errors.values())
        values, is_json_value = format_json_values(texts)
        encodings = _format_encodings(texts, is_json_value, decoded.encodings)
        lines = _join_columns(*_format_positions(part), encodings, ',"payload":', values, "}\n")
        if errors:
            is_undecodable = np.isin(np.arange(len(part)), list(errors))
            encoded_lines = format_encoded_lines(part.filter(is_undecodable))
            lines = pc.replace_with_mask(lines, pa.array(is_undecodable), encoded_lines)
        yield lines


def format_raw_lines(payloads: pa.Array, *, for_terminal: bool) -> pa.Array:
    """Return each of the binary `payloads` and a line feed. For a terminal, control characters are escaped."""
    if for_terminal:
        texts = (payload.decode(errors="backslashreplace") for payload in payloads.to_pylist())
        payloads = pa.array([_UNSAFE_IN_TEXT.sub(_escape_character, text).encode() for text in texts], pa.binary())
    return pc.binary_join_element_wise(payloads, b"", b"\n")


def format_json_values(texts: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Return each of `texts` as a JSON value on one line, and whether it was JSON already.

    JSON is copied and never parsed into values, so its numbers and escapes stay exactly as they are.
    """
    contents = texts.view(pa.binary()).to_pylist()
    is_json_value = pa.array(map(is_json, contents), pa.bool_(), size=len(contents))
    values = texts
    if is_json_value.false_count:
        is_text = pc.invert(is_json_value)
        quoted = pa.array([msgspec.json.encode(text) for text in texts.filter(is_text).to_pylist()], pa.string())
        values = pc.replace_with_mask(texts, is_text, quoted)
    characters = _get_characters(values)
    if characters.min(initial=ord(" ")) < ord(" "):
        values = pc.replace_substring_regex(values, r"\s*[\r\n]\s*", "")
    return escape_json(values), is_json_value


def escape_json(values: pa.Array) -> pa.Array:
    """Return the JSON texts `values` with the characters escaped that a terminal would interpret."""
    if _get_characters(values).max(initial=0) < 0x7F:
        return values
    is_unsafe = pc.match_substring_regex(values, _UNSAFE_IN_JSON.pattern).fill_null(False)
    escaped = [_UNSAFE_IN_JSON.sub(_escape_character, value) for value in values.filter(is_unsafe).to_pylist()]
    return pc.replace_with_mask(values, is_unsafe, pa.array(escaped, pa.string())) if escaped else values


def concatenate_lines(lines: pa.Array) -> memoryview:
    return _get_characters(lines).data


def _get_characters(strings: pa.Array) -> np.typing.NDArray[np.uint8]:
    offsets, characters = get_string_buffers(strings)
    return characters[offsets[0] : offsets[-1]]


def _escape_character(match: re.Match[str]) -> str:
    return f"\\u{ord(match[0]):04x}"


def _join_columns(*parts: pa.Array | str) -> pa.Array:
    """Concatenate `parts` row by row. A null adds nothing."""
    return pc.binary_join_element_wise(*parts, "", null_handling="replace").view(pa.binary())


def _get_texts(decoded: DecodedPayloads) -> tuple[pa.Array, dict[int, str]]:
    """Return the decoded payloads as strings, and by row index the reason why a payload cannot be shown as one."""
    texts, binary_indexes = decode_utf8(decoded.content)
    if _get_characters(texts).min(initial=ord(" ")) < ord(" "):
        binary_indexes += pc.indices_nonzero(pc.match_substring_regex(texts, _BINARY_BYTE)).to_pylist()
    return texts, dict.fromkeys(binary_indexes, BINARY_REASON) | decoded.errors


def _format_encodings(texts: pa.Array, is_json_value: pa.Array, encodings: pa.Array | None) -> pa.Array:
    """Return the `encoding` member, from which `put` restores the layers of a payload, or null if it has none."""
    is_json_string = pc.and_(is_json_value, pc.match_substring_regex(texts, r'^\s*"'))
    has_newline = pc.and_(is_json_value, pc.ends_with(texts, "\n"))
    layers = pa.nulls(len(texts), pa.string()) if encodings is None else encodings
    if is_json_string.true_count or has_newline.true_count:
        for applies, name in ((has_newline, NEWLINE_LAYER), (is_json_string, JSON_STRING_LAYER)):
            extended = pc.coalesce(pc.binary_join_element_wise(layers, name, "+"), name)
            layers = pc.if_else(applies, extended, layers)
    return pc.binary_join_element_wise(',"encoding":"', layers, '"', "")


def _format_positions(rows: pa.Table) -> list[pa.Array | str]:
    """Return the parts of the start of each JSON object. The values of a legacy record are all null."""
    times = get_column(rows, "arrival_time").cast(pa.timestamp("ms")).dictionary_encode()
    distinct_times = pc.binary_replace_slice(times.dictionary.cast(pa.string()), 10, 11, "T")
    return [
        '{"shard_id":',
        *_quote_ascii(get_column(rows, "shard_id")),
        ',"sequence_number":',
        *_quote_ascii(get_column(rows, "sequence_number")),
        ',"sub_sequence_number":',
        get_column(rows, "sub_sequence_number").cast(pa.string()).fill_null("null"),
        ',"partition_key":',
        *_quote_ascii(_escape_keys(get_column(rows, "partition_key"))),
        ',"arrival_time":',
        *_quote_ascii(pc.binary_join_element_wise(distinct_times, "Z", "").take(times.indices)),
    ]


def _quote_ascii(strings: pa.Array) -> list[pa.Array | str]:
    """Return the parts of a JSON string, or null, for each of `strings`, which need no escaping."""
    if not strings.null_count:
        return ['"', strings, '"']
    return [pc.binary_join_element_wise('"', strings, '"', "").fill_null("null")]


def _escape_keys(keys: pa.Array) -> pa.Array:
    """Return `keys` as the contents of JSON strings in printable ASCII."""
    if not pc.any(pc.match_substring_regex(keys, r'[^ -~]|["\\]')).as_py():
        return keys
    distinct = keys.dictionary_encode()
    escaped = [json.dumps(key)[1:-1].replace("\x7f", "\\u007f") for key in distinct.dictionary.to_pylist()]
    return pa.array(escaped, pa.string()).take(distinct.indices)
