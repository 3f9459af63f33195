"""Small archives of given payloads, and what a search of them returns."""

import json
from decimal import Decimal

from kinesis_vcr.model.batch import get_payloads
from kinesis_vcr.model.window import Window
from kinesis_vcr.search.printing import PrintOptions, format_records
from kinesis_vcr.search.scan import Scan
from kinesis_vcr.sources.filtered import select_archive_source
from kinesis_vcr.sources.filters import RecordFilter
from tests.support.archives import T0, ArchiveBuilder

WINDOW = Window(T0, T0 + 3_600_000)


def build_archive(directory, payloads):
    """Write one shard, in which record n has the key `key-n` and arrives n milliseconds after T0."""
    builder = ArchiveBuilder(directory)
    shard = builder.open_shard()
    shard.write([(f"key-{index}", to_bytes(payload), T0 + index) for index, payload in enumerate(payloads)])
    return builder


def to_bytes(payload):
    return payload.encode() if isinstance(payload, str) else payload


def select_source(builder, window=WINDOW, **conditions):
    return select_archive_source(builder.archive, window, RecordFilter(**conditions))


def list_payloads(source, **options):
    return [payload for batch in source.read_batches(**options) for payload in get_payloads(batch.rows).to_pylist()]


def format_output(source, **options):
    return b"".join(map(bytes, format_records(Scan(source), PrintOptions(**options))))


def parse_lines(output):
    return [json.loads(line, parse_float=Decimal) for line in bytes(output).split(b"\n")[:-1]]
