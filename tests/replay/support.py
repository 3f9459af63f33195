"""Archives to replay, and helpers to inspect what the target received."""

import shlex
from collections import defaultdict
from random import Random

import pytest

from kinesis_vcr.kinesis.kpl import unpack_aggregate
from kinesis_vcr.kinesis.shards import HASH_SPACE
from kinesis_vcr.replay.coordinator import ReplayStoppedError, replay
from kinesis_vcr.replay.options import ReplayOptions
from kinesis_vcr.replay.plan import plan_replay
from tests.support.archives import T0, ArchiveBuilder, hash_partition_key

DAY = "2026-03-01"


def generate_records(count, keys, *, size=12, seed=0, first=0, interval_ms=1):
    """Return (key, payload, arrival ms) tuples with distinct payloads. `keys` is a list to draw from, or a count."""
    random = Random(seed)
    keys = [f"key-{number}" for number in range(keys)] if isinstance(keys, int) else keys
    numbers = range(first, first + count)
    return [(random.choice(keys), (b"%d." % n).ljust(size, b"x"), T0 + n * interval_ms) for n in numbers]


def build_archive(location, records, shards=1, per_chunk=1000):
    """Archive `records` as a stream of `shards` equal shards would have distributed them."""
    builder = ArchiveBuilder(location)
    records_by_shard = defaultdict(list)
    for record in records:
        records_by_shard[hash_partition_key(record[0]) * shards // HASH_SPACE].append(record)
    for number in range(shards):
        shard = builder.open_shard(number, of=shards)
        for offset in range(0, len(records_by_shard[number]), per_chunk):
            shard.write(records_by_shard[number][offset : offset + per_chunk])
    return builder


def plan_day(builder, target="target", state=None, **options):
    return plan_replay(builder.archive, DAY, target=target, options=ReplayOptions(**options), state=state)


def play_day(builder, state=None, workers=None, **options):
    return replay(plan_day(builder, state=state, **options), workers=workers)


def play_until_denied(fake_aws, builder, state, request_count, workers=None, **options):
    """Replay until the target denies the request after the first `request_count`, and return the outcome."""
    fake_aws.fail_next("PutRecords", "AccessDeniedException", after=request_count)
    with pytest.raises(ReplayStoppedError, match="AccessDenied") as stopped:
        play_day(builder, state, workers, **options)
    return stopped.value.outcome


def build_command(builder, *arguments, verb="play"):
    return ["kinesis-vcr", verb, DAY, *builder.flags, "--target-stream", "target", *arguments]


def parse_resume_command(result):
    return shlex.split(result.stderr.strip().splitlines()[-1])


def list_received(fake_aws, stream="target"):
    """Return (key, payload) in the order of acceptance, with aggregates unpacked."""
    return [
        (part[0], part[1])
        for record in fake_aws.list_stored_records(stream)
        for part in unpack_aggregate(record.data) or [(record.key, record.data)]
    ]


def group_by_key(records):
    payloads_by_key = defaultdict(list)
    for key, payload, *_ in records:
        payloads_by_key[key].append(payload)
    return dict(payloads_by_key)


def remove_repeats(records):
    """Keep the first copy of each record."""
    return list(dict.fromkeys(records))
