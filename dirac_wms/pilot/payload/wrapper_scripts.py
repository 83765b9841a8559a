"""The shell scripts that lead up to a payload which the pilot can't start by itself.

They hold its environment, which so reaches neither a command line nor sudo or Apptainer. Each tells
the pilot through a FIFO how far it has come. What is said there can't be unsaid, so no payload can pass its
own failure off as the node's.
"""

from __future__ import annotations

import contextlib
import os
import re
import shlex
from collections.abc import Mapping, Sequence

from dirac_wms.pilot.common.errors import Verdict
from dirac_wms.pilot.host.spawn import MALFORMED, SHELL, Command
from dirac_wms.pilot.payload.workspace import Workspace
from dirac_wms.wire.messages import Assignment

# In the order in which they are reached. None is, if the account or the sandbox fails.
FILES, CONTAINER, ENVIRONMENT, WRAPPERS = "fcew"
FOLDER, INPUT, PROGRAM, REPEAT, OUTPUT, ERROR, STARTED = "dipaors"
# As a step of PATH in a container, it stands for the image's own.
IMAGE_PATH = "$PATH"

_FILES = ("steps", "inner", "inner.last", "outer")
_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]*")


def export_lines(variables: Mapping[str, str], in_image: bool) -> list[str]:
    """Shell commands that set those of the variables that a shell can."""
    lines = []
    for name in filter(_NAME.fullmatch, variables):
        steps = variables[name].split(":") if in_image and name == "PATH" else []
        value = ":".join('"$PATH"' if step == IMAGE_PATH else shlex.quote(step) for step in steps)
        lines.append(f"command export {name}={value or shlex.quote(variables[name])}")
    return lines


def _set_aside(file: str, job: Assignment) -> str:
    """Shell text that keeps what earlier attempts wrote out of this one's result. `file` is quoted."""
    return f"{{ [ ! -s {file} ] || command -p mv {file} {file}.before-attempt-{job['attempt']}; }}"


def _mark(file: str, job: Assignment) -> str:
    """Likewise, for a log that may hold other jobs' lines, of which none may be lost."""
    note = f"[dirac-wms: job {job['job']} starts again here, so what it wrote above is void]"
    return f"{{ [ ! -s {file} ] || printf '\\n%s\\n' '{note}' >>{file}; }}"


