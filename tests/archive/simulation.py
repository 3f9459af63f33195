"""A store in memory on which processes are killed and interleaved, at each operation, under the control of a seed."""

import base64
import threading
from random import Random

import pyarrow as pa
import pyarrow.parquet as pq

from kinesis_vcr.archive.format.keys import parse_chunk_key
from kinesis_vcr.archive.reader import read_records
from kinesis_vcr.archive.selection import select
from kinesis_vcr.model.batch import get_arrival_times_ms, get_payloads, get_position
from kinesis_vcr.model.timestamps import DAY_MS, get_midnight_ms, get_now_ms, to_date
from kinesis_vcr.model.window import ALL_TIME
from kinesis_vcr.storage.store import ObjectMissingError, StoredObject
from tests.support.archives import T0, ArchiveBuilder, ShardBuilder, make_shard_id

MIDNIGHT_MS = get_midnight_ms(to_date(T0)) + DAY_MS
KEYS = [f"customer-{number}" for number in range(5)]
PAGE_SIZE = 3


class Killed(BaseException):
    """Stands for SIGKILL: the store refuses every later operation of that process too."""


class MemoryStore:
    """Calls `before_operation(name, key)` before each atomic step. As in S3, listings and deletions have several."""

    prefetch_depth = 0

    def __init__(self, objects, before_operation=lambda _name, _key: None):
        self.objects = objects
        self.before_operation = before_operation

    def get_url(self, key=""):
        return f"memory/{key}"

    def get_time_ms(self):
        return get_now_ms()

    def list_objects(self, prefix, after="", before=None):
        listed, last_key = [], prefix + after
        while True:
            self.before_operation("list", prefix)
            keys = [key for key in self.objects if key.startswith(prefix) and key > last_key]
            page = sorted(key for key in keys if not before or key < prefix + before)[:PAGE_SIZE]
            listed += map(self._describe_object, page)
            if len(page) < PAGE_SIZE:
                return listed
            last_key = page[-1]

    def find_objects(self, keys):
        return [stored for key in sorted(keys) if (stored := self.get_object_info(key))]

    def list_prefixes(self, prefix):
        self.before_operation("list", prefix)
        suffixes = [key.removeprefix(prefix) for key in self.objects if key.startswith(prefix)]
        return sorted({suffix.partition("/")[0] for suffix in suffixes if "/" in suffix})

    def list_keys_with_old_versions(self, prefix):
        return set()

    def get_object_info(self, key):
        self.before_operation("head", key)
        return self._describe_object(key) if key in self.objects else None

    def read(self, key, start=0, end=None):
        self.before_operation("read", key)
        if key not in self.objects:
            raise ObjectMissingError(key)
        return self.objects[key][start:end]

    def create(self, key, content):
        self.before_operation("write", key)
        is_new = key not in self.objects
        self.objects.setdefault(key, content if isinstance(content, bytes) else b"".join(content))
        return is_new

    def replace(self, key, content):
        self.before_operation("write", key)
        self.objects[key] = content

    def delete_objects(self, keys):
        for key in sorted(keys):
            self.before_operation("delete", key)
            self.objects.pop(key, None)

    def _describe_object(self, key):
        return StoredObject(key, len(self.objects[key]), get_now_ms())


def open_builder(objects, before_operation=lambda _name, _key: None):
    builder = ArchiveBuilder("unused")
    builder.archive.store = MemoryStore(objects, before_operation)
    return builder


def open_archive(objects, before_operation=lambda _name, _key: None):
    return open_builder(objects, before_operation).archive


def kill_at_mutation(mutation_index):
    """Return a `before_operation` that kills the process before that write or deletion. Reads change nothing."""
    mutation_count = 0

    def before_operation(name, _key):
        nonlocal mutation_count
        mutation_count += name in ("write", "delete")
        if mutation_count > mutation_index:
            raise Killed

    return before_operation


def run_interleaved(processes, seed, kill_rates=None):
    """Run each `process(before_operation)` on a thread, one at a time, switching at random store operations.

    Return their results, with a `Killed` for each that was killed. `kill_rates` has probabilities by name.
    """
    random, results = Random(seed), {}
    permits = {name: threading.Semaphore(0) for name in processes}
    switch_rate = random.choice([0.02, 0.1, 0.5])
    killed = set()

    def run_process(name):
        def before_operation(_operation, _key):
            if name in killed or random.random() < (kill_rates or {}).get(name, 0):
                killed.add(name)
                raise Killed
            if random.random() < switch_rate:
                permits[random.choice(sorted(permits.keys() - results.keys()))].release()
                permits[name].acquire()

        permits[name].acquire()
        try:
            results[name] = processes[name](before_operation)
        except BaseException as error:  # noqa: BLE001 (raised again below, on the test's thread)
            results[name] = error
        if running := sorted(permits.keys() - results.keys()):
            permits[random.choice(running)].release()

    threads = [threading.Thread(target=run_process, args=(name,), daemon=True) for name in processes]
    permits[random.choice(sorted(processes))].release()
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    for result in results.values():
        if isinstance(result, BaseException) and not isinstance(result, Killed):
            raise result
    return results


