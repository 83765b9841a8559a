"""Adding events to a sample, on the real services."""

import pytest

from dirac_wms.core.errors import BadInput, Conflict, NotPermitted
from dirac_wms.jdl import parse
from dirac_wms.services.control.service import Kill, Modify, Reschedule
from dirac_wms.services.redo.mending import Wish
from dirac_wms.services.staging import stage_in
from tests.support.archive import DAY, delete, fetch, jump, live_ids
from tests.support.catalogue import content, listed
from tests.support.samples import SPLIT, Simulator, assert_partition, extend, shares
from tests.support.services import ANA, BOB, OPERATOR
from tests.support.sharing import sqlite_only

SIX = f"{SPLIT} FirstEvent = 100; NbEvents = 6; EventsPerJob = 2;"
DATA = 'OutputData = "o_%n"; OutputPath = "/p"; MergeOutputData = "LFN:/p/all"; MergeExecutable = "/bin/add";'


@pytest.fixture
def sim(world):
    return Simulator(world)


def done(sim, jdl=SIX):
    parent = sim.world.submit(jdl)
    sim.run()
    return parent


def last_merge(sim):
    return sim.given[max(sim.given)]


@sqlite_only
@pytest.mark.parametrize(
    "merging",
    ["", "MergeFanIn = 2;", 'MergeExecutable = "/bin/mean"; MergeArguments = "%(FirstEvent)s %(NbEvents)s";'],
)
def test_the_merge_of_an_extension_equals_one_campaign_of_all_the_events(world, sim, merging, monkeypatch):
    monkeypatch.setattr(stage_in, "_JOBS_A_PAGE", 2)
    whole = done(sim, SIX.replace("= 6", "= 21") + merging)
    told = last_merge(sim)
    first = done(sim, SIX + merging)
    # The last is asked of the first part, while the second has yet to run.
    second, third = extend(world, first, 10), extend(world, first, 5)
    sim.run()
    assert sim.merged(third) == sim.merged(whole)
    assert (sim.merged(first), sim.merged(second)) == (sim.merged(whole)[:3], sim.merged(whole)[:8])
    assert all(last_merge(sim)[key] == told[key] for key in ("arguments", "environment", "merge"))

    pages = [world.wms.receipts.page(ANA, third)]
    while pages[-1]["next"]:
        pages.append(world.wms.receipts.page(ANA, third, pages[-1]["next"]))
    lines = [(line["FirstEvent"], line["Events"], line["Index"]) for page in pages for line in page["items"]]
    assert lines == [(share.first, share.events, share.index) for share in sim.merged(whole)]
    parts = [tuple(part.values()) for part in pages[0]["parts"]]
    assert parts == [(first, 100, 6), (second, 106, 10), (third, 116, 5)]


@sqlite_only
@pytest.mark.parametrize("is_running", [False, True])
@pytest.mark.parametrize("more", ["", "ReplaceOutput = true;"])
def test_the_merged_file_is_replaced_by_the_whole_one_and_no_name_clashes(world, sim, is_running, more):
    first = world.submit(SIX + DATA + more)
    if not is_running:
        sim.run()
    second = extend(world, first, 4)
    reader = world.submit('Executable = "/bin/sim"; Arguments = "0 0 0 0"; InputData = "/p/all";')
    sim.run(until=lambda: world.state(second) == "Outputready")
    assert reader not in sim.given
    assert listed(world) == ["/p/all", *(f"/p/o_{n}" for n in range(5))]
    assert_partition(shares(content(world, "/p/all")), 100, 10)
    assert (f"left to job {second}" in world.status(first)["MinorStatus"]) == is_running

    doubled = world.submit('Executable = "/bin/sim"; InputData = "/p/*[l0]";')
    assert "would count twice" in world.status(doubled)["MinorStatus"]
    only_new = f"{SPLIT} FirstEvent = 106; NbEvents = 4; EventsPerJob = 2; ReplaceOutput = true; {DATA}"
    with pytest.raises(Conflict, match="covers none or only a part"):
        world.submit(only_new.replace("o_%n", "n_%n"))


@sqlite_only
def test_all_parts_write_to_the_first_ones_folder(world, sim):
    first = done(
        sim, f'{SIX} OutputData = "o"; MergeOutputData = "all_%(NbEvents)s"; MergeExecutable = "/bin/add";'
    )
    extend(world, first, 1)
    sim.run()
    names = ["all_7", *(f"events-{event:015}/o" for event in (100, 102, 104, 106))]
    assert listed(world) == [f"/users/user/ana/{first}/{name}" for name in names]


