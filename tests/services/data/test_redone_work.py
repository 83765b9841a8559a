"""Work that is done again neither loses a result, hides a gap nor counts twice."""

import pytest

from dirac_wms.core.errors import BadInput, Conflict
from dirac_wms.core.limits import UPLOAD_SILENCE_SECONDS
from dirac_wms.db.tables import data_tables
from dirac_wms.services.control.service import Kill, Release, Reschedule
from dirac_wms.services.data.output_names import naming
from tests.support.archive import delete, jump
from tests.support.catalogue import Worker, content, listed
from tests.support.services import ANA, TRUE

pytestmark = pytest.mark.same_sql

REPLACE = "ReplaceOutput = true;"
MERGE = 'Merge = true; MergeOutputData = "all";'
UPLOAD = "u" * 16


def job(work="", data="o", path="/p"):
    return TRUE + f'{work} OutputData = "{data}"; OutputPath = "{path}";'


def events(total, each, first=0):
    return f"Splittable = true; NbEvents = {total}; EventsPerJob = {each}; FirstEvent = {first};"


def files(each, pattern="/raw/*"):
    return f'InputData = "{pattern}"; FilesPerJob = {each};'


@pytest.fixture
def worker(world):
    for name in ("a", "b", "c", "d", "2025/run", "2026/run"):
        world.put(f"/raw/{name}")
    return Worker(world)


def run(worker, jdl, failing=None):
    """`failing` counts the jobs that run."""
    root = worker.world.submit(jdl)
    if failing is not None:
        worker.run(failing)
        worker.pilot.end(worker.start(), "failed")
    worker.run()
    return root


def read(worker, pattern="/p/**"):
    """What a new reader gets, or why it gets nothing."""
    reader = run(worker, TRUE + f'InputData = "{pattern}";')
    return worker.read.get(reader) or worker.world.status(reader)["MinorStatus"]


@pytest.mark.parametrize("more", ["", REPLACE])
@pytest.mark.parametrize(
    ("old", "new"),
    [
        (job(events(4, 2), "o%n"), job(events(4, 2, 4), "o%n")),
        (job(events(4, 2) + MERGE), job(events(4, 2, 4) + MERGE)),
        (job(events(4, 2) + MERGE, "o%j"), job(events(2, 2) + MERGE, "o%j")),
        (job(files(1, "/raw/2025/*")), job(files(1, "/raw/2026/*"))),
        (job('Parameters = {"/raw/a"};'), job('Parameters = {"/raw/b"};')),
        (job('Split = "production:1-2";' + MERGE), job('Split = "production:3-4";' + MERGE)),
    ],
)
def test_a_result_is_replaced_only_by_work_that_covers_it(world, worker, old, new, more):
    first = world.submit(old)
    for _ in ("unfinished", "finished"):
        with pytest.raises(Conflict, match="another name") as refusal:
            world.submit(new + more)
        assert "ReplaceOutput" not in refusal.value.message
        worker.run()
    again = run(worker, old + REPLACE)
    assert (world.state(first), world.state(again)) == ("Outputready", "Outputready")


@pytest.mark.parametrize("is_archived", [False, True])
@pytest.mark.parametrize("second", ["Parameters = {1, 2, 3};" + REPLACE, "Parameters = {2};"])
def test_a_killed_resubmission_gives_the_gap_back(world, worker, second, is_archived):
    first = run(worker, job("Parameters = {1, 2, 3};"), failing=1)
    killed = world.submit(job(second))
    world.command(Kill, killed)
    if is_archived:
        delete(world, first, killed)
    assert "failed without writing /p/2/o" in read(worker)
    run(worker, job(second))
    assert read(worker) == ["/p/1/o", "/p/2/o", "/p/3/o"]


def test_a_split_of_a_whole_folder_is_replaced_however_it_was_grouped(worker):
    run(worker, job(files(1, "/raw/")))
    redo = run(worker, job(files(6, "/raw/") + REPLACE))
    assert worker.world.state(redo) == "Outputready" and read(worker) == ["/p/2025/run/o"]


