import http.client
import json
import xmlrpc.client

import pytest

from tests.support.cluster import Cluster


class Server:
    """A real server, reached with the standard library alone."""

    def __init__(self, cluster):
        self.cluster = cluster
        self.port, self.operator = cluster.endpoint.port, cluster.endpoint.token

    def connect(self):
        return http.client.HTTPConnection("127.0.0.1", self.port, timeout=60)

    def request(self, verb, path, body=None, token=None, **headers):
        connection = self.connect()
        connection.request(
            verb, path, body, {"Authorization": f"Bearer {token}", **headers} if token else headers
        )
        with connection.getresponse() as response:
            answer = response.status, response.read()
        connection.close()
        return answer

    def post(self, token, operation, /, **arguments):
        status, body = self.request("POST", f"/api/v1/{operation}", json.dumps(arguments), token)
        return status, json.loads(body)

    def call(self, token, operation, /, **arguments):
        status, result = self.post(token, operation, **arguments)
        assert status == 200, result
        return result

    def token(self, owner, **arguments):
        return self.call(self.operator, "createToken", owner=owner, **arguments)

    def proxy(self, token):
        return xmlrpc.client.ServerProxy(
            f"http://me:{token}@127.0.0.1:{self.port}/RPC2", use_builtin_types=True
        )


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("api")) as cluster:
        cluster.start_server("max_sandbox_mb=4")
        cluster.start_agent()
        yield Server(cluster)
        assert "Traceback" not in cluster.logs()
