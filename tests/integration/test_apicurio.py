"""Payloads from confluent-kafka's serializers, with their schemas in Apicurio Registry."""

import json
from uuid import uuid4

import pytest
import urllib3

from tests.aws.streams import create_stream, put_records
from tests.integration.harness.producers import SCHEMA_FORMATS, aggregate_records, serialize_orders
from tests.support.commands import run
from tests.support.schema_payloads import frame_global_id, frame_guid, frame_number

ORDERS = [{"customer": f"client-{index}", "total": index} for index in range(5)]


@pytest.mark.parametrize("schema_format", SCHEMA_FORMATS)
def test_schemas_counts_and_names_serialized_records(aws, registry_url, schema_format):
    serialized, stream = serialize_orders(registry_url, schema_format, ORDERS), create_stream()
    records = [("key", payload) for payload in serialized.payloads]
    put_records(stream, [records[0], aggregate_records(records[1:]), ("key", b"no schema")])

    result = run(
        "kinesis-vcr", "schemas", "1h", "--live", "--source-stream", stream, "--registry", registry_url, "--json"
    ).json()

    (schema,) = result["schemas"]
    assert (result["total"], result["no_schema"]) == (6, 1)
    assert (schema["id"], schema["records"]) == (str(serialized.schema_id), 5)
    assert {"subject": serialized.subject, "version": 1} in schema["names"]


def register_artifact(registry_url, schema, references=()):
    """Register the Avro `schema` through Apicurio's own API, and return the metadata of the new version."""
    url = registry_url.partition("/ccompat/")[0] + "/registry/v2/groups/shop/artifacts"
    headers = {
        "Content-Type": "application/create.extended+json",
        "X-Registry-ArtifactId": f"orders-{uuid4().hex[:12]}",
        "X-Registry-ArtifactType": "AVRO",
    }
    body = json.dumps({"content": json.dumps(schema), "references": list(references)})
    response = urllib3.request("POST", url, body=body, headers=headers)
    assert response.status == 200, response.data
    return response.json()


def run_on_stream(command, stream, registry_url, *arguments, **options):
    flags = ["--live", "--source-stream", stream, "--registry", registry_url]
    return run("kinesis-vcr", command, "1h", *flags, *arguments, **options)


def test_global_ids_are_named_decoded_and_matched_to_content_ids(aws, registry_url):
    amount = {"type": "record", "name": "Amount", "fields": [{"name": "cents", "type": "int"}]}
    register_artifact(registry_url, amount)  # with this duplicate, global IDs and content IDs diverge
    imported = register_artifact(registry_url, amount)
    reference = {"groupId": "shop", "artifactId": imported["id"], "version": "1", "name": "Amount"}
    order = {"type": "record", "name": "Charge", "fields": [{"name": "total", "type": "Amount"}]}
    metadata, stream = register_artifact(registry_url, order, [reference]), create_stream()
    assert metadata["globalId"] != metadata["contentId"]
    put_records(stream, [("key", frame_global_id(metadata["globalId"], b"\x0a"))])

    gate = run_on_stream("schemas", stream, registry_url, "--json", "--fail-if-seen", metadata["contentId"], status=3)
    (record,) = run_on_stream("cat", stream, registry_url, "--decode").json_lines()

    (schema,) = gate.json()["schemas"]
    assert (schema["format"], schema["id"]) == ("apicurio", str(metadata["globalId"]))
    assert schema["names"] == [{"subject": f"shop/{metadata['id']}", "version": 1}]
    assert "was seen" in gate.stderr
    assert record["payload"] == {"total": {"cents": 5}}


def test_unknown_ids_differ_from_a_wrong_url_and_from_a_missing_route(aws, registry_url):
    stream = create_stream()
    put_records(stream, [("key", frame_number(999_999)), ("key", frame_global_id(999_998)), ("key", frame_guid())])

    right = run_on_stream("schemas", stream, registry_url, "--json", "--fail-if-seen", 41, status=3).json()
    wrong = run_on_stream("schemas", stream, f"{registry_url}/wrong", "--json").json()

    assert [schema["names"] for schema in right["schemas"]] == [[], [], None]
    assert "has no GUIDs" in right["caveats"][-1]
    assert {schema["id"]: schema["names"] for schema in wrong["schemas"]}["999999"] is None
    assert any("Check the path in --registry" in caveat for caveat in wrong["caveats"])
