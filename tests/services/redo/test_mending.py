"""A mend gives each subjob the version that was asked for, and never lets two versions meet unasked."""

import contextlib
import io
import itertools
import os
from dataclasses import replace

import pytest

from dirac_wms.cli.display.tables import version_lines
from dirac_wms.client.provenance import prov_json
from dirac_wms.core.errors import BadInput, Conflict, MissingSandboxes, NotFound, NotPermitted
from dirac_wms.db import tables
from dirac_wms.db.tables.archive_tables import holds
from dirac_wms.services.control.service import Hold, Kill, Modify, Release, Reschedule
from dirac_wms.services.redo import mend_passes, mending, worklist
from dirac_wms.services.redo.mending import Wish
from dirac_wms.wire.sandbox import pack
from tests.support.archive import DAY, Commits, Crash, delete, jump, live_ids
from tests.support.catalogue import Worker, listed
from tests.support.services import ANA, BOB, OPERATOR, select
from tests.support.sharing import sqlite_only

SCAN = "Parameters = 4; Merge = true;"
PARENT, LEAVES, MERGE = 1, [2, 3, 4, 5], 6


@pytest.fixture(autouse=True)
def small_chunks(monkeypatch):
    monkeypatch.setattr(mend_passes, "CHUNK", 2)


def program(word, rest=SCAN):
    return f'Executable = "/bin/run"; Arguments = "{word}"; {rest}'


def mend(world, jdl, scope="all", job=PARENT, caller=ANA, inputs=None, request_id="", settle=True):
    answer = world.wms.mender.mend(caller, job, Wish(jdl, scope == "all", inputs or {}, request_id))
    if settle:
        world.settle()
    return answer


def run(world, failing=(), pilot=None):
    """By job, the arguments that it was given."""
    given = {}

    def outcome(job):
        given[job["job"]] = " ".join(job["arguments"])
        return "failed" if job["job"] in failing else "succeeded"

    (pilot or world.pilot()).run_all(outcome)
    return given


def receipt(world):
    page = world.wms.receipts.page(ANA, PARENT)
    return [line["Version"] for line in page["items"]], page["mergeVersion"]


def script(world, text, mtime=1e9, name="run.sh"):
    path, packed = world.folder / name, io.BytesIO()
    path.write_text(text)
    os.utime(path, (mtime, mtime))
    pack([(path, name)], packed, 10**6, metadata=True)
    return {name: world.sandbox(packed.getvalue())}


def test_for_the_failed_it_keeps_results_and_reaches_all_that_has_none(world):
    world.submit(program("old", "Parameters = 7; Merge = true;"))
    pilot = world.pilot(5)
    assert pilot.take() == [2, 3, 4, 5, 6]
    pilot.end(2)
    pilot.end(3, "failed")
    pilot.start(4)
    pilot.start(5)
    world.command(Kill, 7)
    assert "dirac-wms mend 1 FILE.jdl" in version_lines(world.status(PARENT))[0]
    answer = mend(world, program("new", "Parameters = 7; Merge = true; Memory = 77;"), "failed")
    assert (answer["Version"], answer["Changed"], answer["Done"]) == (2, ["Arguments", "Memory"], True)
    assert pilot.sync(free=False)["stop"] == [(6, 1)]
    pilot.end(4)
    # It was still running the old program, so its failure is no verdict on the new one.
    pilot.end(5, "failed")
    other = world.pilot(9)
    assert {job["job"]: (job["arguments"], job["memory_mb"]) for job in other.sync()["jobs"]} == {
        job: (["new"], 77) for job in (3, 5, 6, 7, 8)
    }
    for job in (3, 5, 6, 7, 8):
        other.end(job)
    run(world, pilot=other)
    assert receipt(world) == ([1, 2, 1, 2, 2, 2, 2], 2)
    assert version_lines(world.status(PARENT)) == [
        "It has version 2 of its program; results so far: 2 by version 1, 6 by version 2"
    ]
    assert [each.get("ProgramVersion") for each in world.wms.monitoring.attempts(ANA, 3)] == [None, 2]
    jdl = world.wms.outputs.jdl
    assert ["new" in text for text in (jdl(ANA, 1), jdl(ANA, 1, 1), jdl(ANA, 2), jdl(ANA, 3))] == [1, 0, 0, 1]
    with pytest.raises(NotFound, match="no version 3"):
        jdl(ANA, 1, 3)


