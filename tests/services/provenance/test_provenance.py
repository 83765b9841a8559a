import hashlib

import pytest

from dirac_wms.core.errors import BadInput, Conflict, NotFound, NotPermitted, Unavailable
from dirac_wms.core.identity import Caller, Role
from dirac_wms.db import tables
from dirac_wms.services.control.service import Kill, Modify
from tests.services.accounting.test_accounting import DAY, SQLITE
from tests.services.data.test_data import get, on_disk, replicas, stage_out
from tests.support.services import ANA, BOB, OPERATOR, TRUE, inline, select

STRANGER = Caller(Role.USER, "sam", "others")


def sha(data):
    return hashlib.sha256(data).hexdigest()


def step(reads, writes, more=""):
    inputs = f'InputData = "{reads}";' if reads else ""
    return f'{TRUE} {inputs} OutputData = "LFN:{writes}"; OutputSE = "disk-A"; {more}'


def finish(pilot, job, made=(), **fields):
    """Stages in, and succeeds with this name and content in the catalogue."""
    pilot.inputs(job)
    pilot.end(job, stored=stage_out(pilot, job, made[1], made[0]) if made else [], **fields)


def make(pilot, jdl, data, caller=ANA, **options):
    job = pilot.world.submit(jdl, caller, **options)
    assert pilot.take() == [job]
    finish(pilot, job, (pilot.attempt(job)["output_data"][0].rpartition("/")[2], data))
    return job


def lose(world, *contents):
    for path in on_disk(world, "disk-A"):
        if path.read_bytes() in contents:
            path.unlink()


def remake(world, *names, caller=ANA, **options):
    jobs = world.wms.provenance.remake(caller, names, **options)["Jobs"]
    world.settle()
    return [(job["JobID"], job["Repeats"]["JobID"], [file["Name"] for file in job["Files"]]) for job in jobs]


def archive(world, *ids, expire=False):
    world.wms.job_monitor.delete(select(*ids), sandboxes=expire)
    world.now += 40 * DAY if expire else 0
    world.settle()
    world.restart()


def given(items):
    """What a payload can see of its staged inputs."""
    return [
        {key: value for key, value in item.items() if key not in ("places", "data", "source")}
        for item in items
    ]


@pytest.fixture
def pilot(world):
    return world.pilot(cores=4, storage_elements=["disk-A"])


@pytest.fixture
def chain(world, pilot):
    """/d/raw gives /d/mid, which gives /d/top."""
    world.put("/d/raw", b"raw")
    return make(pilot, step("/d/raw", "/d/mid"), b"mid"), make(pilot, step("/d/mid", "/d/top"), b"top")


def test_a_trace_outlasts_archiving_and_the_removal_of_files(world, pilot, chain):
    live = world.wms.provenance.trace(ANA, "LFN:/d/top")
    assert [(file["Name"], file["SHA256"], file["State"]) for file in live["Files"]] == [
        (f"/d/{name}", sha(name.encode()), "stored") for name in ("top", "mid", "raw")
    ]
    assert [
        (one["JobID"], one["Details"]["Site"], one["Details"]["WorkerNode"]) for one in live["Attempts"]
    ] == [(job, "A", f"node{pilot.id}") for job in reversed(chain)]
    assert live["JDLs"][1] == {"JobID": chain[0], "JDL": step("/d/raw", "/d/mid")}
    archive(world, *chain)
    assert not world.rows(tables.jobs) and world.wms.provenance.trace(ANA, "/d/top") == live
    world.wms.catalogue.remove(ANA, ["/d/top", "/d/mid"])
    world.put("/d/mid", b"other")
    later = world.wms.provenance.trace(ANA, "/d/top")
    assert (later["Attempts"], [f["State"] for f in later["Files"]]) == (
        live["Attempts"],
        ["removed", "replaced", "stored"],
    )
    short = world.wms.provenance.trace(ANA, "/d/top", depth=1)
    assert (len(short["Attempts"]), short["Complete"], later["Complete"]) == (1, False, True)
    with pytest.raises(NotFound, match="no job has made one"):
        world.wms.provenance.trace(ANA, "/d/never")


@SQLITE
def test_a_colleague_sees_the_files_but_not_the_jobs_and_a_stranger_nothing(world, pilot, chain):
    provenance = world.wms.provenance
    seen = provenance.trace(BOB, "/d/top")
    assert (len(seen["Files"]), seen["JDLs"], ["Details" in one for one in seen["Attempts"]]) == (
        3,
        [],
        [False] * 2,
    )
    own = make(pilot, step("/d/top", "/d/bobs"), b"bobs", BOB)
    world.wms.catalogue.remove(OPERATOR, ["/d/top", "/d/bobs"])
    for action in (
        lambda: provenance.trace(STRANGER, "/d/mid"),
        lambda: provenance.trace(STRANGER, "/d/top"),
        lambda: provenance.replay(BOB, chain[0]),
        lambda: provenance.job_bytes(BOB, chain[0], sha(b"")),
        lambda: remake(world, "/d/top", caller=BOB),
        lambda: remake(world, "/d/bobs", caller=BOB),
    ):
        with pytest.raises(NotPermitted):
            action()
    with pytest.raises(NotFound):
        provenance.job_bytes(BOB, own, world.sandbox(b"ana's"))
    (first, *_), (second, *_) = remake(world, "/d/bobs", caller=OPERATOR)
    assert [(world.status(job)["Owner"], world.state(job)) for job in (first, second)] == [
        ("ana", "Waiting"),
        ("bob", "Ready"),
    ]


