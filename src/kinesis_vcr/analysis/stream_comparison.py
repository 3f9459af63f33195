"""Compare an archive with the stream that it was recorded from.

The chains of an archive prove only that nothing which reached the recorder was lost. This reads the stream again,
without the recorder, and finds each user record that the archive lacks.
"""

from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from kinesis_vcr.archive.format.erasure_record import list_erasures, read_erased_positions
from kinesis_vcr.archive.format.positions import count_rows_through, match_positions
from kinesis_vcr.archive.format.shard_metadata import ShardMetadata
from kinesis_vcr.archive.selection import Selection, select
from kinesis_vcr.model.batch import Batch, get_arrival_times_ms, get_base64_payloads, get_position
from kinesis_vcr.model.findings import Finding, FindingKind, sort_findings
from kinesis_vcr.model.position import Position
from kinesis_vcr.model.shard_graph import normalize_shard_id
from kinesis_vcr.model.timestamps import to_date
from kinesis_vcr.model.window import Window
from kinesis_vcr.runtime.aws import Aws
from kinesis_vcr.runtime.errors import VcrError
from kinesis_vcr.runtime.formatting import format_count
from kinesis_vcr.sources.archive import ArchiveSource
from kinesis_vcr.sources.live_source import LiveSource, ReadMethod, open_live_source

_COMPARED_COLUMNS = ["sequence_number", "sub_sequence_number", "partition_key", "payload_size"]
_HORIZON_MARGIN_MS = 300_000  # older records could expire during the comparison


@dataclass(frozen=True)
class StreamComparison:
    window: Window  # the part of the selection's window that was recorded and is still in the stream
    record_count: int  # user records compared
    missing: tuple[Batch, ...]  # the records that the archive lacks, without `data`, by shard
    problems: tuple[Finding, ...]  # one for each shard with missing records, and one for each range not read

    @property
    def missing_count(self) -> int:
        return sum(len(batch.rows) for batch in self.missing)


class _ArchiveCursor:
    """Reads one shard of the archive in step with the stream, so that memory does not grow with the window."""

    def __init__(self, batches: Iterator[Batch], erased_positions: pa.Table, read_data: bool) -> None:
        self._tables = (batch.rows for batch in batches)
        self._erased_positions = erased_positions
        self._read_data = read_data
        self._unread: pa.Table | None = None

    def match_rows(self, rows: pa.Table) -> NDArray[np.bool_]:
        """Return whether each of `rows` is archived or was erased. They must follow the rows of the previous call."""
        last_position = get_position(rows, -1)
        archived = []
        while unread := self._unread or next(self._tables, None):
            count = count_rows_through(unread, last_position)
            archived.append(self._compute_identities(unread[:count]))
            self._unread = unread[count:]
            if self._unread:
                break
        value_set = pa.concat_arrays(archived) if archived else pa.array([], pa.string())
        is_archived = np.asarray(pc.is_in(self._compute_identities(rows), value_set))
        if self._erased_positions and not is_archived.all():
            return is_archived | match_positions(rows, self._erased_positions)
        return is_archived

    def _compute_identities(self, rows: pa.Table) -> pa.Array:
        parts = [rows[name].cast(pa.string()).combine_chunks() for name in _COMPARED_COLUMNS]
        if self._read_data:
            parts.append(get_base64_payloads(rows))
        return pc.binary_join_element_wise(*parts, " ", null_handling="replace")


def verify_against_stream(
    selection: Selection,
    *,
    stream: str | None = None,
    aws: Aws | None = None,
    shard_ids: Collection[str] = (),
    read_data: bool = False,
    method: ReadMethod = ReadMethod.POLL,
    on_progress: Callable[[int], None] | None = None,
) -> StreamComparison:
    """Find the user records of the stream that `selection` lacks. `stream` defaults to the archive's stream name.

    Records are compared by position, partition key and size, and with `read_data` by payload too. `on_progress`
    receives the number of records compared since its previous call.
    """
    metadata = selection.archive.read_shard_metadata()
    stream = stream or selection.archive.layout.stream
    with open_live_source(aws or Aws(), stream, selection.window, method=method) as source:
        source = replace(source, window=_compute_comparable_window(selection, metadata, source))
        if selected_ids := set(map(normalize_shard_id, shard_ids)):
            # An archived shard may have left the stream, which is no error here.
            source = replace(source, lineage=[shard for shard in source.lineage if shard.id in selected_ids])
        return _compare_records(selection, metadata, source, read_data, on_progress)


