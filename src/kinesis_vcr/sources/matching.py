"""Evaluate a `RecordFilter` on batches, a column at a time.

The conditions on index columns come first, so only the payloads of the records that meet them are decoded.
"""

import json
from bisect import bisect_left, bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import lru_cache

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kinesis_vcr.model.batch import INDEX_SCHEMA, Batch, get_column, get_payloads, get_string_buffers
from kinesis_vcr.model.findings import DamageError, DamageHandler, Finding, FindingKind, raise_damage
from kinesis_vcr.payloads.registries import Registries
from kinesis_vcr.payloads.schema_headers import parse_schema_header, parse_schema_id
from kinesis_vcr.runtime.errors import UsageError
from kinesis_vcr.sources.filters import RecordFilter
from kinesis_vcr.sources.search_statistics import SearchStatistics
lazy from kinesis_vcr.kinesis.hashing import compute_hash_prefixes
lazy from kinesis_vcr.payloads.decoding import decode_payloads, decode_utf8
lazy from kinesis_vcr.sources.sql.predicate import SqlPredicate, parse_condition
lazy from kinesis_vcr.sources.sql.table import TableLayout, add_shard_ids, get_schema_ids

type Mask = NDArray[np.bool_]

_GROUP_BYTES = 8 * 1024 * 1024
_GROUP_BATCH_COUNT = 32
_SAMPLE_BUCKET_COUNT = 2**32
_LENIENT_JSON_DECODER = json.JSONDecoder(strict=False)
_ESCAPED_ALPHANUMERIC = r"\\u00(3[0-9]|[46][1-9a-fA-F]|[57][0-9aA])"


class UndecodableError(DamageError):
    """A payload that may match cannot be decoded."""

    def __str__(self) -> str:
        return f"The search is incomplete: {self.finding}."


