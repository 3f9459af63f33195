"""Record one shard: resume from the archive, and pass each page of the reader to a `ShardRecorder`."""

import threading
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial

from kinesis_vcr.archive.resume import find_resume_position
from kinesis_vcr.kinesis.read_responses import KinesisRecord, StartingPosition
from kinesis_vcr.kinesis.shard_reader import ShardPage, ShardReader
from kinesis_vcr.model.position import Position
from kinesis_vcr.record.direct.resume import choose_starting_position
from kinesis_vcr.record.retrying_writer import RecorderContext
from kinesis_vcr.record.shard_recorder import ShardRecorder
from kinesis_vcr.runtime.logs import get_logger
from kinesis_vcr.runtime.retry import call_with_retry
from kinesis_vcr.sources.deaggregation import deaggregate_records

_MAX_CONCURRENT_OPENS = 16


@dataclass(frozen=True)
class WorkerContext:
    """What the workers of one process share."""

    recording: RecorderContext
    reader: ShardReader
    stopping: threading.Event = field(default_factory=threading.Event)
    open_slots: threading.Semaphore = field(default_factory=partial(threading.Semaphore, _MAX_CONCURRENT_OPENS))
    listing_lock: threading.Lock = field(default_factory=threading.Lock)
    is_listed_after_until: threading.Event = field(default_factory=threading.Event)


class ShardWorker:
    """`run` has a thread of its own. Another thread can call `stop` while that one is blocked in a read."""

    def __init__(self, context: WorkerContext, shard_id: str) -> None:
        self.shard_id = shard_id
        self.recorder: ShardRecorder[KinesisRecord] | None = None  # None until `run` has acquired an open slot
        self._context = context
        self._lock = threading.Lock()  # orders `stop` after any write in progress
        self._is_open = False

    def run(self) -> bool:
        """Record until the shard ends, `--until` is reached or the engine stops. Return whether the shard ended."""
        context = self._context
        with context.open_slots, self._lock:
            if context.stopping.is_set():
                return False
            recorder = self.recorder = ShardRecorder(context.recording, self.shard_id, deaggregate_records)
            checkpoint, start = call_with_retry(
                self._find_resume_point, timeout_seconds=context.recording.outage_timeout_seconds
            )
            recorder.open(checkpoint)
            self._is_open = True
        get_logger().info("recording", shard=self.shard_id, after=checkpoint and checkpoint.sequence_number)
        with closing(context.reader.read_pages(self.shard_id, start, context.stopping)) as pages:
            for page in pages:
                last_arrival_ms = page.records[-1].arrival_time_ms if page.records else 0
                with self._lock:
                    if not self._is_open:
                        break
                    self._add_page(recorder, page)
                    if page.is_shard_end:
                        recorder.end_shard()
                        self._is_open = False
                        return True
                if recorder.has_reached_until and self._is_open_at_until(last_arrival_ms):
                    self.stop(is_final=True)
                    break
        return False

    def stop(self, *, is_final: bool) -> None:
        """Store what is buffered, and a watermark. `is_final` tells readers that the recording ends here."""
        with self._lock:
            if self.recorder and self._is_open:
                self.recorder.stop(is_final=is_final)
                self._is_open = False

    def _find_resume_point(self) -> tuple[Position | None, StartingPosition]:
        archive, source = self._context.recording.archive, self._context.recording.source
        metadata = archive.read_shard_metadata(self.shard_id).get(self.shard_id)
        checkpoint = find_resume_position(archive, self.shard_id)
        if checkpoint is None and metadata and metadata.start:
            checkpoint = metadata.start.after
        return checkpoint, choose_starting_position(metadata, checkpoint, source.get_earliest_start_ms())

    def _add_page(self, recorder: ShardRecorder[KinesisRecord], page: ShardPage) -> None:
        size_bytes = sum([len(record.data) for record in page.records])
        recorder.reserve_memory(size_bytes)
        recorder.add_batch(
            page.records,
            size_bytes=size_bytes,
            read_through_ms=page.read_through_ms,
            millis_behind_latest=page.millis_behind_latest,
        )

    def _is_open_at_until(self, last_arrival_ms: int) -> bool:
        """Return whether no child shard can have a record before `--until`.

        Being caught up does not prove that, because a closed shard can report it before its last page.
        """
        recording = self._context.recording
        source, until_ms = recording.source, recording.until_ms or 0
        if last_arrival_ms >= until_ms:
            return True
        with self._context.listing_lock:
            if not self._context.is_listed_after_until.is_set():
                call_with_retry(source.refresh, timeout_seconds=recording.outage_timeout_seconds)
                self._context.is_listed_after_until.set()
        shard = source.shards.get(self.shard_id)
        return shard is not None and shard.is_open
