"""Waits for the jobs of `run`, whose private server has nobody to release a job or to bring it a file."""

import re
from collections.abc import Mapping, Sequence

from dirac_wms.cli.text import plural
from dirac_wms.client import Client, JobRecord
from dirac_wms.client.catalogue import USABLE
from dirac_wms.core import logical_names
from dirac_wms.core.limits import QUANTITY
from dirac_wms.core.states import FINAL, State

# The server's reasons for keeping a job Ready.
_MORE = r"(?: and \d+ more)?"
_FOR_FILE = re.compile(
    rf"Waiting for (?:the input file|a good replica of|an input file that matches) (.+?){_MORE}"
)
_FOR_JOB = re.compile(rf"Waiting for job (\d+){_MORE}")
_FOR_INPUTS = "Waiting for its inputs to finish"
_FILES_SHOWN = 5


def wait_unattended(client: Client, ids: Sequence[int]) -> tuple[list[JobRecord], list[str]]:
    """The records once no job can get any further, and what to tell the user about those that couldn't.

    A held campaign is killed. Jobs that lack input stay Ready, so that a kept state can still be served.
    """
    remarks = []
    for progress in client.watch(ids):
        counts = progress["counts"]
        if counts.get(State.HELD):
            for job in client.status(ids):
                if job["Status"] == State.HELD:
                    client.kill(job["JobID"])
                    remarks.append(f"The rest of job {job['JobID']} was killed. {job['MinorStatus']}")
        elif not progress["final"] and (missing := _missing_files(client, ids, counts)):
            remarks += _explain(missing)
            break
    return client.status(ids), remarks


def _missing_files(client: Client, ids: Sequence[int], counts: Mapping[str, int]) -> dict[str, int]:
    """Files with a job that waits for each, if all the jobs that are left depend on such files.

    A job's reason may be out of date, so each is checked, and the counts show that nothing moved meanwhile.
    """
    if any(count and state not in (*FINAL, State.READY) for state, count in counts.items()):
        return {}
    own = set(ids)
    listed = client.jobs(status=State.READY, limit=QUANTITY)
    ready = [job for job in reversed(listed) if job.get("ParentID", job["JobID"]) in own]
    unfinished = {job["JobID"] for job in ready} | {job.get("ParentID", 0) for job in ready}
    unmergeable = {job.get("ParentID") for job in ready if not job.get("IsMerge")}
    missing: dict[str, int] = {}
    for job in ready:
        reason = job["MinorStatus"]
        if file := _FOR_FILE.fullmatch(reason):
            missing.setdefault(file[1], job["JobID"])
        elif other := _FOR_JOB.fullmatch(reason):
            if int(other[1]) not in unfinished:
                return {}
        elif reason != _FOR_INPUTS or job.get("ParentID") not in unmergeable:
            return {}
    if not missing or _any_exists(client, list(missing)):
        return {}
    # A job that left Ready before the listing is in the earlier counts, but not in these.
    return missing if next(client.watch(ids))["counts"] == counts else {}


def _any_exists(client: Client, wanted: Sequence[str]) -> bool:
    names, patterns = set(wanted), list(filter(logical_names.is_pattern, wanted))
    return any(
        (file["Name"] in names and any(replica["State"] in USABLE for replica in file["Replicas"]))
        or any(logical_names.matches(pattern, file["Name"]) for pattern in patterns)
        for file in client.list_data("/")
    )


def _explain(missing: Mapping[str, int]) -> list[str]:
    shown = list(missing.items())[:_FILES_SHOWN]
    lines = [
        f"Job {job} needs {name}, which no job of this run has made or still can." for name, job in shown
    ]
    if len(missing) > len(shown):
        lines.append(f"Other jobs lack {plural(len(missing) - len(shown), 'more file')}.")
    return [
        *lines,
        "`run` starts with an empty catalogue. Add the JDL file that makes the data, or use "
        "`dirac-wms serve` and store it with `dirac-wms data put`.",
    ]
