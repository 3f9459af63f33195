"""`kinesis-vcr record` under the real daemon."""

import json
import shlex
import sys
import time
from random import Random

import javaproperties
import psutil
import pytest

from kinesis_vcr.kinesis.kpl import UserRecord, frame_message, pack_aggregate
from kinesis_vcr.kinesis.shards import HASH_SPACE
from kinesis_vcr.model.timestamps import format_time
from kinesis_vcr.record.kcl import properties
from kinesis_vcr.record.kcl.daemon import CLASS_PATH, JAR_DIRECTORY, MAIN_CLASS, find_java
from kinesis_vcr.record.kcl.lease_table import SentinelCheckpoint, get_default_table_name
from tests.support.archives import make_shard_id
from tests.support.commands import find_executable, run, start, wait_until
from tests.support.daemon import read_archived_records, start_recorder
from tests.support.proxy import Proxy, drop_connection
from tests.support.stream_producer import StreamProducer, sort_by_key

LONG_BUFFER_TIME_MS = 3_600_000  # so that only a stop flushes the buffer


def wait_until_exited(processes):
    def has_exited(process):
        try:
            return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    wait_until(lambda: all(map(has_exited, processes)))


def test_every_kind_of_record_survives_without_a_locale(aws, make_stream, make_bucket, tmp_path):
    producer, archive = StreamProducer(aws, make_stream()), f"s3://{make_bucket()}/some prefix"
    producer.put_record("kéy-日-😀", bytes(range(256)))
    producer.put_record("empty", b"")
    producer.put_record("k", Random(0).randbytes(2**20 - 1))
    parts = [UserRecord("ü", b"first"), UserRecord("b", b""), UserRecord("ü", b"\x00\x00\x00\x00\x07third")]
    producer.put_aggregate(parts)
    temporary_directory = tmp_path / ("a long name with spaces, é " * 5)
    temporary_directory.mkdir()

    with start_recorder(producer.stream, archive, env={"LC_ALL": "C", "TMPDIR": temporary_directory}) as recorder:
        recorder.wait_for(lambda: read_archived_records(producer.stream, archive) == producer.sent)
        last = producer.put_record("one record", b"and then silence")
        recorder.wait_for(
            lambda: getattr(producer.read_leases()[make_shard_id(0)].position, "sequence_number", "") == last
        )
        descendants = recorder.list_descendants()

        assert recorder.stop().returncode == 0
        assert {entry["level"] for entry in recorder.list_events()} == {"info"}

    assert read_archived_records(producer.stream, archive) == producer.sent
    wait_until_exited(descendants)
    assert list(temporary_directory.iterdir()) == []


def test_no_aggregate_is_dropped_and_until_ends_the_recording(aws, make_stream, tmp_path):
    """The stock daemon drops each of these aggregates, and the whole batch around the first three malformed ones."""
    producer = StreamProducer(aws, make_stream(shards=4))
    secret = b"secret payload"
    malformed_aggregates = [
        frame_message(b"\x0a\x01k\x12\x09undefined\x1a\x14\x08\x00\x10\x00\x1a\x0e" + secret),  # hash key not a number
        frame_message(b"\x0a\x01k\x1a\x05\x08\x00\x1a\x01x\x1a\x12\x08\x07\x1a\x0e" + secret),  # key index 7 of 1
        frame_message(b"\x0a\x01k\x1a\x14\x08\x00\x10\x03\x1a\x0e" + secret),  # hash key index 3 of 0
        frame_message(b"\x0a\x01k"),  # no user record
    ]
    for aggregate in malformed_aggregates:
        producer.put_records(20)
        producer.put_record("key-0", aggregate)
    producer.put_aggregate([UserRecord(f"mixed-{number}", b"%d" % number) for number in range(200)])
    producer.put_aggregate(
        [UserRecord("nested", pack_aggregate([UserRecord("inner", b"a"), UserRecord("inner", b"b")]))]
    )
    producer.put_aggregate([UserRecord("last", b"%d" % number) for number in range(3)])

    with start_recorder(producer.stream, tmp_path, "--until", "now", "--buffer-size", 100, "-v") as recorder:
        assert recorder.wait().returncode == 0
        assert {entry["level"] for entry in recorder.list_events()} == {"debug", "info"}
        assert "secret" not in recorder.stderr

    assert sort_by_key(read_archived_records(producer.stream, tmp_path)) == sort_by_key(producer.sent)
    assert producer.read_leases()[producer.sent[-1][0]].position.sub_sequence_number == 2
    run("kinesis-vcr", "verify", "--against-stream", "--source-stream", producer.stream, "--archive", tmp_path)


