"""Runs a program of the pilot's own to its end."""

from __future__ import annotations

import contextlib
import subprocess
from collections.abc import Mapping

PATIENCE_SECONDS = 60.0
_NOWHERE = (subprocess.DEVNULL, subprocess.DEVNULL, subprocess.DEVNULL)


def run(
    words: list[str], environment: Mapping[str, str] | None = None, streams: tuple[int, int, int] = _NOWHERE
) -> bool:
    """Whether it ended in time. There is no exit code, since the supervisor may have reaped it."""
    stdin, stdout, stderr = streams
    process = subprocess.Popen(
        words, stdin=stdin, stdout=stdout, stderr=stderr, env=environment, cwd="/", start_new_session=True
    )
    try:
        process.wait(PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        # sudo runs as root, so it can be neither killed nor waited for.
        with contextlib.suppress(PermissionError):
            process.kill()
        return False
    return True
