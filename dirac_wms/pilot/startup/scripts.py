"""Runs one validation script, which may hang, flood its output or leave children behind."""

from __future__ import annotations

import errno
import logging
import os
import select
import signal
import subprocess
import time
from collections.abc import Mapping
from typing import IO

from dirac_wms.pilot.common.config import LEAVING_SIGNALS
from dirac_wms.pilot.host.guardian import send_signal
from dirac_wms.pilot.host.procfs import with_descendants
from dirac_wms.pilot.startup.glidein_config import Invalid
from dirac_wms.wire.startup import both_ends

log = logging.getLogger(__name__)

_FLOOD_BYTES = 16 * 1024 * 1024
_LOGGED_CHARACTERS = 8 * 1024
_LOOK_SECONDS = 0.05


class Interrupted(Exception):
    """The pilot has been told to leave. The signal stays pending, for its loop to act on."""


def check_signals() -> None:
    if signal.sigpending() & set(LEAVING_SIGNALS):
        raise Interrupted


def pause(seconds: float) -> None:
    end = time.monotonic() + seconds
    while time.monotonic() < end:
        check_signals()
        time.sleep(_LOOK_SECONDS)


def run(label: str, words: list[str], environment: Mapping[str, str], seconds: float) -> None:
    """In the script's folder. Raises Invalid unless it exits with 0 in time. Call it before any thread."""
    began, output = time.monotonic(), bytearray()
    with _spawn(label, words, os.path.dirname(words[0]), environment) as process:
        assert process.stdout
        try:
            cause = _follow(process.pid, process.stdout, output, seconds)
        finally:
            # It hasn't been waited for, so its id is still its own.
            send_signal([*with_descendants([process.pid]), -process.pid], signal.SIGKILL)
    text = both_ends(output.decode(errors="replace"), _LOGGED_CHARACTERS)
    lines = [_readable(line) for line in text.splitlines() if line.strip()]
    log.info(
        "Ran %s in %.2f s%s", label, time.monotonic() - began, "".join(f"\n    {line}" for line in lines)
    )
    if not cause and process.returncode:
        code = process.returncode
        cause = f"exited with code {code}" if code > 0 else f"was ended by signal {-code}"
    if cause:
        raise Invalid(f"{label} {cause}" + (f": {lines[-1].strip()[:300]}" if lines else ""))


def _spawn(
    label: str, words: list[str], folder: str, environment: Mapping[str, str]
) -> subprocess.Popen[bytes]:
    try:
        return subprocess.Popen(
            words,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            cwd=folder,
            env=environment,
            start_new_session=True,
            preexec_fn=lambda: signal.pthread_sigmask(signal.SIG_SETMASK, []),
        )
    except OSError as error:
        if error.errno == errno.ENOEXEC and words[0].startswith(folder):
            # It has no `#!` line, and glideinWMS's scripts are written for bash.
            shell = "/bin/bash" if os.path.exists("/bin/bash") else "/bin/sh"
            return _spawn(label, [shell, *words], folder, environment)
        cause = "the program on its `#!` line is missing" if error.errno == errno.ENOENT else error.strerror
        raise Invalid(f"{label} can't be run: {cause}") from None


def _follow(pid: int, pipe: IO[bytes], output: bytearray, seconds: float) -> str:
    """Returns once it has exited, or else why it must be stopped."""
    deadline, watched, wait = time.monotonic() + seconds, [pipe], _LOOK_SECONDS
    while True:
        check_signals()
        ended = os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
        if select.select(watched, [], [], 0 if ended else wait)[0]:
            chunk = os.read(pipe.fileno(), 1024 * 1024)
            output += chunk
            if not chunk:
                watched, wait = [], 0.0005
        elif not watched:
            wait = min(2 * wait, _LOOK_SECONDS)
        if ended:
            return ""
        if len(output) > _FLOOD_BYTES:
            return f"was stopped after printing over {_FLOOD_BYTES // 2**20} MB"
        if time.monotonic() > deadline:
            return f"was stopped after running for {round(seconds, 1):g} s"


def _readable(line: str) -> str:
    return "".join(c if c.isprintable() or c == "\t" else "?" for c in line)
