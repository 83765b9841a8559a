"""Renewing, rotating and revoking tokens, and what depends on them."""

import pytest

from dirac_wms.core.errors import BadInput, Conflict, NotAuthenticated, NotFound, NotPermitted
from dirac_wms.core.identity import Role
from dirac_wms.db import tables
from dirac_wms.db.tables.live_tables import credentials
from dirac_wms.services.auth.tokens import new_token
from dirac_wms.services.matching.resources import CeShape
from dirac_wms.services.pilots.agent_tokens import start_agent_with
from tests.services.auth.test_delegation import ASKS, given

DAY = 24 * 3600
KEY = "a" * 32


class Holder:
    def __init__(self, world, name, role=Role.USER, group="users", sites=(), seconds=0):
        self.tokens = world.wms.tokens
        self.token = self.tokens.create(name, role, group, sites, seconds)
        self.caller = self.tokens.authenticate(self.token)
        self.id = self.caller.token_id


def refusal(world, token):
    """Empty if it is accepted."""
    return str(world.wms.tokens.refusals([token]).get(token, ""))


def new_pilot(world, caller, site="A"):
    world.wms.pilots.register_ces(caller, site, [CeShape(name="ce")])
    return world.wms.pilots.create(caller, site, "ce")


def start(world, caller, secret=None, key=KEY, site="A", pilots=(), tokens=()):
    reply = start_agent_with(world.wms.tokens, caller, site, key, secret or new_token(), pilots, tokens)
    return {name: reply[name] for name in ("exchanged", "person")}


@pytest.fixture
def root(world):
    """The scripted pilots are made with the first token."""
    return Holder(world, "root", Role.OPERATOR)


def test_a_revoked_token_takes_only_its_own_credential_from_waiting_and_running_jobs(world, root):
    laptop, desk = Holder(world, "ana"), Holder(world, "ana")
    world.wms.live.delegation.delegate(laptop.caller, "secret")
    running, pilot = world.submit(ASKS), world.pilot(cores=2, isolation="auto")
    pilot.take()
    version, waiting = given(pilot, running)["version"], world.submit(ASKS)
    world.wms.tokens.revoke(desk.id)
    assert given(pilot, running, version) is None
    world.wms.tokens.revoke(laptop.id)
    assert pilot.id in world.news[-1].pilots
    pilot.take()
    assert given(pilot, running, version)["files"] == given(pilot, waiting)["files"] == {}
    with pytest.raises(NotAuthenticated, match="revoked"):
        world.wms.live.delegation.delegate(laptop.caller, "sent-before-the-revocation")
    assert world.rows(credentials) == []


def test_a_credential_from_an_earlier_release_goes_with_any_token_that_may_have_delegated_it(world, root):
    early = Holder(world, "ana")
    world.wms.live.delegation.delegate(early.caller, "secret")
    world.database.write(lambda tx: tx.execute(credentials.update(), token_id=None))
    world.now += 1
    world.wms.tokens.revoke(Holder(world, "ana").id)
    assert len(world.rows(credentials)) == 1
    world.wms.tokens.revoke(early.id)
    assert world.rows(credentials) == []


def test_expiry_warns_then_withholds_the_credential_and_renewal_brings_all_back(world, root):
    ana, tokens = Holder(world, "ana", seconds=10 * DAY), world.wms.tokens
    world.wms.live.delegation.delegate(ana.caller, "secret")
    job, pilot = world.submit(ASKS), world.pilot(isolation="auto")
    pilot.take()
    version = given(pilot, job)["version"]
    assert ana.caller.warning == ""
    world.now += 9 * DAY
    assert f"`token renew {ana.id}`" in tokens.authenticate(ana.token).warning
    world.now += 2 * DAY
    assert "expired" in refusal(world, ana.token)
    lapsed = given(pilot, job, version)
    assert lapsed["files"] == {} and "The login that delegated the token expired" in lapsed["lack"]
    tokens.renew(ana.id, 90 * DAY)
    assert tokens.authenticate(ana.token).warning == ""
    assert given(pilot, job, lapsed["version"])["files"] == {"token": "secret"}
    for token_id in (ana.id, root.id):
        with pytest.raises(BadInput, match=r"already|never expires"):
            tokens.renew(token_id, DAY)
    assert tokens.renew(ana.id, 0) is None
    tokens.revoke(ana.id)
    with pytest.raises(Conflict, match="revoked"):
        tokens.renew(ana.id, 0)


def test_an_upload_under_way_is_not_registered_after_a_revocation(world, root):
    ana, catalogue, upload = Holder(world, "ana"), world.wms.catalogue, "u" * 16
    catalogue.begin_upload(ana.caller, upload, "/users/user/ana/", False)
    name = "/users/user/ana/a"
    world.upload(b"x", lambda file: catalogue.add_to_upload(ana.caller, upload, name, "", file))
    world.wms.tokens.revoke(ana.id)
    for finish in (
        lambda: catalogue.finish_upload(ana.caller, upload, 1),
        lambda: world.put("/users/user/ana/b", caller=ana.caller),
    ):
        with pytest.raises(NotAuthenticated, match="revoked"):
            finish()
    assert world.rows(tables.catalogue) == []


