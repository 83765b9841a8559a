"""The process that stays in a sandbox and starts one owner's payloads there, one after another.

It talks with the pilot on its standard input, a socket of packets. Its payloads can't trace it, so when it
says that a payload has ended, no process that could change the job's files is left.
"""

from __future__ import annotations

import marshal
import os
import select
import signal
import socket
import struct
from typing import Any

from dirac_wms.pilot.host import filters, kernel, procfs, safe_fs, spawn
from dirac_wms.pilot.host.signals import signal_all
from dirac_wms.pilot.isolation import seccomp
from dirac_wms.pilot.isolation.entry import ANSWER_MARK, PACKET_BYTES
from dirac_wms.pilot.isolation.rules import changed

# The pilot's commands. A start that is too large for a packet names a file that holds it.
START, START_FROM_FILE, SIGNAL = range(3)
# The answers.
READY, REAPED, ENDED, NOT_STARTED = range(4)
# What a payload that was not started lacked.
INPUT, PROGRAM = range(2)

_LOOK_MILLISECONDS = 20


def serve(plan: dict[str, Any]) -> None:
    """Returns when the pilot has closed its end."""
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    kernel.drop_privileges()
    if plan["closes_abstract_sockets"]:
        from dirac_wms.pilot.isolation.landlock import close_abstract_sockets

        close_abstract_sockets()
    seccomp.close_keyrings(and_unix_sockets=plan["closes_unix_sockets"])
    kernel.adopt_orphans()
    kernel.forbid_tracing()
    if path := next(changed(plan["marks"]), ""):
        raise OSError(0, "it was changed while the sandbox was made", path)
    launcher = _Launcher(plan["temporary"])
    try:
        launcher.run()
    finally:
        signal_all(_descendants, signal.SIGKILL)


class _Launcher:
    def __init__(self, temporary: list[str]) -> None:
        self._pilot = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET, fileno=0)
        self._nothing = os.open(os.devnull, os.O_RDONLY)
        # What is there at first are mount points.
        self._temporary = {folder: set(os.listdir(folder)) for folder in temporary}
        # All signals are blocked, so this is the only way in which one is heard.
        wanted = struct.pack("Q", 1 << signal.SIGCHLD - 1).ljust(128, b"\0")
        self._deaths = kernel.call("signalfd", -1, wanted, os.O_CLOEXEC)
        self._leader = 0
        self._status: int | None = None
        self._cpu_seconds = 0.0
        self._largest_kb = 0
        self._filters = filters.Filters()

    def run(self) -> None:
        poller = select.poll()
        poller.register(self._pilot, select.POLLIN)
        poller.register(self._deaths, select.POLLIN)
        self._answer(READY)
        while True:
            ready = dict(poller.poll(None if self._status is None else _LOOK_MILLISECONDS))
            if self._deaths in ready:
                os.read(self._deaths, 4096)
            if self._leader:
                self._reap()
            if self._pilot.fileno() in ready and not self._obey():
                return

    def _obey(self) -> bool:
        data, extras, _, _ = self._pilot.recvmsg(PACKET_BYTES, socket.CMSG_SPACE(12), socket.MSG_CMSG_CLOEXEC)
        if not data:
            return False
        order, *details = marshal.loads(data)
        if order == START_FROM_FILE:
            with open(details[0], "rb") as file:
                order, *details = marshal.load(file)
        if order == START:
            self._start(list(memoryview(extras[0][2]).cast("i")), *details)
        elif self._leader:
            signal_all(_descendants, *details)
        return True

    def _start(self, streams: list[int], line: tuple[Any, ...], folder: str, stdin: str) -> None:
        """Without a stream for it, the payload's input is the file `stdin`, or else empty."""
        command, step = spawn.Command(*line), INPUT
        try:
            if stdin:
                streams.insert(0, os.open(os.path.join(folder, stdin), os.O_RDONLY | os.O_NONBLOCK))
                os.set_blocking(streams[0], True)
            step = PROGRAM
            os.chdir(folder)
            if program := _find(command):
                if program != command.program:
                    command = spawn.Command(program, [program, *command.arguments[1:]], command.environment)
                self._leader = spawn.start(command, [self._nothing, *streams][-3:])
            else:
                self._answer(NOT_STARTED, step, False, "")
        except (OSError, ValueError) as error:
            self._answer(NOT_STARTED, step, *spawn.explain(error, command.program if step == PROGRAM else ""))
        finally:
            for stream in streams:
                os.close(stream)

    def _reap(self) -> None:
        before = self._cpu_seconds
        try:
            while (child := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, usage = child
                self._cpu_seconds += usage.ru_utime + usage.ru_stime
                self._largest_kb = max(self._largest_kb, usage.ru_maxrss)
                if pid == self._leader and self._status is None:
                    self._status = status
        except ChildProcessError:
            self._end()
            return
        if self._cpu_seconds > before:
            self._answer(REAPED, self._cpu_seconds)
        if self._status is not None:
            signal_all(self._leftovers, signal.SIGKILL)

    def _leftovers(self) -> list[int]:
        """Without the filters that may go on for now."""
        found = _descendants()
        spared = self._filters.among(found)
        return [pid for pid in found if pid not in spared]

    def _end(self) -> None:
        is_clean = all(map(self._sweep, self._temporary))
        left = self._filters.unfinished, self._filters.written
        self._answer(ENDED, self._status, self._cpu_seconds, self._largest_kb, is_clean, left)
        self._leader, self._status, self._cpu_seconds, self._largest_kb = 0, None, 0.0, 0
        self._filters = filters.Filters()

    def _sweep(self, folder: str) -> bool:
        """Whether it is as it was at first, afterwards."""
        try:
            if not (litter := set(os.listdir(folder)) - self._temporary[folder]):
                return True
            for name in litter:
                safe_fs.remove_tree(f"{folder}/{name}")
            return set(os.listdir(folder)) == self._temporary[folder]
        except OSError:
            return False

    def _answer(self, *words: Any) -> None:
        self._pilot.send(ANSWER_MARK + marshal.dumps(words))


def _find(command: spawn.Command) -> str:
    """By what the sandbox shows, which is less than the pilot sees."""
    if "/" in command.program:
        return command.program if os.path.isfile(command.program) else ""
    paths = (
        os.path.abspath(os.path.join(each, command.program))
        for each in command.environment["PATH"].split(":")
    )
    return next((path for path in paths if os.access(path, os.X_OK) and os.path.isfile(path)), "")


def _descendants() -> list[int]:
    return procfs.with_descendants([os.getpid()])[1:]
