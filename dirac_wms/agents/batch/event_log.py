"""Follows a scheduler's log through rotation and truncation."""

import threading

from dirac_wms.agents.batch.errors import BatchError
from dirac_wms.agents.batch.runner import Runner

_READ_BYTES = 4 * 1024 * 1024
_ANCHOR_BYTES = 1024
_ROTATED_FILES = 3


class EventLog:
    """Knows its place by the bytes before it, since inode numbers are reused and truncation keeps them."""

    def __init__(self, runner: Runner, path: str, terminator: bytes = b"\n") -> None:
        """`terminator` ends each record."""
        self._runner = runner
        self._path = path
        self._terminator = terminator
        self._lock = threading.Lock()
        self._offset: int | None = None
        self._anchor = b""

    def read(self) -> list[str]:
        """The whole records written since the last call. The first call only finds the end.

        A file that doesn't exist yet is empty. One that can't be read raises BatchError.
        """
        with self._lock:
            path = self._runner.absolute(self._path)
            if self._offset is None:
                self._find_end(path)
                return []
            offset, anchor, rotated = self._offset, self._anchor, b""
            data = self._continuation(path, offset)
            if data is None:
                older = self._runner.siblings(path)[:_ROTATED_FILES]
                rests = (self._continuation(each, offset) for each in older)
                rotated = self._whole(next((rest for rest in rests if rest is not None), b""))
                offset, anchor, data = 0, b"", self._runner.read(path, 0, _READ_BYTES) or b""
            whole = self._whole(data)
            if not whole and len(data) >= _READ_BYTES:
                raise BatchError(f"{path} is not an event log")
            self._offset, self._anchor = offset + len(whole), (anchor + whole)[-_ANCHOR_BYTES:]
            records = (rotated + whole).split(self._terminator)[:-1]
            return [record.decode(errors="replace") for record in records]

    def _find_end(self, path: str) -> None:
        start = max(0, (self._runner.size(path) or 0) - 16 * _ANCHOR_BYTES)
        whole = self._whole(self._runner.read(path, start, 16 * _ANCHOR_BYTES) or b"")
        self._offset, self._anchor = start + len(whole), whole[-_ANCHOR_BYTES:]

    def _continuation(self, path: str, offset: int) -> bytes | None:
        """None if this isn't the file that was being read."""
        known = len(self._anchor)
        data = self._runner.read(path, offset - known, known + _READ_BYTES) or b""
        return data[known:] if data.startswith(self._anchor) else None

    def _whole(self, data: bytes) -> bytes:
        return b"".join(data.rpartition(self._terminator)[:2])
