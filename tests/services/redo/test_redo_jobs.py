"""A job is redone in place with all that was made from it, and old and new results never mix."""

import itertools

import pytest

from dirac_wms.core.errors import Conflict, StaleAttempt
from dirac_wms.db.tables import redo_tables
from dirac_wms.services.control.service import Hold, Kill, Release, Reschedule
from dirac_wms.services.redo import readers, walk, worklist
from tests.support.archive import Commits, Crash, delete, live_ids
from tests.support.catalogue import listed
from tests.support.production import MERGE, Farm, cause, outdated, redo, stage, subjobs
from tests.support.services import ANA, BOB, OPERATOR, TRUE
from tests.support.sharing import sqlite_only

pytestmark = pytest.mark.same_sql


@pytest.fixture
def farm(world):
    for name in "abcd":
        world.put(f"/raw/{name}", f"{name} ".encode())
    return Farm(world)


def three_stages(farm):
    """Selections of one file, sums of two with a merge, and a fit of the merged file."""
    world = farm.world
    first = world.submit(stage("/raw/*", "/sel", 1), settle=False)
    second = world.submit(stage("/sel/**", "/sum", 2, MERGE), settle=False)
    fit = world.submit(stage("/sum/o", "/fit"), settle=False)
    farm.run()
    assert farm.result("/fit/o") == "a b c d "
    return subjobs(world, first), subjobs(world, second), fit


def send_back(world, *ids, caller=ANA):
    return world.wms.redo.jobs(caller, ids, "Redone by a test")


@sqlite_only
def test_just_what_was_made_from_a_job_is_redone_and_outdated_until_then(world, farm):
    sel, sums, fit = three_stages(farm)
    world.put("/raw/c", b"C ", overwrite=True)
    send_back(world, sel[2])
    assert outdated(world) == ["/fit/o", "/sel/c/o", "/sum/c/o/o", "/sum/o"]
    with pytest.raises(Conflict, match="/fit/o is an old result"):
        world.wms.catalogue.require_current(ANA, "/fit/o")
    late = world.submit(stage("/fit/o", "/late"))
    assert farm.run() == [sel[2], sums[1], sums[2], fit, late]
    assert farm.result("/late/o") == "a b C d "
    assert not outdated(world)
    assert not any(map(world.rows, (redo_tables.redos, redo_tables.redo_jobs, redo_tables.outdated_jobs)))


@sqlite_only
def test_a_whole_campaign_is_redone_and_a_later_job_waits_for_all_of_its_inputs(world, farm):
    sel, sums, _ = three_stages(farm)
    for name in "abcd":
        world.put(f"/raw/{name}", f"{name.upper()} ".encode(), overwrite=True)
    send_back(world, world.status(sel[0])["ParentID"])
    world.command(Hold, sel[1])
    assert farm.run() == [sel[0], sel[2], sel[3], sums[1]]
    assert cause(world, sums[0]).startswith("Ready: Waiting for job")
    world.command(Release, sel[1])
    farm.run()
    assert farm.result("/fit/o") == "A B C D "


@sqlite_only
def test_a_later_job_that_runs_on_an_old_result_can_t_publish(world, farm):
    first = world.submit(stage("/raw/a", "/sel"))
    second = world.submit(stage("/sel/o", "/sum"))
    farm.run(1)
    assert farm.start() == second
    stored = farm.store(second)
    world.put("/raw/a", b"A ", overwrite=True)
    send_back(world, first)
    farm.pilot.end(second, stored=stored)
    assert listed(world, "/sum") == []
    assert farm.run() == [first, second]
    assert farm.result("/sum/o") == "A "


@sqlite_only
def test_a_job_that_a_pilot_has_taken_gets_no_old_result_and_spends_no_retry(world, farm):
    first = world.submit(stage("/raw/a", "/sel"))
    second = world.submit(stage("/sel/o", "/sum", more="ShallowRetryCount = 0;"))
    farm.run(1)
    assert farm.pilot.take() == [second]
    world.put("/raw/a", b"A ", overwrite=True)
    send_back(world, first)
    with pytest.raises(StaleAttempt):
        farm.pilot.inputs(second)
    farm.pilot.end(second, "lost")
    assert farm.run() == [first, second]
    assert farm.result("/sum/o") == "A "


@pytest.mark.parametrize("is_earlier", [False, True])
@sqlite_only
def test_subjobs_that_have_yet_to_read_a_redone_file_wait_and_are_not_failed_by_their_pin(
    world, farm, is_earlier
):
    texts = [stage("/raw/a", "/cal"), stage("/cal/o", "/run", more="Parameters = 3;")]
    ids = [world.submit(text) for text in texts[:: -1 if is_earlier else 1]]
    farm.run(2)
    world.put("/raw/a", b"A ", overwrite=True)
    send_back(world, ids[is_earlier])
    assert len(farm.run()) == 4
    assert [farm.result(name) for name in listed(world, "/run")] == ["A "] * 3


