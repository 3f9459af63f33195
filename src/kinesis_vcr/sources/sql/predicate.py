"""Evaluate --where expressions on batches."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
lazy import duckdb

from kinesis_vcr.runtime.errors import UsageError
from kinesis_vcr.sources.sql.rewrite import FieldRewriter, ValueType
from kinesis_vcr.sources.sql.syntax import FieldPath, Node, format_expression, get_shared_connection, parse_expression
from kinesis_vcr.sources.sql.table import JSON_TYPES_COLUMN, METADATA_SCHEMA, TableLayout


@contextmanager
def translate_sql_errors(subject: str) -> Iterator[None]:
    """Raise a UsageError that starts with `subject` for SQL that does not parse, bind or evaluate."""
    try:
        yield
    except UsageError as error:
        raise UsageError(f"{subject} is invalid: {error}.") from None
    except (duckdb.ProgrammingError, duckdb.DataError, duckdb.NotSupportedError, duckdb.PermissionException) as error:
        message = str(error).splitlines()[0].rstrip(".!")
        if "Referenced column" in message or "Referenced table" in message:
            columns = ", ".join(METADATA_SCHEMA.names)
            message += f". The columns are {columns} and payload. Write fields as payload.name, and strings as 'text'"
        raise UsageError(f"{subject} failed: {message}.") from None


def parse_condition(expression: str) -> Node:
    with translate_sql_errors(f"--where {expression!r}"):
        tree = parse_expression(expression)
        if tree["class"] == "CONSTANT" and tree["literal"]["kind"] != "BOOLEAN":
            raise UsageError("it is a constant. To search payloads for a text, use --grep")
    return tree


class SqlPredicate:
    """The conjunction of SQL expressions. Safe to share between threads."""

    def __init__(self, expressions: Sequence[str]) -> None:
        """Raise UsageError for an expression that is invalid or not boolean."""
        self._subject = " ".join(f"--where {expression!r}" for expression in expressions)
        conditions = [f"({format_expression(parse_condition(expression))})" for expression in expressions]
        with translate_sql_errors(self._subject):
            tree = parse_expression(" AND ".join(conditions))
            self.layout = TableLayout.from_tree(tree)
            rewriter = FieldRewriter(self.layout)
            condition = format_expression(rewriter.rewrite(tree, ValueType.BOOLEAN))
            self.value_types = rewriter.value_types
            scan = self.layout.format_scan("batch")
            columns = f"{condition}, {JSON_TYPES_COLUMN}" if self.layout.paths else condition
            self._query = f"SELECT {columns} FROM ({scan})"
            # In a WHERE clause, DuckDB rejects aggregates and window functions, whose value would depend on the batch.
            empty_input = self.layout.build_empty_input()
            if run_on_batch(f"{self._query} WHERE {condition}", empty_input).schema.types[0] != pa.bool_():
                raise UsageError("it is not a condition, such as payload.type = 'charged'")

    def evaluate(
        self, rows: pa.Table, texts: pa.Array | None
    ) -> tuple[NDArray[np.bool_], Counter[tuple[FieldPath, str]]]:
        """Return which rows match, and `TableLayout.count_json_types`. `texts` are the decoded payloads."""
        with translate_sql_errors(self._subject):
            result = run_on_batch(self._query, self.layout.build_input(rows, texts))
        return result[0].fill_null(False).to_numpy(), self.layout.count_json_types(result)


def run_on_batch(query: str, rows: pa.Table) -> pa.Table:
    """Return the result of `query`, which reads `rows` as the table `batch`."""
    with get_shared_connection().cursor() as cursor:
        cursor.register("batch", rows)
        return cursor.sql(query).to_arrow_table()
