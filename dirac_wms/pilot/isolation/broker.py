"""Stays outside a Landlock sandbox, and judges the calls that its filter hands over.

A payload can change its memory after it has been read. So a call that goes by a path is made here, on a
handle that has been checked. Only one that Landlock governs anyway, or that names a process, is let through.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import os
import re
import signal
import socket
import struct
import threading
from collections.abc import Container, Iterator, Mapping, Sequence

from dirac_wms.pilot.host import kernel, procfs
from dirac_wms.pilot.host.signals import signal_all
from dirac_wms.pilot.isolation import landlock, seccomp
from dirac_wms.pilot.isolation.rules import WRITE, kind_at

_RECEIVE, _SEND, _IS_WAITING, _ADD_DESCRIPTOR = 0xC0502100, 0xC0182101, 0x40082102, 0x40182103
_REQUEST = struct.Struct("QIIiIQ6Q")
_LET_THROUGH = 1
_AT_FDCWD, _NO_FOLLOW, _EMPTY_PATH = -100, 0x100, 0x1000
_LONGEST_PATH = 4096
_SHARED_MEMORY = re.compile(rb"/dev/shm/+([^/]+)")
_THREAD_NAME = re.compile(rb"/proc/(?:self|\d+)/task/(\d+)/comm")
_OWN_PROCESS = re.compile(rb"^/proc/(self|thread-self)(?=/)|^/dev(?=/fd/)")

# By call: the call that does the same by a path, and which arguments are the folder or file, the path, the
# first of the values, and the flags.
_CHANGES: dict[str, tuple[str, int | None, int | None, int, int | None]] = {
    "chmod": ("chmod", None, 0, 1, None),
    "fchmod": ("chmod", 0, None, 1, None),
    "fchmodat": ("chmod", 0, 1, 2, None),
    "chown": ("chown", None, 0, 1, None),
    "lchown": ("chown", None, 0, 1, None),
    "fchown": ("chown", 0, None, 1, None),
    "fchownat": ("chown", 0, 1, 2, 4),
    "utime": ("utime", None, 0, 1, None),
    "utimes": ("utimes", None, 0, 1, None),
    "futimesat": ("utimes", 0, 1, 2, None),
    "utimensat": ("utimensat", 0, 1, 2, 3),
}
# By call: what its first argument must be for the second to name one process.
_ONE_PROCESS = {"setpriority": 0, "ioprio_set": 1}


def enter(rules: Mapping[str, str], files: Container[str], able: Sequence[str], shared_memory: str) -> None:
    """Returns in a confined child. This process is its broker, and outlasts all that descend from it."""
    kernel.drop_privileges()
    kernel.adopt_orphans()
    near, far = socket.socketpair()
    child = os.fork()
    if not child:
        with near, far:
            kernel.die_with_parent()
            os.setsid()
            listener = landlock.restrict(rules, files, able)
            socket.send_fds(far, [b"."], [listener])
            os.close(listener)
        return
    far.close()
    status = 1
    try:
        for listener in socket.recv_fds(near, 1, 1)[1]:
            broker = _Broker(listener, rules, shared_memory)
            threading.Thread(target=broker.serve, daemon=True).start()
        # A payload can stop its launcher, which would then never say that the payload has ended.
        while os.WIFSTOPPED(status := os.waitpid(child, os.WUNTRACED)[1]):
            os.kill(child, signal.SIGCONT)
        while True:
            signal_all(lambda: procfs.with_descendants([os.getpid()])[1:], signal.SIGKILL)
            os.wait()
    finally:
        os._exit(1 if status else 0)


class _Broker:
    def __init__(self, listener: int, rules: Mapping[str, str], shared_memory: str) -> None:
        self._listener = listener
        self._rules = rules
        self._shared_memory = os.open(shared_memory, os.O_PATH)
        self._names = {number: name for name, number in seccomp.NUMBERS.items()}
        self._id = self._pid = 0

    def serve(self) -> None:
        while True:
            request = ctypes.create_string_buffer(_REQUEST.size)
            # The caller may be killed at any moment.
            with contextlib.suppress(OSError):
                kernel.call("ioctl", self._listener, _RECEIVE, request)
                self._id, self._pid, _, number, _, _, *arguments = _REQUEST.unpack(request.raw)
                try:
                    result = self._judge(self._names[number], arguments)
                    answer = (0, 0, _LET_THROUGH) if result is None else (result, 0, 0)
                except OSError as error:
                    answer = (0, -(error.errno or errno.EPERM), 0)
                except OverflowError:
                    answer = (0, -errno.EFAULT, 0)
                kernel.call("ioctl", self._listener, _SEND, struct.pack("QqiI", self._id, *answer))

    def _judge(self, name: str, arguments: list[int]) -> int | None:
        """The call's result, or None to let it through."""
        if name in _CHANGES:
            return self._change(name, arguments)
        if name.startswith(("open", "link", "unlink")):
            return self._redirect(name, arguments)
        first, second, third = map(_as_int, arguments[:3])
        if name in _ONE_PROCESS:
            is_inside = first == _ONE_PROCESS[name] and self._is_inside(second)
        else:
            is_inside = self._is_inside(third if name == "fcntl" else first)
        if not is_inside:
            raise PermissionError(errno.EPERM, "")
        return None

    def _is_inside(self, target: int) -> bool:
        """A process or thread, the caller's own as 0, or a negated group. No group reaches outside."""
        if target < 0:
            inside = map(procfs.status, procfs.with_descendants([os.getpid()])[1:])
            if target != -1 and not any(each and each.group == -target for each in inside):
                os.kill(target, 0)
                return False
            return target != -1
        if not target:
            return True
        os.kill(target, 0)
        # The launcher leads the first session, and /proc may hide it.
        while process := procfs.status(target):
            if process.parent == os.getpid() or process.parent in procfs.own_children():
                return process.parent != os.getpid()
            target = process.parent
        return False

    def _change(self, name: str, arguments: list[int]) -> int:
        """A file's mode, owner or times."""
        call, file_at, path_at, values_at, flags_at = _CHANGES[name]
        flags = _NO_FOLLOW if name == "lchown" else 0 if flags_at is None else arguments[flags_at]
        file = _AT_FDCWD if file_at is None else _as_int(arguments[file_at])
        path = None if path_at is None or not arguments[path_at] else self._text(arguments[path_at])
        if path == b"" and not flags & _EMPTY_PATH:
            raise FileNotFoundError(errno.ENOENT, "")
        first, second = arguments[values_at : values_at + 2]
        times = self._read(first, 16 if call == "utime" else 32) if first and "utime" in call else None
        with self._handle(file, path or b"", flags) as handle:
            here = f"/proc/self/fd/{handle}"
            real = os.readlink(here)
            is_own = real.startswith("/") and kind_at(real, self._rules) == WRITE
            # A file with no name that it has open can only be its own.
            if not is_own and (path or os.fstat(handle).st_nlink):
                raise PermissionError(errno.EPERM, "")
            if call == "chmod":
                os.chmod(here, first & 0o7777)
            elif call == "chown":
                os.chown(here, _as_int(first), _as_int(second))
            elif call == "utimensat":
                kernel.call(call, _AT_FDCWD, here, times, 0)
            else:
                kernel.call("syscall", seccomp.NUMBERS[call], here, times)
        return 0

    def _redirect(self, name: str, arguments: list[int]) -> int | None:
        """The node's /dev/shm is common to all, so its names lead to a folder of the sandbox's own."""
        is_at = name.endswith("at")
        try:
            given = self._text(arguments[is_at])
        except OSError:
            return None
        if name.startswith("open") and (thread := _THREAD_NAME.fullmatch(given)):
            # The kernel lets only the thread's own process write there.
            return self._hand_over(os.open(b"/proc/%d/task/%b/comm" % (self._pid, thread[1]), os.O_RDWR))
        found = _SHARED_MEMORY.fullmatch(given)
        if not found or found[1] in (b".", b".."):
            return None
        path, folder = found[1], self._shared_memory
        if name.startswith("unlink"):
            os.unlink(path, dir_fd=folder)
        elif name.startswith("link"):
            if not (other := _SHARED_MEMORY.fullmatch(self._text(arguments[3 if is_at else 1]))):
                return None
            os.link(path, other[1], src_dir_fd=folder, dst_dir_fd=folder, follow_symlinks=False)
        else:
            flags = arguments[is_at + 1] & (os.O_ACCMODE | os.O_CREAT | os.O_EXCL | os.O_TRUNC)
            # The payload could have put a FIFO or a link there.
            return self._hand_over(os.open(path, flags | os.O_NOFOLLOW | os.O_NONBLOCK, 0o600, dir_fd=folder))
        return 0

    def _hand_over(self, descriptor: int) -> int:
        """Returns the number that it has in the caller."""
        try:
            order = struct.pack("QIIII", self._id, 0, descriptor, 0, os.O_CLOEXEC)
            return kernel.call("ioctl", self._listener, _ADD_DESCRIPTOR, order)
        finally:
            os.close(descriptor)

    @contextlib.contextmanager
    def _handle(self, file: int, path: bytes, flags: int) -> Iterator[int]:
        process = b"/proc/%d" % self._pid
        start = process + (b"/cwd" if file == _AT_FDCWD else b"/fd/%d" % file)
        whole = os.path.join(start, _OWN_PROCESS.sub(process, path)) if path else start
        handle = os.open(whole, os.O_PATH | (os.O_NOFOLLOW if path and flags & _NO_FOLLOW else 0))
        try:
            # Otherwise the caller has gone, and its id may be another process's.
            kernel.call("ioctl", self._listener, _IS_WAITING, struct.pack("Q", self._id))
            yield handle
        finally:
            os.close(handle)

    def _text(self, address: int) -> bytes:
        text, end, _ = self._read(address, _LONGEST_PATH, may_be_short=True).partition(b"\0")
        if not end:
            raise OSError(errno.ENAMETOOLONG, "")
        return text

    def _read(self, address: int, size: int, may_be_short: bool = False) -> bytes:
        memory = os.open(f"/proc/{self._pid}/mem", os.O_RDONLY)
        try:
            data = os.pread(memory, size, address)
        finally:
            os.close(memory)
        if len(data) < size and not may_be_short:
            raise OSError(errno.EFAULT, "")
        return data


def _as_int(argument: int) -> int:
    return ctypes.c_int(argument).value
