"""`data derived` lists what was made from a file, and `redo` brings just that up to date."""

import json
import os
import random
from functools import partial

import pytest

from dirac_wms.core.campaigns.receipts import Receipt
from dirac_wms.core.errors import BadInput, Conflict, JdlError, NotFound, NotPermitted
from dirac_wms.core.identity import Caller, Role
from dirac_wms.db.tables import redo_tables
from dirac_wms.services.control.service import Hold, Release, Reschedule
from dirac_wms.services.redo import worklist
from tests.support.archive import DAY, Commits, Crash, jump, live_ids
from tests.support.catalogue import listed
from tests.support.production import MERGE, Farm, cause, outdated, redo, stage, subjobs
from tests.support.samples import extend
from tests.support.services import ANA, BOB, OPERATOR, select
from tests.support.sharing import sqlite_only

pytestmark = pytest.mark.same_sql

GOOD = "InputDataQuery = Good;"
EVE = Caller(Role.USER, "eve", "others")
FIRST, _, LAST = os.environ.get("DIRAC_WMS_SIMULATION_SEEDS", "1").partition("-")
STEPS = 20 if LAST else 6


def put(world, name, text=None, good=True):
    world.put(f"/raw/{name}", f"{text or name} ".encode(), overwrite=True, metadata={"Good": good})


def mark(world, name, good):
    world.wms.catalogue.set_metadata(ANA, [f"/raw/{name}"], {"Good": good})


def remove(world, *names):
    world.wms.catalogue.remove(ANA, names)


@pytest.fixture
def farm(world):
    for name in "abcd":
        put(world, name)
    return Farm(world)


def stages(farm, each=1, runs=True):
    world = farm.world
    texts = stage("/raw/*", "/sel", each, GOOD), stage("/sel/**", "/sum", 2, MERGE), stage("/sum/o", "/fit")
    ids = [world.submit(text, settle=False) for text in texts]
    farm.run() if runs else farm.settle()
    return ids


def summary(found, *keys):
    return [tuple(job[key] for key in keys) for job in found["Jobs"]]


def receipt(world, parent):
    return json.loads("".join(Receipt(parent, 0, partial(world.wms.receipts.page, ANA, parent)).text()))


@pytest.mark.parametrize("is_archived", [False, True])
def test_a_replaced_file_is_traced_through_the_stages_and_just_those_jobs_are_redone(
    world, farm, is_archived
):
    first, second, fit = stages(farm)
    ids = [subjobs(world, first)[2], *subjobs(world, second)[1:], fit]
    if is_archived:
        jump(world, 8 * DAY)
        farm = Farm(world)
    found = world.wms.redo.derived(ANA, ["/raw/c"])
    files = [["/sel/c/o"], ["/sum/c/o/o"], ["/sum/o"], ["/fit/o"]]
    assert summary(found, "JobID", "Stage", "Files") == list(zip(ids, (1, 2, 2, 3), files, strict=True))
    assert [(s["JobID"], s["Archived"], s["Stale"]) for s in found["Stages"]] == [
        (job, is_archived, 0) for job in (first, second, fit)
    ]
    put(world, "c", "C")
    found = redo(world, "/raw", dry_run=True)
    assert [job["JobID"] for job in found["Jobs"] if job["Stale"] and job["Redone"]] == ids
    assert [job["Changes"] for job in found["Jobs"] if job["Changes"]] == [
        [{"Name": "/raw/c", "Change": "replaced"}]
    ]
    assert (farm.run(), outdated(world)) == ([], [])
    redo(world, "/raw/*")
    assert farm.start() == ids[0]
    assert not any(stage["Redone"] for stage in redo(world, "/raw/*")["Stages"])
    farm.finish(ids[0])
    assert farm.run() == ids[1:]
    assert farm.result("/fit/o") == "a b C d "
    assert not any(job["Stale"] for job in redo(world, "/raw/*")["Jobs"])
    assert farm.run() == []


