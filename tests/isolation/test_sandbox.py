"""What a payload in a sandbox can and can't do, under each method and as an account that isn't root."""

import contextlib
import json
import os
import shutil
import socket
import subprocess
import zipfile
from pathlib import Path

import pytest

from dirac_wms.pilot.common.confinement import SANDBOX_METHODS
from dirac_wms.pilot.host import procfs
from tests.isolation import tries
from tests.isolation.worker import Sleepers, Worker
from tests.pilot.scripted import ScriptedServer, until
from tests.support.accounts import installed

pytestmark = pytest.mark.server

# As on a kernel whose Landlock governs neither signals nor sockets, or that has none.
OLD_KERNEL = "features = list"
NO_LANDLOCK = "_CREATE_RULESET = 9999"
# The kernel allows no user namespace after chroot.
NO_NAMESPACES = 'mount --rbind / /srv; exec /usr/sbin/chroot /srv $drop "$@"'


def zipapp_with(accounts, line):
    """A pilot whose landlock module ends with that line."""
    path = accounts.new_folder() / "pilot.pyz"
    with zipfile.ZipFile(accounts.folder / "pilot.pyz") as source, zipfile.ZipFile(path, "w") as copy:
        for name in source.namelist():
            copy.writestr(name, source.read(name) + (line.encode() if name.endswith("/landlock.py") else b""))
    return path


def make(accounts, path, mode):
    """A file of the pilot's account, or a folder if it can be entered."""
    path.mkdir() if mode & 0o100 else path.write_text("text")
    path.chmod(mode)
    shutil.chown(path, accounts.pilot, accounts.pilot)
    return path


def fill(folder, count):
    """With public files of root's."""
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "0").write_text("text")
    for number in range(1, count):
        os.link(folder / "0", folder / str(number))
    return folder


def worked(worker, deeds, **more):
    arguments = ["-ISc", Path(tries.__file__).read_text(), json.dumps(deeds, default=str)]
    return set(
        worker.says({"executable": installed("python3.9"), "arguments": arguments}, **more).split("\n")[:-1]
    )


def assert_only_unconfined(worker, deeds):
    assert worked(worker, deeds) == set()
    assert worked(worker, deeds, isolate=False) == set(deeds)


@pytest.fixture(scope="module", params=[*SANDBOX_METHODS, "landlock-old", "namespaces-old"])
def node(request, accounts):
    """A pilot with no paths in its settings. It has `tree` at /srv, which stands for a site's own folders."""
    method, _, is_old = request.param.partition("-")
    tree = accounts.new_folder(owner="root")
    for name, mode in {
        "data": 0o755,
        "data/public": 0o644,
        "data/proxy": 0o644,
        "wms": 0o755,
        "wms/program": 0o644,
        "wms/token": 0o600,
        "wms/state": 0o700,
        "wms/state/operator.token": 0o644,
    }.items():
        make(accounts, tree / name, mode)
    os.mkfifo(tree / "data/fifo")
    (tree / "data/fifo").chmod(0o666)
    abstract = f"\0dirac-wms-test-{tree.name}"
    listen = "import socket, sys; s = socket.socket(1); s.bind(chr(0) + sys.argv[1]); s.listen(); input()"
    listener = subprocess.Popen(
        [installed("python3.9"), "-ISc", listen, abstract[1:]],
        stdin=subprocess.PIPE,
        **accounts.become_pilot(),
    )
    with ScriptedServer() as server, contextlib.ExitStack() as stack:
        stack.callback(listener.communicate, b"\n")
        stack.callback(os.close, os.open(tree / "data/fifo", os.O_RDWR))
        for name, kind in (("stream", socket.SOCK_STREAM), ("datagram", socket.SOCK_DGRAM)):
            bound = stack.enter_context(socket.socket(socket.AF_UNIX, kind))
            bound.bind(str(tree / "data" / name))
            shutil.chown(tree / "data" / name, accounts.pilot)
            if kind == socket.SOCK_STREAM:
                bound.listen()
        until(lambda: abstract[1:] in Path("/proc/net/unix").read_text())
        worker = Worker(
            accounts,
            server,
            method,
            {"bind": []},
            before=f"mount --bind {tree} /srv",
            environment={"X509_USER_PROXY": "/srv/data/proxy"},
            zipapp=zipapp_with(accounts, OLD_KERNEL) if is_old else None,
            cores=3,
        )
        worker.tree, worker.abstract, worker.is_old = tree, abstract, bool(is_old)
        stack.callback(worker.leave)
        assert worker.node().get("Isolation") == method, worker.node()
        yield worker


