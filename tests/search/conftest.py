import pytest

from tests.search.registry import RegistryServer


@pytest.fixture(scope="module")
def registry():
    with RegistryServer() as server:
        yield server
