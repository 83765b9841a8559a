"""Start times, shared file systems and the pilots that know of them."""

import pytest

from dirac_wms import jdl
from dirac_wms.agents.main import load_settings
from dirac_wms.core.errors import BadInput
from dirac_wms.services.control.service import Hold, Kill, Release, Reschedule
from dirac_wms.wire.shared import WOULD_REPEAT
from tests.support.services import ANA, TRUE

LAB = [{"name": "lab", "paths": ["/data"], "hosts": ["*@desk"]}]
NEW = {"pilot_level": 1, "node": {"level": 1}}


def kinds(world, job):
    return [cause["Kind"] for cause in world.wms.why.job(ANA, job)["Causes"]]


def test_nothing_starts_before_its_time(world):
    text = TRUE + f"NotBefore = {int(world.now) + 50};"
    pilot, lone, parent = world.pilot(4), world.submit(text), world.submit(text + "Parameters = 2;")
    world.command(Hold, lone)
    world.command(Release, lone)
    world.pass_time(49, [pilot])
    assert pilot.take() == []
    assert kinds(world, lone) == kinds(world, parent) == ["not_before"]
    assert world.wms.why.job(ANA, parent)["Settled"]
    assert world.wms.why.file(ANA, text)["Causes"][0]["Reason"] == world.status(lone)["MinorStatus"]
    world.pass_time(1)
    assert sorted(pilot.take()) == [lone, parent + 1, parent + 2]


@pytest.mark.parametrize(
    ("ending", "rerun"), [("returned", None), ("lost", ["/data/out.1"]), ("evicted", ["/data/out.1"])]
)
def test_an_attempt_is_told_that_an_earlier_one_has_written(world, ending, rerun):
    paths = 'SharedFileSystem = "lab"; StdOutputPath = "/data/out.%j"; StdErrorPath = "/data/all";'
    job, pilot = world.submit(TRUE + paths), world.pilot(file_systems=LAB, **NEW)
    pilot.end(*pilot.take(), ending)
    assert pilot.take() == [job] and pilot.attempt(job)["places"].get("rerun") == rerun


@pytest.mark.parametrize(("ending", "has_run"), [("lost", False), ("lost", True), ("evicted", True)])
def test_an_attempt_is_told_whether_it_may_repeat_lines(world, ending, has_run):
    paths = 'SharedFileSystem = "lab"; StdOutputPath = "/data/all"; StdErrorPath = "/data/err.%j";'
    job, pilot = world.submit(TRUE + paths + "RetryCount = 0;"), world.pilot(file_systems=LAB, **NEW)
    assert pilot.take() == [job]
    if has_run:
        pilot.start(job)
    pilot.end(job, ending)
    assert pilot.take() == [job] and pilot.attempt(job)["places"].get("unasked", False) == has_run


@pytest.mark.parametrize("ending", ["failed", "killed"])
def test_reschedule_repeats_lines_only_once_the_job_has_said_that_it_would(world, ending):
    paths = 'SharedFileSystem = "lab"; StdOutputPath = "/data/all"; StdErrorPath = "/data/err.%j";'
    job, pilot = world.submit(TRUE + paths), world.pilot(file_systems=LAB, **NEW)

    def again():
        world.command(Reschedule, job)
        world.settle()
        assert pilot.take() == [job]
        places = pilot.attempt(job)["places"]
        assert places["rerun"] == ["/data/err.1"]
        return places.get("unasked", False)

    assert pilot.take() == [job]
    pilot.start(job)
    if ending == "killed":
        world.command(Kill, job)
    pilot.end(job, "failed")
    assert again()
    pilot.end(job, "failed", message=f"{WOULD_REPEAT} in a StdOutputPath")
    assert not again()
    pilot.end(job, "failed")
    assert again()


