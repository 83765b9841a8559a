"""A job gets all of its input."""

import pytest

from dirac_wms.core.errors import BadInput, Conflict, NotFound
from dirac_wms.core.identity import Caller, Role
from dirac_wms.core.limits import UPLOAD_SILENCE_SECONDS
from dirac_wms.db.counters import set_counter
from dirac_wms.db.tables import data_tables
from dirac_wms.services.control.service import Kill, Release, Reschedule
from dirac_wms.services.data.input_patterns import patterns
from dirac_wms.services.data.output_names import naming
from tests.support.archive import delete, live_ids
from tests.support.catalogue import Worker, listed
from tests.support.services import ANA, BOB, TRUE

pytestmark = pytest.mark.same_sql

READS = TRUE + 'InputData = "/d/*.txt";'
MAKES = TRUE + 'Parameters = {"a", "b", "c"}; OutputData = "%s.txt"; OutputPath = "/d";'
ALL = ["/d/a.txt", "/d/b.txt", "/d/c.txt"]
UPLOAD = "u" * 16
shapes = pytest.mark.parametrize("shape", ["", "FilesPerJob = 100;", "Parameters = 1;"])


def writes(name, folder="/d"):
    return f'OutputData = "{name}"; OutputPath = "{folder}";'


def input_of(worker, job):
    """Of the job, or of its one subjob."""
    (names,) = (
        names for ran, names in worker.read.items() if job in (ran, worker.world.status(ran).get("ParentID"))
    )
    return names


def reason(world, job):
    return world.wms.why.job(ANA, job)["Causes"][0]["Reason"]


def send(world, name, data=b"x"):
    world.upload(data, lambda upload: world.wms.catalogue.add_to_upload(ANA, UPLOAD, name, "", upload))


def test_subjobs_with_one_pattern_read_the_same_files(world):
    world.put(ALL[0])
    parent, worker = world.submit(READS + "Parameters = 2;", hold=True), Worker(world)
    world.command(Release, parent + 1)
    assert worker.run() == [parent + 1]
    world.put(ALL[1])
    world.command(Release, parent)
    worker.run()
    assert worker.read == {parent + 1: ALL[:1], parent + 2: ALL[:1]}


@shapes
def test_a_pattern_with_nothing_to_wait_for_is_refused(world, shape):
    world.submit(MAKES, Caller(Role.USER, "sam", "others"))
    world.submit(TRUE + writes("a.root"))
    with pytest.raises(BadInput, match=r"/d/\*.txt.*DependsOn.*--hold"):
        world.submit(READS + shape + writes("own.txt"))


@shapes
@pytest.mark.parametrize("batch_jobs", [1, 500])
def test_a_pattern_waits_for_its_producer(world, monkeypatch, shape, batch_jobs):
    monkeypatch.setattr(naming, "BATCH_JOBS", batch_jobs)
    monkeypatch.setattr(patterns, "_WATCHED", 2)
    world.put("/d/0.txt")
    maker, worker = world.submit(MAKES, BOB, settle=False), Worker(world)
    job = world.submit(READS + shape + "Priority = 9;")
    worker.run(2)
    assert reason(world, job) == f"Waiting for job {maker}, which may still add to /d/*.txt"
    worker.run()
    assert input_of(worker, job) == ["/d/0.txt", *ALL]


def test_three_stages_can_be_submitted_together(world):
    world.submit(MAKES, settle=False)
    world.submit(READS + "FilesPerJob = 2;" + writes("h.root", "/e"), settle=False)
    last, worker = world.submit(TRUE + 'InputData = "/e/*/*.root";'), Worker(world)
    worker.run()
    assert worker.read[last] == ["/e/a.txt/h.root", "/e/c.txt/h.root"]


@shapes
@pytest.mark.parametrize("is_submitted_first", [True, False])
def test_a_gap_fails_the_reader_until_it_is_filled(world, shape, is_submitted_first):
    maker, worker = world.submit(MAKES), Worker(world)
    job = is_submitted_first and world.submit(READS + shape)
    worker.run(failing=[maker + 2])
    job = job or world.submit(READS + shape)
    assert world.state(job) == "Failed"
    assert f"job {maker + 2} failed without writing /d/b.txt" in world.status(job)["MinorStatus"]
    partial = world.submit(READS + shape + "AllowPartialInput = true;")
    worker.run()
    assert input_of(worker, partial) == ["/d/a.txt", "/d/c.txt"]
    world.command(Reschedule, maker)
    worker.run()
    assert input_of(worker, job) == ALL


