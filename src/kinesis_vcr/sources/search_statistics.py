"""What a search could not examine. It explains a result that has fewer records than the user expects."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field

from kinesis_vcr.runtime.formatting import format_count
from kinesis_vcr.sources.sql.table import ABSENT, NOT_JSON
lazy from kinesis_vcr.sources.sql.rewrite import ACCEPTED_JSON_TYPES, ValueType
lazy from kinesis_vcr.sources.sql.syntax import FieldPath

_MAX_LISTED_REASONS = 5


@dataclass
class SearchStatistics:
    undecodable_counts: Counter[str] = field(default_factory=Counter)  # records by reason
    json_type_counts: Counter[tuple[FieldPath, str]] = field(default_factory=Counter)  # records by field and type
    value_types: dict[FieldPath, set[ValueType]] = field(default_factory=dict)  # how SQL reads each field
    legacy_record_count: int = 0  # records without a position, where SQL names a position column

    def add_value_types(self, value_types: Mapping[FieldPath, set[ValueType]]) -> None:
        for path, types in value_types.items():
            self.value_types.setdefault(path, set()).update(types)

    def merge(self, other: SearchStatistics) -> None:
        self.undecodable_counts.update(other.undecodable_counts)
        self.json_type_counts.update(other.json_type_counts)
        self.add_value_types(other.value_types)
        self.legacy_record_count += other.legacy_record_count

    def get_json_types(self, path: FieldPath) -> dict[str, int]:
        """Return the number of records that have a value at `path`, by JSON type."""
        counts = self.json_type_counts.items()
        return {name: count for (other, name), count in counts if other == path and name not in {ABSENT, NOT_JSON}}

    def list_warnings(self) -> list[str]:
        warnings = [
            f"{format_count(count, 'record')} could not be decoded: {reason}."
            for reason, count in self.undecodable_counts.most_common(_MAX_LISTED_REASONS)
        ]
        if other_count := sum(count for _, count in self.undecodable_counts.most_common()[_MAX_LISTED_REASONS:]):
            warnings.append(f"{format_count(other_count, 'record')} could not be decoded for other reasons.")
        paths = list(dict.fromkeys(path for path, _ in self.json_type_counts))
        if non_json_count := max((self.json_type_counts[path, NOT_JSON] for path in paths), default=0):
            warnings.append(
                f"{format_count(non_json_count, 'payload')} had no fields: not a JSON object or array. "
                "--grep searches any payload."
            )
        for path in paths:
            warnings += self._list_field_warnings(path)
        if self.legacy_record_count:
            warnings.append(
                f"{format_count(self.legacy_record_count, 'record')} of legacy chunks had NULL for shard_id, "
                "sequence_number, partition_key and arrival_time."
            )
        return warnings

    def _list_field_warnings(self, path: FieldPath) -> list[str]:
        found_types = self.get_json_types(path)
        if not found_types:
            return [f"No record that was searched has {path}. Field names are case-sensitive."]
        value_types = self.value_types.get(path, set())
        if not value_types or not value_types <= ACCEPTED_JSON_TYPES.keys():
            return []
        accepted_types = sorted({ACCEPTED_JSON_TYPES[value_type] for value_type in value_types})
        return [
            f"{path} is read as type {' or '.join(accepted_types)}, but has type {json_type} in "
            f"{format_count(count, 'record')}, where it counts as NULL. A cast such as {path}::varchar reads any type."
            for json_type, count in found_types.items()
            if json_type not in accepted_types
        ]
