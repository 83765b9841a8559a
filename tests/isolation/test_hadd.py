"""The real `hadd` in a real container."""

from pathlib import Path

import pytest

from tests.pilot.items import parts, untar
from tests.support.accounts import installed
from tests.support.root import BIN, root_python

pytestmark = pytest.mark.server

WRITE = """import ROOT
with ROOT.TFile("h.root", "RECREATE") as file:
    histogram = ROOT.TH1D("h", "", 1, 0, 2)
    histogram.Fill(1), file.Write()
"""
READ = 'import ROOT; file = ROOT.TFile("h.root"); print(file["h"].GetEntries())'


def test_root_files_are_added_in_the_image_with_the_jobs_own_path(accounts, start, tmp_path):
    """Only the image has the folder `/tools`, and only the JDL puts that on the PATH."""
    root_python("-c", WRITE, cwd=tmp_path)
    image = accounts.new_folder(mode=0o755) / "image"
    for name in ("dev", "etc", "proc", "sys", "tmp", "var/tmp"):
        (image / name).mkdir(parents=True)
    (image / "tools").symlink_to(BIN)
    system = [name for name in ("/usr", "/bin", "/lib", "/lib64") if Path(name).exists()]
    bind = [*system, str(BIN.parent), str(image.parent)]
    worker = start("namespaces", isolation={"apptainer": installed("apptainer"), "bind": bind})
    part = {"h.root": (tmp_path / "h.root").read_bytes()}
    report = worker.run(
        {"executable": ""},
        merge={"collect": True},
        items=parts(part, part),
        container=str(image),
        environment={"PATH": "/tools:$PATH"},
    )
    assert report["message"] == "Merged"
    (tmp_path / "h.root").write_bytes(untar(worker.server.file(report, "output"))["h.root"])
    assert root_python("-c", READ, cwd=tmp_path) == "2.0\n"
