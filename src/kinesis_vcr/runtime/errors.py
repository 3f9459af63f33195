"""Failures that a user can act on. Anything else is a bug and keeps its traceback."""


class VcrError(Exception):
    """An expected failure. The message names the cause and the next step."""

    exit_status = 1


class UsageError(VcrError):
    """The arguments are invalid."""

    exit_status = 2
