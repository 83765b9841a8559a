"""Idle pilots leave for a larger one that a waiting job needs."""

import pytest

from dirac_wms.core.pilot_sizes import Size
from dirac_wms.services.control.service import Kill
from dirac_wms.services.matching.resources import RefusedSize
from dirac_wms.services.pilots.making_way import QUEUED_SECONDS
from tests.services.scheduling.test_sized_pilots import CE, NODE, queued
from tests.services.why.test_why import lite  # noqa: F401
from tests.support.services import OPERATOR, TRUE, open_ce, sized

SMALL, LARGE = Size(), Size(4)
WIDE = TRUE + "NumberOfProcessors = 4;"


@pytest.fixture
def site(lite):  # noqa: F811
    return lite


def running(world, count, size=SMALL):
    pilots = [queued(world, size) for _ in range(count)]
    for pilot in pilots:
        pilot.sync()
    return pilots


def full(most):
    return open_ce("ce", **sized(**NODE), available=False, full_at=most)


def poll(world, *shapes):
    world.wms.pilots.register_ces(OPERATOR, "A", shapes)
    world.wms.pilots.make_way("A", shapes)


def retired(pilots):
    return ["retire" in pilot.sync() for pilot in pilots]


def test_idle_pilots_leave_once_a_larger_one_has_had_to_wait(site):
    busy, idle = running(site, 2)
    small = site.submit()
    assert busy.take() == [small]
    job, large = site.submit(WIDE), queued(site, LARGE)
    poll(site, CE)
    assert retired([busy, idle]) == [False, False]
    site.now += QUEUED_SECONDS
    poll(site, CE)
    assert retired([busy]) == [False]
    assert idle.sync()["retire"] == "The pilot was idle, and makes way for one of 4 cores"
    assert large.take() == [job]


@pytest.mark.parametrize("cause", ["its job has gone", "it is stuck"])
def test_none_leaves_for_a_pilot_that_would_be_of_no_use(site, cause):
    pilots, job, shape = running(site, 1), site.submit(WIDE), CE
    queued(site, LARGE)
    if cause == "it is stuck":
        shape = open_ce("ce", **sized(**NODE), refused_sizes=[RefusedSize(LARGE, "it is held")])
    else:
        site.command(Kill, job)
    site.now += QUEUED_SECONDS
    poll(site, shape)
    assert retired(pilots) == [False]


def test_at_max_pilots_only_as_many_leave_as_need_a_place(site):
    first, *others = pilots = running(site, 3)
    poll(site, full(3))
    assert retired(pilots) == [False] * 3
    site.submit(WIDE)
    for _ in range(2):
        poll(site, full(3))
    assert retired(pilots) == [True, False, False]
    first.sync(leaving="retired")
    # The agent has yet to see it go.
    poll(site, full(3))
    assert retired(others) == [False, False]


def test_none_leaves_for_a_job_that_another_ce_has_room_for(site):
    pilots = running(site, 1)
    site.submit(WIDE)
    poll(site, full(1), open_ce("next", **sized(**NODE)))
    assert retired(pilots) == [False]


def test_a_pilot_is_not_replaced_by_one_of_its_own_size(site):
    (pilot,) = running(site, 1)
    site.submit()
    poll(site, full(1))
    assert "retire" not in pilot.sync(free=False)


def test_one_that_holds_a_bad_nodes_slot_stays(site):
    pilot = queued(site, SMALL)
    pilot.node["attributes"]["PilotFault"] = "no such module"
    pilot.sync(free=False)
    site.submit(WIDE)
    poll(site, full(1))
    assert "retire" not in pilot.sync(free=False)


@pytest.mark.parametrize("lose_reply", [False, True])
def test_one_that_is_just_being_given_a_job_keeps_it_and_stays(site, lose_reply):
    (pilot,) = running(site, 1)
    site.submit(WIDE)
    poll(site, full(1))
    job = site.submit()
    reply = pilot.sync(lose_reply=lose_reply)
    assert ([each["job"] for each in reply["jobs"]], "retire" in reply) == ([job], False)
    poll(site, full(1))
    assert (retired([pilot]), list(pilot.held)) == ([False], [(job, 1)])
