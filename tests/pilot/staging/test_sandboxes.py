import os

import pytest

from tests.pilot.scripted import PATIENT, shell, until


def test_files_go_in_and_come_back_the_same(server, pilot, tmp_path):
    (tmp_path / "in/empty").mkdir(parents=True)
    (tmp_path / "in/é ✓.sh").write_text("#!/bin/sh\n")
    (tmp_path / "in/é ✓.sh").chmod(0o755)
    script = "mkdir -p a/b; touch 1.dat 2.dat a/b/3.dat 'x[1]' other $TMPDIR/4.dat; mkfifo 5.dat"
    job = shell(script, inputs=[server.archive(tmp_path / "in")], outputs=["in/", "**/*.dat", "x[1]", "*.no"])
    report = server.run(job)
    assert report["outcome"] == "succeeded"
    assert server.outputs(report, tmp_path / "back") == [
        *("1.dat", "2.dat", "a", "a/b", "a/b/3.dat", "in", "in/empty", "in/é ✓.sh", "x[1]")
    ]
    assert os.access(tmp_path / "back/in/é ✓.sh", os.X_OK)


def test_logs_are_never_packed_twice(server, pilot, tmp_path):
    for outputs in (["std.out", "./std.err"], ["std.*"]):
        report = server.run(shell("echo hi", outputs=outputs))
        assert (report["outcome"], list(report["files"])) == ("succeeded", ["stdout"])
    assert server.outputs(server.run(shell("echo hi; touch f", outputs=["."])), tmp_path / "back") == ["f"]


def test_large_files_are_uploaded(server, pilot, tmp_path):
    report = server.run(shell("head -c 900000 /dev/urandom | tee big", outputs=["big"]))
    assert [list(file) for file in report["files"].values()] == [["sha256"], ["sha256"]]
    server.outputs(report, tmp_path / "back")
    assert (tmp_path / "back/big").read_bytes() == server.file(report)
    assert len(server.file(report)) == 900_000


def test_a_missing_output_fails_the_job_and_the_rest_comes_back(server, pilot, tmp_path):
    report = server.run(shell("echo log; touch here", outputs=["gone.root", "here"]))
    assert (report["outcome"], report["exit_code"]) == ("failed", 0)
    assert report["message"] == "Missing output: gone.root"
    assert (server.file(report), server.outputs(report, tmp_path / "back")) == (b"log\n", ["here"])
    report = server.run(shell("touch here; exit 4", outputs=["gone.root", "here"]))
    assert (report["message"], server.outputs(report, tmp_path / "again")) == ("Exited with code 4", ["here"])


def test_output_above_the_limit_fails_the_job_and_the_rest_comes_back(server, pilot, tmp_path):
    server.max_sandbox_bytes = 100 * 1024
    script = "echo log; truncate -s 1G huge; truncate -s 70K a; truncate -s 60K b; touch c"
    report = server.run(shell(script, outputs=["huge", "a", "b", "c"]))
    assert report["outcome"] == "failed"
    assert report["message"].endswith("larger than the limit of 100 kB, so it came back without a, huge")
    assert (server.file(report), server.outputs(report, tmp_path / "back")) == (b"log\n", ["b", "c"])


def test_an_output_that_cannot_be_packed_is_named(server, pilot, tmp_path):
    report = server.run(shell("mkfifo pipe; touch fine", outputs=["pipe", "fine"]))
    assert report["message"] == "An output can't be packed: pipe is neither a file nor a folder"
    assert server.outputs(report, tmp_path / "back") == ["fine"]


def test_an_oversized_log_is_cut_and_says_so(server, pilot):
    server.max_sandbox_bytes = 100 * 1024
    report = server.run(shell("echo first; head -c 500000 /dev/zero; echo last"))
    log = server.file(report)
    assert (log[:6], log[-5:], b"cut the middle" in log) == (b"first\n", b"last\n", True)
    assert len(log) <= server.max_sandbox_bytes
    assert (report["outcome"], "std.out is larger than the limit" in report["message"]) == ("failed", True)


def test_a_shared_input_is_fetched_once_and_each_job_has_its_own_copy(server, start, tmp_path):
    (tmp_path / "data").write_text("shared\n")
    job = shell("cat data; echo spoilt > data", inputs=[server.archive(tmp_path / "data")])
    jobs = [server.add(job) for _ in range(20)]
    start(cores=8)
    assert {server.file(server.result(job)) for job in jobs} == {b"shared\n"}
    assert len(server.downloads) == 1


def test_the_cache_drops_what_was_used_least_recently(server, start, tmp_path):
    start(cache_mb=1)
    inputs = {}
    for name in "abc":
        (tmp_path / name).write_bytes(os.urandom(400_000))
        inputs[name] = server.archive(tmp_path / name)
    for name in "abacab":
        assert server.run(shell(f"test -s {name}", inputs=[inputs[name]]))["outcome"] == "succeeded"
    assert server.downloads == [inputs[name]["sha256"] for name in "abcb"]


