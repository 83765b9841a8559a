import threading

import pytest

from dirac_wms.core.errors import BadInput, NotFound
from dirac_wms.services.control.service import Hold, Kill, Modify, Release, Reschedule
from dirac_wms.services.monitoring import service as monitoring
from dirac_wms.services.monitoring.search import Filters
from tests.support.services import ANA, BOB, TRUE, select


def test_a_killed_job_stays_killed_whatever_its_payload_exits_with(world):
    job, pilot = world.submit(), world.pilot()
    pilot.take()
    pilot.start(job)
    assert world.command(Kill, job) == {"changed": 1, "refused": []}
    assert world.command(Kill, job) == {"changed": 0, "refused": []}
    assert pilot.sync()["stop"] == [(job, 1)]
    pilot.end(job, "succeeded")
    assert (world.state(job), world.status(job)["MinorStatus"]) == ("Killed", "Killed by ana")


def test_hold_takes_back_a_queued_job_and_refuses_a_running_one(world):
    queued, started, pilot = world.submit(), world.submit(), world.pilot(2)
    pilot.take()
    pilot.start(started)
    outcome = world.command(Hold, queued, started, reason="wrong input")
    assert outcome["refused"] == [{"JobID": started, "Reason": "it is Running, so it can't be held"}]
    assert world.status(queued)["MinorStatus"] == "Held by ana: wrong input"
    assert pilot.sync()["stop"] == [(queued, 1)]


def test_a_subjob_that_is_lost_while_its_campaign_is_held_is_held_too(world):
    parent, pilot = world.submit(TRUE + "Parameters = 2;"), world.pilot()
    (job,) = pilot.take()
    pilot.start(job)
    assert world.command(Hold, parent) == {"changed": 1, "refused": []}
    pilot.end(job, "evicted")
    assert (world.state(parent), world.status(parent)["Subjobs"]) == ("Held", {"Held": 2})
    world.command(Release, parent)
    world.settle()
    assert (world.state(parent), world.status(parent)["Subjobs"]) == ("Running", {"Waiting": 2})


def test_rescheduling_a_parent_redoes_only_what_failed_or_was_killed(world):
    parent, pilot = world.submit(TRUE + "Parameters = 3;"), world.pilot()
    for outcome in ("succeeded", "failed"):
        pilot.end(*pilot.take(), outcome)
    world.command(Kill, parent)
    assert world.command(Reschedule, parent)["changed"] == 2
    world.settle()
    assert pilot.run_all() == [parent + 2, parent + 3]
    assert world.states(parent) == ["Ready", "Waiting", "Running", "Killed", "Running", "Outputready"]
    assert world.command(Reschedule, parent)["refused"][0]["JobID"] == parent


def test_modify_moves_a_job_to_another_queue(world):
    job, pilot = world.submit(TRUE + 'Site = "far"; Memory = 10;'), world.pilot()
    assert pilot.take() == []
    world.command(Modify, job, changes={"site": "A"})
    world.command(Modify, job, changes={"Memory": "1GB"})
    world.settle()
    assert pilot.take() == [job]
    assert pilot.attempt(job)["memory_mb"] == 1024
    pilot.start(job)
    assert world.command(Modify, job, changes={"Priority": "2"})["refused"]
    with pytest.raises(BadInput, match="Executable"):
        world.command(Modify, job, changes={"Executable": "/bin/false"})


def test_matching_goes_on_while_a_campaign_is_killed(world):
    parent = world.submit(TRUE + "Parameters = 3000;")
    theirs = world.submit(TRUE + "Parameters = 50;", caller=BOB)
    outcomes = []
    killer = threading.Thread(target=lambda: outcomes.append(world.command(Kill, parent)))
    killer.start()
    world.pilot(4).run_all()
    killer.join()
    assert outcomes[0]["refused"] == []
    assert (world.state(parent), world.state(theirs)) == ("Killed", "Outputready")


def test_ranges_and_groups_reach_only_the_callers_jobs(world):
    mine, theirs = (world.submit(TRUE + 'JobGroup = "g";', caller=caller) for caller in (ANA, BOB))
    assert world.wms.control.run(Hold(ANA), select(caller=ANA, group="g"))["changed"] == 1
    assert world.command(Kill, "1-999999999999")["changed"] == 1
    assert (world.state(mine), world.state(theirs)) == ("Killed", "Waiting")


def test_an_unknown_id_refuses_the_whole_command(world):
    job = world.submit()
    with pytest.raises(NotFound, match="no job 99"):
        world.command(Kill, job, 99)
    with pytest.raises(NotFound, match="50-60"):
        world.command(Kill, job, "50-60")
    with pytest.raises(BadInput, match="9-1"):
        world.command(Kill, "9-1")
    assert world.state(job) == "Waiting"


def test_pages_hold_each_job_once_however_the_selection_overlaps(world, monkeypatch):
    monkeypatch.setattr(monitoring, "_JOBS_A_PAGE", 4)
    world.submit()
    parent = world.submit(TRUE + 'Parameters = 10; JobGroup = "g";')
    last = world.submit()
    selection, seen, after = select(parent, last, "3-6", "5-8", 7, group="g"), [], 0
    while True:
        page = world.wms.monitoring.parameters(selection, after)
        seen += [item["JobID"] for item in page.items]
        if not (after := page.next):
            break
    assert seen == list(range(parent, last + 1))
    assert world.wms.monitoring.tally(selection)["counts"] == {"Waiting": 11}


def test_listing_filters(world):
    parent, plain = world.submit(TRUE + "Parameters = 2;"), world.submit(TRUE + 'JobGroup = "g";')
    world.pilot(site="A").take()

    def found(limit=9, before=0, **filters):
        return [
            record["JobID"] for record in world.wms.monitoring.search(ANA, Filters(**filters), limit, before)
        ]

    assert found() == [plain, parent]
    assert found(limit=1, before=plain) == [parent]
    assert found(parent=parent) == [parent + 2, parent + 1]
    assert found(status="queued") == found(site="A") == found(site="A/ce") == [parent + 1]
    assert found(site="a") == []
    assert found(group="g") == [plain]
    with pytest.raises(BadInput, match="nearest is 'Running'"):
        found(status="runing")
