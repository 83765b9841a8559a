"""The pilot's side of a sandbox: its folder, its launcher, and the payload that runs there."""

from __future__ import annotations

import contextlib
import logging
import marshal
import os
import re
import signal
import socket
import stat
from array import array
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from dirac_wms.pilot.common.errors import Verdict
from dirac_wms.pilot.common.loop import Loop
from dirac_wms.pilot.host import safe_fs
from dirac_wms.pilot.host.process_access import ProcessAccess
from dirac_wms.pilot.host.spawn import Command
from dirac_wms.pilot.host.supervisor import Supervisor, Tree
from dirac_wms.pilot.isolation import launcher, plan
from dirac_wms.pilot.isolation.entry import ANSWER_MARK, PACKET_BYTES
from dirac_wms.pilot.isolation.rules import TEMPORARY, folders_above
from dirac_wms.pilot.isolation.view import View, explain_covers

log = logging.getLogger(__name__)

_PRIVATE_FOLDER = stat.S_IFDIR | 0o700
_ABSOLUTE_PATH = re.compile(r"(?<![\w.])/[\w.+@/-]+")


class Sandbox:
    """It holds one attempt at a time, so no payload runs there while the pilot stages or gathers files.

    A payload may read `root`, and change only what is in `root/own`.
    """

    def __init__(self, root: str, key: Hashable) -> None:
        self.root = root
        self.key = key  # which jobs it may be used for
        self.view: View | None = None  # as its launcher has it, while there is one
        self.needs = plan.Needs()
        self.pid = 0  # of the launcher's parent, which ends after all that is in the sandbox
        self.line: socket.socket | None = None
        self.system = f"{root}/{plan.SYSTEM_FOLDER}"
        self._own = f"{root}/own"
        self._areas = (f"{self._own}/job", f"{self._own}/tmp")
        for folder in (root, self._own, *self._areas):
            os.mkdir(folder, 0o700)
        os.mkdir(f"{root}/{plan.CLOSED_FOLDER}", 0)
        os.mknod(f"{root}/{plan.CLOSED_FILE}", stat.S_IFREG)

    def reset(self) -> None:
        """Before it gets a launcher."""
        self.shut()
        safe_fs.remove_tree(self.system)
        for name in TEMPORARY.values():
            os.makedirs(f"{self.system}/{name}", 0o700)

    def shut(self) -> None:
        """The launcher ends, with all that it has started."""
        if self.line:
            self.line.close()
        self.line = self.view = None

    def is_open(self) -> bool:
        """Ask it between payloads, when a launcher that lives has nothing to say."""
        if self.line and self.view:
            try:
                self.line.recv(1)
            except BlockingIOError:
                return True
            except OSError:
                pass
        self.shut()
        return False

    def start(self, line: Command, folder: str, stdin: str, streams: Sequence[int]) -> None:
        """`streams` are output and error, and before them perhaps the input, in place of the file `stdin`."""
        assert self.line
        order = marshal.dumps((launcher.START, tuple(line), folder, stdin))
        if len(order) > PACKET_BYTES:
            safe_fs.replace_file(self.root, "order", order, 0o600)
            order = marshal.dumps((launcher.START_FROM_FILE, f"{self.root}/order"))
        self.line.sendmsg([order], [(socket.SOL_SOCKET, socket.SCM_RIGHTS, array("i", streams))])

    def follow(self, loop: Loop, supervisor: Supervisor, on_end: Callable[[], object]) -> Confined:
        """The payload that has just been started."""
        return Confined(self, loop, supervisor, on_end)

    def answer(self) -> tuple[Any, ...]:
        """Empty once the launcher has gone. Unless the socket is blocking, it may raise BlockingIOError."""
        while self.line:
            try:
                packet = self.line.recv(PACKET_BYTES)
            except ConnectionError:
                packet = b""
            if packet.startswith(ANSWER_MARK):
                return tuple(marshal.loads(packet[1:]))
            if not packet:
                break
            log.warning("A launcher said: %s", packet.decode(errors="replace").rstrip())
        return ()

    def run(self, line: Command, folder: str, streams: Sequence[int], seconds: float | None = None) -> int:
        """Waits for the payload, and returns its wait status. It raises an OSError or a Verdict."""
        assert self.line
        self.start(line, folder, "", streams)
        self.line.settimeout(seconds)
        while (answer := self.answer()) and answer[0] == launcher.REAPED:
            pass
        if answer and answer[0] == launcher.NOT_STARTED:
            raise _refusal(answer, line.program, "")
        return int(answer[1]) if answer else signal.SIGKILL

    def is_as_new(self, logs: Sequence[str]) -> bool:
        """Once it has removed the files of those names from the job's folder. It is quick."""
        try:
            if any(os.lstat(folder).st_mode != _PRIVATE_FOLDER for folder in (self._own, *self._areas)):
                return False
            for name in logs:
                os.unlink(f"{self._areas[0]}/{name}")
            return len(os.listdir(self._own)) == len(self._areas) and not any(map(os.listdir, self._areas))
        except OSError:
            return False

    def renew(self) -> None:
        """Removes what an attempt has left. It blocks, or raises an OSError."""
        os.chmod(self._own, 0o700)
        for name in os.listdir(self._own):
            safe_fs.remove_tree(f"{self._own}/{name}")
        for name in ("post", "left", "order"):
            safe_fs.remove_tree(f"{self.root}/{name}")
            if os.path.lexists(f"{self.root}/{name}"):
                raise FileExistsError(name)
        for folder in self._areas:
            os.mkdir(folder, 0o700)


