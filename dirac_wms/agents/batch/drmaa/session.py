"""A DRMAA session in a child process. A library allows one to a process, and its calls can hang or crash."""

import contextlib
import json
import os
import re
import select
import subprocess
import sys
import threading
from collections.abc import Mapping
from typing import Any

from dirac_wms.agents.batch.errors import BatchError, Rejected, Uncertain

_WORKER = "dirac_wms.agents.batch.drmaa.worker"
# Debian's libdrmaa links jemalloc, which can be loaded only with spare thread-local storage.
_SPARE_TLS = "glibc.rtld.optional_static_tls=16384"
_SIGN_OFF_SECONDS = 3
_UNLOADED = re.compile(r"DRMAA open: (ModuleNotFound|Runtime|OS)Error")
_ADVICE = "it needs `pip install 'dirac-wms[drmaa]'`, and options.library or DRMAA_LIBRARY_PATH"


class Session:
    """Thread-safe, with one call at a time. It opens on first use, and again after it was lost."""

    def __init__(self, contact: str, variables: Mapping[str, str], seconds: float) -> None:
        self._contact = contact
        self._variables = variables
        self._seconds = seconds
        self._turn = threading.Lock()
        self._process: subprocess.Popen[bytes] | None = None
        self._closed = False
        self._system = ""

    def system(self) -> str:
        """The batch system's name, from a new session, which shows that it answers now."""
        with self._turn:
            self._end()
            self._open()
            return self._system

    def call(self, method: str, *arguments: object) -> Any:
        """Runs a method of the worker. Raises Rejected if it certainly did nothing, and else Uncertain."""
        with self._turn:
            return self._exchange(self._open(), method, *arguments)

    def close(self) -> None:
        self._closed = True
        if self._turn.locked() and (process := self._process):
            process.kill()
        with self._turn:
            self._end()

    def _open(self) -> subprocess.Popen[bytes]:
        if self._closed:
            raise Rejected("the agent is stopping")
        if self._process and self._process.poll() is None:
            return self._process
        self._end()
        variables = {name: value for name, value in os.environ.items() if not name.startswith("DIRAC_WMS_")}
        variables |= self._variables
        variables["GLIBC_TUNABLES"] = ":".join(filter(None, [_SPARE_TLS, variables.get("GLIBC_TUNABLES")]))
        try:
            self._process = process = subprocess.Popen(
                [sys.executable, "-P", "-m", _WORKER, str(self._seconds + 1)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                bufsize=0,
                env=variables,
                start_new_session=True,
            )
            self._system = self._exchange(process, "open", self._contact)
        except (OSError, BatchError) as error:
            self._end()
            raise Rejected(f"{error}; {_ADVICE}" if _UNLOADED.match(str(error)) else str(error)) from None
        return process

    def _exchange(self, process: subprocess.Popen[bytes], method: str, *arguments: object) -> Any:
        assert process.stdin and process.stdout
        line, cause = b"", "the library crashed, or was stopped"
        with contextlib.suppress(BrokenPipeError):
            process.stdin.write(json.dumps([method, *arguments]).encode() + b"\n")
            waiting = select.poll()
            waiting.register(process.stdout, select.POLLIN)
            if waiting.poll(self._seconds * 1000):
                # An answer is one write, and short enough for a pipe to keep whole.
                line = process.stdout.read(select.PIPE_BUF)
            else:
                cause = f"no answer in {self._seconds:g} s"
                process.kill()
        if not line.endswith(b"\n"):
            self._end()
            raise Uncertain(f"DRMAA {method}: {cause}")
        answer = json.loads(line)
        if "error" not in answer:
            return answer["value"]
        if answer["refused"]:
            raise Rejected(f"DRMAA {method}: {answer['error']}")
        # A session may not outlive its server's restart.
        self._end()
        raise Uncertain(f"DRMAA {method}: {answer['error']}")

    def _end(self) -> None:
        if process := self._process:
            self._process = None
            # At the end of its input it signs off, which frees one of the server's few places for sessions.
            try:
                process.communicate(timeout=_SIGN_OFF_SECONDS)
            except subprocess.TimeoutExpired:
                process.kill()
                process.wait()
