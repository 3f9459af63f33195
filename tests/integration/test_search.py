"""Find, edit and send again the payloads of confluent-kafka's serializers, with their schemas in Apicurio Registry."""

import pytest

from tests.aws.streams import create_stream, put_records
from tests.integration.harness.producers import SCHEMA_FORMATS, aggregate_records, serialize_orders
from tests.support.commands import run

ORDERS = [{"customer": f"client-{index}", "total": index} for index in range(5)]


@pytest.mark.parametrize("schema_format", SCHEMA_FORMATS)
def test_an_edited_record_is_sent_in_its_original_format(aws, registry_url, schema_format):
    source, target = create_stream(), create_stream()
    payloads = serialize_orders(registry_url, schema_format, ORDERS).payloads
    put_records(source, [aggregate_records([("key", payload) for payload in payloads])])
    cat = ["kinesis-vcr", "cat", "1h", "--live", "--decode", "--registry", registry_url, "--source-stream"]

    found = run(*cat, source, "--where", "payload.total = 0")
    edited = found.stdout.replace("client-0", "client-9")
    run("kinesis-vcr", "put", "-", "--target-stream", target, "--registry", registry_url, stdin=edited)

    ((original,), (received,)) = found.json_lines(), run(*cat, target).json_lines()
    assert (original["payload"], received["payload"]) == (ORDERS[0], {"customer": "client-9", "total": 0})
    assert received["encoding"] == original["encoding"]
    assert schema_format in received["encoding"]