@pytest.mark.parametrize(("each", "how"), [(1, "deselected"), (2, "removed")])
def test_a_withdrawn_file_leaves_all_stages_and_comes_back(world, farm, each, how):
    first, second, _ = stages(farm, each)
    remove(world, "/raw/c") if how == "removed" else mark(world, "c", False)
    assert redo(world, "/raw/c")["Jobs"][0]["Changes"] == [{"Name": "/raw/c", "Change": how}]
    farm.run()
    assert farm.result("/fit/o") == "a b d "
    assert cause(world, first) == "Outputready: All subjobs succeeded"
    assert listed(world, "/sel") == [f"/sel/{name}/o" for name in ("abd" if each == 1 else "ac")]
    made = receipt(world, second)
    assert (made["Withdrawn"], made["Gaps"]["Subjobs"]) == (["/sel/c/o"] * (each == 1), 0)
    assert not any(job["Stale"] for job in redo(world, "/raw/*")["Jobs"])
    assert farm.run() == []
    put(world, "c")
    redo(world, "/raw/c")
    farm.run()
    assert (farm.result("/fit/o"), receipt(world, second)["Withdrawn"]) == ("a b c d ", [])


@pytest.mark.parametrize("is_running", [False, True])
@sqlite_only
def test_a_file_that_comes_back_reaches_a_subjob_that_is_being_redone_without_it(world, farm, is_running):
    world.submit(stage("/raw/*", "/sel", 4))
    farm.run()
    remove(world, "/raw/d")
    redo(world, "/raw/d")
    job = farm.start() if is_running else farm.settle()
    put(world, "d")
    redo(world, "/raw/d")
    if job:
        farm.end(job)
    farm.run()
    assert farm.result("/sel/a/o") == "a b c d "


def test_a_subjob_with_no_file_left_is_neither_merged_nor_a_gap(world, farm):
    campaign = world.submit(stage("/raw/*", "/sel", 1, MERGE))
    farm.run()
    remove(world, "/raw/a")
    redo(world, "/raw/a")
    assert farm.run() == subjobs(world, campaign)[-1:]
    assert (cause(world, campaign), farm.result("/sel/o")) == ("Outputready: Merged", "b c d ")
    line = receipt(world, campaign)["Subjobs"][0]
    assert (line["Withdrawn"], line["InputData"], line["Checksums"]) == (["/raw/a"], {}, {})
    assert world.files(line["JobID"]) == {}
    traced = world.wms.provenance.trace(ANA, "/sel/o", 0)
    assert {file["Name"] for file in traced["Files"] if "raw" in file["Name"]} == {f"/raw/{n}" for n in "bcd"}
    with pytest.raises(Conflict, match=f"the input of job {line['JobID']} was withdrawn"):
        world.wms.provenance.remake(ANA, ["/sel/a/o"])


@sqlite_only
def test_subjobs_that_had_not_read_the_files_yet_follow_too(world, farm):
    first, *_ = stages(farm, runs=False)
    remove(world, "/raw/a")
    put(world, "b", "B")
    world.settle()
    assert [world.state(job) for job in subjobs(world, first)] == ["Ready", "Failed", "Waiting", "Waiting"]
    mark(world, "c", False)
    assert farm.pilot.take() == subjobs(world, first)[2:3]
    redo(world, "/raw/*", withdraw=True)
    assert not farm.fetch(subjobs(world, first)[2])
    farm.run()
    assert farm.result("/fit/o") == "B d "


@sqlite_only
def test_a_subjob_that_failed_on_a_bad_file_is_redone_on_the_good_one(world, farm):
    first, *_ = stages(farm, runs=False)
    farm.run(failing=subjobs(world, first)[:1])
    put(world, "a", "A")
    redo(world, "/raw/a")
    farm.run()
    assert farm.result("/fit/o") == "A b c d "


