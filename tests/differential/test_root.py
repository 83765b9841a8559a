"""Merges of ROOT files, with the real `hadd`, read back by ROOT itself."""

import json
import tarfile
from pathlib import Path

import pytest

from tests.support.cluster import Cluster
from tests.support.root import root_path, root_python

pytestmark = [pytest.mark.e2e, pytest.mark.server, pytest.mark.xdist_group("root")]

GENERATE = Path(__file__).with_name("generate.py")
READ = """import json, sys, ROOT
for name in sys.argv[1:]:
    file = ROOT.TFile(name)
    print(json.dumps([[[row.event, row.mass, row.pt] for row in file["z"]], list(file["mass"])]))
"""
# Three small files, of which the last has other bins.
HISTOGRAMS = """import ROOT
for number, edges in enumerate([(4, 0, 4), (4, 0, 4), (3, 0.5, 1.7)]):
    with ROOT.TFile(f"{number}.root", "RECREATE") as file:
        histogram = ROOT.TH1D("h", "", *edges)
        histogram.Fill(1)
        file.Write()
"""
# Four parts of each kind, whose histograms can be added.
OBJECTS = """import array, ROOT
for kind in ("label", "vector", "branch", "list"):
    for number in range(4):
        with ROOT.TFile(f"{kind}{number}.root", "RECREATE") as file:
            file.mkdir("d").cd()
            histogram, tree = ROOT.TH1D("h", "", 1, 0, 2), ROOT.TTree("t", "")
            value, counts, items = array.array("i", [number]), ROOT.TVectorD(1), ROOT.TList()
            for name in "xy" if kind == "branch" and number == 3 else "x":
                tree.Branch(name, value, f"{name}/I")
            histogram.Fill(1), tree.Fill(), items.Add(histogram.Clone())
            counts[0] = 100
            ROOT.TNamed("version", "1.2").Write()
            if kind == "vector":
                counts.Write("counts")
            if kind == "list":
                items.Add(counts)
            items.Write("items", ROOT.TObject.kSingleKey)
            items.Clear("nodelete")
            file.Write()
"""
READ_OBJECTS = """import sys, ROOT
folder = (file := ROOT.TFile(sys.argv[1]))["d"]
counts = [key.ReadObj()[0] for key in folder.GetListOfKeys() if key.GetName() == "counts"]
print(folder["h"].GetEntries(), folder["items"].At(0).GetEntries(), [row.x for row in folder["t"]], counts)
"""


@pytest.fixture(scope="module")
def _grid(tmp_path_factory):
    with Cluster(tmp_path_factory.mktemp("root")) as cluster:
        cluster.start_two_sites(slots=1)
        yield cluster


@pytest.fixture
def grid(_grid, tmp_path):
    _grid.work = tmp_path
    return _grid


def test_a_pythia_campaign_equals_one_local_loop(grid):
    parent = grid.submit(
        f"""Executable = "python"; Arguments = "generate.py %(Seed)s %(FirstEvent)s %(NbEvents)s";
        InputSandbox = "{GENERATE}"; Environment = "PATH={root_path()}";
        OutputSandbox = {{"z.root", "z.csv", "z.json"}};
        Splittable = true; FirstEvent = 400; NbEvents = 250; EventsPerJob = 100; MergeFanIn = 2;"""
    )
    root_python(GENERATE, 401, 400, 100, 501, 500, 100, 601, 600, 50, cwd=grid.work)
    assert grid.json("wait", parent)[0]["MinorStatus"] == "Merged"
    assert grid.cli("output", parent).stderr == ""

    merged, local = grid.work / str(parent), grid.work
    assert (merged / "z.csv").read_bytes() == (local / "z.csv").read_bytes()
    events = json.loads((merged / "z.json").read_text())
    assert events == json.loads((local / "z.json").read_text())
    assert len({event["mass"] for event in events}) == 250
    ours, theirs = map(
        json.loads, root_python("-c", READ, merged / "z.root", "z.root", cwd=local).splitlines()
    )
    assert ours == theirs and len(ours[0]) == sum(ours[1]) == 250


