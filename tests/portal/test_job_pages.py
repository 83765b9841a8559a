"""A job's page, a parent's, and their downloads."""

import base64
import json
import os
import threading
import tracemalloc
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

from dirac_wms.api.portal import formats
from dirac_wms.api.portal.pages import job as job_page
from dirac_wms.services.control.commands import Kill
from dirac_wms.services.sandboxes import output_archive, outputs, receipts
from dirac_wms.services.sandboxes.output_archive import OutputArchive
from tests.support.archive import delete
from tests.support.portal import archive, contents
from tests.support.services import ANA, TRUE, inline
from tests.support.speculation import OVERTAKEN, USUAL, Tail, said

MARKUP = "</pre></textarea><img src=x onerror=alert(1)>'&amp;{{7*7}}"
EVENTS = TRUE + "Splittable = true; NbEvents = 30; EventsPerJob = 10;"


def finish(pilot, files=lambda job: {}, fails=lambda job: ""):
    pilot.world.settle()
    while jobs := pilot.take():
        for job in jobs:
            sent = {kind: inline(data) for kind, data in files(job).items()}
            pilot.end(
                job, "failed" if fails(job) else "succeeded", files=sent, message=fails(job) or "Finished"
            )


def actions(page):
    return [label for label in page.buttons if label not in ("Sign out", "Change", "Change and reschedule")]


def test_a_page_follows_its_job_from_waiting_to_the_end(world, ana):
    job = world.submit(TRUE + 'Memory = "20GB"; RetryCount = 1;')
    pilot = world.pilot(site="north")
    page = ana.get(f"/jobs/{job}")
    assert "Why it waits" in page.text and "north/ce" in page.text and 'Memory = "20GB";' in page.text
    assert actions(page) == ["Hold", "Kill", "Make this change"]
    assert ana.press(page, "Make this change").messages == ["Modified 1 job."]
    world.settle()
    pilot.start(*pilot.take())
    page = ana.get(f"/jobs/{job}")
    assert actions(page) == ["Suspend", "Kill"] and "Why it waits" not in page.text
    assert actions(ana.press(page, "Suspend")) == ["Resume", "Kill"]
    ana.post("/jobs/resume", ids=job)
    world.now += 75
    pilot.end(job, "failed", message="Out of luck")
    finish(pilot, lambda _: {"stdout": b"\x1b[31mhello\x1b[0m\n", "stderr": b"careful \xff"})
    page = ana.get(f"/jobs/{job}")
    for text in (
        "Running for 1 min 15 s",
        "2 Succeeded north/ce",
        "1 Failed Out of luck",
        "WorkerNode node1",
    ):
        assert text in page.text
    assert ">hello\n</pre>" in page.html and "careful \ufffd" in page.text
    assert actions(page) == [] and "data-live" not in page.html


def test_a_running_jobs_log_comes_without_scripts_too(world, ana):
    job, pilot = world.submit(), world.pilot()
    pilot.start(*pilot.take())
    page = ana.get(f"/jobs/{job}")
    with ThreadPoolExecutor(1) as pool:
        asking = pool.submit(ana.get, page.link("Show the log so far"))
        while not wait([asking], 0.05).done:
            pilot.report(job, "log", files={"stdout": inline(b"so far")})
            pilot.sync(free=False)
    assert "so far</pre>" in asking.result().html


def test_what_users_and_jobs_write_stays_text(world, site, operator):
    jdl = f'{TRUE} JobName = "{MARKUP}"; JobGroup = "{MARKUP}"; Parameters = 2;'
    parent, pilot = world.submit(jdl), world.pilot(node={"host": MARKUP})
    pilot.end(
        *pilot.take(), "failed", message=f'" style="{MARKUP}', files={"stdout": inline(MARKUP.encode())}
    )
    paths = [
        "/jobs",
        "/jobs?status=Failed",
        f"/jobs/{parent}",
        f"/jobs/{parent + 1}",
        f"/submit?like={parent}",
    ]
    pages = [
        *map(operator.get, paths),
        operator.get("/jobs", cause=MARKUP, status=MARKUP),
        operator.post("/jobs/kill", ids=parent),
    ]
    for page in pages:
        assert MARKUP in page.text, page.path
        assert [tag for name, tag in page.tags if name == "img" and "icon" not in tag["src"]] == []
        assert [tag for _, tag in page.tags if {"onerror", "style"} & tag.keys()] == []
    for path in ("logs/stdout", "job.jdl", "output.tar.gz"):
        headers = operator.get(f"/jobs/{parent + 1}/{path}").headers
        assert headers["Content-Disposition"].startswith("attachment; ")
        assert (headers["Content-Type"], headers["X-Content-Type-Options"]) == (
            "application/octet-stream",
            "nosniff",
        )


