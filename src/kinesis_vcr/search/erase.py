"""Erase the records that match a filter."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Self

import numpy as np

from kinesis_vcr.archive.archive import Archive
from kinesis_vcr.archive.compaction import ProgressFactory, ignore_progress
from kinesis_vcr.archive.erasure import Erasure, ErasureCriteria, ErasurePlan, apply_erasure, plan_erasure
from kinesis_vcr.model.batch import Batch
from kinesis_vcr.model.findings import DamageHandler
from kinesis_vcr.model.window import ALL_TIME, Window
from kinesis_vcr.runtime.errors import UsageError
from kinesis_vcr.runtime.workers import Workers
from kinesis_vcr.sources.filtered import select_archive_source
from kinesis_vcr.sources.filters import RecordFilter
from kinesis_vcr.sources.matching import Mask, get_matcher
from kinesis_vcr.sources.search_statistics import SearchStatistics


def erase(
    archive: Archive,
    record_filter: RecordFilter,
    window: Window | None = None,
    *,
    dry_run: bool = False,
    confirm: Callable[[ErasurePlan], None] = lambda _plan: None,
    workers: Workers | None = None,
    track_progress: ProgressFactory = ignore_progress,
) -> Erasure:
    """Erase the records of `window`, or of the whole archive, that match `record_filter`.

    `confirm` is called before the first change, and cancels the erasure by raising an exception.
    """
    if not record_filter:
        raise UsageError("No filter was given, which would erase every record. Give one, such as --key or --where.")
    matcher = get_matcher(record_filter)
    if not record_filter.has_sequence_range:
        window = window or ALL_TIME
    if record_filter.has_sequence_range or record_filter.shard_ids:
        # This checks the shard IDs, and finds the shard and the window of a sequence range.
        source = select_archive_source(archive, window, record_filter)
        window, record_filter = source.window, source.record_filter
    needs_positions = record_filter.shard_ids or record_filter.keys or record_filter.sample
    criteria = ErasureCriteria(
        create_matcher=partial(_FilterMatcher, record_filter),
        columns=frozenset(matcher.columns),
        shard_ids=tuple(record_filter.shard_ids),
        keys=tuple(record_filter.keys),
        applies_to_legacy_chunks=not needs_positions,
    )
    workers = workers or Workers(1)
    plan = plan_erasure(archive, window or ALL_TIME, criteria, workers, track_progress)
    if dry_run:
        return Erasure(plan.records, 0, 0, plan.obstacles, plan.warnings)
    confirm(plan)
    return apply_erasure(plan, workers=workers, track_progress=track_progress)


@dataclass
class _FilterMatcher:
    record_filter: RecordFilter
    statistics: SearchStatistics = field(default_factory=SearchStatistics)

    def match(self, batch: Batch, on_undecodable: DamageHandler) -> Mask:
        legacy_record_count = self.statistics.legacy_record_count
        mask = get_matcher(self.record_filter).match(batch, self.statistics, on_undecodable)
        # An expression on a column that legacy chunks lack cannot rule out any of their records.
        return np.ones_like(mask) if self.statistics.legacy_record_count > legacy_record_count else mask

    def merge(self, other: Self) -> None:
        self.statistics.merge(other.statistics)

    def list_warnings(self) -> list[str]:
        return self.statistics.list_warnings()
