"""`kinesis-vcr demo`."""

import os
import shlex
from pathlib import Path

import click

from kinesis_vcr.cli.signals import exit_on_signals, stop_on_signals
from kinesis_vcr.runtime.errors import VcrError
from kinesis_vcr.runtime.extras import require_extra
lazy from kinesis_vcr.emulator.aws import LocalAws
lazy from kinesis_vcr.emulator.demo import SETTINGS, Demo
lazy from kinesis_vcr.record.kcl.daemon import find_java
lazy from kinesis_vcr.record.kcl.properties import QUICK_PROPERTIES_PATH


@click.command()
@click.option("--keep", is_flag=True, help="Leave the local AWS up until Ctrl-C, and print the variables to export.")
@click.option(
    "--out",
    type=click.Path(dir_okay=False, writable=True, path_type=Path),
    default="demo-report.html",
    show_default=True,
    help="Where the hot-key report goes.",
)
def demo(keep: bool, out: Path) -> int:
    """Record, search, replay and analyze a stream on a local AWS.

    It needs no account and talks only to this machine. It needs the `local` extra. Without Java it
    records with the direct engine.

    \b
    Examples:
      kinesis-vcr demo
      kinesis-vcr demo --keep
    """
    require_extra("local", "The demo needs a local AWS")
    try:
        find_java()
        engine, record_flags = "kcl", ["--properties", str(QUICK_PROPERTIES_PATH)]
    except VcrError as error:
        click.echo(f"{error}\nThe demo records with `--engine direct` instead, which needs no Java.")
        engine, record_flags = "direct", ["--engine", "direct"]
    with stop_on_signals() as stop, LocalAws() as aws:
        with exit_on_signals():
            click.echo(f"A local Kinesis, S3 and DynamoDB are up at {aws.endpoint}.")
            Demo(aws, _print_heading, click.echo).run(record_flags, out)
        if keep:
            _print_exports(aws.environment | {"VCR_ENGINE": engine} | SETTINGS)
            stop.event.wait()
    return 0


def _print_heading(text: str) -> None:
    click.secho(f"\n== {text}", bold=True)


def _print_exports(variables: dict[str, str]) -> None:
    _print_heading("The local AWS stays up until Ctrl-C. To use it, paste this into another shell")
    # Any of these could send a command to a real account.
    if unset_names := sorted(
        name for name in os.environ if name.startswith(("AWS_", "VCR_")) and name not in variables
    ):
        click.echo(f"unset {shlex.join(unset_names)}")
    for name, value in variables.items():
        click.echo(f"export {name}={shlex.quote(value)}")
