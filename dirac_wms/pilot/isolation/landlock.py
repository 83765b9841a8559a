"""Confines with Landlock, for nodes that allow no namespaces.

Landlock governs the content of files. A seccomp filter refuses the rest, or hands it to the broker.
"""

from __future__ import annotations

import contextlib
import errno
import os
import stat
import struct
from collections.abc import Container, Iterator, Mapping, Sequence

from dirac_wms.pilot.host import kernel
from dirac_wms.pilot.isolation import seccomp
from dirac_wms.pilot.isolation.rules import COVER, LISTED, READ, SERVICE, WRITE, folders_above
from dirac_wms.pilot.isolation.seccomp import ASK_BROKER, HAS_ANY_BIT, IS, IS_NOT, REFUSE

# Files that exist may be read and written, as devices and FIFOs must be.
USE = "use"
# Beside the features: CUDA won't start unless it can write its threads' names in /proc.
THREAD_NAMES = "thread names"
# What not every kernel with Landlock can govern.
SIGNALS, ABSTRACT_SOCKETS, SOCKETS = "signals", "abstract sockets", "sockets"

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF, _PATH_BENEATH = 444, 445, 446, 1
_EXECUTE, _WRITE_FILE, _READ_FILE, _READ_FOLDER, _MAKE_DEVICES = 1, 2, 4, 8, 1 << 6 | 1 << 11
_TRUNCATE, _CONNECT = 1 << 14, 1 << 16
_USUAL = (1 << 15) - 1  # all up to truncating
_FOR_FILES = _EXECUTE | _WRITE_FILE | _READ_FILE | _TRUNCATE | _CONNECT
_SCOPES = {ABSTRACT_SOCKETS: 1, SIGNALS: 2}
_RIGHTS = {
    COVER: 0,
    LISTED: _READ_FOLDER,
    READ: _EXECUTE | _READ_FILE | _READ_FOLDER,
    SERVICE: _EXECUTE | _READ_FILE | _READ_FOLDER | _CONNECT,
    USE: _EXECUTE | _READ_FILE | _READ_FOLDER | _WRITE_FILE | _TRUNCATE,
    WRITE: _USUAL & ~_MAKE_DEVICES,
}

# From setxattrat on, a call may change what no rule here foresees. Libraries fall back on older ones.
_FIRST_UNKNOWN_CALL = 463
_ABSENT = (
    *("shmget", "shmat", "shmctl", "semget", "semop", "semtimedop", "semctl"),
    *("msgget", "msgsnd", "msgrcv", "msgctl", "mq_open", "mq_unlink"),
    *("io_uring_setup", "open_tree", "fsopen", "fchmodat2"),
)
_ATTRIBUTES = ("setxattr", "lsetxattr", "fsetxattr", "removexattr", "lremovexattr", "fremovexattr")
_METADATA = (
    *("chmod", "fchmod", "fchmodat", "chown", "fchown", "lchown", "fchownat"),
    *("utime", "utimes", "futimesat", "utimensat"),
)
# They change a file that is open only for reading: its flags, project, version, verity and encryption.
_CHANGING_IOCTLS = (0x40086602, 0x401C5820, 0x40087602, 0x40086604, 0x40806685, 0x800C6613)
_SCHEDULING = ("prlimit64", "sched_setaffinity", "sched_setparam", "sched_setscheduler", "sched_setattr")
_SIGNALLING = ("kill", "tkill", "tgkill", "rt_sigqueueinfo", "rt_tgsigqueueinfo")
_F_SETOWN, _F_SETOWN_EX, _FIOSETOWN, _SIOCSPGRP = 8, 15, 0x8901, 0x8902
_AT_FDCWD = -100


def features() -> list[str]:
    """Those that this kernel accepts, whatever version it claims."""
    found = []
    for name, (rights, scopes) in {SOCKETS: (_CONNECT, 0), **{n: (0, s) for n, s in _SCOPES.items()}}.items():
        with contextlib.suppress(OSError):
            os.close(_ruleset(rights, scopes))
            found.append(name)
    return found


def close_abstract_sockets() -> None:
    """Those made outside. It is for a sandbox of namespaces, which shares the node's network."""
    _restrict(_ruleset(0, _SCOPES[ABSTRACT_SOCKETS]))


def write_only_in(folder: str) -> None:
    """For a helper process that saves what a remote service sends. Raises OSError with no Landlock."""
    # Those of the first version of Landlock, so that every kernel that has it will do.
    changes = (1 << 13) - 1 & ~_RIGHTS[READ]
    ruleset, handle = _ruleset(changes, 0), os.open(folder, os.O_PATH)
    kernel.call("syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", changes, handle), 0)
    os.close(handle)
    kernel.drop_privileges()
    _restrict(ruleset)


