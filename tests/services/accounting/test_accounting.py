import itertools
import random

import pytest
import sqlalchemy as sa

from dirac_wms.core.errors import BadInput, NotFound, NotPermitted, TooLarge
from dirac_wms.core.identity import Caller, Role
from dirac_wms.db import tables
from dirac_wms.db.provenance.usage_tables import usage_facts, usage_sums
from dirac_wms.services import accounting
from dirac_wms.services.accounting.periods import parse_period
from dirac_wms.services.accounting.recording import record
from dirac_wms.services.control.service import Kill
from dirac_wms.services.jobdb.records import iso_time
from tests.support.services import ANA, BOB, LEASE, OPERATOR, TRUE, World, select

SAM = Caller(Role.USER, "sam", "others")
ADDITIVE = ("Jobs", "Attempts", "Failures", "Losses", "CPUSeconds", "CoreSeconds", "WaitSeconds")
ADDITIVE += ("WastedCoreSeconds", "IdleCoreSeconds")
HOUR, DAY = 3600, 86400
# For tests whose queries the others run on MariaDB too.
SQLITE = pytest.mark.parametrize("database_url", ["sqlite"], indirect=True)


@pytest.fixture
def world(database_url, tmp_path, request):
    """Both databases are of one kind. Its clock starts at 2027-01-15 08:00, and leases last for days."""
    archive = {}
    if "mysql" in database_url:
        archive["provenance_url"] = request.getfixturevalue("mariadb").new_database()
    made = World(
        database_url, tmp_path, lease_seconds=1000 * DAY, archive_after_seconds=1000 * DAY, **archive
    )
    yield made
    made.database.close()
    made.archive.close()


def report(world, *by, caller=OPERATOR, **options):
    return world.wms.accounting.report(caller, by, **options)


def table(world, by, field, **options):
    return {row[by.capitalize()]: row[field] for row in report(world, by, **options)["Rows"]}


def run(world, pilot, seconds, jdl=TRUE, caller=ANA, outcome="succeeded", **usage):
    job = world.submit(jdl, caller)
    assert pilot.take() == [job]
    pilot.start(job)
    world.now += seconds
    pilot.end(job, outcome, **{"wall_seconds": seconds, "cpu_seconds": seconds / 2, **usage})
    return job


def archive(world, *ids):
    world.wms.job_monitor.delete(select(*ids))


def same(found, expected):
    """Sums may differ in their last digit."""
    assert len(found["Rows"]) == len(expected["Rows"])
    for one, other in zip(
        [found["Total"], *found["Rows"]], [expected["Total"], *expected["Rows"]], strict=True
    ):
        assert one == pytest.approx(other, abs=0.002)


def test_a_job_type_is_found_in_any_case_as_a_limit_finds_it(world):
    pilot = world.pilot()
    jobs = [run(world, pilot, 10, f'{TRUE} JobType = "{name}";') for name in ("Sim", "SIM", "Été")]
    archive(world, jobs[0])
    world.settle()
    assert table(world, "type", "Jobs", job_type="sim") == {"Sim": 1, "SIM": 1}
    assert table(world, "type", "Jobs", job_type="Été") == {"Été": 1}


def test_each_figure_is_as_defined(world):
    pilot = world.pilot(cores=4)
    pilot.sync()
    wide = world.submit(f"{TRUE} NumberOfProcessors = 3; RetryCount = 1; JobType = Sim;")
    world.now += 30
    pilot.take()
    pilot.start(wide)
    world.now += 100
    pilot.end(wide, "failed", message="Exited with code 1", wall_seconds=100, cpu_seconds=60, memory_mb=900)
    world.now += 10
    pilot.take()
    pilot.start(wide)
    world.now += 200
    pilot.end(wide, wall_seconds=200, cpu_seconds=390, memory_mb=700)
    expected = {
        "Jobs": 1,
        "Attempts": 2,
        "Failures": 1,
        "Losses": 0,
        "Running": 0,
        "CPUSeconds": 450,
        "CoreSeconds": 900,
        "Efficiency": 0.5,
        "PeakMemoryMB": 900,
        "WaitSeconds": 40,
        "MeanWaitSeconds": 20,
        "WastedCoreSeconds": 300,
        "IdleCoreSeconds": 4 * 340 - 900,
    }
    labels = {
        "Owner": "ana",
        "Group": "users",
        "Site": "A",
        "Type": "Sim",
        "Parent": None,
        "Day": "2027-01-15",
    }
    for _ in ("live", "archived"):
        found = report(world, *labels)
        assert (found["Total"], found["Rows"]) == (expected, [labels | expected | {"IdleCoreSeconds": None}])
        assert table(world, "cause", "WastedCoreSeconds") == {"": 0, "Exited with code 1": 300}
        assert table(world, "site", "IdleCoreSeconds") == {"A": 460}
        archive(world, wide)
        world.settle()
    assert not world.rows(tables.attempts)


