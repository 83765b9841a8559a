"""Locks, outages and growth, at a small size. `scripts/benchmark bulk-kill growth` has the full one."""

import gc
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import sqlalchemy as sa

from dirac_wms.core.errors import Unavailable
from dirac_wms.db import tables
from dirac_wms.db.database import Database
from dirac_wms.services.control import service as control
from dirac_wms.services.control.service import Kill
from tests.support.cluster import PATIENCE_SECONDS, until
from tests.support.services import BOB, LEASE, TRUE, World


def test_another_user_submits_and_is_matched_all_through_a_bulk_kill(world, monkeypatch):
    monkeypatch.setattr(control, "CHUNK", 100)
    parent, pilot = world.submit(TRUE + 'Parameters = 600; Site = "B";'), world.pilot()
    ran, killed = threading.Semaphore(0), set()

    def keep_pace(news):
        """The kill can't outrun the other user, who could get nowhere if it held its locks throughout."""
        if threading.current_thread().name.startswith("killer"):
            assert ran.acquire(timeout=PATIENCE_SECONDS)

    world.wms.notifier.subscribe(keep_pace)
    with ThreadPoolExecutor(1, "killer") as pool:
        killing = pool.submit(world.command, Kill, parent)
        while not killing.done():
            job = world.submit(caller=BOB)
            assert pilot.run_all() == [job] and world.state(job) == "Outputready"
            killed.add(world.status(parent)["Subjobs"].get("Killed", 0))
            ran.release()
    assert killing.result() == {"changed": 600, "refused": []}
    assert killed - {0, 600}


def test_a_pilot_whose_reports_a_full_disk_refuses_keeps_its_lease(world):
    def refuse(connection, cursor, statement, *_):
        if statement.startswith("INSERT INTO results"):
            raise Unavailable("the database is not available: the table is full")

    job, pilot = world.submit(), world.pilot()
    pilot.take()
    pilot.end(job, send=False)
    sa.event.listen(world.database.engine, "before_cursor_execute", refuse)
    for _ in range(6):
        with pytest.raises(Unavailable):
            pilot.sync()
        world.pass_time(LEASE / 4)
    sa.event.remove(world.database.engine, "before_cursor_execute", refuse)
    pilot.sync()
    assert world.status(job).items() >= {"Status": "Outputready", "Attempts": 1}.items()


@pytest.mark.server
@pytest.mark.parametrize("database_url", ["mariadb"], indirect=True)
class TestAServerThatVanishesWithTheHistoryLocked:
    LOCK = sa.select(tables.counters).where(tables.counters.c.name == "history").with_for_update()
    WAITERS = sa.text(
        "SELECT 1 FROM information_schema.processlist WHERE db = DATABASE() AND info LIKE :text"
    )

    def test_it_costs_no_pilot_its_lease(self, world):
        def is_waiting():
            return world.database.read(lambda tx: tx.row(self.WAITERS, text="SELECT counters%history%UPDATE"))

        job, pilot = world.submit(), world.pilot()
        pilot.take()
        with ThreadPoolExecutor(1) as pool, world.database.engine.connect() as vanished:
            vanished.execute(self.LOCK)
            for _ in range(4):
                world.now += LEASE / 4
                keeping = pool.submit(world.wms.lease_keeper.run_once)
                until(lambda: keeping.done() or is_waiting(), "the Lease Keeper")  # noqa: B023
        world.pass_time(LEASE / 4)
        assert world.state(job) == "Queued"

    def test_the_database_frees_the_lock(self, world, database_url):
        other = Database(database_url, silence_seconds=1)
        vanished = other.engine.connect()
        try:
            vanished.execute(self.LOCK)
            assert world.state(world.submit()) == "Waiting"
        finally:
            vanished.invalidate()
            other.close()


def entries_held(wms):
    """How many references the services hold, through their own objects and plain containers."""
    seen, pending, count = set(), [wms], 0
    while pending:
        item = pending.pop()
        is_ours = type(item).__module__.startswith(("dirac_wms", "collections", "weakref"))
        if id(item) not in seen and (is_ours or isinstance(item, dict | list | set | frozenset | tuple)):
            seen.add(id(item))
            pending += (held := gc.get_referents(item))
            count += len(held)
    return count


def test_the_services_keep_nothing_for_a_job_that_has_run_and_been_archived(tmp_path):
    world = World(f"sqlite:///{tmp_path}/jobs.db", tmp_path, archive_after_seconds=0)
    pilot, held, most = world.pilot(100, memory_mb=10**6), [], 500
    for size in (most, most, 2, most):
        world.submit(TRUE + f"Parameters = {size};")
        assert len(pilot.run_all()) == size
        world.pass_time(LEASE / 4, [pilot])
        assert world.rows(tables.jobs) == world.rows(tables.history) == []
        world.news.clear()
        held.append(entries_held(world.wms))
    # Each campaign leaves its parsed description in a bounded cache: about 260 references, whatever its size.
    after_few, after_many = held[2] - held[1], held[3] - held[2]
    assert after_few < most and after_many - after_few < most / 10, held
