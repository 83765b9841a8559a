"""A job doesn't come back after its time because another was rescheduled."""

import pytest

from dirac_wms.services.control.service import Reschedule
from tests.support.archive import delete
from tests.support.services import TRUE

LIMITS = ["Deadline = {moment};", "ExpiryTime = {moment};", "MaxWaitTime = 50;"]
DAG = 'Type = "DAG"; Nodes = [a = [description = []]; b = [description = []]]; Dependencies = {{a, b}};'


def limited(world, limit):
    return TRUE + limit.format(moment=int(world.now) + 50)


def reschedule(world, *ids):
    changes = world.command(Reschedule, *ids)
    world.settle()
    return changes


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("split", ["", "Parameters = 2;"])
def test_a_dependant_comes_back_only_before_its_time(world, limit, split):
    pilot, first = world.pilot(), world.submit()
    second = world.submit(limited(world, limit) + f"DependsOn = {first};" + split)
    third = world.submit(TRUE + f"DependsOn = {second};")
    pilot.run_all(lambda job: "failed")
    reschedule(world, first)
    assert world.state(second) == "Ready"
    pilot.run_all(lambda job: "failed")
    world.pass_time(60, calling=[pilot])
    reschedule(world, first)
    assert (pilot.run_all(), world.state(second), world.state(third)) == ([first], "Failed", "Failed")
    assert world.status(second)["MinorStatus"].endswith(f"this one's {limit.split()[0]} had passed")
    reschedule(world, second)
    pilot.run_all()
    assert world.state(second) == world.state(third) == "Outputready"


@pytest.mark.parametrize("limit", LIMITS)
def test_a_node_comes_back_after_its_time_only_with_its_parent(world, limit):
    pilot, parent = world.pilot(), world.submit(limited(world, limit) + DAG)
    (first,) = pilot.run_all(lambda job: "failed")
    world.pass_time(60, calling=[pilot])
    reschedule(world, first)
    assert (pilot.run_all(), world.state(parent)) == ([first], "Failed")
    reschedule(world, parent)
    assert (pilot.run_all(), world.state(parent)) == ([first + 1], "Outputready")


def test_a_copy_is_not_bound_by_the_time_that_its_original_missed(world):
    pilot, parent = world.pilot(), world.submit(limited(world, LIMITS[0]) + DAG)
    world.pass_time(60, calling=[pilot])
    delete(world, parent)
    copy = reschedule(world, parent)["copies"][0]["CopyID"]
    reschedule(world, *pilot.run_all(lambda job: "failed"))
    pilot.run_all()
    assert world.state(copy) == "Outputready"
