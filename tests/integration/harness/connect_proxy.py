"""An HTTP CONNECT proxy that is the only route to one TLS endpoint."""

import base64
import selectors
import socket
import threading
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit


@dataclass
class ConnectProxy:
    url: str
    # A loopback port that refuses direct connections, so a client that ignores the proxy fails.
    endpoint_url: str
    # Set it to "USER:PASSWORD" to require basic authentication.
    required_credentials: str | None = None
    # The HOST:PORT of each CONNECT request, including the refused ones.
    requested_targets: list[str] = field(default_factory=list)


@contextmanager
def run_connect_proxy(upstream_url):
    """Tunnel connections for `endpoint_url` to `upstream_url`, and refuse every other target."""
    upstream = urlsplit(upstream_url)
    with socket.socket() as reserved_socket, ThreadingHTTPServer(("127.0.0.1", 0), _ConnectHandler) as server:
        reserved_socket.bind(("127.0.0.1", 0))
        server.upstream_address = (upstream.hostname, upstream.port)
        server.proxy = ConnectProxy(
            url=f"http://127.0.0.1:{server.server_port}",
            endpoint_url=f"https://127.0.0.1:{reserved_socket.getsockname()[1]}",
        )
        server.socket.listen(socket.SOMAXCONN)
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server.proxy
        finally:
            server.shutdown()


class _ConnectHandler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_CONNECT(self):
        proxy = self.server.proxy
        proxy.requested_targets.append(self.path)
        if not self._is_authorized(proxy.required_credentials):
            self.send_response(HTTPStatus.PROXY_AUTHENTICATION_REQUIRED)
            self.send_header("Proxy-Authenticate", 'Basic realm="proxy"')
            self.send_header("Content-Length", "0")
            self.end_headers()
            return
        if self.path != urlsplit(proxy.endpoint_url).netloc:
            self.send_error(HTTPStatus.FORBIDDEN)
            return
        self.close_connection = True
        with socket.create_connection(self.server.upstream_address) as upstream, suppress(ConnectionError):
            self.send_response(HTTPStatus.OK)
            self.end_headers()
            _copy_bytes(self.connection, upstream)

    def log_message(self, *_):
        pass

    def _is_authorized(self, credentials):
        if credentials is None:
            return True
        return self.headers["Proxy-Authorization"] == f"Basic {base64.b64encode(credentials.encode()).decode()}"


def _copy_bytes(client, upstream):
    """Copy in both directions until either side closes."""
    with selectors.DefaultSelector() as selector:
        selector.register(client, selectors.EVENT_READ, upstream)
        selector.register(upstream, selectors.EVENT_READ, client)
        while True:
            for key, _ in selector.select():
                received = key.fileobj.recv(65536)
                if not received:
                    return
                key.data.sendall(received)