def test_a_gap_can_be_filled_by_another_job_or_by_hand(world):
    maker, worker = world.submit(MAKES), Worker(world)
    worker.run(failing=[maker + 2, maker + 3])
    world.submit(TRUE + writes("b.txt"))
    world.put("/d/c.txt")
    job = world.submit(READS)
    worker.run()
    assert worker.read[job] == ALL


def test_a_gap_outlasts_archiving_until_its_owner_gives_it_up(world):
    worker, catalogue = Worker(world), world.wms.catalogue
    idle, maker = world.submit(TRUE + writes("none*.txt")), world.submit(MAKES)
    worker.finish(worker.start(), {})
    worker.run(failing=[maker + 1])
    delete(world, idle, maker)
    world.settle()
    assert live_ids(world) == []
    job = world.submit(READS)
    assert "without writing /d/a.txt" in world.status(job)["MinorStatus"]
    with pytest.raises(NotFound):
        catalogue.remove_gaps(BOB, "/d/")
    assert catalogue.remove_gaps(ANA, "/d/") == 1
    world.command(Reschedule, job)
    worker.run()
    assert worker.read[job] == ALL[1:]


@pytest.mark.parametrize(
    "producer", [MAKES, TRUE + 'InputData = "/raw/*"; FilesPerJob = 1;' + writes("#alienfilename#")]
)
def test_a_producer_from_before_the_upgrade_is_waited_for(world, producer):
    for name in ALL:
        world.put(name.replace("/d", "/raw"))
    maker = world.submit(producer)
    Worker(world).run(1)

    def forget(tx):
        for table in (data_tables.producers, data_tables.claims, data_tables.covers):
            tx.execute(table.delete())
        set_counter(tx, "unclaimed", maker + 3)

    world.database.write(forget)
    world.restart()
    with pytest.raises(Conflict, match=f"job {maker} will write"):
        world.submit(TRUE + writes("c.txt"))
    job, worker = world.submit(READS + "Priority = 9;"), Worker(world)
    worker.run()
    assert worker.read[job] == ALL


def test_a_killed_producer_fails_only_those_that_counted_on_it(world):
    world.put("/d/0.txt")
    maker, early = world.submit(MAKES), world.submit(READS)
    world.command(Kill, maker)
    late = world.submit(READS)
    assert (world.state(early), world.state(late)) == ("Failed", "Waiting")
    assert "was killed" in world.status(early)["MinorStatus"]


def test_who_depends_on_a_campaign_takes_the_gaps_that_it_allows(world):
    maker, worker = world.submit(MAKES + "Merge = true; MinSuccessFraction = 0.5;"), Worker(world)
    asked, unasked = world.submit(READS + f"DependsOn = {maker};"), world.submit(READS)
    worker.run(failing=[maker + 1])
    assert (worker.read[asked], world.state(unasked)) == (ALL[1:], "Failed")


@shapes
def test_a_pattern_that_still_matches_nothing_fails(world, shape):
    job = world.submit(READS + shape + f"DependsOn = {world.submit()};")
    Worker(world).run()
    assert world.state(job) == "Failed"
    assert "No file matches its input /d/*.txt" in world.status(job)["MinorStatus"]


@shapes
@pytest.mark.parametrize("way", ["hold", "NotBefore"])
def test_a_job_that_starts_later_reads_what_is_there_by_then(world, shape, way):
    later = f"NotBefore = {int(world.now) + 20};" * (way == "NotBefore")
    job, worker = world.submit(READS + shape + later, hold=way == "hold"), Worker(world)
    for name in ALL:
        world.put(name)
        world.settle()
    world.command(Release, job)
    world.now += 20
    worker.run()
    assert input_of(worker, job) == ALL


