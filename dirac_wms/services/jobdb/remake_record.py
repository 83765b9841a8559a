"""What is stored with a job that repeats an earlier attempt, to make its lost output again."""

from typing import Literal

import msgspec

from dirac_wms.core.spec import Payload
from dirac_wms.wire.messages import Assignment
from dirac_wms.wire.staging import Merge, StagedInput

Role = Literal["data", "stdout", "stderr", "sandbox"]


class Ingredient(msgspec.Struct, frozen=True, omit_defaults=True):
    """Something that an attempt was given beyond its sandbox: a catalogue file, a URL or a job's output."""

    path: str  # in the attempt's folder
    role: Role
    name: str = ""  # a logical name, or a URL
    sha256: str = ""  # empty if it was never recorded
    job_id: int = 0
    attempt: int = 0  # 0 for the last one
    kind: str = ""  # which of that job's files: stdout, stderr or output
    members: tuple[str, ...] = ()
    # These three are for a merge, as in a StagedInput.
    part: int | None = None
    from_merge: bool = False
    made_as: tuple[str, ...] = ()

    @property
    def in_catalogue(self) -> bool:
        return self.name.startswith("/")

    def layout(self) -> StagedInput:
        """All but where its content comes from."""
        name = self.name or f"the output of job {self.job_id}"
        item: StagedInput = {"name": name, "path": self.path, "role": self.role}
        if self.part is not None:
            item["part"] = self.part
        if self.from_merge:
            item["from_merge"] = True
        if self.made_as:
            item["made_as"] = list(self.made_as)
        if self.kind == "output":
            item["archive"] = True
        if self.members:
            item["members"] = list(self.members)
        return item


class RemakeRecord(msgspec.Struct, frozen=True):
    """The JDL of a remake job gives only its needs. What it runs is here, with every placeholder filled."""

    job_id: int  # the attempt that it repeats
    attempt: int
    payload: Payload
    merge: Merge | None
    ingredients: tuple[Ingredient, ...]
    files: dict[str, str]  # the logical names that it is to make, with the checksums that they had
    pilot_level: int = 0  # its payload may have steps or a merge, which the JDL doesn't show
    merged: bool = False  # as in its assignment

    def amend(self, assignment: Assignment) -> None:
        assignment["stands_for"] = (self.job_id, self.attempt)
        if self.ingredients:
            assignment["stage_in"] = True
        if self.merged:
            assignment["merged"] = True
        if self.merge is not None:
            assignment["merge"] = self.merge
