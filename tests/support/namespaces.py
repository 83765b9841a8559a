"""Network namespaces, for machines that reach only some others. They need root.

with Namespace() as login, Namespace() as worker:
    link(login, "10.1.0.1", worker, "10.1.0.2")
    with entered(login.path):
        ...  # sockets, threads and processes that are made here are the login node's
"""

import contextlib
import ctypes
import os
import secrets
import subprocess

from tests.support.needs import missing, program

_CLONE_NEWNET = 0x40000000
_HOW = "run scripts/install-isolation as root"


class Namespace:
    """A new one with only its loopback, or the one at `path`.

    A new one has no name, and is held by a descriptor. So it goes with its last user, however a test ends.
    """

    def __init__(self, path=None):
        if os.geteuid():
            missing("a network namespace", "its tests need root")
        with entered(path or "/proc/thread-self/ns/net"):
            if not path:
                _call("unshare", _CLONE_NEWNET)
            self._descriptor = os.open("/proc/thread-self/ns/net", os.O_RDONLY)
        self.path = f"/proc/{os.getpid()}/fd/{self._descriptor}"
        self.ip("link set lo up")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.close(self._descriptor)

    def ip(self, *commands):
        with entered(self.path):
            words = [program("ip", _HOW), "-batch", "-"]
            subprocess.run(words, input="\n".join(commands) + "\n", text=True, check=True)


def link(one, address, other, other_address):
    """A cable between them, on a /24 network of its own. Neither forwards. Returns the name of both ends."""
    name = f"wms{secrets.token_hex(4)}"
    one.ip(f"link add {name} type veth peer name {name} netns {other.path}")
    for namespace, own in ((one, address), (other, other_address)):
        namespace.ip(f"address add {own}/24 dev {name}", f"link set {name} up")
    return name


@contextlib.contextmanager
def entered(path):
    """Only this thread moves."""
    with open("/proc/thread-self/ns/net") as home, open(path) as there:
        _call("setns", there.fileno(), _CLONE_NEWNET)
        try:
            yield
        finally:
            _call("setns", home.fileno(), _CLONE_NEWNET)


def _call(name, *arguments):
    if getattr(ctypes.CDLL(None, use_errno=True), name)(*arguments):
        raise OSError(ctypes.get_errno(), f"{name}: {os.strerror(ctypes.get_errno())}")
