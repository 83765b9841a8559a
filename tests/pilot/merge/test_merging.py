import gzip
import json
import os

import pytest

from tests.pilot.items import item, parts, tar, untar
from tests.pilot.scripted import is_alive, shell, until, written_pids


def merge(items, recipe="", output_data=(), inputs=(), **order):
    files = {"items": items, "output_data": list(output_data), "inputs": list(inputs)}
    return {"executable": "", "merge": {"collect": True, "recipe": recipe, **order}, **files}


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
        "std.out": b"out %d" % n,
        "std.err": b"err %d\n" % n,
        "sub/hits.txt": "é %d\r\nno end".encode() % n,
        "h.bin": b"\0%d" % n,
        "h.bin.tar": tar({"mine": b"%d" % n}, "w"),
        # Only the last part shows that these are no text, and have no header.
        "late": b"a" * 300_000 + b"\xff" * (n == 3),
        "rows.csv": b"mu,1\nel,%d\n" % n if n < 3 else b"tau,2\n",
        f"own{n}.json": b"{}",
    }
    for n in range(4)
]


def test_each_name_is_merged_or_said_to_be_in_parts(server, pilot):
    report = server.run(merge(parts(*JOBS)))
    made, summary = untar(server.file(report, "output")), json.loads(server.file(report, "summary"))
    assert server.file(report) == b"out 0\nout 1\nout 2\nout 3\n"
    assert made.pop("sub/hits.txt") == b"".join(job["sub/hits.txt"] + b"\n" for job in JOBS)
    assert made.pop("rows.csv") == b"".join(job["rows.csv"] for job in JOBS)
    for name in ("h.bin", "h.bin.tar", "late"):
        members = list(untar(made.pop(summary["Files"][name]["Path"])).items())
        assert members == [(f"00000{n}/{name}", job[name]) for n, job in enumerate(JOBS)]
    assert made == {f"own{n}.json": b"{}" for n in range(4)} and summary["Unchanged"] == 4
    assert summary["Files"]["rows.csv"] == {"Method": "lines", "Subjobs": [[0, 3]]}
    assert report["message"].startswith("Partly merged: h.bin, h.bin.tar, late are left in parts")


def test_a_tree_gives_the_same_bytes_as_one_merge(server, pilot):
    def lower(items):
        return results(server, merge(items, is_lower=True))

    first, second = lower(parts(*JOBS[:2])), lower(parts(*JOBS[2:], first=2))
    above = lower(parts(first, from_merge=True))
    tree = merge(parts(above, from_merge=True) + parts(second, first=2, from_merge=True))
    assert results(server, tree) == results(server, merge(parts(*JOBS)))


def test_what_a_recipe_leaves_beside_its_result_is_no_input_of_the_next_merge(server, pilot):
    recipe = 'xargs cat < $DIRAC_WMS_INPUT_LIST | tee litter > "$DIRAC_WMS_OUTPUT"'
    lower = results(
        server, merge(parts({"a": b"1"}, {"a": b"2"}), recipe, is_lower=True, is_associative=True)
    )
    assert results(server, merge(parts(lower, from_merge=True), recipe)) == {"a": b"12", "litter": b"12"}


def test_data_with_the_name_of_the_merges_log_is_never_mixed_into_it(server, pilot):
    items = [item(f"inputs/{n}", tar({"std.out": b"1"}), archive=True, part=n) for n in range(2)]
    report = server.run(merge(items))
    assert (report["outcome"], report["message"]) == (
        "failed",
        "Can't merge std.out: that is the name of the merge's log",
    )


def test_binary_standard_output_gets_no_line_ends(server, pilot):
    made = results(server, merge(parts(*({"std.out": gzip.compress(b"%d\n" % n)} for n in range(2)))))
    assert gzip.decompress(made["std.out"]) == b"0\n1\n"


def test_a_tar_gives_way_to_an_output_of_its_name(server, pilot):
    made = results(server, merge(parts({"x": b"\0", "x.tar": b"own"}, {"x": b"\1"})))
    assert (made["x.tar"], untar(made["x.tar.tar"])) == (b"own", {"000000/x": b"\0", "000001/x": b"\1"})


@pytest.mark.parametrize(
    ("path", "made_as", "content", "expected"),
    [
        ("d/o.txt", "d/o.txt", b"1\n", {"d/o.txt": b"1\n"}),
        ("o.txt", "**/*.txt", b"1\n", {"d/o.txt": b"1\n"}),
        ("e/o.txt", "e/o.txt", b"1\n", {"d/o.txt": b"1\n", "e/o.txt": b"1\n"}),
        ("d/o.txt", "*/o.txt", b"2\n", {"d/o.txt": b"1\n", "data/d/o.txt": b"2\n"}),
    ],
)
def test_a_file_in_the_sandbox_and_the_catalogue_is_merged_once(
    path, made_as, content, expected, server, pilot
):
    items = parts({"d/o.txt": b"1\n"})
    items.insert(1, item(f"inputs/0/{path}", content, part=0, made_as=[made_as]))
    assert results(server, merge(items)) == expected


def test_a_log_is_no_data_when_outputs_were_declared(server, pilot):
    items = parts({"a": b"4\n", "job.info": b"7\n"}, {"std.out": b"1000\n"}, {"a": b"6\n"})
    job = merge(items, has_outputs=True) | shell("xargs cat < $DIRAC_WMS_INPUT_LIST")
    assert results(server, job) == {"std.out": b"4\n6\n"}


@pytest.mark.parametrize(
    ("given", "script", "sent"),
    [
        (["a"], ": > a; : > merge.log", ["a"]),
        (["a"], ": > count", []),
        (["a", "d/b"], "mkdir d; : > a; : > d/b", ["a", "d/b"]),
        (["a"], ": > sum; : > plot.png", []),
        (["a", "b"], ": > ratio", []),
        (["a"], "echo 5", []),
        (["std.out"], "echo 5", ["std.out"]),
    ],
)
def test_a_lower_program_sends_only_what_stands_for_its_inputs(given, script, sent, server, pilot):
    items = parts(*[dict.fromkeys(given, b"1")] * 2)
    report = server.run(merge(items, is_lower=True, has_outputs=given != ["std.out"]) | shell(script))
    assert report["outcome"] == "succeeded"
    assert list(untar(server.file(report, "output")) if "output" in report.get("files", {}) else ()) == sent


def test_a_recipe_for_a_pattern_goes_before_the_built_in_rule(server, pilot):
    recipes = [["*.num", 'xargs cat < $DIRAC_WMS_INPUT_LIST | paste -sd+ > "$DIRAC_WMS_OUTPUT"']]
    items = parts(*({"d/a.num": b"%d\n" % n, "b": b"%d" % n} for n in range(2)))
    assert results(server, merge(items, recipes=recipes)) == {"d/a.num": b"0+1\n", "b": b"0\n1\n"}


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
    assert made == {"a": b"\1\0", "d/b": b"21", "std.out": b"x\n", "std.err": b"chatter\n" * 2}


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
    job = merge(parts(*[{"d/a": b"1", "b": b"2", "c": b"\0"}] * 2), output_data=["LFN:/x/a", "sub/c"])
    assert results(server, job) == {"b": b"2\n2\n"}
    assert [file["name"] for file in server.offered[1]] == ["d/a", "c.tar"]


def test_a_merge_outlives_the_pilots_file(server, start, zipapp):
    start()
    server.run(shell("true"))
    os.rename(zipapp, f"{zipapp}.away")
    try:
        assert results(server, merge(parts({"a": b"1"}))) == {"a": b"1"}
    finally:
        os.rename(f"{zipapp}.away", zipapp)
