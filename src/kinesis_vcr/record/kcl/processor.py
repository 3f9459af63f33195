"""One shard's kclpy record processor. It drives a `ShardRecorder` and checkpoints exactly what is stored."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

from amazon_kclpy.checkpoint_error import CheckpointError
from amazon_kclpy.v3.processor import RecordProcessorBase

from kinesis_vcr.model.position import Position
from kinesis_vcr.record.kcl.lease_table import SentinelCheckpoint, parse_checkpoint
from kinesis_vcr.record.kcl.messages import (
    DaemonRecord,
    Initialize,
    LeaseLost,
    ProcessRecords,
    ShardEnded,
    ShutdownRequested,
    convert_records,
)
from kinesis_vcr.record.retrying_writer import RecorderContext
from kinesis_vcr.record.shard_recorder import ShardRecorder
from kinesis_vcr.record.source_stream import ShardExpiredError
from kinesis_vcr.runtime.errors import VcrError
from kinesis_vcr.runtime.logs import get_logger
from kinesis_vcr.runtime.retry import call_with_retry

# The daemon prefetches: a batch was fetched no earlier than the batch this many before it was received.
_PREFETCHED_BATCH_COUNT = 5
# Fan-out queues any number of batches during a stall, so only a batch that was waited for this long is counted.
_MIN_WAIT_SECONDS = 0.05
# MillisBehindLatest is coarse, and arrival times can decrease within a shard.
_LAG_MARGIN_MS = 5000
_CHECKPOINT_TIMEOUT_SECONDS = 60
_LEASE_LOST_ERROR = "ShutdownException"
# Every other error is retried. The daemon reports a network failure as RuntimeException.
_FATAL_CHECKPOINT_ERRORS = {_LEASE_LOST_ERROR, "InvalidStateException", "IllegalArgumentException"}


class ShardProcessor(RecordProcessorBase):  # type: ignore[misc]  # kclpy has no type information
    """The callbacks run on one thread. `is_worker_stopping` tells a shutdown from a handover of the lease."""

    recorder: ShardRecorder[DaemonRecord]  # once `shard_id` is set

    def __init__(self, context: RecorderContext, is_worker_stopping: Callable[[], bool] = lambda: True) -> None:
        self.shard_id: str | None = None
        self.holds_lease = True
        self.is_finished = False  # whether it has shut down with every received record stored and checkpointed
        self._context = context
        self._is_worker_stopping = is_worker_stopping
        self._is_shard_expired = False
        self._checkpointed_position: Position | None = None
        self._receipt_times_ms: deque[int] = deque(maxlen=_PREFETCHED_BATCH_COUNT)
        self._idle_since_seconds = 0.0
        self._log = get_logger()

    def initialize(self, message: Initialize) -> None:
        self.recorder = ShardRecorder(self._context, message.shard_id, convert_records)
        self.shard_id = message.shard_id
        self._log = self._log.bind(shard=message.shard_id)
        checkpoint = parse_checkpoint(message.sequence_number or "TRIM_HORIZON", message.sub_sequence_number or 0)
        if isinstance(checkpoint, Position):
            self._checkpointed_position = checkpoint
        start_ms = self._context.source.clock.get_now_ms() if checkpoint is SentinelCheckpoint.LATEST else None
        try:
            self.recorder.open(self._checkpointed_position, start_ms)
        except ShardExpiredError:
            # Its hash range is unknown, so nothing is written. The daemon reports its end next.
            self._is_shard_expired = True
            self._log.error("the shard expired before it was recorded, so any records that it had are lost")
        else:
            self._log.info("recording", after=message.sequence_number)

    def process_records(self, message: ProcessRecords) -> None:
        if self._is_shard_expired and message.records:
            raise VcrError(f"The daemon delivered records of {self.shard_id}, which the source stream does not have.")
        if self._is_recording():
            self.is_finished = False
            self.recorder.add_batch(
                message.records,
                size_bytes=message.line_bytes,
                read_through_ms=self._compute_read_through_ms(message),
                millis_behind_latest=message.millis_behind_latest,
            )
            self._checkpoint_durable_position(message.checkpointer)
            self._idle_since_seconds = time.monotonic()

    def shutdown_requested(self, message: ShutdownRequested) -> None:
        """Store and checkpoint. The daemon sends this before it stops or hands the lease over, then `lease_lost`."""
        if self._is_recording():
            self.recorder.flush()
            self._checkpoint_durable_position(message.checkpointer)
        # The checkpoint may have shown that another worker owns the shard, and with it the watermark.
        if self._is_recording():
            self.recorder.stop(is_final=self._is_worker_stopping())
        if self.holds_lease:
            self.is_finished = True

    def shard_ended(self, message: ShardEnded) -> None:
        if self._is_recording():
            self.recorder.end_shard()
        # Only a checkpoint without a position ends the lease, and the daemon does not send this message again.
        if not self.holds_lease or not self._try_checkpoint(message.checkpointer):
            raise VcrError(f"The lease of {self.shard_id} was lost at the shard's end. A restart will finish it.")
        self.holds_lease, self.is_finished = False, True
        self._log.info("the shard has ended", records=self.recorder.metrics.record_count)

    def lease_lost(self, message: LeaseLost) -> None:
        self._abandon_lease()

    def _is_recording(self) -> bool:
        return self.holds_lease and not self._is_shard_expired

    def _compute_read_through_ms(self, message: ProcessRecords) -> int:
        """Return a time before which every record of the shard has been received, or 0."""
        fetch_time_ms = self._receipt_times_ms[0] if len(self._receipt_times_ms) == _PREFETCHED_BATCH_COUNT else 0
        if time.monotonic() - self._idle_since_seconds >= _MIN_WAIT_SECONDS:
            self._receipt_times_ms.append(self._context.source.clock.get_now_ms())
        last_arrival_ms = message.records[-1].arrival_time_ms if message.records else 0
        if message.millis_behind_latest == 0:
            return max(last_arrival_ms, fetch_time_ms)
        if message.records or message.millis_behind_latest is None:
            return last_arrival_ms
        # Kinesis returns many empty batches while it crosses a period without records.
        return max(fetch_time_ms - message.millis_behind_latest - _LAG_MARGIN_MS, 0)

    def _checkpoint_durable_position(self, checkpointer: Any) -> None:
        position = self.recorder.durable_position
        if position is None or position == self._checkpointed_position:
            return
        if self._try_checkpoint(checkpointer, position.sequence_number, position.sub_sequence_number):
            self._checkpointed_position = position

    def _try_checkpoint(self, checkpointer: Any, *position: str | int) -> bool:
        """Checkpoint at `position`, or at the shard's end without one. Return False if the lease was lost."""
        try:
            call_with_retry(
                lambda: checkpointer.checkpoint(*position),
                is_retryable=self._is_checkpoint_retryable,
                timeout_seconds=_CHECKPOINT_TIMEOUT_SECONDS,
            )
        except CheckpointError as error:
            if error.value != _LEASE_LOST_ERROR:
                raise VcrError(
                    f"Cannot checkpoint {self.shard_id}: the daemon answered {error.value}. Check the lease table. "
                    "Stored records are safe, and a restart resumes from the last checkpoint."
                ) from error
            self._abandon_lease()
        return self.holds_lease

    def _is_checkpoint_retryable(self, error: BaseException) -> bool:
        self.recorder.metrics.checkpoint_failure_count += 1
        return isinstance(error, CheckpointError) and error.value not in _FATAL_CHECKPOINT_ERRORS

    def _abandon_lease(self) -> None:
        if self._is_recording() and not self.recorder.metrics.buffered_bytes:
            self.is_finished = self.recorder.durable_position == self._checkpointed_position
        self.recorder.discard_buffer()
        if self.holds_lease:
            self.holds_lease = False
            self._log.info("no longer recording", records=self.recorder.metrics.record_count)
