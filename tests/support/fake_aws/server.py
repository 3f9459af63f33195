"""The fake AWS's process: just enough HTTP/1.1 for botocore and aiobotocore. `FakeAws` starts it."""

import asyncio
import gc
import re
from contextlib import closing, suppress
from email.utils import formatdate

import msgspec

from kinesis_vcr.emulator import protocol
from kinesis_vcr.emulator.process import attach_to_parent
from kinesis_vcr.emulator.streams import MIB, ServiceError
from tests.support.fake_aws import s3
from tests.support.fake_aws.kinesis import LimitedKinesis
from tests.support.fake_aws.settings import CONTROL_PATH, DROP_REPLY, DROP_REQUEST, Counters
from tests.support.fake_aws.state import SharedState

_SIGNATURE = re.compile(r"Credential=([^/]+)/\d+(/[^/]+/[^/]+)/")


class Server:
    def __init__(self):
        self.state = SharedState()
        self.kinesis, self.s3 = LimitedKinesis(self.state), s3.DirectoryS3(self.state)
        self._in_flight = 0
        self._commands = {
            "configure": self.state.configure,
            "fail_next": self.state.fail_next,
            "get_counters": self._get_counters,
            "create_stream": self.kinesis.create_aged_stream,
            "reshard": self.kinesis.reshard,
            "load_records": self.kinesis.load_records,
            "load_synthetic_records": self.kinesis.load_synthetic_records,
            "list_stored_records": self.kinesis.list_stored_records,
        }

    async def serve_connection(self, reader, writer):
        with closing(writer), suppress(ConnectionError, asyncio.IncompleteReadError):
            while True:
                method, target, headers, body = await _read_request(reader, writer)
                if target.startswith(CONTROL_PATH):
                    reply = self._handle_control_request(target.removeprefix(CONTROL_PATH), body)
                else:
                    reply = await self._handle_request(method, target, headers, body)
                await _write_reply(writer, method, *reply)

    async def _handle_request(self, method, target, headers, body):
        settings, counters = self.state.settings, self.state.counters
        if signature := _SIGNATURE.search(headers.get("authorization", "")):
            counters.callers.add(signature[1] + signature[2])
        is_kinesis = "x-amz-target" in headers
        latency, jitter = (settings.latency, settings.jitter) if is_kinesis else (settings.s3_latency, 0)
        self._in_flight += 1
        counters.most_in_flight = max(counters.most_in_flight, self._in_flight)
        try:
            clock = asyncio.get_running_loop().time
            due = clock() + latency + (jitter and self.state.random.uniform(0, jitter))
            await asyncio.sleep(due - latency / 2 - clock())
            if is_kinesis:
                reply = self._handle_kinesis_request(headers["x-amz-target"].partition(".")[2], body)
            else:
                reply = self._handle_s3_request(s3.S3Request(method, target, headers, body))
            await asyncio.sleep(due - clock())
            return reply
        finally:
            self._in_flight -= 1

    def _handle_kinesis_request(self, action, body):
        def run_action():
            request = protocol.parse_request(action, body)
            if action == "SubscribeToShard":
                return 200, {"Content-Type": protocol.EVENT_STREAM_TYPE}, self.kinesis.subscribe(request)
            return 200, {"Content-Type": protocol.JSON_TYPE}, msgspec.json.encode(self.kinesis.call(action, request))

        try:
            return self._call_with_faults(run_action, action, "AccessDeniedException")
        except ServiceError as error:
            status, reply = protocol.encode_error_response(error)
            return status, {"Content-Type": protocol.JSON_TYPE}, reply

    def _handle_s3_request(self, request):
        try:
            return self._call_with_faults(lambda: self.s3.call(request), request.action, "AccessDenied")
        except ServiceError as error:
            return s3.make_error_response(error)

    def _call_with_faults(self, work, action, denial):
        fault = self.state.choose_fault(action, denial)
        try:
            if fault is None:
                return work()
            if fault == DROP_REPLY:
                work()
            raise ServiceError(fault, f"{action} failed with {fault}.")
        except ServiceError as error:
            self.state.count_error(error.code)
            if fault in (DROP_REQUEST, DROP_REPLY):
                raise ConnectionAbortedError from None
            raise

    def _handle_control_request(self, command, body):
        try:
            return 200, {}, msgspec.msgpack.encode(self._commands[command](**msgspec.msgpack.decode(body)))
        except (ServiceError, msgspec.ValidationError) as error:
            return 400, {}, str(error).encode()

    def _get_counters(self, reset):
        counters = self.state.counters
        if reset:
            self.state.counters = Counters()
        return counters


async def _read_request(reader, writer):
    first, *lines = (await reader.readuntil(b"\r\n\r\n"))[:-4].decode("latin-1").split("\r\n")
    method, target, _ = first.split(" ")
    headers = {name.lower(): value.strip() for name, _, value in (line.partition(":") for line in lines)}
    if "expect" in headers:
        writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
    return method, target, headers, await reader.readexactly(int(headers.get("content-length", 0)))


async def _write_reply(writer, method, status, headers, body):
    """Send a body of bytes whole, and any other piece by piece as it comes."""
    whole = isinstance(body, bytes)
    headers = ({"Content-Length": len(body)} if whole else {"Transfer-Encoding": "chunked"}) | headers
    headers["Date"] = formatdate(usegmt=True)
    lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
    head = f"HTTP/1.1 {status} -\r\n{lines}\r\n".encode()
    if whole:
        writer.write(head if method == "HEAD" else head + body)
    else:
        writer.write(head)
        async for piece in body:
            writer.write(b"%x\r\n%b\r\n" % (len(piece), piece))
            await writer.drain()
        writer.write(b"0\r\n\r\n")
    await writer.drain()


async def main():
    gc.set_threshold(100_000)  # collections would show as pauses in the latency
    server = await asyncio.start_server(
        Server().serve_connection, sock=attach_to_parent(), limit=16 * MIB, backlog=1024
    )
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main())
