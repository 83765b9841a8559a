"""Writes an attempt's output to storage elements."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from dirac_wms.pilot.common.errors import Miss, Verdict
from dirac_wms.pilot.staging.copy_commands import Copier
from dirac_wms.pilot.staging.plan import StagingPlan
from dirac_wms.pilot.staging.server_files import ServerFiles
from dirac_wms.pilot.staging.transfer import FileTransfer, explain
from dirac_wms.wire.staging import OUTPUTS_PATH, NewFile, Place, Stored


def stage_out(
    entries: Sequence[tuple[Path, str]], folder: str, server_files: ServerFiles, copier: Copier
) -> list[Stored]:
    """Stores each path under its name, or raises a Verdict. It blocks, and may write in `folder`."""
    directions = StagingPlan(server_files, OUTPUTS_PATH, "failed")
    mover = FileTransfer(server_files, copier, folder, directions.renew)
    files: list[NewFile] = []
    for path, name in entries:
        try:
            size, sha256 = mover.measure(str(path))
        except PermissionError as error:
            raise Verdict("failed", f"The output data {name} can't be read: {error.strerror}") from None
        files.append({"name": name, "size": size, "sha256": sha256})
    directions.ask({"files": files})
    return [
        _store(mover, str(entries[index][0]), file, directions.current()["places"][index])
        for index, file in enumerate(files)
    ]


def _store(mover: FileTransfer, path: str, file: NewFile, places: list[Place]) -> Stored:
    misses = []
    for place in sorted(places, key=mover.is_ailing):
        try:
            mover.send(place, path, file["size"])
            return {"name": file["name"], "element": place["element"]}
        except Miss as miss:
            misses.append((place, miss))
    cause = explain(misses) or "there is no place for it"
    raise Verdict("lost", f"Can't store {file['name'] or 'the output sandbox'}: {cause}")
