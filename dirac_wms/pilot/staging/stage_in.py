"""Brings an attempt's data into its folder, each item from the first place that has a good copy."""

from __future__ import annotations

import base64
import filecmp
import os
import re
import tarfile
from collections.abc import Callable
from pathlib import Path

from dirac_wms.pilot.common.errors import BadCopy, Miss, NotOffered, Verdict
from dirac_wms.pilot.payload.input_list import Listing
from dirac_wms.pilot.payload.input_snapshot import InputSnapshot
from dirac_wms.pilot.payload.workspace import Workspace
from dirac_wms.pilot.staging.copy_commands import Copier
from dirac_wms.pilot.staging.input_sandbox import digest
from dirac_wms.pilot.staging.plan import StagingPlan
from dirac_wms.pilot.staging.server_files import ServerFiles
from dirac_wms.pilot.staging.transfer import FileTransfer, explain, hasher_for, outcome_of, verify
from dirac_wms.wire.errors import ArchiveError
from dirac_wms.wire.globs import depths_matched, is_glob
from dirac_wms.wire.sandbox import UNLIMITED, name_parts, unpack
from dirac_wms.wire.staging import INPUTS_PATH, URL_SOURCE, Fault, InputPage, Place, StagedInput

# More would not fit in a call. The next attempt reports the rest.
_MAX_FAULTS = 40_000
_JOB_SOURCE = "job:"


class Fetcher:
    """It blocks. `faults` is true whatever `run` raises."""

    def __init__(self, folder: str, server_files: ServerFiles, copier: Copier, is_merge: bool) -> None:
        self.faults: list[Fault] = []
        self.arrival = f"{folder}/arriving"
        self._server_files = server_files
        self._is_merge = is_merge
        self._plan = StagingPlan(server_files, INPUTS_PATH, "lost")
        self._transfer = FileTransfer(server_files, copier, folder, self._plan.renew)
        self._loss: Verdict | None = None

    def run(self, install: Callable[[StagedInput], object]) -> None:
        """Calls `install` with each item at `arrival`. A Verdict names the first that can't be had."""
        # Jobs whose output is lost run again, and should do so all at once.
        goes_on = self._is_merge
        after = 0
        while True:
            page: InputPage = self._plan.ask({"after": after})
            goes_on = goes_on or any(map(_comes_from_a_job, page["items"]))
            for index, item in enumerate(page["items"]):
                self._server_files.check()
                if self._obtain(self._renewed(item, index)):
                    install(item)
                elif self._loss and not goes_on:
                    raise self._loss
            if not (after := page["next"]):
                break
        if self._loss:
            raise self._loss

    def _renewed(self, item: StagedInput, index: int) -> StagedInput:
        items: list[StagedInput] = self._plan.current()["items"]
        same = index < len(items) and items[index].get("sha256") == item.get("sha256")
        return items[index] if same else item

    def _obtain(self, item: StagedInput) -> bool:
        """Whether the item has arrived, and is still of use."""
        misses: list[tuple[Place, Miss]] = []
        giver = self._decode(item, misses) if "data" in item else self._fetch(item, misses)
        bad = dict.fromkeys(place["element"] for place, miss in misses if isinstance(miss, BadCopy))
        # Such a fault makes a job run again, which only a certain loss is worth.
        is_costly = self._is_merge or _comes_from_a_job(item)
        is_certain = giver is None and all(isinstance(miss, BadCopy) for _, miss in misses)
        if "source" in item and (is_certain or not is_costly) and len(self.faults) < _MAX_FAULTS:
            # A folder that this node hasn't mounted is no fault of an element that gave the file otherwise.
            self.faults += ({"source": item["source"], "element": name} for name in bad if name != giver)
        if giver is None and self._loss is None:
            cause = explain(misses) or "there is no copy of it"
            outcome = outcome_of(misses)
            is_url = "sha256" not in item and any(place["way"] == "command" for place, _ in misses)
            if is_url and not is_certain:
                # Only the server can tell a wrong URL from one that this CE has no way to.
                outcome = "unavailable"
                self.faults.append({"source": URL_SOURCE + _origin(item["name"]), "element": ""})
            self._loss = Verdict(outcome, f"Can't fetch {item['name']}: {cause}")
        return self._loss is None

    def _decode(self, item: StagedInput, misses: list[tuple[Place, Miss]]) -> str | None:
        data = base64.b64decode(item["data"])
        try:
            verify(item, hasher_for(item).read([data]))
        except Miss as miss:
            misses.append(({"element": "", "way": "server", "address": ""}, miss))
            return None
        with open(self.arrival, "wb") as file:
            file.write(data)
        return ""

    def _fetch(self, item: StagedInput, misses: list[tuple[Place, Miss]]) -> str | None:
        """The element that gave it. One that is down isn't waited for again with each of many files."""
        for place in sorted(item.get("places", ()), key=self._transfer.is_ailing):
            try:
                if self._loss and self._transfer.is_ailing(place):
                    raise Miss("it doesn't answer")
                self._transfer.fetch(place, item, self.arrival)
                return place["element"]
            except NotOffered:
                continue
            except Miss as miss:
                misses.append((place, miss))
        return None


