import pytest

from tests.golden.comparison import list_differences

EXPECTED = {"records": 1, "seconds": "<number>", "shards": [{"id": "a"}]}


def test_added_keys_are_accepted():
    assert not list_differences(EXPECTED, {"records": 1, "seconds": 0.5, "shards": [{"id": "a", "new": 1}], "new": 1})


@pytest.mark.parametrize(
    "change",
    [{"records": 2}, {"records": True}, {"records": 1.0}, {"seconds": "1"}, {"shards": []}, {"shards": [{"ID": "a"}]}],
    ids=str,
)
def test_changed_values_and_renamed_keys_are_reported(change):
    assert len(list_differences(EXPECTED, EXPECTED | {"seconds": 1} | change)) == 1
