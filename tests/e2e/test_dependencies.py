"""DependsOn, gLite's collections and DAGs, and AliEn's splits."""

import pytest

pytestmark = pytest.mark.e2e


def logs(grid, parent):
    grid.cli("wait", parent)
    return [grid.client.log(job["JobID"]).decode() for job in grid.subjobs(parent)]


def test_a_job_fails_with_its_dependency_and_comes_back_with_it(grid):
    first = grid.submit(
        grid.script_job(f"[ $DIRAC_WMS_ATTEMPT = 2 ] && echo made > {grid.work}/made"), "--hold"
    )
    second = grid.submit(grid.script_job(f"cat {grid.work}/made", f"DependsOn = {{{first}}};"))
    scan = grid.submit(grid.script_job(f"cat {grid.work}/made", f"DependsOn = {{{second}}}; Parameters = 2;"))
    assert grid.await_reason(second, f"job {first}")["Status"] == "Ready"
    grid.cli("release", first)
    job, parent = grid.json("wait", second, scan, code=1)
    assert f"job {first}, which failed" in job["MinorStatus"] and job["Attempts"] == 0
    assert f"job {second}, which failed" in parent["MinorStatus"]

    grid.cli("reschedule", first)
    grid.await_state(scan, "Outputready")
    assert [grid.output(second), *logs(grid, scan)] == ["made\n"] * 3


def test_a_collections_nodes_inherit_from_the_root(grid):
    grid.write("nodes/text", "from a file\n")
    grid.write("nodes/b.jdl", 'Executable = "/bin/cat"; Arguments = "text"; InputSandbox = "text";')
    text = (
        'Type = "Collection"; Executable = "/bin/echo"; Nodes = {[Arguments = "a"], [file = "nodes/b.jdl"]};'
    )
    assert logs(grid, grid.submit(text)) == ["a\n", "from a file\n"]


def test_a_dag_passes_outputs_between_its_nodes_and_sites(grid):
    def output(node):
        return f"root.nodes.{node}.description.OutputSandbox[0]"

    text = f"""Type = "DAG"; Executable = "/bin/sh"; Nodes = [
        d = [description = [Arguments = {{"-c", "cat up down"}};
                            InputSandbox = {{{output("b")}, {output("c")}}}]];
        b = [description = [Arguments = {{"-c", "sort raw > up"}}; InputSandbox = {{{output("a")}}};
                            OutputSandbox = {{"up"}}; Site = "south"]];
        c = [description = [Arguments = {{"-c", "sort -r raw > down"}}; InputSandbox = {{{output("a")}}};
                            OutputSandbox = {{"down"}}]];
        a = [description = [Arguments = {{"-c", "(echo 2; echo 3; echo 1) > raw"}};
                            OutputSandbox = {{"raw"}}; Site = "north"]];
    ]; Dependencies = {{ {{a, {{b, c}}}}, {{{{b, c}}, d}} }};"""
    assert logs(grid, grid.submit(text))[0].split() == list("123321")


def test_a_cycle_is_refused_by_name(grid):
    text = """Type = "DAG"; Executable = "/bin/true"; Dependencies = { {hen, egg}, {egg, hen} };
        Nodes = [hen = [description = [Arguments = "1"]]; egg = [description = [Arguments = "2"]]];"""
    error = grid.cli("submit", grid.write("loop.jdl", text), code=2).stderr
    assert all(word in error for word in ("cycle", "hen", "egg"))


def test_aliens_production_split_counts_through_its_range(grid):
    text = 'Executable = "/bin/echo"; Split = "production:8-$1"; SplitArguments = "run #alien_counter_03i#";'
    assert logs(grid, grid.submit(text, "--arg", 10)) == ["run 008\n", "run 009\n", "run 010\n"]


@pytest.mark.parametrize(
    ("split", "expected"),
    [("file", ["a.root a", "b.root b", "c.root c"]), ("se", ["a.root a c", "b.root b"])],
)
def test_aliens_splits_by_input(grid, split, expected):
    for name, element in (("a", "north-disk"), ("b", "south-disk"), ("c", "north-disk")):
        grid.put(f"/alice/{name}.root", f"{name}\n", element)
    attributes = f"""Split = "{split}"; SplitArguments = "#alienfirstfilename#";
        InputData = {{"LF:/alice/a.root", "LF:/alice/b.root", "LF:/alice/c.root"}};"""
    parent = grid.submit(grid.script_job('echo $1 $(xargs cat < "$DIRAC_WMS_INPUT_LIST")', attributes))
    assert sorted(log.strip() for log in logs(grid, parent)) == expected
