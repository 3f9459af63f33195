"""Flags in the syntax of Go's `flag` package, for the commands that replace a Go program."""

import click

from kinesis_vcr.cli.options import Decorator


class GoCommand(click.Command):
    """Accepts `-name` for `--name`, and `-flag=false` for an option from `create_go_boolean_option`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        options = [parameter for parameter in self.get_params(ctx) if isinstance(parameter, click.Option)]
        options_by_flag = {flag: option for option in options for flag in option.opts}
        translated = []
        remaining = iter(args)
        for argument in remaining:
            flag, equals_sign, value = argument.partition("=")
            if f"-{flag}" in options_by_flag:
                flag = f"-{flag}"
            translated.append(flag + equals_sign + value)
            option = options_by_flag.get(flag)
            if option and not equals_sign and not option.is_flag:
                next_value = "true" if option.type is click.BOOL else next(remaining, None)
                if next_value is not None:
                    translated.append(next_value)
        return super().parse_args(ctx, translated)


def create_go_boolean_option(*names: str, default: bool = False, help: str) -> Decorator:  # noqa: A002 (click's name for it)
    """Return a click option that a `GoCommand` sets with `-flag` or `-flag=true`, and clears with `-flag=false`."""
    note = f"  [default: true; turn it off with {names[0]}=false]" if default else ""
    return click.option(*names, type=click.BOOL, is_flag=False, default=default, metavar="", help=help + note)
