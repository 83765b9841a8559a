"""Subscriptions, from the history to the held call."""

import asyncio
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import msgspec
import pytest

from dirac_wms.api.longpoll import subscriptions as feed
from dirac_wms.api.longpoll.subscriptions import Subscriptions
from dirac_wms.core.errors import BadInput, Conflict, NotPermitted, Unavailable
from dirac_wms.db import tables
from dirac_wms.server.upkeep.installation import record
from dirac_wms.services.control.service import Hold, Kill
from dirac_wms.services.jobdb.ledger import Source
from dirac_wms.services.monitoring import events
from dirac_wms.services.monitoring.events import Topic
from tests.support.archive import delete, live_ids
from tests.support.cluster import PATIENCE_SECONDS
from tests.support.services import ANA, BOB, OPERATOR, TRUE, select

HOLD = PATIENCE_SECONDS * 2


def topic(*ids, caller=ANA, group="", owner="", subjobs=True):
    return Topic.parse(caller, ids, group, owner, subjobs)


def serve(world, scenario):
    """Runs `scenario(subscriptions)` as a server does, but one that hardly ever polls."""

    async def run():
        loop = asyncio.get_running_loop()
        world.wms.settings = msgspec.structs.replace(world.settings, poll_seconds=HOLD)
        subscriptions, running = Subscriptions(world.wms), [True]
        world.wms.notifier.subscribe(
            lambda news: running and loop.call_soon_threadsafe(subscriptions.hear, news)
        )
        try:
            async with asyncio.timeout(PATIENCE_SECONDS):
                return await scenario(subscriptions)
        finally:
            running.clear()

    return asyncio.run(run())


async def collect(subscriptions, followed, cursor, count=None, limit=1000):
    """The events' ids: `count` of them, or else those that there are."""
    ids = []
    while True:
        page = await subscriptions.events(followed, cursor, HOLD if count else 0, limit)
        ids, cursor = ids + [int(event["Cursor"]) for event in page["events"]], page["cursor"]
        if len(ids) >= count if count else not page["more"]:
            return ids


async def held(reader, count):
    while len(reader._waiters) < count:
        await asyncio.sleep(0.005)


def remark(world, job_id, then=lambda: None):
    def write(ledger):
        ledger.remark(ledger.lock([job_id])[job_id], "A remark", Source.USER)
        then()

    world.wms.db.change(write)


def history_reads(world):
    """The ids after which the history has been read, by the shared reader or for one subscriber."""
    reads, source = [], world.wms.events
    tail, catch_up = source.tail, source.catch_up
    source.tail = lambda after: reads.append(after) or tail(after)
    source.catch_up = lambda followed, after, limit: reads.append(after) or catch_up(followed, after, limit)
    return reads


def test_each_topic_gets_its_events_live_later_and_from_the_archive(world, monkeypatch):
    lone, parent = world.submit(), world.submit(TRUE + 'Parameters = 3; JobGroup = "g";')
    bobs, staying = world.submit(TRUE + 'JobGroup = "g";', BOB), world.submit()
    family, start = set(range(parent, parent + 4)), world.wms.events.head()
    cases = [
        (topic(lone), {lone}),
        (topic(parent), family),
        (topic(parent, subjobs=False), {parent}),
        (topic(parent + 2, staying), {parent + 2, staying}),
        (topic(f"{parent}-{parent}", f"{bobs}-999"), {*family, staying}),
        (topic(group="g"), family),
        (topic(subjobs=False), {lone, parent, staying}),
        (topic(caller=BOB), {bobs}),
        (topic(caller=OPERATOR, owner="bob"), {bobs}),
        (topic(caller=OPERATOR), {lone, *family, bobs, staying}),
    ]

    async def live(subscriptions):
        firsts = [asyncio.create_task(subscriptions.events(t, str(start), HOLD, 2)) for t, _ in cases]
        await held(subscriptions._steps, len(cases))
        await asyncio.to_thread(world.pilot().run_all)
        rows = world.rows(tables.history)
        for (followed, jobs), first in zip(cases, await asyncio.gather(*firsts), strict=True):
            wanted = [row.id for row in rows if row.job_id in jobs and row.id > start]
            got = [int(event["Cursor"]) for event in first["events"]]
            got += await collect(subscriptions, followed, first["cursor"], len(wanted) - len(got), limit=3)
            assert got == wanted
        return rows

    async def later(subscriptions):
        for followed, jobs in cases:
            assert await collect(subscriptions, followed, "0", limit=7) == [
                r.id for r in rows if r.job_id in jobs
            ]

    rows = serve(world, live)
    serve(world, later)
    delete(world, lone, parent)
    assert live_ids(world) == [bobs, staying]
    serve(world, later)
    monkeypatch.setattr(events, "FEW_JOBS", 0)
    monkeypatch.setattr(events, "SCAN_IDS", 11)
    serve(world, later)


