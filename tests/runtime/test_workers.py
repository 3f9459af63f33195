"""Local worker processes."""

import multiprocessing
import os
import signal

import pytest

from kinesis_vcr.runtime.workers import Workers


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_worker_ignores_a_stop_signal_that_arrives_while_it_starts(signal_number):
    earlier_children = set(multiprocessing.active_children())

    with Workers(2).open_executor(2) as executor:
        result = executor.submit(abs, -1)
        workers = set(multiprocessing.active_children()) - earlier_children
        for worker in workers:
            os.kill(worker.pid, signal_number)

        assert result.result() == 1
        assert [worker.is_alive() for worker in workers] == [True, True]
