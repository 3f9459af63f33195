import json
import signal
from itertools import product

import psutil
import pytest

from kinesis_vcr.analysis.schemas.report_builder import SchemaOptions
from kinesis_vcr.sources.kafka.settings import KafkaSettings
from tests.support.commands import run, start
from tests.support.docs import extract_code_blocks
from tests.support.kafka import COMMAND, BuiltInBroker, KafkaMessage, count_topic, run_statistics
from tests.support.schema_payloads import (
    GLUE_ID,
    GUID,
    NO_SCHEMA,
    frame_global_id,
    frame_glue,
    frame_guid,
    frame_number,
    get_counts,
)


@pytest.fixture(params=["built_in_broker", pytest.param("apache_broker", marks=pytest.mark.long)])
def broker(request):
    return request.getfixturevalue(request.param)


def test_the_go_tools_example_runs_until_sigint(broker, tmp_path):
    topic = broker.create_topic([frame_number(1)] * 62 + [frame_number(3)] * 19)
    flags = ["--bootstrap", broker.address, "--group", "stat-consumer", "--topic", topic]

    with start(COMMAND, *flags, "--store", "--path", "~/results.json", env={"HOME": tmp_path}) as consumer:
        consumer.wait_for(lambda: "reached the topic's end" in consumer.stderr)
        result = consumer.press_ctrl_c()

    assert result.returncode == 0
    assert "Total messages consumed: 81\n" in result.stdout
    assert "Schema ID 1 => 77%\nSchema ID 3 => 23%\n" in result.stdout
    assert json.loads((tmp_path / "results.json").read_text()) == {"1": [*range(62)], "3": [*range(62, 81)]}
    assert broker.fetch_committed_offsets(topic, "stat-consumer") == {0: 81}


def test_the_limit_counts_tombstones_and_only_what_was_counted_is_committed(broker):
    topic = broker.create_topic(
        KafkaMessage(None if n % 3 else frame_number(n), partition=n % 4) for n in range(3, 3003)
    )

    first = run_statistics(broker, topic, "-limit=1234", "-version", "2.1.1", "--json").json()
    assert first["total"] == sum(broker.fetch_committed_offsets(topic).values()) == 1234
    rest = run_statistics(broker, topic, "--stop-at-end", "--json").json()

    assert rest["total"] == 3000 - 1234
    assert sorted(map(int, [*get_counts(first), *get_counts(rest)])) == [*range(3, 3003, 3)]
    assert "had already consumed" in rest["caveats"][0]


def test_ids_come_from_headers_before_values(broker):
    def make_headers(*values, name="__value_schema_id"):
        return [("trace", None), *((name, value) for value in values)]

    topic = broker.create_topic(
        [
            *NO_SCHEMA,
            frame_glue(compression=5),
            KafkaMessage(frame_number(9), headers=make_headers(frame_number(8), frame_guid(body=b"\0"))),
            KafkaMessage(b"", headers=make_headers(frame_guid(body=b""))),
            KafkaMessage(b"bare", headers=make_headers(frame_number(2**32 - 1, b""))),
            KafkaMessage(frame_number(5), headers=make_headers(b"no ID")),
            KafkaMessage(frame_number(5), headers=make_headers(None)),
            KafkaMessage(b"bare", headers=make_headers(frame_guid(), name="__key_schema_id")),
            KafkaMessage(None, headers=make_headers(frame_guid())),
        ]
    )

    result = run_statistics(broker, topic, "--stop-at-end", "--json").json()

    assert get_counts(result) == {GUID: 2, "5": 2, "4294967295": 1, GLUE_ID: 1}
    assert result["no_schema"] == len(NO_SCHEMA) + 2