def test_a_pattern_waits_for_a_split_of_a_whole_folder_that_has_no_subjobs_yet(world, worker):
    world.put("/p/early/o")
    first = world.submit(job(files(1, "/raw/")), hold=True)
    assert read(worker, "/p/*/o") == f"Waiting for job {first}, which may still add to /p/*/o"


def test_a_gap_stays_closed_when_its_repair_is_replaced_and_archived(world, worker):
    run(worker, job(events(8, 4)), failing=1)
    repair = run(worker, job(events(6, 3, 4)))
    run(worker, job(events(10, 10) + REPLACE))
    delete(world, repair)
    assert read(worker) == ["/p/events-000000000000000/o"]


def test_a_repair_closes_only_the_gaps_that_it_writes(world, worker):
    first = world.submit(job("Parameters = {1, 2};").replace('"o"', '{"o", "log"}'))
    worker.run(failing=[first + 1, first + 2])
    run(worker, job("Parameters = {2};"))
    assert "without writing /p/1/o" in read(worker, "/p/*/o")
    assert "without writing /p/2/log" in read(worker, "/p/2/*")


@pytest.mark.parametrize(
    ("whole", "part", "rest", "words"),
    [
        (events(12, 4), events(2, 2, 4), events(4, 2, 4), "events 4 to 7"),
        (events(12, 4), events(2, 2, 6), events(4, 2, 4), "events 4 to 7"),
        (files(2), files(1, "/raw/c"), files(1, "/raw/[cd]"), "/raw/d"),
    ],
)
@pytest.mark.parametrize("is_given_up", [False, True])
def test_a_partial_repair_is_refused(world, worker, whole, part, rest, words, is_given_up):
    run(worker, job(whole), failing=1)
    before = listed(world, "/p")
    with pytest.raises(Conflict, match=f"{words}.*data rm /p/"):
        world.submit(job(part))
    if is_given_up:
        world.wms.catalogue.remove_gaps(ANA, "/p/")
    run(worker, job(part if is_given_up else rest))
    assert len(read(worker)) == len(before) + (1 if is_given_up else 2)


def test_a_repair_need_not_cover_a_removed_file(world, worker):
    run(worker, job(files(2)), failing=1)
    world.wms.catalogue.remove(ANA, ["/raw/c"])
    run(worker, job(files(2, "/raw/d")))
    assert read(worker) == ["/p/a/o", "/p/d/o"]


@pytest.mark.parametrize("batch_jobs", [1, 500])
@pytest.mark.parametrize("is_retried", [False, True])
def test_a_chain_that_is_regrouped_leaves_no_results_of_the_old_parts(
    world, worker, monkeypatch, batch_jobs, is_retried
):
    monkeypatch.setattr(naming, "BATCH_JOBS", batch_jobs)
    skim = job(files(1, "/sel/**/o"))
    run(worker, job(files(1), path="/sel"))
    run(worker, skim)
    world.submit(job(files(2), path="/sel") + REPLACE)
    second = run(worker, skim + REPLACE, failing=2 if is_retried else None)
    if is_retried:
        assert "incomplete" in read(worker)
        world.command(Reschedule, second)
    assert read(worker) == ["/p/a/o/o", "/p/c/o/o"]
    assert min(int(content(world, name)) for name in listed(world, "/p")) > second


def test_the_result_of_a_removed_file_goes_only_when_the_user_removes_it(world, worker):
    run(worker, job(files(1)))
    world.wms.catalogue.remove(ANA, ["/raw/b"])
    with pytest.raises(
        Conflict, match=r"/p/b/o is made from /raw/b, which has been removed.*narrow InputData"
    ):
        world.submit(job(files(1)) + REPLACE)
    run(worker, job(files(1, "/raw/[acd]")) + REPLACE)
    assert len(listed(world, "/p")) == 4
    world.wms.catalogue.remove(ANA, ["/p/b/o"])
    run(worker, job(files(1)) + REPLACE)
    assert read(worker) == ["/p/a/o", "/p/c/o", "/p/d/o"]


