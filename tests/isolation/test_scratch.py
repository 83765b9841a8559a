"""Scratch folders as sites have them: noexec, read-only, full, or with a long path. The mounts are real."""

import os
import subprocess
import sys

import pytest

from dirac_wms.pilot.host import short_path
from tests.pilot.scripted import until

pytestmark = pytest.mark.server
MOUNT = "mount -t tmpfs -o size=8m,mode=1777{} small $scratch"


def advertised_fault(server):
    return [call for call in server.calls if "node" in call][-1]["node"]["attributes"].get("PilotFault", "")


@pytest.mark.parametrize(
    ("before", "words"),
    [
        (MOUNT.format(",noexec"), "mounted noexec"),
        (MOUNT.format(",ro"), "read-only"),
        (MOUNT.format("") + "; head -c 8M /dev/zero >$scratch/other", "is full"),
        (MOUNT.format(",nr_inodes=1"), "is full"),
        ("chown root $scratch; chmod 755 $scratch", "Permission denied"),
    ],
)
def test_a_pilot_takes_no_job_where_none_could_work_and_says_why(start, server, before, words):
    worker = start("namespaces", before=before)
    worker.add("true")
    fault = worker.node()["PilotFault"]
    assert words in fault and str(worker.scratch.parent) in fault
    worker.leave()
    assert server.waiting and not any("free" in call for call in server.calls)


@pytest.mark.parametrize(
    ("method", "harm", "cure", "words"),
    [
        ("none", "mount -o remount,noexec $0", "mount -o remount,exec $0", "mounted noexec"),
        ("namespaces", "cat /dev/zero >$0/other || true", "rm $0/other", "is full"),
    ],
)
def test_a_fault_that_comes_later_is_the_nodes_and_may_pass(
    start, server, tmp_path, method, harm, cure, words
):
    def on_the_node(command):
        enter = ["nsenter", "--mount", f"--target={worker.process.pid}"]
        subprocess.run([*enter, "sh", "-c", command, worker.scratch.parent], check=True)

    (tmp_path / "run.sh").write_text("#!/bin/sh\necho fine >out && cat out\n")
    job = {"executable": "run.sh", "shipped": True, "inputs": [server.archive(tmp_path / "run.sh")]}
    worker = start(method, before=MOUNT.format(""))
    worker.node()
    on_the_node(harm)
    number = worker.add(job)
    # The pilot's own look may come before the job does.
    until(lambda: words in advertised_fault(server))
    assert [each["outcome"] for each in server.told(number)] in ([], ["unfit"], ["returned"])
    later = worker.add(job)
    assert "free" not in server.calls[-1]
    on_the_node(cure)
    assert (server.result(later)["outcome"], advertised_fault(server)) == ("succeeded", "")
    assert server.result(number)["outcome"] in ("unfit", "returned", "succeeded")


def test_a_local_run_is_refused_on_a_noexec_scratch(tmp_path):
    (tmp_path / "scratch").mkdir()
    (tmp_path / "job.jdl").write_text('Executable = "/bin/true";')
    line = f'scratch=$TMPDIR; {MOUNT.format(",noexec")}; exec "$0" -m dirac_wms run job.jdl'
    done = subprocess.run(
        ["unshare", "--mount", "sh", "-ec", line, sys.executable],
        cwd=tmp_path,
        env={**os.environ, "HOME": str(tmp_path), "TMPDIR": str(tmp_path / "scratch")},
        capture_output=True,
        text=True,
        timeout=120,
    )
    assert done.returncode and "is mounted noexec" in done.stderr


@pytest.mark.parametrize("method", ["none", "sudo", "namespaces", "bubblewrap", "landlock"])
def test_sockets_that_work_in_the_sites_tmpdir_work_in_a_jobs(start, accounts, method):
    site = accounts.new_folder(mode=0o777)
    site /= "x" * max(1, 70 - len(str(site)))
    site.mkdir()
    site.chmod(0o777)
    program = "python3 -Ic 'import multiprocessing as m; print(m.Manager().list([7]))'"
    assert subprocess.check_output(program, shell=True, env={"TMPDIR": str(site)}, text=True) == "[7]\n"
    worker = start(method, scratch="dirac-wms-pilot-1234", environment={"TMPDIR": str(site)})
    assert worker.says(program) == "[7]\n"
    link = short_path.of(f"{site}/dirac-wms-pilot-1234")
    assert os.path.isdir(link)
    worker.process.kill()
    until(lambda: not os.path.exists(os.path.dirname(link)) and not os.listdir(site))
