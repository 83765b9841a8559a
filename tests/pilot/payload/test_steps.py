"""A Prologue, an Epilogue and a ValidationCommand run as part of the payload."""

import signal

import pytest

from tests.pilot.scripted import is_alive, shell, until, written_pids

ORDER = ("Prologue", "Executable", "Epilogue", "ValidationCommand")


def step(name, script):
    return {"name": name, "shipped": False, "shell_arguments": "", **shell(script)}


@pytest.mark.parametrize(
    ("failing", "ran", "message"),
    [
        ((), ORDER, None),
        (("Prologue",), ORDER[:1], "The Prologue /bin/sh exited with code 3"),
        (("Executable", "Epilogue"), ORDER[:3], "Exited with code 3"),
        (("Epilogue",), ORDER[:3], "The Epilogue /bin/sh exited with code 3"),
        (("ValidationCommand",), ORDER, "The ValidationCommand /bin/sh exited with code 3"),
    ],
)
def test_the_first_failure_is_the_jobs(server, pilot, tmp_path, failing, ran, message):
    scripts = {name: f"echo {name} >> ran; exit {3 * (name in failing)}" for name in ORDER}
    steps = [step(name, scripts[name]) for name in ORDER if name != "Executable"]
    report = server.run(shell(scripts["Executable"]), steps=steps, outputs=["ran"])
    assert (report["outcome"], report.get("message")) == ("failed" if failing else "succeeded", message)
    server.outputs(report, tmp_path / "out")
    assert tuple((tmp_path / "out/ran").read_text().split()) == ran


def test_the_streams_are_the_executables_and_a_validation_finds_the_logs(server, pilot, tmp_path):
    (tmp_path / "in").write_text("data\n")
    (tmp_path / "p.sh").write_bytes(b'#!/bin/sh\r\ncat; echo "$1"; echo cat > made; chmod +x made\r\n')
    steps = [
        {**step("Prologue", ""), "executable": "p.sh", "shipped": True, "arguments": ["it's $HOME"]},
        step("ValidationCommand", "grep -q data stdout && grep -q HOME stderr"),
    ]
    inputs = [server.archive(tmp_path / name) for name in ("in", "p.sh")]
    job = {"executable": "made", "shell_arguments": "# a comment", "stdin": "in", "outputs": ["*"]}
    report = server.run(job, steps=steps, inputs=inputs)
    assert report["outcome"] == "succeeded"
    assert (server.file(report), server.file(report, "stderr")) == (b"data\n", b"it's $HOME\n")
    server.outputs(report, tmp_path / "out")
    assert {path.name for path in (tmp_path / "out").iterdir()} - {"in", "p.sh"} == {"made"}


def test_a_missing_validation_is_found_before_the_computing(server, pilot):
    report = server.run(shell("echo ran"), steps=[{**step("ValidationCommand", ""), "executable": "/no/v"}])
    assert (report["message"], report.get("files")) == ("No such ValidationCommand: /no/v", None)


def test_a_limit_holds_for_a_step(server, pilot):
    report = server.run(shell("true"), steps=[step("Epilogue", "sleep 600")], wall_seconds=1)
    assert (report["outcome"], report["limit"]) == ("failed", "wall")


def test_a_kill_leaves_the_grace_period_and_starts_no_further_step(server, start, tmp_path):
    start(kill_grace_seconds=600)
    tidy = f"trap 'sleep 0.2; touch {tmp_path}/tidied; exit' TERM; echo $$ > {tmp_path}/pids"
    tidy += "; while sleep 0.05; do :; done"
    job = server.add(shell(tidy), steps=[step("Epilogue", f"touch {tmp_path}/epilogue")])
    (pid,) = written_pids(tmp_path / "pids", 1)
    server.revoke(job)
    assert server.result(job)["outcome"] == "stopped"
    until(lambda: not is_alive(pid))
    assert (tmp_path / "tidied").exists() and not (tmp_path / "epilogue").exists()


def test_the_warning_of_elapsed_time_ends_only_a_program_that_doesnt_catch_it(server, start, tmp_path):
    def warned(script, epilogue):
        (pids := tmp_path / "pids").unlink(missing_ok=True)
        payload = shell(script.format(ready=f"echo $$ > {pids}"))
        job = server.add(payload, steps=[step("Epilogue", epilogue)], elapsed_warning_seconds=300)
        written_pids(pids, 1)
        until(lambda: server.told(job, "started"))
        pilot.skip(300)
        return server.result(job)

    pilot = start(skips=True)
    report = warned("trap 'exit 0' USR1; sleep 600 & {ready}; wait", "echo after")
    assert (report["outcome"], server.file(report, "stderr")) == ("succeeded", b"after\n")
    report = warned("{ready}; exec sleep 600", "true")
    assert (report["outcome"], report["exit_code"]) == ("failed", 128 + signal.SIGUSR1)
