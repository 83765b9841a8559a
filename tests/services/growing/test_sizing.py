"""A split by events with no size, on the real services."""

import contextlib

import msgspec
import pytest

from dirac_wms import jdl
from dirac_wms.core.errors import Conflict, JdlError
from dirac_wms.core.limits import MB
from dirac_wms.jdl.subjobs import seeds
from dirac_wms.services.control.service import Kill, Modify, Reschedule
from dirac_wms.services.growing import growth
from tests.support.archive import Commits, Crash, delete
from tests.support.catalogue import content, listed
from tests.support.checkpoints import resume, save
from tests.support.samples import SPLIT, Simulator, assert_partition, shares
from tests.support.services import ANA
from tests.support.sharing import sqlite_only

DATA = 'OutputData = "o"; OutputPath = "/p"; MergeOutputData = "LFN:/all/o";'


@pytest.fixture
def sim(world):
    return Simulator(world)


def events_of(job):
    return int(job["environment"]["DIRAC_WMS_EVENTS"])


def is_sized(world, parent):
    return lambda: world.status(parent)["ApplicationStatus"].startswith("Measured:")


def test_probes_size_the_rest_and_every_event_is_merged_once(world, sim):
    sim.memory_mb = lambda n: 300
    parent = world.submit(f"{SPLIT} NbEvents = 2000000; FirstEvent = 50; MergeFanIn = 8;")
    assert (
        "Measuring time, memory and output with 3 subjobs of 1 event" in world.status(parent)["MinorStatus"]
    )
    assert world.wms.why.job(ANA, parent)["Sizing"].startswith("Measuring")
    sim.run(until=is_sized(world, parent))
    assert "2 s to start, 0.01 s an event, 300 MB" in world.wms.why.job(ANA, parent)["Sizing"]
    running = sim.start()
    for job in running:
        sim.pilot.start(job["job"])
    world.pass_time(100, [sim.pilot])
    # 16 subjobs of 1,250 s on 4 slots. Beside the probes, these would be stragglers by now.
    status = world.status(parent)
    assert 4700 < status["SecondsLeft"] < 5100 and not status["Stragglers"]["Count"]
    for job in running:
        sim.finish(job)
    sim.run()
    assert_partition(sim.merged(parent), 50, 2_000_000)
    first, *_, last = sim.subjobs(parent)
    assert (first["memory_mb"], last["memory_mb"]) == (0, 512)
    merge = sim.given[max(sim.given)]
    assert (merge["environment"]["DIRAC_WMS_EVENTS"], merge["memory_mb"]) == ("2000000", 0)

    receipt = world.wms.receipts.page(ANA, parent)["items"]
    assert [(line["FirstEvent"], line["Events"]) for line in receipt] == [s[:2] for s in sim.merged(parent)]
    delete(world, parent)
    world.restart()
    assert world.status(parent)["Archived"] and world.wms.receipts.page(ANA, parent)["items"] == receipt


@sqlite_only
@pytest.mark.parametrize("events", [1, 3, 4, 9])
def test_a_few_events_are_all_done(world, sim, events):
    parent = world.submit(f"{SPLIT} NbEvents = {events};")
    sim.run()
    assert_partition(sim.merged(parent), 0, events)