@sqlite_only
def test_a_failed_redo_is_a_gap_until_it_is_rescheduled(world, farm):
    sel, sums, fit = three_stages(farm)
    world.put("/raw/a", b"A ", overwrite=True)
    send_back(world, sel[0])
    assert farm.run(failing=[sel[0]]) == [sel[0]]
    assert f"is incomplete: job {sel[0]} failed" in cause(world, sums[0])
    assert cause(world, fit).startswith("Failed: Its input /sum/o is incomplete")
    whole = world.submit(stage("/sel/**", "/whole"))
    partial = world.submit(stage("/sel/**", "/partial", more="AllowPartialInput = true;"))
    assert farm.run() == [partial]
    assert (world.state(whole), farm.result("/partial/o")) == ("Failed", "b c d ")
    world.command(Reschedule, sel[0])
    farm.run()
    assert farm.result("/fit/o") == farm.result("/whole/o") == "A b c d "


def test_the_old_result_of_a_failed_redo_stands_only_if_its_owner_says_so(world, farm):
    sel, sums, _ = three_stages(farm)
    send_back(world, sel[0])
    farm.run(failing=[sel[0]])
    world.wms.catalogue.remove_gaps(ANA, "/sel/")
    world.command(Reschedule, sums[0])
    farm.run()
    assert not outdated(world)


@pytest.mark.parametrize("split", ["", "Splittable = true; NbEvents = 2; EventsPerJob = 1;"])
@sqlite_only
def test_later_nodes_of_a_dag_are_redone(world, farm, split):
    nodes = "; ".join(f"{name} = [Description = [{TRUE} {split * (name in 'xy')}]]" for name in "xyzw")
    dag = world.submit(f'[Type = "DAG"; Nodes = [{nodes}]; Dependencies = {{{{x, y}}, {{y, z}}}};]')
    ran = farm.run()
    send_back(world, dag + 1)
    names = [world.status(job)["JobName"] for job in farm.run()]
    assert [name[0] for name in names] == list("xxyyyz" if split else "xyz")
    assert len(ran) == (8 if split else 4)
    assert world.state(dag) == "Outputready"


def globbed(farm, each):
    world = farm.world
    first = world.submit(stage("/raw/*", "/sel", 1, writes="*.part"))
    second = world.submit(stage("/sel/**", "/sum", each, MERGE * bool(each)))
    farm.run()
    return subjobs(world, first), second


@pytest.mark.parametrize("each", [0, 1])
@sqlite_only
def test_a_name_that_a_redone_glob_no_longer_writes_goes_from_later_stages(world, farm, each):
    sel, second = globbed(farm, each)
    world.put("/raw/b", b"", overwrite=True)
    send_back(world, sel[1])
    farm.run()
    assert (world.state(second), farm.result("/sum/o")) == ("Outputready", "a c d ")
    assert "/sel/b/b.part" not in listed(world)


@pytest.mark.parametrize(("before", "each"), [(b"b ", 0), (b"b ", 2), (b"", 2)])
def test_a_new_name_reaches_a_later_pattern_or_fails_a_split_by_name(world, farm, before, each):
    world.put("/raw/b", before, overwrite=True)
    sel, second = globbed(farm, each)
    world.put("/raw/b", b"b x ", overwrite=True)
    for _ in range(2):
        send_back(world, sel[1])
        farm.run()
        if each:
            assert cause(world, second).startswith("Failed")
            assert f"The redone job {sel[1]} now writes /sel/b/" in cause(world, second)
            assert "/sum/o" in outdated(world)
        else:
            assert farm.result("/sum/o") == "a b x c d "


@sqlite_only
def test_a_first_result_reaches_a_later_job_whichever_siblings_it_read(world, farm, monkeypatch):
    monkeypatch.setattr(readers, "_WRITERS_A_PAGE", 1)
    world.put("/raw/c", b"", overwrite=True)
    first = world.submit(stage("/raw/*", "/sel", 1, writes="*.part"))
    world.submit(stage("/sel/[cd]/*", "/sum"))
    farm.run()
    world.put("/raw/c", b"C ", overwrite=True)
    send_back(world, subjobs(world, first)[2])
    farm.run()
    assert farm.result("/sum/o") == "C d "


@sqlite_only
def test_a_job_that_names_a_file_which_is_no_longer_written_fails_by_name(world, farm):
    sel, _ = globbed(farm, 0)
    reader = world.submit(stage("/sel/b/b.part", "/named"))
    farm.run()
    world.put("/raw/b", b"x ", overwrite=True)
    send_back(world, sel[1])
    farm.run()
    assert cause(world, reader).startswith("Failed: Its input /sel/b/b.part was withdrawn")