def test_a_job_never_reads_its_own_output(world):
    world.put(ALL[0])
    worker = Worker(world)
    for more in ("", "ReplaceOutput = true;"):
        job = world.submit(READS + writes("sum.txt") + more)
        assert (worker.run(), worker.read[job]) == ([job], ALL[:1])
    world.submit(READS + "Parameters = 2;" + writes("part%n.txt"))
    assert [worker.read[job] for job in worker.run()] == [["/d/a.txt", "/d/sum.txt"]] * 2


@pytest.mark.parametrize("need", ['InputData = "/d/*.txt";', 'InputData = "/d/sum.txt";', "DependsOn = 1;"])
def test_two_jobs_never_wait_for_each_other(world, need):
    world.put(ALL[0])
    first = world.submit(READS + writes("sum.txt"), settle=False)
    second, worker = world.submit(TRUE + need + writes("plot.txt")), Worker(world)
    assert worker.run() == [first, second]
    assert worker.read[first] == ALL[:1]


@pytest.mark.parametrize("size", [1, 2, 4])
@pytest.mark.parametrize("settle", [False, True])
@pytest.mark.parametrize("step", [1, -1])
def test_jobs_that_each_name_the_next_ones_output_fail(world, size, settle, step):
    ring = [
        world.submit(TRUE + f'InputData = "/d/{(n + step) % size}";' + writes(n), settle=settle)
        for n in range(size)
    ]
    world.settle()
    for job in ring:
        assert world.state(job) == "Failed"
        assert "can never come" in world.status(job)["MinorStatus"]
    world.put("/d/0")
    if size > 1:
        world.command(Reschedule, *ring[1:])
        assert sorted(Worker(world).run()) == ring[1:]


@pytest.mark.parametrize("need", ['InputData = "/d/b";', 'InputSandbox = "LFN:/d/b";'])
@pytest.mark.parametrize("shape", ["", "Parameters = 1;"])
def test_a_job_that_names_the_output_of_its_dependant_fails(world, need, shape):
    first = world.submit(TRUE + need + shape)
    second = world.submit(TRUE + f"DependsOn = {first};" + writes("b"))
    assert (world.state(first), world.state(second)) == ("Failed", "Failed")
    assert f"/d/b can never come: job {second}" in world.status(first)["MinorStatus"]


def test_a_node_that_names_the_output_of_its_successor_fails(world):
    nodes = f'a = [{writes("a")}]; b = [InputData = "/d/a"]'
    dag = world.submit(TRUE + f'Type = "DAG"; Nodes = [{nodes}]; Dependencies = {{{{b, a}}}};')
    assert world.state(dag) == "Failed"


def test_a_job_may_name_the_output_of_a_later_one_whose_pattern_matches_its_own(world):
    world.put(ALL[0])
    first = world.submit(TRUE + 'InputData = "/d/sum.txt";' + writes("plot.txt"))
    second = world.submit(READS + writes("sum.txt"))
    assert Worker(world).run() == [second, first]


def test_a_node_waits_for_the_siblings_that_supply_it_but_not_for_its_successors(world):
    nodes = f'b = [InputData = "/d/*.txt"]; a = [{writes("a.txt")}]; c = [{writes("c.txt")}]'
    dag, worker = (
        world.submit(TRUE + f'Type = "DAG"; Nodes = [{nodes}]; Dependencies = {{{{b, c}}}};'),
        Worker(world),
    )
    assert worker.run() == [dag + 2, dag + 1, dag + 3]
    assert worker.read[dag + 1] == ALL[:1]


def test_a_pattern_never_takes_a_merged_file_with_its_parts(world):
    world.submit(MAKES + 'Merge = true; MergeOutputData = "all.txt";')
    both, parts, worker = world.submit(READS), world.submit(READS.replace("*", "?")), Worker(world)
    worker.run()
    assert "both the merged file /d/all.txt and its part" in world.status(both)["MinorStatus"]
    assert (world.state(both), worker.read[parts]) == ("Failed", ALL)


def test_a_named_file_waits_for_an_earlier_job_that_replaces_it(world):
    world.put(ALL[0])
    maker = world.submit(TRUE + writes("a.txt") + "ReplaceOutput = true;")
    job = world.submit(TRUE + f'InputData = "{ALL[0]}"; Priority = 9;')
    assert Worker(world).run() == [maker, job]


