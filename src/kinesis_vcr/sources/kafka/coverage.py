"""`TopicCoverage`: which part of a Kafka topic was read. Its methods match those of `Coverage`."""

from dataclasses import dataclass

from kinesis_vcr.model.timestamps import format_time
from kinesis_vcr.model.window import ALL_TIME, Window


@dataclass(frozen=True, kw_only=True)
class TopicCoverage:
    topic: str
    group: str
    window: Window | None  # of message timestamps; an open end is that of ALL_TIME
    opened_at_ms: int
    is_resumed: bool  # some partition started at the group's committed offset
    starts_at_newest: bool
    unread_count: int  # offsets before the ends that the partitions had when the topic was opened
    blocked_partitions: tuple[int, ...]  # in these, reading stopped at an open transaction
    expired_partitions: tuple[int, ...]  # in these, deleted messages may have been in the window
    error_message: str | None

    @property
    def from_start(self) -> bool:
        """Whether reading started at the oldest message of the window, or of the topic if there is no window."""
        return not (self.is_resumed or self.starts_at_newest or self.expired_partitions)

    @property
    def reached_end(self) -> bool:
        return self.unread_count == 0

    def list_caveats(self) -> list[str]:
        """Return a sentence for each reason, other than the caller's request, why messages were not read."""
        caveats = []
        if self.is_resumed:
            caveats.append(
                f"Messages that the group {self.group} had already consumed are excluded. A new --group reads all."
            )
        if self.error_message:
            caveats.append(f"Partial result: {self.error_message}")
        return caveats + [f"Partial result: {reason}." for reason in self._list_unreadable_ranges()]

    def list_gate_failures(self) -> list[str]:
        """Return why finding nothing in the topic proves nothing."""
        reasons = self._list_unreadable_ranges()
        if self.error_message:
            reasons.append("reading failed")
        if self.is_resumed or self.starts_at_newest:
            reasons.append("reading did not start at the oldest message, which requires a new --group and --oldest")
        if not self.reached_end and not self.blocked_partitions:
            reasons.append("reading stopped before the topic's end")
        if self.window and self.window.start_ms >= self.opened_at_ms:
            reasons.append("the window is in the future")
        return reasons

    def format_bounds(self) -> dict[str, str | None]:
        """Return the window's `start` and `end` as text, with None for an open one."""
        window = self.window or ALL_TIME
        return {
            "start": None if window.start_ms == ALL_TIME.start_ms else format_time(window.start_ms),
            "end": None if window.end_ms == ALL_TIME.end_ms else format_time(window.end_ms),
        }

    def to_json(self) -> dict[str, object]:
        return {
            "topic": self.topic,
            "window": self.format_bounds(),
            "from_start": self.from_start,
            "reached_end": self.reached_end,
        }

    def _list_unreadable_ranges(self) -> list[str]:
        reasons = []
        if self.blocked_partitions:
            partitions = _format_partitions(self.blocked_partitions)
            reasons.append(f"an open transaction in {partitions} blocks reading the messages after its start")
        if self.expired_partitions:
            partitions = _format_partitions(self.expired_partitions)
            reasons.append(f"messages after --from may have been deleted from {partitions}")
        return reasons


def _format_partitions(indexes: tuple[int, ...]) -> str:
    return f"{'partition' if len(indexes) == 1 else 'partitions'} {', '.join(map(str, indexes))}"