class RecordMatcher:
    """Safe to share between threads. The constructor raises UsageError for an invalid pattern or expression."""

    def __init__(self, record_filter: RecordFilter) -> None:
        self._filter = record_filter
        self._patterns = [_validate_pattern(pattern) for pattern in record_filter.grep]
        self._schema_ids = [parse_schema_header(parse_schema_id(text)[0]).id for text in record_filter.schema_ids]
        on_payloads = [
            text for text in record_filter.where if TableLayout.from_tree(parse_condition(text)).needs_payloads
        ]
        on_index = [text for text in record_filter.where if text not in on_payloads]
        self._payload_predicate = SqlPredicate(on_payloads) if on_payloads else None
        self._index_predicate = SqlPredicate(on_index) if on_index else None
        self.has_index_conditions = bool(
            record_filter.has_sequence_range or self._schema_ids or record_filter.sample or self._index_predicate
        )
        self.needs_payloads = bool(self._patterns or self._payload_predicate)

    @property
    def columns(self) -> set[str]:
        """The columns that `match` needs in a batch."""
        if self.needs_payloads:
            return {*INDEX_SCHEMA.names, "data"}
        columns = set(self._index_predicate.layout.batch_columns) if self._index_predicate else set()
        if self._filter.keys or self._filter.sample:
            columns.add("partition_key")
        if self._filter.has_sequence_range or self._filter.sample:
            columns.add("sequence_number")
        if self._schema_ids:
            columns.add("schema_header")
        return columns

    def match(
        self,
        batch: Batch,
        statistics: SearchStatistics | None = None,
        on_undecodable: DamageHandler = raise_damage,
    ) -> Mask:
        """Return which rows of `batch` meet every condition. See `match_batches`."""
        return self.match_batches([batch], statistics or SearchStatistics(), on_undecodable)[0]

    def match_batches(
        self, batches: Sequence[Batch], statistics: SearchStatistics, on_undecodable: DamageHandler
    ) -> list[Mask]:
        """Return which rows of each batch meet every condition.

        A payload that cannot be decoded is searched as it is, and reported to `on_undecodable`. A registry that fails
        raises RegistryError.
        """
        if len(batches) > 1 and not self._payload_predicate:  # only SQL gains from the copy that joins the batches
            return [self.match(batch, statistics, on_undecodable) for batch in batches]
        for predicate in filter(None, (self._index_predicate, self._payload_predicate)):
            statistics.add_value_types(predicate.value_types)
            if predicate.layout.needs_positions:
                statistics.legacy_record_count += sum(len(batch.rows) for batch in batches if batch.shard_id is None)
        masks = [self.match_index(batch) for batch in batches]
        if not self.needs_payloads or not any(mask.any() for mask in masks):
            return masks
        candidates = pa.concat_tables(
            select_payload_rows(batch if mask.all() else replace(batch, rows=batch.rows.filter(mask)))
            for batch, mask in zip(batches, masks, strict=True)
        )
        slices = decode_rows(candidates, self._filter.registries, statistics.undecodable_counts, on_undecodable)
        mask = np.concatenate(masks)
        mask[mask] = np.concatenate([self._match_payloads(rows, content, statistics) for rows, content in slices])
        return np.split(mask, np.cumsum([len(batch.rows) for batch in batches[:-1]], dtype=np.intp))

    def match_index(self, batch: Batch) -> Mask:
        """Return which rows of `batch` meet the conditions that need no payload."""
        rows = batch.rows
        mask = np.full(len(rows), not self._filter.shard_ids or batch.shard_id in self._filter.shard_ids)
        if self._filter.keys:
            mask &= _to_mask(pc.is_in(rows["partition_key"], pa.array(self._filter.keys, pa.string())))
        if self._filter.has_sequence_range:
            mask &= self._match_sequence_range(batch)
        if self._schema_ids:
            mask &= _to_mask(pc.is_in(get_schema_ids(rows), pa.array(self._schema_ids)))
        if self._filter.sample:
            mask &= _compute_sample_buckets(batch) < self._filter.sample * _SAMPLE_BUCKET_COUNT
        if self._index_predicate and mask.any():
            mask &= self._index_predicate.evaluate(add_shard_ids(batch), None)[0]
        return mask

    def _match_sequence_range(self, batch: Batch) -> Mask:
        mask = np.zeros(len(batch.rows), np.bool_)
        if batch.shard_id is not None:
            numbers = get_column(batch.rows, "sequence_number")
            first, last = self._filter.from_sequence, self._filter.to_sequence
            start = bisect_left(numbers, int(first), key=_parse_integer) if first else 0
            stop = bisect_right(numbers, int(last), key=_parse_integer) if last else len(numbers)
            mask[start:stop] = True
        return mask

    def _match_payloads(self, rows: pa.Table, content: pa.Array, statistics: SearchStatistics) -> Mask:
        mask = np.ones(len(rows), np.bool_)
        for pattern in self._patterns:
            mask &= _match_pattern(content, pattern)
        if self._payload_predicate and mask.any():
            if not mask.all():
                rows, content = rows.drop_columns("data").filter(mask), content.filter(mask)
            mask[mask], type_counts = self._payload_predicate.evaluate(rows, decode_utf8(content)[0])
            statistics.json_type_counts.update(type_counts)
        return mask


@lru_cache(maxsize=16)
def get_matcher(record_filter: RecordFilter) -> RecordMatcher:
    """Return this process's matcher for `record_filter`, so that its SQL is compiled once."""
    return RecordMatcher(record_filter)


def group_batches(batches: Iterable[Batch]) -> Iterator[list[Batch]]:
    """Yield consecutive `batches` in groups that are large enough to repay the planning of a DuckDB query."""
    group: list[Batch] = []
    group_bytes = 0
    for batch in batches:
        group.append(batch)
        group_bytes += batch.rows.nbytes
        if group_bytes >= _GROUP_BYTES or len(group) == _GROUP_BATCH_COUNT:
            yield group
            group, group_bytes = [], 0
    if group:
        yield group


def select_payload_rows(batch: Batch) -> pa.Table:
    """Return the rows of `batch` with a `shard_id` column and binary payloads, so that any two can be concatenated."""
    rows = batch.rows.select(INDEX_SCHEMA.names).append_column("data", get_payloads(batch.rows))
    return add_shard_ids(replace(batch, rows=rows))


