"""Delegated credentials reach their owner's jobs that ask, and nobody else."""

import pytest

from dirac_wms.core.errors import BadInput, NotPermitted
from dirac_wms.db.tables.live_tables import credentials
from dirac_wms.server.keys import credential_key
from dirac_wms.services.auth.delegation import read_credential
from dirac_wms.services.common.settings import ServerSettings
from tests.services.live.test_live import say
from tests.support.credentials import jwt, proxy, proxy_parts
from tests.support.services import ANA, BOB, OPERATOR, TRUE

ASKS = TRUE + 'DelegatedCredential = true; Site = "A";'
LATER = 1_900_000_000


def given(pilot, job, version=""):
    orders = say(pilot, job, credentials=version)
    return orders and orders["credentials"]


def test_only_the_owners_jobs_that_ask_get_it_and_only_through_their_pilot(world):
    world.wms.live.delegation.delegate(ANA, "ana's-token")
    asks, plain, bobs = world.submit(ASKS), world.submit(), world.submit(ASKS, caller=BOB)
    pilot = world.pilot(cores=3, isolation="auto")
    pilot.take()
    assert [pilot.attempt(job).get("credential") for job in (asks, plain)] == [True, None]
    assert given(pilot, asks)["files"] == {"token": "ana's-token"}
    assert given(pilot, plain)["files"] == given(pilot, bobs)["files"] == {}
    assert given(pilot, bobs)["lack"].startswith("The job's owner has delegated no credential")
    assert given(world.pilot(isolation="auto"), asks) is None
    pilot.end(asks)
    assert given(pilot, asks) is None


def test_a_running_job_hears_of_each_change_once(world):
    delegation, job, pilot = world.wms.live.delegation, world.submit(ASKS), world.pilot(isolation="auto")
    pilot.take()
    delegation.delegate(ANA, "old")
    version, pem = given(pilot, job)["version"], proxy(LATER)
    for change, files in (
        (lambda: delegation.delegate(ANA, "new"), {"token": "new"}),
        (lambda: delegation.delegate(ANA, pem), {"token": "new", "proxy": pem}),
        (lambda: delegation.revoke(ANA, ["token"]), {"proxy": pem}),
        (lambda: delegation.revoke(OPERATOR, ["token", "proxy"], "ana"), {}),
    ):
        assert given(pilot, job, version) is None
        change()
        assert pilot.id in world.news[-1].pilots
        news = given(pilot, job, version)
        assert news["files"] == files
        version = news["version"]
    with pytest.raises(NotPermitted):
        delegation.revoke(BOB, ["token"], "ana")


def test_it_is_stored_encrypted_and_is_useless_under_another_owner(world):
    delegation = world.wms.live.delegation
    delegation.delegate(ANA, "ana's-token")
    assert "ana's-token" not in repr(world.rows(credentials))
    assert [record["Kind"] for record in delegation.records(ANA)] == ["token"]
    assert delegation.records(OPERATOR) == []
    world.database.write(lambda tx: tx.execute(credentials.update().values(owner="bob")))
    job, pilot = world.submit(ASKS, caller=BOB), world.pilot(isolation="auto")
    pilot.take()
    assert given(pilot, job)["files"] == {}
    assert "can't be decrypted" in given(pilot, job)["lack"]


def test_an_expired_credential_is_neither_taken_nor_given(world):
    delegation, job, pilot = world.wms.live.delegation, world.submit(ASKS), world.pilot(isolation="auto")
    with pytest.raises(BadInput, match="this proxy expired at 2027-01-15T07:59:59"):
        delegation.delegate(ANA, proxy(world.now - 1))
    delegation.delegate(ANA, jwt(world.now + 10))
    world.now += 11
    pilot.take()
    assert given(pilot, job)["lack"].startswith("The delegated token expired at 2027-01-15T08:00:10")
    assert delegation.records(ANA)[0]["Expired"]


def test_files_are_read_as_people_save_them():
    pem = proxy(LATER)
    assert read_credential("\ufeff" + pem.replace("\n", "\r\n")) == ("proxy", pem, LATER)
    assert read_credential(f"\ufeff {jwt(LATER)}\r\n\r\n") == ("token", jwt(LATER), LATER)
    for opaque in ("abc", "a.b.c", jwt("soon"), jwt(None), jwt(float("nan"))):
        assert read_credential(opaque) == ("token", opaque, None)


def test_what_is_no_credential_is_refused_unquoted():
    certificate, key, user_certificate, user_key = proxy_parts(LATER)
    for text, cause in (
        (" \n", "is empty"),
        ("SECRET and more", "neither"),
        ("SECRET" * 20_000, "at most 64 kB"),
        ("-----BEGIN SECRET", "must hold certificates and a key"),
        (certificate + user_certificate, "must hold certificates and a key"),
        (key, "must hold certificates and a key"),
        (certificate + user_key, "doesn't belong"),
        (user_certificate + user_key, "long-lived"),
    ):
        with pytest.raises(BadInput, match=cause) as refusal:
            read_credential(text)
        assert "SECRET" not in str(refusal.value)


def test_the_key_is_made_once_and_a_named_one_must_be_sound(tmp_path):
    key, path = credential_key(tmp_path, ServerSettings()), tmp_path / "credential.key"
    assert path.stat().st_mode & 0o777 == 0o600
    named = ServerSettings(credential_key_file=str(path))
    assert credential_key(tmp_path, ServerSettings()) == credential_key(tmp_path / "other", named) == key
    for spoil, cause in (
        (lambda: path.write_text("short"), "at least 32 bytes"),
        (lambda: path.chmod(0o644), "0600"),
        (path.unlink, "can't be read"),
    ):
        spoil()
        with pytest.raises(BadInput, match=cause):
            credential_key(tmp_path, named)
