"""The overview, sites, pilots, queues and accounting, as an operator and a user meet them."""

import csv
import io

import pytest

from dirac_wms.api.portal import charts
from dirac_wms.db.tables.policy_tables import quarantines
from dirac_wms.services.accounting import snapshots
from dirac_wms.services.monitoring import summary
from tests.support.archive import jump
from tests.support.services import ANA, BOB, OPERATOR, TRUE

SLY = "=<script>alert(1)<b>&é"
PATHS = ("/", "/sites", "/queues", "/accounting", "/accounting?by=cause&measure=failures")


@pytest.fixture(autouse=True)
def _nothing_is_shared(monkeypatch):
    monkeypatch.setattr(summary, "_REUSE", 0)
    monkeypatch.setattr(summary, "_SAMPLES_SECONDS", 0)


@pytest.fixture
def pilot(world):
    """At the site SLY, of Ana's four jobs one has succeeded, one failed, one runs and one waits."""
    world.submit(TRUE + f'Parameters = 4; JobType = "{SLY}";')
    pilot = world.pilot(cores=3, site=SLY, tags=[SLY])
    jobs = pilot.take()
    for job in jobs:
        pilot.start(job)
    world.now += 60
    pilot.end(jobs[0])
    pilot.end(jobs[1], "failed", message=SLY)
    world.submit(TRUE + 'Site = "nowhere";', BOB)
    world.wms.pilot_logs.save(OPERATOR, pilot.id, f"started\n{SLY}\n")
    world.pass_time(120, [pilot])
    return pilot


def test_a_new_server_says_what_to_do(operator):
    page = operator.get("/")
    assert "No jobs yet" in page.text
    assert "dirac-wms agent" in page.text
    assert "No site has called yet" in operator.get("/sites").text
    assert "No pilots yet" in operator.get("/pilots").text
    assert "No job is waiting" in operator.get("/queues").text
    assert "Nothing ran" in operator.get("/accounting").text


def test_the_overview_counts_ones_own_jobs_and_links_to_them(pilot, ana, operator):
    page = ana.get("/")
    assert "Waiting 1 Running 1 Outputready 1 Failed 1 " in page.text
    assert "Over the last hour" in page.text
    assert page.link("Failed") == "/jobs?status=Failed"
    assert "Waiting jobs over the last hour: from 4 to 1, at least 1 and at most 4" in page.html
    by_cause = next(href for _, href in page.links if "cause=" in href)
    assert {href for _, href in ana.get(by_cause).links} & {f"/jobs/{n}" for n in range(2, 7)} == {"/jobs/3"}
    everybody = operator.get("/")
    assert "Waiting 2 " in everybody.text
    bobs = operator.press(everybody, "Show", owner="bob")
    assert "Waiting 1 Running 0 " in bobs.text
    assert bobs.link("Waiting") == "/jobs?owner=bob&status=Waiting"
    assert "Over the last week" in operator.get(bobs.link("Week")).text


def test_names_are_text_and_a_user_sees_no_other_owner(pilot, ana, operator):
    for visitor, paths in ((ana, PATHS), (operator, (*PATHS, "/pilots", f"/pilots/{pilot.id}"))):
        for path in paths:
            page = visitor.get(path)
            assert page.status == 200
            assert SLY in page.text, path
            assert "<script>" not in page.html
            assert not any("style" in attributes for _, attributes in page.tags)
            assert visitor is operator or "bob" not in page.text


def test_a_user_has_no_button_or_route_of_an_operators(pilot, ana):
    page = ana.get("/sites")
    assert page.buttons == ["Sign out"]
    assert not [href for _, href in page.links if href.startswith("/pilots")]
    assert ana.post("/sites", site=SLY, state="Banned", reason="x").status == 403
    assert ana.post("/sites/release", node="A/node").status == 403
    for path in ("/pilots", "/pilots/1", "/pilots/1/log", "/?owner=bob", "/accounting?owner=bob"):
        assert ana.get(path).status == 403
    assert ana.get("/accounting.csv?owner=bob").status == 403


