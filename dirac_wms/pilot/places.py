"""Admits a job to the shared file system on which it is to work.

The pilot opens none of these paths. The payload's own shell does, so with the payload's own rights.
"""

from __future__ import annotations

import os
from collections.abc import Sequence

from dirac_wms.pilot.verdict import Verdict
from dirac_wms.pilot.workspace import Workspace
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
    if "/" in roots:
        # The whole machine would cover a container's image.
        paths = (path for path in named.values() if path not in ("", os.devnull))
        roots = [path if os.path.isdir(path) else os.path.dirname(path) for path in paths]
    workspace.shared = [root for root in dict.fromkeys(roots) if root != "/"]
    program = os.path.join(places["folder"], job["executable"])
    is_brought = job.get("shipped") or os.path.isfile(workspace.path(job["executable"]))
    if places["folder"] and not is_brought and os.path.isfile(program):
        job["executable"] = program