def test_a_bad_change_is_told_in_place_and_kept(world, ana):
    job = world.submit()
    for typed, cause in [
        ({"Memory": "lots"}, "Memory"),
        ({"others": "Executable = x"}, "can't be changed"),
        ({"others": "Disk 5"}, "NAME = VALUE"),
    ]:
        page = ana.press(ana.get(f"/jobs/{job}"), "Change", Priority="7", **typed)
        assert (page.status, cause in page.messages[0]) == (400, True)
        assert 'value="7"' in page.html and all(value in page.html for value in typed.values())
        assert ("details", {"id": "modify", "class": "card", "open": None}) in page.tags
    assert world.states(job) == ["Ready", "Waiting"]


def test_a_campaign_is_repaired_cause_by_cause(world, ana):
    parent, pilot = world.submit(TRUE + "Parameters = 5;"), world.pilot()
    finish(pilot, fails=lambda job: {2: "No memory & more", 3: "No memory & more", 4: "Crashed"}.get(job, ""))
    page = ana.get(f"/jobs/{parent}")
    assert "40% succeeded" in page.text and "2 jobs No memory & more" in page.text
    page = ana.press(page, "Reschedule these")
    assert (page.path, page.messages) == (f"/jobs/{parent}", ["Rescheduled 2 jobs."])
    finish(pilot)
    page = ana.press(ana.get(page.path), "Change and reschedule", Memory="3GB", others="Disk = 0;\r\n\r\n")
    assert page.messages == ["Modified 1 job. Rescheduled 1 job."]
    world.settle()
    assert [(job["job"], job["memory_mb"]) for job in pilot.sync()["jobs"]] == [(4, 3072)]


def test_a_parent_tells_its_time_left(world, ana):
    parent, pilot = world.submit(TRUE + "Parameters = 4;"), world.pilot()
    pilot.start(job := pilot.take()[0])
    world.now += 60
    pilot.end(job)
    assert "About 3 min left" in ana.get(f"/jobs/{parent}").text


def test_a_campaigns_output_is_one_archive(world, ana, monkeypatch):
    monkeypatch.setattr(outputs, "_JOBS_A_PAGE", 2)
    parent = world.submit(TRUE + 'Parameters = 3; StdOutput = "log/out"; OutputSandbox = {"a"};')
    assert ana.get(f"/jobs/{parent + 1}/output.tar.gz").status == 404

    def made(job):
        return {"stdout": b"log %d" % job, "output": archive({"dir/é x": b"%d" % job, "log/out": b"?"})}

    finish(world.pilot(), made)
    expected = {
        f"1/{job}/{name}": data
        for job in (2, 3, 4)
        for name, data in {"dir/é x": b"%d" % job, "log/out": b"log %d" % job, "std.err": b""}.items()
    }
    assert contents(ana.get(ana.get("/jobs/1").link("Download output")).body) == expected
    delete(world, parent)
    assert contents(ana.get("/jobs/1/output.tar.gz").body) == expected


def test_a_merged_campaign_has_its_result_and_its_receipt(world, ana, monkeypatch):
    monkeypatch.setattr(receipts, "_JOBS_A_PAGE", 2)
    parent = world.submit(EVENTS + "MinSuccessFraction = 0.5;")
    finish(
        world.pilot(),
        lambda job: {"output": archive({"receipt.json": b"%d" % job})},
        lambda job: "Broke" * (job == 3),
    )
    page = ana.get(f"/jobs/{parent}")
    assert "1 gap" in page.text and "events 10 to 19 Gap Broke" in page.text
    merged = contents(ana.get(page.link("Download merged output")).body)
    assert merged["1/receipt.json"] == ana.get(page.link("receipt.json")).body == b"5"
    assert merged["1/receipt.1.json"] == ana.get(f"/jobs/{parent}/receipt.json").body
    receipt = json.loads(merged["1/receipt.1.json"])
    assert [line["JobID"] for line in receipt["Subjobs"]] == [2, 3, 4]
    assert receipt["Gaps"] == {"Subjobs": 1, "Events": 10, "Files": 0, "JobIDs": [3]}
    assert contents(ana.get(page.link("Every subjob")).body)["1/2/receipt.json"] == b"2"
    assert "events 20 to 29" in ana.get(ana.get(f"/jobs/{parent}/receipt").link("Next")).text


