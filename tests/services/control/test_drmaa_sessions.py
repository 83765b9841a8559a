"""Deadlines, marks, signals, categories and the file systems on offer."""

import pytest

from dirac_wms.core.errors import BadInput, NotFound, NotPermitted
from dirac_wms.server.main import load_settings
from dirac_wms.services.control.marks import Marks
from dirac_wms.services.why.file_systems import file_systems
from tests.support.services import ANA, BOB, TRUE, select


def test_a_deadline_kills_what_has_not_ended(world):
    text = TRUE + f"Deadline = {int(world.now) + 50};"
    pilot, parent = world.pilot(2), world.submit(text + "Parameters = 3;")
    done, running = pilot.take()
    pilot.end(done)
    pilot.start(running)
    held = world.submit(text, hold=True)
    world.pass_time(49, [pilot])
    assert world.state(running) == "Running"
    world.pass_time(1)
    states = [world.state(job) for job in (done, running, parent + 3, held)]
    assert states == ["Outputready", "Killed", "Killed", "Killed"]
    assert world.status(running)["MinorStatus"] == "Killed at its Deadline"
    assert pilot.sync()["stop"] == [(running, 1)]
    with pytest.raises(BadInput, match="has passed"):
        world.submit(text)


def test_the_signal_is_among_the_parameters(world):
    pilot, job = world.pilot(), world.submit()
    pilot.take()
    pilot.end(job, "failed", exit_code=139, signal=128 + 11)
    found = world.wms.monitoring.parameters(select(job)).items[0]["Parameters"]
    assert (found["Signal"], found["CoreDumped"]) == ("SIGSEGV", True)


def test_each_job_is_marked_for_one_claimant(world):
    marks, (one, two) = Marks(world.wms.db), (world.submit(), world.submit())
    assert marks.claim(select(one, caller=ANA), "m", "x") == [one]
    assert marks.claim(select(one, two, caller=ANA), "m", "y") == [two]
    assert marks.claim(select(one, two, caller=ANA), "m", "x") == [one]
    assert [marks.page(*who, 0).items for who in ((ANA, "m"), (ANA, "n"), (BOB, "m"))] == [[one, two], [], []]
    with pytest.raises(NotPermitted):
        marks.claim(select(one, caller=BOB), "m", "x")
    with pytest.raises(NotFound):
        marks.claim(select(two + 1, caller=ANA), "m", "x")


def test_a_file_system_is_offered_only_where_the_job_could_run(world):
    def offered(text=""):
        found = file_systems(
            world.wms.db, world.wms.filter, world.wms.queue_assigner, ANA, text and TRUE + text
        )
        return [(each["CEName"], each["Paths"]) for each in found]

    world.pilot(file_systems=[{"name": "lab", "paths": ["/u/{owner}"], "hosts": []}])
    assert offered() == offered("Memory = 10;") == [("A/ce", ["/u/ana"])]
    assert offered('Site = "B";') == offered("Memory = 9000;") == []
    world.now += 4000
    assert offered()
    world.pilot(site="B")
    assert not offered()


def test_a_wrong_category_stops_the_server_from_starting():
    with pytest.raises(BadInput, match=r"job_categories\.big.*Memory"):
        load_settings(None, ['job_categories={"big": "Memory = lots"}'])
