import json
import socket

import pytest

from tests.api.conftest import Server
from tests.support.cluster import Cluster

pytestmark = pytest.mark.e2e
PUTS = 20


def test_a_storage_element_that_hangs_keeps_nobody_else_waiting(tmp_path):
    with socket.create_server(("127.0.0.1", 0), backlog=PUTS) as silent, Cluster(tmp_path) as cluster:
        endpoint = f"http://127.0.0.1:{silent.getsockname()[1]}"
        element = {"name": "s3", "type": "s3", "url": "s3://bucket", "endpoint": endpoint}
        element |= {"access_key": "a", "secret_key": "b", "timeout_seconds": 600}
        cluster.start_server(f"storage_elements={json.dumps([element])}")
        server = Server(cluster)
        puts = [server.connect() for _ in range(PUTS)]
        for number, connection in enumerate(puts):
            body = json.dumps({"name": f"/d/{number}", "data": "", "element": "s3"})
            connection.request(
                "POST", "/api/v1/putData", body, {"Authorization": f"Bearer {server.operator}"}
            )
        silent.settimeout(60)
        unanswered = [silent.accept()[0] for _ in range(10)]
        cluster.start_agent()
        cluster.cli("wait", cluster.submit('Executable = "/bin/true";'))
        for connection in (*puts, *unanswered):
            connection.close()
