"""Plan the work of `put`: a replay whose source is files."""

from kinesis_vcr.kinesis.target_stream import Target
from kinesis_vcr.replay.options import ReplayOptions
from kinesis_vcr.replay.plan import Plan, ReplayInput, plan_source_replay
from kinesis_vcr.runtime.aws import Aws
from kinesis_vcr.runtime.errors import UsageError
from kinesis_vcr.sources.files import FileSource


def plan_put(
    files: FileSource,
    *,
    target: Target | str | int,
    options: ReplayOptions | None = None,
    state: str | None = None,
    aws: Aws | None = None,
) -> Plan:
    """Plan to send `files`, from `open_files`. The other arguments are those of `plan_replay`.

    A state identifies the input by its content, so it continues after the files were moved and not after an edit.
    """
    options = options or ReplayOptions()
    if options.speed and not files.has_arrival_times:
        raise UsageError("--speed follows arrival times, and some records of the input have none. Use --capacity.")
    replay_input = ReplayInput({"the input's SHA-256": files.digest}, None, lambda _window: files)
    plan = plan_source_replay(replay_input, target=target, options=options, state=state, aws=aws)
    largest, max_record_bytes = files.largest_record, plan.target.max_record_bytes
    if largest and largest.size_bytes > max_record_bytes and not options.transform:
        raise UsageError(
            f"{largest.description}: the record has {largest.size_bytes:,} bytes with its partition key, "
            f"and the target accepts {max_record_bytes:,}. Nothing was sent."
        )
    return plan