def test_an_agent_sees_only_its_sites_pilots(site, world, pilot):
    own = world.pilot(site="B")
    agent = site.visitor("admin", "agent", sites=["B"])
    assert [href for _, href in agent.get("/pilots").links if "/pilots/" in href] == [f"/pilots/{own.id}"]
    assert agent.get(f"/pilots/{pilot.id}").status == 404
    assert agent.get(f"/pilots/{pilot.id}/log").status == agent.get("/pilots", site=SLY).status == 403
    assert "Ban" not in agent.get("/sites").buttons
    assert "Nothing ran" in agent.get("/accounting").text


def test_an_operator_drains_bans_and_reopens_a_site(world, pilot, operator):
    page = operator.press(operator.get("/sites"), "Drain", reason="Power cut")
    assert "Draining by root: Power cut" in page.text
    assert world.status(1)["Subjobs"]["Running"] == 1
    page = operator.press(page, "Ban", reason="Fire", evict="1")
    assert page.messages == [f"{SLY} is banned: it gets no new job or pilot. Its jobs were rescheduled."]
    assert "Running" not in world.status(1)["Subjobs"]
    assert "Reopen" not in operator.press(page, "Reopen").buttons
    assert world.wms.sites.records()[0]["State"] == "Active"


@pytest.mark.parametrize(
    ("reason", "message"), [(" ", "Give a reason"), ("x" * 300, "at most 255 characters")]
)
def test_a_bad_reason_is_kept_and_changes_nothing(world, pilot, operator, reason, message):
    page = operator.press(operator.get("/sites"), "Ban", reason=reason, evict="1")
    assert page.status == 400
    assert message in page.messages[0]
    assert {("reason", reason.strip()), ("evict", "1")} <= set(page.forms[-1]["fields"])
    assert world.wms.sites.records()[0]["State"] == "Active"


def test_a_quarantined_node_is_shown_and_released(world, operator, ana):
    world.pilot()
    row = {
        "node": "A/wn7",
        "since": world.now,
        "probe_at": world.now + 600,
        "probes": 0,
        "reason": "it failed 5 jobs in a row",
    }
    world.database.write(lambda tx: tx.insert(quarantines, [row]))
    page = operator.get("/sites")
    assert "wn7 It failed 5 jobs in a row" in page.text
    assert "wn7" not in ana.get("/sites").text
    assert operator.press(page, "Release").messages == ["A/wn7 takes jobs again."]
    assert operator.press(page, "Release").messages == ["A/wn7 is not quarantined."]


def test_pilots_are_filtered_and_paged_in_the_address(world, pilot, operator):
    for _ in range(51):
        world.pilot(site="B")
    first = operator.get("/pilots", site="B", state="submitted")
    assert first.link("Older") == "/pilots?site=B&state=submitted&before=3"
    assert [href for _, href in operator.get(first.link("Older")).links if "/pilots/" in href] == [
        "/pilots/2"
    ]
    assert "No pilot passes" in operator.get("/pilots", site="B", state="running").text
    assert "has sent none yet" in operator.get("/pilots/2").text
    assert operator.get(operator.get("/pilots/1").link("Download")).body.decode() == f"started\n{SLY}\n"


def test_queues_show_shares_and_the_limit_in_the_way(world, pilot, operator):
    world.wms.shares.set_limit("", "ana", "", "", 1, None)
    for memory in range(1, 26):
        world.submit(TRUE + f"Memory = {memory};", BOB, settle=False)
    world.settle()
    page = operator.get("/queues")
    for part in ("27 queues", "Held back by the limit for owner ana", "1 of 1 Full", "No site", "ana 1 50%"):
        assert part in page.text
    assert "25 MB memory" in operator.get(page.link("Next")).text
    assert "bob" not in operator.press(page, "Filter", owner="ana").text


