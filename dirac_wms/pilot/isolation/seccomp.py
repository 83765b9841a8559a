"""Filters system calls, for what the account's identity allows and neither mounts nor Landlock govern."""

from __future__ import annotations

import ctypes
import errno
import os
import struct
from collections.abc import Mapping, Sequence

from dirac_wms.pilot.host import kernel

ALLOW, ASK_BROKER, REFUSE = 0x7FFF0000, 0x7FC00000, 0x00050000  # add an errno to REFUSE
# How a condition tests the low 32 bits of an argument.
IS, IS_NOT, HAS_ANY_BIT = range(3)

# Each call's number on x86_64 and on aarch64, which lacks the oldest.
_TABLE = """
keyctl 250 219, add_key 248 217, request_key 249 218, seccomp 317 277, ioctl 16 29, fcntl 72 25,
chmod 90, fchmod 91 52, fchmodat 268 53, chown 92, fchown 93 55, lchown 94, fchownat 260 54,
utime 132, utimes 235, futimesat 261, utimensat 280 88, setxattr 188 5, lsetxattr 189 6, fsetxattr 190 7,
removexattr 197 14, lremovexattr 198 15, fremovexattr 199 16, prlimit64 302 261, setpriority 141 140,
ioprio_set 251 30, sched_setaffinity 203 122, sched_setparam 142 118, sched_setscheduler 144 119,
sched_setattr 314 274, kill 62 129, tkill 200 130, tgkill 234 131, rt_sigqueueinfo 129 138,
rt_tgsigqueueinfo 297 240, shmget 29 194, shmat 30 196, shmctl 31 195, semget 64 190, semop 65 193,
semtimedop 220 192, semctl 66 191, msgget 68 186, msgsnd 69 189, msgrcv 70 188, msgctl 71 187,
mq_open 240 180, mq_unlink 241 181, open 2, openat 257 56, link 86, linkat 265 37, unlink 87,
unlinkat 263 35, socket 41 198, socketpair 53 199, pidfd_send_signal 424 424, io_uring_setup 425 425,
open_tree 428 428, fsopen 430 430, fchmodat2 452 452
"""
_ROWS = [row.split() for row in _TABLE.split(",")]
_X86_64 = {name: int(numbers[0]) for name, *numbers in _ROWS}
_GENERIC = {name: int(numbers[1]) for name, *numbers in _ROWS if numbers[1:]}
_POWER = {"add_key": 269, "request_key": 270, "keyctl": 271, "seccomp": 358, "io_uring_setup": 425}
_POWER.update(socketcall=102, socket=326, socketpair=333)
# By machine, the kernel's code and the numbers for its own programs, and then for its 32-bit ones.
_MACHINES: dict[str, list[tuple[int, dict[str, int]]]] = {
    "x86_64": [(0xC000003E, _X86_64), (0x40000003, {"add_key": 286, "request_key": 287, "keyctl": 288})],
    "aarch64": [(0xC00000B7, _GENERIC)],
    "riscv64": [(0xC00000F3, _GENERIC)],
    "ppc64le": [(0xC0000015, _POWER)],
}
_ARCHITECTURES = _MACHINES.get(os.uname().machine, [])
NUMBERS = _ARCHITECTURES[0][1] if _ARCHITECTURES else {}

_LOAD, _JUMP, _JUMP_EQUAL, _JUMP_AT_LEAST, _JUMP_ANY_BIT, _RETURN = 0x20, 0x05, 0x15, 0x35, 0x45, 0x06
_NUMBER_AT, _ARCHITECTURE_AT, _ARGUMENTS_AT = 0, 4, 16
_X32_CALLS = 0x40000000
_SET_MODE_FILTER, _KEEP_SPECULATION, _NEW_LISTENER, _WAIT_KILLABLE = 1, 4, 8, 32
_JOIN_SESSION_KEYRING = 1
_AF_UNIX, _DATAGRAM_BIT = 1, 2

Rule = tuple[str, int, Sequence[tuple[int, int, int]]]  # call, action, and conditions: argument, test, value
_Instruction = tuple[int, int, int, int]


