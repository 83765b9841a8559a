"""Suspending, control groups, floods and full disks."""

import os
import signal
from pathlib import Path

import pytest

from dirac_wms.pilot.host import procfs
from dirac_wms.pilot.host.cgroups import Cgroup, Cgroups
from tests.isolation.worker import Sleepers
from tests.pilot.scripted import until

pytestmark = pytest.mark.server
METHODS = ["none", "sudo", "namespaces", "bubblewrap", "landlock"]


def suspend(server, job, suspended):
    orders = {"job": job, "attempt": 1, "suspended": suspended, "windows": []}

    def intercept(request):
        request.answer = lambda reply: type(request).answer(request, {**reply, "live": {"orders": [orders]}})
        return False

    server.intercept = intercept


def all_stopped(pids):
    return all(process.stopped for process in map(procfs.status, pids) if process and process.alive)


@pytest.mark.parametrize("method", METHODS)
def test_a_forking_payload_is_suspended_whole_and_can_be_killed_so(method, start, server):
    server.lease_seconds = 0.3
    worker, sleepers = start(method), Sleepers()
    job = worker.add(f"while :; do (setsid {sleepers.command} &); sleep 0.02; done")
    until(sleepers.alive)
    suspend(server, job, True)
    until(lambda: all_stopped(sleepers.alive()))
    calls = len(server.calls)
    until(lambda: len(server.calls) > calls + 1)
    frozen = sleepers.alive()
    until(lambda: len(server.calls) > calls + 3)
    assert sleepers.alive() == frozen
    suspend(server, job, False)
    until(lambda: len(sleepers.alive()) > len(frozen) and not any(all_stopped([pid]) for pid in frozen))
    suspend(server, job, True)
    until(lambda: all_stopped(sleepers.alive()))
    server.revoke(job)
    assert (server.result(job)["outcome"], sleepers.alive()) == ("stopped", [])


def test_a_suspended_payload_spends_no_wall_time(start, server):
    suspend(server, 1, True)
    worker = start()
    job = worker.add("sleep 600", wall_seconds=1)
    until(lambda: server.told(job, "started"))
    # This one has the same limit and starts later.
    assert worker.run("sleep 600", wall_seconds=1)["limit"] == "wall"
    assert not server.told(job)
    suspend(server, job, False)
    assert server.result(job)["limit"] == "wall"


@pytest.fixture
def delegated(accounts, tmp_path):
    """A version 1 group below the tests' own, given to the pilot's account as a batch system might."""
    group = Cgroups(str(tmp_path)).make("test", 1 << 32)
    if group is None or not Path(group.path, "tasks").exists():
        pytest.skip("this machine lets nobody make a version 1 memory cgroup")
    for path in (group.path, group.entrance):
        os.chown(path, accounts.become_pilot()["user"], -1)
    yield Path(group.path)
    for inner in Path(group.path).glob("*/"):
        Cgroup(str(inner)).remove()
    group.remove()


@pytest.mark.parametrize("method", METHODS)
def test_a_cgroup_caps_memory_and_goes_with_its_pilot(method, delegated, start):
    worker, sleeper = start(method, before=f"echo $$ > {delegated}/cgroup.procs"), Sleepers()
    wait = "until grep -q -e '-1\\.1$' /proc/self/cgroup; do sleep 0.05; done"
    # With the pilot stopped, only the kernel can end this. The shell then claims success.
    greedy = f"touch {worker.meeting}/in; until [ -e {worker.meeting}/go ]; do sleep 0.02; done"
    greedy += f"; python3 -Sc 'b\"x\" * (2 << 30)'; echo $? > {worker.meeting}/code; true"
    job = worker.add(f"{wait}; {greedy}", memory_mb=40)
    until((worker.meeting / "in").exists)
    worker.process.send_signal(signal.SIGSTOP)
    try:
        (worker.meeting / "go").touch()
        assert until(lambda: procfs.read(str(worker.meeting / "code"))) == b"137\n"
    finally:
        worker.process.send_signal(signal.SIGCONT)
    report = worker.server.result(job)
    assert (report["outcome"], report["limit"]) == ("failed", "memory")
    assert 100 < report["memory_mb"] < 200
    until(lambda: not list(delegated.glob("*/")))
    worker.add(sleeper.command, memory_mb=40)
    until(lambda: list(delegated.glob("*/")))
    worker.process.kill()
    until(lambda: not list(delegated.glob("*/")) and not sleeper.alive())