@sqlite_only
@pytest.mark.parametrize(
    ("attributes", "shape", "most"),
    [
        ("TargetRunTime = 102;", {}, 10_000),
        ("WallTime = 136;", {}, 10_000),
        ("CPUTimeLimit = 136;", {}, 10_000),
        ("", {"seconds": 136}, 10_000),
        ("SizePerEvent = 1; TargetOutputSize = 10;", {}, 10_240),
        ("TargetOutputSize = 1;", {}, MB // 100),
        ("Memory = 250;", {}, 10_000),
    ],
)
def test_targets_and_limits_bound_the_size(world, attributes, shape, most):
    sim = Simulator(world, 1, **shape)
    sim.output_bytes, sim.memory_mb = lambda n: 100 * n, lambda n: 100 + n / 100
    parent = world.submit(f"{SPLIT} NbEvents = 100000; {attributes}")
    sim.run(until=is_sized(world, parent))
    (job,) = sim.start()
    assert 0.8 * most < events_of(job) <= most
    assert job["memory_mb"] == (250 if "Memory" in attributes else 384)


@sqlite_only
def test_output_that_packs_well_still_keeps_within_the_sandbox_limit(world, sim):
    world.settings = msgspec.structs.replace(world.settings, max_sandbox_mb=1)
    world.restart()
    sim.output_bytes = lambda n: 1000 * n
    parent = world.submit(f"{SPLIT} NbEvents = 20000; MaxRunning = 1;")
    sim.run(until=is_sized(world, parent))
    assert 0.6 * MB < 1000 * events_of(sim.start()[0]) <= 0.75 * MB


@pytest.mark.same_sql
@pytest.mark.parametrize("named", ["parent", "probe"])
def test_failed_probes_fail_it_with_their_cause_and_a_reschedule_carries_on(world, sim, named):
    sim.fails = lambda share: share.events > 1
    parent = world.submit(f"{SPLIT} NbEvents = 500; {DATA}")
    sim.run()
    status = world.status(parent)
    assert (
        status["Status"] == "Failed" and "none of its 3 probes of 7 events succeeded" in status["MinorStatus"]
    )
    assert [(each["Cause"], each["Count"]) for each in status["Failures"]] == [("Exited with code 3", 3)]
    sim.fails = lambda share: False
    world.command(Modify, parent, changes={"Memory": "700"})
    world.command(Reschedule, *([parent] if named == "parent" else range(parent + 5, parent + 8)))
    assert world.state(parent) != "Failed"
    sim.run()
    assert_partition(shares(content(world, "/all/o")), 0, 500)
    assert sim.subjobs(parent)[-1]["memory_mb"] == 700


@sqlite_only
def test_a_probe_that_went_on_from_a_checkpoint_counts_the_work_in_that(world, sim):
    parent = world.submit(f'{SPLIT} NbEvents = 500; CheckpointFiles = "s"; CheckpointExitCode = 85;')
    for job in sim.start():
        resume(world, claim := sim.pilot.claim(job["job"]))
        save(world, claim, b"state", seconds=50)
        sim.pilot.end(job["job"], "evicted")
    for job in sim.start():
        assert resume(world, sim.pilot.claim(job["job"])) == b"state"
        sim.finish(job)
    sim.pilot.sync(free=False)
    world.settle()
    assert "1 event takes 52 s" in world.status(parent)["ApplicationStatus"]


@sqlite_only
def test_a_late_subjob_gets_a_second_attempt_after_the_probes(world, sim):
    parent = world.submit(f"{SPLIT} NbEvents = 20000; Speculate = true;")
    sim.run(until=is_sized(world, parent))
    late, *others = sim.start()
    sim.pilot.start(late["job"])
    for job in others:
        sim.finish(job)
    idle = world.pilot(site="B")
    world.pass_time(100, [sim.pilot, idle])
    taken = idle.take()
    world.pass_time(25, [sim.pilot, idle])
    assert taken + idle.take() == [late["job"]]


@sqlite_only
def test_a_kill_while_it_measures_is_undone_by_a_reschedule(world, sim):
    parent = world.submit(f"{SPLIT} NbEvents = 500;")
    sim.run(until=lambda: len(sim.given) > 2)
    world.command(Kill, parent)
    world.settle()
    assert world.state(parent) == "Killed"
    world.command(Reschedule, parent)
    sim.run()
    assert_partition(sim.merged(parent), 0, 500)


@sqlite_only
def test_the_fraction_that_must_succeed_is_of_events_and_not_of_subjobs(world):
    sim = Simulator(world, 1)
    parent = world.submit(f"{SPLIT} NbEvents = 100000; MinSuccessFraction = 0.9;")
    sim.fails = lambda share: share.events > 50_000
    sim.run()
    assert world.state(parent) == "Failed" and len(sim.subjobs(parent)) > 10
    assert "of 100,000 events succeeded" in world.status(max(sim.given) + 1)["MinorStatus"]

    parent = world.submit(f"{SPLIT} NbEvents = 100000; MinSuccessFraction = 0.9;")
    sim.fails = lambda share: share.first < 2
    sim.run()
    assert_partition(sim.merged(parent), 2, 99_998)
    assert sim.given[max(sim.given)]["environment"]["DIRAC_WMS_EVENTS"] == "99998"


@sqlite_only
def test_its_events_stand_once_however_they_are_cut(world, sim):
    first = world.submit(f"{SPLIT} NbEvents = 3000; {DATA}")
    late = f'{SPLIT} FirstEvent = 2999; NbEvents = 5; OutputData = "o"; OutputPath = "/p";'
    for other in (late, f"{late} EventsPerJob = 1;"):
        with pytest.raises(Conflict, match=f"job {first}"):
            world.submit(other)
    reader = world.submit('Executable = "/bin/sim"; Arguments = "0 0 0 0"; InputData = "/p/**";')
    sim.run(until=lambda: len(sim.given) > 2)
    assert world.state(reader) == "Ready"
    sim.run()
    with pytest.raises(Conflict, match="already"):
        world.submit(f"{SPLIT} NbEvents = 3000; {DATA}")
    world.submit(f"{SPLIT} NbEvents = 3000; EventsPerJob = 1000; ReplaceOutput = true; {DATA}")
    sim.run()
    assert len(listed(world, "/p/")) == 3

    # A probe that runs again replaces only a part of an old result, which its parent covers.
    sim.seconds, sim.fails = lambda n: 1 + n, lambda share: True
    last = world.submit(f"{SPLIT} NbEvents = 3000; ReplaceOutput = true; {DATA}")
    sim.run()
    sim.fails = lambda share: False
    world.command(Reschedule, last)
    sim.run()
    parts = shares(b"".join(content(world, name) for name in listed(world, "/p/")))
    assert parts == sim.merged(last) == shares(content(world, "/all/o"))
    assert_partition(parts, 0, 3000)


@sqlite_only
def test_a_merged_name_that_is_taken_is_refused_before_any_computing(world):
    world.put("/all/o")
    with pytest.raises(Conflict, match="/all/o exists already"):
        world.submit(f"{SPLIT} NbEvents = 3000; {DATA}")


@sqlite_only
def test_a_crash_after_every_commit_leaves_each_event_in_one_subjob(world, sim, monkeypatch):
    monkeypatch.setattr(growth, "APPENDED_AT_ONCE", 2)
    sim.seconds = lambda n: 1 + n
    parent = world.submit(f"{SPLIT} NbEvents = 200; {DATA}", settle=False)
    commits = Commits(world, None)

    def crash():
        raise Crash

    while world.state(parent) != "Outputready":
        commits.hook, before = crash, None
        while before != (before := (world.wms.counters()["history"], world.status(parent))):
            for duty in ("splitter", "sizer", "sizer"):
                with contextlib.suppress(Crash):
                    getattr(world.wms, duty).run_once()
                world.restart()
        commits.hook = None
        for job in sim.start():
            sim.finish(job)
        sim.pilot.sync(free=False)
        sim.seconds = lambda n, slower=sim.seconds: 1.1 * slower(n)
    assert_partition(shares(content(world, "/all/o")), 0, 200)


@sqlite_only
def test_seeds_stay_distinct_when_there_are_more_events_than_seeds(world, sim, monkeypatch):
    monkeypatch.setattr(seeds, "LARGEST", 23)
    sim.seconds = lambda n: 1 + n
    parent = world.submit(f"{SPLIT} NbEvents = 200; MaxRunning = 2;")
    sim.run()
    merged = sim.merged(parent)
    assert_partition(merged, 0, 200)
    assert len({share.first % 23 for share in merged}) < len(merged)


@sqlite_only
def test_more_subjobs_than_it_has_room_for_fail_it_by_name(world, sim):
    sim.seconds = lambda n: 1000 * n
    parent = world.submit(f"{SPLIT} NbEvents = 1000; MaxSubjobs = 100;")
    sim.run()
    assert world.state(parent) == "Failed" and "a higher MaxSubjobs" in world.status(parent)["MinorStatus"]


def test_a_sandbox_file_for_each_subjob_is_refused():
    with pytest.raises(JdlError, match="isn't known until"):
        jdl.parse(f'{SPLIT} NbEvents = 5; InputSandbox = "card_%n.txt";')
