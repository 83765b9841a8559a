"""An open-ended campaign takes each matching file once, and ends well only on input that belongs together."""

import contextlib
import itertools

import pytest
import sqlalchemy as sa

from dirac_wms.core.errors import BadInput, Conflict, NotPermitted
from dirac_wms.core.identity import Caller, Role
from dirac_wms.db.tables import intake_tables, jobs
from dirac_wms.services.control.service import Hold, Kill, Release, Reschedule
from dirac_wms.services.data.replicas import Arrival, DataFile, add_files
from dirac_wms.services.growing.open_ended import campaign
from dirac_wms.services.jobdb.access import UserState
from dirac_wms.services.redo.mending import Wish
from dirac_wms.services.staging import stage_in
from tests.support import production
from tests.support.archive import Commits, Crash, delete, jump, live_ids
from tests.support.catalogue import Worker, listed, register_unread
from tests.support.services import ANA, BOB, OPERATOR, TRUE, select

pytestmark = pytest.mark.same_sql

SAM = Caller(Role.USER, "sam", "others")
UPLOAD = "u" * 16


def stage(source="/raw/*", target="", files=1, more=""):
    output = f'OutputData = "o.txt"; OutputPath = "{target}";' if target else ""
    return f'{TRUE} OpenEnded = true; InputData = "{source}"; FilesPerJob = {files}; {output} {more}'


def put(world, *names, **options):
    for name in names:
        world.put(name if name.startswith("/") else f"/raw/{name}", **options)
    world.settle()


def close(world, *ids, caller=ANA, partly=False, group=""):
    outcome = world.wms.close_campaigns(select(*ids, caller=caller, group=group), partly)
    world.settle()
    return outcome


def command(world, kind, *ids):
    world.command(kind, *ids)
    world.settle()


def groups(world, parent):
    """The files of each subjob that has been made, by their names below /raw."""
    count = sum(job.parent_id == parent and job.kind == "job" for job in world.rows(jobs))
    group = world.wms.intake._descriptions.group
    return [[name.removeprefix("/raw/") for name in group(parent, n)] for n in range(count)]


def files(world, parent):
    return tuple(world.status(parent)["Files"].values())


def outcome(world, parent):
    return f"{world.state(parent)}: {world.status(parent)['MinorStatus']}"


def test_it_starts_empty_takes_files_as_they_come_and_merges_when_closed(world):
    parent, worker = world.submit(stage(files=2, more='Merge = true; Arguments = "%n";')), Worker(world)
    assert (world.state(parent), world.status(parent)["Open"]) == ("Waiting", True)
    put(world, "a", "/other/x", "/raw/deeper/x")
    assert (files(world, parent), worker.run()) == ((1, 0, 0, 0), [])
    register_unread(world, "/raw/b", b"b")
    world.wms.catalogue.replicate(ANA, ["/raw/b"], "server")
    put(world, "c")
    first = worker.start()
    assert (len(worker.read[first]), files(world, parent)) == (2, (1, 2, 0, 0))
    assert worker.pilot.attempt(first)["arguments"] == ["00000"]
    worker.finish(first)
    assert (world.state(parent), files(world, parent)) == ("Running", (1, 0, 2, 0))
    assert close(world, parent) == {"changed": 1, "refused": []}
    put(world, "late")
    last = worker.start()
    assert worker.pilot.attempt(last)["arguments"] == ["00001"]
    worker.finish(last)
    assert worker.run() == [parent + 3]
    assert sorted(worker.read[first] + worker.read[last]) == ["/raw/a", "/raw/b", "/raw/c"]
    assert (outcome(world, parent), files(world, parent)) == ("Outputready: Merged", (0, 0, 3, 0))
    assert close(world, parent) == {"changed": 0, "refused": []}
    assert not any(map(world.rows, (intake_tables.intakes, intake_tables.intake_files)))
    delete(world, parent)
    world.settle()
    assert (live_ids(world), files(world, parent)) == ([], (0, 0, 3, 0))
    assert close(world, parent) == {"changed": 0, "refused": []}