def _origin(url: str) -> str:
    return re.sub(r"(?s)://(?:[^/?]*@)?([^/?]*).*", r"://\1", url)


def _comes_from_a_job(item: StagedInput) -> bool:
    return item.get("source", "").startswith(_JOB_SOURCE)


class Members:
    """Names and globs are read as in an OutputSandbox. With none, everything is taken as it is."""

    def __init__(self, patterns: list[str]) -> None:
        self.files: dict[str, str] = {}  # each file that was taken, and its name in the archive
        self._patterns = {pattern: _as_packed(pattern) for pattern in patterns}
        self._unmatched = dict.fromkeys(pattern for pattern in patterns if not is_glob(pattern))

    @property
    def missing(self) -> list[str]:
        """The names that nothing has matched. A glob needn't match."""
        return list(self._unmatched)

    def choose(self, name: str, header: tarfile.TarInfo) -> str | None:
        target = self._target(name.split("/")) if self._patterns else name
        if target and not header.isdir() and self.files.setdefault(target, name) != name:
            raise ArchiveError(f"both {self.files[target]} and {name} would be {target}")
        return target

    def _target(self, parts: list[str]) -> str | None:
        """A folder that matches brings its content with it."""
        depths: set[int] = set()
        for pattern, steps in self._patterns.items():
            if matched := {max(1, depth) for depth in depths_matched(steps, parts)}:
                self._unmatched.pop(pattern, None)
                depths |= matched
        return "/".join(parts[min(depths) - 1 :]) if depths else None


def _as_packed(pattern: str) -> list[str]:
    name = os.path.normpath(pattern)
    if not Workspace.holds(name):
        return [os.path.basename(name)]
    return [] if name == "." else name.split("/")


class StageIn:
    """It blocks. `faults` is true whatever `run` raises."""

    def __init__(
        self,
        workspace: Workspace,
        server_files: ServerFiles,
        copier: Copier,
        given: InputSnapshot,
        is_merge: bool,
        notes_checksums: bool = False,
    ) -> None:
        self.has_parts = False
        self.checksums: list[tuple[str, str]] = []  # by path, if a checkpoint is to be tied to them
        self._notes_checksums = notes_checksums
        self._workspace = workspace
        self._server_files = server_files
        self._given = given
        self._fetcher = Fetcher(workspace.staging, server_files, copier, is_merge)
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
        if self._notes_checksums:
            with open(self._arrival, "rb") as file:
                self.checksums.append((item["path"], item.get("sha256") or digest(file)))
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
                self._server_files.check,
                replace=False,
            )
        if members.missing:
            raise ArchiveError(f"it holds no {', '.join(members.missing)}")
        return sorted(members.files)
