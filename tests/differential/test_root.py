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
    root_python("-c", HISTOGRAMS, cwd=folder)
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
