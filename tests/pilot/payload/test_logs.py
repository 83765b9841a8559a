"""A job's logs hold what its commands would have printed to a terminal."""

import os
import resource
import subprocess

import pytest

from dirac_wms.pilot.host.scratch import Scratch
from dirac_wms.pilot.payload import log_reading
from dirac_wms.pilot.payload.workspace import Workspace
from dirac_wms.wire.early_reads import READ_TOO_EARLY
from tests.pilot.scripted import shell, until

REOPENING = """echo 1 >&2; echo 2 >/dev/stderr; echo 3 | tee /dev/stderr; echo 4 >/dev/stdout
    echo 5 >/proc/self/fd/1; echo 6 >/dev/fd/2; echo 7; echo 8 >&2"""
REOPENED = (b"3\n4\n5\n7\n", b"1\n2\n3\n6\n8\n")


def logs(server, report):
    assert report["outcome"] == "succeeded", report
    return tuple(
        server.file(report, k) if k in report.get("files", {}) else b"" for k in ("stdout", "stderr")
    )


def bash(script, **fields):
    return {**shell(script, **fields), "executable": "/bin/bash"}


@pytest.fixture
def workspace(tmp_path):
    workspace = Workspace(Scratch(str(tmp_path)), {"job": 1, "attempt": 1, "executable": "x"})
    workspace.create()
    yield workspace
    workspace.vacate()


def test_opening_a_stream_again_loses_nothing(server, pilot):
    local = subprocess.run(REOPENING, shell=True, capture_output=True)
    assert logs(server, server.run(shell(REOPENING))) == (local.stdout, local.stderr) == REOPENED
    joined = server.run(shell(REOPENING, stdout="all", stderr="all"))
    assert server.file(joined).split() == b"1 2 3 3 4 5 6 7 8".split()


def test_nothing_is_lost_at_an_exit_or_a_kill(server, start, tmp_path):
    start(kill_grace_seconds=600)
    expected = subprocess.check_output(["seq", "300000"])
    assert server.file(server.run(shell("seq 300000; kill -9 $$"))) == expected
    job = server.add(shell(f"trap 'echo bye; exit' TERM; seq 300000; sleep 600 & : >{tmp_path}/up; wait"))
    until((tmp_path / "up").exists)
    server.revoke(job)
    assert server.file(server.result(job)) == expected + b"bye\n"


def test_a_script_finds_in_its_log_what_it_has_just_printed(server, pilot, tmp_path):
    script = "for n in $(seq 200); do echo $n; [ $(wc -l <std.out) = $n ] || exit; done"
    (tmp_path / "s.sh").write_text(f"{script}; echo 1 >&2; echo 2 >/dev/stderr")
    (tmp_path / "outer").write_text("sh -e s.sh")
    inputs = [server.archive(tmp_path / name) for name in ("s.sh", "outer")]
    by_shell = {"executable": "/bin/sh", "shell_arguments": "-e s.sh"}
    for job in ({"executable": "s.sh"}, by_shell, {"executable": "outer"}):
        stdout, stderr = logs(server, server.run(job, inputs=inputs))
        assert (len(stdout.split()), stderr) == (200, b"1\n2\n")


def test_a_comment_or_a_script_that_reopens_a_stream_keeps_the_pipe(server, pilot, tmp_path):
    (tmp_path / "inner.sh").write_text("echo 2 >/dev/stdout")
    (tmp_path / "comment.sh").write_text("# It goes to std.out\nd=/dev; echo 1; echo 2 >$d/stdout")
    for name, script in (("inner.sh", "echo 1; sh inner*; ls std.out >&2"), ("comment.sh", "sh comment.sh")):
        report = server.run(shell(script, inputs=[server.archive(tmp_path / name)]))
        assert server.file(report) == b"1\n2\n"


def test_a_job_fails_if_a_program_overwrites_the_log_that_its_script_reads(server, pilot, tmp_path):
    (tool := tmp_path / "tool").write_text("echo second >/dev/stdout")
    report = server.run(shell(f"echo first; sh {tool}; grep -q second std.out"))
    assert report["outcome"] == "failed"
    assert report["message"].startswith("A program opened /dev/stdout, which overwrites std.out")
    advised = server.run(shell(f"echo first; sh {tool} 2>&1 | cat; grep -q second std.out"))
    assert logs(server, advised) == (b"first\nsecond\n", b"")
    by_name = server.run(shell("echo gone; : >std.out; echo 1; echo 2 >>std.out; echo 3"))
    assert logs(server, by_name) == (b"1\n2\n3\n", b"")


def test_a_file_that_takes_a_logs_name_is_that_log(server, pilot):
    assert server.file(server.run(shell("echo old; mv std.out x; tr o b <x >std.out"))) == b"bld\n"
    # The name is hidden from the pilot, as it is in a program that a script calls.
    script = "n=std; echo old; until [ -s $n.out ]; do :; done; sed -i s/old/new/ $n.out; echo later"
    assert server.file(server.run(shell(script))) == b"new\nlater\n"


@pytest.mark.parametrize("name", ["std.out", "logs/out"])
def test_an_input_with_a_logs_name_keeps_its_content(name, server, pilot, tmp_path):
    (path := tmp_path / "in" / name).parent.mkdir(parents=True)
    path.write_text("from before\n")
    inputs = [server.archive(tmp_path / "in" / name.partition("/")[0])]
    report = server.run(shell(f"echo mine; cat {name}", inputs=inputs, stdout=name, outputs=[name]))
    assert (list(report["files"]), server.file(report)) == (["stdout"], b"mine\nfrom before\n")
    report = server.run({"executable": "/bin/cat", "inputs": inputs, "stdin": name, "stdout": name})
    assert server.file(report) == b"from before\n"
    until(lambda: not list(pilot.scratch.glob("[0-9]*.post")))


