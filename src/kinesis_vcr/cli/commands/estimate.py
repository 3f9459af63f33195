"""`kinesis-vcr estimate`."""

import click

from kinesis_vcr.cli import options
from kinesis_vcr.cli.render.output import escape_control_characters, log_warning, print_json
from kinesis_vcr.cli.replay_options import ReplayRequest, request_options, yes_option
from kinesis_vcr.runtime.formatting import format_bytes, format_count, format_seconds
lazy from kinesis_vcr.replay.estimate import Estimate
lazy from kinesis_vcr.replay.plan import Plan, estimate_replay
lazy from kinesis_vcr.runtime.workers import Workers


@click.command(epilog=options.WINDOW_HELP)
@request_options
@yes_option
@click.option(
    "--target-shards", type=click.IntRange(1, 50_000), metavar="N", help="Estimate for N equal shards, with no stream."
)
@options.worker_options
@options.json_option
@options.add_log_options
def estimate(
    request: ReplayRequest, assume_yes: bool, target_shards: int | None, workers: Workers, as_json: bool
) -> int:
    """Report what `play` would send, and how long it would take.

    It takes the arguments of `play`, and writes nothing.

    \b
    Examples:
      kinesis-vcr estimate 2h --source-stream orders --bucket my-archive --target-stream orders-staging
      kinesis-vcr estimate 2014-05-01 2014-05-08 --target-shards 16 --aggregate --json
    """
    with request.open_plan(target_shards) as plan:
        result = estimate_replay(plan, workers=workers)
        obstacles = plan.list_obstacles()
    if as_json:
        for obstacle in obstacles:
            log_warning(obstacle)
        print_json(_build_json(plan, result) | {"obstacles": obstacles})
    else:
        click.echo("\n".join(map(escape_control_characters, [*_format_lines(plan, result), *obstacles])))
    return 0


def _build_json(plan: Plan, result: Estimate) -> dict[str, object]:
    return {
        "chunks": result.chunks,
        "records": result.records,
        "bytes": result.bytes,
        "shards": result.shards,
        "seconds": result.seconds,
        "limited_by": result.limited_by,
        "limits": result.limits,
        "busiest_shard": result.busiest_shard,
        "busiest_key": result.busiest_key,
        "busiest_key_records": result.busiest_key_records,
        "cpu_seconds": result.cpu_seconds,
        "workers": result.workers,
        "sampled": result.sampled,
        "advice": result.advice,
        "stored_bytes": plan.source.unfiltered.size.stored_bytes,
        **plan.coverage.to_json(),
    }


def _format_lines(plan: Plan, result: Estimate) -> list[str]:
    qualifier = "about " if result.sampled else ""
    target_name = f"{plan.target.target.stream}, " if plan.target.target else ""
    lines = [f"Window      {plan.coverage.window}"]
    if not plan.coverage.live:
        stored_bytes = plan.source.unfiltered.size.stored_bytes
        lines.append(f"Archive     {format_count(result.chunks, 'file')}, {format_bytes(stored_bytes)} stored")
    lines += [
        f"To send     {qualifier}{format_count(result.records, 'record')}, {qualifier}{format_bytes(result.bytes)}",
        f"Target      {target_name}{format_count(result.shards, 'shard')}",
        f"Time        about {format_seconds(result.seconds)}",
        f"Limited by  {_describe_limit(plan, result)}",
        *result.advice,
    ]
    if result.sampled:
        lines.append("The window is long, so these figures come from a sample of it.")
    if plan.state.parts:
        lines.append("These figures are for what is left to send.")
    if plan.options.transform:
        lines.append("These figures are for the records after the transform.")
    return lines


def _describe_limit(plan: Plan, result: Estimate) -> str:
    round_trip = f"one per round trip of {plan.target.round_trip_seconds * 1000:.0f} ms"
    busiest_key = f"{result.busiest_key!r}: {format_count(result.busiest_key_records, 'record')}"
    return {
        "records": f"the limit of 1,000 records/s, on {result.busiest_shard}",
        "bytes": f"the limit of 1 MiB/s, on {result.busiest_shard}",
        "key": f"each key's records in order, {round_trip}. The busiest is {busiest_key}",
        "speed": "the arrival times, which --speed follows",
        "read_ahead": "the read-ahead, which holds too few keys or source shards at once to use every target shard",
        "cpu": f"the CPU, with {format_count(result.workers, 'worker')}",
    }[result.limited_by]
