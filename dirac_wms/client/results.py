"""Reads one job's output into memory."""

import tarfile
import tempfile
from collections.abc import Mapping
from io import BytesIO
from pathlib import Path, PurePosixPath
from typing import Any

from dirac_wms.client.progress import summary
from dirac_wms.client.session import Session
from dirac_wms.client.transfer.outputs import copy_file, fetch_mark, mark_fetched, unpack_output
from dirac_wms.core.errors import BadInput, Conflict, NotFound
from dirac_wms.core.states import FINAL

_NAMES_SHOWN = 20


class Result:
    """The files of a job that has ended, or of a parent's merge."""

    def __init__(self, session: Session, job: int) -> None:
        self._session = session
        self._job = job
        items = session.call("getJobOutputs", ids=[job])["items"]
        if not items or items[0]["Folder"] != str(job) or not items[0]["Files"]:
            record = session.call("getJobStatus", id=job)
            if record["Status"] not in FINAL:
                raise Conflict(f"job {job} has no output yet, so wait() for it. It is {summary(record)}")
            if "Subjobs" in record:
                raise BadInput(f"job {job} is a parent with no merged output: read that of its subjobs()")
            # It may have ended between the two calls.
            items = session.call("getJobOutputs", ids=[job])["items"]
            if not items[0]["Files"]:
                raise NotFound(f"job {job} ended with no output. It is {summary(record)}")
        self._item = items[0]
        self._files: Mapping[str, Any] = {file["kind"]: file for file in self._item["Files"]}

    def log(self, kind: str) -> bytes:
        """Standard error is empty if it went to the same file as standard output."""
        sink = BytesIO()
        if kind in self._files:
            copy_file(self._session, self._item, self._files[kind], sink)
            self._mark(kind)
        return sink.getvalue()

    def names(self) -> list[str]:
        return self._search("")[0]

    def read(self, name: str) -> bytes:
        wanted = str(PurePosixPath(name))
        for kind in ("stdout", "stderr"):
            if kind in self._files and str(PurePosixPath(self._files[kind]["name"])) == wanted:
                return self.log(kind)
        names, content = self._search(wanted)
        if content is None:
            more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
            has = f"it has {', '.join(names[:_NAMES_SHOWN])}{more}" if names else "it has only its logs"
            raise NotFound(f"job {self._job} has no output file {name!r}: {has}; see its output_sandbox")
        if len(names) == 1:
            self._mark("output")
        return content

    def _mark(self, kind: str) -> None:
        if self._files[kind]["size"]:
            mark_fetched(self._session, [fetch_mark(self._item, [kind])])

    def _search(self, wanted: str) -> tuple[list[str], bytes | None]:
        """The names in the output sandbox, and the content of the one that is `wanted`."""
        names: list[str] = []

        def choose(name: str, member: tarfile.TarInfo) -> str | None:
            if member.isreg():
                names.append(name)
            return "wanted" if member.isreg() and name == wanted else None

        if "output" not in self._files:
            return names, None
        with tempfile.TemporaryDirectory(prefix="dirac-wms-") as folder:
            unpack_output(self._session, self._item, self._files["output"], Path(folder), choose)
            return sorted(names), Path(folder, "wanted").read_bytes() if wanted in names else None
