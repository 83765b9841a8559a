"""A storage element on an XRootD server."""

import contextlib
import sys
from pathlib import Path
from typing import BinaryIO

from dirac_wms.core.errors import NotFound
from dirac_wms.storage.commands import Runner
from dirac_wms.storage.element import (
    ElementSettings,
    StorageElement,
    parse_adler32,
    split_path,
    trouble,
    without_query,
)
from dirac_wms.wire.checksums import Checksums
from dirac_wms.wire.staging import Place

_CLIENT = (sys.executable, "-P", str(Path(__file__).with_name("xrootd_client.py")))
_ABSENT = 3  # as in that program, which can't be imported without loading the library


class XRootDElement(StorageElement):
    own_checksum = "adler32"

    def __init__(self, settings: ElementSettings) -> None:
        self.name = settings.name
        self._base = settings.url if settings.url.endswith("/") else f"{settings.url}/"
        # By default the client tries a closed port for many minutes.
        self._runner = Runner(settings, {"XRD_CONNECTIONRETRY": "1"}, lambda code, _: code == _ABSENT)

    def open(self, path: str) -> BinaryIO:
        return self._runner.open([*_CLIENT, "read", self._url(path)], path)

    def _write(self, path: str, source: Path) -> None:
        try:
            size = source.stat().st_size
        except OSError as error:
            raise trouble(self.name, "write", path, error.strerror) from error
        self._runner.send([*_CLIENT, "write", self._url(path), str(size)], path, source)

    def size(self, path: str) -> int:
        return int(self._runner.output([*_CLIENT, "size", self._url(path)], "read", path))

    def stated(self, path: str) -> Checksums:
        size, *answer = self._runner.output([*_CLIENT, "checksum", self._url(path)], "read", path).split()
        adler32 = parse_adler32(answer[1]) if len(answer) == 2 and answer[0] == "adler32" else ""
        return {"size": int(size), "adler32": adler32} if adler32 else {}

    def delete(self, path: str) -> None:
        with contextlib.suppress(NotFound):
            self._runner.output([*_CLIENT, "delete", self._url(path)], "delete", path)

    def place(self, path: str, write: bool) -> Place:
        return Place(element=self.name, way="command", address=self._url(path))

    def _url(self, path: str) -> str:
        split_path(path)
        return self._base + without_query(path)
