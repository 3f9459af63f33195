"""`Scan`: one pass over a filtered source, in this process or on workers, and what it failed to read."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial

from kinesis_vcr.model.coverage import Coverage
from kinesis_vcr.model.findings import DamageHandler, Finding, raise_damage
from kinesis_vcr.runtime.workers import Workers
from kinesis_vcr.sources.filtered import FilteredSource
from kinesis_vcr.sources.matching import report_first_only
from kinesis_vcr.sources.search_statistics import SearchStatistics
from kinesis_vcr.sources.tasks import CostModel, run_tasks

type SourceReader[Item] = Callable[[FilteredSource, DamageHandler, SearchStatistics], Iterable[Item]]

# A task's whole output is held in memory until it is consumed.
_MAX_TASK_SECONDS = 0.25
_INDEX_COST = CostModel(seconds_per_record=0.2e-6)
# The part of the cost that holds the GIL. Threads share the rest, without the start-up and memory of processes.
_PAYLOAD_COST = CostModel(seconds_per_record=0.3e-6, seconds_per_stored_byte=0.5e-9)
_REGISTRY_COST = CostModel(seconds_per_record=10e-6, seconds_per_stored_byte=20e-9)


@dataclass(frozen=True)
class _TaskResult[Item]:
    items: list[Item]
    failures: list[Finding]
    filter_statistics: SearchStatistics
    statistics: SearchStatistics


@dataclass
class Scan:
    """`on_failure` is called for damage and for payloads that cannot be searched. If it returns, the scan continues."""

    source: FilteredSource
    workers: Workers = field(default_factory=lambda: Workers(1))
    on_failure: DamageHandler = raise_damage
    failures: list[Finding] = field(default_factory=list)
    statistics: SearchStatistics = field(default_factory=SearchStatistics)  # of the records that passed the filter

    @property
    def coverage(self) -> Coverage:
        """The coverage of the source, with the failures so far."""
        return self.source.coverage.with_failures(self.failures)

    def list_warnings(self) -> list[str]:
        """Return a sentence for each kind of record that the filter or the consumer could not examine."""
        return list(dict.fromkeys([*self.source.statistics.list_warnings(), *self.statistics.list_warnings()]))

    def read_in_process[Item](self, read: SourceReader[Item]) -> Iterator[Item]:
        """Yield the items of `read` for the whole source, each as soon as it exists."""
        yield from read(self.source, report_first_only(self._record_failure), self.statistics)

    def read_on_workers[Item](self, read: SourceReader[Item], *, decodes_payloads: bool) -> Iterator[Item]:
        """Yield the items of the picklable `read` for consecutive parts of the source."""
        cost_model = _INDEX_COST
        if decodes_payloads:
            registries = self.source.record_filter.registries
            cost_model = _REGISTRY_COST if registries.url or registries.glue else _PAYLOAD_COST
        size = self.source.size
        workers = cost_model.choose_workers(size, self.workers)
        if not size.object_count or (workers.count == 1 and not workers.scheduler):
            yield from self.read_in_process(read)
            return
        record_failure = report_first_only(self._record_failure)
        task = partial(_run_task, read)
        results = run_tasks(task, self.source, workers, cost_model, max_task_seconds=_MAX_TASK_SECONDS)
        for _, result in results:
            self.source.statistics.merge(result.filter_statistics)
            self.statistics.merge(result.statistics)
            for failure in result.failures:
                record_failure(failure)
            yield from result.items

    def _record_failure(self, failure: Finding) -> None:
        self.on_failure(failure)
        self.failures.append(failure)


def _run_task[Item](read: SourceReader[Item], part: object) -> _TaskResult[Item]:
    assert isinstance(part, FilteredSource)
    failures: list[Finding] = []
    statistics = SearchStatistics()
    return _TaskResult(list(read(part, failures.append, statistics)), failures, part.statistics, statistics)
