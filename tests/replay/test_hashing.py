import pyarrow as pa
import pytest

from kinesis_vcr.kinesis.hashing import compute_hash_prefixes, truncate_hash_key
from tests.support.archives import hash_partition_key


@pytest.mark.parametrize("key_count", [0, 10, 5000])
def test_hash_prefixes_equal_those_of_the_scalar_hash(key_count):
    keys = [f"kéy-日\0{number}" for number in range(key_count)]

    hash_prefixes = compute_hash_prefixes(pa.array(["sliced off", *keys])[1:])

    assert hash_prefixes.tolist() == [truncate_hash_key(hash_partition_key(key)) for key in keys]
