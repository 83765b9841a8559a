"""The connection to a real Prosody."""

import asyncio
import logging
import signal

import msgspec
import pytest

from dirac_wms.core.errors import BadInput
from dirac_wms.jabber.settings import Account
from dirac_wms.server.main import load_settings
from dirac_wms.server.tls import own_identity
from tests.support.cluster import PATIENCE_SECONDS, setting
from tests.support.prosody import Prosody, password

link = pytest.importorskip("dirac_wms.jabber.link")
pytestmark = pytest.mark.server


@pytest.fixture(scope="module")
def secure():
    with Prosody("wms") as prosody:
        yield prosody


@pytest.fixture(scope="module")
def plain():
    with Prosody("wms", tls=False) as prosody:
        yield prosody


def drive(settings, *steps):
    """Runs a link until each step in turn returns something true."""

    async def run():
        made = link.Link(msgspec.convert(settings, Account), link.Party(), ())
        task = asyncio.create_task(made.run())
        async with asyncio.timeout(PATIENCE_SECONDS):
            for step in steps:
                while not step(made):
                    await asyncio.sleep(0.01)
        task.cancel()
        return made.is_up

    return asyncio.run(run())


def outcome(settings, caplog):
    return drive(settings, lambda made: made.is_up or "without Jabber" in caplog.text)


def test_on_loopback_it_needs_no_certificate_and_logs_no_login(secure, plain, caplog):
    caplog.set_level(logging.DEBUG)
    logging.getLogger("slixmpp").setLevel(logging.NOTSET)
    for settings in (
        secure.account("wms"),
        secure.account("wms", ca_file=""),
        plain.account("wms", ca_file=""),
    ):
        assert outcome(settings, caplog)
    assert "<auth" not in caplog.text
    assert password("wms") not in caplog.text


def test_a_certificate_from_another_authority_is_refused(secure, caplog, tmp_path):
    own_identity(tmp_path, ["localhost"])
    assert not outcome(secure.account("wms", ca_file=str(tmp_path / "tls.crt")), caplog)
    assert "certificate is not trusted" in caplog.text


def test_no_login_is_tried_where_tls_is_needed_and_missing(plain, caplog):
    log = plain.folder / "prosody.log"
    logins = log.read_text().count("Authenticated as")
    assert not outcome(plain.account("wms"), caplog)
    assert "no TLS" in caplog.text
    assert log.read_text().count("Authenticated as") == logins


@pytest.mark.parametrize(
    ("host", "verifies"),
    [("", True), ("chat.example.org", True), ("192.0.2.7", True), ("localhost", False), ("::1", False)],
)
def test_tls_is_verified_off_loopback(host, verifies):
    assert Account(address="a@b", password_file="p", host=host).tls().check_hostname == verifies


def test_a_wrong_password_is_reported_and_a_mended_one_is_used(secure, caplog, tmp_path):
    path = tmp_path / "password"
    path.write_text("wrong")
    assert drive(
        secure.account("wms", password_file=str(path)),
        lambda _: "refuses the password" in caplog.text,
        lambda _: path.write_text(f"\ufeff{password('wms')}\n\n"),
        lambda made: made.is_up,
    )


def test_a_frozen_server_is_given_up_and_found_again(secure, caplog, monkeypatch):
    def freeze(_):
        monkeypatch.setattr(link, "ANSWER_SECONDS", 0.2)
        secure.process.send_signal(signal.SIGSTOP)
        return True

    def thaw(_):
        monkeypatch.undo()
        secure.process.send_signal(signal.SIGCONT)
        return True

    monkeypatch.setattr(link, "_PING_SECONDS", 0.05)
    steps = (lambda made: made.is_up, freeze, lambda made: not made.is_up, thaw, lambda made: made.is_up)
    assert drive(secure.account("wms"), *steps)
    assert "stopped answering" in caplog.text


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"address": "wms"}, "not a Jabber address"),
        ({"password": "x"}, "nearest is 'jabber.password_file'"),
        ({"password_file": "/nowhere"}, "password_file /nowhere can't be read"),
        ({"password_file": "/dev/null"}, "must hold one line"),
        ({"ca_file": "/nowhere"}, "ca_file /nowhere can't be read"),
        ({"users": {"WMS@localhost": "ana"}}, "the servers' account"),
        ({"users": {"ana@localhost": "a/b"}}, "the owner"),
    ],
)
def test_wrong_settings_are_refused(secure, changes, cause):
    with pytest.raises(BadInput, match=cause):
        load_settings(None, [setting("jabber", secure.account("wms", **changes))]).jabber.check()
