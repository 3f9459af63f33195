"""The local Kinesis with limits, faults and counters. `FakeAws` shows how to use it."""

import asyncio
import time
from collections import defaultdict
from itertools import count as count_up
from random import Random

from kinesis_vcr.emulator.fan_out import FanOutKinesisService
from kinesis_vcr.emulator.kinesis import MAX_CALL_BYTES, read_clock_ms, read_page
from kinesis_vcr.emulator.process import REGION
from kinesis_vcr.emulator.streams import MIB, ServiceError, StoredRecord, Stream
from tests.support.fake_aws.settings import ShardCounters, Stored

THROTTLED = "ProvisionedThroughputExceededException"
READ_BYTES_PER_SECOND = 2 * MIB


class TokenBucket:
    """Holds up to one second of tokens. The level can become negative."""

    def __init__(self, rate):
        self.rate = self.level = rate
        self._filled = time.monotonic()

    def refill(self, share=1):
        now = time.monotonic()
        self.level = min(self.rate * share, self.level + (now - self._filled) * self.rate * share)
        self._filled = now
        return self.level


class ShardQuota:
    """The rate limits of one shard."""

    def __init__(self):
        self.records, self.bytes = TokenBucket(1000), TokenBucket(MIB)
        self.polls, self.iterators, self.read_bytes = TokenBucket(5), TokenBucket(5), TokenBucket(READ_BYTES_PER_SECOND)
        self.empty_pages_given = self.poll_count = 0


class SyntheticRecords:
    """A sequence that generates a shard's records on demand."""

    def __init__(self, count, keys, payloads, start, per_second):
        self._count, self._keys, self._payloads = count, keys, payloads
        self._start, self._per_second = start, per_second

    def __len__(self):
        return self._count

    def __getitem__(self, index):
        arrival = self._start + index * 1000 // self._per_second
        return StoredRecord(
            self._keys[index % len(self._keys)], self._payloads[index % len(self._payloads)], arrival, arrival
        )


