"""Brings an attempt's data into its folder."""

from __future__ import annotations

import os
from pathlib import Path

from dirac_wms.pilot.copier import Copier
from dirac_wms.pilot.courier import Courier
from dirac_wms.pilot.fetcher import Fetcher
from dirac_wms.pilot.given import Given
from dirac_wms.pilot.listing import Listing
from dirac_wms.pilot.members import Members
from dirac_wms.pilot.verdict import Verdict
from dirac_wms.pilot.workspace import Workspace
from dirac_wms.wire.errors import ArchiveError
from dirac_wms.wire.sandbox import UNLIMITED, name_parts, unpack
from dirac_wms.wire.staging import Fault, StagedInput


class StageIn:
    """It blocks. `faults` is true whatever `run` raises."""

    def __init__(
        self, workspace: Workspace, courier: Courier, copier: Copier, given: Given, is_merge: bool
    ) -> None:
        self.has_parts = False
        self._workspace = workspace
        self._courier = courier
        self._given = given
        self._fetcher = Fetcher(workspace.staging, courier, copier, is_merge)
        self._arrival = self._fetcher.arrival

    @property
    def faults(self) -> list[Fault]:
        return self._fetcher.faults

    def run(self, listing: Listing) -> None:
        """Raises a Verdict that names the first item that can't be had."""
        self._fetcher.run(lambda item: self._install(item, listing))
        listing.flush()

    def _install(self, item: StagedInput, listing: Listing) -> None:
        try:
            path = "/".join(name_parts(item["path"]))
            if item.get("archive"):
                folder, names = path, self._unpack(item, path)
            else:
                folder, _, name = path.rpartition("/")
                names = {name: ""}
                # Nothing has run in the folder yet, so there is no link to follow.
                os.makedirs(self._workspace.path(folder), exist_ok=True)
                os.replace(self._arrival, self._workspace.path(path))
        except ArchiveError as error:
            raise Verdict("failed", f"Can't put {item['name']} in the job's folder: {error}") from None
        except (FileExistsError, NotADirectoryError, IsADirectoryError):
            raise Verdict("failed", f"Can't put {item['name']} at {path}: another input is there") from None
        self.has_parts = self.has_parts or "part" in item
        if "part" in item and folder:
            self._given.add_tree(folder)
        else:
            for name in names:
                self._given.add(os.path.join(folder, name))
        listing.add(item, folder, names)

    def _unpack(self, item: StagedInput, folder: str) -> dict[str, str]:
        """The files' names, sorted, each with its comment."""
        members = Members(item.get("members", []))
        with open(self._arrival, "rb") as file:
            os.unlink(self._arrival)
            unpack(file, Path(self._workspace.path(folder)), UNLIMITED, members.choose, self._courier.check)
        if members.missing:
            raise ArchiveError(f"it holds no {', '.join(members.missing)}")
        return {name: members.comments.get(name, "") for name in sorted(members.files)}
