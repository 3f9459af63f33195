"""No local endpoint checks a signature, so this works one out from the bytes that arrive, as AWS documents it."""

import hmac
import re
from hashlib import sha256

from tests.replay.support import (
    build_archive,
    build_command,
    generate_records,
)
from tests.support.commands import run
from tests.support.proxy import Proxy

SECRET, TOKEN = "secret/with+signs", "session-token"


def compute_signature(call, scope, signed):
    headers = [f"{name}:{call.headers[name]}" for name in signed.split(";")]
    request = "\n".join([call.method, call.path, call.query, *headers, "", signed, sha256(call.body).hexdigest()])
    text = "\n".join(["AWS4-HMAC-SHA256", call.headers["x-amz-date"], scope, sha256(request.encode()).hexdigest()])
    key = f"AWS4{SECRET}".encode()
    for part in [*scope.split("/"), text]:
        key = hmac.digest(key, part.encode(), sha256)
    return key.hex()


def test_every_put_is_signed_as_aws_will_check_it(fake_aws, tmp_path):
    fake_aws.create_stream("target")
    puts = []

    async def capture_puts(call, forward):
        if call.target == "PutRecords":
            puts.append(call)
        return await forward()

    with Proxy(fake_aws.endpoint, capture_puts) as proxy:
        identity = {"AWS_SECRET_ACCESS_KEY": SECRET, "AWS_SESSION_TOKEN": TOKEN, "AWS_ENDPOINT_URL": proxy.endpoint}
        run(*build_command(build_archive(tmp_path, generate_records(20, ["kéy", 'a "key"', "k"]))), env=identity)

    assert len(puts) > 1
    for call in puts:
        form = r"AWS4-HMAC-SHA256 Credential=\w+/(\S+), SignedHeaders=(\S+), Signature=(\w+)"
        scope, signed, signature = re.fullmatch(form, call.headers["authorization"]).groups()
        assert scope == f"{call.headers['x-amz-date'][:8]}/us-east-1/kinesis/aws4_request"
        assert {"host", *(name for name in call.headers if name.startswith("x-amz-"))} <= set(signed.split(";"))
        assert (signature, call.headers["x-amz-security-token"]) == (compute_signature(call, scope, signed), TOKEN)
