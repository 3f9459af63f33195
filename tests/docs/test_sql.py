import re

import duckdb
import pytest

from kinesis_vcr import api
from kinesis_vcr.archive.format.segment import SEGMENT_SCHEMA
from tests.support.archives import T0, ArchiveBuilder
from tests.support.docs import extract_code_blocks

RECORDS_QUERY, PAYLOAD_QUERY, KEY_QUERY, ATHENA_TABLE = extract_code_blocks("docs/sql.md", "sql")


def run_queries(directory, *queries):
    return duckdb.connect().sql("\n".join(queries).replace("s3://my-archive", str(directory))).fetchall()


@pytest.mark.parametrize("formats", [("base64", "base64"), ("base64", "parquet"), ("parquet", "parquet")])
def test_the_duckdb_view_has_each_record_of_overlapping_objects_once(tmp_path, formats):
    builder, records = ArchiveBuilder(tmp_path), [("a", b"12345", T0), ("b", [b"1", b"1"], T0), ("a", b"12345", T0)]
    builder.open_shard(0, of=2).write(records[:2], formats[0])
    builder.open_shard(0, of=2).write(records, formats[1])
    builder.open_shard(1, of=2).write(records[:1], formats[0])

    assert run_queries(tmp_path, RECORDS_QUERY) == [("a", 3, 15), ("b", 2, 2)]


def test_the_duckdb_view_leaves_out_erased_records_that_a_recorder_stored_again(tmp_path):
    builder, records = ArchiveBuilder(tmp_path), [("a", b"1", T0), ("b", b"1", T0)]
    builder.open_shard().write(records)
    api.erase(builder.archive, api.RecordFilter(keys="a"))
    builder.open_shard().write(records)

    assert run_queries(tmp_path, RECORDS_QUERY) == [("b", 1, 1)]


def test_the_duckdb_queries_read_the_payloads_of_segments(tmp_path):
    builder, charged = ArchiveBuilder(tmp_path), b'{"type": "charged", "order": {"total": 12.5}}'
    records = [("customer-42", charged, T0), ("a", charged, T0), ("a", b'{"type": "viewed"}', T0), ("a", b"\xff", T0)]
    builder.open_shard().write(records)
    api.compact(builder.archive, keep_chunks=True)

    assert run_queries(tmp_path, RECORDS_QUERY, PAYLOAD_QUERY) == [("charged", 2, 25), ("viewed", 1, None)]
    assert [row[-1] for row in run_queries(tmp_path, KEY_QUERY)] == [charged.decode()]


def test_the_athena_table_has_the_columns_and_prefixes_of_the_archive(tmp_path):
    shard = ArchiveBuilder(tmp_path).open_shard(7)
    shard.write([("a", b"", T0)])
    shard.write([("a", b"", T0)], "parquet")

    assert re.findall(r"^  (\w+) \w+,?$", ATHENA_TABLE, re.MULTILINE) == SEGMENT_SCHEMA.names
    template = re.search(r"template' = 's3://my-archive/(.*)'", ATHENA_TABLE)[1]
    prefix = template.replace("${date}", "2026-03-01").replace("${shard}", f"{7:012}")
    kinds = re.search(r"kind.values' = '(.*)'", ATHENA_TABLE)[1].split(",")
    assert {path.parent for path in tmp_path.rglob("*.parquet")} == {
        tmp_path / prefix.replace("${kind}", kind) for kind in kinds
    }
