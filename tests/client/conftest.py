import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from dirac_wms.client import Client, Listener


class Heard(Listener):
    def __init__(self):
        self.warnings = []

    def warned(self, message):
        self.warnings.append(message)


class ScriptedServer(ThreadingHTTPServer):
    """Answers each request with the next of `replies`, for behaviour that the real server never shows.

    A reply is bytes, a JSON value, a pair of a status and an error, or None to close the connection.
    """

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_address[1]}"
        self.replies = []
        self.requests = []


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        name = self.path.removeprefix("/api/v1/")
        self.server.requests.append((name, json.loads(body) if self.command == "POST" else body))
        reply = True if name == "markFetched" else self.server.replies.pop(0)
        if reply is None:
            return
        reply = reply() if callable(reply) else reply
        status, reply = (reply[0], {"error": reply[1]}) if isinstance(reply, tuple) else (200, reply)
        data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_PUT = do_POST

    def log_message(self, *_):
        pass


@pytest.fixture
def server():
    with ScriptedServer() as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def heard():
    return Heard()


@pytest.fixture
def client(server, heard):
    with Client(server.url, "token", listener=heard) as client:
        yield client
