"""Writes an attempt's output to storage elements."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from dirac_wms.pilot.common.errors import Miss, NotOffered, Verdict
from dirac_wms.pilot.staging.copy_commands import Copier
from dirac_wms.pilot.staging.plan import StagingPlan
from dirac_wms.pilot.staging.server_files import ServerFiles
from dirac_wms.pilot.staging.transfer import FileTransfer, explain, outcome_of
from dirac_wms.wire.checksums import Checksums, Hasher
from dirac_wms.wire.staging import OUTPUTS_PATH, NewFile, Place, Stored


def stage_out(
    entries: Sequence[tuple[Path, str]], folder: str, server_files: ServerFiles, copier: Copier
) -> list[Stored]:
    """Stores each path under its name, or raises a Verdict. It blocks, and may write in `folder`."""
    plan = StagingPlan(server_files, OUTPUTS_PATH, "failed")
    transfer = FileTransfer(server_files, copier, folder, plan.renew)
    files: list[NewFile] = []
    sums: list[Checksums] = []
    for path, name in entries:
        try:
            sums.append(transfer.measure(str(path), Hasher("sha256", "adler32", "md5")).checksums)
        except PermissionError as error:
            raise Verdict("failed", f"The output data {name} can't be read: {error.strerror}") from None
        files.append({"name": name, "size": sums[-1]["size"], "sha256": sums[-1]["sha256"]})
    plan.ask({"files": files})

    def store(index: int) -> Stored:
        path, name = entries[index]
        return _store(transfer, str(path), name, sums[index], plan.current()["places"][index])

    return [server_files.outlast(partial(store, index)) for index in range(len(entries))]


def _store(transfer: FileTransfer, path: str, name: str, checksums: Checksums, places: list[Place]) -> Stored:
    misses = []
    for place in sorted(places, key=transfer.is_ailing):
        try:
            transfer.send(place, path, checksums)
            return {"name": name, "element": place["element"]}
        except NotOffered:
            continue
        except Miss as miss:
            misses.append((place, miss))
    cause = explain(misses) or "there is no place for it"
    raise Verdict(outcome_of(misses), f"Can't store {name or 'the output sandbox'}: {cause}")
