"""Admits a job to the shared file system on which it is to work.

The pilot opens none of these paths. The payload's own shell does, so with the payload's own rights.
"""

from __future__ import annotations

import contextlib
import os
import pwd
import sys
from collections.abc import Mapping, Sequence

from dirac_wms.pilot.common.errors import Verdict
from dirac_wms.pilot.payload.workspace import Workspace
from dirac_wms.wire.messages import Assignment
from dirac_wms.wire.shared import FileSystem, is_inside, roots_of


def admit(job: Assignment, workspace: Workspace, declared: Sequence[FileSystem]) -> None:
    """Once the inputs are in. It blocks, as a file server may, or raises a Verdict."""
    places = job["places"]
    name = places["file_system"]
    system = next((each for each in declared if each["name"] == name), None)
    if system is None:
        raise Verdict("unfit", f"This pilot has no shared file system {name}")
    roots = roots_of(system["paths"], job.get("owner", ""))
    real = list(map(os.path.realpath, roots))
    named = {
        "WorkingDirectory": places["folder"],
        "StdInputPath": places["stdin"],
        "StdOutputPath": places["stdout"],
        "StdErrorPath": places["stderr"],
    }
    for attribute, path in named.items():
        if path and not is_inside(os.path.realpath(path), real):
            offered = ", ".join(roots) or "no folder for this owner"
            raise Verdict("failed", f"{attribute} is outside the file system {name}, which has {offered}")
    if workspace.own and workspace.uid is None:
        roots = _safe_to_write(roots, named, _guarded(system, workspace), name)
    elif "/" in roots:
        # The whole machine would cover a container's image.
        paths = (path for path in named.values() if path not in ("", os.devnull))
        roots = [path if os.path.isdir(path) else os.path.dirname(path) for path in paths]
    workspace.shared = [root for root in dict.fromkeys(roots) if root != "/"]
    program = os.path.join(places["folder"], job["executable"])
    is_brought = job.get("shipped") or os.path.isfile(workspace.path(job["executable"]))
    if places["folder"] and not is_brought and os.path.isfile(program):
        job["executable"] = program


def _guarded(system: FileSystem, workspace: Workspace) -> set[str]:
    """Whoever can write in these has the pilot's account, or the jobs of others. In both spellings."""
    paths = {*system.get("guarded", ()), os.path.expanduser("~"), sys.prefix, sys.base_prefix, sys.argv[0]}
    with contextlib.suppress(KeyError):
        paths.add(pwd.getpwuid(os.geteuid()).pw_dir)
    # Every pilot's scratch folder is in this one.
    paths.add(os.path.dirname(os.path.dirname(workspace.root)))
    return {spell(path) for path in paths for spell in (os.path.abspath, os.path.realpath)} - {"/"}


def _safe_to_write(roots: Sequence[str], named: Mapping[str, str], guarded: set[str], name: str) -> list[str]:
    """What a sandbox may show of the file system, since it writes there as the pilot's account.

    Of a root that holds something guarded, that is only the folders beside it in which the job's paths lie.
    Covering it would not do, as a payload could rename a folder above it.
    """
    shown, mixed = [], []
    for root in roots:
        real = os.path.realpath(root)
        if any(is_inside(path, [real]) for path in guarded):
            mixed.append(real)
        elif is_inside(root, guarded) or not is_inside(real, guarded):
            # The site may name a folder in its home, but a link must not lead there.
            shown.append(root)
    for attribute, path in named.items():
        if not path or is_inside(real := os.path.realpath(path), map(os.path.realpath, shown)):
            continue
        root = next((each for each in mixed if each != "/" and is_inside(real, [each])), "")
        if not (root and (folder := _branch(root, real, guarded))):
            raise Verdict(
                "failed",
                f"{attribute} is in or around the site's own files, where a confined job can't work: "
                f"name another folder of {name}, or have the site change shared_file_systems",
            )
        shown.append(folder)
    return shown


def _branch(root: str, path: str, guarded: set[str]) -> str:
    """The highest folder on the way from `root` to `path` that holds nothing guarded, if there is one."""
    folder = root
    for step in os.path.relpath(path, root).split("/"):
        if folder in guarded:
            return ""
        folder = os.path.normpath(f"{folder}/{step}")
        if not any(is_inside(each, [folder]) for each in guarded):
            return folder if os.path.isdir(folder) else ""
    return ""
