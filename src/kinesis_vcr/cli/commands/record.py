"""`kinesis-vcr record`."""

import os
import re
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import click

from kinesis_vcr.cli import options
from kinesis_vcr.cli.signals import exit_immediately, handle_stop_signals, stop_on_signals
from kinesis_vcr.runtime.errors import UsageError
lazy from kinesis_vcr.model.window import parse_instant
lazy from kinesis_vcr.record.buffer import BufferLimits
lazy from kinesis_vcr.record.direct.engine import prepare_direct_engine
lazy from kinesis_vcr.record.kcl.engine import prepare_kcl_engine
lazy from kinesis_vcr.record.kcl.lease_table import get_default_table_name
lazy from kinesis_vcr.record.kcl.properties import read_overrides
lazy from kinesis_vcr.record.options import RecorderOptions
lazy from kinesis_vcr.runtime.allocator import configure_shared_heap


def _convert_buffer_options(buffer_size: int, buffer_time: int, archive_format: str) -> tuple[int, float, str]:
    """Return the arguments of BufferLimits, whose module must not load before the allocator is chosen."""
    return buffer_size, buffer_time / 1000, archive_format


buffer_options = options.group_options(
    "buffer",
    _convert_buffer_options,
    click.option(
        "--buffer-size",
        type=click.IntRange(1, 2**40),
        default=104_857_600,
        envvar="VCR_BUFFER_SIZE_BYTES",
        show_default=True,
        show_envvar=True,
        metavar="BYTES",
        help="Store a shard's chunk once its payloads reach this size.",
    ),
    click.option(
        "--buffer-time",
        type=click.IntRange(1, 86_400_000),
        default=60_000,
        envvar="VCR_BUFFER_TIME_MILLIS",
        show_default=True,
        show_envvar=True,
        metavar="MILLIS",
        help="Store a chunk at the latest this long after its first record was read.",
    ),
    click.option(
        "--format",
        "archive_format",
        type=click.Choice(["base64", "parquet"], case_sensitive=False),
        default="base64",
        envvar="VCR_FORMAT",
        show_default=True,
        show_envvar=True,
        help="base64: chunks that the Java tool can read, with an index. parquet: compressed segments.",
    ),
)


engine_option = click.option(
    "--engine",
    "engine_name",
    envvar="VCR_ENGINE",
    show_envvar=True,
    type=click.Choice(["kcl", "direct"], case_sensitive=False),
    default="kcl",
    show_default=True,
    help="kcl: the Java daemon with leases in DynamoDB, for any number of hosts. direct: one process, with neither.",
)


