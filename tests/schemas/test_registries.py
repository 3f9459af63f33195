"""Names from registries, the gate across kinds of ID, and unframed data."""

import base64
import json
import random
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

from kinesis_vcr.analysis.schemas.count import count_schemas
from kinesis_vcr.analysis.schemas.counter import MAX_ID_COUNT
from kinesis_vcr.analysis.schemas.report_builder import SchemaOptions
from kinesis_vcr.archive.selection import select
from kinesis_vcr.model.window import parse_window
from kinesis_vcr.payloads.registries import Registries
from kinesis_vcr.runtime.aws import Aws
from tests.support.archives import T0, ArchiveBuilder
from tests.support.commands import run
from tests.support.schema_payloads import (
    GLUE_ID,
    GUID,
    frame_global_id,
    frame_glue,
    frame_guid,
    frame_number,
    get_counts,
)

CREDENTIALS = "alice:p@ss"
UNKNOWN_GUID = GLUE_ID.replace("b", "c")
APICURIO_PATH = "/apis/ccompat/v7"
RESPONSES = {
    "/schemas/ids/1/versions": [{"subject": "orders-value", "version": 4}, {"subject": "\x1b[2J", "version": 1}],
    "/schemas/ids/2/versions": [],
    "/schemas/ids/2/versions?deleted=true": [{"subject": "orders-value", "version": 3}],
    f"/schemas/guids/{GUID}/ids": [{"context": ".", "id": 8}],
    "/schemas/ids/8/versions": [{"subject": "refunds-value", "version": 2}],
    "/schemas/ids/2147483648/versions": [{"subject": "imported-value", "version": 1}],
    "/apis/registry/v2/search/artifacts?globalId=41": {"artifacts": [{"id": "orders", "type": "AVRO"}]},
    "/apis/registry/v2/groups/default/artifacts/orders/versions?offset=0&limit=500": {
        "versions": [{"version": "1.0", "globalId": 41, "contentId": 1}]
    },
}


class RegistryHandler(BaseHTTPRequestHandler):
    """Serves Confluent's and Apicurio's APIs on GET, and Glue's on POST."""

    def do_GET(self):
        path = self.path.removeprefix(APICURIO_PATH)
        if path.startswith("/portal"):
            self._send_json(200, "Please log in")
        elif self.headers["Authorization"] != f"Basic {base64.b64encode(CREDENTIALS.encode()).decode()}":
            self._send_json(401, {"error_code": 401})
        elif path in RESPONSES:
            self._send_json(200, RESPONSES[path])
        elif path.startswith("/apis/registry/v2/search"):
            self._send_json(200, {"artifacts": []})
        else:
            self._send_json(404, {"error_code": 40403 if path.startswith("/schemas/") else 404})

    def do_POST(self):
        request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        if self.headers["X-Amz-Target"] == "AWSGlue.GetSchemaVersion" and request == {"SchemaVersionId": GLUE_ID}:
            arn = "arn:aws:glue:us-east-1:123456789012:schema/shop/order"
            self._send_json(200, {"SchemaArn": arn, "VersionNumber": 6})
        else:
            self._send_json(400, {"__type": "EntityNotFoundException"})

    def _send_json(self, status, document):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(document).encode())


@pytest.fixture(scope="module")
def address():
    with ThreadingHTTPServer(("127.0.0.1", 0), RegistryHandler) as server:
        Thread(target=server.serve_forever, daemon=True).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


def write_archive(directory, payloads):
    builder = ArchiveBuilder(directory)
    shard = builder.open_shard()
    shard.write([("key", payloads, T0)])
    shard.writer.write_watermark(T0 + 3_600_000)
    return builder


@pytest.fixture
def count_payloads(tmp_path, address):
    registries_by_name = {
        None: Registries(),
        "up": Registries(f"http://{address}{APICURIO_PATH}", CREDENTIALS),
        "down": Registries("http://127.0.0.1:1", CREDENTIALS),
        "wrong path": Registries(f"http://{address}/wrong", CREDENTIALS),
        "glue": Registries(glue=Aws(endpoint_url=f"http://{address}")),
    }

    def count_payloads(payloads, registry=None, **options):
        window = parse_window("2026-03-01T12:00", "2026-03-01T13:00")
        selection = select(write_archive(tmp_path, payloads).archive, window)
        return count_schemas(selection, SchemaOptions(registries=registries_by_name[registry], **options))

    return count_payloads


