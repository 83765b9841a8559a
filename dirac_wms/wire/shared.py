"""Shared file systems, on which a job can work in place."""

from __future__ import annotations

import os
import posixpath
import pwd
from collections.abc import Iterable
from typing import TypedDict

OWNER = "{owner}"
# How the MinorStatus begins of a job that wasn't started, because it would repeat its lines.
WOULD_REPEAT = "Not run again, since an earlier attempt's lines would count twice"


class _FileSystem(TypedDict):
    name: str
    paths: list[str]  # absolute folders, in which OWNER stands for the job's owner
    hosts: list[str]  # patterns of `account@host`, for those that see the same files under these paths


class FileSystem(_FileSystem, total=False):
    # For pilots only: the agent's installation and private files, wherever they lie.
    guarded: list[str]


class _Places(TypedDict):
    file_system: str
    folder: str
    stdin: str
    stdout: str  # this and the next are appended to
    stderr: str
    label: str  # in a folder that stands for one of those, the file is LABEL.oJOB or LABEL.eJOB


class Places(_Places, total=False):
    """Where one job works. Each path is absolute, or empty for what any other job has."""

    # Present if an earlier attempt has written to the streams. It has those that no other job writes to.
    rerun: list[str]
    unasked: bool  # its owner hasn't been told of those lines, and asked for the job all the same


def roots_of(paths: Iterable[str], owner: str) -> list[str]:
    """An owner whose name can't be a folder's has no folder of its own."""
    is_plain = owner not in ("", ".", "..") and "/" not in owner and "\0" not in owner
    return [path.replace(OWNER, owner) for path in paths if is_plain or OWNER not in path]


def is_inside(path: str, roots: Iterable[str]) -> bool:
    """By the names alone. Output may always be thrown away."""
    plain = posixpath.normpath(path)
    return plain == os.devnull or any(f"{plain}/".startswith(f"{root.rstrip('/')}/") for root in roots)


def whereabouts() -> str:
    """This process's `account@host`."""
    try:
        account = pwd.getpwuid(os.geteuid()).pw_name
    except KeyError:
        account = str(os.geteuid())
    return f"{account}@{os.uname().nodename}"
