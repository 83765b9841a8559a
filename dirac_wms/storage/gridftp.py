"""A storage element on a GridFTP server.

globus-url-copy moves the data. It can't measure, sum or delete a file, so gfal2's commands do that.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO, TypeVar
from urllib.parse import quote

from dirac_wms.core.errors import NotFound, Unavailable
from dirac_wms.storage.commands import Crashed, Runner
from dirac_wms.storage.element import (
    ElementSettings,
    StorageElement,
    absent,
    misconfigured,
    parse_adler32,
    split_path,
    trouble,
)
from dirac_wms.wire.checksums import Checksums
from dirac_wms.wire.staging import Place

T = TypeVar("T")

_NO_FILE = "(No such file or directory|Not a directory|Is a directory|File not found)"
# Only the server's own refusal counts: a client that misses its certificate uses the same words, and so may
# a file's name. globus-url-copy prints the reply's lines, and gfal2 joins them.
_ABSENT = re.compile(
    rf"^500-globus_xio: System error in (open|read): {_NO_FILE}\s*$"
    rf"| 550-GridFTP-Error-String: {_NO_FILE}\s+550 End\.\s*\Z"
    rf"|the server responded with an error\s+550 {_NO_FILE}",
    re.MULTILINE,
)


class GridFtpElement(StorageElement):
    own_checksum = "adler32"

    def __init__(self, settings: ElementSettings) -> None:
        self.name = settings.name
        _, _, host, root = settings.url.split("/", 3)
        self._base = f"gsiftp://{host}" + quote(f"/{root}".rstrip("/"))
        # Its own time-out would also count the time that our reader takes.
        self._copy = [_program(settings, "globus-url-copy", "globus-gass-copy-progs"), "-stall-timeout", "0"]
        packages = "gfal2-util-scripts gfal2-plugin-gridftp"
        self._stat = _program(settings, "gfal-stat", packages)
        self._sum = _program(settings, "gfal-sum", packages)
        self._remove = _program(settings, "gfal-rm", packages)
        # They look for their Python on the PATH, where a virtual environment hides it.
        python = Path(self._stat).with_name("python3")
        defaults = {"GFAL_PYTHONBIN": str(python)} if python.exists() else {}
        self._runner = Runner(settings, defaults, lambda _, text: bool(_ABSENT.search(text)))

    def open(self, path: str) -> BinaryIO:
        return self._runner.open([*self._copy, self._url(path), "-"], path)

    def _write(self, path: str, source: Path) -> None:
        self._runner.send([*self._copy, "-create-dest", "-", self._url(path)], path, source)

    def size(self, path: str) -> int:
        return _despite_crashes(lambda: self._size(path))

    def stated(self, path: str) -> Checksums:
        command = [self._sum, self._url(path), "ADLER32"]
        try:
            report = self._runner.output(command, "read", path)
        except Unavailable:
            # A server needn't have checksums, and reading the file shows any other trouble.
            return {}
        return {"adler32": adler32} if (adler32 := parse_adler32(report.strip().rpartition(" ")[2])) else {}

    def delete(self, path: str) -> None:
        _despite_crashes(lambda: self._delete(path))

    def _size(self, path: str) -> int:
        report = self._runner.output([self._stat, self._url(path)], "read", path)
        found = re.search(r"^\s*Size: (\d+)\s+(.*)$", report, re.MULTILINE)
        if not found:
            raise trouble(self.name, "read", path, "gfal-stat gave no size")
        if found[2] == "directory":
            raise absent(self.name, path)
        return int(found[1])

    def _delete(self, path: str) -> None:
        with contextlib.suppress(NotFound):
            # gfal-rm doesn't show the server's reply when it thinks that the file is missing.
            self.size(path)
            self._runner.output([self._remove, "--just-delete", self._url(path)], "delete", path)

    def place(self, path: str, write: bool) -> Place:
        return Place(element=self.name, way="command", address=self._url(path))

    def _url(self, path: str) -> str:
        split_path(path)
        return f"{self._base}/{quote(path)}"


def _despite_crashes(action: Callable[[], T]) -> T:
    """Now and then gfal2's commands corrupt their heap as they exit."""
    for _ in range(2):
        with contextlib.suppress(Crashed):
            return action()
    return action()


def _program(settings: ElementSettings, name: str, packages: str) -> str:
    found = shutil.which(name, path=settings.environment.get("PATH"))
    if not found:
        raise misconfigured(settings, f"{name} is not installed: on Debian, apt-get install {packages}")
    return os.path.abspath(found)
