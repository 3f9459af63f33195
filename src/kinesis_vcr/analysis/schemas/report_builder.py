"""Turn finished counts into a `SchemaReport`: look up the IDs, classify them, and decide the gate."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import cached_property

from kinesis_vcr.analysis.schemas.counter import CounterOptions, SchemaCounter
from kinesis_vcr.analysis.schemas.gate import SchemaMatcher, WatchedSchema, list_lookup_headers, parse_watched_schemas
from kinesis_vcr.analysis.schemas.header_groups import NO_TIME
from kinesis_vcr.analysis.schemas.position_export import PositionExport
from kinesis_vcr.analysis.schemas.registry_lookup import RegistryLookup, resolve_headers
from kinesis_vcr.analysis.schemas.result import SchemaReport, SchemaTable, SchemaUsage
from kinesis_vcr.analysis.schemas.unframed import classify_headers, is_suspect
from kinesis_vcr.model.coverage import Coverage
from kinesis_vcr.model.timestamps import format_time
from kinesis_vcr.payloads.registries import Registries
from kinesis_vcr.payloads.schema_headers import parse_schema_header
from kinesis_vcr.runtime.formatting import format_count
from kinesis_vcr.sources.kafka.coverage import TopicCoverage

_MAX_NAMED_IDS = 3


@dataclass(frozen=True, kw_only=True)
class SchemaOptions:
    fail_if_seen: str | int | Sequence[str | int] = ()
    registries: Registries = field(default_factory=Registries)
    with_positions: bool = False  # for SchemaReport.write_positions
    by_partition: bool = False  # Kafka only; implies `with_positions`
    with_chart: bool = False  # for SchemaReport.write_chart

    def __post_init__(self) -> None:
        _ = self.watched_schemas  # validates the IDs

    @cached_property
    def watched_schemas(self) -> list[WatchedSchema]:
        values = [self.fail_if_seen] if isinstance(self.fail_if_seen, str | int) else self.fail_if_seen
        return parse_watched_schemas(map(str, values))

    @property
    def counter_options(self) -> CounterOptions:
        watched_headers = frozenset(header for schema in self.watched_schemas for header in schema.headers)
        return CounterOptions(watched_headers, with_timeline=self.with_chart)


@dataclass
class SchemaCounts:
    """What reading a source produced."""

    values: SchemaCounter
    keys: SchemaCounter | None = None
    positions: PositionExport | None = None
    declared_headers: set[bytes] = field(default_factory=set)  # from Kafka headers, so never unframed data
    unidentified_count: int = 0  # values and keys whose Kafka headers refer to a schema, but not by ID
    is_exact: bool = False  # whether the listed counts are exact even if the cap was reached
    notes: list[str] = field(default_factory=list)

    @property
    def counters(self) -> dict[str, SchemaCounter]:
        """By the noun for what each counter counts."""
        return {"record": self.values} | ({"message key": self.keys} if self.keys else {})


def build_report(counts: SchemaCounts, coverage: Coverage | TopicCoverage, options: SchemaOptions) -> SchemaReport:
    seen_kinds = {kind for counter in counts.counters.values() for kind in counter.header_sizes}
    lookup = resolve_headers(options.registries, _sort_lookup_headers(counts, options.watched_schemas, seen_kinds))
    caveats = [*coverage.list_caveats(), *counts.notes]
    tables = {}
    for noun, counter in counts.counters.items():
        tables[noun], table_caveats = _build_table(counter, noun, counts, lookup)
        caveats += table_caveats
    if counts.values.undated_count:
        undated = format_count(counts.values.undated_count, "record")
        caveats.append(f"The times and the chart exclude {undated} with no time, such as those of legacy chunks.")
    inconclusive_reasons = coverage.list_gate_failures()
    if counts.unidentified_count:
        unidentified = format_count(counts.unidentified_count, "payload")
        inconclusive_reasons.append(f"Apicurio headers name the schema of {unidentified} without an ID")
        caveats.append(f"{inconclusive_reasons[-1]}. These count as having no schema.")
    caveats += [f"Names are missing. {message}" for message in lookup.error_messages]
    gate_failures = None
    if options.watched_schemas:
        unframed_headers = frozenset().union(*(table.unframed_headers for table in tables.values()))
        matchers = [
            SchemaMatcher(watched, seen_kinds, lookup.versions, unframed_headers) for watched in options.watched_schemas
        ]
        for matcher in matchers:
            inconclusive_reasons += _list_unresolved_ids(matcher, counts)
        gate_failures = _list_matches(matchers, counts) or [
            f"The schema was not seen, but it cannot be called unused: {reason}." for reason in inconclusive_reasons
        ]
    timeline = counts.values.timeline if options.with_chart else None
    return SchemaReport(
        tables["record"], tables.get("message key"), coverage, caveats, gate_failures, timeline, counts.positions
    )


def _sort_lookup_headers(
    counts: SchemaCounts, watched_schemas: list[WatchedSchema], seen_kinds: set[int]
) -> list[bytes]:
    """Return the headers to look up, most important first, since a lookup can time out."""
    headers = [header for watched in watched_schemas for header in list_lookup_headers(watched, seen_kinds)]
    seen = [
        (is_suspect(header, entry.record_count), -entry.record_count, header)
        for counter in counts.counters.values()
        for header, entry in counter.statistics.items()
    ]
    return list(dict.fromkeys(headers + [header for _, _, header in sorted(seen)]))


def _build_table(
    counter: SchemaCounter, noun: str, counts: SchemaCounts, lookup: RegistryLookup
) -> tuple[SchemaTable, list[str]]:
    """Return the table of `counter` and its caveats."""
    statistics, trusted_headers = counter.statistics, counts.declared_headers | counter.options.watched_headers
    unconfirmed_counts = {
        header: entry.record_count
        for header, entry in statistics.items()
        if header not in trusted_headers and not lookup.versions.get(header)
    }
    unframed, ambiguous = classify_headers(unconfirmed_counts)
    unframed_count = sum(unconfirmed_counts[header] for header in unframed)
    schemas = [
        SchemaUsage(
            header,
            *parse_schema_header(header),
            entry.record_count,
            None if entry.first_seen_ms == NO_TIME else entry.first_seen_ms,
            None if entry.last_seen_ms == NO_TIME else entry.last_seen_ms,
            entry.example_keys.items,
            lookup.versions.get(header),
        )
        for header, entry in statistics.items()
        if header not in unframed
    ]
    schemas.sort(key=lambda schema: (-schema.record_count, schema.header))
    no_schema_count, unlisted_count = counter.no_header_count + unframed_count, counter.unlisted_count
    caveats = []
    if unframed:
        caveats.append(
            f"{format_count(unframed_count, noun)} are unframed binary data, such as bare Avro: their first bytes give "
            f"{len(unframed):,} implausible schema IDs. They count as having no schema."
        )
    if ambiguous:
        caveats.append(
            f"{format_count(sum(unconfirmed_counts[header] for header in ambiguous), noun)} may be unframed binary "
            f"data, listed as {_format_ids(sorted(ambiguous))}. No registry confirms those IDs."
        )
    if unlisted_count:
        caveats.append(
            f"The cap of {len(statistics):,} distinct schema IDs was reached, and {format_count(unlisted_count, noun)} "
            f"went unlisted.{'' if counts.is_exact else ' The listed counts may be low.'}"
        )
    return SchemaTable(schemas, counter.total_count, no_schema_count, unframed_count, unlisted_count, unframed), caveats


def _list_matches(matchers: list[SchemaMatcher], counts: SchemaCounts) -> list[str]:
    messages = []
    for noun, counter in counts.counters.items():
        for header, entry in sorted(counter.statistics.items()):
            if any(matcher.is_match(header) for matcher in matchers):
                time = "" if entry.last_seen_ms == NO_TIME else f", last at {format_time(entry.last_seen_ms)}"
                schema_id = parse_schema_header(header).id
                messages.append(f"Schema ID {schema_id} was seen in {format_count(entry.record_count, noun)}{time}.")
    return messages


def _list_unresolved_ids(matcher: SchemaMatcher, counts: SchemaCounts) -> list[str]:
    """Return why some ID that was seen may be another ID of the watched schema."""
    counters, watched = counts.counters.values(), matcher.watched.text
    headers = {header for counter in counters for header in counter.statistics}
    reasons = []
    if unresolved := sorted(header for header in headers if not matcher.is_other_schema(header)):
        reasons.append(
            f"{_format_ids(unresolved)} may be another ID of schema {watched}, and no registry shows otherwise. Pass "
            "the registry that has them (--registry or --glue), or give all IDs of the schema as in 41=GUID"
        )
    if any(counter.unlisted_count and counter.header_sizes - matcher.comparable_kinds for counter in counters):
        reasons.append(f"the IDs past the cap may include another ID of schema {watched}")
    return reasons


def _format_ids(headers: list[bytes]) -> str:
    text = ", ".join(parse_schema_header(header).id for header in headers[:_MAX_NAMED_IDS])
    return text if len(headers) <= _MAX_NAMED_IDS else f"{text} and {len(headers) - _MAX_NAMED_IDS:,} more"