def test_running_lost_and_killed_attempts_count_by_the_servers_clock(database_url, tmp_path):
    world = World(database_url, tmp_path)
    pilot, job = world.pilot(cores=2), world.submit()
    pilot.take()
    pilot.start(job)
    world.pass_time(50, calling=[pilot])
    total = report(world)["Total"]
    assert [total[name] for name in ("Running", "Attempts", "CoreSeconds", "Efficiency")] == [1, 0, 50, None]
    world.pass_time(10 * LEASE)
    (lost,) = report(world, "outcome", "cause")["Rows"]
    assert (lost["Outcome"], lost["Losses"], lost["Jobs"], "lease ran out" in lost["Cause"]) == (
        "lost",
        1,
        0,
        True,
    )
    # The pilot counts for as long as its attempt, and one of its cores was never used.
    assert (
        lost["CoreSeconds"] == lost["WastedCoreSeconds"] == report(world)["Total"]["IdleCoreSeconds"] == 175
    )

    # The pilot comes back with what it measured, twice.
    for _ in range(2):
        pilot.report(job, "ended", outcome="succeeded", exit_code=0, wall_seconds=160, cpu_seconds=80)
    pilot.sync(free=False)
    pilot.take()
    pilot.start(job)
    world.pass_time(20, calling=[pilot])
    world.command(Kill, job)
    assert table(world, "outcome", "WastedCoreSeconds") == {"lost": 160, "stopped": 20}
    total = report(world)["Total"]
    assert [total[name] for name in ("Jobs", "Attempts", "Efficiency")] == [1, 2, 0.5]


@SQLITE
def test_an_attempt_is_spread_over_its_hours_and_counted_where_it_ends(world):
    world.now += HOUR / 2
    job = run(world, world.pilot(), 2 * HOUR)
    for _ in ("live", "archived"):
        assert [
            (r["Hour"], r["CoreSeconds"], r["CPUSeconds"], r["Jobs"]) for r in report(world, "hour")["Rows"]
        ] == [
            ("2027-01-15T08:00Z", 1800, 900, 0),
            ("2027-01-15T09:00Z", 3600, 1800, 0),
            ("2027-01-15T10:00Z", 1800, 900, 1),
        ]
        inside = report(world, since="2027-01-15T09:10", until="2027-01-15T10:11+01:00")["Total"]
        assert (inside["CoreSeconds"], inside["Attempts"]) == (60, 0)
        archive(world, job)
        world.settle()


def test_periods_add_up_and_archiving_changes_no_report(world):
    dice, began = random.Random(6), world.now
    lengths = [0, 1, 599, HOUR, 5000, 7 * HOUR, 3 * DAY, 17 * DAY, HOUR - 1, 30] * 2
    jobs = [
        run(
            world,
            # A job that failed after another on the same node would get a second attempt.
            world.pilot(cores=2, site=dice.choice("AB")),
            n,
            TRUE,
            dice.choice((ANA, BOB, SAM)),
            dice.choice(("succeeded", "failed")),
        )
        for n in lengths
    ]
    ends = [row.closed_at for row in world.rows(tables.attempts)]
    cuts = {began, world.now + 1, *ends[2:5], *(dice.randrange(int(began), int(world.now)) for _ in range(4))}
    periods = [{"since": iso_time(a), "until": iso_time(b)} for a, b in itertools.pairwise(sorted(cuts))]
    whole = {"since": "2027"}
    questions = [((), p) for p in periods] + [(by, whole) for by in (("month", "group"), ("site", "day"))]
    questions += [(("hour", "owner"), periods[-1]), (("outcome",), {**whole, "site": "B", "group": "users"})]
    live = [report(world, *by, **options) for by, options in questions]
    total = report(world, **whole)["Total"]
    assert (total["CoreSeconds"], total["Jobs"]) == (pytest.approx(sum(lengths)), len(jobs))
    for name in ADDITIVE:
        assert sum(part["Total"][name] for part in live[: len(periods)]) == pytest.approx(
            total[name], abs=0.01
        )
        assert sum(row[name] for row in live[len(periods) + 1]["Rows"]) == pytest.approx(
            total[name], abs=0.01
        )

    # In the end some are in the sums, some only in the facts, and some still live.
    for step in (
        lambda: archive(world, *jobs[::3]),
        world.settle,
        lambda: archive(world, *jobs[1::3]),
        world.settle,
    ):
        step()
        for (by, options), expected in zip(questions, live, strict=True):
            same(report(world, *by, **options), expected)
    assert len(world.rows(tables.attempts)) == len(jobs[2::3])
    assert world.archive.read(lambda tx: tx.row(sa.select(usage_sums)))


@SQLITE
def test_a_report_counts_an_attempt_once_at_each_step_of_archiving(world, monkeypatch):
    pilot = world.pilot()
    first, second = run(world, pilot, 10), run(world, pilot, 20)
    archive(world, first)
    world.settle()
    expected, seen = report(world, "owner"), []
    for database in (world.archive, world.wms.db):

        def write(work, write=database.write):
            result = write(work)
            seen.append(report(world, "owner"))
            return result

        monkeypatch.setattr(database, "write", write)
    archive(world, second)
    world.settle()
    assert len(seen) > 3 and not world.rows(tables.attempts)
    assert seen == [expected] * len(seen)


