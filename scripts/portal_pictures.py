"""Fills a server with a made-up day of work, on a fake clock, and photographs its portal."""

import argparse
import random
import tempfile
from pathlib import Path

from dirac_wms.core.identity import Caller, Role
from dirac_wms.services.control.commands import Hold
from tests.support.browser import Browser
from tests.support.portal import Site
from tests.support.services import OPERATOR, World, inline

STEP_SECONDS = 600
SITES = {"lyon": 32, "cern": 48, "ral": 24, "desy": 16}
CAMPAIGN = """\
JobName = "ttbar-13TeV-pileup";
JobGroup = "mc-spring";
JobType = "MC";
Executable = "/cvmfs/sw/bin/simulate";
Arguments = "--first %(FirstEvent)s --events %(NbEvents)s";
Memory = "2GB";

Splittable = true;
NbEvents = 600000;
EventsPerJob = 500;
"""
OTHERS = (
    ("bob", 'JobName = "calo-calibration"; Splittable = true; NbEvents = 12000; EventsPerJob = 1000;'),
    ("chen", 'JobName = "higgs-mass-scan"; JobGroup = "fits"; Parameters = 160;'),
    ("bob", 'JobName = "skim-dimuon"; RetryCount = 1;'),
    ("dara", 'JobName = "train-tagger"; Memory = "200GB";'),
    ("chen", 'JobName = "plot-limits"; JobGroup = "fits";'),
)
FAULTS = ("Stopped for using more than its 2048 MB of memory",) * 3 + ("The payload exited with 139",)
LOG = "".join(f"event {number:>4}  tracks {40 + number % 37}  ok\n" for number in range(0, 500, 25))


def fill(world: World) -> dict[str, int]:
    """Returns the ids of some jobs that are worth a look."""
    dice = random.Random(8)
    pilots = [world.pilot(cores, site, memory_mb=4000 * cores) for site, cores in SITES.items()]
    ids = {}
    for owner, attributes in OTHERS:
        jdl = f'Executable = "/cvmfs/sw/bin/analyse";\n{attributes.replace("; ", ";" + chr(10))}'
        ids[attributes.split('"')[1]] = world.submit(jdl, Caller(Role.USER, owner, "users"))
    campaign = world.submit(CAMPAIGN)
    began: dict[int, float] = {}
    for _ in range(26):
        for pilot in pilots:
            for job, _attempt in list(pilot.held):
                seconds = world.now - began[job]
                if seconds < dice.uniform(1200, 3000):
                    continue
                fails = job == ids["skim-dimuon"] or (job > campaign and dice.random() < 0.025)
                files = {"stdout": inline(LOG.encode()), "stderr": inline(b"std::bad_alloc\n" * fails)}
                fault = {"message": dice.choice(FAULTS)} if fails else {}
                usage = {
                    "wall_seconds": seconds,
                    "cpu_seconds": seconds * 0.94,
                    "memory_mb": dice.randint(900, 2000),
                }
                outcome = "failed" if fails else "succeeded"
                pilot.end(job, outcome, False, files=files, **usage, **fault)
            for job in pilot.take():
                began[job] = world.now
                pilot.report(job, "started")
            pilot.sync(free=False)
        world.settle()
        world.now += STEP_SECONDS + dice.uniform(-20, 20)
    for site, pilot in zip(SITES, pilots, strict=True):
        world.wms.pilots.register_ces(OPERATOR, site, [pilot.shape])
        pilot.sync(free=False)
    world.command(Hold, world.submit('JobName = "reprocess-run3"; Executable = "/bin/true";'))
    world.settle()
    return {
        "campaign": campaign,
        "merged": ids["calo-calibration"],
        "failed": ids["skim-dimuon"],
        "waiting": ids["train-tagger"],
    }


def photograph_all(browser: Browser, paths: dict[str, str], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for look, width, dark in (("light", 1280, False), ("dark", 1280, True), ("narrow", 360, False)):
        browser.look(width, dark=dark)
        for name, path in paths.items():
            browser.open(path)
            browser.screenshot(folder / f"{name}-{look}.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="for every page: light, dark and narrow")
    folder = parser.parse_args().folder
    with tempfile.TemporaryDirectory() as scratch:
        world = World(f"sqlite:///{scratch}/jobs.db", Path(scratch), lease_seconds=10 * STEP_SECONDS)
        ids = fill(world)
        site, browser = Site(world), Browser(scratch)
        try:
            browser.sign_in(site.link("maria", "operator"))
            if folder:
                pages = {
                    link.text.lower(): link.get_dom_attribute("href") for link in browser.all(".top nav a")
                }
                photograph_all(browser, pages | {name: f"/jobs/{job}" for name, job in ids.items()}, folder)
            else:
                browser.look(1280, 860)
                browser.open(f"/jobs/{ids['campaign']}")
                browser.driver.save_screenshot(Path(__file__).parents[1] / "docs/portal.png")
        finally:
            browser.close()
            site.close()


if __name__ == "__main__":
    main()
