"""The stream itself as a `RecordSource`.

A window is cut off at the present before the shards are listed, so the listing has every shard that can hold one of
its records. With `follow` the window stays open, and the shards are listed again whenever one of them ends.
"""

from collections.abc import Callable, Collection, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from queue import Empty, Full, Queue
from threading import Event, Thread
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinesis_vcr.kinesis.fan_out import register_temporary_consumer
from kinesis_vcr.kinesis.polling import FOLLOW_RATE, SHARED_RATE
from kinesis_vcr.kinesis.read_responses import StartingPosition
from kinesis_vcr.kinesis.service_clock import MAX_CLOCK_ERROR_MS
from kinesis_vcr.kinesis.shard_reader import ShardPage, ShardReader, ShardReadError, create_read_client
from kinesis_vcr.kinesis.shard_scheduler import ShardScheduler, wait_for_children
from kinesis_vcr.kinesis.shards import Shard, StreamSummary, describe_stream, list_shards
from kinesis_vcr.kinesis.stream_identifier import StreamIdentifier
from kinesis_vcr.model.batch import Batch, get_arrival_times_ms
from kinesis_vcr.model.coverage import Coverage
from kinesis_vcr.model.findings import DamageError, DamageHandler, Finding, FindingKind, raise_damage
from kinesis_vcr.model.position import Position
from kinesis_vcr.model.shard_graph import ShardGraph, normalize_shard_id
from kinesis_vcr.model.timestamps import format_time
from kinesis_vcr.model.window import ALL_TIME, Window
from kinesis_vcr.runtime.aws import Aws, format_aws_error, get_error_code
from kinesis_vcr.runtime.errors import UsageError
from kinesis_vcr.runtime.logs import get_logger
from kinesis_vcr.sources.deaggregation import deaggregate_records
from kinesis_vcr.sources.source import SourceShard, SourceSize

MAX_CONCURRENT_SHARDS = 128
_MAX_QUEUED_PAGES = 16
_STOP_CHECK_SECONDS = 0.25
_MAX_LISTED_SHARDS = 10


class ReadMethod(Enum):
    POLL = auto()
    FAN_OUT = auto()
    POLL_UNLESS_DENIED = auto()


class StreamGapError(DamageError):
    """Records of the window could not be read from the stream."""

    def __str__(self) -> str:
        return f"Reading the stream left a {self.finding}."


class _ShardUpdate(NamedTuple):
    shard_id: str
    rows: pa.Table | None = None
    covered_seconds: int = 0  # of the window, since the previous update
    gap: Finding | None = None
    is_last: bool = False
    is_shard_end: bool = False