@pytest.mark.parametrize(("more", "order"), [("", "abc"), ("MergeFanIn = 5;", "cab")])
def test_the_merge_goes_by_name_unless_it_is_a_tree(world, monkeypatch, more, order):
    monkeypatch.setattr(stage_in, "_JOBS_A_PAGE", 2)
    parent, worker = (
        world.submit(stage(target="/one", more=f'Merge = true; MergeOutputData = "o.txt"; {more}')),
        Worker(world),
    )
    for name in "cab":
        put(world, name)
    close(world, parent)
    assert worker.read[worker.run()[-1]] == [f"/one/{name}/o.txt" for name in order]
    lines = world.wms.receipts.page(ANA, parent)["items"]
    assert [line.get("Part", line["Index"]) for line in lines] == [order.index(name) for name in "cab"]


def test_a_group_that_is_not_full_goes_when_its_oldest_file_has_waited(world):
    parent = world.submit(stage(files=3, more="GroupWaitTime = 100;"))
    put(world, "a")
    jump(world, 60)
    put(world, "b")
    jump(world, 39)
    assert groups(world, parent) == []
    assert "2 files" in world.wms.why.job(ANA, parent)["Causes"][0]["Reason"]
    jump(world, 1)
    assert groups(world, parent) == [["a", "b"]]


def test_groups_go_by_bytes_and_by_storage_element(world):
    parent = world.submit(TRUE + 'OpenEnded = true; InputData = "/raw/"; BytesPerJob = 4;')
    for name, size, element in [
        ("a", 3, "disk-A"),
        ("b", 3, "disk-B"),
        ("c", 1, "disk-A"),
        ("d", 2, "disk-B"),
    ]:
        put(world, name, data=b"x" * size, element=element)
    assert (groups(world, parent), files(world, parent)) == ([["a", "c"], ["b"]], (1, 3, 0, 0))


def test_a_backlog_is_taken_in_steps_and_in_the_order_of_names(world, monkeypatch):
    monkeypatch.setattr(campaign, "_FILES_AT_ONCE", 2)
    put(world, *"gfedcba")
    assert groups(world, world.submit(stage(files=3))) == [list("abc"), list("def")]


def test_metadata_decides_as_it_is_when_the_group_goes(world):
    parent = world.submit(stage(files=2, more='InputDataQuery = "Run > 5";'))
    put(world, "a", "b", metadata={"Run": 1})
    put(world, "c", metadata={"Run": 9})
    for name, run in [("c", 0), ("a", 7), ("b", 7), ("a", 0), ("a", 8)]:
        world.wms.catalogue.set_metadata(ANA, [f"/raw/{name}"], {"Run": run})
        world.settle()
    assert (groups(world, parent), files(world, parent)) == ([["a", "b"]], (0, 2, 0, 0))


def test_it_takes_only_what_its_owner_may_read(world):
    put(world, "early", caller=SAM)
    parent = world.submit(stage())
    put(world, "secret", caller=SAM)
    put(world, "shared", caller=BOB)
    close(world, parent)
    assert (groups(world, parent), files(world, parent)) == ([["shared"]], (0, 1, 0, 0))


def test_a_removed_file_is_dropped_and_a_replaced_one_is_read_as_it_is_when_grouped(world):
    parent, worker = world.submit(stage(files=2)), Worker(world)
    put(world, "a", "b")
    worker.run()
    put(world, "c")
    world.wms.catalogue.remove(ANA, ["/raw/c", "/raw/a"])
    put(world, "d")
    put(world, "d", data=b"new", overwrite=True)
    assert files(world, parent) == (1, 0, 2, 0)
    close(world, parent)
    worker.run()
    assert (groups(world, parent), world.state(parent)) == ([["a", "b"], ["d"]], "Outputready")


def test_it_never_takes_its_own_output_nor_what_is_made_from_that(world):
    first, second = world.submit(stage("/d/**", "/d/one")), world.submit(stage("/d/one/**", "/d/two"))
    put(world, "/d/a")
    assert Worker(world).run(most=5) == [first + 1, second + 1]
    close(world, first, second)
    assert (world.state(first), world.state(second)) == ("Outputready", "Outputready")


