"""Answers users' chat messages."""

from dirac_wms.core.errors import WmsError
from dirac_wms.core.identity import Caller, Role
from dirac_wms.core.records import JobRecord
from dirac_wms.services.monitoring.service import JobMonitoring

_MOST_JOBS = 20
_TEXT_CHARACTERS = 300
_HELP = f"Say `status 209`, with up to {_MOST_JOBS} job ids."


def describe(job: JobRecord) -> str:
    """One line, of bounded length whatever the job's owner and its payload have written."""
    name = f" ({job['JobName']})" if job["JobName"] else ""
    counts = ", ".join(f"{count} {state}" for state, count in job.get("Subjobs", {}).items())
    line = f"Job {job['JobID']}{name} is {job['Status']}: {job['MinorStatus'][:_TEXT_CHARACTERS]}"
    return " ".join(f"{line} [{counts}]".split() if counts else line.split())


def answer(monitoring: JobMonitoring, owner: str, text: str) -> str:
    words = text.replace(",", " ").split(maxsplit=_MOST_JOBS + 1)
    ids = words[1:]
    are_ids = all(word.isascii() and word.isdigit() and len(word) <= 18 for word in ids)
    if not 0 < len(ids) <= _MOST_JOBS or words[0].lower() != "status" or not are_ids:
        return _HELP
    lines = []
    for job_id in ids:
        try:
            lines.append(describe(monitoring.status(Caller(Role.USER, owner), int(job_id))))
        except WmsError as error:
            lines.append(f"Sorry, {error.message}")
    return "\n".join(lines)
