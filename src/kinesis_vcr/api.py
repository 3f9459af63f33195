"""The Python API. The commands are built from these same functions; all other modules are private."""

from collections.abc import Iterator
from dataclasses import replace

import pyarrow as pa

from kinesis_vcr.analysis.hotspots.analyze import HotspotOptions, find_hotspots
from kinesis_vcr.analysis.hotspots.result import HotspotReport
from kinesis_vcr.analysis.inventory import DateInventory, StreamInventory, list_dates, list_streams
from kinesis_vcr.analysis.schemas.count import count_schemas
from kinesis_vcr.analysis.schemas.report_builder import SchemaOptions
from kinesis_vcr.analysis.schemas.result import SchemaReport
from kinesis_vcr.analysis.stream_comparison import StreamComparison, verify_against_stream
from kinesis_vcr.analysis.verification import Verification, verify
from kinesis_vcr.archive.archive import Archive, open_archive
from kinesis_vcr.archive.compaction import Compaction, compact
from kinesis_vcr.archive.erasure import Erasure
from kinesis_vcr.archive.selection import Selection, select
from kinesis_vcr.kinesis.target_stream import Target
from kinesis_vcr.model.batch import Batch, get_base64_payloads
from kinesis_vcr.model.coverage import Coverage
from kinesis_vcr.model.findings import DamageError, Finding
from kinesis_vcr.model.record import Record, iter_records
from kinesis_vcr.model.window import Window, parse_window
from kinesis_vcr.payloads.decoding import decode_payload
from kinesis_vcr.payloads.registries import Registries
from kinesis_vcr.record.status import RecorderStatus, ShardState, ShardStatus, read_status
from kinesis_vcr.replay.coordinator import Outcome, ReplayIncompleteError, ReplayStoppedError, replay
from kinesis_vcr.replay.estimate import Estimate
from kinesis_vcr.replay.options import ReplayOptions
from kinesis_vcr.replay.plan import Plan, estimate_replay, plan_live_replay, plan_replay
from kinesis_vcr.replay.put import plan_put
from kinesis_vcr.runtime.aws import Aws
from kinesis_vcr.runtime.errors import UsageError, VcrError
from kinesis_vcr.runtime.workers import Workers
from kinesis_vcr.search.erase import erase
from kinesis_vcr.search.query import Query
from kinesis_vcr.search.scan import Scan
from kinesis_vcr.sources.archive import ArchiveSource
from kinesis_vcr.sources.files import open_files
from kinesis_vcr.sources.filtered import FilteredSource, open_filtered_stream, select_archive_source
from kinesis_vcr.sources.filters import RecordFilter
from kinesis_vcr.sources.kafka.settings import KafkaSettings
from kinesis_vcr.sources.kafka.topic import open_topic
from kinesis_vcr.sources.lambda_failure import parse_lambda_failure
from kinesis_vcr.sources.live_source import LiveSource, ReadMethod, open_live_source
from kinesis_vcr.sources.source import RecordSource

__all__ = [
    "Archive",
    "Aws",
    "Batch",
    "Compaction",
    "Coverage",
    "DamageError",
    "DateInventory",
    "Erasure",
    "Estimate",
    "Finding",
    "HotspotOptions",
    "HotspotReport",
    "KafkaSettings",
    "LiveSource",
    "Outcome",
    "Plan",
    "ReadMethod",
    "Record",
    "RecordFilter",
    "RecorderStatus",
    "Registries",
    "ReplayIncompleteError",
    "ReplayOptions",
    "ReplayStoppedError",
    "SchemaOptions",
    "SchemaReport",
    "Selection",
    "ShardState",
    "ShardStatus",
    "StreamComparison",
    "StreamInventory",
    "Target",
    "UsageError",
    "VcrError",
    "Verification",
    "Window",
    "Workers",
    "batches",
    "compact",
    "count_schemas",
    "decode_payload",
    "erase",
    "estimate_replay",
    "find_hotspots",
    "list_dates",
    "list_streams",
    "open_archive",
    "open_files",
    "open_filtered_stream",
    "open_live_source",
    "open_topic",
    "parse_lambda_failure",
    "parse_window",
    "plan_live_replay",
    "plan_put",
    "plan_replay",
    "query",
    "read_status",
    "records",
    "replay",
    "select",
    "select_archive_source",
    "verify",
    "verify_against_stream",
]


def batches(selection: Selection | RecordSource, *, allow_gaps: bool = False) -> Iterator[Batch]:
    """Return Arrow tables with the payloads in Base64.

    Raises DamageError at once for a problem in `selection.coverage`, unless `allow_gaps`, and on reaching damage.
    """
    return map(_encode_payloads, _check_coverage(selection, allow_gaps).read_batches())


def records(selection: Selection | RecordSource, *, allow_gaps: bool = False) -> Iterator[Record]:
    """Like `batches`, one record at a time."""
    return (record for batch in batches(selection, allow_gaps=allow_gaps) for record in iter_records(batch))


def query(
    sql: str, selection: Selection | RecordSource, *, allow_gaps: bool = False, workers: Workers | None = None
) -> pa.Table:
    """Return the result of the SELECT statement `sql` over the table `records`. It raises as `batches` does."""
    source = _check_coverage(selection, allow_gaps)
    filtered_source = source if isinstance(source, FilteredSource) else FilteredSource(source, RecordFilter())
    with Query(sql).run(Scan(filtered_source, workers or Workers(1))) as result:
        return result.to_table()


def _check_coverage(selection: Selection | RecordSource, allow_gaps: bool) -> RecordSource:
    """Return `selection` as a source. Raise DamageError for a problem in its coverage, unless `allow_gaps`."""
    source = ArchiveSource(selection) if isinstance(selection, Selection) else selection
    if source.coverage.problems and not allow_gaps:
        raise DamageError(source.coverage.problems[0])
    return source


def _encode_payloads(batch: Batch) -> Batch:
    rows = batch.rows
    return replace(batch, rows=rows.set_column(rows.schema.get_field_index("data"), "data", get_base64_payloads(rows)))