def three_stages(world):
    """The last stage is submitted first."""
    last = world.submit(stage("/two/**", "/three", 2, 'Merge = true; MergeOutputData = "o.txt";'))
    return [world.submit(stage(target="/one")), world.submit(stage("/one/**", "/two")), last]


@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 0, 2)])
def test_stages_can_be_closed_in_any_order(world, order):
    stages, worker = three_stages(world), Worker(world)
    put(world, "a")
    worker.run()
    for index in order:
        if not index:
            put(world, "b", "c")
        close(world, stages[index])
    worker.run()
    assert [(world.state(each), files(world, each)) for each in stages] == [("Outputready", (0, 0, 3, 0))] * 3
    assert "/three/o.txt" in listed(world)


def test_an_earlier_stages_failure_is_a_gap_until_that_is_rescheduled(world):
    (first, second, third), worker = three_stages(world), Worker(world)
    put(world, "a", "b")
    close(world, third, second, first)
    worker.run(failing=[first + 2])
    assert files(world, first) == (0, 0, 1, 1)
    assert f"Failed: Its input /one/** is incomplete: job {first + 2} failed" in outcome(world, second)
    assert f"Failed: Its input /two/** is incomplete: job {second} failed" in outcome(world, third)
    command(world, Reschedule, first)
    worker.run()
    assert [(world.state(n), files(world, n)) for n in (first, third)] == [("Outputready", (0, 0, 2, 0))] * 2


def test_closing_waits_for_an_upload(world):
    parent = world.submit(stage())
    world.wms.catalogue.begin_upload(ANA, UPLOAD, "/raw/", False)
    close(world, parent)
    assert outcome(world, parent) == "Waiting: Closing. Waiting for ana's upload to /raw/"
    world.upload(b"x", lambda upload: world.wms.catalogue.add_to_upload(ANA, UPLOAD, "/raw/a", "", upload))
    world.wms.catalogue.finish_upload(ANA, UPLOAD, 1)
    Worker(world).run()
    assert (groups(world, parent), world.state(parent)) == ([["a"]], "Outputready")


def test_a_pattern_waits_for_the_close_and_why_says_so(world):
    parent, worker = world.submit(stage(target="/one")), Worker(world)
    reader = world.submit(TRUE + 'InputData = "/one/**";')
    put(world, "a")
    assert worker.run() == [parent + 1]
    for job in (reader, parent):
        assert world.wms.why.job(ANA, job)["Causes"][-1]["Command"] == f"dirac-wms close {parent}"
    put(world, "b")
    close(world, parent)
    worker.run()
    assert worker.read[reader] == ["/one/a/o.txt", "/one/b/o.txt"]


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        ('InputDataQuery = "Runn > 0";', "the metadata key Runn (did you mean Run?)"),
        ('InputDataQuery = "Run > 5";', "none matches InputDataQuery"),
    ],
)
def test_closing_with_no_file_is_a_stated_failure(world, more, cause):
    put(world, "a", metadata={"Run": 1})
    empty, choosy = world.submit(stage("/none/*")), world.submit(stage(more=more))
    close(world, empty, choosy)
    assert outcome(world, empty) == "Failed: It was closed with no file, since none matches /none/*"
    assert cause in outcome(world, choosy)
    put(world, "/none/x")
    command(world, Reschedule, empty)
    Worker(world).run()
    assert world.state(empty) == "Outputready"


def test_at_max_subjobs_nothing_is_left_out_unasked(world):
    parent, worker = world.submit(stage(more="MaxSubjobs = 2; Merge = true;")), Worker(world)
    assert world.submit() == parent + 4
    put(world, "a", "b", "c")
    worker.run()
    assert "reached its MaxSubjobs of 2" in outcome(world, parent)
    close(world, parent)
    assert outcome(world, parent).startswith("Failed: It reached its MaxSubjobs of 2 with 1 file left out")
    close(world, parent, partly=True)
    worker.run()
    assert outcome(world, parent) == "Outputready: Merged; closed without 1 file"
    assert files(world, parent) == (1, 0, 2, 0)


