"""Which jobs get the short name of their TMPDIR."""

import os

from dirac_wms.pilot.host import short_path
from dirac_wms.pilot.host.scratch import Scratch
from dirac_wms.pilot.payload.workspace import Workspace


def test_a_job_on_several_nodes_gets_the_name_that_its_other_nodes_can_follow(tmp_path, monkeypatch):
    monkeypatch.setattr(short_path, "_PLACES", (str(tmp_path),))
    (shared := tmp_path / ("shared" * 5)).mkdir()
    short_path.make(str(shared))
    job, scratch = {"job": 7, "attempt": 1}, Scratch(str(shared))
    on_one = Workspace(scratch, job).short_temporary
    on_several = Workspace(scratch, {**job, "node_groups": [{"nodes": 2}]}).short_temporary
    assert on_one != on_several == os.path.realpath(on_one) == f"{shared}/7.1.tmp"