def test_jobs_that_are_archived_while_a_report_reads_count_once(world, monkeypatch):
    pilot = world.pilot()
    jobs = [run(world, pilot, 10) for _ in range(12)]
    expected, read, busy = report(world, "owner"), accounting.Tally.read, []

    def archive_first(*arguments):
        if jobs and not busy:
            busy.append(True)
            archive(world, jobs.pop())
            world.settle()
            busy.clear()
        return read(*arguments)

    monkeypatch.setattr(accounting.Tally, "read", archive_first)
    while jobs:
        assert report(world, "owner") == expected


def test_a_job_db_that_went_back_to_a_backup_counts_nothing_twice(world):
    pilot = world.pilot()
    jobs = [run(world, pilot, 10), run(world, pilot, 20)]
    expected = report(world, "owner")
    archive(world, jobs[0])
    kept = (
        tables.jobs,
        tables.history,
        tables.attempts,
        tables.results,
        tables.descriptions,
        tables.counters,
    )
    backup = {one: [row._asdict() for row in world.rows(one)] for one in kept}
    archive(world, jobs[1])
    world.settle()
    for one, rows in backup.items():
        world.database.write(lambda tx: (tx.execute(one.delete()), tx.each(one.insert(), rows)))  # noqa: B023
    world.restart()
    assert report(world, "owner") == expected
    for _ in range(2):
        world.archive.write(lambda tx: record(tx, 2, jobs[1:]))
    assert len(world.archive.read(lambda tx: tx.rows(sa.select(usage_facts)))) == 2
    archive(world, jobs[1])
    world.settle()
    assert report(world, "owner") == expected


def test_users_see_their_own_use_and_agents_their_sites(world):
    here, there = world.pilot(), world.pilot(site="B")
    parent = world.submit(f"{TRUE} Parameters = 2;")
    here.run_all()
    archive(world, parent, run(world, there, 7, caller=BOB))
    world.settle()
    run(world, there, 5)
    agent = Caller(Role.AGENT, "admin", sites=("B",))
    assert table(world, "owner", "CoreSeconds") == {"ana": 125, "bob": 7}
    assert table(world, "parent", "Jobs", caller=ANA) == {None: 1, parent: 2}
    assert table(world, "site", "Jobs", caller=ANA, parent=parent) == {"A": 2}
    assert table(world, "site", "IdleCoreSeconds", caller=BOB) == {"B": None}
    assert table(world, "owner", "CoreSeconds", caller=agent) == {"ana": 5, "bob": 7}
    assert list(table(world, "site", "IdleCoreSeconds", caller=agent)) == ["B"]
    for caller, options in ((BOB, {"owner": "ana"}), (BOB, {"parent": parent}), (agent, {"site": "A"})):
        with pytest.raises(NotPermitted):
            report(world, caller=caller, **options)
    with pytest.raises(NotPermitted):
        report(world, "cause", caller=agent)


@SQLITE
def test_impossible_groupings_and_parents_are_refused_by_name(world, monkeypatch):
    job = run(world, world.pilot(), 3 * HOUR)
    for by, words in (
        ("ownr", "'ownr'; the nearest is 'owner'"),
        ("day hour", "day or by hour"),
        ("site Site", "twice"),
    ):
        with pytest.raises(BadInput, match=words):
            report(world, *by.split())
    with pytest.raises(NotFound, match="no job 99"):
        report(world, parent=99)
    with pytest.raises(BadInput, match="no subjobs"):
        report(world, parent=job)
    monkeypatch.setattr(accounting, "MOST_ROWS", 2)
    with pytest.raises(TooLarge, match="more than 2 rows"):
        report(world, "hour")


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("2026", "2026-01-01T00:00"),
        ("2026-12", "2026-12-01T00:00"),
        (" 2026-12-19 09:41 ", "2026-12-19T09:41"),
        ("2026-12-19t09:41+02:00", "2026-12-19T07:41"),
        ("Yesterday", "2027-01-14T00:00"),
        ("1.5D", "2027-01-13T20:00"),
    ],
)
def test_times_are_read_as_people_write_them(text, meaning):
    assert iso_time(parse_period(text, "", 1_800_000_000).since).startswith(meaning)


@pytest.mark.parametrize(
    ("since", "until", "words"),
    [
        ("2026-02-30", "", "since '2026-02-30' is not a date: day is out of range"),
        ("", "2026-13", "until '2026-13' is not a date: month must be"),
        ("last week", "", "write it like"),
        ("0001", "", "between the years"),
        ("2026-03", "2026-03-01", r"since \(2026-03\) is not before until \(2026-03-01\)"),
        ("2030", "", r"not before until \(now\)"),
    ],
)
def test_an_impossible_date_is_refused_by_name(since, until, words):
    with pytest.raises(BadInput, match=words):
        parse_period(since, until, 1_800_000_000)
