"""WebDAV on a real XRootD, and on scripted servers that answer as dCache and StoRM are documented to."""

import base64
import json
import shutil
from datetime import UTC, datetime, timedelta
from pathlib import Path

import jwt
import pytest

from dirac_wms.core.errors import BadInput, NotFound, Unavailable
from dirac_wms.storage import authorities, webdav
from dirac_wms.storage.macaroons import Macaroon
from tests.storage.drivers import get, opened, put, request
from tests.wire.servers import Certificate, Server

FILE = b"<d:multistatus><d:href>/a&<b</d:href><d:getcontentlength>2</d:getcontentlength></d:multistatus>"
BLANK = base64.urlsafe_b64encode(b"0011identifier a\n002fsignature " + bytes(32) + b"\n").decode()


@pytest.fixture
def server(storage_servers):
    return storage_servers("webdav")


@pytest.fixture
def scripted(tmp_path):
    """Its `answers` are by method, and its `element` has the token `own`."""

    def behave(request):
        request.data = request.body()
        server.answers[request.command](request)

    (tmp_path / "token").write_text("own\n")
    with Server(behave, Certificate(tmp_path / "server.pem")) as server:
        server.answers = {"PROPFIND": lambda request: request.answer(FILE, 207)}
        server.settings = {
            "name": "near",
            "type": "webdav",
            "url": f"davs://127.0.0.1:{server.port}/top/",
            "token_file": str(tmp_path / "token"),
            "ca_file": str(tmp_path / "server.pem"),
        }
        server.element = opened(server.settings, tmp_path)
        yield server


@pytest.mark.server
@pytest.mark.parametrize("source", ["narrowed", "issued"])
def test_a_pilots_token_is_for_one_file_one_direction_and_a_short_time(source, server, tmp_path):
    settings = server.element("near")
    element = opened(settings, tmp_path)
    for path in ("d/a", "d/b"):
        put(element, path, b"old", tmp_path)
    if source == "issued":
        Path(settings["token_file"]).write_text("no-macaroon")
        element = opened({**settings, "certificate_file": str(server.certificate_file)}, tmp_path)

    def status(method, path, given):
        return request(method, element.place(path, False)["address"], b"new" * (method == "PUT"), **given)[0]

    reading, writing = (element.file_token("d/a", write) for write in (False, True))
    assert [status("GET", "d/a", reading), status("PUT", "d/a", writing)] == [200, 200]
    refused = [("PUT", "d/a", reading), ("GET", "d/b", reading)]
    refused += [("PUT", "d/b", writing), ("DELETE", "d/b", writing)]
    assert [status(*each) for each in refused] == [403] * 4
    # An issued one names its user, which is why XRootD's aren't passed on without `trust_macaroons`.
    other_way = {status("GET", "d/a", writing), status("DELETE", "d/a", reading)}
    assert other_way == {403 if source == "narrowed" else 200}
    settings |= {"certificate_file": str(server.certificate_file), "trust_macaroons": False}
    assert opened(settings, tmp_path).file_token("d/b", False) == {}
    assert "PRIVATE" not in reading["authorities"]
    end = min(map(datetime.fromisoformat, Macaroon(reading["token"]).caveats("before")))
    assert end <= datetime.now(UTC) + timedelta(minutes=15)


@pytest.mark.server
def test_expired_and_read_only_tokens_are_refused_in_the_servers_words(server, tmp_path):
    settings = server.element("near")
    element, token_file = opened(settings, tmp_path), Path(settings["token_file"])
    put(element, "a", b"x", tmp_path)

    token_file.write_text(expired := server.token(caveats=["before:2020-01-01T00:00:00Z"]))
    for call in (element.open, element.size, element.delete, lambda path: put(element, path, b"y", tmp_path)):
        with pytest.raises(Unavailable, match=r"has expired, and .* 403 .*permission denied") as caught:
            call("a")
        assert expired[:40] not in caught.value.message

    token_file.write_text(server.token("DOWNLOAD"))
    for call in (element.delete, lambda path: put(element, path, bytes(9_000_000), tmp_path)):
        with pytest.raises(Unavailable, match=r"'a': it answered with status 403 .*permission denied"):
            call("a")
    assert (get(element, "a"), element.file_token("a", write=True)) == (b"x", {})


@pytest.mark.parametrize(
    ("digest", "adler32"),
    [
        ("adler32=60004", "00060004"),
        ("md5=rFb0uPrFc5zNtFd30xO+zw==, ADLER32=0A0B0C0D", "0a0b0c0d"),
        ("adler32=AAYABA==", None),
        ("", None),
    ],
)
def test_digests(scripted, digest, adler32):
    scripted.answers["HEAD"] = lambda request: request.answer(b"12", Digest=digest)
    assert scripted.element.stated("a") == ({"size": 2, "adler32": adler32} if adler32 else {})
    assert scripted.seen[0].headers["Want-Digest"] == "adler32"


