"""Kafka brokers on loopback: librdkafka's built-in one, and a real one.

with BuiltInBroker() as broker:
    topic = broker.create_topic([b"value", None, KafkaMessage(b"bare", headers=[...], partition=2)])
    run_statistics(broker, topic, "--stop-at-end")

ApacheBroker needs Java and Maven. It fetches its jars once, into build/kafka.
"""

import ipaddress
import socket
import subprocess
from contextlib import ExitStack
from datetime import UTC, datetime, timedelta
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple
from uuid import uuid4

from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewTopic
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from kinesis_vcr.analysis.schemas.count import count_schemas
from kinesis_vcr.sources.kafka.settings import KafkaSettings
from kinesis_vcr.sources.kafka.topic import open_topic
from tests.support.commands import run, wait_until

COMMAND = "schema-registry-statistics"
PARTITION_COUNT = 4  # what the built-in broker gives every topic
USER, PASSWORD = "alice", "correct horse"

_KAFKA_VERSION = "4.4.0"
_JARS = Path(__file__).parents[2] / "build" / "kafka" / _KAFKA_VERSION
_POM = f"""<project><modelVersion>4.0.0</modelVersion>
<groupId>tests</groupId><artifactId>broker</artifactId><version>0</version>
<dependencies><dependency>
<groupId>org.apache.kafka</groupId><artifactId>kafka_2.13</artifactId><version>{_KAFKA_VERSION}</version>
</dependency></dependencies></project>"""


class KafkaMessage(NamedTuple):
    value: bytes | None
    key: bytes | None = None
    headers: list | None = None
    partition: int = 0
    timestamp_ms: int = 0  # 0 for the current time


class Broker:
    address: str

    def create_topic(self, messages=()):
        """Create a topic with these messages, and return its name."""
        name = f"topic-{uuid4().hex[:12]}"
        self._create_partitions(name)
        self.send_messages(name, messages)
        return name

    def send_messages(self, topic, messages):
        """Each of `messages` is a KafkaMessage, or a value for partition 0."""
        for message in messages:
            fields = message if isinstance(message, KafkaMessage) else KafkaMessage(message)
            value, key, headers, partition, timestamp_ms = fields
            while len(self._producer) > 50_000:
                self._producer.poll(0.01)
            self._producer.produce(topic, value, key, partition, None, None, timestamp_ms, headers)
        assert self._producer.flush(60) == 0

    def fetch_committed_offsets(self, topic, group="schema-stats"):
        """Return the offsets of `group`, by partition."""
        with Consumer({"bootstrap.servers": self.address, "group.id": group}) as consumer:
            results = consumer.committed([TopicPartition(topic, n) for n in range(PARTITION_COUNT)], timeout=30)
        return {entry.partition: entry.offset for entry in results if entry.offset >= 0}


class BuiltInBroker(Broker):
    """librdkafka's mock broker. It runs as long as the client that started it, and retains 5 MB per partition."""

    def __enter__(self):
        self._producer = Producer({"test.mock.num.brokers": 1, "log_level": 3})
        (broker,) = self._producer.list_topics(timeout=30).brokers.values()
        self.address = f"{broker.host}:{broker.port}"
        return self

    def __exit__(self, *_):
        self._producer = None

    def _create_partitions(self, name):
        self._producer.list_topics(name, timeout=30)


