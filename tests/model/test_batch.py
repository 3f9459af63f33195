import base64

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from kinesis_vcr.model.batch import get_base64_payloads, get_payloads


@given(st.lists(st.binary(max_size=9), max_size=8), st.integers(0, 3), st.booleans())
def test_payloads_convert_between_both_encodings(payloads, skipped_count, is_base64):
    encoded = [base64.b64encode(payload).decode() for payload in payloads]
    data = pa.array(encoded, pa.string()) if is_base64 else pa.array(payloads, pa.binary())
    rows = pa.table({"payload_size": pa.array(map(len, payloads), pa.int32()), "data": data}).slice(skipped_count)

    assert get_payloads(rows).to_pylist() == payloads[skipped_count:]
    assert get_base64_payloads(rows).to_pylist() == encoded[skipped_count:]
