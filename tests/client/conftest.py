import json

import pytest

from dirac_wms.client import Client, Listener
from tests.wire.servers import Server


class Heard(Listener):
    def __init__(self):
        self.warnings = []

    def warned(self, message):
        self.warnings.append(message)


class ScriptedServer(Server):
    """Answers each request with the next of `replies`, for behaviour that the real server never shows.

    A reply is bytes, a JSON value, a pair of a status and an error, or None to close the connection.
    """

    def __init__(self):
        super().__init__(self._play)
        self.replies = []
        self.requests = []

    def _play(self, request):
        body, name = request.body(), request.path.removeprefix("/api/v1/")
        request.protocol_version, request.close_connection = "HTTP/1.0", True
        self.requests.append((name, json.loads(body) if request.command == "POST" else body))
        reply = True if name == "markFetched" else self.replies.pop(0)
        if reply is None:
            return
        reply = reply() if callable(reply) else reply
        status, reply = (reply[0], {"error": reply[1]}) if isinstance(reply, tuple) else (200, reply)
        request.answer(reply, status)


@pytest.fixture
def server():
    with ScriptedServer() as server:
        yield server


@pytest.fixture
def heard():
    return Heard()


@pytest.fixture
def client(server, heard):
    with Client(server.url, "token", listener=heard) as client:
        yield client