@click.command()
@options.source_options
@engine_option
@buffer_options
@click.option(
    "--from",
    "start",
    envvar="VCR_FROM",
    show_envvar=True,
    metavar="trim-horizon|latest|TIME",
    help="Where a new recording begins. TIME is a date, a time or an age such as 2h.  [default: trim-horizon]",
)
@click.option(
    "--until",
    metavar="TIME",
    help="Exit 0 once every shard is archived through this time. `now` is the time of the start.",
)
@click.option(
    "--retrieval",
    envvar="VCR_RETRIEVAL",
    show_envvar=True,
    type=click.Choice(["polling", "fanout"], case_sensitive=False),
    default="polling",
    show_default=True,
    help="Fan-out has read capacity of its own, and is billed for it.",
)
@click.option(
    "--application-name",
    envvar="VCR_APPLICATION_NAME",
    show_envvar=True,
    metavar="NAME",
    help="The lease table.  [default: kinesis-recorder-<stream>]",
)
@click.option(
    "--properties",
    "properties_file",
    envvar="VCR_PROPERTIES",
    show_envvar=True,
    type=Path,
    metavar="FILE",
    help="Java properties that override the daemon's.",
)
@click.option(
    "--metrics-listen",
    envvar="VCR_METRICS_LISTEN",
    show_envvar=True,
    metavar="[HOST:]PORT",
    help="Serve /metrics and /healthz here. HOST is 127.0.0.1 unless given.",
)
@options.add_log_options
def record(
    source: options.SourceOptions,
    engine_name: str,
    buffer: tuple[int, float, str],
    start: str | None,
    until: str | None,
    retrieval: str,
    application_name: str | None,
    properties_file: Path | None,
    metrics_listen: str | None,
) -> int:
    """Archive every shard of a stream, until stopped.

    By default it runs the KCL daemon, and recorders with the same settings share the shards. SIGTERM or Ctrl-C stores
    what is buffered and exits 0; a restart resumes where it stopped.

    \b
    Examples:
      kinesis-vcr record --source-stream orders --bucket my-archive
      kinesis-vcr record --source-stream orders --archive ./archive --from latest --application-name my-laptop
      kinesis-vcr record --source-stream orders --bucket my-archive --metrics-listen 0.0.0.0:9464
      kinesis-vcr record --source-stream orders --archive ./archive --engine direct --from 2h --until now
    """
    if properties_file and engine_name == "direct":
        raise UsageError("--properties (VCR_PROPERTIES) configures the KCL daemon, which --engine direct does not run.")
    stream = source.stream
    configure_shared_heap()
    recorder_options = RecorderOptions(
        stream=stream,
        archive_location=source.location,
        aws=source.aws,
        limits=BufferLimits(*buffer),
        retrieval=retrieval,
        application_name=_parse_table_name(application_name) or get_default_table_name(stream.name),
        get_start_ms=partial(_parse_start, start),
        get_until_ms=partial(_parse_until, until),
        is_start_given=start is not None,
        metrics_address=None if metrics_listen is None else _parse_address(metrics_listen),
        daemon_overrides=read_overrides(properties_file) if properties_file else {},
        verbose=click.get_current_context().params["verbose"],
    )
    with ExitStack() as resources:
        # Nothing is buffered yet, so an immediate exit is a clean stop.
        with handle_stop_signals(exit_immediately if until else lambda _signal_number: os._exit(0)):
            engine = (
                prepare_kcl_engine(recorder_options, resources)
                if engine_name == "kcl"
                else prepare_direct_engine(recorder_options)
            )
        # A supervisor may forward a signal that this process has received too, so a second one is ignored.
        with stop_on_signals(on_repeat=None) as stop:
            is_until_reached = engine.run(stop.event)
    return stop.exit_status if until and not is_until_reached else 0


def _parse_table_name(text: str | None) -> str | None:
    if text is None:
        return None
    # DynamoDB allows 255 characters, and the daemon appends up to 18 for its other tables.
    if not re.fullmatch(r"[A-Za-z0-9_.-]{3,237}", text.strip()):
        raise UsageError(f"{text[:300]!r} cannot name a lease table. Give 3 to 237 letters, digits, '_', '.' or '-'.")
    return text.strip()


def _parse_start(text: str | None, now_ms: int) -> int | None:
    """Return the time of --from in whole seconds, which is what the daemon takes, or None for the oldest record."""
    keyword = (text or "").strip().lower().replace("_", "-")
    if text is None or keyword == "trim-horizon":
        return None
    try:
        start_ms = now_ms if keyword == "latest" else parse_instant(text, now_ms=now_ms)
    except UsageError as error:
        raise UsageError(f"--from takes trim-horizon, latest or a time. {error}") from error
    if start_ms > now_ms:
        raise UsageError(f"--from {text} is in the future. A time without a zone is UTC; for now, give latest.")
    return start_ms // 1000 * 1000


def _parse_until(text: str | None, now_ms: int) -> int | None:
    try:
        return None if text is None else parse_instant(text, now_ms=now_ms)
    except UsageError as error:
        raise UsageError(f"--until takes a time or now. {error}") from error


def _parse_address(text: str) -> tuple[str, int]:
    match = re.fullmatch(r"(?:\[?([A-Za-z0-9_.:-]*)\]?:)?([0-9]{1,5})", text.strip())
    if not match or int(match[2]) > 65535:
        raise UsageError(f"{text!r} is not an address to listen on. Give PORT or HOST:PORT, such as 0.0.0.0:9464.")
    if match[1] is None:
        return "127.0.0.1", int(match[2])
    return match[1] or "0.0.0.0", int(match[2])
