"""Choose a worker ID that no live worker shares and that survives a restart, so the daemon finds its leases again."""

import errno
import fcntl
import hashlib
import itertools
import socket
import sys
import tempfile
from contextlib import ExitStack
from pathlib import Path

_MACHINE_ID_PATH = Path("/etc/machine-id")


def reserve_worker_id(table_name: str, resources: ExitStack) -> str:
    """Return the host name with the lowest number that is free for `table_name`, reserved until `resources` closes."""
    host = socket.gethostname()
    if _MACHINE_ID_PATH.exists():
        host += f"-{_hash_text(_MACHINE_ID_PATH.read_text())[:6]}"  # hosts with a default name all share it
    lock_prefix = f"kinesis-vcr-{_hash_text(table_name)}"
    number = next(number for number in itertools.count(1) if _try_lock(f"{lock_prefix}-{number}", resources))
    return f"{host}-{number}"


def _try_lock(name: str, resources: ExitStack) -> bool:
    """Take a host-wide lock, which the kernel releases however the process ends."""
    try:
        if sys.platform == "linux":
            # Unlike a lock file, an abstract socket is visible to services that each have a private /tmp.
            resources.enter_context(socket.socket(socket.AF_UNIX)).bind(f"\0{name}")
        else:
            lock_path = Path(tempfile.gettempdir(), name)
            fcntl.flock(resources.enter_context(lock_path.open("a")), fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        if error.errno not in {errno.EADDRINUSE, errno.EWOULDBLOCK}:
            raise
        return False
    return True


def _hash_text(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:24]
