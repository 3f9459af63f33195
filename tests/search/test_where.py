"""--where: fields of any JSON type against each kind of SQL context."""

import json
import operator
import random
import re
from pathlib import Path

import pytest

from kinesis_vcr.runtime.errors import UsageError
from tests.search.sources import build_archive, list_payloads, select_source
from tests.support.schema_payloads import frame_number

TIME = '"2026-03-01T12:00:00.5Z"'
BIG = "123456789012345678901234567890"
VALUES = ["1", "100", "100.0", "1e2", "100.5", "19.99", "0.30000000000000004", "9007199254740992", "9007199254740993"]
VALUES += [BIG, '"100"', '"charged"', TIME, "true", "null", '{"a":1}', '[1,2.0,"x"]']
HUNDREDS = ["100", "100.0", "1e2"]
ABOVE_HUNDRED = ["100.5", "9007199254740992", "9007199254740993", BIG]


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    documents = [f'{{"v":{value},"w":100,"a.b":1}}' for value in VALUES]
    return build_archive(tmp_path_factory.mktemp("archive"), [*documents, "plain text", '{"v":', b"\xff"])


def list_matching_values(archive, expression):
    payloads = list_payloads(select_source(archive, where=expression))
    return [payload.decode(errors="replace").removeprefix('{"v":').partition(',"w"')[0] for payload in payloads]


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("payload.v = 100", HUNDREDS),
        ("payload.v > 100", ABOVE_HUNDRED),
        ("payload.v = 19.99", ["19.99"]),
        ("payload.v = 0.30000000000000004", ["0.30000000000000004"]),
        ("payload.v = 9007199254740993", ["9007199254740993"]),
        (f"payload.v in ({BIG}, 100)", [*HUNDREDS, BIG]),
        ("payload.v = any([1, 100])", ["1", *HUNDREDS]),
        ("payload.v between 2 and 99", ["19.99"]),
        ("payload.v + 1 = 101", HUNDREDS),
        ("greatest(payload.v, payload.w) > 100", ABOVE_HUNDRED),
        ("case when payload.v > 5 then payload.v else 0 end = 100", HUNDREDS),
        ("payload.v = payload.w", HUNDREDS),
        ("payload.v > payload.w", ABOVE_HUNDRED),
        ("payload.v = '100'", ['"100"']),
        ("payload.v != 'charged'", ['"100"', TIME]),
        ("upper(payload.v) like 'CH%'", ['"charged"']),
        ("payload.v::int = 100", [*HUNDREDS, '"100"']),
        ("payload.v::varchar = '100'", ["100", '"100"']),
        ("payload->>'v' = 'charged'", ['"charged"']),
        ("(payload->'v') = 'charged'", ['"charged"']),
        ("payload.v", ["true"]),
        ("payload.v > arrival_time", [TIME]),
        ("payload.v is null and payload.w = 100", ["null"]),
        ("payload.v.a = 1 and payload.\"a.b\" = payload['a.b']", ['{"a":1}']),
        ("payload.v[1] = 1 and payload.v[-1] = 'x' and len(payload.v) = 3", ['[1,2.0,"x"]']),
        ("list_contains(payload->>'$.v[*]', 'x')", ['[1,2.0,"x"]']),
        ("'x' in payload.v", ['[1,2.0,"x"]']),
        ("contains(payload.v, 'harg')", ['"charged"']),
        ("payload like 'plain%'", ["plain text"]),
        ("partition_key = 'key-0' or payload_size = 1", ["1", "\ufffd"]),
    ],
)
def test_expression_matches_exactly_these_values(archive, expression, expected):
    assert list_matching_values(archive, expression) == expected


def test_number_comparisons_agree_with_python(tmp_path):
    generator = random.Random(15)
    numbers = [generator.choice([-1, 1]) * generator.randrange(10 ** generator.randrange(1, 25)) for _ in range(60)]
    numbers += [number + 1 for number in numbers]
    numbers += [round(generator.uniform(-1000, 1000), generator.randrange(1, 16)) for _ in range(60)]
    builder = build_archive(tmp_path, [json.dumps({"v": number}) for number in numbers])
    operators = {"=": operator.eq, "<": operator.lt, ">=": operator.ge}

    for literal in generator.sample(numbers, 30):
        symbol, compare = generator.choice(list(operators.items()))
        payloads = list_payloads(select_source(builder, where=f"payload.v {symbol} {literal}"))

        assert [json.loads(payload)["v"] for payload in payloads] == [n for n in numbers if compare(n, literal)]