def test_apicurio_prefixes_and_headers_are_counted(broker):
    bare_avro = b"\0\x08paid"
    topic = broker.create_topic(
        [
            frame_global_id(41),
            KafkaMessage(bare_avro, headers=[("apicurio.value.globalId", (41).to_bytes(8))]),
            KafkaMessage(bare_avro, headers=[("apicurio.value.contentId", (7).to_bytes(8))]),
            KafkaMessage(b"{}", b"key", [("apicurio.key.globalId", (42).to_bytes(8))]),
        ]
    )

    result = run_statistics(broker, topic, "--stop-at-end", "--json", "--fail-if-seen", 41, status=3).json()

    assert [(schema["format"], schema["id"], schema["records"]) for schema in result["schemas"]] == [
        ("apicurio", "41", 2),
        ("confluent", "7", 1),
    ]
    assert get_counts(result["keys"]) == {"42": 1}


def test_a_schema_reference_without_an_id_fails_the_gate(broker):
    topic = broker.create_topic([KafkaMessage(b"\0\x08paid", headers=[("apicurio.value.artifactId", b"orders")])])

    report = count_topic(broker, topic, SchemaOptions(fail_if_seen=41))

    assert report.values.schemas == []
    assert "without an ID" in report.gate_failures[0]


def test_ids_in_kafka_headers_are_never_called_unframed(broker):
    headers = [("__value_schema_id", b"\1" + bytes([index]) * 16) for index in range(30)]
    topic = broker.create_topic(KafkaMessage(b"bare", headers=[header]) for header in headers)

    assert len(count_topic(broker, topic).values.schemas) == 30


def test_key_schemas_are_counted_separately_and_fail_the_gate(broker, tmp_path):
    topic = broker.create_topic(
        [
            KafkaMessage(frame_number(1), frame_number(41)),
            KafkaMessage(None, frame_number(41)),
            KafkaMessage(frame_number(1), b"bare", [("__key_schema_id", frame_number(42, b""))]),
            KafkaMessage(frame_number(1), (1234).to_bytes(8)),
            KafkaMessage(frame_number(1), b"text"),
        ]
    )

    result = run_statistics(broker, topic, "--stop-at-end", "--fail-if-seen", 41, "--chart", cwd=tmp_path, status=3)

    assert "Schema ID 1 => 100%\nKey schema ID 41 => 67%\nKey schema ID 42 => 33%\n\n" in result.stdout
    assert "Schema ID 41 was seen in 2 message keys" in result.stderr
    assert "Key schema ID" in (tmp_path / "pie.html").read_text()


def test_worker_processes_keep_the_limit_and_the_offsets_exact(broker, tmp_path):
    topic = broker.create_topic(KafkaMessage(frame_number(n % 5 + 1), partition=n % 3) for n in range(3000))
    flags = ["--workers", 2, "--by-partition", "--json", "--verbose", "--path"]

    first = run_statistics(broker, topic, "--limit", 1234, *flags, tmp_path / "first.json").json()
    assert first["total"] == sum(broker.fetch_committed_offsets(topic).values()) == 1234
    rest = run_statistics(broker, topic, "--stop-at-end", *flags, tmp_path / "rest.json").json()

    assert (rest["total"], rest["reached_end"]) == (3000 - 1234, True)
    documents = [json.loads((tmp_path / name).read_text()) for name in ("first.json", "rest.json")]
    for schema_id, partition in product(range(1, 6), range(3)):
        offsets = [document.get(str(schema_id), {}).get(str(partition), []) for document in documents]
        assert offsets[0] + offsets[1] == [n // 3 for n in range(partition, 3000, 3) if n % 5 + 1 == schema_id]


def test_secrets_are_removed_from_the_process_list_and_not_logged(built_in_broker):
    flags = ["--bootstrap", built_in_broker.address, "--topic", built_in_broker.create_topic(), "--verbose"]
    secrets = ["--password", "first-secret", "-X", "sasl.oauthbearer.client.secret=second-secret"]

    with start(COMMAND, *flags, *secrets) as consumer:
        consumer.wait_for(lambda: "Starting to consume" in consumer.stderr)
        command_line = " ".join(psutil.Process(consumer.process.pid).cmdline())
        result = consumer.stop()

    assert COMMAND in command_line
    assert "-secret" not in command_line + result.stdout + result.stderr


def test_config_file_is_read_as_windows_saves_it(built_in_broker, tmp_path):
    topic = built_in_broker.create_topic([frame_number(1)])
    text = f"# Cluster\r\n\r\n bootstrap.servers = {built_in_broker.address} \r\nclient.id=a=b\r\n"
    (tmp_path / "client.properties").write_text(text, encoding="utf-8-sig")

    result = run(COMMAND, "--config", tmp_path / "client.properties", "--topic", topic, "--stop-at-end", "--json")

    assert get_counts(result.json()) == {"1": 1}


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "PLAINTEXT"),
        ({"user": "alice"}, "SASL_PLAINTEXT"),
        ({"client_certificate": "client.pem"}, "SSL"),
        ({"mechanism": "AWS_MSK_IAM"}, "SASL_SSL"),
        ({"tls": True, "properties": {"security.protocol": "sasl_plaintext"}}, "SASL_SSL"),
        ({"user": "alice", "properties": {"security.protocol": "SSL"}}, "SASL_SSL"),
        ({"user": "alice", "properties": {"ssl.ca.location": "ca.pem"}}, "SASL_SSL"),
        ({"properties": {"sasl.mechanisms": "SCRAM-SHA-512", "sasl.username": "alice"}}, "SASL_PLAINTEXT"),
    ],
)
def test_flags_and_properties_combine_without_dropping_tls(fields, expected):
    assert KafkaSettings(**fields).build_properties()["security.protocol"] == expected


