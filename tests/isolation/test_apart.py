"""Under sudo and in a sandbox: what a payload can't reach, and what the pilot still can."""

import os
import signal

import pytest

from dirac_wms.pilot.host.safe_fs import remove_tree
from dirac_wms.pilot.payload.seal_outputs import seal
from tests.isolation.worker import Sleepers
from tests.pilot.items import item, parts, untar
from tests.pilot.scripted import TOKEN, until

pytestmark = pytest.mark.server


def test_the_method_is_advertised(worker):
    assert (worker.node()["Isolation"], worker.node()["HasApptainer"]) == (worker.method, False)


def test_a_payload_reaches_neither_the_pilot_nor_another_job(worker):
    sleeper, where = Sleepers(), worker.meeting / "where"
    other = worker.add(
        f"echo mine > secret; chmod -R a+rwx . ..; pwd > {where}; {sleeper.command}", owner="bob"
    )
    (pid,) = sleeper.await_(1)
    folder, pilot = where.read_text().strip(), worker.process.pid
    tries = {
        "settings": f"cat {worker.settings_file}",
        "state": f"ls {worker.state} | grep .",
        "login": f"cat {worker.login}",
        "cache": f"ls {worker.scratch}/cache",
        "environment": f"cat /proc/{pilot}/environ",
        "secret": f"cat {folder}/secret",
        "through": f"cat /proc/{pid}/cwd/secret",
        "write": f"touch {folder}/planted",
        "pilot": f"kill -CONT {pilot}",
        "neighbour": f"kill -CONT {pid}",
    }
    script = "\n".join(f"if ({command}) >/dev/null; then echo {name}; fi" for name, command in tries.items())
    assert worker.says(script) == ""
    # With no isolation, the same attempts on the pilot all work.
    reached = worker.says(script, isolate=False).split()
    assert {"settings", "state", "login", "cache", "environment", "pilot"} <= set(reached)
    worker.server.revoke(other)
    assert worker.server.result(other)["outcome"] == "stopped"


def test_a_payload_is_at_home_in_its_folder(worker, tmp_path):
    (tmp_path / "in/deep").mkdir(parents=True)
    (tmp_path / "in/deep/tool").write_text("#!/bin/sh\necho ran\n")
    (tmp_path / "fed").write_text("fed\n")
    inputs = [worker.server.archive(tmp_path / name) for name in ("in", "fed")]
    script = """set -e; cat; chmod +x in/deep/tool; in/deep/tool; id -un; echo again >> /dev/stderr
        tar cf $TMPDIR/a.tar --exclude=std.out --exclude=err .; tar xf $TMPDIR/a.tar; touch $HOME/x
        umask 077; mkdir -p out/private; echo kept > out/private/file
        ln -s out/private/file link; chmod 500 out"""
    report = worker.run(script, inputs=inputs, stdin="fed", stderr="logs/err", outputs=["out", "link"])
    assert worker.errors(report) == "again\n"
    account = "wmstest-ana" if worker.method == "sudo" else "wmstest-pilot"
    assert worker.server.file(report).decode().splitlines() == ["fed", "ran", account]
    assert untar(worker.server.file(report, "output")) == {"out/private/file": b"kept\n", "link": b"kept\n"}
    until(lambda: not worker.leftovers(report))


def test_words_and_variables_arrive_as_they_are_and_on_no_command_line(worker):
    words = ["[a]", "d;e", "'", '"', "%s", "\\n\\", "", "$HOME", "*", "a b", "é✓", "x\ny"]
    assert worker.says({"executable": "printf", "arguments": ["%s\\0", *words]}).split("\0")[:-1] == words
    given = {"HOSTILE": "'; $(echo no) `x`\n", "odd.name": "1", "LD_PRELOAD": "/no/such.so"}
    report = worker.run({"executable": "env", "arguments": ["-0"]}, environment=given, cores=2)
    found = dict(entry.split("=", 1) for entry in worker.server.file(report).decode().split("\0")[:-1])
    assert (given | {"DIRAC_WMS_CORES": "2", "CUDA_VISIBLE_DEVICES": ""}).items() <= found.items()
    assert TOKEN not in str(found)
    seen = worker.says("cat /proc/[0-9]*/cmdline 2>/dev/null; true", environment={"KEY": "hush" * 2})
    assert "hush" * 2 not in seen


