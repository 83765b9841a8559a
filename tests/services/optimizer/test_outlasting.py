"""A job with no WallTime that outlasts its pilot goes to a longer one, or is held."""

import pytest

from dirac_wms.services.control.service import Modify, Release
from tests.services.scheduling.test_demand import demand
from tests.services.why.test_why import cause
from tests.support.services import OPERATOR, TRUE, open_ce

HOUR = 3600
RAN_OUT = "The pilot's time ran out"


def run_out(pilot, job, seconds, message=RAN_OUT):
    assert pilot.take(seconds_left=seconds, batch_slots=1) == [job]
    pilot.start(job)
    pilot.end(job, "evicted", message=message, wall_seconds=float(seconds))


def test_it_goes_to_a_pilot_with_more_time(world):
    short, long = world.pilot(seconds=HOUR), world.pilot(site="B", seconds=24 * HOUR)
    job = world.submit()
    run_out(short, job, HOUR)
    assert [(site["Site"], site["Eligible"]) for site in cause(world, job)["Sites"]] == [("B", 1), ("A", 0)]
    long.sync(free=False)
    assert (demand(world, "A", short.shape), demand(world, "B", long.shape)) == (0, 1)
    assert [long.take(seconds_left=hours * HOUR) for hours in (1.5, 3)] == [[], [job]]


@pytest.mark.parametrize(
    ("shape", "message"),
    [
        ({"seconds": HOUR}, RAN_OUT),
        ({"seconds": HOUR, "mode": "direct"}, "The pilot received SIGTERM"),
        ({"node": {"attributes": {"GLIDEIN_Max_Walltime": HOUR}}}, RAN_OUT),
    ],
    ids=["batch", "direct", "local in an allocation"],
)
def test_it_is_held_when_it_has_had_all_that_any_pilot_has_and_starts_afresh_on_release(
    world, shape, message
):
    world.wms.pilots.register_ces(OPERATOR, "B", [open_ce("ce", seconds=24 * HOUR, banned_users=["ana"])])
    pilot, job = world.pilot(**shape), world.submit()
    run_out(pilot, job, HOUR - 10, message)
    found = cause(world, job)
    assert (world.state(job), found["Kind"]) == ("Held", "hold")
    assert found["Reason"].startswith("It outlasts every pilot") and "lifetime_seconds" in found["Help"]
    world.check_books()
    world.command(Release, job)
    world.settle()
    assert pilot.take(seconds_left=100, batch_slots=1) == [job]


def test_a_job_whose_input_takes_most_of_each_pilots_time_is_held_too(world):
    pilot, job = world.pilot(seconds=HOUR), world.submit()
    while world.state(job) == "Waiting":
        assert pilot.take(seconds_left=HOUR) == [job]
        pilot.end(job, "evicted", message=RAN_OUT, wall_seconds=600.0)
    assert (world.state(job), world.status(job)["Attempts"]) == ("Held", 4)


@pytest.mark.parametrize(("message", "is_taken"), [(RAN_OUT, False), ("The pilot received SIGTERM", True)])
def test_only_the_end_of_a_pilots_time_makes_it_wait_for_a_younger_one(world, message, is_taken):
    pilot, job = world.pilot(seconds=HOUR), world.submit()
    run_out(pilot, job, 300, message)
    assert bool(pilot.take(seconds_left=300)) == is_taken
    assert is_taken or pilot.take(seconds_left=HOUR) == [job]


@pytest.mark.parametrize("name", ["WallTime", "CPUTime"])
def test_the_owners_new_word_replaces_what_was_learned(world, name):
    pilot, job = world.pilot(seconds=HOUR), world.submit(TRUE)
    run_out(pilot, job, 300)
    world.command(Modify, job, changes={name: "100"})
    world.settle()
    assert pilot.take(seconds_left=100) == [job]
