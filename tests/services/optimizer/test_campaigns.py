import pytest

from dirac_wms.core.errors import Conflict, NotFound, NotPermitted, StaleAttempt
from dirac_wms.db import tables
from dirac_wms.services.control.service import Kill, Release, Reschedule
from dirac_wms.services.optimizer import splitter
from dirac_wms.services.staging import stage_in
from tests.support.services import ANA, BOB, TRUE, World, inline, select

DAG = TRUE + 'Type = "DAG"; Nodes = [%s]; Dependencies = %s;'


def events(count, extra=""):
    return TRUE + f"Splittable = true; NbEvents = {count}; EventsPerJob = 1; {extra}"


def failing(*ids):
    return lambda job: "failed" if job["job"] in ids else "succeeded"


def sources(pilot, merge):
    return [int(item["source"][4:]) for item in pilot.inputs(merge) if item["role"] == "stdout"]


def test_events_are_split_for_their_ce_and_merged_last(world, monkeypatch):
    monkeypatch.setattr(stage_in, "_JOBS_A_PAGE", 7)
    pilot = world.pilot(200, site="C")
    parent = world.submit(TRUE + 'Splittable = true; NbEvents = 1003; CPUPerEvent = 360; CEName = "C/ce";')
    assert world.status(parent)["Subjobs"] == {"Ready": 1, "Waiting": 101}
    assert world.pilot(site="A").take() == []
    world.restart()
    jobs = pilot.sync()["jobs"]
    ranges = [
        (int(j["environment"]["DIRAC_WMS_FIRST_EVENT"]), int(j["environment"]["DIRAC_WMS_EVENTS"]))
        for j in jobs
    ]
    assert [event for first, count in ranges for event in range(first, first + count)] == list(range(1003))
    for job in reversed(jobs[1:]):
        pilot.end(job["job"], send=False)
    assert pilot.take() == []
    world.settle()
    assert world.state(parent + 102) == "Ready"
    pilot.end(jobs[0]["job"], files={"stdout": inline(b"first")})
    assert world.pilot(site="A").take() == []
    assert pilot.take() == [parent + 102]
    assert sources(pilot, parent + 102) == [job["job"] for job in jobs]
    with pytest.raises(Conflict):
        world.wms.receipts.page(ANA, parent)
    pilot.end(parent + 102)

    assert (world.state(parent), world.status(parent)["Subjobs"]) == ("Outputready", {"Outputready": 102})
    lines = world.wms.receipts.page(ANA, parent)["items"]
    assert [(line["FirstEvent"], line["Events"]) for line in lines] == ranges
    assert (lines[0]["Attempt"], lines[0]["Site"], list(lines[0]["Checksums"])) == (1, "C/ce", ["stdout"])
    (merged,) = world.wms.outputs.records(select(parent)).items
    assert (merged["JobID"], merged["Folder"], merged["Receipt"]) == (parent + 102, str(parent), parent)
    assert len(world.wms.outputs.records(select(parent), subjobs=True).items) == 102


def test_subjobs_stay_well_within_the_ces_time_limit(world):
    world.pilot(seconds=1000)
    parent = world.submit(TRUE + 'Splittable = true; NbEvents = 100; CPUPerEvent = 75; CEName = "A";')
    assert world.status(parent)["Subjobs"] == {"Ready": 1, "Waiting": 10}


def test_an_unknown_ce_gets_a_warning(world):
    world.pilot()
    assert world.wms.receiver.submit(ANA, TRUE + 'CEName = "A/ce";')["warnings"] == []
    (warning,) = world.wms.receiver.submit(ANA, TRUE + 'CEName = "A/cee";')["warnings"]
    assert "unknown CEName 'A/cee'; the nearest is 'A/ce'" in warning


def test_rescheduling_redoes_only_what_is_missing_and_then_merges(world):
    parent, pilot = world.submit(events(4, "MergeFanIn = 2;")), world.pilot()
    pilot.run_all(failing(parent + 3))
    record = world.status(parent)
    assert (record["Status"], record["Subjobs"]) == ("Failed", {"Outputready": 4, "Failed": 3})
    assert f"Failed: {parent + 3}," in record["MinorStatus"]
    assert world.status(parent + 6)["MinorStatus"] == f"Can't merge without subjob {parent + 3}"
    world.command(Reschedule, parent)
    world.settle()
    assert pilot.run_all() == [parent + 3, parent + 6, parent + 7]
    assert (world.state(parent), world.status(parent)["Failures"]) == ("Outputready", [])


@pytest.mark.parametrize(("fraction", "state"), [(0.7, "Outputready"), (0.71, "Failed")])
def test_gaps_are_allowed_up_to_a_fraction_and_can_be_filled_later(world, fraction, state):
    parent, pilot = (
        world.submit(events(10, f"MergeFanIn = 5; MinSuccessFraction = {fraction};")),
        world.pilot(),
    )
    pilot.run_all(failing(parent + 1, parent + 2, parent + 3))
    assert world.state(parent) == state
    if state == "Outputready":
        assert world.status(parent)["MinorStatus"] == "Merged without 3 of 10 subjobs"
        assert [line["Merged"] for line in world.wms.receipts.page(ANA, parent)["items"]] == [False] * 3 + [
            True
        ] * 7
    world.command(Reschedule, parent)
    assert world.state(parent) == "Running"
    world.settle()
    assert pilot.run_all() == [parent + 1, parent + 2, parent + 3, parent + 11, parent + 13]
    assert all(line["Merged"] for line in world.wms.receipts.page(ANA, parent)["items"])


