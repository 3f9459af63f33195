"""The result of a hotspot analysis, and its JSON document."""

from dataclasses import dataclass, field
from typing import NamedTuple

from kinesis_vcr.analysis.hotspots.classification import ChartAxis, KeyCount, ShardReport, Verdict
from kinesis_vcr.analysis.hotspots.key_counters import SKETCH_CONFIDENCE, SKETCH_ERROR
from kinesis_vcr.analysis.hotspots.limits import Throughput, format_percent
from kinesis_vcr.analysis.hotspots.recommendations import Recommendation, build_recommendation
from kinesis_vcr.analysis.hotspots.reshard_simulation import SimulatedStream, Simulation
from kinesis_vcr.model.coverage import Coverage
from kinesis_vcr.model.timestamps import format_time
from kinesis_vcr.runtime.formatting import format_bytes, format_count


class LegacyTotals(NamedTuple):
    """All that legacy chunks show, since they have no keys, shards or arrival times."""

    chunk_count: int = 0
    record_count: int = 0
    payload_bytes: int = 0
    max_payload_bytes: int = 0

    def merge(self, other: LegacyTotals) -> LegacyTotals:
        return LegacyTotals(
            self.chunk_count + other.chunk_count,
            self.record_count + other.record_count,
            self.payload_bytes + other.payload_bytes,
            max(self.max_payload_bytes, other.max_payload_bytes),
        )


