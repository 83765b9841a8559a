"""A pilot with many jobs is told the same as ever, though only a few of its attempts are read in full."""

import pytest

from dirac_wms.services.control.commands import Suspend
from dirac_wms.services.control.service import Kill
from dirac_wms.services.matchmaker import claims
from tests.support.services import ANA, TRUE

JOBS = 300  # their list is longer than MySQL's own limit


@pytest.fixture
def busy(world):
    world.submit(TRUE + f"Parameters = {JOBS};")
    pilot = world.pilot(JOBS, memory_mb=10**7)
    jobs = pilot.take()
    for job in jobs:
        pilot.report(job, "started")
    pilot.sync(free=False)
    return pilot, jobs


def rows_read(world, *calls):
    found = world.database.read(lambda tx: claims.read_holdings(tx, calls))
    return sorted(row.job_id for holding in found.values() for row in holding.rows)


@pytest.mark.parametrize("most_listed", [JOBS, 10])
def test_it_hears_of_whatever_another_server_has_done(world, busy, monkeypatch, most_listed):
    monkeypatch.setattr(claims, "_MOST_LISTED", most_listed)
    pilot, (killed, suspended, peeked, forgotten, ended, talking, *rest) = busy
    first = world.wms
    world.restart()
    world.command(Kill, killed)
    world.command(Suspend, suspended)
    assert world.wms.outputs.ask_for_logs(ANA, peeked)
    world.wms = first
    del pilot.held[forgotten, 1]
    pilot.end(ended, send=False)
    live = {"words": [{"job": talking, "attempt": 1, "telling": {"serial": 1, "status": "busy"}}]}

    named = [suspended, peeked, forgotten, ended, talking]
    assert rows_read(world, pilot.call(live=live)) == named + rest * (most_listed < JOBS)
    reply = pilot.sync(live=live)
    assert (reply["stop"], reply["peek"]) == ([(killed, 1)], [(peeked, 1)])
    assert [job["job"] for job in reply["jobs"]] == [forgotten]
    orders = {each["job"]: (each["suspended"], each.get("heard")) for each in reply["live"]["orders"]}
    assert orders == {suspended: (True, None), talking: (False, 1)}
    assert (world.state(ended), world.status(talking)["ApplicationStatus"]) == ("Outputready", "busy")


def test_a_heartbeat_reads_no_row_but_a_farewell_and_two_calls_at_once_read_all(world, busy):
    pilot, jobs = busy
    assert rows_read(world, pilot.call()) == []
    assert rows_read(world, pilot.call(leaving="bye")) == rows_read(world, pilot.call(), pilot.call()) == jobs
    usage = {"job": jobs[7], "attempt": 1, "memory_mb": 1, "cpu_seconds": 1, "wall_seconds": 1}
    assert rows_read(world, pilot.call(usage=[usage])) == [jobs[7]]


def test_an_earlier_attempt_of_an_open_job_and_a_whole_lost_lease_are_stopped(world, busy):
    pilot, jobs = busy
    pilot.held[jobs[0], 0] = pilot.held.pop((jobs[0], 1))
    reply = pilot.sync(free=False)
    assert (reply["stop"], [job["job"] for job in reply["jobs"]]) == ([(jobs[0], 0)], jobs[:1])
    world.pass_time(1.3 * world.settings.lease_seconds)
    assert pilot.sync(free=False)["stop"] == sorted(pilot.held)
