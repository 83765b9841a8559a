"""The data side of an attempt: what is staged in, how a merge runs, and what is staged out."""

from __future__ import annotations

import contextlib
import json
import os
import shlex
import shutil
import sys
from pathlib import Path

from dirac_wms.pilot import merge
from dirac_wms.pilot.common.errors import Verdict
from dirac_wms.pilot.host import gpus as devices
from dirac_wms.pilot.host.spawn import DEFAULT_PATH
from dirac_wms.pilot.merge import results
from dirac_wms.pilot.payload import command, job_folder
from dirac_wms.pilot.payload.input_list import Listing
from dirac_wms.pilot.payload.input_snapshot import InputSnapshot
from dirac_wms.pilot.payload.workspace import Workspace
from dirac_wms.pilot.staging.copy_commands import Copier
from dirac_wms.pilot.staging.output_globs import Entry, LeaveOut
from dirac_wms.pilot.staging.server_files import ServerFiles
from dirac_wms.pilot.staging.stage_in import StageIn
from dirac_wms.wire.messages import Assignment
from dirac_wms.wire.staging import Fault

_FIELDS = frozenset(("stage_in", "output_data", "keep_output"))
_LOGICAL = "lfn:"
_VERDICT_BYTES = 1024 * 1024


def has_job_data(job: Assignment) -> bool:
    return "merge" in job or (not _FIELDS.isdisjoint(job) and any(map(job.get, _FIELDS)))


class JobData:
    """Only an attempt that moves data has one."""

    def __init__(self, job: Assignment, workspace: Workspace, copier: Copier, zipapp: bytes) -> None:
        self.copier = copier
        self.shipped = InputSnapshot(workspace.folder, workspace.began_ns)
        self.staged = InputSnapshot(workspace.folder, workspace.began_ns)
        self.keeps_output = job.get("keep_output", False)
        self.is_own_merge = "merge" in job and not job.get("executable")
        self.collects = job.get("merge", {}).get("collect", False)
        self.merge_status = ""
        self._job = job
        self._workspace = workspace
        self._zipapp = zipapp
        self._stage_in: StageIn | None = None
        self._listing: Listing | None = None
        self._list = f"{workspace.staging}/{merge.MANIFEST}"

    @property
    def faults(self) -> list[Fault]:
        return self._stage_in.faults if self._stage_in else []

    @property
    def checksums(self) -> list[tuple[str, str]]:
        return self._stage_in.checksums if self._stage_in else []

    @property
    def is_empty_merge(self) -> bool:
        """A lower merge with no data leaves even the logs to the next one."""
        if self._job.get("merge", {}).get("is_lower"):
            return not (self._listing and self._listing.names)
        return "merge" in self._job and not (self._stage_in and self._stage_in.has_parts)

    def load(self, server_files: ServerFiles) -> None:
        """Follows the input sandbox. It blocks."""
        job, workspace = self._job, self._workspace
        self.shipped.add_everything()
        os.mkdir(workspace.staging)
        if job.get("stage_in"):
            self._stage_in = StageIn(
                workspace, server_files, self.copier, self.staged, "merge" in job, "checkpoint" in job
            )
            with open(self._list, "wb") as file:
                logs_are_data = not job.get("merge", {}).get("has_outputs")
                self._listing = Listing(file, workspace.folder, self.is_own_merge, logs_are_data)
                self._stage_in.run(self._listing)
        if self.is_own_merge:
            Path(workspace.staging, "pilot.pyz").write_bytes(self._zipapp)
            Path(workspace.staging, merge.ORDER).write_text(
                json.dumps([job["merge"], list(workspace.log_names.values())])
            )
        else:
            for name in job_folder.complete(
                job, workspace, server_files.check, self._list if self._stage_in else ""
            ):
                self.shipped.add(name)
        self.shipped.seal()
        self.staged.seal()

    def command_line(
        self, base: dict[str, str], gpus: list[str], look_up: bool = True, job: Assignment | None = None
    ) -> command.Command:
        """`job` is one round of the attempt's."""
        job, staging = job or self._job, self._workspace.staging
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
        """Makes the pilot's own merge run its recipes and `hadd` through a command, given as shell text."""
        from dirac_wms.pilot.payload.wrapper_scripts import export_lines

        # The job's PATH is for the image, and Apptainer would put the image's variables above the job's.
        reserved = ("DIRAC_WMS_", *devices.own().variables(()))
        own = {k: v for k, v in self._job.get("environment", {}).items() if not k.startswith(reserved)}
        inside = Path(self._workspace.staging, "environment")
        inside.write_bytes(os.fsencode("\n".join([*export_lines(own, in_image=True), 'exec "$@"\n'])))
        runner = f"PATH={DEFAULT_PATH}; exec {words} {shlex.join([command.SHELL, str(inside)])}"
        Path(self._workspace.staging, merge.RUNNER).write_bytes(os.fsencode(runner))

    def merge_failure(self) -> Verdict | None:
        """What the pilot's own merge said of its failure."""
        with contextlib.suppress(ValueError, TypeError):
            outcome, message = json.loads(self._left_by_merge(merge.VERDICT, _VERDICT_BYTES))
            return Verdict("lost" if outcome == "lost" else "failed", str(message))
        return None

    def merge_summary(self) -> bytes:
        """That of the pilot's own final merge, from which `merge_status` is set. Else it is empty."""
        if summary := self._left_by_merge(merge.SUMMARY):
            self.merge_status = results.status(
                json.loads(summary), self._job["merge"].get("has_outputs", False)
            )
        return summary

    def for_next_merge(self, entries: list[Entry], leave_out: LeaveOut) -> list[Entry]:
        """What a lower merge sends of the entries that it has made."""
        workspace, order = self._workspace, self._job.get("merge", {})
        if self.is_own_merge or not order.get("is_lower") or not self._listing:
            return entries
        made = results.files_among((str(path) for path, _ in entries), workspace.folder, leave_out)
        if not made and not order.get("has_outputs"):
            # Its inputs were standard output, and so is its result.
            name, copy = workspace.log_names["stdout"], Path(workspace.staging, "printed")
            copy.parent.mkdir(parents=True, exist_ok=True)
            with open(workspace.logs["stdout"], "rb", closefd=False) as log, copy.open("wb") as sink:
                log.seek(0)
                shutil.copyfileobj(log, sink)
            leave_out.named.add(name)
            return [(copy, name)]
        names = results.standing_for_inputs(made, self._listing.names)
        return [(Path(workspace.path(name)), name) for name in names]

    def output_data(self) -> list[str]:
        """As local names and globs."""
        entries = self._job.get("output_data", [])
        local = [os.path.basename(name) if name.lower().startswith(_LOGICAL) else name for name in entries]
        return self.as_merged(local)

    def as_merged(self, patterns: list[str]) -> list[str]:
        """The pilot's own merge may leave an output in a folder, or its parts in a tar."""
        made = self._left_by_merge(merge.RESULTS) if patterns else b""
        return results.as_merged(patterns, json.loads(made)) if made else patterns

    def _left_by_merge(self, name: str, most_bytes: int = -1) -> bytes:
        if self.is_own_merge:
            path = f"{self._workspace.staging}/{name}"
            with contextlib.suppress(OSError), open(self._workspace.open_left(path), "rb") as file:
                return file.read(most_bytes)
        return b""
