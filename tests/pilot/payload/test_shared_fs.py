"""A real pilot's jobs on a shared file system, and their limits on elapsed time."""

import signal

import pytest

from dirac_wms.wire.shared import WOULD_REPEAT
from tests.pilot.attempts.test_live import amend_replies, words
from tests.pilot.scripted import python39, shell, until, written_pids


def places(**given):
    empty = dict.fromkeys(("folder", "stdin", "stdout", "stderr"), "")
    return {**empty, "file_system": "lab", "label": "fit", **{key: str(path) for key, path in given.items()}}


@pytest.fixture
def shared(tmp_path):
    (folder := tmp_path / "shared/it's $here").mkdir(parents=True)
    return folder


@pytest.fixture
def pilot(start, shared, tmp_path):
    paths = [str(shared), f"{tmp_path}/users/{{owner}}"]
    return start(python=python39(), file_systems=[{"name": "lab", "paths": paths, "hosts": []}])


def test_a_job_works_in_place_and_only_its_scratch_is_cleared(server, pilot, shared):
    (shared / "in").write_text("fed\n")
    (shared / "log").write_text("before\n")
    (shared / "tool").write_text(
        '#!/bin/sh\npwd; cat; echo bad >&2; touch made; echo "$DIRAC_WMS_FOLDER" >at\n'
    )
    (shared / "tool").chmod(0o755)
    paths = places(folder=shared, stdin=shared / "in", stdout=shared / "log", stderr=shared / "log")
    report = server.run({"executable": "tool", "places": paths})
    assert (report["outcome"], report.get("files")) == ("succeeded", None)
    job = server.add(shell("echo out; echo err >&2", places=places(stdout=shared, stderr="/dev/null")))
    server.result(job)
    pilot.terminate()
    pilot.wait()
    assert (shared / "log").read_text() == f"before\n{shared}\nfed\nbad\n"
    assert (shared / f"fit.o{job}").read_text() == "out\n"
    assert {path.name for path in shared.iterdir()} == {"in", "log", "tool", "made", "at", f"fit.o{job}"}
    assert not (shared / (shared / "at").read_text().strip()).exists()


def test_a_job_that_runs_again_doesnt_double_its_lines(server, pilot, shared):
    for name in ("own", "common", "fit.e1"):
        (shared / name).write_text("1\n2")
    for job, paths in enumerate(
        [
            places(stdout=shared / "own", stderr=shared),
            places(stdout=shared / "common", stderr=shared / "common"),
        ],
        1,
    ):
        paths["rerun"] = [str(shared / "own")]
        assert server.run(shell("seq 3", places=paths))["job"] == job
    assert {path.name: path.read_text() for path in shared.iterdir()} == {
        "own": "1\n2\n3\n",
        "own.before-attempt-1": "1\n2",
        "fit.e1": "",
        "fit.e1.before-attempt-1": "1\n2",
        "common": "1\n2\n[dirac-wms: job 2 starts again here, so what it wrote above is void]\n1\n2\n3\n",
    }


def test_a_job_isnt_run_again_unasked_into_a_file_that_others_may_share(server, pilot, shared):
    def again(**paths):
        return server.run(
            shell("seq 2", places={**places(**paths), "rerun": [f"{shared}/own"], "unasked": True})
        )

    for name, text in {"own": "1\n", "common": "1\n", "empty": ""}.items():
        (shared / name).write_text(text)
    report = again(stdout=shared / "common")
    assert report["outcome"] == "failed" and report["message"].startswith(WOULD_REPEAT)
    assert (shared / "common").read_text() == "1\n"
    asked = {**places(stdout=shared / "common"), "rerun": []}
    assert server.run(shell("echo 2", places=asked))["outcome"] == "succeeded"
    assert (shared / "common").read_text() == "1\n2\n"
    for path in (shared / "own", shared / "empty", shared, "/dev/null", ""):
        assert again(stdout=path, stderr=shared / "common")["outcome"] == "succeeded"
    assert (shared / "own").read_text() == (shared / "empty").read_text() == "1\n2\n"


def test_a_path_that_cant_be_used_fails_the_job_before_it_starts(server, pilot, shared, tmp_path):
    (shared / "link").symlink_to(tmp_path)
    (shared / "plain").touch()
    for owner in ("ana", "bob"):
        (tmp_path / "users" / owner).mkdir(parents=True)
    outside = "is outside the file system lab"
    for paths, cause in (
        (places(folder=shared / "gone"), "gone can't be entered"),
        (places(stdin=shared / "gone"), "gone can't be read"),
        (places(stdout=shared / "gone/x"), "StdOutputPath"),
        (places(stderr=shared / "gone/x"), "StdErrorPath"),
        (places(folder=tmp_path), f"WorkingDirectory {outside}"),
        (places(stdout=f"{shared}/../escaped"), f"StdOutputPath {outside}"),
        (places(stdout=f"{shared}-beside"), outside),
        (places(stderr=shared / "link/escaped"), f"StdErrorPath {outside}"),
        (places(folder=tmp_path / "users/bob"), outside),
    ):
        report = server.run(shell("true", places=paths, owner="ana"))
        assert report["outcome"] == "failed" and cause in report["message"] and "exit_code" not in report
    assert not list(tmp_path.rglob("escaped"))
    assert (
        "may not be executed"
        in server.run({"executable": "plain", "places": places(folder=shared)})["message"]
    )
    assert (
        server.run(shell("true", places=places(folder=tmp_path / "users/ana"), owner="ana"))["exit_code"] == 0
    )
    assert outside in server.run(shell("true", places=places(folder=tmp_path), owner=".."))["message"]
    assert server.run(shell("true", places=places(file_system="other")))["outcome"] == "unfit"


def test_elapsed_time_runs_on_while_a_job_is_suspended(server, start):
    pilot = start(python=python39(), skips=True, kill_grace_seconds=600)
    job = server.add(shell("exec sleep 600", elapsed_limit_seconds=300, wall_seconds=600))
    orders = {"job": job, "attempt": 1, "suspended": True, "windows": []}
    amend_replies(server, lambda: {"live": {"orders": [orders]}})
    until(lambda: server.told(job, "started") and any("suspended" in word for word in words(server.calls)))
    pilot.skip(300)
    report = server.result(job)
    assert (report["message"], report["limit"]) == ("Exceeded the elapsed time limit of 300 s", "elapsed")
    assert report["signal"] == signal.SIGTERM


def test_the_warning_is_a_signal_that_a_payload_may_catch(server, start, tmp_path):
    pilot = start(python=python39(), skips=True)
    catching = f"trap 'exit 7' USR1; sleep 600 & echo $$ >{tmp_path}/pid; wait"
    caught = server.add(shell(catching, elapsed_warning_seconds=300))
    uncaught = server.add(shell("exec sleep 600", elapsed_warning_seconds=300))
    written_pids(tmp_path / "pid", 1)
    until(lambda: server.told(caught, "started") and server.told(uncaught, "started"))
    pilot.skip(300)
    assert (server.result(caught)["exit_code"], server.result(caught).get("signal")) == (7, None)
    assert server.result(uncaught)["signal"] == signal.SIGUSR1
    assert until(lambda: server.calls)[0]["node"]["level"] == 4
