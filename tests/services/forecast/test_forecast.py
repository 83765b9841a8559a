"""A parent's stragglers and time left, in its record and in `why`."""

import pytest
import sqlalchemy as sa

from dirac_wms.services.control.commands import Hold, Kill, Reschedule, Resume, Suspend
from dirac_wms.services.forecast import sampling, service
from dirac_wms.services.monitoring.search import Filters
from tests.support.services import ANA, TRUE, select

NONE = {"Count": 0, "Worst": []}


def start(pilot):
    jobs = pilot.take()
    for job in jobs:
        pilot.report(job, "started")
    pilot.sync(free=False)
    return jobs


def end(pilot, jobs, outcome="succeeded"):
    for job in jobs:
        pilot.end(job, outcome, send=False, wall_seconds=1.0)
    pilot.sync(free=False)


def all_but(world, jdl, others=1, cores=20):
    """The subjobs start together, and all but the last few end after 100 s."""
    parent, pilot = world.submit(jdl), world.pilot(cores, node={"host": "wn7"})
    jobs = sorted(start(pilot))
    world.now += 100
    end(pilot, jobs[:-others])
    return parent, pilot, jobs[-others:]


def named(world, parent):
    found = world.status(parent)["Stragglers"]["Worst"]
    return [(each["JobID"], each["Seconds"], each["UsualSeconds"]) for each in found]


def test_a_straggler_is_named_and_holds_the_time_left_until_it_is_run_again(world):
    parent, pilot, (slow,) = all_but(world, TRUE + "Parameters = 20;")
    assert world.status(parent)["Stragglers"] == NONE
    world.now += 900
    record = world.status(parent)
    worst = {"JobID": slow, "Site": "A", "Host": "wn7", "Seconds": 1000, "UsualSeconds": 100}
    assert (record["Stragglers"], record["SecondsLeft"]) == ({"Count": 1, "Worst": [worst]}, 1000)
    monitoring = world.wms.monitoring
    assert monitoring.records(select(parent)).items == monitoring.tally(select(parent))["parents"] == [record]
    for asked in (parent, slow):
        (cause,) = world.wms.why.job(ANA, asked)["Causes"]
        assert (cause["Kind"], cause["JobID"], cause["Jobs"]) == ("straggler", slow, 1)
        assert "17 minutes on wn7 at A, and the usual time is 2 minutes" in cause["Reason"]
        assert cause["Command"] == f"dirac-wms kill {slow} && dirac-wms reschedule {slow}"
    world.command(Kill, slow)
    world.command(Reschedule, slow)
    pilot.sync(free=False)
    end(pilot, [slow], "stopped")
    world.wms.optimizer.run_once()
    assert start(pilot) == [slow]
    world.now += 30
    assert (world.status(parent)["Stragglers"], world.status(parent)["SecondsLeft"]) == (NONE, 70)
    end(pilot, [slow])
    assert (world.status(parent)["Stragglers"], world.status(parent)["SecondsLeft"]) == (NONE, None)


def test_all_are_counted_and_the_worst_five_named_even_on_hold(world):
    parent, pilot, slow = all_but(world, TRUE + "Parameters = 40;", others=7, cores=40)
    pilot.report(slow[0], "exited")
    pilot.sync(free=False)
    world.now += 900
    world.command(Hold, parent)
    record = world.status(parent)
    assert (record["Stragglers"]["Count"], record["SecondsLeft"]) == (7, None)
    assert [job for job, *_ in named(world, parent)] == slow[:5]


def test_suspended_time_counts_for_neither_a_subjob_nor_its_siblings(world):
    parent, pilot = world.submit(TRUE + "Parameters = 8;"), world.pilot(8)
    *others, slow = start(pilot)
    for seconds, kind in ((40, Suspend), (5000, Resume)):
        world.now += seconds
        world.command(kind, parent)
    world.now += 60
    end(pilot, others)
    world.now += 150
    assert named(world, parent) == []
    world.now += 150
    assert named(world, parent) == [(slow, 400, 100)]
    world.command(Suspend, slow)
    world.now += 5000
    assert named(world, parent) == []
    world.command(Resume, slow)
    assert named(world, parent) == [(slow, 400, 100)]


def test_quick_failures_are_no_measure(world):
    parent, pilot = world.submit(TRUE + "Parameters = 12; HoldOnFailures = false;"), world.pilot(12)
    end(pilot, start(pilot)[1:], "failed")
    world.now += 1000
    assert named(world, parent) == [] and world.status(parent)["SecondsLeft"] == 1000


