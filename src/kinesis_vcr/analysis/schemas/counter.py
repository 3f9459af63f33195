"""Count records by schema header, for a bounded number of headers. No I/O.

Counters of separate batches merge to the same result in any order. That includes which headers the cap keeps, since a
header's rank depends only on its largest count in one batch. A header that was evicted and admitted again has lost
its earlier records, so a source that can be read twice is recounted with `only_headers`.
"""

from dataclasses import dataclass, field

from kinesis_vcr.analysis.schemas.header_groups import NO_TIME, HeaderGroups
from kinesis_vcr.analysis.schemas.timeline import Timeline
from kinesis_vcr.analysis.schemas.unframed import is_implausible_id
from kinesis_vcr.payloads.schema_headers import HeaderKind

MAX_ID_COUNT = 10_000
EXAMPLE_COUNT = 3
_EXAMPLE_ROW_COUNT = 32  # the last rows of a schema in a batch that are searched for distinct keys
_MAX_KEY_BYTES = 256  # Kinesis's limit; a Kafka key has none

_Rank = tuple[bool, int, bool, bytes]  # ends with the header


class MostRecentSet:
    """The EXAMPLE_COUNT distinct strings with the latest times."""

    def __init__(self) -> None:
        self._times_ms: dict[str, int] = {}

    @property
    def items(self) -> list[str]:
        """The strings, latest first."""
        return sorted(self._times_ms, key=lambda item: (-self._times_ms[item], item))

    def is_recent_enough(self, time_ms: int) -> bool:
        return len(self._times_ms) < EXAMPLE_COUNT or time_ms >= min(self._times_ms.values())

    def add(self, item: str, time_ms: int) -> None:
        self._times_ms[item] = max(time_ms, self._times_ms.get(item, time_ms))
        if len(self._times_ms) > EXAMPLE_COUNT:
            del self._times_ms[self.items[-1]]

    def merge(self, other: MostRecentSet) -> None:
        for item, time_ms in other._times_ms.items():
            self.add(item, time_ms)


@dataclass(slots=True)
class HeaderStatistics:
    record_count: int = 0
    max_batch_count: int = 0  # the most records with this header in one batch
    first_seen_ms: int = NO_TIME
    last_seen_ms: int = NO_TIME
    example_keys: MostRecentSet = field(default_factory=MostRecentSet)
    object_keys: MostRecentSet = field(default_factory=MostRecentSet)  # where to read example keys, if none were read

    def add_records(self, record_count: int, max_batch_count: int, first_seen_ms: int, last_seen_ms: int) -> None:
        self.record_count += record_count
        self.max_batch_count = max(self.max_batch_count, max_batch_count)
        if first_seen_ms != NO_TIME and (self.first_seen_ms == NO_TIME or first_seen_ms < self.first_seen_ms):
            self.first_seen_ms = first_seen_ms
        self.last_seen_ms = max(self.last_seen_ms, last_seen_ms)

    def merge(self, other: HeaderStatistics) -> None:
        self.add_records(other.record_count, other.max_batch_count, other.first_seen_ms, other.last_seen_ms)
        self.example_keys.merge(other.example_keys)
        self.object_keys.merge(other.object_keys)


@dataclass(frozen=True)
class CounterOptions:
    watched_headers: frozenset[bytes] = frozenset()  # never evicted by the cap
    with_timeline: bool = False
    only_headers: frozenset[bytes] | None = None  # if set, all other headers are counted as unlisted
    max_id_count: int = MAX_ID_COUNT


