"""Filters, decoding and `query` beside `cat | jq`, and their memory.

python -m benchmarks.search [where] [grep] [decode] [encoded] [memory]

The baseline's `cat` is this installation's, or the executable in BASELINE_KINESIS_VCR, such as that of release 2.0.0.
"""

import gzip
import json
import os
import random
import shlex
import shutil
import subprocess
from io import BytesIO

import fastavro

from benchmarks.harness import CACHE_DIRECTORY, build_once, measure, print_heading, print_row, select_benchmarks
from tests.search.registry import RegistryServer
from tests.support.archives import T0, ArchiveBuilder
from tests.support.commands import find_executable
from tests.support.schema_payloads import frame_number

CACHE = CACHE_DIRECTORY / "search"
SHARD_COUNT = 4
CHUNK_RECORD_COUNT = 25_000
CHUNK_MS = 60_000
JSON_CHUNKS_PER_SHARD = 10
DATE = "2026-03-01"

JSON_HEADING = "1M JSON events: seconds of cat | jq, and ours"
JQ_PAYLOAD = ".data | @base64d | fromjson"
ONE_FIELD = "payload.order.id = 46930"  # that of the first event
TWO_FIELDS = "payload.type = 'charged' and payload.order.total > 495"


def build_avro_record(name, **types):
    return {"type": "record", "name": name, "fields": [{"name": key, "type": value} for key, value in types.items()]}


ITEM_SCHEMA = build_avro_record("Item", sku="string", quantity="int", price="double")
ORDER_SCHEMA = build_avro_record(
    "Order", id="long", total="double", currency="string", items={"type": "array", "items": ITEM_SCHEMA}
)
EVENT_SCHEMA = build_avro_record(
    "Event", event_id="string", type="string", customer="string", order=ORDER_SCHEMA, user_agent=["null", "string"]
)
PARSED_EVENT_SCHEMA = fastavro.parse_schema(EVENT_SCHEMA)


def generate_event(generator):
    items = [
        {"sku": f"sku-{generator.randrange(9999)}", "quantity": 1, "price": generator.randrange(9999) / 100}
        for _ in range(generator.randint(1, 4))
    ]
    order = {"id": generator.randrange(100_000), "total": generator.randrange(50_000) / 100, "currency": "EUR"}
    return {
        "event_id": f"{generator.getrandbits(128):032x}",
        "type": generator.choice(["created", "charged", "shipped"]),
        "customer": f"customer-{generator.randrange(10_000)}",
        "order": order | {"items": items},
        "user_agent": "Mozilla/5.0 (X11; Linux x86_64) AppleWebKit/537.36",
    }


def encode_json(event):
    return json.dumps(event).encode()


def encode_gzip(event):
    return gzip.compress(encode_json(event), mtime=0)


def encode_avro(event):
    stream = BytesIO()
    fastavro.schemaless_writer(stream, PARSED_EVENT_SCHEMA, event)
    return frame_number(1, stream.getvalue())


def build_archive(encode, chunks_per_shard):
    """Return the flags of an archive in which each shard repeats its own chunk of events every minute."""

    def write_archive(directory):
        generator, builder = random.Random(0), ArchiveBuilder(directory)
        for number in range(SHARD_COUNT):
            shard = builder.open_shard(number, of=SHARD_COUNT)
            events = [generate_event(generator) for _ in range(CHUNK_RECORD_COUNT)]
            records = [(event["customer"], encode(event)) for event in events]
            for start_ms in range(T0, T0 + chunks_per_shard * CHUNK_MS, CHUNK_MS):
                shard.write([(key, payload, start_ms + index) for index, (key, payload) in enumerate(records)])

    directory = build_once(CACHE / f"{encode.__name__}-{chunks_per_shard}", write_archive)
    return ["--archive", str(directory), "--source-stream", "orders"]


def measure_pipeline(flags, jq_arguments, **options):
    executable = os.environ.get("BASELINE_KINESIS_VCR") or find_executable("kinesis-vcr")
    pipeline = f"{shlex.join([executable, 'cat', DATE, *flags])} | {shlex.join(['jq', '-c', jq_arguments])}"
    return measure([shutil.which("sh"), "-c", pipeline], **options)


