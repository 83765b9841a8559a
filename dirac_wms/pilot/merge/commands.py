"""Merges with an outside program: the operator's recipe, or ROOT's `hadd`. Both run in the job's image."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sys
import tempfile
from functools import cached_property
from pathlib import Path
from typing import IO

from dirac_wms.pilot.common.errors import Verdict
from dirac_wms.pilot.merge import RUNNER, NotMergeable, root_objects
from dirac_wms.pilot.merge.parts import Part
from dirac_wms.pilot.payload.command import INPUT_LIST, SHELL
from dirac_wms.pilot.payload.input_list import list_line
from dirac_wms.wire.staging import Merge, recipe_for

# -ff keeps the inputs' compression, so trees are copied without being unpacked.
_HADD = 'hadd -ff "$DIRAC_WMS_OUTPUT" "@$DIRAC_WMS_INPUT_LIST"'
# `hadd` exits with 0 after these, having left out or only copied what it couldn't add.
_HADD_TROUBLE = re.compile(rb"^(?:Error|Fatal|SysError) in <|^Warning in <T\w+::(?:Merge|Add|Init|Recover)")
_MISSING = {
    71: "the job's PATH has no hadd",
    72: "the job's PATH has hadd but no root, which is needed to see that hadd drops nothing",
}
# The `root` beside `hadd` is of its version.
_FIND_ROOT = """hadd=$(command -v hadd) || exit 71
hadd=$(readlink -f "$hadd" 2>/dev/null || echo "$hadd"); root=${hadd%/*}/root
[ -x "$root" ] || root=$(command -v root) || exit 72"""
_LIST_OBJECTS = f'{_FIND_ROOT}\nexec "$root" -l -b -n -q "$DIRAC_WMS_OUTPUT" </dev/null'
_REASON_CHARACTERS = 200


class Commands:
    def __init__(self, staging: str, order: Merge) -> None:
        self._staging = staging
        self._order = order
        runner = Path(staging, RUNNER)
        self._runner = os.fsdecode(runner.read_bytes()) if runner.exists() else "exec"

    def method(self, name: str, parts: list[Part]) -> str:
        """`recipe`, `hadd`, or nothing if no command is needed. Raises NotMergeable if ROOT is missing."""
        if recipe_for(self._order, name):
            return "recipe"
        if not name.lower().endswith(".root") or parts[0].subjobs[0][0] == parts[-1].subjobs[-1][1]:
            return ""
        if len(parts) > 1 and self._obstacle:
            raise NotMergeable(self._obstacle)
        return "hadd"

    def run(self, name: str, parts: list[Part]) -> list[str]:
        """Writes the file `name`. Returns the objects in it that `hadd` has only put side by side."""
        if recipe := recipe_for(self._order, name):
            self._follow(recipe, name, [part.path for part in parts])
        elif len(parts) == 1:
            shutil.move(parts[0].path, name)
        else:
            return self._add(name, [part.path for part in parts])
        return []

    def _follow(self, recipe: str, name: str, paths: list[str]) -> None:
        # What the recipe says must not end up in the joined standard output.
        if code := self._shell(recipe, name, os.getcwd(), paths, sys.stderr.buffer):
            ending = f"exited with code {code}" if code > 0 else f"was ended by signal {-code}"
            raise Verdict("failed", f"The merge recipe for {name} {ending}: {recipe}")
        if not os.path.exists(name):
            raise Verdict("failed", f"The merge recipe didn't write {name}: {recipe}")

    def _add(self, name: str, paths: list[str]) -> list[str]:
        """ROOT reads `?` and `#` in a file's name as parts of a URL, so it is given plain names."""
        with (
            tempfile.TemporaryDirectory(dir=self._staging) as folder,
            tempfile.TemporaryFile(dir=folder) as said,
        ):
            links = [f"{number}.root" for number in range(len(paths))]
            for path, link in zip(paths, links):
                os.symlink(os.path.abspath(path), f"{folder}/{link}")
            code = self._shell(_HADD, f"{folder}/sum.root", folder, links, said)
            said.seek(0)
            trouble = next(filter(_HADD_TROUBLE.match, said), b"").replace(os.fsencode(f"{folder}/"), b"")
            if code or trouble:
                cause = trouble.decode(errors="replace").strip()[:_REASON_CHARACTERS]
                raise NotMergeable(f"hadd failed: {cause or f'it exited with code {code}'}")
            not_added = self._not_added(folder, links)
            shutil.move(f"{folder}/sum.root", name)
        return not_added

    def _not_added(self, folder: str, links: list[str]) -> list[str]:
        Path(macro := f"{folder}/{root_objects.MACRO_FILE}").write_text(root_objects.MACRO)
        with tempfile.TemporaryFile(dir=folder) as listing:
            if code := self._shell(_LIST_OBJECTS, macro, folder, links, listing):
                raise NotMergeable(f"ROOT can't list what the parts hold: it exited with code {code}")
            listing.seek(0)
            return root_objects.not_added(listing)

    @cached_property
    def _obstacle(self) -> str:
        """Why ROOT files can't be added here, if they can't."""
        code = self._shell(_FIND_ROOT, "", "", [], sys.stderr.buffer)
        return _MISSING.get(code, f"the job's container exited with code {code}") if code else ""

    def _shell(self, text: str, output: str, folder: str, inputs: list[str], log: IO[bytes]) -> int:
        listing = f"{self._staging}/list"
        with open(listing, "wb") as file:
            file.writelines(list_line(folder, path) for path in inputs)
        environment = {**os.environ, "DIRAC_WMS_OUTPUT": output, INPUT_LIST: listing}
        words = [SHELL, "-c", f"{self._runner} {SHELL} -c {shlex.quote(text)}"]
        return subprocess.call(words, env=environment, stdout=log, stderr=log)