def test_a_checksum_that_gets_no_answer_is_asked_for_again(scripted, monkeypatch):
    def lose_the_first(request):
        if request is scripted.seen[0]:
            request.rfile.read(1)  # until the caller hangs up
        else:
            request.answer(b"12", Digest="adler32=60004")

    monkeypatch.setattr(webdav, "_DIGEST_WAITS_SECONDS", [0.3] * 100)
    scripted.answers["HEAD"] = lose_the_first
    assert scripted.element.stated("a") == {"size": 2, "adler32": "00060004"}


def test_missing_parents_are_made_and_a_file_with_no_digest_is_read_back(scripted, tmp_path):
    def make(request):
        folder = request.path.rpartition("/")[0]
        made.update({request.path: request.data} if folder in made else {})
        request.answer(b"", 201 if folder in made else 409)

    made = {"": b""}
    scripted.answers |= {"PUT": make, "MKCOL": make, "HEAD": lambda request: request.answer(b"", 501)}
    scripted.answers["GET"] = lambda request: request.answer(made[request.path])
    put(scripted.element, "a/b c", b"12", tmp_path)
    assert made == {"": b"", "/top": b"", "/top/a": b"", "/top/a/b%20c": b"12"}
    assert scripted.seen[-1].command == "GET"


@pytest.mark.parametrize(("status", "kind"), [(401, Unavailable), (404, NotFound), (507, Unavailable)])
def test_only_a_404_means_that_the_file_is_gone(scripted, status, kind):
    scripted.answers["PROPFIND"] = lambda request: request.answer(b"Pool is full", status)
    with pytest.raises(kind, match="has no file" if status == 404 else f"{status} .*: Pool is full"):
        scripted.element.size("a")


def test_the_token_is_read_for_each_request(scripted, tmp_path):
    scripted.element.size("a")
    (tmp_path / "token").write_text(expired := jwt.encode({"exp": 1}, "k" * 32))
    scripted.answers["PROPFIND"] = lambda request: request.answer(b"", 401)
    with pytest.raises(Unavailable, match="token has expired, and it answered with status 401"):
        scripted.element.size("a")
    assert [each.headers["Authorization"] for each in scripted.seen] == ["Bearer own", f"Bearer {expired}"]
    for text, cause in (("", "is empty"), ("a b", "other than one bearer token")):
        (tmp_path / "token").write_text(text)
        with pytest.raises(Unavailable, match=cause):
            scripted.element.size("a")


@pytest.mark.parametrize(
    ("caveats", "is_given"),
    [
        (["activity:DOWNLOAD", "path:/door/top/a", "before:2040-01-01T00:00:00.000Z"], True),
        (["activity:DOWNLOAD,UPLOAD", "path:/top/a", "before:2040-01-01T00:00:00Z"], False),
        (
            ["activity:READ_METADATA", "activity:DOWNLOAD", "path:/top/a", "before:2040-01-01T00:00:00Z"],
            False,
        ),
        (["activity:DOWNLOAD", "path:/top", "before:2040-01-01T00:00:00Z"], False),
        (["activity:DOWNLOAD", "path:/top/a"], False),
        (None, False),
    ],
    ids=["dcache", "too much", "too little", "a folder", "for ever", "storm"],
)
def test_only_a_macaroon_that_is_as_narrow_as_was_asked_is_passed_on(scripted, caveats, is_given):
    token = (
        Macaroon(BLANK).narrowed(["iid:pFM052rS", *caveats])
        if caveats
        else jwt.encode({"sub": "wms"}, "k" * 32)
    )
    scripted.answers["POST"] = lambda request: request.answer({"macaroon": token})
    for _ in range(2):
        assert scripted.element.file_token("a", write=False).get("token") == (token if is_given else None)
    assert len(scripted.seen) == (2 if is_given else 1)
    assert json.loads(scripted.seen[0].data) == {"caveats": ["activity:DOWNLOAD"], "validity": "PT900S"}


def test_the_grids_authorities_count_unless_others_are_named(scripted, tmp_path, monkeypatch):
    usual = {**scripted.settings, "ca_file": ""}
    (grid := tmp_path / "grid").mkdir()
    Certificate(grid / "other.pem")
    monkeypatch.setattr(authorities, "GRID_FOLDER", grid)
    with pytest.raises(Unavailable, match="its certificate can't be verified"):
        opened(usual, tmp_path).size("a")
    assert not scripted.seen
    (grid / "other.pem").rename(tmp_path / "other.pem")
    shutil.copy(tmp_path / "server.pem", grid / "1a2b3c4d.0")
    assert opened(usual, tmp_path).size("a") == opened({**usual, "ca_folder": str(grid)}, tmp_path).size("a")
    with pytest.raises(Unavailable, match="its certificate can't be verified"):
        opened({**usual, "ca_file": str(tmp_path / "other.pem")}, tmp_path).size("a")


def test_wrong_settings(scripted, tmp_path):
    for changes, cause in (
        ({"token_file": ""}, "needs a token_file"),
        ({"ca_file": str(tmp_path / "none")}, "No such file"),
        ({"ca_file": str(tmp_path / "token")}, "no CA certificate in"),
    ):
        with pytest.raises(BadInput, match=f"near: .*{cause}"):
            opened({**scripted.settings, **changes}, tmp_path)
