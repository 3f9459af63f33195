"""Reading segments: the same records as from chunks, few bytes fetched, and no damage that goes unreported."""

import base64
import shutil
from pathlib import Path
from random import Random

import pyarrow as pa
import pytest

from kinesis_vcr import api
from kinesis_vcr.archive import rewrite_plan
from kinesis_vcr.archive.format import index, segment
from kinesis_vcr.archive.format.keys import parse_chunk_key, parse_segment_key
from kinesis_vcr.archive.reader import read_indexes, read_records
from kinesis_vcr.model.batch import get_payloads
from kinesis_vcr.model.position import Position
from kinesis_vcr.model.window import ALL_TIME, Window
from kinesis_vcr.payloads.schema_headers import ZERO_ID_HEADER
from kinesis_vcr.storage.store import StoreError
from tests.archive.simulation import PAGE_SIZE, MemoryStore, open_archive, open_builder, read_all, to_records
from tests.support.archives import T0, ArchiveBuilder, make_sequence_number

FIXTURES = Path(__file__).parents[1] / "fixtures"


def write_chunks(objects, chunk_count=4, records_per_chunk=50, payload_size=20):
    builder, random = open_builder(objects), Random(0)
    shard = builder.open_shard()
    for chunk in range(chunk_count):
        numbers = range(chunk * records_per_chunk, (chunk + 1) * records_per_chunk)
        shard.write([(f"key-{n}", random.randbytes(payload_size), T0 + n) for n in numbers])
    return builder


def list_segment_keys(objects):
    return sorted(filter(parse_segment_key, objects))


@pytest.fixture
def _small_row_groups(monkeypatch):
    monkeypatch.setattr(segment, "_MAX_ROW_GROUP_ROWS", 30)


def test_the_version_2_fixture_opens_whole():
    selection = api.select(api.open_archive(FIXTURES / "format-2", "orders"), ALL_TIME)
    verification = api.verify(selection, read_data=True)

    assert [(record.partition_key, record.data) for record in api.records(selection)] == [
        ("customer-42", b'{"order":1}'),
        ("customer-42", b""),
        ("customer-9", b"\0\0\0\0\x29avro"),
        (None, b"no key"),
        ("customer-42", b'{"order":4}'),
        ("customer-42", b'{"order":6}'),
    ]
    assert (verification.records, verification.problems) == (6, ())


@pytest.mark.parametrize("fixture", ["format-1", "golden-archive"])
def test_an_archive_of_release_2_has_the_same_records_and_gaps_after_compaction(tmp_path, fixture):
    archive = api.open_archive(shutil.copytree(FIXTURES / fixture, tmp_path / "copy"), "orders")

    def describe_archive():
        selection = api.select(archive, ALL_TIME)
        records = sorted(api.records(selection, allow_gaps=True), key=lambda record: record.shard_id)
        return records, selection.gaps, selection.complete_through

    expected = describe_archive()
    assert api.compact(archive).findings == ()

    assert archive.list_chunk_dates() == []
    assert describe_archive() == expected


def test_the_format_marker_is_written_before_the_first_segment():
    """Release 2.0.0 parses every shards/*/start.json in every command, and refuses a `format_version` above 1."""
    for write_segment in (
        lambda builder: api.compact(builder.archive),
        lambda builder: builder.open_shard(count=200).write([("key", b"", T0)], "parquet"),
    ):
        objects = {}
        write_segment(write_chunks(objects))

        marker_key = "orders/shards/format-2/start.json"
        assert objects[marker_key] == b'{\n  "format_version": 2\n}\n'
        assert list(objects).index(marker_key) < list(objects).index(list_segment_keys(objects)[0])


def test_legacy_chunks_are_not_compacted(tmp_path):
    archive = api.open_archive(shutil.copytree(FIXTURES / "java-archive", tmp_path / "copy"), "src")
    paths = set(tmp_path.rglob("*"))

    assert api.compact(archive).segments_written == 0
    assert set(tmp_path.rglob("*")) == paths


@pytest.mark.usefixtures("_small_row_groups")
def test_windows_and_keys_select_the_same_records_from_segments_as_from_chunks():
    chunks, random = write_chunks({}), Random(1)
    segments = open_builder(dict(chunks.archive.store.objects))
    api.compact(segments.archive)

    for _ in range(30):
        start_ms = T0 + random.randrange(-5, 200)
        window = Window(start_ms, start_ms + random.randrange(1, 100))
        keys = [f"key-{random.randrange(220)}" for _ in range(random.choice([0, 1, 40]))]
        assert segments.read(window, keys=keys) == chunks.read(window, keys=keys)


