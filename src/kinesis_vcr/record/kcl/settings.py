"""Translate the settings that boto3 resolved into the daemon's properties and environment."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from botocore.utils import get_environ_proxies

from kinesis_vcr.record.kcl.properties import read_default_properties
from kinesis_vcr.record.options import RecorderOptions
from kinesis_vcr.runtime.errors import VcrError

_AWS_ENDPOINT = re.compile(r"https://[^/]+\.(amazonaws\.com(\.cn)?|api\.aws)/?")
_ENDPOINT_PROPERTIES = "kinesisEndpoint", "dynamoDBEndpoint", "cloudWatchClient.endpointOverride"
_PEM_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----[^-]+-----END CERTIFICATE-----")


def is_aws_endpoint(url: str) -> bool:
    return bool(_AWS_ENDPOINT.fullmatch(url))


def build_daemon_properties(options: RecorderOptions, session: Any, kinesis: Any, dynamodb: Any) -> dict[str, str]:
    """Return the defaults and the user's overrides, with the region and the endpoints of the boto3 clients."""
    properties = read_default_properties() | {
        "streamName": options.stream.name,
        "applicationName": options.application_name,
        "retrievalMode": options.retrieval.upper(),
        "regionName": kinesis.meta.region_name,
        "kinesisEndpoint": kinesis.meta.endpoint_url,
        "dynamoDBEndpoint": dynamodb.meta.endpoint_url,
    }
    if not (is_aws_endpoint(kinesis.meta.endpoint_url) and is_aws_endpoint(dynamodb.meta.endpoint_url)):
        properties["metricsLevel"] = "NONE"
    properties |= options.daemon_overrides
    if properties["metricsLevel"].upper() != "NONE":
        cloudwatch = options.aws.create_client("cloudwatch", session=session)
        properties["cloudWatchClient.endpointOverride"] = cloudwatch.meta.endpoint_url
    return properties


def set_start_time(properties: dict[str, str], start_ms: int) -> None:
    # The two properties set the same field, and whichever the daemon reads last would win.
    del properties["initialPositionInStream"]
    properties["initialPositionInStreamExtended"] = str(start_ms // 1000)


def build_proxy_environment(properties: Mapping[str, str]) -> dict[str, str]:
    """Return the variables that make the Java SDK use the proxy that boto3 uses for each endpoint in `properties`.

    The SDK's asynchronous client reads HTTP_PROXY even for HTTPS, and interprets NO_PROXY in its own way.
    """
    proxy_url, direct_hosts = None, []
    for url in [properties[name] for name in _ENDPOINT_PROPERTIES if name in properties]:
        endpoint = urlsplit(url)
        if endpoint_proxy_url := get_environ_proxies(url).get(endpoint.scheme):
            proxy_url = endpoint_proxy_url if "://" in endpoint_proxy_url else f"http://{endpoint_proxy_url}"
        else:
            direct_hosts.append(endpoint.hostname or "")
    if proxy_url is None:
        return {}
    return {"HTTP_PROXY": proxy_url, "HTTPS_PROXY": proxy_url, "NO_PROXY": ",".join(direct_hosts)}


def read_ca_certificates(session: Any) -> bytes | None:
    """Return the PEM certificates of the CA bundle of the botocore `session`, or None if none is configured."""
    path = session.get_config_variable("ca_bundle") or os.environ.get("REQUESTS_CA_BUNDLE")
    if not path:
        return None
    try:
        # Java rejects a bundle with any other PEM block, such as a key.
        return b"\n".join(_PEM_CERTIFICATE.findall(Path(path).read_bytes())) + b"\n"
    except OSError as error:
        raise VcrError(f"Cannot read the CA bundle {path}: {error.strerror}. Check AWS_CA_BUNDLE.") from error
