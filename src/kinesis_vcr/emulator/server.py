"""The local AWS's own process: Kinesis from memory, and S3, DynamoDB and STS from moto, on one port.

Hypercorn serves it because the KCL daemon speaks HTTP/2 to Kinesis.
"""

import asyncio
import re
import sys
import threading
from collections import defaultdict
from collections.abc import AsyncIterator, Callable
from functools import cache, partial
from typing import Any

import msgspec
from hypercorn.asyncio import serve
from hypercorn.config import Config
from hypercorn.middleware import AsyncioWSGIMiddleware
from moto.moto_server.werkzeug_app import DomainDispatcherApplication, create_backend_app

from kinesis_vcr.emulator import protocol
from kinesis_vcr.emulator.fan_out import FanOutKinesisService
from kinesis_vcr.emulator.process import REGION, attach_to_parent
from kinesis_vcr.emulator.streams import ServiceError

_moto = DomainDispatcherApplication(create_backend_app)
_moto_locks: defaultdict[bool, threading.Lock] = defaultdict(threading.Lock)


def _call_moto_atomically(environ: dict[str, Any], start_response: Callable[..., Any]) -> list[bytes]:
    # Over TLS, boto3 uploads without Content-Length. Werkzeug reads such a body as empty unless this flag is set.
    environ["wsgi.input_terminated"] = True
    # moto checks a condition and writes in two steps, so requests are serialized. DynamoDB has its own
    # lock, so that a large upload does not delay a lease renewal.
    with _moto_locks[environ.get("HTTP_X_AMZ_TARGET", "").startswith("DynamoDB")]:
        # Hypercorn responds with status 500 if the body has no parts, so always return one.
        return [b"".join(_moto(environ, start_response))]


_moto_application = AsyncioWSGIMiddleware(_call_moto_atomically, max_body_size=sys.maxsize)


async def _handle_request(
    get_regional_service: Callable[[str], FanOutKinesisService], scope: Any, receive: Any, send: Any
) -> None:
    if scope["type"] != "http":
        return
    headers = dict(scope["headers"])
    service, _, action = headers.get(b"x-amz-target", b"").decode().partition(".")
    if not service.startswith("Kinesis_"):
        await _moto_application(scope, receive, send)
        return
    signed_for = re.search(rb"/([a-z0-9-]+)/kinesis/", headers.get(b"authorization", b""))
    await _handle_kinesis_request(
        get_regional_service(signed_for[1].decode() if signed_for else REGION), action, receive, send
    )


async def _handle_kinesis_request(kinesis: FanOutKinesisService, action: str, receive: Any, send: Any) -> None:
    parts = [await receive()]
    while parts[-1].get("more_body"):
        parts.append(await receive())
    try:
        request = protocol.parse_request(action, b"".join(part.get("body", b"") for part in parts))
        if action == "SubscribeToShard":
            send_task = asyncio.create_task(_send_events(kinesis.subscribe(request), send))
            await receive()  # returns when the reply is complete or the client has left
            send_task.cancel()
            return
        status, body = 200, msgspec.json.encode(kinesis.call(action, request))
    except ServiceError as error:
        status, body = protocol.encode_error_response(error)
    headers = [(b"content-type", protocol.JSON_TYPE.encode()), (b"content-length", b"%d" % len(body))]
    await send({"type": "http.response.start", "status": status, "headers": headers})
    await send({"type": "http.response.body", "body": body})


async def _send_events(messages: AsyncIterator[bytes], send: Any) -> None:
    headers = [(b"content-type", protocol.EVENT_STREAM_TYPE.encode())]
    await send({"type": "http.response.start", "status": 200, "headers": headers})
    async for message in messages:
        await send({"type": "http.response.body", "body": message, "more_body": True})
    await send({"type": "http.response.body"})


def main(kinesis: type[FanOutKinesisService] = FanOutKinesisService) -> None:
    config = Config()
    config.bind = [f"fd://{attach_to_parent().detach()}"]
    config.loglevel = "ERROR"
    # The defaults close a connection after 1,000 requests or 5 idle seconds, which fails the calls in flight.
    config.keep_alive_max_requests = sys.maxsize
    config.keep_alive_timeout = 24 * 3600
    application = partial(_handle_request, cache(kinesis))
    asyncio.run(serve(application, config, mode="asgi", shutdown_trigger=asyncio.Event().wait))


if __name__ == "__main__":
    main()
