"""`schema-registry-statistics`: the schemas of a Kafka topic, with the flags of the Go tool of that name."""

import os
from typing import Any

import click
lazy from setproctitle import setproctitle

from kinesis_vcr.cli import options, schema_options
from kinesis_vcr.cli.entry_point import EXIT_PROBLEM_FOUND, run_command
from kinesis_vcr.cli.go_flags import GoCommand, create_go_boolean_option
from kinesis_vcr.cli.signals import stop_on_signals
from kinesis_vcr.model.timestamps import get_now_ms
from kinesis_vcr.runtime.aws import Aws
from kinesis_vcr.runtime.extras import require_extra
from kinesis_vcr.sources.kafka.settings import (
    DEFAULT_BOOTSTRAP,
    DEFAULT_GROUP,
    MECHANISMS,
    KafkaSettings,
    parse_property,
    read_properties,
)
lazy from kinesis_vcr.analysis.schemas.count import count_schemas
lazy from kinesis_vcr.cli.render.schemas import emit_report
lazy from kinesis_vcr.model.window import ALL_TIME, Window, parse_instant, parse_window
lazy from kinesis_vcr.runtime.logs import configure_logs, get_logger, show_progress
lazy from kinesis_vcr.runtime.workers import Workers
lazy from kinesis_vcr.sources.kafka.topic import open_topic

_COMMAND_NAME = "schema-registry-statistics"


def _build_settings(
    user: str | None,
    password: str | None,
    mechanism: str | None,
    cert: str | None,
    client_cert: str | None,
    client_key: str | None,
    config: str | None,
    assignments: tuple[str, ...],
    profile: str | None,
    region: str | None,
    **fields: Any,
) -> KafkaSettings:
    require_extra("kafka", "Reading Kafka needs confluent-kafka")
    if password or assignments:
        # Replace the command line that `ps` shows, since it may hold a secret.
        setproctitle(f"{_COMMAND_NAME} --topic {click.get_current_context().params['topic']!a}")
    properties = read_properties(os.path.expanduser(config)) if config else {}  # noqa: PTH111
    properties.update(parse_property(assignment, "A value of -X") for assignment in assignments)
    # Scripts for the Go tool pass an empty string for a flag that is not set.
    ca_path, certificate_path, key_path = (
        os.path.expanduser(path) if path else None  # noqa: PTH111 (Path.expanduser raises for an unknown user)
        for path in (cert, client_cert, client_key)
    )
    return KafkaSettings(
        user=user or None,
        password=password or None,
        mechanism=_normalize_mechanism(mechanism) if mechanism else None,
        ca_certificate=ca_path,
        client_certificate=certificate_path,
        client_key=key_path,
        client_key_password=os.environ.get("VCR_KAFKA_KEY_PASSWORD") or None,
        properties=properties,
        aws=Aws(profile, region),
        **fields,
    )


def _normalize_mechanism(text: str) -> str:
    """Return the mechanism that `text` names, ignoring case and punctuation, or else `text`."""

    def strip_punctuation(name: str) -> str:
        return "".join(filter(str.isalnum, name.upper()))

    return next((name for name in MECHANISMS if strip_punctuation(name) == strip_punctuation(text)), text)


def _build_window(start: str | None, end: str | None) -> Window | None:
    if start is not None and end is not None:
        return parse_window(start, end)
    if start is not None:
        return Window(parse_instant(start, now_ms=get_now_ms()), ALL_TIME.end_ms)
    return None if end is None else Window(ALL_TIME.start_ms, parse_instant(end, now_ms=get_now_ms()))


