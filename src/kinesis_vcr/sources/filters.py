"""`RecordFilter`: which records a command selects. `sources.matching` evaluates it."""

import re
from collections.abc import Collection
from dataclasses import dataclass, field

from kinesis_vcr.model.shard_graph import normalize_shard_id
from kinesis_vcr.payloads.registries import Registries
from kinesis_vcr.runtime.errors import UsageError
lazy from kinesis_vcr.sources.lambda_failure import LambdaFailure

_SEQUENCE_NUMBER = re.compile(r"[0-9]{1,129}")
_REPEATABLE_FLAGS = {
    "shard_ids": "--shard-ids",
    "keys": "--key",
    "grep": "--grep",
    "where": "--where",
    "schema_ids": "--schema",
}


@dataclass(frozen=True, kw_only=True)
class RecordFilter:
    """Conditions that a record must all meet. Plain values, so that it can be sent to a worker.

    A record needs one of `shard_ids`, one of `keys` and one of `schema_ids`, and it must match every pattern in `grep`
    and every expression in `where`. Each of these may also be a single string.
    """

    shard_ids: Collection[str] = ()
    keys: Collection[str] = ()
    from_sequence: str | None = None  # inclusive, in one shard
    to_sequence: str | None = None  # inclusive
    lambda_failure: LambdaFailure | None = None  # sets the shard and the sequence range
    grep: Collection[str] = ()
    where: Collection[str] = ()
    schema_ids: Collection[str] = ()
    sample: float | None = None  # the share of partition keys, above 0 and at most 1
    registries: Registries = field(default_factory=Registries)  # for decoding the payloads that are searched

    def __post_init__(self) -> None:
        for name, flag in _REPEATABLE_FLAGS.items():
            self._set_field(name, _normalize_values(getattr(self, name), flag))
        shard_ids = set(map(normalize_shard_id, self.shard_ids))
        self._set_field("shard_ids", tuple(sorted(shard_ids)))
        self._set_field("from_sequence", _normalize_sequence_number(self.from_sequence, "--from-sequence"))
        self._set_field("to_sequence", _normalize_sequence_number(self.to_sequence, "--to-sequence"))
        if self.lambda_failure:
            self._apply_lambda_failure(self.lambda_failure)
        if self.from_sequence and self.to_sequence and int(self.from_sequence) > int(self.to_sequence):
            raise UsageError("--from-sequence is greater than --to-sequence.")
        if self.has_sequence_range and len(self.shard_ids) > 1:
            raise UsageError("Sequence numbers are ordered only within a shard. Give one shard in --shard-ids.")
        if self.sample is not None and not 0 < self.sample <= 1:
            raise UsageError(f"--sample {self.sample * 100:g}% is out of range. Give above 0% and at most 100%.")

    def __bool__(self) -> bool:
        return bool(self.to_arguments())

    @property
    def has_sequence_range(self) -> bool:
        return bool(self.from_sequence or self.to_sequence)

    def to_arguments(self) -> dict[str, str]:
        """Return the conditions that are set, by flag. Replay states store this, so its format must not change."""
        arguments = {flag: str(list(getattr(self, name) or "") or "") for name, flag in _REPEATABLE_FLAGS.items()}
        arguments |= {
            "--shard-ids": ",".join(self.shard_ids),
            "--from-sequence": self.from_sequence or "",
            "--to-sequence": self.to_sequence or "",
            "--sample": f"{self.sample * 100:.12g}%" if self.sample else "",
        }
        return {flag: value for flag, value in arguments.items() if value}

    def _apply_lambda_failure(self, failure: LambdaFailure) -> None:
        values = {
            "shard_ids": (failure.shard_id,),
            "from_sequence": failure.first_sequence_number,
            "to_sequence": failure.last_sequence_number,
        }
        for name, value in values.items():
            if getattr(self, name) not in (None, (), value):
                raise UsageError("--lambda-failure sets --shard-ids, --from-sequence and --to-sequence. Omit those.")
            self._set_field(name, value)

    def _set_field(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)


def _normalize_values(values: Collection[object] | str | int, flag: str) -> tuple[str, ...]:
    texts = sorted({str(value) for value in ([values] if isinstance(values, str | int) else values)})
    for text in texts:
        # An unset shell variable gives an empty value, which must not select every record.
        if not text:
            raise UsageError(f"{flag} is empty.")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise UsageError(f"{flag} {text!a} is not valid UTF-8.") from None
    return tuple(texts)


def _normalize_sequence_number(value: str | int | None, flag: str) -> str | None:
    if value is None:
        return None
    digits = str(value).strip().strip('"')
    if not _SEQUENCE_NUMBER.fullmatch(digits):
        raise UsageError(f"{flag} {digits[:140]!r} is not a sequence number, which has up to 129 decimal digits.")
    return str(int(digits))
