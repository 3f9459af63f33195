"""The checks that a replay must pass before its first write."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from kinesis_vcr.archive.format.positions import POSITION_COLUMNS
from kinesis_vcr.archive.reader import find_unrestored_objects
from kinesis_vcr.archive.selection import Selection
from kinesis_vcr.kinesis.put_records import MAX_KEY_CHARACTERS, find_invalid_keys
from kinesis_vcr.model.batch import Batch
from kinesis_vcr.model.coverage import Coverage
from kinesis_vcr.model.findings import Finding
from kinesis_vcr.replay.options import ReplayOptions
from kinesis_vcr.replay.routing import GENERATED_KEY_BYTES, RoutingPolicy
from kinesis_vcr.replay.state import ReplayState
from kinesis_vcr.runtime.errors import VcrError
from kinesis_vcr.runtime.formatting import format_count
from kinesis_vcr.sources.source import RecordSource

MAX_KEY_BYTES = 4 * MAX_KEY_CHARACTERS

_MAX_LISTED_LINES = 10
_CHECKED_COLUMNS = ["partition_key", "payload_size"]


def check_no_gaps(coverage: Coverage) -> None:
    if coverage.missing:
        raise VcrError(
            f"Records are missing from the window {coverage.window}:\n{format_lines(coverage.missing)}\n"
            "Narrow the window, or pass --allow-gaps to send the other records."
        )


def check_no_damage(damage: Sequence[Finding]) -> None:
    if damage:
        raise VcrError(
            f"Some records of the window cannot be read:\n{format_lines(damage)}\n"
            "Fix the cause, or pass --skip-damaged to send the other records."
        )


def check_earlier_omissions(state: ReplayState, options: ReplayOptions) -> None:
    """Require the flag with which an earlier run passed missing records, since restored ones go out of order."""
    for omissions, flag, has_flag in (
        (state.allowed_gaps, "--allow-gaps", options.allow_gaps),
        (state.skipped_damage, "--skip-damaged", options.skip_damaged),
    ):
        if omissions and not has_flag and options.order != "none":
            raise VcrError(
                f"An earlier run with {flag} passed over these records:\n{format_lines(omissions)}\n"
                "If they have been restored, they can only be sent after later records of their keys. "
                f"Pass {flag} again to accept that, or give --state a new file to replay the whole window in order."
            )


def check_objects_restored(selection: Selection) -> None:
    if keys := find_unrestored_objects(selection):
        urls = [selection.archive.store.get_url(key) for key in keys]
        raise VcrError(
            f"The window needs {format_count(len(keys), 'object')} in cold storage:\n{format_lines(urls)}\n"
            "Restore them with `aws s3api restore-object`, and run this again."
        )


def format_lines(items: Sequence[object]) -> str:
    lines = [f"  {item}" for item in items[:_MAX_LISTED_LINES]]
    if len(items) > _MAX_LISTED_LINES:
        lines.append(f"  and {len(items) - _MAX_LISTED_LINES:,} more")
    return "\n".join(lines)


class RecordValidator:
    """Finds the records that the target would reject, and with them their whole request."""

    def __init__(self, routing: RoutingPolicy, options: ReplayOptions, max_record_bytes: int) -> None:
        self._routing, self._max_record_bytes = routing, max_record_bytes
        self._allows_any_key = options.aggregate or routing.random_keys

    def check_source(self, source: RecordSource) -> None:
        """Raise for the first such record of `source`. Damage is left for the replay to report."""
        # Positions cost more to read than the checked columns, so they are read only in order to name a record.
        batches = source.read_batches(_CHECKED_COLUMNS, on_damage=lambda _: None)
        if any(self._find_problem(batch.rows) for batch in batches):
            for batch in source.read_batches([*_CHECKED_COLUMNS, *POSITION_COLUMNS], on_damage=lambda _: None):
                self.check_batch(batch)

    def check_batch(self, batch: Batch) -> None:
        if not (problem := self._find_problem(batch.rows)):
            return
        row_index, description = problem
        subject = f"A record in or after {batch.object_key}"
        if batch.shard_id:
            sequence_number, sub_sequence_number = (batch.rows[name][row_index] for name in POSITION_COLUMNS)
            subject = f"Record {sequence_number} (sub-sequence number {sub_sequence_number}) of {batch.shard_id}"
        raise VcrError(f"{subject} {description}")

    def _find_problem(self, rows: pa.Table) -> tuple[int, str] | None:
        """Return the index of a row that cannot be sent, and the reason."""
        keys, sizes = rows["partition_key"], rows["payload_size"].to_numpy()
        if not self._allows_any_key and len(invalid_rows := np.flatnonzero(find_invalid_keys(keys))):
            length = len(keys[invalid_rows[0]].as_py())
            return int(invalid_rows[0]), (
                f"has a partition key of {length:,} characters, and PutRecords accepts 1 to {MAX_KEY_CHARACTERS}. "
                "Pass --aggregate to send it inside an aggregate, --random-keys, or a --transform that changes the key."
            )
        if self._routing.random_keys:
            sizes = sizes + GENERATED_KEY_BYTES
        else:
            missing_key_bytes = 0 if self._routing.target_ignores_keys else GENERATED_KEY_BYTES
            sizes = sizes + pc.binary_length(keys).fill_null(missing_key_bytes).to_numpy()
        if sizes.max(initial=0) > self._max_record_bytes:
            return int(sizes.argmax()), (
                f"has {sizes.max():,} bytes with its key, which is over the target's limit of "
                f"{self._max_record_bytes:,}. Raise the limit with `aws kinesis update-max-record-size`, or have a "
                "--transform shrink or drop the record."
            )
        return None
