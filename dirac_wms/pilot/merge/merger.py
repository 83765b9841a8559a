"""Merges each output name by its recipe or its format, or leaves it in parts and says why.

Whether a first line is a header, or a file is text, depends on every part. So a lower merge of a tree runs
only `hadd` and recipes that are said to be associative, and hands all the rest up as it is. The final merge
decides as a single one would.
"""

from __future__ import annotations

import contextlib
import errno
import json
import os
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from dirac_wms.pilot.common.errors import Verdict
from dirac_wms.pilot.merge import (
    MANIFEST,
    ORDER,
    RESULTS,
    SUMMARY,
    VERDICT,
    NotMergeable,
    formats,
    lines,
    parts,
)
from dirac_wms.pilot.merge.commands import Commands
from dirac_wms.pilot.merge.parts import Part
from dirac_wms.wire.staging import PARTS_SUFFIX, Merge, MergedFile, MergeSummary

# A lower merge's result. Anything else in its output is a recipe's litter.
_HANDED_UP = "parts-for-the-next-merge.tar"
_CLASHES = (errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG)


def run(staging: str) -> int:
    """A failure's outcome and message are left in the staging folder, since the logs are the inputs'."""
    try:
        merger = _Merger(staging, *json.loads(Path(staging, ORDER).read_bytes()))
        with open(f"{staging}/{MANIFEST}", "rb") as manifest:
            merger.take(manifest)
        merger.merge()
    except (Verdict, OSError) as error:
        verdict = Verdict.of_error(error, "merge")
        with contextlib.suppress(OSError):
            Path(staging, VERDICT).write_text(json.dumps([verdict.outcome, verdict.message]))
        return 1
    return 0


class _Merger:
    def __init__(self, staging: str, order: Merge, logs: list[str]) -> None:
        self._logs = logs
        self._staging = staging
        self._order = order
        self._commands = Commands(staging, order)
        self._parts: dict[str, list[Part]] = {}
        self._input_folders: set[str] = set()
        self._results: dict[str, str] = {}
        self._tars: set[str] = set()
        self._not_added: dict[str, list[str]] = {}

    def take(self, manifest: IO[bytes]) -> None:
        """Groups the data by name, and passes the logs on."""
        logs = {"stdout": sys.stdout.buffer, "stderr": sys.stderr.buffer}
        for role, folder, name, subjob, from_merge in map(json.loads, manifest):
            path = os.path.join(folder, name)
            self._input_folders.add(folder)
            if role != "data":
                lines.append(path, logs[role], not from_merge and lines.is_text(path))
            elif not from_merge:
                self._parts.setdefault(name, []).append(Part(path, ((subjob, subjob),)))
            elif name == _HANDED_UP:
                for own_name, part in parts.unpack(path, folder):
                    self._parts.setdefault(own_name, []).append(part)
        for log in logs.values():
            log.flush()

    def merge(self) -> None:
        if self._order.get("is_lower"):
            self._hand_up()
        else:
            self._finish()

    def _hand_up(self) -> None:
        for name, some in self._parts.items():
            with contextlib.suppress(NotMergeable):
                method = self._commands.method(name, some)
                if method == "hadd" or (method and self._order.get("is_associative")):
                    self._parts[name] = [Part(self._by_command(name, some), parts.subjobs_of(some))]
        with self._making(_HANDED_UP), open(_HANDED_UP, "wb") as sink:
            parts.pack(
                ((name, part) for name, some in self._parts.items() for part in some), sink, with_times=True
            )

    def _by_command(self, name: str, some: list[Part]) -> str:
        """A recipe writes under the output's own name, as it does in the final merge."""
        with self._making(name):
            if self._commands.run(name, some):
                os.unlink(name)
                raise NotMergeable("the next hadd would take only the last cycle of each object")
        os.replace(name, some[0].path)
        return some[0].path

    def _finish(self) -> None:
        summary: MergeSummary = {"Files": {}, "Unchanged": 0, "InCatalogue": self._order.get("left", [])}
        for name, some in sorted(self._parts.items()):
            subjobs = [list(run) for run in parts.subjobs_of(some)]
            try:
                with self._making(name):
                    method = self._merge_one(name, some)
            except NotMergeable as reason:
                Path(name).unlink(missing_ok=True)
                summary["Files"][name] = {"Method": "parts", "Subjobs": subjobs, "Reason": str(reason)}
                continue
            self._results[name] = name
            if method:
                summary["Files"][name] = {"Method": method, "Subjobs": subjobs}
                if objects := self._not_added.get(name):
                    summary["Files"][name]["NotAdded"] = objects
            else:
                summary["Unchanged"] += 1
        # These go last, since a merged file must have its own name, while a tar can take a longer one.
        for name, file in summary["Files"].items():
            if file["Method"] == "parts":
                self._leave_in_parts(name, file)
        Path(self._staging, RESULTS).write_text(json.dumps(self._results))
        Path(self._staging, SUMMARY).write_text(json.dumps(summary))

    def _merge_one(self, name: str, some: list[Part]) -> str:
        """Returns the method, or nothing for a file that one subjob alone made, which stays as it is."""
        first, last = some[0].subjobs[0][0], some[-1].subjobs[-1][1]
        if method := self._commands.method(name, some):
            self._not_added[name] = self._commands.run(name, some)
            return method
        # The only subjob's JSON must become a list, as that of several would.
        if first < last or self._order.get("subjobs") == 1:
            try:
                return formats.merge(name, [part.path for part in some], name)
            except NotMergeable:
                if first < last:
                    raise
        shutil.move(some[0].path, name)
        return ""

    def _leave_in_parts(self, name: str, file: MergedFile) -> None:
        target = name + PARTS_SUFFIX
        while target in self._tars or target in self._parts or os.path.isdir(target):
            target += PARTS_SUFFIX
        with self._making(target), open(target, "wb") as sink:
            parts.pack(((os.path.basename(name), part) for part in self._parts[name]), sink, with_times=False)
        self._results[name] = file["Path"] = target
        self._tars.add(target)

    @contextlib.contextmanager
    def _making(self, name: str) -> Iterator[None]:
        """Clears the way for a result, which may replace a shipped file but no input or log."""
        steps = name.split("/")
        if any("/".join(steps[:depth]) in self._input_folders for depth in range(1, len(steps))):
            raise Verdict("failed", f"Can't merge {name}: the merge keeps its inputs there")
        if name in self._logs:
            raise Verdict("failed", f"Can't merge {name}: that is the name of the merge's log")
        try:
            os.makedirs(os.path.dirname(name) or ".", exist_ok=True)
            Path(name).unlink(missing_ok=True)
            yield
        except OSError as error:
            if error.errno not in _CLASHES:
                raise
            raise Verdict("failed", f"Can't merge {name}: {error.strerror}") from None
