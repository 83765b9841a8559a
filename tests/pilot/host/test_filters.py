"""A background filter finishes, or its job fails."""

import gzip
import shlex
import subprocess
from types import SimpleNamespace

import pytest

from dirac_wms.pilot.host import cut_short, filters
from dirac_wms.pilot.staging.output_globs import among_outputs
from tests.pilot.payload.test_logs import bash, logs
from tests.pilot.scripted import is_alive

HASTY = {"host/filters.REST_SECONDS, WORK_SECONDS": (0.1, 600)}
IMPATIENT = {"host/filters.REST_SECONDS, WORK_SECONDS": (0.1, 0.3)}
UNFINISHED = "The background filter sleep didn't finish"
# Until the last process that was started has become `sleep`.
SETTLE = "until grep -qx sleep /proc/$!/comm; do :; done"
STUCK = {
    "unread input": f"echo > >(exec sleep 600); {SETTLE}",
    "an open file": f": > >(exec sleep 600 >out); {SETTLE}",
}
DAEMON = f"true | sleep 600 & {SETTLE}"
CUT_SHORT = "sleep was still writing"
FORGOTTEN = f"mkdir plots; sleep 600 >plots/a.txt & {SETTLE}"
# Each writes 1 to 3 to `out`, though it rests for longer than a daemon may.
SLOW = {
    "a pause": 'seq 3 > >(x=$(cat); sleep 0.4; echo "$x" >out)',
    "a child with another input": "seq 3 > >(cat >tmp; (sleep 0.4; cat tmp) </dev/null >out; :)",
    "a named pipe": "mkfifo p; (exec <p; : >up; sleep 0.4; cat) >out & seq 3 >p; until [ -e up ]; do :; done",
    "a daemon that holds the pipe": "exec > >(tac | tac >out); sleep 600 & seq 3",
}


def test_filters_finish_and_other_leftovers_do_not_hold_them_up(server, pilot, tmp_path):
    script = """exec > >(sleep 0.3; tac); sleep 600 & echo $! >&2; seq 3
        seq 4 > >(sleep 0.3; gzip >late.gz)"""
    report = server.run(bash(script, outputs=["late.gz"]))
    stdout, stderr = logs(server, report)
    server.outputs(report, tmp_path / "back")
    assert (stdout, gzip.decompress((tmp_path / "back/late.gz").read_bytes())) == (
        b"3\n2\n1\n",
        b"1\n2\n3\n4\n",
    )
    assert not is_alive(int(stderr))


def test_a_filter_that_rests_is_waited_for_and_a_daemon_is_not(server, start, tmp_path):
    start(constants=HASTY)
    for name, script in SLOW.items():
        report = server.run(bash(script, outputs=["out"]))
        assert report["outcome"] == "succeeded", (name, report)
        server.outputs(report, tmp_path / name)
        assert (tmp_path / name / "out").read_text() == "1\n2\n3\n", name
    assert not is_alive(int(logs(server, server.run(bash(f"{DAEMON}; echo $!")))[0]))


def test_a_filter_that_never_ends_fails_its_job(server, start):
    start(constants=IMPATIENT)
    for script in STUCK.values():
        report = server.run(bash(f"{script}; echo $!"))
        assert (report["outcome"], report["message"][: len(UNFINISHED)]) == ("failed", UNFINISHED)
        assert not is_alive(int(server.file(report)))


def test_an_output_that_a_leftover_is_writing_fails_its_job(server, pilot):
    for outputs in (["plots/a.txt"], ["./plots/"], ["*/*.txt"], ["**"], ["."]):
        report = server.run(bash(FORGOTTEN, outputs=outputs))
        assert report["outcome"] == "failed", outputs
        assert report["message"].startswith(f"{CUT_SHORT} plots/a.txt")
    for script, outputs in ((FORGOTTEN, ["*.txt"]), (f"{FORGOTTEN}; kill $!", ["plots"])):
        assert server.run(bash(script, outputs=outputs))["outcome"] == "succeeded", script


def test_a_filter_is_spared_while_it_works_but_not_for_ever(monkeypatch, tmp_path):
    clock = SimpleNamespace(monotonic=lambda: now)
    monkeypatch.setattr(filters, "time", clock)
    script = "echo; while :; do :; done"
    with subprocess.Popen(script, shell=True, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as busy:
        try:
            busy.stdout.readline()
            known, spared = filters.Filters(), []
            for now in (1, 100, 1 + filters.WORK_SECONDS):  # noqa: B007
                spared.append((known.among([busy.pid]), known.noted(0, str(tmp_path))))
        finally:
            busy.kill()
    assert spared == [({busy.pid}, 0), ({busy.pid}, 0), (set(), filters.UNFINISHED_CODE << 8)]
    assert (tmp_path / filters.NOTE).read_text() == "sh"


def in_a_namespace(folder, script, tries):
    """As in a container. Returns the exit code."""
    enter = shlex.split("unshare --map-root-user --pid --fork --kill-child --mount-proc")
    if subprocess.run([*enter, "true"], capture_output=True).returncode:
        pytest.skip("no PID namespaces")
    rests, most = (
        round(each / filters.LOOK_SECONDS) for each in (filters.REST_SECONDS, filters.WORK_SECONDS)
    )
    init = filters.NAMESPACE_INIT.replace(f"tries={most}", f"tries={tries}").replace(f"-ge {rests}", "-ge 2")
    (folder / "script").write_text(script)
    words = [*enter, "sh", "-c", init, "./note", "bash", "script"]
    return subprocess.run(words, cwd=folder, stdin=subprocess.DEVNULL, capture_output=True).returncode


@pytest.mark.parametrize("name", SLOW)
def test_a_container_waits_for_a_filter(tmp_path, name):
    assert (in_a_namespace(tmp_path, SLOW[name], 6000), (tmp_path / "out").read_text()) == (0, "1\n2\n3\n")


@pytest.mark.parametrize("name", STUCK)
def test_a_container_names_a_filter_that_never_ends(tmp_path, name):
    assert in_a_namespace(tmp_path, STUCK[name], 6) == filters.UNFINISHED_CODE
    assert (tmp_path / "note").read_text() == "sleep\n"


@pytest.mark.parametrize(("ending", "found"), [("", [("sleep", "plots/a.txt")]), ("; kill $!", [])])
def test_a_container_lists_what_its_leftovers_were_writing(tmp_path, ending, found):
    (tmp_path / cut_short.NOTE).touch()
    assert in_a_namespace(tmp_path, FORGOTTEN + ending, 6000) == 0
    listing = (tmp_path / cut_short.NOTE).read_text()
    assert list(among_outputs(listing, str(tmp_path), ["plots"])) == found


def test_a_container_does_not_wait_for_a_daemon(tmp_path):
    assert in_a_namespace(tmp_path, DAEMON, 6000) == 0