def _compute_comparable_window(selection: Selection, metadata: dict[str, ShardMetadata], source: LiveSource) -> Window:
    starts = [shard.start for shard in metadata.values() if shard.start]
    if not starts:
        raise VcrError(f"{selection.archive} has no shard metadata, so it cannot be compared with the stream.")
    if all(start.stream_created_at_ms != source.summary.created_at_ms for start in starts):
        raise VcrError(f"{selection.archive} was recorded from an earlier stream named {source.reader.stream.name}.")
    start_ms = max(
        selection.window.start_ms,
        source.summary.described_at_ms - source.summary.retention_ms + _HORIZON_MARGIN_MS,
        min(start.began_at_ms or 0 for start in starts),
        *(gap.until or 0 for gap in selection.coverage.gaps if gap.kind is FindingKind.EXPIRED),
    )
    if selection.legacy_chunks:  # their records have no positions
        start_ms = max(start_ms, *(shard.taken_over_at_ms for shard in metadata.values()))
    end_ms = min(source.end_ms, selection.coverage.complete_through_ms or source.end_ms)
    if start_ms >= end_ms:
        raise VcrError("There is nothing to compare: no recorded part of the window is within the stream's retention.")
    return Window(start_ms, end_ms)


def _compare_records(
    selection: Selection,
    metadata: dict[str, ShardMetadata],
    source: LiveSource,
    read_data: bool,
    on_progress: Callable[[int], None] | None,
) -> StreamComparison:
    archive, window = selection.archive, source.window
    archive_source = ArchiveSource(select(archive, window))
    erasures = list_erasures(archive.store, archive.layout, to_date(window.start_ms), to_date(window.end_ms))
    columns = [*_COMPARED_COLUMNS, "data"] if read_data else _COMPARED_COLUMNS
    cursors: dict[str, _ArchiveCursor] = {}
    missing: dict[str, list[pa.Table]] = {}
    failures: list[Finding] = []
    record_count = 0
    for batch in source.read_batches(on_damage=failures.append):
        shard_id = str(batch.shard_id)
        if shard_id not in cursors:
            # `verify` reports damaged objects. Here their records count as missing.
            batches = archive_source.select_shard(shard_id).read_batches(columns, on_damage=lambda _: None)
            shard_erasures = [erasure for erasure in erasures if erasure.shard_id == shard_id]
            erased = read_erased_positions(archive.store, shard_erasures)
            cursors[shard_id] = _ArchiveCursor(batches, erased, read_data)
        rows = _select_recorded_rows(batch.rows, metadata.get(shard_id))
        if not rows:
            continue
        record_count += len(rows)
        if absent := rows.drop_columns("data").filter(~cursors[shard_id].match_rows(rows)):
            missing.setdefault(shard_id, []).append(absent)
        if on_progress:
            on_progress(len(rows))
    missing_batches = tuple(Batch(shard_id, pa.concat_tables(missing[shard_id])) for shard_id in sorted(missing))
    problems = sort_findings([*failures, *map(_describe_missing_records, missing_batches)])
    return StreamComparison(source.window, record_count, missing_batches, problems)


def _select_recorded_rows(rows: pa.Table, metadata: ShardMetadata | None) -> pa.Table:
    """Return `rows` without those that precede the start of the shard's recording."""
    start = metadata.start if metadata else None
    if start and start.after:
        rows = rows[count_rows_through(rows, Position.from_sequence_end(start.after.sequence)) :]
    if start and start.began_at_ms and not start.recorded_parents:
        rows = rows.filter(get_arrival_times_ms(rows) >= start.began_at_ms)
    return rows


def _describe_missing_records(batch: Batch) -> Finding:
    times_ms = get_arrival_times_ms(batch.rows)
    detail = f"the archive lacks {format_count(len(batch.rows), 'record')} of the stream"
    return Finding(FindingKind.GAP, batch.shard_id, int(times_ms.min()), int(times_ms.max()), detail)
