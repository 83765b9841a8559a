import pytest

from dirac_wms.agents.zipapp import build_zipapp
from dirac_wms.pilot.common.confinement import SANDBOX_METHODS
from tests.isolation.worker import Worker
from tests.pilot.scripted import ScriptedServer
from tests.support.accounts import mapped_accounts


@pytest.fixture(scope="package")
def accounts():
    with mapped_accounts() as accounts:
        build_zipapp(accounts.folder)
        yield accounts


@pytest.fixture
def server():
    with ScriptedServer() as server:
        yield server


@pytest.fixture
def start(accounts, server):
    """Starts a pilot under an account of its own, and afterwards checks that it left nothing behind."""
    workers = []

    def start(method="none", **more):
        workers.append(Worker(accounts, server, method, **more))
        return workers[-1]

    yield start
    for worker in workers:
        worker.leave()


@pytest.fixture(scope="module", params=["sudo", *SANDBOX_METHODS])
def worker(request, accounts):
    """One pilot for many tests."""
    with ScriptedServer() as server:
        worker = Worker(accounts, server, request.param, cores=3)
        yield worker
        worker.leave()