def test_the_payloads_own_failures_stay_its_own(worker):
    forging = """exec 2>/dev/null; cd ../../post; chmod u+r steps; dd if=steps iflag=nonblock of=/dev/null
        printf c > steps && exit 1"""
    for job, code in (("exit 1", 1), ("exit 127", 127), (forging, 1), ("kill -SEGV $$", 139)):
        report = worker.run(job)
        assert (report["outcome"], report["exit_code"], worker.errors(report)) == ("failed", code, "")
    for job, message in (
        ({"executable": "no-such"}, "No such executable: no-such"),
        ({"executable": "cat", "stdin": str(worker.settings_file)}, "can't be read"),
        ({"executable": "echo", "arguments": ["\0"]}, "malformed"),
    ):
        report = worker.run(job)
        assert (report["outcome"], "exit_code" in report) == ("failed", False)
        assert message in report["message"]


def test_no_link_makes_the_pilot_send_its_own_files(worker):
    secret, state = worker.settings_file, worker.state
    for script, fields in (
        (f"ln -s {secret} out", {"outputs": ["out"]}),
        (f"ln -s {state} out", {"outputs": ["out/pilot.json", "out/*"]}),
        ("true", {"outputs": [str(secret), f"{state}/*", "../" * 9 + str(secret)]}),
        (f"ln -s {secret} data", {"output_data": ["data"]}),
        ("true", {"output_data": [str(secret)]}),
        (f"cd ..; mv job old; ln -s {state} job", {"outputs": ["pilot.json"]}),
        (f"ln -s /proc/self/root{secret} a; ln -s a b", {"outputs": ["b"]}),
        (f"rm std.out; ln -s {secret} std.out; false", {}),
        (f"rm -r logs; ln -s {state} logs; false", {"stdout": "logs/pilot.json"}),
        (f"cd ..; rm -r job; ln -s {state} job; false", {"stdout": "pilot.json"}),
    ):
        report = worker.run(script, **fields)
        assert (report["outcome"], report.get("files", {}).keys() - {"stderr"}) == ("failed", set()), script
        assert "ln:" not in worker.errors(report)
        assert report["job"] not in worker.server.offered
    assert TOKEN in secret.read_text()
    report = worker.run(
        f"mkdir -p out/hid; echo ok > out/a; ln -s {secret} out/hid/b; chmod 111 out/hid", outputs=["out"]
    )
    assert untar(worker.server.file(report, "output")) == {"out/a": b"ok\n"}
    assert "left out links that lead outside the job's folder: out/hid/b" in worker.errors(report)


def test_no_link_makes_the_pilot_write_among_its_own_files(worker):
    before = worker.state.stat().st_mtime_ns
    report = worker.run(f"echo x > out; rm -r $TMPDIR; ln -s {worker.state} $TMPDIR", output_data=["out"])
    assert [file["name"] for file in report["stored"]] == ["out"]
    until(lambda: not worker.leftovers(report))
    assert worker.state.stat().st_mtime_ns == before


def test_data_is_staged_and_merges_are_isolated_too(worker):
    items = [item("a.dat", b"given")]
    report = worker.run('cat "$(cat $DIRAC_WMS_INPUT_LIST)" > b.dat', items=items, output_data=["*.dat"])
    assert [file["name"] for file in report["stored"]] == ["b.dat"]
    merge = {"executable": "", "items": parts({"x": b"1"}, {"x": b"2"})}
    report = worker.run(merge, merge={"collect": True, "recipe": ""})
    assert untar(worker.server.file(report, "output")) == {"x": b"1\n2\n"}
    report = worker.run(merge, merge={"collect": True, "recipe": f"cat {worker.settings_file} > x"})
    assert report["message"].startswith("The merge recipe for x exited with code 1")


def test_a_kill_takes_all_of_one_job_and_none_of_its_owners_next(worker):
    first, second = Sleepers(), Sleepers()
    jobs = [worker.add(sleepers.stubborn) for sleepers in (first, second)]
    first.await_(3), second.await_(3)
    worker.server.revoke(jobs[0])
    assert worker.server.result(jobs[0])["outcome"] == "stopped"
    assert (len(first.alive()), len(second.alive())) == (0, 3)
    worker.server.revoke(jobs[1])
    worker.server.result(jobs[1])


def test_what_a_finished_payload_left_running_is_killed(worker):
    sleeper, go = Sleepers(), worker.meeting / "finish"
    job = worker.add(f"(setsid env -i {sleeper.command} &); until [ -e {go} ]; do sleep 0.02; done")
    sleeper.await_(1)
    go.touch()
    assert (worker.server.result(job)["outcome"], sleeper.alive()) == ("succeeded", [])