@sqlite_only
def test_measured_parts_are_extended_even_while_they_are_measured(world, sim):
    first = world.submit(f"{SPLIT} NbEvents = 400; MergeFanIn = 4; {DATA} MergeAssociative = true;")
    second = extend(world, first, 900)
    sim.run()
    third = extend(world, second, 2)
    sim.run()
    assert_partition(sim.merged(third), 0, 1302)
    assert shares(content(world, "/p/all")) == sim.merged(third)


def test_two_at_once_get_different_events_and_a_repeat_the_same_job(world, sim, monkeypatch):
    first, made, register = done(sim), [], world.wms.receiver.extend

    def overtaken(sequel):
        monkeypatch.undo()
        made.append(extend(world, first, 3, request_id="a"))
        return register(sequel)

    monkeypatch.setattr(world.wms.receiver, "extend", overtaken)
    last = extend(world, first, 4, request_id="b")
    assert [extend(world, first, 3, request_id="a"), extend(world, first, 4, request_id="b")] == [*made, last]
    with pytest.raises(Conflict, match="request id 'b' was used"):
        extend(world, first, 5, request_id="b")
    sim.run()
    assert_partition(sim.merged(last), 100, 13)


@sqlite_only
def test_seeds_stay_distinct_when_they_start_again(world, sim):
    each = 899_999_963
    first = done(sim, f"{SPLIT} NbEvents = {each}; EventsPerJob = {each};")
    extend(world, first, 2 * each)
    last = extend(world, first, each)
    world.restart()
    sim.run()
    assert_partition(sim.merged(last), 0, 4 * each)
    by_hand = parse(f"{SPLIT} FirstEvent = {each}; NbEvents = 1; EventsPerJob = 1;")
    assert "seeds start again" in by_hand.warnings[0]
    with pytest.raises(Conflict, match="still being measured"):
        extend(world, world.submit(f"{SPLIT} NbEvents = {each};"), 1)


def test_filling_a_gap_in_an_earlier_part_redoes_the_whole_merge(world, sim):
    sim.fails = lambda share: share.first == 100
    first = done(sim, f"{SIX} {DATA} MinSuccessFraction = 0.6;")
    second = extend(world, first, 4)
    sim.run()
    assert world.status(second)["MinorStatus"] == "Merged without 1 subjob of earlier parts"
    told = last_merge(sim)["environment"]
    assert (told["DIRAC_WMS_FIRST_EVENT"], told["DIRAC_WMS_EVENTS"]) == ("102", "8")
    sim.fails = lambda share: False
    world.command(Reschedule, first)
    assert world.state(second) == "Running"
    sim.run(until=lambda: world.state(first) == "Outputready")
    assert_partition(shares(content(world, "/p/all")), 102, 8)
    sim.run()
    assert_partition(shares(content(world, "/p/all")), 100, 10)
    assert world.status(second)["MinorStatus"] == "Merged"


@sqlite_only
@pytest.mark.parametrize("jdl", [SIX, f"{SPLIT} FirstEvent = 100; NbEvents = 6;"])
def test_an_earlier_part_that_fails_fails_the_merge_until_it_is_rescheduled(world, sim, jdl):
    first = world.submit(jdl)
    second = extend(world, first, 4)
    sim.fails = lambda share: share.first < 103
    sim.run()
    assert world.state(second) == "Failed" and f"job {first}" in world.status(second)["MinorStatus"]
    with pytest.raises(Conflict, match=f"job {first} has failed"):
        extend(world, first, 1)
    sim.fails = lambda share: False
    world.command(Reschedule, first)
    sim.run()
    assert_partition(sim.merged(second), 100, 10)


@sqlite_only
@pytest.mark.parametrize("named", [0, 1])
def test_a_mend_of_all_gives_every_part_the_new_program_and_so_does_the_next_extension(world, sim, named):
    first = done(sim, SIX + DATA)
    parts = first, extend(world, first, 4)
    sim.run()
    mended = (SIX + DATA).replace("%(Index)s", "7%(Index)s")
    assert world.wms.mender.mend(ANA, parts[named], Wish(mended, True, {}, "r"))["Done"]
    sim.run(until=lambda: world.state(parts[1]) == "Outputready")
    assert [share.index for share in shares(content(world, "/p/all"))] == [70, 71, 72, 73, 74]
    third = extend(world, first, 2)
    sim.run()
    assert [share.index for share in sim.merged(third)] == [70, 71, 72, 73, 74, 75]


@sqlite_only
def test_a_mend_carries_failed_probes_on_and_reaches_the_parts_that_have_succeeded(world, sim):
    text = f"{SPLIT} NbEvents = 3;"
    first = done(sim, text)
    sim.fails = lambda share: share.index < 70
    second = extend(world, first, 50)
    sim.run()
    assert world.state(second) == "Failed"
    world.wms.mender.mend(ANA, first, Wish(text.replace("%(Index)s", "7%(Index)s"), False, {}))
    sim.run()
    assert_partition(sim.merged(second), 0, 53)
    assert [share.index for share in sim.merged(second)[2:4]] == [2, 73]


