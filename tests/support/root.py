"""The real ROOT and Pythia, which scripts/install-root installs."""

import os
import subprocess
from pathlib import Path

from tests.support.needs import missing

BIN = Path(os.environ.get("ROOT_PREFIX", "/opt/dirac-wms-test/root"), "bin")


def root_path():
    """A PATH that has `hadd`, and a `python` with ROOT and Pythia."""
    if not (BIN / "hadd").exists():
        missing("ROOT", "run scripts/install-root")
    return f"{BIN}:/usr/bin:/bin"


def root_python(*words, cwd):
    """What that Python prints."""
    command = [BIN / "python", *map(str, words)]
    done = subprocess.run(command, cwd=cwd, env={"PATH": root_path()}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done.stdout
