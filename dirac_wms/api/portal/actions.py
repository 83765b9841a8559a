"""What can be done to jobs from a page, and how the result is told."""

from collections.abc import Iterable
from typing import NamedTuple

from dirac_wms.api.portal.cookies import Message
from dirac_wms.api.portal.request import Visit
from dirac_wms.core.records import Changes, JobRecord
from dirac_wms.core.states import FINAL, State
from dirac_wms.core.text import plural
from dirac_wms.services.control.commands import (
    Command,
    Hold,
    Kill,
    Modify,
    Release,
    Reschedule,
    Resume,
    Suspend,
)

COMMANDS: dict[str, type[Command]] = {
    "hold": Hold,
    "release": Release,
    "suspend": Suspend,
    "resume": Resume,
    "reschedule": Reschedule,
    "kill": Kill,
}
BULK = ("hold", "release", "reschedule", "kill")
_NAMED = 5


class Offer(NamedTuple):
    actions: list[str]
    can_modify: bool


def allowed(visit: Visit, names: Iterable[str]) -> list[str]:
    return [name for name in names if visit.may(f"{name}Jobs")]


def offer(visit: Visit, job: JobRecord) -> Offer:
    """What the visitor may do, and would change this job or one of its subjobs."""
    if job.get("Archived"):
        return Offer(allowed(visit, [] if "ParentID" in job else ["reschedule"]), False)
    own, subjobs = State(job["Status"]), set(map(State, job.get("Subjobs", ())))
    states = subjobs or {own}
    names = {name for name, command in COMMANDS.items() if states & command.applies_to}
    if "Files" in job and own not in FINAL:
        names |= {"release" if own is State.HELD else "hold", "kill"}  # it may have no subjob that waits
    if subjobs and own is State.HELD:
        names = names - {"hold"} | {"release"}
    if subjobs and own not in FINAL:
        names.add("kill")
    can_modify = bool(states & Modify.applies_to) and visit.may("modifyJobs")
    return Offer(allowed(visit, (name for name in COMMANDS if name in names)), can_modify)


def outcome(verb: str, changes: Changes) -> Message:
    """`verb` is as in "killed"."""
    changed, copies = changes["changed"], changes.get("copies", [])
    lines = [f"{verb.capitalize()} {plural(changed, 'job')}." if changed else f"No job was {verb}."]
    lines += [
        f"Job {copy['JobID']} is archived, and its copy is job {copy['CopyID']}." for copy in copies[:_NAMED]
    ]
    refused: dict[str, list[int]] = {}
    for refusal in changes["refused"]:
        refused.setdefault(refusal["Reason"], []).append(refusal["JobID"])
    for reason, ids in list(refused.items())[:_NAMED]:
        more = " and more" * (len(ids) > _NAMED)
        lines.append(f"Job{'s' * (len(ids) > 1)} {', '.join(map(str, ids[:_NAMED]))}{more}: {reason}.")
    return Message("\n".join(lines), "warn" if refused else "good" if changed else "info")
