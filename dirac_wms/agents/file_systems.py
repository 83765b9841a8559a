"""The shared file systems that a CE declares. docs/sites/shared-files.md describes each setting."""

import posixpath
import socket
import sys
from pathlib import Path

import msgspec

from dirac_wms.core.limits import NAME_CHARACTERS
from dirac_wms.wire.shared import OWNER, FileSystem, whereabouts


class FileSystemSettings(msgspec.Struct, kw_only=True, forbid_unknown_fields=True):
    name: str
    paths: list[str]
    hosts: list[str] | None = None  # None is the agent's own machine

    def __post_init__(self) -> None:
        self.name = self.name.strip()
        if not (0 < len(self.name) <= NAME_CHARACTERS and self.name.isprintable()):
            raise ValueError(f"a file system can't be called {self.name[:100]!r}")
        if not self.paths:
            raise ValueError(f"the file system {self.name} has no `paths`")
        for path in self.paths:
            if not (path.startswith("/") and path.isprintable()):
                raise ValueError(f"{path[:200]!r} must be an absolute path on the worker")
            if "{" in path.replace(OWNER, ""):
                raise ValueError(f"{path[:200]!r} can have no placeholder but {OWNER}")
        self.paths = ["/" + posixpath.normpath(path).lstrip("/") for path in self.paths]

    def declared(self) -> FileSystem:
        hosts = [socket.gethostname()] if self.hosts is None else self.hosts
        patterns = [host if "@" in host else f"*@{host}" for host in hosts]
        return {"name": self.name, "paths": self.paths, "hosts": patterns}


def installation() -> list[str]:
    """The folders from which this agent's code is loaded."""
    return list(dict.fromkeys([sys.prefix, sys.base_prefix, str(Path(__file__).parents[2])]))


def own_machine() -> FileSystem:
    """Only a trusted owner's jobs may work there, and they have all the rights of this account anyway."""
    name = whereabouts()
    return {"name": name, "paths": ["/"], "hosts": [name]}
