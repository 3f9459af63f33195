"""Whatever happens to the recorders, the archive has every accepted record once and in order.

`make chaos` runs the long rounds. CHAOS_SEED picks another plan, and PYTEST_ADDOPTS="-k direct" one engine. A failure
names the directory of the logs.
"""

import base64
import os
from collections import defaultdict

import pytest

from tests.chaos.plan import Scenario, build_long_plan, build_short_plan
from tests.chaos.runner import ChaosRunner
from tests.chaos.traffic import compute_fingerprint

SEED = int(os.environ.get("CHAOS_SEED") or 1)


def format_scenario(scenario):
    return f"{scenario.engine}-{scenario.archive_format}"


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    "scenario",
    [
        Scenario("kcl"),
        pytest.param(Scenario("direct", "parquet", with_compaction=True), marks=pytest.mark.long),
    ],
    ids=format_scenario,
)
def test_short_round(scenario, tmp_path):
    assert run_and_check(scenario, build_short_plan(scenario, SEED), tmp_path) == 11


@pytest.mark.long
@pytest.mark.timeout(3 * 3600)
@pytest.mark.parametrize(
    "scenario", [Scenario(engine, with_compaction=True) for engine in ("direct", "kcl")], ids=format_scenario
)
def test_over_200_faults(scenario, tmp_path):
    assert run_and_check(scenario, build_long_plan(scenario, SEED), tmp_path) > 200


def run_and_check(scenario, plan, log_directory):
    """Return the number of faults injected."""
    with ChaosRunner(scenario, SEED, log_directory) as runner:
        runner.log(f"{scenario}, seed {SEED}, logs in {log_directory}")
        runner.execute_plan(plan)
        status = runner.drain_and_stop()
        lines = runner.run_command("cat", "2d").json_lines()
        verification = runner.run_command("verify", "--read-data", "--against-stream", "--json").json()
        shards = runner.traffic.list_shards()

    assert status["lag_seconds"] == 0
    assert_exactly_once_and_in_order(lines, runner.traffic.accepted)
    assert_parents_come_first(lines, shards)
    assert (verification["ok"], verification["gaps"], verification["records"]) == (True, [], len(lines))
    # The comparison ends at the earliest watermark, a few seconds before the last record.
    assert verification["against_stream"]["records"] > len(lines) / 2
    assert verification["against_stream"]["missing_records"] == 0
    assert [violation for worker in runner.workers for violation in worker.violations] == []
    run_count = sum(len(worker.runs) for worker in runner.workers)
    runner.log(
        f"{runner.fault_counts.total()} faults: {dict(sorted(runner.fault_counts.items()))}. {len(lines):,} records of "
        f"{len(shards)} shards archived, in {run_count} runs of `record` and {runner.compaction_count} of `compact`."
    )
    return runner.fault_counts.total()


def assert_exactly_once_and_in_order(lines, accepted):
    archived = defaultdict(list)
    for line in lines:
        position = line["sequence_number"], line["sub_sequence_number"]
        fingerprint = compute_fingerprint(*position, line["partition_key"], base64.b64decode(line["data"]))
        archived[line["shard_id"]].append(fingerprint)
    assert archived.keys() == accepted.keys()
    for shard_id, fingerprints in accepted.items():
        assert archived[shard_id] == fingerprints, shard_id


def assert_parents_come_first(lines, shards):
    line_indexes = defaultdict(list)
    for index, line in enumerate(lines):
        line_indexes[line["shard_id"]].append(index)
    last_indexes = {}  # of a shard or of any of its ancestors
    for shard in shards:
        last_parent_index = max((last_indexes[parent] for parent in shard.parents), default=-1)
        assert all(index > last_parent_index for index in line_indexes[shard.id]), shard.id
        last_indexes[shard.id] = max(line_indexes[shard.id], default=last_parent_index)