@dataclass(frozen=True)
class HotspotReport:
    coverage: Coverage
    shards: list[ShardReport]  # all that had records, hottest first
    shown_shard_count: int  # 0 for all
    axis: ChartAxis
    has_estimated_key_counts: bool
    was_simulation_requested: bool
    simulation: Simulation | None
    is_on_demand: bool | None = None  # an archive does not record it
    legacy_totals: LegacyTotals = field(default_factory=LegacyTotals)

    @property
    def shown_shards(self) -> list[ShardReport]:
        return self.shards[: self.shown_shard_count or None]

    @property
    def hot_shards(self) -> list[ShardReport]:
        return [shard for shard in self.shards if shard.verdict is not Verdict.OK]

    @property
    def verdict(self) -> Verdict | None:
        """The verdict of the hottest shard, or None when no shard had records."""
        return self.shards[0].verdict if self.shards else None

    @property
    def simulated_streams(self) -> list[SimulatedStream]:
        return self.simulation.streams if self.simulation else []

    @property
    def summary(self) -> str:
        scope = " in what could be read" if self.coverage.partial else ""
        if not self.shards and self.legacy_totals.chunk_count:
            return "Legacy chunks cannot show hot shards."
        if not self.shards:
            return f"No records were found{scope}."
        hottest = self.shards[0]
        peak = f"{hottest.shard_id} peaked at {format_percent(hottest.load.peak.utilization)} of a write limit."
        if not (hot_count := len(self.hot_shards)):
            return f"No shard is hot{scope}. {peak}"
        verb = "is" if hot_count == 1 else "are"
        return f"{hot_count:,} of {format_count(len(self.shards), 'shard')} {verb} hot. {peak}"

    def get_recommendation(self, shard: ShardReport) -> Recommendation:
        return build_recommendation(shard, self.coverage.stream, self.is_on_demand)

    def list_gate_failures(self) -> list[str]:
        """Return why `--fail-if-hot` fails: a shard is hot, or a hot second may have been missed."""
        if self.hot_shards:
            return [self.summary]
        reasons = self.coverage.list_gate_failures()
        if self.legacy_totals.chunk_count:
            reasons.append("the window has legacy chunks")
        return [f"No shard was seen to be hot, but one may have been: {reason}." for reason in reasons]

    def list_notes(self) -> list[str]:
        """Return sentences on how to interpret the figures."""
        notes = []
        if (legacy := self.legacy_totals).chunk_count:
            notes.append(
                f"The window has {format_count(legacy.chunk_count, 'legacy chunk')}, with no keys, shards or arrival "
                f"times, so they are not in the verdict. They hold {format_count(legacy.record_count, 'record')} and "
                f"{format_bytes(legacy.payload_bytes)}; the largest record is "
                f"{format_bytes(legacy.max_payload_bytes)}. --live analyzes what the stream still holds."
            )
        if self.has_estimated_key_counts:
            notes.append(
                f"Key counts are estimates (--cms). None is too low, and each is, with {SKETCH_CONFIDENCE:.1%} "
                f"confidence, too high by at most {SKETCH_ERROR:.4%} of its shard's total. Verdicts are exact."
            )
        if self.was_simulation_requested and self.shards and not self.simulation:
            notes.append("--what-if has no result: this stream routes records itself (AUTO), and ignores their keys.")
        if self.simulation and (record_count := self.simulation.out_of_range_record_count):
            notes.append(
                "Something other than the key, such as an explicit hash key, routed "
                f"{format_count(record_count, 'record')}. --what-if routes by key, so it may be inaccurate."
            )
        if self.shards:
            notes.append(
                "Throttled writes never reached the stream, so they are not counted: "
                "where a shard is at its limit, the real demand was higher."
            )
        return notes

    def to_json(self) -> dict[str, object]:
        """Return the document of `hotspots --json`."""
        legacy = self.legacy_totals
        legacy_document = {
            "chunks": legacy.chunk_count,
            "records": legacy.record_count,
            "bytes": legacy.payload_bytes,
            "largest_record": legacy.max_payload_bytes,
        }
        key_error = {"share_of_shard": SKETCH_ERROR, "confidence": SKETCH_CONFIDENCE}
        return self.coverage.to_json() | {
            "verdict": self.verdict,
            "summary": self.summary,
            "shard_count": len(self.shards),
            "hot_shard_count": len(self.hot_shards),
            "shards": [self._serialize_shard(shard) for shard in self.shown_shards],
            "what_if": [_serialize_simulated_stream(stream) for stream in self.simulated_streams],
            "key_error": key_error if self.has_estimated_key_counts else None,
            "legacy": legacy_document if legacy.chunk_count else None,
            "notes": [*self.coverage.list_caveats(), *self.list_notes()],
        }

    def _serialize_shard(self, shard: ShardReport) -> dict[str, object]:
        load, top_keys = shard.load, shard.top_keys
        periods = [{"start": format_time(p.start_ms), "end": format_time(p.end_ms)} for p in load.hot_periods]
        return {
            "shard_id": shard.shard_id,
            "verdict": shard.verdict,
            "records": load.record_count,
            "user_records": shard.user_record_count,
            "bytes": load.byte_count,
            **_serialize_peak(load.peak),
            "peak_at": format_time(load.peak_at_ms),
            "busiest_minute_use": round(load.busiest_minute.utilization, 4),
            "hot_seconds": load.hot_second_count,
            "hot_periods": periods,
            "keys": _serialize_keys(top_keys.by_load),
            "keys_by_records": _serialize_keys(top_keys.by_records),
            "keys_by_bytes": _serialize_keys(top_keys.by_bytes),
            "hot_keys_by_records": _serialize_keys(top_keys.hot_by_records),
            "hot_keys_by_bytes": _serialize_keys(top_keys.hot_by_bytes),
            "dominant_keys": [{"key": key, "share": round(share, 4)} for key, share in shard.dominant_keys],
            "advice": None if shard.verdict is Verdict.OK else _serialize_advice(self.get_recommendation(shard)),
        }


def _serialize_peak(peak: Throughput) -> dict[str, object]:
    return {
        "peak_records_per_second": peak.records,
        "peak_bytes_per_second": peak.bytes,
        "peak_use": round(peak.utilization, 4),
    }


def _serialize_keys(counts: list[KeyCount]) -> list[dict[str, object]]:
    return [{"key": count.key, "records": count.records, "bytes": count.bytes} for count in counts]


def _serialize_simulated_stream(stream: SimulatedStream) -> dict[str, object]:
    return {
        "shards": stream.shard_count,
        **_serialize_peak(stream.peak),
        "hot_shards": stream.hot_shard_count,
        "hot_seconds": stream.hot_second_count,
    }


def _serialize_advice(recommendation: Recommendation) -> dict[str, object]:
    split = recommendation.predicted_split
    split_document = {
        "command": recommendation.split_command,
        "new_starting_hash_key": str(recommendation.split_hash_key),
        "lower": _serialize_peak(split.lower_peak) if split else None,
        "upper": _serialize_peak(split.upper_peak) if split else None,
    }
    return {
        "when": recommendation.when,
        "cause": recommendation.cause,
        "fix": recommendation.fix,
        "on_demand": recommendation.on_demand,
        "on_demand_helps": recommendation.on_demand_helps,
        "split": split_document if recommendation.split_command else None,
    }