@pytest.mark.parametrize("archived", [False, True])
def test_a_lost_file_is_made_again_after_its_lost_input(world, pilot, chain, archived):
    if archived:
        archive(world, *chain)
    assert world.wms.provenance.remake(ANA, ["/d/top"]) == {"Jobs": [], "Intact": ["/d/top"]}
    lose(world, b"mid")
    next(path for path in on_disk(world, "disk-A")).write_bytes(b"tip")
    assert remake(world, "/d/top", dry_run=True) == [
        (None, chain[0], ["/d/mid"]),
        (None, chain[1], ["/d/top"]),
    ]
    (first, *_), (second, *_) = remake(world, "/d/top")
    assert pilot.take() == [first]
    finish(pilot, first, ("mid", b"mid"))
    assert pilot.take() == [second]
    finish(pilot, second, ("top", b"another top"))
    assert [(get(world, name), replicas(world, name)) for name in ("/d/mid", "/d/top")] == [
        (data, {"disk-A": "good"}) for data in (b"mid", b"another top")
    ]
    # The same content keeps its history, and other content has its own.
    attempts = world.wms.provenance.trace(ANA, "/d/top")["Attempts"]
    assert [(one["JobID"], one["Repeats"]) for one in attempts] == [
        (second, {"JobID": chain[1], "Attempt": 1}),
        (chain[0], None),
    ]
    lose(world, b"another top")
    assert remake(world, "/d/top") == [(second + 1, chain[1], ["/d/top"])]


@SQLITE
def test_a_repeated_remake_joins_the_jobs_that_are_still_under_way(world, pilot, chain):
    lose(world, b"mid", b"top")
    (first, *_), (second, *_) = started = remake(world, "/d/top")
    assert remake(world, "/d/top") == started
    assert pilot.take() == [first]
    finish(pilot, first, ("mid", b"mid"))
    assert remake(world, "/d/top") == started[1:]
    world.command(Kill, second)
    archive(world, second)
    ((third, *_),) = again = remake(world, "/d/top")
    assert third > second and remake(world, "/d/top") == again and pilot.take() == [third]


def test_what_cannot_be_made_again_is_refused_before_any_job_is_submitted(world, chain, monkeypatch):
    world.wms.catalogue.remove(ANA, ["/d/mid", "/d/raw"])
    with monkeypatch.context() as patch:

        def down(path):
            raise Unavailable("disk-A is down")

        patch.setattr(world.wms.stores["disk-A"], "open", down)
        with pytest.raises(Conflict, match="can't tell whether /d/top is lost: disk-A is down"):
            remake(world, "/d/top")
    lose(world, b"top")
    with pytest.raises(Conflict, match=f"/d/raw, an input of job {chain[0]}, is lost .* no job made it"):
        remake(world, "/d/top")
    with pytest.raises(Conflict, match="/d/raw is gone"):
        world.wms.provenance.replay(ANA, chain[0])
    world.put("/d/raw", b"new")
    for action in (lambda: remake(world, "/d/top"), lambda: world.wms.provenance.replay(ANA, chain[0])):
        with pytest.raises(Conflict, match=f"/d/raw has changed since job {chain[0]} read it"):
            action()
    assert len(world.rows(tables.jobs)) == 2
    assert world.wms.provenance.replay(ANA, chain[0], allow_changed=True)["Changed"] == ["/d/raw"]
    assert len(remake(world, "/d/top", allow_changed=True)) == 2


@SQLITE
def test_a_file_that_somebody_put_back_meanwhile_is_not_overwritten(world, pilot, chain):
    lose(world, b"top")
    ((job, *_),) = remake(world, "/d/top")
    world.put("/d/top", b"mine", overwrite=True)
    pilot.take()
    finish(pilot, job, ("top", b"top"))
    assert f"clashes/{job}/, because /d/top exists already" in world.status(job)["MinorStatus"]