def test_each_value_has_its_result_and_its_receipt(world, ana):
    parent = world.submit(EVENTS + "Parameters = {mu, tau};")
    finish(world.pilot(), lambda job: {"output": archive({"o": b"%d" % job})})
    page = ana.get(f"/jobs/{parent}")
    merged = contents(ana.get(page.link("Download output")).body)
    assert (merged["1/mu/o"], merged["1/tau/o"]) == (b"8", b"9") and "tau (merge)" in page.text
    receipt = json.loads(merged["1/tau/receipt.json"])
    assert (receipt["JobID"], receipt["Value"], receipt["Status"]) == (parent, "tau", "Merged")
    assert [line["JobID"] for line in receipt["Subjobs"]] == [5, 6, 7]
    assert "events 20 to 29" in ana.get(ana.get("/jobs/9").link("Receipt")).text


def test_an_archive_takes_far_less_memory_than_it_has_bytes(world):
    parent, pilot = world.submit(TRUE + 'Parameters = 3; OutputSandbox = {"a"};'), world.pilot()
    data = archive({"a": bytes(8_000_000), "b": os.urandom(1_000_000)})
    while jobs := pilot.take():
        sha256 = world.upload(
            data, lambda upload: world.wms.transfers.keep_upload(pilot.claim(jobs[0]), "output", upload)
        )
        pilot.end(jobs[0], files={"output": {"sha256": sha256, "size": len(data)}})
    tracemalloc.start()
    size = sum(map(len, world.wms.output_archive(ANA).output(parent, False)))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert size > 3_000_000 > peak


def test_a_long_log_shows_its_end_and_downloads_whole(world, ana):
    job, pilot, log = world.submit(), world.pilot(), b"first\n" + b"line\n" * 30_000 + b"last\n"
    pilot.take()
    sha256 = world.upload(
        log, lambda upload: world.wms.transfers.keep_upload(pilot.claim(job), "stdout", upload)
    )
    pilot.end(job, files={"stdout": {"sha256": sha256, "size": len(log)}})
    page = ana.get(f"/jobs/{job}")
    assert "last\n</pre>" in page.html and "first\n" not in page.html
    assert ana.get(page.link("stdout")).body == log
    assert (
        base64.b64decode(json.loads(ana.get("/jobs/1/logs/stdout/next", attempt=1, offset=6).body)["data"])
        == log[6:]
    )
    assert ana.get("/jobs/1/logs/output").status == 404


def test_output_that_is_no_longer_kept_is_said_to_be(world, ana):
    job = world.submit()
    finish(world.pilot())
    delete(world, job, sandboxes=True)
    world.settle()
    assert "no longer kept" in ana.get(f"/jobs/{job}").messages[0]


def test_a_catalogue_file_downloads_for_those_who_may_read_it(world, site, ana):
    world.put("/users/user/ana/é.html", b"<p>")
    reply = ana.get("/data", name="/users/user/ana/é.html")
    assert (reply.body, reply.headers.get_filename()) == (b"<p>", "_.html")
    assert "filename*=UTF-8''%C3%A9.html" in reply.headers["Content-Disposition"]
    assert ana.get("/data", name="/users/user/ana/none").status == 404


@pytest.mark.parametrize(
    ("seconds", "text"), [(0.04, "0 s"), (2.5, "2.5 s"), (59.7, "1 min"), (3605, "1 h"), (93_000, "1 d 1 h")]
)
def test_durations_have_two_units_at_most(seconds, text):
    assert formats.duration(seconds) == text


def test_output_files_are_listed_and_download_one_by_one(world, ana):
    job, files = world.submit(), {"plots/mass é&#.html": MARKUP.encode(), " empty ": b""}
    finish(world.pilot(), lambda job: {"output": archive(files)})
    page = ana.get(f"/jobs/{job}")
    assert "There may be more" not in page.text
    for name, data in files.items():
        reply = ana.get(page.link(name.strip()))
        assert (reply.body, reply.headers["Content-Disposition"][:11]) == (data, "attachment;")
    assert ana.get(f"/jobs/{job}/output", name="plots").status == 404


