"""A local AWS that generates its streams' records as they are read, so that no producer competes for the CPU.

A stream named `SIZE-PER_SECOND-BACKLOG`, such as `1000-1000-0`, gets records of SIZE bytes at that rate in each shard,
and starts with BACKLOG seconds of them. With a fourth number, each record is a KPL aggregate of user records of
that size. With the suffix `-json`, records are JSON documents that compress like real ones, not random bytes.
"""

import json
from random import Random

from kinesis_vcr.emulator.fan_out import FanOutKinesisService
from kinesis_vcr.emulator.kinesis import read_clock_ms, register_action
from kinesis_vcr.emulator.process import EndpointProcess
from kinesis_vcr.emulator.streams import StoredRecord
from kinesis_vcr.kinesis import kpl


class SyntheticAws(EndpointProcess):
    def __init__(self):
        super().__init__("benchmarks.record_source")

    def count_gigabytes_read(self):
        return int(self.create_client("kinesis").list_tags_for_stream(StreamName="any")["Tags"][0]["Value"]) / 1e9


class SyntheticRecords:
    """A read-only replacement for a shard's list of records, whose length grows with time."""

    def __init__(self, payloads, per_second, start_ms):
        self._payloads, self._per_second, self._start_ms = payloads, per_second, start_ms

    def __len__(self):
        return (read_clock_ms() - self._start_ms) * self._per_second // 1000

    def __getitem__(self, index):
        arrival_ms = self._start_ms + index * 1000 // self._per_second
        return StoredRecord(
            f"user-{index * 7919 % 100_000}", self._payloads[index % len(self._payloads)], arrival_ms, arrival_ms
        )


def build_payload(random, size, user_record_size=None):
    if user_record_size is None:
        return random.randbytes(size)
    keys = [f"user-{random.randrange(100_000)}" for _ in range(size // user_record_size)]
    return kpl.pack_aggregate(kpl.UserRecord(key, random.randbytes(user_record_size)) for key in keys)


def build_json_payload(random, size):
    """Return an order of about `size` bytes."""
    items = [
        {"sku": f"SKU-{random.randrange(5000):05}", "quantity": random.randint(1, 5), "cents": random.randrange(10**5)}
        for _ in range(size // 55 - 1)
    ]
    return json.dumps({"order_id": random.randbytes(16).hex(), "status": "paid", "items": items}).encode()


class SyntheticKinesis(FanOutKinesisService):
    bytes_read = 0

    def poll(self, stream, shard, offset, limit):
        page = super().poll(stream, shard, offset, limit)
        self.bytes_read += sum(len(record.data) for record in page.reply["Records"])
        return page

    @register_action
    def list_tags_for_stream(self, request):
        return {"Tags": [{"Key": "bytes_read", "Value": str(self.bytes_read)}], "HasMoreTags": False}

    def create_stream(self, request):
        reply = super().create_stream(request)
        stream = self.streams[request["StreamName"]]
        size, per_second, backlog, *user_record_size = map(int, stream.name.removesuffix("-json").split("-"))
        if stream.name.endswith("-json"):
            payloads = [build_json_payload(Random(seed), size) for seed in range(10_000)]
        else:
            payloads = [build_payload(Random(seed), size, *user_record_size) for seed in range(64)]
        stream.created_at_ms -= backlog * 1000
        for shard in stream.open_shards:
            shard.records = SyntheticRecords(payloads, per_second, stream.created_at_ms)
        return reply


if __name__ == "__main__":
    from kinesis_vcr.emulator import server

    server.main(SyntheticKinesis)