@pytest.mark.parametrize("retrieval", ["polling", pytest.param("fanout", marks=pytest.mark.long)])
def test_a_split_and_a_merge_keep_each_keys_order(aws, make_stream, tmp_path, retrieval):
    producer = StreamProducer(aws, make_stream())
    kinesis, stream = producer.kinesis, producer.stream

    with start_recorder(stream, tmp_path, "--retrieval", retrieval) as recorder:
        recorder.wait_until_recording()
        producer.put_records(20)
        kinesis.split_shard(StreamName=stream, ShardToSplit=make_shard_id(0), NewStartingHashKey=str(HASH_SPACE // 2))
        producer.put_records(20)
        recorder.wait_until_recording(shards=3)
        kinesis.merge_shards(StreamName=stream, ShardToMerge=make_shard_id(1), AdjacentShardToMerge=make_shard_id(2))
        producer.put_records(20)
        recorder.wait_for(lambda: len(read_archived_records(stream, tmp_path)) == 60)

        assert recorder.stop().returncode == 0
        assert len(recorder.list_events("the shard has ended")) == 3

    assert sort_by_key(read_archived_records(stream, tmp_path)) == sort_by_key(producer.sent)
    run("kinesis-vcr", "verify", "--read-data", "--source-stream", stream, "--archive", tmp_path)
    arn = kinesis.describe_stream_summary(StreamName=stream)["StreamDescriptionSummary"]["StreamARN"]
    assert len(kinesis.list_stream_consumers(StreamARN=arn)["Consumers"]) == (retrieval == "fanout")


def test_a_stop_stores_the_buffer_and_a_restart_resumes_after_it(aws, make_stream, tmp_path):
    producer = StreamProducer(aws, make_stream())

    for stop in ("press_ctrl_c", "stop"):
        producer.put_records(5)
        with start_recorder(
            producer.stream, tmp_path, "--metrics-listen", 0, buffer_time=LONG_BUFFER_TIME_MS
        ) as recorder:
            recorder.wait_for(lambda: recorder.sum_metric("buffered_bytes"))
            assert read_archived_records(producer.stream, tmp_path) == producer.sent[:-5]

            assert getattr(recorder, stop)().returncode == 0
        assert read_archived_records(producer.stream, tmp_path) == producer.sent
        assert producer.read_leases()[make_shard_id(0)].owner is None

    assert [len(path.read_bytes().split()) for path in tmp_path.glob("*/2*/*")] == [5, 5]

    other = tmp_path / "other"
    result = run("kinesis-vcr", "record", "--source-stream", producer.stream, "--archive", other, status=1)
    assert "belongs to another archive" in result.stderr
    assert "--application-name" in result.stderr
    assert not other.exists()


@pytest.mark.long
def test_kill_9_of_any_process_ends_them_all_and_from_latest_skips_nothing(aws, make_stream, tmp_path):
    """Nothing is checkpointed until the last run, so the lease holds only its starting point throughout."""
    producer, archive = StreamProducer(aws, make_stream()), tmp_path / "archive"
    producer.kinesis.put_record(StreamName=producer.stream, PartitionKey="a", Data=b"too early")
    next_second = int(time.time()) + 1
    wait_until(lambda: time.time() > next_second)
    process_selectors = [lambda r: r.get_jvm(), lambda r: r.list_relays()[0], lambda r: r.process]
    worker_ids = set()

    for select_process in process_selectors:
        with start_recorder(
            producer.stream, archive, "--from", "latest", buffer_time=LONG_BUFFER_TIME_MS, env={"TMPDIR": tmp_path}
        ) as recorder:
            recorder.wait_until_recording()
            producer.put_records(1)
            descendants = recorder.list_descendants()
            select_process(recorder).kill()

            assert recorder.wait().returncode != 0
            assert "Traceback" not in recorder.stderr
            wait_until_exited(descendants)
            worker_ids.add(recorder.list_events("starting")[0]["worker_id"])
        assert producer.read_leases()[make_shard_id(0)].checkpoint is SentinelCheckpoint.AT_TIMESTAMP

    with start_recorder(producer.stream, archive, "--from", "latest", properties={"workerId": "new-host"}) as recorder:
        # Sooner than the 120 s for which the dead leader holds its lock.
        recorder.wait_for(lambda: read_archived_records(producer.stream, archive) == producer.sent, timeout=100)

        assert recorder.list_events("--from has no effect")
        assert recorder.list_events("waiting for leases")
    assert len(worker_ids) == 1
    assert list(tmp_path.glob("kinesis-vcr-*")) == []


def test_health_means_progress_and_an_outage_loses_nothing(aws, fake_aws, make_stream, tmp_path):
    fake_aws.configure(buckets={"archive": tmp_path})
    producer = StreamProducer(aws, make_stream())
    endpoints = {"AWS_ENDPOINT_URL": aws.endpoint, "AWS_ENDPOINT_URL_S3": fake_aws.endpoint}

    with start_recorder(producer.stream, "s3://archive", "--metrics-listen", "127.0.0.1:0", env=endpoints) as recorder:
        assert recorder.fetch_path("/healthz")[0] == 503
        recorder.wait_for(lambda: recorder.fetch_path("/healthz") == (200, "ok\n"))

        fake_aws.configure(s3_latency=40)
        producer.put_records(3)
        recorder.wait_for(lambda: recorder.fetch_path("/healthz")[0] == 503)
        assert f"{make_shard_id(0)} has made no progress" in recorder.fetch_path("/healthz")[1]
        assert producer.read_leases()[make_shard_id(0)].position is None

        fake_aws.configure(s3_latency=0)
        recorder.wait_for(lambda: recorder.fetch_path("/healthz")[0] == 200)
        recorder.wait_for(lambda: recorder.sum_metric("records_total") == 3)
        assert read_archived_records(producer.stream, tmp_path) == producer.sent

        fake_aws.configure(denied=["PutObject"])
        producer.put_records(1)
        result = recorder.wait()
    assert result.returncode == 1
    assert "AccessDenied" in result.stderr.splitlines()[-1]


@pytest.mark.long
def test_checkpoint_is_retried_after_a_broken_connection_to_dynamodb(aws, make_stream, tmp_path):
    producer, is_broken = StreamProducer(aws, make_stream()), True
    last = producer.put_record("a", b"stored, and not yet checkpointed")

    async def intercept(call, forward):
        return (
            drop_connection()
            if is_broken and call.target == "UpdateItem" and last in call.body.decode()
            else await forward()
        )

    with Proxy(aws.endpoint, intercept) as proxy:
        endpoints = {"AWS_ENDPOINT_URL": aws.endpoint, "AWS_ENDPOINT_URL_DYNAMODB": proxy.endpoint}
        settings = {"env": endpoints, "properties": {"failoverTimeMillis": 60_000}}
        with start_recorder(producer.stream, tmp_path, "--metrics-listen", "127.0.0.1:0", **settings) as recorder:
            recorder.wait_for(lambda: recorder.sum_metric("checkpoint_failures"))
            is_broken = False
            recorder.wait_for(
                lambda: getattr(producer.read_leases()[make_shard_id(0)].position, "sequence_number", "") == last
            )

            assert recorder.stop().returncode == 0
    assert read_archived_records(producer.stream, tmp_path) == producer.sent


@pytest.mark.long
@pytest.mark.parametrize("main_class", [MAIN_CLASS, "software.amazon.kinesis.multilang.MultiLangDaemon"])
def test_users_own_daemon_runs_the_processor_from_the_shipped_files(aws, make_stream, tmp_path, main_class):
    producer, archive = StreamProducer(aws, make_stream(shards=2)), tmp_path / "archive"
    producer.put_aggregate([UserRecord(f"kéy-日-{number}", b"%d" % number) for number in range(20)])
    edits = {
        "executableName": f"{find_executable('kinesis-vcr')} processor --buffer-time 100",
        "streamName": producer.stream,
        "applicationName": get_default_table_name(producer.stream),
        "kinesisEndpoint": aws.endpoint,
        "dynamoDBEndpoint": aws.endpoint,
        "metricsLevel": "NONE",
    }
    settings = (
        properties.read_default_properties()
        | javaproperties.loads(properties.QUICK_PROPERTIES_PATH.read_text())
        | edits
    )
    assert settings["disableWorkerMetrics"] == "true"
    (tmp_path / "my.properties").write_text(javaproperties.dumps(settings))
    directory = properties.PROPERTIES_DIRECTORY
    arguments = [f"@{directory}/jvm.options", "-Daws.cborEnabled=false"]
    arguments += [f"-Dlogback.configurationFile={directory}/logback.xml"]
    if main_class == MAIN_CLASS:
        arguments += ["-cp", CLASS_PATH, main_class, tmp_path / "my.properties"]
    else:
        arguments += ["-cp", f"{JAR_DIRECTORY}/*", main_class, "-p", tmp_path / "my.properties"]
    environment = {"VCR_SOURCE_STREAM_NAME": producer.stream, "VCR_ARCHIVE": archive, "LC_ALL": "C"}

    with start(find_java(), *arguments, env=environment) as daemon:
        daemon.wait_for(lambda: any(lease.position for lease in (producer.read_leases() or {}).values()))

        assert read_archived_records(producer.stream, archive) == producer.sent
        assert "ERROR" not in daemon.stdout


def test_from_a_time_begins_with_the_shards_that_were_open_then(aws, make_stream, tmp_path):
    producer = StreamProducer(aws, make_stream())
    producer.kinesis.update_shard_count(StreamName=producer.stream, TargetShardCount=2, ScalingType="UNIFORM_SCALING")
    producer.put_records(7)
    begin = int(time.time()) + 1
    wait_until(lambda: time.time() > begin)
    producer.put_records(7)

    with start_recorder(producer.stream, tmp_path, "--from", format_time(begin * 1000)) as recorder:
        recorder.wait_for(
            lambda: sort_by_key(read_archived_records(producer.stream, tmp_path)) == sort_by_key(producer.sent[7:])
        )
        assert list(producer.read_leases()) == [make_shard_id(1), make_shard_id(2)]
        run("kinesis-vcr", "verify", "--source-stream", producer.stream, "--archive", tmp_path)

        producer.kinesis.delete_stream(StreamName=producer.stream)
        result = recorder.wait()
    assert result.returncode == 1
    assert list(tmp_path.rglob("end.json")) == []


def test_the_daemon_has_the_profiles_identity_and_endpoint_and_the_arns_region(aws, tmp_path):
    """The profile's credential_process works only in the recorder's working directory, not in the daemon's."""
    kinesis = aws.create_client("kinesis", "eu-west-1")
    kinesis.create_stream(StreamName=tmp_path.name, ShardCount=1)
    kinesis.put_record(StreamName=tmp_path.name, PartitionKey="a", Data=b"abroad")
    credentials = {"Version": 1, "AccessKeyId": "from-profile", "SecretAccessKey": "hush-hush", "SessionToken": "t"}
    (tmp_path / "credentials.json").write_text(json.dumps(credentials))
    print_credentials = shlex.join([sys.executable, "-c", "print(open('credentials.json').read())"])
    profile = (
        f"[profile ops]\nregion = us-west-2\nendpoint_url = {aws.endpoint}\ncredential_process = {print_credentials}\n"
    )
    (tmp_path / "config").write_text(profile)
    environment = dict.fromkeys(aws.environment.keys() - {"AWS_EC2_METADATA_DISABLED"}) | {"AWS_CONFIG_FILE": "config"}
    arn = f"arn:aws:kinesis:eu-west-1:123456789012:stream/{tmp_path.name}"

    with start_recorder(arn, "archive", "--profile", "ops", "-v", env=environment, cwd=tmp_path) as recorder:
        assert recorder.wait_for(lambda: read_archived_records(tmp_path.name, tmp_path / "archive"))[0][2] == b"abroad"

        assert {entry["level"] for entry in recorder.list_events() if "daemon" in entry} >= {"info"}
        assert "hush-hush" not in recorder.stderr + str(recorder.get_jvm().environ())
