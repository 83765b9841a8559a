"""Searches, counts and quick reports say what the jobs themselves say, however old the summaries are."""

import itertools
from collections import Counter

import pytest

from dirac_wms.core.errors import BadInput, NotPermitted
from dirac_wms.db import tables
from dirac_wms.db.tables import summary_tables
from dirac_wms.services.accounting import snapshots
from dirac_wms.services.control.service import Hold, Kill, Reschedule
from dirac_wms.services.monitoring import owner_counts, search, search_index, summary
from dirac_wms.services.monitoring.search import Filters
from tests.support.archive import DAY, delete, jump
from tests.support.services import ANA, BOB, OPERATOR, TRUE, select

BROKEN = "Exited with code 1"
CHOICES = {
    "status": ["Failed", "waiting", "Outputready, held"],
    "site": ["A", "B/ce", "A/other"],
    "owner": ["bob"],
    "group": ["g"],
    "name": ["RUN_1%"],
    "cause": [BROKEN],
    "job_type": ["Test"],
    "since": ["2027-01-15T08:30"],
    "until": ["2027-01-15T08:30"],
    "parent": [1],
}


@pytest.fixture(autouse=True)
def _nothing_is_shared(monkeypatch):
    monkeypatch.setattr(summary.Summarizer, "_share", lambda self, key, read, seconds=0: read())


def run(world, site, ends):
    pilot = world.pilot(cores=len(ends), site=site)
    for job, outcome in zip(pilot.take(), ends, strict=True):
        pilot.start(job)
        world.now += 10
        pilot.end(job, outcome, message=BROKEN if outcome == "failed" else "")


def mixed(world):
    """Three blocks of ids: Ana's campaign fills the first, and Bob's lone jobs are in the second."""
    world.submit(TRUE + 'Parameters = 300; JobName = "sim %n"; JobGroup = "g";')
    run(world, "A", ["succeeded", "failed", "failed"])
    jump(world, 3600)
    lone = [
        world.submit(TRUE + wishes, BOB)
        for wishes in ('JobName = "Run_1%"; JobGroup = "g";', 'JobName = "run11x"; JobType = "Test";', "")
    ]
    world.submit(TRUE + "Parameters = 300;", BOB, hold=True)
    run(world, "B", ["failed", "succeeded"])
    return lone


def passes(job, f):
    states = [word.strip().capitalize() for word in f.status.split(",") if word]
    return (
        (job.parent_id == f.parent if f.parent or not (f.status or f.site or f.cause) else True)
        and (not states or job.state in states)
        and (not f.site or f.site in (job.site, job.site.partition("/")[0]))
        and f.owner in ("", job.owner)
        and f.group in ("", job.job_group)
        and f.job_type in ("", job.job_type)
        and f.name.lower() in job.name.lower()
        and (not f.cause or (job.state, job.minor_status) == ("Failed", f.cause))
        and (not f.since or job.submitted_at >= 1_800_001_800)
        and (not f.until or job.submitted_at < 1_800_001_800)
    )


def listed(world, filters, limit=5, before=0, after=0):
    return [job["JobID"] for job in world.wms.monitoring.search(OPERATOR, filters, limit, before, after)]


def check_searches(world):
    jobs, fruitful = world.rows(tables.jobs)[::-1], 0
    for names in itertools.chain(*(itertools.combinations(CHOICES, size) for size in (0, 1, 2))):
        for values in itertools.product(*map(CHOICES.get, names)) if names != ("since", "until") else ():
            filters = Filters(**dict(zip(names, values, strict=True)))
            ids = [job.id for job in jobs if passes(job, filters)]
            assert listed(world, filters) == ids[:5], filters
            fruitful += bool(ids)
            if len(names) < 2:
                assert listed(world, filters, before=259) == [n for n in ids if n < 259][:5], filters
                assert listed(world, filters, after=253) == [n for n in ids if n > 253][-5:], filters
                states = Counter(job.state for job in jobs if passes(job, filters))
                assert world.wms.monitoring.counts(OPERATOR, filters) == {"counts": states, "exact": True}
    assert fruitful > 40