@pytest.mark.parametrize("limit", ["_LISTED_BYTES", "_LISTED_ENTRIES"])
def test_a_page_reads_only_the_start_of_a_large_output(world, ana, monkeypatch, limit):
    monkeypatch.setattr(output_archive, limit, 2)
    job = world.submit()
    finish(world.pilot(), lambda job: {"output": archive({"first": b"1", "second": b"22", "third": b"3"})})
    page = ana.get(f"/jobs/{job}")
    assert "second 2 B There may be more" in page.text
    assert ana.get(page.link("second")).body == b"22"
    assert contents(ana.get(page.link("Download output")).body)["1/third"] == b"3"


def test_a_damaged_output_leaves_the_page_its_logs(world, ana):
    job = world.submit()
    finish(world.pilot(), lambda job: {"output": b"not an archive", "stdout": b"the log"})
    assert "the log" in ana.get(f"/jobs/{job}").text


def test_a_subjob_shows_its_own_command_and_node(world, ana):
    scan = world.submit('Executable = "fit"; Arguments = "--mass %s"; Parameters = {90, 125};')
    assert "Command fit --mass 125 Owner" in ana.get(f"/jobs/{scan + 2}").text
    dag = world.submit(TRUE + 'Type = "DAG"; Nodes = [gen = [Arguments = "a"]; reco = [Arguments = "b"]];')
    assert "Node reco Command /bin/true b Owner" in ana.get(f"/jobs/{dag + 2}").text


def test_no_mark_in_a_jdl_turns_its_text_around(world, ana):
    job = world.submit('JobName = "\u202egnp.sh";' + TRUE)
    for path in ("/jobs", f"/jobs/{job}"):
        text = ana.get(path).text
        assert "\u202e" not in text and r"\u202egnp.sh" in text


def test_a_command_in_a_message_is_code_and_still_text():
    assert formats.commands("run `a <b>` or ` <i>") == "run <code>a &lt;b&gt;</code> or ` &lt;i&gt;"


def test_a_fields_fault_is_told_in_plain_words(world, ana):
    page = ana.press(ana.get(f"/jobs/{world.submit()}"), "Change", Priority="99")
    assert page.messages == ["Priority: '99' is not between 0 and 10"]
    assert ana.get("/jobs", name="x" * 256).messages == ["name: this may have at most 255 characters"]


def test_a_page_shows_while_the_storage_of_its_output_hangs(world, ana, monkeypatch):
    job, answered = world.submit(), threading.Event()
    finish(world.pilot(), lambda job: {"stdout": b"the log"})
    monkeypatch.setattr(job_page, "_LISTING_SECONDS", 0.05)
    monkeypatch.setattr(OutputArchive, "listing", lambda *_: answered.wait())
    try:
        assert "the log" in ana.get(f"/jobs/{job}").text
    finally:
        answered.set()


def test_an_archived_split_by_files_keeps_its_subjobs_pages(world, ana):
    world.put("/ana/a"), world.put("/ana/b")
    parent = world.submit(TRUE + 'InputData = {"/ana/*"}; FilesPerJob = 1; Arguments = "x";')
    world.command(Kill, parent)
    world.settle()
    delete(world, parent)
    assert "Command /bin/true x" in ana.get(f"/jobs/{parent + 2}").text


def test_pages_show_both_attempts_of_a_subjob(world, ana):
    tail = Tail(world, "Parameters = 6;", siblings=5).doubled()
    world.now += 3 * USUAL
    assert "Second attempt at B" in ana.get(f"/jobs/{tail.parent}").text
    text = ana.get(f"/jobs/{tail.job}").text
    assert "A second attempt, number 2, is running at B/ce" in text and text.count("Under way") == 2
    tail.first.end(tail.job, send=False, files=said("the winner"))
    tail.other.end(tail.job, send=False, files=said("the loser"))
    world.wms.match_maker.sync([tail.first.call(), tail.other.call()])
    text = ana.get(f"/jobs/{tail.job}").text
    assert f"Overtaken {OVERTAKEN} A second attempt" in text and "Parameters of attempt 1" in text
    assert "the winner" in text and "the loser" not in text
    assert ana.get(f"/jobs/{tail.job}/logs/stdout?attempt=2").body == b"the loser"


def test_a_parents_page_names_its_stragglers(world, ana):
    parent, pilot = world.submit(TRUE + "Parameters = 6;"), world.pilot(6, "north", {"host": "<i>wn7"})
    slow, *others = pilot.take()
    pilot.start(slow)
    for job in others:
        pilot.end(job)
    assert "straggler" not in ana.get(f"/jobs/{parent}").text
    world.now += 600
    text = ana.get(f"/jobs/{parent}").text
    assert "1 straggler" in text and f"{slow} 10 min 1 min north <i>wn7" in text
    assert "About 10 min left" in text
