"""Send the KCL daemon's messages to `kinesis-vcr processor`, one at a time.

with ScriptedDaemon("--source-stream", stream, "--archive", directory) as daemon:
    daemon.initialize()
    daemon.checkpoint_errors = ["ThrottlingException"]  # the next replies
    assert daemon.send_records([make_record(1, b"hi")]) == []  # the checkpoints that it requested
    assert daemon.send("shutdownRequested") == [make_checkpoint(1), make_checkpoint(1)]
    assert daemon.close().returncode == 0
"""

import base64
import json
import os
import subprocess
from contextlib import suppress
from tempfile import TemporaryFile

from kinesis_vcr.model.timestamps import get_now_ms
from tests.support.archives import make_sequence_number, make_shard_id
from tests.support.commands import CommandResult, find_executable


class NoStatusError(Exception):
    """The processor exited without reporting success."""


def make_record(number, payload, *, key="key", sub=0, arrival=None):
    return {
        "data": base64.b64encode(payload).decode(),
        "partitionKey": key,
        "sequenceNumber": make_sequence_number(0, number),
        "approximateArrivalTimestamp": arrival or get_now_ms(),
        "subSequenceNumber": sub,
        "action": "record",
    }


def make_checkpoint(number, sub=0):
    return make_sequence_number(0, number), sub


def encode_message(action, **fields):
    return json.dumps({"action": action, **fields}, ensure_ascii=False, separators=(",", ":")).encode() + b"\n"


class ScriptedDaemon:
    def __init__(self, *flags, env=None, command=None):
        self.checkpoint_errors = []
        self.checkpoints = []  # every request, as (sequence number, sub-sequence number)
        self.on_checkpoint = lambda checkpoint: None
        self._stderr = TemporaryFile()  # noqa: SIM115 (closed on exit)
        self.child = subprocess.Popen(
            [*(command or [find_executable("kinesis-vcr"), "processor"]), *map(str, flags)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._stderr,
            env=os.environ | (env or {}),
        )

    def __enter__(self):
        return self

    def __exit__(self, failure, *_):
        if failure:
            print(self.stderr)
        with suppress(BrokenPipeError), self._stderr, self.child:
            self.child.kill()

    @property
    def stderr(self):
        return os.pread(self._stderr.fileno(), 1 << 20, 0).decode()

    def initialize(self, after=("TRIM_HORIZON", 0), shard=0):
        self.send("initialize", shardId=make_shard_id(shard), sequenceNumber=after[0], subSequenceNumber=after[1])

    def send_records(self, records=(), behind=0):
        return self.send("processRecords", records=list(records), millisBehindLatest=behind)

    def send(self, action, **fields):
        self.write(encode_message(action, **fields))
        return self.wait_for_status(action)

    def write(self, line):
        with suppress(BrokenPipeError):
            self.child.stdin.write(line)
            self.child.stdin.flush()

    def wait_for_status(self, action):
        """Answer checkpoints until the status arrives, and return them."""
        previous_count = len(self.checkpoints)
        for line in filter(bytes.strip, self.child.stdout):
            reply = json.loads(line)
            if reply["action"] == "status":
                assert reply == {"action": "status", "responseFor": action}
                return self.checkpoints[previous_count:]
            checkpoint = {name: reply[name] for name in ("sequenceNumber", "subSequenceNumber")}
            self.checkpoints.append(tuple(checkpoint.values()))
            self.on_checkpoint(self.checkpoints[-1])
            error = self.checkpoint_errors.pop(0) if self.checkpoint_errors else None
            self.write(encode_message("checkpoint", **checkpoint, error=error))
        raise NoStatusError

    def close(self):
        with suppress(BrokenPipeError):
            self.child.stdin.close()
        result = CommandResult(self.child.wait(60), self.child.stdout.read().decode(), self.stderr)
        assert "Traceback" not in result.stderr
        return result
