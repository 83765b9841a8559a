"""The folder in which `dirac-wms-job` leaves what a payload has to say. Nothing in it is trusted."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import re

from dirac_wms.pilot.host import safe_fs
from dirac_wms.pilot.payload.workspace import Workspace
from dirac_wms.wire import live
from dirac_wms.wire.live import Answer, CheckIn

log = logging.getLogger(__name__)

_ENTRY = re.compile(rf"(parameter|ask)\.({live.NAME_PATTERN})")
_MOST_ENTRIES = 2 * (live.MAX_PARAMETERS + live.MAX_BARRIERS)


def mailbox_path(workspace: Workspace) -> str:
    return f"{workspace.temporary}/.dirac-wms-job"


class Mailbox:
    """What was once read stays, even if the payload then empties its TMPDIR."""

    def __init__(self, workspace: Workspace) -> None:
        self.status: str | None = None
        self.parameters: dict[str, str] = {}
        self.check_ins: dict[str, CheckIn] = {}
        self._workspace = workspace
        self._tickets = itertools.count(1)

    @property
    def _path(self) -> str:
        return mailbox_path(self._workspace)

    def read(self) -> bool:
        """Whether there is anything new."""
        before = (self.status, dict(self.parameters), dict(self.check_ins))
        try:
            with self._pinned() as here, os.scandir(here) as entries:
                names = sorted(entry.name for entry in itertools.islice(entries, _MOST_ENTRIES))
        except OSError:
            return False
        for name in names:
            with contextlib.suppress(OSError):
                self._take(name)
        return before != (self.status, self.parameters, self.check_ins)

    def answer(self, answer: Answer) -> None:
        """Its first line is the refusal, if any, and the rest is what the command prints."""
        asked = next((each for each in self.check_ins.values() if each["ticket"] == answer["ticket"]), None)
        if asked is None:
            return
        barrier = asked["barrier"]
        del self.check_ins[barrier]
        lines = [answer["refusal"], *(f"{n}\t{message}" for n, message in enumerate(answer["messages"])), ""]
        try:
            with self._pinned() as here:
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(f"{here}/ask.{barrier}")
                safe_fs.replace_file(here, f"answer.{barrier}", "\n".join(lines).encode(), 0o644)
        except OSError as error:
            log.warning("The answer from the barrier %s can't be left in %s: %s", barrier, self._path, error)

    def _take(self, name: str) -> None:
        if name == "status":
            self.status = self._line(name, live.STATUS_BYTES)
        elif match := _ENTRY.fullmatch(name):
            kind, key = match.groups()
            if kind == "ask":
                self._check_in(key, self._line(name, live.MESSAGE_BYTES))
            elif key in self.parameters or len(self.parameters) < live.MAX_PARAMETERS:
                self.parameters[key] = self._line(name, live.VALUE_BYTES)

    def _check_in(self, barrier: str, message: str) -> None:
        known = self.check_ins.get(barrier)
        if known["message"] != message if known else len(self.check_ins) < live.MAX_OPEN_BARRIERS:
            self.check_ins[barrier] = {"ticket": next(self._tickets), "barrier": barrier, "message": message}

    def _line(self, name: str, limit_bytes: int) -> str:
        with open(self._workspace.open_left(f"{self._path}/{name}"), "rb") as file:
            return file.read(limit_bytes).partition(b"\n")[0].removesuffix(b"\r").decode(errors="replace")

    def _pinned(self) -> contextlib.AbstractContextManager[str]:
        top = self._workspace.own or self._workspace.temporary
        return safe_fs.pinned(top, os.path.relpath(self._path, top))