class WrapperProgress:
    """A FIFO on which the wrapper scripts tell the pilot which step they have reached."""

    def __init__(self, workspace: Workspace) -> None:
        self._folder = workspace.folder
        self._post = workspace.post()
        self.fifo = f"{self._post}/steps"
        for name in _FILES if workspace.is_reused else ():
            with contextlib.suppress(FileNotFoundError):
                os.unlink(f"{self._post}/{name}")
        os.mkfifo(self.fifo)
        self._steps = os.open(self.fifo, os.O_RDWR | os.O_NONBLOCK)
        # A sandboxed payload is its owner, and could otherwise read away what has been said.
        os.chmod(self.fifo, 0o222)
        self._heard = ""

    @property
    def step(self) -> str:
        """The last one that was begun."""
        if self._steps >= 0 and STARTED not in self._heard:
            with contextlib.suppress(BlockingIOError):
                self._heard += os.read(self._steps, 64).decode("latin-1")
        return STARTED if STARTED in self._heard else self._heard[-1:]

    @property
    def has_started(self) -> bool:
        return self.step == STARTED

    def close(self) -> None:
        self._heard = self.step
        os.close(self._steps)
        self._steps = -1

    def write(self, line: Command, job: Assignment, wrappers: Sequence[str], in_image: bool) -> str:
        """Returns the script's path."""
        variables = line.environment
        if any(not name or "=" in name for name in variables):
            raise Verdict("failed", MALFORMED)
        lines = [self._say(ENVIRONMENT), f"cd {shlex.quote(self._folder)} || exit", "unset OLDPWD"]
        lines += export_lines(variables, in_image)
        ending = self._ending(line, job)
        if wrappers:
            # A wrapper may run the payload itself, with `exec "$@"`.
            rest = shlex.join([SHELL, self._save("inner.last", ending)])
            bash = '[ -z "$BASH_VERSION" ] && command -v bash >/dev/null && exec bash "$0"'
            lines = [bash, *lines, self._say(WRAPPERS)]
            for wrapper in map(shlex.quote, wrappers):
                lines += [f"set -- {rest}", f"[ -r {wrapper} ] || exit", f". {wrapper}"]
            ending = [f"exec {rest}"]
        return self._save("inner", [*lines, *ending])

    def contain(self, script: str, words: list[str], variables: Mapping[str, str]) -> str:
        """Returns the path of a script that runs the other one after `words`."""
        exports = [f"export {name}={shlex.quote(value)}" for name, value in variables.items()]
        enter = f"cd {shlex.quote(self._folder)} || exit"
        last = f"exec {shlex.join([*words, SHELL, script])}"
        return self._save("outer", [enter, self._say(CONTAINER), *exports, last])

    def _ending(self, line: Command, job: Assignment) -> list[str]:
        program, words = shlex.quote(line.program), [line.program, *line.arguments[1:]]
        # Such names, as of bash's exported functions, can't be set in a shell.
        odd = [f"{name}={value}" for name, value in line.environment.items() if not _NAME.fullmatch(name)]
        if odd and "=" not in line.program:
            words = ["/usr/bin/env", "--", *odd, *words]
        places = job.get("places")
        stdin = (places and places["stdin"]) or job.get("stdin")
        source = shlex.quote(os.path.join(self._folder, stdin) if stdin else os.devnull)
        exists = f"[ -f {program} ]" if "/" in line.program else f"command -v -- {program} >/dev/null"
        lines = [self._say(INPUT), f"exec <{source} || exit", self._say(PROGRAM), f"{exists} || exit"]
        if places:
            if places["folder"]:
                lines[:0] = [self._say(FOLDER), f"cd {shlex.quote(places['folder'])} || exit", "unset OLDPWD"]
            if "/" in line.program:
                # Nobody has mended its mode, as is done for a program that is shipped.
                lines.append(f"[ -x {program} ] || exit")
            if places.get("unasked") and places["stdout"] not in ("", *places.get("rerun", ())):
                # Nothing can take one job's lines out of a file that others may be appending to.
                file = shlex.quote(places["stdout"])
                lines += [self._say(REPEAT), f"[ ! -f {file} ] || [ ! -s {file} ] || exit"]
            lines += self._append(OUTPUT, 1, places["stdout"], f"{places['label']}.o{job['job']}", job)
            lines += self._append(ERROR, 2, places["stderr"], f"{places['label']}.e{job['job']}", job)
        return [*lines, self._say(STARTED), f"exec {shlex.join(words)}"]

    def _append(self, step: str, descriptor: int, path: str, name: str, job: Assignment) -> list[str]:
        """Sends a stream to the end of `path`, or of the file `name` in it if it is a folder."""
        if not path:
            return []
        file, inside = shlex.quote(path), shlex.quote(f"{path}/{name}")
        in_folder, in_file = f"exec {descriptor}>>{inside}", f"exec {descriptor}>>{file}"
        if (own := job["places"].get("rerun")) is not None:
            in_folder = f"{_set_aside(inside, job)} && {in_folder}"
            if path in own and (descriptor == 1 or path != job["places"]["stdout"]):
                in_file = f"{_set_aside(file, job)} && {in_file}"
            elif path not in own and descriptor == 2:
                in_file = f"{_mark(file, job)} && {in_file}"
        choice = f"if [ -d {file} ]; then {in_folder}; else {in_file}; fi"
        return [self._say(step), f"{choice} || exit"]

    def _say(self, step: str) -> str:
        return f"printf {step} >{shlex.quote(self.fifo)} || exit"

    def _save(self, name: str, lines: list[str]) -> str:
        text = "\n".join([*lines, ""])
        if "\0" in text:
            raise Verdict("failed", MALFORMED)
        with open(path := f"{self._post}/{name}", "xb") as file:
            file.write(os.fsencode(text))
            os.fchmod(file.fileno(), 0o644)
        return path
