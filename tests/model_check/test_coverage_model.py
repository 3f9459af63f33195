"""Check the archive's coverage against a model of the stream, over seeded random histories.

MODEL_SEEDS=FIRST:STOP selects the seeds. `make test-model` runs 10,000.
"""

from itertools import batched
from random import Random

import pytest

from kinesis_vcr.analysis.verification import verify
from kinesis_vcr.archive.archive import EmptyArchiveError
from kinesis_vcr.archive.reader import read_records
from kinesis_vcr.archive.selection import select
from kinesis_vcr.model.batch import get_payloads
from kinesis_vcr.model.findings import FindingKind
from kinesis_vcr.model.window import ALL_TIME, Window
from tests.model_check.history import HOUR_MS, SEEDS, generate_history


def choose_windows(history, random):
    windows = [ALL_TIME]
    for _ in range(3 if history.model.records else 0):
        times_ms = [random.choice(history.model.records).arrival_ms for _ in range(2)]
        start_ms = min(times_ms) - random.choice([0, 1, HOUR_MS])
        windows.append(Window(start_ms, random.choice([min(times_ms), max(times_ms)]) + random.choice([1, HOUR_MS])))
    return windows


def check_window(history, window):
    selection = select(history.archive, window)
    damage = []
    batches = read_records(selection, on_damage=damage.append)
    indexes = [int(payload) for batch in batches for payload in get_payloads(batch.rows).to_pylist()]
    coverage, records = selection.coverage.with_failures(damage), history.model.records

    # Every record that was not read lies in a range that the command reports.
    reported = [*coverage.problems, *coverage.unarchived]
    for record in records:
        if window.overlaps(record.arrival_ms, record.arrival_ms) and int(record.payload) not in indexes:
            instant = Window(record.arrival_ms, record.arrival_ms + 1)
            assert any(instant.overlaps(finding.since, finding.until) for finding in reported), record

    # After exit status 0 with every range proved, no record is extra, repeated or out of order.
    # Past the last watermark, a chunk that lost its index cannot be told from one that the Java tool wrote.
    has_unindexed_tail = selection.legacy_chunks and (coverage.pending or not history.archive.has_manifest())
    is_unproved = any(finding.kind == FindingKind.UNPROVED for finding in coverage.unarchived)
    if not (coverage.partial or is_unproved or has_unindexed_tail):
        assert len(set(indexes)) == len(indexes)
        assert all(window.overlaps(records[index].arrival_ms, records[index].arrival_ms) for index in indexes)
        for key in {records[index].key for index in indexes}:
            key_indexes = [index for index in indexes if records[index].key == key]
            assert key_indexes == sorted(key_indexes)

    # An undamaged archive shows no gap.
    if not history.is_damaged and not history.has_outage:
        allowed_kinds = {FindingKind.EXPIRED} if history.has_expiry else set()
        assert {finding.kind for finding in coverage.missing} <= allowed_kinds, coverage.missing
        if history.is_caught_up and window == ALL_TIME and not history.has_expiry:
            assert verify(selection).problems == ()
            assert coverage.complete_through_ms == history.model.now_ms


def check_seed(seed):
    history = generate_history(seed)
    for window in choose_windows(history, Random(seed)):
        try:
            check_window(history, window)
        except EmptyArchiveError:
            assert history.is_damaged or history.has_expiry
        except AssertionError as error:
            error.add_note("\n".join([f"Seed {seed}, {window!r}", *history.log]))
            raise


@pytest.mark.parametrize("seeds", list(batched(SEEDS, 100, strict=False)), ids=lambda seeds: f"from-{seeds[0]}")
def test_coverage_agrees_with_the_model_for_seeds(seeds):
    for seed in seeds:
        check_seed(seed)