def decode_rows(
    rows: pa.Table, registries: Registries, undecodable_counts: Counter[str], on_undecodable: DamageHandler
) -> Iterator[tuple[pa.Table, pa.Array]]:
    """Yield consecutive slices of `rows`, from `select_payload_rows`, with their decoded payloads.

    Payloads that cannot be decoded are added to `undecodable_counts`. The first of a slice goes to `on_undecodable`.
    """
    for decoded in decode_payloads(get_column(rows, "data"), registries):
        rows_slice = rows.slice(decoded.offset, len(decoded.content))
        if decoded.errors:
            undecodable_counts.update(decoded.errors.values())
            row_index, reason = min(decoded.errors.items())
            shard_id, number = (rows_slice[name][row_index].as_py() for name in ("shard_id", "sequence_number"))
            detail = f"{f'record {number}' if number else 'a legacy record'} cannot be searched: {reason}"
            report_undecodable(Finding(FindingKind.UNDECODABLE, shard_id, None, None, detail), on_undecodable)
        yield rows_slice, decoded.content


def report_first_only(on_finding: DamageHandler) -> DamageHandler:
    """Return a handler that forwards all findings but the repeated ones of kind UNDECODABLE, which statistics count."""
    has_reported = False

    def handle_finding(finding: Finding) -> None:
        nonlocal has_reported
        if finding.kind == FindingKind.UNDECODABLE:
            if has_reported:
                return
            has_reported = True
        on_finding(finding)

    return handle_finding


def report_undecodable(finding: Finding, on_undecodable: DamageHandler) -> None:
    """Call `on_undecodable`. If it raises DamageError, raise the subclass whose message is about a search."""
    try:
        on_undecodable(finding)
    except DamageError:
        raise UndecodableError(finding) from None


def _to_mask(booleans: pa.Array | pa.ChunkedArray) -> Mask:
    return np.array(booleans.to_numpy(zero_copy_only=False), np.bool_)


def _parse_integer(digits: pa.StringScalar) -> int:
    return int(digits.as_py())


def _compute_sample_buckets(batch: Batch) -> NDArray[np.uint64]:
    """Return a number below _SAMPLE_BUCKET_COUNT for each row that depends only on its key, or else its position."""
    if batch.shard_id is None:
        lines = range(batch.first_line, batch.first_line + len(batch.rows))
        keys = pa.array([f"{batch.object_key}:{line}" for line in lines], pa.string())
    else:
        keys = pc.coalesce(get_column(batch.rows, "partition_key"), get_column(batch.rows, "sequence_number"))
    # The upper bits of the hash choose the shard, so only the lower bits spread a sample over all shards.
    buckets: NDArray[np.uint64] = compute_hash_prefixes(keys) % _SAMPLE_BUCKET_COUNT
    return buckets


def _validate_pattern(pattern: str) -> str:
    try:
        pc.match_substring_regex(pa.array([""]), pattern)
    except pa.ArrowInvalid as error:
        raise UsageError(f"--grep {pattern!r} is not an RE2 regular expression: {error}.") from None
    return pattern


def _match_pattern(content: pa.Array, pattern: str) -> Mask:
    """Return which of the binary values `content` match, as they are or with their JSON escapes resolved.

    Serializers write "José" as "Jos\\u00e9" and "a/b" as "a\\/b", and a search for the text must still find them.
    """
    texts = content.view(pa.string())  # RE2 then reads UTF-8, and skips invalid bytes
    line_pattern = f"(?m){pattern}"  # as in grep, $ matches before a final line feed
    mask = _to_mask(pc.match_substring_regex(texts, line_pattern))
    if not (get_string_buffers(content)[1] == ord("\\")).any():
        return mask
    # Resolving escapes is slow, and few of them can hide a pattern of only letters and digits.
    relevant_escape = _ESCAPED_ALPHANUMERIC if pattern.isascii() and pattern.isalnum() else r"\\"
    escaped_indexes = np.flatnonzero(~mask & _to_mask(pc.match_substring_regex(content, relevant_escape)))
    if len(escaped_indexes):
        unescaped = pa.array(map(_resolve_escapes, content.take(escaped_indexes).to_pylist()), pa.binary())
        mask[escaped_indexes] = _to_mask(pc.match_substring_regex(unescaped.view(pa.string()), line_pattern))
    return mask


def _resolve_escapes(content: bytes) -> bytes:
    """Return `content` with its JSON escape sequences resolved, or unchanged if one of them is invalid."""
    string_body = content.replace(b"\\\\", b"\\u005c").replace(b'\\"', b'"').replace(b'"', b'\\"')
    try:
        text: str = _LENIENT_JSON_DECODER.decode(f'"{string_body.decode(errors="replace")}"')
    except ValueError:
        return content
    return text.encode(errors="replace")