def test_new_input_can_follow_what_was_cleaned_up(world, worker):
    run(worker, job(files(4)))
    world.wms.catalogue.remove(ANA, [f"/raw/{name}" for name in "abcd"])
    world.put("/raw/e")
    run(worker, job(files(4)))
    assert read(worker) == ["/p/a/o", "/p/e/o"]


@pytest.mark.parametrize("is_removed_first", [False, True])
def test_a_part_whose_work_was_redone_is_not_remade(world, worker, is_removed_first):
    first = run(worker, job(files(1)))
    if is_removed_first:
        world.wms.catalogue.remove(ANA, listed(world, "/p"))
    run(worker, job(files(2)) + REPLACE)
    if not is_removed_first:
        delete(world, first)
    with pytest.raises(Conflict, match="redone its work"):
        world.wms.provenance.remake(ANA, ["/p/b/o"])


def test_a_remade_part_is_replaced_like_the_original(world, worker):
    run(worker, job(files(1)))
    world.wms.catalogue.remove(ANA, ["/p/b/o"])
    world.wms.provenance.remake(ANA, ["/p/b/o"])
    worker.run()
    assert len(listed(world, "/p")) == 4
    run(worker, job(files(2)) + REPLACE)
    assert read(worker) == ["/p/a/o", "/p/c/o"]


@pytest.mark.parametrize("shape", ["", "FilesPerJob = 9;", "Parameters = 1;"])
@pytest.mark.parametrize("is_cancelled", [False, True])
def test_a_job_fails_if_the_upload_that_it_waited_for_is_lost(world, worker, shape, is_cancelled):
    world.wms.catalogue.begin_upload(ANA, UPLOAD, "/raw/", False)
    jdl = TRUE + 'InputData = "/raw/*";' + shape
    reader, partial = world.submit(jdl), world.submit(jdl + "AllowPartialInput = true;")
    if is_cancelled:
        world.wms.catalogue.cancel_upload(ANA, UPLOAD)
    else:
        world.now += UPLOAD_SILENCE_SECONDS + 1
    worker = Worker(world)
    worker.run()
    assert (world.state(reader), world.state(partial)) == ("Failed", "Outputready")
    assert "upload to /raw/ was cancelled or fell silent" in world.status(reader)["MinorStatus"]
    world.command(Reschedule, reader)
    worker.run()
    assert world.state(reader) == "Outputready"


@pytest.mark.parametrize("shape", ["", "FilesPerJob = 9;", "Parameters = 1;"])
@pytest.mark.parametrize("wait", ["producer", "DependsOn", "hold"])
def test_a_job_fails_if_an_upload_is_lost_while_it_waits_for_something_else(world, worker, shape, wait):
    other = world.submit(job(path="/raw" if wait == "producer" else "/p"), hold=True)
    jdl = TRUE + 'InputData = "/raw/*";' + shape + f"DependsOn = {other};" * (wait == "DependsOn")
    reader = world.submit(jdl, hold=wait == "hold")
    world.wms.catalogue.begin_upload(ANA, UPLOAD, "/raw/", False)
    for seconds in (UPLOAD_SILENCE_SECONDS + 1, 4000, 4000):
        jump(world, seconds)
    later, worker = world.submit(jdl), Worker(world)
    world.command(Release, other, reader)
    worker.run()
    assert (world.state(reader), world.state(later)) == ("Failed", "Outputready")
    assert "upload to /raw/" in world.status(reader)["MinorStatus"]
    world.command(Reschedule, reader)
    worker.run()
    assert world.state(reader) == "Outputready"
    jump(world, 4000)
    assert world.rows(data_tables.uploads) == []


