import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest

from dirac_wms.cli.replay import Replay
from dirac_wms.core.errors import BadInput
from tests.support.accounts import installed


@pytest.fixture
def open_folder():
    """Unlike pytest's, another account can reach it."""
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        yield Path(folder)


def replay(folder, owner=None, **job):
    """The exit code and the logs of an attempt that has no inputs, and so needs no server."""
    again = Replay(
        {"Site": "A", "Inputs": [], "Assignment": {"job": 7, "attempt": 2, "cores": 1, **job}}, folder
    )
    line, logs = again.prepare(None), []
    if owner:
        subprocess.run(["chown", "-R", owner, folder], check=True)
        line = line._replace(
            program="/usr/bin/setpriv", arguments=["setpriv", f"--reuid={owner}", *line.arguments]
        )
    return again.run(line, logs.append), b"".join(logs).decode()


def test_a_payload_can_call_the_job_command_though_nobody_listens(tmp_path):
    script = "set -e; dirac-wms-job status halfway; echo $DIRAC_WMS_JOB_ID.$DIRAC_WMS_ATTEMPT; kill $$"
    assert replay(tmp_path, executable="sh", arguments=["-c", script]) == (143, "7.2\n")


@pytest.mark.server
def test_a_job_with_a_container_is_replayed_in_it(open_folder, monkeypatch):
    """The image is a folder with this machine's shell, and a file that only it has."""
    image = open_folder / "image"
    for path in ["/bin/sh", *re.findall(r"/\S+", subprocess.check_output(["ldd", "/bin/sh"], text=True))]:
        (image / path[1:]).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, image / path[1:])
    for name in ("dev", "proc", "sys", "tmp", "etc", "var/tmp"):
        (image / name).mkdir(parents=True)
    (image / "mark").write_text("inside\n")
    job = {
        "executable": "sh",
        "arguments": ["-c", 'read mark < /mark; echo "$mark $X"'],
        "container": str(image),
    }
    monkeypatch.setenv("PATH", str(open_folder))
    with pytest.raises(BadInput, match="no apptainer on PATH"):
        replay(open_folder, **job)
    monkeypatch.setenv("PATH", f"{os.path.dirname(installed('apptainer'))}:{os.defpath}")
    monkeypatch.setenv("HOME", str(open_folder))
    # This build of Apptainer is for unprivileged accounts.
    assert replay(open_folder, None if os.geteuid() else "nobody", **job, environment={"X": "a 'b'"}) == (
        0,
        "inside a 'b'\n",
    )