@pytest.mark.parametrize("removed_first", [False, True])
def test_a_campaign_never_mixes_old_and_new_input_unasked(world, removed_first):
    for name in ALL:
        world.put(name, b"old")
    parent, worker = world.submit(READS + "FilesPerJob = 1;"), Worker(world)
    worker.run(1)
    if removed_first:
        world.wms.catalogue.remove(ANA, ALL)
    for name, data in zip(ALL, (b"new", b"new", b"old"), strict=True):
        world.put(name, data, overwrite=True)
    world.now += 7200
    worker.run()
    assert world.status(parent)["Subjobs"] == {"Outputready": 2, "Failed": 1}
    assert "/d/b.txt was replaced" in world.status(parent)["MinorStatus"]
    world.command(Reschedule, parent)
    worker.run()
    assert world.state(parent) == "Outputready"


def test_a_job_that_a_pilot_already_holds_is_not_given_a_replaced_file(world):
    world.put(ALL[0], b"old")
    job, pilot = world.submit(READS), world.pilot()
    pilot.take()
    world.put(ALL[0], b"new", overwrite=True)
    assert [item["places"] for item in pilot.inputs(job)] == [[]]
    pilot.end(job, "lost")
    assert world.state(job) == "Failed"
    assert "/d/a.txt was replaced" in world.status(job)["MinorStatus"]


@shapes
def test_an_upload_appears_whole_and_a_pattern_waits_for_it(world, shape):
    catalogue = world.wms.catalogue
    catalogue.begin_upload(ANA, UPLOAD, "/d/", False)
    job = world.submit(READS + shape)
    for name in ALL:
        send(world, name)
        world.now += UPLOAD_SILENCE_SECONDS - 1
        world.settle()
    assert (listed(world), reason(world, job)) == ([], "Waiting for ana's upload to /d/")
    with pytest.raises(Conflict, match="3 files, and not 4"):
        catalogue.finish_upload(ANA, UPLOAD, 4)
    with pytest.raises(NotFound):
        catalogue.finish_upload(BOB, UPLOAD, 3)
    for _ in range(2):
        catalogue.finish_upload(ANA, UPLOAD, 3)
    worker = Worker(world)
    worker.run()
    assert input_of(worker, job) == ALL
    world.now += 7200
    world.settle()
    assert (world.rows(data_tables.uploads), len(stored_files(world))) == ([], 3)


def stored_files(world):
    return [path for path in (world.folder / "data").rglob("*") if path.is_file()]


def test_an_abandoned_upload_leaves_nothing(world):
    world.wms.catalogue.begin_upload(ANA, UPLOAD, "/d/", False)
    send(world, ALL[0])
    job = world.submit(READS)
    for seconds in (UPLOAD_SILENCE_SECONDS + 1, 3601):
        world.now += seconds
        world.settle()
        assert (world.state(job), listed(world)) == ("Failed", [])
    assert (world.rows(data_tables.uploads), stored_files(world)) == ([], [])
    with pytest.raises(NotFound, match="put them again"):
        send(world, ALL[1])


def test_an_upload_that_meets_a_taken_name_at_its_end_enters_nothing(world):
    world.wms.catalogue.begin_upload(ANA, UPLOAD, "/d/", False)
    for name in ALL:
        send(world, name)
    world.put(ALL[2], b"other")
    with pytest.raises(Conflict, match="exists already"):
        world.wms.catalogue.finish_upload(ANA, UPLOAD, 3)
    assert listed(world) == ALL[2:]


@shapes
def test_an_upload_that_comes_during_a_scan_is_seen_whole(world, monkeypatch, shape):
    world.put(ALL[0])
    job, real = world.submit(READS + shape, settle=False), patterns.scan_files

    def scan_then_put(*arguments):
        yield from real(*arguments)
        for name in ALL[len(listed(world)) :]:
            world.put(name)

    monkeypatch.setattr(patterns, "scan_files", scan_then_put)
    worker = Worker(world)
    worker.run()
    assert input_of(worker, job) == ALL
