"""Tokens for single files, checks of uploads, and inputs that are known only by Adler-32."""

import hashlib
import json
import zlib

import pytest

from tests.pilot.items import item, place
from tests.pilot.scripted import python39, shell
from tests.pilot.staging.test_staging import CAT
from tests.wire.servers import Certificate, Server


@pytest.fixture
def element(server, tmp_path):
    """A WebDAV of sorts that damages its first `damage` uploads, and the server's calls about it."""

    def behave(request):
        if request.command == "PUT":
            element.data = request.body()[: -1 if element.damage > 0 else None]
            element.damage -= 1
        request.answer(element.data)

    def answer(request):
        if request.path == "/ticket/token":
            element.sent_authorities += (is_new := digest != json.loads(request.data)["authorities"])
            given = {"token": "macaroon", **({"authorities": authorities} if is_new else {})}
            request.answer(given if element.has_tokens else {})
        elif request.path == "/ticket/check":
            upload = json.loads(request.data)
            is_sound = upload["adler32"] == f"{zlib.adler32(element.data):08x}"
            verdict = {} if is_sound else {"problem": "it is damaged"}
            request.answer(verdict if upload["id"] in asked else {"pending": True})
            asked.add(upload["id"])
        return request.path.startswith("/ticket/")

    with Server(behave, Certificate(tmp_path / "element.pem")) as element:
        authorities, asked = element.certificate.path.read_text(), set()
        digest = hashlib.sha256(authorities.encode()).hexdigest()
        element.data, element.damage, element.has_tokens, element.sent_authorities = b"", 0, True, 0
        element.place = place("token", f"{element.url}/a", "dav") | {"ticket": "/ticket"}
        server.intercept = answer
        yield element


def test_a_damaged_upload_is_sent_again_then_elsewhere_and_is_no_failure_of_the_job(server, start, element):
    def run(damage, *others):
        element.damage, server.places = damage, lambda *_: [element.place, *others]
        return server.run(shell("printf good > a"), output_data=["a"])

    start(python=python39())
    assert (run(1)["stored"], element.data) == ([{"name": "a", "element": "dav"}], b"good")
    assert run(3, server.place("a"))["stored"] == [{"name": "a", "element": "server"}]
    report = run(3)
    assert (report["outcome"], report["message"]) == ("lost", "Can't store a: it is damaged (at dav)")
    assert "stored" not in report
    assert {request.headers["Authorization"] for request in element.seen} == {"Bearer macaroon"}
    assert element.sent_authorities == 1


def test_an_input_is_verified_by_adler32(server, pilot, element):
    items = [item("a", b"121", element.place, sha256="adler32-012b0095-3")]
    element.data = b"121"
    assert server.file(server.run(CAT, items=items)) == b"121"
    element.data = b"122"
    assert server.run(CAT, items=items)["message"] == "Can't fetch /lfn/a: checksum mismatch (at dav)"


def test_a_place_that_has_no_token_leaves_a_loss_certain(server, pilot, element):
    element.has_tokens = False
    sources = [f"job:{number}" for number in range(4)]
    items = [item(source, b"1", element.place, server.place("gone"), source=source) for source in sources]
    faults = server.run(CAT, items=items)["faults"]
    assert (faults, element.seen) == ([{"source": source, "element": "server"} for source in sources], [])
