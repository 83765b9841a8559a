"""The data side of an attempt: what is staged in, how a merge runs, and what is staged out."""

from __future__ import annotations

import contextlib
import glob
import json
import os
import shlex
import sys
from pathlib import Path

from dirac_wms.pilot import command, merge
from dirac_wms.pilot.copier import Copier
from dirac_wms.pilot.courier import Courier
from dirac_wms.pilot.given import Given
from dirac_wms.pilot.listing import Listing
from dirac_wms.pilot.merge_rule import SUFFIX
from dirac_wms.pilot.stage_in import StageIn
from dirac_wms.pilot.verdict import Verdict
from dirac_wms.pilot.workspace import Workspace
from dirac_wms.wire.messages import Assignment
from dirac_wms.wire.staging import Fault

_FIELDS = frozenset(("stage_in", "output_data", "keep_output"))
_LOGICAL = "lfn:"
_VERDICT_BYTES = 1024 * 1024


def has_cargo(job: Assignment) -> bool:
    return "merge" in job or (not _FIELDS.isdisjoint(job) and any(map(job.get, _FIELDS)))


class Cargo:
    """Only an attempt that moves data has one."""

    def __init__(self, job: Assignment, workspace: Workspace, copier: Copier, zipapp: bytes) -> None:
        self.copier = copier
        self.shipped = Given(workspace.folder)
        self.staged = Given(workspace.folder)
        self.keeps_output = job.get("keep_output", False)
        self.is_own_merge = "merge" in job and not job.get("executable")
        self.collects = job.get("merge", {}).get("collect", False)
        self._job = job
        self._workspace = workspace
        self._zipapp = zipapp
        self._stage_in: StageIn | None = None
        self._list = f"{workspace.staging}/{merge.MANIFEST}"

    @property
    def faults(self) -> list[Fault]:
        return self._stage_in.faults if self._stage_in else []

    @property
    def is_empty_merge(self) -> bool:
        return "merge" in self._job and not (self._stage_in and self._stage_in.has_parts)

    def load(self, courier: Courier) -> None:
        """Follows the input sandbox. It blocks."""
        job, workspace = self._job, self._workspace
        self.shipped.add_everything()
        os.mkdir(workspace.staging)
        if job.get("stage_in"):
            self._stage_in = StageIn(workspace, courier, self.copier, self.staged, "merge" in job)
            with open(self._list, "wb") as file:
                self._stage_in.run(Listing(file, workspace.folder, self.is_own_merge))
        if self.is_own_merge:
            Path(workspace.staging, "pilot.pyz").write_bytes(self._zipapp)
            Path(workspace.staging, merge.RECIPE).write_bytes(os.fsencode(job["merge"].get("recipe", "")))
        else:
            command.make_runnable(job, workspace)
        self.shipped.seal()
        self.staged.seal()

    def command_line(self, base: dict[str, str], gpus: list[str], look_up: bool = True) -> command.Command:
        job, staging = self._job, self._workspace.staging
        if self.is_own_merge:
            # A Python from an environment module may not start without its libraries.
            base = {**base, **{name: os.environ[name] for name in ["LD_LIBRARY_PATH"] if name in os.environ}}
            arguments = ["-I", "-S", "-X", "utf8", f"{staging}/pilot.pyz", "--merge", staging]
            job = job.copy()
            job.update({"executable": sys.executable, "arguments": arguments, "shell_arguments": ""})
        line = command.build(job, self._workspace, base, gpus, look_up)
        if self._stage_in:
            line.environment[command.INPUT_LIST] = self._list
        return line

    def run_recipe_after(self, words: str) -> None:
        """Makes the pilot's own merge run its recipe through a command that is given as shell text."""
        if recipe := self._job["merge"].get("recipe"):
            text = f"exec {words} {command.SHELL} -c {shlex.quote(recipe)}"
            Path(self._workspace.staging, merge.RUNNER).write_bytes(os.fsencode(text))

    def merge_failure(self) -> Verdict | None:
        """What the pilot's own merge said of its failure."""
        if self.is_own_merge:
            with contextlib.suppress(OSError, ValueError, TypeError):
                path = f"{self._workspace.staging}/{merge.VERDICT}"
                with open(self._workspace.open_left(path), "rb") as file:
                    outcome, message = json.loads(file.read(_VERDICT_BYTES))
                return Verdict("lost" if outcome == "lost" else "failed", str(message))
        return None

    def comments(self) -> dict[str, str]:
        """What the next merge needs to know of the built-in rule's results, by name."""
        path = Path(self._workspace.staging, merge.SEAMS)
        return dict(json.loads(path.read_bytes())) if self.is_own_merge and path.exists() else {}

    def output_data(self) -> list[str]:
        """As local names and globs."""
        entries = self._job.get("output_data", [])
        local = [os.path.basename(name) if name.lower().startswith(_LOGICAL) else name for name in entries]
        return self.as_merged(local)

    def as_merged(self, patterns: list[str]) -> list[str]:
        """The pilot's own merge gets catalogue files under their base names, and may make tars of them."""
        if not self.is_own_merge:
            return patterns
        found = []
        for pattern in patterns:
            names = list(dict.fromkeys((pattern, os.path.basename(pattern) or pattern)))
            names += [name + SUFFIX for name in names]
            if glob.escape(pattern) != pattern:
                found += names
            else:
                found.append(next((n for n in names if os.path.exists(self._workspace.path(n))), pattern))
        return found
