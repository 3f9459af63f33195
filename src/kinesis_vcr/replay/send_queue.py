"""The entries that were read and are not acknowledged, and the choice of which to send next.

Entries occupy *slots* of parallel arrays, so that each operation handles many at once. The entries of one *bucket*,
a narrow hash range that holds all of a key and rarely a second key, form a linked list. A *run* is a prefix of that
list which goes in one request. A bucket has at most one run in flight, and only these orders differ:

- key: a run is one entry.
- eventual: a run is as long as the bucket's *run limit*. The entries that Kinesis stored in order, up to the first
  that it did not, are acknowledged; the others are sent again. The limit grows after a success and shrinks otherwise.
- none: there are no buckets.

Within a target shard the oldest entries go first, which lets a frequent key keep up with the others.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from kinesis_vcr.kinesis.hashing import HASH_PREFIX_SHIFT
from kinesis_vcr.kinesis.put_records import MAX_ENTRIES_PER_REQUEST, PutResult
from kinesis_vcr.replay.entries import Entries
from kinesis_vcr.replay.options import Order
from kinesis_vcr.replay.rate_limiter import ShardRateLimiter

Slots = NDArray[np.intp]

MAX_BYTES_PER_REQUEST = 2 * 1024 * 1024

_SLOT_COUNT = 2**20  # The read-ahead limit keeps the queue shorter. Slot 0 is the null link.
_BUCKET_BITS = 22
_MAX_GENERATION = 2**40
_INITIAL_RUN_LIMIT = 2
_RUN_LIMIT_GROWTH = 1.5
_NO_SLOTS: Slots = np.zeros(0, np.intp)


@dataclass(frozen=True)
class Request:
    """The entries of one PutRecords call. Each run is contiguous."""

    slots: Slots
    is_run_start: NDArray[np.bool_]


class SendQueue:
    def __init__(self, rate_limiter: ShardRateLimiter, order: Order) -> None:
        self._rate_limiter, self._order = rate_limiter, order
        #: The number of the `add` call that filled each slot, or 0 while the slot is free.
        self.generations = np.zeros(_SLOT_COUNT, np.int64)
        self.cursor_indexes = np.zeros(_SLOT_COUNT, np.int32)
        self.fragments = np.empty((_SLOT_COUNT, 2), object)
        self.sizes = np.zeros(_SLOT_COUNT, np.int64)
        self.record_counts = np.zeros(_SLOT_COUNT, np.int32)
        self.payload_sizes = np.zeros(_SLOT_COUNT, np.int32)
        self.hash_prefixes = np.zeros(_SLOT_COUNT, np.uint64)
        self._arrival_times_ms = np.zeros(_SLOT_COUNT, np.int64)
        self._next_slots = np.zeros(_SLOT_COUNT, np.int32)
        self._free_slots = np.arange(_SLOT_COUNT - 1, 0, -1, dtype=np.int32)
        self._free_count = len(self._free_slots)
        self._generation = 0
        self._bucket_tails = np.zeros(2**_BUCKET_BITS, np.int32)
        self._bucket_run_limits = np.zeros(2**_BUCKET_BITS, np.uint16)  # 0 is _INITIAL_RUN_LIMIT.
        # The head of each bucket with no run in flight is in one of these three.
        self._unblocked_slots: list[Slots] = []
        self._early_slots = _NO_SLOTS  # Waiting for the clock of --speed.
        self._ready_slots = _NO_SLOTS  # Waiting for the rate limiter, sorted by `_ready_priorities`.
        self._ready_priorities = np.zeros(0, np.int64)
        #: The earliest arrival time of the entries that were not due at the last `take_requests`.
        self.next_arrival_ms: int | None = None

    def __len__(self) -> int:
        return len(self._free_slots) - self._free_count

    @property
    def is_rate_limited(self) -> bool:
        """Whether the last `take_requests` left entries that only the rate limiter held back."""
        return bool(len(self._ready_slots))

    def add(self, entries: Entries, cursor_index: int) -> Slots:
        """Queue `entries` and return their slots."""
        count = len(entries.sizes)
        self._free_count -= count
        slots = np.sort(self._free_slots[self._free_count : self._free_count + count]).astype(np.intp)
        self._generation += 1
        self.generations[slots], self.cursor_indexes[slots] = self._generation, cursor_index
        self.fragments[slots], self.sizes[slots] = entries.fragments, entries.sizes
        self.record_counts[slots], self.payload_sizes[slots] = entries.record_counts, entries.payload_sizes
        self.hash_prefixes[slots], self._arrival_times_ms[slots] = entries.hash_prefixes, entries.arrival_times_ms
        self._unblocked_slots.append(self._append_to_buckets(slots) if count and self._order != "none" else slots)
        return slots

    def take_requests(self, now_seconds: float, clock_ms: float) -> list[Request]:
        """Return the requests to send now, of entries that arrived by `clock_ms`. Pass each to `apply_result`."""
        self._prioritize_unblocked_slots(clock_ms)
        if not len(self._ready_slots):
            return []
        allowances = self._rate_limiter.refill(now_seconds)
        shard_bounds = np.searchsorted(self._ready_priorities, np.arange(len(allowances) + 1) * _MAX_GENERATION)
        head_counts = np.minimum(np.diff(shard_bounds), allowances)
        shard_indexes = np.repeat(np.arange(len(allowances)), head_counts)
        ready_offsets = shard_bounds[:-1] - (head_counts.cumsum() - head_counts)
        ready_indexes = np.arange(len(shard_indexes)) + ready_offsets[shard_indexes]
        heads = self._ready_slots[ready_indexes]
        if self._order == "eventual":
            max_lengths = (allowances - head_counts + 1)[shard_indexes]
            slots, run_indexes = self._admit_runs(heads, shard_indexes, max_lengths, clock_ms)
        else:
            run_indexes = np.flatnonzero(self._rate_limiter.admit(shard_indexes, self.sizes[heads]))
            slots = heads[run_indexes]
        is_waiting = np.ones(len(self._ready_slots), np.bool_)
        is_waiting[ready_indexes[run_indexes]] = False
        self._ready_slots, self._ready_priorities = self._ready_slots[is_waiting], self._ready_priorities[is_waiting]
        return self._split_into_requests(slots, np.diff(run_indexes, prepend=-1) != 0)

    def apply_result(self, request: Request, result: PutResult) -> NDArray[np.bool_]:
        """Requeue what must be sent again, and return which entries of `request` to pass to `acknowledge`."""
        slots, is_done = request.slots, result.is_stored
        if self._order == "eventual":
            is_done = self._check_run_order(request, result)
        if len(throttled_slots := slots[result.is_throttled]):
            shard_indexes = self._rate_limiter.find_shard_indexes(self.hash_prefixes[throttled_slots])
            self._rate_limiter.reduce_rates(shard_indexes, self.sizes[throttled_slots])
        # If a run fails after its first entry, acknowledging the entries before the failure unblocks the rest.
        self._unblocked_slots.append(slots[request.is_run_start & ~is_done])
        return is_done

    def acknowledge(self, slots: Slots) -> None:
        """Free `slots`, and unblock the entries that follow them in their buckets."""
        self.generations[slots], self.fragments[slots] = 0, None
        if self._order != "none":
            next_slots = self._next_slots[slots].astype(np.intp)
            self._bucket_tails[self._get_buckets(slots[next_slots == 0])] = 0
            self._unblocked_slots.append(next_slots[self.generations[next_slots] != 0])
        self._free_slots[self._free_count : self._free_count + len(slots)] = slots
        self._free_count += len(slots)

    def rebuild_priorities(self) -> None:
        """Call this after the rate limiter's shards have changed."""
        self._unblocked_slots.append(self._ready_slots)
        self._ready_slots, self._ready_priorities = _NO_SLOTS, self._ready_priorities[:0]

    def _get_buckets(self, slots: Slots) -> NDArray[np.int64]:
        return (self.hash_prefixes[slots] >> np.uint64(HASH_PREFIX_SHIFT - _BUCKET_BITS)).view(np.int64)

    def _append_to_buckets(self, slots: Slots) -> Slots:
        """Link `slots`, which are in source order, into their buckets. Return those whose bucket was empty."""
        buckets = self._get_buckets(slots)
        order = np.argsort(buckets * len(slots) + np.arange(len(slots)))
        buckets, slots = buckets[order], slots[order]
        starts = np.flatnonzero(np.diff(buckets, prepend=-1))
        buckets, heads, tails = buckets[starts], slots[starts], slots[np.append(starts[1:], len(slots)) - 1]
        self._next_slots[slots[:-1]] = slots[1:]
        self._next_slots[tails] = 0
        previous_tails = self._bucket_tails[buckets]
        self._next_slots[previous_tails] = heads  # The link of slot 0 is never read.
        self._bucket_tails[buckets] = tails
        unblocked_slots: Slots = heads[previous_tails == 0]
        return unblocked_slots

    def _prioritize_unblocked_slots(self, clock_ms: float) -> None:
        slots = np.concatenate([self._early_slots, *self._unblocked_slots])
        is_due = self._arrival_times_ms[slots] <= clock_ms
        slots, self._early_slots, self._unblocked_slots = slots[is_due], slots[~is_due], []
        self.next_arrival_ms = int(self._arrival_times_ms[self._early_slots].min()) if len(self._early_slots) else None
        if not len(slots):
            return
        priorities = self._compute_priorities(slots, self._rate_limiter.find_shard_indexes(self.hash_prefixes[slots]))
        priorities = np.concatenate([self._ready_priorities, priorities])
        order = np.argsort(priorities, kind="stable")
        self._ready_priorities, self._ready_slots = priorities[order], np.concatenate([self._ready_slots, slots])[order]

    def _compute_priorities(self, slots: Slots, shard_indexes: NDArray[np.intp]) -> NDArray[np.int64]:
        """Return sort keys that order `slots` by target shard, and then from oldest to newest."""
        return shard_indexes * _MAX_GENERATION + self.generations[slots]

    def _get_run_limits(self, heads: Slots) -> NDArray[np.intp]:
        run_limits = self._bucket_run_limits[self._get_buckets(heads)].astype(np.intp)
        return np.where(run_limits, run_limits, _INITIAL_RUN_LIMIT)

    def _admit_runs(
        self, heads: Slots, shard_indexes: NDArray[np.intp], max_lengths: NDArray[np.int64], clock_ms: float
    ) -> tuple[Slots, NDArray[np.intp]]:
        """Extend `heads` to runs within the rate limits. Return the slots, and for each the index of its head."""
        max_lengths = np.minimum(max_lengths, self._get_run_limits(heads))
        slots, run_indexes = heads, np.arange(len(heads))
        slots_by_depth, run_indexes_by_depth = [slots], [run_indexes]
        while len(slots):
            slots = self._next_slots[slots].astype(np.intp)
            continues = (slots != 0) & (max_lengths[run_indexes] > len(slots_by_depth))
            continues &= self._arrival_times_ms[slots] <= clock_ms
            slots, run_indexes = slots[continues], run_indexes[continues]
            slots_by_depth.append(slots)
            run_indexes_by_depth.append(run_indexes)
        slots, run_indexes = np.concatenate(slots_by_depth), np.concatenate(run_indexes_by_depth)
        # Generations never decrease along a run and the sorts are stable, so each run stays a prefix, in order.
        order = np.argsort(self._compute_priorities(slots, shard_indexes[run_indexes]), kind="stable")
        order = order[self._rate_limiter.admit(shard_indexes[run_indexes[order]], self.sizes[slots[order]])]
        order = order[np.argsort(run_indexes[order], kind="stable")]
        return slots[order], run_indexes[order]

    def _check_run_order(self, request: Request, result: PutResult) -> NDArray[np.bool_]:
        """Return which entries were stored in order with all earlier ones of their run, and adjust the run limits."""
        starts = np.flatnonzero(request.is_run_start)
        lengths = np.diff(starts, append=len(request.slots))
        is_error = ~result.is_stored | ~(request.is_run_start | result.compare_sequence_numbers())
        error_counts = is_error.cumsum()
        is_done: NDArray[np.bool_] = error_counts == np.repeat((error_counts - is_error)[starts], lengths)
        done_counts = np.add.reduceat(is_done, starts, dtype=np.intp)
        heads = request.slots[starts]
        grown_limits = np.maximum(self._get_run_limits(heads), np.ceil(lengths * _RUN_LIMIT_GROWTH))
        run_limits = np.where(done_counts == lengths, grown_limits, done_counts)
        self._bucket_run_limits[self._get_buckets(heads)] = run_limits.clip(1, MAX_ENTRIES_PER_REQUEST)
        return is_done

    def _split_into_requests(self, slots: Slots, is_run_start: NDArray[np.bool_]) -> list[Request]:
        """Divide `slots` among as few requests as possible, without dividing a run."""
        run_bounds = np.append(np.flatnonzero(is_run_start), len(slots))
        byte_offsets = np.append(0, self.sizes[slots].cumsum())[run_bounds]
        cuts = [0]
        while (first := cuts[-1]) < len(run_bounds) - 1:
            by_count = run_bounds.searchsorted(run_bounds[first] + MAX_ENTRIES_PER_REQUEST, "right") - 1
            by_size = byte_offsets.searchsorted(byte_offsets[first] + MAX_BYTES_PER_REQUEST, "right") - 1
            cuts.append(max(int(min(by_count, by_size)), first + 1))
        return [Request(slots[start:end], is_run_start[start:end]) for start, end in pairwise(run_bounds[cuts])]