def test_concurrent_transactions_are_all_seen_in_order(world):
    jobs = [world.submit(settle=False) for _ in range(6)]
    start, began, overtaken = world.wms.events.head(), threading.Event(), threading.Event()

    def write(job):
        if job == jobs[0] and world.wms.db.is_mysql:
            # This one begins first, and commits after twenty others.
            remark(world, job, lambda: began.set() or overtaken.wait(PATIENCE_SECONDS))
        else:
            if world.wms.db.is_mysql:
                began.wait(PATIENCE_SECONDS)
            remark(world, job)
        for _ in range(19):
            remark(world, job)
        overtaken.set()

    async def from_the_database(subscriptions):
        ids = []
        while len(ids) < 120:
            ids += await collect(subscriptions, topic(), str(ids[-1] if ids else start))
        return ids

    async def scenario(subscriptions):
        with ThreadPoolExecutor(len(jobs)) as threads:
            writers = [asyncio.wrap_future(threads.submit(write, job)) for job in jobs]
            readers = [collect(subscriptions, topic(), str(start), 120), from_the_database(subscriptions)]
            return (await asyncio.gather(*readers, *writers))[:2]

    seen = serve(world, scenario)
    rows = world.rows(tables.history)[start:]
    assert Counter(row.job_id for row in rows) == dict.fromkeys(jobs, 20)
    assert seen == [[row.id for row in rows]] * 2


def test_subscribers_share_one_reader_which_stops_without_them(world, monkeypatch):
    job, bobs = world.submit(), world.submit(caller=BOB)
    start, reads = world.wms.events.head(), history_reads(world)

    async def scenario(subscriptions):
        await asyncio.to_thread(remark, world, bobs)
        assert not reads
        calls = [
            asyncio.create_task(collect(subscriptions, topic(job), str(start + 1), 3)) for _ in range(50)
        ]
        await held(subscriptions._steps, 50)
        reads.clear()
        for changed in (job, bobs, job, job):
            await asyncio.to_thread(remark, world, changed)
        assert await asyncio.gather(*calls) == [[start + 2, start + 4, start + 5]] * 50
        assert 0 < len(reads) <= 5
        monkeypatch.setattr(feed, "LINGER_SECONDS", 0)
        await asyncio.to_thread(remark, world, job)
        while subscriptions._steps._task:
            await asyncio.sleep(0.005)

    monkeypatch.setattr(feed, "LINGER_SECONDS", HOLD)
    serve(world, scenario)


def test_what_the_reader_has_dropped_or_never_saw_comes_from_the_database(world, monkeypatch):
    monkeypatch.setattr(feed, "KEPT_BYTES", 5000)
    job, other = world.submit(), world.submit()
    start = world.wms.events.head()

    async def scenario(subscriptions):
        for step in range(10):
            call = asyncio.create_task(collect(subscriptions, topic(), str(start + step), 1))
            await held(subscriptions._steps, 1)
            await asyncio.to_thread(remark, world, job)
            await call
        assert not subscriptions._steps.covers(start)
        assert await collect(subscriptions, topic(), str(start), 10) == list(range(start + 1, start + 11))

        call = asyncio.create_task(subscriptions.events(topic(other), str(start + 10), HOLD, 10))
        waiting = asyncio.create_task(subscriptions.tally(select(other), HOLD, 0))
        await asyncio.gather(held(subscriptions._steps, 1), held(subscriptions._outline, 1))
        # Nothing else runs on the loop meanwhile, so the job is archived before a reader looks.
        world.command(Kill, other)
        delete(world, other)
        assert [event["Status"] for event in (await call)["events"]] == ["Killed"]
        assert (await waiting)["counts"] == {"Killed": 1}

    serve(world, scenario)


def test_a_subscriber_is_told_when_events_are_out_of_reach(world, monkeypatch):
    job = world.submit()
    world.command(Kill, job)
    delete(world, job)
    cursor = str(world.wms.events.head())

    def ask(cursor, followed=None):
        return serve(world, lambda subscriptions: subscriptions.events(followed or topic(), cursor, 0, 10))

    def be_down(_):
        raise Unavailable("down")

    with pytest.raises(NotPermitted):
        ask("0", topic(job, caller=BOB))
    with pytest.raises(BadInput, match="not a cursor"):
        ask("-1")
    with pytest.raises(Conflict, match="ahead"):
        ask("999")
    with monkeypatch.context() as patch:
        patch.setattr(world.archive, "read", be_down)
        with pytest.raises(Unavailable):
            ask("0")
        assert ask(cursor)["events"] == []
    world.database.write(lambda tx: record(tx, "db restore"))
    world.restart()
    with pytest.raises(Conflict, match="restored from a backup"):
        ask(cursor)
    assert [event["Status"] for event in ask(ask("0")["events"][1]["Cursor"])["events"]] == ["Killed"]


def test_waiting_counts_the_jobs_only_at_its_start_and_end(world, monkeypatch):
    parent, lone, other = world.submit(TRUE + "Parameters = 8;"), world.submit(), world.submit(caller=BOB)
    survey, surveys = world.wms.monitoring.survey, []
    monkeypatch.setattr(world.wms.monitoring, "survey", lambda s: surveys.append(s.ids) or survey(s))

    async def scenario(subscriptions):
        everything = asyncio.create_task(subscriptions.tally(select(parent, lone), HOLD, 0))
        subjob = asyncio.create_task(subscriptions.tally(select(parent + 2), HOLD, 0))
        progress = asyncio.create_task(subscriptions.tally(select(parent), HOLD, 0.01))
        await held(subscriptions._outline, 3)
        await asyncio.to_thread(world.command, Kill, other, caller=BOB)
        await asyncio.to_thread(world.command, Hold, parent + 2, reason="")
        assert (await progress)["counts"] == {"Waiting": 7, "Held": 1}
        await asyncio.to_thread(world.pilot().run_all)
        assert not (everything.done() or subjob.done())
        await asyncio.to_thread(world.command, Kill, parent + 2)
        assert (await subjob)["final"]
        assert (await everything)["counts"] == {"Outputready": 8, "Killed": 1}

    serve(world, scenario)
    assert surveys.count((parent, lone)) == 2