def test_rotation_changes_only_the_secret_and_the_old_one_lasts_for_the_overlap(world, root):
    ana, tokens, sessions = Holder(world, "ana", seconds=DAY), world.wms.tokens, world.wms.sessions
    world.wms.live.delegation.delegate(ana.caller, "secret")
    before, session = tokens.records(), sessions.begin(ana.caller)
    new = tokens.rotate(ana.caller, 0, 60)
    old = tokens.authenticate(ana.token)
    assert old == tokens.authenticate(new) == sessions.caller(session) == ana.caller
    assert "rotated" in old.warning
    assert tokens.rotate(old, 0, 60, new) == new
    with pytest.raises(NotPermitted, match="rotated away"):
        tokens.rotate(old, 0, 60)
    with pytest.raises(NotPermitted, match="only an operator"):
        tokens.rotate(ana.caller, root.id, 60)
    for secret, error in ((root.token, Conflict), (ana.token, Conflict), ("password", BadInput)):
        with pytest.raises(error):
            tokens.rotate(ana.caller, 0, 60, secret)
    world.now += 61
    assert "rotated" in refusal(world, ana.token)
    with pytest.raises(NotAuthenticated):
        sessions.caller(session)
    assert (tokens.records(), len(world.rows(credentials))) == (before, 1)
    assert tokens.authenticate(new).expires_at == ana.caller.expires_at
    with pytest.raises(NotFound):
        tokens.renew(world.rows(tables.tokens)[-1].id, 9 * DAY)
    newest = tokens.rotate(root.caller, ana.id, 60)
    tokens.revoke(ana.id)
    assert {refusal(world, each) for each in (new, newest)} == {"the token has been revoked"}


def test_an_operators_agent_has_one_token_that_ends_with_the_operators(world, root):
    ana, tokens, secret = Holder(world, "ana", Role.OPERATOR, seconds=DAY), world.wms.tokens, new_token()
    assert start(world, ana.caller, secret) == {"exchanged": True, "person": "ana"}
    agent = tokens.authenticate(secret)
    assert (agent.role, agent.sites, agent.person) == (Role.AGENT, ("A",), "ana")
    assert agent.expires_at == ana.caller.expires_at
    pilot = new_pilot(world, agent)
    start(world, ana.caller, secret)
    start(world, ana.caller, later := new_token())
    assert [(each["From"], each["Pilots"]) for each in tokens.records()[2:]] == [(ana.id, 1)]
    assert "doesn't know" in refusal(world, secret)
    with pytest.raises(BadInput, match=f"came from token {ana.id}"):
        tokens.rotate(agent, 0, 60)
    tokens.renew(ana.id, 0)
    assert tokens.authenticate(later).expires_at is None
    tokens.revoke(ana.id)
    assert {refusal(world, each) for each in (later, pilot["token"])} == {"the token has been revoked"}
    with pytest.raises(Conflict, match="used before"):
        start(world, root.caller, later)


def test_an_agent_takes_over_only_the_pilots_that_it_names_and_that_are_not_cut_off(world, root):
    old, new, revoked = (Holder(world, "north", Role.AGENT, sites=["A"]) for _ in range(3))
    other = Holder(world, "south", Role.AGENT, sites=["B"])
    own, direct, thiefs = (new_pilot(world, old.caller) for _ in range(3))
    cut_off, foreign = new_pilot(world, revoked.caller), new_pilot(world, other.caller, "B")
    world.wms.tokens.revoke(revoked.id)
    named = [own["id"], cut_off["id"], foreign["id"], 999]
    assert start(world, new.caller, pilots=named, tokens=[direct["token"]]) == {
        "exchanged": False,
        "person": "",
    }
    with pytest.raises(NotPermitted):
        start(world, new.caller, site="B")
    for each in (old, other):
        world.wms.tokens.revoke(each.id)
    assert [bool(refusal(world, p["token"])) for p in (own, direct, thiefs, cut_off, foreign)] == [
        0,
        0,
        1,
        1,
        1,
    ]


def test_an_agent_that_gets_its_own_token_gives_up_the_one_from_an_operator(world, root):
    start(world, root.caller, secret := new_token())
    pilot = new_pilot(world, world.wms.tokens.authenticate(secret))
    start(world, Holder(world, "south", Role.AGENT, sites=["B"]).caller, site="B")
    assert not refusal(world, secret)
    start(world, Holder(world, "north", Role.AGENT, sites=["A"]).caller, pilots=[pilot["id"]])
    assert refusal(world, secret) and not refusal(world, pilot["token"])