def test_a_campaign_that_was_held_for_its_failures_goes_on_and_can_be_held_again(world):
    rest = "Parameters = 40;"
    world.submit(program("bad", rest))
    assert len(run(world, failing=range(99))) == 10
    world.command(Hold, 41, reason="mine")
    mend(world, program("worse", rest), "failed")
    assert set(run(world, failing=range(99)).values()) == {"worse"}
    assert world.state(PARENT) == "Held"
    mend(world, program("good", rest), "failed")
    assert run(world) == dict.fromkeys(range(2, 42), "good")


def test_its_owners_hold_outlasts_a_mend(world):
    world.submit(program("old"), hold=True)
    mend(world, program("new"))
    assert run(world) == {}
    world.command(Release, PARENT)
    world.settle()
    assert run(world) == {**dict.fromkeys(LEAVES, "new"), MERGE: ""}


@pytest.mark.parametrize("scope", ["failed", "all"])
def test_subjobs_that_are_not_made_yet_get_it(world, scope):
    world.submit(program("old"), settle=False)
    mend(world, program("new"), scope)
    assert run(world) == {**dict.fromkeys(LEAVES, "new"), MERGE: ""}


def test_for_all_an_old_attempt_is_stopped_and_cannot_publish(world):
    world.submit(program("old"))
    pilot = world.pilot(3)
    pilot.take()
    pilot.end(2)
    pilot.end(3, "failed")
    pilot.start(4)
    mend(world, program("new"))
    assert pilot.sync(free=False)["stop"] == [(4, 1)]
    pilot.end(4)
    assert world.status(PARENT)["Versions"] == {}
    assert run(world) == {**dict.fromkeys(LEAVES, "new"), MERGE: ""}
    assert receipt(world) == ([2] * 4, 2)


def test_the_same_file_can_be_given_for_all_after_it_was_given_for_the_failed(world):
    world.submit(program("old"))
    run(world, failing=[3])
    mend(world, program("new"), "failed")
    run(world)
    assert mend(world, program("new"))["Version"] == 2
    assert run(world) == {2: "new", 4: "new", 5: "new", MERGE: ""}
    with pytest.raises(BadInput, match="changes nothing"):
        mend(world, program("new"))


def test_at_no_commit_nor_after_a_crash_does_a_new_result_stand_beside_an_old_one(world, monkeypatch):
    """Another server, which has the old version in its cache, runs jobs after every commit."""
    stages = [
        'Parameters = 3; OutputData = "a"; OutputPath = "/a";',
        program("sum", 'InputData = "/a/**"; OutputData = "b"; OutputPath = "/b";'),
    ]
    world.submit(program("v1", stages[0]))
    last = world.submit(stages[1])
    worker = Worker(world)
    worker.run()
    commits, other = Commits(world, None), world.wms
    for version in itertools.count(2):
        count = itertools.count(1)

        def hook(count=count, version=version):
            world.wms, own = other, world.wms
            other.optimizer.run_once()
            other.optimizer.run_once()
            for job in worker.pilot.take():
                assert worker.pilot.attempt(job)["arguments"] in ([f"v{version}"], ["sum"])
                jobs = world.rows(tables.jobs)[1:4]
                assert not [each for each in jobs if each.state == "Outputready" and each.version < version]
                assert world.state(last) != "Outputready"
                with monkeypatch.context() as patch:
                    patch.setattr(world, "settle", lambda: None)
                    worker.finish(job)
            world.wms = own
            if next(count) == (version - 1) ** 2:
                raise Crash

        world.restart()
        commits.hook, has_crashed = hook, True
        with contextlib.suppress(Crash):
            mend(world, program(f"v{version}", stages[0]), settle=False)
            has_crashed = False
        commits.hook = None
        world.restart()
        world.now += worklist.PATIENCE_SECONDS
        worker.run()
        assert world.status(PARENT)["Versions"] == {str(version): 3}
        assert [world.status(job)["Attempts"] for job in (2, 3, 4, last)] == [version] * 4
        if not has_crashed:
            break
    assert version > 4