def print_speedup(name, measurement, baseline, at_least=None):
    title = f"{name} ({measurement.peak_megabytes:.0f} MB)"
    print_row(f"{title}, wall", baseline.wall_seconds, baseline=measurement.wall_seconds, at_least=at_least)
    print_row(f"{title}, CPU", baseline.cpu_seconds, baseline=measurement.cpu_seconds)


def compare_search(name, arguments, jq_filter, at_least):
    flags = build_archive(encode_json, JSON_CHUNKS_PER_SHARD)
    ours, baseline = measure(["kinesis-vcr", "cat", DATE, *flags, *arguments]), measure_pipeline(flags, jq_filter)
    assert sorted(ours.stdout.splitlines()) == sorted(baseline.stdout.splitlines()) != []
    print_speedup(name, ours, baseline, at_least)


def measure_where():
    print_heading(JSON_HEADING)
    compare_search("--where, one field", ["--where", ONE_FIELD], f"select({JQ_PAYLOAD} | .order.id == 46930)", 10)
    jq_filter = f'select({JQ_PAYLOAD} | .type == "charged" and .order.total > 495)'
    compare_search("--where, two fields", ["--where", TWO_FIELDS], jq_filter, 10)


def measure_grep():
    print_heading(JSON_HEADING)
    compare_search("--grep", ["--grep", "customer-8841"], 'select(.data | @base64d | test("customer-8841"))', 20)


def measure_decode():
    flags = build_archive(encode_json, JSON_CHUNKS_PER_SHARD)
    print_heading(JSON_HEADING)
    ours = measure(["kinesis-vcr", "cat", DATE, *flags, "--decode"], stdout=subprocess.DEVNULL)
    baseline = measure_pipeline(flags, f".payload = ({JQ_PAYLOAD}) | del(.data)", stdout=subprocess.DEVNULL)
    print_speedup("--decode", ours, baseline, 3)


def measure_encoded():
    with RegistryServer() as registry:
        registry.register("events", {"schema": json.dumps(EVENT_SCHEMA)})
        for name, arguments in {"--where": ["--where", ONE_FIELD], "--decode": ["--decode"]}.items():
            print_heading(f"400k events, {name}: CPU seconds, and as JSON")
            cpu_seconds = {}
            for encode in (encode_json, encode_gzip, encode_avro):
                command = ["kinesis-vcr", "cat", DATE, *build_archive(encode, 4), *arguments, "--workers", "1"]
                command += ["--registry", registry.url]
                cpu_seconds[encode] = measure(command, stdout=subprocess.DEVNULL).cpu_seconds
            print_row("gzip", cpu_seconds[encode_gzip], baseline=cpu_seconds[encode_json])
            print_row("Avro", cpu_seconds[encode_avro], baseline=cpu_seconds[encode_json])


def measure_memory():
    flags = build_archive(encode_json, JSON_CHUNKS_PER_SHARD)
    windows = [DATE], [f"{DATE}T12:00", f"{DATE}T12:01"]
    print_heading("Peak MB for 1M events, and for 100k")
    commands = {
        "cat --where": ["cat", "--where", TWO_FIELDS],
        "cat --decode": ["cat", "--decode"],
        "cat --decode --sort time": ["cat", "--decode", "--sort", "time"],
        "query": ["query", "select payload.type, sum(payload.order.total) from records group by 1"],
    }
    for name, arguments in commands.items():
        large, small = (
            measure(["kinesis-vcr", *arguments, *window, *flags], stdout=subprocess.DEVNULL) for window in windows
        )
        title = f"{name} ({large.cpu_seconds:.1f} CPU s)"
        print_row(title, large.peak_megabytes, baseline=small.peak_megabytes, at_most=1.25)
    print_heading("Seconds for --limit 1, and for --limit 0")
    first, none = (measure(["kinesis-vcr", "cat", DATE, *flags, "--decode", "--limit", limit]) for limit in "10")
    print_row("cat --decode, 1M events", first.wall_seconds, baseline=none.wall_seconds, at_most=1.25)


if __name__ == "__main__":
    CACHE.mkdir(parents=True, exist_ok=True)
    for benchmark in select_benchmarks(measure_where, measure_grep, measure_decode, measure_encoded, measure_memory):
        benchmark()