@pytest.mark.parametrize("host", ["b-1.demo.abc123.c2.kafka.eu-west-1", "boot-abc.c2.kafka-serverless.eu-west-1"])
def test_msk_region_is_parsed_from_the_broker_name(host):
    assert KafkaSettings(bootstrap=f"{host}.amazonaws.com:9098").msk_region == "eu-west-1"


def test_partitions_are_stored_apart_and_times_and_keys_are_reported(broker, tmp_path):
    noon_ms = 1772366400_000
    messages = [(1, b"a", 2), (1, b"\xff", 0), (7, None, 2), (1, b"a", 2)]
    topic = broker.create_topic(
        KafkaMessage(frame_number(i), key, None, p, noon_ms + n) for n, (i, key, p) in enumerate(messages)
    )
    flags = ["--stop-at-end", "--store", "--by-partition", "--path", "p.json", "--chart", "--json"]

    schema = run_statistics(broker, topic, *flags, cwd=tmp_path).json()["schemas"][0]

    assert json.loads((tmp_path / "p.json").read_text()) == {"1": {"0": [0], "2": [0, 2]}, "7": {"2": [1]}}
    assert schema["example_keys"] == ["a", "\\xff"]
    assert (schema["first_seen"], schema["last_seen"]) == ("2026-03-01T12:00:00Z", "2026-03-01T12:00:00.003Z")
    assert "2 schemas in 4 records" in (tmp_path / "pie.html").read_text()


def test_oldest_false_starts_at_the_newest(broker):
    topic = broker.create_topic([frame_number(1)])
    flags = ["--bootstrap", broker.address, "--topic", topic, "--oldest=false", "--limit", 2, "--json"]

    with start(COMMAND, *flags) as consumer:
        consumer.wait_for(lambda: "Starting to consume" in consumer.stderr)
        broker.send_messages(topic, [frame_number(2), KafkaMessage(frame_number(2), partition=3)])

        assert get_counts(consumer.wait().json()) == {"2": 2}


def test_sigterm_on_an_empty_topic_gives_an_empty_result(broker):
    topic = broker.create_topic()

    with start(COMMAND, "--bootstrap", broker.address, "--topic", topic) as consumer:
        consumer.wait_for(lambda: "Starting to consume" in consumer.stderr)
        result = consumer.stop(signal.SIGTERM)

    assert (result.returncode, result.stdout) == (0, "Total messages consumed: 0\nWith no schema: 0\n")


