import pytest

from tests.support.archives import ArchiveBuilder
from tests.support.fake_aws import FakeAws


@pytest.fixture(scope="session")
def _s3_over_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("bucket")
    with FakeAws(buckets={"archive": directory}, keys_per_page=7) as running:
        yield running, directory


@pytest.fixture(params=["directory", "s3"])
def builder(request, tmp_path, monkeypatch):
    """An empty archive in each kind of store. Its objects are the files below `builder.directory`."""
    location, directory = tmp_path, tmp_path
    if request.param == "s3":
        fake_aws, bucket = request.getfixturevalue("_s3_over_directory")
        monkeypatch.setenv("AWS_ENDPOINT_URL", fake_aws.endpoint)
        location, directory = f"s3://archive/{tmp_path.name}", bucket / tmp_path.name
    builder = ArchiveBuilder(location)
    builder.directory = directory / "orders"
    return builder
