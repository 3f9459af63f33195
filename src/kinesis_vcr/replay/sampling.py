"""Choose what to read for a plan's statistics: all of a source, or a sample of a long window of an archive."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from kinesis_vcr.archive.selection import IndexedChunk, Selection
from kinesis_vcr.model.batch import Batch
from kinesis_vcr.model.findings import Finding
from kinesis_vcr.model.window import Window
from kinesis_vcr.replay.options import Transform
from kinesis_vcr.replay.replay_source import ReplaySource
from kinesis_vcr.replay.traffic_statistics import STATISTICS_COLUMNS, TrafficStatistics, compute_traffic_statistics
from kinesis_vcr.replay.transform import apply_transform
from kinesis_vcr.sources.archive import ArchiveSource
from kinesis_vcr.sources.source import RecordSource

_MAX_COUNTED_RECORDS = 20_000_000
_MAX_COUNTED_CHUNKS = 1000
_MAX_COUNTED_LEGACY_BYTES = 64 * 1024 * 1024
_LEGACY_SAMPLE_CHUNKS = 64
_MAX_TRANSFORMED_RECORDS = 200_000
_MAX_TRANSFORMED_BYTES = 256 * 1024 * 1024
_TRANSFORM_SAMPLE_PARTS = 32


def measure_traffic(source: ReplaySource) -> TrafficStatistics:
    """Return the statistics of `source`. A filtered source is never sampled, because its matches may be rare."""
    if source.selection and not source.is_filtered:
        sample, weights = _sample_selection(source.selection)
        if weights and (statistics := _count_records(ArchiveSource(sample), weights)).record_count:
            # The last line of a truncated legacy chunk is incomplete, which is not damage.
            damage = tuple(finding for finding in statistics.damage if finding.shard_id or None not in weights)
            return _add_listed_times(replace(statistics, is_sampled=True, damage=damage), source.selection)
    statistics = _count_records(source.records, {})
    return _add_listed_times(statistics, source.selection) if source.selection else statistics


def measure_transformed_traffic(
    source: ReplaySource, statistics: TrafficStatistics | None, transform: Transform
) -> tuple[TrafficStatistics, float, float]:
    """Return statistics, and the factors by which `transform` changes their record count and their payload bytes.

    A small source, or one without `statistics`, is transformed whole. Otherwise the factors come from a sample.
    """
    if not statistics or (
        statistics.record_count <= _MAX_TRANSFORMED_RECORDS and statistics.payload_bytes <= _MAX_TRANSFORMED_BYTES
    ):
        batches = source.records.read_batches(on_damage=lambda _: None)
        transformed = (replace(batch, rows=apply_transform(transform, batch)[1]) for batch in batches)
        return compute_traffic_statistics(source.records, transformed), 1, 1
    totals = np.zeros((2, 2))  # Records and payload bytes, before and after.
    for batch in _read_transform_sample(source.records):
        for row, rows in enumerate((batch.rows, apply_transform(transform, batch)[1])):
            totals[row] += len(rows), rows["payload_size"].to_numpy().sum()
    record_factor, byte_factor = totals[1] / np.maximum(totals[0], 1)
    return replace(statistics, is_sampled=True), float(record_factor), float(byte_factor)


def _read_transform_sample(source: RecordSource) -> Iterator[Batch]:
    """Yield the first batches of evenly spaced parts of `source`."""
    parts = source.split(_TRANSFORM_SAMPLE_PARTS)
    for part in parts:
        record_count = payload_bytes = 0
        for batch in part.read_batches(on_damage=lambda _: None):
            yield batch
            record_count += len(batch.rows) * len(parts)
            payload_bytes += int(batch.rows["payload_size"].to_numpy().sum()) * len(parts)
            if record_count >= _MAX_TRANSFORMED_RECORDS or payload_bytes >= _MAX_TRANSFORMED_BYTES:
                break


def _count_records(source: RecordSource, weights: dict[str | None, float]) -> TrafficStatistics:
    damage: list[Finding] = []
    batches = source.read_batches(STATISTICS_COLUMNS, on_damage=damage.append)
    return replace(compute_traffic_statistics(source, batches, weights), damage=tuple(damage))


def _add_listed_times(statistics: TrafficStatistics, selection: Selection) -> TrafficStatistics:
    """Widen `arrival_range_ms` by the legacy chunks, and by the chunks that a sample did not read."""
    times_ms = [*(statistics.arrival_range_ms or ()), *(chunk.written_range_ms[0] for chunk in selection.legacy_chunks)]
    descriptors = [chunk.descriptor for shard in selection.shards for chunk in shard.chunks]
    if statistics.is_sampled and descriptors:
        times_ms.append(max(min(chunk.min_arrival_ms for chunk in descriptors), selection.window.start_ms))
        times_ms.append(min(max(chunk.max_arrival_ms for chunk in descriptors), selection.window.end_ms))
    return replace(statistics, arrival_range_ms=(min(times_ms), max(times_ms)) if times_ms else None)


def _sample_selection(selection: Selection) -> tuple[Selection, dict[str | None, float]]:
    """Return what to read, and the weight of each shard that is sampled. Legacy chunks have the shard ID None."""
    weights: dict[str | None, float] = {}
    shards, legacy_chunks = list(selection.shards), selection.legacy_chunks
    fraction = min(
        _MAX_COUNTED_RECORDS / max(selection.listed_record_count, 1),
        _MAX_COUNTED_CHUNKS / max(selection.chunk_count - len(legacy_chunks), 1),
    )
    for shard_index, shard in enumerate(selection.shards if fraction < 1 else ()):
        counts = np.array([_estimate_window_records(chunk, selection.window) for chunk in shard.chunks])
        indexes = _sample_by_size(counts, max(round(fraction * len(counts)), 1))
        if len(indexes) < len(counts):
            shards[shard_index] = shard.replace_chunks(shard.chunks[index] for index in indexes)
            weights[shard.shard_id] = counts.sum() / counts[indexes].sum()
    sizes = np.array([legacy.chunk.size for legacy in legacy_chunks], float)
    if sizes.sum() > _MAX_COUNTED_LEGACY_BYTES:
        chosen = [legacy_chunks[index] for index in _sample_by_size(sizes, _LEGACY_SAMPLE_CHUNKS)]
        max_bytes = _MAX_COUNTED_LEGACY_BYTES // len(chosen)
        legacy_chunks = tuple(
            replace(legacy, chunk=legacy.chunk._replace(size=min(legacy.chunk.size, max_bytes))) for legacy in chosen
        )
        weights[None] = sizes.sum() / sum(legacy.chunk.size for legacy in legacy_chunks)
    return replace(selection, shards=tuple(shards), legacy_chunks=legacy_chunks), weights


def _sample_by_size(sizes: NDArray[np.float64], count: int) -> list[int]:
    """Return the indexes of the items at `count` equal steps through the cumulative `sizes`."""
    cumulative_sizes = sizes.cumsum()
    return sorted(set(cumulative_sizes.searchsorted((np.arange(count) + 0.5) / count * cumulative_sizes[-1]).tolist()))


def _estimate_window_records(chunk: IndexedChunk, window: Window) -> float:
    start_ms, end_ms = chunk.descriptor.min_arrival_ms, chunk.descriptor.max_arrival_ms + 1
    overlap_ms = min(end_ms, window.end_ms) - max(start_ms, window.start_ms)
    return max(chunk.descriptor.record_count, 1) * max(overlap_ms, 1) / (end_ms - start_ms)
