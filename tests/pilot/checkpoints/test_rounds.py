"""A real pilot, and payloads that make checkpoints. A second job stands for the next attempt."""

import hashlib
import subprocess

import pytest

from dirac_wms.agents.zipapp import build_zipapp
from tests.pilot.checkpoint_store import CODE, CheckpointStore, saves
from tests.pilot.host.test_filters import IMPATIENT, STUCK
from tests.pilot.payload.test_steps import step
from tests.pilot.scripted import PilotProcess, ScriptedServer, shell, until

# Job ids are never the same, so `crash` ends only the first job that gets that far.
COUNT = """
n=$(($(cat state 2>/dev/null || echo 0) + 1)); echo $n; echo err$n >&2; echo $n >> made.txt
if [ $n = 3 ] && [ -e "$1" ]; then rm "$1"; exit 1; fi
echo $n > state; [ $n = 5 ] || exit 85
"""
WAITS = """
if [ -e state ]; then echo after; exit; fi
echo before; trap 'echo saved > state; exit {code}' TERM; touch {ready}; while :; do sleep 600 & wait; done
"""


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    folder = tmp_path_factory.mktemp("rounds")
    with ScriptedServer() as server:
        pilot = PilotProcess(build_zipapp(folder), folder, server, constants=IMPATIENT)
        yield server
        pilot.terminate()
        pilot.wait()
        assert "Traceback" not in pilot.log.read_text()


@pytest.fixture
def store(shared):
    return CheckpointStore(shared)


@pytest.fixture
def counter(tmp_path):
    (tmp_path / "crash").touch()
    return {"executable": "/bin/sh", "arguments": ["-c", COUNT, "sh", str(tmp_path / "crash")], **saves()}


def test_work_that_moves_gives_what_a_local_loop_gives(shared, store, counter, tmp_path):
    (local := tmp_path / "local").mkdir()
    loop = f'while sh -c "$0"; [ $? = {CODE} ]; do :; done'
    expected = subprocess.run(["sh", "-c", loop, COUNT], cwd=local, capture_output=True)
    job = counter | {"outputs": ["*.txt"]}
    assert shared.run(job)["message"] == "Exited with code 1"
    report = shared.run(job)
    assert (report["outcome"], report["exit_code"]) == ("succeeded", 0)
    assert (shared.file(report), shared.file(report, "stderr")) == (expected.stdout, expected.stderr)
    shared.outputs(report, tmp_path / "out")
    assert (tmp_path / "out/made.txt").read_text() == (local / "made.txt").read_text()
    assert [offer["serial"] for offer in store.offers] == [1, 2, 3, 4]
    assert report["wall_seconds"] > float(store.offers[3]["seconds"]) > float(store.offers[2]["seconds"])


def test_the_work_goes_on_while_a_checkpoint_is_uploaded_and_the_last_report_waits(shared, store, tmp_path):
    answer = shared.intercept

    def slowly(request):
        until(lambda: request.command != "PUT" or (tmp_path / "went on").exists())
        return answer(request)

    shared.intercept = slowly
    script = f"[ -e state ] || {{ touch state; exit {CODE}; }}; touch '{tmp_path}/went on'; exit 1"
    assert shared.run(shell(script, **saves()))["message"] == "Exited with code 1"
    assert len(store.offers) == 1


def test_the_prologue_runs_once_and_before_the_checkpoint_is_put_back(shared, store, counter):
    names = ("Epilogue", "ValidationCommand")
    steps = [step("Prologue", "echo 0 > state; echo set up"), *(step(name, f"echo {name}") for name in names)]
    shared.run(counter, steps=steps)
    report = shared.run(counter, steps=steps)
    assert shared.file(report).split() == b"1 2 3 4 5".split()
    assert shared.file(report, "stderr").decode().splitlines() == [
        *("set up", "err1", "err2", "set up", "err3", "err4", "err5"),
        *names,
    ]


@pytest.mark.parametrize("name", ["Prologue", "Epilogue", "ValidationCommand"])
def test_a_steps_exit_code_is_no_checkpoint(shared, store, name):
    report = shared.run(shell("touch state", steps=[step(name, f"touch state; exit {CODE}")], **saves()))
    assert report["message"] == f"The {name} /bin/sh exited with code {CODE}"
    assert not store.offers


def test_folders_links_modes_and_removed_inputs_come_back_as_they_were(shared, store, tmp_path):
    (todo := tmp_path / "todo").mkdir()
    for name in "abc":
        (todo / name).write_text(name)
    script = """
    show() { find todo deep latest v.* -printf '%p %y %l\\n' | sort
        stat -c '%a %y' deep/x/f; cat latest/x/f todo/*; }
    if [ -e latest ]; then show; [ -e $0 ] || { touch $0; exit 1; }; exit; fi
    rm todo/a; echo new > todo/b; mkdir -p deep/x deep/empty; echo 1 > deep/x/f; chmod 750 deep/x/f
    ln -s deep latest; touch v.1 v.2; show; echo ---; exit 85
    """
    job = shell(script, inputs=[shared.archive(todo)], **saves("todo", "latest", "v.*", "none*"))
    job["arguments"].append(str(tmp_path / "seen"))
    shared.run(job)
    before, after = shared.file(shared.run(job)).split(b"---\n")
    assert after == before and b"latest l deep" in after and b"todo/c" in after and b"todo/a" not in after