def test_an_upload_that_goes_on_after_a_silence_fails_nobody(world, worker):
    reader = world.submit(TRUE + 'InputData = "/raw/*";', hold=True)
    world.wms.catalogue.begin_upload(ANA, UPLOAD, "/raw/", False)
    jump(world, UPLOAD_SILENCE_SECONDS + 1)
    world.wms.catalogue.finish_upload(ANA, UPLOAD, 0)
    world.command(Release, reader)
    assert Worker(world).run() == [reader]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("is_archived", [False, True])
def test_the_same_work_split_and_unsplit_is_not_read_twice(world, worker, order, is_archived):
    roots = [run(worker, jdl) for jdl in [job('InputData = "/raw/*";'), job(files(3))][::order]]
    if is_archived:
        delete(world, *roots)
    assert "both /p/o and /p/a/o" in read(worker, "/p/**/o")
    assert read(worker, "/p/*/o") == ["/p/a/o", "/p/d/o"]


def test_nested_results_of_other_input_are_read_together(world, worker):
    run(worker, job('InputData = {"/raw/a", "/raw/b"};'))
    run(worker, job('InputData = {"/raw/a", "/raw/c"};', path="/p/more"))
    assert read(worker) == ["/p/more/o", "/p/o"]


@pytest.mark.parametrize("order", [1, -1])
@pytest.mark.parametrize("split", [events(4, 2), "Parameters = 2;", files(3)])
def test_a_plain_job_without_input_is_not_read_beside_a_split_in_its_place(world, worker, order, split):
    for jdl in [job(), job(split)][::order]:
        run(worker, jdl)
    assert "both /p/o and /p/" in read(worker, "/p/**/o")
    assert len(read(worker, "/p/*/o")) == 2


def test_a_plain_job_is_read_beside_a_split_in_another_place(world, worker):
    run(worker, job())
    run(worker, job(events(4, 2), path="/p/more"))
    assert len(read(worker)) == 3


def remake(worker, name):
    """With other content, since a worker's job writes its id."""
    worker.world.wms.catalogue.remove(ANA, [name])
    return remake_removed(worker, name)


def remake_removed(worker, name):
    worker.world.wms.provenance.remake(ANA, [name])
    return worker.run()[-1]


@pytest.mark.parametrize("is_remade", [False, True])
def test_a_merged_file_is_not_read_beside_a_newer_one(world, worker, is_remade):
    run(worker, job(events(400, 100) + MERGE))
    if is_remade:
        remake(worker, "/p/all")
    run(worker, job(events(400, 200) + MERGE.replace("all", "new")) + REPLACE)
    assert "both the merged file /p/" in read(worker, "/p/*")


@pytest.mark.parametrize("batch_jobs", [1, 500])
@pytest.mark.parametrize("is_remade", [False, True])
@pytest.mark.parametrize(("old", "new"), [(events(6, 1), events(6, 2)), (files(1), files(2, "/raw/*"))])
def test_work_that_is_redone_without_a_merge_removes_the_merged_file(
    world, worker, monkeypatch, old, new, is_remade, batch_jobs
):
    monkeypatch.setattr(naming, "BATCH_JOBS", batch_jobs)
    run(worker, job(old + MERGE))
    if is_remade:
        remake(worker, "/p/all")
    second = world.submit(job(new) + REPLACE)
    assert "/p/all" in listed(world, "/p")
    assert min(int(content(world, name)) for name in read(worker)) > second
    assert "/p/all" not in listed(world, "/p")


def test_a_part_is_not_redone_under_its_merged_file(world, worker):
    run(worker, job(events(4, 2) + MERGE))
    with pytest.raises(Conflict, match=r"/p/all is made from the events 2 to 3.*data rm"):
        world.submit(job(events(2, 2)) + REPLACE)


