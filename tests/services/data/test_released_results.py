"""Results in folders named by job id, as the first release left them, are known as the work that they are."""

import pytest

from dirac_wms import jdl as language
from dirac_wms.core.errors import Conflict
from dirac_wms.db.counters import counter, set_counter
from dirac_wms.db.tables import data_tables
from dirac_wms.services.control.service import Reschedule
from tests.services.data.test_redone_work import MERGE, REPLACE, events, files, job, read, remake, run, worker
from tests.support.archive import delete, live_ids
from tests.support.catalogue import content, listed
from tests.support.services import ANA

pytestmark = pytest.mark.same_sql

__all__ = ["worker"]
NODES = 'Type = "Collection"; Nodes = [a = [Arguments = "1"]; b = [Arguments = "2"]];'
WORK = [
    job(events(4, 2)),
    job(files(2)),
    job(files(2), "sel_#alienfilename#"),
    job("Parameters = {7, 8};"),
    job(NODES),
]


def upgrade(world):
    """Leaves only what the first release would have recorded."""

    def forget(tx):
        for table in (data_tables.producers, data_tables.claims, data_tables.covers):
            tx.execute(table.delete())
        set_counter(tx, "unclaimed", counter(tx, "job"))

    world.database.write(forget)
    world.restart()


@pytest.fixture
def submit_old(world, monkeypatch):
    def submit(jdl):
        world.database.write(lambda tx: set_counter(tx, "unclaimed", 0))
        with monkeypatch.context() as patch:
            patch.setattr(language, "EDITION", 1)
            root = world.submit(jdl, settle=False)
        world.restart()
        world.settle()
        return root

    return submit


@pytest.mark.parametrize("jdl", WORK)
@pytest.mark.parametrize("stage", ["unfinished", "finished", "archived"])
def test_the_same_jdl_is_refused_or_replaces_them(world, worker, submit_old, jdl, stage):
    first = submit_old(jdl)
    worker.run(1 if stage == "unfinished" else None)
    if stage == "archived":
        delete(world, first)
        assert live_ids(world) == []
    upgrade(world)
    with pytest.raises(Conflict, match="ReplaceOutput"):
        world.submit(jdl)
    worker.run()
    assert [name.split("/")[2] for name in read(worker)] == [str(first + 1), str(first + 2)]
    second = run(worker, jdl + REPLACE)
    assert [int(content(world, name)) > second for name in read(worker)] == [True] * 2


@pytest.mark.parametrize(
    ("one", "other"), [*((jdl, jdl) for jdl in WORK), (job(events(4, 2)), job(events(4, 3)))]
)
def test_a_pattern_fails_if_the_work_was_sent_twice(world, worker, submit_old, one, other):
    roots = []
    for jdl in (one, other):
        roots.append(submit_old(jdl))
        worker.run()
        upgrade(world)
    delete(world, roots[0])
    assert "results of the same work, which would count twice" in read(worker)
    run(worker, one + REPLACE)
    assert len(read(worker)) == 2


@pytest.mark.parametrize("is_archived", [False, True])
def test_a_gap_counts_until_its_part_is_submitted_anew(world, worker, submit_old, is_archived):
    first = submit_old(job("Parameters = {7, 8};"))
    worker.run(failing=[first + 2])
    if is_archived:
        delete(world, first)
    upgrade(world)
    assert f"without writing /p/{first + 2}/o" in read(worker)
    run(worker, job("Parameters = {8};"))
    assert read(worker) == [f"/p/{first + 1}/o", "/p/8/o"]


def test_a_gap_that_was_filled_before_the_upgrade_is_none(world, worker, submit_old):
    first = submit_old(job("Parameters = {7, 8};"))
    worker.run(failing=[first + 2])
    upgrade(world)
    submit_old(job("Parameters = {8, 9};"))
    worker.run()
    upgrade(world)
    assert len(read(worker)) == 3
    world.command(Reschedule, first)
    assert worker.run() == []


def test_a_removed_result_is_not_remade_beside_the_same_work(world, worker, submit_old):
    first = submit_old(job("Parameters = {7, 8};"))
    worker.run()
    upgrade(world)
    world.wms.catalogue.remove(ANA, listed(world, "/p"))
    run(worker, job("Parameters = {7, 8};"))
    with pytest.raises(Conflict, match="redone its work"):
        world.wms.provenance.remake(ANA, [f"/p/{first + 1}/o"])


def test_remade_and_merged_files_are_known_too(world, worker, submit_old):
    first = submit_old(job(events(4, 2) + MERGE))
    worker.run()
    remade = [remake(worker, name) for name in ("/p/all", f"/p/{first + 1}/o")]
    delete(world, first, *remade)
    upgrade(world)
    assert "both the merged file /p/all and its part" in read(worker)
    run(worker, job(events(4, 4)) + REPLACE)
    assert listed(world, "/p") == ["/p/events-000000000000000/o"]