@pytest.fixture
def run_schemas(tmp_path):
    payloads = [*map(frame_number, (1, 2, 3)), frame_guid(), frame_glue(), frame_glue(UNKNOWN_GUID)]
    flags = write_archive(tmp_path, payloads).flags
    return lambda *arguments, **options: run("kinesis-vcr", "schemas", "2026-03-01", *flags, *arguments, **options)


def test_registries_add_names_and_versions(run_schemas, address):
    env = {"VCR_REGISTRY_AUTH": CREDENTIALS, "AWS_ENDPOINT_URL_GLUE": f"http://{address}"}

    result = run_schemas("--registry", f"http://{address}/", "--glue", "--json", env=env).json()

    assert {schema["id"]: [tuple(name.values()) for name in schema["names"]] for schema in result["schemas"]} == {
        "1": [("\x1b[2J", 1), ("orders-value", 4)],
        "2": [("orders-value", 3)],
        "3": [],
        GUID: [("refunds-value", 2)],
        GLUE_ID: [("shop/order", 6)],
        UNKNOWN_GUID: [],
    }


def test_url_can_hold_the_password_and_a_guid_matches_its_number(run_schemas, address):
    result = run_schemas("--registry", f"http://alice:p%40ss@{address}", "--fail-if-seen", 8, status=3)

    assert "\\x1b[2J v1, orders-value v4" in result.stdout
    assert f"Schema ID {GUID} was seen" in result.stderr


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--registry", "http://alice:secret@127.0.0.1:1"], "Cannot reach the registry at http://127.0.0.1:1"),
        (["--registry", "http://alice:secret@ADDRESS"], "answered 401"),
        (["--registry", "http://alice:p%40ss@ADDRESS/wrong"], "Check the path in --registry"),
        (["--registry", "http://ADDRESS/portal"], "does not respond as a schema registry"),
        (["--glue"], "Cannot query Glue"),
    ],
)
def test_registry_failure_omits_only_the_names(run_schemas, address, arguments, cause):
    result = run_schemas(*(argument.replace("ADDRESS", address) for argument in arguments), "--json")

    assert len(get_counts(result.json())) == 6
    assert all(schema["names"] is None for schema in result.json()["schemas"])
    assert any(cause in caveat for caveat in result.json()["caveats"])
    assert "secret" not in result.stdout + result.stderr