def test_nothing_is_committed_when_the_result_cannot_be_stored(broker):
    topic = broker.create_topic([frame_number(1)])

    result = run_statistics(broker, topic, "--stop-at-end", "--store", "--path", "/dev/full", status=1)

    assert "No space left" in result.stderr
    assert broker.fetch_committed_offsets(topic) == {}


def test_a_schema_is_unused_only_if_the_whole_topic_was_read(broker):
    topic = broker.create_topic([frame_number(1), frame_number(2)])

    assert "before the topic's end" in run_statistics(broker, topic, "--limit", 1, "--fail-if-seen", 2, status=3).stderr
    assert "new --group" in run_statistics(broker, topic, "--stop-at-end", "--fail-if-seen", 1, status=3).stderr
    assert run_statistics(broker, topic, "--stop-at-end", "--fail-if-seen", 3, "--group", "new", "--json").json()[
        "unused"
    ]


def test_a_broker_that_is_unreachable_or_lost_ends_the_command_with_the_cause():
    """The two cases run concurrently, since each waits for a timeout."""
    with start(COMMAND, "--bootstrap", "127.0.0.1:1", "--topic", "orders") as never_connected:
        with BuiltInBroker() as stopped_broker:
            disconnected = start(
                COMMAND,
                "--bootstrap",
                stopped_broker.address,
                "--topic",
                stopped_broker.create_topic([frame_number(1)]),
            )
            disconnected.wait_for(lambda: "reached the topic's end" in disconnected.stderr)
        with disconnected:
            partial, nothing = disconnected.wait(), never_connected.wait()

    assert (nothing.returncode, partial.returncode) == (1, 1)
    assert "Connection refused" in nothing.stderr
    assert "Schema ID 1 => 100%" in partial.stdout
    assert "no offset was committed" in partial.stderr


@pytest.mark.parametrize(
    ("arguments", "status", "message"),
    [
        ([], 2, "Missing option '--topic'"),
        (["--topic", "t", "--oldest=perhaps"], 2, "not a valid boolean"),
        (["--topic", "t", "--user", "alice"], 2, "VCR_KAFKA_PASSWORD"),
        (["--topic", "t", "--tls", "--cert", "missing.pem"], 2, "not a file"),
        (["--topic", "t", "--tls", "--cert", __file__], 1, "Give --cert a PEM file"),
        (["--topic", "t", "--client-cert", __file__], 1, "Give --client-cert a PEM file"),
        (["--topic", "t", "--client-key", __file__], 2, "requires --client-cert"),
        (["--topic", "t", "--mechanism", "scram-sha512"], 2, "SCRAM-SHA-512 requires --user"),
        (["--topic", "t", "--mechanism", "kerberos"], 2, "expected one of PLAIN"),
        (["--topic", "t", "-X", "no.such.property=1"], 1, 'No such configuration property: "no.such.property"'),
        (["--topic", "t", "-X", "secret"], 2, "A value of -X is not of the form NAME=VALUE"),
        (["--topic", "t", "-Xenable.auto.commit=true"], 2, "enable.auto.commit cannot be set"),
        (["--topic", "t", "--config", "missing.properties"], 2, "No such file"),
        (["--topic", "t", "--from", "1h", "--to", "2h"], 2, "empty or reversed"),
    ],
)
def test_bad_flags_are_refused(arguments, status, message):
    assert message in run(COMMAND, "--bootstrap", "127.0.0.1:1", *arguments, status=status).stderr


def test_documented_python_example_runs_and_commits_nothing(built_in_broker, capsys):
    topic = built_in_broker.create_topic([frame_number(7)] * 3)
    (example,) = extract_code_blocks("docs/schemas.md", "python")

    exec(example.replace("localhost:9092", built_in_broker.address).replace("payments", topic), {})

    assert capsys.readouterr().out.endswith("7 3\nTrue\n")
    assert built_in_broker.fetch_committed_offsets(topic) == {}
