"""`kinesis-vcr ls`."""

import click

from kinesis_vcr.cli import options
from kinesis_vcr.cli.render.output import print_json, print_table
from kinesis_vcr.runtime.errors import UsageError
from kinesis_vcr.runtime.formatting import format_bytes
lazy from kinesis_vcr.analysis.inventory import DateInventory, StreamInventory, list_dates, list_streams
lazy from kinesis_vcr.model.window import ALL_TIME, parse_window


@click.command(epilog=options.WINDOW_HELP)
@click.argument("start", required=False)
@click.argument("end", required=False)
@click.option("--streams", "lists_streams", is_flag=True, help="List the streams even if a source stream is set.")
@options.json_option
@options.source_options
@options.add_log_options
def ls(start: str | None, end: str | None, lists_streams: bool, as_json: bool, source: options.SourceOptions) -> None:
    """List an archive's streams, or one stream's dates with their size and coverage.

    It reads listings and shard metadata, and no records. It exits 0 whatever the coverage is; use `verify` as a check.

    \b
    Examples:
      kinesis-vcr ls --bucket my-archive
      kinesis-vcr ls 7d --source-stream orders --bucket my-archive
    """
    if lists_streams or not source.stream_text:
        if start:
            raise UsageError("START and END select the dates of one stream. Pass --source-stream, without --streams.")
        _print_streams(list_streams(source.location, source.given_aws), as_json)
    else:
        window = parse_window(start, end) if start else ALL_TIME
        archive = source.open_archive()
        dates = list(list_dates(archive, window))
        if as_json:
            print_json({"stream": archive.layout.stream, "dates": list(map(_serialize_date, dates))})
        elif dates:
            _print_dates(dates)
        else:
            click.echo(f"The window has no dates. {archive.describe_extent()}", err=True)


def _print_streams(streams: list[StreamInventory], as_json: bool) -> None:
    documents = [
        {
            "stream": stream.stream,
            "first_date": stream.first_date and stream.first_date.isoformat(),
            "last_date": stream.last_date and stream.last_date.isoformat(),
            "dates": stream.date_count,
        }
        for stream in streams
    ]
    if as_json:
        print_json({"streams": documents})
    else:
        rows = [["-" if value is None else str(value) for value in document.values()] for document in documents]
        print_table(["Stream", "First date", "Last date", "Dates"], rows, right={"Dates"})


def _serialize_date(inventory: DateInventory) -> dict[str, object]:
    return {
        "date": inventory.date.isoformat(),
        "records": inventory.record_count,
        "records_exact": inventory.is_count_exact,
        "payload_bytes": inventory.payload_bytes,
        "stored_bytes": inventory.stored_bytes,
        "objects": inventory.object_count,
        "legacy_chunks": inventory.legacy_chunk_count,
        "coverage": inventory.coverage,
        "findings": [finding.to_json() for finding in inventory.findings],
    }


def _print_dates(dates: list[DateInventory]) -> None:
    def format_sums(label: str, group: list[DateInventory], coverage: str) -> list[str]:
        record_count = f"{sum(item.record_count for item in group):,}"
        if any(item.legacy_chunk_count for item in group):
            record_count += "+"
        elif not all(item.is_count_exact for item in group):
            record_count = f"~{record_count}"
        return [
            label,
            record_count,
            format_bytes(sum(item.payload_bytes for item in group)),
            format_bytes(sum(item.stored_bytes for item in group)),
            f"{sum(item.object_count for item in group):,}",
            coverage,
        ]

    rows = [format_sums(str(inventory.date), [inventory], inventory.coverage) for inventory in dates]
    headings = ["Date", "Records", "Payload", "Stored", "Objects", "Coverage"]
    print_table(headings, [*rows, format_sums("Total", dates, "")], right=headings[1:-1])
