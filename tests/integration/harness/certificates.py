"""A private certificate authority whose certificates pass OpenSSL's strict verification."""

import ipaddress
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import NamedTuple

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

_KEY_USAGES = [
    "digital_signature",
    "content_commitment",
    "key_encipherment",
    "data_encipherment",
    "key_agreement",
    "key_cert_sign",
    "crl_sign",
    "encipher_only",
    "decipher_only",
]


class Certificates(NamedTuple):
    """Paths of PEM files. The server certificate is valid for 127.0.0.1 and localhost."""

    ca: Path
    server: Path
    server_key: Path
    client: Path
    client_key: Path


def write_certificates(directory):
    ca_key = ec.generate_private_key(ec.SECP256R1())

    def write_certificate(name, key, extensions):
        now, validity = datetime.now(UTC), timedelta(days=1)
        builder = x509.CertificateBuilder(
            issuer_name=x509.Name.from_rfc4514_string("CN=ca"),
            subject_name=x509.Name.from_rfc4514_string(f"CN={name}"),
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=now - validity,
            not_valid_after=now + validity,
        )
        builder = builder.add_extension(x509.BasicConstraints(ca=key is ca_key, path_length=None), critical=True)
        for extension in [
            x509.SubjectKeyIdentifier.from_public_key(key.public_key()),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(ca_key.public_key()),
            *extensions,
        ]:
            builder = builder.add_extension(extension, critical=False)
        certificate_path, key_path = directory / f"{name}.crt", directory / f"{name}.key"
        pem = serialization.Encoding.PEM
        certificate_path.write_bytes(builder.sign(ca_key, hashes.SHA256()).public_bytes(pem))
        key_path.write_bytes(key.private_bytes(pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()))
        return certificate_path, key_path

    ca_usage = x509.KeyUsage(**{usage: usage == "key_cert_sign" for usage in _KEY_USAGES})
    hosts = x509.SubjectAlternativeName([x509.IPAddress(ipaddress.ip_address("127.0.0.1")), x509.DNSName("localhost")])
    ca_path, _ = write_certificate("ca", ca_key, [ca_usage])
    server_paths = write_certificate("server", ec.generate_private_key(ec.SECP256R1()), [hosts])
    client_paths = write_certificate("client", ec.generate_private_key(ec.SECP256R1()), [])
    return Certificates(ca_path, *server_paths, *client_paths)
