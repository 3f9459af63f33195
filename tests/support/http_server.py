"""A loopback HTTP server whose responses a function computes.

with serve_http(lambda request: (200, {"Content-Type": "text/plain"}, request.body)) as endpoint:
    ...
"""

import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer


@contextmanager
def serve_http(respond):
    """Yield a URL. `respond(request)` gets `path`, `headers` and `body`, and returns (status, headers, body)."""

    class Handler(BaseHTTPRequestHandler):
        def handle_request(self):
            self.body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            status, headers, body = respond(self)
            self.send_response_only(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        do_GET = do_POST = handle_request  # noqa: N815 (http.server's names)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