def test_an_input_that_cannot_be_fetched_is_lost_and_named(server, pilot, tmp_path):
    (tmp_path / "calibration.db").write_text("x")
    entry = server.archive(tmp_path / "calibration.db")
    job, good = shell("true", inputs=[entry]), server.store.pop(entry["sha256"])
    report = server.run(job)
    assert (report["outcome"], "exit_code" in report) == ("lost", False)
    assert report["message"] == "The input calibration.db can't be fetched: the server no longer has it"
    server.store[entry["sha256"]] = good + b"rot"
    assert server.run(job)["message"] == "The input calibration.db can't be fetched: its checksum is wrong"
    server.store[entry["sha256"]] = good
    assert server.run(job)["outcome"] == "succeeded"


def test_even_an_awkward_folder_is_removed(server, pilot, tmp_path):
    (tmp_path / "precious").mkdir()
    (tmp_path / "precious/file").touch()
    deep = "for n in $(seq 40); do mkdir $name; cd -P $name; done"
    script = f"ln -s {tmp_path}/precious link; mkdir -p locked/in; chmod 0 locked; name={'d' * 200}; {deep}"
    server.run(shell(script))
    until(lambda: not list(pilot.scratch.glob("[0-9]*")))
    assert (tmp_path / "precious/file").exists()


def test_a_job_finds_nothing_of_the_one_before(server, start):
    server.ahead = 10
    check = "stat -c %a . $TMPDIR; ls -A $TMPDIR; ls -A; basename $PWD"
    messes = ("true", "touch .left", "touch $TMPDIR/left", "chmod 777 . $TMPDIR", "rmdir $TMPDIR", "true")
    jobs = [server.add(shell(f"{check}; {mess}")) for mess in messes]
    start(cores=1, constants=PATIENT)
    for job in jobs:
        assert server.file(server.result(job)).decode().split() == [
            "700",
            "700",
            "std.err",
            "std.out",
            f"{job}.1",
        ]


def test_links_to_folders_above_bring_nothing_twice(server, pilot, tmp_path):
    script = "mkdir run1; touch run1/h.root; ln -s .. run1/top; ln -s .. run1/again; ln -s .. up"
    for number, outputs in enumerate((["**/*.root"], ["run1"], ["*"], ["**"])):
        report = server.run(shell(script, outputs=outputs))
        assert report["outcome"] == "succeeded"
        assert server.outputs(report, tmp_path / str(number)) == ["run1", "run1/h.root"]


@pytest.mark.parametrize("output", ["*/" * 30 + "x", "0"])
def test_a_kill_ends_the_search_for_outputs_and_frees_the_slot(output, server, start):
    start(cores=1)
    script = "for n in $(seq 0 30); do mkdir $n; for l in a b; do ln -s ../$((n + 1)) $n/$l; done; done"
    job = server.add(shell(script, outputs=[output]))
    until(lambda: server.told(job, "exited"))
    server.revoke(job)
    assert server.result(job)["outcome"] == "stopped"
    assert server.run(shell("true"))["outcome"] == "succeeded"


def test_a_merged_subjobs_glob_takes_an_input_only_if_it_changed(server, pilot, tmp_path):
    (tmp_path / "conf").mkdir()
    for name in ("cuts.txt", "state.txt", "conf/a.txt"):
        (tmp_path / name).write_text("1\n")
    inputs = [server.archive(tmp_path / name) for name in ("cuts.txt", "state.txt", "conf")]
    job = shell("echo 2 >state.txt; echo 3 >new.txt", inputs=inputs, merged=True)
    for number, (outputs, more) in enumerate(
        (
            (["**/*.txt"], []),
            (["*"], []),
            (["*.txt", "cuts.txt"], ["cuts.txt"]),
            (["*.txt", "conf"], ["conf"]),
        )
    ):
        report = server.run(job, outputs=outputs)
        assert server.outputs(report, tmp_path / str(number)) == [*more, "new.txt", "state.txt"]


def test_two_inputs_of_one_name_must_be_the_same(server, pilot, tmp_path):
    inputs = []
    for folder, text in (("a", "one"), ("b", "one"), ("c", "two")):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "in.txt").write_text(text)
        inputs.append(server.archive(tmp_path / folder / "in.txt"))
    assert server.file(server.run(shell("cat in.txt", inputs=inputs[:2]))) == b"one"
    report = server.run(shell("cat in.txt", inputs=inputs))
    assert (report["outcome"], "another input is called in.txt" in report["message"]) == ("failed", True)


def test_an_output_from_elsewhere_with_a_logs_name_comes_back_too(server, pilot, tmp_path):
    script = "echo mine; mkdir $TMPDIR/step; echo its >$TMPDIR/step/std.out"
    report = server.run(shell(script, outputs=["../*.tmp/step/std.out"]))
    assert server.outputs(report, tmp_path / "back") == ["step", "step/std.out"]
    assert (server.file(report), (tmp_path / "back/step/std.out").read_text()) == (b"mine\n", "its\n")
