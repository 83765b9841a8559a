"""Staging, receipts, traces and archiving go in bounded steps, at the cost of whoever made them large."""

import asyncio

import pytest

from dirac_wms.api.http import staging
from dirac_wms.core.errors import NotPermitted, Unavailable
from dirac_wms.db import tables
from dirac_wms.services.archive import moving
from dirac_wms.services.control.service import Kill
from dirac_wms.services.sandboxes import receipts
from dirac_wms.services.staging import stage_out
from tests.support.catalogue import Worker, listed, store
from tests.support.services import ANA, TRUE


def new_files(count):
    return [{"name": f"{n}.o", "size": 1, "sha256": "a" * 64} for n in range(count)]


def writing(world):
    job, pilot = world.submit(TRUE + 'OutputData = "*.o";'), world.pilot()
    assert pilot.take() == [job]
    return job, pilot


def test_places_for_many_outputs_are_given_in_short_transactions_and_only_once(world, monkeypatch):
    monkeypatch.setattr(stage_out, "FILES_A_TRANSACTION", 2)
    job, pilot = writing(world)
    counts, change = [], world.wms.db.change

    def counting(work):
        result = change(work)
        counts.append(len(world.rows(tables.loose_files)))
        return result

    with monkeypatch.context() as patch:
        patch.setattr(world.wms.db, "change", counting)
        first, second = (world.wms.stage_out.places(pilot.claim(job), new_files(5)) for _ in range(2))
    assert counts == [2, 4, 5, 5, 5, 5]
    assert first == second
    pilot.end(job, stored=store(pilot, job, {f"{n}.o": b"x" for n in range(5)}))
    assert len(listed(world)) == 5


@pytest.mark.parametrize(("count", "waits"), [(2, []), (3, [0.125])])
def test_the_answer_about_many_files_waits_for_the_owners_turn(world, monkeypatch, count, waits):
    for n in range(count):
        world.put(f"/in/{n}")
    job, pilot = world.submit(TRUE + 'InputData = "/in/*"; OutputData = "*.o";'), world.pilot()
    pilot.take()
    charged, slept = [], []

    async def sleep(seconds):
        slept.append(seconds)

    monkeypatch.setattr(staging, "MANY_FILES", 3)
    monkeypatch.setattr(staging.asyncio, "sleep", sleep)
    monkeypatch.setattr(world.wms.pacer, "charge", lambda owner, seconds: charged.append(owner))
    monkeypatch.setattr(world.wms.pacer, "delay", lambda owner: 0.125 * (owner in charged))
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        assert len(runner.run(staging.inputs(world.wms, pilot.claim(job), 0))["items"]) == count
        assert len(runner.run(staging.outputs(world.wms, pilot.claim(job), new_files(count)))) == count
    assert (charged, slept) == (["ana"] * len(waits) * 2, waits * 2)


def test_each_transfer_waits_for_the_owners_turn_and_a_false_claim_costs_them_nothing(world, monkeypatch):
    job, pilot = writing(world)
    turns, claim, charged, slept = staging.TransferTurns(world.wms), pilot.claim(job), [], []

    async def sleep(seconds):
        slept.append(seconds)

    monkeypatch.setattr(staging.asyncio, "sleep", sleep)
    monkeypatch.setattr(world.wms.pacer, "charge", lambda owner, seconds: charged.append(owner))
    monkeypatch.setattr(world.wms.pacer, "delay", lambda owner: 0.125 * (charged.count(owner) > 2))
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        for _ in range(3):
            runner.run(turns.wait(claim))
        with pytest.raises(NotPermitted):
            runner.run(turns.wait(claim._replace(key="wrong")))
    assert (charged, slept) == (["ana"] * 3, [0.125])


@pytest.mark.parametrize(("most", "sizes"), [(1, [1, 1, 1]), (5, [2, 1]), (6, [3])])
def test_a_page_of_a_receipt_holds_so_many_files(world, monkeypatch, most, sizes):
    monkeypatch.setattr(receipts, "_FILES_A_PAGE", most)
    for n in range(6):
        world.put(f"/in/{n}")
    parent = world.submit(TRUE + 'InputData = "/in/*"; FilesPerJob = 2; Merge = true;')
    Worker(world).run()
    pages = [world.wms.receipts.page(ANA, parent)]
    while after := pages[-1]["next"]:
        pages.append(world.wms.receipts.page(ANA, parent, after))
    assert [len(page["items"]) for page in pages] == sizes
    assert [name for page in pages for line in page["items"] for name in line["InputData"]] == listed(world)


def test_a_trace_gives_way(world):
    world.submit(TRUE + 'OutputData = "LFN:/out/a";')
    Worker(world).run()
    with world.wms.pacer.serving_request("ana"):
        assert world.wms.provenance.trace(ANA, "/out/a", 0)["Complete"]
        world.wms.pacer.stop()
        with pytest.raises(Unavailable, match="stopping"):
            world.wms.provenance.trace(ANA, "/out/a", 0)


def test_a_large_family_is_archived_at_its_owners_pace(world, monkeypatch):
    monkeypatch.setattr(moving, "CHUNK", 4)
    parent, monitor = world.submit(TRUE + "Parameters = 9;"), world.wms.job_monitor
    world.command(Kill, parent)
    monitor.sealer.hurry([parent], False)
    monitor.sealer.seal([parent])
    with monkeypatch.context() as patch:
        patch.setattr(world.wms.pacer, "delay", lambda owner: 0.125 * (owner == "ana"))
        assert monitor.run_once() == 0.125
        assert len(world.rows(tables.jobs)) == 10
    charged = []
    monkeypatch.setattr(world.wms.pacer, "charge", lambda owner, seconds: charged.append(owner))
    while monitor.run_once():
        pass
    assert (world.rows(tables.jobs), set(charged)) == ([], {"ana"})
    assert world.state(parent) == "Killed"
