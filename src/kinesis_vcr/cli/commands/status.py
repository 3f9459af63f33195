"""`kinesis-vcr status`."""

from collections import Counter
from typing import Literal

import click

from kinesis_vcr.cli import options
from kinesis_vcr.cli.commands.record import engine_option
from kinesis_vcr.cli.entry_point import EXIT_PROBLEM_FOUND
from kinesis_vcr.cli.render.output import print_json, print_table
from kinesis_vcr.model.timestamps import format_time
from kinesis_vcr.runtime.formatting import format_count, format_seconds
lazy from kinesis_vcr.model.window import parse_duration
lazy from kinesis_vcr.record.status import RecorderStatus, ShardState, read_status
lazy from kinesis_vcr.runtime.logs import get_logger

_MAX_LISTED_SHARDS = 10


def _parse_duration_ms(_context: click.Context, _option: click.Parameter, text: str | None) -> int | None:
    if text is None:
        return None
    return parse_duration(f"{text}s" if text.strip().replace(".", "", 1).isdecimal() else text)


@click.command()
@click.option(
    "--max-lag",
    metavar="DURATION",
    callback=_parse_duration_ms,
    help="Exit 3 if any shard lags by more, such as 90s or 10m. Allow for the recorder's --buffer-time.",
)
@click.option(
    "--wait",
    metavar="DURATION",
    default="10s",
    show_default=True,
    callback=_parse_duration_ms,
    help="How long an owner has to renew its lease before it counts as dead.",
)
@click.option(
    "--application-name",
    envvar="VCR_APPLICATION_NAME",
    show_envvar=True,
    metavar="NAME",
    help="The recorder's lease table.  [default: kinesis-recorder-STREAM]",
)
@engine_option
@options.json_option
@options.source_options
@options.add_log_options
def status(
    max_lag: int | None,
    wait: int,
    application_name: str | None,
    engine_name: Literal["kcl", "direct"],
    as_json: bool,
    source: options.SourceOptions,
) -> int:
    """Show each shard's owner, checkpoint and lag.

    Lag is the age of the oldest record that is not archived yet. On a shard with no live recorder, it is the time
    since the archive was last known to be complete.

    \b
    States:
      recording  the recorder is alive, and some records are not archived yet
      idle       the recorder is alive, and the archive has every record
      waiting    a parent shard must be finished first
      dead       the owner has stopped renewing its lease; with --engine direct, no watermark for 3 minutes
      unowned    no recorder holds the shard
      ended      the shard is closed, and nothing is left to record

    \b
    Examples:
      kinesis-vcr status --source-stream orders --bucket my-archive
      kinesis-vcr status --max-lag 10m --json
    """
    archive = source.open_archive()
    result = read_status(
        source.location,
        str(source.stream),
        source.given_aws,
        engine=engine_name,
        application_name=(application_name or "").strip(),
        lease_timeout_ms=wait,
    )
    log = get_logger()
    if result.lease_table_name and not result.has_lease_table:
        log.warning(
            f"there is no lease table {result.lease_table_name}: no recorder has run, "
            "or it has another --application-name, or it runs with --engine direct"
        )
    # The lag alarm in deploy/ecs.yaml matches this event.
    log.debug("status", lag_seconds=result.lag_ms / 1000)
    lagging_ids = [] if max_lag is None else result.list_lagging_shard_ids(max_lag)
    if as_json:
        print_json({"stream": str(source.stream), "archive": str(archive)} | _build_json(result, lagging_ids))
    else:
        _print_status(result, lagging_ids)
    return EXIT_PROBLEM_FOUND if lagging_ids else 0


def _build_json(result: RecorderStatus, lagging_ids: list[str]) -> dict[str, object]:
    return {
        "lease_table": result.lease_table_name,
        "checked_at": format_time(result.checked_at_ms),
        "lag_seconds": result.lag_ms / 1000,
        "over_max_lag": lagging_ids,
        "shards": [
            {
                "shard_id": shard.shard_id,
                "state": shard.state.value,
                "owner": shard.owner,
                "checkpoint": shard.checkpoint,
                "archived_through": format_time(shard.archived_through_ms) if shard.archived_through_ms else None,
                "lag_seconds": shard.lag_ms / 1000,
            }
            for shard in result.shards
        ],
    }


def _print_status(result: RecorderStatus, lagging_ids: list[str]) -> None:
    rows = [
        [
            shard.shard_id,
            shard.state.value,
            "-" if shard.state is ShardState.ENDED else format_seconds(shard.lag_ms / 1000),
            format_time(shard.archived_through_ms // 1000 * 1000) if shard.archived_through_ms else "-",
            shard.owner or "-",
            shard.checkpoint or "-",
        ]
        for shard in result.shards
    ]
    print_table(["Shard", "State", "Lag", "Archived through", "Owner", "Checkpoint"], rows, right={"Lag"})
    state_counts = Counter(shard.state for shard in result.shards)
    states = ", ".join(f"{count} {state}" for state, count in state_counts.most_common())
    greatest_lag = format_seconds(result.lag_ms / 1000)
    click.echo(f"\n{format_count(len(result.shards), 'shard')}: {states}. Greatest lag: {greatest_lag}.")
    if lagging_ids:
        omitted_count = len(lagging_ids) - _MAX_LISTED_SHARDS
        suffix = f" and {omitted_count} more" if omitted_count > 0 else ""
        click.echo(f"Over --max-lag: {', '.join(lagging_ids[:_MAX_LISTED_SHARDS])}{suffix}.")