def restrict(rules: Mapping[str, str], files: Container[str], able: Sequence[str]) -> int:
    """Confines this process, using the features that are named. Returns the descriptor for the broker.

    `files` are the rules that aren't for folders.
    """
    if "fchmod" not in seccomp.NUMBERS:
        raise OSError(errno.ENOSYS, f"the system calls of {os.uname().machine} are unknown", "seccomp")
    handled = _USUAL | _CONNECT * (SOCKETS in able)
    try:
        ruleset = _ruleset(handled, sum(_SCOPES.get(name, 0) for name in able))
    except OSError as error:
        cause = "it can't govern truncation" if error.errno == errno.EINVAL else "it is off or missing"
        raise OSError(error.errno, cause, "this kernel's Landlock") from None
    for path, rights in _grants(rules, files):
        if (handle := kernel.open_exactly(path)) is not None:
            rights &= handled if stat.S_ISDIR(os.fstat(handle).st_mode) else handled & _FOR_FILES
            if rights:
                kernel.call(
                    "syscall", _ADD_RULE, ruleset, _PATH_BENEATH, struct.pack("=Qi", rights, handle), 0
                )
            os.close(handle)
    _restrict(ruleset)
    return seccomp.install_with_broker(_filter(able), _FIRST_UNKNOWN_CALL)


def _grants(rules: Mapping[str, str], files: Container[str]) -> Iterator[tuple[str, int]]:
    """A right holds for all that is below. So what a deeper rule withholds is given entry by entry."""
    withheld: dict[str, int] = {}
    for path, kind in rules.items():
        lacking = ~_RIGHTS[kind] & ~(_READ_FOLDER if path in files else 0)
        for folder in folders_above(path):
            withheld[folder] = withheld.get(folder, 0) | lacking
    pending = [(path, kind) for path, kind in rules.items() if kind != COVER]
    for path, kind in pending:
        kept_back = _RIGHTS[kind] & withheld.get(path, 0)
        yield path, _RIGHTS[kind] & ~kept_back
        if kept_back and kind != LISTED:
            with contextlib.suppress(OSError):
                inside = (os.path.join(path, name) for name in os.listdir(path))
                pending += [(each, kind) for each in inside if each not in rules]


def _filter(able: Sequence[str]) -> list[seccomp.Rule]:
    refused, absent = REFUSE | errno.EPERM, REFUSE | errno.ENOSYS
    # These are how the C library makes a semaphore or shared memory in /dev/shm.
    careful, here = os.O_EXCL | os.O_NOFOLLOW, (0, IS, _AT_FDCWD)
    careful |= os.O_ACCMODE if THREAD_NAMES in able else 0
    rules: list[seccomp.Rule] = [
        ("openat", ASK_BROKER, [here, (2, HAS_ANY_BIT, careful)]),
        ("open", ASK_BROKER, [(1, HAS_ANY_BIT, careful)]),
        *[(name, ASK_BROKER, []) for name in ("link", "unlink", *_METADATA, "setpriority", "ioprio_set")],
        *[(f"{name}at", ASK_BROKER, [here]) for name in ("link", "unlink") if name not in seccomp.NUMBERS],
        *[(name, ASK_BROKER, [(0, IS_NOT, 0)]) for name in _SCHEDULING],
        *[(name, absent, []) for name in _ABSENT],
        *[(name, REFUSE | errno.EOPNOTSUPP, []) for name in _ATTRIBUTES],
        *[("ioctl", refused, [(1, IS, request)]) for request in _CHANGING_IOCTLS],
    ]
    if SIGNALS not in able:
        rules += [
            *[(name, ASK_BROKER, []) for name in _SIGNALLING],
            ("pidfd_send_signal", absent, []),
            ("fcntl", ASK_BROKER, [(1, IS, _F_SETOWN)]),
            ("fcntl", refused, [(1, IS, _F_SETOWN_EX)]),
            *[("ioctl", refused, [(1, IS, request)]) for request in (_FIOSETOWN, _SIOCSPGRP)],
        ]
    if SOCKETS not in able or ABSTRACT_SOCKETS not in able:
        rules += seccomp.NO_UNIX_SOCKETS
    return rules


def _ruleset(rights: int, scopes: int) -> int:
    return kernel.call("syscall", _CREATE_RULESET, struct.pack("QQQ", rights, 0, scopes), 24, 0)


def _restrict(ruleset: int) -> None:
    kernel.call("syscall", _RESTRICT_SELF, ruleset, 0, doing="Landlock")
    os.close(ruleset)
