"""Campaigns with a block of subjobs, and a merge, for each value or node."""

import pytest

from dirac_wms.core.errors import BadInput, Conflict, NotFound
from dirac_wms.services.control.service import Kill, Release, Reschedule
from dirac_wms.services.redo.mending import Wish
from tests.support.archive import DAY, delete, fetch, jump
from tests.support.catalogue import Worker, listed, store
from tests.support.production import Farm, redo
from tests.support.services import ANA, TRUE, inline, select
from tests.support.sharing import sqlite_only
from tests.support.speculation import Tail

pytestmark = pytest.mark.same_sql

EVENTS = "Splittable = true; NbEvents = 4; EventsPerJob = 2;"
WRITES = 'OutputData = "o"; OutputPath = "/p"; MergeOutputData = "all"; MergeExecutable = "/bin/add";'
REPLACE = "ReplaceOutput = true;"
FIRST, THIRD = "events-000000000000000", "events-000000000000002"


def scan(values="mu, tau", work=EVENTS + WRITES):
    return TRUE + f"Parameters = {{{values}}}; {work}"


def dag(nodes, root=""):
    return TRUE + f"{root} Nodes = [{nodes}];"


@pytest.fixture
def worker(world):
    for name, year in (("a", 2025), ("b", 2025), ("c", 2026)):
        world.put(f"/raw/{name}", metadata={"Year": year})
    return Worker(world)


def run(worker, jdl, failing=()):
    """`failing` has positions. The subjobs of a split by files get their ids later."""
    parent = worker.world.submit(jdl)
    worker.run(failing=[parent + 1 + position for position in failing])
    return parent


def read(worker, pattern):
    """What a new reader gets, or why it gets nothing."""
    reader = run(worker, TRUE + f'InputData = "{pattern}";')
    return worker.read.get(reader) or worker.world.status(reader)["MinorStatus"]


def folders(world, parent, subjobs=False):
    records = world.wms.outputs.records(select(parent), subjobs).items
    return [(each["Folder"].removeprefix(f"{parent}/"), bool(each["Receipt"])) for each in records]


def made_from(world, worker, name):
    (file,) = world.wms.catalogue.records(ANA, name, "")["items"]
    return worker.read[file["JobID"]]


@sqlite_only
def test_each_value_is_merged_by_itself_through_a_restart(world, worker):
    work = 'Splittable = true; NbEvents = "%s"; EventsPerJob = 1; MergeFanIn = 2; MergeAssociative = true;'
    parent = world.submit(
        scan("3, 1", work + 'MergeExecutable = "/bin/add"; MergeArguments = "%s %(NbEvents)s";')
    )
    world.restart()
    given = {}
    while job := worker.start():
        attempt = worker.pilot.attempt(job)
        inputs = worker.pilot.inputs(job) if "merge" in attempt else []
        sources = dict.fromkeys(
            int(item["name"].split()[-1]) - parent - 1 for item in inputs if item.get("archive")
        )
        given[job - parent - 1] = attempt["arguments"] or attempt["environment"]["DIRAC_WMS_INDEX"], *sources
        worker.pilot.end(job, files={"output": inline(b"archive")})
    assert given == {
        0: ("0",),
        1: ("1",),
        2: ("2",),
        3: ("0",),
        4: (["3", "2"], 0, 1),
        5: (["3", "1"], 2),
        6: (["3", "3"], 4, 5),
        7: (["1", "1"], 3),
    }
    assert (world.state(parent), world.status(parent)["MinorStatus"]) == ("Outputready", "Merged")
    assert folders(world, parent) == [("3", True), ("1", True)]
    assert folders(world, parent, subjobs=True)[2:4] == [
        (f"3/{parent + 3}", False),
        (f"1/{parent + 4}", False),
    ]
    receipt = world.wms.receipts.page(ANA, parent + 8)
    assert receipt["of"] == {"JobID": parent, "Value": "1"}
    assert [(line["JobID"], line["Index"], line["FirstEvent"]) for line in receipt["items"]] == [
        (parent + 4, 0, 0)
    ]
    for other in (parent, parent + 1, parent + 5):
        with pytest.raises(Conflict, match="receipt"):
            world.wms.receipts.page(ANA, other)


