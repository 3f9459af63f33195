"""The work of `query`: run SQL over the records of a scan.

The columns and payload fields that the statement names are first copied to a temporary Parquet file. That bounds
memory, lets the statement read `records` more than once, and shows the JSON type of each field before it is bound.
"""

import json
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
lazy import duckdb
lazy import pyarrow.parquet as pq

from kinesis_vcr.model.batch import Batch
from kinesis_vcr.model.findings import DamageHandler, Finding
from kinesis_vcr.payloads.decoding import decode_utf8
from kinesis_vcr.payloads.registries import Registries
from kinesis_vcr.runtime.errors import VcrError
from kinesis_vcr.search.json_lines import concatenate_lines, escape_json, format_json_values
from kinesis_vcr.search.scan import Scan
from kinesis_vcr.sources.filtered import FilteredSource, map_groups
from kinesis_vcr.sources.matching import decode_rows, get_matcher, report_undecodable, select_payload_rows
from kinesis_vcr.sources.search_statistics import SearchStatistics
from kinesis_vcr.sources.sql.predicate import run_on_batch, translate_sql_errors
from kinesis_vcr.sources.sql.rewrite import FieldRewriter
from kinesis_vcr.sources.sql.syntax import (
    FieldPath,
    Node,
    connect_duckdb,
    format_query,
    parse_query,
    quote_identifier,
    quote_string,
)
from kinesis_vcr.sources.sql.table import JSON_TYPES_COLUMN, TEXT_MEMBER, TableLayout, add_shard_ids

_SUBJECT = "The query"
_MEMORY_LIMIT = "1GB"  # DuckDB spills larger sorts, joins and aggregations to the temporary directory
_ROW_GROUP_BYTES = 8 * 1024 * 1024
_RESULT_BATCH_ROWS = 2048
_MAX_BIGINT_DIGITS = 18
_MAX_DECIMAL_DIGITS = 38
_MAX_DECIMAL_SCALE = 9  # more digits than this come from binary floating point, and not from money


class Query:
    """A SELECT statement over the table `records`. The constructor raises UsageError if it cannot be valid."""

    def __init__(self, sql: str) -> None:
        with translate_sql_errors(_SUBJECT):
            self._tree = parse_query(sql)
            self._layout = TableLayout.from_tree(self._tree)
            empty_input = self._layout.build_empty_input()
            self._empty_rows = _drop_json_types(run_on_batch(self._layout.format_scan("batch"), empty_input))
            self._check_names()

    @contextmanager
    def run(self, scan: Scan) -> Iterator[QueryResult]:
        """Read the records of `scan`, and yield the result, which is valid until the block ends."""
        with TemporaryDirectory(prefix="kinesis-vcr-query-") as directory:
            path = Path(directory, "records.parquet")
            _write_parquet(path, self._empty_rows.schema, self._read_rows(scan))
            config = {"memory_limit": _MEMORY_LIMIT, "temp_directory": str(Path(directory, "spill"))}
            with connect_duckdb(config, readable_path=path) as connection, translate_sql_errors(_SUBJECT):
                table = f"read_parquet({quote_string(str(path))})"
                statistics = scan.statistics
                sql_types = {
                    field_path: sql_type
                    for field_path in self._layout.paths
                    if (
                        sql_type := self._infer_sql_type(
                            connection, table, field_path, statistics.get_json_types(field_path)
                        )
                    )
                }
                rewriter = FieldRewriter(self._layout, sql_types)
                connection.sql(self._format_view(table, sql_types))
                relation = connection.sql(format_query(rewriter.rewrite(self._tree)))
                statistics.add_value_types(rewriter.value_types)
                try:
                    yield QueryResult(relation)
                except (duckdb.OutOfMemoryException, duckdb.IOException) as error:
                    raise VcrError(f"The query failed: {str(error).splitlines()[0]}") from None

    def _check_names(self) -> None:
        """Raise for an unknown table, column or function. Other errors can depend on the types of the fields."""
        with connect_duckdb({"threads": 1}) as connection:
            connection.register("empty_rows", self._empty_rows)
            connection.sql(self._format_view("empty_rows", {}))
            try:
                connection.sql(format_query(FieldRewriter(self._layout).rewrite(self._tree)))
            except duckdb.BinderException as error:
                if "Referenced" in str(error) or not self._layout.paths:
                    raise

    def _read_rows(self, scan: Scan) -> Iterator[pa.Table]:
        read = partial(_read_rows, self._layout)
        limit = _get_row_limit(self._tree)
        if limit is None:
            decodes_payloads = self._layout.needs_payloads or get_matcher(scan.source.record_filter).needs_payloads
            yield from scan.read_on_workers(read, decodes_payloads=decodes_payloads)
            return
        for rows in scan.read_in_process(read):
            yield rows
            limit -= len(rows)
            if limit <= 0:
                return

    def _infer_sql_type(self, connection: Any, table: str, path: FieldPath, json_types: Iterable[str]) -> str | None:
        """Return a SQL type that holds every value of the field at `path` exactly, or None if only JSON does."""
        match list(json_types):
            case ["string"]:
                return "VARCHAR"
            case ["boolean"]:
                return "BOOLEAN"
            case ["number"]:
                value = f"payload.{self._layout.get_member_name(path)}"
                digit_counts = (f"max(length(split_part({value}, '.', {part})))" for part in (1, 2))
                sql = f"SELECT {', '.join(digit_counts)}, bool_or(regexp_matches({value}, '[a-zA-Z]')) FROM {table}"
                return _choose_number_type(*connection.sql(sql).fetchall()[0])
        return None

    def _format_view(self, table: str, sql_types: dict[FieldPath, str]) -> str:
        columns = [*self._layout.metadata_columns] or ["payload_size"]
        members = [f"{TEXT_MEMBER} := payload.{TEXT_MEMBER}"] if self._layout.has_text else []
        for path in self._layout.paths:
            name = self._layout.get_member_name(path)
            value = f"payload.{name} ->> '$'" if sql_types.get(path) == "VARCHAR" else f"payload.{name}"
            members.append(f"{name} := ({value})::{sql_types.get(path, 'JSON')}")
        if members:
            columns.append(f"struct_pack({', '.join(members)}) AS payload")
        return f"CREATE TEMPORARY VIEW records AS SELECT {', '.join(columns)} FROM {table}"