class History:
    """Random traffic around a midnight, and recorders that crash and repeat ranges while they archive it."""

    def __init__(self, seed, record_count=14):
        self.random = Random(seed)
        self.shard_count = self.random.choice([1, 1, 2])
        self.parquet_rate = self.random.choice([0, 0, 0.3, 1])
        self.traffic = [self._generate_traffic(number, record_count) for number in range(self.shard_count)]
        self.stored_counts = [0] * self.shard_count

    def _generate_traffic(self, number, record_count):
        """Return one table for each Kinesis record."""
        random, row_builder = self.random, ShardBuilder(None, number, None, 0)
        arrival_ms, tables = MIDNIGHT_MS - random.randrange(record_count * 20), []
        for index in range(record_count):
            arrival_ms += random.randrange(-5, 25)
            parts = [
                (random.choice(KEYS), f"payload-{number}-{index}-{sub}".encode())
                for sub in range(random.choice([1, 1, 1, 3]))
            ]
            tables.append(row_builder.build_rows([(None, parts, arrival_ms)]))
        return tables

    def record(self, objects, end_count, before_operation=lambda _name, _key: None):
        """Archive each shard through `end_count` Kinesis records."""
        for number in range(self.shard_count):
            while self.stored_counts[number] < end_count:
                self._run_recorder(objects, number, end_count, before_operation)

    def _run_recorder(self, objects, number, end_count, before_operation):
        random, tables = self.random, self.traffic[number]
        count = max(self.stored_counts[number] - random.choice([0, 0, 2, 5, 99]), 0)
        crashes = False

        def crash_before_chunk(name, key):
            before_operation(name, key)
            if crashes and name == "write" and parse_chunk_key(key):
                raise Killed

        builder = open_builder(objects, crash_before_chunk)
        builder.now = MIDNIGHT_MS + random.choice([-1000, 1000])
        checkpoint = get_position(tables[count - 1], -1) if count else None
        shard = builder.open_shard(number, of=self.shard_count, checkpoint=checkpoint)
        for _ in range(random.randrange(1, 6)):
            batch = tables[count : min(count + random.randrange(1, 5), end_count)]
            days = [get_arrival_times_ms(table)[0] // DAY_MS for table in batch]
            batch = batch[: next((index for index, day in enumerate(days) if day != days[0]), None)]
            if not batch:
                return
            crashes = random.random() < 0.15
            try:
                shard.write_rows(
                    pa.concat_tables(batch), "parquet" if random.random() < self.parquet_rate else "base64"
                )
            except Killed:
                return
            count += len(batch)
            self.stored_counts[number] = max(self.stored_counts[number], count)

    def list_records(self, end_count=None):
        """Return the expected result of `read_all`."""
        return [
            record
            for number, tables in enumerate(self.traffic)
            for table in tables[:end_count]
            for record in to_records(make_shard_id(number), table)
        ]


def record_history(seed):
    history, objects = History(seed), {}
    history.record(objects, len(history.traffic[0]))
    return history, objects


def to_records(shard_id, rows):
    """Return (shard, sequence, sub-sequence, key, arrival, payload) for each row."""
    columns = [rows[name].to_pylist() for name in ("sequence_number", "sub_sequence_number", "partition_key")]
    columns += [get_arrival_times_ms(rows).tolist(), get_payloads(rows).to_pylist()]
    return [(shard_id, *record) for record in zip(*columns, strict=True)]


def read_all(archive, window=ALL_TIME):
    """Return the records by shard, each shard in the reader's order. Fail on any gap or damage."""
    selection = select(archive, window)
    assert [finding for finding in selection.findings if finding.kind != "note"] == []
    assert not selection.legacy_chunks
    records = [record for batch in read_records(selection) for record in to_records(batch.shard_id, batch.rows)]
    return sorted(records, key=lambda record: record[0])


def list_stored_values(objects):
    """Return every partition key and payload that some object holds, found without the archive's reader."""
    values = set()
    for key, content in objects.items():
        if key.endswith(".parquet"):
            rows = pq.ParquetFile(pa.BufferReader(content)).read(use_threads=False)
            for name in {"partition_key", "data"} & set(rows.column_names):
                values.update(rows[name].to_pylist())
        elif parse_chunk_key(key):
            values.update(map(base64.b64decode, content.splitlines()))
    return values