@pytest.mark.parametrize("is_archived", [False, True])
def test_a_remade_merged_file_covers_what_the_original_did(world, worker, is_archived):
    first = run(worker, job(events(4, 2) + MERGE))
    world.wms.catalogue.remove(ANA, listed(world, "/p"))
    if is_archived:
        delete(world, first)
    remake_removed(worker, "/p/all")
    assert "both the merged file /p/all and its part" in read(worker)
    with pytest.raises(Conflict, match="/p/all is made from the events 0 to 1 and more"):
        world.submit(job(events(4, 2, 4) + MERGE) + REPLACE)


def test_a_remade_file_is_read_with_the_other_files_of_its_job(world, worker):
    world.submit(job(events(2, 2), "*"))
    worker.finish(worker.start(), {"a": b"a", "b": b"b"})
    remake(worker, "/p/events-000000000000000/b")
    assert len(read(worker)) == 2


def test_a_remade_file_that_differs_says_so_and_is_not_mixed_with_the_lost_one(world, worker):
    run(worker, job())
    reader = world.submit(TRUE + 'InputData = "/p/o"; Parameters = 2;')
    worker.run(1)
    for path in (world.folder / "data").rglob("*-o"):
        path.unlink()
    again = remake_removed(worker, "/p/o")
    assert "/p/o differs from the lost file" in world.status(again)["MinorStatus"]
    assert "/p/o was replaced" in world.status(reader)["MinorStatus"]


def test_a_rescheduled_job_does_not_replace_a_larger_result(world, worker):
    first = run(worker, job(events(4, 4)) + REPLACE, failing=0)
    world.wms.catalogue.remove_gaps(ANA, "/p/")
    run(worker, job(events(8, 8)))
    world.command(Reschedule, first)
    assert worker.run() == []
    assert "is made from the events 0 to 7" in world.status(first)["MinorStatus"]


def test_a_rescheduled_subjob_does_not_replace_a_later_result_of_its_whole_campaign(world, worker):
    first = run(worker, job(events(8, 4)) + REPLACE, failing=1)
    world.wms.catalogue.remove_gaps(ANA, "/p/")
    run(worker, job(events(8, 8)) + REPLACE)
    world.command(Reschedule, first)
    assert worker.run() == []
    assert "is made from the events 0 to 7" in world.status(first)["MinorStatus"]


@pytest.mark.parametrize(("old", "new"), [(events(8, 8), events(8, 4)), (files(4), files(2))])
def test_a_rescheduled_campaign_still_replaces_what_it_covers(world, worker, old, new):
    run(worker, job(old + MERGE))
    second = world.submit(job(new + MERGE) + REPLACE)
    world.command(Kill, second)
    world.command(Reschedule, second)
    worker.run()
    assert world.state(second) == "Outputready"
    assert [int(content(world, name)) > second for name in listed(world, "/p")] == [True] * 3


def test_the_merged_files_of_other_events_are_read_together(world, worker):
    for first in (0, 4):
        run(worker, job(events(4, 2, first) + MERGE.replace("all", f"from{first}")))
    assert read(worker, "/p/*") == ["/p/from0", "/p/from4"]


@pytest.mark.parametrize("shape", ["", "FilesPerJob = 9;"])
def test_a_folder_needs_its_slash(world, worker, shape):
    with pytest.raises(BadInput, match="write /raw/ for"):
        world.submit(TRUE + 'InputData = "/raw";' + shape)


@pytest.mark.parametrize("work", ["", events(2, 1), files(2)], ids=["plain", "events", "files"])
def test_a_redo_that_selects_nothing_removes_the_old_result(world, worker, work):
    run(worker, job(work, "cand*"))
    before = listed(world, "/p")
    world.submit(job(work, "cand*") + REPLACE)
    worker.finish(worker.start(), {})
    assert listed(world, "/p") == before[1:]