def _refusal(answer: tuple[Any, ...], program: str, stdin: str) -> Verdict:
    """For the answer that a payload was not started. The names are as the job gave them."""
    _, step, is_nodes_fault, cause = answer
    if step == launcher.INPUT:
        message = f"StdInput {stdin} can't be read: {cause}"
    elif cause:
        message = f"{program} can't be run: {cause}"
    else:
        where = "" if "/" in program else " is not in the sandbox or on the worker's PATH"
        message = f"No such executable: {program}{where}"
    return Verdict("lost" if is_nodes_fault else "failed", message)


class Confined(ProcessAccess):
    """Reaches one payload through the launcher that has been told to start it."""

    is_launched = True
    not_started: tuple[Any, ...] = ()  # the launcher's answer, if it was that

    def __init__(
        self, sandbox: Sandbox, loop: Loop, supervisor: Supervisor, on_end: Callable[[], object]
    ) -> None:
        super().__init__(helpers=2)  # the launcher and its parent
        assert sandbox.line and sandbox.view
        self._sandbox, self._view = sandbox, sandbox.view
        self._loop = loop
        self._supervisor = supervisor
        self._line: socket.socket | None = sandbox.line
        self.tree: Tree = supervisor.follow(sandbox.pid, sandbox.root, on_end, self)
        loop.watch(self._line.fileno(), self._hear)

    def refusal(self, program: str, stdin: str) -> Verdict:
        return _refusal(self.not_started, program, stdin)

    def advice(self, text: str) -> str:
        """For a payload that has failed, if the text has a path in a folder that the survey gave up on."""
        deciding = {
            next(each for each in (path, *folders_above(path)) if each in self._view.rules)
            for path in _ABSOLUTE_PATH.findall(text)
        }
        covered = [folder for folder in self._view.given_up if folder in deciding]
        return explain_covers(covered) if covered else ""

    def send(self, members: Callable[[], list[int]], number: int) -> None:
        """As an order, which can't overtake the start."""
        if self._line:
            with contextlib.suppress(OSError):
                self._line.send(marshal.dumps((launcher.SIGNAL, int(number))))

    def force(self, pids: list[int]) -> None:
        """The launcher's parent is left to end the rest."""
        super().force([pid for pid in pids if pid != self._sandbox.pid])

    def close(self) -> None:
        if self._line:
            self._let_go(is_reusable=False)

    def _hear(self) -> None:
        try:
            answer = self._sandbox.answer()
        except BlockingIOError:
            return
        tree = self.tree
        if not answer:
            self._let_go(is_reusable=False)
            self._supervisor.lose(tree)
        elif answer[0] == launcher.REAPED:
            tree.reaped_cpu_seconds = answer[1]
        elif answer[0] == launcher.ENDED:
            _, status, tree.reaped_cpu_seconds, tree.largest_process_kb, is_clean, left = answer
            tree.filters.unfinished, tree.filters.written = left
            self._let_go(is_clean)
            self._supervisor.finish(tree, status)
        else:
            self.not_started = answer
            self._let_go(is_reusable=True)
            self._supervisor.finish(tree, 127 << 8)

    def _let_go(self, is_reusable: bool) -> None:
        assert self._line
        self._loop.unwatch(self._line.fileno())
        self._line = None
        if not is_reusable:
            self._sandbox.shut()
