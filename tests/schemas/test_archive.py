import base64
import json
import random
import re
from collections import Counter

import pyarrow as pa
import pytest

from kinesis_vcr.analysis.schemas.count import count_schemas
from kinesis_vcr.analysis.schemas.counter import MAX_ID_COUNT, CounterOptions
from kinesis_vcr.analysis.schemas.report_builder import SchemaOptions
from kinesis_vcr.archive.selection import select
from kinesis_vcr.model.position import Position
from kinesis_vcr.model.window import ALL_TIME
from kinesis_vcr.runtime.workers import Workers
from tests.support.archives import (
    T0,
    ArchiveBuilder,
    list_chunk_files,
    list_index_files,
    make_sequence_number,
    make_shard_id,
)
from tests.support.browser import open_page
from tests.support.cluster import Cluster
from tests.support.commands import run
from tests.support.schema_payloads import (
    GLUE_ID,
    GUID,
    NO_SCHEMA,
    frame_global_id,
    frame_glue,
    frame_guid,
    frame_number,
    get_counts,
)

HOUR = ["2026-03-01T12:00", "2026-03-01T13:00"]
MINUTE_MS = 60_000


def run_schemas(builder, *arguments, window=HOUR, **options):
    return run("kinesis-vcr", "schemas", *window, *builder.flags, *arguments, **options)


def write_hour_of_records(builder, shards=2):
    """Producers migrate from schema 1 to schema 3, and a single record has schema 2."""
    rng = random.Random(5)
    for number in range(shards):
        shard = builder.open_shard(number, of=shards)
        for minute in range(0, 60, 10):
            payloads = [frame_number(3 if rng.random() < minute / 60 else 1) for _ in range(100)] + [b"{}"]
            records = [(f"k{rng.randrange(50)}", p, T0 + minute * MINUTE_MS + n * 5000) for n, p in enumerate(payloads)]
            if minute == 20 and number == 0:
                records.append(("old-app", frame_number(2), T0 + 29 * MINUTE_MS))
            shard.write(records)
        shard.writer.write_watermark(T0 + 60 * MINUTE_MS)
    return builder


def write_legacy_chunk(directory, payloads):
    chunk = directory / "orders" / "2026-03-01" / "100-200"
    chunk.parent.mkdir(parents=True, exist_ok=True)
    chunk.write_bytes(b"".join(base64.b64encode(payload) + b"\n" for payload in payloads))


def test_shares_are_of_the_records_that_have_a_schema(tmp_path):
    builder = ArchiveBuilder(tmp_path)
    payloads = [frame_number(3)] * 70 + [frame_number(1)] * 229 + [b"{}"] * 700
    builder.open_shard().write([("\x1b[2Jold", frame_number(2), T0), *(("key", p, T0 + 1500) for p in payloads)])

    output = run_schemas(builder).stdout

    assert output.splitlines()[:5] == [
        "Total records: 1000",
        "With no schema: 700",
        "Schema ID 1 => 76%",
        "Schema ID 3 => 23%",
        "Schema ID 2 => <1%",
    ]
    assert output.splitlines()[9].split() == ["2", "confluent", "1", *["2026-03-01T12:00:00Z"] * 2, "\\x1b[2Jold"]


@pytest.mark.parametrize("legacy", [False, True])
def test_every_header_form_is_known_and_nothing_else_is_one(tmp_path, legacy):
    forms = [
        frame_number(0, b""),
        frame_number(2**32 - 1),
        frame_guid(body=b""),
        frame_glue(body=b""),
        frame_glue(compression=5),
        frame_global_id(41),
    ]
    builder = ArchiveBuilder(tmp_path)
    if legacy:
        write_legacy_chunk(tmp_path, forms + NO_SCHEMA)
    else:
        builder.open_shard().write([("key", forms + NO_SCHEMA, T0)])

    result = run_schemas(builder, "--json").json()

    assert (result["total"], result["no_schema"]) == (6 + len(NO_SCHEMA), len(NO_SCHEMA))
    assert [(schema["format"], schema["id"], schema["records"]) for schema in result["schemas"]] == [
        ("glue", GLUE_ID, 2),
        ("confluent", "0", 1),
        ("apicurio", "41", 1),
        ("confluent", "4294967295", 1),
        ("confluent", GUID, 1),
    ]
    assert {schema["last_seen"] for schema in result["schemas"]} == {None if legacy else "2026-03-01T12:00:00Z"}


def test_each_record_of_the_window_is_counted_once_from_the_indexes(tmp_path):
    builder = ArchiveBuilder(tmp_path)
    records = [
        (f"k{n}", frame_number(n + 10), T0 + offset_ms)
        for n, offset_ms in enumerate([-1, 0, 5, 60 * MINUTE_MS - 1, 60 * MINUTE_MS])
    ]
    builder.open_shard().write(records[:3])
    builder.open_shard(checkpoint=Position(make_sequence_number(0, 1)), count=1).write(records[1:])
    for chunk in list_chunk_files(tmp_path / "orders"):
        chunk.write_bytes(b"!" * chunk.stat().st_size)

    assert get_counts(run_schemas(builder, "--json").json()) == {"11": 1, "12": 1, "13": 1}