def test_a_search_is_right_without_marks_with_them_and_when_they_are_old(world, monkeypatch):
    lone = mixed(world)
    assert not world.rows(summary_tables.job_blocks)
    check_searches(world)
    world.wms.summarizer.marker.advance()
    assert len(world.rows(summary_tables.job_blocks)) == 3
    check_searches(world)
    world.command(Hold, "200-260")
    world.command(Reschedule, lone[0], caller=BOB)
    world.submit(TRUE + 'JobName = "my run_1%";')
    run(world, "A", ["failed"] * 2)
    check_searches(world)
    monkeypatch.setattr(search, "_LONGEST_BACKLOG", 0)
    check_searches(world)


def test_a_search_reads_only_the_blocks_that_are_marked(world):
    mixed(world)
    world.wms.summarizer.marker.advance()

    def read(**filters):
        return world.database.read(lambda tx: search.Search(tx, Filters(**filters))._blocks(1, 10**6))

    assert read(site="A") == read(status="Failed", owner="ana") == {0}
    assert read(name="RUN_") == read(site="B", cause=BROKEN) == {1}
    assert read(status="Held") == {1, 2}
    assert read(site="A", owner="bob") == read(site="A/other") == read(since="2030") == set()


def test_the_duty_marks_in_stretches_and_forgets_archived_blocks(world, monkeypatch):
    monkeypatch.setattr(search_index, "_REST", 0)
    monkeypatch.setattr(search_index, "_CHANGES_A_PASS", 700)
    monkeypatch.setattr(search_index, "FEW_CHANGES", 1)
    first = world.submit(TRUE + "Parameters = 1100;")
    last = world.submit()
    assert len(world.rows(summary_tables.job_blocks)) == 5
    world.command(Kill, first)
    delete(world, first)
    world.settle()
    world.wms.summarizer.marker.sweep()
    for table in (summary_tables.job_blocks, summary_tables.block_labels):
        assert [row.block for row in world.rows(table)] == [4]
    assert listed(world, Filters(status="Waiting")) == [last]
    assert listed(world, Filters(status="Killed", archived=True), 2) == [last - 1, last - 2]
    assert world.wms.monitoring.counts(ANA, Filters(first)) == {"counts": {"Killed": 1000}, "exact": False}


@pytest.mark.parametrize(
    ("filters", "message"),
    [
        (Filters(status="Held,runing"), "nearest is 'Running'"),
        (Filters(since="soon"), "since 'soon' is not a date"),
        (Filters(since="2026-12-20", until="2026-12-19"), "no time is between"),
    ],
)
def test_a_bad_filter_is_named(world, filters, message):
    with pytest.raises(BadInput, match=message):
        listed(world, filters)


def test_a_day_as_until_is_included_and_accents_count(world):
    job = world.submit(TRUE + 'JobName = "Café";')
    for _ in range(2):
        assert listed(world, Filters(since="2027-01-15", until="2027-01-15", name="CAFé")) == [job]
        assert listed(world, Filters(until="2027-01-14")) == listed(world, Filters(name="cafe")) == []
        world.wms.summarizer.marker.advance()


def test_attempts_and_a_parents_own_history(world):
    parent = world.submit(TRUE + "Parameters = 1; RetryCount = 1;")
    run(world, "A", ["failed"])
    run(world, "B", ["succeeded"])
    first, second = world.wms.monitoring.attempts(ANA, parent + 1)
    assert (first["Site"], first["Reason"], second["Site"], second["Attempt"]) == ("A", BROKEN, "B", 2)
    assert {step["JobID"] for step in world.wms.monitoring.history(select(parent), 0, False).items} == {
        parent
    }


