"""Split the reading of a source into tasks, and run them on workers."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from kinesis_vcr.runtime.workers import Workers
from kinesis_vcr.sources.source import RecordSource, SourceSize

_SECONDS_PER_LOCAL_OBJECT = 0.0006
_SECONDS_PER_REMOTE_OBJECT = 0.003


@dataclass(frozen=True)
class CostModel:
    """The approximate CPU cost of a job. It decides only how the job is split, never the result."""

    seconds_per_record: float
    seconds_per_stored_byte: float = 0

    def estimate_cpu_seconds(self, size: SourceSize) -> float:
        seconds_per_object = _SECONDS_PER_REMOTE_OBJECT if size.is_remote else _SECONDS_PER_LOCAL_OBJECT
        return (
            size.object_count * seconds_per_object
            + size.record_count * self.seconds_per_record
            + size.stored_bytes * self.seconds_per_stored_byte
        )

    def choose_workers(self, size: SourceSize, workers: Workers) -> Workers:
        """Return `workers` with `count` set: the given count, or as many as a job of this `size` can use."""
        return replace(workers, count=workers.choose_task_count(self.estimate_cpu_seconds(size)))


def run_tasks[Result](
    function: Callable[[RecordSource], Result],
    source: RecordSource,
    workers: Workers,
    cost_model: CostModel,
    *,
    max_task_seconds: float = 1,
) -> Iterator[tuple[RecordSource, Result]]:
    """Split `source`, and yield each part with the result of `function(part)`, in the order of the source.

    A task takes about `max_task_seconds` at most, which bounds the size of its result and the interval between
    progress updates. `function` must be picklable, and may run twice for a part whose Dask worker dies.
    """
    size = source.size
    workers = cost_model.choose_workers(size, workers)
    parts = source.split(max(workers.count or 1, int(cost_model.estimate_cpu_seconds(size) / max_task_seconds)))
    yield from zip(parts, workers.map(function, parts), strict=True)
