"""Count the schemas of an archive, a live stream or a Kafka topic."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial

from kinesis_vcr.analysis.schemas.counter import EXAMPLE_COUNT, CounterOptions, SchemaCounter
from kinesis_vcr.analysis.schemas.header_groups import HeaderGroups
from kinesis_vcr.analysis.schemas.position_export import (
    Fragment,
    PositionExport,
    encode_kafka_positions,
    encode_kinesis_positions,
)
from kinesis_vcr.analysis.schemas.report_builder import SchemaCounts, SchemaOptions, build_report
from kinesis_vcr.analysis.schemas.result import SchemaReport
from kinesis_vcr.analysis.schemas.unframed import classify_headers
from kinesis_vcr.archive.format.positions import POSITION_COLUMNS
from kinesis_vcr.archive.reader import read_indexes
from kinesis_vcr.archive.selection import Selection
from kinesis_vcr.model.findings import Finding, sort_findings
from kinesis_vcr.runtime.workers import Workers
from kinesis_vcr.sources.archive import ArchiveSource
from kinesis_vcr.sources.kafka.batch import MessageBatch
from kinesis_vcr.sources.kafka.topic import Topic
from kinesis_vcr.sources.source import RecordSource
from kinesis_vcr.sources.tasks import CostModel, run_tasks

ProgressCallback = Callable[[int], None]

_COUNTED_COLUMNS = ["schema_header", "arrival_time"]
_SECONDS_PER_RECORD = 1e-7
_SECONDS_PER_POSITION = 1e-6
_SECONDS_PER_LEGACY_BYTE = 5e-9
_MAX_POSITION_TASK_SECONDS = 0.2  # a task holds its positions in memory


def count_schemas(
    source: Selection | RecordSource | Topic,
    options: SchemaOptions | None = None,
    *,
    workers: Workers | None = None,
    on_progress: ProgressCallback = lambda _record_count: None,
) -> SchemaReport:
    """Count the records of `source` by schema. The result does not depend on `workers`, which is one by default."""
    options, workers = options or SchemaOptions(), workers or Workers(1)
    counts = SchemaCounts(SchemaCounter(options.counter_options))
    if options.with_positions or options.by_partition:
        counts.positions = PositionExport()
    if isinstance(source, Topic):
        _count_topic(source, counts, options.by_partition, workers, on_progress)
        return build_report(counts, source.coverage, options)
    if isinstance(source, Selection):
        source = ArchiveSource(source)
    if isinstance(source, ArchiveSource):
        failures = _count_archive(source, counts, workers, on_progress)
    else:
        failures = _count_stream(source, counts, on_progress)
    return build_report(counts, source.coverage.with_failures(sort_findings(failures)), options)


@dataclass
class _TaskResult:
    counter: SchemaCounter
    failures: list[Finding] = field(default_factory=list)
    fragments: list[Fragment] = field(default_factory=list)


def _count_stream(source: RecordSource, counts: SchemaCounts, on_progress: ProgressCallback) -> list[Finding]:
    """Add the records of `source` to `counts` in one pass, and return the ranges that could not be read."""
    failures: list[Finding] = []
    columns = [*_COUNTED_COLUMNS, "partition_key", *POSITION_COLUMNS]
    for batch in source.read_batches(columns, on_damage=failures.append):
        groups = HeaderGroups(batch.rows)
        counts.values.add_groups(groups)
        if counts.positions:
            counts.positions.add_fragments(encode_kinesis_positions(batch, groups))
        on_progress(len(batch.rows))
    return failures


def _count_archive(
    source: ArchiveSource, counts: SchemaCounts, workers: Workers, on_progress: ProgressCallback
) -> list[Finding]:
    """Add the records of `source` to `counts`, and return the ranges that could not be read."""
    selection, options = source.selection, counts.values.options
    failures = []
    for result in _run_archive_tasks(source, options, workers, with_positions=counts.positions is not None):
        counts.values.merge(result.counter)
        failures += result.failures
        if counts.positions:
            counts.positions.add_fragments(result.fragments)
        on_progress(result.counter.total_count)
    if counts.values.unlisted_count:
        counts.values = SchemaCounter(replace(options, only_headers=frozenset(counts.values.statistics)))
        for result in _run_archive_tasks(source, counts.values.options, workers, with_positions=False):
            counts.values.merge(result.counter)
            failures += [failure for failure in result.failures if failure not in failures]
    counts.is_exact = True
    _read_example_keys(selection, counts.values)
    if not counts.values.total_count:
        counts.notes.append(f"The window has no records. {selection.archive.describe_extent()}")
    return failures


def _run_archive_tasks(
    source: ArchiveSource, options: CounterOptions, workers: Workers, *, with_positions: bool
) -> Iterable[_TaskResult]:
    legacy_bytes = sum(legacy.chunk.size for legacy in source.selection.legacy_chunks)
    cost_model = CostModel(
        seconds_per_record=_SECONDS_PER_POSITION if with_positions else _SECONDS_PER_RECORD,
        # Of the stored bytes, only those of legacy chunks are read.
        seconds_per_stored_byte=_SECONDS_PER_LEGACY_BYTE * legacy_bytes / source.size.stored_bytes
        if legacy_bytes
        else 0,
    )
    columns = _COUNTED_COLUMNS + POSITION_COLUMNS if with_positions else _COUNTED_COLUMNS
    function = partial(_count_indexes, options=options, columns=columns)
    max_task_seconds = _MAX_POSITION_TASK_SECONDS if with_positions else 1
    for _, result in run_tasks(function, source, workers, cost_model, max_task_seconds=max_task_seconds):
        yield result


def _count_indexes(source: RecordSource, options: CounterOptions, columns: list[str]) -> _TaskResult:
    assert isinstance(source, ArchiveSource)
    result = _TaskResult(SchemaCounter(options))
    fragments_by_shard: dict[str, list[Fragment]] = {}
    for batch in read_indexes(
        source.selection, columns, dictionaries=["schema_header"], on_damage=result.failures.append
    ):
        groups = HeaderGroups(batch.rows)
        result.counter.add_groups(groups, batch.object_key)
        if "sequence_number" in columns:
            fragments_by_shard.setdefault(batch.shard_id or "", []).extend(encode_kinesis_positions(batch, groups))
    # The tasks are in shard order, so this order is the same for any number of tasks.
    for shard_id in sorted(fragments_by_shard):
        result.fragments += fragments_by_shard[shard_id]
    return result


def _read_example_keys(selection: Selection, counter: SchemaCounter) -> None:
    """Read keys from only the last few objects of each schema, since keys are most of the cost of an index."""
    record_counts = {header: entry.record_count for header, entry in counter.statistics.items()}
    unframed_headers = classify_headers(record_counts).unframed - counter.options.watched_headers
    statistics = {header: entry for header, entry in counter.statistics.items() if header not in unframed_headers}
    options = CounterOptions(only_headers=frozenset(statistics))
    read_object_keys: set[str] = set()
    for index in range(EXAMPLE_COUNT):
        object_keys: set[str] = set()
        for entry in statistics.values():
            if len(entry.example_keys.items) < EXAMPLE_COUNT:
                object_keys.update(entry.object_keys.items[index : index + 1])
        source = _select_objects(selection, object_keys - read_object_keys)
        read_object_keys |= object_keys
        result = _count_indexes(source, options, [*_COUNTED_COLUMNS, "partition_key"])
        for header, entry in result.counter.statistics.items():
            statistics[header].example_keys.merge(entry.example_keys)


def _select_objects(selection: Selection, object_keys: set[str]) -> ArchiveSource:
    indexed = selection.replace_shards(selection.shards)  # without the legacy chunks
    return ArchiveSource(indexed.filter_chunks(lambda chunk: chunk.chunk.key in object_keys))


def _count_topic(
    topic: Topic, counts: SchemaCounts, by_partition: bool, workers: Workers, on_progress: ProgressCallback
) -> None:
    options, with_positions = counts.values.options, counts.positions is not None
    counts.keys = SchemaCounter(replace(options, with_timeline=False))
    function = partial(_count_messages, options=options, by_partition=by_partition)
    for batch_counts, fragments in topic.map_batches(function, workers, with_offsets=with_positions):
        for noun, counter in batch_counts.counters.items():
            counts.counters[noun].merge(counter)
        counts.declared_headers |= batch_counts.declared_headers
        counts.declared_headers &= counts.values.statistics.keys() | counts.keys.statistics.keys()  # bounds its size
        counts.unidentified_count += batch_counts.unidentified_count
        if counts.positions:
            counts.positions.add_fragments(fragments)
        on_progress(batch_counts.values.total_count)


def _count_messages(
    batch: MessageBatch, options: CounterOptions, by_partition: bool
) -> tuple[SchemaCounts, list[Fragment]]:
    values, keys = SchemaCounter(options), SchemaCounter(replace(options, with_timeline=False))
    values.add_groups(HeaderGroups(batch.rows))
    keys.add_groups(HeaderGroups(batch.rows, "key_schema_header"))
    has_offsets = "offset" in batch.rows.schema.names
    fragments = list(encode_kafka_positions(batch.rows, by_partition=by_partition)) if has_offsets else []
    return SchemaCounts(values, keys, None, set(batch.declared_headers), batch.unidentified_count), fragments
