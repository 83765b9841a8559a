"""A URL in an InputSandbox that a CE can't fetch."""

import pytest

from dirac_wms.services.control.commands import Reschedule
from dirac_wms.services.matching.sites import SiteState
from dirac_wms.services.matchmaker.unreachable_urls import ROUNDS
from tests.services.why.test_why import cause, lite  # noqa: F401
from tests.support.services import OPERATOR, TRUE, World

JDL = TRUE + 'InputSandbox = "root://far//f"; ShallowRetryCount = 0;'
WORDS = "Can't fetch root://far//f: the agent's relay can't carry root URLs"


def miss(pilot, job, **options):
    assert pilot.take(**options) == [job]
    faults = [{"source": "url:root://far", "element": ""}]
    pilot.report(job, "ended", outcome="unavailable", message=WORDS, faults=faults)
    pilot.sync(free=False)
    pilot.world.settle()


@pytest.mark.parametrize("mode", ["pilot", "direct"])
def test_the_job_goes_elsewhere_at_no_cost_and_why_says_so(world, mode):
    options = {"batch_slots": 1} if mode == "direct" else {}
    closed, other = world.pilot(mode=mode), world.pilot(site="B")
    job = world.submit(JDL)
    miss(closed, job, **options)
    assert (closed.take(**options), world.wms.pilots.demand("A", [closed.shape])) == ([], {"ce": 0})
    ((obstacle,),) = (each["Obstacles"] for each in cause(world, job)["Sites"] if each["Site"] == "A")
    assert obstacle["Kind"] == "url" and "from root://far" in obstacle["Reason"]
    assert (other.run_all(), world.state(job)) == ([job], "Outputready")
    assert not world.wms.quarantine.records(OPERATOR)


def test_it_fails_with_its_cause_once_no_ce_that_takes_it_can_fetch_it(lite):  # noqa: F811
    pilots, _ = [lite.pilot(site=site, tags=["x"]) for site in "AB"], lite.pilot(site="untagged")
    job = lite.submit(JDL + 'Tags = "x"; RetryCount = 9;')
    for _ in range(2):
        for _ in range(ROUNDS):
            assert lite.state(job) == "Waiting"
            lite.pass_time(40, calling=pilots)
            for pilot in pilots:
                miss(pilot, job)
        status = lite.status(job)
        assert (status["Status"], status["MinorStatus"].startswith(WORDS)) == ("Failed", True)
        lite.command(Reschedule, job)
        lite.settle()


def test_it_waits_for_a_site_that_is_closed_for_now(lite):  # noqa: F811
    closed, other = lite.pilot(), lite.pilot(site="B")
    lite.wms.sites.set_state(OPERATOR, "B", SiteState.BANNED, "repairs", False)
    job = lite.submit(JDL)
    miss(closed, job)
    assert closed.take() == []
    lite.wms.sites.set_state(OPERATOR, "B", SiteState.ACTIVE, "", False)
    assert other.take() == [job]


def test_it_does_not_wait_for_ever_for_a_ce_that_has_gone(lite):  # noqa: F811
    closed, _ = lite.pilot(), lite.pilot(site="gone")
    job = lite.submit(JDL)
    miss(closed, job)
    lite.now += 7200
    lite.wms.pilots.register_ces(OPERATOR, "A", [closed.shape])
    for _ in range(ROUNDS):
        miss(closed, job)
    assert lite.state(job) == "Failed"


def test_rounds_are_apart_and_begin_on_another_node(tmp_path):
    world = World(f"sqlite:///{tmp_path}/jobs.db", tmp_path, retry_backoff_seconds=2)
    pilots, job = [world.pilot(), world.pilot()], world.submit(JDL)
    for (this, other), pause in ((pilots, 16), (pilots[::-1], 128)):
        miss(this, job)
        world.pass_time(pause - 1, calling=pilots)
        assert other.take() == []
        world.pass_time(1, calling=pilots)
        assert this.take() == []
    assert pilots[0].take() == [job]
    world.database.close()
