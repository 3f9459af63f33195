"""Compaction and erasure delete objects. On random histories they are killed at every step, and run concurrently.

REWRITE_CASES=N runs N times as many seeds.
"""

import os
from contextlib import suppress
from itertools import count
from random import Random

import pytest

from kinesis_vcr.analysis.verification import verify
from kinesis_vcr.archive import rewrite_plan
from kinesis_vcr.archive.compaction import compact
from kinesis_vcr.archive.format import segment
from kinesis_vcr.archive.format.keys import parse_chunk_key, parse_index_key
from kinesis_vcr.archive.reader import read_records
from kinesis_vcr.archive.selection import select
from kinesis_vcr.model.window import ALL_TIME, Window
from kinesis_vcr.search.erase import erase
from kinesis_vcr.sources.filters import RecordFilter
from tests.archive.simulation import (
    KEYS,
    MIDNIGHT_MS,
    History,
    Killed,
    kill_at_mutation,
    list_stored_values,
    open_archive,
    read_all,
    record_history,
    run_interleaved,
    to_records,
)

CASE_FACTOR = int(os.environ.get("REWRITE_CASES", "1"))


def list_seeds(case_count):
    return range(case_count * CASE_FACTOR)


@pytest.fixture(autouse=True)
def _small_segments(monkeypatch):
    monkeypatch.setattr(rewrite_plan, "TARGET_RECORD_COUNT", 40)
    monkeypatch.setattr(segment, "_MAX_ROW_GROUP_ROWS", 7)


def exclude_keys(records, keys):
    return [record for record in records if record[3] not in keys]


def assert_intact(objects, expected_records):
    archive = open_archive(objects)
    assert read_all(archive) == expected_records
    verification = verify(select(archive, ALL_TIME), read_data=True)
    assert (verification.problems, verification.records) == ((), len(expected_records))


def assert_erased(objects, history, keys):
    erased_payloads = {record[5] for record in history.list_records() if record[3] in keys}
    assert not list_stored_values(objects) & {*keys, *erased_payloads}
    assert_intact(objects, exclude_keys(history.list_records(), keys))


def assert_compacted(objects):
    assert not any(map(parse_chunk_key, objects))
    before = set(objects)
    assert compact(open_archive(objects)).segments_written == 0
    assert set(objects) == before


@pytest.mark.parametrize("seed", list_seeds(2))
def test_compaction_that_is_killed_at_any_step_loses_nothing_and_the_next_run_finishes(seed):
    history, original = record_history(seed)

    for mutation_index in count():
        objects = dict(original)
        with suppress(Killed):
            compact(open_archive(objects, kill_at_mutation(mutation_index)))
            break
        assert read_all(open_archive(objects)) == history.list_records()
        assert compact(open_archive(objects)).findings == ()
        assert not any(map(parse_chunk_key, objects))
        assert read_all(open_archive(objects)) == history.list_records()

    assert mutation_index > 3
    assert_intact(objects, history.list_records())
    assert_compacted(objects)


@pytest.mark.parametrize("seed", list_seeds(1))
def test_erasure_that_is_killed_at_any_step_loses_nothing_else_and_the_next_run_finishes(seed):
    history, original = record_history(seed + 100)
    record_filter = RecordFilter(keys=KEYS[0])
    if seed % 2:
        compact(open_archive(original), Window(0, MIDNIGHT_MS), keep_chunks=seed % 4 == 1)

    for mutation_index in count():
        objects = dict(original)
        with suppress(Killed):
            erase(open_archive(objects, kill_at_mutation(mutation_index)), record_filter)
            break
        assert exclude_keys(read_all(open_archive(objects)), KEYS[:1]) == exclude_keys(history.list_records(), KEYS[:1])
        assert erase(open_archive(objects), record_filter).obstacles == ()
        assert_erased(objects, history, KEYS[:1])

    assert mutation_index > 3
    assert_erased(objects, history, KEYS[:1])