def test_a_key_or_the_index_columns_fetch_a_small_part_of_a_segment(monkeypatch):
    objects, fetched_sizes, read = {}, [], MemoryStore.read
    builder = write_chunks(objects, chunk_count=2, records_per_chunk=2000, payload_size=1000)
    monkeypatch.setattr(segment, "_ROW_GROUP_PAYLOAD_BYTES", 100_000)
    api.compact(builder.archive)
    (key,) = list_segment_keys(objects)

    def count_bytes(*arguments):
        fetched_sizes.append(len(content := read(*arguments)))
        return content

    monkeypatch.setattr(MemoryStore, "read", count_bytes)
    assert len(builder.read(keys="key-1234")) == 1
    assert sum(fetched_sizes) < 0.08 * len(objects[key])

    fetched_sizes.clear()
    assert sum(len(batch.rows) for batch in read_indexes(api.select(builder.archive, ALL_TIME))) == 4000
    assert sum(fetched_sizes) < 0.08 * len(objects[key])


@pytest.mark.usefixtures("_small_row_groups")
def test_a_flipped_bit_in_a_segment_is_reported_or_changes_no_record():
    objects, random = {}, Random(0)
    builder = write_chunks(objects, chunk_count=1, records_per_chunk=40, payload_size=3)
    api.compact(builder.archive)
    (key,) = list_segment_keys(objects)
    original, expected, selection = objects[key], read_all(builder.archive), api.select(builder.archive, ALL_TIME)

    for offset in range(0, len(original), 3):
        content = bytearray(original)
        content[offset] ^= 1 << random.randrange(8)
        objects[key], damage = bytes(content), []
        batches = read_records(selection, on_damage=damage.append)
        records = [record for batch in batches for record in to_records(batch.shard_id, batch.rows)]

        assert records == expected or (damage and set(records) < set(expected)), offset


@pytest.mark.parametrize("is_index_scan", [False, True])
def test_a_reader_continues_after_its_position_when_each_object_is_replaced_under_it(monkeypatch, is_index_scan):
    monkeypatch.setattr(index, "_ROW_GROUPS_PER_SCAN", 1)
    monkeypatch.setattr("kinesis_vcr.archive.reader.SCAN_BUFFER_BYTES", 1000)
    objects = {}
    builder = write_chunks(objects, chunk_count=2, records_per_chunk=20_000, payload_size=1)
    selection = api.select(builder.archive, ALL_TIME)
    batches = read_indexes(selection, ["partition_key"]) if is_index_scan else read_records(selection)

    keys = next(batches).rows["partition_key"].to_pylist()
    api.compact(builder.archive)
    keys += next(batches).rows["partition_key"].to_pylist()
    api.erase(builder.archive, api.RecordFilter(keys="key-39998"))
    keys += [key for batch in batches for key in batch.rows["partition_key"].to_pylist()]

    assert keys == [f"key-{number}" for number in range(40_000) if number != 39_998]


def test_an_object_that_is_deleted_without_a_replacement_is_reported():
    objects, damage = {}, []
    selection = api.select(write_chunks(objects).archive, ALL_TIME)
    deleted_key = sorted(filter(parse_chunk_key, objects))[1]
    del objects[deleted_key]

    assert sum(len(batch.rows) for batch in read_records(selection, on_damage=damage.append)) == 150
    assert [finding.objects for finding in damage] == [(deleted_key,)]


def test_segments_stop_at_the_target_size_and_at_a_retention_gap(monkeypatch):
    monkeypatch.setattr(rewrite_plan, "TARGET_RECORD_COUNT", 4)
    objects = {}
    shard = open_builder(objects).open_shard()
    for number in range(7):
        shard.write([("key", b"", T0 + number)])
        if number == 0:
            shard.writer.write_retention_gap(T0 + 1)

    api.compact(open_archive(objects))

    assert [parse_segment_key(key).record_count for key in list_segment_keys(objects)] == [1, 4, 2]


