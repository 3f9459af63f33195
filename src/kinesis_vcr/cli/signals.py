"""Handling of SIGINT, SIGTERM and SIGHUP. Only commands install handlers; the library takes a `threading.Event`."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field

_STOP_SIGNALS = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
# A wrapper such as `timeout` forwards a signal that the whole process group has already received.
_DUPLICATE_SIGNAL_SECONDS = 0.1


@dataclass
class StopRequest:
    """`event` is set by the first stop signal, whose number is `signal_number`."""

    event: threading.Event = field(default_factory=threading.Event)
    signal_number: int | None = None

    @property
    def exit_status(self) -> int:
        """The shell's status for a process that this signal ended, such as 130 for SIGINT."""
        return get_exit_status(self.signal_number or signal.SIGINT)


def get_exit_status(signal_number: int) -> int:
    """Return the shell's exit status for a process that `signal_number` ended."""
    return 128 + signal_number


def exit_immediately(signal_number: int) -> None:
    """End the process with the status of `signal_number`, without waiting for threads or running cleanup."""
    os._exit(get_exit_status(signal_number))


@contextmanager
def handle_stop_signals(handler: Callable[[int], None]) -> Iterator[None]:
    """Call `handler(signal_number)` in the main thread for each stop signal that arrives during the block."""
    previous_handlers = {}
    for number in _STOP_SIGNALS:
        is_under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not is_under_nohup:
            previous_handlers[number] = signal.signal(number, lambda received, _frame: handler(received))
    try:
        yield
    finally:
        for number, previous_handler in previous_handlers.items():
            signal.signal(number, previous_handler)


@contextmanager
def stop_on_signals(on_repeat: Callable[[int], None] | None = exit_immediately) -> Iterator[StopRequest]:
    """Request a graceful stop at the first signal. Each later one calls `on_repeat`, or is ignored if that is None."""
    request = StopRequest()
    first_signal_seconds = 0.0

    def handle_signal(signal_number: int) -> None:
        nonlocal first_signal_seconds
        if request.signal_number is None:
            request.signal_number, first_signal_seconds = signal_number, time.monotonic()
            # The interrupted main thread may hold the event's lock, so setting it here could deadlock.
            threading.Thread(target=request.event.set, daemon=True).start()
        elif on_repeat and time.monotonic() - first_signal_seconds > _DUPLICATE_SIGNAL_SECONDS:
            on_repeat(signal_number)

    with handle_stop_signals(handle_signal):
        yield request


def exit_on_signals() -> AbstractContextManager[None]:
    """Raise SystemExit at the first signal, so that `finally` blocks run. Later signals do not interrupt them."""
    is_exiting = False

    def handle_signal(signal_number: int) -> None:
        nonlocal is_exiting
        if not is_exiting:
            is_exiting = True
            sys.exit(get_exit_status(signal_number))

    return handle_stop_signals(handle_signal)


def ignore_stop_signals() -> AbstractContextManager[None]:
    """Ignore stop signals during the block, in a process whose parent decides when it ends."""
    return handle_stop_signals(lambda _signal_number: None)