def test_one_values_failure_leaves_the_other_merge_standing(world, worker):
    parent = run(worker, scan(), failing=[0])
    assert (
        world.state(parent) == "Failed"
        and "1 of its 2 merges succeeded" in world.status(parent)["MinorStatus"]
    )
    assert dict(folders(world, parent)) == {"tau": True} | {f"mu/{parent + n}": False for n in (1, 2, 5)}
    assert read(worker, "/p/tau/al*") == ["/p/tau/all"] and "incomplete" in read(worker, "/p/*/all")
    world.command(Reschedule, parent)
    assert worker.run()[:2] == [parent + 1, parent + 5] and world.status(parent + 6)["Attempts"] == 1
    assert world.state(parent) == "Outputready"
    assert made_from(world, worker, "/p/mu/all") == [f"/p/mu/{FIRST}/o", f"/p/mu/{THIRD}/o"]


@pytest.mark.parametrize(("failing", "state"), [([0, 2], "Outputready"), ([0, 1], "Failed")])
@sqlite_only
def test_the_fraction_that_must_succeed_is_each_values(world, worker, failing, state):
    parent = run(worker, scan(work=EVENTS + "MinSuccessFraction = 0.5;"), failing)
    assert (world.state(parent), world.state(parent + 6)) == (state, "Outputready")


def test_a_campaign_is_held_only_once_a_second_value_fails_too(world, worker):
    parent = world.submit(scan("1, 2, 3", "Splittable = true; NbEvents = 12; EventsPerJob = 1;"))
    worker.run(12, failing=range(parent, parent + 99))
    assert world.state(parent) == "Running"
    worker.run(1, failing=range(parent, parent + 99))
    assert world.state(parent) == "Held"


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ('InputData = "/raw/*";', {"2025": ["a", "c"], "2026": ["a", "c"]}),
        ('InputData = "/raw/*"; InputDataQuery = Year == %s;', {"2025": ["a"], "2026": ["c"]}),
    ],
)
@sqlite_only
def test_values_are_split_by_the_same_files_or_by_their_own(world, worker, files, expected):
    parent = world.submit(scan("2025, 2026", files + "FilesPerJob = 2;" + WRITES), hold="Query" in files)
    world.command(Release, parent)
    worker.run(1)
    world.restart()
    worker.run()
    assert world.state(parent) == "Outputready"
    for value, firsts in expected.items():
        assert made_from(world, worker, f"/p/{value}/all") == [f"/p/{value}/{name}/o" for name in firsts]
    assert made_from(world, worker, "/p/2025/a/o") == ["/raw/a", "/raw/b"]


@sqlite_only
def test_a_value_with_no_files_is_named(world, worker):
    with pytest.raises(BadInput, match="/other/"):
        world.submit(scan("raw, other", 'InputData = "/%s/*"; FilesPerJob = 1;'))
    parent = world.submit(scan("raw, other", 'InputData = "/%s/*"; FilesPerJob = 1;'), hold=True)
    world.command(Release, parent)
    world.settle()
    assert world.state(parent) == "Failed" and "the value 'other'" in world.status(parent)["MinorStatus"]


@sqlite_only
def test_subjobs_resolve_the_pattern_of_their_own_value(world, worker):
    parent = run(worker, scan("a, b", EVENTS + 'InputData = "/raw/%s*";'))
    assert [worker.read[parent + n] for n in (1, 2, 3, 4)] == [["/raw/a"]] * 2 + [["/raw/b"]] * 2