def test_private_files_are_out_of_reach(node, accounts):
    common = make(accounts, accounts.new_folder() / "in-tmp", 0o644)
    in_memory = make(accounts, Path(f"/dev/shm/dirac-wms-test-{node.tree.name}"), 0o644)
    paths = [node.log, node.login, node.settings_file, common, in_memory]
    paths += ["/srv/wms/token", "/srv/wms/state/operator.token", "/srv/data/proxy"]
    deeds = {str(path): ("read", path) for path in paths}
    deeds |= {f"see {path}": ("see", path) for path in ("/srv/wms/state", node.state)}
    try:
        assert_only_unconfined(node, deeds)
    finally:
        in_memory.unlink()


def test_nothing_outside_its_folders_can_be_changed(node):
    changes = (
        "write",
        "truncate",
        "chmod",
        "chmod_by_link",
        "fchmod",
        "chattr",
        "chown",
        "utime",
        "setxattr",
    )
    deeds = {deed: (deed, "/srv/wms/program") for deed in changes}
    deeds |= {
        "new": ("write", "/srv/data/new"),
        "home": ("chmod", node.home),
        "fifo": ("write", "/srv/data/fifo"),
    }
    deeds |= {"command": ("shell", 'chmod 755 "$(command -v dirac-wms-job)"')}
    assert_only_unconfined(node, deeds)


def test_no_process_outside_can_be_signalled_traced_or_slowed(node):
    sleeper = Sleepers()
    other = node.add(f"exec {sleeper.command}", owner="bob")
    (neighbour,) = sleeper.await_(1)
    deeds = {
        f"{deed} {pid}": (deed, pid)
        for deed in ("signal", "signal_by_handle", "signal_group", "trace", "limit", "renice", "pin")
        for pid in (neighbour, node.process.pid)
    }
    deeds["log"] = ("chmod", f"/proc/{neighbour}/fd/1")
    deeds["environment"] = ("read", f"/proc/{node.process.pid}/environ")
    assert_only_unconfined(node, deeds)
    node.server.revoke(other)
    node.server.result(other)


def test_the_accounts_sockets_keys_and_shared_memory_are_closed(node):
    add_key = {"x86_64": 248, "aarch64": 217}[os.uname().machine]
    code = f"""import ctypes; libc = ctypes.CDLL(None)
print(libc.syscall({add_key}, b"user", b"{node.tree.name}", b"x", 1, -4), libc.shmget(0, 4096, 0o600))"""
    python = {"executable": installed("python3.9")}
    serial, segment = map(int, node.says({**python, "arguments": ["-ISc", code]}, isolate=False).split())
    deeds = {
        "path": ("connect", "/srv/data/stream"),
        "datagram": ("send_from_pair", "/srv/data/datagram"),
        "abstract": ("connect", node.abstract),
        "key": ("key", serial),
        "segment": ("segment", segment),
    }
    try:
        assert_only_unconfined(node, deeds)
    finally:
        code = f"""import ctypes; libc = ctypes.CDLL(None)
libc.syscall({tries.KEYCTL}, 9, {serial}, -4); libc.shmctl({segment}, 0, 0)"""
        node.says({**python, "arguments": ["-ISc", code]}, isolate=False)


def test_ordinary_work_goes_on(node):
    pool = "import multiprocessing as m; assert m.Pool(2).map(abs, [-1]) == [1]"
    own_socket = "import socket as k; s = k.socket(1); s.bind('s'); s.listen(); k.socket(1).connect('s')"
    scripts = {
        "data": "cat /srv/data/public /srv/wms/program /etc/passwd; ls /srv/data /usr/bin",
        "modes": "touch -d @99 a; chmod 750 a; cp -p a b; [ $(stat -c %a.%Y b) = 750.99 ]",
        "archive": "mkdir d; ln -s ../a d/l; tar cf t d; rm -r d; tar xpf t; mv d $TMPDIR",
        "shared": f"touch {node.meeting}/made; chmod 600 {node.meeting}/made",
        "children": "sleep 60 & renice 19 $!; taskset -p $(taskset -p $$ | sed 's/.* //') $!; kill $!",
        "timeout": "timeout 0.01 sleep 60 || [ $? = 124 ]",
        "pool": f'{installed("python3.9")} -ISc "{pool}"',
        "descriptors": "[ $(ls /proc/self/fd | wc -l) = 4 ]",
    }
    if not node.is_old:
        scripts["socket"] = f'{installed("python3.9")} -ISc "{own_socket}"'
    assert worked(node, {name: ("shell", script) for name, script in scripts.items()}) == set(scripts)


