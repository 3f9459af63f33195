"""Verify a selection: report its coverage, and read its objects to find the damage that listings do not show."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial

from kinesis_vcr.archive.reader import find_unrestored_objects, read_indexes
from kinesis_vcr.archive.selection import IndexedChunk, Selection, ShardChunks
from kinesis_vcr.model.batch import INDEX_SCHEMA
from kinesis_vcr.model.findings import Finding, FindingKind, sort_findings
from kinesis_vcr.model.window import ALL_TIME
from kinesis_vcr.runtime.workers import Workers
from kinesis_vcr.sources.archive import ArchiveSource
from kinesis_vcr.sources.source import RecordSource
from kinesis_vcr.sources.tasks import CostModel, run_tasks

_INDEX_COST = CostModel(seconds_per_record=2e-7)
_DATA_COST = CostModel(seconds_per_record=2e-7, seconds_per_stored_byte=1.7e-9)


@dataclass(frozen=True)
class Verification:
    chunks: int
    records: int  # Each counted once. Those of legacy chunks are counted only if their data was read.
    findings: tuple[Finding, ...]
    problems: tuple[Finding, ...]  # The findings that make the verification fail.

    def with_problems(self, problems: Iterable[Finding]) -> Verification:
        """Return this result with the `problems` that another check found."""
        added = tuple(problems)
        return replace(self, findings=self.findings + added, problems=self.problems + added)


def verify(
    selection: Selection,
    *,
    read_data: bool = False,
    workers: Workers | None = None,
    on_progress: Callable[[int], None] = lambda _chunk_count: None,
) -> Verification:
    """Read every index, and with `read_data` every chunk. Every finding is returned, not only the first."""
    findings = [*selection.findings, *selection.coverage.stalled]
    whole = _expand_to_whole_chunks(selection)
    cold_keys = set(find_unrestored_objects(whole, indexes_only=not read_data))
    if cold_keys:
        # With `read_data` the caller asked for a proof of these bytes, so skipping them is a problem.
        kind = FindingKind.UNPROVED if read_data else FindingKind.NOTE
        detail = f"{'objects' if read_data else 'indexes'} in cold storage were not read; restore them first"
        findings.append(Finding(kind, None, None, None, detail, tuple(sorted(cold_keys))))

    def needs_data_read(chunk: IndexedChunk) -> bool:
        return read_data and chunk.chunk.key not in cold_keys

    whole = whole.filter_chunks(lambda chunk: chunk.index.key not in cold_keys)
    index_part = whole.replace_shards(whole.filter_chunks(lambda chunk: not needs_data_read(chunk)).shards)
    data_part = whole.replace_shards(whole.filter_chunks(needs_data_read).shards)
    legacy_part = whole.replace_legacy_chunks(
        chunk for chunk in whole.legacy_chunks if read_data and chunk.chunk.key not in cold_keys
    )
    record_count = _count_indexed_records(selection.filter_chunks(lambda chunk: chunk.index.key not in cold_keys))
    for part, has_data in ((index_part, False), (legacy_part, True), (data_part, True)):
        read = partial(_read_part, read_data=has_data)
        cost_model = _DATA_COST if has_data else _INDEX_COST
        if not part.chunk_count:
            continue
        for task, (legacy_record_count, damage) in run_tasks(
            read, ArchiveSource(part), workers or Workers(1), cost_model
        ):
            record_count += legacy_record_count
            findings += damage
            on_progress(task.size.object_count)
    # A caller who names a window needs its records, but the archive as a whole is expected to lose its oldest.
    harmless_kinds = {FindingKind.NOTE, FindingKind.EXPIRED} if selection.window == ALL_TIME else {FindingKind.NOTE}
    return Verification(
        chunks=selection.chunk_count + len(selection.superseded_chunks),
        records=record_count,
        findings=sort_findings(findings),
        problems=sort_findings(finding for finding in findings if finding.kind not in harmless_kinds),
    )


def _expand_to_whole_chunks(selection: Selection) -> Selection:
    """Add what readers skip: superseded chunks, overlaps, and the records outside the window."""
    chunks_by_shard: dict[str, list[IndexedChunk]] = {}
    for chunk in (*(chunk for shard in selection.shards for chunk in shard.chunks), *selection.superseded_chunks):
        chunks_by_shard.setdefault(chunk.descriptor.shard_id, []).append(replace(chunk, skip_through=None))
    shards = tuple(ShardChunks(key, (), None, False, tuple(chunks)) for key, chunks in chunks_by_shard.items())
    return Selection(selection.archive, ALL_TIME, shards=shards, legacy_chunks=selection.legacy_chunks)


def _count_indexed_records(selection: Selection) -> int:
    """Count from the descriptors, and read only the indexes of the chunks that count in part."""

    def is_counted_in_part(chunk: IndexedChunk) -> bool:
        is_inside = selection.window.contains(chunk.descriptor.min_arrival_ms, chunk.descriptor.max_arrival_ms)
        return bool(chunk.skip_through or chunk.erasures or selection.keys) or not is_inside

    partial_chunks = selection.replace_shards(selection.filter_chunks(is_counted_in_part).shards)
    # Damage is ignored here, because `_read_part` reports it.
    batches = read_indexes(partial_chunks, ["payload_size"], on_damage=lambda _finding: None)
    whole_count = selection.listed_record_count - partial_chunks.listed_record_count
    return whole_count + sum(len(batch.rows) for batch in batches)


def _read_part(source: RecordSource, read_data: bool) -> tuple[int, list[Finding]]:
    """Return the number of legacy records in `source`, and its damage."""
    damage: list[Finding] = []
    batches = source.read_batches(None if read_data else INDEX_SCHEMA.names, on_damage=damage.append)
    return sum(len(batch.rows) for batch in batches if not batch.shard_id), damage
