"""The demo's synthetic order events."""

import json
import random
from collections.abc import Iterator
from typing import NamedTuple

from kinesis_vcr.kinesis import kpl

HOT_KEY = "tenant-acme"
INCIDENT_ORDER_ID = 8841

_CUSTOMERS = [*(f"customer-{number}" for number in range(60)), "café-日本"]
_SCHEMA_WEIGHTS = {1: 75, 2: 24.5, 7: 0.5}
_BURST_SECONDS = (1, 4)
_INCIDENT_SECONDS = (2, 5)
# An aggregate whose only user record has the key index 9, although its key table has one entry.
_MALFORMED_AGGREGATE = kpl.frame_message(b"\x0a\x01a\x1a\x06\x08\x09\x1a\x02hi")


class SampleRecord(NamedTuple):
    key: str
    data: bytes


class SampleSecond(NamedTuple):
    kinesis_records: list[SampleRecord]  # to put into the stream
    user_records: list[SampleRecord]  # the same, with the well-formed aggregates unpacked


def generate_traffic(second_count: int = 6) -> Iterator[SampleSecond]:
    """Yield each second's records: orders, aggregates, two bursts of HOT_KEY, and an order that is charged twice."""
    generator = random.Random(0)
    order_ids = iter(range(10_000, 100_000))

    def make_event(key: str, size: int = 0, order_id: int | None = None) -> SampleRecord:
        (schema_id,) = generator.choices(list(_SCHEMA_WEIGHTS), list(_SCHEMA_WEIGHTS.values()))
        order = {"id": order_id or next(order_ids), "total": 129 if order_id else generator.randint(5, 500)}
        event_type = "charged" if order_id else generator.choice(["created", "charged", "shipped"])
        body = json.dumps({"type": event_type, "customer": key, "order": order}).ljust(size)
        return SampleRecord(key, b"\0" + schema_id.to_bytes(4) + body.encode())

    for second in range(second_count):
        records = [make_event(generator.choice(_CUSTOMERS), generator.randint(100, 900)) for _ in range(200)]
        if second in _BURST_SECONDS:
            records += [make_event(HOT_KEY, 5000) for _ in range(198)]
        if second in _INCIDENT_SECONDS:
            records.append(make_event("customer-42", order_id=INCIDENT_ORDER_ID))
        if second == 0:
            records.insert(100, SampleRecord("faulty-producer", _MALFORMED_AGGREGATE))
        # The keys of this aggregate hash to different shards, as with an aggregator that does not group by shard.
        packed_records = [make_event(f"store-{second}-{number}") for number in range(50)]
        aggregate = kpl.pack_aggregate(kpl.UserRecord(key, data) for key, data in packed_records)
        yield SampleSecond([*records, SampleRecord(packed_records[0].key, aggregate)], records + packed_records)
