"""`kinesis-vcr cat`."""

import select
import sys
from contextlib import suppress
from functools import partial
from threading import Event, Thread

import click
lazy import pyarrow as pa

from kinesis_vcr.cli import options
from kinesis_vcr.cli.selection_options import SelectionOptions, selection_options
from kinesis_vcr.runtime.errors import UsageError
lazy from kinesis_vcr.model.batch import Batch
lazy from kinesis_vcr.replay.transform import apply_transform, load_transform
lazy from kinesis_vcr.search.printing import PrintOptions, count_records, format_records


@click.command(epilog=options.WINDOW_HELP)
@options.use_reader_allocator
@click.option("--decode", is_flag=True, help="Print each payload as JSON or text, and not as Base64.")
@click.option("--raw", is_flag=True, help="Print only the payloads, each followed by a line feed.")
@click.option("--limit", type=click.IntRange(0), metavar="N", help="Stop after N records.")
@click.option("--count", is_flag=True, help="Print only the number of records.")
@click.option("--sort", type=click.Choice(["time"], case_sensitive=False), help="Merge the shards by arrival time.")
@click.option("--transform", metavar="MODULE:FUNCTION", help="Print what play would send with this --transform.")
@click.option("-f", "--follow", is_flag=True, help="Read the stream itself and wait for new records.")
@selection_options
@options.add_log_options
def cat(
    selection: SelectionOptions,
    decode: bool,
    raw: bool,
    limit: int | None,
    count: bool,
    sort: str | None,
    transform: str | None,
    follow: bool,
) -> int:
    """Print the records of a window that match the filters, as JSON lines.

    Each shard is in order, and parents come before children. If records are missing, damaged or cannot be searched,
    it prints the rest, explains on stderr and exits 3. START is optional with --follow or a sequence range.

    \b
    Examples:
      kinesis-vcr cat 15m --source-stream orders --bucket my-archive --decode
      kinesis-vcr cat yesterday --where 'payload.order.id = 8841' --decode --sort time
      kinesis-vcr cat --follow --grep timeout --decode --raw
    """
    if follow and (count or sort):
        raise UsageError("--count and --sort need all records, and --follow has no end. Use --live with a window.")
    if transform is not None:
        load_transform(transform)  # reports a wrong name before anything is read
    print_options = PrintOptions(
        decode=decode,
        raw=raw,
        for_terminal=sys.stdout.isatty(),
        limit=limit,
        sort_by_time=bool(sort),
        transform=None if transform is None else partial(_transform_rows, transform),
    )
    with selection.open_scan(follow=follow, stop=_watch_stdout() if follow else None) as scan:
        if count:
            click.echo(count_records(scan, print_options))
        else:
            # A reader such as `head` may exit early. This file object is separate, so nothing is flushed at exit.
            with suppress(BrokenPipeError), open(sys.stdout.fileno(), "wb", closefd=False) as stdout:
                for lines in format_records(scan, print_options):
                    stdout.write(lines)
                    stdout.flush()
    return selection.get_exit_status(scan)


def _transform_rows(transform: str, batch: Batch) -> pa.Table:
    return apply_transform(load_transform(transform), batch)[1]


def _watch_stdout() -> Event:
    """Return an event that is set when the reader of stdout exits, which an idle stream would otherwise not notice."""
    is_closed = Event()

    def wait_for_error() -> None:
        poller = select.poll()
        poller.register(sys.stdout.fileno(), select.POLLERR)
        poller.poll()
        is_closed.set()

    Thread(target=wait_for_error, daemon=True).start()
    return is_closed