def test_a_job_goes_only_where_its_file_system_is(world):
    paths = 'SharedFileSystem = "lab"; WorkingDirectory = "/data/%s"; StdOutputPath = "out.%j";'
    parent = world.submit(TRUE + paths + "Parameters = 50; ParameterStep = 1;")
    assert world.pilot(**NEW).take() == []
    assert kinds(world, parent) == ["file_system"]
    assert len(world.wms.overview.queues(ANA)) == 1
    (job,) = world.pilot(site="B", file_systems=LAB, **NEW).sync()["jobs"]
    assert job["places"] == {
        "file_system": "lab",
        "folder": "/data/1",
        "label": "true",
        "stdin": "",
        "stdout": f"/data/1/out.{parent + 1}",
        "stderr": "",
    }


@pytest.mark.parametrize(
    "attribute", ['SharedFileSystem = "lab"', "ElapsedTimeLimit = 9", "ElapsedTimeWarning = 9"]
)
def test_an_old_pilot_gets_no_job_whose_fields_it_would_ignore(world, attribute):
    job = world.submit(f"{TRUE} {attribute};")
    assert (
        world.pilot(file_systems=LAB, mode="direct", site="B", pilot_level=0).take(free=False, batch_slots=1)
        == []
    )
    assert kinds(world, job) == ["old_pilot"]
    # Its agent has been upgraded since.
    old = world.pilot(file_systems=LAB, pilot_level=1, node={"level": 0})
    assert old.take() == []
    assert world.wms.pilots.demand("A", [old.shape]) == {"ce": 1}
    assert world.pilot(file_systems=LAB, **NEW).take() == [job]


def test_a_campaign_may_ask_not_to_be_held_for_failures(world):
    parent = world.submit(TRUE + "Parameters = 30; HoldOnFailures = false;")
    assert len(world.pilot(5).run_all(lambda job: "failed")) == 30
    assert world.state(parent) == "Failed"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('WorkingDirectory = "/a";', "needs SharedFileSystem"),
        ('SharedFileSystem = "x"; WorkingDirectory = "a";', "must be an absolute path"),
        ('SharedFileSystem = "x"; StdErrorPath = "a";', "needs a WorkingDirectory"),
        ('SharedFileSystem = "x"; StdInputPath = "/a"; StdInput = "b";', "can't be combined"),
        ('Nodes = {[StdOutputPath = "/a"]};', "needs SharedFileSystem"),
    ],
)
def test_paths_that_cant_work_are_refused(text, cause):
    with pytest.raises(BadInput, match=cause):
        jdl.parse(TRUE + text)


def declared(*overrides):
    return load_settings(None, overrides, None, None, None).ces[0].file_systems


def test_only_a_plain_local_ce_shares_its_machine_unasked():
    assert declared()[0]["paths"] == ["/"]
    for setting in ("type=slurm", "isolation.required=true", "shared_file_systems=[]"):
        assert declared(f"ces.0.{setting}") == []


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ("[{name: a, paths: [data]}]", "absolute"),
        ("[{name: a, paths: []}]", "no `paths`"),
        ("[{name: ' ', paths: [/a]}]", "can't be called"),
        ("[{name: a, paths: ['/{user}']}]", "no placeholder but"),
        ("[{name: a, paths: [/a]}, {name: a, paths: [/b]}]", "same name"),
        ("[{name: a, paths: [//a/..]}]", "would isolate nothing"),
    ],
)
def test_a_wrong_declaration_is_refused(value, cause):
    with pytest.raises(BadInput, match=cause):
        declared("ces.0.isolation.required=true", f"ces.0.shared_file_systems={value}")


def test_a_parents_label_is_unescaped_as_its_subjobs_are():
    description = jdl.parse(TRUE + 'Parameters = 2; JobGroup = "%%s"; JobName = "%n-%s";')
    assert description.label(None, 1)[:2] == ("%n-%s", description.label(0, 2).group)


def test_a_merge_keeps_one_empty_argument():
    description = jdl.parse(TRUE + 'Parameters = 2; MergeExecutable = "m"; MergeArguments = {""};')
    assert description.merge_payload(1).arguments == ("",)
