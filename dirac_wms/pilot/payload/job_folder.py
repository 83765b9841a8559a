"""Finishes preparing a job's folder, once its inputs have arrived."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from dirac_wms.pilot.common.errors import Verdict
from dirac_wms.pilot.payload import command
from dirac_wms.pilot.payload.tar_inputs import Unpacker
from dirac_wms.pilot.payload.workspace import Workspace
from dirac_wms.wire.messages import Assignment, InputList

_JOB_INFO = "job.info"


def has_work(job: Assignment) -> bool:
    return bool(job.get("inputs")) or "input_list" in job or "job_info" in job


def complete(
    job: Assignment, workspace: Workspace, check: Callable[[], object], listing: str = ""
) -> list[str]:
    """Returns the names of the inputs that it added. The file `listing` lists the input data. It blocks."""
    data, added = [], []
    if listing and ("unpack" in job or "input_list" in job):
        data = os.fsdecode(Path(listing).read_bytes()).split("\n")[:-1]
    if wanted := job.get("input_list"):
        _write_list(wanted, data, workspace)
        added.append(os.path.normpath(wanted["name"]))
    if "job_info" in job and not os.path.exists(workspace.path(_JOB_INFO)):
        Path(workspace.path(_JOB_INFO)).write_bytes(os.fsencode(job["job_info"]))
    if patterns := job.get("unpack"):
        unpacker = Unpacker(workspace, job.get("disk_mb", 0), check)
        for name in _sandbox_files(patterns, set(data), workspace):
            unpacker.unpack(name)
        added += unpacker.finish()
    command.make_runnable(job, workspace)
    for step in job.get("steps", ()):
        command.make_runnable(step, workspace)
    return added


def _sandbox_files(patterns: list[str], data: set[str], workspace: Workspace) -> list[str]:
    """In the order of the sandbox's entries."""
    with os.scandir(workspace.folder) as entries:
        files = {entry.name for entry in entries if entry.is_file() and entry.path not in data}
    found: dict[str, None] = {}
    for pattern in patterns:
        found.update(dict.fromkeys([pattern] if pattern in files else sorted(fnmatch.filter(files, pattern))))
    return list(found)


def _write_list(wanted: InputList, data: list[str], workspace: Workspace) -> None:
    path = workspace.path(wanted["name"])
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(path, "xb") as file:
            lines = _collection(data) if wanted["xml"] else data
            file.writelines(os.fsencode(f"{line}\n") for line in lines)
    except (FileExistsError, NotADirectoryError):
        raise Verdict(
            "failed", f"Can't write the InputDataList {wanted['name']}: an input is there"
        ) from None


def _collection(data: list[str]) -> Iterator[str]:
    """AliEn's XML collection, with one file to an event. Its readers open each `turl`."""
    from xml.sax.saxutils import quoteattr

    yield '<?xml version="1.0" encoding="UTF-8"?>\n<alien>\n  <collection name="jobinputdata">'
    for number, path in enumerate(data, 1):
        name, url = quoteattr(os.path.basename(path)), quoteattr(f"file://{path}")
        yield f'    <event name="{number}">'
        yield f'      <file name={name} size="{os.path.getsize(path)}" turl={url} type="f" />\n    </event>'
    yield "  </collection>\n</alien>"
