"""Run a plan for `play` or `put`: handle signals, show the progress, and print the outcome."""

import os
import shlex
import sys
import unicodedata

import click

from kinesis_vcr.cli.render.output import escape_control_characters, escape_lines, log_warning, print_json
from kinesis_vcr.cli.signals import stop_on_signals
from kinesis_vcr.runtime.formatting import format_bytes, format_count, format_seconds
lazy from kinesis_vcr.replay.coordinator import Outcome, ReplayStoppedError, replay
lazy from kinesis_vcr.replay.plan import Plan
lazy from kinesis_vcr.runtime.logs import get_logger, show_progress
lazy from kinesis_vcr.runtime.workers import Workers


def run_replay(plan: Plan, workers: Workers, *, as_json: bool) -> int:
    """Return the command's exit status."""
    plan.check()
    log, record_count = get_logger(), None
    if plan.statistics:
        estimate = plan.build_model(plan.statistics, workers).estimate_replay()
        record_count, duration = estimate.records, format_seconds(estimate.seconds)
        log.info("playing", records=record_count, shards=estimate.shards, about=duration, limit=estimate.limited_by)
    with stop_on_signals() as stop:
        try:
            with show_progress("playing", record_count) as advance:
                outcome = replay(plan, workers=workers, stop=stop.event, on_progress=advance)
        except ReplayStoppedError as error:
            _log_skipped_damage(error.outcome)
            _print_stop_message(plan, error)
            if as_json:
                print_json(_build_json(error.outcome))
            return stop.exit_status if error.interrupted else error.exit_status
    _log_skipped_damage(outcome)
    if as_json:
        print_json(_build_json(outcome))
    else:
        click.echo(escape_control_characters(_format_summary(outcome)))
    return 0


def _log_skipped_damage(outcome: Outcome) -> None:
    for damage in outcome.skipped:
        log_warning(f"skipped {damage}")


def _print_stop_message(plan: Plan, error: ReplayStoppedError) -> None:
    message = escape_lines(str(error) if error.interrupted else f"Error: {error}")
    if state := error.outcome.state:
        arguments = ["kinesis-vcr", *sys.argv[1:]]
        if state != str(plan.state_store):
            index = arguments.index("--") if "--" in arguments else len(arguments)
            arguments[index:index] = ["--state", state]
        message += f" To continue:\n  {' '.join(map(_escape_argument, arguments))}"
    elif error.outcome.records:
        message += " The progress could not be saved."
    click.echo(message, err=True)


def _escape_argument(argument: str) -> str:
    """Quote `argument` for a shell, without printing a character that a terminal would interpret."""
    if all(character.isprintable() or unicodedata.category(character) == "Zs" for character in argument):
        return shlex.quote(argument)
    escaped = (chr(byte) if bytes([byte]).isalnum() else f"\\x{byte:02x}" for byte in os.fsencode(argument))
    return f"$'{''.join(escaped)}'"


def _build_json(outcome: Outcome) -> dict[str, object]:
    return {
        "records": outcome.records,
        "bytes": outcome.bytes,
        "seconds": outcome.seconds,
        "throttled": outcome.throttled,
        "dropped": outcome.dropped,
        "repeated": outcome.repeated,
        "records_before": outcome.records_before,
        "skipped": outcome.skipped,
        "finished": outcome.finished,
        "state": outcome.state,
        **outcome.coverage.to_json(),
    }


def _format_summary(outcome: Outcome) -> str:
    if outcome.records_before and not (outcome.records or outcome.dropped):
        sentences = [f"Nothing is left to send: the replay in {outcome.state} has finished."]
    else:
        amount = f"{format_count(outcome.records, 'record')}, {format_bytes(outcome.bytes)}"
        sentences = [f"Sent {amount}, in {format_seconds(outcome.seconds)}."]
    if outcome.records_before:
        sentences.append(f"Earlier runs sent {outcome.records_before:,}.")
    if outcome.dropped:
        sentences.append(f"The transform dropped {outcome.dropped:,}.")
    if outcome.repeated:
        sentences.append(f"The target holds up to {format_count(outcome.repeated, 'repeated record')}.")
    if outcome.skipped:
        sentences.append(f"Skipped {format_count(len(outcome.skipped), 'damaged range')}.")
    return " ".join(sentences)
