"""Writes down the staged files in order, for the payload or for the pilot's own merge."""

from __future__ import annotations

import json
import os
from typing import IO

from dirac_wms.pilot.verdict import Verdict
from dirac_wms.wire.staging import StagedInput


class Listing:
    """It holds one input job's names at a time.

    A payload gets one absolute path a line. The pilot's own merge gets a manifest, whose lines are
    JSON lists of a role, an input job's folder, a name in that, and its comment in the archive.
    """

    def __init__(self, file: IO[bytes], folder: str, as_manifest: bool) -> None:
        self._file = file
        self._folder = folder
        self._as_manifest = as_manifest
        self._part: int | None = None
        # By path, since a file that was both output data and in the output sandbox arrives twice.
        self._entries: dict[str, tuple[str, str, str, str]] = {}

    def add(self, item: StagedInput, folder: str, names: dict[str, str]) -> None:
        part, role = item.get("part"), item.get("role", "sandbox")
        if part is None or part != self._part:
            self.flush()
        self._part = part
        if role != "sandbox":
            for name, comment in names.items():
                self._entries[os.path.join(folder, name)] = (role, folder, name, comment)

    def flush(self) -> None:
        entries, self._entries = self._entries, {}
        if self._as_manifest:
            if self._part is not None:
                self._file.writelines(json.dumps(entry).encode() + b"\n" for entry in entries.values())
            return
        data = [path for path, entry in entries.items() if entry[0] == "data"]
        for path in data or [path for path, entry in entries.items() if entry[0] == "stdout"]:
            self._file.write(list_line(self._folder, path))


def list_line(folder: str, path: str) -> bytes:
    if "\n" in path:
        raise Verdict("failed", f"The input {path!r} can't be listed, since its name has a line break")
    return os.fsencode(f"{folder}/{path}\n")
