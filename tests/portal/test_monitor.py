"""The list of jobs, and changing many at once."""

from dirac_wms.api.portal.pages import changes
from tests.support.archive import delete
from tests.support.services import BOB, TRUE


def listed(page):
    return [int(tag["id"].removeprefix("job-")) for name, tag in page.tags if name == "tr" and "id" in tag]


def typed(page):
    return dict(next(form for form in page.forms if form.get("role") == "search")["fields"])


def test_filters_narrow_the_list(world, site):
    ran = world.submit(TRUE + 'JobName = "Fit 100%"; JobGroup = "g";')
    world.pilot(site="north").run_all()
    world.now += 86400
    held, bobs = world.submit(TRUE + 'JobName = "Fit 1000";', hold=True), world.submit(caller=BOB)
    ana, operator = site.visitor("ana"), site.visitor("root", "operator")
    for query, expected in [
        ({}, [bobs, held, ran]),
        ({"name": "fit"}, [held, ran]),
        ({"name": "0%"}, [ran]),
        ({"status": "held,Waiting"}, [bobs, held]),
        ({"status": ["Held", "Outputready"]}, [held, ran]),
        ({"site": " north "}, [ran]),
        ({"owner": "bob"}, [bobs]),
        ({"group": "g"}, [ran]),
        ({"since": "2027-01-16"}, [bobs, held]),
        ({"until": "2027-01-15"}, [ran]),
        ({"archived": "1"}, []),
    ]:
        assert listed(operator.get("/jobs", **query)) == expected, query
    assert listed(ana.get("/jobs")) == [held, ran]
    assert ana.get("/jobs", id=held).path == f"/jobs/{held}"


def test_a_bad_filter_is_told_in_place_and_kept(ana):
    cases = [
        ("status", "Runing", "Running"),
        ("since", "last tuesday", "since"),
        ("name", "x" * 300, "255"),
        ("parent", "1e3", "whole number"),
        ("parent", "77", "no job 77"),
        ("before", "9" * 30, "whole number"),
        ("id", "77", "no job 77"),
    ]
    for name, value, cause in cases:
        page = ana.get("/jobs", site='a"b', **{name: value})
        assert page.status in (400, 404)
        assert cause.lower() in page.messages[0].lower()
        assert typed(page)["site"] == 'a"b'
        assert name == "before" or f'value="{value}"' in page.html


def test_paging_keeps_the_filter_and_misses_nothing(world, ana):
    parent = world.submit(TRUE + "Parameters = 120;")
    pages = [ana.get("/jobs", parent=parent)]
    for _ in range(2):
        pages.append(ana.get(pages[-1].link("Older")))
    assert [job for page in pages for job in listed(page)] == list(range(121, 1, -1))
    assert "120 jobs" in pages[0].text
    assert not [label for label, _ in pages[-1].links if "Older" in label]
    middle = ana.get(pages[2].link("Newer"))
    first = ana.get(middle.link("Newer"))
    assert (listed(middle), listed(first)) == (listed(pages[1]), listed(pages[0]))
    assert not [label for label, _ in first.links if "Newer" in label]


def test_ticked_jobs_change_and_the_result_is_told_in_place(world, operator):
    done = world.submit()
    world.pilot().run_all()
    first, second = world.submit(), world.submit()
    page = operator.get("/jobs", owner="ana")
    assert operator.press(page, "Hold").messages == ["No job is ticked"]
    page = operator.press(page, "Hold", ids=[done, first])
    assert page.path == "/jobs?owner=ana"
    assert page.messages == [f"Held 1 job.\nJob {done}: it is Outputready, so it can't be held."]
    assert (world.state(first), world.state(second)) == ("Held", "Waiting")
    assert operator.press(page, "Release", ids=[first]).messages == ["Released 1 job."]
    assert [entry["Action"] for entry in world.wms.audit.records()] == ["releaseJobs", "holdJobs"]


def test_a_kill_asks_first(world, ana):
    first, second = world.submit(), world.submit()
    question = ana.press(ana.get("/jobs"), "Kill", ids=[first])
    assert (listed(question), world.state(first)) == ([first], "Waiting")
    page = ana.press(question, f"Kill job {first}")
    assert (page.messages, world.state(first), world.state(second)) == (
        ["Killed 1 job."],
        "Killed",
        "Waiting",
    )
    assert ana.press(page, "Reschedule", ids=[first]).messages == ["Rescheduled 1 job."]


def test_all_that_match_reaches_every_page_but_no_later_job(world, ana, monkeypatch):
    monkeypatch.setattr(changes, "PAGE_ROWS", 2)
    jobs = [world.submit(TRUE + f'JobGroup = "{group}";') for group in "aabaaa"]
    question = ana.press(ana.get("/jobs", group="a"), "Kill", scope="all")
    jobs.append(world.submit(TRUE + 'JobGroup = "a";'))
    assert ana.press(question, "Kill 5 jobs").messages == ["Killed 5 jobs."]
    assert [job for job in jobs if world.state(job) != "Killed"] == [jobs[2], jobs[-1]]


def test_killing_what_runs_spares_the_subjobs_that_wait(world, ana):
    parent, pilot = world.submit(TRUE + "Parameters = 3;"), world.pilot()
    pilot.start(running := pilot.take()[0])
    page = ana.get("/jobs", status="Running")
    assert listed(page) == [running, parent]
    ana.press(ana.press(page, "Kill", scope="all"), f"Kill job {running}")
    assert world.status(parent)["Subjobs"] == {"Killed": 1, "Waiting": 2}


def test_archived_jobs_are_listed_shown_and_copied(world, ana):
    job, parent = world.submit(), world.submit(TRUE + "Parameters = 2;")
    world.pilot().run_all()
    delete(world, job, parent)
    world.settle()
    assert listed(ana.get("/jobs")) == []
    assert listed(ana.get("/jobs", archived=1)) == [parent, job]
    assert "2 of 2 subjobs" in ana.get(f"/jobs/{parent}").text
    page = ana.press(ana.get(f"/jobs/{job}"), "Run a copy")
    assert "Archived" in page.text
    assert page.messages == [f"Rescheduled 1 job.\nJob {job} is archived, and its copy is job 5."]
