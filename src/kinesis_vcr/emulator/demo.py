"""Run the commands that a user would type against a local AWS, and check their results."""

import shlex
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from kinesis_vcr.emulator.aws import LocalAws
from kinesis_vcr.emulator.sample_data import HOT_KEY, INCIDENT_ORDER_ID, SampleRecord, generate_traffic
from kinesis_vcr.model.timestamps import format_time, get_now_ms
from kinesis_vcr.runtime.errors import VcrError

SOURCE_STREAM, TARGET_STREAM, REPAIR_STREAM, BUCKET = "orders", "orders-staging", "orders-repair", "my-archive"
SETTINGS = {"VCR_SOURCE_STREAM_NAME": SOURCE_STREAM, "VCR_TARGET_STREAM_NAME": TARGET_STREAM, "VCR_BUCKET_NAME": BUCKET}

_COMMAND = [sys.executable, "-P", "-m", "kinesis_vcr"]
_TIMEOUT_SECONDS = 180
_SPLIT_SECOND = 3


class Demo:
    def __init__(self, aws: LocalAws, print_heading: Callable[[str], None], print_line: Callable[[str], None]) -> None:
        self._print_heading, self._print_line = print_heading, print_line
        self._kinesis, self._s3 = aws.create_client("kinesis"), aws.create_client("s3")
        self._environment = aws.build_child_environment() | SETTINGS

    def run(self, record_flags: Sequence[str], report_path: Path) -> None:
        """`record_flags` choose the recorder's engine. The hotspots report is written to `report_path`."""
        self._s3.create_bucket(Bucket=BUCKET)
        for name, shard_count in ((SOURCE_STREAM, 3), (TARGET_STREAM, 2), (REPAIR_STREAM, 1)):
            self._kinesis.create_stream(StreamName=name, ShardCount=shard_count)

        self._print_heading(f"Record {SOURCE_STREAM}, and split a shard meanwhile")
        with self._run_recorder("--buffer-time", "1000", *record_flags) as recorder:
            self._wait_until(recorder, "start", lambda: self._s3.list_objects_v2(Bucket=BUCKET)["KeyCount"])
            start_ms = get_now_ms() // 1000 * 1000
            records = self._put_traffic()
            window = [format_time(start_ms), format_time(get_now_ms() // 1000 * 1000 + 1000)]
            self._wait_until(recorder, "store every record", lambda: self._count_archived(window) >= len(records))

        self._print_heading("Prove the archive complete, and compare it with the stream")
        self._run_command("verify", *window, "--read-data", "--against-stream")

        self._print_heading(f"Estimate, then replay into {TARGET_STREAM}")
        self._run_command("estimate", *window)
        self._run_command("play", *window)
        self._check_stream(TARGET_STREAM, records)

        self._print_heading(f"Order {INCIDENT_ORDER_ID} was charged twice: find its records, and replay only those")
        incident_filter = ["--where", f"payload.order.id = {INCIDENT_ORDER_ID}"]
        self._run_command("cat", *window, *incident_filter, "--decode")
        self._run_command("play", *window, *incident_filter, "--target-stream", REPAIR_STREAM)
        self._check_stream(REPAIR_STREAM, [record for record in records if b": %d," % INCIDENT_ORDER_ID in record.data])

        self._print_heading("Count the schemas in use")
        self._run_command("schemas", *window)
        self._print_heading(f"Find the hot key, {HOT_KEY}")
        self._run_command("hotspots", *window, "--limit", "3", "--out", str(report_path))

    def _put_traffic(self) -> list[SampleRecord]:
        """Put the sample traffic in real time, and return its user records."""
        user_records: list[SampleRecord] = []
        for second, traffic in enumerate(generate_traffic()):
            time.sleep(1 - time.time() % 1)
            if second == _SPLIT_SECOND:
                self._split_first_shard()
            entries = [{"PartitionKey": key, "Data": data} for key, data in traffic.kinesis_records]
            self._kinesis.put_records(StreamName=SOURCE_STREAM, Records=entries)
            user_records += traffic.user_records
        self._print_line(
            f"Put {len(user_records):,} records into {SOURCE_STREAM}, with KPL aggregates of mixed keys and a "
            "malformed aggregate among them."
        )
        return user_records

    def _split_first_shard(self) -> None:
        shard = self._kinesis.list_shards(StreamName=SOURCE_STREAM)["Shards"][0]
        midpoint = str(int(shard["HashKeyRange"]["EndingHashKey"]) // 2)
        self._kinesis.split_shard(StreamName=SOURCE_STREAM, ShardToSplit=shard["ShardId"], NewStartingHashKey=midpoint)

    def _check_stream(self, stream_name: str, expected_records: list[SampleRecord]) -> None:
        expected = _group_by_key(expected_records)
        if _group_by_key(self._read_stream(stream_name)) != expected:
            raise VcrError(f"The records in {stream_name} differ from those put into {SOURCE_STREAM}. This is a bug.")
        self._print_line(
            f"Read {stream_name} back: all {len(expected_records):,} records are there, and each key is in order."
        )

    def _read_stream(self, stream_name: str) -> Iterator[SampleRecord]:
        """Read with boto3 alone, so that the check is independent of the code that it checks."""
        for shard in self._kinesis.list_shards(StreamName=stream_name)["Shards"]:
            start = {"StreamName": stream_name, "ShardId": shard["ShardId"], "ShardIteratorType": "TRIM_HORIZON"}
            iterator = self._kinesis.get_shard_iterator(**start)["ShardIterator"]
            # The local Kinesis returns a shard of this size in one page.
            for record in self._kinesis.get_records(ShardIterator=iterator)["Records"]:
                yield SampleRecord(record["PartitionKey"], record["Data"])

    @contextmanager
    def _run_recorder(self, *flags: str) -> Iterator[subprocess.Popen[bytes]]:
        self._print_command("record", *flags)
        with subprocess.Popen([*_COMMAND, "record", *flags], env=self._environment) as recorder:
            try:
                yield recorder
            finally:
                recorder.terminate()
        _check_exit_status(recorder.returncode, "record")

    def _wait_until(self, recorder: subprocess.Popen[bytes], step: str, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while not condition():
            if recorder.poll() is not None or time.monotonic() > deadline:
                raise VcrError(f"The recorder did not {step}. Its log is above.")
            time.sleep(0.5)

    def _count_archived(self, window: list[str]) -> int:
        output = subprocess.run([*_COMMAND, "cat", *window], env=self._environment, capture_output=True).stdout
        return output.count(b"\n")

    def _run_command(self, *arguments: str) -> None:
        self._print_command(*arguments)
        _check_exit_status(subprocess.run([*_COMMAND, *arguments], env=self._environment).returncode, arguments[0])

    def _print_command(self, *arguments: str) -> None:
        self._print_line(f"$ kinesis-vcr {shlex.join(arguments)}")


def _group_by_key(records: Iterable[SampleRecord]) -> dict[str, list[bytes]]:
    payloads_by_key: dict[str, list[bytes]] = {}
    for key, data in records:
        payloads_by_key.setdefault(key, []).append(data)
    return payloads_by_key


def _check_exit_status(exit_status: int, command: str) -> None:
    if exit_status:
        raise VcrError(f"`kinesis-vcr {command}` exited with status {exit_status}. Its error message is above.")
