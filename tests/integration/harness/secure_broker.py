"""Apache Kafka with SCRAM users, a mutual-TLS listener, and a listener that checks MSK IAM tokens."""

import subprocess
from pathlib import Path

from confluent_kafka.admin import AdminClient, ScramCredentialInfo, ScramMechanism, UserScramCredentialUpsertion

from tests.integration.harness.servers import allocate_ports, assert_loopback_only
from tests.support.commands import wait_until
from tests.support.kafka import PASSWORD, USER, ApacheBroker

_SCRAM_ITERATIONS = 4096  # Kafka's minimum


class SecureBroker(ApacheBroker):
    """Adds the addresses MTLS and IAM, and SCRAM-SHA-256 and SCRAM-SHA-512 beside PLAIN on both SASL listeners."""

    user, password = USER, PASSWORD

    def __init__(self, certificates):
        self._certificates = certificates

    def create_scram_user(self):
        assert_loopback_only(self.process.pid)
        admin = AdminClient({"bootstrap.servers": self.address})
        # Kafka refuses two alterations of one user in one request.
        for mechanism in [ScramMechanism.SCRAM_SHA_256, ScramMechanism.SCRAM_SHA_512]:
            info = ScramCredentialInfo(mechanism, _SCRAM_ITERATIONS)
            upsertion = UserScramCredentialUpsertion(USER, info, PASSWORD.encode())
            admin.alter_user_scram_credentials([upsertion])[USER].result(60)

        def count_credentials():
            descriptions = admin.describe_user_scram_credentials().result(60)
            return sum(len(description.scram_credential_infos) for description in descriptions.values())

        wait_until(lambda: count_credentials() == 2)

    def _prepare_class_path(self):
        class_path, source = super()._prepare_class_path(), Path(__file__).with_name("IamTokenValidator.java")
        subprocess.run(["javac", "-proc:none", "-cp", class_path, "-d", self._directory, source], check=True)
        return f"{class_path}:{self._directory}"

    def _build_settings(self):
        for listener, port in zip(["MTLS", "IAM"], allocate_ports(2), strict=True):
            self.addresses[listener] = f"127.0.0.1:{port}"
        settings = super()._build_settings()
        protocol_map = settings["listener.security.protocol.map"]
        settings |= {
            "listener.security.protocol.map": protocol_map.replace("MTLS:MTLS", "MTLS:SSL").replace(
                "IAM:IAM", "IAM:SASL_SSL"
            ),
            "listener.name.iam.sasl.enabled.mechanisms": "OAUTHBEARER",
            "listener.name.iam.oauthbearer.sasl.server.callback.handler.class": "IamTokenValidator",
            "listener.name.iam.oauthbearer.sasl.jaas.config": (
                "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required;"
            ),
            "listener.name.mtls.ssl.client.auth": "required",
            "listener.name.mtls.ssl.truststore.type": "PEM",
            "listener.name.mtls.ssl.truststore.location": self._certificates.ca,
            "sasl.enabled.mechanisms": "PLAIN,SCRAM-SHA-256,SCRAM-SHA-512",
        }
        for listener in ["sasl_ssl", "sasl_plaintext"]:
            for mechanism in ["scram-sha-256", "scram-sha-512"]:
                login_module = "org.apache.kafka.common.security.scram.ScramLoginModule required;"
                settings[f"listener.name.{listener}.{mechanism}.sasl.jaas.config"] = login_module
        return settings