class ApacheBroker(Broker):
    """One KRaft node. `addresses` has a listener for each security protocol, and `certificate` is theirs."""

    def __enter__(self):
        with ExitStack() as stack:
            self._directory = Path(stack.enter_context(TemporaryDirectory(prefix="kafka-")))
            protocols = ["PLAINTEXT", "SSL", "SASL_PLAINTEXT", "SASL_SSL", "CONTROLLER"]
            self.addresses = dict(zip(protocols, allocate_addresses(len(protocols)), strict=True))
            self.address = self.addresses["PLAINTEXT"]
            self.certificate = write_certificate(self._directory / "broker")
            settings = self._directory / "server.properties"
            settings.write_text("".join(f"{name}={value}\n" for name, value in self._build_settings().items()))
            java = ["java", "-Xmx512m", "-XX:+UseSerialGC", "-cp", self._prepare_class_path()]
            storage = ["kafka.tools.StorageTool", "format", "--standalone", "-t", uuid4().hex[:21] + "A", "-c"]
            subprocess.run([*java, *storage, settings], check=True, capture_output=True)
            self.process = subprocess.Popen([*java, "kafka.Kafka", settings], stderr=subprocess.DEVNULL)
            stack.callback(self.process.wait)
            stack.callback(self.process.kill)
            wait_until(self._is_listening)
            self._producer = Producer({"bootstrap.servers": self.address, "linger.ms": 20, "log_level": 2})
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *_):
        self._producer = None
        self._stack.close()

    def _create_partitions(self, name):
        admin = AdminClient({"bootstrap.servers": self.address})
        admin.create_topics([NewTopic(name, PARTITION_COUNT)])[name].result(60)
        wait_until(lambda: admin.list_topics(name, timeout=30).topics[name].partitions)

    def _prepare_class_path(self):
        return f"{_fetch_jars()}/*"

    def _is_listening(self):
        assert self.process.poll() is None, "the broker exited during startup"
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", int(self.address.split(":")[1]))) == 0

    def _build_settings(self):
        listeners = ",".join(f"{protocol}://{address}" for protocol, address in self.addresses.items())
        login = f'org.apache.kafka.common.security.plain.PlainLoginModule required user_{USER}="{PASSWORD}";'
        return {
            "process.roles": "broker,controller",
            "node.id": 1,
            "listeners": listeners,
            "advertised.listeners": listeners,
            "listener.security.protocol.map": ",".join(
                f"{name}:{name.replace('CONTROLLER', 'PLAINTEXT')}" for name in self.addresses
            ),
            "controller.listener.names": "CONTROLLER",
            "controller.quorum.bootstrap.servers": self.addresses["CONTROLLER"],
            "log.dirs": self._directory / "data",
            "offsets.topic.replication.factor": 1,
            "offsets.topic.num.partitions": 1,
            "transaction.state.log.replication.factor": 1,
            "transaction.state.log.min.isr": 1,
            "transaction.state.log.num.partitions": 1,
            "group.initial.rebalance.delay.ms": 0,
            "sasl.enabled.mechanisms": "PLAIN",
            "listener.name.sasl_ssl.plain.sasl.jaas.config": login,
            "listener.name.sasl_plaintext.plain.sasl.jaas.config": login,
            "ssl.keystore.type": "PEM",
            "ssl.keystore.location": self.certificate.with_suffix(".key"),
        }


def run_statistics(broker, topic, *arguments, **options):
    return run(COMMAND, "--bootstrap", broker.address, "--topic", topic, *arguments, **options)


def count_topic(broker, topic, options=None, **read_options):
    """Count `topic` in this process, and return the report. No offsets are committed."""
    with open_topic(KafkaSettings(bootstrap=broker.address), topic, **read_options) as source:
        return count_schemas(source, options)


def allocate_addresses(count):
    with ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [f"127.0.0.1:{server.getsockname()[1]}" for server in sockets]


def write_certificate(stem):
    """Write a self-signed certificate for 127.0.0.1 to STEM.crt, and with its key to STEM.key. Return STEM.crt."""
    key, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, stem.name)])
    day = timedelta(days=1)
    certificate = (
        x509.CertificateBuilder(name, name, key.public_key(), x509.random_serial_number(), now - day, now + day)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1"))]), False)
        .sign(key, hashes.SHA256())
        .public_bytes(serialization.Encoding.PEM)
    )
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    stem.with_suffix(".key").write_bytes(key.private_bytes(*form) + certificate)
    stem.with_suffix(".crt").write_bytes(certificate)
    return stem.with_suffix(".crt")


def _fetch_jars():
    if not _JARS.exists():
        _JARS.parent.mkdir(parents=True, exist_ok=True)
        with TemporaryDirectory(dir=_JARS.parent) as directory:
            Path(directory, "pom.xml").write_text(_POM)
            fetch = ["mvn", "--quiet", "--batch-mode", "dependency:copy-dependencies", "-DoutputDirectory=jars"]
            subprocess.run(fetch, cwd=directory, check=True)
            Path(directory, "jars").rename(_JARS)
    return _JARS
