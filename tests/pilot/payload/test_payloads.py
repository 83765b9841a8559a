"""What a payload is given, and what is said of it."""

import os

import pytest

from dirac_wms.pilot.host.scratch import Scratch
from dirac_wms.pilot.payload import command
from dirac_wms.pilot.payload.workspace import Workspace
from tests.pilot.scripted import PATIENT, TOKEN, ScriptedServer, python39, shell, until, written_pids
from tests.wire.servers import Certificate, Server, tunnel


def waiting_in(folder):
    return f"echo $$ >> {folder}/pids; until [ -e {folder}/go ]; do sleep 0.02; done"


def test_a_job_reports_its_exit_code_usage_and_logs(server, pilot):
    report = server.run(shell("echo out; echo err >&2"))
    assert (report["outcome"], report["exit_code"], report["key"]) == ("succeeded", 0, "key-1")
    assert (server.file(report), server.file(report, "stderr")) == (b"out\n", b"err\n")
    assert min(report["wall_seconds"], report["memory_mb"]) > 0
    assert "files" not in server.run({"executable": "true"})
    report = server.run(shell("echo why >&2; exit 3"))
    assert (report["outcome"], report["exit_code"], report["message"]) == ("failed", 3, "Exited with code 3")
    assert server.file(report, "stderr") == b"why\n"
    report = server.run(shell("kill -KILL $$"))
    assert (report["outcome"], report["exit_code"]) == ("failed", 137)
    assert "signal 9" in report["message"]
    until(lambda: not list(pilot.scratch.glob("[0-9]*")))


def test_the_node_is_described_once(server, start):
    start(cores=3, memory_mb=500, disk_mb=600, gpus=0, platform="EL9")
    server.run({"executable": "true"})
    node = server.calls[0]["node"]
    assert (
        node["total"] == server.calls[0]["free"] == {"cores": 3, "memory_mb": 500, "disk_mb": 600, "gpus": 0}
    )
    assert (node["host"], node["attributes"]["Platform"]) == (os.uname().nodename, "EL9")
    assert not any("node" in call for call in server.calls[1:])


def test_the_payload_sees_the_intended_words(server, pilot):
    words = ["[a]", "{b,c}", "d;e", "'", '"', "%s", "\\n\\", "", "$HOME", "*", "a b", "é✓", "x\ny"]
    report = server.run({"executable": "printf", "arguments": ["%s\\0", *words]})
    assert server.file(report).decode().split("\0")[:-1] == words


def test_shell_arguments_are_the_rest_of_a_command_line(server, pilot):
    report = server.run({"executable": "echo", "shell_arguments": "'a  b' $DIRAC_WMS_JOB_ID > f && cat f*"})
    assert server.file(report) == b"a  b 1\n"


def test_the_environment_is_built_and_not_inherited(server, start):
    inherited = {"SECRET": "x", "DIRAC_WMS_TOKEN": "x", "LC_TIME": "C", "ftp_proxy": "p", "HOME": "/home/me"}
    pilot = start(environment=inherited)
    given = {"MINE": "a=b", "HOME": "/mine", "DIRAC_WMS_JOB_ID": "forged"}
    report = server.run({"executable": "env", "environment": given, "cores": 2})
    found = dict(line.split("=", 1) for line in server.file(report).decode().splitlines())
    expected = {"MINE": "a=b", "HOME": "/mine", "LC_TIME": "C", "ftp_proxy": "p", "CUDA_VISIBLE_DEVICES": ""}
    assert expected.items() <= found.items()
    assert [found[f"DIRAC_WMS_{name}"] for name in ("JOB_ID", "ATTEMPT", "SITE", "CORES")] == [
        "1",
        "1",
        "here",
        "2",
    ]
    assert os.path.realpath(found["TMPDIR"]).startswith(f"{pilot.scratch}/")
    assert not {"SECRET", "DIRAC_WMS_TOKEN"} & found.keys()
    assert TOKEN not in str(found) + pilot.log.read_text()


def test_threads_are_as_many_as_the_jobs_cores_unless_it_says_otherwise(server, pilot):
    # OpenBLAS and MKL follow OMP_NUM_THREADS, and so a script's own value, only while theirs are absent.
    script = "echo $OMP_NUM_THREADS ${OPENBLAS_NUM_THREADS--} ${MKL_NUM_THREADS--} $GOMAXPROCS"
    for more, said in (
        ({}, b"1 - - 1\n"),
        ({"cores": 2, "environment": {"MKL_NUM_THREADS": "7"}}, b"2 - 7 2\n"),
        ({"cores": 2, "environment": {"OMP_NUM_THREADS": "5"}}, b"5 - - 2\n"),
    ):
        assert server.file(server.run(shell(script, **more))) == said


def test_a_sites_thread_counts_dont_overrule_the_jobs(tmp_path):
    job = {"job": 1, "attempt": 1, "cores": 2, "executable": "/bin/true"}
    site = {"PATH": "/bin", "DIRAC_WMS_SITE": "here", "OMP_NUM_THREADS": "64", "MKL_NUM_THREADS": "64"}
    found = command.build(job, Workspace(Scratch(str(tmp_path)), job), site, []).environment
    assert (found["OMP_NUM_THREADS"], found.get("MKL_NUM_THREADS")) == ("2", None)


def test_a_payload_inherits_no_descriptor_and_no_blocked_or_ignored_signal(server, pilot):
    assert server.file(server.run(shell("ls /proc/$$/fd; true"))).split() == [b"0", b"1", b"2"]
    report = server.run({"executable": "grep", "arguments": ["-E", "^Sig(Blk|Ign)", "/proc/self/status"]})
    # Signals above 31 are the C library's own.
    assert [int(word, 16) & 0x7FFFFFFF for word in server.file(report).split()[1::2]] == [0, 0]