@sqlite_only
def test_a_redo_of_an_archived_earlier_part_outdates_the_whole_file_until_it_is_merged_again(world, sim):
    first = done(sim, SIX + DATA)
    second = extend(world, first, 4)
    sim.run()
    delete(world, second)
    assert not world.wms.redo.jobs(ANA, [first + 2], "Redone")
    (record,) = world.wms.catalogue.records(ANA, "/p/all", "")["items"]
    assert world.state(second) == "Running" and "OutdatedBy" in record
    sim.run()
    (record,) = world.wms.catalogue.records(ANA, "/p/all", "")["items"]
    assert "OutdatedBy" not in record and world.status(record["JobID"])["Attempts"] == 2
    assert_partition(shares(content(world, "/p/all")), 100, 10)


@sqlite_only
def test_an_earlier_subjob_whose_file_goes_meanwhile_runs_again(world, sim):
    first = done(sim, SIX + DATA)
    second = extend(world, first, 2)
    world.wms.catalogue.remove(ANA, ["/p/o_1"])
    with pytest.raises(Conflict, match=f"/p/o_1, which its subjob {first + 2} made, is gone"):
        extend(world, first, 2)
    sim.run()
    assert_partition(shares(content(world, "/p/all")), 100, 8)
    assert world.state(first) == world.state(second) == "Outputready"


@sqlite_only
def test_a_killed_extension_gives_its_events_to_the_next(world, sim):
    first = done(sim, SIX + DATA)
    mistake = extend(world, first, 400)
    world.command(Kill, mistake)
    world.settle()
    with pytest.raises(Conflict, match=f"job {mistake} was killed"):
        extend(world, mistake, 1)
    accepted = world.wms.extender.extend(ANA, first, 4)
    assert any(f"job {mistake} was killed" in warning for warning in accepted["warnings"])
    sim.run()
    assert_partition(shares(content(world, "/p/all")), 100, 10)
    with pytest.raises(Conflict, match="has left its sample"):
        extend(world, mistake, 1)


def test_a_sample_is_archived_as_one_and_comes_back_as_one(world, sim):
    first = done(sim, SIX + DATA)
    second = extend(world, first, 2)
    assert "same sample" in delete(world, first)["postponed"][0]["Reason"]
    sim.run()
    assert first in live_ids(world)
    delete(world, second)
    assert not live_ids(world)
    assert world.wms.receipts.page(ANA, second)["items"][0]["JobID"] == first + 1
    assert f"extends job {first}" in world.command(Reschedule, second)["refused"][0]["Reason"]
    third = extend(world, first, 3)
    sim.run()
    assert_partition(sim.merged(third), 100, 11)
    assert shares(content(world, "/p/all")) == sim.merged(third)


@sqlite_only
@pytest.mark.parametrize("loss", ["purged", "expired", "input"])
def test_what_could_not_be_merged_is_refused_before_any_computing(world, sim, loss):
    world.put("/in/card")
    first = done(sim, f'{SIX} InputData = "/in/*";')
    if loss == "input":
        world.put("/in/card", b"other", overwrite=True)
    else:
        fetch(world, first)
        delete(world, first, sandboxes=loss == "purged")
        jump(world, 400 * DAY)
    with pytest.raises(
        Conflict, match=r"/in/card has been replaced" if loss == "input" else "no longer kept"
    ):
        extend(world, first, 2)
    assert not sim.start()


@sqlite_only
def test_it_takes_the_samples_files_and_changes(world, sim):
    world.put("/in/a")
    first = world.submit(f'{SIX} InputData = "/in/*";')
    world.command(Modify, first, changes={"Memory": "700"})
    sim.run()
    world.put("/in/b")
    second = extend(world, first, 2, OPERATOR)
    (job,) = sim.start()
    assert (job["owner"], job["memory_mb"], job["job"]) == ("ana", 700, second + 1)
    assert [item["name"] for item in sim.pilot.inputs(job["job"])] == ["/in/a"]


@sqlite_only
def test_what_is_no_sample_of_ones_own_is_refused_by_name(world):
    first = world.submit(SIX)
    with pytest.raises(NotPermitted):
        extend(world, first, 1, BOB)
    for job, events, cause in [
        (first, 0, "by 1 to"),
        (first, 10**12, "makes 500000000000 subjobs"),
        (first + 1, 1, f"name its parent {first}"),
        (world.submit(f"{SIX} Parameters = 2;"), 1, "only a split by events"),
        (world.submit(), 1, "only a split by events"),
        (world.submit('Executable = "x"; Parameters = 2;'), 1, "only a split by events"),
    ]:
        with pytest.raises(BadInput, match=cause):
            extend(world, job, events)
