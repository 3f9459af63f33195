"""Every command's flags and environment variables, as --help lists them."""

import re

import pytest

from tests.golden.comparison import load_expected
from tests.support.commands import run

EXPECTED_OPTIONS = load_expected("options")


def parse_options(help_text):
    """Return each flag's environment variable, or None if it has none."""
    options = {}
    for entry in re.split(r"\n  (?=-)", help_text)[1:]:
        declaration = re.split(r"  |\n", entry)[0]
        variable = re.search(r"VCR_[A-Z_]+", entry.partition("\n\n")[0])
        for flag in re.findall(r"(?<![\w-])--?[a-z][a-z-]*", declaration):
            options[flag] = variable[0] if variable else None
    return options


@pytest.mark.parametrize("command", EXPECTED_OPTIONS)
def test_flags_and_environment_variables(command):
    actual = parse_options(run(*command.split(), "--help").stdout)
    expected = EXPECTED_OPTIONS[command]

    assert expected.keys() - actual.keys() == set()
    assert {flag: variable for flag, variable in expected.items() if variable}.items() <= actual.items()
