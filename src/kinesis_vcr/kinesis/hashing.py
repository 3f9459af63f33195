"""The MD5 hash by which Kinesis assigns a partition key to a shard, for many keys at once.

A *hash prefix* is the upper 64 bits of a 128-bit hash key. It fits a NumPy integer and is precise enough to find a
key's shard.
"""

from functools import cache
from hashlib import md5
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
lazy import duckdb

HashPrefixes = NDArray[np.uint64]

HASH_PREFIX_SHIFT = 64
MAX_HASH_PREFIX = 2**64 - 1

_MIN_KEYS_FOR_DUCKDB = 3000  # for fewer keys, the overhead of a query exceeds the time that it saves
_LOWER_HALF_OF_MD5_SQL = f"(md5_number(key) & {MAX_HASH_PREFIX}::uhugeint)::ubigint"


def truncate_hash_key(hash_key: int) -> int:
    """Return the hash prefix of the 128-bit `hash_key`."""
    return hash_key >> HASH_PREFIX_SHIFT


def compute_hash_prefixes(keys: pa.Array, *, use_duckdb: bool = True) -> HashPrefixes:
    """Return the hash prefix of each of `keys`, a string array without nulls.

    DuckDB hashes many keys faster, but loading it takes about 65 MB and as long as hashing 300,000 keys without it.
    """
    if not use_duckdb or len(keys) < _MIN_KEYS_FOR_DUCKDB:
        return np.frombuffer(compute_md5_digests(keys), ">u8")[::2].astype(np.uint64)
    # DuckDB reads the digest as a little-endian integer, and Kinesis as a big-endian one.
    return _evaluate_hash_expression(_LOWER_HALF_OF_MD5_SQL, keys).byteswap()


def compute_fast_hashes(keys: pa.Array | pa.ChunkedArray) -> NDArray[np.uint64]:
    """Return a non-cryptographic hash of each of `keys`. It can differ between releases, so never store it."""
    return _evaluate_hash_expression("hash(key)", keys)


def compute_md5_digests(texts: pa.Array) -> bytes:
    """Return the concatenated 16-byte MD5 digests of `texts`, a string array without nulls."""
    encoded_texts = texts.view(pa.binary()).to_numpy(zero_copy_only=False).tolist()
    return b"".join([md5(text, usedforsecurity=False).digest() for text in encoded_texts])


def _evaluate_hash_expression(expression: str, keys: pa.Array | pa.ChunkedArray) -> NDArray[np.uint64]:
    with _connect_duckdb().cursor() as cursor:
        relation = cursor.from_arrow(pa.table({"key": keys}).to_reader()).project(expression)
        hashes: NDArray[np.uint64] = pa.table(relation)[0].to_numpy()
    return hashes


@cache
def _connect_duckdb() -> Any:
    return duckdb.connect(config={"threads": 1})
