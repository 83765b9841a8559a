"""A submission's input archives, end to end in one temporary file that has no name and so can't be left."""

import hashlib
import json
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, cast

from dirac_wms.client.records import Listener
from dirac_wms.client.session import Session
from dirac_wms.core.errors import WmsError
from dirac_wms.wire.sandbox import pack


class Archives:
    def __init__(self, listener: Listener) -> None:
        self._listener = listener
        self._file = tempfile.TemporaryFile()  # noqa: SIM115 - `close` ends it
        self._places: dict[str, tuple[int, int]] = {}
        self._packed: dict[tuple[object, ...], str] = {}
        # By each archive's hash, one that depends on neither times nor private modes.
        self._contents: dict[str, str] = {}

    def add(self, entries: Sequence[tuple[Path, str]], limit_bytes: int, metadata: bool) -> str:
        """The archive's hash. Entries that several files share are read once."""
        key = (metadata, *entries)
        if key not in self._packed:
            start, content, sink = self._file.tell(), hashlib.sha256(), cast("IO[bytes]", self)
            sha256, size = pack(entries, sink, limit_bytes, metadata=metadata, on_content=content.update)
            self._file.flush()
            self._places[sha256] = start, size
            self._packed[key] = sha256
            self._contents[sha256] = content.hexdigest()
        return self._packed[key]

    def digest(self, inputs: Mapping[str, str]) -> str:
        """The same for equal files, whenever they were written, so that the server can tell a repetition."""
        pairs = sorted((key, self._contents[sha256]) for key, sha256 in inputs.items())
        return hashlib.sha256(json.dumps(pairs).encode()).hexdigest()

    def write(self, chunk: bytes) -> None:
        self._file.write(chunk)
        self._listener.progressed("Packing input, MB", self._file.tell() >> 20, 0)

    def upload(self, session: Session, hashes: Sequence[str]) -> None:
        if not set(hashes) <= self._places.keys():
            raise WmsError("the server asked for an archive that isn't part of this submission")
        total = sum(self._places[sha256][1] for sha256 in hashes)
        done = 0
        for sha256 in hashes:
            self._upload_one(session, sha256, done, total)
            done += self._places[sha256][1]

    def close(self) -> None:
        self._file.close()

    def _upload_one(self, session: Session, sha256: str, done: int, total: int) -> None:
        start, size = self._places[sha256]
        session.repeat(
            lambda: session.connection.upload(
                f"/api/v1/sandboxes/{sha256}",
                cast("IO[bytes]", _Tail(self._file.fileno(), start)),
                size,
                progress=lambda sent: self._listener.progressed("Uploading input", done + sent, total),
            )
        )


class _Tail:
    """Reads a file as if it began at `start`."""

    def __init__(self, descriptor: int, start: int) -> None:
        self._descriptor = descriptor
        self._start = self._position = start

    def seek(self, offset: int) -> None:
        self._position = self._start + offset

    def read(self, size: int) -> bytes:
        data = os.pread(self._descriptor, size, self._position)
        self._position += len(data)
        return data
