"""A job that is stopped for memory or time gets more."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from dirac_wms.core.learning import Learned
from dirac_wms.services.control.service import Modify
from tests.support.services import TRUE


def outgrow(pilot, job, limit, field, peak=lambda limit: limit + 1):
    """Passes the limit at every attempt, and returns the limits that were given."""
    limits = []
    while pilot.take() == [job]:
        limits.append(pilot.attempt(job)[field])
        pilot.end(job, "failed", limit=limit, message="Exceeded", memory_mb=peak(limits[-1]))
    return limits


@pytest.mark.parametrize(
    ("name", "limit", "field"),
    [
        ("Memory", "memory", "memory_mb"),
        ("WallTime", "wall", "wall_seconds"),
        ("CPUTimeLimit", "cpu", "cpu_limit_seconds"),
    ],
)
def test_a_limit_doubles_up_to_its_cap_and_spends_no_retry(world, name, limit, field):
    job = world.submit(TRUE + f"{name} = 100; ShallowRetryCount = 0;")
    assert outgrow(world.pilot(), job, limit, field) == [100, 200, 400]
    assert (world.state(job), world.status(job)["MinorStatus"]) == ("Failed", "Exceeded")


def test_the_peak_counts_and_so_does_the_largest_ce(world):
    job, pilot = world.submit(TRUE + "Memory = 1000; LimitGrowth = 64;"), world.pilot(memory_mb=5000)
    assert outgrow(pilot, job, "memory", "memory_mb", lambda limit: max(limit + 1, 3000)) == [
        1000,
        3750,
        5000,
    ]
    assert world.state(job) == "Failed"


def test_a_job_moves_to_a_larger_ce(world):
    job, small, large = (
        world.submit(TRUE + "Memory = 1000;"),
        world.pilot(memory_mb=1000),
        world.pilot(site="B"),
    )
    assert outgrow(small, job, "memory", "memory_mb") == [1000]
    assert large.sync()["jobs"][0]["memory_mb"] == 2000


@pytest.mark.parametrize(
    ("jdl", "limit"), [("Memory = 100; LimitGrowth = 1;", "memory"), ("Disk = 100;", "disk")]
)
def test_some_limits_are_final(world, jdl, limit):
    job = world.submit(TRUE + jdl)
    assert outgrow(world.pilot(disk_mb=1000), job, limit, f"{limit}_mb") == [100]


def test_waiting_siblings_that_asked_for_the_same_learn(world, monkeypatch):
    monkeypatch.setattr("dirac_wms.services.optimizer.limit_growth.CHUNK", 2)
    parent = world.submit(TRUE + 'Parameters = {100, 100, 50, 100, 100, 100}; Memory = "%s";')
    stranger, pilot = world.submit(TRUE + "Memory = 100;"), world.pilot()
    assert pilot.take() == [parent + 1]
    pilot.end(parent + 1, "failed", limit="memory", memory_mb=101)
    world.command(Modify, parent + 6, changes={"Memory": "70"})
    world.settle()
    given = {job["job"]: job["memory_mb"] for job in world.pilot(8).sync()["jobs"]}
    assert [given[parent + n] for n in range(1, 7)] == [200, 200, 50, 200, 200, 70]
    assert given[stranger] == 100


@given(st.integers(1, 10**6))
def test_a_size_is_rounded_up_a_little(megabytes):
    assert megabytes <= Learned(image_kb=megabytes * 1024).attributes()["ImageSize"] / 1024 < 1.07 * megabytes
