"""`kinesis-vcr put`."""

import click

from kinesis_vcr.cli import options
from kinesis_vcr.cli.render.output import log_warning
from kinesis_vcr.cli.replay_options import SendOptions, send_options
from kinesis_vcr.cli.run_replay import run_replay
from kinesis_vcr.cli.selection_options import registry_options
from kinesis_vcr.cli.signals import exit_on_signals
from kinesis_vcr.runtime.aws import Aws
lazy from kinesis_vcr.payloads.registries import Registries
lazy from kinesis_vcr.replay.put import plan_put
lazy from kinesis_vcr.runtime.logs import get_logger
lazy from kinesis_vcr.runtime.workers import Workers
lazy from kinesis_vcr.sources.files import open_files


@click.command()
@options.use_reader_allocator
@click.argument("locations", nargs=-1, required=True, metavar="FILE...")
@click.option(
    "--format",
    "input_format",
    type=click.Choice(["records", "json", "lines"], case_sensitive=False),
    default="records",
    show_default=True,
    help="records: the lines of cat, a Lambda event or failure object, or the output of get-records. "
    "json: JSON values, each sent byte for byte. lines: a record per line.",
)
@click.option("--key-field", metavar="PATH", help="Take each partition key from this payload field, such as order.id.")
@send_options
@registry_options
@click.option(
    "--workers", "worker_count", type=click.IntRange(1, 1024), metavar="N", help="Send from N processes at once."
)
@options.group_options("aws", Aws, *options.aws_options, *options.s3_options)
@options.json_option
@options.add_log_options
def put(
    locations: tuple[str, ...],
    input_format: str,
    key_field: str | None,
    send: SendOptions,
    registries: Registries,
    worker_count: int | None,
    aws: Aws,
    as_json: bool,
) -> int:
    """Send the records in files to the target stream.

    FILE is a file, a directory, an S3 object or prefix, or - for stdin, and may be compressed. All input is read and
    checked before the first record is sent. Order, pacing and --state are those of play.

    \b
    Examples:
      kinesis-vcr put fixed.jsonl --target-stream orders
      kinesis-vcr put s3://my-firehose/2014/05/01/ --format json --key-field order.id --state may.json
      echo hello | kinesis-vcr put - --format lines
    """
    target = send.build_target(aws)
    if "-" in locations:
        get_logger().info("reading stdin to its end")
    with (
        exit_on_signals(),  # unwinding deletes the temporary file
        open_files(locations, input_format=input_format, key_field=key_field, registries=registries, aws=aws) as files,
    ):
        plan = plan_put(files, target=target, options=send.replay_options, state=send.state, aws=aws)
        for warning in plan.warnings:
            log_warning(warning)
        return run_replay(plan, Workers(worker_count), as_json=as_json)
