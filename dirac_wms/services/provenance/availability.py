"""Finds out what is still there of the things that an attempt read and made."""

import io
from typing import BinaryIO

from dirac_wms.core.errors import NotFound
from dirac_wms.services.data.elements import Stores, has_checksum
from dirac_wms.services.data.replicas import DataFile, Replica
from dirac_wms.services.provenance.history import JobHistory, Run
from dirac_wms.storage.sandboxes import SandboxStore


class Availability:
    """Every method may wait for a storage element, and raises Unavailable if one gives no sure answer."""

    def __init__(self, stores: Stores, sandboxes: SandboxStore) -> None:
        self.sandboxes = sandboxes
        self._stores = stores

    def is_sound(self, file: DataFile, replica: Replica, thorough: bool) -> bool:
        """By its checksum if `thorough`, and otherwise by its size."""
        element = self._stores[replica.element]
        try:
            if thorough:
                return has_checksum(element.open(replica.path), file.sha256)
            return element.size(replica.path) == file.size
        except NotFound:
            return False

    def has_output(self, run: Run, kind: str) -> bool:
        """An empty log was never stored, so it can't be lost."""
        row = run.files.get(kind)
        if row is None or row.is_inline:
            return True
        try:
            if row.element:
                return bool(self._stores[row.element].size(row.path) == row.size)
        except NotFound:
            return False
        return self.sandboxes.has(row.sha256)

    def open_output(self, past: JobHistory, run: Run, kind: str) -> BinaryIO:
        row = run.files[kind]
        if row.is_inline and (data := past.inline_data(run, kind)) is not None:
            return io.BytesIO(data)
        return self._stores[row.element].open(row.path) if row.element else self.sandboxes.open(row.sha256)
