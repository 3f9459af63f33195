"""The faults that a run injects, and their order. The seed fixes both; the machine decides the timing."""

from dataclasses import dataclass
from itertools import cycle, islice, product
from random import Random

RESHARD_WRITES = ["end", "end-checkpoint", "start"]  # only a split or a merge causes these
_S3_FAULTS = ["s3-errors", "s3-lost-replies", "s3-slow"]
_MOMENTS = ["before", "after"]


@dataclass(frozen=True)
class Scenario:
    """How the recorders are configured, and whether `compact` runs beside them."""

    engine: str
    archive_format: str = "base64"
    with_compaction: bool = False

    @property
    def process_roles(self):
        return ["jvm", "python", "relay"] if self.engine == "kcl" else ["python"]

    @property
    def record_writes(self):
        """The kinds of write that storing records takes."""
        writes = ["index", "chunk"] if self.archive_format == "base64" else ["segment"]
        return [*writes, "checkpoint"] if self.engine == "kcl" else writes

    @property
    def backlog_writes(self):
        return ["marker"] if self.archive_format == "base64" else []

    @property
    def metadata_writes(self):
        return [*RESHARD_WRITES, "watermark"] if self.engine == "kcl" else ["end", "start", "watermark"]

    @property
    def service_faults(self):
        return [*_S3_FAULTS, "dynamodb-throttling" if self.engine == "kcl" else "kinesis-throttling"]


@dataclass(frozen=True)
class Kill:
    """SIGKILL to a process, before a `write` reaches the service or after it has and before the reply."""

    role: str
    moment: str
    write: str


@dataclass(frozen=True)
class Freeze:
    """SIGSTOP to a worker with `write` in flight. Both continue once the other worker has recorded its shard."""

    write: str


@dataclass(frozen=True)
class Outage:
    """S3 fails every call while traffic is heavy."""

    seconds: float


@dataclass(frozen=True)
class ServiceFault:
    """A service misbehaves for `seconds` from its next call. `kind` starts with the service's name."""

    kind: str
    seconds: float


@dataclass(frozen=True)
class Reshard:
    kind: str | None  # "split", "merge", or None for either


@dataclass(frozen=True)
class Step:
    fault: Kill | Freeze | Outage
    concurrent_faults: tuple[ServiceFault | Reshard, ...] = ()


def build_long_plan(scenario, seed):
    """Kill each process on both sides of each kind of write, among more than 200 faults."""
    random = Random(seed)
    writes = scenario.backlog_writes + scenario.record_writes + scenario.metadata_writes
    kills = [Kill(*choice) for choice in product(scenario.process_roles, _MOMENTS, writes)]
    repeated_choices = cycle(product(scenario.process_roles, _MOMENTS, scenario.record_writes))
    kills += [Kill(*choice) for choice in islice(repeated_choices, 66 - len(kills))]
    freezes = [Freeze(write) for write in islice(cycle(scenario.record_writes), 6)]
    service = "dynamodb" if scenario.engine == "kcl" else "kinesis"
    concurrent = [ServiceFault(kind, random.uniform(0.5, 4)) for kind in scenario.service_faults * 30]
    concurrent += [ServiceFault(f"{service}-disconnect", seconds) for seconds in (1, 2, 4, 8, 15)]
    concurrent += [ServiceFault(f"{service}-throttling", 15), *map(Reshard, ["split", "merge"] * 6)]
    return _build_steps(random, kills + freezes, concurrent, Outage(60))


def build_short_plan(scenario, seed):
    """Inject 11 faults: three kills, and one of every other kind."""
    random = Random(seed)
    roles = islice(cycle(random.sample(scenario.process_roles, len(scenario.process_roles))), 3)
    record_writes = cycle(random.sample(scenario.record_writes, len(scenario.record_writes)))
    writes = [*scenario.backlog_writes, *islice(record_writes, 3)][:3]
    kills = [Kill(role, random.choice(_MOMENTS), write) for role, write in zip(roles, writes, strict=True)]
    concurrent = [*(ServiceFault(kind, 1) for kind in scenario.service_faults), Reshard("split"), Reshard("merge")]
    return _build_steps(random, [*kills, Freeze(random.choice(scenario.record_writes))], concurrent, Outage(5))


def _build_steps(random, faults, concurrent_faults, outage):
    random.shuffle(faults)
    random.shuffle(concurrent_faults)
    # Only yesterday's backlog gets markers, and it is recorded first.
    faults.sort(key=lambda fault: fault.write != "marker")
    steps = [Step(fault, tuple(concurrent_faults[index :: len(faults)])) for index, fault in enumerate(faults)]
    steps.insert(random.randrange(len(steps) // 2, len(steps)), Step(outage))
    return steps
