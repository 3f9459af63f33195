import base64
import json
import random
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kinesis_vcr.analysis.schemas import position_export
from kinesis_vcr.analysis.schemas.counter import CounterOptions, SchemaCounter
from kinesis_vcr.analysis.schemas.header_groups import HeaderGroups
from kinesis_vcr.analysis.schemas.result import SchemaTable
from kinesis_vcr.analysis.schemas.timeline import MAX_INTERVALS
from kinesis_vcr.model.batch import Batch
from kinesis_vcr.payloads.rows import build_rows
from kinesis_vcr.payloads.schema_headers import get_schema_header, normalize_header
from tests.support.schema_payloads import NO_SCHEMA, frame_global_id, frame_glue, frame_guid, frame_number

PAYLOADS = [
    *map(frame_number, (1, 2, 2**31)),
    frame_global_id(1),
    frame_guid(),
    frame_glue(),
    frame_glue(compression=5),
]
RECORDS = st.tuples(
    st.sampled_from(PAYLOADS + NO_SCHEMA[:2]),
    st.sampled_from([None, *"abcde"]),
    st.integers(0, 10**4) | st.integers(0, 10**12),
)
BATCHES = st.lists(st.lists(RECORDS, min_size=1, max_size=12), min_size=1, max_size=6)


def group_records(records, first_sequence=0):
    """`records` is a list of (payload, key, time in ms)."""
    payloads, keys, times_ms = zip(*records, strict=True)
    sequences = [str(first_sequence + index) for index in range(len(records))]
    return HeaderGroups(build_rows(sequences, [0] * len(keys), keys, times_ms, list(map(base64.b64encode, payloads))))


def count_batches(batches, **options):
    counter = SchemaCounter(CounterOptions(**options))
    for batch in batches:
        counter.add_groups(group_records(batch))
    return counter


def summarize_counter(counter):
    return {
        header: (entry.record_count, entry.first_seen_ms, entry.last_seen_ms, entry.example_keys.items)
        for header, entry in counter.statistics.items()
    }


@settings(max_examples=60)
@given(BATCHES)
def test_counter_agrees_with_a_naive_count(batches):
    counter = count_batches(batches, with_timeline=True)

    records_by_header = {}
    for batch in batches:
        for payload, key, time_ms in batch:
            header = get_schema_header(payload)
            records_by_header.setdefault(header and normalize_header(header), []).append((key, time_ms))
    assert counter.no_header_count == len(records_by_header.pop(None, []))
    assert counter.statistics.keys() == records_by_header.keys()
    assert len(counter.timeline.intervals) <= MAX_INTERVALS
    for header, (*figures, example_keys) in summarize_counter(counter).items():
        keys, times_ms = zip(*records_by_header[header], strict=True)
        assert figures == [len(times_ms), min(times_ms), max(times_ms)]
        assert set(example_keys) <= set(keys)
        assert len(example_keys) == min(len(set(keys) - {None}), 3)
        assert counter.timeline.counts[header] == Counter(ms // counter.timeline.interval_ms for ms in times_ms)


@settings(max_examples=60)
@given(BATCHES, st.randoms(use_true_random=False), st.sampled_from([1, 2, 100]))
def test_merging_any_split_gives_the_same_result(batches, rng, max_id_count):
    expected = count_batches(batches, with_timeline=True, max_id_count=max_id_count)

    shuffled, split_index = rng.sample(batches, len(batches)), rng.randint(0, len(batches))
    merged = SchemaCounter(expected.options)
    for part in shuffled[:split_index], shuffled[split_index:]:
        merged.merge(count_batches(part, with_timeline=True, max_id_count=max_id_count))

    assert (merged.statistics.keys(), merged.header_sizes) == (expected.statistics.keys(), expected.header_sizes)
    if not expected.unlisted_count:
        assert summarize_counter(merged) == summarize_counter(expected)
        assert merged.timeline.counts == expected.timeline.counts


def test_cap_keeps_real_and_watched_schemas_among_random_bytes():
    rng = random.Random(1)
    noise = [[(rng.choice([b"\0", b"\1"]) + rng.randbytes(20), "key", 0) for _ in range(100)] for _ in range(5)]
    payloads = [frame_number(100_041), frame_glue(), *[frame_guid()] * 5, frame_number(2**32 - 1)]
    watched_headers = frozenset([frame_number(2**32 - 1, b"")])

    counter = count_batches(
        [*noise, [(payload, "key", 0) for payload in payloads], *noise],
        max_id_count=10,
        watched_headers=watched_headers,
    )

    record_counts = {header: entry.record_count for header, entry in counter.statistics.items()}
    assert record_counts.items() >= Counter(map(get_schema_header, payloads)).items()
    assert len(record_counts) == 10


@pytest.mark.parametrize(
    ("record_count", "framed_count", "expected"),
    [(62, 81, "77%"), (1, 8, "13%"), (5, 200, "3%"), (1, 200, "1%"), (1, 201, "<1%"), (3, 3, "100%")],
)
def test_shares_are_whole_percentages_rounded_half_up(record_count, framed_count, expected):
    assert SchemaTable([], framed_count + 9, 9, 0, 0, frozenset()).format_share(record_count) == expected


def test_spilled_positions_keep_their_order(tmp_path, monkeypatch):
    monkeypatch.setattr(position_export, "_RUN_BYTES", 5000)
    monkeypatch.setattr(position_export, "_BLOCK_BYTES", 1000)
    rng, export, expected = random.Random(2), position_export.PositionExport(), {}
    for first_sequence in range(0, 600, 20):
        numbers = [rng.randint(1, 12) for _ in range(20)]
        groups = group_records([(frame_number(number), "key", 0) for number in numbers], first_sequence)
        export.add_fragments(position_export.encode_kinesis_positions(Batch("shard", groups.rows), groups))
        for sequence, number in enumerate(numbers, first_sequence):
            expected.setdefault(number, []).append(str(sequence))

    export.write_json(tmp_path / "positions.json")

    document = json.loads((tmp_path / "positions.json").read_text())
    actual = [(int(key), [entry["sequence_number"] for entry in entries]) for key, entries in document.items()]
    assert actual == sorted(expected.items())
