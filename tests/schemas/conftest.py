import pytest

from tests.support.kafka import ApacheBroker, BuiltInBroker


@pytest.fixture(scope="module")
def built_in_broker():
    with BuiltInBroker() as broker:
        yield broker


@pytest.fixture(scope="module")
def apache_broker():
    with ApacheBroker() as broker:
        yield broker
