"""The daemon's properties: the files that the package ships, and a user's overrides."""

import codecs
import difflib
import re
from pathlib import Path

import javaproperties

from kinesis_vcr.record.kcl.property_names import MANAGED_PROPERTIES, OVERRIDABLE_PROPERTIES
from kinesis_vcr.runtime.errors import UsageError

_PACKAGE_DIRECTORY = Path(__file__).parents[2]
# The directory is inside the package when installed from a wheel, and at the top of a checkout.
PROPERTIES_DIRECTORY = _PACKAGE_DIRECTORY / "properties"
if not PROPERTIES_DIRECTORY.is_dir():
    PROPERTIES_DIRECTORY = _PACKAGE_DIRECTORY.parents[1] / "properties"
QUICK_PROPERTIES_PATH = PROPERTIES_DIRECTORY / "quick.properties"

_MAX_FILE_BYTES = 1024 * 1024


def read_default_properties() -> dict[str, str]:
    return javaproperties.loads((PROPERTIES_DIRECTORY / "recorder.properties").read_text())


def read_overrides(path: Path) -> dict[str, str]:
    """Read the file `path`. Raise UsageError for what the daemon would ignore: an unknown name or a malformed value."""
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_FILE_BYTES + 1)
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}. Check --properties.") from error
    if len(content) > _MAX_FILE_BYTES:
        raise UsageError(f"{path} is over 1 MiB, the limit for a properties file. Check --properties.")
    encoding = "utf-16" if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig"
    try:
        entries = javaproperties.loads(content.decode(encoding, errors="replace"))
    except ValueError as error:
        raise UsageError(f"{path}: {error}. Write a backslash as \\\\.") from error
    overrides = {name: value.rstrip() for name, value in entries.items()}  # the daemon misreads trailing whitespace
    for name, value in overrides.items():
        if problem := _find_problem(name, value):
            raise UsageError(f"{path}: {problem}")
    return overrides


def _find_problem(name: str, value: str) -> str | None:
    if name in MANAGED_PROPERTIES:
        return f"`record` sets {name} itself. {MANAGED_PROPERTIES[name]}"
    if name not in OVERRIDABLE_PROPERTIES:
        known_names = {known.lower(): known for known in [*OVERRIDABLE_PROPERTIES, *MANAGED_PROPERTIES]}
        matches = difflib.get_close_matches(name[:100].lower(), known_names, n=1)
        advice = f"Did you mean {known_names[matches[0]]}?" if matches else "Remove it."
        return f"the daemon has no property {name[:100]!r}, and would ignore it. {advice}"
    value_format = OVERRIDABLE_PROPERTIES[name]
    if not re.fullmatch(value_format.pattern, value, re.IGNORECASE):
        return f"{name} must be {value_format.description}, not {value[:100]!r}."
    return None
