"""A registry on loopback with enough of Confluent's API for its serializers, and Glue's GetSchemaVersion."""

import json
import re
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread
from urllib.parse import unquote, urlsplit
from uuid import uuid4


class RegistryServer(ThreadingHTTPServer):
    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.schemas = []  # the schema with ID n is at index n - 1
        self.ids_by_subject = {}
        self.glue_versions = {}

    def __enter__(self):
        Thread(target=self.serve_forever, args=(0.01,), daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def register(self, subject, document):
        """Store `document`, which has `schema` and optionally `schemaType` and `references`, and return its ID."""
        self.schemas.append(document)
        self.ids_by_subject[subject] = len(self.schemas)
        return len(self.schemas)

    def register_in_glue(self, data_format, definition):
        version_id = str(uuid4())
        self.glue_versions[version_id] = {"DataFormat": data_format, "SchemaDefinition": definition}
        return version_id


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = urlsplit(self.path).path
        if match := re.fullmatch(r"/schemas/ids/(\d+)", path):
            self._send_schema(int(match[1]))
        elif match := re.fullmatch(r"/subjects/([^/]+)/versions/\w+", path):
            self._send_schema(self.server.ids_by_subject.get(unquote(match[1]), 0), unquote(match[1]))
        else:
            self._send_json(404, {"error_code": 404})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.headers["X-Amz-Target"] == "AWSGlue.GetSchemaVersion":
            version = self.server.glue_versions.get(request["SchemaVersionId"])
            self._send_json(200 if version else 400, version or {"__type": "EntityNotFoundException"})
        else:
            subject = unquote(urlsplit(self.path).path.split("/")[2])
            self._send_schema(self.server.register(subject, request), subject)

    def log_message(self, *arguments):
        pass

    def _send_schema(self, schema_id, subject=None):
        if 1 <= schema_id <= len(self.server.schemas):
            identity = {"id": schema_id, "subject": subject, "version": 1}
            self._send_json(200, self.server.schemas[schema_id - 1] | identity)
        else:
            self._send_json(404, {"error_code": 40403})

    def _send_json(self, status, document):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())