def test_accounting_and_its_csv_follow_the_address(world, pilot, ana, monkeypatch):
    page = ana.get("/accounting", by="cause", measure="failures", since="24h")
    assert "Failed attempts in each hour. The highest is 2027-01-15 08:00: 1" in page.html
    assert "Add up again" not in page.text
    rows = list(csv.DictReader(io.StringIO(ana.get(page.link("Download CSV")).body.decode())))
    assert [(row["Hour"], row["Cause"], row["Failures"]) for row in rows] == [
        ("2027-01-15T08:00Z", "", "0"),
        ("2027-01-15T08:00Z", f"'{SLY}", "1"),
    ]
    monkeypatch.setattr(snapshots, "FEW", 0)
    world.settle()
    pilot.end(next(iter(pilot.held))[0], "failed")
    page = ana.get("/accounting")
    assert "Failed attempts 1 " in page.text
    assert "Failed attempts 2 " in ana.get(page.link("Add up again")).text


def test_every_measure_grouping_and_step_is_drawn(world, pilot, site):
    jump(world, 40 * 86400)
    operator = site.visitor("root", "operator")
    offered = [attributes["value"] for tag, attributes in operator.get("/accounting").tags if tag == "option"]
    measures, groupings = offered[:11], offered[11:18]
    assert (measures[-1], groupings[-1]) == ("idle", "cause")
    queries = [{"measure": name} for name in measures] + [{"by": name} for name in groupings]
    for query in [*queries, {"since": "1970", "until": "8999"}, {"step": "month"}]:
        page = operator.get("/accounting", **{"since": "60d", **query})
        assert (page.status, 'class="chart' in page.html) == (200, True), query


@pytest.mark.parametrize(
    ("path", "name", "typed", "message"),
    [
        ("/", "owner", "x" * 300, "at most 255 characters"),
        ("/pilots", "state", "runing", "nearest is 'running'"),
        ("/pilots", "site", "Nowhere", "site 'Nowhere'"),
        ("/accounting", "since", "last <week>", "is not a date"),
        ("/accounting.csv", "until", "1999-13", "is not a date"),
        ("/accounting", "by", "onwer", "nearest is 'owner'"),
        ("/accounting", "parent", "x", "whole number"),
        ("/accounting", "parent", "999", "no job 999"),
    ],
)
def test_a_bad_filter_gives_a_message_and_keeps_what_was_typed(pilot, operator, path, name, typed, message):
    page = operator.get(path, **{name: typed})
    assert page.status in (400, 404)
    assert message in page.messages[0]
    assert any(a.get("value") == typed and (tag == "input" or "selected" in a) for tag, a in page.tags)


def test_other_bad_addresses_are_explained(pilot, operator):
    for path in ("/?period=year", "/pilots?before=x", "/queues?page=-1", "/accounting?measure=idle&by=owner"):
        page = operator.get(path)
        assert (page.status, len(page.messages)) == (400, 1), path


def test_a_curve_breaks_where_nothing_was_sampled():
    points = [charts.Point(start, start + 20, 15) for start in (10, 20, 80, 90)]
    plot = charts.curve(points, 0, 100)
    assert plot.line == "M9.5,25.0 10.0,25.0 20.0,25.0M79.5,25.0 80.0,25.0 90.0,25.0"
    assert [label for _, label in plot.levels] == ["20", "10", "0"]


@pytest.mark.e2e
def test_in_a_browser_they_fit_a_phone_and_follow_the_jobs(world, pilot, site, browser):
    browser.sign_in(site.link("root", "operator"))
    browser.look(360, dark=True)
    for path in (*PATHS, "/pilots", "/pilots/1"):
        browser.open(path)
        assert not browser.overflows(), path
    browser.open("/sites")
    browser.control("Ban or drain").click()
    browser.find("[name=reason]").send_keys("Fire\n")
    browser.press("Ban")
    assert "by root: Fire" in browser.text()
    browser.open("/")
    world.submit(TRUE + "Parameters = 73;", ANA, hold=True)
    browser.await_text("78 jobs")
    assert browser.complaints() == []