@pytest.mark.parametrize("harm", [lambda data: data[:-9] + b"\0" * 9, lambda data: None, "cut"])
def test_a_damaged_or_lost_checkpoint_is_reported_and_none_of_it_is_used(shared, store, counter, harm):
    shared.run(counter)
    if harm == "cut":
        store.data = store.data[:-30]
        store.last["sha256"] = hashlib.sha256(store.data).hexdigest()
    else:
        store.data = harm(store.data)
    damaged = store.last["sha256"]
    assert shared.file(shared.run(counter)).split() == b"1 2 3 4 5".split()
    assert store.asked[-1]["damaged"] == damaged
    assert [offer["serial"] for offer in store.offers] == [1, 2, 1, 2, 3, 4]


def test_a_checkpoint_is_tied_to_the_program_and_its_input(shared, store):
    def item(data):
        sha256 = hashlib.sha256(data).hexdigest()
        places = [shared.place(sha256, data)]
        return {"name": "/in", "path": "in", "sha256": sha256, "size": 1, "places": places, "role": "data"}

    for script, data, memory_mb in [(":", b"a", 0), (":", b"a", 500), (":", b"b", 0), ("true", b"a", 0)]:
        shared.run(shell(script, items=[item(data)], memory_mb=memory_mb, **saves()))
    first, same, *others = (asked["made_from"] for asked in store.asked)
    assert first == same and len({first, *others}) == 3


@pytest.mark.parametrize(
    ("script", "files", "message", "saved"),
    [
        ("touch state", ["state", "more/x"], "Missing checkpoint file: more/x", 0),
        (":", ["*.ckpt"], "Missing checkpoint file: *.ckpt", 0),
        (
            "truncate -s 11M state",
            [],
            "The checkpoint, with the logs and outputs, is larger than the limit",
            0,
        ),
        ("ln -s /etc/passwd state", [], "The checkpoint's link state leads outside the job's folder", 0),
        ("ln -s /etc e; touch state", ["state", "e/p*"], "The checkpoint's link e leads outside", 0),
        ("touch state x; mv x s?d.out", [], "A checkpoint can't hold the log std.out", 0),
        (f"touch state; exec bash -c '{STUCK['an open file']}; exit {CODE}'", [], "The background filter", 0),
        ("touch state; date +%N", [], "No progress: 3 checkpoints in a row", 1),
        ("[ -s state ] && : > state || echo > state", [], "No progress: 3 checkpoints in a row", 2),
    ],
)
def test_what_is_wrong_with_a_checkpoint_fails_the_job_by_name(shared, store, script, files, message, saved):
    report = shared.run(shell(f"{script}; exit {CODE}", **saves(*files)))
    assert report["outcome"] == "failed" and report["message"].startswith(message)
    assert len(store.offers) == saved


@pytest.mark.parametrize(
    ("code", "fields"), [(CODE, {}), (CODE, {"shell_arguments": '-c "$SCRIPT"; exit $?'}), (0, {})]
)
def test_a_pilot_that_is_told_to_leave_lets_it_save(start, server, shared, tmp_path, code, fields):
    store, script = CheckpointStore(server), WAITS.format(code=code, ready=tmp_path / "ready")
    job = shell(script, environment={"SCRIPT": script}, **saves(), **fields)
    pilot, first = start(), server.add(job)
    until((tmp_path / "ready").exists)
    pilot.terminate()
    assert server.result(first)["outcome"] == "evicted"
    assert len(store.offers) == bool(code)
    if code:
        shared.intercept = server.intercept
        assert shared.file(shared.run(job)) == b"before\nafter\n"


def test_no_checkpoint_is_saved_after_the_signal_has_ended_a_filter(start, server, tmp_path):
    store, waits = CheckpointStore(server), WAITS.format(code=CODE, ready=tmp_path / "ready")
    script = f"mkfifo pipe; gzip <pipe >>out.gz & exec >pipe; head -c 100000 /dev/zero; {waits}"
    pilot, job = start(), server.add(shell(script, outputs=["out.gz"], **saves()))
    until((tmp_path / "ready").exists)
    pilot.terminate()
    report = server.result(job)
    assert report["outcome"] == "evicted" and not store.offers
    assert report["message"].endswith("also ends the filter gzip")


def test_it_saves_before_the_pilots_end_however_long_its_wall_time(start, server, tmp_path):
    store, pilot = CheckpointStore(server), start(lifetime_seconds=3000, skips=True)
    job = server.add(shell(WAITS.format(code=CODE, ready=tmp_path / "ready"), wall_seconds=10**6, **saves()))
    until((tmp_path / "ready").exists)
    pilot.skip(2700)
    report = server.result(job)
    assert (report["outcome"], report["message"]) == ("evicted", "The pilot's time ran out")
    assert len(store.offers) == 1 and pilot.poll() is None


def test_the_wall_time_counts_through_rounds_and_attempts(start, server, tmp_path):
    store, pilot = CheckpointStore(server), start(skips=True)
    script = f"echo >> state; n=$(wc -l < state); cd {tmp_path}; touch $n"
    job = shell(f"{script}; until [ -e go$n ]; do sleep .01; done; exit {CODE}", wall_seconds=1000, **saves())
    first = server.add(job)
    for number in (1, 2):
        until((tmp_path / str(number)).exists)
        pilot.skip(400)
        (tmp_path / f"go{number}").touch()
    until(lambda: (tmp_path / "3").exists() and len(store.offers) == 2)
    server.revoke(first)
    assert server.result(first)["wall_seconds"] >= 800
    (tmp_path / "3").unlink()
    second = server.add(job)
    until(lambda: (tmp_path / "3").exists() and server.told(second, "started"))
    pilot.skip(201)
    report = server.result(second)
    assert report["message"] == "Exceeded the wall time limit of 1000 s" and report["wall_seconds"] < 400