@sqlite_only
def test_a_merge_inherits_from_its_own_values_files(world, worker):
    files = 'InputData = "/raw/*"; InputDataQuery = Year == %s; FilesPerJob = 1; InheritMetadata = {"Year"};'
    run(worker, scan("2025, 2026", files + WRITES + 'OutputMetadata = [Tag = "y%s"];'))
    merged = world.wms.catalogue.records(ANA, "/p/*/all", "")["items"]
    assert [file["Metadata"] for file in merged] == [{"Year": n, "Tag": f"y{n}"} for n in (2025, 2026)]


@pytest.mark.parametrize(
    ("work", "is_archived"), [(EVENTS, True), ('InputData = "/raw/[ac]"; FilesPerJob = 1;', False)]
)
def test_a_values_result_stands_once_and_is_replaced_alone(world, worker, work, is_archived):
    first = world.submit(scan(work=work + WRITES))
    with pytest.raises(Conflict):
        world.submit(scan(work=work + WRITES))
    worker.run()
    if is_archived:
        delete(world, first)
    regrouped = work.replace("PerJob = ", "PerJob = 1") + WRITES
    with pytest.raises(Conflict, match="/p/tau/"):
        world.submit(scan("e, tau", regrouped))
    with pytest.raises(Conflict, match="covers none or only a part"):
        world.submit(scan("tau", regrouped.replace("= 4", "= 2").replace("[ac]", "a*") + REPLACE))
    kept = listed(world, "/p/mu/")
    again = run(worker, scan("e, tau", regrouped + REPLACE))
    assert world.state(again) == "Outputready" and listed(world, "/p/mu/") == kept
    assert len(read(worker, "/p/tau/**/o")) == 1 and len(read(worker, "/p/**/o")) == 4
    assert read(worker, "/p/*/all") == ["/p/e/all", "/p/mu/all", "/p/tau/all"]


@sqlite_only
def test_a_replacement_with_no_merge_drops_only_its_own_values_merged_file(world, worker):
    run(worker, scan())
    run(worker, scan("mu", EVENTS + 'OutputData = "o"; OutputPath = "/p";' + REPLACE))
    assert listed(world, "/p/*/all") == ["/p/tau/all"]


@sqlite_only
def test_a_value_that_is_no_plain_word_never_shares_a_folder_with_another(world, worker):
    parent = run(worker, scan('"a b"'))
    run(worker, scan('"a/b"', EVENTS + WRITES + REPLACE))
    assert len(listed(world, "/p/*/all")) == 2 and folders(world, parent) == [("000000", True)]


@sqlite_only
def test_a_pattern_may_not_count_a_value_twice(world, worker):
    run(worker, scan())
    assert "the merged file /p/mu/all and its part" in read(worker, "/p/mu/**")
    assert read(worker, "/p/[mt]*/[ae]*") == ["/p/mu/all", "/p/tau/all"]
    run(worker, TRUE + EVENTS + 'OutputData = "o"; OutputPath = "/p";')
    assert "split in two ways" in read(worker, "/p/**/o")


@sqlite_only
def test_a_fetched_merge_lets_only_its_own_subjobs_output_go(world):
    parent = world.submit(scan(work=EVENTS.replace("= 4", "= 6") + "MergeFanIn = 2;"))
    pilot, jobs = world.pilot(), range(parent + 1, parent + 13)
    while taken := pilot.take():
        pilot.end(taken[0], files={"stdout": inline(b"text")})
    fetch(world, parent + 9)
    records = [world.status(job) for job in jobs]
    world.wms.job_monitor.fetches.describe(ANA, records)
    of_mu = [parent + n for n in (1, 2, 3, 7, 8, 9)]
    assert [each["JobID"] for each in records if "OutputExpires" in each] == of_mu
    for _ in range(2):
        jump(world, 31 * DAY)
    for job in jobs:
        if job in of_mu:
            with pytest.raises(NotFound):
                world.wms.outputs.log(ANA, job, "stdout")
        else:
            assert world.wms.outputs.log(ANA, job, "stdout")["data"] == b"text"
    assert folders(world, parent) == [("mu", False), ("tau", True)]
    assert len(world.wms.receipts.page(ANA, parent + 12)["items"]) == 3