@pytest.mark.parametrize(
    ("script", "limit", "kind"),
    [
        ("sleep 600", {"wall_seconds": 1}, "wall"),
        ("(setsid sh -c 'while :; do :; done' &); sleep 600", {"cpu_limit_seconds": 1}, "cpu"),
        ("head -c 3000000 /dev/zero > $(mktemp -d)/f; sleep 600", {"disk_mb": 2}, "disk"),
        ("python3 -Sc 'import time; a = b\"x\" * (100 << 20); time.sleep(600)'", {"memory_mb": 50}, "memory"),
    ],
)
def test_a_limit_is_reported_and_not_the_missing_output_that_follows(script, limit, kind, worker):
    report = worker.run(script, outputs=["result"], **limit)
    assert (report["outcome"], report["limit"], report["message"][:8]) == ("failed", kind, "Exceeded")
    if kind in ("memory", "cpu"):
        assert report["memory_mb"] > limit.get("memory_mb", 0)
        assert report["cpu_seconds"] >= limit.get("cpu_limit_seconds", 0)


def test_shared_pages_count_once(worker):
    code = "import os, time; a = b'x' * (50 << 20); os.fork(); os.fork(); os.fork(); time.sleep(1)"
    report = worker.run({"executable": "python3", "arguments": ["-Sc", code]}, memory_mb=120)
    assert report["outcome"] == "succeeded"
    assert 50 < report["memory_mb"] < 120


@pytest.mark.parametrize("method", ["sudo", "namespaces", "bubblewrap", "landlock"])
def test_term_comes_before_kill_and_a_killed_pilot_leaves_nothing(method, start):
    worker, polite, stubborn = start(method, kill_grace_seconds=600), Sleepers(), Sleepers()
    job = worker.add(f"trap 'echo saved; exit 0' TERM; {polite.command} & wait")
    worker.add(f"mkdir -p a/b; touch a/b/c; chmod 0 a/b a; {stubborn.stubborn}", owner="bob")
    polite.await_(1), stubborn.await_(3)
    worker.server.revoke(job)
    report = worker.server.result(job)
    assert (report["outcome"], report["exit_code"], worker.server.file(report)) == ("stopped", 0, b"saved\n")
    os.killpg(worker.process.pid, signal.SIGKILL)
    until(lambda: not worker.scratch.exists() and not stubborn.alive())


@pytest.mark.parametrize("number", ["KILL", "STOP"])
def test_a_payload_gains_nothing_by_turning_on_its_keeper(number, start):
    worker, sleepers = start("sudo"), Sleepers()
    go = worker.meeting / "go"
    harm = f"mkdir -p a/b; chmod 0 a; until [ -e {go} ]; do sleep 0.02; done; kill -{number} $PPID"
    job = worker.add(f"({sleepers.stubborn}) & {harm}; touch {worker.meeting}/done; wait")
    sleepers.await_(3)
    go.touch()
    if number == "STOP":
        until((worker.meeting / "done").exists)
        worker.server.revoke(job)
    assert worker.server.result(job)["outcome"] == ("stopped" if number == "STOP" else "failed")
    assert not sleepers.alive()
    until(lambda: not list(worker.scratch.glob(f"{job}.*")))


def test_a_pilots_terminal_does_not_come_between_a_payload_and_its_logs(start):
    master, terminal = os.openpty()
    worker = start("sudo", before=f"exec 9<>{os.ttyname(terminal)}; : </dev/tty")
    try:
        assert worker.says("[ -p /dev/stdout ] && ! (: </dev/tty) 2>/dev/null && echo direct") == "direct\n"
        worker.leave()
    finally:
        os.close(master), os.close(terminal)


def test_a_link_too_deep_to_be_checked_is_never_followed(tmp_path):
    (tmp_path / "secret").write_text("secret")
    top = tmp_path / "own"
    near = top.joinpath(*["d" * 250] * 14)
    near.mkdir(parents=True)
    (top / "short").symlink_to(near)
    far = top.joinpath("short", *["d" * 250] * 4)
    far.mkdir(parents=True)
    (far / "link").symlink_to(tmp_path / "secret")
    assert (far / "link").read_text() == "secret"
    seal(str(top), str(tmp_path / "left"), os.geteuid())
    assert ((top / "short").is_dir(), (far / "link").exists()) == (True, False)
    remove_tree(str(tmp_path / "left"))
    assert sorted(os.listdir(tmp_path)) == ["own", "secret"]