class LimitedKinesis(FanOutKinesisService):
    empty_page_span_ms = property(lambda self: self.state.settings.empty_page_span_ms)
    iterator_lifetime_seconds = property(lambda self: self.state.settings.iterator_lifetime)
    subscription_seconds = property(lambda self: self.state.settings.subscription_seconds)
    takeover_seconds = property(lambda self: self.state.settings.takeover_seconds)

    def __init__(self, state):
        super().__init__(REGION)
        self.state = state
        self._quotas = defaultdict(ShardQuota)
        self._accepted = defaultdict(int)
        self._stored = defaultdict(list)
        self._reshards = defaultdict(list)

    def get_shards_per_page(self, stream):
        return min(self.state.settings.shards_per_page, (len(stream.shards) + 1) // 2)

    def store(self, stream, entries, sizes):
        settings, counters = self.state.settings, self.state.counters
        order = list(range(len(entries)))
        if settings.shuffle:
            self.state.random.shuffle(order)
        now = read_clock_ms()
        counters.last_put = now / 1000
        counters.first_put = counters.first_put or counters.last_put
        results, writers = [None] * len(entries), {}
        for index in order:
            entry = entries[index]
            shard = stream.route_record(entry.partition_key, entry.explicit_hash_key)
            if shard not in writers:
                writers[shard] = self._make_shard_writer(stream, shard, now)
            results[index] = writers[shard](entry, sizes[index])
        self._accepted[stream] += sum("ShardId" in result for result in results)
        self._reshard_if_due(stream)
        return results

    def _make_shard_writer(self, stream, shard, now):
        """Return the function that takes one call's entries for one shard."""
        settings, chance, stored = self.state.settings, self.state.random.random, self._stored[stream]
        counters = self._get_counters(stream, shard)
        second = counters.per_second.setdefault(now // 1000, [0, 0])
        records, volume = self._quotas[shard].records, self._quotas[shard].bytes
        share = 1 - settings.competing_share
        records.refill(share)
        volume.refill(share)
        error_code = settings.failing_shards.get(shard.id)
        throttled = {"ErrorCode": THROTTLED, "ErrorMessage": f"Rate exceeded for shard {shard.id}."}
        discarded = {"ShardId": shard.id, "SequenceNumber": shard.format_sequence_number(shard.end_offset)}

        def write(entry, size):
            if error_code or (settings.entry_failure_rate and chance() < settings.entry_failure_rate):
                self.state.counters.failed_entries += 1
                return {"ErrorCode": error_code or "InternalFailure", "ErrorMessage": "Internal service failure."}
            if settings.limits:
                # A record that is larger than the bucket needs a full one, and leaves a debt.
                if records.level < 1 or (volume.level < size and volume.level < MIB * share):
                    counters.throttled += 1
                    return throttled
                records.level -= 1
                volume.level -= size
            counters.accepted += 1
            counters.accepted_bytes += size
            second[0] += 1
            second[1] += size
            if not settings.store:
                return discarded
            number = shard.append(entry.partition_key, entry.data, now)
            stored.append(Stored(shard.id, number, entry.partition_key, entry.data, now, entry.explicit_hash_key))
            return {"ShardId": shard.id, "SequenceNumber": number}

        return write

    def get_shard_iterator(self, request):
        stream = self.resolve_stream(request)
        shard = stream.get_shard(request["ShardId"])
        self._check_read_limits(stream, shard, self._quotas[shard].iterators)
        return super().get_shard_iterator(request)

    def poll(self, stream, shard, offset, limit):
        settings, quota = self.state.settings, self._quotas[shard]
        self._check_read_limits(stream, shard, quota.polls, in_debt=quota.read_bytes.refill() <= 0)
        quota.poll_count += 1
        interval = settings.read_throttle_interval
        if settings.limits and interval and quota.poll_count % interval == 0:
            raise ServiceError(THROTTLED, f"Rate exceeded for shard {shard.id} in stream {stream.name}.")
        if not limit:
            return None
        if quota.empty_pages_given < settings.empty_pages:
            quota.empty_pages_given += 1
            return read_page(shard, offset, 0, 0)
        quota.empty_pages_given = 0
        page = read_page(shard, offset, min(limit, settings.records_per_page), MAX_CALL_BYTES)
        size = self._count_read(stream, shard, page)
        if settings.limits:
            # A reply of more than a second's worth is charged in full: 10 MiB blocks reads for 5 s.
            bucket = quota.read_bytes
            bucket.level = -size if size > bucket.rate else bucket.level - size
        return page

    def subscribe(self, request):
        self._check_health(request["ShardId"])
        return super().subscribe(request)

    async def push(self, stream, shard, offset):
        began = time.monotonic()
        page = read_page(shard, offset, self.state.settings.records_per_page, READ_BYTES_PER_SECOND // 5)
        size = self._count_read(stream, shard, page)
        seconds = size / READ_BYTES_PER_SECOND if self.state.settings.limits else 0
        await asyncio.sleep(seconds - (time.monotonic() - began))
        return page

    def _check_health(self, shard_id):
        if code := self.state.settings.failing_shards.get(shard_id):
            raise ServiceError(code, f"Shard {shard_id} cannot be read.")

    def _check_read_limits(self, stream, shard, calls, in_debt=False):
        self._check_health(shard.id)
        if not self.state.settings.limits:
            return
        if in_debt or calls.refill() < 1:
            self._get_counters(stream, shard).reads_throttled += 1
            raise ServiceError(THROTTLED, f"Rate exceeded for shard {shard.id} in stream {stream.name}.")
        calls.level -= 1

    def _count_read(self, stream, shard, page):
        size = sum([len(record.data) for record in page.reply["Records"]])
        counters = self._get_counters(stream, shard)
        counters.records_read += len(page.reply["Records"])
        counters.bytes_read += size
        return size

    def _get_counters(self, stream, shard):
        shards = self.state.counters.shards.setdefault(stream.name, {})
        return shards.get(shard.id) or shards.setdefault(shard.id, ShardCounters())

    def _reshard_if_due(self, stream):
        pending_reshards = self._reshards[stream]
        while pending_reshards and pending_reshards[0][0] <= self._accepted[stream]:
            stream.scale(pending_reshards.pop(0)[1], read_clock_ms())

    def create_aged_stream(self, name, shards, auto, max_record_kib, retention_hours, age_hours):
        stream = self.streams[name] = Stream(
            self.format_arn(name), shards, read_clock_ms() - round(age_hours * 3_600_000)
        )
        stream.max_record_bytes, stream.retention_hours = max_record_kib * 1024, retention_hours
        if auto:
            stream.mode, stream.distribution = "ON_DEMAND", "AUTO"
        return stream.arn

    def reshard(self, name, shards, after_records):
        stream = self.get_stream(name)
        self._reshards[stream].append((self._accepted[stream] + after_records, shards))
        self._reshards[stream].sort()
        self._reshard_if_due(stream)

    def load_records(self, name, records, shard_id):
        stream = self.get_stream(name)
        for key, data, arrival in records:
            (stream.get_shard(shard_id) if shard_id else stream.route_record(key, None)).append(key, data, arrival)

    def load_synthetic_records(self, name, count, size, per_second, keys, start, headers):
        stream = self.get_stream(name)
        duration = (count - 1) * 1000 // per_second + 1
        start = read_clock_ms() - duration if start is None else start
        payloads = [header + Random(0).randbytes(size - len(header)) for header in headers]
        for shard, own_keys in _find_keys_by_shard(stream, keys).items():
            shard.records = SyntheticRecords(count, own_keys, payloads, start, per_second)
        return start, start + duration

    def list_stored_records(self, name):
        return self._stored[self.get_stream(name)]


def _find_keys_by_shard(stream, per_shard):
    keys = {shard: [] for shard in stream.open_shards}
    missing = per_shard * len(keys)
    for number in count_up():
        own = keys[stream.route_record(f"key-{number}", None)]
        if len(own) < per_shard:
            own.append(f"key-{number}")
            missing -= 1
        if not missing:
            break
    return keys