class QueryResult:
    """The rows of a query. Each method runs the statement again."""

    def __init__(self, relation: Any) -> None:
        self.column_names: list[str] = relation.columns
        self._relation = relation
        self._types = [str(sql_type) for sql_type in relation.types]

    def list_numeric_columns(self) -> list[str]:
        schema = self._relation.limit(0).to_arrow_table().schema
        checks = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal
        return [field.name for field in schema if any(check(field.type) for check in checks)]

    def to_table(self) -> pa.Table:
        """Return all rows. A whole payload is its decoded text."""
        values = [self._format_value(index) for index in range(len(self._types))]
        return self._relation.project(", ".join(values)).to_arrow_table().rename_columns(self.column_names)

    def iter_text_rows(self) -> Iterator[list[tuple[str, ...]]]:
        """Yield lists of rows, with each value as text."""
        values = [f"coalesce({self._format_printable(index)}::VARCHAR, 'NULL')" for index in range(len(self._types))]
        for batch in self._read_batches(values):
            yield list(zip(*(column.to_pylist() for column in batch.columns), strict=True))

    def iter_json_lines(self) -> Iterator[memoryview]:
        """Yield a JSON object for each row, in pieces of whole lines."""
        values = [self._format_json(index) for index in range(len(self._types))]
        for batch in self._read_batches(values):
            parts = []
            for index, (name, column) in enumerate(zip(self.column_names, batch.columns, strict=True)):
                if TEXT_MEMBER in self._types[index]:
                    column = format_json_values(column.fill_null("null"))[0]
                parts += ["," if index else "{", f"{json.dumps(name)}:", escape_json(column.fill_null("null"))]
            yield concatenate_lines(pc.binary_join_element_wise(*parts, "}\n", ""))

    def _read_batches(self, values: list[str]) -> Iterator[pa.RecordBatch]:
        aliased = [f"{value} AS {quote_identifier(str(index))}" for index, value in enumerate(values)]
        try:
            yield from filter(len, self._relation.project(", ".join(aliased)).to_arrow_reader(_RESULT_BATCH_ROWS))
        except OSError as error:  # Arrow's stream interface has no other type for the errors of DuckDB
            raise VcrError(f"The query failed: {str(error).splitlines()[0]}") from None

    def _format_value(self, index: int) -> str:
        column = f"#{index + 1}"
        return f"({column}).{TEXT_MEMBER}" if TEXT_MEMBER in self._types[index] else column

    def _format_printable(self, index: int) -> str:
        value = self._format_value(index)
        if self._types[index] == "TIMESTAMP WITH TIME ZONE":
            return f"strftime({value}, '%Y-%m-%dT%H:%M:%S.%gZ')"
        return value

    def _format_json(self, index: int) -> str:
        value, sql_type = self._format_printable(index), self._types[index]
        if TEXT_MEMBER in sql_type:
            return value
        if sql_type in {"FLOAT", "DOUBLE"}:
            return f"CASE WHEN isfinite({value}) THEN {value}::VARCHAR END"
        if sql_type.startswith("DECIMAL") and sql_type.endswith(")"):
            return f"{value}::VARCHAR"
        return f"to_json({value})::VARCHAR"


