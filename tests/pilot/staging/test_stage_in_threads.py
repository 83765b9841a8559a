"""The pilot changes its working directory to start a payload, while other threads stage inputs in."""

import itertools
import os
from pathlib import Path
from unittest.mock import Mock

from dirac_wms.pilot.host.scratch import Scratch
from dirac_wms.pilot.payload.workspace import Workspace
from dirac_wms.pilot.staging.stage_in import Fetcher, StageIn


def test_an_input_lands_in_its_place_whatever_the_working_directory(tmp_path, monkeypatch):
    workspace = Workspace(Scratch(str(tmp_path)), {"job": 1, "attempt": 1})
    workspace.create()
    os.mkdir(workspace.staging)

    def fetch(fetcher, install):
        Path(fetcher.arrival).write_text("data")
        install({"name": "/raw/a", "path": "a"})

    with monkeypatch.context() as patch:
        patch.setattr(Fetcher, "run", fetch)
        patch.setattr(os, "getcwd", itertools.cycle(["/", "/another/job"]).__next__)
        StageIn(workspace, Mock(), Mock(), Mock(), False).run(Mock(begin=lambda item: []))
    assert Path(workspace.folder, "a").read_text() == "data"