def test_a_file_whose_output_name_is_taken_fails_alone(world):
    parent, worker = world.submit(stage(target="/one")), Worker(world)
    for name in ("/one/b/o.txt", "/raw/a", "/raw/b", "/raw/c"):
        world.put(name)
    worker.run()
    assert files(world, parent) == (0, 0, 2, 1)
    assert "can't take /raw/b: the output /one/b/o.txt exists already" in outcome(world, parent)
    world.wms.catalogue.remove(ANA, ["/one/b/o.txt"])
    command(world, Reschedule, parent)
    assert groups(world, parent) == [["a"], ["c"], ["b"]]


@pytest.mark.parametrize("has_run", [False, True])
def test_two_subjobs_never_write_one_name(world, has_run):
    names = 'OutputData = "#alienfilename#.out"; OutputPath = "/one";'
    parent, worker = world.submit(stage("/raw/**", more=names)), Worker(world)
    put(world, "x/a")
    worker.run(most=int(has_run))
    put(world, "y/a")
    close(world, parent)
    worker.run()
    assert outcome(world, parent).startswith("Failed: It couldn't take 1 file, such as /raw/y/a")


def test_the_same_campaign_is_refused_a_second_time(world):
    parent = world.submit(stage(target="/one"))
    with pytest.raises(Conflict, match=f"job {parent} will make"):
        world.submit(stage(target="/one"))
    put(world, "a")
    close(world, parent)
    Worker(world).run()
    with pytest.raises(Conflict, match="exists already"):
        world.submit(stage(target="/one"))


def test_it_does_not_end_well_on_a_file_that_was_replaced_after_it_was_read(world):
    parent, worker = world.submit(stage(more="Merge = true;")), Worker(world)
    put(world, "a")
    running = worker.start()
    put(world, "a", "b", data=b"new", overwrite=True)
    close(world, parent)
    assert "Run `dirac-wms redo /raw/a`" in outcome(world, parent)
    assert (groups(world, parent), world.state(parent)) == ([["a"], ["b"]], "Running")
    worker.pilot.end(running, "failed")
    command(world, Reschedule, running)
    worker.run()
    assert outcome(world, parent) == "Outputready: Merged"


def test_a_redo_goes_through_open_stages_and_brings_back_one_that_failed_for_it(world):
    def joining(source, target, more=""):
        return production.stage(source, target, 1, f"OpenEnded = true; {more}")

    last = world.submit(joining("/one/**", "/two"))
    first, farm = world.submit(joining("/raw/*", "/one")), production.Farm(world)
    for name in "ab":
        put(world, name, data=name.encode())
    farm.run()
    put(world, "a", data=b"new", overwrite=True)
    close(world, first, last)
    assert (world.state(first), world.state(last)) == ("Failed", "Failed")
    world.wms.redo.jobs(ANA, [first + 1], "Its input was replaced")
    assert farm.run() == [first + 1, last + 1]
    assert [farm.result(name) for name in listed(world, "/two")] == ["new", "b"]
    assert (world.state(last), files(world, last)) == ("Outputready", (0, 0, 2, 0))


def test_files_that_come_after_a_mend_get_the_new_version(world):
    parent, worker = world.submit(stage(more='Arguments = "old";')), Worker(world)
    put(world, "a")
    worker.run()
    world.wms.mender.mend(ANA, parent, Wish(stage(more='Arguments = "new";'), True, {}))
    put(world, "b")
    close(world, parent)
    given = []
    worker.pilot.run_all(lambda job: given.append(job["arguments"]) or "succeeded")
    assert (given, world.state(parent), files(world, parent)) == ([["new"]] * 2, "Outputready", (0, 0, 2, 0))


