"""A checkpoint as one sandbox archive: a manifest, the logs so far, and the files in the manifest's order."""

from __future__ import annotations

import hashlib
import io
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from typing import IO, NamedTuple

from dirac_wms.pilot.checkpoints.files import FILE, LINK, CheckpointFolder, Member, require_inside
from dirac_wms.pilot.common.errors import Verdict
from dirac_wms.pilot.payload.watchdog import Used
from dirac_wms.pilot.payload.workspace import Workspace
from dirac_wms.wire.errors import ArchiveTooLarge
from dirac_wms.wire.globs import is_glob
from dirac_wms.wire.messages import Assignment, FileKind
from dirac_wms.wire.sandbox import MAX_MEMBERS, UNLIMITED, reading, size_in_words
from dirac_wms.wire.tar_writing import compressed, file_entry

_LOGICAL = "lfn:"
_NAMES_IN_A_MESSAGE = 5
_OWN_MEMBERS = 3


class Manifest(NamedTuple):
    used: Used  # by all the work that led to it
    logs: list[FileKind]
    members: list[Member]
    kept: list[str]  # inputs among the CheckpointFiles that are unchanged, and so needn't travel

    @classmethod
    def read(cls, file: IO[bytes]) -> Manifest:
        used, logs, members, kept = json.load(file)
        return cls(Used(*used), logs, [Member(*each) for each in members], kept)


class Archiver:
    """It blocks. `check` is called often, and may raise to end the work."""

    def __init__(self, job: Assignment, workspace: Workspace, check: Callable[[], object]) -> None:
        self._job = job
        self._workspace = workspace
        self._check = check
        self._folder = CheckpointFolder(workspace, check)

    def pack(self, used: Used, sink: IO[bytes], limit_bytes: int) -> str:
        """Returns a digest of the CheckpointFiles. Raises a Verdict for what the payload got wrong."""
        content = hashlib.sha256()
        try:
            state = self._state()
            members = {**self._outputs(), **state}
            kept = sorted(name for name, each in members.items() if self._is_input(each))
            logs = self._workspace.logs
            manifest = Manifest(used, list(logs), [members[n] for n in sorted(members.keys() - kept)], kept)
            size = sum(each.size for each in manifest.members)
            size += sum(os.fstat(log).st_size for log in logs.values())
            if size > limit_bytes:
                raise _too_large(limit_bytes)
            if len(members) > MAX_MEMBERS - _OWN_MEMBERS:
                raise Verdict("failed", f"The checkpoint has more than {MAX_MEMBERS:,} files and folders")
        except ArchiveTooLarge as error:
            raise Verdict("failed", f"The checkpoint can't be saved: {error}") from None
        except PermissionError:
            raise Verdict("failed", "The checkpoint can't be saved: a folder can't be read") from None
        content.update(
            json.dumps([(n, each.kind, each.target) for n, each in sorted(state.items())]).encode()
        )
        for chunk in compressed(self._entries(manifest, state, content.update)):
            self._check()
            sink.write(chunk)
        if sink.tell() > limit_bytes:
            raise _too_large(limit_bytes)
        return content.hexdigest()

    def read_head(self, file: IO[bytes]) -> tuple[Used, dict[FileKind, IO[bytes]]]:
        """What was used, and a copy of each log. An ArchiveError if any part of the archive is damaged."""
        file.seek(0)
        with reading(file, UNLIMITED, self._check) as entries:
            manifest, logs = Manifest.read(next(entries).content), {}
            for kind, entry in zip(manifest.logs, entries):
                logs[kind] = copy = spool(self._workspace)
                shutil.copyfileobj(entry.content, copy)
            for _ in entries:
                pass
        return manifest.used, logs

    def restore(self, file: IO[bytes]) -> None:
        """Afterwards the CheckpointFiles are as they were saved, so one that had been removed is gone."""
        file.seek(0)
        with reading(file, UNLIMITED, self._check) as entries:
            manifest = Manifest.read(next(entries).content)
            for _ in zip(manifest.logs, entries):
                pass
            for pattern in self._job["checkpoint"]["files"]:
                self._folder.remove(self._folder.find(pattern), set(manifest.kept))
            for member in manifest.members:
                self._folder.put(member, next(entries).content if member.kind == FILE else None)

    def _state(self) -> dict[str, Member]:
        patterns = self._job["checkpoint"]["files"]
        found = {pattern: self._folder.find(pattern) for pattern in patterns}
        logs = self._workspace.log_names.values()
        named = [each for each in patterns if not is_glob(each) and os.path.normpath(each) not in logs]
        missing = [each for each in named if not found[each]] if any(found.values()) else named or patterns
        if missing:
            raise Verdict("failed", f"Missing checkpoint file: {', '.join(missing[:_NAMES_IN_A_MESSAGE])}")
        state = self._folder.with_targets({n: each for some in found.values() for n, each in some.items()})
        require_inside({name: each for name, each in state.items() if name not in self._workspace.inputs})
        return state

    def _outputs(self) -> dict[str, Member]:
        """What it has written of its results so far would otherwise be missing after a move."""
        data = self._job.get("output_data", ())
        local = (os.path.basename(name) if name.lower().startswith(_LOGICAL) else name for name in data)
        found: dict[str, Member] = {}
        for pattern in filter(self._workspace.holds, (*self._job.get("outputs", ()), *local)):
            found.update(self._folder.find(pattern))
        return self._folder.with_targets(found)

    def _is_input(self, member: Member) -> bool:
        return member.kind != LINK and member.name in self._workspace.inputs

    def _entries(
        self, manifest: Manifest, state: dict[str, Member], on_state: Callable[[bytes], object]
    ) -> Iterator[bytes]:
        text = json.dumps(manifest).encode()
        yield from file_entry("manifest.json", len(text), io.BytesIO(text))
        for kind, descriptor in self._workspace.logs.items():
            with open(descriptor, "rb", closefd=False) as log:
                log.seek(0)
                yield from file_entry(kind, os.fstat(descriptor).st_size, log)
        for member in manifest.members:
            if member.kind != FILE:
                continue
            try:
                file = self._folder.open(member.name)
            except PermissionError:
                raise Verdict("failed", f"The checkpoint file {member.name} can't be read") from None
            with file:
                for chunk in file_entry(f"files/{member.name}", member.size, file):
                    if member.name in state:
                        on_state(chunk)
                    yield chunk


def spool(workspace: Workspace) -> IO[bytes]:
    """A file that no payload can reach."""
    return tempfile.TemporaryFile(dir=os.path.dirname(workspace.root))


def _too_large(limit_bytes: int) -> Verdict:
    limit = size_in_words(limit_bytes)
    return Verdict(
        "failed", f"The checkpoint, with the logs and outputs, is larger than the limit of {limit}"
    )