CHAIN = (
    f'sim = [{EVENTS} OutputData = "o"; OutputPath = "/d/sim"];'
    'sel = [InputData = {"/d/sim/*/o", "/raw/[a]"}; FilesPerJob = 1;'
    '  OutputData = "s"; OutputPath = "/d/sel"];'
    'fit = [InputData = "/d/sel/**/s"; FilesPerJob = 2; OutputData = "f"; OutputPath = "/d/fit";'
    '  MergeExecutable = "/bin/add"; MergeOutputData = "all"; MergeOutputSandbox = "plot"];'
    'end = [InputData = {"/d/fit/all", "/d/sel/**/s"}; InputSandbox = root.nodes.fit.MergeOutputSandbox];'
    "Dependencies = {{sim, sel}, {sel, fit}, {fit, end}}"
)


@sqlite_only
def test_nodes_are_split_by_the_files_of_earlier_nodes_and_wait_for_all_of_them(world, worker):
    selected = [f"/d/sel/d/sim/{FIRST}/o/s", f"/d/sel/d/sim/{THIRD}/o/s", "/d/sel/raw/a/s"]
    for more in ("", REPLACE):
        parent, names = world.submit(dag(CHAIN, more)), []
        while job := worker.start():
            names.append(world.status(job)["JobName"])
            # The pilot has one core, so the next node would show here if it didn't wait.
            assert world.status(parent)["Subjobs"].get("Waiting", 0) == {
                "sim": 2, "sel": 3, "fit": 2
            }.get(names[-1], 1) - names.count(names[-1])  # fmt: skip
            if names[-1] == "end":
                (taken,) = (item for item in worker.pilot.inputs(job) if item.get("members"))
                assert (taken["members"], worker.read[job]) == (["plot"], ["/d/fit/all", *selected])
            files = dict.fromkeys(worker.pilot.attempt(job).get("output_data", ()), str(job).encode())
            stored = store(worker.pilot, job, files) if files else []
            worker.pilot.end(job, stored=stored, files={"output": inline(b"archive")})
        assert names == [*["sim"] * 2, "sim (merge)", *["sel"] * 3, *["fit"] * 2, "fit (merge)", "end"]
        assert world.state(parent) == "Outputready"
        parts = made_from(world, worker, "/d/fit/all")
        assert [name for part in parts for name in made_from(world, worker, part)] == selected
        assert {"sim", "fit", "end"} < dict(folders(world, parent)).keys()


@pytest.mark.parametrize("merge", ["", "Merge = true"])
def test_a_failed_subjob_of_a_node_fails_the_later_nodes_until_it_is_rescheduled(world, worker, merge):
    nodes = f"late = [{EVENTS}]; early = [Parameters = 3; {merge}]; Dependencies = {{{{early, late}}}}"
    parent = run(worker, dag(nodes), failing=[3])
    assert [world.state(job) for job in (parent, parent + 1, parent + 2)] == ["Failed"] * 3
    world.command(Reschedule, parent + 4)
    worker.run()
    assert world.state(parent) == "Outputready"


@sqlite_only
def test_a_node_with_no_merge_must_succeed_whole(world, worker):
    parent = run(worker, dag(f"a = [{EVENTS}]; b = [Parameters = 2]"), failing=[2])
    assert (world.state(parent), world.state(parent + 5)) == ("Failed", "Outputready")


