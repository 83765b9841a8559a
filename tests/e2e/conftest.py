import pytest

from tests.support.cluster import Cluster


@pytest.fixture
def cluster(tmp_path):
    """Nothing is started yet."""
    with Cluster(tmp_path) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def _site(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("site")) as cluster:
        cluster.start_server("max_sandbox_mb=8")
        cluster.start_agent(slots=2)
        yield cluster


@pytest.fixture
def site(_site, tmp_path):
    """A server with an 8 MB sandbox limit and a two-slot agent, shared by a module. `work` is new."""
    _site.work = tmp_path
    yield _site
    print(_site.logs())
