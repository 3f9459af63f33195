"""Parse SQL into DuckDB's syntax tree and back, and find the payload fields that a tree names."""

import json
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

lazy import duckdb

from kinesis_vcr.runtime.errors import UsageError

type Node = dict[str, Any]

_IDENTIFIER = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")
_SUBSCRIPT_TYPES = {"ARRAY_EXTRACT", "STRUCT_EXTRACT"}
_NO_EXTENSIONS = {
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "python_enable_replacements": False,
}


@dataclass(frozen=True)
class FieldPath:
    """The object keys and array indexes that lead to a value in a payload. Indexes start at 1, as in SQL."""

    steps: tuple[str | int, ...] = ()

    def __str__(self) -> str:
        text = "payload"
        for step in self.steps:
            if isinstance(step, int):
                text += f"[{step}]"
            else:
                text += f".{step}" if _IDENTIFIER.fullmatch(step) else f".{quote_identifier(step)}"
        return text

    def to_json_path(self) -> str:
        text = "$"
        for step in self.steps:
            if isinstance(step, int):
                text += f"[{step - 1}]" if step > 0 else f"[#{step}]"
            else:
                text += '."' + step.replace("\\", "\\\\").replace('"', '\\"') + '"'
        return text


@dataclass(frozen=True)
class FieldReference:
    """One occurrence of a payload field in a syntax tree."""

    path: FieldPath
    table_name: str | None = None  # the qualifier in `r.payload.total`


def connect_duckdb(config: Mapping[str, str | int], readable_path: Path | None = None) -> Any:
    """Return an in-memory database, in the time zone UTC, that loads no extension and opens only `readable_path`."""
    connection = duckdb.connect(config={**config, **_NO_EXTENSIONS})
    connection.sql("SET GLOBAL TimeZone = 'UTC'")
    if readable_path:
        connection.sql(f"SET GLOBAL allowed_paths = [{quote_string(str(readable_path))}]")
    connection.sql("SET GLOBAL enable_external_access = false")
    connection.sql("SET GLOBAL lock_configuration = true")
    return connection


@cache
def get_shared_connection() -> Any:
    """Return the single-threaded database of this process. Each user takes a cursor of its own."""
    return connect_duckdb({"threads": 1})


def quote_identifier(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


def quote_string(text: str) -> str:
    return "'" + text.replace("'", "''") + "'"


def parse_query(sql: str) -> Node:
    """Return the tree of `sql`. Raise UsageError unless it is exactly one SELECT statement."""
    try:
        sql.encode()
    except UnicodeEncodeError:
        raise UsageError("it is not valid UTF-8") from None
    document = json.loads(_call_function("json_serialize_sql", sql))
    if document["error"]:
        is_syntax_error = document["error_type"] == "parser"
        raise UsageError(document["error_message"] if is_syntax_error else "only SELECT statements are supported")
    if len(document["statements"]) != 1:
        raise UsageError(f"it has {len(document['statements'])} statements, and exactly one is required")
    node: Node = document["statements"][0]["node"]
    return node


def parse_expression(sql: str) -> Node:
    """Return the tree of `sql`. Raise UsageError unless it is exactly one expression."""
    query = parse_query(f"SELECT 1 WHERE {sql}")
    expression: Node | None = query.get("where_clause")
    if expression is None or format_query(query | {"where_clause": None}) != "SELECT 1":
        raise UsageError("it is not a single expression")
    return expression


def format_query(query: Node) -> str:
    return _call_function("json_deserialize_sql", json.dumps({"error": False, "statements": [{"node": query}]}))


def format_expression(expression: Node) -> str:
    query = _parse_template() | {"where_clause": expression | {"alias": ""}}
    return format_query(query).removeprefix("SELECT 1 WHERE ")


@cache
def _parse_template() -> Node:
    return parse_query("SELECT 1")


def _call_function(name: str, argument: str) -> str:
    with get_shared_connection().cursor() as cursor:
        result: str = cursor.execute(f"SELECT {name}({quote_string(argument)})").fetchall()[0][0]
    return result


def parse_field_reference(node: Node) -> FieldReference | None:
    """Return the payload field that `node` names, or None if it is any other expression."""
    if node.get("class") == "COLUMN_REF":
        names = node["column_names"]
        for index, name in enumerate(names[:2]):
            if name.lower() == "payload":
                return FieldReference(FieldPath(tuple(names[index + 1 :])), names[0] if index else None)
        return None
    if node.get("class") != "OPERATOR" or node["type"] not in _SUBSCRIPT_TYPES:
        return None
    container, subscript = node["children"]
    parent = parse_field_reference(container)
    if parent is None:
        return None
    literal = subscript.get("literal", {})
    if literal.get("kind") not in {"STRING", "INTEGER"}:
        raise UsageError(f"the subscript of {parent.path} must be a literal integer or string")
    step = int(literal["text"]) if literal["kind"] == "INTEGER" else literal.get("text", "")
    if step == 0:
        raise UsageError(f"array indexes start at 1, so the first element is {parent.path}[1]")
    return FieldReference(FieldPath((*parent.path.steps, step)), parent.table_name)


def walk_expressions(tree: Any) -> Iterator[Node]:
    """Yield every expression in `tree`, parents first. A reference to a payload field is one expression."""
    if isinstance(tree, list):
        for element in tree:
            yield from walk_expressions(element)
    elif isinstance(tree, dict):
        if "class" in tree:
            yield tree
        if parse_field_reference(tree) is None:
            yield from walk_expressions(list(tree.values()))


def list_field_paths(tree: Node) -> list[FieldPath]:
    """Return the distinct payload fields that `tree` names, in order of appearance."""
    references = map(parse_field_reference, walk_expressions(tree))
    return list(dict.fromkeys(reference.path for reference in references if reference))