def test_a_kill_during_a_mend_leaves_no_old_result_and_nothing_running(world, monkeypatch):
    world.submit(program("old"))
    run(world)
    monkeypatch.setattr(mending, "_FOLLOW_UP_SECONDS", 0)
    assert not mend(world, program("new"), settle=False)["Done"]
    world.wms.optimizer.run_once()
    why = world.wms.why.job(ANA, PARENT)
    assert (why["Settled"], why["Causes"][-1]["Reason"]) == (False, "Being mended to version 2")
    with pytest.raises(Conflict, match="still being mended"):
        mend(world, program("newer"))
    world.command(Kill, PARENT)
    world.pass_time(2 * worklist.PATIENCE_SECONDS)
    world.pass_time(2 * worklist.PATIENCE_SECONDS)
    assert world.status(PARENT)["Subjobs"] == {"Killed": 5}
    world.command(Reschedule, PARENT)
    world.settle()
    assert run(world) == {**dict.fromkeys(LEAVES, "new"), MERGE: ""}


def test_only_what_the_change_reaches_runs_again(world):
    jdl = f'Executable = "run.sh"; {SCAN} MergeExecutable = "sum.sh";'
    world.submit(jdl, inputs=script(world, "1") | script(world, "1", name="sum.sh"))
    run(world)
    touched = script(world, "1", 2e9)
    with pytest.raises(BadInput, match="changes nothing"):
        mend(world, jdl, inputs=touched | script(world, "1", 2e9, "sum.sh"))
    assert mend(world, jdl, inputs=touched | script(world, "2", name="sum.sh"))["Changed"] == ["sum.sh"]
    assert (list(run(world)), receipt(world)) == ([MERGE], ([1] * 4, 2))
    mend(
        world,
        jdl + 'MergeArguments = "x";',
        inputs=script(world, "1", 3e9) | script(world, "2", name="sum.sh"),
    )
    assert run(world) == {MERGE: "x"}
    inputs = script(world, "2") | script(world, "2", name="sum.sh")
    mend(world, jdl, inputs=inputs)
    pilot = world.pilot(4)
    assert [job["inputs"][0]["sha256"] for job in pilot.sync()["jobs"]] == [inputs["run.sh"]] * 4
    # Every version's files are kept for `replay`.
    assert len({row.sha256 for row in world.rows(holds) if row.job_id == PARENT}) == 6


@sqlite_only
def test_an_attribute_that_a_job_reads_in_job_info_is_part_of_its_program(world):
    text = program("same", SCAN + 'OutputSandbox = "job.info"; Threshold = 20;')
    world.submit(text)
    run(world)
    mend(world, text.replace("20", "25"))
    assert sorted(run(world)) == [*LEAVES, MERGE]


def test_in_a_dag_the_changed_node_runs_again_and_those_after_it(world):
    def dag(word, edges="{{a, b}, {b, c}}"):
        nodes = f'a = [description = []]; b = [description = [Arguments = "{word}"]]; c = [description = []]'
        return f'Type = "DAG"; Executable = "/bin/run"; Nodes = [{nodes}]; Dependencies = {edges};'

    world.submit(dag("old"))
    run(world)
    with pytest.raises(BadInput, match="Dependencies differs"):
        mend(world, dag("new", "{{a, b}}"))
    with pytest.raises(BadInput, match="OutputSandbox is new"):
        mend(world, dag('new"; OutputSandbox = "o'))
    mend(world, dag("new"))
    assert list(run(world).items()) == [(3, "new"), (4, "")]


@sqlite_only
@pytest.mark.parametrize(("old", "new"), [("%s", "_PARAM_"), ("_PARAM_", "%s")])
def test_a_placeholder_that_would_split_a_node_otherwise_is_refused(world, old, new):
    node = "Parameters = 4; ParameterStart = 2; ParameterStep = 1;"
    world.submit(f"Nodes = [a = [{program(old, node)}]];")
    with pytest.raises(BadInput, match="_PARAM_"):
        mend(world, f"Nodes = [a = [{program(new, node)}]];")


def test_a_plain_job(world):
    world.submit(program("1", ""))
    mend(world, program("2", ""), "failed")
    pilot = world.pilot()
    assert pilot.sync()["jobs"][0]["arguments"] == ["2"]
    pilot.start(1)
    with pytest.raises(Conflict, match="is running"):
        mend(world, program("3", ""), "failed")
    mend(world, program("3", ""))
    assert run(world, failing=[1]) == {1: "3"}
    mend(world, program("4", ""), "failed")
    assert run(world) == {1: "4"}
    with pytest.raises(Conflict, match="nothing of job 1 has failed"):
        mend(world, program("5", ""), "failed")
    mend(world, program("5", ""))
    assert run(world) == {1: "5"}


