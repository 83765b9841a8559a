"""Appends transferred streams to the files that the template named, once for each job."""

import os
import shutil
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from dirac_wms.client.transfer.outputs import mark_fetched, write_outputs
from dirac_wms.core.errors import NotFound
from dirac_wms.drmaa.link import Link
from dirac_wms.drmaa.submission import STDERR, STDOUT

MARK = "delivered"
_KINDS = {STDOUT: "stdout", STDERR: "stderr"}


def deliver(link: Link, targets: Mapping[int, Mapping[str, str]], done: set[int]) -> set[int]:
    """`targets` has each job's files by stream. It adds to `done`, and returns the jobs that failed."""
    failed: set[int] = set()
    written: list[Any] = []

    def fail(job_id: int, error: OSError) -> None:
        failed.add(job_id)
        link.listener.warned(
            f"job {job_id}'s output can't be written, but `dirac-wms output` has it: {error}"
        )

    with tempfile.TemporaryDirectory(prefix="dirac-wms-drmaa-") as spool:
        folders = {}
        with link.session() as session, suppress(NotFound):
            fetched = write_outputs(session, {"ids": list(targets)}, spool, written)
            folders = {each["JobID"]: each["Folder"] for each in fetched if each["Folder"]}
        for job_id in targets:
            if job_id not in folders:
                link.listener.warned(f"the server no longer has job {job_id}'s output")
                continue
            try:
                for path in targets[job_id].values():
                    open(path, "ab").close()
            except OSError as error:
                fail(job_id, error)
        # All that is likely to go wrong comes before the claim, which no other process can undo.
        ready = [job_id for job_id in targets if job_id in folders and job_id not in failed]
        for job_id in link.claim(MARK, ready) if ready else ():
            try:
                for name, path in targets[job_id].items():
                    _append(os.path.join(folders[job_id], name), path)
                done.add(job_id)
            except OSError as error:
                fail(job_id, error)
    # The rest of the output has gone with the spool, so the server must keep it.
    marks = [
        {**mark, "Kinds": [_KINDS[name] for name in targets[mark["JobID"]]]}
        for mark in written
        if mark["JobID"] in done
    ]
    if marks:
        with link.session() as session:
            mark_fetched(session, marks)
    return failed


def _append(source: str, target: str) -> None:
    # Joined streams have come as one.
    if os.path.exists(source):
        with open(source, "rb") as fetched, open(target, "ab") as file:
            shutil.copyfileobj(fetched, file)
