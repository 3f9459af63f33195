"""`put`, and the agreement of `cat`, `estimate` and `play` under filters."""

import base64
import json

import pytest

from kinesis_vcr import api
from tests.replay.support import DAY, build_archive, generate_records, group_by_key, list_received
from tests.search.sources import format_output, select_source
from tests.support.archives import T0
from tests.support.commands import run
from tests.support.docs import extract_code_blocks
from tests.support.schema_payloads import frame_number


@pytest.fixture
def target(fake_aws):
    fake_aws.create_stream("target", shards=2)
    return "target"


def generate_events(count):
    return [(f"customer-{n % 7}", b'{"order":{"id":%d},"total":%d}' % (8840 + n % 5, n), T0 + n) for n in range(count)]


def test_play_sends_and_estimate_counts_exactly_what_cat_shows(fake_aws, target, tmp_path):
    builder = build_archive(tmp_path, generate_events(300), shards=2, per_chunk=40)
    (tmp_path / "masks.py").write_text("def mask(record):\n    return record.data.replace(b'8841', b'****')\n")
    arguments = [DAY, *builder.flags, "--where", "payload.order.id = 8841", "--grep", r"\d{3}}$", "--sample", "60%"]
    arguments += ["--transform", "masks:mask"]

    lines = run("kinesis-vcr", "cat", *arguments, cwd=tmp_path).json_lines()
    estimate = run("kinesis-vcr", "estimate", *arguments, "--target-stream", target, "--json", cwd=tmp_path).json()
    run("kinesis-vcr", "play", *arguments, "--target-stream", target, cwd=tmp_path)

    shown = [(line["partition_key"], base64.b64decode(line["data"])) for line in lines]
    assert 0 < len(shown) == estimate["records"] < 40
    assert all(b"****" in payload for _, payload in shown)
    assert group_by_key(list_received(fake_aws)) == group_by_key(shown)


def test_play_sends_nothing_if_a_payload_cannot_be_searched(fake_aws, target, tmp_path):
    builder = build_archive(tmp_path, [*generate_events(5), ("key", frame_number(7), T0 + 9)])
    options = api.ReplayOptions(filter=api.RecordFilter(where="payload.order.id = 8841"))

    with pytest.raises(api.VcrError, match="pass --registry"):
        api.replay(api.plan_replay(builder.archive, DAY, target=target, options=options))
    assert list_received(fake_aws) == []


def test_edited_lines_from_a_pipe_arrive_in_key_order(fake_aws, target, tmp_path):
    events = generate_events(60)
    lines = format_output(select_source(build_archive(tmp_path, events, shards=2)), decode=True)

    result = run("kinesis-vcr", "put", "-", "--target-stream", target, "--json", stdin=lines.replace(b"8841", b"9952"))

    assert result.json()["records"] == 60
    edited = [(key, payload.replace(b"8841", b"9952")) for key, payload, _ in events]
    assert group_by_key(list_received(fake_aws)) == group_by_key(edited)


@pytest.mark.parametrize(
    ("last_line", "message"),
    [("{", "invalid JSON"), (json.dumps({"payload": "x" * 2**20 + "x"}), "the record has 1,048,577 bytes")],
    ids=["syntax", "size"],
)
def test_a_bad_last_line_stops_the_command_before_it_sends(fake_aws, target, tmp_path, last_line, message):
    (tmp_path / "a.jsonl").write_text('{"payload": 1}\n')
    (tmp_path / "b.jsonl").write_text('{"payload": 2}\n' + last_line)

    result = run("kinesis-vcr", "put", "a.jsonl", "b.jsonl", "--target-stream", target, cwd=tmp_path, status=2)

    assert f"b.jsonl, line 2: {message}" in result.stderr
    assert list_received(fake_aws) == []


def test_a_state_continues_with_the_same_content_and_refuses_another(fake_aws, target, tmp_path):
    records, path = generate_records(400, keys=50), tmp_path / "records.jsonl"
    path.write_text("\n".join(json.dumps({"partition_key": key, "payload": data.decode()}) for key, data, _ in records))

    def put_file():
        with api.open_files(path) as files:
            return api.replay(api.plan_put(files, target=target, state=str(tmp_path / "state")))

    fake_aws.fail_next("PutRecords", "AccessDeniedException", after=3)
    with pytest.raises(api.ReplayStoppedError):
        put_file()
    assert put_file().records_before > 0
    assert group_by_key(list_received(fake_aws)) == group_by_key(records)
    path.write_text('{"payload": "other"}')
    with pytest.raises(api.UsageError, match="SHA-256"):
        put_file()


def test_records_without_a_key_are_spread_over_the_shards(fake_aws, target, tmp_path):
    (tmp_path / "lines").write_text("\n".join(map(str, range(100))))

    with api.open_files(tmp_path / "lines", input_format="lines") as files:
        api.replay(api.plan_put(files, target=target))
        with pytest.raises(api.UsageError, match="--speed follows arrival times"):
            api.plan_put(files, target=target, options=api.ReplayOptions(speed=1))

    assert sorted(int(data) for _, data in list_received(fake_aws)) == list(range(100))
    assert len({record.shard_id for record in fake_aws.list_stored_records(target)}) == 2


def test_the_python_examples_in_the_docs_run(fake_aws, tmp_path, monkeypatch, capsys):
    fake_aws.configure(buckets={"my-archive": tmp_path})
    fake_aws.create_stream("orders-staging")
    events = [("customer-42", b'{"type":"charged","order":{"id":8841,"total":19.90}}', T0 + n) for n in range(2)]
    build_archive(tmp_path, [*events, *generate_events(1)])
    (tmp_path / "fixed.jsonl").write_text('{"partition_key": "customer-42", "payload": {}}')
    monkeypatch.chdir(tmp_path)

    for page in ("docs/search.md", "docs/put.md"):
        for example in extract_code_blocks(page, "python"):
            exec(example, {})

    assert capsys.readouterr().out.splitlines() == ["customer-42 19.90"] * 2 + ["[{'charges': 2}]", "1"]
