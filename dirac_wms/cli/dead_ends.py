"""Waits for the jobs of `run`, whose private server has nobody to release a job or to bring it a file."""

from collections.abc import Mapping, Sequence

from dirac_wms.cli.display.text import plural
from dirac_wms.client import Client, JobRecord
from dirac_wms.client.why import why_job
from dirac_wms.core.states import FINAL, State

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

    That is so when all are Ready and the server has looked at each since its last change.
    """
    if any(count and state not in (*FINAL, State.READY) for state, count in counts.items()):
        return {}
    missing: dict[str, int] = {}
    for job_id in ids:
        found = why_job(client.session, job_id)
        if not found["Settled"]:
            return {}
        for cause in found["Causes"]:
            for name in cause.get("WaitsForFiles", ()):
                missing.setdefault(name, cause["JobID"] if cause["Jobs"] == 1 else job_id)
    # A job that left Ready meanwhile is in the earlier counts, but not in these.
    return missing if missing and next(client.watch(ids))["counts"] == counts else {}


def _explain(missing: Mapping[str, int]) -> list[str]:
    shown = list(missing.items())[:_FILES_SHOWN]
    lines = [
        f"Job {job} needs {name}, which no job of this run has made or still can." for name, job in shown
    ]
    if len(missing) > len(shown):
        lines.append(f"Jobs lack at least {plural(len(missing) - len(shown), 'more file')}.")
    return [
        *lines,
        "`run` starts with an empty catalogue. Add the JDL file that makes the data, or use "
        "`dirac-wms serve` and store it with `dirac-wms data put`.",
    ]
