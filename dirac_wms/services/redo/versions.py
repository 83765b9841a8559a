"""Makes the next version of a submission's program, and compares what two versions give a job."""

import hashlib
from collections.abc import Mapping
from dataclasses import replace

import msgspec

from dirac_wms import jdl
from dirac_wms.core.errors import BadInput, NotFound
from dirac_wms.core.pacing import give_way, paced
from dirac_wms.jdl.differences import OF_THE_MERGE
from dirac_wms.services.jobdb.descriptions import Descriptions
from dirac_wms.services.jobdb.jobs import Job
from dirac_wms.services.jobdb.submission import Mend, Stored, Submission
from dirac_wms.services.staging.assignments import job_info, job_inputs
from dirac_wms.storage.sandboxes import SandboxStore
from dirac_wms.wire.errors import ArchiveError
from dirac_wms.wire.sandbox import reading

_MOST_NAMED = 20


class Versions:
    def __init__(self, descriptions: Descriptions, store: SandboxStore, limit_bytes: int) -> None:
        self._descriptions = descriptions
        self._store = store
        self._limit_bytes = limit_bytes

    def following(
        self, old: Submission, new: Submission, attributes: list[str], request: str
    ) -> Stored | None:
        """`new` as the version after `old`, or None if it changes neither `attributes` nor a file."""
        before, after = old.stored.inputs, new.stored.inputs
        same: dict[str, str] = {}
        files = list(before.keys() - after.keys())
        for key, sha256 in paced(after.items()):
            if key in before and (sha256 in same or self._have_same_files(before[key], sha256)):
                first = _first_archive(old.stored, before[key])
                if same.setdefault(sha256, first) == first:
                    continue
            files.append(key)
        if not (attributes or files):
            return None
        is_of_merge = OF_THE_MERGE.issuperset(attributes) and set(files) <= _of_merge(old) | _of_merge(new)
        repacked = {sha256: first for sha256, first in same.items() if sha256 != first}
        changed = [*attributes, *sorted(files)][:_MOST_NAMED]
        mend = Mend(old.stored.version + 1, is_of_merge, repacked, changed, request)
        return msgspec.structs.replace(new.stored, mend=mend)

    def run_alike(self, job: Job, version: int) -> bool:
        """Whether that version would give the job the same program and files as its own."""
        try:
            return self._program(job) == self._program(replace(job, version=version))
        except BadInput:
            return False

    def _program(self, job: Job) -> object:
        submission, payload = self._descriptions.of(job), self._descriptions.payload(job)
        files = [
            (i["name"], _first_archive(submission.stored, i["sha256"]))
            for i in job_inputs(submission, payload)
        ]
        unlimited = replace(payload, cpu_limit_seconds=0, elapsed_limit_seconds=0, elapsed_warning_seconds=0)
        return unlimited, files, job_info(job, submission, payload)

    def _have_same_files(self, one: str, other: str) -> bool:
        """An archive has its files' times too, which a fresh checkout changes."""
        try:
            return one == other or self._digest(one) == self._digest(other)
        except (ArchiveError, NotFound):
            return False

    def _digest(self, sha256: str) -> bytes:
        whole = hashlib.sha256()
        with self._store.open(sha256) as file, reading(file, self._limit_bytes, give_way) as entries:
            for name, member, content in entries:
                whole.update(repr((name, member.isdir(), member.mode & 0o100, member.size)).encode())
                while chunk := content.read(1 << 20):
                    whole.update(chunk)
        return whole.digest()


def _first_archive(stored: Stored, sha256: str) -> str:
    same: Mapping[str, str] = stored.mend.same_archives if stored.mend else {}
    return same.get(sha256, sha256)


def _of_merge(submission: Submission) -> set[str]:
    """The keys of the merges' programs, unless the first subjob is given them too."""
    description = submission.description
    programs = (part.merge_payload(0) for part in paced(description.parts) if part.merge)
    first = description.payload(0, 0)
    return {jdl.input_key(each.folder, each.executable) for each in programs} - {
        jdl.input_key(first.folder, name) for name in first.local_names
    }