@sqlite_only
def test_a_split_node_reads_an_earlier_nodes_files_but_not_its_siblings(world, worker):
    nodes = (
        'a = [OutputData = "o"; OutputPath = "/d/a"];'
        f'b = [{EVENTS} InputData = "/d/**/o"; OutputData = "o"; OutputPath = "/d/b"];'
        "Dependencies = {{a, b}}"
    )
    parent = run(worker, dag(nodes))
    assert [worker.read[parent + n] for n in (2, 3)] == [["/d/a/o"]] * 2


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [("/d/**/o", "both /d/old/o and what an earlier node"), ("/d/a/**", "and its parts")],
)
@sqlite_only
def test_a_nodes_pattern_may_not_count_earlier_work_twice(world, pattern, cause):
    world.put("/d/old/o")
    nodes = (
        f'a = [{EVENTS} OutputData = "o"; OutputPath = "/d/a";'
        '  MergeExecutable = "/m"; MergeOutputData = "all"];'
        f'b = [InputData = "{pattern}"; FilesPerJob = 1]; Dependencies = {{{{a, b}}}}'
    )
    with pytest.raises(BadInput, match=cause):
        world.submit(dag(nodes))


@sqlite_only
def test_a_killed_dag_can_be_submitted_again(world, worker):
    first = world.submit(dag(CHAIN))
    worker.run(1)
    world.command(Kill, first)
    again = world.submit(dag(CHAIN, REPLACE))
    worker.run()
    assert (world.state(first), world.state(again)) == ("Killed", "Outputready")


@sqlite_only
def test_a_subjob_is_a_straggler_only_among_those_of_its_value(world):
    parent = world.submit(scan("1, 2", "Splittable = true; NbEvents = 20; EventsPerJob = 1;"))
    pilot = world.pilot(40)
    jobs = sorted(pilot.take())
    for job in jobs:
        pilot.report(job, "started")
    pilot.sync(free=False)
    world.now += 100
    # One of the first value hangs. The second value may simply be the costlier.
    for job in jobs[:19]:
        pilot.end(job, send=False, wall_seconds=1.0)
    pilot.sync(free=False)
    world.now += 900
    assert [each["JobID"] for each in world.status(parent)["Stragglers"]["Worst"]] == [jobs[19]]


@sqlite_only
def test_a_replaced_file_redoes_only_the_values_that_read_it(world, worker):
    farm = Farm(world)
    parent = world.submit(scan("a, b", 'InputData = {"/raw/%s", "/raw/c"}; FilesPerJob = 1;' + WRITES))
    farm.run()
    world.put("/raw/b", b"new", overwrite=True)
    redo(world, "/raw/b")
    assert [world.status(job)["JobName"] for job in farm.run()] == ["b", "b (merge)"]
    assert (farm.result("/p/a/all"), farm.result("/p/b/all")) == ("xx", "newx")
    assert (world.state(parent), world.status(parent)["MinorStatus"]) == ("Outputready", "Merged")


@pytest.mark.parametrize("work", [EVENTS, 'InputData = "/raw/[ab]"; FilesPerJob = 1;'])
@sqlite_only
def test_a_mend_of_the_failed_reaches_them_with_their_own_value(world, worker, work):
    parent = run(worker, scan(work=work + 'Merge = true; Arguments = "old %s %n";'), failing=[3])
    world.wms.mender.mend(
        ANA, parent, Wish(scan(work=work + 'Merge = true; Arguments = "new %s %n";'), False, {}, "")
    )
    job = worker.start()
    assert worker.pilot.attempt(job)["arguments"] == ["new", "tau", "1"]
    worker.finish(job)
    assert worker.run() == [parent + 6] and world.state(parent) == "Outputready"


@sqlite_only
def test_a_values_late_subjob_gets_a_second_attempt(world):
    tail = Tail(world, "Parameters = {mu}; Splittable = true; NbEvents = 4; EventsPerJob = 1;").doubled()
    tail.other.end(tail.job)
    Worker(world).run()
    assert folders(world, tail.parent) == [("mu", True)]
    assert world.wms.receipts.page(ANA, tail.parent + 5)["items"][0]["Attempt"] == 2
