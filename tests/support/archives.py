"""Archives written through the real writer, with no daemon.

builder = ArchiveBuilder(tmp_path)  # or "s3://bucket/prefix"
shard = builder.open_shard(0, of=1)  # A shard that is never opened is a gap.
shard.write([("key", b"payload", T0 + 5), ("key", [b"parts of", b"an aggregate"], T0 + 6)])
shard.writer.write_watermark(T0 + 60_000)
run("cat", "2026-03-01", *builder.flags)
"""

import base64
import hashlib
from datetime import UTC, datetime
from pathlib import Path

from kinesis_vcr.archive.archive import Archive, EmptyArchiveError
from kinesis_vcr.archive.format.shard_metadata import ShardStart
from kinesis_vcr.archive.reader import read_records
from kinesis_vcr.archive.selection import select
from kinesis_vcr.archive.writer import LINK_BUILDERS, ShardWriter
from kinesis_vcr.kinesis.shards import make_even_shards
from kinesis_vcr.model import batch as batches
from kinesis_vcr.model.batch import get_arrival_times_ms
from kinesis_vcr.model.timestamps import to_ms
from kinesis_vcr.model.window import ALL_TIME
from kinesis_vcr.payloads.rows import build_rows

JAVA_ARCHIVE = Path(__file__).parents[1] / "fixtures/java-archive"
T0 = to_ms(datetime(2026, 3, 1, 12, tzinfo=UTC))


def hash_partition_key(partition_key):
    return int.from_bytes(hashlib.md5(partition_key.encode()).digest())


def make_shard_id(number):
    return f"shardId-{number:012}"


def make_sequence_number(shard_number, count):
    """Return a sequence number of 56 digits. Each shard has its own range."""
    return str(49 * 10**54 + shard_number * 10**44 + count * 10**24 + count * 7919**5 % 10**24)


class ArchiveBuilder:
    def __init__(self, location, stream="orders", began_at=T0 - 60_000):
        self.archive = Archive(str(location), stream)
        self.flags = ["--archive", str(location), "--source-stream", stream]
        self.began_at = began_at
        self.created_at_ms = began_at
        self.now = began_at  # the writers' clock; it follows the latest arrival

    def open_shard(
        self,
        number=0,
        *,
        of=1,
        hash_range=None,
        parents=(),
        checkpoint=None,
        count=0,
        places_by_key=True,
        buffer_time_ms=None,
    ):
        """Open shard `number` of `of` equal shards, or one with `hash_range`. Its next record is number `count + 1`.

        With `buffer_time_ms` the shard counts as being recorded until its final watermark.
        """
        even = None if hash_range else make_even_shards(max(of, number + 1))[number]
        first, last = hash_range or (even.hash_start, even.hash_end)
        start = ShardStart(
            stream_arn=f"arn:aws:kinesis:us-east-1:123456789012:stream/{self.archive.layout.stream}",
            stream_created_at_ms=self.created_at_ms,
            starting_hash_key=str(first),
            ending_hash_key=str(last),
            parents=tuple(map(make_shard_id, parents)),
            starting_sequence_number=make_sequence_number(number, 0),
            routes_by_partition_key=places_by_key,
            began_at_ms=self.began_at,
        )
        writer = ShardWriter.open(
            self.archive, make_shard_id(number), start, checkpoint, lambda: self.now, buffer_time_ms=buffer_time_ms
        )
        return ShardBuilder(self, number, writer, count)

    def read(self, window=ALL_TIME, **filters):
        """Return (shard ID, key, payload) for each record, in the reader's order."""
        try:
            selection = select(self.archive, window, **filters)
        except EmptyArchiveError:
            return []
        return [
            (batch.shard_id, key, payload)
            for batch in read_records(selection)
            for key, payload in zip(
                batch.rows["partition_key"].to_pylist(), batches.get_payloads(batch.rows).to_pylist(), strict=True
            )
        ]


class ShardBuilder:
    def __init__(self, builder, number, writer, count):
        self.builder, self.number, self.writer, self.count = builder, number, writer, count

    def build_rows(self, records):
        """Convert (key, payload, arrival ms). A list of payloads, or of (key, payload), is one KPL aggregate."""
        columns = []
        for key, payload, arrival in records:
            self.count += 1
            number = make_sequence_number(self.number, self.count)
            for sub, part in enumerate(payload if isinstance(payload, list) else [payload]):
                part_key, data = part if isinstance(part, tuple) else (key, part)
                columns.append((number, sub, part_key, arrival, base64.b64encode(data)))
        return build_rows(*zip(*columns, strict=True))

    def write(self, records, link_format="base64"):
        return self.write_rows(self.build_rows(records), link_format)

    def write_rows(self, rows, link_format="base64"):
        """Store one chunk, or with "parquet" one segment, and return the position after it."""
        self.builder.now = max(self.builder.now, int(get_arrival_times_ms(rows).max()))
        chunk = LINK_BUILDERS[link_format]()
        chunk.append(rows)
        self.writer.store(chunk)
        return self.writer.position


def list_chunk_files(stream_directory):
    return sorted(stream_directory.glob("????-??-??/*"))


def list_index_files(stream_directory):
    return sorted(stream_directory.glob("index/*/*/*"))


def get_payloads(records):
    """Return the payloads in the result of `ArchiveBuilder.read`."""
    return [payload for _, _, payload in records]
