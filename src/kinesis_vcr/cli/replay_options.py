"""The options that `play`, `estimate` and `put` share, and the plan that `play` and `estimate` make of them."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import Any

import click

from kinesis_vcr.cli import options
from kinesis_vcr.cli.live_options import live_options
from kinesis_vcr.cli.render.output import log_warning, log_window
from kinesis_vcr.cli.selection_options import OptionalReadMethod, filter_options
from kinesis_vcr.cli.signals import exit_on_signals
from kinesis_vcr.kinesis.stream_identifier import StreamIdentifier
from kinesis_vcr.kinesis.target_stream import Target, replace_profile
from kinesis_vcr.replay.options import ReplayOptions
from kinesis_vcr.runtime.aws import Aws
from kinesis_vcr.runtime.errors import UsageError
lazy from kinesis_vcr.model.window import parse_duration, parse_window
lazy from kinesis_vcr.replay.plan import Plan, plan_live_replay, plan_replay
lazy from kinesis_vcr.sources.filters import RecordFilter
lazy from kinesis_vcr.sources.live_source import ReadMethod


@dataclass(frozen=True)
class SendOptions:
    """Where and how to send, whatever the source."""

    target_stream: str | None
    target_profile: str | None
    target_region: str | None
    target_role_arn: str | None
    replay_options: ReplayOptions
    state: str | None

    def build_target(self, aws: Aws) -> Target:
        """Return the target, with the target options applied to `aws`."""
        if not self.target_stream:
            raise UsageError("No target stream was given. Pass --target-stream, or set VCR_TARGET_STREAM_NAME.")
        if self.target_profile:
            aws = replace_profile(aws, self.target_profile)
        if self.target_region:
            aws = replace(aws, region=self.target_region)
        return Target(str(StreamIdentifier.parse(self.target_stream)), aws, self.target_role_arn)


@dataclass(frozen=True)
class ReplayRequest:
    start: str | None
    end: str | None
    source: options.SourceOptions
    live: OptionalReadMethod
    record_filter: RecordFilter
    send: SendOptions
    allow_gaps: bool
    skip_damaged: bool
    wait: str

    @contextmanager
    def open_plan(self, target_shard_count: int | None = None) -> Iterator[Plan]:
        """Yield the plan, after logging its window and its warnings."""
        if self.start is not None:
            parse_window(self.start, self.end)  # A mistyped window is reported before anything is opened.
        source = self.source.with_default_stream(self.record_filter)
        replay_options = replace(
            self.send.replay_options,
            filter=self.record_filter,
            allow_gaps=self.allow_gaps,
            skip_damaged=self.skip_damaged,
            wait_seconds=0 if self.wait.strip() == "0" else parse_duration(self.wait) / 1000,
        )
        target = target_shard_count or self.send.build_target(source.given_aws)
        arguments: dict[str, Any] = {
            "target": target,
            "options": replay_options,
            "state": self.send.state,
            "aws": source.aws,
        }
        with ExitStack() as stack:
            if self.live:
                stack.enter_context(exit_on_signals())  # Unwinding the stack deregisters a fan-out consumer.
                stream, fan_out = str(source.stream), self.live is ReadMethod.FAN_OUT
                plan = stack.enter_context(plan_live_replay(stream, self.start, self.end, fan_out=fan_out, **arguments))
            else:
                plan = plan_replay(source.open_archive(), self.start, self.end, **arguments)
            coverage = plan.coverage
            log_window(coverage.window)
            for warning in (*coverage.missing, *coverage.list_boundary_caveats(), *plan.warnings):
                log_warning(warning)
            yield plan


def _parse_number(text: str, unit: str, flag: str, example: str) -> float:
    try:
        return float(text.strip().lower().removesuffix(unit))
    except ValueError:
        raise UsageError(f"Invalid {flag} {text!r}: expected a value such as {example}.") from None


def _parse_capacity(text: str) -> float:
    percent = _parse_number(text, "%", "--capacity", "25%")
    if "%" not in text and 0 < percent <= 1:
        raise UsageError(f"--capacity {text} could be {percent:g}% or {percent * 100:g}%. Write it with a % sign.")
    return percent / 100


def _build_replay_options(
    order: str, random_keys: bool, aggregate: bool, capacity: str, speed: str | None, transform: str | None
) -> ReplayOptions:
    if transform is not None and not transform.strip():
        raise UsageError("--transform is empty. Give module:function, or omit it to send the records unchanged.")
    return ReplayOptions(
        ordered="eventual" if order == "eventual" else order == "key",
        random_keys=random_keys,
        aggregate=aggregate,
        capacity=_parse_capacity(capacity),
        speed=None if speed is None else _parse_number(speed, "x", "--speed", "1x or 10x"),
        transform=transform,
    )


send_options = options.group_options(
    "send",
    SendOptions,
    click.option(
        "--target-stream",
        envvar="VCR_TARGET_STREAM_NAME",
        show_envvar=True,
        metavar="NAME|ARN",
        help="The stream to write to.",
    ),
    click.option("--target-profile", metavar="NAME", help="AWS profile for the target alone."),
    click.option("--target-region", metavar="NAME", help="The target's region."),
    click.option("--target-role-arn", metavar="ARN", help="Assume this role for the target."),
    options.group_options(
        "replay_options",
        _build_replay_options,
        click.option(
            "--order",
            type=click.Choice(["key", "eventual", "none"], case_sensitive=False),
            default="key",
            show_default=True,
            help="key: each key's records arrive in order. eventual: faster for few keys; a record may be repeated, "
            "and its last copy is in order. none: any order.",
        ),
        click.option("--random-keys", is_flag=True, help="Give every record a random key, as the Java tool does."),
        click.option("--aggregate", is_flag=True, help="Pack records as KPL aggregates, which consumers must unpack."),
        click.option(
            "--capacity",
            default="100%",
            show_default=True,
            metavar="PERCENT",
            help="Use this much of each target shard's limits.",
        ),
        click.option("--speed", metavar="FACTOR", help="Follow the arrival times: 1x, or 10x for ten times as fast."),
        click.option(
            "--transform", metavar="MODULE:FUNCTION", help="Mask or drop each record with this Python function."
        ),
    ),
    click.option(
        "--state", metavar="FILE", help="Keep the progress here, or in s3://bucket/key, and continue from it."
    ),
)

request_options = options.group_options(
    "request",
    ReplayRequest,
    click.argument("start", required=False),
    click.argument("end", required=False),
    options.source_options,
    live_options,
    filter_options,
    send_options,
    click.option("--allow-gaps", is_flag=True, help="Replay a window from which records are missing."),
    click.option("--skip-damaged", is_flag=True, help="Skip damaged blocks and lines instead of stopping."),
    click.option(
        "--wait",
        default="5m",
        show_default=True,
        metavar="DURATION",
        help="How long to wait for a running recorder to archive the end of the window.",
    ),
)

yes_option = click.option(
    "-y", "--yes", "assume_yes", is_flag=True, help="Do not ask before replaying into the source stream."
)
