"""The table of records that SQL sees, built from batches.

Its `payload` column is a struct with one member for each field that the SQL names, because extracting a few paths is
about ten times as fast as converting whole payloads. `rewrite` replaces `payload.order.total` by that member.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinesis_vcr.model.batch import INDEX_SCHEMA, Batch, get_column
from kinesis_vcr.payloads.schema_headers import parse_schema_header
from kinesis_vcr.sources.sql.syntax import (
    FieldPath,
    Node,
    list_field_paths,
    parse_field_reference,
    quote_string,
    walk_expressions,
)

ROOT_PATH = FieldPath()
TEXT_MEMBER = "decoded_payload_text"  # the member of `payload` that holds the whole decoded payload
JSON_TYPES_COLUMN = "json_types"
ABSENT = "absent"  # in place of a JSON type, for a field that is missing or null
NOT_JSON = "not JSON"  # likewise, for a payload that is neither a JSON object nor an array

METADATA_SCHEMA = pa.schema(
    {
        "shard_id": pa.string(),
        **{name: INDEX_SCHEMA.field(name).type for name in INDEX_SCHEMA.names if name != "schema_header"},
        "schema_id": pa.string(),
    }
)

_JSON_TYPE_BY_FIRST_CHARACTER = {'"': "string", "t": "boolean", "f": "boolean", "[": "array", "{": "object"}
_NOT_JSON_CODE = 0
_ABSENT_CODE = 1


@dataclass(frozen=True)
class TableLayout:
    """The columns and payload fields that a statement needs."""

    metadata_columns: tuple[str, ...]
    paths: tuple[FieldPath, ...]  # without ROOT_PATH
    has_text: bool  # whether the whole payload is needed

    @classmethod
    def from_tree(cls, tree: Node) -> TableLayout:
        paths = list_field_paths(tree)
        names: set[str] = set()
        needs_all_columns = False
        for node in walk_expressions(tree):
            needs_all_columns |= node["class"] in {"STAR", "POSITIONAL_REFERENCE"}
            if node["class"] == "COLUMN_REF" and not parse_field_reference(node):
                names.update(name.lower() for name in node["column_names"])
        columns = tuple(name for name in METADATA_SCHEMA.names if needs_all_columns or name in names)
        fields = tuple(path for path in paths if path != ROOT_PATH)
        return cls(columns, fields, has_text=needs_all_columns or ROOT_PATH in paths)

    @property
    def needs_payloads(self) -> bool:
        return self.has_text or bool(self.paths)

    @property
    def needs_positions(self) -> bool:
        """Whether a column is needed that legacy chunks lack."""
        return not {*self.metadata_columns} <= {"payload_size", "schema_id"}

    @property
    def batch_columns(self) -> set[str]:
        """The columns of a `Batch` from which the table is built."""
        if self.needs_payloads:
            return {*INDEX_SCHEMA.names, "data"}
        names = {"schema_header" if name == "schema_id" else name for name in self.metadata_columns}
        return (names - {"shard_id"}) | {"payload_size"}

    def get_member_name(self, path: FieldPath) -> str:
        """Return the member of the `payload` struct that holds `path`."""
        return TEXT_MEMBER if path == ROOT_PATH else f"field_{self.paths.index(path)}"

    def build_input(self, rows: pa.Table, texts: pa.Array | None) -> pa.Table:
        """Return the Arrow table for `format_scan`, from the `rows` of `add_shard_ids` and their decoded `texts`."""
        names = {*self.metadata_columns, "payload_size"}
        columns = {name: get_schema_ids(rows) if name == "schema_id" else rows[name] for name in names}
        return pa.table(columns if texts is None else columns | {TEXT_MEMBER: texts})

    def build_empty_input(self) -> pa.Table:
        return self.build_input(add_shard_ids(Batch(None, INDEX_SCHEMA.empty_table())), pa.array([], pa.string()))

    def format_scan(self, input_name: str) -> str:
        """Return a query of the table `input_name` that gives the metadata columns, `payload` and JSON_TYPES_COLUMN."""
        columns = [*self.metadata_columns] or ["payload_size"]
        members = [f"{TEXT_MEMBER} := {TEXT_MEMBER}"] if self.has_text else []
        relation = input_name
        if self.paths:
            json_paths = ", ".join(quote_string(path.to_json_path()) for path in self.paths)
            # The CASE keeps plain text away from TRY, which is slow for every row of a vector in which one row fails.
            extraction = (
                f"CASE WHEN regexp_matches({TEXT_MEMBER}, '^\\s*[{{\\[]') "
                f"THEN TRY(json_extract({TEXT_MEMBER}, [{json_paths}])) END"
            )
            relation = f"(SELECT *, {extraction} AS extracted FROM {input_name})"
            values = [f"nullif(extracted[{index + 1}], 'null')" for index in range(len(self.paths))]
            members += [f"field_{index} := {value}" for index, value in enumerate(values)]
            type_codes = ", ".join(
                f"if(extracted IS NULL, {_NOT_JSON_CODE}, coalesce(ascii({value}), {_ABSENT_CODE}))" for value in values
            )
            columns.append(f"[{type_codes}] AS {JSON_TYPES_COLUMN}")
        if members:
            columns.append(f"struct_pack({', '.join(members)}) AS payload")
        return f"SELECT {', '.join(columns)} FROM {relation}"

    def count_json_types(self, rows: pa.Table) -> Counter[tuple[FieldPath, str]]:
        """Count the values of each path by JSON type, from the JSON_TYPES_COLUMN of `rows`."""
        counts: Counter[tuple[FieldPath, str]] = Counter()
        if not self.paths:
            return counts
        codes = pc.list_flatten(rows[JSON_TYPES_COLUMN]).to_numpy().reshape(-1, len(self.paths))
        for path, path_codes in zip(self.paths, codes.T, strict=True):
            code_counts = np.bincount(path_codes)
            for code in np.flatnonzero(code_counts).tolist():
                counts[path, _get_json_type(code)] += int(code_counts[code])
        return counts


def _get_json_type(code: int) -> str:
    if code == _NOT_JSON_CODE:
        return NOT_JSON
    if code == _ABSENT_CODE:
        return ABSENT
    return _JSON_TYPE_BY_FIRST_CHARACTER.get(chr(code), "number")


def add_shard_ids(batch: Batch) -> pa.Table:
    """Return the rows of `batch` with a `shard_id` column."""
    return batch.rows.append_column("shard_id", pa.repeat(pa.scalar(batch.shard_id, pa.string()), len(batch.rows)))


def get_schema_ids(rows: pa.Table) -> pa.Array:
    """Return the ID in each record's schema header as a string, or null."""
    headers = get_column(rows, "schema_header").dictionary_encode()
    distinct_ids: Sequence[str] = [parse_schema_header(header).id for header in headers.dictionary.to_pylist()]
    return pa.array(distinct_ids, pa.string()).take(headers.indices)
