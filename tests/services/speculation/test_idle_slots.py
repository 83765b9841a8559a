"""Second attempts take only what nobody else can use, count like any attempt, and give way."""

import pytest
import sqlalchemy as sa

from dirac_wms.db import tables
from dirac_wms.db.tables.share_tables import core_use, site_loads
from dirac_wms.services.speculation.candidates import MOST_TRIES
from dirac_wms.services.speculation.giving_way import CE_PATIENCE_SECONDS, PATIENCE_SECONDS
from dirac_wms.services.speculation.speculator import GAVE_WAY, WASTEFUL
from tests.support.checkpoints import SAVING, resume, save
from tests.support.services import BOB, TRUE
from tests.support.speculation import SQLITE, USUAL, Tail, attempts_of, outcomes, start_all


def overdue(world, *arguments, **options):
    tail = Tail(world, *arguments, **options)
    tail.wait(USUAL)
    return tail


def test_a_held_call_is_woken_once_a_subjob_is_overdue_and_no_pilot_is_sent(world):
    tail, match_maker = Tail(world), world.wms.match_maker
    tail.wait(0.4 * USUAL)
    call = tail.other.call()
    assert match_maker.sync([call])[0]["jobs"] == [] and match_maker.would_get_jobs([call]) == []
    world.now += 0.2 * USUAL
    world.news.clear()
    world.wms.speculator.run_once()
    assert any(news.waiting for news in world.news) and match_maker.would_get_jobs([call]) == [call]
    assert world.wms.pilots.demand("B", [tail.other.shape]) == {"ce": 0}
    assert tail.other.take() == [tail.job]
    tail.wait(10)
    assert world.pilot(site="C").take() == [], "a job had three attempts at once"


@SQLITE
def test_matching_costs_no_statement_more_while_there_is_no_candidate(world):
    pilot, statements = world.pilot(), []
    pilot.sync()
    sa.event.listen(
        world.database.engine, "before_cursor_execute", lambda *given: statements.append(given[2])
    )
    world.wms.speculator.run_once()
    assert len([text for text in statements if "FROM" in text]) == 1
    world.submit(TRUE)
    statements.clear()
    assert pilot.take() and not [text for text in statements if "progress" in text or "LIKE" in text]


@pytest.mark.parametrize(
    ("jdl", "pilot"),
    [
        ("", {"node": {"host": "node1"}}),
        ('BannedSites = "C";', {"site": "C"}),
        ('Requirements = other.Model == "Z80";', {"node": {"attributes": {"Model": "6502"}}}),
        ("Memory = 1000;", {"memory_mb": 500}),
        ("", {"trusted_owners": ["bob"]}),
        ("", {"mode": "direct"}),
    ],
)
@SQLITE
def test_a_second_attempt_goes_only_where_it_may(world, jdl, pilot):
    tail = overdue(world, f"Parameters = 4; {jdl}")
    assert world.pilot(**pilot).take(batch_slots=1) == []
    assert tail.other.take(seconds_left=USUAL - 1) == []
    assert tail.other.take(seconds_left=USUAL + 1) == [tail.job]


@SQLITE
def test_a_campaign_without_the_attribute_gets_none(world):
    world.submit(TRUE + "Parameters = 4;")
    first, other = world.pilot(), world.pilot(3)
    start_all(first)
    for job in start_all(other):
        other.end(job)
    world.pass_time(5 * USUAL, [first, other])
    assert other.take() == []


@SQLITE
def test_waiting_jobs_go_first_but_one_that_fits_nowhere_stops_nothing(world):
    tail = overdue(world)
    world.wms.shares.set_limit(group="users", max_jobs=50)
    world.submit(TRUE + 'Tags = "rare";', BOB)
    real, idle = world.submit(TRUE, BOB), world.pilot(site="C")
    assert idle.take() == [real]
    tail.wait(2 * CE_PATIENCE_SECONDS, idle)
    assert tail.other.take() == [tail.job]
    tail.wait(2 * PATIENCE_SECONDS, idle)
    assert outcomes(world, tail.job) == [None, None]