def test_a_merge_is_no_straggler_and_its_time_isnt_known(world):
    parent, pilot, last = all_but(world, TRUE + "Splittable = true; NbEvents = 80; EventsPerJob = 10;")
    end(pilot, last)
    world.settle()
    assert start(pilot) == [parent + 9]
    world.now += 5000
    assert (world.status(parent)["Stragglers"], world.status(parent)["SecondsLeft"]) == (NONE, None)


def listed(usual, last):
    return "{" + ", ".join([usual] * 6 + [last]) + "}"


@pytest.mark.same_sql
@pytest.mark.parametrize(
    "jdl",
    [
        'InputData = "/d/*/big"; FilesPerJob = 1;',
        'InputData = "/d/*/small*"; BytesPerJob = 10;',
        'Parameters = 7; InputData = "/d/%(Index)s/big";',
        'Parameters = 7; InputData = "/d/%(Index)s/small*";',
        'Parameters = 7; InputData = "/d/*/big"; InputDataQuery = "Run == %(Index)s";',
        f'Parameters = {listed("100", "500")}; NbEvents = "%s";',
        f'Parameters = {listed("100", "500")}; CPUTime = "%s";',
        f"Type = Collection; Nodes = {listed('[NbEvents = 1]', '[NbEvents = 5]')};",
    ],
)
def test_five_times_the_work_may_take_five_times_as_long(world, jdl):
    if "big" in jdl:
        for index in range(7):
            world.put(f"/d/{index}/big", b"x" * (50 if index == 6 else 10), metadata={"Run": index})
    elif "small" in jdl:
        for index in range(11):
            world.put(f"/d/{min(index, 6)}/small{index}", b"x" * (10 if index < 6 else 2))
    parent, _, (large,) = all_but(world, TRUE + jdl)
    world.now += 1300
    assert named(world, parent) == []
    world.now += 200
    assert named(world, parent) == [(large, 1600, 500)]


@pytest.mark.same_sql
@pytest.mark.parametrize(
    ("last", "is_alike"),
    [('Arguments = "gen.py --seed 17"', True), ('Arguments = "fit.py"', False), ("Executable = fit", False)],
)
def test_a_dags_node_is_compared_with_those_that_differ_only_in_numbers(world, last, is_alike):
    nodes = "".join(f'n{n} = [Arguments = "gen.py --seed {n}"];' for n in range(6))
    jdl = f'Type = "DAG"; Arguments = "gen.py --seed 0"; Nodes = [{nodes} z = [{last}]];'
    parent, _, (slow,) = all_but(world, TRUE + jdl)
    world.now += 900
    assert named(world, parent) == [(slow, 1000, 100)] * is_alike


def test_a_large_campaign_is_judged_from_a_sample(world, monkeypatch):
    for name, value in (("FIRST_RUNNING", 10), ("SAMPLED", 20), ("_FEW", 0)):
        monkeypatch.setattr(sampling, name, value)
    parent, pilot = world.submit(TRUE + "Parameters = 1000;"), world.pilot(100)
    slow = None
    for _ in range(4):
        jobs = start(pilot)
        slow = slow or jobs.pop(3)
        world.now += 100
        end(pilot, jobs)
    start(pilot)
    world.now += 50
    sample = world.database.read(
        lambda tx: sampling.read_sample(tx, world.wms.reader.parents(select(parent))[0])
    )
    assert len(sample.succeeded) <= 20 and len(sample.running) <= 30
    assert (sample.ended, sample.unstarted) == (396, 504)
    record = world.status(parent)
    assert (record["Stragglers"]["Count"], record["Stragglers"]["AtLeast"]) == (1, True)
    assert named(world, parent) == [(slow, 450, 100)]
    assert 550 <= record["SecondsLeft"] <= 700
    world.now += 1
    assert world.status(parent) == record
    world.now += 1
    assert named(world, parent) == [(slow, 452, 100)]


def test_lists_and_long_pages_read_no_subjob_and_go_by_the_pace(world, monkeypatch):
    first, *_ = all_but(world, TRUE + "Parameters = 6;")
    second, *_ = all_but(world, TRUE + "Parameters = 6;")
    world.now += 900
    monkeypatch.setattr(service, "MOST_PARENTS", 1)
    looked_at, other = world.wms.monitoring.records(select(first, second)).items
    assert looked_at["Stragglers"]["Count"] == 1
    statements = []
    sa.event.listen(world.database.engine, "before_cursor_execute", lambda *call: statements.append(call[2]))
    # Five of six have ended, in 1,100 s and in 1,000 s.
    seconds = {first: 220, second: 200}
    for record in (other, *world.wms.monitoring.search(ANA, Filters(), 10)):
        assert (record["Stragglers"], record["SecondsLeft"]) == (None, seconds[record["JobID"]])
    assert statements and not any("started_at" in text for text in statements)
