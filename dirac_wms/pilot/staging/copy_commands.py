"""Runs the site's copy commands."""

from __future__ import annotations

import contextlib
import os
import queue
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Protocol

from dirac_wms.pilot.common.errors import BadCopy, Hiccup, Miss, Verdict
from dirac_wms.pilot.common.loop import Loop
from dirac_wms.pilot.host.procfs import MARKER
from dirac_wms.pilot.host.supervisor import Supervisor, Tree
from dirac_wms.pilot.payload.command import Command
from dirac_wms.pilot.staging.server_files import ServerFiles

_XRDCP = ["xrdcp", "-f", "-s", "-p", "{source}", "{target}"]
_USUAL = {
    **dict.fromkeys(("root", "roots", "xroot"), _XRDCP),
    "gsiftp": ["globus-url-copy", "-cd", "{source}", "{target}"],
}
_PATIENCE_SECONDS = 300.0
_SLOWEST_BYTES_PER_SECOND = 1e6
_GRACE_SECONDS = 0.5
_SAID_BYTES = 4096
# Only the far end's own messages count: a missing certificate is "No such file" too.
_NOT_THERE = r"\[3011\]|PATH_NOT_FOUND|(?m:^5[05]0[- ].*No such file)"


class Run(Protocol):
    """One run of a copy command."""

    def start(self, command: Command, folder: str, streams: tuple[int, int, int]) -> None: ...

    def wait(self, seconds: float) -> int | Exception | None:
        """The exit code, or why it didn't start, or None while it runs."""

    def finish(self) -> None:
        """Returns once its processes are gone."""


class Copier:
    """Its methods block, and raise a Miss."""

    def __init__(self, new_run: Callable[[], Run], commands: Mapping[str, list[str]]) -> None:
        self._new_run = new_run
        self._commands = commands

    def fetch(self, url: str, path: str, size: int | None, folder: str, server_files: ServerFiles) -> None:
        words = self._words(url, server_files, source=url, target=_local(url, path))
        code, said = self._run(words, path, size, folder, server_files)
        if code and re.search(_NOT_THERE, said):
            raise BadCopy("it is not there")
        _require_success(words, code, said, path)
        if not os.path.isfile(path):
            raise Miss(f"{words[0]} wrote no file")

    def send(self, path: str, url: str, size: int, folder: str, server_files: ServerFiles) -> None:
        words = self._words(url, server_files, source=_local(url, path), target=url)
        _require_success(words, *self._run(words, path, size, folder, server_files), path)

    def _words(self, url: str, server_files: ServerFiles, **sides: str) -> list[str]:
        words = self._commands.get(_scheme(url))
        if not words and server_files.relay:
            # The usual ones would try for minutes. A site that gives its own knows that it gets through.
            raise Miss(f"the agent's relay can't carry {_scheme(url)[:20]} URLs")
        words = words or _USUAL.get(_scheme(url))
        if not words:
            raise Miss(f"this CE has no copy command for {_scheme(url)[:20]} URLs")
        return [re.sub(r"\{(source|target)\}", lambda mark: sides[mark[1]], word) for word in words]

    def _run(
        self, words: list[str], path: str, size: int | None, folder: str, server_files: ServerFiles
    ) -> tuple[int, str]:
        """The exit code and the end of the output. None of its processes outlives this call."""
        program = shutil.which(words[0])
        if program is None:
            raise Miss(f"{words[0]} is not installed on the worker")
        # The marker lets the guardian find it.
        command = Command(program, words, {**os.environ, MARKER: folder})
        with open(os.devnull, "rb") as nothing, tempfile.TemporaryFile(dir=folder) as log:
            run = self._new_run()
            run.start(command, folder, (nothing.fileno(), log.fileno(), log.fileno()))
            try:
                ending = _watch(run, path, size, server_files)
            finally:
                run.finish()
            if ending is None:
                raise Miss(f"{words[0]} timed out")
            if isinstance(ending, Exception):
                raise Miss(f"{words[0]} can't be run: {Verdict.of_error(ending, 'start it').message}")
            log.seek(max(0, os.fstat(log.fileno()).st_size - _SAID_BYTES))
            return ending, log.read().decode(errors="replace")


class SupervisedRun:
    """Lets another thread have a process started by the supervisor, which reaps every child of a pilot."""

    def __init__(self, loop: Loop, supervisor: Supervisor) -> None:
        self._loop = loop
        self._supervisor = supervisor
        self._tree: Tree | None = None
        self._endings: queue.SimpleQueue[int | Exception] = queue.SimpleQueue()
        self._ending: int | Exception | None = None

    def start(self, command: Command, folder: str, streams: tuple[int, int, int]) -> None:
        def spawn() -> None:
            try:
                self._tree = self._supervisor.start(command, folder, streams, self._exited)
            except (Verdict, OSError) as error:
                self._endings.put(error)

        self._loop.soon(spawn)

    def wait(self, seconds: float | None) -> int | Exception | None:
        if self._ending is None:
            with contextlib.suppress(queue.Empty):
                self._ending = self._endings.get(timeout=seconds)
        return self._ending

    def finish(self) -> None:
        if self._ending is None:
            self._loop.soon(self._stop)
            self.wait(None)

    def _stop(self) -> None:
        if self._tree:
            self._supervisor.stop(self._tree, _GRACE_SECONDS)

    def _exited(self) -> None:
        assert self._tree and self._tree.status is not None
        code = os.waitstatus_to_exitcode(self._tree.status)
        self._endings.put(128 - code if code < 0 else code)


def _watch(run: Run, path: str, size: int | None, server_files: ServerFiles) -> int | Exception | None:
    """None if it ran out of time. A download of unknown size has time for as long as it grows."""
    deadline = time.monotonic() + _PATIENCE_SECONDS + (size or 0) / _SLOWEST_BYTES_PER_SECOND
    seen = 0
    while (ending := run.wait(0.1)) is None and time.monotonic() < deadline:
        server_files.check()
        with contextlib.suppress(OSError):
            if size is None and (now := os.stat(path).st_size) > seen:
                seen, deadline = now, time.monotonic() + _PATIENCE_SECONDS
    return ending


def _require_success(words: list[str], code: int, said: str, path: str) -> None:
    if code:
        lines = [line for line in map(str.strip, said.splitlines()) if line and not line.endswith(" End.")]
        # A URL's query may hold a credential.
        last = re.sub(r"\?\S+", "", lines[-1].replace(path, "the file"))[:200] if lines else ""
        raise Hiccup(f"{words[0]} exited with code {code}" + (f": {last}" if last else ""))


def _scheme(url: str) -> str:
    return url.partition(":")[0].lower()


def _local(url: str, path: str) -> str:
    return Path(path).as_uri() if _scheme(url) == "gsiftp" else path
