"""Behaviour that librdkafka's mock broker does not have: authentication, transactions, time lookups and deletion."""

import pytest
from confluent_kafka import Consumer, Producer, TopicPartition
from confluent_kafka.admin import AdminClient, NewPartitions

from kinesis_vcr.analysis.schemas.report_builder import SchemaOptions
from kinesis_vcr.model.timestamps import get_now_ms
from kinesis_vcr.model.window import Window
from tests.support.commands import run, start, wait_until
from tests.support.kafka import (
    COMMAND,
    PARTITION_COUNT,
    PASSWORD,
    USER,
    KafkaMessage,
    count_topic,
    run_statistics,
    write_certificate,
)
from tests.support.schema_payloads import frame_number, get_counts

pytestmark = pytest.mark.long


@pytest.fixture
def broker(apache_broker):
    return apache_broker


def run_on_listener(protocol, broker, *arguments, **options):
    topic = broker.create_topic([frame_number(1)])
    return run(
        COMMAND, "--bootstrap", broker.addresses[protocol], "--topic", topic, "--limit", 1, *arguments, **options
    )


@pytest.mark.parametrize("protocol", ["SSL", "SASL_PLAINTEXT", "SASL_SSL"])
def test_sasl_and_tls(broker, protocol):
    login = ["--user", USER, "--password", PASSWORD] if "SASL" in protocol else []
    tls = ["--tls", "--cert", broker.certificate] if "SSL" in protocol else []

    result = run_on_listener(protocol, broker, *login, *tls, "--verbose")

    assert "Schema ID 1 => 100%" in result.stdout
    assert PASSWORD not in result.stderr


def test_the_password_may_come_from_the_environment_and_a_certificate_turns_tls_on(broker):
    flags = ["--user", USER, "--cert", broker.certificate]

    assert "=> 100%" in run_on_listener("SASL_SSL", broker, *flags, env={"VCR_KAFKA_PASSWORD": PASSWORD}).stdout


def test_a_wrong_password_is_named_and_not_shown(broker):
    flags = ["--user", USER, "--password", "not-the-one", "--tls", "--cert", broker.certificate, "--verbose"]

    result = run_on_listener("SASL_SSL", broker, *flags, status=1)

    assert "Invalid username or password" in result.stderr
    assert "not-the-one" not in result.stderr


def test_a_certificate_from_another_authority_is_refused(broker, tmp_path):
    result = run_on_listener("SSL", broker, "--tls", "--cert", write_certificate(tmp_path / "other"), status=1)

    assert "certificate verify failed" in result.stderr


def test_a_port_that_requires_a_login_is_explained(broker):
    assert "--tls, --user" in run_on_listener("SASL_SSL", broker, status=1).stderr


def test_a_missing_topic_is_named_and_not_created(broker):
    assert "The topic does not exist" in run_statistics(broker, "no-such-topic", status=1).stderr
    admin = AdminClient({"bootstrap.servers": broker.address})
    assert "no-such-topic" not in admin.list_topics(timeout=30).topics


def test_the_end_is_found_behind_transactions_and_aborted_messages_are_not_counted(broker):
    topic = broker.create_topic()
    producer = Producer({"bootstrap.servers": broker.address, "transactional.id": topic, "log_level": 2})
    producer.init_transactions(60)
    for number, finish in (1, producer.commit_transaction), (2, producer.abort_transaction):
        producer.begin_transaction()
        producer.produce(topic, frame_number(number), partition=0)
        producer.flush(60)
        finish(60)

    assert get_counts(run_statistics(broker, topic, "--stop-at-end", "--json").json()) == {"1": 1}


def open_transaction(broker, topic):
    """Start a transaction with one message of schema 7, and return its producer."""
    producer = Producer({"bootstrap.servers": broker.address, "transactional.id": topic, "log_level": 2})
    producer.init_transactions(60)
    producer.begin_transaction()
    producer.produce(topic, frame_number(7), partition=0)
    producer.flush(60)
    return producer


def test_an_open_transaction_is_an_unread_tail(broker):
    topic = broker.create_topic([frame_number(1)])
    producer = open_transaction(broker, topic)
    broker.send_messages(topic, [frame_number(41)] * 100)

    blocked = run_statistics(broker, topic, "--stop-at-end", "--fail-if-seen", 41, "--json", status=3)
    producer.commit_transaction(60)
    resumed = run_statistics(broker, topic, "--stop-at-end", "--json").json()

    assert (get_counts(blocked.json()), blocked.json()["reached_end"]) == ({"1": 1}, False)
    assert "an open transaction in partition 0" in blocked.stderr
    assert (get_counts(resumed), resumed["reached_end"]) == ({"41": 100, "7": 1}, True)


