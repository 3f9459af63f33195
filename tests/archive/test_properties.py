"""For any chunk boundaries, crashes and lost objects, a read returns the exact records or reports a gap."""

import tempfile
from itertools import accumulate
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from kinesis_vcr.analysis.verification import verify
from kinesis_vcr.archive.reader import read_records
from kinesis_vcr.archive.selection import select
from kinesis_vcr.model.timestamps import DAY_MS, to_date
from kinesis_vcr.model.window import ALL_TIME, Window
from tests.support.archives import T0, ArchiveBuilder, get_payloads, list_chunk_files, list_index_files

MIDNIGHT_MS = T0 + DAY_MS // 2
forward_steps = st.lists(st.sampled_from([0, 1, 3, 40, 400_000, 3_600_000, DAY_MS]), min_size=1, max_size=14)
any_steps = st.lists(
    st.sampled_from([-3_600_000, -4, -1, 0, 1, 3, 400_000, 3_600_000, DAY_MS]), min_size=1, max_size=14
)


def record_with_crashes(directory, steps, random):
    """Return the builder, and (payload, arrival) for each user record."""
    times = list(accumulate(steps, initial=MIDNIGHT_MS - 3))[1:]
    records = [
        ("k", [b"%d.%d" % (n, s) for s in range(random.choice([1, 1, 3]))], arrival_ms)
        for n, arrival_ms in enumerate(times)
    ]
    builder, checkpoint, checkpointed_count = ArchiveBuilder(directory, began_at=T0 - DAY_MS), None, 0
    while checkpointed_count < len(records):
        stop = checkpointed_count + 1
        while (
            stop < len(records) and to_date(times[stop]) == to_date(times[checkpointed_count]) and random.random() < 0.6
        ):
            stop += 1
        shard = builder.open_shard(checkpoint=checkpoint, count=checkpointed_count)
        builder.now += random.choice([0, 0, 0, DAY_MS])
        position = shard.write(records[checkpointed_count:stop])
        if random.random() < 0.7:  # Otherwise the recorder died before the checkpoint.
            checkpoint, checkpointed_count = position, stop
    shard.writer.write_watermark(max(times) + 1)
    return builder, [(part, arrival_ms) for _, parts, arrival_ms in records for part in parts]


def choose_window(records, random):
    start, last = sorted(random.choice(records)[1] + random.randint(-1, 1) for _ in range(2))
    return Window(start, last + 1)


def filter_payloads(window, records):
    return [payload for payload, arrival_ms in records if window.start_ms <= arrival_ms < window.end_ms]


@settings(max_examples=25)
@given(any_steps, st.randoms(use_true_random=False))
def test_a_window_holds_its_records_once_and_in_order(steps, random):
    with tempfile.TemporaryDirectory() as directory:
        builder, records = record_with_crashes(directory, steps, random)
        for window in [ALL_TIME, choose_window(records, random), choose_window(records, random)]:
            selection = select(builder.archive, window)

            assert get_payloads(builder.read(window)) == filter_payloads(window, records)
            assert selection.findings == ()
            assert verify(selection, read_data=True).records == len(filter_payloads(window, records))
            parts = selection.split(random.randint(1, 4))
            assert sum(len(batch.rows) for part in parts for batch in read_records(part)) == len(
                filter_payloads(window, records)
            )


@settings(max_examples=50)
@given(forward_steps, st.randoms(use_true_random=False))
def test_no_record_goes_missing_without_a_gap(steps, random):
    with tempfile.TemporaryDirectory() as directory:
        builder, records = record_with_crashes(directory, steps, random)
        objects = [*list_chunk_files(Path(directory, "orders")), *list_index_files(Path(directory, "orders"))]
        for path in random.sample(objects, random.randint(1, min(3, len(objects)))):
            path.unlink()
        for window in [ALL_TIME, choose_window(records, random), choose_window(records, random)]:
            if not select(builder.archive, window).gaps:
                assert get_payloads(builder.read(window)) == filter_payloads(window, records)
