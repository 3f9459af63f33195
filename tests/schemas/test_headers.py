import base64

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kinesis_vcr.payloads.rows import build_rows
from kinesis_vcr.payloads.schema_headers import (
    find_payload_headers,
    get_schema_header,
    parse_schema_header,
    parse_schema_id,
)
from kinesis_vcr.runtime.errors import UsageError
from tests.support.schema_payloads import GLUE_ID, GUID, NO_SCHEMA

PAYLOADS_NEAR_HEADERS = st.builds(
    lambda prefix, filler, size: (prefix + filler * 20)[:size],
    st.sampled_from([b"\0", bytes(4), bytes(5), b"\1", b"\2", b"\3\0", b"\3\5", b"\3\1", b"{"]),
    st.sampled_from([b"\0", b"\1", b"\xff"]),
    st.sampled_from([0, 1, 4, 5, 6, 8, 9, 10, 16, 17, 18, 19]),
)


@pytest.mark.parametrize(
    ("payload_hex", "expected"),
    [
        ("00 00000029", ("confluent", "41")),
        ("00 ffffffff 0102030405", ("confluent", "4294967295")),
        ("00 00000000 010203", ("confluent", "0")),
        ("00 0000000000000029", ("apicurio", "41")),
        ("00 00000000ffffffff 01", ("apicurio", "4294967295")),
        ("01" + GUID.replace("-", ""), ("confluent", GUID)),
        ("0300" + GLUE_ID.replace("-", ""), ("glue", GLUE_ID)),
        ("0305" + GLUE_ID.replace("-", "") + "78", ("glue", GLUE_ID)),
    ],
)
def test_each_header_form_is_parsed(payload_hex, expected):
    assert parse_schema_header(get_schema_header(bytes.fromhex(payload_hex))) == expected


@pytest.mark.parametrize("payload", NO_SCHEMA)
def test_other_payloads_have_no_header(payload):
    assert get_schema_header(payload) is None


@settings(max_examples=100, derandomize=True)
@given(st.lists(PAYLOADS_NEAR_HEADERS, max_size=8))
def test_vectorized_search_agrees_with_the_scalar_one(payloads):
    expected = [get_schema_header(payload) for payload in payloads]
    count, encoded = len(payloads), [base64.b64encode(payload) for payload in payloads]

    rows = build_rows(["1"] * count, [0] * count, ["key"] * count, [0] * count, encoded)
    sliced = pa.array([b"\0\0", *payloads, None], pa.binary()).slice(1)

    assert rows["schema_header"].to_pylist() == expected
    assert find_payload_headers(sliced).to_pylist() == [*expected, None]


@pytest.mark.parametrize("text", [GUID.upper(), f" {GUID}\r\n", GUID.replace("-", ""), f"{{{GUID}}}"])
def test_a_uuid_is_accepted_in_each_common_notation(text):
    assert [parse_schema_header(header) for header in parse_schema_id(text)] == [("confluent", GUID), ("glue", GUID)]


def test_a_number_denotes_both_numeric_forms():
    assert list(map(parse_schema_header, parse_schema_id("041"))) == [("confluent", "41"), ("apicurio", "41")]


@pytest.mark.parametrize("text", ["", "-1", "4294967296", "1.0", "orders-value", "9" * 5000])
def test_an_invalid_id_is_refused(text):
    with pytest.raises(UsageError, match="is not a schema ID"):
        parse_schema_id(text)