@pytest.mark.parametrize("seed", list_seeds(8))
def test_concurrent_compactions_show_readers_every_record_once_while_a_recorder_repeats_ranges(seed):
    history, objects = History(seed, record_count=20), {}
    history.record(objects, 12)
    window = Window(MIDNIGHT_MS - 50, MIDNIGHT_MS + 50)

    def read_repeatedly(before_operation):
        for read_window in (ALL_TIME, window, ALL_TIME):
            stored_counts = list(history.stored_counts)
            records = read_all(open_archive(objects, before_operation), read_window)
            for number, stored_count in enumerate(stored_counts):
                actual, stored, everything = (
                    [r for r in source if int(r[0][-1]) == number and read_window.contains(r[4], r[4])]
                    for source in (records, history.list_records(stored_count), history.list_records())
                )
                assert actual == everything[: len(actual)]
                assert len(actual) >= len(stored)

    processes = {
        "recorder": lambda hook: history.record(objects, 20, hook),
        "reader": read_repeatedly,
        "compaction": lambda hook: compact(open_archive(objects, hook)),
        "compaction of a window": lambda hook: compact(open_archive(objects, hook), window),
        "killed compaction": lambda hook: compact(open_archive(objects, hook), keep_chunks=seed % 2 == 0),
    }
    results = run_interleaved(processes, seed, {"killed compaction": 0.01})

    assert results["compaction"].findings == ()
    assert_intact(objects, history.list_records())
    compact(open_archive(objects))
    assert_intact(objects, history.list_records())
    assert_compacted(objects)


@pytest.mark.parametrize("seed", list_seeds(8))
def test_concurrent_erasures_and_compactions_remove_exactly_the_erased_records(seed):
    history, objects = record_history(seed)
    erased_keys, other_records = KEYS[:2], exclude_keys(history.list_records(), KEYS[:2])

    def erase_key(key, before_operation):
        result = erase(open_archive(objects, before_operation), RecordFilter(keys=key))
        assert key not in {record[3] for record in read_all(open_archive(objects, before_operation))}
        return result

    def read_repeatedly(before_operation):
        for _ in range(3):
            assert exclude_keys(read_all(open_archive(objects, before_operation)), erased_keys) == other_records

    processes = {
        "reader": read_repeatedly,
        "first erasure": lambda hook: erase_key(KEYS[0], hook),
        "second erasure": lambda hook: erase_key(KEYS[1], hook),
        "same erasure": lambda hook: erase_key(KEYS[1], hook),
        "compaction": lambda hook: compact(open_archive(objects, hook)),
    }
    results = run_interleaved(processes, seed)

    assert [results[name].obstacles for name in processes if "erasure" in name] == [(), (), ()]
    assert_erased(objects, history, erased_keys)


@pytest.mark.parametrize("seed", list_seeds(6))
def test_a_recorder_that_repeats_a_range_does_not_bring_erased_records_back(seed):
    history, objects = record_history(seed)
    assert erase(open_archive(objects), RecordFilter(keys=KEYS[0])).obstacles == ()

    history.stored_counts = [0] * history.shard_count
    history.record(objects, len(history.traffic[0]))

    assert_intact(objects, exclude_keys(history.list_records(), KEYS[:1]))
    compact(open_archive(objects))
    assert_erased(objects, history, KEYS[:1])


@pytest.mark.parametrize("seed", list_seeds(15))
def test_compaction_keeps_every_gap_and_every_readable_record(seed):
    _, objects = record_history(seed)
    random, layout = Random(seed), open_archive(objects).layout
    keys = sorted(key for key in objects if key.endswith(".parquet"))
    for key in random.sample(keys, 2):
        if descriptor := parse_index_key(key):
            objects.pop(layout.get_chunk_key(descriptor), None)
        if not descriptor or random.random() < 0.5:
            del objects[key]

    def describe_archive():
        selection = select(open_archive(objects), ALL_TIME)
        records = [record for batch in read_records(selection) for record in to_records(batch.shard_id, batch.rows)]
        return sorted(records), [(gap.shard_id, gap.detail, gap.objects) for gap in selection.gaps]

    expected = describe_archive()
    compact(open_archive(objects))

    assert describe_archive() == expected
