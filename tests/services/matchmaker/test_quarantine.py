"""Black holes."""

import msgspec
import pytest

from dirac_wms.core.errors import NotFound
from dirac_wms.services.control.service import Kill, Release, Reschedule
from tests.support.services import ANA, BOB, OPERATOR, TRUE


def nodes(world):
    return {record["Node"]: record["State"] for record in world.wms.quarantine.records(OPERATOR)}


def fail(pilot, most=1000, outcome="failed"):
    """Fails jobs in a second each for as long as it gets any, and returns them."""
    failed = []
    while len(failed) < most and (jobs := pilot.take()):
        failed += jobs
        pilot.end(jobs[0], outcome, wall_seconds=1.0, message="No /cvmfs")
    return failed


def succeed(pilot):
    (job,) = pilot.take()
    pilot.end(job)


@pytest.fixture
def brief(world):
    """Probes come after 5, 10, 20 and 40 s."""
    world.settings = msgspec.structs.replace(world.settings, quarantine_seconds=5)
    world.restart()


@pytest.fixture
def pair(world):
    return world.pilot(node={"host": "good"}), world.pilot(node={"host": "bad"})


def test_a_black_hole_is_quarantined_and_its_jobs_finish_elsewhere(world, pair):
    """All but the first, which failed before anything spoke against the node."""
    good, bad = pair
    good.sync(free=False)
    parent = world.submit(TRUE + "Parameters = 12; Merge = true;")
    first, _ = fail(bad, 2)
    succeed(good)
    assert len(fail(bad)) == 3
    assert nodes(world) == {"A/bad": "quarantined"}
    good.run_all()
    assert world.status(parent)["Subjobs"] == {"Outputready": 11, "Failed": 2}
    assert "Failed" not in {state for job in range(first + 1, first + 12) for state in world.states(job)}
    assert "A/bad has since been quarantined" in world.status(parent)["MinorStatus"]
    world.command(Reschedule, parent)
    world.settle()
    assert (good.run_all(), world.state(parent)) == ([first, first + 12], "Outputready")


def test_jobs_that_a_bad_node_failed_stay_failed_and_their_owner_is_told(world):
    bad, jobs = world.pilot(node={"host": "bad"}), [world.submit() for _ in range(6)]
    assert fail(bad) == jobs
    again = [world.submit() for _ in jobs]
    assert world.pilot().run_all() == again
    assert nodes(world) == {"A/bad": "quarantined"}
    told = "No /cvmfs. Its node A/bad has since been quarantined: `reschedule` runs it again"
    for job in jobs:
        assert (world.state(job), world.status(job)["MinorStatus"]) == ("Failed", told)
        assert world.wms.why.job(ANA, job)["Causes"][0]["Reason"] == told


def test_a_job_that_fails_everywhere_gets_one_more_run_at_most(world):
    pilots = [world.pilot() for _ in range(4)]
    for pilot in pilots:
        pilot.sync(free=False)
    first, second = world.submit(), world.submit()
    assert [fail(pilot) for pilot in pilots] == [[first, second], [second], [], []]
    assert world.state(first) == world.state(second) == "Failed"


def test_a_job_that_was_spared_does_not_wait_long_for_a_node_that_has_gone(world, pair):
    good, bad = pair
    good.sync(free=False)
    jobs = [world.submit(), world.submit()]
    assert (fail(bad), world.state(jobs[1])) == (jobs, "Waiting")
    good.sync(free=False, leaving="Drained")
    world.pass_time(100, calling=[bad])
    assert bad.take() == []
    world.pass_time(140, calling=[bad])
    assert (fail(bad), world.state(jobs[1])) == (jobs[1:], "Failed")


def test_a_black_hole_costs_one_job_while_siblings_run_long_elsewhere(world, pair):
    good, bad = pair
    parent = world.submit(TRUE + "Parameters = 30;")
    good.start(long := good.take()[0])
    assert len(fail(bad)) == 29
    world.pass_time(70, calling=pair)
    assert (nodes(world), bad.take()) == ({"A/bad": "quarantined"}, [])
    good.end(long)
    good.run_all()
    assert world.status(parent)["Subjobs"] == {"Outputready": 29, "Failed": 1}


def test_a_campaign_that_a_black_hole_got_held_waits_for_its_owner(world, pair):
    """Python's `wait` has called it a failure, so its owner may have sent it anew."""
    good, bad = pair
    parent = world.submit(TRUE + "Parameters = 30;")
    failed = fail(bad)
    assert len(failed) == 10
    assert (world.state(parent), nodes(world)) == ("Held", {"A/bad": "failing"})
    world.command(Release, failed[-1] + 1)
    world.settle()
    succeed(good)
    assert (world.state(parent), nodes(world), good.take()) == ("Held", {"A/bad": "quarantined"}, [])
    assert "has since been quarantined" in world.status(parent)["Failures"][0]["Cause"]
    world.command(Release, parent)
    world.command(Reschedule, parent)
    world.settle()
    good.run_all()
    assert world.state(parent) == "Outputready"


def test_lone_jobs_are_alike_by_their_executable(world, pair):
    good, bad = pair
    for _ in range(5):
        world.submit()
    fail(bad)
    world.submit('Executable = "/bin/echo";')
    succeed(good)
    assert nodes(world) == {"A/bad": "failing"}
    world.submit()
    succeed(good)
    assert nodes(world) == {"A/bad": "quarantined"}


