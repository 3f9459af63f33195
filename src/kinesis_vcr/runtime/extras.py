"""The package's optional dependencies."""

from importlib.util import find_spec

from kinesis_vcr.runtime.errors import VcrError

_MODULES_BY_EXTRA = {
    "cluster": ["distributed"],
    "decode": ["fastavro", "grpc_tools"],
    "kafka": ["confluent_kafka"],
    "local": ["moto", "hypercorn"],
}


def require_extra(extra: str, requirement: str) -> None:
    """Raise a VcrError that starts with `requirement` unless `extra` is installed. Call it before its lazy imports."""
    if not all(map(find_spec, _MODULES_BY_EXTRA[extra])):
        raise VcrError(f"{requirement}. Install kinesis-vcr with its `{extra}` extra.")