# They leave only connected pairs. One of datagrams could still be sent elsewhere.
NO_UNIX_SOCKETS: list[Rule] = [
    ("socket", REFUSE | errno.EACCES, [(0, IS, _AF_UNIX)]),
    ("socketpair", REFUSE | errno.EACCES, [(1, HAS_ANY_BIT, _DATAGRAM_BIT)]),
    *[(name, REFUSE | errno.ENOSYS, []) for name in ("io_uring_setup", "socketcall")],
]


def close_keyrings(and_unix_sockets: bool = False) -> None:
    """The account's keys, such as Kerberos tickets, are open to it by number from any namespace."""
    if not NUMBERS:
        raise OSError(errno.ENOSYS, f"the system calls of {os.uname().machine} are unknown", "seccomp")
    try:
        kernel.call("syscall", NUMBERS["keyctl"], _JOIN_SESSION_KEYRING, 0)
    except OSError as error:
        # The kernel has no keys, a container forbids them, or the account has used up its quota of them.
        if error.errno not in (errno.ENOSYS, errno.EPERM, errno.EDQUOT):
            raise
    rules: list[Rule] = [(name, REFUSE | errno.ENOSYS, ()) for name in ("keyctl", "add_key", "request_key")]
    architectures = _ARCHITECTURES
    if and_unix_sockets:
        # 32-bit programs make sockets through a call that can't be filtered.
        rules, architectures = [*rules, *NO_UNIX_SOCKETS], _ARCHITECTURES[:1]
    _install(_program(rules, architectures, _X32_CALLS), 0, _KEEP_SPECULATION)


def install_with_broker(rules: Sequence[Rule], first_unknown: int) -> int:
    """Returns the broker's descriptor. Calls from `first_unknown` on, and all 32-bit ones, are refused."""
    program = _program(rules, _ARCHITECTURES[:1], first_unknown)
    return _install(program, _NEW_LISTENER | _KEEP_SPECULATION, _WAIT_KILLABLE)


def _program(
    rules: Sequence[Rule], architectures: Sequence[tuple[int, Mapping[str, int]]], first_unknown: int
) -> list[_Instruction]:
    """The first rule that fits a call decides."""
    unknown = (_RETURN, 0, 0, REFUSE | errno.ENOSYS)
    program: list[_Instruction] = []
    for code, numbers in architectures:
        program += [(_LOAD, 0, 0, _ARCHITECTURE_AT), (_JUMP_EQUAL, 1, 0, code)]
        body = [(_LOAD, 0, 0, _NUMBER_AT), (_JUMP_AT_LEAST, 0, 1, first_unknown), unknown]
        for name, action, conditions in rules:
            if name in numbers:
                body += _branch(numbers[name], action, conditions)
        program += [(_JUMP, 0, 0, len(body) + 1), *body, (_RETURN, 0, 0, ALLOW)]
    return [*program, unknown]


def _branch(number: int, action: int, conditions: Sequence[tuple[int, int, int]]) -> list[_Instruction]:
    """It finds the call's number loaded, and leaves it so."""
    steps = [(_RETURN, 0, 0, action)]
    for argument, test, value in conditions:
        fits, differs = (len(steps), 0) if test == IS_NOT else (0, len(steps))
        jump = _JUMP_ANY_BIT if test == HAS_ANY_BIT else _JUMP_EQUAL
        steps[:0] = [(_LOAD, 0, 0, _ARGUMENTS_AT + 8 * argument), (jump, fits, differs, value & 0xFFFFFFFF)]
    if conditions:
        steps.append((_LOAD, 0, 0, _NUMBER_AT))
    return [(_JUMP_EQUAL, 0, len(steps), number), *steps]


def _install(program: list[_Instruction], flags: int, newer_flags: int) -> int:
    code = ctypes.create_string_buffer(b"".join(struct.pack("HBBI", *each) for each in program))
    header = struct.pack("HP", len(program), ctypes.addressof(code))
    try:
        return kernel.call("syscall", NUMBERS["seccomp"], _SET_MODE_FILTER, flags | newer_flags, header)
    except OSError:
        return kernel.call("syscall", NUMBERS["seccomp"], _SET_MODE_FILTER, flags, header, doing="seccomp")