@pytest.mark.parametrize("end", ["failed", "killed"])
@pytest.mark.parametrize(("data", "wanted"), [("o", "/p/o"), ("o", "/p/*"), ("o*", "/p/ox")])
def test_nobody_reads_the_old_result_when_its_replacement_ends_unwritten(world, worker, data, wanted, end):
    run(worker, job(data=data))
    redo = world.submit(job(data=data) + REPLACE)
    worker.start()
    reader = world.submit(TRUE + f'InputData = "{wanted}";')
    assert worker.start() is None
    if end == "failed":
        worker.pilot.end(redo, "failed")
        assert f"job {redo} failed without writing" in read(worker, wanted)
    else:
        world.command(Kill, redo)
        worker.pilot.end(redo, "stopped")
    assert (worker.run(), world.state(reader)) == ([], "Failed")
    world.command(Reschedule, redo)
    assert worker.run()[:2] == [redo, reader]


def test_a_file_that_a_user_put_does_not_wait_for_a_replacing_glob(world, worker):
    world.put("/p/o-input")
    world.submit(job(data="o*") + REPLACE, hold=True)
    assert read(worker, "/p/o-input") == ["/p/o-input"]


@pytest.mark.parametrize("is_remade", [False, True])
def test_a_reader_of_a_merged_file_waits_while_its_gap_is_filled(world, worker, is_remade):
    parent = run(worker, job(events(3, 1) + MERGE + "MinSuccessFraction = 0.5;"), failing=1)
    if is_remade:
        remake(worker, "/p/all")
    world.command(Reschedule, parent)
    gap, reader = worker.start(), world.submit(TRUE + 'InputData = "/p/all";')
    assert worker.start() is None
    worker.finish(gap)
    assert worker.run() == [parent + 4, reader]
    assert (world.state(parent), content(world, "/p/all")) == ("Outputready", str(parent + 4).encode())


@pytest.mark.parametrize("jdl", [job(events(4, 2), "o%j"), job(path="/p/%j")])
def test_names_with_job_ids_replace_nothing(world, jdl):
    with pytest.raises(BadInput, match="can't replace anything"):
        world.submit(jdl + REPLACE)


@pytest.mark.parametrize("other", ["Parameters = {1, 2};", files(2)])
def test_work_that_was_split_in_two_ways_is_not_read_together(world, worker, other):
    run(worker, job(events(4, 2)))
    run(worker, job(other) + REPLACE)
    assert "split in two ways" in read(worker)


def test_a_reader_is_told_that_its_file_will_not_come(world, worker):
    failing, packing = world.submit(job()), world.submit(job(events(2, 2) + MERGE, path="/q"))
    readers = [world.submit(TRUE + f'InputData = "{name}";') for name in ("/p/o", "/q/all")]
    worker.run(2, failing=[failing])
    worker.finish(worker.start(), {"all.tar": b"parts"})
    world.settle()
    assert [world.status(reader)["MinorStatus"] for reader in readers] == [
        f"Waiting for the input file /p/o: job {failing} ended without writing it",
        f"Waiting for the input file /q/all: job {packing + 2} wrote /q/all.tar instead",
    ]


@pytest.mark.parametrize("entry", ["all", "*ll"])
@pytest.mark.parametrize(("old", "new"), [("all", "all.tar"), ("all.tar", "all")])
def test_a_merged_file_and_its_parts_in_a_tar_are_one_result(world, worker, entry, old, new):
    def merge_to(name, text):
        world.submit(text)
        worker.run(2)
        worker.finish(worker.start(), {name: b"merged"})

    merging = TRUE + f'OutputSandbox = "all"; MergeOutputData = "{entry}"; OutputPath = "/p";'
    merge_to(old, merging + events(4, 2))
    with pytest.raises(Conflict, match=f"/p/{old} exists already"):
        world.submit(merging + events(4, 2))
    with pytest.raises(Conflict, match="covers none or only a part"):
        world.submit(merging + events(4, 2, 4) + REPLACE)
    merge_to(new, merging + events(4, 2) + REPLACE)
    assert listed(world, "/p") == [f"/p/{new}"]


