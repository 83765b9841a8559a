"""In real Chromium."""

import os
import signal
import subprocess

import pytest

from tests.support.cluster import Cluster, until
from tests.support.portal import contents
from tests.support.services import TRUE, inline
from tests.wire.servers import Server

pytestmark = pytest.mark.e2e

# Subjob 1 fails once, and subjob 2 waits for a file.
SCRIPT = """#!/bin/sh
echo "working on <b>$DIRAC_WMS_INDEX</b>"
if [ "$DIRAC_WMS_INDEX$DIRAC_WMS_ATTEMPT" = 11 ]; then echo 'out of room' >&2; exit 3; fi
if [ "$DIRAC_WMS_INDEX" = 2 ]; then until [ -e "$1" ]; do sleep 0.1; done; echo "and done"; fi
echo "$(cat texts/word) $DIRAC_WMS_INDEX" > result.txt
"""
CONTRAST = """
const canvas = document.createElement("canvas").getContext("2d", { willReadFrequently: true });
function light(colours) {
  for (const colour of colours) { canvas.fillStyle = colour; canvas.fillRect(0, 0, 1, 1); }
  const [r, g, b] = [...canvas.getImageData(0, 0, 1, 1).data].map((value) =>
    value <= 10 ? value / 3294 : ((value / 255 + 0.055) / 1.055) ** 2.4);
  return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
}
return [...document.querySelectorAll("body *:not(svg *, [aria-disabled])")].filter((element) => {
  const hasText = [...element.childNodes].some((node) => node.nodeValue?.trim());
  if (!hasText || !element.checkVisibility()) return false;
  const behind = [];
  for (let at = element; at; at = at.parentElement) behind.unshift(getComputedStyle(at).backgroundColor);
  const pair = [light(behind), light([...behind, getComputedStyle(element).color])];
  return Math.max(...pair) / Math.min(...pair) < 4.5;
}).map((element) => element.outerHTML);
"""


def test_a_campaign_is_submitted_watched_repaired_and_downloaded(tmp_path, browser):
    with Cluster(tmp_path) as cluster:
        cluster.start_server()
        cluster.start_agent()
        token = cluster.cli("token", "create", "ana").stdout.strip()
        browser.sign_in(cluster.cli("portal", env={"DIRAC_WMS_TOKEN": token}).stdout.strip())
        assert "wmslink" not in browser.driver.current_url
        assert browser.run("return document.cookie") == ""

        browser.press("Submit")
        browser.find("#jdl").send_keys(
            f'JobName = "<i>words</i>"; Executable = "work.sh"; Arguments = "{cluster.work}/go";\n'
            'InputSandbox = {"texts"}; OutputSandbox = {"result.txt"}; Merge = true;\nParameters = ;'
        )
        browser.find("#files").send_keys(str(cluster.write("work.sh", SCRIPT)))
        browser.find("#folder").send_keys(str(cluster.write("texts/word", "hello").parent))
        browser.press("Check")
        assert browser.text("[role=alert]").startswith("job.jdl:3:")
        (refusal,) = browser.complaints()
        assert refusal.endswith("400 (Bad Request)")
        # The fault is selected, so typing replaces it.
        browser.driver.switch_to.active_element.send_keys("3;")
        browser.press("Check")
        browser.await_text("The JDL is valid: 3 jobs")
        browser.press("Submit", "main")
        assert browser.text("h1").strip() == "<i>words</i>"

        browser.await_text("Reschedule these")
        browser.await_text("1 Running", "#progress")
        browser.open("/jobs/4")
        browser.await_text("working on <b>2</b>", "#stdout")
        browser.await_text("Running", "#summary")
        cluster.write("go", "")
        browser.await_text("working on <b>2</b>\nand done", "#stdout")
        browser.await_text("Download output")

        browser.press("1")
        browser.await_text("Failed", ".title")
        browser.press("3")
        assert "out of room" in browser.text("#stderr")
        browser.press("1")
        browser.control("Change resources or placement").click()
        browser.find("[name=Memory]").send_keys("300MB")
        browser.press("Change and reschedule")
        browser.await_text("No gaps")

        browser.control("Download merged output").click()
        saved = browser.downloads / "job-1.tar.gz"
        until(saved.exists, "the download")
        files = contents(saved.read_bytes())
        assert files["1/result.txt"] == b"hello 0\nhello 1\nhello 2\n"
        assert browser.complaints() == []
        cluster.cli("output", 1)
        fetched = (cluster.work / "1").iterdir()
        assert files == {f"1/{path.name}": path.read_bytes() for path in fetched}
        assert "Traceback" not in cluster.logs() and "wmslink" not in cluster.logs()


