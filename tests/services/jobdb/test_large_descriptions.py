"""No thread that owners share parses a large JDL, and the Optimizer and the Splitter take owners in turn."""

import threading

import pytest

from dirac_wms import jdl
from dirac_wms.core.errors import BadInput
from dirac_wms.db import tables
from dirac_wms.services.control.service import Kill, Modify, Release, Reschedule
from dirac_wms.services.jobdb import large_descriptions
from dirac_wms.services.jobdb.descriptions import LARGE_CHARACTERS
from dirac_wms.services.jobdb.selection import Selection
from dirac_wms.services.optimizer import splitter
from dirac_wms.services.optimizer.splitter import CHUNK
from tests.support.services import ANA, BOB, TRUE

PADDING = "#" * LARGE_CHARACTERS + "\n"
LARGE = PADDING + TRUE + "Parameters = 3;"


class Parses:
    """Lists the threads that parse a large JDL, and keeps them waiting while `go` is clear."""

    def __init__(self, monkeypatch):
        self.threads, self.go, parse = [], threading.Event(), jdl.parse

        def watched(text, *arguments):
            if len(text) > LARGE_CHARACTERS:
                self.threads.append(threading.current_thread())
                assert self.go.wait(90)
            return parse(text, *arguments)

        monkeypatch.setattr(jdl, "parse", watched)


def made(world, parent):
    return sum(job.parent_id == parent for job in world.rows(tables.jobs))


def test_the_largest_campaigns_are_not_parsed_again_for_each_chunk(world, monkeypatch):
    text = "#" * 11_500_000 + f"\n{TRUE} Parameters = {4 * CHUNK};"
    parents = [world.submit(text, settle=False) for _ in range(3)]
    parses = Parses(monkeypatch)
    parses.go.set()
    world.settle()
    assert len(world.pilot(2).take()) == 2
    assert [made(world, parent) for parent in parents] == [4 * CHUNK] * 3
    assert parses.threads == []


def test_after_a_restart_others_jobs_run_while_large_ones_are_parsed(world, monkeypatch):
    queued = world.submit(LARGE)
    unsplit, single = (world.submit(text, settle=False) for text in (LARGE, PADDING + TRUE))
    world.restart()
    parses, pilot = Parses(monkeypatch), world.pilot(9)
    assert pilot.take() == []
    others = [world.submit(text, BOB, settle=False) for text in (TRUE, TRUE + "Parameters = 1;")]
    world.wms.splitter.run_once()
    world.wms.optimizer.run_once()
    assert sorted(pilot.take()) == [others[0], others[1] + 1]
    assert world.wms.why.job(BOB, others[0])["Status"] == "Queued"
    assert world.status(queued + 1)["MinorStatus"] == "Waiting for the server to read its JDL"
    parses.go.set()
    world.settle()
    assert sorted(pilot.take()) == [*range(queued + 1, queued + 4), *range(unsplit + 1, unsplit + 4), single]
    assert len(parses.threads) == 3
    assert threading.current_thread() not in parses.threads
    assert not any(job.interruptions or job.losses for job in world.rows(tables.jobs))


def test_an_owners_large_descriptions_displace_only_their_own(world, monkeypatch):
    monkeypatch.setattr(large_descriptions, "ROOM_BYTES", 1)
    monkeypatch.setattr(large_descriptions, "_IN_USE_SECONDS", 0)
    parents = [world.submit(LARGE, BOB, settle=False), *(world.submit(LARGE, settle=False) for _ in range(3))]
    parses = Parses(monkeypatch)
    world.wms.splitter.run_once()
    assert [made(world, parent) for parent in parents] == [3, 0, 0, 3]
    parses.go.set()
    world.settle()
    assert [made(world, parent) for parent in parents] == [3] * 4


def test_a_chunk_of_costly_subjobs_is_short_and_a_kill_ends_their_cost(world):
    values = ",".join(map(str, range(200)))
    parent = world.submit(
        TRUE + f"Parameters = {CHUNK}; Requirements = member(%(index)s, {{{values}}});", settle=False
    )
    world.wms.splitter.run_once()
    assert 0 < made(world, parent) < CHUNK / 5
    world.command(Kill, parent)
    world.wms.splitter.run_once()
    assert (made(world, parent), world.state(parent)) == (CHUNK, "Killed")


def killed_in_mid_split(world, extra=""):
    """Returns the parent, and how many of its 600 subjobs there are."""
    parent = world.submit(f"{TRUE} Parameters = 600; {extra}", settle=False)
    world.wms.splitter.run_once()
    count = made(world, parent)
    world.command(Kill, parent)
    status = world.status(parent)
    assert (status["Status"], status["MinorStatus"]) == ("Killed", "Killed by ana")
    assert status["Subjobs"] == {"Killed": 600}
    world.restart()
    world.settle()
    assert 0 < made(world, parent) == count < 600
    return parent, count


@pytest.fixture
def short_chunks(monkeypatch):
    monkeypatch.setattr(splitter, "CHUNK", 100)


def test_a_kill_ends_a_split_and_a_reschedule_takes_it_up_again(world, short_chunks):
    parent, _ = killed_in_mid_split(world)
    world.command(Reschedule, parent)
    world.settle()
    assert world.status(parent)["Subjobs"] == {"Waiting": 600}


