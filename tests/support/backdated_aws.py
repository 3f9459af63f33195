"""The local AWS with a Kinesis whose clock, Date header included, is behind the host's until it is reset.

with BackdatedAws(lag_ms=DAY_MS) as aws:
    ...  # records arrive yesterday
    aws.reset_clock()
"""

import os
import signal
import sys

import hypercorn.config

from kinesis_vcr.emulator import fan_out, kinesis, server
from kinesis_vcr.emulator.process import EndpointProcess
from kinesis_vcr.model.timestamps import get_now_ms


class BackdatedAws(EndpointProcess):
    def __init__(self, lag_ms):
        super().__init__("tests.support.backdated_aws", str(lag_ms))

    def reset_clock(self):
        os.kill(self.pid, signal.SIGUSR1)
        self.create_client("kinesis").list_streams()  # the server runs the signal handler before it responds


def main():
    lag_ms = int(sys.argv[1])

    def reset_lag(*_):
        nonlocal lag_ms
        lag_ms = 0

    kinesis.read_clock_ms = fan_out.read_clock_ms = lambda: get_now_ms() - lag_ms
    hypercorn.config.time = lambda: kinesis.read_clock_ms() / 1000
    signal.signal(signal.SIGUSR1, reset_lag)
    server.main()


if __name__ == "__main__":
    main()
