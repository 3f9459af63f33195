"""A `SchemaReport` as text, JSON and files."""

import click

from kinesis_vcr.cli.render.output import escape_control_characters, print_json, print_table
from kinesis_vcr.cli.schema_options import ReportOutputs
from kinesis_vcr.model.timestamps import format_time
lazy from kinesis_vcr.analysis.schemas.result import SchemaReport, SchemaTable, SchemaUsage
lazy from kinesis_vcr.runtime.logs import get_logger


def emit_report(report: SchemaReport, outputs: ReportOutputs, total_label: str) -> None:
    """Print `report`, write its files, and log why its gate failed."""
    log = get_logger()
    try:
        if outputs.as_json:
            print_json(_serialize_report(report))
        else:
            _print_report(report, total_label)
    finally:  # the files are written even if stdout is closed
        if outputs.positions_path:
            report.write_positions(outputs.positions_path)
            log.info(escape_control_characters(f"Results saved to {outputs.positions_path}"))
        if outputs.chart_path:
            report.write_chart(outputs.chart_path)
            log.info(escape_control_characters(f"Chart saved to {outputs.chart_path}"))
    for message in report.gate_failures or ():
        log.error(escape_control_characters(message))


def _serialize_report(report: SchemaReport) -> dict[str, object]:
    document = _serialize_table(report.values)
    if report.keys:
        document["keys"] = _serialize_table(report.keys)
    document |= report.coverage.to_json() | {"caveats": report.caveats}
    if report.unused is not None:
        document["unused"] = report.unused
    return document


def _serialize_table(table: SchemaTable) -> dict[str, object]:
    return {
        "total": table.total_count,
        "no_schema": table.no_schema_count,
        "unframed": table.unframed_count,
        "capped": table.unlisted_count > 0,
        "unlisted": table.unlisted_count,
        "schemas": [_serialize_schema(schema, table.framed_count) for schema in table.schemas],
    }


def _serialize_schema(schema: SchemaUsage, framed_count: int) -> dict[str, object]:
    names = [{"subject": entry.subject, "version": entry.version} for entry in schema.versions or ()]
    return {
        "format": schema.format,
        "id": schema.id,
        "records": schema.record_count,
        "share": schema.record_count / framed_count,
        "first_seen": _format_optional_time(schema.first_seen_ms),
        "last_seen": _format_optional_time(schema.last_seen_ms),
        "example_keys": schema.example_keys,
        "names": None if schema.versions is None else names,
    }


def _print_report(report: SchemaReport, total_label: str) -> None:
    tables = [("Schema ID", "ID", report.values)]
    if report.keys:
        tables.append(("Key schema ID", "Key ID", report.keys))
    lines = [f"{total_label}: {report.values.total_count}", f"With no schema: {report.values.no_schema_count}"]
    for label, _, table in tables:
        lines += [f"{label} {schema.id} => {table.format_share(schema.record_count)}" for schema in table.schemas]
    click.echo("\n".join(lines))
    for _, id_heading, table in tables:
        if table.schemas:
            click.echo()
            _print_schemas(table.schemas, id_heading)
    if report.caveats:
        click.echo("\n" + "\n".join(map(escape_control_characters, report.caveats)))


def _print_schemas(schemas: list[SchemaUsage], id_heading: str) -> None:
    headings = [id_heading, "Format", "Name", "Records", "First seen", "Last seen", "Example keys"]
    rows = [
        [
            schema.id,
            schema.format,
            schema.display_name,
            f"{schema.record_count:,}",
            _format_optional_time(schema.first_seen_ms) or "-",
            _format_optional_time(schema.last_seen_ms) or "-",
            ", ".join(schema.example_keys),
        ]
        for schema in schemas
    ]
    if not any(schema.display_name for schema in schemas):
        name_index = headings.index("Name")
        for row in (headings, *rows):
            del row[name_index]
    print_table(headings, rows, right={"Records"})


def _format_optional_time(time_ms: int | None) -> str | None:
    return None if time_ms is None else format_time(time_ms)
