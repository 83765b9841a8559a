"""The examples, the tutorial and the user's guide do what they say."""

import re
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.support.cluster import COMMAND, until
from tests.support.needs import ROOT

pytestmark = pytest.mark.e2e

EXAMPLES = ROOT / "docs/examples"


def test_every_example_is_clean_and_runs(cluster):
    files = sorted(EXAMPLES.glob("*.jdl"))
    assert [cluster.json("check", file)["warnings"] for file in files] == [[]] * len(files)
    assert len(cluster.json("run", *files)) == len(files)


def follow(cluster, page):
    """The page's `console` blocks run in one shell, in order. In their output, `...` is any text."""
    blocks = re.findall(r"^```console\n(.*?)^```", (ROOT / "docs" / page).read_text(), re.M | re.S)
    lines = "".join(blocks).splitlines()
    script = "\n".join(line[2:] for line in lines if line.startswith("$ "))
    command = cluster.write("bin/dirac-wms", f'#!/bin/sh\nexec {shlex.join(COMMAND)} "$@"\n')
    cluster.write("bin/python", f'#!/bin/sh\nexec {shlex.quote(sys.executable)} "$@"\n')
    env = cluster.env | {"PATH": f"{command.parent}:{cluster.env['PATH']}"}
    log = cluster.folder / "shell.log"
    with log.open("ab") as sink:
        shell = subprocess.run(["bash", "-ec", script], cwd=cluster.work, env=env, stdout=sink, stderr=sink)
    assert shell.returncode == 0, log.read_text()

    printed = iter(" ".join(line.split()) for line in log.read_text().splitlines())
    for shown in (" ".join(line.split()) for line in lines if not line.startswith("$ ")):
        pattern = re.escape(shown).replace(re.escape("..."), ".*")
        assert any(re.fullmatch(pattern, line) for line in printed), f"{shown!r} in {log.read_text()}"


def test_the_tutorial_shows_what_its_commands_print(cluster):
    shutil.copytree(EXAMPLES, cluster.work / "docs/examples")
    follow(cluster, "users/tutorial.md")
    until(lambda: not cluster.processes(), "the server and the agent to stop")


def test_the_users_guide_shows_what_its_commands_print(cluster):
    shutil.copytree(EXAMPLES, cluster.work, dirs_exist_ok=True)
    cluster.start_server()
    cluster.start_agent()
    follow(cluster, "users/guide.md")


def test_the_page_on_checkpoints_shows_what_its_commands_print(cluster):
    shutil.copytree(EXAMPLES, cluster.work, dirs_exist_ok=True)
    cluster.start_server()
    cluster.start_agent()
    follow(cluster, "users/checkpoints.md")
    assert "std.out has the same checksum as before" in cluster.cli("replay", 1).stdout


def test_the_estimate_of_pi_doesnt_depend_on_the_split(cluster):
    shutil.copy(EXAMPLES / "pi.py", cluster.work)
    text = re.sub(r"NbEvents = \d+", "NbEvents = 100003", (EXAMPLES / "pi.jdl").read_text())
    splits = ("100003", "30000", "9000; MergeFanIn = 3; MergeAssociative = true")
    files = [
        cluster.write(f"pi{n}.jdl", re.sub(r"EventsPerJob = \d+", f"EventsPerJob = {split}", text))
        for n, split in enumerate(splits)
    ]
    jobs = cluster.json("run", *files)
    assert [job["Subjobs"]["Outputready"] for job in jobs] == [1 + 1, 4 + 1, 12 + 4 + 2 + 1]
    (result,) = {(cluster.work / f"{job['JobID']}/pi.txt").read_text() for job in jobs}
    assert re.fullmatch(r"pi = 3\.1\d+ \+/- 0\.005\d, from 100,003 points\n", result)