@sqlite_only
def test_a_redo_withdraws_only_what_was_gone_when_it_was_asked_for(world, farm):
    first, *_ = stages(farm, runs=False)
    redo(world, "/raw/*")
    remove(world, "/raw/a")
    farm.run()
    assert cause(world, subjobs(world, first)[0]) == "Ready: Waiting for the input file /raw/a"


@sqlite_only
@pytest.mark.parametrize("pattern", ["/raw/*", "/raw"])
def test_a_pattern_withdraws_no_removed_file_unasked(world, farm, pattern):
    stages(farm)
    remove(world, "/raw/a", "/raw/b")
    put(world, "c", "C")
    with pytest.raises(Conflict, match=r"withdraw 1 removed file from the results: /raw/a\. .* --withdraw"):
        redo(world, pattern, "/raw/b")
    assert (farm.run(), outdated(world)) == ([], [])
    redo(world, pattern, withdraw=True)
    farm.run()
    put(world, "d", "D")
    redo(world, pattern)
    farm.run()
    assert farm.result("/fit/o") == "C D "


@sqlite_only
def test_a_pattern_leaves_a_subjob_waiting_for_a_removed_file(world, farm):
    first, *_ = stages(farm, runs=False)
    remove(world, "/raw/a")
    world.settle()
    redo(world, "/raw/*")
    farm.run()
    assert cause(world, subjobs(world, first)[0]) == "Ready: Waiting for the input file /raw/a"


@sqlite_only
def test_a_result_that_was_only_cleared_away_is_not_withdrawn(world, farm):
    _, second, _ = stages(farm)
    remove(world, "/sel/a/o", "/sel/d/o")
    put(world, "c", "C")
    with pytest.raises(
        Conflict, match=f"job {subjobs(world, second)[1]} .* also read /sel/d/o, which has been"
    ):
        redo(world, "/raw/*")
    assert (farm.run(), outdated(world)) == ([], [])
    put(world, "c")
    put(world, "a", "A")
    redo(world, "/raw/*")
    farm.run()
    assert farm.result("/sum/a/o/o") == "A b "


@pytest.mark.parametrize(
    "text", [stage("/raw/a", "/p"), stage("/raw/b", "/p", more='InputSandbox = "LFN:/raw/a";')]
)
@sqlite_only
def test_a_job_that_names_a_removed_file_is_left_and_the_reason_is_given(world, farm, text):
    job = world.submit(text)
    farm.run()
    remove(world, "/raw/a")
    refusal = "its JDL names /raw/a, so it can't be redone without that file"
    assert summary(redo(world, "/raw/a"), "JobID", "Redone", "Refusal") == [(job, False, refusal)]
    assert (farm.run(), world.state(job)) == ([], "Outputready")


@sqlite_only
def test_a_plain_job_goes_without_a_match_but_not_without_all(world, farm):
    job = world.submit(stage("/raw/[ab]", "/p"))
    farm.run()
    for name in "ab":
        remove(world, f"/raw/{name}")
        redo(world, "/raw/*", withdraw=True)
        farm.run()
        assert farm.result("/p/o") == "b "
    assert cause(world, job) == "Failed: All of its input was withdrawn, such as /raw/a"


@sqlite_only
def test_input_that_has_been_split_anew_is_not_taken_for_withdrawn(world, farm):
    for each in (1, 2):
        world.submit(stage("/raw/*", "/sel", each, "ReplaceOutput = true;"))
        world.submit(stage("/sel/**", "/sum", 1)) if each == 1 else None
        farm.run()
    ((refusal,),) = summary(redo(world, "/sel/b/o"), "Refusal")
    assert refusal.startswith("/sel/b/o has made way for other files")
    assert farm.run() == []


@sqlite_only
def test_a_job_that_has_replaced_its_own_input_is_not_run_on_its_result(world, farm):
    world.submit(stage("/raw/a", "/p"))
    farm.run()
    job = world.submit(stage("/p/o", "/p", more="ReplaceOutput = true;"))
    assert farm.start() == job
    farm.text[job] += b"calibrated "
    farm.finish(job)
    with pytest.raises(Conflict, match=f"job {job} can't be redone: .* made from its own result"):
        redo(world, "/p/o")


