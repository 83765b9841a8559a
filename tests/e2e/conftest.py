import pytest

from tests.support.cluster import Cluster, setting
from tests.support.storage import storage_servers

__all__ = ["storage_servers"]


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


@pytest.fixture(scope="module")
def _grid(tmp_path_factory):
    recipes = {
        "Count": 'xargs cat < "$DIRAC_WMS_INPUT_LIST" | wc -l > "$DIRAC_WMS_OUTPUT"',
        "Sum": 'xargs cat < "$DIRAC_WMS_INPUT_LIST" | awk \'{s += $1} END {print s}\' > "$DIRAC_WMS_OUTPUT"',
    }
    with Cluster(tmp_path_factory.mktemp("grid")) as cluster:
        # Or one test's failed jobs could earn the next test's a free attempt, or close a site to them.
        forgetful = "quarantine_failures=0"
        cluster.start_two_sites(
            setting("merge_recipes", recipes), "campaign_failure_limit=3", "poll_seconds=0.2", forgetful
        )
        yield cluster


@pytest.fixture
def grid(_grid, tmp_path):
    """Two open sites with a folder element each, shared by a module. `work` is new.

    The merge recipe of the JobType `Sum` adds numbers, and a campaign is held after three failures.
    """
    _grid.work = tmp_path
    yield _grid
    print(_grid.logs())
    for site in ("north", "south"):
        _grid.client.set_site_state(site, "Active")