def test_a_running_merge_is_void_once_an_input_is_redone(world):
    parent, pilot = world.submit(events(2, "MinSuccessFraction = 0.5;")), world.pilot()
    for outcome in ("failed", "succeeded"):
        pilot.end(*pilot.take(), outcome)
    (merge,) = pilot.take()
    assert sources(pilot, merge) == [parent + 2]
    world.command(Reschedule, parent + 1)
    with pytest.raises(StaleAttempt):
        pilot.inputs(merge)
    pilot.end(merge)
    pilot.end(*pilot.take())
    assert pilot.take() == [merge]
    assert sources(pilot, merge) == [parent + 1, parent + 2]


def test_a_subjob_whose_output_was_lost_runs_again(world):
    parent, pilot = world.submit(events(2)), world.pilot(2)
    for job in pilot.take():
        pilot.end(job)
    pilot.end(*pilot.take(), "lost", faults=[{"source": f"job:{parent + 2}", "element": "disk-A"}])
    assert pilot.run_all() == [parent + 2, parent + 3]
    assert world.wms.receipts.page(ANA, parent)["items"][1]["Attempt"] == 2


def test_progress_has_an_estimate_and_failures_by_cause(world):
    parent, pilot = world.submit(TRUE + "Parameters = 10;"), world.pilot()
    assert world.status(parent)["SecondsLeft"] is None
    for outcome, message in (
        ("succeeded", ""),
        ("failed", "Exit 1"),
        ("failed", "Too slow"),
        ("failed", "Too slow"),
    ):
        (job,) = pilot.take()
        pilot.start(job)
        world.now += 10
        pilot.end(job, outcome, message=message)
    assert world.status(parent)["SecondsLeft"] == 60
    assert world.status(parent)["Failures"] == [
        {"Cause": "Too slow", "Count": 2, "JobID": parent + 4},
        {"Cause": "Exit 1", "Count": 1, "JobID": parent + 2},
    ]


def test_a_campaign_whose_first_jobs_all_fail_is_held_once(world):
    parent, pilot = world.submit(TRUE + "Parameters = 30;"), world.pilot()
    assert len(pilot.run_all(lambda job: "failed")) == 10
    record = world.status(parent)
    assert (record["Status"], record["Subjobs"]) == ("Held", {"Held": 20, "Failed": 10})
    assert "first 10 jobs all failed" in record["MinorStatus"]
    world.command(Release, parent)
    world.settle()
    assert len(pilot.run_all(lambda job: "failed")) == 20


def test_one_success_keeps_a_campaign_going(world):
    parent = world.submit(TRUE + "Parameters = 30;")
    assert len(world.pilot().run_all(failing(*range(parent + 2, parent + 31)))) == 30


def test_a_parent_limits_its_running_subjobs(world):
    world.submit(TRUE + 'Parameters = 5; ParameterStep = 1; Memory = "%s"; MaxRunning = 2;')
    pilot = world.pilot(8)
    first, _ = pilot.take()
    assert pilot.take() == []
    pilot.end(first)
    assert len(pilot.take()) == 1


@pytest.mark.parametrize("shape", ["", "Parameters = 2;"])
@pytest.mark.parametrize("first_shape", ["", "Parameters = 1;"])
def test_a_failed_dependency_fails_its_dependants_until_it_is_rescheduled(world, first_shape, shape):
    first = world.submit(TRUE + first_shape)
    second = world.submit(TRUE + f"DependsOn = {{{first}}}; {shape}")
    third = world.submit(TRUE + f"DependsOn = {{{second}}};")
    assert (world.state(second), world.status(second)["MinorStatus"]) == ("Ready", f"Waiting for job {first}")
    pilot = world.pilot(4)
    assert len(pilot.run_all(lambda job: "failed")) == 1
    assert world.status(second)["MinorStatus"] == f"It depends on job {first}, which failed"
    assert world.state(second) == world.state(third) == "Failed"
    world.command(Reschedule, first)
    assert not world.wms.monitoring.tally(select(third))["final"]
    world.settle()
    ran = pilot.run_all()
    assert ran == sorted(ran)
    assert world.state(third) == "Outputready"
    assert world.rows(tables.waits) == []


def test_a_job_that_failed_by_itself_does_not_come_back_with_its_dependency(world):
    first = world.submit(events(2, "MinSuccessFraction = 0.5;"))
    second, pilot = world.submit(TRUE + f"DependsOn = {first};"), world.pilot()
    pilot.run_all(failing(first + 1, second))
    world.command(Reschedule, first)
    world.settle()
    assert second not in pilot.run_all()