@SQLITE
def test_a_subjobs_repeat_gets_its_command_needs_and_inputs(world, pilot):
    for name in ("/a/in", "/b/in", "/c/tool"):
        world.put(name, name.encode())
    jdl = """Executable = "run"; Arguments = "%s %j '%%j' 'a b'"; Parameters = {"x", "y"};
        InputData = {"/a/in", "/b/in"}; InputSandbox = {"LFN:/c/tool", "root://host//f"}; Tags = "big";
        OutputData = {"sub/*.dat", "log"}; OutputPath = "/d/%s"; OutputSE = "disk-A"; NumberOfProcessors = 2;
        Tune = "%%j"; Requirements = other.Site == "A" && Tune != ""; WallTime = 900; Environment = "P=%n";"""
    parent = world.submit(jdl, inputs={"run": world.sandbox(b"archive")})
    world.command(Modify, parent, changes={"Memory": "1234"})
    world.settle()
    pilot = world.pilot(cores=4, tags=["big"])
    job = pilot.take()[1]
    told, items, (before,) = pilot.attempt(job), pilot.inputs(job), world.rows(tables.queues)[-1:]
    finish(pilot, job, ("sub/y.dat", b"y"))
    finish(pilot, job - 1, ("sub/x.dat", b"x"))
    archive(world, parent, expire=True)
    replay = world.wms.provenance.replay(ANA, job)
    assert (replay["Assignment"], given(replay["Inputs"])) == (told | {"key": ""}, given(items))
    assert world.wms.provenance.job_bytes(ANA, job, sha(b"archive"), 2) == b"chive"
    with pytest.raises(BadInput, match="is a parent"):
        world.wms.provenance.replay(ANA, parent)
    with pytest.raises(NotFound, match="no attempt 2"):
        world.wms.provenance.replay(ANA, job, 2)

    lose(world, b"y")
    ((again, *_),) = remake(world, "/d/y/y.dat")
    pilot = world.pilot(cores=4, tags=["big"])
    assert pilot.take() == [again]
    changed = {
        "job": again,
        "key": pilot.attempt(again)["key"],
        "stands_for": (job, 1),
        "output_data": ["sub/y.dat"],
    }
    assert (pilot.attempt(again), given(pilot.inputs(again))) == (told | changed, given(items))
    assert [row.needs for row in world.rows(tables.queues) if row.active] == [before.needs]


def test_a_merge_with_a_gap_is_repeated_and_expired_outputs_are_made_first(world, pilot):
    parent = world.submit(
        f'{TRUE} Parameters = 3; OutputData = "p%n"; OutputSandbox = "s"; OutputPath = "/d";'
        'OutputSE = "disk-A";'
        'MergeExecutable = "/bin/m"; MergeOutputData = "all"; MinSuccessFraction = 0.5;'
    )
    one, gap, two = pilot.take()
    pilot.end(gap, "failed")
    finish(pilot, one, ("p0", b"p0"))
    finish(pilot, two, ("p2", b"p2"), files={"output": inline(b"tar"), "stdout": inline(b"hello")})
    (merge,) = pilot.take()
    items = given(pilot.inputs(merge))
    finish(pilot, merge, ("all", b"all"))
    assert given(world.wms.provenance.replay(ANA, merge)["Inputs"]) == items
    traced = world.wms.provenance.trace(ANA, "/d/all")
    assert [attempt["JobID"] for attempt in traced["Attempts"]] == [merge, one, two]

    archive(world, parent, expire=True)
    with pytest.raises(Conflict, match=f"output of job {two}, which is no longer kept"):
        world.wms.provenance.replay(ANA, merge)
    lose(world, b"all")
    plan = remake(world, "/d/all")
    assert [job[1:] for job in plan] == [(two, []), (merge, ["/d/all"])]
    pilot = world.pilot(storage_elements=["disk-A"])
    (source,) = pilot.take()
    assert (pilot.attempt(source)["outputs"], "output_data" in pilot.attempt(source)) == (["s"], False)
    finish(pilot, source, files={"output": inline(b"tar"), "stdout": inline(b"hello")})
    (again,) = pilot.take()
    assert [item | {"name": ""} for item in given(pilot.inputs(again))] == [
        item | {"name": ""} for item in items
    ]
    finish(pilot, again, ("all", b"all"))
    assert get(world, "/d/all") == b"all"


@SQLITE
def test_a_nodes_inputs_from_other_nodes_are_found_again(world, pilot):
    world.submit(
        """Type = "dag"; Nodes = [
        a = [Description = [Executable = "/bin/a"; StdOutput = "log"; OutputSandbox = {"log", "f"};]];
        b = [Description = [Executable = "/bin/b"; InputSandbox = root.nodes.a.description.OutputSandbox;]];
        ]; Dependencies = {{a, b}};"""
    )
    finish(pilot, pilot.take()[0], files={"output": inline(b"tar"), "stdout": inline(b"hello")})
    (job,) = pilot.take()
    items = pilot.inputs(job)
    assert len(items) == 2 and given(world.wms.provenance.replay(ANA, job)["Inputs"]) == given(items)