def _read_rows(
    layout: TableLayout, source: FilteredSource, on_damage: DamageHandler, statistics: SearchStatistics
) -> Iterator[pa.Table]:
    """Yield the rows for the temporary file."""
    batches = source.read_batches(sorted(layout.batch_columns), on_damage=on_damage)
    extract = partial(_extract_rows, layout, source.record_filter.registries)
    for tables, group_statistics, findings in map_groups(extract, batches, source.source):
        statistics.merge(group_statistics)
        for finding in findings:
            report_undecodable(finding, on_damage)
        yield from tables


def _extract_rows(
    layout: TableLayout, registries: Registries, group: list[Batch]
) -> tuple[list[pa.Table], SearchStatistics, list[Finding]]:
    statistics = SearchStatistics()
    findings: list[Finding] = []
    if layout.needs_positions:
        statistics.legacy_record_count = sum(len(batch.rows) for batch in group if batch.shard_id is None)
    if not layout.needs_payloads:
        columns = layout.metadata_columns or ["payload_size"]
        return [layout.build_input(add_shard_ids(batch), None).select(columns) for batch in group], statistics, findings
    tables = []
    group_rows = pa.concat_tables(map(select_payload_rows, group))
    for rows, content in decode_rows(group_rows, registries, statistics.undecodable_counts, findings.append):
        extracted = run_on_batch(layout.format_scan("batch"), layout.build_input(rows, decode_utf8(content)[0]))
        statistics.json_type_counts.update(layout.count_json_types(extracted))
        tables.append(_drop_json_types(extracted))
    return tables, statistics, findings


def _drop_json_types(rows: pa.Table) -> pa.Table:
    return rows.select([name for name in rows.column_names if name != JSON_TYPES_COLUMN])


def _write_parquet(path: Path, schema: pa.Schema, tables: Iterable[pa.Table]) -> None:
    pending: list[pa.Table] = []
    pending_bytes = 0
    with (
        _translate_os_errors(path),
        pq.ParquetWriter(path, schema, use_dictionary=False, write_statistics=False) as writer,
    ):
        for rows in tables:
            pending.append(rows.cast(schema))
            pending_bytes += rows.nbytes
            if pending_bytes >= _ROW_GROUP_BYTES:
                writer.write_table(pa.concat_tables(pending))
                pending, pending_bytes = [], 0
        if pending:
            writer.write_table(pa.concat_tables(pending))


@contextmanager
def _translate_os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise VcrError(f"Cannot write {path}: {error}. Set TMPDIR to a directory with more space.") from error


def _choose_number_type(integer_digits: int, fraction_digits: int, has_exponent: bool) -> str:
    if has_exponent or fraction_digits > _MAX_DECIMAL_SCALE:
        return "DOUBLE"
    if integer_digits + fraction_digits > _MAX_DECIMAL_DIGITS:
        return "DOUBLE" if fraction_digits else "BIGNUM"
    if fraction_digits:
        return f"DECIMAL({_MAX_DECIMAL_DIGITS}, {fraction_digits})"
    return "BIGINT" if integer_digits <= _MAX_BIGINT_DIGITS else "HUGEINT"


def _get_row_limit(query: Node) -> int | None:
    """Return N if `query` is `SELECT columns FROM records LIMIT N`, which needs only the first N records."""
    modifiers = query.get("modifiers") or []
    if query["type"] != "SELECT_NODE" or len(modifiers) != 1 or modifiers[0]["type"] != "LIMIT_MODIFIER":
        return None
    select_list, limit = query["select_list"], modifiers[0].get("limit") or {}
    if limit.get("class") != "CONSTANT" or any(item["class"] not in {"STAR", "COLUMN_REF"} for item in select_list):
        return None
    plain_query = parse_query(f"SELECT 1 FROM records LIMIT {limit['literal'].get('text')}")
    is_plain = format_query(query | {"select_list": plain_query["select_list"]}) == format_query(plain_query)
    return int(limit["literal"]["text"]) if is_plain and limit["literal"]["kind"] == "INTEGER" else None
