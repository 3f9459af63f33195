"""Printing and logging of tables, JSON and users' text."""

import json
from collections.abc import Collection, Iterable, Sequence

import click
lazy import msgspec
lazy from rich.cells import cell_len

lazy from kinesis_vcr.model.timestamps import format_time
lazy from kinesis_vcr.model.window import Window
lazy from kinesis_vcr.runtime.logs import get_logger


def escape_control_characters(text: str) -> str:
    """Return `text` with non-printable characters as backslash escapes, so that a terminal does not interpret them."""
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def escape_lines(text: str) -> str:
    """Like `escape_control_characters`, but keep the line feeds of `text`."""
    return "\n".join(map(escape_control_characters, text.split("\n")))


def log_warning(message: object) -> None:
    """Log `message`, which may hold users' text, with its control characters escaped."""
    get_logger().warning(escape_control_characters(str(message)))


def log_window(window: Window) -> None:
    get_logger().info("window", start=format_time(window.start_ms), end=format_time(window.end_ms))


def print_json(document: object) -> None:
    """Print `document` as indented JSON."""
    # json escapes every non-ASCII character, terminal controls included. Its indentation is slow, so msgspec adds it.
    click.echo(msgspec.json.format(json.dumps(document)))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], *, right: Collection[str] = ()) -> None:
    """Print `rows` in columns that are never truncated or wrapped. The headings in `right` are right-aligned."""
    lines = [[escape_control_characters(cell) for cell in row] for row in (headings, *rows)]
    widths = [max(cell_len(line[column]) for line in lines) for column in range(len(headings))]
    for line_index, line in enumerate(lines):
        paddings = [" " * (width - cell_len(cell)) for cell, width in zip(line, widths, strict=True)]
        cells = [
            padding + cell if heading in right else cell + padding
            for heading, cell, padding in zip(headings, line, paddings, strict=True)
        ]
        click.secho("  ".join(cells).rstrip(), bold=True if line_index == 0 else None)