def test_what_is_made_while_a_payload_runs_stays_private_and_new_data_is_seen(node, accounts):
    go, inside = node.meeting / "go", node.meeting / "inside"
    job = node.add(
        f"touch {inside}; until [ -e {go} ]; do sleep 0.02; done; cat /srv/wms/later/file /srv/wms/token"
    )
    until(inside.exists)
    make(accounts, make(accounts, node.tree / "wms/later", 0o700) / "file", 0o644)
    make(accounts, node.tree / "wms/renewed", 0o600).rename(node.tree / "wms/token")
    make(accounts, node.tree / "wms/fresh", 0o644)
    go.touch()
    report = node.server.result(job)
    assert (report["exit_code"], "stdout" in report["files"]) == (1, False)
    assert until(lambda: node.run("cat /srv/wms/fresh")["outcome"] == "succeeded")


def launchers(worker):
    """By the folder of its sandbox."""
    found = {}
    for pid in procfs.with_descendants([worker.process.pid]):
        if (words := procfs.arguments(pid)) and words[-1].endswith("/plan"):
            found[os.path.dirname(words[-1])] = pid
    return found


@pytest.mark.parametrize("method", SANDBOX_METHODS)
def test_a_launcher_serves_one_owner_until_it_dies_or_is_idle(method, start):
    worker, sleeper, stubborn = start(method, max_idle_seconds=4, cores=3), Sleepers(), Sleepers()
    other = worker.add(f"exec {sleeper.command}", owner="bob")
    sleeper.await_(1)
    (bobs,) = launchers(worker)
    litter = "touch file $TMPDIR/file /tmp/file /dev/shm/file 2>/dev/null; chmod 0 . $TMPDIR"
    worker.says(f"{litter}; true")
    for _ in range(3):
        assert worker.says("ls -A . $TMPDIR /tmp /dev/shm 2>/dev/null | grep file; true") == ""
    before = launchers(worker)
    job = worker.add(stubborn.stubborn)
    (pid, *_) = stubborn.await_(3)
    anas = next(root for root in before if procfs.marked_folder(pid).startswith(f"{root}/"))
    # What other tests change on the node may have brought this sandbox a new launcher.
    os.kill(launchers(worker)[anas], 9)
    assert (worker.server.result(job)["outcome"], stubborn.alive()) == ("failed", [])
    assert worker.says("echo again") == "again\n"
    until(
        lambda: list(launchers(worker)) == [bobs] and list(worker.scratch.glob("sandbox-*")) == [Path(bobs)]
    )
    assert (len(sleeper.alive()), worker.server.told(other)) == (1, [])


def test_a_payload_that_turns_on_its_launcher_harms_only_itself(start):
    worker, sleepers = start("landlock"), Sleepers()
    assert worker.says("kill -STOP $PPID; kill $PPID; echo on") == "on\n"
    assert (
        worked(worker, {"trace": ("shell", "cat /proc/$(cut -d' ' -f4 /proc/$PPID/stat)/environ")}) == set()
    )
    report = worker.run(f"(setsid env -i {sleepers.command} &); kill -KILL $PPID; {sleepers.command}")
    assert (report["outcome"], sleepers.alive()) == ("failed", [])
    assert worker.says("echo next") == "next\n"


def test_auto_takes_the_best_method_and_a_node_with_none_says_why(start, accounts, server):
    for more, method in (
        ({}, "namespaces"),
        ({"before": NO_NAMESPACES}, "landlock"),
        ({"before": NO_NAMESPACES, "zipapp": zipapp_with(accounts, NO_LANDLOCK)}, "none"),
    ):
        worker = start("auto", **more)
        assert worker.node()["Isolation"] == method
        assert worker.says("echo trusted", isolate=False) == "trusted\n"
        assert not list(worker.scratch.glob("sandbox-*"))
        assert worker.run("true")["outcome"] == ("unfit" if method == "none" else "succeeded")
        fault = worker.node().get("IsolationFault", "")
        worker.leave()
        server.calls.clear()
    assert "namespaces (unshare: Operation not permitted)" in fault
    assert "landlock (this kernel's Landlock: it is off or missing)" in fault