def outdated(world):
    files = world.wms.catalogue.records(ANA, "/p")["items"]
    return {file["Name"]: file["OutdatedBy"] for file in files if "OutdatedBy" in file}


@pytest.mark.parametrize(
    ("old", "new", "shape"),
    [
        (job(events(4, 2)), job(events(4, 2)), ""),
        (job(events(4, 2), "o*"), job(events(4, 2), "o*"), "FilesPerJob = 9;"),
        (job(events(4, 1)), job(events(4, 2)), "FilesPerJob = 9;"),
        (job(files(1, "/raw/?")), job(files(2, "/raw/?")), ""),
    ],
    ids=["names", "globs", "other events", "other files"],
)
def test_old_and_new_results_are_never_read_together(world, worker, old, new, shape):
    def partial():
        reader = run(worker, TRUE + f'InputData = "/p/**"; AllowPartialInput = true; {shape}')
        return [int(content(world, name)) for name in worker.read[reader + bool(shape)]]

    run(worker, old)
    parent = world.submit(new + REPLACE)
    world.settle()
    assert outdated(world) == {}
    worker.run(1)
    stale = [name for name in listed(world, "/p") if int(content(world, name)) < parent]
    assert stale and outdated(world) == dict.fromkeys(stale, parent)
    worker.run(failing=[parent + 2])
    assert outdated(world) == dict.fromkeys(stale, parent + 2)
    assert partial() == [parent + 1]
    for wanted in (stale[-1], f"{stale[-1]}*"):
        for more in ("", "AllowPartialInput = true;"):
            reader = run(worker, TRUE + f'InputData = "{wanted}"; {more}')
            assert f"job {parent + 2} failed without writing" in world.status(reader)["MinorStatus"]
    with pytest.raises(Conflict, match=f"job {parent + 2} was to replace"):
        world.wms.catalogue.require_current(ANA, stale[0])
    world.command(Reschedule, parent)
    worker.run(1)
    assert (outdated(world), partial()) == ({}, [parent + 1, parent + 2])


@pytest.mark.parametrize("way", ["kill", "keep"])
def test_an_old_result_stands_once_its_replacement_is_given_up(world, worker, way):
    run(worker, job())
    redo = world.submit(job() + REPLACE)
    if way == "kill":
        world.command(Kill, redo)
    else:
        worker.run(failing=[redo])
        jump(world, 30 * 86400)
        assert world.status(redo)["Archived"] and outdated(world) == {"/p/o": redo}
        world.wms.catalogue.remove_gaps(ANA, "/p/**")
    assert (outdated(world), read(worker)) == ({}, ["/p/o"])


@pytest.mark.parametrize("data", ["o", "o*"])
@pytest.mark.parametrize("is_redone", [False, True])
def test_who_depends_on_a_campaign_takes_its_gap_but_no_old_result_in_it(world, worker, data, is_redone):
    text = job(events(3, 1) + "MinSuccessFraction = 0.5;", data)
    if is_redone:
        run(worker, text)
    parent = run(worker, text + REPLACE, failing=1)
    reader = run(worker, TRUE + f'InputData = "/p/**"; DependsOn = {parent};')
    if is_redone:
        assert f"job {parent + 2} failed without writing" in world.status(reader)["MinorStatus"]
    else:
        assert len(worker.read[reader]) == 2


@pytest.mark.parametrize("wanted", ["/p/all", "/p/a*"])
def test_nobody_reads_a_merged_file_whose_renewal_has_failed(world, worker, wanted):
    parent = run(worker, job(events(3, 1) + MERGE + "MinSuccessFraction = 0.5;"), failing=1)
    world.command(Reschedule, parent)
    worker.run(failing=[parent + 4])
    assert f"job {parent + 4} failed without writing /p/all" in read(worker, wanted)
    world.command(Reschedule, parent)
    worker.run()
    assert read(worker, wanted) == ["/p/all"]
