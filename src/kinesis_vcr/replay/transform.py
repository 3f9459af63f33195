"""Load and call the user's --transform function. If it fails, the original record is not sent."""

import importlib
import sys
import threading
import traceback
from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from kinesis_vcr.kinesis.put_records import MAX_KEY_CHARACTERS
from kinesis_vcr.model.batch import Batch
from kinesis_vcr.model.record import Record, iter_records
from kinesis_vcr.replay.options import Transform
from kinesis_vcr.runtime.errors import UsageError, VcrError

_call_lock = threading.Lock()  # A user's function need not be thread-safe.


def get_transform_name(transform: Transform | str) -> str:
    if isinstance(transform, str):
        return transform.strip()
    return f"{transform.__module__}:{getattr(transform, '__qualname__', type(transform).__qualname__)}"


def load_transform(transform: Transform | str) -> Transform:
    """Return the function that `transform` is, or that it names as "module:function"."""
    if not isinstance(transform, str):
        return transform
    module_name, _, function_name = transform.strip().partition(":")
    if not function_name.isidentifier() or not all(map(str.isidentifier, module_name.split("."))):
        raise UsageError(
            f"Invalid --transform {transform!r}: expected module:function, such as privacy:mask for mask() in "
            "./privacy.py."
        )
    if str(Path.cwd()) not in sys.path:
        sys.path.append(str(Path.cwd()))  # Last, so that no file in the working directory shadows a library.
    try:
        function: Transform = getattr(importlib.import_module(module_name.removesuffix(".py")), function_name)
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # The module may call sys.exit(), directly or through argparse.
        raise UsageError(
            f"Cannot load the transform {transform}: {type(error).__name__}: {error}. "
            "Its module must be in the working directory or on PYTHONPATH, and must import without error."
        ) from error
    if not callable(function):
        raise UsageError(f"The transform {transform} is not a function.")
    return function


def apply_transform(transform: Transform, batch: Batch) -> tuple[NDArray[np.intp], pa.Table]:
    """Return the indexes of the rows of `batch` that `transform` keeps, and those rows with its changes."""
    with _call_lock:
        results = [_transform_record(transform, record, batch) for record in iter_records(batch)]
    kept_indexes = np.flatnonzero([result is not None for result in results])
    kept_results = [result for result in results if result]
    rows = batch.rows.drop_columns("data").take(kept_indexes)
    columns = {name: rows[name] for name in rows.column_names} | {
        "partition_key": pa.array([key for key, _ in kept_results], pa.string()),
        "payload_size": pa.array([len(data) for _, data in kept_results], pa.int32()),
        "data": pa.array([data for _, data in kept_results], pa.binary()),
    }
    return kept_indexes, pa.table(columns)


def _transform_record(transform: Transform, record: Record, batch: Batch) -> tuple[str | None, bytes] | None:
    if record.shard_id is None:  # The position and time of a legacy record are synthetic.
        record = replace(record, sequence_number=None, sub_sequence_number=None, arrival_time=None)
    try:
        result: object = transform(record)
    except BaseException as error:
        if isinstance(error, KeyboardInterrupt) and threading.current_thread() is threading.main_thread():
            raise
        # The exception's text may quote the payload, so it is neither shown nor chained.
        frames = traceback.extract_tb(error.__traceback__)
        frame = frames[1] if len(frames) > 1 else frames[0]
        problem = f"raised {type(error).__name__} at {frame.filename}, line {frame.lineno},"
        raise _build_error(problem, record, batch) from None
    if result is None:
        return None
    key, data = (result.partition_key, result.data) if isinstance(result, Record) else (record.partition_key, result)
    if not isinstance(data, bytes | bytearray):
        raise _build_error(f"returned {type(data).__name__} instead of bytes, a Record or None", record, batch)
    if key != record.partition_key and key is not None and not _is_valid_key(key):
        raise _build_error(f"returned a partition key that is not 1 to {MAX_KEY_CHARACTERS} characters", record, batch)
    return key, bytes(data)


def _is_valid_key(key: object) -> bool:
    if not isinstance(key, str) or not 1 <= len(key) <= MAX_KEY_CHARACTERS:
        return False
    return key.encode(errors="ignore").decode() == key  # A lone surrogate has no UTF-8 encoding.


def _build_error(problem: str, record: Record, batch: Batch) -> VcrError:
    subject = f"a line of {batch.object_key}"
    if record.shard_id:
        subject = f"record {record.sequence_number} of {record.shard_id}"
    return VcrError(f"The transform {problem} for {subject}. That record was not sent. Fix the transform.")
