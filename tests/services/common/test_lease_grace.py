"""A pilot that is kept waiting, on this server or another, keeps its lease. A silent one still loses it."""

import asyncio
import contextlib
import threading
from types import SimpleNamespace

import msgspec
import pytest

from dirac_wms.api.http.admission import Admission, Overloaded
from dirac_wms.api.http.auth import admit
from dirac_wms.api.longpoll import sync as hubs
from dirac_wms.core.identity import Caller, Role
from dirac_wms.db.tables import pilots
from dirac_wms.services.common.lease_grace import LeaseGrace
from tests.support.cluster import PATIENCE_SECONDS
from tests.support.services import LEASE

on_mariadb = pytest.mark.parametrize(
    "database_url", [pytest.param("mariadb", marks=pytest.mark.server)], indirect=True
)


def at_work(world):
    job, pilot = world.submit(), world.pilot()
    pilot.take()
    pilot.start(job)
    return job, pilot


def keep_leases(world, keeper, leases, *members):
    for _ in range(round(leases * 10)):
        world.now += LEASE / 10
        for member in members:
            member.run_once()
        keeper.lease_keeper.run_once()


def joined(world, place, *services):
    world.settings = msgspec.structs.replace(world.settings, services=services)
    world.restart()
    world.wms.member.join(place, "", "", lambda *_: None)
    return world.wms


@contextlib.asynccontextmanager
async def stuck(world, wms):
    """A hub whose Match Maker gets nowhere until the event is set."""
    wms.db.delays.clock = lambda: world.now
    go, sync = threading.Event(), wms.match_maker.sync
    wms.match_maker.sync = lambda calls: go.wait(PATIENCE_SECONDS) and sync(calls)
    hub = hubs.SyncHub(wms.match_maker, wms.settings)
    running = asyncio.create_task(hub.run())
    try:
        yield hub, go
    finally:
        go.set()
        running.cancel()
        await asyncio.to_thread(hub._thread.shutdown)


def check_a_slow_match_maker(world, slow, keeper, *members):
    async def story():
        async with stuck(world, slow) as (hub, go):
            calling = asyncio.create_task(hub.answer(pilot.call(free=False)))
            await asyncio.sleep(0)
            keep_leases(world, keeper, 3, *members)
            go.set()
            assert (await calling)["stop"] == []

    (job, pilot), (abandoned, _) = at_work(world), at_work(world)
    asyncio.run(story())
    for _ in range(6):
        pilot.sync(free=False)
        keep_leases(world, keeper, 0.3, *members)
    assert (world.state(job), world.state(abandoned)) == ("Running", "Rescheduled")


def test_a_call_that_waits_for_the_match_maker_keeps_its_lease(world):
    check_a_slow_match_maker(world, world.wms, world.wms)


@on_mariadb
def test_so_does_one_on_a_server_that_doesnt_keep_the_leases(world):
    keeper, slow = joined(world, "keeper"), joined(world, "slow")
    check_a_slow_match_maker(world, slow, keeper, keeper.member, slow.member)


@on_mariadb
@pytest.mark.parametrize(("services", "state"), [((), "Running"), (("splitter",), "Rescheduled")])
def test_a_server_that_freezes_gives_its_pilots_time_to_find_another(world, services, state):
    joined(world, "frozen", *services)
    keeper = joined(world, "keeper")
    job, _ = at_work(world)
    keep_leases(world, keeper, 1.1, keeper.member)
    assert world.state(job) == state
    keep_leases(world, keeper, 0.2, keeper.member)
    assert world.state(job) == "Rescheduled"


def test_a_pilot_that_gives_up_waiting_and_tries_again_later_keeps_its_lease(world):
    async def story():
        async with stuck(world, world.wms) as (hub, _):
            calling = asyncio.create_task(hub.answer(pilot.call(free=False)))
            await asyncio.sleep(0)
            keep_leases(world, world.wms, 0.9)
            calling.cancel()
            await asyncio.wait([calling])
            excused, excuse = threading.Event(), world.wms.match_maker.excuse
            world.wms.match_maker.excuse = lambda ids: (excuse(ids), excused.set())
            timing = asyncio.create_task(hub.keep_time())
            assert await asyncio.to_thread(excused.wait, PATIENCE_SECONDS)
            timing.cancel()
            assert [row.lease_expires_at for row in world.rows(pilots)] == [world.now + LEASE]

    _, pilot = at_work(world)
    asyncio.run(story())


def test_a_server_whose_loop_stands_still_counts_that_as_waiting(world):
    async def story():
        async with stuck(world, world.wms) as (hub, _):
            timing = asyncio.create_task(hub.keep_time())
            await asyncio.sleep(0)
            keep_leases(world, world.wms, 3)
            timing.cancel()

    job, _ = at_work(world)
    asyncio.run(story())
    assert world.state(job) == "Running"
    keep_leases(world, world.wms, 1.2)
    assert world.state(job) == "Rescheduled"


def test_a_pilot_counts_as_waiting_for_its_token_and_as_alive_when_it_is_turned_away(world, monkeypatch):
    def slow_look_up(token):
        keep_leases(world, world.wms, 3)
        return Caller(Role.PILOT, "root", pilot_id=pilot.id)

    job, pilot = at_work(world)
    world.wms.db.delays.clock = lambda: world.now
    monkeypatch.setattr(world.wms.tokens, "authenticate", slow_look_up)
    full = Admission(world.settings.overload, 100, lambda: 10**6)
    request = SimpleNamespace(header=lambda name: "Bearer wmspilot_1", address="", early_bytes=0, let_in=None)
    with pytest.raises(Overloaded):
        asyncio.run(admit(world.wms.tokens, full, request))
    assert (world.state(job), world.wms.db.delays.take_missed()) == ("Running", {pilot.id})


def test_a_slow_reply_counts_for_a_lease_and_for_as_long_as_the_next_call_waits():
    now = 0
    delays = LeaseGrace(lambda: now)
    for wait, seconds in (("slow", 300), ("quick", 5)):
        delays.begin(wait)
        now += seconds
        delays.end(wait)
    delays.begin("next")
    now += 200
    assert delays.seconds(LEASE) == 500
    delays.end("next")
    assert delays.seconds(LEASE) == 200
    now += LEASE + 1
    assert delays.seconds(LEASE) == 0
