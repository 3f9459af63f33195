"""`kinesis-vcr play`."""

import sys

import click

from kinesis_vcr.cli import options
from kinesis_vcr.cli.replay_options import ReplayRequest, request_options, yes_option
from kinesis_vcr.cli.run_replay import run_replay
from kinesis_vcr.runtime.errors import VcrError
lazy from kinesis_vcr.runtime.workers import Workers


@click.command(epilog=options.WINDOW_HELP)
@options.use_reader_allocator
@request_options
@yes_option
@options.worker_options
@options.json_option
@options.add_log_options
def play(request: ReplayRequest, assume_yes: bool, workers: Workers, as_json: bool) -> int:
    """Replay a window to the target stream.

    Records keep their keys, and each key its order. It sends as fast as the target's shards allow, and exits 0 only
    when every record was acknowledged. After Ctrl-C or an error it prints the command that continues.

    \b
    Examples:
      kinesis-vcr play 2h --source-stream orders --bucket my-archive --target-stream orders-staging
      kinesis-vcr play 2014-05-01 2014-05-08 --capacity 25% --state may.json
      kinesis-vcr play 2014-05-01T12:00 2014-05-01T13:00 --speed 10x --transform privacy:mask
      kinesis-vcr play 10m --live
    """
    with request.open_plan() as plan:
        plan.check()
        is_interactive = sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()
        if plan.writes_to_source and is_interactive and not assume_yes and not plan.state.is_complete:
            prompt = "The target is the source stream. Write these records to it again?"
            if not click.confirm(prompt, err=True):
                raise VcrError("Nothing was sent.")
        return run_replay(plan, workers, as_json=as_json)
