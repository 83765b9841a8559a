import contextlib
import os

import pytest

from dirac_wms.pilot.bootstrap import proxy_for_tls
from dirac_wms.wire.errors import Refused, Unreachable, WireError
from dirac_wms.wire.presigned import Transfer, trusting
from dirac_wms.wire.proxies import proxy_for
from tests.wire.servers import Certificate, Handler, Server, tunnel

TOKEN = "the-token"


@pytest.fixture(autouse=True)
def no_proxy_settings(monkeypatch):
    for name in [name for name in os.environ if name.upper().endswith("_PROXY")]:
        monkeypatch.delenv(name)


@pytest.fixture
def certificate(tmp_path):
    return Certificate(tmp_path / "server.pem")


def transfer(url, certificate=None, token=""):
    return contextlib.closing(Transfer(url, token, certificate and trusting(certificate.path.read_text())))


def get(*arguments):
    with transfer(*arguments) as one:
        return b"".join(one.get())


def content(request):
    request.received = request.body()
    request.answer(b"content")


def redirect_to(url):
    return lambda request: request.answer(b"", 307, Location=url)


@pytest.mark.parametrize(
    ("rules", "url", "is_direct"),
    [
        ("10.0.0.0/8", "https://10.1.2.3/a", True),
        ("10.0.0.0/8", "http://11.1.2.3/a", False),
        ("fd00::/8", "https://[fd00::1]:8443/", True),
        ("fd00::1:443", "https://[fd00::1]/", False),
        ("[fd00::1]:443", "https://[fd00::1]/", True),
        ("a, .Example.org", "https://SE.example.org./a", True),
        ("example.org", "https://badexample.org/a", False),
        ("example.org:443", "https://example.org/a", True),
        ("example.org:443", "http://example.org/a", False),
    ],
)
def test_what_no_proxy_covers(rules, url, is_direct, monkeypatch):
    for name, value in {"http_proxy": "proxy:1", "HTTPS_PROXY": "proxy:2", "NO_PROXY": rules}.items():
        monkeypatch.setenv(name, value)
    proxy = proxy_for(url)
    assert (proxy and proxy.port) == (None if is_direct else 2 if url.startswith("https") else 1)
    if url.startswith("https"):
        assert proxy_for_tls(url) == ("" if is_direct else "proxy:2")


@pytest.mark.parametrize("is_secure", [False, True])
def test_a_transfer_uses_the_proxy_unless_no_proxy_names_its_network(is_secure, certificate, monkeypatch):
    with (
        Server(content, certificate if is_secure else None) as far,
        Server(tunnel if is_secure else content) as proxy,
    ):
        monkeypatch.setenv("https_proxy" if is_secure else "http_proxy", f"me:pw@127.0.0.1:{proxy.port}")
        assert get(f"{far.url}/a?b", certificate) == b"content"
        monkeypatch.setenv("NO_PROXY", "127.0.0.0/8")
        assert get(f"{far.url}/a?b", certificate) == b"content"
    (request,) = proxy.seen
    assert request.path == (f"127.0.0.1:{far.port}" if is_secure else f"{far.url}/a?b")
    assert request.headers["Proxy-Authorization"] == "Basic bWU6cHc="
    assert all("Proxy-Authorization" not in each.headers for each in far.seen)


@pytest.mark.parametrize("is_secure", [False, True])
def test_a_token_follows_a_redirect_only_over_tls(is_secure, certificate):
    with (
        Server(content, certificate if is_secure else None) as disk,
        Server(redirect_to(f"{disk.url}/a b?id=1"), certificate) as door,
    ):
        assert get(door.url, certificate, TOKEN) == b"content"
    assert disk.seen[0].path == "/a%20b?id=1"
    assert disk.seen[0].headers["Authorization"] == (f"Bearer {TOKEN}" if is_secure else None)


def test_a_token_goes_neither_into_a_plain_address_nor_to_a_stranger(certificate, tmp_path):
    with Server(content) as plain, Server(content, Certificate(tmp_path / "other.pem")) as stranger:
        for url, cause in (
            (f"{plain.url}/a?authz=Bearer%2520{TOKEN}", "would show the token"),
            (stranger.url, "its certificate can't be verified"),
            ("file:///etc/hostname", "not an HTTP one"),
            ("/again", "in a circle"),
        ):
            with Server(redirect_to(url), certificate) as door, pytest.raises(WireError, match=cause):
                get(door.url, certificate, TOKEN)
    assert plain.seen == stranger.seen == []


@pytest.mark.parametrize("door_waits", [False, True])
def test_an_upload_is_sent_whole_to_the_disk_server(door_waits, certificate, monkeypatch):
    def body():
        sent.append(1)
        return [b"ab", b"c"]

    def door_behaviour(request):
        if door_waits:
            request.body()
        redirect_to(disk.url)(request)

    def expect(request):
        return (request.server is door and not door_waits) or usual(request)

    sent, usual = [], Handler.handle_expect_100
    monkeypatch.setattr(Handler, "handle_expect_100", expect)
    with (
        Server(content, certificate) as disk,
        Server(door_behaviour, certificate) as door,
        transfer(door.url, certificate, TOKEN) as one,
    ):
        one.put(body, 3)
    assert (disk.seen[0].received, len(sent)) == (b"abc", 2 if door_waits else 1)


@pytest.mark.parametrize(("status", "kind"), [(401, Refused), (507, Unreachable)])
def test_a_refusal_is_in_the_servers_words_without_the_token(status, kind, certificate):
    page = f"<html><head><title>Oops</title></head><p>No room &amp; no\nluck for {TOKEN}</p>".encode()
    with Server(lambda request: request.answer(page, status), certificate) as server:
        with pytest.raises(kind, match=rf"status {status} [A-Za-z ]+: No room & no luck for \*\*\*$"):
            get(server.url, certificate, TOKEN)
        with pytest.raises(kind, match=f"status {status}$"):
            get(server.url, certificate)
