"""Generate a random history of a stream and its archive from a seed.

The real `ShardRecorder` writes the archive. `Engine` drives it as the KCL does: from leases, parents first.
"""

import json
import os
from dataclasses import dataclass, field
from datetime import timedelta
from random import Random

from kinesis_vcr.archive.archive import Archive
from kinesis_vcr.archive.compaction import compact
from kinesis_vcr.archive.resume import find_resume_position
from kinesis_vcr.model.timestamps import DAY_MS
from kinesis_vcr.record.buffer import BufferLimits
from kinesis_vcr.record.retrying_writer import RecorderContext
from kinesis_vcr.record.shard_recorder import ShardRecorder
from kinesis_vcr.record.source_stream import ShardExpiredError
from kinesis_vcr.record.start import write_start_documents
from kinesis_vcr.sources.deaggregation import deaggregate_records
from tests.model_check.clocked_store import ClockedStore
from tests.model_check.stream_model import KEYS, ModelSource, StreamModel

SEEDS = range(*map(int, os.environ.get("MODEL_SEEDS", "0:300").split(":")))
MINUTE_MS, HOUR_MS = 60_000, 3_600_000
_ENDED = "SHARD_END"
_FIELDS_AFTER_RELEASE_2 = {"running", "buffer_time", "open_until", "start", "gaps", "has_watermark"}


class Engine:
    def __init__(self, model, archive, random):
        self.checkpoints = {}  # The lease table: by shard ID, a position, None or _ENDED.
        self._model, self._archive, self._random = model, archive, random
        self._context = RecorderContext(ModelSource(model), archive, BufferLimits(2**20, 60))
        self.caught_up_at_ms = model.now_ms
        self._recorders = {}
        self._read_sequences = {}

    def start_recording(self):
        self.checkpoints = dict.fromkeys(shard.id for shard in write_start_documents(self._context, None))

    def poll_shards(self, *, is_complete):
        """Read every shard to its tip if `is_complete`; otherwise skip some shards, records and flushes."""
        for shard_id, shard in self._model.shards.items():
            unexpired_ids = self._model.list_unexpired_shards()
            is_blocked = any(
                self.checkpoints.get(parent_id) != _ENDED
                and (parent_id in self.checkpoints or parent_id in unexpired_ids)
                for parent_id in shard.description.parents
            )
            has_lease = shard_id in self.checkpoints or shard_id in unexpired_ids
            is_skipped = not is_complete and self._random.random() < 0.25
            if has_lease and not is_blocked and not is_skipped and self.checkpoints.get(shard_id) != _ENDED:
                self._poll_shard(shard_id, is_complete)
        if is_complete:
            self.caught_up_at_ms = self._model.now_ms

    def stop(self):
        for shard_id, recorder in self._recorders.items():
            recorder.stop()
            self.checkpoints[shard_id] = recorder.durable_position
        self.kill()

    def kill(self):
        self._recorders.clear()

    def delete_lease_table(self):
        """Start again from each shard's oldest record, or from the archive, as the direct engine does."""
        self.kill()
        self.checkpoints = {}
        if self._random.random() < 0.5:
            for shard_id, metadata in self._archive.read_shard_metadata().items():
                self.checkpoints[shard_id] = _ENDED if metadata.end else find_resume_position(self._archive, shard_id)

    def _poll_shard(self, shard_id, is_complete):
        random, model = self._random, self._model
        if shard_id not in self._recorders:
            checkpoint = self.checkpoints.setdefault(shard_id, None)
            recorder = ShardRecorder(self._context, shard_id, deaggregate_records)
            try:
                recorder.open(checkpoint)
            except ShardExpiredError:
                self.checkpoints[shard_id] = _ENDED
                return
            self._recorders[shard_id] = recorder
            self._read_sequences[shard_id] = checkpoint.sequence if checkpoint else 0
        recorder = self._recorders[shard_id]
        records = model.read_records(shard_id, self._read_sequences[shard_id])
        while True:
            count = random.randint(1, 4)
            batch, records = records[:count], records[count:]
            recorder.add_batch(
                [record.to_kinesis_record() for record in batch],
                size_bytes=100,
                # On a closed shard too, the last page can claim the current time.
                read_through_ms=batch[-1].arrival_ms if records else model.now_ms,
                millis_behind_latest=1000 if records else 0,
            )
            if batch:
                self._read_sequences[shard_id] = batch[-1].sequence
            if random.random() < 0.7:
                recorder.flush()
            if random.random() < 0.7:
                self.checkpoints[shard_id] = recorder.durable_position
            if not records or (not is_complete and random.random() < 0.2):
                break
        if is_complete or random.random() < 0.5:
            recorder.stop(is_final=False)  # A periodic watermark.
        if not records and model.shards[shard_id].closed_at_ms is not None:
            recorder.end_shard()
            del self._recorders[shard_id]
            self.checkpoints[shard_id] = _ENDED


@dataclass
class History:
    model: StreamModel
    archive: Archive
    engine: Engine
    log: list[str]
    has_outage: bool  # The recorder may have been down for longer than the retention period.
    has_expiry: bool = False
    deleted_objects: dict = field(default_factory=dict)  # The content, by key.
    is_caught_up: bool = False

    @property
    def is_damaged(self):
        return bool(self.deleted_objects)


