"""An AWS endpoint on loopback, served by a child process that exits with its parent."""

import os
import socket
import subprocess
import sys
import threading
from typing import Any, Self

lazy import botocore.config
lazy import botocore.session

from kinesis_vcr.runtime.errors import VcrError

REGION = "us-east-1"


def build_environment(endpoint: str) -> dict[str, str]:
    """Return the variables that point AWS clients at `endpoint`, with dummy credentials."""
    return {
        "AWS_ACCESS_KEY_ID": "local",
        "AWS_SECRET_ACCESS_KEY": "local",
        "AWS_REGION": REGION,
        "AWS_DEFAULT_REGION": REGION,
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_EC2_METADATA_DISABLED": "true",
    }


class EndpointProcess:
    """Runs a module, which calls `attach_to_parent` and serves the socket that it gets."""

    def __init__(self, module: str, *arguments: str) -> None:
        self._command = [sys.executable, "-P", "-m", module, *arguments]

    def __enter__(self) -> Self:
        with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            self.endpoint = f"http://127.0.0.1:{listener.getsockname()[1]}"
            self.environment = build_environment(self.endpoint)
            self._child = subprocess.Popen(
                [*self._command, str(listener.fileno())],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                pass_fds=[listener.fileno()],
                env=self.build_child_environment() | {"PYTHONPATH": os.pathsep.join(sys.path)},
                # A new session does not receive the terminal's SIGINT: a recorder needs AWS until it has stopped.
                start_new_session=True,
            )
        assert self._child.stdout is not None
        if not self._child.stdout.readline():
            self.__exit__()
            raise VcrError("The local AWS did not start. See the error output above.")
        return self

    def __exit__(self, *exception: object) -> None:
        with self._child:
            self._child.kill()

    @property
    def pid(self) -> int:
        return self._child.pid

    def build_child_environment(self) -> dict[str, str]:
        """Return this process's environment with every setting that could reach a real account replaced."""
        kept = {name: value for name, value in os.environ.items() if not name.startswith(("AWS_", "VCR_"))}
        no_files = {"AWS_CONFIG_FILE": os.devnull, "AWS_SHARED_CREDENTIALS_FILE": os.devnull}
        return kept | no_files | self.environment

    def create_client(self, service: str, region: str = REGION) -> Any:
        """Return a boto3 client for this endpoint, whatever the environment says. It does not retry."""
        session = botocore.session.Session(session_vars={"profile": (None, None, None, None)})
        session.set_config_variable("config_file", os.devnull)
        session.set_credentials(self.environment["AWS_ACCESS_KEY_ID"], self.environment["AWS_SECRET_ACCESS_KEY"])
        config = botocore.config.Config(retries={"total_max_attempts": 1}, proxies={}, defaults_mode="legacy")
        return session.create_client(service, region_name=region, endpoint_url=self.endpoint, config=config)


def attach_to_parent() -> socket.socket:
    """In the child: report that it is ready, arrange to exit with the parent, and return the listening socket."""

    def wait_for_parent_exit() -> None:
        os.read(sys.stdin.fileno(), 1)  # returns when the parent exits and the pipe closes
        os._exit(0)

    threading.Thread(target=wait_for_parent_exit, daemon=True).start()
    print("ready", flush=True)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # nobody reads the pipe from here on
    return socket.socket(fileno=int(sys.argv[-1]))
