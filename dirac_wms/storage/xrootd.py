"""A storage element on an XRootD server."""

import contextlib
import re
import sys
from pathlib import Path
from typing import BinaryIO

from dirac_wms.core.errors import NotFound
from dirac_wms.storage.commands import Runner
from dirac_wms.storage.element import ElementSettings, StorageElement, split_path, trouble
from dirac_wms.wire.staging import Place

_CLIENT = (sys.executable, "-P", str(Path(__file__).with_name("xrootd_client.py")))
_ABSENT = 3  # as in that program, which can't be imported without loading the library


class XRootDElement(StorageElement):
    def __init__(self, settings: ElementSettings) -> None:
        self.name = settings.name
        self._base = settings.url if settings.url.endswith("/") else f"{settings.url}/"
        # By default the client tries a closed port for many minutes.
        self._runner = Runner(settings, {"XRD_CONNECTIONRETRY": "1"}, lambda code, _: code == _ABSENT)

    def open(self, path: str) -> BinaryIO:
        return self._runner.open([*_CLIENT, "read", self._url(path)], path)

    def write(self, path: str, source: Path) -> None:
        try:
            size = source.stat().st_size
        except OSError as error:
            raise trouble(self.name, "write", path, error.strerror) from error
        self._runner.send([*_CLIENT, "write", self._url(path), str(size)], path, source)

    def size(self, path: str) -> int:
        return int(self._runner.output([*_CLIENT, "size", self._url(path)], "read", path))

    def delete(self, path: str) -> None:
        with contextlib.suppress(NotFound):
            self._runner.output([*_CLIENT, "delete", self._url(path)], "delete", path)

    def place(self, path: str, write: bool) -> Place:
        return Place(element=self.name, way="command", address=self._url(path))

    def _url(self, path: str) -> str:
        """The protocol has no escapes, and a `?` starts its options, so such a file gets another name.

        A `%` is escaped only where two names would otherwise meet. Others are stored as they are.
        """
        split_path(path)
        return self._base + re.sub("%(?=3F|25)", "%25", path).replace("?", "%3F")
