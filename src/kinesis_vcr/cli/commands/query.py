"""`kinesis-vcr query`."""

import sys
from contextlib import suppress

import click

from kinesis_vcr.cli import options
from kinesis_vcr.cli.render.output import print_table
from kinesis_vcr.cli.selection_options import SelectionOptions, selection_options
lazy from kinesis_vcr.search.query import Query, QueryResult


@click.command(epilog=options.WINDOW_HELP)
@options.use_reader_allocator
@click.argument("sql")
@click.option("--json", "as_json", is_flag=True, help="Print a JSON object for each row.")
@selection_options
@options.add_log_options
def query(sql: str, as_json: bool, selection: SelectionOptions) -> int:
    """Run a SELECT statement over the table `records`, which has each record of the window once.

    The columns are shard_id, sequence_number, sub_sequence_number, partition_key, arrival_time, payload_size, schema_id
    and payload, whose fields are written as payload.order.total. The dialect is DuckDB's. If records are missing,
    damaged or cannot be decoded, it prints the result for the rest and exits 3.

    \b
    Examples:
      kinesis-vcr query 'select payload.type, count(*) from records group by 1' 2h
      kinesis-vcr query 'select payload.order.id from records group by 1 having count(*) > 1' yesterday \\
          --where "payload.type = 'charged'"
    """
    statement = Query(sql)
    with selection.open_scan() as scan, statement.run(scan) as result:
        if as_json:
            with suppress(BrokenPipeError), open(sys.stdout.fileno(), "wb", closefd=False) as stdout:
                stdout.writelines(result.iter_json_lines())
        else:
            _print_tables(result)
    return selection.get_exit_status(scan)


def _print_tables(result: QueryResult) -> None:
    """Print a table for each batch of rows, so that a long result needs no more memory than a short one."""
    numeric_columns = result.list_numeric_columns()
    pages = result.iter_text_rows()
    print_table(result.column_names, next(pages, []), right=numeric_columns)
    for rows in pages:
        click.echo()
        print_table(result.column_names, rows, right=numeric_columns)