def test_version_2_groups_are_made_only_where_the_pilot_has_been_given_one(tmp_path):
    """On files laid out as the kernel's are, since a machine has memory in only one version."""
    own = tmp_path / "fs/a.service"
    own.mkdir(parents=True)
    (tmp_path / "cgroup").write_text("0::/slice/a.service\n")
    (tmp_path / "mountinfo").write_text(f"30 24 0:26 /slice {tmp_path}/fs rw shared:4 - cgroup2 cgroup2 rw\n")

    def make(controllers, pids):
        (own / "cgroup.controllers").write_text(controllers)
        (own / "cgroup.procs").write_text("".join(f"{pid}\n" for pid in pids))
        return Cgroups(str(tmp_path), proc=str(tmp_path)).make("7.1", 1000)

    assert make("cpu memory", [os.getpid()]) is None
    os.setxattr(own, "user.delegate", b"1")
    assert make("cpu pids", [os.getpid()]) is None
    assert make("cpu memory", [os.getpid(), 1 << 23]) is None
    group = make("cpu memory", [os.getpid()])
    assert (own / "dirac-wms.pilots/cgroup.procs").read_text() == f"{os.getpid()}\n"
    assert (own / "cgroup.subtree_control").read_text() == "+memory\n"
    folder = Path(group.path)
    assert (folder.parent, (folder / "memory.max").read_text()) == (own, "1000\n")
    (folder / "memory.stat").write_text("anon 300\nfile 650\nshmem 50\n")
    assert group.used_bytes() == 350
    for events, burst in (("oom 0\noom_kill 1\n", 0), ("oom 1\noom_kill 1\n", 1000)):
        (folder / "memory.events").write_text(events)
        assert group.burst_bytes() == burst


def test_htcondors_slice_is_used_where_its_scope_is_not_the_jobs(tmp_path):
    own = tmp_path / "fs/slot1.slice/slot1.scope"
    own.mkdir(parents=True)
    os.chown(own, 1, -1)
    (tmp_path / "cgroup").write_text("0::/slot1.slice/slot1.scope\n")
    (tmp_path / "mountinfo").write_text(f"30 24 0:26 / {tmp_path}/fs rw shared:4 - cgroup2 cgroup2 rw\n")
    (own.parent / "cgroup.subtree_control").write_text("cpu memory\n")

    def make():
        return Cgroups(str(tmp_path), proc=str(tmp_path)).make("7.1", 1000)

    assert Path(make().path).parent == own.parent
    (own / "memory.max").write_text("5000\n")
    assert make() is None
    (own / "memory.max").write_text("max\n")
    (own.parent / "slot2.scope").mkdir()
    assert make() is None


def test_a_real_limit_above_the_pilots_group_is_all_that_it_offers(delegated, start, server):
    (delegated / "memory.limit_in_bytes").write_text("2G")
    (delegated / "step").mkdir()
    start(before=f"echo $$ > {delegated}/step/cgroup.procs", in_batch=True, memory_mb=3000).node()
    assert server.calls[0]["node"]["total"]["memory_mb"] == 2048


# Each uses 30 ms, outlives its parent, and is gone before the pilot's next sample.
BRIEF = "python3 -ISc 'import time\nwhile time.process_time() < 0.03: pass'"


@pytest.mark.parametrize(
    ("method", "in_cgroup"),
    [("none", False), ("none", True), ("namespaces", False)],
)
def test_the_cpu_time_of_brief_orphans_counts(method, in_cgroup, start, request):
    before = f"echo $$ > {request.getfixturevalue('delegated')}/cgroup.procs" if in_cgroup else ""
    worker = start(method, before=before)
    worker.add("sleep 600")
    script = (
        f"for n in 1 2 3 4; do ({BRIEF} &) | cat; (setsid env -i /usr/bin/{BRIEF} &) | cat; done; sleep 0.1"
    )
    assert worker.run(script, memory_mb=500)["cpu_seconds"] >= 8 * 0.03
    report = worker.run(
        f"for n in $(seq 200); do ({BRIEF} &) | cat; done", memory_mb=500, cpu_limit_seconds=1
    )
    assert (report["outcome"], report["limit"], report["cpu_seconds"] > 1) == ("failed", "cpu", True)
    worker.leave()  # before its group is removed


def test_a_flood_is_stopped_and_the_logs_ends_come_back(start, server):
    server.max_sandbox_bytes = 100_000
    report = start().run(
        "echo first; while head -c 4000000 /dev/zero; do sleep 0.02; done", outputs=["never"]
    )
    assert report["outcome"] == "failed"
    assert report["message"].startswith("Flooded the log std.out, far beyond the limit")
    assert server.file(report).startswith(b"first\n") and b"cut the middle" in server.file(report)


@pytest.mark.parametrize("method", ["none", "sudo"])
def test_a_full_disk_is_the_stated_cause_and_the_pilot_goes_on(method, start):
    worker = start(method, before="mount -t tmpfs -o size=8m,mode=1777 small $scratch")
    for script in ("cat /dev/zero > big", "cat /dev/zero > big; sleep 600"):
        report = worker.run(script, outputs=["never"])
        assert (report["outcome"], report["message"]) == ("lost", "The worker's scratch disk is full")
        until(lambda: not list(Path(f"/proc/{worker.process.pid}/root{worker.scratch}").glob("[0-9]*")))
    assert worker.says("echo fine") == "fine\n"