@pytest.mark.parametrize("few", [owner_counts.FEW, 0])
def test_the_overview_counts_each_callers_jobs(world, monkeypatch, few):
    monkeypatch.setattr(owner_counts, "FEW", few)
    monkeypatch.setattr(owner_counts, "_REST", 0)
    monkeypatch.setattr(owner_counts, "_FIRST_REST_SECONDS", 0)
    world.restart()
    mixed(world)
    assert world.wms.summarizer.summary(OPERATOR, "hour", "nobody")["States"] == {}
    if not few:
        monkeypatch.delattr(owner_counts, "count_jobs")  # only the duty's count will do
    jobs = [job for job in world.rows(tables.jobs) if job.kind != "parent"]
    for caller, owner, whose in [
        (ANA, "", {"ana"}),
        (OPERATOR, "bob", {"bob"}),
        (OPERATOR, "", {"ana", "bob"}),
    ]:
        found = world.wms.summarizer.summary(caller, "hour", owner)
        assert found["States"] == Counter(job.state for job in jobs if job.owner in whose)
        (failure,) = found["Failures"]
        failed = [job.id for job in jobs if job.owner in whose and job.state == "Failed"]
        assert (failure["Cause"], failure["Count"]) == (BROKEN, len(failed))
        assert failure["JobID"] in failed
        assert [site["Site"] for site in found["Sites"]] == ["A", "B"]
    with pytest.raises(NotPermitted):
        world.wms.summarizer.summary(ANA, "hour", "bob")


def test_samples_follow_the_jobs_outlast_a_restart_and_are_pruned(world):
    def sampled(caller, period="hour"):
        return [sample["States"] for sample in world.wms.summarizer.summary(caller, period)["Samples"]]

    world.submit()
    jump(world, 60)
    world.submit(caller=BOB, hold=True)
    world.restart()
    jump(world, 180)
    assert sampled(ANA)[1:] == [{"Waiting": 1}] * 2
    assert sampled(BOB) == [{}, {}, {"Held": 1}]
    assert sampled(OPERATOR)[-1] == {"Waiting": 1, "Held": 1}
    assert len(sampled(ANA, "week")) == 1
    jump(world, 8 * DAY)
    assert len(world.rows(summary_tables.job_samples)) == 4 * 3


@pytest.mark.parametrize("by", [[], ["day", "site"], ["hour", "owner"], ["parent", "cause"]])
def test_a_quick_report_is_the_exact_one_of_its_moment_whatever_is_archived_since(world, monkeypatch, by):
    def report(caller, quick):
        found = world.wms.accounting.report(caller, by, "2027-01-14", quick=quick)
        return found["Rows"], found["Total"]

    early = world.submit()
    run(world, "A", ["failed"])
    delete(world, early)
    parent, _ = world.submit(TRUE + "Parameters = 2;"), world.submit(caller=BOB)
    jump(world, 3550)
    run(world, "B", ["succeeded", "failed", "succeeded"])
    exact = {caller: report(caller, False) for caller in (ANA, OPERATOR)}
    monkeypatch.setattr(snapshots, "FEW", 0)
    world.settle()
    monkeypatch.setattr(snapshots.SnapshotTaker, "publish", lambda self: None)
    world.submit()
    run(world, "A", ["succeeded"])
    assert {caller: report(caller, True) for caller in exact} == exact
    delete(world, parent)
    world.settle()
    assert world.status(parent)["Archived"]
    assert {caller: report(caller, True) for caller in exact} == exact
    assert report(ANA, False)[1]["Attempts"] == exact[ANA][1]["Attempts"] + 1


def test_a_new_edition_replaces_the_last(world, monkeypatch):
    monkeypatch.setattr(snapshots, "FEW", 0)
    for attempts in (1, 2):
        world.submit()
        run(world, "A", ["succeeded"])
        jump(world, DAY)
        assert world.wms.accounting.report(ANA, quick=True)["Total"]["Attempts"] == attempts
    (edition,) = world.rows(summary_tables.sum_editions)
    assert {row.made for row in world.rows(summary_tables.live_sums)} == {edition.made}
