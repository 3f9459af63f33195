"""The proxy logic between the recorders and the local AWS: periods of service faults, and breakpoints on writes."""

import asyncio
import json
import threading
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple

from tests.support.proxy import drop_connection, make_error_reply

_AFFECTED_CALL_FRACTION = 0.6
_TOTAL_THROTTLING_SECONDS = 10  # a longer period of throttling affects every call


class Write(NamedTuple):
    kind: str
    shard_id: str | None


class CompletedWrite(NamedTuple):
    time_seconds: float
    worker: object
    shard_id: str


@dataclass(eq=False)
class Breakpoint:
    """Calls `action(worker)` once, before or after the next `write`. It returns whether a held write is forwarded."""

    write: str
    moment: str
    action: Callable
    done: threading.Event = field(default_factory=threading.Event)


@dataclass(eq=False)
class FaultPeriod:
    """A service fault, whose duration counts from the first call that it affects."""

    kind: str
    seconds: float
    start_seconds: float | None = None

    @property
    def has_ended(self):
        return self.start_seconds is not None and time.monotonic() > self.start_seconds + self.seconds


def classify_write(call):
    """Return the `Write` that `call` makes, or None if it is another call."""
    if call.service == "s3" and call.method == "PUT":
        _, prefix, *parts = call.key.split("/")
        if prefix == "shards":
            return Write(parts[1].removesuffix(".json"), parts[0])
        if prefix in {"index", "segments"} and len(parts) == 3:
            return Write(prefix.removesuffix("s"), parts[1].removeprefix("shard="))
        if prefix == "late":
            return Write("marker", None)
        if parts and prefix[0].isdigit():
            return Write("chunk", None)
    if call.target == "UpdateItem" and (checkpoint := call.parameters.get("AttributeUpdates", {}).get("checkpoint")):
        kind = "end-checkpoint" if "SHARD_END" in json.dumps(checkpoint) else "checkpoint"
        return Write(kind, call.parameters["Key"]["leaseKey"]["S"])
    return None


class FaultInjector:
    def __init__(self, seed, progress_write, *, is_holding_markers):
        """A successful write of the kind `progress_write` is appended to `progress`."""
        self.breakpoint = None
        self.fault_periods = []
        self.is_holding_markers = is_holding_markers  # keeps the backlog until every breakpoint on a marker was hit
        self.progress = []
        self._progress_write = progress_write
        self._random = Random(seed)
        self._lock = threading.Lock()

    async def intercept(self, worker, call, forward):
        run, write = worker.current_run, classify_write(call)
        while write and write.kind == "marker" and self.is_holding_markers:
            if self.breakpoint and run.is_intact:
                break
            if run.has_ended:
                return make_error_reply(call, 503, "ServiceUnavailable")
            await asyncio.sleep(0.05)
        if write and run.is_intact and (hit := self._take_breakpoint(write)):
            reply = await self._run_breakpoint(hit, worker, call, forward)
        else:
            reply = await self._apply_fault_period(call, forward)
        if write and write.kind == self._progress_write and reply.status == 200:
            self.progress.append(CompletedWrite(time.monotonic(), worker, write.shard_id))
        return reply

    def _take_breakpoint(self, write):
        with self._lock:
            if not self.breakpoint or self.breakpoint.write != write.kind:
                return None
            hit, self.breakpoint = self.breakpoint, None
            return hit

    async def _run_breakpoint(self, hit, worker, call, forward):
        reply = await forward() if hit.moment == "after" else None
        try:
            should_forward = await asyncio.to_thread(hit.action, worker)
        finally:
            hit.done.set()
        return reply or (await forward() if should_forward else make_error_reply(call, 503, "ServiceUnavailable"))

    async def _apply_fault_period(self, call, forward):
        periods = [period for period in self.fault_periods if period.kind.startswith(call.service)]
        period = next((period for period in periods if not period.has_ended), None)
        if period is None or (period.kind == "s3-lost-replies" and call.method != "PUT"):
            return await forward()
        is_affected = period.start_seconds is None or self._random.random() < _AFFECTED_CALL_FRACTION
        period.start_seconds = period.start_seconds or time.monotonic()
        match period.kind.partition("-")[2]:
            case "outage":
                return make_error_reply(call, 503, "ServiceUnavailable")
            case "throttling" if is_affected or period.seconds > _TOTAL_THROTTLING_SECONDS:
                return make_error_reply(call, 400, "ProvisionedThroughputExceededException")
            case "disconnect":
                return drop_connection()
            case "errors" if is_affected:
                return make_error_reply(call, *self._random.choice([(503, "SlowDown"), (500, "InternalError")]))
            case "lost-replies" if is_affected:
                await forward()
                return make_error_reply(call, 500, "InternalError")
            case "slow":
                reply = await forward()
                await asyncio.sleep(self._random.uniform(0, period.seconds))
                return reply
        return await forward()
