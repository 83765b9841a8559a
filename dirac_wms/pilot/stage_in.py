"""Brings an attempt's data into its folder."""

from __future__ import annotations

import filecmp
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
from dirac_wms.wire.globs import depths_matched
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
        earlier = listing.begin(item)
        try:
            steps = name_parts(item["path"])
            path = "/".join(steps)
            # A merge's input job has the folder `inputs/N`.
            folder = path if item.get("archive") else "/".join(steps[:2] if "part" in item else ())
            if item.get("archive"):
                names = self._unpack(item, folder)
            elif any(self._is_same_file(item, folder, name) for name in earlier):
                return
            else:
                # Not by `relpath`, which reads the working directory while another thread may change it.
                names = [self._place(item, folder, path.removeprefix(f"{folder}/"))]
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

    def _is_same_file(self, item: StagedInput, folder: str, name: str) -> bool:
        """Whether a subjob named this file in both its OutputSandbox and its OutputData."""
        if os.path.basename(name) != os.path.basename(item["path"]):
            return False
        steps = name.split("/")
        is_named = any(
            entry == name or len(steps) in depths_matched(entry.split("/"), steps)
            for entry in item["made_as"]
        )
        return is_named and filecmp.cmp(
            self._arrival, self._workspace.path(f"{folder}/{name}"), shallow=False
        )

    def _place(self, item: StagedInput, folder: str, name: str) -> str:
        """Returns the name that it has in `folder`."""
        if "made_as" in item and os.path.lexists(self._workspace.path(f"{folder}/{name}")):
            name = f"data/{name}"
        target = self._workspace.path(os.path.join(folder, name))
        # An unpacked tar file may have brought links.
        if os.path.realpath(target) != os.path.join(os.path.realpath(self._workspace.folder), folder, name):
            raise FileExistsError
        if (
            "part" not in item
            and os.path.exists(target)
            and not filecmp.cmp(self._arrival, target, shallow=False)
        ):
            raise FileExistsError
        os.makedirs(os.path.dirname(target), exist_ok=True)
        os.replace(self._arrival, target)
        return name

    def _unpack(self, item: StagedInput, folder: str) -> list[str]:
        """The files' names, sorted."""
        members = Members(item.get("members", []))
        with open(self._arrival, "rb") as file:
            os.unlink(self._arrival)
            unpack(
                file,
                Path(self._workspace.path(folder)),
                UNLIMITED,
                members.choose,
                self._courier.check,
                replace=False,
            )
        if members.missing:
            raise ArchiveError(f"it holds no {', '.join(members.missing)}")
        return sorted(members.files)
