"""The batch job that carries a pilot, under real shells."""

import os
import subprocess

import pytest

from dirac_wms.agents.batch.base import BatchJob
from dirac_wms.agents.batch.registry import open_system
from dirac_wms.agents.pilot_job import preamble
from dirac_wms.agents.settings import CeSettings
from tests.support.needs import missing, program


@pytest.mark.parametrize("shell", ["dash", "bash"])
@pytest.mark.parametrize("setup", ["", "PATH=/opt/root/bin:$PATH"])
def test_python_knows_where_it_is_in_a_job_with_no_environment(shell, setup, tmp_path):
    """As under HTCondor. The pilot starts that Python again to confine a job and to merge."""
    if not os.path.exists("/usr/bin/python3"):
        missing("the system's Python", "install python3")
    system = open_system(CeSettings(type="htcondor-ce", options={"host": "ce.test"}, setup=setup))
    ask = """exec "$python" -ISc 'import os, sys; print(sys.executable, os.getenv("PATH"))'"""
    script = system.program(BatchJob(name="dw1", folder=tmp_path, body="\n".join([*preamble(system), ask])))
    words = [program(shell, "install it"), "-c", script]
    said = subprocess.check_output(words, env={}, stdin=subprocess.DEVNULL, cwd=tmp_path, text=True)
    python, path = said.split(" ")
    assert os.path.isabs(python)
    assert all(map(os.path.isabs, path.split(":"))) and path.startswith("/opt/root/bin:") == bool(setup)
