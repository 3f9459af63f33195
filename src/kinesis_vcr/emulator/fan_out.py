"""Enhanced fan-out: registered consumers and their subscriptions."""

import asyncio
import time
from collections.abc import AsyncIterator

from kinesis_vcr.emulator import protocol
from kinesis_vcr.emulator.kinesis import (
    MAX_PAGE_RECORDS,
    KinesisService,
    Page,
    find_starting_offset,
    read_clock_ms,
    read_page,
    register_action,
)
from kinesis_vcr.emulator.protocol import Json
from kinesis_vcr.emulator.streams import MIB, ServiceError, Shard, Stream

_MAX_CONSUMERS = 20
_POLL_INTERVAL_SECONDS = 0.05
_HEARTBEAT_SECONDS = 1.0


class FanOutKinesisService(KinesisService):
    subscription_seconds = 300.0
    takeover_seconds = 5.0

    def __init__(self, region: str) -> None:
        super().__init__(region)
        self.consumers: dict[str, Json] = {}
        self._subscribed_at: dict[tuple[str, Shard], float] = {}

    @register_action
    def register_stream_consumer(self, request: Json) -> Json:
        stream, name = self.resolve_stream(request), request["ConsumerName"]
        others = self._list_consumers(stream.arn)
        if any(other["ConsumerName"] == name for other in others):
            raise ServiceError("ResourceInUseException", f"Consumer {name} under stream {stream.name} already exists.")
        if len(others) >= _MAX_CONSUMERS:
            raise ServiceError("LimitExceededException", f"Stream {stream.name} has {_MAX_CONSUMERS} consumers.")
        created = read_clock_ms() // 1000
        arn = f"{stream.arn}/consumer/{name}:{created}"
        self.consumers[arn] = {
            "ConsumerName": name,
            "ConsumerARN": arn,
            "ConsumerStatus": "ACTIVE",
            "ConsumerCreationTimestamp": created,
            "StreamARN": stream.arn,
        }
        return {"Consumer": {**self.consumers[arn], "ConsumerStatus": "CREATING"}}

    @register_action
    def describe_stream_consumer(self, request: Json) -> Json:
        return {"ConsumerDescription": self._resolve_consumer(request)}

    @register_action
    def list_stream_consumers(self, request: Json) -> Json:
        return {"Consumers": self._list_consumers(self.resolve_stream(request).arn)}

    @register_action
    def deregister_stream_consumer(self, request: Json) -> Json:
        del self.consumers[self._resolve_consumer(request)["ConsumerARN"]]
        return {}

    @register_action
    def delete_stream(self, request: Json) -> Json:
        for consumer in self._list_consumers(self.resolve_stream(request).arn):
            del self.consumers[consumer["ConsumerARN"]]
        return super().delete_stream(request)

    def subscribe(self, request: Json) -> AsyncIterator[bytes]:
        """Return the event stream messages for SubscribeToShard. Errors are raised before the first message."""
        consumer = self._resolve_consumer(request)
        stream = self.resolve_stream(consumer)
        shard, start = stream.get_shard(request["ShardId"]), request["StartingPosition"]
        offset = find_starting_offset(shard, start["Type"], start.get("SequenceNumber"), start.get("Timestamp"))
        subscription, now = (consumer["ConsumerARN"], shard), time.monotonic()
        if subscription in self._subscribed_at and now - self._subscribed_at[subscription] < self.takeover_seconds:
            raise ServiceError("ResourceInUseException", f"This consumer has only just subscribed to {shard.id}.")
        self._subscribed_at[subscription] = now
        return self._iter_events(consumer["ConsumerARN"], stream, shard, offset, now)

    async def push(self, stream: Stream, shard: Shard, offset: int) -> Page:
        return read_page(shard, offset, MAX_PAGE_RECORDS, MIB)

    async def _iter_events(
        self, arn: str, stream: Stream, shard: Shard, offset: int, subscribed_at: float
    ) -> AsyncIterator[bytes]:
        yield protocol.encode_event_message("initial-response", {})
        heartbeat_due = subscribed_at
        while arn in self.consumers and self._subscribed_at[arn, shard] == subscribed_at:
            if time.monotonic() - subscribed_at > self.subscription_seconds:
                return
            if offset >= shard.end_offset and shard.closed_at_ms is None and time.monotonic() < heartbeat_due:
                await asyncio.sleep(_POLL_INTERVAL_SECONDS)
                continue
            stream.expire(read_clock_ms())
            event, next_offset = await self.push(stream, shard, offset)
            continuation = None if next_offset is None else shard.format_continuation_number(next_offset)
            yield protocol.encode_event_message(
                "SubscribeToShardEvent", {**event, "ContinuationSequenceNumber": continuation}
            )
            if next_offset is None:
                return
            offset, heartbeat_due = next_offset, time.monotonic() + _HEARTBEAT_SECONDS

    def _list_consumers(self, stream_arn: str) -> list[Json]:
        return [consumer for consumer in self.consumers.values() if consumer["StreamARN"] == stream_arn]

    def _resolve_consumer(self, request: Json) -> Json:
        if request.get("ConsumerARN") in self.consumers:
            return self.consumers[request["ConsumerARN"]]
        for consumer in self._list_consumers(request.get("StreamARN", "")):
            if consumer["ConsumerName"] == request.get("ConsumerName"):
                return consumer
        raise ServiceError("ResourceNotFoundException", "Consumer not found.")
