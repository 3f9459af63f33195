from base64 import b64encode
from random import Random

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kinesis_vcr.kinesis.kpl import MAGIC, UserRecord, extract_message, frame_message, pack_aggregate, unpack_aggregate
from kinesis_vcr.kinesis.kpl_batch import unpack_aggregates
from kinesis_vcr.kinesis.read_responses import KinesisRecord
from kinesis_vcr.model.batch import get_payloads
from kinesis_vcr.sources.deaggregation import deaggregate_records

VECTOR = bytes.fromhex("f3899ac2 0a01611a0608001a026869 ed4ff28777966ae6df59911cb0530cc2")

parts = st.builds(
    UserRecord, st.text(min_size=1, max_size=20), st.binary(max_size=300), st.none() | st.integers(0, 2**128 - 1)
)


def test_the_format_is_the_kpl_s():
    assert pack_aggregate([UserRecord("a", b"hi")]) == VECTOR
    assert unpack_aggregate(VECTOR) == [UserRecord("a", b"hi")]


@settings(max_examples=50, derandomize=True, deadline=None)
@given(st.lists(parts, min_size=1, max_size=20))
def test_what_is_packed_unpacks(given_parts):
    assert unpack_aggregate(pack_aggregate(given_parts)) == given_parts


@pytest.mark.parametrize(
    "data",
    [
        b"",
        b"plain",
        MAGIC,
        frame_message(b""),
        VECTOR[:-1] + b"\0",
        frame_message(b"\x1a\x7f"),
        frame_message(b"\x0a\x01a\x1a\x02\x08\x00"),
    ],
    ids=["empty", "plain", "magic", "no message", "wrong MD5", "cut short", "part without data"],
)
def test_anything_else_is_a_plain_record(data):
    assert unpack_aggregate(data) is None


def test_an_aggregate_with_a_bad_key_index_is_a_plain_record():
    good, bad = b"\x1a\x06\x08\x00\x1a\x02hi", b"\x1a\x06\x08\x07\x1a\x02ho"
    assert unpack_aggregate(frame_message(b"\x0a\x01a" + good + bad + good)) is None


def build_mutated_aggregate(random):
    """Return an aggregate with a valid MD5. One in three has a byte of its message changed or removed."""
    user_records = [
        UserRecord(random.choice(["a", "kéy", ""]), bytes(random.choice([0, 1, 2, 130])), random.choice([None, 7]))
        for _ in range(random.randint(1, 3))
    ]
    message = bytearray(extract_message(pack_aggregate(user_records)))
    if random.random() < 1 / 3:
        index = random.randrange(min(len(message), 40))
        message[index : index + 1] = random.choice(
            [b"", *(bytes([byte]) for byte in b"\0\1\2\x08\x10\x1a\x22\x80\xff")]
        )
    return frame_message(bytes(message))


def test_batches_are_deaggregated_like_single_records():
    random = Random(1)
    for _ in range(400):
        payloads = [
            random.choice([b"plain", b""]) if random.random() < 0.2 else build_mutated_aggregate(random)
            for _ in range(3)
        ]
        records = [KinesisRecord(str(n), 1.5, b64encode(data).decode(), "outer") for n, data in enumerate(payloads)]

        rows = deaggregate_records(records)

        columns = [rows["sequence_number"], rows["sub_sequence_number"], rows["partition_key"], get_payloads(rows)]
        assert list(zip(*(column.to_pylist() for column in columns), strict=True)) == [
            (str(n), index, user_record.key, user_record.data)
            for n, data in enumerate(payloads)
            for index, user_record in enumerate(unpack_aggregate(data) or [UserRecord("outer", data)])
        ]


def test_the_usual_layout_takes_the_fast_path():
    aggregates = [pack_aggregate([UserRecord("a", bytes(20_000), 7), UserRecord("b", b"")]), VECTOR]

    assert unpack_aggregates(aggregates).keys.to_pylist() == ["a", "b", "a"]
