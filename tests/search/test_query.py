"""`query`: SQL over the records of a window."""

import gzip
import json
from decimal import Decimal

import pytest

from kinesis_vcr.runtime.errors import UsageError, VcrError
from kinesis_vcr.search.query import Query
from kinesis_vcr.search.scan import Scan
from tests.search.sources import build_archive, parse_lines, select_source
from tests.support.archives import T0, ArchiveBuilder, list_chunk_files
from tests.support.commands import run

BIG_ID = 2**64 + 1
EVENTS = [
    {"type": "created", "order": {"id": 8841, "total": 0.1}, "mixed": 1, "tags": ["a", "b"]},
    {"type": "charged", "order": {"id": 8841, "total": 0.1}, "mixed": "1"},
    {"type": "charged", "order": {"id": 8841, "total": 0.1}, "mixed": 10},
    {"type": "charged", "order": {"id": 900, "total": 20}, "paid": True, "ratio": 1e-20},
    {"type": "created", "order": {"id": BIG_ID, "total": 3.25}},
]


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    payloads = [json.dumps(event).encode() for event in EVENTS]
    payloads[2] = gzip.compress(payloads[2])
    return build_archive(tmp_path_factory.mktemp("archive"), [*payloads, "plain \x1b[2J text"])


def run_query(builder, sql, **conditions):
    with Query(sql).run(Scan(select_source(builder, **conditions))) as result:
        return parse_lines(b"".join(result.iter_json_lines()))


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("select count(*) from records", [(6,)]),
        (
            "select payload.order.id, count(*) from records where payload.type = 'charged' "
            "group by 1 having count(*) > 1",
            [(8841, 2)],
        ),
        ("select sum(payload.order.total) from records where payload.order.id = 8841", [(Decimal("0.30"),)]),
        ("select distinct payload.order.id as id from records order by id", [(900,), (8841,), (BIG_ID,), (None,)]),
        (f"select payload.order.total * 2 from records where payload.order.id = {BIG_ID}", [(Decimal("6.50"),)]),
        (
            "select upper(payload.type) from records group by payload.type having payload.type > 'ch' order by 1",
            [("CHARGED",), ("CREATED",)],
        ),
        (
            "select count(*) from records a join records b on a.payload.order.id = b.payload.order.id "
            "where a.payload.type = 'created' and b.payload.type = 'charged'",
            [(2,)],
        ),
        ("with paid as (from records where payload.paid) select payload.order.id from paid", [(900,)]),
        ("select max(payload.order.id) from (select payload from records)", [(BIG_ID,)]),
        ("select payload.mixed from records where payload.mixed is not null", [(1,), ("1",), (10,)]),
        ("select count(payload.mixed), sum(payload.mixed), max(payload.mixed) from records", [(3, 11, 10)]),
        ("select payload.ratio from records where payload.ratio > 0", [(Decimal("1e-20"),)]),
        ("select unnest(payload.tags) from records", [("a",), ("b",)]),
        ("select payload.order, payload.absent from records limit 1", [({"id": 8841, "total": Decimal("0.1")}, None)]),
        ("select payload from records where payload like 'plain%'", [("plain \x1b[2J text",)]),
        ("select max(arrival_time), 'nan'::double from records", [("2026-03-01T12:00:00.005Z", None)]),
        (
            "select partition_key from records where payload.type = 'charged' "
            "qualify row_number() over (partition by payload.order.id order by arrival_time) = 2",
            [("key-2",)],
        ),
    ],
)
def test_query_result(archive, sql, expected):
    assert [tuple(row.values()) for row in run_query(archive, sql)] == expected


def test_star_has_the_documented_columns(archive):
    (row,) = run_query(archive, "select * from records where payload.paid")

    assert " ".join(row) == (
        "shard_id sequence_number sub_sequence_number partition_key arrival_time payload_size schema_id payload"
    )
    assert row["payload"]["order"] == EVENTS[3]["order"]


def test_filters_apply_before_the_query(archive):
    assert run_query(archive, "select count(*) as n from records", grep="charged", keys=["key-0", "key-1"]) == [
        {"n": 1}
    ]
    assert run_query(archive, "select payload.type, sum(payload.n) from records group by 1", grep="nothing") == []


def test_overlapping_chunks_count_once(tmp_path):
    builder = ArchiveBuilder(tmp_path)
    records = [("key", b"{}", T0 + n) for n in range(5)]
    builder.open_shard().write(records[:3])
    builder.open_shard().write(records)

    assert run_query(builder, "select count(*) as n from records") == [{"n": 5}]


@pytest.mark.parametrize(
    ("sql", "message"),
    [
        ("select from where", "syntax error"),
        ("select type from records", "Write fields as payload.name"),
        ("select * from orders", "orders does not exist"),
        ("copy records to 'out.csv'", "only SELECT"),
        ("select 1; select 2", "2 statements"),
        ("from read_text('pyproject.toml')", "disabled"),
    ],
)
def test_an_invalid_query_is_refused_before_reading(sql, message):
    with pytest.raises(UsageError, match=message):
        Query(sql)


def test_an_error_during_evaluation_is_a_message(archive):
    with pytest.raises(VcrError, match=r"The query failed.*Could not convert"):
        run_query(archive, "select partition_key::int from records")


def test_the_command_prints_a_table_from_workers_and_reports_a_gap(tmp_path):
    builder = ArchiveBuilder(tmp_path)
    shard = builder.open_shard()
    for n in range(4):
        shard.write([("key", json.dumps({"name": "a\x1b[2J", "n": n}).encode(), T0 + n)])
    list_chunk_files(tmp_path / "orders")[1].unlink()
    sql = "select payload.name, sum(payload.n) as total from records group by 1"

    result = run("kinesis-vcr", "query", sql, "2026-03-01", *builder.flags, "--workers", 2, status=3)

    assert result.stdout.split() == ["name", "total", "a\\x1b[2J", "5"]
