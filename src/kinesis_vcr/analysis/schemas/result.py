"""The result of counting schemas."""

from dataclasses import dataclass, field
from pathlib import Path

from kinesis_vcr.analysis.report import write_page
from kinesis_vcr.analysis.schemas.position_export import PositionExport
from kinesis_vcr.analysis.schemas.timeline import Timeline
from kinesis_vcr.model.coverage import Coverage
from kinesis_vcr.payloads.registries import SchemaVersion
from kinesis_vcr.runtime.errors import UsageError
from kinesis_vcr.sources.kafka.coverage import TopicCoverage
lazy from kinesis_vcr.analysis.schemas.chart import render_chart


@dataclass(frozen=True)
class SchemaUsage:
    header: bytes
    format: str
    id: str
    record_count: int
    first_seen_ms: int | None
    last_seen_ms: int | None
    example_keys: list[str]
    versions: list[SchemaVersion] | None  # empty if the registry does not have the ID; None if no registry answered

    @property
    def display_name(self) -> str:
        if self.versions is None:
            return ""
        return ", ".join(map(str, self.versions)) or "not in the registry"


@dataclass(frozen=True)
class SchemaTable:
    """The schemas of the records' payloads, or of the keys of Kafka messages."""

    schemas: list[SchemaUsage]  # largest first
    total_count: int
    no_schema_count: int  # including `unframed_count`
    unframed_count: int
    unlisted_count: int  # records whose ID the cap excluded
    unframed_headers: frozenset[bytes] = field(repr=False)

    @property
    def framed_count(self) -> int:
        """The denominator of the shares. If there is unframed data, `unlisted_count` is assumed to be unframed too."""
        return self.total_count - self.no_schema_count - (self.unlisted_count if self.unframed_count else 0)

    def format_share(self, record_count: int) -> str:
        """Return the share of `record_count` as a whole percentage, rounded half up."""
        percent = (200 * record_count + self.framed_count) // (2 * self.framed_count)
        return f"{percent}%" if percent else "<1%"


@dataclass(frozen=True)
class SchemaReport:
    values: SchemaTable
    keys: SchemaTable | None  # None for Kinesis, whose partition keys are text
    coverage: Coverage | TopicCoverage
    caveats: list[str]
    gate_failures: list[str] | None  # why a schema of `fail_if_seen` cannot be called unused; None if there is none
    timeline: Timeline | None = field(repr=False)
    positions: PositionExport | None = field(repr=False)

    @property
    def unused(self) -> bool | None:
        """Whether the schemas of `fail_if_seen` are proved to be unused. None if there are none."""
        return None if self.gate_failures is None else not self.gate_failures

    @property
    def has_read_failure(self) -> bool:
        """Whether the counts are partial because an index, a shard or a broker could not be read."""
        return bool(self.coverage.failures if isinstance(self.coverage, Coverage) else self.coverage.error_message)

    def write_positions(self, path: str | Path) -> None:
        """Write JSON from each schema ID to the positions of its records."""
        if self.positions is None:
            raise UsageError("The positions were not collected. Pass SchemaOptions(with_positions=True).")
        self.positions.write_json(Path(path), self.values.unframed_headers)

    def write_chart(self, path: str | Path) -> None:
        """Write an HTML page with the shares and their change over time."""
        if self.timeline is None:
            raise UsageError("The shares over time were not collected. Pass SchemaOptions(with_chart=True).")
        write_page(Path(path), render_chart(self, self.timeline))
