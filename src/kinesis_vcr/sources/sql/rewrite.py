"""Give each payload field in a statement the SQL type that its context needs.

A JSON field has no static type. In `payload.total > 100` it is read as a number, and in `lower(payload.name)` as a
string. A value of another type becomes NULL, so it does not match and is no error. A cast converts between types.

DuckDB's VARIANT has the same syntax but not these semantics: there 19.99 differs from the literal 19.99, 100.0 differs
from 100, and every string is greater than every number.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from enum import StrEnum
from typing import Any

lazy import duckdb

from kinesis_vcr.model.shard_graph import normalize_shard_id
from kinesis_vcr.sources.sql.syntax import (
    FieldPath,
    FieldReference,
    Node,
    format_expression,
    get_shared_connection,
    list_field_paths,
    parse_expression,
    parse_field_reference,
    quote_identifier,
    quote_string,
)
from kinesis_vcr.sources.sql.table import METADATA_SCHEMA, ROOT_PATH, TableLayout


class ValueType(StrEnum):
    """A way to read a JSON value."""

    STRING = "string"
    NUMBER = "number"
    INTEGER = "integer"  # a number, for a function that takes no fraction
    BIG_INTEGER = "big integer"  # a number, for comparison with a literal that a double cannot hold
    BOOLEAN = "boolean"
    TIMESTAMP = "timestamp"
    ARRAY = "array"
    TEXT = "text"  # a string without its quotes, and any other value as JSON text
    JSON = "JSON"


# Each takes a JSON expression.
_CONVERSIONS = {
    ValueType.STRING: "CASE WHEN starts_with({0}, '\"') THEN ({0} ->> '$') END",
    ValueType.NUMBER: "TRY_CAST({0}::VARCHAR AS DOUBLE)",
    ValueType.INTEGER: "TRY_CAST({0}::VARCHAR AS BIGINT)",
    ValueType.BIG_INTEGER: (
        "coalesce(TRY_CAST({0}::VARCHAR AS BIGNUM), TRY_CAST(TRY_CAST({0}::VARCHAR AS DOUBLE) AS BIGNUM))"
    ),
    ValueType.BOOLEAN: "CASE {0}::VARCHAR WHEN 'true' THEN true WHEN 'false' THEN false END",
    ValueType.TIMESTAMP: "TRY_CAST(({0} ->> '$') AS TIMESTAMPTZ)",
    ValueType.ARRAY: "CASE WHEN starts_with({0}, '[') THEN json_extract({0}, '$[*]') END",
    ValueType.TEXT: "({0} ->> '$')",
    ValueType.JSON: "{0}",
}
# The JSON type that each conversion accepts. The others accept any.
ACCEPTED_JSON_TYPES = {
    ValueType.STRING: "string",
    ValueType.NUMBER: "number",
    ValueType.INTEGER: "number",
    ValueType.BIG_INTEGER: "number",
    ValueType.BOOLEAN: "boolean",
    ValueType.TIMESTAMP: "string",
    ValueType.ARRAY: "array",
}
_SQL_TYPE_PATTERNS = {
    ValueType.STRING: "VARCHAR|UUID",
    ValueType.NUMBER: r"U?(TINY|SMALL|BIG|HUGE)INT|U?INTEGER|BIGNUM|FLOAT|DOUBLE|DECIMAL\([\d, ]+\)",
    ValueType.BOOLEAN: "BOOLEAN",
    ValueType.TIMESTAMP: r"DATE|TIMESTAMP[\w ]*",
}
_ARGUMENT_TYPES = (ValueType.STRING, ValueType.NUMBER, ValueType.INTEGER, ValueType.BOOLEAN, ValueType.TIMESTAMP)
_MAX_EXACT_DOUBLE_DIGITS = 15

_CONDITION_KEYS = {"where_clause", "having", "qualify", "condition", "filter", "when_expr"}
_EQUALITY_TYPES = {"COMPARE_EQUAL", "COMPARE_NOTEQUAL", "COMPARE_IN", "COMPARE_NOT_IN"}
_ORDERING_TYPES = {
    "COMPARE_LESSTHAN",
    "COMPARE_GREATERTHAN",
    "COMPARE_LESSTHANOREQUALTO",
    "COMPARE_GREATERTHANOREQUALTO",
}
_NESTED_TYPE_NAMES = {"JSON", "LIST", "ARRAY", "STRUCT", "MAP", "VARIANT"}
_SELECTING_FUNCTIONS = {"greatest", "least", "nullif", "ifnull"}  # they return one of their arguments
_CONCATENATING_FUNCTIONS = {"||", "concat", "concat_ws", "format", "string_agg"}
_MEMBERSHIP_FUNCTIONS = {"contains", "list_contains", "list_has", "array_contains", "array_has"}
_LENGTH_FUNCTIONS = {"len", "length"}


class FieldRewriter:
    """Rewrites a tree to read the table of `layout`, and records in `value_types` how each field is read.

    `sql_types` has the SQL type of each member of `payload` that is not JSON.
    """

    def __init__(self, layout: TableLayout, sql_types: Mapping[FieldPath, str] | None = None) -> None:
        self._layout = layout
        self._sql_types = sql_types or {}
        self.value_types: defaultdict[FieldPath, set[ValueType]] = defaultdict(set)

    def rewrite(self, tree: Any, expected: ValueType | None = None) -> Any:
        """Return a rewritten copy of `tree`. `expected` is the type that its context needs, if that is known."""
        if isinstance(tree, list):
            return [self.rewrite(element, expected) for element in tree]
        if not isinstance(tree, dict):
            return tree
        if "class" not in tree:
            return self._rewrite_children(tree)
        if reference := parse_field_reference(tree):
            rewritten = parse_expression(self._format_field(reference, expected))
        else:
            rewritten = self._rewrite_expression(tree, expected)
        return rewritten | {"alias": tree.get("alias", "")}

    def _rewrite_children(self, node: Node, **rewritten: Any) -> Node:
        """Return `node` with the keys in `rewritten` replaced, and its other children rewritten."""
        for key, child in node.items():
            if key == "select_list":
                rewritten[key] = [self._rewrite_select_item(item) for item in child]
            elif key not in rewritten:
                rewritten[key] = self.rewrite(child, ValueType.BOOLEAN if key in _CONDITION_KEYS else None)
        return rewritten

    def _rewrite_select_item(self, item: Node) -> Node:
        """Rewrite `item` and keep its column name. A bare `payload` stays a struct, for outer queries to read."""
        reference = parse_field_reference(item)
        if item.get("alias") or item["class"] == "STAR" or not list_field_paths(item):
            rewritten: Node = self.rewrite(item)
            return rewritten
        if reference and reference.path == ROOT_PATH:
            return item
        last_step = reference.path.steps[-1] if reference else None
        name = last_step if isinstance(last_step, str) else format_expression(item)
        return self._rewrite_select_item(item | {"alias": name or str(reference)})

    def _rewrite_expression(self, node: Node, expected: ValueType | None) -> Node:
        match node["class"], node["type"]:
            case "COMPARISON", _:
                return self._rewrite_comparison(node)
            case "BETWEEN", _:
                value, lower, upper = self._rewrite_peers([node["input"], node["lower"], node["upper"]])
                return node | {"input": value, "lower": lower, "upper": upper}
            case "OPERATOR", "COMPARE_IN" | "COMPARE_NOT_IN":
                return node | {"children": self._rewrite_peers(self._quote_integers(node["children"]))}
            case "OPERATOR", "OPERATOR_COALESCE":
                return node | {"children": self._rewrite_peers(node["children"], expected)}
            case ("CONJUNCTION", _) | ("OPERATOR", "OPERATOR_NOT"):
                return node | {"children": self.rewrite(node["children"], ValueType.BOOLEAN)}
            case "CASE", _:
                return self._rewrite_case(node, expected)
            case "CAST", _ if list_field_paths(node):
                is_nested = node["type_expr"]["type_name"].upper() in _NESTED_TYPE_NAMES
                child = self.rewrite(node["child"], ValueType.JSON if is_nested else ValueType.TEXT)
                return node | {"child": child, "try_cast": True}
            case "SUBQUERY", _ if node.get("child"):  # IN, ANY or ALL
                element = node | {"subquery_type": "SCALAR", "child": None}
                value_type = _classify_sql_type(self._get_sql_type(self._copy().rewrite(element)))
                return self._rewrite_children(node, child=self.rewrite(node["child"], value_type))
            case "LAMBDA", _:  # also the JSON operator ->
                return self._rewrite_children(node, lhs=self.rewrite(node["lhs"], ValueType.JSON))
            case "FUNCTION" | "WINDOW", _ if node.get("arguments"):
                return self._rewrite_function(node, expected)
        return self._rewrite_children(node)

    def _rewrite_comparison(self, node: Node) -> Node:
        operands = [node["left"], node["right"]]
        if node["type"] in _EQUALITY_TYPES:
            operands = self._quote_integers(operands)
        left, right = self._rewrite_peers(operands)
        if not list_field_paths(node) or {self._get_sql_type(left), self._get_sql_type(right)} != {"JSON"}:
            return node | {"left": left, "right": right}
        # Neither side has a static type, so they compare if their JSON types agree.
        left_sql, right_sql = format_expression(left), format_expression(right)
        keys = {"left": _build_comparison_key(left_sql), "right": _build_comparison_key(right_sql)}
        if node["type"] not in _ORDERING_TYPES:
            return node | keys
        same_type = f"{_format_type_rank(left_sql)} = {_format_type_rank(right_sql)}"
        return parse_expression(f"CASE WHEN {same_type} THEN {format_expression(node | keys)} END")

    def _rewrite_case(self, node: Node, expected: ValueType | None) -> Node:
        checks = node["case_checks"]
        *results, default = self._rewrite_peers(
            [*(check["then_expr"] for check in checks), node["else_expr"]], expected
        )
        rewritten_checks = [
            self._rewrite_children(check, then_expr=result) for check, result in zip(checks, results, strict=True)
        ]
        return node | {"case_checks": rewritten_checks, "else_expr": default}

    def _rewrite_peers(self, peers: list[Node], expected: ValueType | None = None) -> list[Node]:
        """Rewrite expressions that need one common type: that of the first which is not a payload field."""
        if not any(map(list_field_paths, peers)):
            return [self.rewrite(peer) for peer in peers]
        fields_last = sorted(peers, key=lambda peer: parse_field_reference(peer) is not None)
        sql_types = (self._get_sql_type(self._copy().rewrite(peer)) for peer in fields_last)
        value_type = next(filter(None, map(_classify_sql_type, sql_types)), expected)
        if value_type == ValueType.NUMBER and any(map(_is_big_integer, peers)):
            value_type = ValueType.BIG_INTEGER
        rewritten = [self._convert_json(self.rewrite(peer, value_type), value_type) for peer in peers]
        if value_type == ValueType.NUMBER and "DOUBLE" in map(self._get_sql_type, rewritten):
            # A decimal literal does not always convert to the nearest double, as the same digits in a payload do.
            return [_convert_decimal_literal(peer) for peer in rewritten]
        return rewritten

    def _convert_json(self, node: Node, value_type: ValueType | None) -> Node:
        """Return `node` converted to `value_type` if its SQL type is JSON, as that of `payload->'total'` is."""
        if value_type is None or node["class"] == "CONSTANT" or self._get_sql_type(node) != "JSON":
            return node
        return parse_expression(_CONVERSIONS[value_type].format(f"({format_expression(node)})"))

    def _quote_integers(self, operands: list[Node]) -> list[Node]:
        """Compare a string column with integer literals as text, as in `schema_id = 41`, and expand short shard IDs."""
        columns = [node for node in operands if node["class"] == "COLUMN_REF" and not parse_field_reference(node)]
        if "VARCHAR" not in map(self._get_sql_type, columns):
            return operands
        is_shard_id = any(column["column_names"][-1].lower() == "shard_id" for column in columns)
        quoted = []
        for node in operands:
            if _get_literal_kind(node) in {"INTEGER", "STRING"}:
                text = node["literal"].get("text", "")
                quoted.append(parse_expression(quote_string(normalize_shard_id(text) if is_shard_id else text)))
            else:
                quoted.append(node)
        return quoted

    def _rewrite_function(self, node: Node, expected: ValueType | None) -> Node:
        name = node["function_name"].lower()
        arguments = [argument["expression"] for argument in node["arguments"]]
        container = parse_field_reference(arguments[0])
        if container and name in _MEMBERSHIP_FUNCTIONS and len(arguments) == 2:
            return self._rewrite_membership(container, arguments[1])
        if container and name in _LENGTH_FUNCTIONS and container.path != ROOT_PATH:
            value = self._format_field(container, ValueType.JSON)
            array, string = (_CONVERSIONS[kind].format(value) for kind in (ValueType.ARRAY, ValueType.STRING))
            return parse_expression(f"coalesce(length({array}), length({string}))")
        if name in _SELECTING_FUNCTIONS:
            return self._replace_arguments(node, self._rewrite_peers(arguments, expected))
        return self._replace_arguments(node, self.rewrite(arguments, self._choose_argument_type(node, arguments)))

    def _rewrite_membership(self, container: FieldReference, element: Node) -> Node:
        """Rewrite `element IN payload.field`: a substring of a string, or an element of an array."""
        element_sql = format_expression(self.rewrite(element, ValueType.TEXT))
        if container.path == ROOT_PATH:
            return parse_expression(
                f"contains({self._format_field(container, ValueType.TEXT)}, {element_sql}::VARCHAR)"
            )
        value = self._format_field(container, ValueType.JSON)
        array, string = (_CONVERSIONS[kind].format(value) for kind in (ValueType.ARRAY, ValueType.STRING))
        element_key = format_expression(_build_comparison_key(f"to_json({element_sql})"))
        keys = f"list_transform({array}, lambda element: {format_expression(_build_comparison_key('element'))})"
        return parse_expression(
            f"coalesce(list_contains({keys}, {element_key}), contains({string}, {element_sql}::VARCHAR))"
        )

    def _choose_argument_type(self, function: Node, arguments: list[Node]) -> ValueType | None:
        """Return how to read the fields among `arguments`: the first way for which DuckDB has an overload."""
        name = function["function_name"].lower()
        if name == "->>" or "json" in name:
            return ValueType.JSON
        if name in _CONCATENATING_FUNCTIONS:
            return ValueType.TEXT
        if not any(map(parse_field_reference, arguments)):
            return None
        if name == "unnest" or (name.startswith(("list_", "array_")) and name not in {"list_value", "array_agg"}):
            return ValueType.ARRAY
        struct = parse_expression("{'accepts_any_type': true}")
        probe = [struct if parse_field_reference(argument) else argument for argument in arguments]
        copy = self._copy()
        if self._get_sql_type(copy._replace_arguments(function, copy.rewrite(probe))):
            return None
        for value_type in _ARGUMENT_TYPES:
            if self._get_sql_type(copy._replace_arguments(function, copy.rewrite(arguments, value_type))):
                return value_type
        return None

    def _replace_arguments(self, function: Node, values: list[Node]) -> Node:
        pairs = zip(function["arguments"], values, strict=True)
        return self._rewrite_children(function, arguments=[old | {"expression": value} for old, value in pairs])

    def _format_field(self, reference: FieldReference, value_type: ValueType | None) -> str:
        """Return SQL that reads a field as `value_type`, or in the type of its member if that is None."""
        path = reference.path
        qualifier = f"{quote_identifier(reference.table_name)}." if reference.table_name else ""
        member = f"{qualifier}payload.{self._layout.get_member_name(path)}"
        if path == ROOT_PATH:
            if value_type in {ValueType.STRING, ValueType.TEXT}:
                return member
            return _CONVERSIONS[value_type or ValueType.JSON].format(_format_text_as_json(member))
        if value_type is None:
            return member
        self.value_types[path].add(value_type)
        sql_type = self._sql_types.get(path)
        if _classify_sql_type(sql_type) == value_type:
            return member
        return _CONVERSIONS[value_type].format(f"to_json({member})" if sql_type else member)

    def _copy(self) -> FieldRewriter:
        """Return a rewriter for trials, which leaves `value_types` unchanged."""
        return FieldRewriter(self._layout, self._sql_types)

    def _get_sql_type(self, expression: Node) -> str | None:
        """Return the type of the rewritten `expression`, or None if it does not bind to the table of records alone."""
        members = [f"{self._layout.get_member_name(ROOT_PATH)} := ''"]
        members += [
            f"{self._layout.get_member_name(path)} := NULL::{self._sql_types.get(path, 'JSON')}"
            for path in self._layout.paths
        ]
        table = f"(SELECT *, struct_pack({', '.join(members)}) AS payload FROM metadata)"
        sql = format_expression(_remove_qualifiers(expression))
        with get_shared_connection().cursor() as cursor:
            cursor.register("metadata", METADATA_SCHEMA.empty_table())
            try:
                sql_type = cursor.sql(f"SELECT {sql} FROM {table}").types[0]
            except duckdb.Error:
                return None
        return None if _get_literal_kind(expression) == "NULL_LITERAL" else str(sql_type)


def _format_text_as_json(text_sql: str) -> str:
    """Return SQL that reads a decoded payload as a JSON value, which is a string unless the payload is JSON."""
    return f"(CASE WHEN json_valid({text_sql}) THEN TRY_CAST({text_sql} AS JSON) ELSE to_json({text_sql}) END)"


def _remove_qualifiers(tree: Any) -> Any:
    if isinstance(tree, list):
        return [_remove_qualifiers(element) for element in tree]
    if not isinstance(tree, dict):
        return tree
    names = tree.get("column_names", [])
    if len(names) > 1 and names[1].lower() in {"payload", *METADATA_SCHEMA.names}:
        return tree | {"column_names": names[1:]}
    return {key: _remove_qualifiers(child) for key, child in tree.items()}


def _classify_sql_type(sql_type: str | None) -> ValueType | None:
    for value_type, pattern in _SQL_TYPE_PATTERNS.items():
        if re.fullmatch(pattern, sql_type or ""):
            return value_type
    return None


def _get_literal_kind(node: Node) -> str | None:
    kind: str | None = node.get("literal", {}).get("kind")
    return kind


def _is_big_integer(node: Node) -> bool:
    return _get_literal_kind(node) == "INTEGER" and len(node["literal"]["text"]) > _MAX_EXACT_DOUBLE_DIGITS


def _convert_decimal_literal(node: Node) -> Node:
    if _get_literal_kind(node) != "NUMERIC":
        return node
    return parse_expression(f"{quote_string(node['literal']['text'])}::DOUBLE")


def _format_type_rank(json_sql: str) -> str:
    """Return SQL for a string that is equal for JSON values of the same type."""
    return f"regexp_replace(json_type({json_sql}), 'U?BIGINT', 'DOUBLE')"


def _build_comparison_key(json_sql: str) -> Node:
    """Return an expression that compares numbers by value, and other JSON values by type and text."""
    number, big_integer = (_CONVERSIONS[kind].format(json_sql) for kind in (ValueType.NUMBER, ValueType.BIG_INTEGER))
    text = f"CASE WHEN {number} IS NULL THEN ({json_sql} ->> '$') ELSE '' END"
    key = f"row({_format_type_rank(json_sql)}, coalesce({number}, 0), coalesce({big_integer}, 0::BIGNUM), {text})"
    return parse_expression(f"CASE WHEN {json_sql} IS NOT NULL THEN {key} END")
