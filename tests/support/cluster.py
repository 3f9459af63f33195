"""A real Dask cluster on loopback: a scheduler and two worker processes.

with Cluster() as cluster:  # the workers get this process's environment, or `env`
    run("kinesis-vcr", "verify", "--scheduler", cluster.address, ...)
    cluster.workers[0].kill()
"""

import json
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.support.commands import start


class Cluster:
    def __init__(self, env=None):
        self._env = env

    def __enter__(self):
        with ExitStack() as stack:
            directory = stack.enter_context(TemporaryDirectory())
            scheduler_file = Path(directory, "scheduler.json")
            on_loopback = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]

            def launch(*arguments):
                return stack.enter_context(start("dask", *arguments, *on_loopback, env=self._env, cwd=directory))

            scheduler = launch("scheduler", "--port", 0, "--scheduler-file", scheduler_file)
            scheduler.wait_for(lambda: scheduler_file.exists() and scheduler_file.read_text().endswith("}"))
            self.address = json.loads(scheduler_file.read_text())["address"]
            self.workers = [launch("worker", self.address, "--nthreads", 1, "--no-nanny") for _ in range(2)]
            for worker in self.workers:
                worker.wait_for(lambda worker=worker: "Registered to" in worker.stderr)
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception):
        self._stack.__exit__(*exception)
