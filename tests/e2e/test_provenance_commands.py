"""Provenance, with real pilots and through the command line."""

import hashlib
import json
import subprocess

import pytest
from prov import model

pytestmark = pytest.mark.e2e


def lose(grid, *names):
    for name in names:
        for element, replica in grid.replicas(name).items():
            (grid.folder / element / replica["Path"]).unlink()


def test_a_merged_file_is_traced_replayed_and_made_again_after_archiving(grid):
    grid.put("/p/raw", "raw\n")
    script = 'mkdir out; echo "$1 $X $DIRAC_WMS_INDEX $(cat raw)" | tee out/part.txt "n$DIRAC_WMS_JOB_ID"'
    attributes = """Parameters = {"a b", "c"}; Arguments = "'%s'"; Environment = "X=1"; InputData = "/p/raw";
        OutputData = "n%j"; OutputSandbox = "out/part.txt"; OutputPath = "/p"; OutputSE = "north-disk";
        Merge = true; MergeOutputData = "out/part.txt";"""
    parent = grid.submit(grid.script_job(script, attributes))
    grid.cli("wait", parent)
    grid.cli("delete", parent)
    first, second, merge = range(parent + 1, parent + 4)
    merged = "a b 1 0 raw\nc 1 1 raw\n"

    shown = grid.cli("provenance", "/p/part.txt", "--jdl").stdout
    for words in (
        f"made by job {merge}, attempt 1",
        f"read /p/n{first}",
        ".sh 'a b'",
        "with X=1",
        "MergeOutputData",
    ):
        assert words in shown
    document = model.ProvDocument.deserialize(content=grid.cli("provenance", "/p/part.txt", "--prov").stdout)
    made = {str(one.args[0]): str(one.args[1]) for one in document.get_records(model.ProvGeneration)}
    used = [tuple(map(str, one.args[:2])) for one in document.get_records(model.ProvUsage)]
    raw, part = (f"here:file/{hashlib.sha256(text.encode()).hexdigest()}/p/" for text in ("raw\n", merged))
    assert made[f"{part}part.txt"] == f"here:job/{merge}/1"
    assert {job for job, entity in used if entity == f"{raw}raw"} == {
        f"here:job/{n}/1" for n in (first, second)
    }
    assert {name for pair in used for name in pair} <= {str(one.identifier) for one in document.get_records()}
    assert all(one.get_startTime() <= one.get_endTime() for one in document.get_records(model.ProvActivity))

    for job, name in ((second, f"/p/n{second}"), (merge, "/p/part.txt")):
        assert grid.cli("replay", job).stdout.splitlines() == [
            "The exit code is 0, as before",
            *(f"{one} has the same checksum as before" for one in ("std.out", name)),
        ]
    assert "exists already" in grid.cli("replay", merge, code=2).stderr
    subprocess.run(grid.cli("replay", first, "--prepare", "-D", "a b").stdout, shell=True, check=True)
    assert (grid.work / f"a b/{first}.1/n{first}").read_text() == "a b 1 0 raw\n"

    lose(grid, "/p/part.txt", f"/p/n{second}")
    assert grid.cli("remake", "/p/part.txt").stdout.splitlines() == [
        f"{name} has the same checksum as before" for name in (f"/p/n{second}", "/p/part.txt")
    ]
    grid.cli("data", "get", "/p/part.txt")
    assert (grid.work / "part.txt").read_text() == merged


def test_a_different_result_a_failure_and_a_damaged_input_are_said_plainly(grid):
    grid.put("/q/in", "in\n", "north-disk")
    script = f"test ! -e {grid.work}/broken || exit 3; od -N16 /dev/urandom > r; env"
    job = grid.submit(
        grid.script_job(script, 'InputData = "/q/in"; OutputData = "LFN:/q/r"; OutputSE = "north-disk";')
    )
    grid.cli("wait", job)
    replayed = grid.cli("replay", job)
    assert "/q/r DIFFERS" in replayed.stdout and "DIRAC_WMS_SITE=north" in replayed.stderr
    assert grid.env["DIRAC_WMS_TOKEN"] not in replayed.stderr
    lose(grid, "/q/r")
    assert "/q/r DIFFERS" in grid.cli("remake", "/q/r", code=1).stdout

    grid.write("broken", "")
    lose(grid, "/q/r")
    failed = grid.cli("remake", "/q/r", "--json", code=1)
    assert (
        "Exited with code 3" in failed.stderr and json.loads(failed.stdout)["Jobs"][0]["Status"] == "Failed"
    )
    assert grid.json("replay", job, "-D", "again", code=1)["ExitCode"] == 3
    (grid.folder / "north-disk" / grid.replicas("/q/in")["north-disk"]["Path"]).write_text("IN\n")
    assert "checksum" in grid.cli("replay", job, "-D", "damaged", code=2).stderr
    assert not any((grid.work / "damaged").iterdir())