@dataclass(frozen=True)
class LiveSource:
    """A window of a stream, from `open_live_source`. Each call of `read_batches` reads it from Kinesis again."""

    kinesis: Any  # for the calls that describe the stream
    reader: ShardReader
    summary: StreamSummary
    lineage: list[Shard]  # every shard within retention
    window: Window
    shard_ids: frozenset[str] = frozenset()  # empty for all shards
    follow: bool = False
    stop: Event = field(default_factory=Event)  # ends `follow`
    after: Position | None = None
    max_concurrent_shards: int = MAX_CONCURRENT_SHARDS
    on_progress: Callable[[int], None] | None = None  # its arguments add up to `shard_seconds`

    @property
    def end_ms(self) -> int:
        """The arrival time at which reading stops."""
        return self.window.end_ms if self.follow else min(self.window.end_ms, self.summary.described_at_ms)

    @property
    def shards(self) -> list[SourceShard]:
        graph = ShardGraph({shard.id: shard.parents for shard in self.lineage})
        graph = graph.select_shards(self.shard_ids or [shard.id for shard in self.lineage])
        hash_ranges = {shard.id: (shard.hash_start, shard.hash_end) for shard in self.lineage}
        return [
            SourceShard(shard_id, graph.get_parent_ids(shard_id), hash_ranges[shard_id])
            for shard_id in graph.sort_topologically()
        ]

    @property
    def size(self) -> SourceSize:
        return SourceSize()

    @property
    def shard_seconds(self) -> int:
        return len(self.shard_ids or self.lineage) * self._to_window_seconds(self.end_ms)

    @property
    def coverage(self) -> Coverage:
        gaps = []
        horizon_ms = self.summary.described_at_ms - self.summary.retention_ms
        if horizon_ms > max(self.window.start_ms, self.summary.created_at_ms):
            detail = "older than the stream's retention"
            gaps.append(Finding(FindingKind.EXPIRED, None, self.window.start_ms, min(horizon_ms, self.end_ms), detail))
        return Coverage(
            stream=self.reader.stream.name,
            live=True,
            window=self.window,
            complete_through_ms=self.end_ms,
            gaps=tuple(gaps),
            stream_created_at_ms=self.summary.created_at_ms,
            observed_at_ms=self.summary.described_at_ms,
        )

    def select_shard(self, shard_id: str, after: Position | None = None) -> LiveSource:
        return replace(self, shard_ids=frozenset([shard_id]), after=after or self.after)

    def split(self, count: int) -> list[LiveSource]:
        return [self]

    def read_batches(
        self,
        columns: Sequence[str] | None = None,
        *,
        on_damage: DamageHandler = raise_damage,
    ) -> Generator[Batch]:
        """Yield batches with every column. Shards whose parents have been read are interleaved."""
        if len(self.shard_ids) == 1 and not self.follow:
            updates = self._read_shard(min(self.shard_ids), Event())
        else:
            updates = self._read_concurrently()
        with closing(updates):
            for update in updates:
                if update.gap:
                    try:
                        on_damage(update.gap)
                    except DamageError:
                        raise StreamGapError(update.gap) from None
                if self.on_progress:
                    self.on_progress(update.covered_seconds)
                if update.rows:
                    yield Batch(update.shard_id, update.rows)

    def _read_concurrently(self) -> Generator[_ShardUpdate]:
        shards = self.lineage
        scheduler = ShardScheduler(shards, self.shard_ids)
        updates: Queue[_ShardUpdate | Exception] = Queue(_MAX_QUEUED_PAGES)
        is_closed = Event()

        def start_ready_shards() -> None:
            for shard_id in scheduler.start_ready_shards(None if self.follow else self.max_concurrent_shards):
                # A daemon thread, so that an interrupt does not wait for a response.
                arguments = self._read_shard(shard_id, is_closed), updates, is_closed
                Thread(target=_forward_updates, args=arguments, name=shard_id, daemon=True).start()

        try:
            start_ready_shards()
            while scheduler.running_ids and not (self.follow and self.stop.is_set()):
                try:
                    update = updates.get(timeout=_STOP_CHECK_SECONDS)
                except Empty:
                    continue
                if isinstance(update, Exception):
                    raise update
                yield update
                if update.is_shard_end and self.follow and not self.shard_ids:
                    shards = wait_for_children(self.kinesis, self.reader.stream, update.shard_id, shards)
                    scheduler.add_shards(shards)
                if update.is_last:
                    scheduler.finish_shard(update.shard_id)
                    start_ready_shards()
        finally:
            is_closed.set()

    def _read_shard(self, shard_id: str, stop: Event) -> Generator[_ShardUpdate]:
        reached_ms = self.window.start_ms
        has_expiry_gap = bool(self.coverage.gaps)
        try:
            for page in self.reader.read_pages(shard_id, self.get_starting_position(), stop):
                if not has_expiry_gap and (gap := self._find_expiry_gap(shard_id, page, reached_ms)):
                    has_expiry_gap = True
                    yield _ShardUpdate(shard_id, gap=gap)
                is_last = page.is_shard_end or page.read_through_ms >= self.end_ms
                previous_seconds = self._to_window_seconds(reached_ms)
                reached_ms = self.end_ms if is_last else max(reached_ms, page.read_through_ms)
                covered_seconds = self._to_window_seconds(reached_ms) - previous_seconds
                yield _ShardUpdate(shard_id, self._select_rows(page), covered_seconds, None, is_last, page.is_shard_end)
                if is_last:
                    return
        except ShardReadError as error:
            if self.follow:
                raise
            detail = f"the shard could not be read: {format_aws_error(error.__cause__ or error)}"
            if _is_access_denied(error) and not self.reader.consumer_arn:
                detail += " Or pass --fan-out, which needs other permissions."
            gap = Finding(FindingKind.GAP, shard_id, reached_ms, self.end_ms, detail.rstrip("."))
            yield _ShardUpdate(shard_id, gap=gap, is_last=True)

    def get_starting_position(self) -> StartingPosition:
        if self.after:
            # Inclusive, because the position may be inside an aggregate.
            return StartingPosition.from_sequence_number(self.after.sequence_number, inclusive=True)
        latest_start_ms = self.summary.described_at_ms - MAX_CLOCK_ERROR_MS
        return StartingPosition.from_timestamp(min(self.window.start_ms, latest_start_ms))

    def _find_expiry_gap(self, shard_id: str, page: ShardPage, reached_ms: int) -> Finding | None:
        """Return the gap before `page` if the retention horizon has passed `reached_ms`. Kinesis skips it silently."""
        horizon_ms = page.service_time_ms - self.summary.retention_ms
        if self.after and page.records and page.records[0].sequence_number == self.after.sequence_number:
            return None
        if horizon_ms <= max(reached_ms, self.summary.created_at_ms):
            return None
        detail = "the records left the stream's retention before they were read"
        return Finding(FindingKind.GAP, shard_id, reached_ms, min(horizon_ms, self.end_ms), detail)

    def _select_rows(self, page: ShardPage) -> pa.Table | None:
        """Return the user records of `page` that are in the window and follow `after`."""
        if not page.records:
            return None
        rows = deaggregate_records(page.records)
        times_ms = get_arrival_times_ms(rows)
        mask = (times_ms >= self.window.start_ms) & (times_ms < self.end_ms)
        if self.after and page.records[0].sequence_number == self.after.sequence_number:
            is_later_record = np.asarray(pc.not_equal(rows["sequence_number"], self.after.sequence_number))
            mask &= is_later_record | (rows["sub_sequence_number"].to_numpy() > self.after.sub_sequence_number)
        return rows if mask.all() else rows.filter(mask)

    def _to_window_seconds(self, timestamp_ms: int) -> int:
        return (timestamp_ms - self.window.start_ms) // 1000


