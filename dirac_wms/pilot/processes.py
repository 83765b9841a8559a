"""Starts payloads, and keeps hold of every process that they start."""

from __future__ import annotations

import contextlib
import errno
import os
import resource
import signal
import time
from collections.abc import Callable

from dirac_wms.pilot import procfs
from dirac_wms.pilot.command import Command, as_script, interpreter
from dirac_wms.pilot.guardian import send_signal, traces_to
from dirac_wms.pilot.loop import Loop, Timer
from dirac_wms.pilot.verdict import Verdict

_PR_SET_CHILD_SUBREAPER = 36
# Python ignores the first two, and `nohup` or a batch script the others. A payload would inherit that.
_DEFAULT_SIGNALS = (
    *(signal.SIGPIPE, signal.SIGXFSZ),
    *(signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2),
)
_NODE_FAULTS = (errno.ENOMEM, errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.EIO, errno.ETXTBSY)
# A process that is stuck in a dead file system, or has become root, must not hold a slot for ever.
_UNKILLABLE_SECONDS = 10.0


class Tree:
    """A payload's first process, which leads a process group, and all that descend from it."""

    def __init__(self, leader: int, folder: str, on_end: Callable[[], object]) -> None:
        self.leader = leader
        self.folder = folder
        self.on_end = on_end
        self.started_at = time.monotonic()
        self.status: int | None = None  # the leader's wait status, once it has ended
        self.wall_seconds = 0.0
        self.reaped_cpu_seconds = 0.0
        self.largest_process_kb = 0
        self.orphans: set[int] = set()
        self.stopping = False
        self.timer: Timer | None = None


class Supervisor:
    """The pilot adopts its payloads' orphans, so a process can't get away by detaching.

    A tree ends when its leader has, and whatever that left behind has been killed.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._trees: dict[int, Tree] = {}
        # The trees that each orphan may belong to. It lives for as long as one of them does.
        self._suspects: dict[int, list[Tree]] = {}
        self._not_payloads = set(procfs.own_children())
        self._ending: list[Tree] = []
        _adopt_orphans()
        loop.on_signal(signal.SIGCHLD, self._reap)

    def start(
        self, command: Command, folder: str, streams: tuple[int, int, int], on_end: Callable[[], object]
    ) -> Tree:
        """Raises a Verdict, which says nothing of the program's name, if it can't be run."""
        # posix_spawn can't set the child's folder. The other threads use only absolute paths.
        os.chdir(folder)
        try:
            leader = _spawn(command, streams)
        except ValueError:
            raise Verdict("failed", "an argument or an environment variable is malformed") from None
        except OSError as error:
            missing = interpreter(command.program) if error.errno == errno.ENOENT else ""
            cause = f"its interpreter {missing!r} is missing" if missing else str(error.strerror)
            raise Verdict("lost" if error.errno in _NODE_FAULTS else "failed", cause) from None
        finally:
            os.chdir("/")
        self._trees[leader] = Tree(leader, folder, on_end)
        return self._trees[leader]

    def members(self, tree: Tree) -> list[int]:
        self._claim_orphans()
        return procfs.with_descendants([tree.leader, *tree.orphans] if tree.status is None else tree.orphans)

    def stop(self, tree: Tree, grace_seconds: float) -> None:
        """TERM for every process now, and KILL for those that are left after the grace period."""
        if tree.status is not None:
            return
        if not tree.stopping:
            tree.stopping = True
            members = self.members(tree)
            send_signal(members, signal.SIGTERM)
            send_signal(members, signal.SIGCONT)
        self._loop.after(grace_seconds, lambda: self._kill(tree))

    def _kill(self, tree: Tree) -> None:
        if tree.status is None:
            self._signal_group(tree)
            send_signal(self.members(tree), signal.SIGKILL)
        if tree.leader in self._trees and tree.timer is None:
            tree.timer = self._loop.after(_UNKILLABLE_SECONDS, lambda: self._end(tree))

    def _reap(self) -> None:
        while True:
            try:
                pid, status, usage = os.wait4(-1, os.WNOHANG)
            except ChildProcessError:
                break
            if not pid:
                break
            self._record(pid, status, usage)
        if self._ending:
            self._claim_orphans()
            self._kill_leftovers()

    def _record(self, pid: int, status: int, usage: resource.struct_rusage) -> None:
        self._not_payloads.discard(pid)
        owners = self._suspects.pop(pid, [])
        tree = self._trees.get(pid)
        if tree and tree.status is None:
            tree.status = status
            tree.wall_seconds = time.monotonic() - tree.started_at
            self._signal_group(tree)
            self._ending.append(tree)
            owners = [tree]
        if len(owners) == 1:
            owners[0].orphans.discard(pid)
            owners[0].reaped_cpu_seconds += usage.ru_utime + usage.ru_stime
            owners[0].largest_process_kb = max(owners[0].largest_process_kb, usage.ru_maxrss)

    def _claim_orphans(self) -> None:
        for pid in procfs.own_children():
            if pid in self._trees or pid in self._suspects or pid in self._not_payloads:
                continue
            process = procfs.status(pid)
            trees = list(self._trees.values())
            owners = [tree for tree in trees if process and process.group == tree.leader]
            self._suspects[pid] = owners or [tree for tree in trees if traces_to(pid, tree.folder)] or trees
            if len(self._suspects[pid]) == 1:
                self._suspects[pid][0].orphans.add(pid)

    def _kill_leftovers(self) -> None:
        """Each death hands us the victim's children and brings us back here, so none is missed."""
        doomed = [pid for pid, owners in self._suspects.items() if all(o.status is not None for o in owners)]
        if doomed:
            send_signal(procfs.with_descendants(doomed), signal.SIGKILL)
        for tree in list(self._ending):
            if any(tree in self._suspects[pid] for pid in doomed):
                self._kill(tree)
            else:
                self._end(tree)

    def _end(self, tree: Tree) -> None:
        if tree.timer:
            tree.timer.cancel()
        if tree.status is None:
            tree.status = signal.SIGKILL
            tree.wall_seconds = time.monotonic() - tree.started_at
        else:
            self._ending.remove(tree)
        del self._trees[tree.leader]
        tree.on_end()

    @staticmethod
    def _signal_group(tree: Tree) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(tree.leader, signal.SIGKILL)


def _spawn(command: Command, streams: tuple[int, int, int], tries: int = 20) -> int:
    try:
        return os.posix_spawn(
            command.program,
            command.arguments,
            command.environment,
            file_actions=[(os.POSIX_SPAWN_DUP2, source, target) for target, source in enumerate(streams)],
            setpgroup=0,
            setsigmask=(),
            setsigdef=_DEFAULT_SIGNALS,
        )
    except OSError as error:
        if error.errno == errno.ETXTBSY and tries:
            # A payload that started while this file was being written holds it open until its own exec ends.
            time.sleep(0.002)
            return _spawn(command, streams, tries - 1)
        script = as_script(command) if error.errno == errno.ENOEXEC else None
        if script is None:
            raise
        return _spawn(script, streams)


def _adopt_orphans() -> None:
    """Without ctypes, a process that leaves its payload's group and parent lives until the pilot ends."""
    with contextlib.suppress(ImportError):
        import ctypes

        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
