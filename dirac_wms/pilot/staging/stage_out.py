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
    plan = StagingPlan(server_files, OUTPUTS_PATH, "failed")
    transfer = FileTransfer(server_files, copier, folder, plan.renew)
    files: list[NewFile] = []
    for path, name in entries:
        try:
            size, sha256 = transfer.measure(str(path))
        except PermissionError as error:
            raise Verdict("failed", f"The output data {name} can't be read: {error.strerror}") from None
        files.append({"name": name, "size": size, "sha256": sha256})
    plan.ask({"files": files})
    return [
        _store(transfer, str(entries[index][0]), file, plan.current()["places"][index])
        for index, file in enumerate(files)
    ]


def _store(transfer: FileTransfer, path: str, file: NewFile, places: list[Place]) -> Stored:
    misses = []
    for place in sorted(places, key=transfer.is_ailing):
        try:
            transfer.send(place, path, file["size"])
            return {"name": file["name"], "element": place["element"]}
        except Miss as miss:
            misses.append((place, miss))
    cause = explain(misses) or "there is no place for it"
    raise Verdict("lost", f"Can't store {file['name'] or 'the output sandbox'}: {cause}")
