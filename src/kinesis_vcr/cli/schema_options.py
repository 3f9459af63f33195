"""The options that `schemas` and `schema-registry-statistics` share."""

import os
from dataclasses import dataclass
from pathlib import Path

import click

from kinesis_vcr.runtime.aws import Aws
from kinesis_vcr.runtime.errors import UsageError
lazy from kinesis_vcr.analysis.report import check_writable
lazy from kinesis_vcr.analysis.schemas.report_builder import SchemaOptions
lazy from kinesis_vcr.payloads.registries import Registries

_PATH = click.Path(path_type=Path, readable=False)

path_option = click.option(
    "--path", type=_PATH, metavar="FILE", default="/tmp/results.json", show_default=True, help="Where --store writes."
)
out_option = click.option(
    "--out", type=_PATH, metavar="FILE", default="pie.html", show_default=True, help="Where --chart writes."
)
registry_option = click.option(
    "--registry",
    metavar="URL",
    help="Name the schemas from this Confluent or Apicurio registry. VCR_REGISTRY_AUTH takes USER:PASSWORD.",
)
fail_if_seen_option = click.option(
    "--fail-if-seen",
    multiple=True,
    metavar="ID",
    help="Exit 3 unless this schema is proved to be unused. May be repeated. 41=GUID gives two IDs of one schema.",
)


@dataclass(frozen=True)
class ReportOutputs:
    as_json: bool
    positions_path: Path | None
    chart_path: Path | None


def parse_schema_options(
    aws: Aws,
    *,
    store: bool,
    path: Path,
    chart: bool,
    out: Path,
    registry: str | None,
    glue: bool,
    fail_if_seen: tuple[str, ...],
    as_json: bool,
    by_partition: bool = False,
) -> tuple[SchemaOptions, ReportOutputs]:
    """Validate the options before anything is read. `aws` is the identity for --glue."""
    positions_path = _resolve_output_path(path, "path", is_enabled=store or by_partition)
    chart_path = _resolve_output_path(out, "out", is_enabled=chart)
    if positions_path and chart_path and positions_path.resolve() == chart_path.resolve():
        raise UsageError("--path and --out name the same file. Give each its own.")
    options = SchemaOptions(
        fail_if_seen=fail_if_seen,
        registries=Registries(registry or None, os.environ.get("VCR_REGISTRY_AUTH"), aws if glue else None),
        with_positions=positions_path is not None,
        by_partition=by_partition,
        with_chart=chart_path is not None,
    )
    return options, ReportOutputs(as_json, positions_path, chart_path)


def _resolve_output_path(path: Path, parameter_name: str, *, is_enabled: bool) -> Path | None:
    """Return None if the output is not requested. Giving its path requests it too."""
    source = click.get_current_context().get_parameter_source(parameter_name)
    if not is_enabled and source is click.core.ParameterSource.DEFAULT:
        return None
    path = Path(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises for an unknown user)
    check_writable(path)
    return path