@SQLITE
def test_a_slow_node_loses_its_fresh_subjobs_keeps_those_about_to_end_and_takes_none(world):
    world.submit(TRUE + "Parameters = 16; Speculate = true;")
    slow, quick = world.pilot(2), world.pilot(3)

    def wait(rounds):
        world.pass_time(rounds * USUAL, [slow, quick])

    ending, first = start_all(slow)
    for _ in range(4):
        going = start_all(quick)
        wait(1)
        for job in going:
            quick.end(job, send=job == going[-1])
    slow.end(first)
    (fresh,), (healthy,) = start_all(slow), start_all(quick)
    wait(0.1)
    assert quick.take() == [fresh]
    slow.end(ending)
    wait(2)
    assert slow.take() == [] and world.pilot().take() == [healthy]


def test_both_attempts_count_for_limits_and_fair_share(world):
    tail = overdue(world, "Parameters = 8;", siblings=6, late=2)
    world.wms.shares.set_limit(owner="ana", max_jobs=3)
    (job,) = start_all(tail.other)
    assert [row.cores for row in world.rows(core_use)] == [3]
    world.wms.shares.set_limit(site="B", max_jobs=1)
    world.wms.shares.set_limit(owner="ana", max_jobs=9)
    tail.wait(10)
    assert [(row.site, row.jobs) for row in world.rows(site_loads)] == [("B", 1)] and not tail.other.take()
    tail.first.end(job)
    assert [row.cores for row in world.rows(core_use)] == [1] and not world.rows(site_loads)


@SQLITE
def test_max_running_counts_second_attempts(world):
    world.submit(TRUE + "Parameters = 8; MaxRunning = 3; Speculate = true;")
    first, other = world.pilot(2), world.pilot(3)
    start_all(first)
    other.run_all()
    world.pass_time(2 * USUAL, [first, other])
    assert len(other.take()) == 1


def test_the_youngest_gives_way_to_a_waiting_job_and_no_more_than_it_needs(world):
    tail = overdue(world, "Parameters = 8;", siblings=6, late=2)
    old, young = world.pilot(site="C"), world.pilot(site="C")
    (kept,) = start_all(old)
    tail.wait(1, old)
    (taken,) = start_all(young)
    real = world.submit(TRUE + 'Site = "C";', BOB)
    tail.wait(PATIENCE_SECONDS - 1, old, young)
    assert outcomes(world, taken) == [None, None]
    for _ in range(3):
        tail.wait(2, old, young)
    assert young.sync()["stop"] == [(taken, 2)] and outcomes(world, kept) == [None, None]
    assert attempts_of(world, taken)[1].message == GAVE_WAY and world.state(taken) == "Running"
    young.end(taken, "stopped")
    assert young.take() == [real]


@SQLITE
def test_it_gives_up_its_room_under_a_limit_and_takes_none_that_a_waiting_job_needs(world):
    tail = Tail(world).doubled()
    world.wms.shares.set_limit(owner="ana", max_jobs=2)
    real = world.submit(TRUE + 'Site = "C";')
    tail.wait(PATIENCE_SECONDS)
    assert outcomes(world, tail.job) == [None, "stopped"]
    tail.wait(10)
    assert tail.other.take() == [] and world.pilot(site="C").take() == [real]


def test_it_leaves_a_ce_whose_next_pilot_a_job_has_long_waited_for(world):
    tail = Tail(world, "Parameters = 8;", siblings=7)
    tail.wait(USUAL)
    aged = world.pilot(2, site="C", seconds=1000)
    aged.sync(free=False)
    tail.wait(500, aged)
    assert aged.take() == [tail.job]
    world.submit(TRUE + 'Site = "C"; WallTime = 800;', BOB)
    tail.wait(CE_PATIENCE_SECONDS - 2, aged)
    assert outcomes(world, tail.job) == [None, None]
    tail.wait(15, aged)
    assert outcomes(world, tail.job) == [None, "stopped"] and not aged.take(seconds_left=400)


@SQLITE
def test_a_subjob_gets_only_a_few_tries_and_none_where_one_failed(world):
    tail = overdue(world)
    for _ in range(MOST_TRIES):
        pilot = world.pilot(site="C")
        assert pilot.take() == [tail.job]
        pilot.end(tail.job, "failed")
        tail.wait(5)
        assert pilot.take() == []
    assert tail.other.take() == [] and world.state(tail.job) == "Running"


