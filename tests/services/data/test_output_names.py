"""A result stands once."""

import threading

import pytest

from dirac_wms.core.errors import BadInput, Conflict, NotPermitted
from dirac_wms.db.tables import data_tables
from dirac_wms.services.control.service import Kill, Reschedule
from dirac_wms.services.data.output_names import naming
from tests.support.archive import delete
from tests.support.catalogue import Worker, content, listed
from tests.support.services import ANA, BOB, TRUE

HOME = "/users/user/ana"
ONE = TRUE + 'OutputData = "o"; OutputPath = "/p";'
REPLACE = "ReplaceOutput = true;"
SELECT = (
    TRUE + 'InputData = "/raw/*"; FilesPerJob = 1; OutputData = "sel_#alienfilename#"; OutputPath = "/p";'
)


def events(total, each, first=0):
    return ONE + f"Splittable = true; NbEvents = {total}; EventsPerJob = {each}; FirstEvent = {first};"


def by_files(each, pattern="/raw/*"):
    return ONE + f'InputData = "{pattern}"; FilesPerJob = {each};'


def put_raw(world, names="abcd"):
    for name in names:
        world.put(f"/raw/{name}")


def cause(world, job):
    record = world.status(job)
    assert record["Status"] == "Failed"
    return record["MinorStatus"]


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(naming, "BATCH_JOBS", 2)


@pytest.mark.parametrize(
    ("jdl", "names"),
    [
        (TRUE + 'OutputData = "o";', [f"{HOME}/1/o"]),
        (TRUE + 'OutputData = "o"; OutputPath = "mine/x";', [f"{HOME}/mine/x/o"]),
        (TRUE + 'OutputData = "o"; Parameters = {"mu", "e"};', [f"{HOME}/1/e/o", f"{HOME}/1/mu/o"]),
        (TRUE + 'OutputData = "o%n"; Parameters = 2;', [f"{HOME}/1/o0", f"{HOME}/1/o1"]),
        (TRUE + 'OutputData = "o"; OutputPath = "/p/%j"; Parameters = 2;', ["/p/2/o", "/p/3/o"]),
        (TRUE + 'OutputData = "d%n/o"; OutputPath = "/p"; Parameters = {7, 8};', ["/p/7/o", "/p/8/o"]),
        (ONE + 'Parameters = {"a/b", "c"};', ["/p/000000/o", "/p/000001/o"]),
        (ONE + 'Parameters = {"only"};', ["/p/only/o"]),
        (ONE + 'Split = "production:9-10";', ["/p/000009/o", "/p/000010/o"]),
        (ONE + 'Type = "DAG"; Nodes = [a = []; b = []];', ["/p/a/o", "/p/b/o"]),
        (events(200, 100, 400), ["/p/events-000000000000400/o", "/p/events-000000000000500/o"]),
        (by_files(2, "/raw/**"), ["/p/a/o", "/p/sub/a/o"]),
        (SELECT, ["/p/sel_a", "/p/sel_b"]),
    ],
)
def test_a_name_follows_from_what_the_job_covers(world, jdl, names):
    put_raw(world, ["a", "b", "sub/a"])
    job = world.submit(jdl)
    Worker(world).run()
    assert world.state(job) == "Outputready"
    assert [name for name in listed(world) if not name.startswith("/raw")] == names
    assert world.rows(data_tables.claims) == []


@pytest.mark.parametrize(
    "jdl",
    [
        ONE,
        SELECT,
        events(400, 100),
        by_files(2),
        ONE + "Parameters = 7;",
        TRUE + 'OutputData = "*.txt"; OutputPath = "/p";',
        TRUE + 'OutputData = "LFN:/p/o";',
        TRUE
        + 'Parameters = 2; OutputData = "o%j"; OutputPath = "/p"; Merge = true; MergeOutputData = "all";',
    ],
)
def test_the_same_jdl_is_refused_the_second_time(world, small_batches, jdl):
    put_raw(world)
    first = world.submit(jdl, settle=False, request_id="r")
    for caller in (ANA, BOB):
        with pytest.raises(Conflict, match=f"/p/.* job {first} will"):
            world.submit(jdl, caller)
    Worker(world).run()
    made = listed(world, "/p")
    with pytest.raises(Conflict, match=r"/p/.* exists already, made by job .*ReplaceOutput = true"):
        world.submit(jdl)
    with pytest.raises(Conflict, match="belongs to ana"):
        world.submit(jdl + REPLACE, BOB)
    assert world.submit(jdl, request_id="r") == first
    world.wms.catalogue.remove(ANA, made)
    assert world.state(world.submit(jdl)) == "Waiting"