def test_updates_leave_the_focus_the_ticks_and_a_selection_alone(world, site, browser):
    first = world.submit(TRUE + 'JobName = "first";')
    browser.sign_in(site.link("ana"))
    browser.open("/jobs")
    browser.control("Pause updates").click()

    def refresh():
        browser.driver.execute_async_script("live.refresh().then(arguments[0])")
        return len(browser.all("[data-tick]"))

    browser.run(f"document.querySelector('#job-{first} a').focus()")
    world.submit()
    assert refresh() == 2
    assert browser.driver.switch_to.active_element.text == str(first)
    world.submit()
    browser.run("getSelection().selectAllChildren(document.querySelector('#job-1 bdi'))")
    assert refresh() == 2
    browser.run("getSelection().empty()")
    browser.find("#tick-all").send_keys(" \n")
    assert refresh() == 2
    assert world.state(first) == "Waiting"
    browser.press("Hold")
    browser.await_text("Held 2 jobs.")
    assert browser.complaints() == []
    world.wms.tokens.revoke(1)
    refresh()
    assert "Your session has ended" in browser.text("#stale")


def test_a_session_that_ends_costs_neither_the_typed_jdl_nor_the_chosen_files(world, site, browser, tmp_path):
    def sign_in_elsewhere(owner):
        tab = browser.driver.current_window_handle
        browser.driver.switch_to.new_window("tab")
        browser.sign_in(site.link(owner))
        browser.driver.close()
        browser.driver.switch_to.window(tab)

    browser.sign_in(site.link("ana"))
    browser.open("/submit")
    (tmp_path / "in.dat").write_text("data")
    browser.find("#jdl").send_keys(TRUE + 'JobName = "typed"; InputSandbox = {"in.dat"};')
    browser.find("#files").send_keys(str(tmp_path / "in.dat"))
    world.now += world.wms.settings.portal_session_seconds
    browser.control("Submit", "main").click()
    browser.await_text("Your session has ended, so nothing was sent", "#stale")
    assert browser.control("Sign in again").is_displayed()
    sign_in_elsewhere("bob")
    browser.control("Submit", "main").click()
    browser.await_text("now signed in as bob, so nothing was sent", "#stale")
    sign_in_elsewhere("ana")
    browser.press("Submit", "main")
    browser.await_text("Submitted as job 1.")
    assert (world.status(1)["JobName"], world.status(1)["Owner"]) == ("typed", "ana")


def test_a_hidden_tab_asks_nothing_until_it_is_shown(world, site, browser):
    browser.sign_in(site.link("ana"))
    browser.open("/jobs")
    # Each look at `hidden` is a moment at which the page would have gone on.
    browser.run(
        "Object.assign(window, {looks: 0, isHidden: true});"
        "Object.defineProperty(document, 'hidden', {get: () => ++looks && isHidden});"
    )
    until(lambda: browser.run("return looks") > 0, "the page to rest")
    world.submit(TRUE + 'JobName = "unseen";')
    looks = browser.run("return looks")
    until(lambda: browser.run("return looks") > looks + 2, "it to rest on")
    assert "unseen" not in browser.text()
    browser.run("isHidden = false")
    browser.await_text("unseen")


def test_a_long_live_log_is_watched_at_its_end(tmp_path, browser):
    with Cluster(tmp_path) as cluster:
        cluster.start_server()
        cluster.start_agent()
        steps = "".join(
            f"; until [ -e {cluster.work}/{word} ]; do sleep 0.1; done; echo {word}"
            for word in ("more", "last")
        )
        cluster.cli(
            "submit", cluster.script_job(f"echo first{steps.replace('echo more', 'seq 450000; echo more')}")
        )
        browser.sign_in(cluster.cli("portal").stdout.strip())
        browser.open("/jobs/1")
        browser.await_text("first", "#stdout")
        cluster.write("more", "")
        browser.await_text("450000 more", "#stdout")
        cluster.write("last", "")
        browser.await_text("450000 more last", "#stdout")
        assert "(its end)" in browser.text("#stdout h2")
        assert len(browser.text("#stdout pre")) < 100_000
        assert browser.complaints() == []


