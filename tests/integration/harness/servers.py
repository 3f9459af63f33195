"""Third-party servers on loopback. Each `run_*` context manager installs and starts one, and yields its URL."""

import ipaddress
import json
import os
import socket
import ssl
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path
from urllib.parse import urlsplit

import psutil
import urllib3

from tests.integration.harness.packages import install_conda_package, install_npm_package, unpack_maven_artifact
from tests.support.commands import wait_until

_START_TIMEOUT_SECONDS = 150


@contextmanager
def run_seaweedfs(directory, certificates, access_key, secret_key):
    executable = install_conda_package("seaweedfs", "4.18") / "weed"
    identity = {
        "name": "tests",
        "credentials": [{"accessKey": access_key, "secretKey": secret_key}],
        "actions": ["Admin", "Read", "Write", "List", "Tagging"],
    }
    (directory / "s3.json").write_text(json.dumps({"identities": [identity]}))
    services = ["master", "volume", "filer", "s3"]
    port_flags = [f"{service}.port{suffix}" for service in services for suffix in ["", ".grpc"]] + ["s3.port.https"]
    ports = dict(zip(port_flags, allocate_ports(len(port_flags)), strict=True))
    flags = ports | {
        "ip": "127.0.0.1",
        "ip.bind": "127.0.0.1",
        "dir": directory,
        "master.telemetry": "false",
        # Each bucket allocates volumes of its own; the default limit of 8 is enough for only one.
        "volume.max": 1000,
        "master.volumeSizeLimitMB": 256,
        "filer.localSocket": "filer.sock",
        "s3": "true",
        "s3.config": "s3.json",
        "s3.localSocket": "s3.sock",
        "s3.port.iceberg": 0,
        "s3.cert.file": certificates.server,
        "s3.key.file": certificates.server_key,
    }
    url = f"https://127.0.0.1:{ports['s3.port.https']}"
    command = [executable, "server", *(f"-{name}={value}" for name, value in flags.items())]
    with _run_server(command, directory, lambda: _get_http_status(f"{url}/status", certificates.ca) == 200):
        yield url


@contextmanager
def run_tls_terminator(directory, certificates, upstream_url):
    """Traefik as a TCP router: the KCL daemon speaks HTTP/2 to Kinesis without ALPN, which an HTTP router refuses."""
    executable = install_conda_package("traefik", "3.7") / "traefik"
    (port,) = allocate_ports(1)
    certificate = {"certFile": str(certificates.server), "keyFile": str(certificates.server_key)}
    routes = {
        "tcp": {
            "routers": {"aws": {"rule": "HostSNI(`*`)", "service": "aws", "tls": {}}},
            "services": {"aws": {"loadBalancer": {"servers": [{"address": urlsplit(upstream_url).netloc}]}}},
        },
        "tls": {"stores": {"default": {"defaultCertificate": certificate}}},
    }
    (directory / "routes.yaml").write_text(json.dumps(routes))
    command = [
        executable,
        "--global.checkNewVersion=false",
        "--global.sendAnonymousUsage=false",
        f"--entryPoints.aws.address=127.0.0.1:{port}",
        "--entryPoints.aws.transport.respondingTimeouts.readTimeout=0",
        f"--providers.file.filename={directory / 'routes.yaml'}",
    ]
    url = f"https://127.0.0.1:{port}"
    with _run_server(command, directory, lambda: _get_http_status(url, certificates.ca) not in {None, 404}):
        yield url


@contextmanager
def run_kinesis_mock(directory):
    package = install_npm_package("kinesis-local", "0.6.2")
    plain_port, tls_port = allocate_ports(2)
    environment = {
        "KINESIS_MOCK_PLAIN_PORT": str(plain_port),
        "KINESIS_MOCK_TLS_PORT": str(tls_port),
        "KINESIS_MOCK_CERT_PATH": str(package / "server.json"),
        "SHARD_LIMIT": "1000",
        "LOG_LEVEL": "WARN",
    }
    command = ["node", "--require", Path(__file__).with_name("bind_loopback.cjs"), package / "main.js"]
    url = f"http://127.0.0.1:{plain_port}"  # its TLS port hangs on PutRecords
    with _run_server(command, directory, lambda: _get_http_status(f"{url}/healthcheck") == 200, environment):
        yield url


@contextmanager
def run_apicurio(directory):
    """Yield the URL of its Confluent-compatible API."""
    package = unpack_maven_artifact("io.apicurio:apicurio-registry-app:2.3.1.Final:tar.gz:all")
    (jar,) = package.glob("*-runner.jar")
    (port,) = allocate_ports(1)
    properties = ["-Dquarkus.http.host=127.0.0.1", f"-Dquarkus.http.port={port}", "-Dregistry.enable.sentry=false"]
    command = ["java", "-Xmx512m", "-XX:+UseSerialGC", *properties, "-jar", jar]
    url = f"http://127.0.0.1:{port}/apis/ccompat/v6"
    with _run_server(command, directory, lambda: _get_http_status(f"{url}/subjects") == 200):
        yield url


def allocate_ports(count):
    with ExitStack() as stack:
        listeners = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [listener.getsockname()[1] for listener in listeners]


def assert_loopback_only(pid):
    for connection in psutil.Process(pid).net_connections():
        if connection.status == psutil.CONN_LISTEN:
            assert ipaddress.ip_address(connection.laddr.ip).is_loopback, f"process {pid} listens on {connection.laddr}"


@contextmanager
def _run_server(command, directory, is_ready, environment=None):
    log_path = directory / "server.log"
    with log_path.open("wb") as log_file:
        process = subprocess.Popen(
            command,
            cwd=directory,
            env=os.environ | (environment or {}),
            stdin=subprocess.DEVNULL,
            stdout=log_file,
            stderr=subprocess.STDOUT,
        )

    def has_started():
        assert process.poll() is None, f"{command[0]} exited with status {process.returncode}; see {log_path}"
        assert_loopback_only(process.pid)
        return is_ready()

    try:
        wait_until(has_started, _START_TIMEOUT_SECONDS, 0.2)
        assert_loopback_only(process.pid)
        yield
    finally:
        process.kill()
        process.wait()


def _get_http_status(url, ca_path=None):
    """Return None if the request fails."""
    with urllib3.PoolManager(ssl_context=ssl.create_default_context(cafile=ca_path)) as pool:
        try:
            return pool.request("GET", url, retries=False, timeout=10).status
        except urllib3.exceptions.HTTPError:
            return None