def generate_history(seed):
    random = Random(seed)
    model = StreamModel(random.randint(1, 3))
    archive = Archive("/memory", "orders")
    archive.store = ClockedStore(model.get_now_ms)
    history = History(model, archive, Engine(model, archive, random), [], has_outage=random.random() < 0.4)
    for _ in range(random.choice([0, 0, 3])):  # The stream is older than the recording.
        _put_records(model, random)
        if random.random() < 0.3:
            model.reshard(random)
        model.now_ms += random.choice([MINUTE_MS, 15 * HOUR_MS])
    uses_compaction = random.random() < 0.3
    _record_stream(history, random, uses_compaction)
    if not uses_compaction and random.random() < 0.25:
        _convert_to_release_2(history)
    if random.random() < 0.25:
        _expire_objects(history, random)
    if archive.store.objects and random.random() < 0.55:
        _delete_random_objects(history, random)
    return history


def _put_records(model, random):
    for _ in range(random.randint(1, 6)):
        model.put_record(random.choice(KEYS))


def _advance_time(history, random):
    model = history.model
    model.now_ms += random.choice([1000, 3 * MINUTE_MS, HOUR_MS, 11 * HOUR_MS, 11 * HOUR_MS])
    if model.now_ms - history.engine.caught_up_at_ms > HOUR_MS:
        if history.has_outage and random.random() < 0.5:
            history.engine.kill()
        else:
            history.engine.poll_shards(is_complete=True)


def _simulate_outage(history, random):
    random.choice([history.engine.stop, history.engine.kill])()
    _put_records(history.model, random)
    history.model.now_ms += random.choice([25, 64]) * HOUR_MS


def _kill_recorder_in_write(history, random):
    with history.archive.store.inject_crash(random.randint(0, 6)):
        history.engine.poll_shards(is_complete=True)
    history.engine.kill()


def _compact_archive(history, random):
    with history.archive.store.inject_crash(random.choice([10**6, random.randint(0, 12)])):
        compact(history.archive, min_age=timedelta(0))


def _record_stream(history, random, uses_compaction):
    model, engine = history.model, history.engine
    engine.start_recording()
    if not history.has_outage:
        engine.poll_shards(is_complete=True)
    actions = {  # By name: the weight, and the function.
        "put": (8, lambda: _put_records(model, random)),
        "wait": (5, lambda: _advance_time(history, random)),
        "poll": (6, lambda: engine.poll_shards(is_complete=random.random() < 0.5)),
        "reshard": (2, lambda: model.reshard(random)),
        "stop": (1, engine.stop),
        "crash": (2, lambda: _kill_recorder_in_write(history, random)),
        "lose leases": (1, engine.delete_lease_table),
        "outage": (2 if history.has_outage else 0, lambda: _simulate_outage(history, random)),
        "compact": (2 if uses_compaction else 0, lambda: _compact_archive(history, random)),
    }
    for name in random.choices(list(actions), [weight for weight, _ in actions.values()], k=random.randint(5, 30)):
        history.log.append(f"{model.now_ms} {name}")
        actions[name][1]()
    history.is_caught_up = random.random() < 0.7
    if history.is_caught_up:
        engine.poll_shards(is_complete=True)
    if random.random() < 0.7:
        engine.stop()
    elif random.random() < 0.5:
        history.is_caught_up = False
    if not history.is_caught_up:
        _put_records(model, random)
        model.now_ms += random.choice([0, HOUR_MS])


def _convert_to_release_2(history):
    """Remove the objects and fields that release 2.0.0 did not write."""
    history.log.append("convert to release 2")
    objects = history.archive.store.objects
    for key, content in list(objects.items()):
        if "manifest" in key or "/child-" in key:
            del objects[key]
        elif key.endswith(".json"):
            fields = {name: value for name, value in json.loads(content).items() if name not in _FIELDS_AFTER_RELEASE_2}
            if key.endswith("/watermark.json") and key.replace("watermark", "end") in objects:
                # That release wrote no watermark after its shard had closed.
                fields["at"] = min(fields["at"], history.model.shards[key.split("/")[2]].closed_at_ms)
            objects[key] = json.dumps(fields).encode()


def _expire_objects(history, random):
    """Apply an S3 lifecycle rule, which expires the objects of whole UTC dates."""
    store = history.archive.store
    cutoff_ms = (history.model.now_ms // DAY_MS - random.randint(1, 2)) * DAY_MS
    if expired_keys := [key for key in store.objects if store.modified_times_ms[key] < cutoff_ms]:
        history.log.append(f"expire before {cutoff_ms}")
        history.has_expiry = True
        store.delete_objects(expired_keys)


def _delete_random_objects(history, random):
    keys = sorted(history.archive.store.objects)
    is_release_2 = not history.archive.has_manifest()
    match random.choice(["objects", "objects", "prefix", "shard", "copy"]):
        case "objects":
            deleted_keys = random.sample(keys, min(len(keys), random.randint(1, 3)))
        case "prefix":
            parts = random.choice(keys).split("/")
            prefix = "/".join(parts[: random.randint(2, max(len(parts) - 1, 2))])
            deleted_keys = [key for key in keys if key.startswith(prefix)]
        case "shard":
            shard = random.choice(list(history.model.shards.values()))
            names = [shard.description.id, *(f"/{record.sequence}-" for record in shard.records)]
            deleted_keys = [key for key in keys if any(name in key for name in names)]
        case "copy":
            deleted_keys = keys[random.randrange(len(keys)) :]
    if is_release_2:
        # No other object of that release records a retention gap, and only an index tells its chunks from legacy ones.
        deleted_keys = [key for key in deleted_keys if "/gap-" not in key]
        if not any("/index/" in key or "/shards/" in key for key in set(keys) - set(deleted_keys)):
            return
    history.log.append(f"delete {deleted_keys}")
    history.deleted_objects = {key: history.archive.store.objects.pop(key) for key in deleted_keys}
