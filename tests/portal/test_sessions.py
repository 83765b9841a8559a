"""Sessions and links, on both databases."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from dirac_wms.core.errors import NotAuthenticated
from dirac_wms.core.identity import Role
from dirac_wms.db.tables.portal_tables import portal_sessions
from dirac_wms.services.auth import sessions
from tests.support.services import World


@pytest.fixture
def world(database_url, tmp_path):
    world = World(database_url, tmp_path, portal_session_seconds=1000)
    yield world
    world.database.close()


def caller(world, owner="ana", **options):
    return world.wms.tokens.authenticate(world.wms.tokens.create(owner, Role.USER, "atlas", **options))


def is_open(world, secret):
    try:
        return bool(world.wms.sessions.caller(secret))
    except NotAuthenticated:
        return False


def test_a_link_becomes_one_session_which_every_server_knows(world):
    ana = caller(world)
    code = world.wms.sessions.make_link(ana, 60)
    assert not is_open(world, code)
    with ThreadPoolExecutor(4) as pool:
        tries = [pool.submit(world.wms.sessions.redeem, code) for _ in range(4)]
    (secret,) = (done.result() for done in tries if not isinstance(done.exception(), NotAuthenticated))
    world.restart()
    assert world.wms.sessions.caller(secret) == ana
    assert secret.partition("_")[2] not in str(world.rows(portal_sessions))
    with pytest.raises(NotAuthenticated):
        world.wms.sessions.redeem(secret)


def test_each_ends_with_its_time_its_token_or_on_request(world):
    made = world.wms.sessions
    brief, revoked = caller(world, lifetime_seconds=100), caller(world)
    by_link = made.redeem(made.make_link(brief, 60))
    secrets = [made.begin(caller(world)), made.begin(revoked), by_link, made.begin(caller(world))]
    late_link, revoked_link = made.make_link(caller(world), 60), made.make_link(revoked, 600)
    events = [
        lambda: made.end(secrets[0]),
        lambda: world.wms.tokens.revoke(revoked.token_id),
        lambda: setattr(world, "now", world.now + 100),
        lambda: setattr(world, "now", world.now + 900),
    ]
    for number, event in enumerate(events):
        assert [is_open(world, secret) for secret in secrets] == [False] * number + [True] * (4 - number)
        event()
        for code in (late_link, revoked_link) if number == 2 else ():
            with pytest.raises(NotAuthenticated, match="used or has expired"):
                made.redeem(code)
    assert not is_open(world, secrets[-1])
    made.begin(caller(world))
    assert len(world.rows(portal_sessions)) == 1


def test_an_owner_who_signs_in_without_end_loses_only_their_own_oldest(world, monkeypatch):
    monkeypatch.setattr(sessions, "MOST_FOR_AN_OWNER", 2)
    secrets = []
    for owner in ("bob", "ana", "ana", "ana"):
        world.now += 1
        secrets.append(world.wms.sessions.begin(caller(world, owner)))
    assert [is_open(world, secret) for secret in secrets] == [True, False, True, True]