SEEN, UNKNOWN, UNUSED = "was seen", "may be another ID", None
MIXED_NUMBERS = [frame_global_id(41), frame_number(2)]
GATE_CASES = {
    "other number": ([frame_number(1)], 41, None, UNUSED),
    "other number, registry down": ([frame_number(1)], 41, "down", UNUSED),
    "GUID, no registry": ([frame_guid()], 41, None, UNKNOWN),
    "GUID, registry down": ([frame_guid()], 41, "down", UNKNOWN),
    "GUID, wrong path": ([frame_guid()], 41, "wrong path", UNKNOWN),
    "GUID that the registry lacks": ([frame_guid(UNKNOWN_GUID)], 41, "up", UNKNOWN),
    "GUID of another number": ([frame_guid()], 41, "up", UNUSED),
    "GUID of the number": ([frame_guid()], 8, "up", SEEN),
    "watched GUID, other GUID": ([frame_guid(UNKNOWN_GUID)], GUID, None, UNUSED),
    "watched GUID, no registry": ([frame_number(1)], GUID, None, UNKNOWN),
    "watched GUID, registry down": ([frame_number(1)], GUID, "down", UNKNOWN),
    "watched GUID, wrong path": ([frame_number(1)], GUID, "wrong path", UNKNOWN),
    "watched GUID, other number": ([frame_number(3)], GUID, "up", UNUSED),
    "watched GUID, its number": ([frame_number(8)], GUID, "up", SEEN),
    "unregistered GUID, registered number": ([frame_number(1)], UNKNOWN_GUID, "up", UNUSED),
    "unregistered GUID, unregistered number": ([frame_number(3)], UNKNOWN_GUID, "up", UNKNOWN),
    "two schemas are not one": ([frame_number(1), frame_guid(UNKNOWN_GUID)], f"8,{GUID}", None, UNKNOWN),
    "both IDs given": ([frame_number(1), frame_guid(UNKNOWN_GUID)], f"8={GUID}", None, UNUSED),
    "both IDs given, one seen": ([frame_guid()], f"8={GUID}", None, SEEN),
    "number against Glue": ([frame_glue()], 41, None, UNUSED),
    "watched Glue version, other version": ([frame_glue(UNKNOWN_GUID)], GLUE_ID, None, UNUSED),
    "watched Glue version, numbers": ([frame_number(1)], GLUE_ID, "glue", UNUSED),
    "global ID": ([frame_global_id(41)], 41, None, SEEN),
    "other global ID": ([frame_global_id(41)], 7, None, UNUSED),
    "global ID of the content ID": ([frame_global_id(41)], 1, "up", SEEN),
    "content ID of the global ID": ([frame_global_id(50), frame_number(1)], 41, "up", SEEN),
    "both numberings, no registry": (MIXED_NUMBERS, 7, None, UNKNOWN),
    "both numberings, registry": (MIXED_NUMBERS, 7, "up", UNUSED),
    "both numberings, both IDs given": (MIXED_NUMBERS, "7=50", None, UNUSED),
}


@pytest.mark.parametrize(("payloads", "watched", "registry", "failure"), GATE_CASES.values(), ids=GATE_CASES)
def test_gate_passes_only_if_every_id_is_known_to_be_another_schema(
    count_payloads, payloads, watched, registry, failure
):
    report = count_payloads(payloads, registry, fail_if_seen=watched)

    assert report.unused == (failure is None)
    assert all(failure in message for message in report.gate_failures)


def test_gate_fails_for_a_guid_that_the_cap_excluded(count_payloads):
    payloads = [*map(frame_number, range(100, MAX_ID_COUNT + 100)), frame_guid()]

    (message,) = count_payloads(payloads, fail_if_seen=8).gate_failures

    assert "past the cap" in message


@pytest.mark.parametrize("prefix", [b"\0", b"\0\0", b"\1", b"\3\0"], ids=bytes.hex)
def test_unframed_data_has_no_schema_and_hides_no_real_one(count_payloads, tmp_path, prefix):
    rng = random.Random(3)
    noise = [prefix + rng.randbytes(30) for _ in range(500)]
    real = [frame_number(41), frame_number(100_001), frame_glue(), *[frame_guid()] * 3]

    report = count_payloads(noise + real, with_positions=True, with_chart=True)
    report.write_positions(tmp_path / "positions.json")
    report.write_chart(tmp_path / "chart.html")

    listed = {schema.id: schema.record_count for schema in report.values.schemas}
    assert listed.items() >= {"41": 1, "100001": 1, GLUE_ID: 1, GUID: 3}.items()
    assert report.values.no_schema_count == report.values.unframed_count == 506 - sum(listed.values()) > 450
    assert "unframed binary data" in report.caveats[0]
    assert json.loads((tmp_path / "positions.json").read_text()).keys() == listed.keys()


@pytest.mark.parametrize(
    "payloads",
    [[b"\0\x08paid"] * 500, [b"\0\0\0" + number.to_bytes(2) for number in range(1, 500)]],
    ids=["constant first field", "small numbers"],
)
def test_ambiguous_data_is_listed_with_a_caveat(count_payloads, payloads):
    report = count_payloads(payloads)

    assert report.values.no_schema_count == 0
    assert "may be unframed binary data" in report.caveats[0]


def test_registry_confirms_an_implausible_id(count_payloads):
    report = count_payloads([frame_number(2**31 + offset) for offset in range(30)], "up")

    assert [schema.display_name for schema in report.values.schemas] == ["imported-value v1"]
    assert report.values.unframed_count == 29
