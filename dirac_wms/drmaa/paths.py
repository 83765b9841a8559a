"""A template's command and files, and the JDL that has them in place or has them travel."""

import getpass
import os
import re
import sys
from collections.abc import Iterable, Mapping
from fnmatch import fnmatchcase
from typing import Any

from dirac_wms.client.jdl_writer import placeholder
from dirac_wms.drmaa.errors import ConflictingAttributeValuesException
from dirac_wms.drmaa.helpers import HOME, INDEX, JOB_ID, WORKING
from dirac_wms.drmaa.submission import STDERR, STDOUT
from dirac_wms.drmaa.template import Template
from dirac_wms.wire.shared import is_inside, whereabouts

SEQUENCE = "DrmaaIndex"
# A program that is installed needs more than its own file, so the worker must have its own.
_INSTALLED = ("/bin", "/sbin", "/usr", "/opt", "/cvmfs", "/nix", "/snap")
_STREAMS = {"i": "inputPath", "o": "outputPath", "e": "errorPath"}
_IN_PLACE = {"i": "StdInputPath", "o": "StdOutputPath", "e": "StdErrorPath"}


class Paths:
    """All are absolute, and still have INDEX in them. `indexes` is None for a single job."""

    def __init__(self, template: Template, indexes: range | None) -> None:
        self._template = template
        self._indexes = indexes
        self._home = os.path.expanduser("~")
        self.name = template.jobName.replace("/", "_") or os.path.basename(template.remoteCommand)
        self.label = self.name[:50]
        self.folder = self._absolute(template.workingDirectory, self._home)
        self.streams: dict[str, str] = {}
        self._forced = set(template.transferFiles)
        for letter, name in _STREAMS.items():
            host, _, path = getattr(template, name).partition(":")
            if path and not (letter == "e" and template.joinFiles):
                self.streams[letter] = self._absolute(self._filled(path), self.folder)
                if letter in self._forced and not _is_this_machine(host):
                    cause = f"{name} is on {host}, and transferFiles can reach only this machine"
                    raise ConflictingAttributeValuesException(cause)
        if indexes is None and any(INDEX in path for path in (self.folder, *self.streams.values())):
            raise ConflictingAttributeValuesException(f"a path has {INDEX}, which only runBulkJobs fills")
        command = template.remoteCommand
        local = self._absolute(command, self.folder)
        self._command = local if "/" in command or os.path.isfile(self.first(local)) else command

    def first(self, path: str) -> str:
        return path.replace(INDEX, str(self._indexes[0])) if self._indexes else path

    def choose(self, offered: Iterable[Mapping[str, Any]]) -> Mapping[str, Any] | None:
        """A file system that this machine shares, and that has every path that the template names."""
        named = [path for letter, path in self.streams.items() if letter not in self._forced]
        if self._template.workingDirectory or set(named) <= {os.devnull}:
            named.append(self.folder)
        here = whereabouts().lower()
        for system in offered:
            is_mounted = any(fnmatchcase(here, pattern.lower()) for pattern in system["Hosts"])
            if is_mounted and all(self._has(system["Paths"], path) for path in named):
                return system
        return None

    def transferred(self, roots: list[str] | None) -> dict[str, str]:
        """The streams that travel. `roots` are the folders of the job's file system, if it has one."""
        streams = self.streams.items()
        return {letter: path for letter, path in streams if roots is None or letter in self._forced}

    def defaults(self, roots: list[str] | None) -> dict[str, object]:
        """What the category or the native specification may overrule."""
        return {"WorkingDirectory": self._home} if roots and self._has(roots, self._home) else {}

    def attributes(self, roots: list[str] | None) -> dict[str, object]:
        travelling, joins = self.transferred(roots), self._template.joinFiles
        made: dict[str, Any] = {
            _IN_PLACE[letter]: self._jdl(path).replace(JOB_ID, placeholder("job_id"))
            for letter, path in self.streams.items()
            if letter not in travelling
        }
        if roots is not None and self._template.workingDirectory:
            made["WorkingDirectory"] = self._jdl(self.folder)
        if joins and "StdOutputPath" in made:
            if os.path.isdir(self.first(self.streams["o"])):
                made["StdOutputPath"] += f"/{self.label}.o{placeholder('job_id')}"
            made["StdErrorPath"] = made["StdOutputPath"]
        elif joins or travelling.keys() - {"i"}:
            # Two streams that go to one file keep their order only if they are caught together.
            is_one = (
                "o" in travelling
                and travelling["o"] == travelling.get("e")
                and not os.path.isdir(travelling["o"])
            )
            made |= {"StdOutput": STDOUT, "StdError": STDOUT if joins or is_one else STDERR}
        made["Executable"], shipped = self._jdl(self._command), []
        if self._must_ship_command(roots):
            made["Executable"] = self._jdl(os.path.basename(self._command))
            shipped.append(self._command)
        if (source := travelling.get("i", os.devnull)) != os.devnull:
            made["StdInput"] = self._jdl(os.path.basename(source))
            # Without its input the job fails, as the specification asks.
            if os.path.isfile(self.first(source)):
                shipped.append(source)
        return {**made, "InputSandbox": [self._jdl(path) for path in shipped] or None}

    def _must_ship_command(self, roots: list[str] | None) -> bool:
        path = self.first(self._command)
        if not (os.path.isabs(path) and os.path.isfile(path)) or self._has(roots or [], self._command):
            return False
        return not (path == sys.executable or is_inside(os.path.realpath(path), _INSTALLED))

    def _has(self, roots: list[str], path: str) -> bool:
        """Links count as the pilot will find them, since this machine sees the same files."""
        return is_inside(os.path.realpath(self.first(path)), map(os.path.realpath, roots))

    def _filled(self, path: str) -> str:
        """With the variables that Grid Engine has for a stream's path, except for JOB_ID."""

        def value(found: re.Match[str]) -> str:
            known = {"HOME": self._home, "JOB_NAME": self.name, "TASK_ID": INDEX if self._indexes else "0"}
            return known.get(found[1]) or getpass.getuser()

        return re.sub(r"\$(HOME|USER|JOB_NAME|TASK_ID)", value, os.path.expanduser(path))

    def _absolute(self, path: str, base: str) -> str:
        for mark, folder in ((HOME, self._home), (WORKING, base)):
            if path.startswith(mark):
                return os.path.join(folder, path.removeprefix(mark).lstrip("/")).rstrip("/") or "/"
        return os.path.join(base, path) if path else base

    def _jdl(self, path: str) -> str:
        return path.replace(INDEX, placeholder(SEQUENCE)) if self._indexes else path


def _is_this_machine(host: str) -> bool:
    own = os.uname().nodename
    return host.lower().partition(".")[0] in ("", "localhost", own.lower().partition(".")[0])