def test_waste_is_bounded_when_subjobs_are_long_by_nature(world):
    tail = overdue(world, "Parameters = 30;", siblings=20, late=10)
    allowed = 20 * USUAL / 4
    assert len(start_all(tail.other)) == allowed // USUAL
    for _ in range(8):
        tail.wait(USUAL / 2)
        assert start_all(tail.other) == []
    seconds = [row for row in world.rows(tables.attempts) if row.speculative]
    assert {row.message for row in seconds} == {WASTEFUL}
    assert sum(row.closed_at - row.matched_at for row in seconds) <= 2 * allowed
    assert {world.state(job) for job in tail.jobs} == {"Running"}


@pytest.mark.parametrize(
    "jdl",
    [
        "Nodes = {[], [], [], []};",
        "Nodes = {[Parameters = 3], []};",
        "Parameters = {mu, tau}; Splittable = true; NbEvents = 2; EventsPerJob = 1;",
    ],
)
@SQLITE
def test_every_kind_of_campaign_gets_second_attempts(world, jdl):
    tail = Tail(world, jdl)
    tail.other.run_all()
    tail.doubled()
    tail.other.end(tail.job)
    tail.other.run_all()
    assert world.state(tail.parent) == "Outputready"
    assert outcomes(world, tail.job) == ["overtaken", "succeeded"]


@SQLITE
def test_time_inherited_from_a_slow_node_makes_no_attempt_overdue_and_hides_none(world):
    world.submit(SAVING + "Parameters = 12; Speculate = true;")
    slow, quick, heir, idle = world.pilot(4), world.pilot(7), world.pilot(4), world.pilot(4)
    moved, siblings = start_all(slow), start_all(quick)
    world.pass_time(USUAL, [slow, quick])
    for job in moved:
        resume(world, slow.claim(job))
        save(world, slow.claim(job), b"a little", seconds=4 * USUAL)
    for job in siblings:
        quick.end(job, send=job == siblings[-1])
    (hung,) = start_all(quick)
    slow.sync(leaving="its time is up")
    world.settle()
    for job in start_all(heir):
        assert resume(world, heir.claim(job))
    world.pass_time(USUAL / 2, [quick, heir])
    assert idle.take() == []
    for job in moved:
        heir.end(job, wall_seconds=USUAL / 2)
    world.pass_time(1.1 * USUAL, [quick])
    assert idle.take() == [hung]


@SQLITE
def test_a_subjob_with_a_checkpoint_takes_a_pilot_that_has_little_time_left(world):
    tail = overdue(world, 'Parameters = 4; CheckpointFiles = "state"; CheckpointExitCode = 85;')
    resume(world, tail.first.claim(tail.job))
    save(world, tail.first.claim(tail.job), b"half")
    tail.wait(10)
    assert world.pilot(site="C", seconds=USUAL).take(seconds_left=USUAL - 1) == [tail.job]


@SQLITE
def test_an_open_campaign_gets_second_attempts_before_it_is_closed(world):
    for name in "abcd":
        world.put(f"/raw/{name}")
    tail = Tail(world, 'OpenEnded = true; InputData = "/raw/*"; FilesPerJob = 1;').doubled()
    tail.other.end(tail.job)
    assert outcomes(world, tail.job) == ["overtaken", "succeeded"]


@SQLITE
def test_a_hung_subjob_among_very_short_ones_is_rescued_even_by_a_slow_node_that_is_slow_to_start(world):
    world.submit(TRUE + "Parameters = 8; Speculate = true;")
    own, slow = world.pilot(6), world.pilot(2)
    (hung, *quick), slower = start_all(own), start_all(slow)
    for pilot, jobs, seconds in ((own, quick, 0.1), (slow, slower, 0.3)):
        for job in jobs:
            pilot.end(job, wall_seconds=seconds)
    world.pass_time(3, [own, slow])
    assert slow.take() == [hung]
    world.pass_time(20, [own, slow])
    assert outcomes(world, hung) == [None, None]
