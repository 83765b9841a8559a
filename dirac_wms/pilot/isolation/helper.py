"""Starts the pilot's helper processes, from a compiled copy of the modules that they need."""

from __future__ import annotations

import importlib.util
import marshal
import os
import pkgutil
import signal
import socket
import sys
import threading
from collections.abc import Callable

from dirac_wms.pilot.host.procfs import MARKER
from dirac_wms.pilot.host.signals import send_signal
from dirac_wms.pilot.host.spawn import DEFAULT_PATH
from dirac_wms.pilot.isolation.entry import ANSWER_MARK, PACKET_BYTES

_ENTER = "from sys import *; path[:0] = argv[1:2]; import dirac_wms.pilot.isolation.entry as e; e.main()"
_HOST_MODULES = ("cut_short", "filters", "kernel", "procfs", "safe_fs", "signals", "spawn")
_OWN_MODULES = (
    *("entry", "landlock", "launcher", "rules", "seccomp"),
    *("survey", "walk", "folder_reader", "id_mapping", "sockets"),
)
_METHOD_MODULES = {"namespaces": ["namespaces"], "bubblewrap": [], "landlock": ["broker"]}
_READY_SECONDS = 120.0
_SAID_CHARACTERS = 300


class Helpers:
    """For any thread."""

    def __init__(self, method: str, scratch: str) -> None:
        self.code = f"{scratch}/launcher"
        # Told of each process that is started, since that is no payload's.
        self.on_spawn: Callable[[int], object] = lambda _: None
        self._method = method
        self._scratch = scratch
        self._compiling = threading.Lock()

    def words(self, task: str, plan_path: str) -> list[str]:
        """A command that runs `entry.main`."""
        with self._compiling:
            if not os.path.exists(self.code):
                self._compile()
        return [sys.executable, "-I", "-S", "-X", "utf8", "-c", _ENTER, self.code, task, plan_path]

    def start(self, words: list[str]) -> tuple[int, socket.socket]:
        """Waits for its first answer, and returns its id and a socket to it. It raises an OSError."""
        # A Python from an environment module may not start without its libraries.
        kept = {name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}
        near, far = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        try:
            with far:
                pid = os.posix_spawn(
                    words[0],
                    words,
                    {"PATH": DEFAULT_PATH, MARKER: self._scratch, **kept},
                    file_actions=[(os.POSIX_SPAWN_DUP2, far.fileno(), stream) for stream in range(3)],
                    setpgroup=0,
                    # A batch system signals every process of a pilot, and it is for the pilot to end these.
                    setsigmask=signal.valid_signals(),
                )
            self.on_spawn(pid)
            self._await_answer(pid, near)
        except OSError:
            near.close()
            raise
        return pid, near

    def _await_answer(self, pid: int, line: socket.socket) -> None:
        said = b""
        line.settimeout(_READY_SECONDS)
        try:
            while not (packet := line.recv(PACKET_BYTES)).startswith(ANSWER_MARK):
                if not packet:
                    last = said.decode(errors="replace").strip().rpartition("\n")[2]
                    raise OSError(last.replace(self._scratch, "...")[:_SAID_CHARACTERS] or "it was killed")
                said += packet
        except socket.timeout:
            send_signal([pid], signal.SIGKILL)
            raise OSError(f"it was not ready after {_READY_SECONDS:g} s") from None
        line.setblocking(False)

    def _compile(self) -> None:
        """Once, since a zipapp's modules are compiled again by every process that loads them."""
        package = f"{self.code}.part/dirac_wms/pilot"
        for folder in ("host", "isolation"):
            os.makedirs(f"{package}/{folder}", exist_ok=True)
        own = (f"isolation/{name}" for name in (*_OWN_MODULES, *_METHOD_MODULES[self._method]))
        for name in (*(f"host/{name}" for name in _HOST_MODULES), *own):
            source = pkgutil.get_data("dirac_wms.pilot", f"{name}.py") or b""
            code = marshal.dumps(compile(source, f"{name}.py", "exec", dont_inherit=True))
            with open(f"{package}/{name}.pyc", "wb") as file:
                file.write(importlib.util.MAGIC_NUMBER + bytes(12) + code)
        os.rename(f"{self.code}.part", self.code)
