"""Compare output with the documents in expected/, which release 2.0.0 produced.

An object may gain keys. A removed key, a changed value or a changed array length is a failure. In an expected
document, "<string>", "<number>" and "<array>" match any value of that JSON type; they stand for paths, durations and
prose. Do not regenerate a document to make a test pass: users' scripts depend on each key in it.
"""

import json
from pathlib import Path

import pytest

FIXTURES = Path(__file__).parents[1] / "fixtures"
ARCHIVE = FIXTURES / "golden-archive"
ARCHIVE_FLAGS = ["--archive", ARCHIVE, "--source-stream", "orders"]
FULL_WINDOW = ["2026-03-01T12:00", "2026-03-01T12:02"]
FIRST_MINUTE = ["2026-03-01T12:00", "2026-03-01T12:01"]

_EXPECTED_DIRECTORY = Path(__file__).parent / "expected"
_PLACEHOLDER_TYPES = {"<string>": (str,), "<number>": (int, float), "<array>": (list,)}


def load_expected(name):
    return json.loads((_EXPECTED_DIRECTORY / f"{name}.json").read_text())


def load_first_minute_records():
    """Return the 200 lines that `cat` prints for FIRST_MINUTE, parsed."""
    return [json.loads(line) for line in (_EXPECTED_DIRECTORY / "cat.jsonl").read_text().splitlines()]


def list_differences(expected, actual, path="$"):
    if isinstance(expected, dict) and isinstance(actual, dict):
        differences = [f"{path}.{key} is missing" for key in expected if key not in actual]
        for key in expected.keys() & actual.keys():
            differences += list_differences(expected[key], actual[key], f"{path}.{key}")
        return differences
    if isinstance(expected, list) and isinstance(actual, list):
        if len(expected) != len(actual):
            return [f"{path}: expected {len(expected)} items, got {len(actual)}: {actual!r:.500}"]
        differences = []
        for index, item in enumerate(expected):
            differences += list_differences(item, actual[index], f"{path}[{index}]")
        return differences
    return [] if _matches_value(expected, actual) else [f"{path}: expected {expected!r:.500}, got {actual!r:.500}"]


def _matches_value(expected, actual):
    if isinstance(expected, str) and expected in _PLACEHOLDER_TYPES:
        return type(actual) in _PLACEHOLDER_TYPES[expected]
    if isinstance(expected, float):
        return type(actual) in (int, float) and actual == pytest.approx(expected)
    return type(actual) is type(expected) and actual == expected


def assert_subset(expected, actual):
    if differences := list_differences(expected, actual):
        pytest.fail("\n".join(differences))


def assert_golden(name, actual):
    assert_subset(load_expected(name), actual)