def test_global_ids_are_recovered_from_an_index_with_truncated_headers(tmp_path):
    builder = ArchiveBuilder(tmp_path)
    shard = builder.open_shard()
    rows = shard.build_rows([("key", payload, T0) for payload in (frame_global_id(41), frame_number(7))])
    truncated = pa.array([header[:5] for header in rows["schema_header"].to_pylist()])  # as release 2.0.0 wrote them
    shard.write_rows(rows.set_column(rows.schema.get_field_index("schema_header"), "schema_header", truncated))

    schemas = count_schemas(select(builder.archive, ALL_TIME)).values.schemas

    assert {(schema.format, schema.id) for schema in schemas} == {("apicurio", "41"), ("confluent", "7")}


def test_example_keys_are_the_latest_even_when_each_is_in_its_own_chunk(tmp_path):
    builder = ArchiveBuilder(tmp_path)
    shard = builder.open_shard()
    for number in range(5):
        shard.write([(f"old-{number}", frame_number(2), T0 + number), (None, frame_number(1), T0 + number)])

    schemas = run_schemas(builder, "--json").json()["schemas"]

    assert [schema["example_keys"] for schema in schemas] == [[], ["old-4", "old-3", "old-2"]]


def test_store_maps_each_id_to_its_positions(tmp_path):
    builder = ArchiveBuilder(tmp_path)
    write_legacy_chunk(tmp_path, [b"{}", frame_number(7)])
    parts = [frame_glue(compression=5), frame_glue(), frame_glue(compression=5)]
    builder.open_shard(1, of=2).write([("a", frame_number(7), T0), ("b", b"", T0), ("c", parts, T0)])

    run_schemas(builder, "--store", "--path", tmp_path / "positions.json")

    def make_position(count, sub):
        return {
            "shard_id": make_shard_id(1),
            "sequence_number": make_sequence_number(1, count),
            "sub_sequence_number": sub,
        }

    assert json.loads((tmp_path / "positions.json").read_text()) == {
        "7": [{"chunk": "orders/2026-03-01/100-200", "line": 2}, make_position(1, 0)],
        GLUE_ID: [make_position(3, 0), make_position(3, 1), make_position(3, 2)],
    }


def test_an_empty_window_reports_the_archive_extent(tmp_path):
    builder = write_hour_of_records(ArchiveBuilder(tmp_path))

    result = run_schemas(builder, "--chart", "--path", "p.json", window=["2026-01-01"], cwd=tmp_path)

    assert "Total records: 0" in result.stdout
    assert "covers 2026-03-01T12:00:00Z through" in result.stdout
    assert json.loads((tmp_path / "p.json").read_text()) == {}
    assert "0 schemas in 0 records" in (tmp_path / "pie.html").read_text()


def test_the_cap_is_reported_and_the_listed_counts_are_exact(tmp_path):
    builder = ArchiveBuilder(tmp_path)
    shard, evicted_payload = builder.open_shard(), frame_number(2**32 - 2)
    shard.write([("key", [evicted_payload, *map(frame_number, range(1, 2 * MAX_ID_COUNT + 6))], T0)])
    shard.write([("key", [evicted_payload] * 9, T0)])

    result = run_schemas(builder, "--json").json()

    assert len(result["schemas"]) == MAX_ID_COUNT
    assert get_counts(result)["4294967294"] == 10
    assert (result["capped"], result["unlisted"]) == (True, MAX_ID_COUNT + 6)
    assert "cap of 10,000 distinct schema IDs was reached" in result["caveats"][-1]


@pytest.mark.parametrize("seed", range(3))
def test_the_split_changes_nothing_even_past_the_cap(tmp_path, seed, monkeypatch):
    rng, builder, expected_counts = random.Random(seed), ArchiveBuilder(tmp_path), Counter()
    for shard in [builder.open_shard(number, of=3) for number in range(3)] * 3:
        ids = [int(rng.paretovariate(0.4)) % 1000 + 1 for _ in range(60)]
        shard.write([(f"k{rng.randrange(9)}", frame_number(schema_id), T0 + rng.randrange(5000)) for schema_id in ids])
        expected_counts.update(map(str, ids))
    monkeypatch.setattr(Workers, "map", lambda _self, call, parts: map(call, parts))

    monkeypatch.setattr(SchemaOptions, "counter_options", CounterOptions(max_id_count=12))

    tables = [count_schemas(select(builder.archive, ALL_TIME), workers=Workers(count)).values for count in (1, 2, 7)]

    assert tables[0] == tables[1] == tables[2]
    assert {schema.id: schema.record_count for schema in tables[0].schemas}.items() < expected_counts.items()


def collect_outputs(builder, directory, *arguments):
    directory.mkdir()
    output = run_schemas(builder, "--json", "--chart", "--path", "p.json", *arguments, cwd=directory).json()
    return output, (directory / "p.json").read_text(), (directory / "pie.html").read_text()


