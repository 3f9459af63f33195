"""Look up keys in a Parquet split-block Bloom filter, which pyarrow writes but has no API to read."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh64_intdigest

# From the Parquet specification: a block is eight 32-bit words, and each salt selects one bit of one word.
_SALTS = np.array(
    [0x47B6137B, 0x44974D91, 0x8824AD5B, 0xA2B7289D, 0x705495C7, 0x2DF1424B, 0x9EFC4947, 0x5C6BFB31], np.uint32
)


def hash_keys(keys: Iterable[str]) -> NDArray[np.uint64]:
    return np.array([xxh64_intdigest(key.encode()) for key in keys], np.uint64)


def may_contain_any(bloom_filter: bytes, key_hashes: NDArray[np.uint64]) -> bool:
    """Return False only if no key is in `bloom_filter`, which is a short header followed by 2**n bytes of blocks."""
    bitset_size = 1 << (len(bloom_filter).bit_length() - 1)
    blocks = np.frombuffer(bloom_filter[-bitset_size:], "<u4").reshape(-1, len(_SALTS))
    words = blocks[((key_hashes >> 32) * len(blocks)) >> 32]
    bit_indexes = np.multiply.outer(key_hashes.astype(np.uint32), _SALTS) >> 27
    return bool(((words >> bit_indexes) & 1).all(axis=1).any())
