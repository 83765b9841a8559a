"""Writes down the staged files in order, for the payload or for the pilot's own merge."""

from __future__ import annotations

import json
import os
from collections.abc import Iterable
from typing import IO, NamedTuple

from dirac_wms.pilot.common.errors import Verdict
from dirac_wms.wire.staging import StagedInput

# The pilot's description of a subjob, which is no more data than its logs are.
_JOB_INFO = "job.info"


class _Entry(NamedTuple):
    """A line of the manifest, as a JSON list."""

    role: str
    folder: str  # the input job's
    name: str
    part: int | None
    from_merge: bool


class Listing:
    """It holds one input job's names at a time.

    A payload gets one absolute path a line. With `logs_are_data`, an input job with no file is listed by
    its standard output. The pilot's own merge gets a manifest.
    """

    def __init__(self, file: IO[bytes], folder: str, as_manifest: bool, logs_are_data: bool) -> None:
        self.names: set[str] = set()  # of the input jobs' data
        self._file = file
        self._folder = folder
        self._as_manifest = as_manifest
        self._logs_are_data = logs_are_data
        self._part: int | None = None
        self._entries: list[_Entry] = []

    def begin(self, item: StagedInput) -> list[str]:
        """Call it before `add`. Returns the names of the data that its input job has given so far."""
        if item.get("part") is None or item["part"] != self._part:
            self.flush()
        self._part = item.get("part")
        return [entry.name for entry in self._entries if entry.role == "data"] if "made_as" in item else []

    def add(self, item: StagedInput, folder: str, names: Iterable[str]) -> None:
        if (role := item.get("role", "sandbox")) != "sandbox":
            from_merge = item.get("from_merge", False)
            self._entries += (_Entry(role, folder, name, self._part, from_merge) for name in names)

    def flush(self) -> None:
        entries, self._entries = self._entries, []
        data = [
            entry
            for entry in entries
            if entry.role == "data" and (entry.part is None or entry.name != _JOB_INFO)
        ]
        if not data and self._logs_are_data and not self._as_manifest:
            data = [entry for entry in entries if entry.role == "stdout"]
        if self._part is not None:
            self.names.update(entry.name for entry in data)
        if not self._as_manifest:
            self._file.writelines(list_line(self._folder, os.path.join(e.folder, e.name)) for e in data)
        elif self._part is not None:
            self._file.writelines(json.dumps(entry).encode() + b"\n" for entry in entries)


def list_line(folder: str, path: str) -> bytes:
    if "\n" in path:
        raise Verdict("failed", f"The input {path!r} can't be listed, since its name has a line break")
    return os.fsencode(f"{folder}/{path}\n")
