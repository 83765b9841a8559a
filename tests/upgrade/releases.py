"""The releases whose state must open with today's code, and a cluster that runs one of them."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.needs import ROOT

# Add each release's commit here.
RELEASES = {"first": "e19025e"}


def check_out(commit, folder):
    done = subprocess.run(["git", "-C", ROOT, "archive", commit, "dirac_wms"], capture_output=True)
    if done.returncode:
        # No installer can bring it, so unlike a missing server this is no failure in CI.
        pytest.skip(f"this copy lacks the commit {commit}: run the tests in a clone with the whole history")
    folder.mkdir(parents=True, exist_ok=True)
    subprocess.run(
        ["tar", "-x", "--no-same-owner", "--no-same-permissions", "-C", folder], input=done.stdout, check=True
    )
    return folder


def use_code(cluster, folder):
    """From now on the cluster's commands run the package in `folder`."""
    cluster.env["PYTHONPATH"] = str(folder)
    words = [sys.executable, "-c", "import dirac_wms; print(dirac_wms.__file__)"]
    found = subprocess.check_output(words, env=cluster.env, cwd=cluster.work, text=True)
    assert Path(found.strip()).parents[1] == folder
