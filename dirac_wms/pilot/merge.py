"""The payload of a merge that has no executable: `python pilot.pyz --merge STAGING_FOLDER`.

It runs in the attempt's folder. The staging folder holds the manifest and the recipe, if there is one.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import subprocess
import sys
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from dirac_wms.pilot import merge_rule
from dirac_wms.pilot.command import INPUT_LIST, SHELL
from dirac_wms.pilot.listing import list_line
from dirac_wms.pilot.verdict import Verdict

MANIFEST, RECIPE, SEAMS, VERDICT = "inputs", "recipe", "seams", "verdict"
# If it is there, the shell text that runs the recipe in the job's container.
RUNNER = "runner"

_CLASHES = (errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG)


def main(staging: str) -> int:
    """A failure's outcome and message are left in the staging folder, since the logs are the inputs'."""
    try:
        with open(f"{staging}/{MANIFEST}", "rb") as manifest:
            _Merge(manifest, staging).run()
    except (Verdict, OSError) as error:
        verdict = Verdict.of_error(error, "merge")
        with contextlib.suppress(OSError):
            Path(staging, VERDICT).write_text(json.dumps([verdict.outcome, verdict.message]))
        return 1
    return 0


class _Merge:
    """Of each input it remembers only where the manifest names it."""

    def __init__(self, manifest: IO[bytes], staging: str) -> None:
        self._manifest = manifest
        self._staging = staging
        self._recipe = os.fsdecode(Path(staging, RECIPE).read_bytes())
        runner = Path(staging, RUNNER)
        self._runner = os.fsdecode(runner.read_bytes()) if runner.exists() else self._recipe
        self._offsets: dict[str, array[int]] = {}
        self._input_folders: set[str] = set()
        self._written: set[str] = set()
        self._seams: dict[str, str] = {}

    def run(self) -> None:
        self._survey()
        if self._recipe:
            for name in self._offsets:
                self._cook(name)
            return
        # Text goes first, since it must have its own name, while a tar can take a longer one.
        packed = [name for name in self._offsets if not self._join(name)]
        Path(self._staging, SEAMS).write_text(json.dumps(self._seams))
        for name in sorted(packed):
            target = name + merge_rule.SUFFIX
            while target in self._written or os.path.isdir(target):
                target += merge_rule.SUFFIX
            with self._making(target), open(target, "wb") as sink:
                merge_rule.pack(name, self._sources(name), sink)

    def _survey(self) -> None:
        """Groups the data by name, and passes the logs on."""
        logs = {"stdout": sys.stdout.buffer, "stderr": sys.stderr.buffer}
        offset = 0
        for line in self._manifest:
            role, folder, name, _ = json.loads(line)
            path = os.path.join(folder, name)
            self._input_folders.add(folder)
            if role == "data":
                name = name if self._recipe else merge_rule.original_name(path, name)
                self._offsets.setdefault(name, array("q")).append(offset)
            else:
                merge_rule.join([path], logs[role])
                logs[role].flush()
            offset += len(line)

    def _sources(self, name: str) -> Iterator[merge_rule.Source]:
        for offset in self._offsets[name]:
            self._manifest.seek(offset)
            _, folder, own_name, comment = json.loads(self._manifest.readline())
            yield merge_rule.Source(os.path.join(folder, own_name), own_name != name, comment)

    def _join(self, name: str) -> bool:
        if not all(merge_rule.is_text(source.path) for source in self._sources(name)):
            return False
        with self._making(name), open(name, "wb") as sink:
            merge_rule.join((source.path for source in self._sources(name)), sink)
        if seams := merge_rule.seams(self._sources(name)):
            self._seams[name] = seams
        return True

    def _cook(self, name: str) -> None:
        listing, here = f"{self._staging}/list", os.getcwd()
        with open(listing, "wb") as file:
            file.writelines(list_line(here, source.path) for source in self._sources(name))
        environment = {**os.environ, "DIRAC_WMS_OUTPUT": name, INPUT_LIST: listing}
        with self._making(name):
            # What the recipe says must not end up in the joined standard output.
            code = subprocess.call([SHELL, "-c", self._runner], env=environment, stdout=sys.stderr)
        if code:
            ending = f"exited with code {code}" if code > 0 else f"was ended by signal {-code}"
            raise Verdict("failed", f"The merge recipe for {name} {ending}: {self._recipe}")
        if not os.path.exists(name):
            raise Verdict("failed", f"The merge recipe didn't write {name}: {self._recipe}")

    @contextlib.contextmanager
    def _making(self, name: str) -> Iterator[None]:
        """Clears the way for a result, which may replace a shipped file but no input or log."""
        parts = name.split("/")
        if any("/".join(parts[:depth]) in self._input_folders for depth in range(1, len(parts))):
            raise Verdict("failed", f"Can't merge {name}: the merge keeps its inputs there")
        try:
            os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
            if os.path.exists(name):
                if any(os.path.samestat(os.stat(name), os.fstat(log)) for log in (1, 2)):
                    raise Verdict("failed", f"Can't merge {name}: that is the name of the merge's log")
                os.unlink(name)
            yield
        except OSError as error:
            if error.errno not in _CLASHES:
                raise
            raise Verdict("failed", f"Can't merge {name}: {error.strerror}") from None
        self._written.add(name)