@sqlite_only
def test_siblings_never_keep_another_version_of_a_file_that_a_redone_subjob_reads(world, farm):
    campaign = world.submit(stage("/raw/a", "/run", more="Parameters = 3;"))
    farm.run()
    world.put("/raw/a", b"A ", overwrite=True)
    send_back(world, campaign + 1)
    farm.run()
    assert [farm.result(name) for name in listed(world, "/run")] == ["A "] * 3


@pytest.mark.parametrize(("caller", "results"), [(ANA, ["a "]), (OPERATOR, ["A ", "A "])])
@sqlite_only
def test_another_users_campaign_is_redone_only_for_an_operator_and_never_mixes(world, farm, caller, results):
    first = world.submit(stage("/raw/a", "/cal"))
    world.submit(stage("/cal/o", "/run", more="Parameters = 2;"), caller=BOB)
    farm.run(2)
    world.put("/raw/a", b"A ", overwrite=True)
    send_back(world, first, caller=caller)
    farm.run()
    assert [farm.result(name) for name in listed(world, "/run")] == results


@sqlite_only
def test_a_campaign_that_a_later_submission_has_replaced_is_not_redone(world, farm):
    first = world.submit(stage("/raw/*", "/sel", 1))
    for each in (2, 4):
        newest = world.submit(stage("/sel/**", "/sum", each, "ReplaceOutput = true;"))
        farm.run()
    send_back(world, subjobs(world, first)[2])
    assert farm.run()[1:] == subjobs(world, newest)


@sqlite_only
def test_a_killed_job_stays_killed(world, farm):
    first = world.submit(stage("/raw/a", "/sel"))
    second = world.submit(stage("/sel/o", "/sum"))
    farm.run(1)
    farm.start()
    world.command(Kill, second)
    farm.pilot.end(second, "stopped")
    send_back(world, first)
    assert farm.run() == [first]


@sqlite_only
def test_an_archived_stage_that_can_t_run_again_leaves_a_gap(world, farm):
    first = world.submit(stage("/raw/a", "/sel"))
    second = world.submit(stage("/sel/o", "/sum", more=MERGE + "Parameters = {mu, tau};"))
    third = world.submit(stage("/sum/o", "/fit"))
    farm.run()
    delete(world, second, sandboxes=True)
    assert second not in live_ids(world)
    world.put("/raw/a", b"A ", overwrite=True)
    with pytest.raises(Conflict, match=f"job {third} can't be redone, since job {second} is archived"):
        redo(world, "/raw/a")
    assert not outdated(world)
    assert "no longer kept" in send_back(world, first)[second]
    assert farm.run() == [first]
    assert (world.state(third), outdated(world)) == (
        "Failed",
        ["/fit/o", "/sum/mu/o", "/sum/o", "/sum/tau/o"],
    )


@sqlite_only
def test_nothing_new_appears_before_the_walk_is_over_whichever_commit_a_crash_follows(
    world, farm, monkeypatch
):
    monkeypatch.setattr(walk, "JOBS_A_STEP", 1)
    sel, _, _ = three_stages(farm)
    for name in "ac":
        world.put(f"/raw/{name}", f"{name.upper()} ".encode(), overwrite=True)
    redo_id = world.wms.db.change(lambda ledger: worklist.request(ledger, ANA, sel[::2], "Redone", (), True))
    commits, allowed = Commits(world, None), 1

    def crash():
        if next(count) == allowed:
            raise Crash

    def rows():
        return [world.rows(table) for table in (redo_tables.redos, redo_tables.redo_jobs)]

    while rows()[0]:
        count, commits.hook, before = itertools.count(1), crash, rows()
        with pytest.raises(Crash):
            world.wms.redo.finish(redo_id)
        commits.hook, allowed = None, 1 if rows() != before else allowed + 1
        if rows()[0] and not rows()[0][0].is_walked and allowed == 1:
            world.command(Hold, *sel)
            world.command(Release, *sel)
            assert farm.run() == []
    farm.run()
    assert farm.result("/fit/o") == "A b C d "


@sqlite_only
def test_filling_a_gap_never_gives_a_later_campaign_two_versions_of_the_merged_file(world, farm):
    first = world.submit(stage("/raw/*", "/sel", 1, MERGE + "MinSuccessFraction = 0.5;"))
    gap = subjobs(world, first)[0]
    farm.run(failing=[gap])
    later = world.submit(stage("/sel/o", "/run", more="Parameters = 2;"))
    farm.run(1)
    world.command(Hold, later)
    world.command(Reschedule, gap)
    farm.run()
    world.command(Release, later)
    farm.run()
    assert [farm.result(name) for name in listed(world, "/run")] == ["b c d "]
    assert "/sel/o was replaced after the input was settled" in cause(world, later)