@contextmanager
def open_live_source(
    aws: Aws,
    stream: StreamIdentifier | str,
    window: Window | None = None,
    *,
    shard_ids: Collection[str] = (),
    method: ReadMethod = ReadMethod.POLL,
    follow: bool = False,
    stop: Event | None = None,
) -> Iterator[LiveSource]:
    """Yield `window` of `stream` as a source. A fan-out consumer exists only for the duration of the block.

    With `follow`, reading waits for new records until the window ends or `stop` is set, and `window` defaults to
    everything from now on.
    """
    stream = StreamIdentifier.parse(str(stream))
    aws = stream.apply_region(aws)
    session = aws.create_session()
    kinesis = aws.create_client("kinesis", session=session)
    summary = describe_stream(kinesis, stream)
    window = window or Window(summary.described_at_ms, ALL_TIME.end_ms)
    if window.start_ms >= summary.described_at_ms and not follow:
        now = format_time(summary.described_at_ms)
        raise UsageError(f"The window {window} is in the future: the time at Kinesis is {now}. Check its time zone.")
    lineage = list_shards(kinesis, stream)
    shard_ids = list(map(normalize_shard_id, shard_ids))
    _check_shard_ids(stream, lineage, shard_ids)
    reader = ShardReader(create_read_client(aws, session), stream, FOLLOW_RATE if follow else SHARED_RATE)
    source = LiveSource(kinesis, reader, summary, lineage, window, frozenset(shard_ids), follow, stop or Event())
    if method is ReadMethod.POLL_UNLESS_DENIED and _is_polling_denied(source):
        get_logger().info("GetRecords is denied, so the stream is read by fan-out")
        method = ReadMethod.FAN_OUT
    with ExitStack() as stack:
        if method is ReadMethod.FAN_OUT:
            consumer_arn = stack.enter_context(register_temporary_consumer(kinesis, summary.arn))
            source = replace(source, reader=replace(reader, consumer_arn=consumer_arn))
        yield source


def _forward_updates(updates: Iterator[_ShardUpdate], queue: Queue[_ShardUpdate | Exception], is_closed: Event) -> None:
    def put_update(update: _ShardUpdate | Exception) -> None:
        while not is_closed.is_set():
            with suppress(Full):
                queue.put(update, timeout=1)
                return

    try:
        for update in updates:
            put_update(update)
    except Exception as error:  # noqa: BLE001 (raised again in the consumer's thread)
        put_update(error)


def _check_shard_ids(stream: StreamIdentifier, lineage: list[Shard], shard_ids: Collection[str]) -> None:
    known_ids = [shard.id for shard in lineage]
    if unknown_ids := sorted(set(shard_ids) - set(known_ids)):
        listed = ", ".join(known_ids[:_MAX_LISTED_SHARDS]) + (", ..." if len(known_ids) > _MAX_LISTED_SHARDS else "")
        raise UsageError(f"The stream {stream} has no shard {unknown_ids[0]!r}. Its shards: {listed}.")


def _is_polling_denied(source: LiveSource) -> bool:
    """Make one call. Any other failure is left for `read_batches` to retry or report."""
    reader = replace(source.reader, retry_timeout_seconds=0)
    try:
        next(reader.read_pages(source.shards[0].shard_id, source.get_starting_position()))
    except ShardReadError as error:
        return _is_access_denied(error)
    return False


def _is_access_denied(error: ShardReadError) -> bool:
    return get_error_code(error.__cause__) == "AccessDeniedException"
