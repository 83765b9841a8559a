"""What a test does when something that it needs isn't on this machine."""

import os
import shutil
import socket
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parents[2]
_port_holders = []


def missing(what, how):
    """Skips, saying how to get `what`. With DIRAC_WMS_TEST_ALL=1, as in CI, it fails instead."""
    message = f"{what} is not installed: {how}"
    if os.environ.get("DIRAC_WMS_TEST_ALL") == "1":
        pytest.fail(message)
    pytest.skip(message)


def program(name, how):
    return shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin") or missing(name, how)


def port_holder(host="127.0.0.1"):
    """A socket whose port refuses connections until the caller's server listens there, with SO_REUSEADDR.

    While it is open, the kernel gives that port to no other test's server or outgoing connection.
    """
    holder = socket.socket()
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind((host, 0))
    return holder


def free_port():
    """A loopback port that is held until the tests end."""
    _port_holders.append(holder := port_holder())
    return holder.getsockname()[1]