def test_a_blocked_parent_can_be_killed_and_rescheduled(world):
    first = world.submit()
    parent = world.submit(TRUE + f"DependsOn = {first}; Parameters = 2;")
    assert world.command(Kill, parent)["changed"] == 1
    assert (world.state(parent), world.status(parent)["Subjobs"]) == ("Killed", {"Killed": 2})
    assert world.pilot().run_all() == [first]
    assert world.states(parent)[-2:] == ["Ready", "Killed"] and world.states(parent).count("Killed") == 1
    world.command(Reschedule, parent)
    world.settle()
    assert world.pilot().run_all() == [parent + 1, parent + 2]


def test_a_job_depends_only_on_its_owners_jobs(world):
    theirs = world.submit(caller=BOB)
    with pytest.raises(NotPermitted):
        world.submit(TRUE + f"DependsOn = {theirs};")
    with pytest.raises(NotFound, match="no job 2"):
        world.submit(TRUE + "DependsOn = 2;")


def test_a_dag_runs_in_order_and_passes_outputs_on(world):
    nodes = """b = [description = [InputSandbox = {root.nodes.a.description.OutputSandbox[0]}]];
        a = [description = [OutputSandbox = {"made.txt"}]]"""
    parent, pilot = world.submit(DAG % (nodes, "{{a, b}}")), world.pilot(2)
    assert pilot.take() == [parent + 2]
    pilot.end(parent + 2, files={"output": inline(b"archive")})
    assert pilot.take() == [parent + 1]
    (item,) = pilot.inputs(parent + 1)
    assert (item["members"], item["data"]) == (["made.txt"], inline(b"archive")["data"])


def test_a_node_waits_for_one_that_a_later_chunk_makes(database_url, tmp_path, monkeypatch):
    monkeypatch.setattr(splitter, "CHUNK", 1)
    world = World(database_url, tmp_path)
    parent = world.submit(DAG % ("b = [description = []]; a = [description = []]", "{{a, b}}"), settle=False)
    world.wms.splitter.run_once()
    world.wms.optimizer.run_once()
    world.settle()
    assert world.pilot(2).run_all() == [parent + 2, parent + 1]


def test_rescheduling_does_not_hold_a_campaign_for_its_old_failures(world):
    parent = world.submit(TRUE + "Parameters = 15;")
    world.pilot(15).run_all(lambda job: "failed")
    world.command(Reschedule, f"{parent + 1}-{parent + 12}")
    world.settle()
    assert world.state(parent) == "Running"


def test_a_merge_of_nothing_but_gaps_is_no_input(world):
    parent, pilot = world.submit(events(4, "MergeFanIn = 2; MinSuccessFraction = 0.5;")), world.pilot()
    for outcome in ("failed", "failed", "succeeded", "succeeded", "succeeded"):
        pilot.end(*pilot.take(), outcome)
    pilot.end(*pilot.take(), files={"output": inline(b"merged")})
    assert sources(pilot, *pilot.take()) == [parent + 6]


def test_a_lower_merge_with_no_output_gives_way_to_its_inputs(world, monkeypatch):
    monkeypatch.setattr(stage_in, "_JOBS_A_PAGE", 2)
    parent, pilot = world.submit(events(7, "MergeFanIn = 2;")), world.pilot()
    # Of the merges 8 to 11 and 12 to 13 below the final one, only that of subjobs 3 and 4 has a result.
    while (job := pilot.take()[0]) != parent + 14:
        pilot.end(job, files={"output": inline(b"archive")} if job == parent + 9 else {})
    assert sources(pilot, job) == [parent + n for n in (1, 2, 9, 5, 6, 7)]
    assert [item["part"] for item in pilot.inputs(job) if item["role"] == "stdout"] == [0, 1, 2, 4, 5, 6]


def test_a_merge_is_told_the_events_that_it_is_given(world):
    split = "Splittable = true; FirstEvent = 1000; NbEvents = 450; EventsPerJob = 100; MergeFanIn = 2;"
    merge = (
        'MergeExecutable = "/m"; MergeArguments = "%(FirstEvent)s %(NbEvents)s"; MinSuccessFraction = 0.5;'
        "MergeAssociative = true;"
    )
    parent, told = world.submit(TRUE + split + merge), []

    def run(job):
        if "merge" in job:
            told.append(job["arguments"])
            assert job["environment"]["DIRAC_WMS_EVENTS"] == job["arguments"][1]
        return failing(parent + 1, parent + 4)(job)

    world.pilot().run_all(run)
    lower = [["1100", "100"], ["1200", "100"], ["1400", "50"], ["1100", "200"], ["1400", "50"]]
    assert (sorted(told[:-1]), told[-1]) == (sorted(lower), ["1100", "250"])


@pytest.mark.parametrize(("written", "merged"), [("log.txt", "log.txt"), ("log%n.txt", "std.out")])
def test_the_merged_log_keeps_a_name_that_all_subjobs_share(world, written, merged):
    parent = world.submit(events(2, f'StdOutput = "{written}";'))
    world.pilot().run_all()
    assert world.wms.outputs.records(select(parent)).items[0]["Files"][0]["name"] == merged