def test_one_that_comes_back_from_the_archive_takes_no_file_again(world):
    parent, worker = world.submit(stage(target="/one", files=2)), Worker(world)
    put(world, "a", "b", "c")
    worker.run()
    command(world, Kill, parent)
    delete(world, parent)
    put(world, "d")
    assert (live_ids(world), world.rows(intake_tables.intake_files)) == ([], [])
    world.wms.job_monitor.bring_back(parent)
    command(world, Reschedule, parent)
    close(world, parent)
    worker.run()
    assert (groups(world, parent), files(world, parent)) == ([["a", "b"], ["c", "d"]], (0, 0, 4, 0))
    assert world.state(parent) == "Outputready"


def test_its_owners_removal_ends_it(world):
    parent = world.submit(stage())
    world.wms.users.set_state(OPERATOR, "ana", UserState.REMOVED)
    put(world, "a", caller=BOB)
    assert (world.state(parent), files(world, parent)) == ("Killed", (0, 0, 0, 0))


EVENTS = TRUE + 'Splittable = true; NbEvents = 4; OutputData = "o.txt"; OutputPath = "/raw";'


@pytest.mark.parametrize("is_removed", [False, True])
def test_an_earlier_stage_that_is_split_anew_never_counts_twice(world, is_removed):
    parent, worker = world.submit(stage("/raw/**")), Worker(world)
    world.submit(EVENTS + "EventsPerJob = 2;")
    worker.run()
    if is_removed:
        world.wms.catalogue.remove(ANA, listed(world, "/raw"))
        again = TRUE + 'Parameters = 1; OutputData = "o.txt"; OutputPath = "/raw";'
    world.submit(again if is_removed else EVENTS + "EventsPerJob = 3; ReplaceOutput = true;")
    worker.run()
    close(world, parent)
    worker.run()
    assert outcome(world, parent).startswith("Failed: It has taken" if is_removed else "Failed: It would mix")


def test_a_file_that_is_about_to_be_superseded_is_not_taken(world):
    worker = Worker(world)
    world.submit(EVENTS + "EventsPerJob = 2;")
    worker.run()
    world.submit(EVENTS + "EventsPerJob = 4; ReplaceOutput = true;")
    parent = world.submit(stage("/raw/**"))
    close(world, parent)
    worker.run()
    assert (world.state(parent), files(world, parent)) == ("Outputready", (0, 0, 1, 0))


def test_a_merged_file_is_not_taken_beside_its_parts(world):
    parent, worker = world.submit(stage("/raw/**")), Worker(world)
    world.submit(EVENTS + 'EventsPerJob = 2; MergeOutputData = "o.txt";')
    worker.run()
    assert files(world, parent) == (0, 0, 2, 1)
    close(world, parent)
    assert outcome(world, parent).startswith(
        "Failed: It couldn't take 1 file, such as /raw/o.txt: it is merged"
    )
    with pytest.raises(BadInput, match="count twice"):
        world.submit(stage("/raw/**", "/two"))


def test_a_held_campaign_makes_no_subjob_and_a_killed_one_misses_no_file(world):
    parent, worker = world.submit(stage()), Worker(world)
    put(world, "a")
    worker.run()
    command(world, Hold, parent)
    put(world, "b")
    assert (world.state(parent), files(world, parent)) == ("Held", (1, 0, 1, 0))
    command(world, Release, parent)
    command(world, Kill, parent)
    put(world, "c")
    assert (world.state(parent), files(world, parent)) == ("Killed", (0, 0, 1, 1))
    assert world.rows(intake_tables.file_changes) == []
    command(world, Reschedule, parent)
    put(world, "d")
    worker.run()
    assert (groups(world, parent), files(world, parent)) == ([["a"], ["b"], ["c"], ["d"]], (0, 0, 4, 0))


def test_it_can_be_closed_before_it_has_begun(world):
    put(world, "a")
    needed = world.submit()
    held, waiting = world.submit(stage(), hold=True), world.submit(stage(more=f"DependsOn = {needed};"))
    close(world, held, waiting)
    command(world, Release, held)
    Worker(world).run()
    assert (world.state(held), world.state(waiting)) == ("Outputready", "Outputready")


def test_only_the_owner_closes_and_only_an_open_ended_campaign(world):
    plain, parent = world.submit(TRUE + 'JobGroup = "g";'), world.submit(stage(more='JobGroup = "g";'))
    with pytest.raises(NotPermitted):
        close(world, parent, caller=BOB)
    assert "isn't an open-ended campaign" in close(world, plain)["refused"][0]["Reason"]
    assert close(world, group="g") == {"changed": 1, "refused": []}


