"""What is stored with a job that repeats an earlier attempt, to make its lost output again."""

from typing import Literal

import msgspec

from dirac_wms.core.spec import Payload
from dirac_wms.wire.messages import Assignment
from dirac_wms.wire.staging import Merge


class Ingredient(msgspec.Struct, frozen=True, omit_defaults=True):
    """Something that an attempt was given beyond its sandbox: a catalogue file, a URL or a job's output."""

    path: str  # in the attempt's folder
    role: Literal["data", "stdout", "stderr", "sandbox"]
    name: str = ""  # a logical name, or a URL
    sha256: str = ""  # empty if it was never recorded
    job_id: int = 0
    attempt: int = 0  # 0 for the last one
    kind: str = ""  # which of that job's files: stdout, stderr or output
    members: tuple[str, ...] = ()
    part: int | None = None  # for a merge, the number of the input job

    @property
    def in_catalogue(self) -> bool:
        return self.name.startswith("/")


class StandIn(msgspec.Struct, frozen=True):
    """The JDL of such a job gives only its needs. What it runs is here, with every placeholder filled."""

    job_id: int  # the attempt that it repeats
    attempt: int
    payload: Payload
    merge: Merge | None
    ingredients: tuple[Ingredient, ...]
    files: dict[str, str]  # the logical names that it is to make, with the checksums that they had

    def amend(self, assignment: Assignment) -> None:
        assignment["stands_for"] = (self.job_id, self.attempt)
        if self.ingredients:
            assignment["stage_in"] = True
        if self.merge is not None:
            assignment["merge"] = self.merge