@sqlite_only
def test_others_jobs_are_listed_and_left_and_strangers_learn_nothing(world, farm):
    mine = world.submit(stage("/raw/a", "/sel"))
    his = world.submit(stage("/sel/o", "/bob"), caller=BOB)
    hidden = world.submit(stage("/raw/a", "/private"), caller=Caller(Role.USER, "ana", "others"))
    farm.run()
    put(world, "a", "A")
    assert summary(world.wms.redo.derived(BOB, ["/raw/a"]), "JobID", "Status", "Stale") == [
        (mine, None, True),
        (his, "Outputready", True),
    ]
    assert summary(redo(world, "/raw/a"), "JobID", "Redone", "Refusal") == [
        (mine, True, ""),
        (hidden, False, "it is of the group others"),
        (his, False, "it belongs to bob"),
    ]
    assert farm.run() == [mine]
    redo(world, "/raw/a", caller=BOB)
    assert (farm.run(), farm.result("/bob/o")) == ([his], "A ")
    redo(world, "/raw/a", caller=OPERATOR)
    assert farm.run() == [hidden]
    with pytest.raises(NotPermitted):
        redo(world, "/raw/a", caller=EVE)
    remove(world, "/sel/o")
    for name in ("/raw/*", "/sel/o", "/sel/*"):
        with pytest.raises(NotFound):
            world.wms.redo.derived(EVE, [name])


@sqlite_only
def test_bad_names_and_an_empty_query_are_refused(world, farm):
    for names, error in (([], BadInput), (["raw"], BadInput), (["/raw/a", "/rwa"], NotFound)):
        with pytest.raises(error):
            redo(world, *names)
    with pytest.raises(JdlError, match=r"InputDataQuery.*it is empty"):
        world.submit(stage("/raw/*", "/sel", more='InputDataQuery = "";'))


@sqlite_only
def test_all_the_parts_of_an_extended_sample_are_redone(world, farm):
    events = "Splittable = true; NbEvents = 2; EventsPerJob = 1;"
    first = world.submit(stage("/raw/a", "/sim", more=events + MERGE))
    farm.run()
    extend(world, first, 1)
    world.submit(stage("/sim/o", "/fit"))
    farm.run()
    put(world, "a", "A")
    found = redo(world, "/raw/a")
    assert sorted(farm.run()) == sorted(job["JobID"] for job in found["Jobs"] if job["Redone"])
    assert (farm.result("/fit/o"), outdated(world), world.rows(redo_tables.outdated_jobs)) == (
        "A A A ",
        [],
        [],
    )


def test_a_redo_leaves_nothing_behind_once_its_jobs_are_archived(world, farm):
    world.submit(stage("/raw/a", "/p"))
    farm.run()
    put(world, "a", "A")
    redo(world, "/raw/a")
    farm.run()
    assert world.rows(redo_tables.redone_files)
    for _ in range(2):
        jump(world, 8 * DAY)
    assert (live_ids(world), world.rows(redo_tables.redone_files)) == ([], [])


@pytest.mark.parametrize("before", ["", "InputDataQuery = Good || !Good;"])
@sqlite_only
def test_a_narrower_query_can_t_leave_old_results_beside_new_ones(world, farm, before):
    mark(world, "b", False)
    world.submit(stage("/raw/*", "/sel", 1, before))
    farm.run()
    with pytest.raises(Conflict, match="/sel/b/o is made from /raw/b, which InputDataQuery no longer takes"):
        world.submit(stage("/raw/*", "/sel", 1, GOOD + "ReplaceOutput = true;"))


