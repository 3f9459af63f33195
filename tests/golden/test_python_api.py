"""The names, parameters and result fields that docs/api.md of release 2.0.0 documents."""

import base64
import inspect
from datetime import UTC, datetime
from threading import Event

import pytest

from kinesis_vcr import api
from tests.golden.comparison import ARCHIVE, FIRST_MINUTE, FIXTURES, load_first_minute_records

# By name: the parameters that may be positional, in order, and those that are passed by keyword.
SIGNATURES = {
    "open_archive": ("location stream aws", ""),
    "Aws": ("profile region endpoint_url", ""),
    "parse_window": ("start end", ""),
    "select": ("archive window", "shard_ids keys"),
    "records": ("selection", "allow_gaps"),
    "batches": ("selection", "allow_gaps"),
    "verify": ("selection", "read_data"),
    "plan_replay": ("archive start end", "target options state"),
    "Target": ("name aws role_arn", ""),
    "ReplayOptions": (
        "",
        "shard_ids keys ordered random_keys aggregate capacity speed transform allow_gaps skip_damaged",
    ),
    "replay": ("plan", "workers stop on_progress"),
    "Workers": ("count", "scheduler"),
}


@pytest.fixture
def archive():
    return api.open_archive(str(ARCHIVE), "orders")


@pytest.fixture
def selection(archive):
    return api.select(archive, api.parse_window(*FIRST_MINUTE))


@pytest.mark.parametrize("name", SIGNATURES)
def test_signature(name):
    positional_names, keyword_names = (names.split() for names in SIGNATURES[name])
    signature = inspect.signature(getattr(api, name))

    bound = signature.bind(*positional_names, **{keyword: keyword for keyword in keyword_names})

    assert bound.arguments == {parameter: parameter for parameter in positional_names + keyword_names}


def test_exception_hierarchy():
    for error_type in (api.DamageError, api.ReplayStoppedError, api.UsageError):
        assert issubclass(error_type, api.VcrError)


def test_selection_fields(archive, selection):
    window = api.parse_window(datetime(2026, 3, 1, 12, tzinfo=UTC), datetime(2026, 3, 1, 12, 1, tzinfo=UTC))

    assert isinstance(archive, api.Archive)
    assert isinstance(window, api.Window)
    assert window == api.parse_window(*FIRST_MINUTE)
    assert isinstance(selection, api.Selection)
    assert not selection.gaps
    assert selection.complete_through == 1_772_366_460_000


def test_record_fields(selection):
    for record, line in zip(api.records(selection), load_first_minute_records(), strict=True):
        assert isinstance(record, api.Record)
        assert record.data == base64.b64decode(line["data"])
        assert record.arrival_time == datetime.fromisoformat(line["arrival_time"])
        for field in ("partition_key", "shard_id", "sequence_number", "sub_sequence_number"):
            assert getattr(record, field) == line[field]


def test_batch_fields(archive):
    first_line = load_first_minute_records()[0]
    filters = {"shard_ids": [first_line["shard_id"]], "keys": [first_line["partition_key"]]}

    batch, *_ = api.batches(api.select(archive, api.parse_window(*FIRST_MINUTE), **filters))

    assert isinstance(batch, api.Batch)
    assert batch.shard_id == first_line["shard_id"]
    expected_row = {
        "sequence_number": first_line["sequence_number"],
        "sub_sequence_number": 0,
        "partition_key": first_line["partition_key"],
        "arrival_time": datetime(2026, 3, 1, 12, tzinfo=UTC),
        "payload_size": 6,
        "schema_header": b"\0\0\0\0\1",
        "data": first_line["data"],
    }
    assert batch.rows.select(list(expected_row)).to_pylist()[0] == expected_row


def test_verification_fields(selection):
    verification = api.verify(selection, read_data=True)

    assert isinstance(verification, api.Verification)
    assert (verification.chunks, verification.records) == (6, 200)
    assert (list(verification.findings), list(verification.problems)) == ([], [])


def test_a_gap_raises_damage_error_unless_allowed():
    archive = api.open_archive(str(FIXTURES / "format-1"), "orders")
    selection = api.select(archive, api.parse_window("2026-03-01", "2026-03-04"))

    assert isinstance(selection.gaps[0], api.Finding)
    for read in (api.records, api.batches):
        with pytest.raises(api.DamageError):
            read(selection)
    assert len(list(api.records(selection, allow_gaps=True))) == 8


def test_plan_fields(archive):
    plan = api.plan_replay(archive, *FIRST_MINUTE, target=2, options=api.ReplayOptions(capacity=0.25))

    assert isinstance(plan, api.Plan)
    assert isinstance(plan.estimate, api.Estimate)
    assert list(plan.warnings) == []
    assert plan.estimate.records == 200
    assert plan.estimate.seconds > 0
    assert plan.estimate.limited_by in {"records", "key"}


def test_outcome_fields_after_a_stop_and_a_resume(archive, make_stream, tmp_path):
    target, stop = api.Target(make_stream(shards=2)), Event()
    stop.set()
    with pytest.raises(api.ReplayStoppedError) as stopped:
        api.replay(api.plan_replay(archive, *FIRST_MINUTE, target=target, state=str(tmp_path / "state")), stop=stop)

    outcome = api.replay(api.plan_replay(archive, *FIRST_MINUTE, target=target, state=stopped.value.outcome.state))

    assert isinstance(outcome, api.Outcome)
    assert (outcome.records, outcome.throttled, outcome.dropped) == (200, 0, 0)
    assert outcome.bytes == 2047
    assert outcome.seconds > 0
