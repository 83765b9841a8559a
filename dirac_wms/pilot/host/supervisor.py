"""Starts payloads, and keeps hold of every process that they start."""

from __future__ import annotations

import contextlib
import itertools
import logging
import os
import resource
import signal
import time
from collections.abc import Callable

from dirac_wms.pilot.common.errors import Verdict
from dirac_wms.pilot.common.loop import Loop, Timer
from dirac_wms.pilot.host import filters, procfs, spawn
from dirac_wms.pilot.host.cgroups import Cgroup
from dirac_wms.pilot.host.process_access import ProcessAccess, adopt_orphans, traces_to
from dirac_wms.pilot.host.sampler import Sampler
from dirac_wms.pilot.host.signals import send_signal

log = logging.getLogger(__name__)

# A process that is stuck in a dead file system, or has become root, must not hold a slot for ever.
_UNKILLABLE_SECONDS = 10.0
# After KILL, a sandbox or a sudo helper has this long to end in good order.
_FORCE_SECONDS = 2.0
# A dead process has lost its environment and its files, and may have left its group, but it keeps its
# limits. So each payload gets its own value for the one on file locks, which Linux doesn't enforce.
_RLIMIT_LOCKS, _FIRST_MARK = 10, 1 << 30


class Tree:
    """A payload's first process, which leads a process group, and all that descend from it."""

    def __init__(self, leader: int, folder: str, on_end: Callable[[], object], access: ProcessAccess) -> None:
        self.leader = leader
        self.folder = folder
        self.on_end = on_end
        self.access = access
        self.mark = 0  # its limit on file locks
        self.cgroup: Cgroup | None = None
        self.status: int | None = None  # the leader's wait status, once it has ended
        self.reaped_cpu_seconds = 0.0
        self.largest_process_kb = 0
        self.orphans: set[int] = set()
        self.stopping = False
        self.filters = filters.Filters()
        self.grace: Timer | None = None  # for its filters, once its leader has ended
        self.suspended = False
        self.timer: Timer | None = None
        self._running_since: float | None = time.monotonic()
        self._seconds = 0.0

    @property
    def roots(self) -> list[int]:
        return [self.leader, *self.orphans] if self.status is None else list(self.orphans)

    @property
    def wall_seconds(self) -> float:
        """So far, without the time that it was suspended."""
        since = self._running_since
        return self._seconds if since is None else self._seconds + time.monotonic() - since

    def count_from(self, moment: float) -> None:
        """On a busy node a payload may have run for a while by the time that the pilot follows it."""
        self._running_since = moment

    def set_clock(self, running: bool) -> None:
        self._seconds, self._running_since = self.wall_seconds, time.monotonic() if running else None


