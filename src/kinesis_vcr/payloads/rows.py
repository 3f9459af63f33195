"""Build the rows of a `Batch`, with the size and the schema header of each payload."""

import binascii
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from kinesis_vcr.model.batch import INDEX_SCHEMA, RECORD_SCHEMA, get_string_buffers
from kinesis_vcr.payloads.schema_headers import MAX_HEADER_BYTES, find_headers

_PREFIX_CHARACTER_COUNT = MAX_HEADER_BYTES // 3 * 4


def build_rows(
    sequence_numbers: Sequence[str] | pa.Array,
    sub_sequence_numbers: Sequence[int] | pa.Array,
    partition_keys: Sequence[str | None] | pa.Array,
    arrival_times: Sequence[int] | pa.Array,
    data: Sequence[str | bytes] | pa.Array,
) -> pa.Table:
    """Return a RECORD_SCHEMA table. `arrival_times` are epoch milliseconds, and `data` is padded Base64."""
    column_values = [sequence_numbers, sub_sequence_numbers, partition_keys, arrival_times]
    columns = [
        pa.array(values, data_type) for values, data_type in zip(column_values, INDEX_SCHEMA.types, strict=False)
    ]
    encoded = pa.array(data, pa.string())
    return pa.Table.from_arrays([*columns, *_describe_payloads(encoded), encoded], schema=RECORD_SCHEMA)


def _describe_payloads(encoded: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Return the size in bytes and the schema header of each Base64 payload, without decoding it whole."""
    offsets, characters = get_string_buffers(encoded)
    starts, ends = offsets[:-1], offsets[1:]
    headers = pa.nulls(len(encoded), pa.binary())
    if not len(characters):
        return pa.array(ends - starts), headers
    padding = sum((characters.take(ends - distance, mode="clip") == ord("=")).astype(np.int32) for distance in (1, 2))
    sizes = np.maximum((ends - starts) // 4 * 3 - padding, 0)
    # Every magic byte is below 4, and Base64 writes those with a leading A.
    if (characters.take(starts, mode="clip") == ord("A")).any():
        prefix_characters = characters.take(
            np.add.outer(starts, np.arange(_PREFIX_CHARACTER_COUNT, dtype=np.int32)), mode="clip"
        )
        prefixes = binascii.a2b_base64(prefix_characters.tobytes().replace(b"=", b"A"))
        headers = find_headers(np.frombuffer(prefixes, np.uint8).reshape(-1, MAX_HEADER_BYTES), sizes)
    return pa.array(sizes, pa.int32()), headers
