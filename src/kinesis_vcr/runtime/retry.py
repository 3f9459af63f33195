"""Retry with exponential backoff and jitter."""

import random
import threading
from collections.abc import Callable

lazy import tenacity

from kinesis_vcr.runtime.aws import is_retryable_error

_INITIAL_BACKOFF_SECONDS = 0.1
_MAX_BACKOFF_SECONDS = 4.0
_MAX_DOUBLINGS = 32  # keeps the power finite during a long outage

_process_is_exiting = threading.Event()


def stop_background_retries() -> None:
    """End the retries that have no `stop` event. Python waits for their threads before the process exits."""
    _process_is_exiting.set()


def compute_backoff_seconds(failure_count: int) -> float:
    """Return the delay after `failure_count` consecutive failures (1 or more), for a scheduler that cannot block."""
    delay_seconds = _INITIAL_BACKOFF_SECONDS * 2.0 ** min(failure_count - 1, _MAX_DOUBLINGS)
    return min(delay_seconds, _MAX_BACKOFF_SECONDS) * random.uniform(0.5, 1)


def call_with_retry[Result](
    call: Callable[[], Result],
    *,
    timeout_seconds: float,
    min_attempts: int = 1,
    is_retryable: Callable[[BaseException], bool] = is_retryable_error,
    on_retry: Callable[[BaseException], None] | None = None,
    stop: threading.Event | None = None,
) -> Result:
    """Return the result of `call`, repeating it while it raises an error that `is_retryable` accepts.

    The last error is raised once `timeout_seconds` (which may be `math.inf`) have passed since the first attempt and
    `min_attempts` have been made, or once `stop` is set. Setting `stop` ends the current delay, and one final attempt
    follows. `on_retry` receives each error that will be retried.
    """
    stop_event = stop or _process_is_exiting

    def report_retry(state: tenacity.RetryCallState) -> None:
        if on_retry and state.outcome and (error := state.outcome.exception()):
            on_retry(error)

    def sleep_unless_stopped(delay_seconds: float) -> None:
        stop_event.wait(delay_seconds)

    is_exhausted = tenacity.stop_after_delay(timeout_seconds) & tenacity.stop_after_attempt(min_attempts)
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception(lambda error: isinstance(error, Exception) and is_retryable(error)),
        stop=is_exhausted | tenacity.stop_when_event_set(stop_event),
        wait=lambda state: compute_backoff_seconds(state.attempt_number),
        sleep=sleep_unless_stopped,
        before_sleep=report_retry,
        reraise=True,
    )(call)
