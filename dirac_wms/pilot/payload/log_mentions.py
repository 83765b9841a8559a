"""Finds the logs that a job's script opens by name.

Such a script expects to find there what it has only just printed, which a pipe delivers a moment later.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import re
from collections.abc import Iterable, Mapping

from dirac_wms.pilot.host import safe_fs
from dirac_wms.wire.messages import Assignment, FileKind

_SCRIPT_BYTES = 256 * 1024
_MOST_SCRIPTS, _MOST_ENTRIES = 50, 1000
_SCRIPT_ENDINGS = (".sh", ".bash", ".csh", ".zsh", ".py", ".pl", ".awk", ".rb", ".R", ".jl", ".C")
_COMMENT = re.compile(rb"^[ \t]*#.*", re.MULTILINE)
_DEVICES: dict[FileKind, re.Pattern[bytes]] = {
    "stdout": re.compile(rb"/dev/stdout|/fd/(?!2\b)"),
    "stderr": re.compile(rb"/dev/stderr|/fd/(?!1\b)"),
}


def named_logs(job: Assignment, folder: str, names: Mapping[FileKind, str]) -> dict[FileKind, bool]:
    """Those that the command line or a shipped script names, each with whether these name its device too."""
    line = " ".join([job["executable"], *job.get("arguments", ()), job.get("shell_arguments", "")])
    text = line.encode(errors="replace")
    if job.get("inputs") or job.get("stage_in"):
        words = [job["executable"], *line.split(maxsplit=_MOST_SCRIPTS)[:_MOST_SCRIPTS]]
        with os.scandir(folder) as entries:
            shipped = [each.name for each in itertools.islice(entries, _MOST_ENTRIES) if _is_script(each)]
        text += _scripts(folder, {*(word.strip("'\";") for word in words), *shipped[:_MOST_SCRIPTS]})
    named = {kind for kind, name in names.items() if _has_word(text, os.fsencode(name))}
    if not named:
        return {}
    reopened = {kind for kind, device in _DEVICES.items() if device.search(text)}
    if "stderr" in reopened and ("stderr" not in names or b"2>&1" in text):
        reopened.add("stdout")
    return {kind: kind in reopened for kind in named}


def _is_script(entry: os.DirEntry[str]) -> bool:
    return entry.name.endswith(_SCRIPT_ENDINGS) or (
        entry.is_file(follow_symlinks=False) and bool(entry.stat().st_mode & 0o100)
    )


def _has_word(text: bytes, word: bytes) -> bool:
    return word in text and bool(re.search(rb"(?<![\w.])%b(?![\w.])" % re.escape(word), text))


def _scripts(folder: str, names: Iterable[str]) -> bytes:
    """The start of each that is a text file, without its comments."""
    texts = [b""]
    for name in names:
        if not name.startswith("/") and ".." not in name.split("/"):
            with (
                contextlib.suppress(OSError, ValueError),
                open(safe_fs.open_file(folder, name), "rb") as file,
            ):
                text = file.read(_SCRIPT_BYTES)
                texts += [] if b"\0" in text else [_COMMENT.sub(b"", text)]
    return b"\n".join(texts)
