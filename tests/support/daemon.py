"""Run `kinesis-vcr record` with the real daemon and short timings.

with start_recorder(stream, f"s3://{bucket}") as recorder:  # killed on exit if it still runs
    recorder.wait_until_recording(shards=2)
    recorder.wait_for(lambda: len(read_archived_records(stream, f"s3://{bucket}")) == 10)
    assert recorder.stop().returncode == 0
"""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.error import HTTPError
from urllib.request import ProxyHandler, build_opener

import javaproperties
import psutil

from kinesis_vcr.archive.archive import Archive
from kinesis_vcr.archive.reader import read_records
from kinesis_vcr.archive.selection import select
from kinesis_vcr.model.batch import get_payloads
from kinesis_vcr.model.window import ALL_TIME
from kinesis_vcr.record.kcl.properties import QUICK_PROPERTIES_PATH
from tests.support.commands import CommandProcess


class RecorderProcess(CommandProcess):
    def __init__(self, stream, archive, *flags, properties=None, buffer_time=500, env=None, cwd=None):
        """`properties` override the quick ones. A different `workerId` in them simulates another host."""
        self._properties_directory = TemporaryDirectory()
        properties_path = Path(self._properties_directory.name, "overrides.properties")
        overrides = {name: str(value) for name, value in (properties or {}).items()}
        properties_path.write_text(QUICK_PROPERTIES_PATH.read_text() + javaproperties.dumps(overrides))
        arguments = ["--source-stream", stream, "--archive", archive, "--buffer-time", buffer_time]
        super().__init__("kinesis-vcr", "record", *arguments, "--properties", properties_path, *flags, env=env, cwd=cwd)

    def __exit__(self, *exception):
        super().__exit__(*exception)
        self._properties_directory.cleanup()

    def list_events(self, prefix=""):
        """Return the log entries so far whose `event` starts with `prefix`."""
        entries = [json.loads(line) for line in self.stderr.split("\n")[:-1] if line.startswith("{")]
        return [entry for entry in entries if entry["event"].startswith(prefix)]

    def wait_until_recording(self, shards=1):
        self.wait_for(lambda: len({entry["shard"] for entry in self.list_events("recording")}) >= shards)

    def fetch_path(self, path):
        """Return the status and the body of a GET request to the server of --metrics-listen."""
        (event,) = self.wait_for(lambda: self.list_events("serving"))
        try:
            with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{event['port']}{path}") as response:
                return response.status, response.read().decode()
        except HTTPError as error:
            return error.code, error.read().decode()

    def sum_metric(self, name):
        """Return the sum of the metric `kinesis_vcr_<name>` over all shards."""
        lines = self.fetch_path("/metrics")[1].splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(f"kinesis_vcr_{name}"))

    def list_descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def get_jvm(self):
        (jvm,) = psutil.Process(self.process.pid).children()
        return jvm

    def list_relays(self):
        return [child for child in self.get_jvm().children() if child.cmdline()[-1:] == ["kinesis-vcr-relay"]]


start_recorder = RecorderProcess


def read_archived_records(stream, location):
    """Return (shard ID, partition key, payload) for each record stored so far, in the reader's order."""
    archive = Archive(str(location), stream)
    if not archive.store.list_prefixes(archive.layout.root):
        return []
    return [
        (batch.shard_id, key, payload)
        for batch in read_records(select(archive, ALL_TIME))
        for key, payload in zip(
            batch.rows["partition_key"].to_pylist(), get_payloads(batch.rows).to_pylist(), strict=True
        )
    ]
