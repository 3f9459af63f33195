"""Resource limits of this process."""

import resource
from contextlib import suppress


def raise_open_file_limit() -> None:
    """Raise the soft limit on file descriptors, often 1,024, to the hard limit."""
    with suppress(ValueError):  # some systems refuse their own hard limit
        _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
