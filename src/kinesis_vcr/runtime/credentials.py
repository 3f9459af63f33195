"""One set of AWS credentials per identity, shared by every session of a command and by its worker processes.

Resolving a profile can prompt for an MFA code, run a `credential_process` or rotate the refresh token of `aws login`,
so it must not be repeated for each client.
"""

import getpass
import math
import os
import threading
import warnings
from collections.abc import Callable, Hashable
from contextlib import suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

lazy from botocore.credentials import (
    AssumeRoleCredentialFetcher,
    Credentials,
    DeferredRefreshableCredentials,
    RefreshableCredentials,
)
lazy from botocore.exceptions import CredentialRetrievalError, NoCredentialsError
lazy from botocore.loaders import create_loader
lazy from botocore.session import Session
lazy from botocore.utils import JSONFileCache

from kinesis_vcr.runtime.errors import VcrError

_AWS_CLI_CACHE_DIRECTORY = "~/.aws/cli/cache"
# botocore renews credentials at least five minutes before they expire, so a worker's copy outlasts this interval.
_WORKER_REFRESH_INTERVAL = timedelta(seconds=60)


class Identity(NamedTuple):
    """Whose credentials a session uses: those of `profile`, or of `role_arn` as assumed by `profile`."""

    profile: str | None
    region: str | None
    role_arn: str | None = None
    sts_endpoint_url: str | None = None


@dataclass(frozen=True)
class _CacheEntry:
    """Implements botocore's credential provider interface."""

    credentials: Any
    is_expired: Callable[[], bool] = lambda: False

    def load_credentials(self) -> Any:
        return self.credentials


_lock = threading.RLock()
_cache: dict[Hashable, _CacheEntry] = {}
_request_from_parent: Callable[[Identity], Any] | None = None


def create_session(identity: Identity) -> Any:
    """Return a new botocore session with the shared credentials of `identity`, resolving them at first use."""
    session = Session(profile=identity.profile)
    session.register_component("data_loader", _get_model_loader())
    if identity.region:
        session.set_config_variable("region", identity.region)
    # A long-lived program may change its environment or its profiles between calls.
    environment = sorted(item for item in os.environ.items() if item[0].startswith("AWS_"))
    key = identity._replace(region=None), repr(environment), repr(session.full_config)
    with _lock:
        entry = _cache.get(key)
        if entry is None or entry.credentials is None or entry.is_expired():
            entry = _cache[key] = _resolve_credentials(session, identity)
    session.register_component("credential_provider", entry)
    return session


def use_parent_credentials(request_credentials: Callable[[Identity], Any]) -> None:
    """Make this worker process get frozen credentials from `request_credentials` instead of resolving its own."""
    global _request_from_parent
    _request_from_parent = request_credentials


def get_frozen_credentials(session: Any) -> Any:
    """Return the current `access_key`, `secret_key` and `token` of `session`, refreshed if they are about to expire."""
    credentials = session.get_credentials()
    if credentials is None:
        raise NoCredentialsError
    try:
        return credentials.get_frozen_credentials()
    except RuntimeError as error:  # the refresh returned expired credentials
        raise CredentialRetrievalError(provider=credentials.method, error_msg=str(error)) from error


@cache
def _get_model_loader() -> Any:
    """Return the one loader of all sessions: parsing botocore's service models takes longer than a small job."""
    return create_loader(os.environ.get("AWS_DATA_PATH"))


def _resolve_credentials(session: Any, identity: Identity) -> _CacheEntry:
    if _request_from_parent:
        return _CacheEntry(_create_worker_credentials(_request_from_parent, identity))
    if identity.role_arn:
        return _CacheEntry(_assume_role(identity))
    try:
        if _requires_mfa(session):
            return _resolve_mfa_credentials(session)
        if session.get_credentials():
            get_frozen_credentials(session)
    except (OSError, ValueError) as error:  # a missing token file, or a credential_process that prints no JSON
        raise CredentialRetrievalError(provider=f"profile {session.profile or 'default'}", error_msg=error) from error
    return _CacheEntry(session.get_credentials())


def _requires_mfa(session: Any) -> bool:
    """Return whether the session's profile, or one in its `source_profile` chain, assumes a role with MFA."""
    profiles = dict(session.full_config["profiles"])
    name = session.profile or "default"
    while profile := profiles.pop(name, None):
        if "mfa_serial" in profile and "role_arn" in profile:
            return True
        name = profile.get("source_profile")
    return False


def _resolve_mfa_credentials(session: Any) -> _CacheEntry:
    """Prompt for an MFA code, unless the AWS CLI's cache holds unexpired credentials for the role."""

    class AwsCliCache(JSONFileCache):  # type: ignore[misc]  # botocore has no types
        def __setitem__(self, key: str, value: object) -> None:
            with suppress(OSError):  # with a read-only home directory, each command prompts
                super().__setitem__(key, value)

    provider = session.get_component("credential_provider").get_provider("assume-role")
    provider.cache = AwsCliCache(str(Path(_AWS_CLI_CACHE_DIRECTORY).expanduser()))
    try:
        # Without a terminal getpass would warn and read the code from stdin, which may carry records.
        with warnings.catch_warnings(action="error", category=getpass.GetPassWarning):
            frozen = get_frozen_credentials(session)
    except (getpass.GetPassWarning, EOFError) as error:
        raise VcrError(
            f"The AWS profile {session.profile or 'default'!r} needs an MFA code, and none could be read from a "
            "terminal. Run any kinesis-vcr or aws command with this profile in a terminal first: its credentials are "
            f"cached in {_AWS_CLI_CACHE_DIRECTORY}."
        ) from error
    original = session.get_credentials()
    if not isinstance(original, RefreshableCredentials):  # keys in the environment took precedence
        return _CacheEntry(original)
    # botocore would fail 15 minutes before these expire, because it cannot refresh them. Static ones last to the end.
    static = Credentials(frozen.access_key, frozen.secret_key, frozen.token, original.method, frozen.account_id)
    return _CacheEntry(static, lambda: original.refresh_needed(refresh_in=0))


def _assume_role(identity: Identity) -> Any:
    source_session = create_session(Identity(identity.profile, identity.region))
    get_frozen_credentials(source_session)

    def create_sts_client(service: str, **keys: str) -> Any:
        return source_session.create_client(service, endpoint_url=identity.sts_endpoint_url, **keys)

    fetcher = AssumeRoleCredentialFetcher(
        create_sts_client,
        source_session.get_credentials(),
        identity.role_arn,
        {"RoleSessionName": "kinesis-vcr"},
        expiry_window_seconds=math.inf,  # no second cache: the credentials decide when to refresh
    )
    credentials = DeferredRefreshableCredentials(fetcher.fetch_credentials, "assume-role")
    credentials.get_frozen_credentials()
    return credentials


def _create_worker_credentials(request_credentials: Callable[[Identity], Any], identity: Identity) -> Any:
    def fetch_metadata() -> dict[str, str]:
        frozen = request_credentials(identity)
        return {**frozen._asdict(), "expiry_time": (datetime.now(UTC) + _WORKER_REFRESH_INTERVAL).isoformat()}

    return RefreshableCredentials.create_from_metadata(
        fetch_metadata(), fetch_metadata, "parent-process", advisory_timeout=1, mandatory_timeout=1
    )
