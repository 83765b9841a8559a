"""The pilot's side of lost replies, outages and stale attempts."""

import signal
import subprocess
import sys

import pytest

from dirac_wms.agents.zipapp import pilot_command
from dirac_wms.pilot.common.config import PilotConfig
from tests.pilot.scripted import PATIENT, is_alive, shell, until, written_pids


def outage(server, method=None):
    """Fails every request, or every one of that method. Returns the list in which they gather."""
    failed = []

    def fail(request):
        if method not in (None, request.command):
            return False
        failed.append(request.data)
        request.hang_up()
        return True

    server.intercept = fail
    return failed


def mend(server):
    server.intercept = lambda request: False


def test_lost_replies_run_nothing_twice(server, pilot, tmp_path):
    server.replies_to_drop += [
        lambda call, reply: reply["jobs"],
        lambda call, reply: any(report["event"] == "ended" for report in call["reports"]),
    ]
    job = server.add(shell(f"echo ran >> {tmp_path}/runs; echo out"))
    until(lambda: len(server.told(job)) == 2 and not server.calls[-1]["holding"])
    first, second = server.told(job)
    assert first == second
    assert (tmp_path / "runs").read_text() == "ran\n"
    sequences = [call["sequence"] for call in server.calls]
    assert len(sequences) == len(set(sequences))


def test_short_jobs_are_reported_in_batches(server, start):
    server.ahead = 300
    jobs = [server.add({"executable": "head", "arguments": ["-c30000", "/dev/zero"]}) for _ in range(300)]
    start()
    assert {server.result(job)["outcome"] for job in jobs} <= {"succeeded", "returned"}
    assert max(len(call["reports"]) for call in server.calls) > 2


def test_work_taken_ahead_is_handed_back_and_no_more_is_asked_for(server, start):
    server.ahead = 1
    blocker, ahead = server.add(shell("sleep 600")), server.add(shell("true"))
    pilot = start(cores=1, skips=True)
    until(lambda: server.told(blocker, "started"))
    pilot.skip(3)
    report = server.result(ahead)
    assert (report["outcome"], "exit_code" in report, "free" in server.calls[-1]) == (
        "returned",
        False,
        False,
    )
    server.revoke(blocker)
    assert server.run(shell("true"))["outcome"] == "succeeded"


def test_an_unstarted_attempt_can_be_stopped(server, start, tmp_path):
    server.ahead = 1
    blocker, ahead = server.add(shell("sleep 600")), server.add(shell(f"touch {tmp_path}/ran"))
    start(cores=1, constants=PATIENT)
    until(lambda: server.told(blocker, "started"))
    server.revoke(ahead)
    assert server.result(ahead)["outcome"] == "stopped"
    assert not (tmp_path / "ran").exists()


def test_through_an_outage_results_are_kept_and_nothing_new_starts(server, start, tmp_path):
    server.ahead = 1
    first = server.add(shell(f"until [ -e {tmp_path}/go ]; do sleep 0.02; done; echo done"))
    second = server.add(shell(f"touch {tmp_path}/ran"))
    pilot = start(cores=1)
    until(lambda: server.told(first, "started"))
    failed = outage(server)
    until(lambda: "Cut off" in pilot.log.read_text())
    (tmp_path / "go").touch()
    until(lambda: sum(b"succeeded" in body for body in failed) >= 2)
    assert not (tmp_path / "ran").exists()
    mend(server)
    assert server.file(server.result(first)) == b"done\n"
    assert server.result(second)["outcome"] in ("succeeded", "returned")


@pytest.mark.parametrize("method", ["GET", "PUT"])
def test_a_transfer_outlasts_an_outage_with_no_rerun(method, server, pilot, tmp_path):
    (tmp_path / "in").touch()
    failed = outage(server, method)
    script = f"echo ran >> {tmp_path}/runs; head -c 99999 /dev/urandom > out"
    job = server.add(shell(script, inputs=[server.archive(tmp_path / "in")], outputs=["out"]))
    until(lambda: len(failed) > 2 and (method == "GET" or server.told(job, "exited")))
    mend(server)
    assert server.outputs(server.result(job), tmp_path / "back") == ["out"]
    assert (tmp_path / "runs").read_text() == "ran\n"


