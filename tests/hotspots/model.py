"""Traffic for the tests, and the plain way to work out what `hotspots` should say about it."""

from collections import Counter, defaultdict
from itertools import count, islice
from random import Random

from kinesis_vcr.kinesis.shards import HASH_SPACE
from tests.support.archives import T0, ArchiveBuilder, hash_partition_key, make_shard_id
from tests.support.commands import run

DAY = "2026-03-01"
MIB = 2**20


def find_shard_index(key, shards):
    return hash_partition_key(key) * shards // HASH_SPACE


def find_keys_on_shard(shard, of, number, prefix="key"):
    return list(islice((key for n in count() if find_shard_index(key := f"{prefix}-{n}", of) == shard), number))


def make_second(keys, second, size=10, start=T0):
    """One record for each entry of `keys`, spread over one second."""
    return [(key, b"x" * size, start + second * 1000 + n * 1000 // len(keys)) for n, key in enumerate(keys)]


def make_background_traffic(seconds, per_second, keys=200, seed=0, start=T0):
    random = Random(seed)
    return [
        (f"user-{random.randrange(keys)}", b"x" * random.randrange(200), start + random.randrange(seconds * 1000))
        for _ in range(seconds * per_second)
    ]


def sort_by_arrival(records):
    return sorted(records, key=lambda record: record[2])


def record_stream(location, records, shards=1, per_chunk=700, **options):
    """Archive (key, payload, arrival) records in the order given, each on the shard that its key hashes to."""
    recording = ArchiveBuilder(location)
    for number in range(shards):
        own = [record for record in records if shards == 1 or find_shard_index(record[0], shards) == number]
        shard = recording.open_shard(number, of=shards, **options)
        for start in range(0, len(own), per_chunk):
            shard.write(own[start : start + per_chunk])
    return recording


def run_hotspots(recording, *flags, **options):
    return run("kinesis-vcr", "hotspots", DAY, *recording.flags, *flags, **options)


def get_record_size(key, payload):
    return len(payload) + len((key or "").encode())


def sum_by_second(records):
    seconds = defaultdict(lambda: [0, 0])
    for key, payload, arrival in records:
        seconds[arrival // 1000][0] += 1
        seconds[arrival // 1000][1] += get_record_size(key, payload)
    return seconds


def find_peaks(records):
    """The most records and bytes in a second."""
    loads = sum_by_second(records).values()
    return max((load[0] for load in loads), default=0), max((load[1] for load in loads), default=0)


def compute_utilization(records):
    most_records, most_bytes = find_peaks(records)
    return max(most_records / 1000, most_bytes / MIB)


def find_top_keys(records, measure, limit):
    counts, sizes = Counter(), Counter()
    for key, payload, _ in records:
        counts[key] += 1
        sizes[key] += get_record_size(key, payload)
    rows = [{"key": key, "records": counts[key], "bytes": sizes[key]} for key in counts if key]
    return sorted(rows, key=lambda row: (-row[measure], row["key"]))[:limit]


def compute_expected_shards(records, shards, limit=10):
    expected = {}
    for number in range(shards):
        own = [record for record in records if shards == 1 or find_shard_index(record[0], shards) == number]
        hot = {second for second, (many, size) in sum_by_second(own).items() if many >= 900 or size >= 0.9 * MIB}
        while_hot = [record for record in own if record[2] // 1000 in hot]
        if own:
            expected[make_shard_id(number)] = {
                "records": len(own),
                "bytes": sum(get_record_size(key, payload) for key, payload, _ in own),
                "peak_records_per_second": find_peaks(own)[0],
                "peak_bytes_per_second": find_peaks(own)[1],
                "hot_seconds": len(hot),
                "keys_by_records": find_top_keys(own, "records", limit),
                "keys_by_bytes": find_top_keys(own, "bytes", limit),
                "hot_keys_by_records": find_top_keys(while_hot, "records", limit),
                "hot_keys_by_bytes": find_top_keys(while_hot, "bytes", limit),
            }
    return expected


def assert_matches(document, records, shards, limit=10):
    expected = compute_expected_shards(records, shards, limit)
    found = {shard["shard_id"]: shard for shard in document["shards"]}
    assert found.keys() == expected.keys()
    assert {name: {field: found[name][field] for field in fields} for name, fields in expected.items()} == expected
