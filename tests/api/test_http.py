import hashlib
import json
import re

import pytest

from dirac_wms.api.operations import OPERATIONS
from dirac_wms.services.common.settings import ServerSettings
from tests.support.cluster import until
from tests.support.needs import ROOT

pytestmark = pytest.mark.e2e
MB = 1024 * 1024


def stored(server):
    return [path.name for path in (server.cluster.state / "sandboxes").rglob("*") if path.is_file()]


def test_the_open_routes_need_no_token(server):
    assert server.request("GET", "/healthz") == (200, b'{"status":"ok"}')
    assert b"\ndirac_wms_jobs_waiting " in server.request("GET", "/metrics")[1]
    body = server.request("GET", "/api/v1/openapi.json")[1]
    document = json.loads(body)
    assert set(document["paths"]) == {f"/api/v1/{name}" for name in OPERATIONS.operations}
    assert set(re.findall(r'"#/components/schemas/([^"]+)"', body.decode())) <= set(
        document["components"]["schemas"]
    )


def test_the_manual_has_every_setting():
    settings = re.findall(
        r"^\| `([a-z_]+)` \|",
        (ROOT / "docs/reference/server.md").read_text().partition("## Settings")[2],
        re.MULTILINE,
    )
    assert settings == list(ServerSettings.__struct_fields__)


@pytest.mark.parametrize(
    ("body", "words"),
    [
        (b"{", "truncated"),
        (b'{"id": "7"}', "Expected `int`"),
        (b'{"id": 99999999999999999999}', "id"),
        (b'{"job": 1}', "unknown field `job`"),
        (b'{"\xff": 1}', "getJobStatus(id)"),
        (b"[" * 100_000, "getJobStatus(id)"),
    ],
    ids=range(6),
)
def test_wrong_arguments_are_named(server, body, words):
    status, reply = server.request("POST", "/api/v1/getJobStatus", body, server.operator)
    assert status == 400
    assert words in json.loads(reply)["error"]["message"]


@pytest.mark.parametrize(
    ("verb", "path", "known", "status"),
    [
        ("POST", "/api/v1/submit", True, 413),
        ("POST", "/RPC2", True, 413),
        ("PUT", f"/api/v1/sandboxes/{'0' * 64}", True, 413),
        ("PUT", f"/api/v1/sandboxes/{'0' * 64}", False, 401),
        ("POST", "/elsewhere", False, 404),
    ],
)
def test_a_refusal_comes_before_the_body_is_sent(server, verb, path, known, status):
    token = server.operator if known else "wms_unknown"
    assert server.request(verb, path, None, token, **{"Content-Length": str(10**12)})[0] == status


def test_a_body_of_unknown_length_is_cut_off_at_the_limit(server):
    before = stored(server)
    status, reply = server.request(
        "PUT", f"/api/v1/sandboxes/{'0' * 64}", iter([bytes(MB)] * 5), server.operator
    )
    assert (status, stored(server)) == (413, before)
    assert b"at most 4 MB" in reply


def test_an_upload_is_kept_only_whole_and_with_the_right_hash(server):
    data, before = bytes(3 * MB), stored(server)
    path = f"/api/v1/sandboxes/{hashlib.sha256(data).hexdigest()}"
    status, reply = server.request("PUT", path, data[1:], server.operator)
    assert (status, b"checksum" in reply) == (400, True)
    connection = server.connect()
    connection.request(
        "PUT", path, data[:MB], {"Authorization": f"Bearer {server.operator}", "Content-Length": 3 * MB}
    )
    until(lambda: stored(server) != before, "the upload to begin")
    connection.close()
    until(lambda: stored(server) == before, "the part to be removed")
    assert server.request("PUT", path, data, server.operator)[0] == 200
    assert set(stored(server)) - set(before) == {path[-64:]}


def test_a_connection_survives_a_refusal(server):
    connection = server.connect()
    for token, status in (("wms_unknown", 401), (server.operator, 200)):
        connection.request("POST", "/api/v1/whoAmI", b"{}", {"Authorization": f"Bearer {token}"})
        response = connection.getresponse()
        assert (response.status, response.will_close, bool(response.read())) == (status, False, True)
    connection.close()