def test_a_campaign_that_fails_everywhere_blames_no_node(world, pair):
    parent = world.submit(TRUE + "Parameters = 40;")
    while any([fail(pilot, 1) for pilot in pair]):  # noqa: C419
        pass
    world.pass_time(100, calling=pair)
    assert world.state(parent) == "Held"
    assert set(nodes(world).values()) == {"failing"}


def test_quick_successes_and_scattered_failures_trip_nothing(world, pair):
    good, other = pair
    world.submit(TRUE + "Parameters = 30;")
    for _ in range(3):
        fail(other, 4)
        succeed(good)
        other.end(other.take()[0], wall_seconds=0.3)
        assert nodes(world) == {}


def test_a_node_on_which_a_sibling_runs_on_is_not_blamed(world):
    good, wide = world.pilot(), world.pilot(2)
    world.submit(TRUE + "Parameters = 30;")
    first, second = wide.take()
    wide.start(first)
    world.now += 1
    wide.end(second, "failed")
    fail(wide, 6)
    succeed(good)
    assert list(nodes(world).values()) == ["failing"]


def test_bad_jobs_that_fail_on_a_sound_node_too_clear_the_first(world, pair):
    good, innocent = pair
    parent = world.submit(TRUE + "Parameters = 7;")
    bad_jobs = fail(innocent, 5)
    succeed(good)
    assert nodes(world) == {"A/bad": "quarantined"}
    world.command(Reschedule, parent)
    world.settle()
    assert fail(good, 5) == bad_jobs
    succeed(good)
    assert (nodes(world), world.status(parent)["Subjobs"]) == ({}, {"Outputready": 2, "Failed": 5})


def test_a_node_is_probed_with_one_job_until_it_has_healed(world):
    good, bad = world.pilot(), world.pilot(4, node={"host": "bad"})
    parent = world.submit(TRUE + "Parameters = 5; ShallowRetryCount = 0;")
    for _ in range(2):
        for job in bad.take():
            bad.end(job, "unfit", exit_code=0, message="sudo refuses")
    assert nodes(world) == {"A/bad": "quarantined"}
    world.pass_time(599, calling=[good, bad])
    assert bad.take() == []
    world.pass_time(2, calling=[good, bad])
    (probe,) = bad.take()
    assert bad.take() == []
    bad.end(probe, "failed")
    assert world.state(probe) == "Waiting"
    world.pass_time(1100, calling=[good, bad])
    assert bad.take() == []
    world.pass_time(101, calling=[good, bad])
    succeed(bad)
    assert (nodes(world), len(bad.run_all()), world.state(parent)) == ({}, 4, "Outputready")


def test_a_killed_campaign_is_not_revived_and_an_operator_can_release(world, pair):
    good, bad = pair
    parent = world.submit(TRUE + "Parameters = 9;")
    fail(bad, 5)
    good.end(good.take()[0], send=False)
    good.sync(free=False)
    world.command(Kill, parent)
    world.settle()
    assert (world.state(parent), nodes(world)) == ("Killed", {"A/bad": "quarantined"})
    world.wms.quarantine.release(OPERATOR, "A/bad")
    job = world.submit()
    assert bad.take() == [job]
    with pytest.raises(NotFound):
        world.wms.quarantine.release(OPERATOR, "A/bad")


def test_a_retry_prefers_another_node_but_doesnt_wait_long_for_one(world, pair):
    other, first = pair
    job = world.submit(TRUE + "RetryCount = 3;")
    assert fail(first, 2) == [job, job]  # no other pilot has called
    other.sync(free=False)
    assert fail(first) == [job]
    world.pass_time(40, calling=pair)
    assert first.take() == [job]
    first.end(job, "lost")
    assert (first.take(), other.take()) == ([], [job])


@pytest.mark.parametrize(("shape", "jdl"), [({"isolation": "sudo"}, ""), ({}, 'Container = "/a.sif";')])
def test_a_broken_account_or_container_closes_the_node_to_that_owner_only(world, brief, shape, jdl):
    pilot = world.pilot(node={"host": "n", "attributes": {"HasApptainer": True}}, **shape)
    bobs = world.submit(TRUE + jdl, BOB)
    assert fail(pilot, outcome="unfit") == [bobs] * 5
    anas = world.submit()
    assert (pilot.run_all(), nodes(world)) == ([anas], {"A/n:bob": "quarantined"})
    world.pass_time(6, calling=[pilot])
    assert fail(pilot, outcome="unfit") == [bobs]
    world.pass_time(11, calling=[pilot])
    assert (pilot.run_all(), nodes(world)) == ([bobs], {})


def test_bad_jobs_that_can_run_nowhere_else_dont_keep_their_node_closed(world, brief):
    good, only = world.pilot(site="B"), world.pilot(node={"host": "n"})
    bad_jobs = [world.submit(TRUE + 'Site = "A";') for _ in range(5)]
    fail(only)
    world.submit()
    succeed(good)
    assert nodes(world) == {"A/n": "quarantined"}
    world.command(Reschedule, *bad_jobs)
    sound = world.submit(TRUE + 'Site = "A";')
    for seconds in (6, 11, 21):
        world.pass_time(seconds, calling=[good, only])
        assert fail(only) == bad_jobs[:1]
    world.pass_time(41, calling=[good, only])
    assert fail(only, 5) == bad_jobs
    assert (only.run_all(), nodes(world)) == ([sound], {})
    assert {world.state(job) for job in bad_jobs} == {"Failed"}


def test_why_names_the_quarantine_of_a_ces_only_node(world):
    job = world.submit()
    fail(world.pilot(type="local"), outcome="unfit")
    (cause,) = world.wms.why.job(ANA, job)["Causes"]
    assert "the node is quarantined until" in cause["Reason"]
