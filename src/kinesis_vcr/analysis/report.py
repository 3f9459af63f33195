"""Reports as one HTML file that needs no network."""

import os
from pathlib import Path
from typing import Any

lazy import jinja2

from kinesis_vcr.model.timestamps import format_time
from kinesis_vcr.runtime.errors import UsageError, VcrError
from kinesis_vcr.runtime.formatting import format_bytes, format_count


def check_writable(path: Path) -> None:
    """Raise UsageError if `path` cannot be written, so that a command fails before it does its work."""
    if path.is_dir():
        raise UsageError(f"{path} is a directory. Name a file, such as {path / 'report.html'}.")
    if not path.parent.is_dir():
        raise UsageError(f"Cannot write {path}: the directory {path.parent} does not exist. Create it first.")
    if not os.access(path if path.exists() else path.parent, os.W_OK):
        raise UsageError(f"Cannot write {path}: permission denied. Name another file.")


def render_page(package: str, template: str, **values: Any) -> str:
    """Render `template` from the `templates` directory of `package`, with every value escaped."""
    loaders = [jinja2.PackageLoader(name) for name in (package, "kinesis_vcr.analysis")]
    environment = jinja2.Environment(
        loader=jinja2.ChoiceLoader(loaders),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    environment.filters |= {"time": format_time, "bytes": format_bytes, "count": "{:,}".format, "plural": format_count}
    return environment.get_template(template).render(values)


def write_page(path: Path, page: str) -> None:
    try:
        path.write_text(page)
    except OSError as error:
        raise VcrError(f"Cannot write {path}: {error.strerror}.") from error