def test_overlapping_chunks_with_different_records_are_not_merged():
    objects = {}
    open_builder(objects).open_shard().write([("key", b"first", T0), ("key", b"second", T0)])
    open_builder(objects).open_shard().write([("key", b"other", T0)])

    (finding,) = api.compact(open_archive(objects)).problems

    assert "records differ" in finding.detail
    assert base64.b64decode(objects[finding.objects[0]]) == b"other"


def test_nothing_is_deleted_if_a_segment_does_not_read_back(monkeypatch):
    objects, read = {}, MemoryStore.read
    archive = write_chunks(objects).archive
    keys = set(objects)
    monkeypatch.setattr(
        MemoryStore, "read", lambda store, key, *span: read(store, key, *span)[bool(parse_segment_key(key)) :]
    )

    with pytest.raises(StoreError, match="does not read back"):
        api.compact(archive)

    assert keys < set(objects)


def test_a_damaged_segment_is_rebuilt_from_kept_chunks_before_they_are_deleted():
    objects = {}
    archive = write_chunks(objects).archive
    expected = read_all(archive)
    api.compact(archive, keep_chunks=True)
    (key,) = list_segment_keys(objects)
    objects[key] = objects[key][:100] + bytes(100) + objects[key][200:]

    assert api.compact(archive).findings == ()

    assert not any(map(parse_chunk_key, objects))
    assert read_all(archive) == expected


def test_sequence_numbers_of_129_digits_fit_in_a_file_name(tmp_path):
    builder = ArchiveBuilder(tmp_path)
    shard = builder.open_shard()
    rows = shard.build_rows([("key", b"a", T0), ("key", b"b", T0)])
    sequence_numbers = [make_sequence_number(0, count).rjust(129, "9") for count in (1, 2)]
    shard.write_rows(rows.set_column(0, "sequence_number", pa.array(sequence_numbers)), "parquet")

    assert [payload for _, _, payload in builder.read()] == [b"a", b"b"]


def test_the_truncated_apicurio_headers_of_release_2_are_completed_from_the_payloads():
    builder, header = open_builder({}), ZERO_ID_HEADER + (41).to_bytes(4)
    shard = builder.open_shard()
    rows = shard.build_rows([("a", header + b"avro", T0), ("b", b"{}", T0)])
    shard.write_rows(rows.set_column(5, "schema_header", pa.array([ZERO_ID_HEADER, None])))

    for _ in ("chunk", "segment"):
        selection = api.select(builder.archive, ALL_TIME)
        (batch,) = read_indexes(selection, ["schema_header"], dictionaries=["schema_header"])
        assert batch.rows["schema_header"].to_pylist() == [header, None]
        (batch,) = read_records(selection, row_filter=lambda b: b.rows["schema_header"].to_numpy() == header)
        assert get_payloads(batch.rows).to_pylist() == [header + b"avro"]
        assert api.compact(builder.archive).findings == ()


@pytest.mark.parametrize("link_format", ["base64", "parquet"])
def test_an_aggregate_that_the_java_tool_stored_is_not_repeated_from_a_segment(tmp_path, link_format):
    """The Java tool checkpoints an aggregate's first part, so the recorder that takes over gets the others again."""
    builder, sequence_number = ArchiveBuilder(tmp_path), make_sequence_number(0, 1)
    builder.archive.store.create(f"orders/2026-03-01/{sequence_number}-{sequence_number}", b"YQ==\nYg==\n")
    shard = builder.open_shard(checkpoint=Position(sequence_number))
    shard.write_rows(shard.build_rows([("key", [b"a", b"b"], T0), ("key", b"c", T0)])[1:], link_format)
    shard.write([("key", b"d", T0)], link_format)

    assert api.compact(builder.archive).segments_written == 1

    assert [payload for _, _, payload in builder.read()] == [b"a", b"b", b"c", b"d"]
    assert api.select(builder.archive, ALL_TIME).gaps == []


def test_a_listing_does_not_miss_the_last_segment_when_it_is_replaced_between_two_pages():
    objects, page_count = {}, 0
    shard = open_builder(objects).open_shard()
    for number in range(PAGE_SIZE + 1):
        shard.write([("key", b"%d" % number, T0 + number)], "parquet")
    expected = read_all(open_archive(objects))

    def compact_before_second_page(_name, prefix):
        nonlocal page_count
        page_count += prefix == "orders/segments/date=2026-03-01/"
        if page_count == 2:
            api.compact(open_archive(objects))

    assert read_all(open_archive(objects, compact_before_second_page)) == expected
    assert len(list_segment_keys(objects)) == 1
