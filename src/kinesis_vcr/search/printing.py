"""The work of `cat`: read the records of a scan, and count them or format them as lines."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby

import pyarrow as pa

from kinesis_vcr.model.batch import INDEX_SCHEMA, Batch, get_payloads
from kinesis_vcr.model.findings import DamageHandler
from kinesis_vcr.payloads.registries import Registries
from kinesis_vcr.search.json_lines import (
    concatenate_lines,
    format_decoded_lines,
    format_encoded_lines,
    format_raw_lines,
)
from kinesis_vcr.search.scan import Scan
from kinesis_vcr.sources.archive import ArchiveSource
from kinesis_vcr.sources.filtered import FilteredSource
from kinesis_vcr.sources.matching import get_matcher
from kinesis_vcr.sources.search_statistics import SearchStatistics
lazy from kinesis_vcr.payloads.decoding import decode_payloads
lazy from kinesis_vcr.search.merge import merge_by_arrival
lazy from kinesis_vcr.sources.sql.table import add_shard_ids

# Formatting a few rows costs as much as formatting a few hundred, so small batches are combined up to these limits.
_COMBINED_BYTES = 128 * 1024
_COMBINED_TABLE_COUNT = 64


@dataclass(frozen=True, kw_only=True)
class PrintOptions:
    decode: bool = False
    raw: bool = False  # payloads only
    for_terminal: bool = False  # escape the control characters of raw payloads
    limit: int | None = None  # the maximum number of records
    sort_by_time: bool = False
    transform: Callable[[Batch], pa.Table] | None = None  # returns the rows that replace those of a batch


def format_records(scan: Scan, options: PrintOptions) -> Iterator[pa.Buffer]:
    """Yield the output of `cat` in pieces of whole lines."""
    read = partial(_read_lines, options)
    if options.limit is not None or options.sort_by_time:
        return scan.read_in_process(read)
    decodes_payloads = options.decode or get_matcher(scan.source.record_filter).needs_payloads
    if not decodes_payloads and not scan.workers.count and not scan.workers.scheduler:
        return scan.read_in_process(read)  # sending lines between processes costs as much as formatting them
    return scan.read_on_workers(read, decodes_payloads=decodes_payloads)


def count_records(scan: Scan, options: PrintOptions) -> int:
    """Return the number of records that `format_records` would print."""
    read = partial(_count_rows, options)
    if options.limit is not None:
        return sum(scan.read_in_process(read))
    decodes_payloads = bool(options.transform) or get_matcher(scan.source.record_filter).needs_payloads
    return sum(scan.read_on_workers(read, decodes_payloads=decodes_payloads))


def _count_rows(
    options: PrintOptions, source: FilteredSource, on_damage: DamageHandler, _statistics: SearchStatistics
) -> Iterator[int]:
    if options.transform:
        tables = _read_tables(options, source, on_damage)
    else:
        tables = (batch.rows for batch in source.read_batches(["payload_size"], on_damage=on_damage))
    return map(len, _limit_rows(tables, options.limit))


def _read_lines(
    options: PrintOptions, source: FilteredSource, on_damage: DamageHandler, statistics: SearchStatistics
) -> Iterator[pa.Buffer]:
    read_tables = _read_sorted_tables if options.sort_by_time else _read_tables
    tables = _limit_rows(read_tables(options, source, on_damage), options.limit)
    # The next batch of a live stream or of a search can take long, and the rows at hand must not wait for it.
    if not source.coverage.live and not get_matcher(source.record_filter).needs_payloads:
        tables = _combine_small_tables(tables)
    for rows in tables:
        for lines in _format_rows(options, rows, source.record_filter.registries, statistics.undecodable_counts):
            yield pa.py_buffer(concatenate_lines(lines))


def _format_rows(
    options: PrintOptions, rows: pa.Table, registries: Registries, undecodable_counts: Counter[str]
) -> Iterator[pa.Array]:
    if not options.raw:
        yield from (
            format_decoded_lines(rows, registries, undecodable_counts)
            if options.decode
            else [format_encoded_lines(rows)]
        )
    elif not options.decode:
        yield format_raw_lines(get_payloads(rows), for_terminal=options.for_terminal)
    else:
        for decoded in decode_payloads(get_payloads(rows), registries):
            undecodable_counts.update(decoded.errors.values())
            yield format_raw_lines(decoded.content, for_terminal=options.for_terminal)


def _read_tables(options: PrintOptions, source: FilteredSource, on_damage: DamageHandler) -> Iterator[pa.Table]:
    """Yield the rows of each batch, transformed, with a `shard_id` column."""
    for batch in source.read_batches(on_damage=on_damage):
        rows = options.transform(batch) if options.transform else batch.rows
        if len(rows):
            yield add_shard_ids(replace(batch, rows=rows.select([*INDEX_SCHEMA.names, "data"])))


def _read_sorted_tables(options: PrintOptions, source: FilteredSource, on_damage: DamageHandler) -> Iterator[pa.Table]:
    """Yield the records of legacy chunks, which have no arrival times, and then the others merged by arrival."""

    def read_shard(shard_id: str) -> Iterator[pa.Table]:
        for rows in _read_tables(options, source.select_shard(shard_id), on_damage):
            yield rows.set_column(rows.column_names.index("data"), "data", get_payloads(rows))  # one type for all

    legacy_tables: Iterable[pa.Table] = ()
    if isinstance(source.source, ArchiveSource):
        selection = source.source.selection
        legacy_source = ArchiveSource(selection.replace_legacy_chunks(selection.legacy_chunks))
        legacy_tables = _read_tables(options, replace(source, source=legacy_source), on_damage)
    return chain(legacy_tables, merge_by_arrival(source.shards, read_shard))


def _limit_rows(tables: Iterator[pa.Table], limit: int | None) -> Iterator[pa.Table]:
    """Yield the first `limit` rows of `tables`, and read no table after them."""
    if limit is None:
        yield from tables
        return
    while limit > 0 and (rows := next(tables, None)) is not None:
        yield rows[:limit]
        limit -= len(rows)


def _combine_small_tables(tables: Iterator[pa.Table]) -> Iterator[pa.Table]:
    for _, same_encoding in groupby(tables, key=lambda rows: rows["data"].type):
        pending, pending_bytes = [], 0
        for rows in same_encoding:
            pending.append(rows)
            pending_bytes += rows["data"].get_total_buffer_size()
            if pending_bytes >= _COMBINED_BYTES or len(pending) == _COMBINED_TABLE_COUNT:
                yield pa.concat_tables(pending)
                pending, pending_bytes = [], 0
        if pending:
            yield pa.concat_tables(pending)
