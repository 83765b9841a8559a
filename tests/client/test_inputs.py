import os

import pytest

from dirac_wms import jdl
from dirac_wms.client.transfer.inputs import Inputs
from dirac_wms.core.errors import BadInput, TooLarge


@pytest.fixture
def inputs(tmp_path, monkeypatch):
    """The inputs of `jobs[1]/job.jdl`, among files of ten bytes that lie under the current folder."""
    monkeypatch.chdir(tmp_path)

    def make(text, *files):
        for name in ("jobs[1]/job.jdl", *files):
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text("0123456789")
        (tmp_path / "jobs[1]/job.jdl").write_text(text)
        return Inputs(jdl.load("jobs[1]/job.jdl"), "jobs[1]/job.jdl")

    return make


def shipped(found):
    return {name: os.path.relpath(path) for entries in found.found.values() for path, name in entries}


def test_the_jdls_folder_comes_before_the_current_one(inputs):
    found = inputs(
        'Executable = "x"; InputSandbox = {"a", "d/b", "*.c"};', "jobs[1]/a", "a", "d/b", "jobs[1]/1.c"
    )
    assert shipped(found) == {"a": "jobs[1]/a", "b": "d/b", "1.c": "jobs[1]/1.c"}
    assert found.missing == []


def test_a_name_is_a_pattern_only_if_no_file_has_it(inputs):
    found = inputs('Executable = "x"; InputSandbox = {"r[1]", "s[1]", "*.none"};', "r[1]", "r1", "s1")
    assert shipped(found) == {"r[1]": "r[1]", "s1": "s1"}
    assert len(found.missing) == 1 and "*.none" in found.missing[0]


@pytest.mark.parametrize(
    ("text", "files", "expected"),
    [
        ('Executable = "bin/go";', ["jobs[1]/bin/go"], {"go": "jobs[1]/bin/go"}),
        ('Executable = "/bin/sh";', [], {}),
        ('Executable = "python3";', ["jobs[1]/python3/a folder"], {}),
        ('Executable = "go"; InputSandbox = "new/go";', ["go", "new/go"], {"go": "new/go"}),
    ],
    ids=["beside", "absolute", "a folder", "listed from elsewhere"],
)
def test_when_the_executable_is_shipped(inputs, text, files, expected):
    assert shipped(inputs(text, *files)) == expected


def test_the_search_stops_once_many_files_are_missing(inputs):
    found = inputs('Executable = "x"; Parameters = 1000000; InputSandbox = "%n.dat";')
    assert len(found.missing) == 21 and "more input files are missing" in found.missing[-1]


def test_names_clash_only_within_one_job(inputs):
    scan = 'Executable = "x"; Parameters = {"a", "b"}; InputSandbox = '
    inputs(scan + '{"%s/cfg", "./%s/cfg"};', "a/cfg", "b/cfg").check_names()
    with pytest.raises(BadInput, match="b/cfg and a/cfg would both be 'cfg'"):
        inputs(scan + '{"%s/cfg", "a/cfg"};').check_names()


def test_the_limit_is_for_each_job(inputs):
    found = inputs(
        'Executable = "x"; Parameters = {"a", "b"}; InputSandbox = {"%s", "c"};', "a", "b/1", "b/2", "c"
    )
    found.check_size(found.measure(), 30)
    with pytest.raises(TooLarge, match=r"has 30 bytes.*largest entry is 'b'"):
        found.check_size(found.measure(), 29)


def test_a_glob_takes_each_file_once_whatever_links_there_are(inputs, tmp_path):
    (tmp_path / "jobs[1]/run1").mkdir(parents=True)
    for name in ("top", "again"):
        (tmp_path / "jobs[1]/run1" / name).symlink_to("..")
    found = inputs('Executable = "x"; InputSandbox = {"**/*.root"};', "jobs[1]/run1/h.root")
    assert [name for _, name in found.found["**/*.root"]] == ["h.root"]


@pytest.mark.parametrize("other", ['"o.txt"', '"LFN:/d/o.txt"', "root.nodes.b.description.OutputSandbox[0]"])
def test_a_predecessors_file_may_not_share_its_name_with_another_input(inputs, other):
    text = f"""Type = "DAG"; Executable = "/bin/true"; Nodes = [
        a = [description = [OutputSandbox = {{"o.txt"}}]];
        b = [description = [OutputSandbox = {{"d/o.txt"}}]];
        c = [description = [InputSandbox = {{root.nodes.a.description.OutputSandbox[0], {other}}}]]];"""
    with pytest.raises(BadInput, match=r"would both be 'o\.txt'"):
        inputs(text, "o.txt").check_names()
