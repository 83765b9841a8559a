import pytest

from tests.support.batch import real_system
from tests.support.cluster import Cluster, until


@pytest.fixture(scope="session")
def shared_cluster(tmp_path_factory):
    """One server for tests that each keep to a site of their own."""
    with Cluster(tmp_path_factory.mktemp("shared")) as cluster:
        cluster.start_server()
        yield cluster


@pytest.fixture
def cluster(request, tmp_path):
    """A server of the test's own."""
    if "slurm" in request.fixturenames:
        # So that the agents have gone before its queue is emptied.
        request.getfixturevalue("slurm")
    with Cluster(tmp_path) as cluster:
        cluster.start_server()
        yield cluster


@pytest.fixture(scope="module")
def _slurm():
    with real_system("slurm") as system:
        yield system


@pytest.fixture
def slurm(_slurm):
    """The module's, with an empty queue."""
    yield _slurm
    # It cancels at each look, since an sbatch under sudo can outlive its agent.
    cancel = 'ids=$(squeue -ho %A) && echo $ids && { [ -z "$ids" ] || scancel --quiet $ids || true; }'
    until(lambda: not _slurm.run("sh", "-c", cancel).strip(), "Slurm's queue to be empty")


@pytest.fixture(scope="module")
def sshd():
    with real_system("sshd") as system:
        yield system
