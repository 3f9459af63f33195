"""The baseline: a recorder's processor as kclpy's sample suggests it, which decodes and re-encodes every payload.

python -m benchmarks.record_stock s3://BUCKET|DIRECTORY
"""

import base64
import os
import sys
import time
from pathlib import Path

import boto3
from amazon_kclpy import kcl
from amazon_kclpy.v3.processor import RecordProcessorBase

BUFFER_BYTES, BUFFER_SECONDS = 104_857_600, 60


class StockProcessor(RecordProcessorBase):
    def __init__(self, location):
        self._location, self._s3 = location, boto3.client("s3")
        self._payloads, self._size, self._start_seconds = [], 0, time.monotonic()

    def initialize(self, message):
        self._shard_id = message.shard_id

    def process_records(self, message):
        for record in message.records:
            payload = record.binary_data
            self._payloads.append(payload)
            self._size += len(payload)
            self._last_position = record.sequence_number, record.sub_sequence_number
        if self._size >= BUFFER_BYTES or time.monotonic() - self._start_seconds >= BUFFER_SECONDS:
            self.shutdown_requested(message)

    def shutdown_requested(self, message):
        if self._payloads:
            self._store_chunk(b"".join(base64.b64encode(payload) + b"\n" for payload in self._payloads))
            message.checkpointer.checkpoint(*self._last_position)
        self._payloads, self._size, self._start_seconds = [], 0, time.monotonic()

    def shard_ended(self, message):
        self.shutdown_requested(message)
        message.checkpointer.checkpoint()

    def lease_lost(self, message):
        self._payloads = []

    def _store_chunk(self, content):
        name = f"{self._shard_id}-{self._last_position[0]}"
        if self._location.startswith("s3://"):
            self._s3.put_object(Bucket=self._location.removeprefix("s3://"), Key=name, Body=content)
            return
        with Path(self._location, name).open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())


if __name__ == "__main__":
    kcl.KCLProcess(StockProcessor(sys.argv[1])).run()