def test_an_input_that_is_a_folder_or_a_file_on_a_logs_path_stays_too(server, pilot, tmp_path):
    (tmp_path / "std.err").mkdir()
    (tmp_path / "logs").write_text("a file\n")
    inputs = [server.archive(tmp_path / name) for name in ("std.err", "logs")]
    report = server.run(shell("cat logs; ls -d std.err/ >&2", inputs=inputs, stdout="logs/out"))
    assert logs(server, report) == (b"a file\n", b"std.err/\n")


def behind(tmp_path, script, **fields):
    """Runs it while nothing is moved from the pipe to the file. The pilot knows only `fields`."""
    workspace = Workspace(Scratch(str(tmp_path)), {"job": 1, "attempt": 1, "executable": "x", **fields})
    workspace.create()
    try:
        stdout = workspace.open_logs()[0]
        with workspace._logs["stdout"]._lock:
            subprocess.run(script, shell=True, cwd=workspace.folder, stdout=stdout, check=True)
        workspace.settle_logs()
        return workspace.log_fault()
    finally:
        workspace.vacate()


@pytest.mark.parametrize(
    "script",
    [
        "echo ERROR; ! grep ERROR std.out",
        "ls; echo ERROR >/dev/stdout; ! grep ERROR std.out",
        # tar opens no empty file.
        "echo 1 >>std.out; echo done; tar czf all.tgz *",
        "echo 1 >>std.out; echo done; tar czvf all.tgz *",
        "echo done; ! grep -r done .",
        "exec 3<std.out; echo ERROR; ! grep ERROR <&3",
        "ls; wc -l <std.out",
        "ls; cp std.out copy",
    ],
)
def test_an_attempt_that_reads_its_log_while_lines_are_on_their_way_is_void(tmp_path, script):
    verdict = behind(tmp_path, script)
    assert (verdict.outcome, verdict.message.partition(".")[0]) == ("failed", READ_TOO_EARLY["stdout"])


@pytest.mark.parametrize(
    "script",
    [
        "cat std.out; echo later; cat std.err",
        "echo 1; echo 2 >>std.out; ls -l std.out",
        "echo 1 >>std.out; mkdir a; : >a/b; tar czvf all.tgz *",
        "echo 1 >>std.out; : >a; tar czvf ../all.tgz .",
    ],
)
def test_a_job_that_misses_no_line_succeeds(tmp_path, script):
    assert behind(tmp_path, script) is None


def test_a_log_that_was_read_too_early_before_is_written_directly(tmp_path):
    script = "echo done; tar czf all.tgz *; tar xOf all.tgz std.out | grep -q done"
    assert behind(tmp_path, script, direct_logs=["stdout"]) is None


def test_a_direct_log_that_is_overwritten_fails_the_job_that_did_not_name_it_too(tmp_path):
    verdict = behind(tmp_path, "echo 1; echo 2 >/dev/stdout", direct_logs=["stdout"])
    assert verdict.message.startswith("A program opened /dev/stdout")


def test_late_lines_do_not_change_the_file_under_an_early_reader(workspace, monkeypatch):
    monkeypatch.setattr(log_reading, "_HOLD_SECONDS", 3600)
    stdout = workspace.open_logs()[0]
    with workspace._logs["stdout"]._lock:
        os.write(stdout, b"late\n")
        reader = os.open(workspace.path("std.out"), os.O_RDONLY)
    meanwhile = os.fstat(workspace.logs["stdout"]).st_size
    os.close(reader)
    assert (meanwhile, os.fstat(workspace.logs["stdout"]).st_size) == (0, 5)


def test_a_reader_either_finds_every_line_or_fails_the_job(server, pilot):
    script = "n=std; for i in $(seq 30); do echo $i >/dev/stdout; wc -l <$n.out >&2; done"
    report = server.run(shell(script))
    if report["outcome"] == "succeeded":
        assert server.file(report, "stderr") == server.file(report)
    else:
        assert report["message"].startswith(READ_TOO_EARLY["stdout"])


def test_a_step_after_the_barrier_may_print_and_read(workspace):
    script = f"echo 1; {workspace.await_logs()}; for n in $(seq 200); do echo $n; read -r _ <std.out; done"
    subprocess.run(script, shell=True, cwd=workspace.folder, stdout=workspace.open_logs()[0], check=True)
    workspace.settle_logs()
    assert workspace.log_fault() is None


def test_a_barrier_waits_for_the_files(workspace):
    line = workspace.await_logs()
    script = f"for n in $(seq 100); do echo $n; {line}; [ $(wc -l <std.out) = $n ] || exit; done"
    subprocess.run(script, shell=True, cwd=workspace.folder, stdout=workspace.open_logs()[0], check=True)
    assert workspace.settle_logs()["stdout"] == len(subprocess.check_output(["seq", "100"]))
    subprocess.run(line, shell=True, check=True)


def test_a_log_that_cannot_be_written_waits_and_says_so(workspace):
    stdout, _ = workspace.open_logs()
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (4, before[1]))
    try:
        os.write(stdout, b"more than four\n")
        size, verdict = os.fstat(workspace.logs["stdout"]).st_size, workspace.log_fault()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert (size, verdict.message) == (4, "The log std.out can't be written: File too large")
    assert (os.pread(workspace.logs["stdout"], 100, 0), workspace.log_fault()) == (b"more than four\n", None)