def test_local_workers_and_a_cluster_give_the_same_result(tmp_path, aws, make_bucket):
    """The archive is on S3 and the files have relative paths, so a worker cannot depend on the caller's disk."""
    builder = write_hour_of_records(ArchiveBuilder(f"s3://{make_bucket()}/archive"), shards=3)

    expected = collect_outputs(builder, tmp_path / "expected", "--workers", 1)

    assert expected[0]["total"] == 3 * 606 + 1
    assert {schema_id: len(positions) for schema_id, positions in json.loads(expected[1]).items()} == get_counts(
        expected[0]
    )
    assert collect_outputs(builder, tmp_path / "local", "--workers", 2) == expected
    with Cluster() as cluster:
        assert collect_outputs(builder, tmp_path / "cluster", "--scheduler", cluster.address) == expected


def test_fail_if_seen_exits_3_for_a_schema_in_use_and_0_for_one_that_is_not(tmp_path):
    builder = write_hour_of_records(ArchiveBuilder(tmp_path))

    seen = run_schemas(builder, "--fail-if-seen", "9, 02", status=3)

    assert "Schema ID 2 was seen in 1 record, last at 2026-03-01T12:29:00Z" in seen.stderr
    assert "Schema ID 2 => <1%" in seen.stdout
    assert run_schemas(builder, "--fail-if-seen", 9, "--fail-if-seen", f"10={GUID}", "--json").json()["unused"]


@pytest.mark.parametrize(
    ("damage_archive", "window", "reason"),
    [
        (lambda stream: list_chunk_files(stream)[2].unlink(), HOUR, "1 gap"),
        (lambda stream: list_index_files(stream)[2].write_bytes(b"damaged"), HOUR, "1 gap"),
        (lambda stream: None, [HOUR[0], "2026-03-01T14:00"], "complete only through 2026-03-01T13:00:00Z"),
        (lambda stream: None, ["2026-02-01"], "recording began only at 2026-03-01T11:59:00Z"),
    ],
    ids=["gap", "damage", "recorder stopped", "before recording"],
)
def test_a_schema_is_not_called_unused_when_records_may_be_missing(tmp_path, damage_archive, window, reason):
    builder = write_hour_of_records(ArchiveBuilder(tmp_path))
    damage_archive(tmp_path / "orders")

    result = run_schemas(builder, "--fail-if-seen", 9, window=window, status=3)

    assert re.search(f"cannot be called unused: .*{reason}", result.stderr)


def test_a_mistyped_archive_is_a_failure_and_not_an_unused_schema(tmp_path):
    assert "holds no records" in run_schemas(ArchiveBuilder(tmp_path / "typo"), "--fail-if-seen", 9, status=1).stderr


def test_a_damaged_index_leaves_a_partial_result_and_a_failure(tmp_path):
    builder = write_hour_of_records(ArchiveBuilder(tmp_path))
    list_index_files(tmp_path / "orders")[0].write_bytes(b"damaged")

    result = run_schemas(builder, "--json", status=1).json()

    assert (result["total"], result["partial"]) == (11 * 101 + 1, True)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--fail-if-seen", "orders-value"], "is not a schema ID"),
        (["--store", "--path", "missing/p.json"], "does not exist"),
        (["--path", "same", "--out", "./same"], "the same file"),
        (["--registry", "user:secret@127.0.0.1:1"], "--registry takes a URL"),
    ],
)
def test_a_bad_option_is_refused_before_anything_is_read(tmp_path, arguments, message):
    result = run_schemas(ArchiveBuilder(tmp_path), *arguments, cwd=tmp_path, status=2)

    assert message in result.stderr
    assert "secret" not in result.stderr
    assert not result.stdout


def test_the_chart_shows_the_pie_and_a_rare_schema_in_a_browser(tmp_path):
    builder = ArchiveBuilder(tmp_path)
    shard, key = builder.open_shard(), "</script><img src=x onerror=alert(1)>"
    shard.write([("a", frame_number(1), T0)] * 3000 + [(key, frame_number(2), T0)])
    shard.write([("a", frame_number(3), T0 + 9000)] * 1000)

    run_schemas(builder, "--chart", cwd=tmp_path)

    with open_page(tmp_path / "pie.html") as page:
        assert page.locator("#pie path").count() == 3
        assert page.locator("#pie text").all_text_contents() == ["75%", "25%"]
        assert key in page.inner_text("tbody tr:last-child")
        assert page.locator("#timeline path.colour-2").bounding_box()["height"] >= 1
        page.locator(".step").first.hover()
        assert page.inner_text("#tooltip") == "2026-03-01 12:00:00\nSchema ID 1: 100% (3,000)\nSchema ID 2: <1% (1)"
        page.locator(".step").last.hover()
        assert page.inner_text("#tooltip") == "2026-03-01 12:00:09\nSchema ID 3: 100% (1,000)"
