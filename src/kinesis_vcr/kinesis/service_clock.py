"""The time according to Kinesis. Arrival times come from that clock, and the host's clock may differ from it."""

from typing import Any
lazy from email.utils import parsedate_to_datetime

from kinesis_vcr.model.timestamps import get_now_ms, to_ms

# The Date header is truncated to whole seconds, and a server may cache it for another second.
MAX_CLOCK_ERROR_MS = 2000


def get_service_time_ms(response: dict[str, Any]) -> int:
    """Return the service's current time, given a botocore `response` that has just been received."""
    return estimate_service_time_ms(response["ResponseMetadata"]["HTTPHeaders"].get("date"))


def estimate_service_time_ms(date_header: str | None) -> int:
    """Return the host's time, which is more precise, if it agrees with `date_header`, or else the header's time."""
    host_time_ms = get_now_ms()
    if not date_header:
        return host_time_ms
    date_ms = to_ms(parsedate_to_datetime(date_header))
    return host_time_ms if date_ms <= host_time_ms <= date_ms + MAX_CLOCK_ERROR_MS else date_ms