_connection_options = options.group_options(
    "settings",
    _build_settings,
    click.option("--bootstrap", metavar="HOSTS", help=f"Brokers, comma-separated.  [default: {DEFAULT_BOOTSTRAP}]"),
    click.option("--group", default=DEFAULT_GROUP, show_default=True, metavar="NAME", help="Stores the offsets."),
    click.option("--user", metavar="NAME", help="Log in with SASL."),
    click.option("--password", envvar="VCR_KAFKA_PASSWORD", show_envvar=True, help="The user's password."),
    click.option("--mechanism", metavar="NAME", help=f"One of {', '.join(MECHANISMS)}.  [default: PLAIN]"),
    create_go_boolean_option("--tls", help="Connect with TLS."),
    click.option("--cert", metavar="FILE", help="The CA certificate, if the system does not trust it."),
    click.option("--client-cert", metavar="FILE", help="The client's certificate, for mutual TLS."),
    click.option("--client-key", metavar="FILE", help="Its key. If it is encrypted, set VCR_KAFKA_KEY_PASSWORD."),
    click.option("--config", metavar="FILE", help="Read librdkafka properties, one NAME=VALUE per line."),
    click.option("-X", "assignments", multiple=True, metavar="NAME=VALUE", help="Set a librdkafka property."),
    click.option("--profile", metavar="NAME", help="AWS profile, for AWS_MSK_IAM and --glue."),
    click.option("--region", metavar="NAME", help="AWS region, for AWS_MSK_IAM and --glue."),
)
_window_options = options.group_options(
    "window",
    _build_window,
    click.option("--from", "start", metavar="TIME", help="Only messages from this time on, such as 2h or 2026-03-01."),
    click.option("--to", "end", metavar="TIME", help="Only messages before this time. Implies --stop-at-end."),
)


@click.command(cls=GoCommand, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.option("--topic", required=True, metavar="NAME", help="The topic to read.")
@_connection_options
@click.option("--version", metavar="VERSION", expose_value=False, help="Kafka's version. Ignored: it is negotiated.")
@create_go_boolean_option("--oldest", default=True, help="Where the group has no offset, start at the oldest message.")
@_window_options
@click.option("--limit", type=click.IntRange(0), default=0, metavar="N", help="Stop after N messages; 0 for no limit.")
@create_go_boolean_option("--stop-at-end", help="Stop at the topic's end.")
@click.option(
    "--workers",
    type=click.IntRange(1, 1024),
    metavar="N",
    help="Read the partitions in N processes.  [default: by the backlog and the cores]",
)
@create_go_boolean_option("--store", help="Write JSON from each ID to its messages' offsets.")
@schema_options.path_option
@create_go_boolean_option("--by-partition", help="Store the offsets of each partition separately.")
@create_go_boolean_option("--chart", help="Write an HTML page with the pie and the shares over time.")
@schema_options.out_option
@schema_options.registry_option
@create_go_boolean_option("--glue", help="Name the schemas from the AWS Glue Schema Registry.")
@schema_options.fail_if_seen_option
@options.json_option
@create_go_boolean_option("--verbose", help="Log debug messages too.")
@create_go_boolean_option("--quiet", help="Log only warnings and errors, and show no progress.")
def schema_registry_statistics(
    topic: str,
    settings: KafkaSettings,
    oldest: bool,
    window: Window | None,
    limit: int,
    stop_at_end: bool,
    workers: int | None,
    verbose: bool,
    quiet: bool,
    **report_options: Any,
) -> int:
    """Show which schemas a Kafka topic's messages were written with.

    It consumes until Ctrl-C, --limit or --stop-at-end. Then it commits what it counted, so the next run with the same
    group sees only newer messages. With --from or --to, it neither uses nor commits the group's offsets.

    \b
    Examples:
      schema-registry-statistics --bootstrap kafka1:9092 --topic payments --store --path results.json
      schema-registry-statistics --topic payments --group audit-7 --stop-at-end --fail-if-seen 41
      schema-registry-statistics --topic payments --from 7d --to now --user alice --mechanism SCRAM-SHA-512 --tls
    """
    configure_logs(verbose=verbose, quiet=quiet)
    count_options, outputs = schema_options.parse_schema_options(settings.aws, **report_options)
    with (
        open_topic(
            settings, topic.strip(), window=window, oldest=oldest, limit=limit, stop_at_end=stop_at_end
        ) as source,
        stop_on_signals() as stop_request,
    ):
        source.stop = stop_request.event
        get_logger().info(f"Starting to consume from {source.name}. Use SIGINT (Ctrl-C) to stop.")
        with show_progress("consuming", source.expected_message_count, "messages") as advance:
            report = count_schemas(source, count_options, workers=Workers(workers), on_progress=advance)
        emit_report(report, outputs, "Total messages consumed")
        source.commit_offsets()  # last, so that messages are read again if their result is lost
    return EXIT_PROBLEM_FOUND if report.gate_failures else 0


def main() -> None:
    run_command(schema_registry_statistics, _COMMAND_NAME)
