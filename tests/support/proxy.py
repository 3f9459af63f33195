"""A loopback proxy in front of a local AWS, through which a test sees each call and may answer it differently.

async def intercept(call, forward):
    return make_error_reply(call, 503, "SlowDown") if call.service == "s3" else await forward()

with Proxy(aws.endpoint, intercept) as proxy:
    run("kinesis-vcr", ..., env={"AWS_ENDPOINT_URL": proxy.endpoint})
"""

import asyncio
import gzip
import json
import re
import socket
import sys
import threading
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from urllib.parse import parse_qsl, unquote

import aiohttp
from hypercorn.asyncio import serve
from hypercorn.config import Config
from yarl import URL

_HOP_BY_HOP = {"connection", "expect", "transfer-encoding", "te", "date", "server"}


@dataclass
class Call:
    method: str
    path: str
    query: str
    headers: dict[str, str]
    body: bytes

    @property
    def service(self):
        return re.search(r"/([a-z0-9-]+)/aws4_request", self.headers["authorization"])[1]

    @property
    def target(self):
        """The operation of a Kinesis or DynamoDB call."""
        return self.headers.get("x-amz-target", "").rpartition(".")[2]

    @property
    def bucket(self):
        return self.path.split("/")[1]

    @property
    def key(self):
        return unquote(self.path[1:].partition("/")[2])

    @cached_property
    def parameters(self):
        if self.service == "s3":
            return dict(parse_qsl(self.query, keep_blank_values=True))
        body = gzip.decompress(self.body) if self.headers.get("content-encoding") == "gzip" else self.body
        return json.loads(body) if self.target else dict(parse_qsl(body.decode()))


@dataclass
class Reply:
    status: int
    headers: list[tuple[str, str]]
    body: bytes | AsyncIterator[bytes]


def make_error_reply(call, status, code):
    if call.service == "s3":
        body = f"<Error><Code>{code}</Code><Message>injected</Message></Error>".encode() * (call.method != "HEAD")
        return Reply(status, [("content-type", "application/xml"), ("content-length", str(len(body)))], body)
    body = json.dumps({"__type": code, "message": "injected"}).encode()
    return Reply(status, [("content-type", "application/x-amz-json-1.0"), ("content-length", str(len(body)))], body)


def drop_connection():
    """The connection closes in the middle of the reply."""
    return Reply(200, [("content-length", "2")], b"{")


class Proxy:
    """`intercept` runs on the proxy's own event loop. Hypercorn serves, since the daemon speaks HTTP/2 to Kinesis."""

    def __init__(self, upstream, intercept):
        self._upstream, self._intercept = upstream, intercept

    def __enter__(self):
        listener = socket.create_server(("127.0.0.1", 0), backlog=1024)
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.endpoint = f"http://127.0.0.1:{listener.getsockname()[1]}"
        self._closing = threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=[self._serve(listener)], daemon=True)
        self._thread.start()
        return self

    def __exit__(self, *_):
        self._closing.set()
        self._thread.join(10)

    async def _serve(self, listener):
        config = Config()
        config.bind = [f"fd://{listener.detach()}"]
        config.loglevel, config.graceful_timeout = "ERROR", 0
        config.keep_alive_max_requests, config.keep_alive_timeout = sys.maxsize, 24 * 3600
        async with aiohttp.ClientSession(
            auto_decompress=False, timeout=aiohttp.ClientTimeout(), skip_auto_headers=["content-type"]
        ) as self._session:
            await serve(self._handle_request, config, mode="asgi", shutdown_trigger=self._wait_until_closed)

    async def _wait_until_closed(self):
        while not self._closing.is_set():
            await asyncio.sleep(0.1)
        # Or asyncio logs a traceback for each connection that is cut now.
        asyncio.get_running_loop().set_exception_handler(lambda *_: None)

    async def _handle_request(self, scope, receive, send):
        if scope["type"] != "http":
            return
        parts = [await receive()]
        while parts[-1].get("more_body"):
            parts.append(await receive())
        if parts[-1]["type"] == "http.disconnect":
            return
        headers = {name.decode(): value.decode() for name, value in scope["headers"]}
        body = b"".join(part["body"] for part in parts)
        call = Call(scope["method"], scope["raw_path"].decode(), scope["query_string"].decode(), headers, body)
        reply = await self._intercept(call, lambda: self._forward(call))
        headers = [(name.lower().encode(), value.encode()) for name, value in reply.headers]
        await send({"type": "http.response.start", "status": reply.status, "headers": headers})
        if isinstance(reply.body, bytes):
            is_truncated = 0 < len(reply.body) < int(dict(headers).get(b"content-length", 0))
            await send({"type": "http.response.body", "body": reply.body, "more_body": is_truncated})
            return
        forwarding_task = asyncio.create_task(_forward_body_parts(reply.body, send))
        await receive()  # returns when the reply is complete or the client has left
        forwarding_task.cancel()

    async def _forward(self, call):
        url = URL(f"{self._upstream}{call.path}{'?' if call.query else ''}{call.query}", encoded=True)
        headers = {name: value for name, value in call.headers.items() if name not in _HOP_BY_HOP}
        response = await self._session.request(call.method, url, headers=headers, data=call.body)
        kept = [(name, value) for name, value in response.headers.items() if name.lower() not in _HOP_BY_HOP]
        is_event_stream = call.target == "SubscribeToShard" and response.ok
        return Reply(response.status, kept, _iter_body_parts(response) if is_event_stream else await response.read())


async def _iter_body_parts(response):
    async with response:
        async for piece in response.content.iter_any():
            yield piece


async def _forward_body_parts(pieces, send):
    with suppress(aiohttp.ClientError):
        async for piece in pieces:
            await send({"type": "http.response.body", "body": piece, "more_body": True})
    await send({"type": "http.response.body"})
