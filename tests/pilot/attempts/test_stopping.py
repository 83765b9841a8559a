"""Kills, limits and pre-emption: every process goes, and the first cause is told."""

import os
import signal
import sys

import pytest

from tests.pilot.scripted import is_alive, shell, until, written_pids


def stubborn(pids):
    """Four processes that ignore TERM and hold stdout open. Two have left their session and their parent."""
    sleeper = f"sh -c 'echo $$ >> {pids}; exec sleep 600'"
    return (
        f"trap '' TERM; {sleeper} & (setsid {sleeper} &); (cd /; setsid env -i {sleeper} &); exec {sleeper}"
    )


def python(code, **fields):
    return {"executable": sys.executable, "arguments": ["-S", "-c", code], **fields}


def test_a_kill_takes_the_whole_tree_and_frees_the_slot(server, start, tmp_path):
    start(cores=1)
    job = server.add(shell(f"echo before; {stubborn(tmp_path / 'pids')}", outputs=["never"]))
    pids = written_pids(tmp_path / "pids", 4)
    server.revoke(job)
    report = server.result(job)
    assert not any(map(is_alive, pids))
    assert (report["outcome"], report["exit_code"], server.file(report)) == ("stopped", 137, b"before\n")
    assert server.run(shell("true"))["outcome"] == "succeeded"


def test_a_payload_that_traps_term_and_exits_well_is_still_stopped(server, start, tmp_path):
    start(kill_grace_seconds=600)
    job = server.add(
        shell(f"trap 'echo saved; exit 0' TERM; echo $$ > {tmp_path}/pid; while :; do sleep 1; done")
    )
    written_pids(tmp_path / "pid", 1)
    server.revoke(job)
    report = server.result(job)
    assert (report["outcome"], report["exit_code"], server.file(report)) == ("stopped", 0, b"saved\n")


def test_a_kill_of_one_attempt_spares_the_next(server, pilot, tmp_path):
    job = server.add(shell(f"trap '' TERM; echo $$ >> {tmp_path}/pids; exec sleep 600"))
    written_pids(tmp_path / "pids", 1)
    server.add(shell(f"until [ -e {tmp_path}/go ]; do sleep 0.02; done"), job=job, attempt=2)
    server.revoke(job)
    assert server.result(job)["outcome"] == "stopped"
    (tmp_path / "go").touch()
    assert server.result(job, attempt=2)["outcome"] == "succeeded"


def test_a_finished_jobs_leftovers_go_and_its_neighbours_stay(server, pilot, tmp_path):
    def detaching(name, how):
        daemon = f"sh -c 'echo $$ > {tmp_path}/{name}; exec sleep 600' >/dev/null 2>&1"
        job = server.add(
            shell(f"(setsid {how} {daemon} &); until [ -e {tmp_path}/{name}.go ]; do sleep 0.02; done")
        )
        return job, written_pids(tmp_path / name, 1)[0]

    def finish(name, job):
        (tmp_path / f"{name}.go").touch()
        assert server.result(job)["outcome"] == "succeeded"

    # This daemon has nothing left that says whose it is.
    first, anonymous = detaching("first", "env -i")
    second, marked = detaching("second", "")
    finish("second", second)
    assert (is_alive(anonymous), is_alive(marked)) == (True, False)
    finish("first", first)
    assert not is_alive(anonymous)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (shell("trap 'exit 0' TERM; sleep 600 & wait", wall_seconds=1), "wall time limit of 1 s"),
        (
            shell("(setsid sh -c 'while :; do :; done' &); sleep 600", cpu_limit_seconds=1),
            "CPU time limit of 1 s",
        ),
        (shell("head -c 3000000 /dev/zero > $TMPDIR/f; sleep 600", disk_mb=2), "disk limit of 2 MB"),
        (
            python("import time; a = b'x' * (100 << 20); time.sleep(600)", memory_mb=50),
            "memory limit of 50 MB",
        ),
    ],
)
def test_a_limit_is_reported_and_not_the_missing_output_that_follows(job, message, server, pilot):
    report = server.run(job, outputs=["result"])
    assert (report["outcome"], report["message"]) == ("failed", f"Exceeded the {message}")
    assert report["limit"] == message.split()[0].lower()
    assert report["memory_mb"] > job.get("memory_mb", 0)
    assert report["cpu_seconds"] >= job.get("cpu_limit_seconds", 0)


def test_shared_pages_count_once(server, pilot):
    code = "import os, time; a = b'x' * (50 << 20); os.fork(); os.fork(); os.fork(); time.sleep(1.5)"
    report = server.run(python(code, memory_mb=120))
    assert report["outcome"] == "succeeded"
    assert 50 < report["memory_mb"] < 120


def test_shared_pages_count_again_once_they_are_written(server, pilot):
    code = """import os, time
a = bytearray(b'x' * (40 << 20)); os.fork(); os.fork(); time.sleep(0.5)
for n in range(0, len(a), 4096): a[n] = 1
time.sleep(600)"""
    assert server.run(python(code, memory_mb=120))["limit"] == "memory"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, signal.SIGUSR2])
def test_a_pilot_that_is_told_to_go_hands_everything_back(number, server, start, tmp_path):
    server.ahead = 1
    running, unstarted = (
        server.add(shell(f"echo so far; {stubborn(tmp_path / 'pids')}")),
        server.add(shell("true")),
    )
    pilot = start(cores=1)
    pids = written_pids(tmp_path / "pids", 4)
    pilot.send_signal(number)
    assert pilot.wait() == 0
    assert (server.result(running)["outcome"], server.result(unstarted)["outcome"]) == ("evicted", "returned")
    assert server.file(server.result(running)) == b"so far\n"
    assert server.calls[-1]["leaving"] == f"The pilot received {number.name}"
    assert not any(map(is_alive, pids))
    assert not pilot.scratch.exists()


def test_a_payload_that_a_batch_system_signals_first_is_evicted_too(server, pilot, tmp_path):
    job = server.add(shell(f"echo $$ > {tmp_path}/pid; exec sleep 600"))
    (payload,) = written_pids(tmp_path / "pid", 1)
    pilot.send_signal(signal.SIGSTOP)
    os.kill(payload, signal.SIGTERM)
    until(lambda: not is_alive(payload))
    pilot.terminate()
    pilot.send_signal(signal.SIGCONT)
    assert server.result(job)["outcome"] == "evicted"


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_a_killed_pilot_leaves_nothing_behind(kill, server, pilot, tmp_path):
    server.add(shell(f"touch file $TMPDIR/file; {stubborn(tmp_path / 'pids')}"))
    pids = written_pids(tmp_path / "pids", 4)
    kill(pilot.pid, signal.SIGKILL)
    until(lambda: not pilot.scratch.exists())
    assert not any(map(is_alive, pids))


def test_a_pilot_leaves_before_its_time_is_up(server, start):
    job = server.add(shell("sleep 6000"))
    pilot = start(lifetime_seconds=600, skips=True)
    until(lambda: server.told(job, "started"))
    pilot.skip(592)
    assert pilot.wait() == 0
    assert server.result(job)["message"] == server.calls[-1]["leaving"] == "The pilot's time ran out"
    assert 0 < server.calls[0]["seconds_left"] < 592
