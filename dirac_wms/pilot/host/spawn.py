"""Starts a payload's first process, for the pilot or for a launcher in a sandbox."""

from __future__ import annotations

import errno
import os
import signal
import time
from collections.abc import Sequence
from typing import Any, NamedTuple

SHELL = "/bin/sh"
MALFORMED = "an argument or an environment variable is malformed"

# Python ignores the first two, and `nohup` or a batch script the others. A payload would inherit that.
_DEFAULT_SIGNALS = (
    *(signal.SIGPIPE, signal.SIGXFSZ),
    *(signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2),
)
_NODE_FAULTS = (errno.ENOMEM, errno.EAGAIN, errno.EMFILE, errno.ENFILE, errno.EIO, errno.ETXTBSY)
DEFAULT_PATH = "/usr/local/bin:/usr/bin:/bin"


class Command(NamedTuple):
    program: str
    arguments: list[str]  # from argv[0] on
    environment: dict[str, str]


def explain(error: Exception, program: str) -> tuple[bool, str]:
    """Whether the node is at fault for what `start` raised, and the cause, without the program's name."""
    if not isinstance(error, OSError):
        return False, MALFORMED
    missing = interpreter(program) if error.errno == errno.ENOENT else ""
    cause = f"its interpreter {missing!r} is missing" if missing else str(error.strerror)
    return error.errno in _NODE_FAULTS, cause


def start(command: Command, streams: Sequence[int], apart: bool = False, tries: int = 20) -> int:
    """It leads a process group, and if `apart` a session too. Not every Python's posix_spawn can do that."""
    leading: dict[str, Any] = {"setpgroup": 0}
    if apart:
        command = Command(
            "/usr/bin/setsid", ["setsid", command.program, *command.arguments[1:]], command.environment
        )
        leading, apart = {}, False
    try:
        return os.posix_spawn(
            command.program,
            command.arguments,
            command.environment,
            file_actions=[(os.POSIX_SPAWN_DUP2, source, target) for target, source in enumerate(streams)],
            **leading,
            setsigmask=(),
            setsigdef=_DEFAULT_SIGNALS,
        )
    except OSError as error:
        if error.errno == errno.ETXTBSY and tries:
            # A payload that started while this file was being written holds it open until its own exec ends.
            time.sleep(0.002)
            return start(command, streams, apart, tries - 1)
        script = as_script(command) if error.errno == errno.ENOEXEC else None
        if script is None:
            raise
        return start(script, streams, apart)


def as_script(command: Command) -> Command | None:
    """What a shell would do with a text file that has no `#!` line. None for any other file."""
    if b"\0" in _head(command.program):
        return None
    return Command(SHELL, ["sh", command.program, *command.arguments[1:]], command.environment)


def interpreter(program: str) -> str:
    """What a script's `#!` line names, or an empty string."""
    head = _head(program)
    words = head[2:].partition(b"\n")[0].split(b" ") if head.startswith(b"#!") else []
    return os.fsdecode(next(filter(None, words), b""))


def _head(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            return file.read(256)
    except OSError:
        return b"\0"
