"""The `kinesis-vcr` command."""

import importlib
import re

import click

from kinesis_vcr.cli.entry_point import run_command

# Each is a module of `cli.commands` with a click command of the same name.
_COMMANDS = [
    "record",
    "processor",
    "play",
    "estimate",
    "put",
    "cat",
    "query",
    "verify",
    "ls",
    "compact",
    "erase",
    "status",
    "hotspots",
    "schemas",
    "demo",
]


class _LazyCommandGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return _COMMANDS

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(importlib.import_module(f"kinesis_vcr.cli.commands.{cmd_name}"), cmd_name)
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, arguments = super().resolve_command(ctx, args)
        return name, command, _rewrite_negative_ages(command, arguments) if command else arguments


def _rewrite_negative_ages(command: click.Command, arguments: list[str]) -> list[str]:
    """Return `arguments` with a positional `-2h`, which click would take for options, written as `now-2h`."""
    options = [parameter for parameter in command.params if isinstance(parameter, click.Option)]
    flags_with_value = {flag for option in options if not option.is_flag for flag in option.opts}
    rewritten: list[str] = []
    for argument in arguments:
        is_option_value = bool(rewritten) and rewritten[-1] in flags_with_value
        is_negative_age = re.match(r"-[0-9.]+ ?[a-zA-Z]", argument) and not is_option_value and "--" not in rewritten
        rewritten.append(f"now{argument}" if is_negative_age else argument)
    return rewritten


@click.group(cls=_LazyCommandGroup, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(package_name="kinesis-vcr", message="%(package)s %(version)s")
def kinesis_vcr() -> None:
    """Record, replay and understand Amazon Kinesis streams.

    \b
    Examples:
      kinesis-vcr demo
      kinesis-vcr record --source-stream orders --bucket my-archive
      kinesis-vcr play 2h --source-stream orders --bucket my-archive --target-stream orders-staging

    \b
    Shell completion (or zsh_source, fish_source):
      eval "$(_KINESIS_VCR_COMPLETE=bash_source kinesis-vcr)"
    """


def main() -> None:
    run_command(kinesis_vcr, "kinesis-vcr")