@pytest.mark.parametrize("each", [0, 4])
@sqlite_only
def test_a_reschedule_reads_no_replacement_that_the_query_doesn_t_take(world, farm, each):
    job = world.submit(stage("/raw/*", "/sel", each, GOOD + MERGE * bool(each)))
    put(world, "a", "bad", good=False)
    put(world, "b", "B")
    farm.run()
    world.command(Reschedule, job)
    assert farm.run() == []
    assert "/raw/a was replaced by one that InputDataQuery doesn't take" in cause(world, job)
    redo(world, "/raw/a")
    farm.run()
    assert farm.result("/sel/o") == "B c d "


@pytest.mark.parametrize("seed", range(int(FIRST), int(LAST or FIRST) + 1))
@sqlite_only
def test_whatever_changes_while_the_stages_run_the_end_is_that_of_the_data_as_it_is(world, farm, seed):
    chance, data = random.Random(seed), {name: name for name in "abcd"}
    first, *_ = stages(farm, chance.choice([1, 2]))
    running, commits = None, Commits(world, None)

    def crash():
        if chance.random() < 0.1:
            raise Crash

    def truth():
        return "".join(f"{text} " for text in data.values() if text)

    for step in range(STEPS):
        name = chance.choice("bcd")
        how = chance.choice(["replace", "remove", "deselect"]) if data[name] else "replace"
        data[name] = f"{name}{step}" if how == "replace" else ""
        put(world, name, data[name], good=how == "replace") if how != "remove" else remove(
            world, f"/raw/{name}"
        )
        if chance.random() < 0.2:
            world.command(Hold, first)
        commits.hook = crash
        try:
            redo(world, chance.choice(["/raw/*", f"/raw/{name}"]), withdraw=True)
        except Crash:
            world.now += worklist.PATIENCE_SECONDS
        commits.hook = None
        farm.settle()
        world.command(Release, first)
        if running:
            farm.end(running[0], stored=running[1])
            running = None
        farm.run(chance.randrange(6))
        if chance.random() < 0.5 and (job := farm.start()):
            running = job, farm.store(job)
        if "/fit/o" not in outdated(world):
            assert farm.result("/fit/o") == truth()
    if running:
        farm.end(running[0], stored=running[1])
    farm.run()
    assert (farm.result("/fit/o"), outdated(world)) == (truth(), [])


def open_stages(world, each=1, writes="o"):
    more = "OpenEnded = true;"
    texts = stage("/raw/*", "/sel", each, GOOD + more, writes), stage("/sel/**", "/sum", 1, MERGE + more)
    return [world.submit(text) for text in texts]


def close(farm, ids):
    farm.world.wms.close_campaigns(select(*ids, caller=ANA), False)
    farm.run()


@pytest.mark.parametrize(
    ("each", "done", "writes"), [(1, 0, "o"), (2, 0, "o"), (1, 4, "o"), (1, None, "o"), (1, None, "*.part")]
)
def test_a_withdrawn_file_comes_back_to_open_stages_whether_or_not_they_read_it(
    world, farm, each, done, writes
):
    """With four jobs done, only the first stage has."""
    ids = open_stages(world, each, writes)
    farm.run(done)
    for is_good in (False, True):
        mark(world, "b", is_good)
        redo(world, "/raw/b")
        farm.run()
    close(farm, ids)
    assert farm.result("/sum/o") == "a b c d "
    assert world.wms.provenance.trace(ANA, "/sum/o")


@sqlite_only
def test_open_stages_end_well_after_a_glob_has_written_other_names(world, farm):
    ids = open_stages(world, writes="*.part")
    farm.run()
    put(world, "b", "x y")
    redo(world, "/raw/b")
    farm.run()
    close(farm, ids)
    assert farm.result("/sum/o") == "a x y c d "


@sqlite_only
def test_an_open_stage_does_not_end_well_without_a_file_that_has_come_back(world, farm):
    ids = open_stages(world)
    farm.run()
    mark(world, "b", False)
    redo(world, "/raw/b")
    farm.run()
    mark(world, "b", True)
    close(farm, ids)
    assert cause(world, ids[0]).startswith("Failed: It would lack /raw/b")
    redo(world, "/raw/b")
    farm.run()
    assert farm.result("/sum/o") == "a b c d "
