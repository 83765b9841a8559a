"""Expressions that may be costly are evaluated by workers, within a budget."""

import threading

import pytest

from dirac_wms.services.control.service import Modify, Release
from dirac_wms.services.matching import expression_workers, expressions
from tests.support.cluster import until
from tests.support.costly import ANY_RULE, BACKTRACKING, RULES, listing
from tests.support.services import ANA, BOB, OPERATOR, TRUE, World

AT_A = TRUE + 'Requirements = regexp("^A$", other.Site);'


@pytest.fixture
def world(tmp_path):
    made = World(f"sqlite:///{tmp_path}/jobs.db", tmp_path)
    yield made
    made.wms.stop_work()
    made.check_books()
    made.database.close()


def settled(world, work):
    return world.wms.filter.evaluator.settled(work, 90)


def await_hold(world, pilot, job):
    until(lambda: (pilot.take(), world.settle(), world.state(job))[-1] == "Held", "the job to be held")
    return world.status(job)["MinorStatus"]


def test_a_job_over_its_budget_is_held_with_the_cause_and_others_run(world):
    slow, plain = world.submit(TRUE + BACKTRACKING), world.submit(caller=BOB)
    pilot = world.pilot(2)
    assert until(pilot.take, "a job") == [plain]
    assert await_hold(world, pilot, slow) == expressions.TOO_SLOW
    world.command(Release, slow)
    assert await_hold(world, pilot, slow) == expressions.TOO_SLOW
    world.command(Modify, slow, changes={"Requirements": 'regexp("A", other.Site)'})
    world.command(Release, slow)
    world.settle()
    assert until(pilot.take, "the mended job") == [slow]


@pytest.mark.parametrize("name", ["Requirements", "Rank"])
def test_what_modify_has_stored_is_held_after_a_restart(world, name):
    job = world.submit(TRUE + RULES)
    world.command(Modify, job, changes={name: ANY_RULE})
    world.settle()
    world.restart()
    assert await_hold(world, world.pilot(), job) == expressions.TOO_SLOW


def test_demand_why_and_the_match_maker_agree_on_a_regular_expression(world):
    job, unfit = world.submit(AT_A), world.pilot(site="B")
    (cause,) = settled(world, lambda: world.wms.why.job(ANA, job))["Causes"]
    assert cause["Kind"] == "requirements"
    assert 'regexp("^A$", other.Site), where the site\'s Site is "B"' in cause["Reason"]
    assert unfit.take() == []
    fit = world.pilot(site="A")
    fit.sync(free=False)
    assert until(lambda: world.wms.pilots.demand("A", [fit.shape])["ce"], "demand") == 1
    assert until(fit.take, "the job") == [job]
    assert any(news.waiting for news in world.news)


def test_a_job_does_not_lose_its_turn_while_it_is_evaluated(world, monkeypatch):
    monkeypatch.setattr("dirac_wms.services.matching.expression_workers._IMMINENT_SECONDS", 90)
    world.submit()
    urgent = world.submit(AT_A + "Priority = 9;")
    assert until(world.pilot().take, "a job") == [urgent]


def test_an_owner_over_budget_keeps_no_pilot_waiting(world):
    pilot = world.pilot()
    await_hold(world, pilot, world.submit(TRUE + BACKTRACKING))
    world.submit(TRUE + BACKTRACKING + "Memory = 5;")
    plain = world.submit(caller=BOB)
    assert pilot.take() == [plain]


def test_queues_that_await_the_late_worker_cost_later_matches_nothing(world, monkeypatch):
    pilot = world.pilot()
    await_hold(world, pilot, world.submit(TRUE + BACKTRACKING))
    go, ask = threading.Event(), expression_workers._Process.ask
    monkeypatch.setattr(expression_workers._Process, "ask", lambda *given: go.wait(90) and ask(*given))
    job = world.submit(AT_A)
    assert pilot.take() == []
    with monkeypatch.context() as patch:
        patch.setattr(world.wms.filter, "refusal", lambda *_: pytest.fail("the filter was asked"))
        assert pilot.take() == []
    go.set()
    assert until(pilot.take, "the job") == [job]


def test_a_verdict_that_reads_the_clock_is_reached_again(world, monkeypatch):
    monkeypatch.setattr(expressions, "_FRESH_SECONDS", 0.5)
    job = world.submit(TRUE + f'Requirements = regexp("A", other.Site) && MyCurrentTime > {world.now + 5};')
    pilot = world.pilot()
    assert world.wms.why.job(ANA, job)["Causes"][0]["Kind"] in ("requirements", "evaluating")
    assert pilot.take() == []
    world.now += 10
    assert until(pilot.take, "the job") == [job]


def test_a_long_list_is_evaluated_rightly(world):
    sites = listing(f"site{n}" for n in range(3000))
    job = world.submit(TRUE + f"Requirements = member(other.Site, {sites});")
    assert until(world.pilot(site="site2999").take, "the job") == [job]


def test_a_job_that_makes_a_policy_costly_is_refused_there(world):
    world.wms.policies.change(OPERATOR, {"Start": "target.Wish =!= 5"}, "", "")
    world.settle()
    job, pilot = world.submit(f"{TRUE} {RULES} Wish = {ANY_RULE};"), world.pilot()
    reason = lambda: world.wms.why.job(ANA, job)["Causes"][0]["Reason"]  # noqa: E731
    until(lambda: "the collaboration's START takes more than 0.1 s of CPU" in reason(), "the verdict")
    assert (pilot.take(), world.state(job)) == ([], "Waiting")


def test_a_preempt_with_a_regular_expression_evicts(world):
    rule = 'regexp("^ana$", target.Owner) && target.MemoryUsage > 100'
    world.wms.policies.change(OPERATOR, {"Preempt": rule}, "", "")
    job, pilot = world.submit(), world.pilot()
    until(pilot.take, "the job")
    pilot.start(job)
    usage = {"job": job, "attempt": 1, "memory_mb": 200, "cpu_seconds": 1, "wall_seconds": 1}
    assert until(lambda: pilot.sync(free=False, usage=[usage])["stop"], "the eviction") == [(job, 1)]


def test_a_worker_that_somebody_kills_costs_no_job_its_place(world):
    pilot, first = world.pilot(2), world.submit(AT_A)
    assert until(pilot.take, "a job") == [first]
    world.wms.filter.evaluator._workers._prompt.process.kill()
    second = world.submit(AT_A + "Memory = 5;")
    assert until(pilot.take, "a job") == [second]