class SchemaCounter:
    def __init__(self, options: CounterOptions) -> None:
        self.options = options
        self.total_count = self.no_header_count = self.undated_count = 0
        self.header_sizes: set[int] = set()  # the HeaderKind of every header seen, including those past the cap
        self.timeline = Timeline()
        self._statistics: dict[bytes, HeaderStatistics] = {}
        self._eviction_rank: _Rank | None = None  # the highest rank that was kept, once the cap has been applied

    @property
    def statistics(self) -> dict[bytes, HeaderStatistics]:
        """By normalized header."""
        self._apply_cap()
        return self._statistics

    @property
    def unlisted_count(self) -> int:
        """The number of records whose header the cap excluded."""
        return self.total_count - self.no_header_count - sum(entry.record_count for entry in self.statistics.values())

    def add_groups(self, groups: HeaderGroups, object_key: str = "") -> None:
        """Count a batch. If its rows have no partition_key column, record `object_key` in place of example keys."""
        self.total_count += len(groups.rows)
        self.no_header_count += groups.sizes[-1]
        self.undated_count += groups.rows["arrival_time"].null_count
        header_by_group = {}
        for group, header in groups:
            self.header_sizes.add(len(header))
            if self._is_admitted(header, groups.sizes[group]):
                header_by_group[group] = header
        if groups.sizes[-1] == len(groups.rows):
            return
        earliest_ms, latest_ms = groups.compute_time_ranges()
        has_keys = "partition_key" in groups.rows.schema.names
        for group, header in header_by_group.items():
            entry = self._get_entry(header)
            entry.add_records(groups.sizes[group], groups.sizes[group], earliest_ms[group], latest_ms[group])
            if has_keys and entry.example_keys.is_recent_enough(latest_ms[group]):
                _add_example_keys(entry.example_keys, groups, group)
            elif not has_keys and latest_ms[group] != NO_TIME:
                entry.object_keys.add(object_key, latest_ms[group])
        if self.options.with_timeline:
            self.timeline.add_groups(groups, header_by_group)
        self._apply_cap(slack_factor=2)

    def merge(self, other: SchemaCounter) -> None:
        self.total_count += other.total_count
        self.no_header_count += other.no_header_count
        self.undated_count += other.undated_count
        self.header_sizes |= other.header_sizes
        for header, entry in other.statistics.items():
            self._get_entry(header).merge(entry)
        self.timeline.merge(other.timeline)
        self._apply_cap(slack_factor=2)

    def _get_entry(self, header: bytes) -> HeaderStatistics:
        return self._statistics.get(header) or self._statistics.setdefault(header, HeaderStatistics())

    def _is_admitted(self, header: bytes, batch_count: int) -> bool:
        if self.options.only_headers is not None:
            return header in self.options.only_headers
        if self._eviction_rank is None or header in self._statistics:
            return True
        return self._compute_rank(header, batch_count) < self._eviction_rank

    def _compute_rank(self, header: bytes, max_batch_count: int) -> _Rank:
        """The cap keeps the lowest ranks: watched headers, then the most frequent, then the plausible."""
        is_implausible = len(header) == HeaderKind.GUID or is_implausible_id(header)
        return header not in self.options.watched_headers, -max_batch_count, is_implausible, header

    def _apply_cap(self, slack_factor: int = 1) -> None:
        """Evict down to the cap if there are over `slack_factor` times as many headers. Slack amortizes the sort."""
        cap = max(self.options.max_id_count, len(self.options.watched_headers))
        if len(self._statistics) > slack_factor * cap:
            ranks = sorted(self._compute_rank(key, entry.max_batch_count) for key, entry in self._statistics.items())
            headers = [rank[-1] for rank in ranks]
            self._statistics = {header: self._statistics[header] for header in headers[:cap]}
            self.timeline.remove_series(headers[cap:])
            self._eviction_rank = ranks[cap - 1]


def _add_example_keys(examples: MostRecentSet, groups: HeaderGroups, group: int) -> None:
    row_indexes = groups.get_row_indexes(group)[-_EXAMPLE_ROW_COUNT:]
    keys = groups.rows["partition_key"].take(row_indexes).to_pylist()
    for key, time_ms in zip(keys, groups.times_ms[row_indexes].tolist(), strict=True):
        if key is not None and examples.is_recent_enough(time_ms):
            text = key[:_MAX_KEY_BYTES].decode(errors="backslashreplace") if isinstance(key, bytes) else key
            examples.add(text, time_ms)