@pytest.mark.parametrize(
    "payload",
    [
        b'\xef\xbb\xbf{"id": 8841}',
        b'\r\n  {\r\n  "id": 8841\r\n}\r\n',
        b'{"name": "Jos\xe9", "id": 8841}',
        b'{"ratio": NaN, "id": 8841}',
        b'{"\\u0069d": 8841}',
        frame_number(7, b'{"id": 8841}'),
    ],
    ids=["byte order mark", "indented", "Latin-1", "NaN", "escaped name", "JSON Schema header"],
)
def test_json_as_producers_write_it_matches(tmp_path, payload):
    assert list_payloads(select_source(build_archive(tmp_path, [payload, "{}"]), where="payload.id = 8841")) == [
        payload
    ]


def test_a_string_column_equals_an_unquoted_number(tmp_path):
    builder = build_archive(tmp_path, [frame_number(41), frame_number(42), "none"])

    assert list_payloads(select_source(builder, where="schema_id = 41 or partition_key in (7, 8)")) == [
        frame_number(41)
    ]


@pytest.mark.parametrize(
    ("expression", "expected_count"),
    [
        ("shard_id = 0", 1),
        ("shard_id in ('0', '7')", 1),
        ("shard_id = 'shardId-000000000000'", 1),
        ("shard_id != 0", 0),
    ],
)
def test_a_shard_id_can_be_short_as_in_the_flag(tmp_path, expression, expected_count):
    builder = build_archive(tmp_path, ["payload"])

    assert len(list_payloads(select_source(builder, where=expression))) == expected_count


def test_warnings_explain_the_records_that_cannot_match(tmp_path):
    builder = build_archive(tmp_path, ['{"id": "8841"}', '{"id": "8842"}', '{"id": 1}', "text"])
    source = select_source(builder, where="payload.id = 8841 or payload.ID = 8841")

    assert list_payloads(source) == []
    not_json, other_type, absent = source.statistics.list_warnings()
    assert not_json.startswith("1 payload had no fields")
    assert other_type.startswith("payload.id is read as type number, but has type string in 2 records")
    assert absent.startswith("No record that was searched has payload.ID")


@pytest.mark.parametrize(
    ("expression", "message"),
    [
        ("8841", "use --grep"),
        ("payload_size", "not a condition"),
        ("payload.v =", "syntax error"),
        ('payload.v = "charged"', "strings as 'text'"),
        ("v = 1", "Write fields as payload.name"),
        ("payload.v[0] = 1", r"first element is payload.v\[1\]"),
        ("count(*) > 1", "aggregates"),
        ("true limit 1", "not a single expression"),
        ("true; select 1", "2 statements"),
        ("exists (from read_text('pyproject.toml'))", "disabled"),
        ("", "--where is empty"),
    ],
)
def test_an_invalid_expression_is_refused_before_reading(archive, expression, message):
    with pytest.raises(UsageError, match=message):
        select_source(archive, where=expression)


def test_every_expression_in_the_manual_is_valid(tmp_path):
    event = {"order": {"id": 8841}, "detail-type": "Order", "items": [{"sku": "a-1"}], "tags": ["urgent"]}
    builder = build_archive(tmp_path, [json.dumps(event | {"placed_at": "2026-01-01T00:00:00Z", "error": "Timeout"})])
    table = (
        (Path(__file__).parents[2] / "docs/search.md").read_text().partition("| Expression |")[2].partition("\n\n")[0]
    )
    expressions = re.findall(r"^\| `(.+?)` \|", table, re.MULTILINE)

    assert len(expressions) > 5
    assert [text for text in expressions if not list_payloads(select_source(builder, where=text))] == []
