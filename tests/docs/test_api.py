from datetime import UTC, datetime, timedelta, timezone

import pytest

from kinesis_vcr import api
from kinesis_vcr.model.timestamps import get_now_ms
from tests.support.archives import T0, ArchiveBuilder, list_chunk_files, make_sequence_number, make_shard_id
from tests.support.docs import extract_code_blocks


def test_the_examples_run_as_they_stand(fake_aws, tmp_path, capsys):
    fake_aws.configure(buckets={"my-archive": tmp_path})
    fake_aws.create_stream("orders-staging", shards=2)
    at = get_now_ms() - 5000
    ArchiveBuilder(tmp_path).open_shard().write([("customer-42", b"first", at), ("other", b"second", at)])

    for example in extract_code_blocks("docs/api.md", "python"):
        exec(example, {})

    read, estimated, sent = capsys.readouterr().out.splitlines()
    assert read.endswith("customer-42 b'first'")
    assert (estimated.split()[0], sent) == ("2", "2")
    assert {record.data for record in fake_aws.list_stored_records("orders-staging")} == {b"first", b"second"}


def test_datetimes_select_exactly(tmp_path):
    ArchiveBuilder(tmp_path).open_shard().write([("a", b"%d" % n, T0 + n) for n in range(3)])
    start = datetime(2026, 3, 1, 14, 0, 0, 1000, timezone(timedelta(hours=2)))
    window = api.parse_window(start, datetime(2026, 3, 1, 12, 0, 0, 2000, UTC).replace(tzinfo=None))

    assert list(api.records(api.select(api.open_archive(tmp_path, "orders"), window))) == [
        api.Record(b"1", "a", make_shard_id(0), make_sequence_number(0, 2), 0, start)
    ]


def test_a_gap_is_raised_before_any_record(tmp_path):
    shard = ArchiveBuilder(tmp_path).open_shard()
    for n in range(3):
        shard.write([("a", b"%d" % n, T0 + n)])
    list_chunk_files(tmp_path / "orders")[1].unlink()
    selection = api.select(api.open_archive(tmp_path, "orders"), api.parse_window("2026-03-01"))

    with pytest.raises(api.DamageError, match="is missing"):
        api.records(selection)
    assert [record.data for record in api.records(selection, allow_gaps=True)] == [b"0", b"2"]
