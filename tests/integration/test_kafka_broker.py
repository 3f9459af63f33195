"""`schema-registry-statistics` against Apache Kafka's authenticated listeners."""

import pytest
from cryptography.hazmat.primitives import serialization

from tests.integration.harness.producers import serialize_orders
from tests.support.commands import run
from tests.support.kafka import COMMAND, KafkaMessage, write_certificate
from tests.support.schema_payloads import frame_number, get_counts

EXPECTED_COUNTS = {"1": 2}


@pytest.fixture
def run_on_listener(kafka_broker):
    topic = kafka_broker.create_topic(KafkaMessage(frame_number(1), partition=index) for index in range(2))

    def run_on_listener(listener, *arguments, **options):
        flags = ["--bootstrap", kafka_broker.addresses[listener], "--cert", kafka_broker.certificate, "--topic", topic]
        return run(COMMAND, *flags, "--stop-at-end", "--json", "--verbose", *arguments, **options)

    return run_on_listener


@pytest.mark.parametrize("mechanism", ["SCRAM-SHA-256", "scram-sha-512"])
def test_scram_checks_the_password(kafka_broker, run_on_listener, mechanism):
    flags = ["--user", kafka_broker.user, "--mechanism", mechanism, "--workers", 2]

    accepted = run_on_listener("SASL_SSL", *flags, env={"VCR_KAFKA_PASSWORD": kafka_broker.password})
    refused = run_on_listener("SASL_SSL", *flags, "--password", "not-the-one", status=1)

    assert get_counts(accepted.json()) == EXPECTED_COUNTS
    assert "Check --user, the password and --mechanism" in refused.stderr
    assert "not-the-one" not in refused.stderr
    assert kafka_broker.password not in accepted.stderr


def test_properties_configure_the_login(kafka_broker, run_on_listener, tmp_path):
    (tmp_path / "client.conf").write_text(f"security.protocol=SASL_SSL\nsasl.password={kafka_broker.password}\n")
    properties = ["-X", "sasl.mechanisms=SCRAM-SHA-512", "-X", f"sasl.username={kafka_broker.user}", "-Xdebug=all"]

    result = run_on_listener("SASL_SSL", "--config", tmp_path / "client.conf", *properties)

    assert get_counts(result.json()) == EXPECTED_COUNTS
    assert kafka_broker.password not in result.stderr


@pytest.mark.parametrize(("listener", "advice"), [("IAM", "Pass --mechanism"), ("SSL", "does not use SASL")])
def test_a_listener_without_the_mechanism_is_explained(run_on_listener, listener, advice):
    assert advice in run_on_listener(listener, "--user", "alice", "--password", "any", status=1).stderr


def test_mutual_tls_requires_a_trusted_client_certificate(run_on_listener, certificates, tmp_path):
    untrusted = write_certificate(tmp_path / "untrusted").with_suffix(".key")

    result = run_on_listener("MTLS", "--client-cert", certificates.client, "--client-key", certificates.client_key)

    assert get_counts(result.json()) == EXPECTED_COUNTS
    assert "requires a client certificate" in run_on_listener("MTLS", status=1).stderr
    assert "requires a client certificate" in run_on_listener("MTLS", "--client-cert", untrusted, status=1).stderr


def test_mutual_tls_with_an_encrypted_key_in_the_certificate_file(run_on_listener, certificates, tmp_path):
    key_pem = serialization.load_pem_private_key(certificates.client_key.read_bytes(), None).private_bytes(
        serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(b"phrase")
    )
    (tmp_path / "client.pem").write_bytes(certificates.client.read_bytes() + key_pem)
    flags = ["--client-cert", tmp_path / "client.pem"]

    result = run_on_listener("MTLS", *flags, env={"VCR_KAFKA_KEY_PASSWORD": "phrase"})

    assert get_counts(result.json()) == EXPECTED_COUNTS
    assert "VCR_KAFKA_KEY_PASSWORD" in run_on_listener("MTLS", *flags, status=1).stderr


def test_msk_iam_signs_the_token_with_the_aws_identity(run_on_listener):
    flags = ["--mechanism", "AWS_MSK_IAM", "--region", "eu-west-1", "--workers", 2]

    def run_with_access_key(access_key, status):
        env = {"AWS_ACCESS_KEY_ID": access_key, "AWS_SECRET_ACCESS_KEY": access_key and "secret"}
        return run_on_listener("IAM", *flags, env=env | {"AWS_EC2_METADATA_DISABLED": "true"}, status=status)

    assert get_counts(run_with_access_key("AKIAALLOWED", 0).json()) == EXPECTED_COUNTS
    assert "kafka-cluster:Connect" in run_with_access_key("AKIADENIED", 1).stderr
    assert "no AWS credentials" in run_with_access_key(None, 1).stderr


def test_statistics_over_sasl_ssl_name_the_schema(kafka_broker, registry_url):
    serialized = serialize_orders(registry_url, "avro", [{"customer": "a", "total": total} for total in range(7)])
    topic = kafka_broker.create_topic(serialized.payloads)

    result = run(
        COMMAND,
        *["--bootstrap", kafka_broker.addresses["SASL_SSL"], "--tls", "--cert", kafka_broker.certificate],
        *["--user", kafka_broker.user, "--topic", topic, "--stop-at-end", "--registry", registry_url, "--json"],
        env={"VCR_KAFKA_PASSWORD": kafka_broker.password},
    )

    (schema,) = result.json()["schemas"]
    assert (schema["id"], schema["records"]) == (str(serialized.schema_id), 7)
    assert {"subject": serialized.subject, "version": 1} in schema["names"]