@pytest.mark.parametrize("method", ["GET", "PUT"])
def test_a_kill_ends_a_transfer(method, server, pilot, tmp_path):
    (tmp_path / "in").touch()
    failed = outage(server, method)
    job = server.add(shell("head -c 99999 /dev/zero", inputs=[server.archive(tmp_path / "in")]))
    until(lambda: failed)
    server.revoke(job)
    report = server.result(job)
    assert report["outcome"] == "stopped"
    assert method == "GET" or b"cut the middle" in server.file(report)


def test_an_upload_that_is_too_late_publishes_nothing(server, pilot):
    def revoke_first(request):
        if request.command == "PUT":
            server.revoke(job)

    server.intercept = revoke_first
    job = server.add(shell("echo log; head -c 99999 /dev/urandom > out", outputs=["out"]))
    report = server.result(job)
    assert report["outcome"] in ("stopped", "lost")
    assert list(report["files"]) == ["stdout"]


def test_a_thawed_pilot_whose_attempts_are_gone_stops_its_payload_and_starts_nothing(server, start, tmp_path):
    server.ahead = 1
    running = server.add(shell(f"echo $$ > {tmp_path}/pid; exec sleep 600"))
    ahead = server.add(shell(f"touch {tmp_path}/ran"))
    pilot = start(cores=1)
    (payload,) = written_pids(tmp_path / "pid", 1)
    pilot.send_signal(signal.SIGSTOP)
    with server.lock:
        server.revoke(running)
        server.revoke(ahead)
    pilot.send_signal(signal.SIGCONT)
    assert server.result(running)["outcome"] == "stopped"
    server.result(ahead)
    assert not is_alive(payload)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("cause", ["revoked", "out of reach"])
def test_a_pilot_without_a_server_leaves_and_cleans_up(cause, server, start, tmp_path):
    server.add(shell(f"echo $$ > {tmp_path}/pid; exec sleep 600"))
    pilot = start(give_up_seconds=0.3)
    (payload,) = written_pids(tmp_path / "pid", 1)
    if cause == "revoked":
        server.intercept = lambda request: request.refuse(401, "not_authenticated", "it was revoked") or True
    else:
        outage(server)
    assert pilot.wait() == 1
    assert cause in pilot.log.read_text().splitlines()[-1]
    assert (is_alive(payload), pilot.scratch.exists()) == (False, False)


def test_an_idle_pilot_says_goodbye(server, start):
    job = server.add(shell("sleep 0.5"))
    pilot = start(max_idle_seconds=0.2)
    assert pilot.wait() == 0
    assert server.result(job)["outcome"] == "succeeded"
    assert server.calls[-1]["leaving"] == "The pilot had no work for 0.2 s"
    assert not pilot.scratch.exists()


def test_a_settings_file_that_others_can_read_is_refused(zipapp, server, tmp_path):
    path = tmp_path / "pilot.json"
    PilotConfig(server.url, "token", "here", str(tmp_path / "scratch")).save(path)
    path.chmod(0o644)
    result = subprocess.run(pilot_command(sys.executable, zipapp, path), capture_output=True, text=True)
    assert (result.returncode, server.seen) == (2, [])
    assert "mode must be 0600" in result.stderr


def test_a_pilot_that_is_told_to_go_does_not_wait_for_ever_on_an_upload(server, pilot):
    failed = outage(server, "PUT")
    job = server.add(shell("echo log; head -c 99999 /dev/urandom > out", outputs=["out"]))
    until(lambda: failed)
    pilot.terminate()
    assert pilot.wait() == 0
    assert (server.result(job)["outcome"], server.file(server.result(job))) == ("evicted", b"log\n")