@pytest.mark.parametrize("at", range(1, 15))
def test_a_crash_after_any_commit_loses_and_doubles_no_file(world, at):
    def crash():
        if next(count) == at:
            raise Crash

    def work():
        commits.hook = crash
        with contextlib.suppress(Crash):
            while world.wms.intake.run_once() | world.wms.splitter.run_once():
                pass
        commits.hook = None
        world.restart()

    commits, count = Commits(world, None), itertools.count(1)
    put(world, "a", "b", "c")
    parent = world.submit(stage(target="/one", files=2, more="Merge = true;"), settle=False)
    work()
    for name in "de":
        world.put(f"/raw/{name}")
    world.wms.close_campaigns(select(parent))
    work()
    assert next(count) > at
    Worker(world).run()
    assert (groups(world, parent), world.state(parent)) == ([["a", "b"], ["c", "d"], ["e"]], "Outputready")


@pytest.mark.parametrize("at", range(1, 9))
def test_a_second_server_may_work_between_any_two_commits(world, at):
    def interfere():
        if next(count) == at:
            world.put("/raw/x")
            while other.intake.run_once() | other.splitter.run_once():
                pass

    commits, count, other = Commits(world, None), itertools.count(1), world.wms
    world.restart()
    parent = world.submit(stage(target="/one", more="Merge = true;"))
    for name in "ab":
        world.put(f"/raw/{name}")
    world.wms.close_campaigns(select(parent))
    commits.hook = interfere
    world.settle()
    assert next(count) > at
    Worker(world).run()
    assert groups(world, parent) in ([["a"], ["b"]], [["a"], ["b"], ["x"]])
    assert outcome(world, parent) == "Outputready: Merged"


def statements(world, work):
    seen = []

    def note(_connection, _cursor, statement, *_):
        seen.append(statement)

    sa.event.listen(world.database.engine, "before_cursor_execute", note)
    work()
    sa.event.remove(world.database.engine, "before_cursor_execute", note)
    return seen


def test_a_registration_costs_nothing_more_unless_its_folder_is_watched(world):
    world.submit(stage())
    assert not [
        s for s in statements(world, lambda: world.put("/other/a")) if "progress" in s or "changes" in s
    ]
    assert [s for s in statements(world, lambda: world.put("/raw/a")) if "file_changes" in s]


def database_work(world, work):
    """SQLite's instructions, or the rows that MariaDB reads."""
    steps = itertools.count()

    def rows_read(tx):
        return sum(int(count) for _, count in tx.rows(sa.text("SHOW SESSION STATUS LIKE 'Handler_read%'")))

    def measure(connection, *_):
        connection.connection.set_progress_handler(lambda: next(steps) < 0, 1)

    if world.wms.db.is_mysql:
        before = world.database.read(rows_read)
        work()
        return world.database.read(rows_read) - before
    sa.event.listen(world.database.engine, "before_cursor_execute", measure)
    work()
    sa.event.remove(world.database.engine, "before_cursor_execute", measure)
    return next(steps)


@pytest.mark.parametrize("more", ["", 'InputDataQuery = "isUndefined(Bad)";'])
def test_an_arrival_costs_the_same_however_many_came_before(world, more):
    def arrive(name):
        world.put(name)
        while world.wms.intake.run_once() | world.wms.splitter.run_once():
            pass

    def enter(ledger):
        new = (DataFile(0, f"/raw/many{n}", "ana", "users", 1, "0" * 64) for n in range(300))
        add_files(ledger, [Arrival(file, "server", file.name) for file in new])

    parent = world.submit(stage(target="/one", more=more))
    early = database_work(world, lambda: arrive("/raw/first"))
    world.wms.db.change(enter)
    arrive("/raw/second")
    assert database_work(world, lambda: arrive("/raw/a")) < early + 300
    assert files(world, parent) == (0, 303, 0, 0)
