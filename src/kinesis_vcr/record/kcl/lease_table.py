"""The daemon's lease table, in the layout of every KCL release from 1.x on.

`record` makes a few conditional writes to it, each as the daemon would. Without them the daemon waits up to 30 s on an
empty table, adds its index in a second slow step, and moves no lease for two minutes after its leader has died.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

import msgspec
from botocore.exceptions import ClientError

from kinesis_vcr.kinesis.shards import Shard
from kinesis_vcr.model.position import Position
from kinesis_vcr.runtime.aws import get_error_code, translate_aws_errors
from kinesis_vcr.runtime.errors import VcrError

_CONDITION_FAILED = "ConditionalCheckFailedException"
_NOT_FOUND = "ResourceNotFoundException"


class SentinelCheckpoint(StrEnum):
    """What a lease holds before its first checkpoint and after its last."""

    TRIM_HORIZON = "TRIM_HORIZON"
    LATEST = "LATEST"
    AT_TIMESTAMP = "AT_TIMESTAMP"
    SHARD_END = "SHARD_END"


@dataclass(frozen=True)
class Lease:
    shard_id: str
    owner: str | None
    checkpoint: Position | SentinelCheckpoint
    counter: int  # a live owner increments it every few seconds
    parents: tuple[str, ...] = ()

    @property
    def position(self) -> Position | None:
        return self.checkpoint if isinstance(self.checkpoint, Position) else None

    @property
    def has_ended(self) -> bool:
        return self.checkpoint is SentinelCheckpoint.SHARD_END


def get_default_table_name(stream_name: str) -> str:
    """Return the name that the Java tool uses, so that either tool resumes where the other stopped."""
    return f"kinesis-recorder-{stream_name}"


def format_checkpoint(checkpoint: Position | SentinelCheckpoint) -> str:
    return checkpoint.sequence_number if isinstance(checkpoint, Position) else checkpoint.value


def parse_checkpoint(text: str, sub_sequence_number: int) -> Position | SentinelCheckpoint:
    if text in SentinelCheckpoint:
        return SentinelCheckpoint(text)
    return msgspec.convert({"sequence_number": text, "sub_sequence_number": sub_sequence_number}, Position)


@dataclass(frozen=True)
class LeaseTable:
    dynamodb: Any
    name: str

    def read_leases(self) -> dict[str, Lease] | None:
        """Return the leases in order of shard ID, or None if the table does not exist."""
        items = None
        with translate_aws_errors(f"Cannot read the lease table {self.name}"), _ignore_error_codes(_NOT_FOUND):
            pages = self.dynamodb.get_paginator("scan").paginate(TableName=self.name, ConsistentRead=True)
            items = [item for page in pages for item in page["Items"]]
        if items is None:
            return None
        try:
            # From KCL 3.5, the leader's lock and the workers' statistics share the table.
            leases = [_parse_lease(item) for item in items if item.get("entityType", {}).get("S", "LEASE") == "LEASE"]
        except (KeyError, ValueError, msgspec.ValidationError) as error:
            raise VcrError(
                f"The DynamoDB table {self.name} has a row that is not a KCL lease ({type(error).__name__}: {error}). "
                "Check --application-name."
            ) from error
        return {lease.shard_id: lease for lease in sorted(leases, key=lambda lease: lease.shard_id)}

    def is_building_index(self) -> bool:
        """Return whether DynamoDB is building an index, which the daemon adds to a KCL 1.x table and waits for."""
        with translate_aws_errors(f"Cannot describe the lease table {self.name}"):
            table = self.dynamodb.describe_table(TableName=self.name)["Table"]
        return any(index.get("IndexStatus") == "CREATING" for index in table.get("GlobalSecondaryIndexes", ()))

    def create_table(self, *, deletion_protection: bool) -> None:
        """Create the table and wait until it is active. Another worker may create it first."""
        owner, key = {"AttributeName": "leaseOwner"}, {"AttributeName": "leaseKey"}
        self._try_write(
            "create_table",
            "ResourceInUseException",
            AttributeDefinitions=[key | {"AttributeType": "S"}, owner | {"AttributeType": "S"}],
            KeySchema=[key | {"KeyType": "HASH"}],
            GlobalSecondaryIndexes=[
                {
                    "IndexName": "LeaseOwnerToLeaseKeyIndex",
                    "KeySchema": [owner | {"KeyType": "HASH"}, key | {"KeyType": "RANGE"}],
                    "Projection": {"ProjectionType": "KEYS_ONLY"},
                }
            ],
            BillingMode="PAY_PER_REQUEST",
            DeletionProtectionEnabled=deletion_protection,
        )
        with translate_aws_errors(f"The lease table {self.name} did not become active"):
            waiter = self.dynamodb.get_waiter("table_exists")
            waiter.wait(TableName=self.name, WaiterConfig={"Delay": 1, "MaxAttempts": 600})

    def add_lease(self, shard: Shard, checkpoint: Position | SentinelCheckpoint) -> None:
        """Add a lease for `shard` unless it has one."""
        text, sub_sequence_number = format_checkpoint(checkpoint), 0
        if isinstance(checkpoint, Position):
            sub_sequence_number = checkpoint.sub_sequence_number
        item: dict[str, Any] = {
            "leaseKey": {"S": shard.id},
            "leaseCounter": {"N": "0"},
            "ownerSwitchesSinceCheckpoint": {"N": "0"},
            "checkpoint": {"S": text},
            "checkpointSubSequenceNumber": {"N": str(sub_sequence_number)},
            "startingHashKey": {"S": str(shard.hash_start)},
            "endingHashKey": {"S": str(shard.hash_end)},
        }
        if shard.parents:
            item["parentShardId"] = {"SS": list(shard.parents)}
        self._try_write("put_item", ConditionExpression="attribute_not_exists(leaseKey)", Item=item)

    def claim_lease(self, lease: Lease, worker_id: str) -> bool:
        """Give `lease` to `worker_id`. Return False if it was renewed or taken after it was read."""
        return self._try_write(
            "update_item",
            Key={"leaseKey": {"S": lease.shard_id}},
            ConditionExpression="leaseCounter = :counter",
            UpdateExpression="SET leaseOwner = :owner REMOVE checkpointOwner "
            "ADD leaseCounter :one, ownerSwitchesSinceCheckpoint :one",
            ExpressionAttributeValues={
                ":counter": {"N": str(lease.counter)},
                ":owner": {"S": worker_id},
                ":one": {"N": "1"},
            },
        )

    def release_lease(self, lease: Lease) -> None:
        """Remove the owner of `lease`, so that the next worker need not wait for it to expire."""
        self._try_write(
            "update_item",
            Key={"leaseKey": {"S": lease.shard_id}},
            ConditionExpression="leaseCounter = :counter AND attribute_not_exists(checkpointOwner)",
            UpdateExpression="REMOVE leaseOwner ADD leaseCounter :one",
            ExpressionAttributeValues={":counter": {"N": str(lease.counter)}, ":one": {"N": "1"}},
        )

    def release_leadership(self, worker_id: str, coordinator_table_name: str | None) -> None:
        """Delete the leader's lock if `worker_id` holds it, as the daemon does at the end of a graceful shutdown."""
        with translate_aws_errors("Cannot release the leader lock"), _ignore_error_codes(_CONDITION_FAILED, _NOT_FOUND):
            self.dynamodb.delete_item(
                TableName=coordinator_table_name or f"{self.name}-CoordinatorState",
                Key={"key": {"S": "Leader"}},
                ConditionExpression="ownerName = :owner",
                ExpressionAttributeValues={":owner": {"S": worker_id}},
            )

    def _try_write(self, operation: str, conflict_code: str = _CONDITION_FAILED, **parameters: Any) -> bool:
        """Call `operation`, and return False if it failed with `conflict_code`."""
        with translate_aws_errors(f"Cannot write to the lease table {self.name}"), _ignore_error_codes(conflict_code):
            getattr(self.dynamodb, operation)(TableName=self.name, **parameters)
            return True
        return False


def _parse_lease(item: dict[str, Any]) -> Lease:
    sub_sequence_number = int(item.get("checkpointSubSequenceNumber", {}).get("N", 0))
    return Lease(
        shard_id=item["leaseKey"]["S"],
        owner=item.get("leaseOwner", {}).get("S"),
        checkpoint=parse_checkpoint(item["checkpoint"]["S"], sub_sequence_number),
        counter=int(item["leaseCounter"]["N"]),
        parents=tuple(sorted(item.get("parentShardId", {}).get("SS", ()))),
    )


@contextmanager
def _ignore_error_codes(*codes: str) -> Iterator[None]:
    try:
        yield
    except ClientError as error:
        if get_error_code(error) not in codes:
            raise