def test_rescheduling_one_subjob_of_a_split_that_was_killed_runs_no_other(world, short_chunks):
    parent, _ = killed_in_mid_split(world)
    world.command(Reschedule, parent + 2)
    world.settle()
    assert world.pilot(5).run_all() == [parent + 2]
    assert world.status(parent)["Subjobs"] == {"Outputready": 1, "Killed": 599}
    assert world.state(parent) == "Failed"


def test_a_split_that_was_killed_is_past_expiry_and_is_archived(world, short_chunks):
    parent, _ = killed_in_mid_split(world, "MaxWaitTime = 60;")
    world.now += 100
    world.settle()
    assert world.wms.job_monitor.delete(Selection.parse(ANA, [parent]))["changed"] == 1
    world.settle()
    assert world.rows(tables.jobs) == []
    assert (world.state(parent), world.status(parent)["Subjobs"]) == ("Killed", {"Killed": 600})


def test_a_killed_campaign_never_shows_as_being_split(world):
    parent = world.submit(TRUE + "Parameters = 3;", settle=False)
    world.command(Kill, parent)
    assert world.status(parent)["MinorStatus"] == "Killed by ana: its subjobs are being ended"


def test_a_long_value_for_modify_is_refused_unread(monkeypatch):
    monkeypatch.delattr(jdl, "check_changes")
    with pytest.raises(BadInput, match="16 kB in all"):
        Modify(ANA, {"Requirements": "1 + " * 10_000 + "1"})


def test_a_short_jdl_that_expands_much_takes_its_owners_room_and_not_everybodys(world, monkeypatch):
    monkeypatch.setattr(large_descriptions, "ROOM_BYTES", 1)
    with world.wms.pacer.serving_request("ana"):
        first, _ = (world.submit(f"{TRUE} Own = {{{'1,' * 3000}1}};", settle=False) for _ in range(2))
    threads, parse = [], jdl.parse
    monkeypatch.setattr(
        jdl, "parse", lambda *given: threads.append(threading.current_thread()) or parse(*given)
    )
    world.wms.outputs._descriptions.get(first)
    assert len(threads) == 1
    assert threading.current_thread() not in threads


def test_the_splitter_takes_owners_in_turn(world):
    many = [world.submit(TRUE + "Parameters = 1;", settle=False) for _ in range(40)]
    other = world.submit(TRUE + "Parameters = 1;", BOB, settle=False)
    world.wms.splitter.run_once()
    assert made(world, other) == 1
    assert 0 < len(world.rows(tables.jobs)) - 42 < len(many) / 2


@pytest.mark.parametrize("is_behind", [False, True])
def test_the_optimizer_takes_owners_in_turn(world, monkeypatch, is_behind):
    many, other = world.submit(TRUE + "Parameters = 1200;", hold=True), world.submit(caller=BOB, hold=True)
    world.command(Release, many)
    world.now += 1
    world.command(Release, other, caller=BOB)
    world.restart()
    monkeypatch.setattr(world.wms.pacer, "delay", lambda owner: 0.1 * (is_behind and owner == "ana"))
    world.wms.optimizer.run_once()
    assert world.state(other) == "Waiting"
    assert (world.state(many + 1) == "Ready") is is_behind
    assert world.state(many + 600) == "Ready"


def test_one_batch_expands_few_costly_jobs_of_an_owner_and_the_rest_follow(world):
    parent = world.submit(f'{TRUE} Parameters = 4; Arguments = "{"%s " * 8000}";')
    other, pilot = world.submit(caller=BOB), world.pilot(5)
    first = pilot.take()
    assert other in first
    assert len(first) < 4
    assert any(pilot.id in news.pilots for news in world.news)
    assert sorted(first + pilot.take() + pilot.take()) == [*range(parent + 1, parent + 5), other]


def test_a_large_split_by_files_is_resized_by_its_owners_thread(world, monkeypatch):
    for name in "ab":
        world.put(f"/users/{name}")
    parent = world.submit(f'{PADDING}{TRUE} InputData = "/users/*"; FilesPerJob = 1;', settle=False)
    threads, resized = set(), jdl.Description.resized
    monkeypatch.setattr(
        jdl.Description, "resized", lambda *given: threads.add(threading.current_thread()) or resized(*given)
    )
    world.settle()
    assert world.pilot(2).take() == [parent + 1, parent + 2]
    assert threads
    assert threading.current_thread() not in threads


def test_a_job_that_reads_a_large_jobs_output_holds_nobody_up_after_a_restart(world, monkeypatch):
    reader = world.submit(TRUE + 'InputData = "/users/made";', BOB, settle=False)
    world.submit(PADDING + TRUE + 'OutputData = "LFN:/users/made";', hold=True, settle=False)
    world.restart()
    parses, other = Parses(monkeypatch), world.submit(caller=BOB, settle=False)
    world.wms.optimizer.run_once()
    assert (world.state(other), world.status(reader)["MinorStatus"]) == ("Waiting", "Accepted")
    parses.go.set()
    world.settle()
    assert world.status(reader)["MinorStatus"].startswith("Waiting for")
