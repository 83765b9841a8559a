import pytest

from tests.support.cluster import Cluster


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory):
    """One server for tests that each keep to a site of their own."""
    with Cluster(tmp_path_factory.mktemp("shared")) as cluster:
        cluster.start_server()
        yield cluster