def test_a_transaction_that_finishes_soon_is_awaited(broker):
    topic = broker.create_topic([frame_number(1)])
    producer = open_transaction(broker, topic)

    with start(COMMAND, "--bootstrap", broker.address, "--topic", topic, "--stop-at-end", "--json") as consumer:
        consumer.wait_for(lambda: "Starting to consume" in consumer.stderr)
        producer.commit_transaction(60)
        result = consumer.wait().json()

    assert (get_counts(result), result["reached_end"]) == ({"1": 1, "7": 1}, True)


def test_from_and_to_select_by_timestamp_in_any_order_and_ignore_the_group(broker):
    start_ms = get_now_ms() - 3_600_000
    offsets_ms = [-1, 0, -5, 60_000, 59_999, 30_000]
    topic = broker.create_topic(
        KafkaMessage(frame_number(number), timestamp_ms=start_ms + offset_ms)
        for number, offset_ms in enumerate(offsets_ms, start=1)
    )
    run_statistics(broker, topic, "--limit", 2)

    flags = ["--from", start_ms, "--to", "+1m", "--fail-if-seen", 4, "--json"]
    result = run_statistics(broker, topic, *flags).json()
    before = run_statistics(broker, topic, "--to", start_ms, "--json").json()
    after = run_statistics(broker, topic, "--from", start_ms + 59_999, "--limit", 2, "--json").json()

    assert (get_counts(result), result["unused"]) == ({"2": 1, "5": 1, "6": 1}, True)
    assert (get_counts(before), get_counts(after)) == ({"1": 1, "3": 1}, {"4": 1, "5": 1})
    assert broker.fetch_committed_offsets(topic) == {0: 2}


def test_a_window_that_may_include_deleted_messages_fails_the_gate(broker):
    start_ms = get_now_ms() - 3_600_000
    topic = broker.create_topic(KafkaMessage(frame_number(n + 1), timestamp_ms=start_ms + n * 1000) for n in range(3))
    admin = AdminClient({"bootstrap.servers": broker.address})
    for future in admin.delete_records([TopicPartition(topic, 0, 1)]).values():
        future.result(60)

    def check_gate(offset_ms):
        window = Window(start_ms + offset_ms, start_ms + 9000)
        return count_topic(broker, topic, SchemaOptions(fail_if_seen=1), window=window).gate_failures

    assert "may have been deleted from partition 0" in check_gate(0)[0]
    assert check_gate(1500) == []


def test_a_partition_that_is_added_meanwhile_is_read(broker):
    topic = broker.create_topic([frame_number(1)])
    admin = AdminClient({"bootstrap.servers": broker.address})

    with start(COMMAND, "--bootstrap", broker.address, "--topic", topic, "--limit", 2, "--json") as consumer:
        consumer.wait_for(lambda: "Starting to consume" in consumer.stderr)
        admin.create_partitions([NewPartitions(topic, PARTITION_COUNT + 1)])[topic].result(60)
        wait_until(lambda: PARTITION_COUNT in admin.list_topics(topic, timeout=30).topics[topic].partitions)
        producer = Producer({"bootstrap.servers": broker.address})
        producer.produce(topic, frame_number(2), partition=PARTITION_COUNT)
        producer.flush(60)

        assert get_counts(consumer.wait().json()) == {"1": 1, "2": 1}


def test_a_group_in_use_keeps_its_partitions_and_its_offsets(broker):
    topic = broker.create_topic([frame_number(1)])

    with Consumer({"bootstrap.servers": broker.address, "group.id": "busy", "enable.auto.commit": False}) as member:
        member.subscribe([topic])
        wait_until(lambda: member.poll(0.1) or member.assignment())
        result = run_statistics(broker, topic, "--group", "busy", "--stop-at-end", status=1)

        assert len(member.assignment()) == PARTITION_COUNT
    assert "Schema ID 1 => 100%" in result.stdout
    assert "Other consumers are using the group" in result.stderr
    assert broker.fetch_committed_offsets(topic, "busy") == {}
