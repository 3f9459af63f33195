"""The handlers of stop signals, exercised by signals to the test's own process."""

import signal
import time

import pytest

from kinesis_vcr.cli.signals import exit_on_signals, handle_stop_signals, stop_on_signals


def test_the_first_signal_requests_a_stop_and_a_later_one_is_a_repeat():
    previous_handler, repeats = signal.getsignal(signal.SIGTERM), []

    with stop_on_signals(on_repeat=repeats.append) as request:
        signal.raise_signal(signal.SIGTERM)
        assert request.event.wait(60)
        time.sleep(0.15)
        signal.raise_signal(signal.SIGINT)

    assert (request.exit_status, repeats) == (143, [signal.SIGINT])
    assert signal.getsignal(signal.SIGTERM) == previous_handler


def test_a_second_signal_does_not_interrupt_cleanup():
    steps = []

    def run_with_cleanup():
        try:
            signal.raise_signal(signal.SIGTERM)
            steps.append("continued")
        finally:
            signal.raise_signal(signal.SIGINT)
            steps.append("cleaned up")

    with pytest.raises(SystemExit) as system_exit, exit_on_signals():
        run_with_cleanup()

    assert (system_exit.value.code, steps) == (143, ["cleaned up"])


def test_sighup_stays_ignored_under_nohup():
    previous_handler, received = signal.signal(signal.SIGHUP, signal.SIG_IGN), []
    try:
        with handle_stop_signals(received.append):
            signal.raise_signal(signal.SIGHUP)
    finally:
        signal.signal(signal.SIGHUP, previous_handler)

    assert received == []
