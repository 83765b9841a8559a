"""Short runs of scripts/soak. Each has namespaces of its own, so no port, file or process is shared."""

import ast
import os
import re
import signal
import subprocess
import sys
import uuid
from contextlib import suppress
from pathlib import Path

import pytest

from scripts.soaking.faults import KINDS
from tests.support.cluster import until
from tests.support.needs import ROOT, missing, program

pytestmark = [pytest.mark.e2e, pytest.mark.timeout(600)]


def command(*words):
    if os.geteuid():
        missing("a root account", "the soak needs one for its namespaces")
    program("ip", "scripts/install-soak")
    return [sys.executable, "-m", "scripts.soaking", *words, "--lease", "2", "--timeout", "540"]


def soak(*words, env=None):
    done = subprocess.run(command(*words), cwd=ROOT, env=env, capture_output=True, text=True)
    print(done.stdout, done.stderr)
    caused = {kind: int(count) for kind, count in re.findall(r"^  (\w+-[\w-]+) +(\d+)$", done.stdout, re.M)}
    return (
        done.returncode,
        caused,
        dict(found[::-1] for found in re.findall(r"^(holds|FAILS): (.*)", done.stdout, re.M)),
    )


@pytest.mark.server
def test_two_servers_on_mariadb_come_through_every_kind_of_fault():
    program("mariadbd", "apt-get install mariadb-server")
    code, caused, verdicts = soak("mariadb", "--subjobs", "300", "--rounds", "1")
    assert (code, list(verdicts.values())) == (0, ["holds"] * 5)
    assert [caused[kind] for kind in KINDS] == [1] * len(KINDS)


def test_a_server_on_sqlite_that_is_killed_under_load_and_runs_out_of_disk_loses_nothing():
    kinds = ["kill-server", "fill-server-disk"]
    code, caused, verdicts = soak("sqlite", "--subjobs", "100", "--rounds", "1", "--faults", *kinds)
    assert (code, list(verdicts.values())) == (0, ["holds"] * 5)
    assert caused == dict.fromkeys(kinds, 1)


def test_the_checker_fails_without_fencing(tmp_path):
    words = ["--subjobs", "40", "--rounds", "2", "--faults", "freeze-pilot", "--no-fencing"]
    code, _, verdicts = soak("sqlite", *words, env=os.environ | {"TMPDIR": str(tmp_path)})
    assert (code, verdicts["no result accepted twice"]) == (1, "FAILS")


def marked():
    """An environment, and what lists the command lines, by id, of the processes that have inherited it."""

    def processes():
        found = {}
        for entry in Path("/proc").glob("[0-9]*"):
            with suppress(OSError):
                if marker.encode() in (entry / "environ").read_bytes():
                    found[int(entry.name)] = (entry / "cmdline").read_text()
        return found

    marker = f"/no/such/{uuid.uuid4()}"  # PATH reaches the daemons too
    return os.environ | {"PATH": f"{os.environ['PATH']}:{marker}"}, processes


def test_a_server_that_exits_by_itself_fails_the_soak_and_its_log_is_kept(tmp_path):
    def running(word):
        return [pid for pid, line in processes().items() if f"\0{word}\0" in line]

    env, processes = marked()
    words = command("sqlite", "--subjobs", "20", "--rounds", "0")
    env["TMPDIR"] = str(tmp_path)
    with subprocess.Popen(words, cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True) as process:
        until(lambda: running("agent"), "the soak's agents")
        os.kill(running("serve")[0], signal.SIGKILL)
        report = process.communicate()[0]
    assert process.returncode == 1
    assert "FAILS: no server or agent exited by itself\n    server1 exited with -9" in report
    (log,) = tmp_path.glob("soak-logs-*/server1.log")
    assert str(log.parent) in report and log.read_text().count("Serving at") == 2


def test_a_soak_that_is_killed_leaves_nothing():
    env, processes = marked()
    with subprocess.Popen(command("sqlite"), cwd=ROOT, env=env, stdout=subprocess.DEVNULL) as process:
        try:
            until(lambda: any("\0serve\0" in line for line in processes().values()), "the soak's server")
        finally:
            process.send_signal(signal.SIGKILL)
    until(lambda: not processes(), "its processes to end")
    assert not Path("/run/soak").exists() and not Path("/run/netns/server1").exists()


def test_the_checker_imports_nothing_of_ours():
    nodes = list(ast.walk(ast.parse((ROOT / "scripts/soaking/checker.py").read_text())))
    names = [alias.name for node in nodes if isinstance(node, ast.Import) for alias in node.names]
    names += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
    assert {name.partition(".")[0] for name in names} - sys.stdlib_module_names == {"pymysql"}
