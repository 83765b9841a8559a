import pytest

from dirac_wms.client import Client
from tests.support.cluster import until

pytestmark = pytest.mark.e2e


def test_a_server_that_cannot_write_its_address_serves_and_writes_it_later(cluster):
    obstacle = cluster.state / "operator.login.partial"
    obstacle.mkdir(parents=True)
    cluster.spawn("serve", "--state", cluster.state, "--listen", "127.0.0.1:0")
    until(lambda: "can't be written" in cluster.logs(), "the warning")
    obstacle.rmdir()
    until((cluster.state / "url").exists, "the address")
    with Client.from_login((cluster.state / "operator.login").read_text()) as client:
        assert client.whoami()
    assert "Traceback" not in cluster.logs()