@pytest.mark.parametrize("method", ["namespaces", "landlock"])
def test_a_dead_file_system_and_a_huge_folder_are_covered_and_hold_nobody_up(method, start, accounts):
    tree = accounts.new_folder(owner="root")
    for name, mode in {"dead": 0o755, "gone": 0o755, "huge": 0o755, "named": 0o755, "public": 0o644}.items():
        make(accounts, tree / name, mode)
    for folder in (tree / "huge", tree / "named"):
        first = make(accounts, folder / "0", 0o644)
        for number in range(1, 5001):
            os.link(first, folder / str(number))
    # The first loses its descriptor, and nobody ever reads the second's.
    options = "fd=9,rootmode=40000,user_id=0,group_id=0,allow_other"
    dead = "; ".join(
        f"exec 9<>/dev/fuse; mount -i -t fuse -o {options} fuse /srv/{name}" for name in ("gone", "dead")
    )
    worker = start(method, isolation={"bind": ["/srv/named"]}, before=f"mount --bind {tree} /srv; {dead}")
    deeds = {name: ("read", f"/srv/{name}") for name in ("public", "huge/0", "named/0")}
    assert worked(worker, deeds) == {"public", "named/0"}
    assert "can't read /srv/dead, /srv/gone, /srv/huge" in worker.log.read_text() + "".join(
        worker.server.logs
    )


def test_a_payload_is_measured_where_proc_hides_its_launcher(start):
    worker = start("landlock", before="mount -t proc -o hidepid=2 proc /proc")
    assert worker.run("while :; do :; done", cpu_limit_seconds=0.2)["limit"] == "cpu"


@pytest.mark.parametrize("method", SANDBOX_METHODS)
def test_only_a_job_with_gpus_gets_their_devices_and_none_gets_the_terminal(method, start):
    master, terminal = os.openpty()
    os.chmod(name := os.ttyname(terminal), 0o666)
    devices = (
        "mount -t tmpfs dev /srv; cp -a /dev/null /dev/zero /dev/full /dev/*random /dev/tty /dev/std* /srv"
    )
    devices += "; cp -a /dev/zero /srv/nvidia0; mkdir /srv/pts /srv/shm; mount --rbind /dev/pts /srv/pts"
    try:
        worker = start(method, before=f"exec 9<>{name}; {devices}; mount --rbind /srv /dev", gpus=1)
        deeds = {"gpu": ("write", "/dev/nvidia0"), "terminal": ("write", "/dev/tty"), "pts": ("write", name)}
        assert_only_unconfined(worker, deeds)
        # As CUDA does when it starts.
        deeds["name"] = ("shell", "echo cuda >/proc/self/task/$$/comm; grep cuda /proc/$$/comm")
        assert worked(worker, deeds, gpus=1) == {"gpu", "name"}
        worker.leave()
    finally:
        os.close(master), os.close(terminal)


def test_a_pilot_confines_after_its_zipapp_has_been_replaced(start, accounts):
    worker = start("namespaces", zipapp=(zipapp := zipapp_with(accounts, "")))
    worker.node()
    zipapp.unlink()
    zipapp.write_text("another release")
    large = {"LARGE": "x" * 100_000}
    assert worker.says("echo ${#LARGE}", environment=large) == "100000\n"


def test_a_state_folder_beside_the_sites_files_is_found_beyond_the_surveys_reach(start, accounts):
    tree = accounts.new_folder(owner="root")
    (tree / "0").touch()
    for number in range(1, 5001):
        os.link(tree / "0", tree / str(number))
    for name, mode in {
        "wms": 0o755,
        "wms/agent": 0o700,
        "wms/state": 0o700,
        "wms/state/token": 0o644,
    }.items():
        make(accounts, tree / name, mode)
    worker = start("namespaces", isolation={"hide": ["/srv/wms/agent"]}, before=f"mount --bind {tree} /srv")
    assert_only_unconfined(worker, {"token": ("read", "/srv/wms/state/token")})
    assert worked(worker, {"data": ("read", "/srv/0")}) == {"data"}
