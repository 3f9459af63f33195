"""A user record's position in its shard."""

from typing import Annotated

import msgspec

SequenceNumber = Annotated[str, msgspec.Meta(pattern=r"\A(0|[1-9][0-9]{0,128})\Z")]

_MAX_SUB_SEQUENCE_NUMBER = 2**31 - 1


class Position(msgspec.Struct, frozen=True):
    """Sequence numbers exceed 128 bits, so they are stored as text. Positions compare numerically."""

    sequence_number: SequenceNumber
    sub_sequence_number: int = 0

    @classmethod
    def from_sequence_end(cls, sequence: int) -> Position:
        """Return the position that follows every user record of the Kinesis record `sequence`."""
        return cls(str(sequence), _MAX_SUB_SEQUENCE_NUMBER)

    @property
    def sequence(self) -> int:
        return int(self.sequence_number)

    def _get_sort_key(self) -> tuple[int, str, int]:
        return len(self.sequence_number), self.sequence_number, self.sub_sequence_number

    def __lt__(self, other: Position) -> bool:
        return self._get_sort_key() < other._get_sort_key()

    def __le__(self, other: Position) -> bool:
        return self._get_sort_key() <= other._get_sort_key()

    def __gt__(self, other: Position) -> bool:
        return other < self

    def __ge__(self, other: Position) -> bool:
        return other <= self
