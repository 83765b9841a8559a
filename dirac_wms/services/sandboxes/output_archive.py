"""A job's or a whole campaign's output as one tar.gz file, laid out as `dirac-wms output` lays it out."""

import io
import tempfile
import time
from collections.abc import Generator, Iterator
from functools import partial
from pathlib import PurePosixPath
from typing import IO, Any, NamedTuple

from dirac_wms.core.campaigns.receipts import Receipt, free_name
from dirac_wms.core.errors import NotFound, WmsError
from dirac_wms.core.identity import Caller
from dirac_wms.core.limits import MB
from dirac_wms.services.jobdb.selection import Selection
from dirac_wms.services.sandboxes.outputs import FileRecord, OutputRecord, Outputs
from dirac_wms.services.sandboxes.receipts import Receipts
from dirac_wms.wire.errors import ArchiveError
from dirac_wms.wire.sandbox import UNLIMITED, Entry, reading
from dirac_wms.wire.tar_writing import compressed, file_entry, folder_entry

_LOG_NAMES = {"stdout": "std.out", "stderr": "std.err"}
# An archive has no index, so finding a file means inflating all before it. A page may do this much of that.
_LISTED_BYTES, _LISTED_ENTRIES = 16 * MB, 200


class Listing(NamedTuple):
    sizes: dict[str, int]  # by name
    is_whole: bool


class OutputArchive:
    """It holds one page of jobs and one chunk of a file at a time, however large the campaign is."""

    def __init__(self, outputs: Outputs, receipts: Receipts, caller: Caller) -> None:
        self._outputs = outputs
        self._receipts = receipts
        self._caller = caller
        self._time = time.time()
        self.sent: list[dict[str, Any]] = []  # what `output` has given so far, for `markFetched`

    def output(self, job_id: int, subjobs: bool) -> Generator[bytes, None, None]:
        return compressed(self._entries(Selection.parse(self._caller, [job_id]), subjobs))

    def receipt(self, parent_id: int, merge_attempt: int = 0) -> Generator[bytes, None, None]:
        """The JSON, a page at a time."""
        pages = partial(self._receipts.page, self._caller, parent_id)
        return (text.encode() for text in Receipt(parent_id, merge_attempt, pages).text())

    def listing(self, record: OutputRecord) -> Listing:
        """The first of one job's output files. Its page must show even if they can't be read."""
        sizes: dict[str, int] = {}
        try:
            for entry in self._first_entries(record):
                if entry is None:
                    return Listing(sizes, False)
                sizes[entry.name] = entry.header.size
        except (ArchiveError, WmsError):
            return Listing({}, False)
        return Listing(sizes, True)

    def member(self, record: OutputRecord, name: str) -> Generator[bytes, None, None]:
        """One of the files that `listing` names."""
        for entry in self._first_entries(record):
            if entry and entry.name == name:
                yield from iter(partial(entry.content.read, MB // 4), b"")
                return
        raise NotFound(f"job {record['JobID']} has no output called {name[:200]!r}")

    def _first_entries(self, record: OutputRecord) -> Iterator[Entry | None]:
        """Files only. None comes last if there may be more."""
        for file in (file for file in record["Files"] if file["kind"] == "output"):
            with self._open(record, file) as archive, reading(archive, UNLIMITED) as entries:
                passed = 0
                for count, entry in enumerate(entries, 1):
                    if entry.header.isreg():
                        yield entry
                    passed += entry.header.size
                    if passed > _LISTED_BYTES or count == _LISTED_ENTRIES:
                        yield None
                        return

    def _entries(self, selection: Selection, subjobs: bool) -> Iterator[bytes]:
        after = 0
        while True:
            page = self._outputs.records(selection, subjobs, after)
            for record in page.items:
                yield from self._job(record)
                if record["Files"]:
                    kinds = [file["kind"] for file in record["Files"]]
                    self.sent.append({"JobID": record["JobID"], "Attempt": record["Attempt"], "Kinds": kinds})
            if not (after := page.next):
                return

    def _job(self, record: OutputRecord) -> Iterator[bytes]:
        folder = record["Folder"]
        logs = {_log_name(file): file for file in record["Files"] if file["kind"] != "output"}
        taken = set(logs)
        for file in (file for file in record["Files"] if file["kind"] == "output"):
            with self._open(record, file) as archive, reading(archive, UNLIMITED) as entries:
                # The logs win over files of the same name.
                for name, header, content in (entry for entry in entries if entry.name not in logs):
                    if name.startswith("receipt."):
                        taken.add(name.partition("/")[0])
                    if header.isdir():
                        yield folder_entry(f"{folder}/{name}", self._time)
                    else:
                        executable, made = bool(header.mode & 0o111), header.mtime or self._time
                        yield from file_entry(f"{folder}/{name}", header.size, content, executable, made)
        for name, file in logs.items():
            with self._open(record, file) as log:
                yield from file_entry(f"{folder}/{name}", file["size"], log, time=self._time)
        if record["Receipt"]:
            name = free_name(taken.__contains__)
            # A header needs the size first.
            with tempfile.SpooledTemporaryFile(MB) as spool:
                size = sum(map(spool.write, self.receipt(record["Receipt"], record["Attempt"])))
                spool.seek(0)
                yield from file_entry(f"{folder}/{name}", size, spool, time=self._time)

    def _open(self, record: OutputRecord, file: FileRecord) -> IO[bytes]:
        if file["data"] is not None:
            return io.BytesIO(file["data"])
        return self._outputs.open(self._caller, record["JobID"], file["kind"], record["Attempt"])[0]


def _log_name(file: FileRecord) -> str:
    """Its own, where that is a place inside the job's folder."""
    path = PurePosixPath(file["name"])
    if path.name in ("", ".."):
        return _LOG_NAMES[file["kind"]]
    return path.name if path.is_absolute() or ".." in path.parts else str(path)
