"""What a test does when something that it needs isn't on this machine."""

import os
import shutil
import socket
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]


def missing(what, how):
    """Skips, saying how to get `what`. With DIRAC_WMS_TEST_ALL=1, as in CI, it fails instead."""
    message = f"{what} is not installed: {how}"
    if os.environ.get("DIRAC_WMS_TEST_ALL") == "1":
        pytest.fail(message)
    pytest.skip(message)


def program(name, how):
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin") or missing(name, how)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