def test_portal_opens_its_link_unseen_or_says_that_it_cannot(tmp_path, browser):
    with Cluster(tmp_path) as cluster:
        cluster.start_server()
        opener = cluster.write("opener", f'#!/bin/sh\necho "$@" > {cluster.work}/opened\n')
        opener.chmod(0o755)
        alone = dict.fromkeys(("DISPLAY", "WAYLAND_DISPLAY", "TERM"), "")
        result = cluster.cli("portal", "--open", env=alone | {"BROWSER": str(opener)})
        address = (cluster.work / "opened").read_text().strip()
        assert "#wmslink_" in result.stdout and "wmslink" not in address
        assert os.stat(address.removeprefix("file://")).st_mode & 0o777 == 0o600
        browser.driver.get(address)
        browser.press("Sign in")
        assert "operator" in browser.text(".who")
        assert "no browser" in cluster.cli("portal", "--open", env=alone | {"BROWSER": "false"}).stderr


@pytest.mark.parametrize("scripts", [True, False])
def test_a_page_on_another_port_gets_nothing_that_signs_it_in(world, site, browser, scripts):
    job, link, cookies = world.submit(), site.link("ana"), []
    browser.look(scripts=scripts)
    browser.driver.get(link)
    if not scripts:
        browser.find("#token").send_keys(link)
    browser.control("Sign in").click()
    browser.find(".who")

    def collect(request):
        cookies.append(request.headers.get("Cookie", ""))
        request.answer(b"")

    with Server(collect) as neighbour:
        for path in ("/", "/jobs", "/s/"):
            browser.driver.get(neighbour.url + path)
    assert any(cookies) and not any("wmssession" in cookie for cookie in cookies)
    if scripts:
        browser.url = site.url
        for shared in ("", f"/s/{'a' * 32}"):
            browser.open(f"{shared}/jobs/{job}")
            assert browser.driver.current_url == f"{site.url}/jobs/{job}" and browser.all(".who")


def test_it_works_without_scripts_and_by_keyboard(world, site, browser):
    job = world.submit()
    browser.look(scripts=False)
    link = site.link("ana")
    browser.url = site.url
    browser.driver.get(link.replace("#", "?next=/jobs#"))
    browser.find("#token").send_keys(link + "\n")
    assert not browser.find("#tick-all").is_displayed()
    for label, keys in ((f"Job {job}", " "), ("Kill", "\n")):
        browser.tab_to(label).send_keys(keys)
    browser.find(".question")
    browser.tab_to(f"Kill job {job}").send_keys("\n")
    until(lambda: world.state(job) == "Killed", "the kill")


def test_pages_fit_a_narrow_screen_and_have_contrast_in_light_and_dark(world, site, browser):
    long = "x" * 200
    parent, pilot = world.submit(TRUE + f'JobName = "{long}"; Parameters = 5;'), world.pilot(3, site=long)
    failed, done, running = pilot.take()
    pilot.end(failed, "failed", message=long, files={"stdout": inline(long.encode())})
    pilot.end(done)
    pilot.start(running)
    world.submit(hold=True)
    browser.sign_in(site.link(long, "operator"))
    paths = [link.get_dom_attribute("href") for link in browser.all(".top nav a")]
    browser.complaints()
    for path in [*paths, f"/jobs/{parent}", f"/jobs/{failed}", f"/jobs?cause={long}"]:
        browser.open(path)
        for dark in (False, True):
            browser.look(360, dark=dark)
            assert not browser.overflows(), path
            assert browser.run(CONTRAST) == [], (path, dark)
    assert browser.complaints() == []


def test_run_shows_its_portal_until_it_is_stopped(tmp_path, browser):
    with Cluster(tmp_path) as cluster:
        jdl = cluster.script_job('[ "$DIRAC_WMS_ATTEMPT" = 2 ] && echo repaired')
        run = cluster.spawn("run", jdl, "--portal", "--slots", 1, stderr=subprocess.PIPE, text=True)
        assert "Watch it in the portal: http://127.0.0.1:" in run.stderr.readline()
        browser.sign_in(next(line for line in run.stderr if "stays up" in line).split()[-1])
        browser.press("Reschedule")
        browser.await_text("Download output")
        browser.await_text("repaired", "#stdout")
        run.send_signal(signal.SIGINT)
        assert run.wait(90) == 0
        run.stderr.close()
        assert (cluster.work / "1/std.out").read_text() == "repaired\n"
        until(lambda: not cluster.processes(), "its server to stop")
