"""Interrupt replays of random histories, restore or extend the archive, and continue them from their states."""

from contextlib import suppress
from itertools import batched
from random import Random

import pytest

from kinesis_vcr.archive.selection import select
from kinesis_vcr.model.findings import FindingKind
from kinesis_vcr.model.timestamps import DAY_MS, format_time
from kinesis_vcr.model.window import Window
from kinesis_vcr.replay.coordinator import replay
from kinesis_vcr.replay.options import ReplayOptions
from kinesis_vcr.replay.plan import plan_replay
from kinesis_vcr.runtime.errors import VcrError
from tests.model_check.history import SEEDS, generate_history
from tests.support.archives import T0

# A replay costs about ten times as much as a read.
REPLAY_SEEDS = SEEDS[::20]


def check_seed(seed, fake_aws, state_path):
    """Return whether the last run of the replay succeeded."""
    history, random = generate_history(seed), Random(seed)
    model, archive, target = history.model, history.archive, f"target-{seed}"
    window = Window(T0 - DAY_MS, model.now_ms)
    fake_aws.create_stream(target, 2)

    def run_replay(allow_gaps):
        options = ReplayOptions(allow_gaps=allow_gaps, wait_seconds=0)
        times = format_time(window.start_ms), format_time(window.end_ms)
        replay(plan_replay(archive, *times, target=target, options=options, state=str(state_path)))

    for _ in range(random.randint(1, 2)):
        if random.random() < 0.7:
            fake_aws.fail_next("PutRecords", "AccessDeniedException", after=random.randint(0, 3))
        with suppress(VcrError):
            run_replay(allow_gaps=random.random() < 0.4)
        if random.random() < 0.7:
            archive.store.objects |= history.deleted_objects
            history.deleted_objects = {}
        if not history.deleted_objects and random.random() < 0.7:
            history.engine.kill()
            history.engine.poll_shards(is_complete=True)
    while True:
        try:
            run_replay(allow_gaps=False)
            break
        except VcrError as error:
            if "AccessDenied" not in str(error):  # An injected failure may still be queued.
                return False

    received = {record.data for record in fake_aws.list_stored_records(target)}
    unrecorded = select(archive, window).coverage.unrecorded
    if not any(finding.kind == FindingKind.UNPROVED for finding in unrecorded):
        assert received <= {record.payload for record in model.records}
    for record in model.records:
        instant = Window(record.arrival_ms, record.arrival_ms + 1)
        is_stated = any(instant.overlaps(finding.since, finding.until) for finding in unrecorded)
        assert record.payload in received or is_stated, (seed, record, history.log)
    return True


@pytest.mark.parametrize("seeds", list(batched(REPLAY_SEEDS, 30, strict=False)), ids=lambda seeds: f"from-{seeds[0]}")
def test_a_replay_that_succeeds_has_sent_every_record(fake_aws, tmp_path, seeds):
    outcomes = [check_seed(seed, fake_aws, tmp_path / f"{seed}.json") for seed in seeds]

    assert any(outcomes)
