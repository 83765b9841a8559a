import os

import pytest

from tests.pilot.items import item, parts, tar, untar
from tests.pilot.scripted import is_alive, shell, until, written_pids


def merge(items, recipe="", **more):
    return {"executable": "", "merge": {"collect": True, "recipe": recipe}, "items": items, **more}


def results(server, job):
    """All that a merge gave, as the next one gets it."""
    report = server.run(job)
    assert report["outcome"] == "succeeded", report
    sent = report.get("files", {})
    logs = {name: server.file(report, kind) for kind, name in LOGS.items() if kind in sent}
    return logs | (untar(server.file(report, "output")) if "output" in sent else {})


LOGS = {"stdout": "std.out", "stderr": "std.err"}
JOBS = [
    {
        "std.out": b"out %d\n" % n,
        "std.err": b"err %d\n" % n,
        "sub/hits.txt": "é %d\r\nno end".encode() % n,
        "h.root": b"\0%d" % n,
        "h.root.tar": tar({"mine": b"%d" % n}, "w"),
        "late": b"a" * 300_000 + b"\xff" * (n % 2),
    }
    for n in range(4)
]


def test_text_is_joined_and_the_rest_is_packed(server, pilot):
    made = results(server, merge(parts(*JOBS)))
    for name in ("std.out", "std.err", "sub/hits.txt"):
        assert made.pop(name) == b"".join(job[name] for job in JOBS)
    for name in ("h.root", "h.root.tar", "late"):
        members = list(untar(made.pop(f"{name}.tar")).items())
        assert members == [(f"00000{n}/{name}", job[name]) for n, job in enumerate(JOBS)]
    assert not made


def test_a_tree_gives_the_same_bytes_as_one_merge(server, pilot):
    halves = [results(server, merge(parts(*jobs))) for jobs in (JOBS[:1], JOBS[1:])]
    assert results(server, merge(parts(*halves))) == results(server, merge(parts(*JOBS)))


def test_joined_text_comes_apart_when_it_meets_other_content(server, pilot):
    def merged(*archives):
        items = [item(f"inputs/{n}", data, archive=True, part=n) for n, data in enumerate(archives)]
        return server.file(server.run(merge(items)), "output")

    contents = [b"a", b"", b"ccc", b"\0"]
    a, b, c, d = (tar({"x": content}) for content in contents)
    tree = merged(merged(merged(a, b), c), d)
    assert list(untar(untar(tree)["x.tar"]).values()) == contents
    assert tree == merged(a, b, c, d)


def test_a_tar_gives_way_to_text_of_its_name(server, pilot):
    once = results(server, merge(parts({"x": b"\0", "x.tar": b"text"})))
    assert (once["x.tar"], untar(once["x.tar.tar"])) == (b"text", {"000000/x": b"\0"})
    assert results(server, merge(parts(once))) == once


def test_a_file_that_arrives_twice_is_merged_once(server, pilot):
    items = parts({"a": b"1"})
    items.insert(1, item("inputs/0/a", b"1", part=0))
    assert results(server, merge(items)) == {"a": b"1"}


def test_an_executable_gets_the_list_and_what_it_leaves_is_collected(server, pilot, tmp_path):
    (tmp_path / "shipped").write_text("x")
    script = "mkdir d; xargs cat < $DIRAC_WMS_INPUT_LIST > d/all; echo own"
    items = parts({"b": b"2", "a": b"1", "std.out": b"no"}, {"std.out": b"3"})
    job = merge(items, inputs=[server.archive(tmp_path / "shipped")]) | shell(script)
    report = server.run(job)
    assert server.outputs(report, tmp_path / "back") == ["d", "d/all"]
    assert ((tmp_path / "back/d/all").read_text(), server.file(report)) == ("123", b"own\n")


def test_a_recipe_runs_for_each_name(server, pilot):
    recipe = 'echo chatter; tac $DIRAC_WMS_INPUT_LIST | xargs cat > "$DIRAC_WMS_OUTPUT"'
    items = parts({"a": b"\0", "d/b": b"1", "std.out": b"x"}, {"a": b"\1", "d/b": b"2"})
    made = results(server, merge(items, recipe))
    assert made == {"a": b"\1\0", "d/b": b"21", "std.out": b"x", "std.err": b"chatter\n" * 2}


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        ("exit 3", "The merge recipe for a exited with code 3: exit 3"),
        (":", "The merge recipe didn't write a: :"),
    ],
)
def test_a_recipe_that_fails_is_named(recipe, message, server, pilot):
    report = server.run(merge(parts({"a": b"1"}), recipe))
    assert (report["outcome"], report["message"]) == ("failed", message)


def test_a_merge_is_stopped_as_a_payload_is(server, pilot, tmp_path):
    job = server.add(merge(parts({"a": b"1"}), f"echo $$ $PPID > {tmp_path}/pids; exec sleep 600"))
    pids = written_pids(tmp_path / "pids", 2)
    server.revoke(job)
    assert server.result(job)["outcome"] == "stopped"
    until(lambda: not any(map(is_alive, pids)))


def test_a_merge_of_nothing_runs_nothing(server, pilot):
    report = server.run(merge([], output_data=["a"]) | shell("exit 1"))
    assert (report["outcome"], report.keys() & {"files", "exit_code", "stored"}) == ("succeeded", set())


def test_results_for_the_catalogue_are_not_collected(server, pilot):
    job = merge(parts({"a": b"1", "b": b"2", "c": b"\0"}), output_data=["LFN:/x/a", "sub/c"])
    assert results(server, job) == {"b": b"2"}
    assert [file["name"] for file in server.offered[1]] == ["a", "c.tar"]


def test_a_merge_outlives_the_pilots_file(server, start, zipapp):
    start()
    server.run(shell("true"))
    os.rename(zipapp, f"{zipapp}.away")
    try:
        assert results(server, merge(parts({"a": b"1"}))) == {"a": b"1"}
    finally:
        os.rename(f"{zipapp}.away", zipapp)