def test_of_many_that_are_sent_at_once_one_is_accepted(world):
    outcomes = []

    def send(request_id):
        try:
            outcomes.append((request_id, world.submit(ONE, settle=False, request_id=request_id)))
        except Conflict:
            outcomes.append((request_id, None))

    threads = [threading.Thread(target=send, args=[f"r{number % 3}"]) for number in range(9)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    accepted = [outcome for outcome in outcomes if outcome[1]]
    assert (len(outcomes), len(accepted), len(set(accepted))) == (9, 3, 1)


@pytest.mark.parametrize(
    ("first", "second", "is_refused"),
    [("*.txt", "a.txt", True), ("a.txt", "?.t*", True), ("a*", "*z", True), ("*.txt", "*.root", False)],
)
def test_a_glob_takes_every_name_that_it_matches(world, first, second, is_refused):
    world.submit(ONE.replace('"o"', f'"{first}"'))
    if is_refused:
        with pytest.raises(Conflict):
            world.submit(ONE.replace('"o"', f'"{second}"'))
    else:
        assert world.state(world.submit(ONE.replace('"o"', f'"{second}"'))) == "Waiting"


@pytest.mark.parametrize(
    ("jdl", "words"),
    [
        (SELECT.replace("/raw/*", "/raw/**"), "both subjob 0 and subjob 1 would write /p/sel_a"),
        (TRUE + 'Parameters = 2; OutputData = "LFN:/p/o";', "both subjob 0 and subjob 1"),
        (TRUE + 'OutputData = {"a/o", "b/o"};', "both a/o and b/o"),
        (ONE + 'Parameters = {"all"}; Merge = true; MergeOutputData = "all";', "subjob 0 and the merge"),
        (TRUE + f'OutputData = "o"; OutputPath = "/p/{"x" * 300}";', "a part of 300 bytes"),
        (TRUE + f'InputData = "/p/{"é" * 150}";', "a part of 300 bytes"),
    ],
)
def test_names_that_cannot_work_are_refused(world, jdl, words):
    put_raw(world, ["a", "sub/a"])
    with pytest.raises(BadInput, match=words):
        world.submit(jdl)


def test_diracs_home_folders(world):
    world.put("/vo/user/a/ana/r.txt")
    assert world.state(world.submit(TRUE + 'OutputData = "LFN:/vo/user/a/ana/s.txt";')) == "Waiting"
    with pytest.raises(NotPermitted, match="another user, ana"):
        world.put("/vo/user/a/ana/t.txt", caller=BOB)


def test_a_campaign_whose_names_are_known_later_fails_before_any_subjob_runs(world):
    first = world.submit()
    parent = world.submit(SELECT + f"DependsOn = {first};")
    with pytest.raises(Conflict, match=f"job {parent} will make"):
        world.submit(SELECT + f"DependsOn = {first};")
    put_raw(world)
    world.put("/p/sel_d")
    worker = Worker(world)
    assert worker.run() == [first]
    assert "/p/sel_d exists already" in cause(world, parent)
    world.wms.catalogue.remove(ANA, ["/p/sel_d"])
    world.command(Reschedule, parent)
    assert len(worker.run()) == 4


def test_a_large_campaign_claims_all_its_names_before_it_is_split_even_across_a_restart(world, small_batches):
    parent = world.submit(ONE + "Parameters = 10; ParameterStart = 0; ParameterStep = 1;", settle=False)
    world.wms.splitter.run_once()
    world.restart()
    world.settle()
    assert world.status(parent)["Subjobs"] == {"Waiting": 10}
    assert sorted(row.name for row in world.rows(data_tables.claims)) == [f"/p/{n}/o" for n in range(10)]


@pytest.mark.parametrize("is_finished", [False, True])
@pytest.mark.parametrize(
    ("first", "second"), [(events(400, 400), events(100, 100, 100)), (by_files(4), by_files(1, "/raw/c"))]
)
def test_the_same_events_or_files_are_refused_under_other_names(world, first, second, is_finished):
    put_raw(world)
    world.submit(first)
    if is_finished:
        Worker(world).run()
    with pytest.raises(Conflict, match=r"events 0 to 399|/raw/[ac]"):
        world.submit(second)
    with pytest.raises(Conflict, match="only a part" if is_finished else "count twice"):
        world.submit(second + REPLACE)


def test_more_parameters_never_repeat_the_first_ones_under_wider_names(world):
    jdl, worker = ONE.replace('"o"', '"o%n"'), Worker(world)
    world.submit(jdl + "Parameters = 2;")
    worker.run()
    with pytest.raises(Conflict, match="/p/o0 holds the result for the parameter"):
        world.submit(jdl + "Parameters = 11;")
    world.submit(jdl + "Parameters = 11;" + REPLACE)
    worker.run()
    assert listed(world) == [f"/p/o{n:02}" for n in range(11)]


def test_a_taken_name_at_the_far_end_of_a_large_campaign_is_refused(world, small_batches):
    world.put("/p/000099/o")
    with pytest.raises(Conflict, match="/p/000099/o exists"):
        world.submit(ONE + "Parameters = 100;")


def test_the_copy_of_an_archived_job_has_its_names_checked(world):
    job, worker = world.submit(ONE), Worker(world)
    worker.run()
    delete(world, job)
    (refusal,) = world.command(Reschedule, job)["refused"]
    assert "/p/o exists already" in refusal["Reason"]
    world.wms.catalogue.remove(ANA, ["/p/o"])
    (copy,) = world.command(Reschedule, job)["copies"]
    assert (worker.run(), listed(world)) == ([copy["CopyID"]], ["/p/o"])


def test_a_sample_can_be_extended(world):
    for first in (0, 200):
        world.submit(events(200, 100, first))
    Worker(world).run()
    assert [int(name.split("/")[2][7:]) for name in listed(world)] == [0, 100, 200, 300]


@pytest.mark.parametrize(
    ("old", "new", "count"),
    [
        (events(400, 100), events(400, 200), 2),
        (events(400, 200), events(400, 80), 5),
        (by_files(1), by_files(3), 2),
        (by_files(1).replace('"o"', '"o%n"'), by_files(2).replace('"o"', '"o%n"'), 2),
        (ONE, ONE, 1),
    ],
)
def test_replace_output_leaves_only_the_new_result(world, old, new, count):
    put_raw(world)
    worker = Worker(world)
    world.submit(old)
    worker.run()
    before = listed(world, "/p")
    job = world.submit(new + REPLACE)
    assert listed(world, "/p") == before
    worker.run()
    makers = [int(content(world, name)) for name in listed(world, "/p")]
    assert (world.state(job), len(makers), min(makers) >= job) == ("Outputready", count, True)


def test_replace_output_keeps_the_results_that_it_does_not_cover(world):
    put_raw(world)
    worker = Worker(world)
    world.submit(SELECT)
    worker.run()
    job = world.submit(SELECT.replace("/raw/*", "/raw/b") + REPLACE)
    worker.run()
    assert [int(content(world, name)) > job for name in listed(world, "/p")] == [False, True, False, False]


def test_replace_output_with_a_glob_removes_earlier_results_but_no_uploaded_file(world):
    worker, jdl = Worker(world), ONE.replace('"o"', '"*"')
    world.put("/p/notes")
    for name, more in (("old", ""), ("new", REPLACE)):
        world.submit(jdl + more)
        worker.finish(worker.start(), {name: b""})
    assert listed(world) == ["/p/new", "/p/notes"]


@pytest.mark.parametrize(("old", "new"), [(ONE, ONE), (events(400, 100), events(200, 200))])
def test_a_killed_job_gives_up_its_names_and_cannot_take_them_back(world, old, new):
    first = world.submit(old)
    world.command(Kill, first)
    second = world.submit(new)
    world.command(Reschedule, first)
    ran = Worker(world).run()
    assert min(ran) >= second
    assert f"job {second} has taken" in cause(world, first)


def test_a_job_can_be_rescheduled_once_its_successor_is_killed(world):
    first = world.submit(ONE)
    world.command(Kill, first)
    world.command(Kill, world.submit(ONE))
    world.command(Reschedule, first)
    world.settle()
    with pytest.raises(Conflict, match=f"job {first} will"):
        world.submit(ONE)
    assert (Worker(world).run(), listed(world)) == ([first], ["/p/o"])


@pytest.mark.parametrize(
    ("taken", "files", "kept", "words"),
    [
        ("/p/a", ["a", "b"], ["a", "b"], "/p/a exists already"),
        ("/p/a/below", ["a"], ["a"], "/p/a is a folder"),
        ("/q", ["x/a", "y/a"], ["1-a", "a"], "both x/a and y/a would be /p/a"),
        ("/q", ["a[1]"], ["a_1]"], "must name one file"),
    ],
)
def test_a_later_clash_keeps_all_the_output(world, taken, files, kept, words):
    job, worker = world.submit(ONE.replace('"o"', '"**/*"') + "RetryCount = 3;"), Worker(world)
    worker.start()
    world.put(taken, b"mine")
    worker.finish(job, {name: name.encode() for name in files})
    folder = f"{HOME}/clashes/{job}/"
    assert words in cause(world, job)
    assert folder in cause(world, job)
    assert listed(world) == [taken, *(folder + name for name in kept)]
    assert sorted(content(world, folder + name).decode() for name in kept) == files
    assert content(world, taken) == b"mine"