def test_a_shipped_script_runs_however_it_was_saved(server, pilot, tmp_path):
    for text in (
        b"#!/bin/sh\necho $1\n",
        b"#!/bin/sh\r\nif true; then\r\necho $1\r\nfi\r\n",
        b"\xef\xbb\xbf#!/usr/bin/env sh\r\necho $1\r\n",
        b"echo $1\n",
        b"echo $1\r\n",
        b'#!/bin/sh\r\ntail -c 3 "$0" | tr "\\0\\r" hi; exit\n\0\r\n',
    ):
        (tmp_path / "my job").write_bytes(text)
        job = {"executable": "my job", "shipped": True, "inputs": [server.archive(tmp_path / "my job")]}
        assert server.file(server.run(job, arguments=["hi"])) == b"hi\n", text
        assert server.file(server.run(job, shell_arguments="hi")) == b"hi\n", text


def test_what_cannot_start_fails_with_its_cause(server, pilot, tmp_path):
    (tmp_path / "old").write_text("#! /no/such/python -u\n")
    (tmp_path / "alien").write_bytes(b"\x7fELF" + bytes(100))
    for job, cause in (
        ({"executable": "no-such-program"}, "No such executable: no-such-program"),
        ({"executable": "/no/such"}, "No such executable: /no/such"),
        ({"executable": str(tmp_path / "old")}, "Permission denied"),
        ({"executable": "old", "inputs": [server.archive(tmp_path / "old")]}, "'/no/such/python' is missing"),
        ({"executable": "alien", "inputs": [server.archive(tmp_path / "alien")]}, "Exec format error"),
        ({"executable": "cat", "stdin": "absent"}, "StdInput absent"),
        ({"executable": "echo", "arguments": ["x" * 200_000]}, "too long"),
        ({"executable": "echo", "arguments": ["\0"]}, "malformed"),
    ):
        report = server.run(job)
        assert (report["outcome"], "exit_code" in report) == ("failed", False)
        assert cause in report["message"]


def test_standard_streams_go_where_the_job_says(server, pilot, tmp_path):
    (tmp_path / "in").write_text("fed\n")
    job = shell("cat; echo err >&2", stdin="in", inputs=[server.archive(tmp_path / "in")])
    report = server.run(job, stdout="logs/all", stderr="./logs/all")
    assert (list(report["files"]), server.file(report)) == (["stdout"], b"fed\nerr\n")
    assert server.file(server.run(shell("cat; echo kept; rm std.*"))) == b"kept\n"
    assert server.file(server.run(shell("echo old; sed -i s/old/new/ std.out"))) == b"new\n"


@pytest.mark.parametrize(("need", "at_once"), [({"cores": 3}, 2), ({"memory_mb": 3000}, 2), ({}, 5)])
def test_slots_are_filled_by_cores_and_memory(need, at_once, server, start, tmp_path):
    server.ahead = 10
    jobs = [server.add(shell(waiting_in(tmp_path), **need)) for _ in range(5)]
    start(cores=8, memory_mb=8000, constants=PATIENT)
    written_pids(tmp_path / "pids", at_once)
    until(lambda: sum(bool(server.told(job, "started")) for job in jobs) == at_once)
    assert server.calls[-1]["unstarted"] == 5 - at_once
    assert min(server.calls[-1]["free"].values()) >= 0
    (tmp_path / "go").touch()
    assert {server.result(job)["outcome"] for job in jobs} == {"succeeded"}


def test_gpus_are_shared_out_and_taken_back(server, start, tmp_path):
    script = f"echo $CUDA_VISIBLE_DEVICES; {waiting_in(tmp_path)}"
    jobs = [server.add(shell(script, gpus=count)) for count in (2, 1)]
    start(environment={"CUDA_VISIBLE_DEVICES": "4,5,7"})
    written_pids(tmp_path / "pids", 2)
    (tmp_path / "go").touch()
    assert [server.file(server.result(job)) for job in jobs] == [b"4,5\n", b"7\n"]
    assert sorted(server.file(server.run(shell(script, gpus=3))).strip().split(b",")) == [b"4", b"5", b"7"]


def test_a_peek_returns_the_end_of_a_running_jobs_log(server, pilot, tmp_path):
    job = server.add(shell(f"head -c 2000000 /dev/zero; echo end; echo $$ > {tmp_path}/pid; exec sleep 600"))
    written_pids(tmp_path / "pid", 1)
    server.peeks.add((job, 1))
    log = server.file(until(lambda: server.told(job, "log"))[0])
    assert (len(log), log[-4:]) == (1024 * 1024, b"end\n")


def test_it_all_works_on_python_39_through_a_proxy(start, tmp_path):
    python, certificate = python39(), Certificate(tmp_path / "server.pem")
    (tmp_path / "é.sh").write_bytes(b"#!/bin/sh\r\nhead -c 99999 /dev/urandom > out; setsid sleep 600 &\r\n")
    with ScriptedServer(certificate) as server, Server(tunnel) as proxy:
        environment = {"HTTPS_PROXY": proxy.url, "LC_ALL": "C"}
        pilot = start(server, python=python, environment=environment, fingerprint=certificate.fingerprint)
        job = {"executable": "é.sh", "inputs": [server.archive(tmp_path / "é.sh")], "outputs": ["o*"]}
        assert server.outputs(server.run(job), tmp_path / "back") == ["out"]
        assert "disk limit" in server.run(shell("head -c 3000000 /dev/zero; sleep 600", disk_mb=1))["message"]
        pilot.terminate()
        assert pilot.wait() == 0
    assert proxy.seen