class Supervisor:
    """The pilot adopts its payloads' orphans, so a process can't get away by detaching.

    A tree ends when its leader has, and whatever that left behind has ended or been killed.
    """

    def __init__(self, loop: Loop) -> None:
        self._loop = loop
        self._trees: dict[int, Tree] = {}
        # The trees that each orphan may belong to. It lives for as long as one of them does.
        self._suspects: dict[int, list[Tree]] = {}
        self._not_payloads = set(procfs.own_children())
        self._ending: list[Tree] = []
        self.sampler = Sampler(loop, self._claim_orphans)
        self._has_terminal = _has_terminal()
        self._marks = itertools.count(_FIRST_MARK)
        self._locks = resource.getrlimit(_RLIMIT_LOCKS)
        adopt_orphans()
        loop.on_signal(signal.SIGCHLD, self._reap)

    def start(
        self,
        command: spawn.Command,
        folder: str,
        streams: tuple[int, int, int],
        on_end: Callable[[], object],
        access: ProcessAccess | None = None,
    ) -> Tree:
        """Raises a Verdict, which says nothing of the program's name, if it can't be run."""
        access = access or ProcessAccess()
        # Given a terminal, sudo would put itself between the payload and its logs.
        apart = self._has_terminal and access.uid is not None
        # posix_spawn can't set the child's folder. The other threads use only absolute paths.
        os.chdir(folder)
        mark = next(self._marks) if self._locks[1] == resource.RLIM_INFINITY else 0
        if mark:
            resource.setrlimit(_RLIMIT_LOCKS, (mark, self._locks[1]))
        try:
            leader = spawn.start(command, streams, apart)
        except (OSError, ValueError) as error:
            is_nodes_fault, cause = spawn.explain(error, command.program)
            raise Verdict("lost" if is_nodes_fault else "failed", cause) from None
        finally:
            os.chdir("/")
            resource.setrlimit(_RLIMIT_LOCKS, self._locks)
        tree = self.follow(leader, folder, on_end, access)
        tree.mark = mark
        return tree

    def follow(self, leader: int, folder: str, on_end: Callable[[], object], access: ProcessAccess) -> Tree:
        """If a launcher starts the payload, `leader` is above that, and `finish` or `lose` ends the tree."""
        self._trees[leader] = Tree(leader, folder, on_end, access)
        return self._trees[leader]

    def ignore(self, pid: int) -> None:
        """A child that is no payload's. From any thread."""
        self._not_payloads.add(pid)

    def finish(self, tree: Tree, status: int) -> None:
        """Its launcher says that all of it has gone."""
        self._note_end(tree, status)
        self._end(tree)

    def lose(self, tree: Tree) -> None:
        """Its launcher has been killed, and so is whatever that left."""
        tree.stopping = True
        self._note_end(tree, signal.SIGKILL)
        self._reap()

    def members(self, tree: Tree) -> list[int]:
        self._claim_orphans()
        return procfs.with_descendants(tree.roots)

    def suspend(self, tree: Tree, suspended: bool) -> None:
        """Or resumes it. One that is being stopped is left to end."""
        if tree.status is None and not tree.stopping:
            tree.suspended = suspended
            tree.set_clock(running=not suspended)
            self._send(tree, signal.SIGSTOP if suspended else signal.SIGCONT)

    def stop(self, tree: Tree, grace_seconds: float) -> None:
        """TERM for every process now, and KILL for those that are left after the grace period."""
        if tree.status is not None:
            if tree in self._ending:
                self._end_grace(tree)
            return
        if not tree.stopping:
            tree.stopping = True
            self._send(tree, signal.SIGTERM)
            self._send(tree, signal.SIGCONT)
        self._loop.after(grace_seconds, lambda: self._kill(tree))

    def warn(self, tree: Tree) -> None:
        if tree.status is None and not tree.stopping:
            self._send(tree, signal.SIGUSR1)

    def _send(self, tree: Tree, number: int) -> None:
        tree.access.send(lambda: self.members(tree), number)

    def _kill(self, tree: Tree) -> None:
        if tree.status is None:
            if not tree.access.helpers:
                self._signal_group(tree)
            self._send(tree, signal.SIGKILL)
        if self._trees.get(tree.leader) is tree and tree.timer is None:
            deadline = time.monotonic() + _UNKILLABLE_SECONDS
            pause = _FORCE_SECONDS if tree.status is None else 0.0
            tree.timer = self._loop.after(pause, lambda: self._force(tree, deadline))

    def _force(self, tree: Tree, deadline: float) -> None:
        if time.monotonic() >= deadline:
            self._end(tree)
            return
        members = self.members(tree)
        if tree.access.uid is None:
            tree.access.force(members)
        elif not self._is_tidying(tree, members):
            self._loop.in_background(lambda: tree.access.force(members), lambda _: None, log.error)
        # sudo stops itself when the sudo helper is stopped.
        send_signal(members[:1], signal.SIGCONT)
        tree.timer = self._loop.after(_FORCE_SECONDS / 4, lambda: self._force(tree, deadline))

    @staticmethod
    def _is_tidying(tree: Tree, members: list[int]) -> bool:
        """Whether only the sudo helper is left, and is at work on the payload's files."""
        states = [procfs.status(pid) for pid in members]
        is_alone = tree.status is None and len(members) <= tree.access.helpers
        return is_alone and not any(state and state.stopped for state in states)

    def _reap(self) -> None:
        with contextlib.suppress(ChildProcessError):
            # An orphan may come and go between two samples, and says whose it was only until it is reaped.
            while dead := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                payer = self._payer(dead.si_pid)
                # Another thread may be waiting for it too.
                with contextlib.suppress(ChildProcessError):
                    self._record(*os.wait4(dead.si_pid, 0), payer)
        if self._ending:
            self._claim_orphans()
            self._kill_leftovers()

    def _payer(self, pid: int) -> Tree | None:
        """The tree that a dead child's usage counts for."""
        if (tree := self._trees.get(pid)) and tree.status is None and not tree.access.is_launched:
            return tree
        if len(suspects := self._suspects.get(pid, [])) == 1:
            return suspects[0]
        if pid in self._not_payloads:
            return None
        process, mark = procfs.status(pid), None
        with contextlib.suppress(OSError):
            mark = resource.prlimit(pid, _RLIMIT_LOCKS)[0] or None
        trees = (tree for tree in self._trees.values() if not tree.access.is_launched)
        return next((t for t in trees if t.mark == mark or (process and process.group == t.leader)), None)

    def _record(self, pid: int, status: int, usage: resource.struct_rusage, payer: Tree | None) -> None:
        self._not_payloads.discard(pid)
        for suspect in self._suspects.pop(pid, ()):
            suspect.orphans.discard(pid)
        if payer:
            if pid == payer.leader and payer.status is None:
                self._note_end(payer, status)
            payer.reaped_cpu_seconds += usage.ru_utime + usage.ru_stime
            payer.largest_process_kb = max(payer.largest_process_kb, usage.ru_maxrss)

    def _note_end(self, tree: Tree, status: int) -> None:
        tree.status = status
        tree.set_clock(running=False)
        self._ending.append(tree)

    def _claim_orphans(self) -> None:
        for pid in procfs.own_children():
            if pid in self._trees or pid in self._suspects or pid in self._not_payloads:
                continue
            if (owners := self._owners(pid)) is None:
                continue
            self._suspects[pid] = owners
            if len(self._suspects[pid]) == 1:
                self._suspects[pid][0].orphans.add(pid)

    def _owners(self, pid: int) -> list[Tree] | None:
        """The trees that an orphan may belong to. None if that will be clear later."""
        process, uid = procfs.status(pid), procfs.account(pid)
        trees = list(self._trees.values())
        if mapped := [tree for tree in trees if uid is not None and tree.access.uid == uid]:
            # A sudo helper holds its own orphans, so this one's has been killed.
            return [tree for tree in mapped if tree.status is not None][:1] or None
        return (
            [tree for tree in trees if process and process.group == tree.leader]
            or [tree for tree in trees if traces_to(pid, tree.folder)]
            or [tree for tree in trees if tree.cgroup and pid in tree.cgroup.members()]
            or [tree for tree in trees if not tree.access.helpers or tree.status is not None]
        )

    def _kill_leftovers(self) -> None:
        """Each death hands us the victim's children and brings us back here, so none is missed."""
        doomed = [pid for pid, owners in self._suspects.items() if all(o.status is not None for o in owners)]
        spared: set[int] = set()
        for tree in list(self._ending):
            left = [pid for pid in doomed if tree in self._suspects[pid]]
            if left and (kept := self._filters(tree, left)):
                spared.update(kept)
                continue
            self._signal_group(tree)
            if left:
                self._kill(tree)
            else:
                self._end(tree)
        if doomed:
            send_signal([pid for pid in procfs.with_descendants(doomed) if pid not in spared], signal.SIGKILL)

    def _filters(self, tree: Tree, left: list[int]) -> set[int]:
        """Those of its leftovers that may go on for now."""
        found = set() if tree.stopping else tree.filters.among(procfs.with_descendants(left))
        if found and not tree.grace:
            tree.grace = self._loop.after(filters.LOOK_SECONDS, lambda: self._look_again(tree))
        return found

    def _look_again(self, tree: Tree) -> None:
        tree.grace = None
        self._kill_leftovers()

    def _end_grace(self, tree: Tree) -> None:
        tree.stopping = True
        self._kill_leftovers()

    def _end(self, tree: Tree) -> None:
        if tree.timer:
            tree.timer.cancel()
        if tree.grace:
            tree.grace.cancel()
        if tree.status is None:
            tree.status = signal.SIGKILL
            tree.set_clock(running=False)
        else:
            self._ending.remove(tree)
        del self._trees[tree.leader]
        tree.on_end()

    @staticmethod
    def _signal_group(tree: Tree) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(tree.leader, signal.SIGKILL)


def _has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
