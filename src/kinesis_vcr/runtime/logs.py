"""Logging and progress on stderr: formatted text on a terminal, and JSON lines elsewhere."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any

import structlog
from structlog.typing import FilteringBoundLogger
lazy from rich import progress
lazy from rich.console import Console
lazy from rich.text import Text

_PROGRESS_LOG_INTERVAL_SECONDS = 30

_level = logging.WARNING  # until `configure_logs` is called, and so for the Python API and in worker processes


class _StderrLogger:
    """Writes each line in one call, to the current `sys.stderr`, which a progress bar replaces while it is shown."""

    def write_line(self, line: str) -> None:
        sys.stderr.write(f"{line}\n")
        sys.stderr.flush()

    msg = debug = info = warning = error = critical = write_line


def configure_logs(*, verbose: bool = False, quiet: bool = False) -> None:
    """Log from the level debug if `verbose`, from warning if `quiet`, and otherwise from info."""
    global _level
    _level = logging.INFO
    if verbose:
        _level = logging.DEBUG
    elif quiet:
        _level = logging.WARNING


def get_logger() -> FilteringBoundLogger:
    """Return the package's logger. It neither reads nor changes structlog's configuration, which is the caller's."""
    return _create_logger(_level, is_terminal=sys.stderr.isatty())


@cache
def _create_logger(level: int, *, is_terminal: bool) -> FilteringBoundLogger:
    renderer: Any = structlog.processors.JSONRenderer()
    if is_terminal:
        # The default exception formatter prints local variables, which would hold payloads.
        renderer = structlog.dev.ConsoleRenderer(exception_formatter=structlog.dev.plain_traceback, sort_keys=False)
    logger: FilteringBoundLogger = structlog.wrap_logger(
        _StderrLogger(),
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="%H:%M:%S" if is_terminal else "iso"),
            structlog.processors.format_exc_info,
            renderer,
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        context_class=dict,
    )
    return logger


@contextmanager
def show_progress(description: str, total: int | None, unit: str = "records") -> Iterator[Callable[[int], None]]:
    """Yield a function that adds a count of `unit` to the progress: a bar on a terminal, else a log line every 30 s."""
    if not sys.stderr.isatty() or not get_logger().is_enabled_for(logging.INFO):
        yield _ProgressLog(description, total, unit).add_progress
        return

    class RateColumn(progress.ProgressColumn):
        def render(self, task: progress.Task) -> Text:
            return Text(f"{task.completed:,.0f} {unit}, {task.speed or 0:,.0f}/s")

    with progress.Progress(
        progress.TextColumn("{task.description}", markup=False),
        progress.BarColumn(),
        progress.TaskProgressColumn(),
        RateColumn(),
        progress.TimeRemainingColumn(),
        console=Console(stderr=True),
        transient=True,
        redirect_stdout=False,
    ) as progress_bar:
        task_id = progress_bar.add_task(description, total=total)
        yield lambda count: progress_bar.advance(task_id, count)


class _ProgressLog:
    def __init__(self, description: str, total: int | None, unit: str) -> None:
        self._description = description
        self._total = total
        self._unit = unit
        self._completed = 0
        self._start_seconds = self._last_log_seconds = time.monotonic()

    def add_progress(self, count: int) -> None:
        self._completed += count
        now_seconds = time.monotonic()
        if now_seconds - self._last_log_seconds < _PROGRESS_LOG_INTERVAL_SECONDS:
            return
        self._last_log_seconds = now_seconds
        rate = self._completed / (now_seconds - self._start_seconds)
        get_logger().info(
            self._description,
            done=self._completed,
            total=self._total,
            unit=self._unit,
            per_second=round(rate),
            seconds_left=round(max(self._total - self._completed, 0) / rate) if self._total and rate else None,
        )
