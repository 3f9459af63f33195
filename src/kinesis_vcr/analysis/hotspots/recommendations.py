"""Describe what happened to a hot shard and what to do about it. The suggested command is never run."""

import shlex
from dataclasses import dataclass

from kinesis_vcr.analysis.hotspots.classification import LoadSummary, ShardReport, Verdict
from kinesis_vcr.analysis.hotspots.limits import format_percent
from kinesis_vcr.analysis.hotspots.split_optimizer import Split
from kinesis_vcr.kinesis.shards import SHARD_BYTES_PER_SECOND
from kinesis_vcr.model.timestamps import format_time
from kinesis_vcr.runtime.formatting import format_count

_ON_DEMAND_SCALING_DELAY_MS = 15 * 60_000
_MAX_LISTED_PERIODS = 3
_LARGE_RECORD_BYTES = SHARD_BYTES_PER_SECOND // 2


@dataclass(frozen=True)
class Recommendation:
    when: str
    cause: str
    fix: str
    on_demand: str
    on_demand_helps: bool
    split_hash_key: int | None
    split_command: str | None
    predicted_split: Split | None

    @property
    def prediction(self) -> str | None:
        if not (split := self.predicted_split):
            return None
        return f"Predicted peaks: {split.lower_peak} below that hash key, {split.upper_peak} from it on."


def build_recommendation(shard: ShardReport, stream_name: str, is_on_demand: bool | None) -> Recommendation:
    on_demand_helps, on_demand_text = _evaluate_on_demand_mode(shard, is_on_demand)
    if shard.verdict is Verdict.HOT_KEY:
        hash_key, fix = None, _describe_hot_key_fix(shard)
    else:
        hash_key, fix = _choose_hot_shard_fix(shard)
    return Recommendation(
        when=_describe_hot_periods(shard.load),
        cause=_describe_cause(shard),
        fix=fix,
        on_demand=on_demand_text,
        on_demand_helps=on_demand_helps,
        split_hash_key=hash_key,
        split_command=None if hash_key is None else _format_split_command(shard, stream_name, hash_key),
        predicted_split=None if hash_key is None else shard.best_split,
    )


def _describe_hot_periods(load: LoadSummary) -> str:
    periods = [
        f"{format_time(period.start_ms)} for {(period.end_ms - period.start_ms) // 1000:,} s"
        for period in load.hot_periods[:_MAX_LISTED_PERIODS]
    ]
    if unlisted_count := load.hot_period_count - len(periods):
        periods.append(f"and {format_count(unlisted_count, 'more time')}")
    text = (
        f"At 90% of a limit or more for {format_count(load.hot_second_count, 'second')}: {', '.join(periods)}. "
        f"The peak was {load.peak}."
    )
    if not load.busiest_minute.is_hot:
        average = format_percent(load.busiest_minute.utilization)
        text += f" Its busiest minute averaged only {average}, so minute metrics hide this."
    return text


def _describe_cause(shard: ShardReport) -> str:
    if not shard.info.routes_by_partition_key:
        return "This stream routes records itself (AUTO), so keys are not the cause."
    keys = shard.dominant_keys
    key_list = ", ".join(f"{key!r} ({format_percent(min(share, 1))})" for key, share in keys)
    if shard.verdict is Verdict.HOT_KEY and keys[0].share > 0.5:
        return f"One key makes up most of the load in those seconds: {key_list}."
    if shard.verdict is Verdict.HOT_KEY:
        return f"One key at a time makes up most of the load in those seconds. The largest overall: {key_list}."
    cause = f"A few keys dominate those seconds: {key_list}." if keys else "The load is spread over many keys."
    if second_count := shard.hot_totals.dominated_second_count:
        cause += f" In {second_count:,} of the seconds one key had most of the load, which no split divides."
    return cause


def _describe_hot_key_fix(shard: ShardReport) -> str:
    largest_keys = shard.top_keys.hot_by_bytes
    if largest_keys and largest_keys[0].bytes > _LARGE_RECORD_BYTES * largest_keys[0].records:
        return (
            "Splitting cannot help, since a single record uses most of a second's limit. Kinesis accepts an occasional "
            "large record. If they are frequent, compress them, or store them in S3 and send a pointer."
        )
    fix = (
        "Splitting cannot help, since a key always goes to one shard. Change the producer: use a finer key, "
        "add a random suffix to this one if its order does not matter, or smooth its bursts."
    )
    if shard.has_out_of_range_keys:
        fix += " Some keys here hash outside this shard, so check the producer's explicit hash keys too."
    return fix


def _choose_hot_shard_fix(shard: ShardReport) -> tuple[int | None, str]:
    """Return the hash key to split at, if a split applies, and the sentence that precedes the command."""
    info, split = shard.info, shard.best_split
    if not info.routes_by_partition_key:
        return None, "Add capacity ahead of the peak (warm throughput), or smooth the producers' bursts."
    if not info.is_open:
        return None, "This shard has since been split or merged. Look at its children in a later window."
    if split and split.higher_peak.is_hot:
        return split.hash_key, "One split is not enough (--what-if finds a shard count that is). The best first split:"
    if split:
        return split.hash_key, "Split it where its traffic divides best:"
    if not info.hash_range or info.hash_range[1] - info.hash_range[0] < 3:
        return None, "The archive does not give a hash range that can be split. See `aws kinesis list-shards`."
    return (sum(info.hash_range) + 1) // 2, (
        "Its records were not routed by their keys, as with explicit hash keys, which cannot be read back. "
        "So there is no prediction. Spread them in the producer, or split the shard in the middle:"
    )


def _format_split_command(shard: ShardReport, stream_name: str, hash_key: int) -> str:
    arguments = ["aws", "kinesis", "split-shard", "--stream-name", stream_name, "--shard-to-split", shard.shard_id]
    arguments += ["--new-starting-hash-key", str(hash_key)]
    arn_fields = (shard.info.stream_arn or "").split(":")
    if len(arn_fields) > 3:
        arguments += ["--region", arn_fields[3]]
    return shlex.join(arguments)


def _evaluate_on_demand_mode(shard: ShardReport, is_on_demand: bool | None) -> tuple[bool, str]:
    """Return whether on-demand mode would help, and why. It halves a busy shard's hash range within 15 minutes."""
    if shard.verdict is Verdict.HOT_KEY:
        return False, "On-demand mode would not help either: it never divides a key."
    if is_on_demand or not shard.info.routes_by_partition_key:
        return False, "The stream is already on-demand. It takes up to 15 minutes to add a shard."
    if shard.has_out_of_range_keys:
        return False, "On-demand mode would help only if the explicit hash keys are spread over the shard's range."
    load = shard.load
    assert load.hot_window, "only a hot shard gets a recommendation"
    is_long = load.hot_window.end_ms - load.hot_window.start_ms >= _ON_DEMAND_SCALING_DELAY_MS
    is_mostly_hot = 2 * load.hot_second_count >= load.active_second_count
    if not is_mostly_hot and not (is_long and load.busiest_minute.utilization >= 0.5):
        return False, "On-demand mode would not help in time: it follows sustained load, up to 15 minutes late."
    text = "On-demand mode would help if this load lasts: within 15 minutes it splits the shard evenly"
    if not shard.even_split:
        return True, f"{text}."
    peak = format_percent(shard.even_split.higher_peak.utilization)
    if shard.even_split.higher_peak.is_hot:
        return False, f"On-demand mode would not help soon: it splits in the middle, which leaves one side at {peak}."
    return True, f"{text}, for a peak of {peak}."
