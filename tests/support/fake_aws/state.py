"""What the fake AWS's services share: settings, counters and the faults to come."""

from collections import defaultdict, deque
from random import Random

import msgspec

from tests.support.fake_aws.settings import DROP_REQUEST, Counters, Settings

_FLAKY_ACTIONS = {"PutRecord", "PutRecords", "GetRecords"}
_TRANSIENT_ERROR_CODES = [
    "InternalFailureException",
    "ProvisionedThroughputExceededException",
    "KMSThrottlingException",
]


class SharedState:
    def __init__(self):
        self.settings = Settings()
        self.counters = Counters()
        self.random = Random(self.settings.seed)
        self._scripts = defaultdict(deque)

    def configure(self, changes):
        self.settings = msgspec.convert(msgspec.structs.asdict(self.settings) | changes, Settings)
        if "seed" in changes:
            self.random.seed(self.settings.seed)

    def fail_next(self, action, error, times, after):
        self._scripts[action].extend([None] * after + [error] * times)

    def choose_fault(self, action, denial):
        """Count a call, and return the error code or kind of drop that it is to meet, if any."""
        self.counters.calls[action] = self.counters.calls.get(action, 0) + 1
        if action in self.settings.denied:
            return denial
        if self._scripts[action]:
            return self._scripts[action].popleft()
        if action in _FLAKY_ACTIONS:
            if self.random.random() < self.settings.drop_rate:
                return DROP_REQUEST
            if self.random.random() < self.settings.call_failure_rate:
                return self.random.choice(_TRANSIENT_ERROR_CODES)
        return None

    def count_error(self, code):
        self.counters.errors[code] = self.counters.errors.get(code, 0) + 1
