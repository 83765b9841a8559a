"""The `grid` CE, against a second real server with an agent of its own."""

import pytest

from dirac_wms.agents.batch.base import new_name
from dirac_wms.wire.endpoint import Endpoint
from tests.batch.contract import Contract
from tests.batch.remote import dead_port, private_file, with_options
from tests.support.cluster import Cluster

pytestmark = pytest.mark.e2e


@pytest.fixture(scope="module")
def other(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("other")) as cluster:
        cluster.start_server()
        cluster.start_agent(site="there", slots=3)
        yield cluster


def login_for(port, folder):
    login = Endpoint(f"http://127.0.0.1:{port}", "token", "").login_string()
    return private_file(folder / "dead.login", login.encode())


class TestGrid(Contract):
    previewed = ("NumberOfProcessors = 3;", "Memory = 700;", "GPUs = 1;", "WallTime = 7200;", '{"short"}')
    placement = (("queue", "short"),)
    refused = (("directives", ["Priority = 99"]),)
    refusal = "Priority"

    @pytest.fixture
    def ce(self, other, tmp_path):
        login = other.cli("token", "create", new_name(), "--login").stdout
        return {"type": "grid", "options": {"login_file": private_file(tmp_path / "login", login.encode())}}

    @pytest.fixture
    def unreachable(self, ce, tmp_path):
        with dead_port() as port:
            yield with_options(ce, login_file=login_for(port, tmp_path))

    @pytest.fixture
    def hanging(self, ce, tmp_path):
        with dead_port(hanging=True) as port:
            yield with_options(ce, login_file=login_for(port, tmp_path))
