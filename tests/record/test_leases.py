"""Which leases a worker adds and claims, and what they mean for its health."""

from contextlib import ExitStack
from uuid import uuid4

import pytest

from kinesis_vcr.kinesis.shards import Shard
from kinesis_vcr.record.kcl.lease_bootstrap import list_shards_without_lease
from kinesis_vcr.record.kcl.lease_monitor import LeaseMonitor
from kinesis_vcr.record.kcl.lease_table import Lease, SentinelCheckpoint
from kinesis_vcr.record.kcl.worker_id import reserve_worker_id
from kinesis_vcr.record.shard_metrics import ShardMetrics

# The shard a was split into b and c, which were merged into d.
PARENTS = {"a": "", "b": "a", "c": "a", "d": "bc"}


def make_lease(shard_id, owner, counter=1, *, ended=False, parents=()):
    checkpoint = SentinelCheckpoint.SHARD_END if ended else SentinelCheckpoint.TRIM_HORIZON
    return {shard_id: Lease(shard_id, owner, checkpoint, counter, parents)}


def make_monitor(max_lease_count=100):
    return LeaseMonitor("us", 10, stall_seconds=30, max_lease_count=max_lease_count, is_daemon_ready=True)


def list_claimable_ids(monitor, **options):
    return [lease.shard_id for lease in monitor.list_claimable_leases(**options)]


@pytest.mark.parametrize(
    ("listed", "unfinished", "ended", "expected"),
    [
        pytest.param("abcd", "", "", "a", id="a new table"),
        pytest.param("abcd", "a", "", "", id="the daemon will read the parent's end"),
        pytest.param("bcd", "a", "", "bc", id="the parent has expired"),
        pytest.param("d", "a", "", "d", id="two generations have expired"),
        pytest.param("abcd", "", "a", "bc", id="the parent ended without children's leases"),
        pytest.param("abcd", "c", "b", "", id="one parent of a merge is unfinished"),
        pytest.param("abcd", "d", "", "", id="finished leases were deleted"),
        pytest.param("a", "bc", "", "", id="the listing predates the children of a deleted lease"),
        pytest.param("abcd", "b", "", "c", id="a sibling is missing"),
    ],
)
def test_shards_without_lease(listed, unfinished, ended, expected):
    shards = {shard_id: Shard(shard_id, 0, 1, tuple(PARENTS[shard_id])) for shard_id in listed}
    leases = {}
    for shard_id in unfinished + ended:
        leases |= make_lease(shard_id, None, ended=shard_id in ended, parents=tuple(PARENTS[shard_id]))

    assert [shard.id for shard in list_shards_without_lease(shards, leases)] == list(expected)


def test_lease_is_claimed_after_the_failover_time_without_renewal():
    monitor, claims = make_monitor(), []
    static_leases = make_lease("dead", "them") | make_lease("ended", "them", ended=True)
    for now_seconds in range(0, 14, 2):
        monitor.update_leases(static_leases | make_lease("live", "them", counter=now_seconds // 4), now_seconds)
        claims.append(list_claimable_ids(monitor))

    assert claims == [[]] * 5 + [["dead"]] * 2


def test_time_without_a_read_of_the_table_does_not_expire_a_lease():
    monitor = make_monitor()
    for now_seconds in (0, 60):
        monitor.update_leases(make_lease("a", "them"), now_seconds)

    assert list_claimable_ids(monitor) == []


def test_worker_whose_daemon_is_not_ready_claims_nothing_and_is_healthy_only_during_an_index_build():
    monitor = make_monitor()
    monitor.is_daemon_ready = False
    for now_seconds in (0, 6, 12):
        monitor.update_leases(make_lease("a", "them"), now_seconds)
    assert (list_claimable_ids(monitor), monitor.list_problems({}, 12)) == ([], ["no shard has started yet"])

    monitor.is_index_building = True
    monitor.update_leases(make_lease("a", "us"), 1200)
    assert monitor.list_problems({}, 1200) == []


def test_starting_worker_claims_unowned_leases_up_to_its_limit():
    monitor = make_monitor(max_lease_count=2)
    leases = make_lease("a", "us") | make_lease("b", None) | make_lease("c", None) | make_lease("d", "them")
    monitor.update_leases(leases, 0)

    assert list_claimable_ids(monitor, is_starting=True) == ["b"]
    assert list_claimable_ids(monitor) == []


def test_health_requires_progress_on_every_own_shard_without_an_unfinished_parent():
    monitor = make_monitor()
    leases = make_lease("a", "us") | make_lease("stuck", "us")
    leases |= make_lease("child", "us", parents=("b",)) | make_lease("b", "them")
    monitor.update_leases(leases, 0)
    assert monitor.list_problems({}, 0) == ["no shard has started yet"]
    assert monitor.list_problems({"a": ShardMetrics(5)}, 5) == []

    monitor.update_leases(leases, 40)
    assert monitor.list_problems({"a": ShardMetrics(39)}, 40) == ["stuck has made no progress for 40 s"]

    monitor.update_leases(make_lease("a", "them"), 50)
    assert monitor.list_problems({}, 50) == []
    assert monitor.list_problems({}, 90) == ["the lease table cannot be read"]


def test_worker_id_differs_between_live_workers_and_is_reused_after_a_restart():
    table_name = uuid4().hex
    with ExitStack() as second_worker:
        with ExitStack() as first_worker:
            first_id = reserve_worker_id(table_name, first_worker)
            assert reserve_worker_id(table_name, second_worker) != first_id

        assert reserve_worker_id(table_name, second_worker) == first_id
