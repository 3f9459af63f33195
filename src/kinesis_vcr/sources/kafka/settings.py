"""The settings of a Kafka client, and their translation to librdkafka properties."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kinesis_vcr.runtime.aws import Aws
from kinesis_vcr.runtime.errors import UsageError

DEFAULT_BOOTSTRAP = "localhost:9092"
DEFAULT_GROUP = "schema-stats"
MSK_IAM = "AWS_MSK_IAM"
MECHANISMS = "PLAIN", "SCRAM-SHA-256", "SCRAM-SHA-512", MSK_IAM

_DEFAULT_PROPERTIES = {
    "bootstrap.servers": DEFAULT_BOOTSTRAP,
    "client.id": "schema-registry-statistics",
    "log_level": 0,  # librdkafka logs to stderr in its own format; errors also reach `error_cb`
    # By default fetching pauses for 1 s whenever the queue is full, and the consumer drains the queue long before that.
    "fetch.queue.backoff.ms": 5,
    "queued.min.messages": 50_000,
    "fetch.wait.max.ms": 100,
    "session.timeout.ms": 10_000,  # also the timeout of a commit
}
_CANONICAL_NAMES = {"sasl.mechanisms": "sasl.mechanism", "metadata.broker.list": "bootstrap.servers"}
_RESERVED_PROPERTIES = {
    "group.id": "Use --group",
    "auto.offset.reset": "Use --oldest",
    "enable.auto.commit": "Offsets are committed only after the result is written",
    "enable.auto.offset.store": "Offsets are committed only after the result is written",
    "enable.partition.eof": "It is needed to detect the end of a partition",
}
_MSK_REGION = re.compile(r"\.kafka(?:-serverless)?\.([a-z0-9-]+)\.amazonaws\.com")


@dataclass(frozen=True, kw_only=True)
class KafkaSettings:
    """How to connect to a cluster. A field that is set takes precedence over the same setting in `properties`."""

    bootstrap: str | None = None  # comma-separated HOST:PORT
    group: str = DEFAULT_GROUP
    user: str | None = None
    password: str | None = field(default=None, repr=False)
    mechanism: str | None = None  # one of MECHANISMS; PLAIN by default if there is a user
    tls: bool = False  # implied by any certificate, and by AWS_MSK_IAM
    ca_certificate: str | Path | None = None
    client_certificate: str | Path | None = None
    client_key: str | Path | None = None  # by default, the key is in the file `client_certificate`
    client_key_password: str | None = field(default=None, repr=False)
    properties: Mapping[str, str] = field(default_factory=dict, repr=False)  # librdkafka's names
    aws: Aws = field(default_factory=Aws)  # the identity for AWS_MSK_IAM

    @property
    def bootstrap_servers(self) -> str:
        return str(self.build_properties()["bootstrap.servers"])

    @property
    def msk_region(self) -> str | None:
        """The region of `aws` if it names one, or else the region in the brokers' host names."""
        match = _MSK_REGION.search(self.bootstrap_servers)
        return self.aws.region or (match[1] if match else None)

    def validate(self) -> None:
        """Raise UsageError if the settings contradict each other or name a missing file."""
        properties = self.build_properties()
        if not self.bootstrap_servers.strip(", ") or not self.group:
            raise UsageError("--bootstrap and --group cannot be empty.")
        for name in sorted(_RESERVED_PROPERTIES.keys() & self.properties.keys()):
            raise UsageError(f"The property {name} cannot be set. {_RESERVED_PROPERTIES[name]}.")
        if self.mechanism and self.mechanism not in MECHANISMS:
            raise UsageError(f"Unsupported --mechanism {self.mechanism!r}: expected one of {', '.join(MECHANISMS)}.")
        if self.mechanism == MSK_IAM and self.user:
            raise UsageError(f"--mechanism {MSK_IAM} uses your AWS identity. Omit --user, or pass --profile.")
        if self.mechanism not in {None, MSK_IAM} and "sasl.username" not in properties:
            raise UsageError(f"--mechanism {self.mechanism} requires --user.")
        if self.user and "sasl.password" not in properties:
            raise UsageError("--user requires a password. Set VCR_KAFKA_PASSWORD, or pass --password.")
        if self.client_key and "ssl.certificate.location" not in properties:
            raise UsageError("--client-key requires --client-cert.")
        paths = {"--cert": self.ca_certificate, "--client-cert": self.client_certificate}
        for flag, path in (paths | {"--client-key": self.client_key}).items():
            if path and not Path(path).is_file():
                raise UsageError(f"{flag} names {path}, which is not a file. Give the path of a PEM file.")

    def build_properties(self) -> dict[str, Any]:
        """Return the librdkafka properties of a consumer, except its callbacks."""
        properties: dict[str, Any] = dict(_DEFAULT_PROPERTIES)
        properties |= {_CANONICAL_NAMES.get(name, name): value for name, value in self.properties.items()}
        field_properties = {
            "bootstrap.servers": self.bootstrap,
            "sasl.username": self.user,
            "sasl.password": self.password,
            "sasl.mechanism": "OAUTHBEARER" if self.mechanism == MSK_IAM else self.mechanism,
            "ssl.ca.location": self.ca_certificate,
            "ssl.certificate.location": self.client_certificate,
            "ssl.key.location": self.client_key,
            "ssl.key.password": self.client_key_password,
        }
        properties |= {name: str(value) for name, value in field_properties.items() if value is not None}
        if "sasl.username" in properties:
            properties.setdefault("sasl.mechanism", "PLAIN")
        if self.client_certificate:
            properties.setdefault("ssl.key.location", str(self.client_certificate))
        return properties | {
            "security.protocol": self._choose_protocol(properties),
            "group.id": self.group,
            "enable.auto.commit": False,
            "enable.auto.offset.store": False,
            "enable.partition.eof": True,
        }

    def _choose_protocol(self, properties: Mapping[str, Any]) -> str:
        """Return `security.protocol`. The fields can add SASL or TLS to the one in `properties`, but not remove it."""
        if "security.protocol" in properties:
            protocol = str(properties["security.protocol"]).upper()
            if protocol not in {"PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL"}:
                return protocol  # librdkafka reports it
            has_sasl, has_tls = protocol.startswith("SASL_"), protocol.endswith("SSL")
        else:
            has_sasl, has_tls = "sasl.mechanism" in properties, any(name.startswith("ssl.") for name in properties)
        requires_tls = self.tls or self.ca_certificate or self.client_certificate or self.mechanism == MSK_IAM
        transport = "SSL" if has_tls or requires_tls else "PLAINTEXT"
        return f"SASL_{transport}" if has_sasl or self.user or self.mechanism else transport


def parse_property(text: str, origin: str) -> tuple[str, str]:
    """Split NAME=VALUE. An error names `origin` in place of `text`, which may hold a secret."""
    name, separator, value = text.partition("=")
    if not separator or not re.fullmatch(r"[\w.-]+", name.strip()):
        raise UsageError(f"{origin} is not of the form NAME=VALUE.")
    return name.strip(), value.strip()


def read_properties(path: str) -> dict[str, str]:
    """Read a file with a NAME=VALUE per line. Blank lines and lines that start with # are ignored."""
    try:
        lines = Path(path).read_text(encoding="utf-8-sig").split("\n")
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeError:
        raise UsageError(f"{path} is not UTF-8 text.") from None
    return dict(
        parse_property(line, f"Line {line_number} of {path}")
        for line_number, line in enumerate(lines, start=1)
        if line.strip() and not line.lstrip().startswith("#")
    )