def test_a_repeated_request_mends_once(world):
    world.submit(program("old"))
    first = mend(world, program("new"), request_id="r")
    run(world)
    assert mend(world, program("new"), request_id="r") == first
    assert run(world) == {}
    mend(world, program("newer"))
    assert mend(world, program("new"), request_id="r") == first
    with pytest.raises(Conflict, match="request id"):
        mend(world, program("other"), request_id="r")


def test_what_is_refused_changes_nothing(world):
    rest = 'Parameters = 4; Merge = true; OutputData = "o"; InputData = "/in";'
    world.put("/in")
    world.submit(program("old", rest))
    world.command(Modify, PARENT, changes={"Memory": "5"})
    world.settle()
    before = world.rows(tables.jobs)
    for jdl, cause in {
        rest.replace("4", "5"): "Parameters differs",
        rest.replace('"o"', '"p"'): "OutputData differs",
        rest.replace("/in", "/other"): "InputData differs",
        rest.replace("Merge = true;", ""): "Merge is left out",
        rest + 'StdOutput = "x";': "StdOutput is new",
        rest + "RetryCount = 3;": "RetryCount is new",
        rest + 'MergeExecutable = "/bin/cat";': "can't add or remove one",
        rest + "Memory = 9;": "Memory was set with `modify`",
        rest + 'Prologue = "/bin/true";': "dialect",
        rest + 'InputSandbox = "cuts";': "no archive for it",
        rest + "Memory = ;": "job.jdl",
    }.items():
        with pytest.raises(BadInput, match=cause):
            mend(world, program("new", jdl))
    with pytest.raises(BadInput, match="changes nothing"):
        mend(world, "// a comment\n" + program("old", rest))
    with pytest.raises(BadInput, match="mend job 1"):
        mend(world, program("new", rest), job=2)
    for caller in (BOB, OPERATOR, replace(ANA, group="other")):
        with pytest.raises(NotPermitted):
            mend(world, program("new", rest), caller=caller)
    with pytest.raises(MissingSandboxes):
        mend(world, program("new", rest + 'InputSandbox = "in";'), inputs={"in": world.sandbox(b"b", BOB)})
    assert world.rows(tables.jobs) == before


def test_an_archived_campaign_is_mended_under_its_own_ids_even_without_its_sandboxes(world):
    jdl = f'Executable = "run.sh"; {SCAN}'
    world.submit(jdl, inputs=script(world, "1"))
    run(world, failing=[3])
    delete(world, PARENT, sandboxes=True)
    inputs = script(world, "2")
    with pytest.raises(Conflict, match="output of its subjobs is no longer kept"):
        mend(world, jdl, "failed", inputs=inputs)
    assert live_ids(world) == []
    mend(world, jdl, inputs=inputs)
    assert sorted(run(world)) == [*LEAVES, MERGE]
    jump(world, 8 * DAY)
    assert (live_ids(world), receipt(world)) == ([], ([2] * 4, 2))
    assert "Deleted" not in world.wms.outputs.records(select(PARENT)).items[0]
    assert world.wms.accounting.report(ANA, since="2020-01-01")["Total"]["Attempts"] == 9


def test_provenance_and_remake_go_by_the_version_that_ran(world):
    rest = 'Parameters = 2; OutputData = "o"; OutputPath = "/p";'
    world.submit(program("old", rest))
    worker = Worker(world)
    worker.run(failing=[3])
    mend(world, program("new", rest), "failed")
    worker.run()
    for name, version, word in zip(listed(world), (1, 2), ("old", "new"), strict=True):
        traced = world.wms.provenance.trace(ANA, name)
        (attempt,), (jdl,) = traced["Attempts"], traced["JDLs"]
        assert (attempt["Version"], attempt["Details"]["Arguments"]) == (version, [word])
        assert jdl["JDL"] == program(word, rest)
        document = prov_json(traced, "https://wms")
        (association,) = document["wasAssociatedWith"].values()
        assert document["entity"][association["prov:plan"]]["prov:value"] == jdl["JDL"]
        world.wms.catalogue.remove(ANA, [name])
        world.wms.provenance.remake(ANA, [name])
        job = worker.start()
        assert worker.pilot.attempt(job)["arguments"] == [word]
        worker.finish(job)
    replayed = [world.wms.provenance.replay(ANA, 3, number) for number in (1, 2)]
    assert [each["Assignment"]["arguments"] for each in replayed] == [["old"], ["new"]]