@pytest.fixture(scope="module")
def histograms(tmp_path_factory):
    folder = tmp_path_factory.mktemp("histograms")
    root_python("-c", HISTOGRAMS + OBJECTS, cwd=folder)
    whole = (folder / "0.root").read_bytes()
    (folder / "3.root").write_bytes(whole[: len(whole) // 2])
    return folder


@pytest.mark.parametrize(
    ("second", "has_hadd", "reason"),
    [(1, False, "PATH has no hadd"), (2, True, "hadd failed"), (3, True, "hadd failed")],
    ids=["no hadd", "other bins", "cut short"],
)
def test_what_hadd_cant_add_stays_in_parts(grid, histograms, second, has_hadd, reason):
    parent = grid.submit(
        f"""Executable = "/bin/cp"; Arguments = "{histograms}/%s.root h.root"; Parameters = {{0, {second}}};
        Environment = "PATH={root_path() if has_hadd else "/nowhere"}";
        OutputSandbox = "h.root"; Merge = true;"""
    )
    status = grid.json("wait", parent)[0]["MinorStatus"]
    assert status.startswith("Not merged: h.root is left in parts") and reason in status
    assert reason in grid.cli("output", parent).stderr
    with tarfile.open(grid.work / f"{parent}/h.root.tar") as archive:
        parts = [archive.extractfile(part).read() for part in archive]
    assert parts == [(histograms / f"{number}.root").read_bytes() for number in (0, second)]


def merge_objects(grid, histograms, kind, fan_in):
    parent = grid.submit(
        f"""Executable = "/bin/cp"; Arguments = "{histograms}/{kind}%s.root h.root";
        Parameters = {{0, 1, 2, 3}};
        Environment = "PATH={root_path()}"; OutputSandbox = "h.root"; Merge = true; MergeFanIn = {fan_in};"""
    )
    status = grid.json("wait", parent)[0]["MinorStatus"]
    return status, grid.cli("output", parent).stderr, grid.work / str(parent)


def test_a_label_that_every_part_has_is_no_loss(grid, histograms):
    status, warnings, folder = merge_objects(grid, histograms, "label", 0)
    assert (status, warnings) == ("Merged", "")
    assert root_python("-c", READ_OBJECTS, "h.root", cwd=folder) == "4.0 4.0 [0, 1, 2, 3] []\n"


def test_an_object_that_hadd_cant_add_is_named_and_keeps_every_part_in_a_tree(grid, histograms):
    status, warnings, folder = merge_objects(grid, histograms, "vector", 2)
    assert status.startswith("Partly merged: d/counts in h.root is left with a cycle for each part")
    assert "d/counts in h.root" in warnings
    assert root_python("-c", READ_OBJECTS, "h.root", cwd=folder) == f"4.0 4.0 [0, 1, 2, 3] {[100.0] * 4}\n"


@pytest.mark.parametrize(("kind", "cause"), [("branch", "d/t has other branches"), ("list", "add d/items/")])
def test_a_file_of_which_hadd_would_drop_something_stays_in_parts(grid, histograms, kind, cause):
    status, _, folder = merge_objects(grid, histograms, kind, 0)
    assert status.startswith("Not merged: h.root is left in parts") and cause in status
    with tarfile.open(folder / "h.root.tar") as archive:
        assert len(archive.getnames()) == 4


@pytest.mark.parametrize(("root", "cause"), [("", "hadd but no root"), ("exit 0", "ROOT didn't list")])
def test_a_sum_that_root_cant_check_stays_in_parts(grid, histograms, root, cause):
    grid.write("bin/hadd", f'#!/bin/sh\nPATH={root_path()} exec hadd "$@"\n')
    if root:
        grid.write("bin/root", f"#!/bin/sh\n{root}\n")
    parent = grid.submit(
        f"""Executable = "/bin/cp"; Arguments = "{histograms}/branch%s.root h.root"; Parameters = {{0, 3}};
        Environment = "PATH={grid.work}/bin"; OutputSandbox = "h.root"; Merge = true;"""
    )
    status = grid.json("wait", parent)[0]["MinorStatus"]
    assert status.startswith("Not merged: h.root is left in parts") and cause in status
